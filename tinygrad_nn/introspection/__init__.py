"""What does this code read, call and change? All that depends on CPython's frames and bytecode is here.

`Monitor` runs a call and accepts only the instructions, callables and objects that are listed. Read
opcodes.py, monitor.py and instructions.py first.
"""

from .errors import GuardError, SourceLocation
from .frames import is_from_signal_handler
from .guard import Guard
from .monitor import Monitor
from .observations import ShapeRead

__all__ = ["Guard", "GuardError", "Monitor", "ShapeRead", "SourceLocation", "is_from_signal_handler"]
