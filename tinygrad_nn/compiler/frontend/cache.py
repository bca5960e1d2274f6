"""A function's compile cache: one entry for each signature."""

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .specialization import Specialization

_MAX_ENTRIES = 256
_MAX_COMPILED_ENTRIES = 16
_MAX_SPECIALIZATIONS_PER_ENTRY = 4


class CacheEntry:
    """The compiled code and the call statistics of one signature."""

    def __init__(self) -> None:
        self.specializations: list[Specialization] = []  # newest first
        self.call_count = 0  # eager calls since the last compilation
        self.compile_count = 0
        self.rejection_count = 0  # captures rejected since the last compilation
        self.min_call_count = 0  # the `call_count` at which to capture again, or 0 if unknown
        self.break_even_count = 0  # the threshold that the last eager call was compared with
        self.fallback_reason: str | None = None  # a reason other than the call count
        self.pinned_objects: list[Any] = []  # named by id in the key, and not weakly referenceable
        self.static_inputs: dict[int, str] = {}  # index -> why the input's value selects a separate entry
        self.watched_results: list[tuple[Any, Any]] = []  # (result that has a graph, its `.grad` at return)

    def has_differentiated_result(self) -> bool:
        """Whether a backward pass has reached one of `watched_results`."""
        return any(result.stored_grad is not grad for result, grad in self.watched_results)


class CompileCache:
    def __init__(self) -> None:
        self.entries: dict[Hashable, CacheEntry] = {}
        # The callbacks refer to `entries`, so storing the references in an entry would create a cycle.
        self._object_references: dict[weakref.ref[CacheEntry], list[weakref.ref[Any]]] = {}

    def get_or_add_entry(self, key: Hashable, objects: Sequence[Any] = ()) -> CacheEntry:
        """`key` names `objects` by id, so the entry is removed when any of them is freed."""
        if (entry := self.entries.get(key)) is None:
            if len(self.entries) >= _MAX_ENTRIES:
                self._evict_uncompiled_entries()
            entry = self.entries.setdefault(key, CacheEntry())
            if objects:
                self._track_objects(key, entry, objects)
        return entry

    def add_specialization(self, entry: CacheEntry, specialization: Specialization) -> None:
        """Evicts the oldest compiled code beyond the limits."""
        entry.specializations = [specialization, *entry.specializations[: _MAX_SPECIALIZATIONS_PER_ENTRY - 1]]
        others = [item for item in list(self.entries.values()) if item.specializations and item is not entry]
        for evicted in others[: max(0, len(others) + 1 - _MAX_COMPILED_ENTRIES)]:
            evicted.specializations, evicted.call_count = [], 0

    def _evict_uncompiled_entries(self) -> None:
        for key, entry in list(self.entries.items())[: _MAX_ENTRIES // 2]:
            if not entry.specializations and not entry.static_inputs:
                self.entries.pop(key, None)

    def _track_objects(self, key: Hashable, entry: CacheEntry, objects: Sequence[Any]) -> None:
        references = self._object_references
        if len(references) > 2 * len(self.entries):
            for entry_reference in list(references):
                if entry_reference() is None:
                    references.pop(entry_reference, None)
        # A C callable: Python discards an exception that a signal handler raises inside a Python callback.
        remove_entry = partial(self.entries.pop, key)
        entry.pinned_objects = [item for item in objects if not type(item).__weakrefoffset__]
        references[weakref.ref(entry)] = [
            weakref.ref(item, remove_entry) for item in objects if type(item).__weakrefoffset__
        ]
