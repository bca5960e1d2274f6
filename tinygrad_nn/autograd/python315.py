"""The built-in types that Python 3.15 adds, for code that traverses user objects."""

import sys
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

DICTS: tuple[type[Mapping[Any, Any]], ...] = (dict,)
MARKERS: tuple[Any, ...] = (object,)  # sentinel types, whose instances have only an identity
LAZY_IMPORT: Any = None  # the type of a name's value after `lazy import`, until its first use

if sys.version_info >= (3, 15):
    from builtins import frozendict, sentinel

    DICTS, MARKERS, LAZY_IMPORT = (dict, frozendict), (object, sentinel), types.LazyImportType


def resolve_lazy_import(item: Any) -> Any:
    """`item`, or its target if it is a lazy import."""
    if type(item) is LAZY_IMPORT:
        with suppress(Exception):  # the user's code gets the error itself, if it ever uses the name
            return item.resolve()
    return item
