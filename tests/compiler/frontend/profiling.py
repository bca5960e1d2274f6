"""Observes Python function calls without patching anything."""

import sys
from contextlib import contextmanager


@contextmanager
def profile_calls(on_call):
    """Call `on_call(frame)` at the entry of each Python function, other than those that `on_call` calls."""
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: event == "call" and on_call(frame))
    try:
        yield
    finally:
        sys.setprofile(previous)
