"""The compiler's interface. The packages above import only this module, which does not load llvmlite."""

from .frontend import eager_loops as eager_loops  # installs itself
from .frontend.batch_loop import Batches, BatchLoop, ValidationCall, select_rows
from .frontend.jit import Jitted, jit
from .frontend.policy import CompileRequest, forecast_call_count, settings
from .frontend.transforms import hessian, jacobian, vmap
from .runtime.blas import limit_blas_threads

__all__ = [
    "BatchLoop",
    "Batches",
    "CompileRequest",
    "Jitted",
    "ValidationCall",
    "forecast_call_count",
    "hessian",
    "jacobian",
    "jit",
    "limit_blas_threads",
    "select_rows",
    "settings",
    "vmap",
]
