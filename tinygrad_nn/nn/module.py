"""`Module`, the base class of layers and models."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from typing import Any, Self

from ..autograd.arrays import Array
from ..autograd.context import context
from ..autograd.core import Tensor
from ..autograd.locks import call_with_read_lock
from ..autograd.migration_hints import add_migration_hints
from ..introspection.references import is_library_class
from ..numpy_api.random import copy_with_same_streams
from . import attributes, migration_hints
from .argument_validation import make_missing_return_error, require_function
from .buffers import DeferredUpdates
from .columns import reorder_columns
from .eval_mode import EvalModeCheck
from .formatting import ModelFormatter
from .hooks import HookHandle, apply_forward_hooks
from .prediction import predict
from .state_dicts import IncompatibleKeys, collect_tensors, load_tensors
from .traversal import (
    Path,
    TreeNode,
    format_path,
    is_parameter,
    iter_unique,
    iter_with_aliases,
    traverse_members,
)

_TRANSIENT_SLOTS = ("_predictor", "_eval_mode_check", "_init_activations")


class Module(TreeNode):
    """A function that owns tensors. A subclass stores tensors and layers as attributes and defines `forward`.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factor = Tensor(2.0, requires_grad=True)
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> Scale().predict([1.0, 2.0])
    array([2., 4.])
    """

    # Slots are not in `vars(self)`, so the traversal does not visit them.
    __slots__ = ("_declarations", *_TRANSIENT_SLOTS)
    _eval_mode_check: EvalModeCheck
    _init_activations: set[str] | None  # while `__init__` runs, the names that a forward pass has assigned
    min_batch_size = 1  # `train` never makes the last batch smaller than this
    input_columns: tuple[str, ...] | None = None  # the column names of the training data
    split_seed: int | None = None  # seeds the validation split, so that repeated `train` calls reuse it
    opaque_attributes = ("input_columns", "split_seed")  # see introspection/structure.py
    _training = True
    _left_in_eval = False  # by `train` or `load`, rather than by the user
    _frozen = False
    _has_read_mode = False  # `.training` was read while `_left_in_eval`
    _forward_hooks: tuple[HookHandle, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_built_in = is_library_class(cls)

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        # Not in `__init_subclass__`, which runs before `@dataclass` adds its `__init__`.
        init: Any = cls.__init__
        if init is object.__init__:
            if args or kwargs:
                raise TypeError(f"{cls.__name__}() takes no arguments")
        elif getattr(init, "checked_init", None) is not init:
            cls.__init__ = _wrap_init(init)  # type: ignore[method-assign]
        module = super().__new__(cls)
        _clear_slots(module)
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Module.__slots__:
            super().__setattr__(name, value)
        elif self._init_activations is not None:
            attributes.require_parameters_are_kept(self, name, value)
            super().__setattr__(name, value)
        else:
            attributes.set_attribute(self, name, value)

    def __getstate__(self) -> Any:
        state: Any = super().__getstate__()
        instance_dict, slots = state
        return instance_dict, {name: value for name, value in slots.items() if name not in _TRANSIENT_SLOTS}

    def __setstate__(self, state: Any) -> None:
        instance_dict, slots = state if isinstance(state, tuple) else (state, {})
        _clear_slots(self)  # pickle protocols 0 and 1 do not call `__new__`
        vars(self).update(instance_dict or {})
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        attributes.restore_declarations(self)
        if self._left_in_eval:
            _attach_eval_mode_check([item for _, item in iter_unique(self)])

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        """The default deep copy, and a check that it shares no trainable parameter with `self`."""
        is_outermost = memo.setdefault(Module, self) is self
        reduction: Any = self.__reduce_ex__(4)
        constructor, arguments, *state = reduction
        duplicate: Self = constructor(*copy.deepcopy(arguments, memo))
        memo[id(self)] = duplicate
        if state and state[0] is not None:
            duplicate.__setstate__(copy.deepcopy(state[0], memo))
        if is_outermost:
            del memo[Module]
            _require_independent_copy(self, duplicate, memo)
        return duplicate

    def __sklearn_clone__(self) -> Self:
        """The clones of an estimator that has this module as a parameter must give equal fits."""
        return copy_with_same_streams(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hint = " Rename call to forward." if hasattr(self, "call") else ""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(self, x) method.{hint}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.input_columns and args and hasattr(args[0], "columns"):
            args = tuple(reorder_columns(args, self.input_columns))
        if self._is_built_in and not self._left_in_eval:
            result = self.forward(*args, **kwargs)
        else:
            result = _call_with_tracking(self, args, kwargs)
        if result is None:
            raise make_missing_return_error(f"{type(self).__name__}.forward")
        return apply_forward_hooks(self, args, kwargs, result) if self._forward_hooks else result

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args, output)` after each call. A result other than None replaces the output.

        Hooks run in the order of registration, or this one first with `prepend`. With `with_kwargs`, the call
        is `hook(module, args, kwargs, output)`. Returns a handle, whose `remove()` unregisters the hook.

        >>> from tinygrad_nn import Dense, Sequential
        >>> model, outputs = Sequential(Dense(4, 3), Dense(3, 2)), []
        >>> handle = model[0].register_forward_hook(lambda module, args, output: outputs.append(output))
        >>> model.predict([[1, 2, 3, 4]]).shape, outputs[0].shape
        ((1, 2), (1, 3))
        >>> handle.remove()
        """
        require_function("register_forward_hook", hook)
        handle, others = HookHandle(self, hook, with_kwargs), self._forward_hooks
        vars(self)["_forward_hooks"] = (handle, *others) if prepend else (*others, handle)
        return handle

    def predict(self, x: Any, /, *more: Any, **named: Any) -> Array:
        """The output as an array, computed in eval mode, without a graph and, if valid, in chunks.

        Axis 0 of every input is the batch axis, including keyword inputs such as `lengths=`.
        """
        if named:
            named = {name: table for name, table in named.items() if table is not None}
        return predict(self, (*x, *more) if isinstance(x, tuple) else (x, *more), named)

    def members(self) -> Iterator[tuple[str, Any]]:
        """(dotted name, item) for each member. A shared member is listed under each of its names."""
        return ((name, item) for name, item, _ in iter_with_aliases(self))

    def modules(self) -> list[Module]:
        """This module and all its submodules, without duplicates."""
        return [item for _, item in iter_unique(self) if isinstance(item, Module)]

    def named_tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers under each dotted name."""
        return collect_tensors(self, require_complete=False)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """`parameters()` with their dotted names. A shared parameter is listed under its first name."""
        return [(format_path(path), parameter) for path, parameter in self._list_parameters()]

    def parameters(self) -> list[Tensor]:
        """The trainable tensors, including frozen ones, without duplicates."""
        return [parameter for _, parameter in self._list_parameters()]

    def _list_parameters(self) -> list[tuple[Path, Tensor]]:
        parameters = []
        for path, item, _ in traverse_members(self):
            if isinstance(item, Tensor):
                if item.is_parameter:
                    parameters.append((path, item))
            elif isinstance(item, Module):
                attributes.require_parameters_in_containers(item)
        return parameters

    def zero_grad(self) -> None:
        """Clear the parameters' gradients, which otherwise accumulate over backward passes."""
        for parameter in self.parameters():
            parameter.grad = None

    @property
    def training(self) -> bool:
        # User code may read the mode in any method. A built-in module's mode affects only `forward`.
        if self._left_in_eval and not self._has_read_mode and not context.inference_mode:
            if context.is_in_eval_call or not self._is_built_in:
                vars(self)["_has_read_mode"] = True
            return False
        return self._training and not context.inference_mode

    def train(self, training: bool = True) -> Self:
        """Enable dropout and batch statistics. To fit a model, call the function `train`."""
        if not isinstance(training, bool):
            raise TypeError(
                "model.train() only sets the mode. To fit, call train(model, loss, data, optimizer)."
            )
        for _, item in iter_unique(self):
            if isinstance(item, Module):
                vars(item).update(_training=training, _left_in_eval=False)
            elif isinstance(item, Tensor) and item.pre_update_hook:
                item.pre_update_hook = None
        return self

    def eval(self) -> Self:
        """Disable dropout, and make batch norm use its running statistics."""
        return self.train(False)

    def leave_in_eval(self) -> None:
        """An implicit `eval()`. If the mode affects the output, a later parameter update raises."""
        leave_in_eval([self])

    def acts_on_mode(self) -> bool:
        """Whether this module itself depends on the mode. By default, whether `.training` has been read."""
        return self._has_read_mode

    def freeze(self, frozen: bool = True) -> Self:
        """Stop updates of the parameters and of batch norm's statistics. `freeze(False)` undoes it."""
        for parameter in self.parameters():
            parameter.requires_grad = not frozen
        for module in self.modules():
            module._frozen = frozen
        return self

    def state_dict(self) -> dict[str, Array]:
        """Copies of `named_tensors()`, with the keys and layouts of the matching PyTorch modules."""
        tensors = collect_tensors(self, require_complete=True)
        unique = dict.fromkeys(tensors.values())
        copies = call_with_read_lock(unique.keys, lambda: {tensor: tensor.numpy() for tensor in unique})
        return {name: copies[tensor] for name, tensor in tensors.items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy `state` into the tensors. A wrong key, shape or value range raises and changes nothing.

        With `strict=False`, a wrong key is skipped, and listed in the result.

        >>> from tinygrad_nn import Dense
        >>> Dense(3, 2).load_state_dict(Dense(3, 2, bias=False).state_dict(), strict=False)
        IncompatibleKeys(missing_keys=['bias'], unexpected_keys=[])
        """
        return load_tensors(self.named_tensors(), state, strict)

    def __repr__(self) -> str:
        return ModelFormatter(self).text

    def __dir__(self) -> list[str]:
        return [
            name
            for name in super().__dir__()
            if name not in migration_hints.MODULE_HINTS or hasattr(self, name)
        ]


# Otherwise the signature of a layer without an `__init__` would be (*args, **kwargs).
Module.__new__.__signature__ = inspect.signature(lambda cls: None)  # type: ignore[attr-defined]
add_migration_hints(Module, migration_hints.MODULE_HINTS)


def _clear_slots(module: Module) -> None:
    object.__setattr__(module, "_declarations", {})
    object.__setattr__(module, "_init_activations", None)


def _wrap_init(init: Callable[..., None]) -> Callable[..., None]:
    """A subclass's `__init__`, followed by the declaration of the state that it created."""

    @wraps(init)
    def checked_init(self: Module, /, *args: Any, **kwargs: Any) -> None:
        if self._init_activations is not None:  # called through super().__init__
            return init(self, *args, **kwargs)
        activation_names, submodules, outer_modules = set[str](), list[Module](), context.new_modules
        object.__setattr__(self, "_init_activations", activation_names)
        context.new_modules = submodules
        try:
            init(self, *args, **kwargs)
        except TypeError:
            if init.__module__.startswith(__package__):  # a user's class defines its own keywords
                migration_hints.reject_foreign_keywords(type(self), init, kwargs)
            raise
        finally:
            object.__setattr__(self, "_init_activations", None)
            context.new_modules = outer_modules
        attributes.declare_attributes(self, activation_names)
        if outer_modules is not None:
            outer_modules += [self, *submodules]
        else:
            for submodule in submodules:
                attributes.refresh_array_digests(submodule)

    checked_init.checked_init = checked_init  # type: ignore[attr-defined]
    return checked_init


def _call_with_tracking(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `module.forward`, recording reads of `.training` and deferring buffer updates."""
    activation_names = module._init_activations
    previous_values = {} if activation_names is None else attributes.get_values(module)
    was_in_eval_call, outer_updates = context.is_in_eval_call, context.deferred_updates
    is_outermost = not module._is_built_in and (outer_updates is None or not outer_updates.is_active())
    deferred = DeferredUpdates() if is_outermost else outer_updates
    try:
        context.is_in_eval_call, context.deferred_updates = was_in_eval_call or module._left_in_eval, deferred
        result = module.forward(*args, **kwargs)
        return deferred.commit(result) if is_outermost and deferred.updates else result
    finally:
        context.is_in_eval_call, context.deferred_updates = was_in_eval_call, outer_updates
        if is_outermost:
            deferred.unbind_temporaries()
        if activation_names is not None:
            activation_names.update(attributes.get_values(module).keys() - previous_values.keys())


def _require_independent_copy(original: Module, duplicate: Module, memo: dict[Any, Any]) -> None:
    members = {id(item): item for _, item in iter_unique(original)}
    explicitly_shared = [item for key, item in members.items() if memo.get(key) is item]
    hooks = [handle.hook for module in duplicate.modules() for handle in module._forward_hooks]
    for root, hint in (
        (duplicate, "Keep the layer as an attribute of a Module and call it in forward, or freeze it."),
        ({"hooks": hooks}, "Remove that forward hook first, or make it a method of the model."),
    ):
        for path, item in iter_unique(root, skip=explicitly_shared):
            if id(item) in members and is_parameter(item) and item.requires_grad:
                raise TypeError(
                    f"a deep copy of {type(original).__name__} would share the parameter {format_path(path)} "
                    "with the original, because a function references it and functions are not copied. "
                    + hint
                )


def leave_in_eval(modules: Iterable[Module]) -> None:
    """`Module.leave_in_eval` for modules that make up one model, such as those that a function calls."""
    members = [item for _, item in iter_unique(list(modules))]
    for item in members:
        if isinstance(item, Module):
            vars(item).update(_training=False, _left_in_eval=True)
    _attach_eval_mode_check(members)


def _attach_eval_mode_check(members: list[Any]) -> None:
    """Install the hook that rejects parameter updates while an implicit eval mode affects the output."""
    layers = [item for item in members if isinstance(item, Module)]
    if not layers:
        return
    check = getattr(layers[0], "_eval_mode_check", None)
    if check is None or not check.is_reusable_for(layers):  # a new object would invalidate compiled code
        check = EvalModeCheck(layers)
        object.__setattr__(layers[0], "_eval_mode_check", check)
    for parameter in filter(is_parameter, members):
        parameter.pre_update_hook = check
