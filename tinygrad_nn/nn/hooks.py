"""Forward hooks: functions that observe or replace a module's output.

A module's hooks are the tuple `_forward_hooks` in its `vars`, which has that key only while there is a hook.
Compiled code guards those attributes, so it is invalid after a registration and valid again after a removal.
"""

from collections.abc import Callable
from typing import Any, Self

from ..autograd.context import context


class HookHandle:
    """One registered hook. `remove()`, or the end of a `with` block, unregisters it.

    The traversal does not enter this class, so what `hook` references is not a member of `module`.
    """

    def __init__(self, module: Any, hook: Callable[..., Any], with_kwargs: bool) -> None:
        self.module, self.hook, self.with_kwargs = module, hook, with_kwargs

    def apply(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        """The hook's result, or `output` if that is None."""
        arguments = (module, args, kwargs, output) if self.with_kwargs else (module, args, output)
        tracer = context.tracer
        replacement = tracer.call_forward_hook(self.hook, *arguments) if tracer else self.hook(*arguments)
        return output if replacement is None else replacement

    def remove(self) -> None:
        if remaining := tuple(handle for handle in self.module._forward_hooks if handle is not self):
            vars(self.module)["_forward_hooks"] = remaining
        else:
            vars(self.module).pop("_forward_hooks", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def apply_forward_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    for handle in module._forward_hooks:
        output = handle.apply(module, args, kwargs, output)
    return output
