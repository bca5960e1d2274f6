"""`Sequential`, the composition of layers."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...autograd.context import override_context
from ...autograd.core import Value
from ..argument_validation import make_missing_return_error, require_function
from ..formatting import get_display_name
from ..module import Module
from ..padding.signatures import accepts_inputs
from ..padding.tracer import PaddingTracer, get_padding_tracer, trace_inputs
from ..tables import as_input


class Sequential(Module):
    """Layers or functions, applied in order: fₙ(...f₂(f₁(x))). A slice shares their weights.

    `model[index] = layer` replaces one. An existing optimiser does not get the new layer's parameters.

    Further inputs go to the first layer. With `lengths`, the input is a batch of padded sequences: each layer
    ignores the padding, or a ValueError names it. `lengths` may also be the last positional input, if there
    is a recurrent or attention layer or if the first layer has no other parameter for it.

    >>> from tinygrad_nn import Dense, relu, softmax
    >>> Sequential(Dense(4, 3, relu), Dense(3, 2), softmax)
    Sequential(
      0: Dense(4, 3, relu)  # 15 parameters
      1: Dense(3, 2)  # 8 parameters
      2: softmax
    )  # 23 parameters
    """

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for layer in layers:
            require_function("Sequential", layer)
        self.layers = list(layers)
        self._inherit_input_columns()

    def forward(self, x: Value, *more: Value, lengths: Value = None) -> Any:
        if more and lengths is None and self._is_last_input_lengths(1 + len(more)):
            more, lengths = more[:-1], more[-1]
        x = x if isinstance(x, tuple) else as_input(x)
        if (tracer := get_padding_tracer()) and tracer.is_continued_by(self, x, lengths):
            scope = tracer.scope
            try:
                return self._apply_layers(x, more, tracer)
            finally:
                tracer.scope = scope
        if lengths is None:
            return self._apply_layers(x, more, None)
        tracer, (x, *converted_inputs) = trace_inputs((x, *more), lengths)
        with override_context(tracer=tracer):
            return tracer.finish(self._apply_layers(x, converted_inputs, tracer))

    def _apply_layers(self, x: Value, more: Sequence[Value], tracer: PaddingTracer | None) -> Any:
        for index, layer in enumerate(self.layers):
            try:
                x = layer(x, *more) if tracer is None else tracer.call_layer(layer, index, x, *more)
            except ValueError as error:
                error.add_note(f"It happened in layer {index} of a Sequential.")
                raise
            if x is None:
                raise make_missing_return_error(f"{get_display_name(layer)}, layer {index} of a Sequential,")
            more = ()
        return x

    def _is_last_input_lengths(self, input_count: int) -> bool:
        if self.takes_lengths or not self.layers:
            return True
        if isinstance(first := self.layers[0], Sequential):
            return first._is_last_input_lengths(input_count)
        return not accepts_inputs(first, input_count)

    @property
    def takes_lengths(self) -> bool:
        return any(getattr(layer, "takes_lengths", False) for layer in self.layers)

    def children(self) -> Iterator[tuple[str, Any]]:
        layers = vars(self).get("layers", ())  # absent while a reference cycle is being unpickled
        attributes = [(name, item) for name, item in vars(self).copy().items() if name != "layers"]
        return iter([(str(index), layer) for index, layer in enumerate(layers)] + attributes)

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self.layers[index]
        sliced = Sequential(*self.layers[index])
        if self.input_columns and index.indices(len(self))[0] == 0:  # the slice takes the same input
            sliced.input_columns = self.input_columns
        return sliced

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        require_function("Sequential", layer)
        self.layers[operator.index(index)] = layer
        self._inherit_input_columns()

    def _inherit_input_columns(self) -> None:
        """The first layer gets a Tensor without column names, so this module must reorder the columns."""
        if self.layers and isinstance(first := self.layers[0], Module) and first.input_columns:
            self.input_columns = first.input_columns

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter(self.layers)
