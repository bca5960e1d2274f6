"""Users' text as labels."""

import re

# Control characters other than a line feed, surrogates, and the two noncharacters that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def format_label(value: object) -> str:
    r"""`str(value)`, with Python's escape sequence for each character that fonts, SVG or DOT cannot hold.

    >>> print(format_label("a" + chr(0)))
    a\x00
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))
