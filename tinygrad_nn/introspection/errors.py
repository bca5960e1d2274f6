"""How the monitor reports a construct that it does not accept."""

from typing import NamedTuple


class SourceLocation(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class GuardError(BaseException):
    """A call does something that guards cannot cover. A user's `except Exception` does not catch it.

    `is_transient` means that the next call is likely to be free of the construct.
    """

    def __init__(
        self, reason: str, hint: str, location: SourceLocation | None = None, is_transient: bool = False
    ) -> None:
        super().__init__(reason, hint)
        self.reason, self.hint, self.location, self.is_transient = reason, hint, location, is_transient

    def __str__(self) -> str:
        return f"{self.location}: " * bool(self.location) + f"{self.reason}. {self.hint}"


class StoreError(GuardError):
    """The call writes to an object that existed before it."""

    def __init__(self, name: str, location: SourceLocation | None = None) -> None:
        super().__init__(
            f"it changes {name}, which compiled code would not do again",
            "Return the value and store it outside, or keep it in a Tensor and assign to its .data.",
            location,
        )


class HandledExceptionError(GuardError):
    """User code handled an exception that may depend on tensor values, so this call's path is not general."""

    def __init__(self, exception: BaseException) -> None:
        super().__init__(
            f"it handles a {type(exception).__name__} that depends on the values of this call",
            "A later call in which nothing is raised can be compiled.",
        )


class ProxyError(GuardError):
    """The traced run can tell a proxy from the array or number that it replaces."""
