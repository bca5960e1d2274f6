"""All inspection of frames and bytecode in this package.

`no_grad` and `Tensor`'s conversions need it, and they are below introspection/ in the import order.
"""

import dis
import inspect
import sys
import traceback
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_SUSPENDABLE_FLAGS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SCIPY_OPTIMIZERS = {"minimize", "least_squares", "leastsq", "curve_fit", "root", "fsolve", "check_grad"}
_CONVERSION_MODULES = [f"{__package__}.{name}" for name in ("conversions", "methods", "numpy_dispatch")]
_INTERMEDIATE_MODULES = ("scipy.", "numpy.", *_CONVERSION_MODULES)


def require_no_suspension(frame: FrameType) -> None:
    """Raise if the `with no_grad():` block that `frame` is entering contains a `yield` or an `await`."""
    if not frame.f_code.co_flags & _SUSPENDABLE_FLAGS or not _can_block_suspend(frame.f_code, frame.f_lasti):
        return
    if frame.f_back and frame.f_back.f_globals.get("__name__") == "contextlib":
        return  # a user's own context manager, which is intended to affect its caller
    raise RuntimeError(
        "this `with no_grad():` block contains a yield or an await, so it would also disable gradients for "
        "the code that runs while it is suspended. Compute inside the block, and yield or await after it."
    )


@lru_cache
def _can_block_suspend(code: CodeType, entry_offset: int) -> bool:
    """An instruction is inside a `with` block if an exception there would reach the block's handler."""
    bytecode: Any = dis.Bytecode(code)

    def get_handlers(offset: int) -> list[int]:
        for entry in bytecode.exception_entries:
            if entry.start <= offset < entry.end:
                return [entry.target, *get_handlers(entry.target)]
        return []

    block_offset = next(instruction.offset for instruction in bytecode if instruction.offset > entry_offset)
    block_handler = get_handlers(block_offset)[:1]
    yield_offsets = [instruction.offset for instruction in bytecode if instruction.opname == "YIELD_VALUE"]
    return any(handler in block_handler for offset in yield_offsets for handler in get_handlers(offset))


def is_called_by_scipy_optimizer() -> bool:
    """Whether a SciPy optimiser's own code is the caller, rather than a user's function that it has called.

    The optimisers convert the results of `fun`, `jac` and `hess` with `np.atleast_1d`, which elsewhere keeps
    a Tensor a Tensor, and with `np.asarray`, which elsewhere rejects a result that requires a gradient.
    """
    frame: Any = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(_INTERMEDIATE_MODULES):
        if module.startswith("scipy.optimize.") and frame.f_code.co_name in _SCIPY_OPTIMIZERS:
            return True
        frame = frame.f_back
    return False


def find_calling_scipy_function() -> str | None:
    """For an error message: the SciPy function that the user called, if it is converting a tensor."""
    name = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("scipy."):
            # The frame may be that of a decorator, whose closure holds the wrapped function.
            wrapped = filter(inspect.isfunction, map(frame.f_locals.get, frame.f_code.co_freevars))
            candidates = [(module, frame.f_code.co_name), *[(f.__module__, f.__name__) for f in wrapped]]
            name = next(filter(None, [_get_public_name(*x) for x in candidates]), "this function of SciPy")
        elif module.partition(".")[0] not in ("numpy", "tinygrad_nn"):
            break
    return name


def _get_public_name(module: str, name: str) -> str | None:
    package = module.partition("._")[0]
    return f"{package}.{name}" if hasattr(sys.modules.get(package), name) else None
