"""The back end's interface: compiles a trace to a `Plan`, links it as a `Program`, runs it on an `Executor`.

trace -> simplify -> batch_axis -> tiling -> lowering and fusion -> scheduling -> codegen -> runtime

The passes base their decisions on passes/cost_model.py. `Plan.explain` prints the result.
"""

from .memory import DoubleBuffer, UnsupportedOpError
from .plan import Batching, compile_trace
from .runtime.executor import Executor
from .runtime.program import Program

__all__ = ["Batching", "DoubleBuffer", "Executor", "Program", "UnsupportedOpError", "compile_trace"]
