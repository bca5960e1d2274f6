"""What monitored code has learnt about its arrays, other than their values."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import NUMPY_ERROR_STATE
from ..autograd.core import Tensor
from .errors import GuardError, ProxyError, SourceLocation
from .guard import Subject
from .guard_builder import GuardBuilder

NUMBERS = (int, float, complex, np.generic)
ARRAY_LIKE = (Tensor, np.ndarray, *NUMBERS)


class ShapeRead(NamedTuple):
    """User code read the lengths of these axes. `value` is None if C code read them of unknown arrays."""

    value: Any
    axes: tuple[int, ...]
    location: SourceLocation | None


def _traps_floating_point_errors() -> bool:
    return not {"ignore", "warn"}.issuperset(np.geterr().values())


class Observations:
    def __init__(self, builder: GuardBuilder) -> None:
        self._builder = builder
        self.shape_reads: list[ShapeRead] = []
        self.in_user_code = True
        self.reads_requires_grad = False
        self.is_proxy: Callable[[Any], bool] = lambda value: False
        self._outcomes: dict[tuple[int, int], list[Any]] = defaultdict(list)
        self._expected_outcomes: dict[tuple[int, int], list[Any]] | None = None
        self._checked_settings: Any = None  # NumPy's error settings at the last check
        self._caller_traps = _traps_floating_point_errors()

    def start_traced_run(self, is_proxy: Callable[[Any], bool]) -> None:
        self._expected_outcomes = (
            self._expected_outcomes if self._expected_outcomes is not None else self._outcomes
        )
        self._outcomes, self.is_proxy = defaultdict(list), is_proxy

    def record_shape_read(self, value: Any, key: Any = None) -> None:
        """`key` indexes the shape."""
        if self.in_user_code and (value is None or issubclass(type(value), Tensor | np.ndarray)):
            axes: Any = () if value is None else range(value.ndim)
            if type(key) is slice or (type(key) is int and -len(axes) <= key < len(axes)):
                axes = axes[key] if type(key) is slice else [axes[key]]
            self.shape_reads.append(ShapeRead(value, tuple(axes), self._builder.location))

    def record_type_test(self, site: tuple[int, int], outcome: Any, may_see_proxy: bool) -> None:
        """In the traced run, each test of an array or a number must give the real run's outcome."""
        outcomes = self._outcomes[site]
        outcomes.append(outcome)
        if self._expected_outcomes is not None and may_see_proxy:
            expected = self._expected_outcomes[site][len(outcomes) - 1 : len(outcomes)]
            if not expected or expected[0] is not outcome:
                raise ProxyError(
                    "it tests the type of an array or a number, which is a proxy in the trace",
                    "Make that test outside the function, or convert with Tensor(x) whatever the type.",
                )

    def check_identity_test(self, a: Any, b: Any) -> None:
        """The signature fixes which inputs are one object, and nothing else about their identity."""
        externals = [self._builder.externals.get(id(item)) for item in (a, b)]
        is_input = [external is not None and external.is_input for external in externals]
        is_proxy = self.is_proxy(a) or self.is_proxy(b)
        if all(is_input):
            return
        if is_proxy:
            is_fixed = not all(issubclass(type(item), ARRAY_LIKE) for item in (a, b))
        elif type(a) is not type(b):
            is_fixed = True
        elif any(is_input):
            is_fixed = not all(externals)
        else:  # guards and signatures take equal values for each other
            is_fixed = type(a) not in (int, float, complex, str, bytes, range, slice)
        if not is_fixed:
            error = ProxyError if is_proxy else GuardError
            raise error("it compares an argument or a number with `is`", "Use ==, or pass the outcome.")

    def check_error_settings(self, operands: Sequence[Any]) -> None:
        """NumPy may compute on `operands`, and compiled code raises no floating-point error."""
        settings = NUMPY_ERROR_STATE.get()
        if settings is self._checked_settings or not self.in_user_code:
            return
        if any(issubclass(type(operand), Tensor) for operand in operands):
            return
        if _traps_floating_point_errors():
            raise GuardError(
                "it computes on arrays while np.errstate acts on errors", "Check the result instead."
            )
        self._checked_settings = settings
        if not self._caller_traps:  # else the call has chosen its own settings
            bind = self._builder.guard.bind
            is_unchanged = f"{bind(NUMPY_ERROR_STATE)}.get() is {bind(settings)}"
            expression = f"{is_unchanged} or not {bind(_traps_floating_point_errors)}()"
            self._builder.guard.require(expression, Subject("np.errstate", self._builder.location))
