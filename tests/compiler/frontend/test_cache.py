"""The lifetime of cache entries whose keys name objects by id."""

import gc
import weakref

from tests.compiler.frontend.profiling import profile_calls
from tinygrad_nn.compiler.frontend.cache import CompileCache


class Argument:
    pass


def test_freeing_an_argument_removes_its_entry_without_running_python_code():
    """An exception from a signal handler would be discarded in a Python weak-reference callback."""
    cache, arguments, filenames = CompileCache(), [Argument()], []
    cache.get_or_add_entry(id(arguments[0]), arguments)
    with profile_calls(lambda frame: filenames.append(frame.f_code.co_filename)):
        arguments.clear()
    assert not cache.entries
    assert not [name for name in filenames if name.endswith("cache.py")]


def test_an_entry_is_removed_after_many_others_have_come_and_gone():
    cache, argument = CompileCache(), Argument()
    cache.get_or_add_entry("first", [argument])
    for key in range(100):
        cache.get_or_add_entry(key, [Argument()])
    assert list(cache.entries) == ["first"]
    del argument
    assert not cache.entries


def test_entries_are_freed_with_their_cache_by_reference_counting():
    cache, argument = CompileCache(), Argument()
    entry_reference = weakref.ref(cache.get_or_add_entry(id(argument), [argument]))
    gc.disable()
    try:
        del cache
        assert entry_reference() is None
    finally:
        gc.enable()
