"""The callables, types and methods that monitored code may use. They are compared by identity."""

import abc
import bisect
import builtins
import cmath
import collections
import enum
import functools
import itertools
import math
import operator
import sys
import types
import typing
from typing import Any

import numpy as np

from ..autograd.numpy_dispatch import IMPLEMENTATIONS
from ..autograd.python315 import DICTS

# Immutable values that hold no other object.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)})
ARRAYS = (np.ndarray, np.memmap)
SEQUENCES = (list, collections.deque)
MAPPINGS: tuple[type, ...] = (
    *DICTS,
    collections.OrderedDict,
    collections.defaultdict,
    types.MappingProxyType,
)
CONTAINERS: tuple[type, ...] = (tuple, set, frozenset, *SEQUENCES, *MAPPINGS)
EXCEPTIONS = [x for x in vars(builtins).values() if isinstance(x, type) and issubclass(x, BaseException)]
# The classes written in C that a class written in Python may extend.
BASES = frozenset({object, type, types.SimpleNamespace, typing.Generic, *ATOMS, *CONTAINERS, *EXCEPTIONS})


def _get_members(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


# Those that Tensors support are listed through `IMPLEMENTATIONS`.
_NUMPY_FUNCTIONS = """
    angle apply_along_axis arange argpartition argwhere array array_equal array_equiv asanyarray asarray
    ascontiguousarray bartlett blackman block broadcast_arrays broadcast_shapes c_ can_cast choose
    common_type compress corrcoef correlate count_nonzero cumulative_prod cumulative_sum delete diag_indices
    diagflat digitize dtype ediff1d empty empty_like errstate eye finfo flatnonzero fromfunction fromiter
    full geomspace hamming hanning histogram histogram_bin_edges identity iinfo imag index_exp indices
    insert intersect1d iscomplexobj isdtype isin isneginf isposinf isrealobj issubdtype ix_ kaiser
    lexsort logspace mgrid nanargmax nanargmin nanmax nanmedian nanmin nanpercentile nanprod nanquantile
    nanstd nanvar ndenumerate ndindex nonzero ogrid ones percentile polyfit polyval promote_types ptp r_
    ravel_multi_index real resize result_type s_ setdiff1d tri tril_indices trim_zeros triu_indices union1d
    unique unravel_index unwrap vander zeros
    ndarray generic number integer signedinteger unsignedinteger inexact floating complexfloating
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 intc intp float16 float32 float64 complex64
    complex128"""
_NUMPY = [
    *IMPLEMENTATIONS,
    *[member for member in vars(np).values() if isinstance(member, np.ufunc)],
    *_get_members(np, _NUMPY_FUNCTIONS),
    np.lib.stride_tricks.sliding_window_view,
    *_get_members(np.linalg, "cond eig eigvals matrix_rank multi_dot pinv svdvals"),
]
# Their results depend on their arguments alone, and they change none, except through NumPy's `out`.
_PURE = [
    *_NUMPY,
    *BASES - {type},
    *_get_members(builtins, "abs all any ascii bin chr divmod enumerate filter format hex iter len map max"),
    *_get_members(builtins, "min next oct ord pow repr reversed round slice sorted sum super zip issubclass"),
    *[member for module in (math, cmath) for member in vars(module).values() if callable(member)],
    *_get_members(operator, "abs add and_ concat contains eq floordiv ge getitem gt index inv invert le lt"),
    *_get_members(operator, "itemgetter lshift matmul mod mul ne neg not_ or_ pos pow rshift sub truediv"),
    *_get_members(operator, "truth xor"),
    *_get_members(itertools, "accumulate batched chain combinations combinations_with_replacement compress"),
    *_get_members(itertools, "count cycle dropwhile filterfalse groupby islice pairwise permutations"),
    *_get_members(itertools, "product repeat starmap takewhile tee zip_longest"),
    *_get_members(bisect, "bisect_left bisect_right"),
    *(functools.partial, functools.reduce, types.MethodType, typing.cast, abc.ABCMeta, enum.EnumType),
]
# They can tell a proxy from the value that it replaces, so the two runs of a capture must agree on them.
TYPE_TESTS = (isinstance, type, callable, np.isscalar, np.iterable)
# They write into their first argument.
WRITERS = (*_get_members(np, "copyto fill_diagonal place put put_along_axis putmask"), operator.setitem)
# The monitor checks their arguments, so code may call them but not pass them on.
REFLECTIVE = (*TYPE_TESTS, *WRITERS, getattr, hasattr, setattr, delattr, vars, hash)
ITERATING = (*_get_members(builtins, "all any enumerate filter iter list map reversed set sum tuple zip"),)

_PURE_IDS, _NUMPY_IDS = frozenset(map(id, _PURE)), frozenset(map(id, _NUMPY))
_REFLECTIVE_IDS = frozenset(map(id, REFLECTIVE))

# A wrapper of NumPy's that only calls the function in its closure.
ERRSTATE_WRAPPER = np.errstate()(len).__code__

_READ_SEQUENCE = "copy count index __contains__ __getitem__ __iter__ __len__ __reversed__"
_READ_MAPPING = "copy fromkeys get items keys values __contains__ __getitem__ __iter__ __len__"
_READ_SET = "copy difference intersection isdisjoint issubset issuperset symmetric_difference union"
_READ_ARRAY = """
    all any argmax argmin argsort astype choose clip compress conj conjugate copy cumprod cumsum diagonal dot
    flatten item max mean min nonzero prod ravel repeat reshape round searchsorted squeeze std sum swapaxes
    take tobytes tolist trace transpose var view __getitem__ __len__"""
_WRITE_SEQUENCE = "append clear extend insert pop remove reverse __delitem__ __init__ __setitem__"
_WRITE_MAPPING = "clear move_to_end pop popitem setdefault update __delitem__ __init__ __setitem__"
# For each class written in C: (the methods that only read their receiver, those that change it).
_METHODS: dict[type, tuple[str, str]] = {
    object: ("__eq__ __init__ __ne__ __new__ __repr__ __str__", ""),
    tuple: (_READ_SEQUENCE, ""),
    list: (_READ_SEQUENCE, f"{_WRITE_SEQUENCE} sort"),
    collections.deque: (_READ_SEQUENCE, f"{_WRITE_SEQUENCE} appendleft extendleft popleft rotate"),
    **dict.fromkeys(MAPPINGS, (_READ_MAPPING, _WRITE_MAPPING)),
    set: (f"{_READ_SET} __contains__", "add clear difference_update discard pop remove update"),
    frozenset: (f"{_READ_SET} __contains__", ""),
    type({}.keys()): ("isdisjoint", ""),
    np.ndarray: (_READ_ARRAY, "fill partition put sort __setitem__"),
    np.generic: (f"{_READ_ARRAY} bit_count is_integer", ""),
    np.ufunc: ("accumulate outer reduce reduceat", ""),
    slice: ("indices", ""),
    itertools.chain: ("from_iterable", ""),
    types.GeneratorType: ("", "close send throw __next__"),
    BaseException: ("", "add_note with_traceback __init__"),
}
# What C code computes from the object alone. An array's other attributes need a guard on its values.
ARRAY_METADATA = frozenset({"dtype", "itemsize", "nbytes", "ndim", "shape", "size"})
COMPUTED_ATTRIBUTES = ARRAY_METADATA | {
    *"T mT real imag numerator denominator start stop step args value maxlen default_factory".split(),  # noqa: SIM905
    *"func keywords __func__ __self__ __name__ __qualname__ __module__ __doc__ __mro__ __bases__".split(),  # noqa: SIM905
}


def is_pure(item: Any) -> bool:
    """Whether `item` is a listed function or class, or a constant without state."""
    if id(item) in _PURE_IDS:
        return True
    if type(item) is np.ufunc:
        return vars(sys.modules.get("scipy.special", np)).get(item.__name__) is item
    return issubclass(type(item), (np.dtype, np.number, np.bool, np.str_, np.finfo, np.iinfo))


def is_numpy_function(item: Any) -> bool:
    return id(item) in _NUMPY_IDS or type(item) is np.ufunc


def is_reflective(item: Any) -> bool:
    return id(item) in _REFLECTIVE_IDS


def is_listed(item: Any, functions: tuple[Any, ...]) -> bool:
    return any(item is function for function in functions)


def get_method_effect(cls: type, name: str) -> typing.Literal["read", "write"] | None:
    """What the C method `name` does to a receiver of class `cls`, or None if it is not listed."""
    for base in cls.__mro__:
        readers, writers = _METHODS.get(base, ("", ""))
        if name in writers.split():
            return "write"
        if name in readers.split() or (base in ATOMS and name in vars(base) and name != "__getattribute__"):
            return "read"
    return None
