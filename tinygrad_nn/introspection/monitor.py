"""`Monitor` runs a call, checks each instruction before it executes, and collects the call's guards."""

import sys
import traceback
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from ..autograd.context import context, get_context_values, override_context
from ..autograd.core import Tensor
from ..autograd.tree_util import is_record
from ..ir.base_tracer import Abort
from . import classes, events, frames
from .calls import is_monitored
from .errors import GuardError, HandledExceptionError, ProxyError, SourceLocation, StoreError
from .guard import Subject
from .guard_builder import Depth, GuardBuilder
from .instructions import InstructionChecker
from .observations import Observations, ShapeRead
from .opcodes import Instruction, OpcodeClass, decode, get_unclassified_opcodes
from .purity import PurityProof


class _MonitoredCode(NamedTuple):
    code: CodeType
    instructions: dict[int, Instruction]
    is_user_code: bool  # a message may name its lines


class _PendingTest(NamedTuple):
    """A type test that awaits its instruction's result."""

    get_outcome: Callable[[Any], Any]
    site: tuple[int, int]  # the id of the code, and the offset
    may_see_proxy: bool  # trusted code may run the standard library's tests of numbers in only one run


class Monitor:
    """With `abort`, `run` raises `GuardError` before the first construct that is not accepted. Without it,
    the call completes, and `error` holds that construct. `allow_stores` accepts side effects on Python
    objects. `on_tensor` is called for each external Tensor, before the call can change it.
    """

    def __init__(
        self,
        abort: bool = False,
        allow_stores: bool = False,
        on_tensor: Callable[[Tensor], None] | None = None,
    ) -> None:
        self.builder = GuardBuilder(on_tensor)
        self.observations = Observations(self.builder)
        self.error: GuardError | None = None
        self.outer: Any = None  # the monitor of an enclosing call
        self.last_instruction: tuple[Instruction, list[Any]] | None = None  # of user code, with its operands
        self._checker = InstructionChecker(self.builder, self.observations)
        self._checker.allow_buffers = not abort
        self._abort, self._allow_stores = abort, allow_stores
        self._is_receiving = False
        self._codes: dict[int, _MonitoredCode] = {}  # by id, since hashing a code object is slow
        self._local_codes: dict[int, CodeType] = {}  # of the functions that the call has defined
        self._started_functions: set[int] = set()
        self._pending_tests: dict[FrameType, _PendingTest] = {}
        self._path: set[tuple[int, int]] = set()
        self._real_path: set[tuple[int, int]] | None = None
        self._interrupt: BaseException | None = None
        self._pure_functions: dict[int, bool] = {}

    @property
    def location(self) -> SourceLocation | None:
        return self.builder.location

    @property
    def shape_reads(self) -> list[ShapeRead]:
        return self.observations.shape_reads

    def add_root(self, item: Any, name: str, is_input: bool = False) -> None:
        """`item` existed before the call. If it `is_input`, the caller's signature covers it, not guards."""
        if self.builder.location is None:
            self.builder.location = _get_definition_location(item) or get_caller_location()
        self.builder.add(item, name, is_input)

    def compile_guard(self) -> Callable[[], bool] | None:
        """A test of whether the call would read the same again, or None if that is too large to check."""
        return None if self.builder.size_error else self.builder.guard.compile()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.outer, flags = context.monitor, get_context_values()
        try:
            if unclassified := get_unclassified_opcodes():
                self.refuse(f"Python has the unknown opcode {min(unclassified)}", "Use Python 3.14 or 3.15.")
            if not frames.is_layout_supported():
                self.refuse("this version of Python cannot be monitored", "Use CPython 3.14 or 3.15.")
                return function(*args, **kwargs)
            result = events.events_enabled.call(self._call, function, args, kwargs)
        finally:
            vars(context).update(flags)  # an abort may have skipped the end of a `with` block
            self.outer = None
            self._pending_tests.clear()
            if interrupt := self._interrupt:
                self._interrupt = None
                raise interrupt
        if not self._allow_stores:
            self._attempt(self._require_unchanged_state)
        if self.error and self._abort:  # user code caught it
            raise self.error
        return result

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._is_receiving = False
        try:
            context.monitor = self
            events.probe()
            if not self._is_receiving:
                self.refuse("a debugger or a profiler kept it from being monitored", "Run it without.")
            self._attempt(self._checker.check_call, function, list(args), kwargs)
            return function(*args, **kwargs)
        finally:
            context.monitor = self.outer

    def run_traced(
        self, is_proxy: Callable[[Any], bool], function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Repeat the call on proxies. It must take the path of `run`, and aborts before any side effect."""
        self._real_path = self._path if self._real_path is None else self._real_path
        self._path, self._abort, self.error = set(), True, None
        self.observations.start_traced_run(is_proxy)
        if all(classes.is_library_code(item.code) for item in self._codes.values()):
            with override_context(monitor=self):  # only the library ran, and it keeps to its path
                return function(*args, **kwargs)
        result = self.run(function, *args, **kwargs)
        if self._path != self._real_path:
            raise _get_path_error(self.location)
        return result

    # What trusted code asks of its monitors

    def refuse(self, reason: str, hint: str) -> None:
        self._reject(GuardError(reason, hint))
        if self.outer:
            self.outer.refuse(reason, hint)

    def guard_purity(self, function: Callable[..., Any], name: str) -> bool:
        """Whether `function` is pure for all arguments. If so, it must stay so, and need not be monitored."""
        if id(function) not in self._pure_functions:
            proof = PurityProof(function)
            self._pure_functions[id(function)] = proof.is_proven
            if proof.is_proven:
                self.builder.guard.require(
                    f"{self.builder.guard.bind(proof)}.holds()", Subject(name, self.location)
                )
            else:
                self._attempt(self.builder.use_part, function, name)
        return self._pure_functions[id(function)]

    # Events

    def on_start(self, frame: FrameType) -> bool:
        if frame.f_code is events.probe.__code__:
            self._is_receiving = True
            return False
        code_id = id(frame.f_code)
        is_obtained = code_id in self.builder.external_code_ids or code_id in self._local_codes
        if is_obtained or not _is_library_module(str(frame.f_globals.get("__name__"))):
            self._attempt(self._check_start, frame)
        return code_id in self._codes

    def on_reflection(self, frame: FrameType) -> None:
        self._attempt(self._check_reflection, frame)

    def on_instruction(self, frame: FrameType, offset: int) -> None:
        if monitored := self._codes.get(id(frame.f_code)):
            instruction = monitored.instructions[offset]
            if instruction.opcode_class is not OpcodeClass.LOCAL or self._pending_tests:
                self._attempt(self._check_instruction, frame, offset, instruction, monitored.is_user_code)

    def _attempt(self, check: Callable[..., Any], *arguments: Any) -> None:
        if self.error and not self._abort:
            return
        try:
            check(*arguments)
        except GuardError as error:
            if not (self._allow_stores and isinstance(error, StoreError)):
                self._reject(error)
        except Exception as error:  # an unusual object must stop the compiler, never the user's program
            if frames.is_from_signal_handler(error):
                self._reject(HandledExceptionError(error), can_raise=False)  # the check did not finish
                raise
            self._reject(
                GuardError(f"it uses an object that cannot be examined ({error!r})", "Use it outside.")
            )

    def _reject(self, error: GuardError, can_raise: bool = True) -> None:
        error.location = error.location or self.location
        self.error = self.error or error
        if self._abort and can_raise:
            raise self.error from None

    # Checks

    def _check_start(self, frame: FrameType) -> None:
        code, function = frame.f_code, frames.get_function(frame)
        is_external = id(function) in self.builder.externals
        if not (is_external and is_monitored(function)) and id(code) not in self._local_codes:
            if not is_external and not _is_outside_the_call(frame):
                raise GuardError(
                    f"it runs {code.co_qualname} ({code.co_filename}) by a route that cannot be followed",
                    "Call that function by its name, or outside.",
                )
            return
        if id(code) not in self._codes:
            self._codes[id(code)] = _MonitoredCode(code, decode(code), self._is_user_code(frame))
        if is_external and id(function) not in self._started_functions:
            self._started_functions.add(id(function))
            self._checker.start_function(function)
        self._checker.use(*frames.get_variadic_arguments(frame))

    def _is_user_code(self, frame: FrameType) -> bool:
        filename, module_name = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if filename.startswith(classes.PACKAGE_DIRECTORY) or classes.is_standard_library(module_name):
            return False
        is_generated = frame.f_code.co_qualname.startswith("__create_fn__") or module_name.startswith(
            "namedtuple_"
        )
        is_dependency = "-packages" in filename and self.location and "-packages" not in self.location.file
        return not is_generated and not is_dependency

    def _check_reflection(self, frame: FrameType) -> None:
        """A traversal of a module or a pytree reads every attribute of its first argument."""
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        item = frame.f_locals.get(names[0]) if names else None
        if self.builder.needs_guards(item) and not issubclass(type(item), Tensor | type):
            if is_record(item):
                self.builder.use_all_attributes(
                    item, max(self.builder.externals[id(item)].depth, Depth.STRUCTURE)
                )
            elif classes.get_trusted_names(type(item)) and not hasattr(type(item), "is_function_wrapper"):
                self.builder.use_all_attributes(item, Depth.STRUCTURE)

    def _check_instruction(
        self, frame: FrameType, offset: int, instruction: Instruction, is_user_code: bool
    ) -> None:
        opcode_class = instruction.opcode_class
        if frame in self._pending_tests:
            self._finish_type_test(frame, instruction)
        if opcode_class is OpcodeClass.LOCAL:
            return
        operands = frames.get_operands(frame, instruction.operand_count)
        if opcode_class is OpcodeClass.HANDLE_EXCEPTION:
            return self._check_handler(operands[0])
        if is_user_code and not self.error and not isinstance(sys.exception(), Abort):
            self.builder.location, self.last_instruction = instruction.location, (instruction, operands)
        self.observations.in_user_code = not classes.is_library_code(frame.f_code)
        if is_user_code:
            self._path.add(step := (id(frame.f_code), offset))
            if self._real_path is not None and step not in self._real_path and not sys.exception():
                raise _get_path_error(self.location)
        if opcode_class is OpcodeClass.MAKE_FUNCTION:
            self._local_codes[id(operands[0])] = operands[0]
        elif opcode_class is OpcodeClass.LOOP:
            if self.error:  # a loop around a bare `except` would never end
                raise self.error
        elif outcome := self._checker.check_instruction(instruction, frame, operands):
            may_see_proxy = is_user_code or any(issubclass(type(item), Tensor) for item in operands)
            self._pending_tests[frame] = _PendingTest(outcome, (id(frame.f_code), offset), may_see_proxy)

    def _finish_type_test(self, frame: FrameType, following: Instruction) -> None:
        get_outcome, site, may_see_proxy = self._pending_tests.pop(frame)
        if following.opcode_class is not OpcodeClass.HANDLE_EXCEPTION:
            self.observations.record_type_test(
                site, get_outcome(frames.get_operands(frame, 1)[0]), may_see_proxy
            )

    def _check_handler(self, exception: BaseException) -> None:
        """An exception that only monitored code raised and passed on is a consequence of the guards."""
        if isinstance(exception, Abort | GuardError | GeneratorExit):
            return
        frames_passed = [frame for frame, _ in traceback.walk_tb(exception.__traceback__)]
        is_interrupt = isinstance(exception, KeyboardInterrupt) or frames.is_from_signal_handler(exception)
        if is_interrupt and self._abort:  # this run will be discarded, so its handler must not consume it
            self._interrupt = exception
        if is_interrupt or any(id(frame.f_code) not in self._codes for frame in frames_passed):
            self._reject(HandledExceptionError(exception), can_raise=False)  # the stack is in transition

    def _require_unchanged_state(self) -> None:
        """Trusted code and C code may have changed what the call read."""
        if changed := self.builder.guard.get_failed_guards():
            # The attribute that changed says more than "its attributes".
            subject = min(changed, key=lambda subject: subject.name.endswith("'s attributes"))
            error = StoreError(subject.name, subject.location)
            if all(subject.is_library_state for subject in changed):
                error.hint, error.is_transient = "Switch modes and freeze layers outside the function.", True
            raise error


def _get_path_error(location: SourceLocation | None) -> ProxyError:
    return ProxyError(
        "it takes another path when its arrays and numbers are traced",
        "Use only the methods and functions that Tensors support.",
        location,
    )


@lru_cache(maxsize=1024)
def _is_library_module(name: object) -> bool:
    """A function of these that monitored code has not obtained is called only by C code or trusted code."""
    package = classes.get_package(name)
    is_dependency = package in ("numpy", "scipy") or classes.is_standard_library(name)
    return is_dependency or classes.is_trusted_module(name) or package.startswith("namedtuple_")


def _is_outside_the_call(frame: FrameType) -> bool:
    """A signal handler is not part of the call, and nor is the first import of a module by trusted code."""
    if _is_library_module(str(frame.f_globals.get("__name__"))):
        return True
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code is Monitor.run.__code__:
            break
        if caller.f_code.co_filename.startswith("<frozen importlib") or frames.is_signal_handler(caller):
            return True
    return False


def _get_definition_location(item: Any) -> SourceLocation | None:
    code = item.__code__ if type(item) is FunctionType else None
    if code is None or classes.is_library_code(code):
        return None
    return SourceLocation(code.co_filename, code.co_firstlineno)


def get_caller_location() -> SourceLocation | None:
    """The line that called the library."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not classes.is_library_code(frame.f_code):
            return SourceLocation(frame.f_code.co_filename, line)
    return None
