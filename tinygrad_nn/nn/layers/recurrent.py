"""`RNN`, `GRU` and `LSTM`, for sequences of shape (batch, time, features)."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ...autograd.core import Tensor, Value, as_tensor
from ...autograd.tensor_util import set_label
from ...ir.base_tracer import intrinsic
from ...numpy_api.math import astype
from ...numpy_api.random import Seed, get_generator
from ...numpy_api.shapes import broadcast_to, moveaxis, stack, unstack
from ...ops.elementwise import relu, sigmoid, tanh, where
from ...transforms.loops import scan_cell
from ..argument_validation import require_sizes
from ..formatting import format_layer
from ..hooks import apply_forward_hooks
from ..init import Init, create_parameter
from ..module import Module
from ..padding.masks import build_input_mask, fill_padding, require_sequences
from ..padding.tracer import call_with_lengths, get_padding_tracer
from .dense import dense
from .dropout import Dropout

type Parts = list[Value]
# Maps (input pre-activations, hidden pre-activations, state) to the next state, whose first part is h.
type Cell = Callable[[Tensor, Tensor, Parts], Parts]


class _Recurrent(Module):
    gates: ClassVar[int]
    state_count: ClassVar[int]
    takes_lengths = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        *,
        dropout: float = 0.0,
        bidirectional: bool = False,
        last: bool = False,
        batch_first: bool = True,
        init: Init | None = None,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        layer = type(self).__name__
        require_sizes(layer, input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        if not batch_first:
            raise ValueError(f"{layer}: the layout must be (batch, time, features). Pass x.swapaxes(0, 1).")
        if dropout and num_layers == 1:
            warnings.warn(
                f"{layer}: dropout acts between its layers, but num_layers is 1. Add a Dropout after it.",
                stacklevel=2,
            )
        self.input_size, self.hidden_size = int(input_size), int(hidden_size)
        self.num_layers = int(num_layers)
        self.directions, self.last = ["", "_reverse"][: 1 + bidirectional], last
        rng, limit, gate_size = get_generator(rng), hidden_size**-0.5, self.gates * self.hidden_size
        uniform: Init = lambda shape, rng: rng.uniform(-limit, limit, shape)  # noqa: E731
        biases = dict.fromkeys(["bias_ih", "bias_hh"] if bias else [], (gate_size,))
        for layer_index in range(num_layers):
            layer_input_size = self.hidden_size * len(self.directions) if layer_index else self.input_size
            shapes = {"weight_ih": (gate_size, layer_input_size), "weight_hh": (gate_size, self.hidden_size)}
            for direction in self.directions:
                for kind, shape in (shapes | biases).items():
                    name = f"{kind}_l{layer_index}{direction}"
                    initializer = init if init and kind in shapes else uniform
                    setattr(self, name, create_parameter(initializer, shape, rng, dtype, name))
        self.dropout = Dropout(dropout, rng=rng) if dropout else None

    def _get_cell(self) -> Cell:
        raise NotImplementedError

    def forward(self, x: Value, lengths: Value = None) -> Value:
        first = lengths[0] if type(lengths) is tuple and lengths else lengths  # an LSTM's state is a pair
        if len(shape := getattr(first, "shape", ())) > 1:
            raise ValueError(
                f"{self.describe()}: the second argument is lengths, of shape (batch,), got shape {shape}. "
                "To start from a state, write outputs, state = layer.unroll(x, state)."
            )
        return self._run_sequence(x, None, lengths)[0]

    def unroll(self, x: Value, state: Any = None, lengths: Value = None) -> tuple[Tensor, Any]:
        """The layer's output and its final state, from which a later call can continue. None means zeros.

        A state has PyTorch's shape, (layers · directions, batch, hidden), and an LSTM's is a pair (h, c).

        >>> layer, x = GRU(3, 5), np.ones((2, 7, 3))
        >>> _, state = layer.unroll(x[:, :4])
        >>> rest, state = layer.unroll(x[:, 4:], state)
        >>> np.allclose(rest.data, layer(x).data[:, 4:], atol=1e-6), state.shape
        (True, (1, 2, 5))
        """
        outputs, final_states = self._run_sequence(x, state, lengths)
        parts = tuple([stack(part) for part in zip(*final_states, strict=True)])
        outputs = apply_forward_hooks(self, (x,), {"state": state, "lengths": lengths}, outputs)
        return outputs, parts if self.state_count > 1 else parts[0]

    def _run_sequence(self, x: Value, state: Any, lengths: Value) -> tuple[Tensor, list[Parts]]:
        """The output, and the final state of each layer and direction."""
        x = astype(as_tensor(x), vars(self)["weight_ih_l0"].dtype)
        require_sequences(self, x, "input_size", self.input_size)
        # A sequence that is fed in chunks may have ended in an earlier chunk. A layer inside a user's block
        # inherits the model's lengths, in which attention allows 0.
        tracer = get_padding_tracer()
        is_inherited = tracer is not None and lengths is None and tracer.scope.layer is not self
        min_length = 1 if state is None and not is_inherited else 0
        return call_with_lengths(self, partial(self._run_layers, state, min_length), x, lengths, time_axis=1)

    def _run_layers(
        self, state: Any, min_length: int, unmasked: Tensor, lengths: Value
    ) -> tuple[Tensor, list[Parts]]:
        x = unmasked
        initial_states = iter(self._get_initial_states(state, x))
        mask = None if lengths is None else build_input_mask(self, lengths, x, 1, min_length)
        x = fill_padding(x, mask)
        final_states: list[Parts] = []
        for layer_index in range(self.num_layers):
            x = self.dropout(x) if layer_index and self.dropout else x
            outputs = []
            for direction in self.directions:
                sequence, *final_state = apply_recurrent_cell(
                    x,
                    mask,
                    *self._get_weights(f"l{layer_index}{direction}"),
                    *next(initial_states),
                    cell=self._get_cell(),
                    state_count=self.state_count,
                    reverse=bool(direction),
                )
                outputs.append(
                    final_state[0] if self.last and layer_index == self.num_layers - 1 else sequence
                )
                final_states.append(final_state)
            x = _concatenate_directions(outputs)
        x = x if self.last else fill_padding(x, mask)
        state_inputs = [] if state is None else [state]
        return set_label(x, type(self).__name__, [unmasked, *state_inputs, *self.parameters()]), final_states

    def _get_initial_states(self, state: Any, x: Tensor) -> list[Parts]:
        """For each layer and direction, the parts of its state. No parts mean zeros."""
        shape = (self.num_layers * len(self.directions), len(x), self.hidden_size)
        if state is None:
            return [[]] * shape[0]
        is_tuple = isinstance(state, tuple) or (isinstance(state, list) and self.state_count > 1)
        parts = [astype(as_tensor(item), x.dtype) for item in (state if is_tuple else [state])]
        if [item.shape for item in parts] != [shape] * self.state_count:
            expected = "a state" if self.state_count == 1 else "a pair (h, c) as its state, each"
            raise ValueError(
                f"{self.describe()}: expected {expected} of shape (layers · directions, batch, hidden) = "
                f"{shape}, got {' and '.join(str(item.shape) for item in parts) or 'nothing'}. "
                "Pass what unroll returned for the same batch, or None to start from zeros."
            )
        return [list(layer_state) for layer_state in zip(*map(unstack, parts), strict=True)]

    def _get_weights(self, suffix: str) -> list[Value]:
        return [
            getattr(self, f"{kind}_{suffix}", None)
            for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        ]

    def describe(self, **options: Any) -> str:
        return format_layer(
            self,
            self.input_size,
            self.hidden_size,
            num_layers=self.num_layers > 1 and self.num_layers,
            **options,
            dropout=self.dropout and self.dropout.p,
            bidirectional=len(self.directions) > 1,
            last=self.last,
        )


@intrinsic
def apply_recurrent_cell(
    x: Tensor,
    mask: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    *initial_state: Tensor,
    cell: Cell,
    state_count: int,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """One direction of one layer: h at every step, and then the `state_count` parts of the final state.

    Each part is (batch, hidden), and an empty `initial_state` means zeros. `mask` is (batch, time, 1), and
    true up to each sequence's length. Past that, the state does not change and the returned h is unspecified.
    """
    zeros = broadcast_to(as_tensor(np.zeros((), x.dtype)), (len(x), weight_hh.shape[1]))
    # The inputs' products need no state, so they are one large product.
    sequences = [dense(x, weight_ih, None), *([] if mask is None else [mask])]
    weights = [astype(weight, x.dtype) for weight in (weight_hh, bias_ih, bias_hh) if weight is not None]
    *final_state, outputs = scan_cell(
        _make_step_function(cell, bias_ih is not None, bias_hh is not None),
        initial_state or [zeros] * state_count,
        [moveaxis(sequence, 1, 0) for sequence in sequences],
        weights,
        reverse,
    )
    return moveaxis(outputs, 0, 1), *final_state


def _concatenate_directions(parts: list[Value]) -> Value:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)


@cache
def _make_step_function(cell: Cell, has_input_bias: bool, has_hidden_bias: bool) -> Callable[..., Parts]:
    def step(state: Parts, rows: Parts, weights: Parts) -> Parts:
        from_input, *mask = rows
        from_input = from_input + weights[1] if has_input_bias else from_input
        from_hidden = dense(state[0], weights[0], weights[-1] if has_hidden_bias else None)
        new = cell(from_input, from_hidden, state)
        new = [where(mask[0], *pair) for pair in zip(new, state, strict=True)] if mask else new
        return [*new, new[0]]

    return step


def _split_gates(pre_activations: Tensor, gate_count: int) -> Parts:
    width = pre_activations.shape[1] // gate_count
    return [pre_activations[:, start : start + width] for start in range(0, gate_count * width, width)]


def apply_tanh_cell(from_input: Tensor, from_hidden: Tensor, state: Parts) -> Parts:
    return [tanh(from_input + from_hidden)]


def apply_relu_cell(from_input: Tensor, from_hidden: Tensor, state: Parts) -> Parts:
    return [relu(from_input + from_hidden)]


def apply_gru_cell(from_input: Tensor, from_hidden: Tensor, state: Parts) -> Parts:
    x_reset, x_update, x_new = _split_gates(from_input, 3)
    h_reset, h_update, h_new = _split_gates(from_hidden, 3)
    new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return [new + sigmoid(x_update + h_update) * (state[0] - new)]


def apply_lstm_cell(from_input: Tensor, from_hidden: Tensor, state: Parts) -> Parts:
    input_gate, forget_gate, candidate, output_gate = _split_gates(from_input + from_hidden, 4)
    cell_state = sigmoid(forget_gate) * state[1] + sigmoid(input_gate) * tanh(candidate)
    return [sigmoid(output_gate) * tanh(cell_state), cell_state]


class RNN(_Recurrent):
    """h ← tanh(Wx + b + Uh + c), or the same with `nonlinearity="relu"`. The options are those of `GRU`.

    >>> RNN(3, 5)(np.ones((2, 7, 3))).shape
    (2, 7, 5)
    """

    gates, state_count = 1, 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        **options: Any,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}.")
        super().__init__(input_size, hidden_size, num_layers, bias, **options)
        self.nonlinearity = nonlinearity

    def _get_cell(self) -> Cell:
        return apply_tanh_cell if self.nonlinearity == "tanh" else apply_relu_cell

    def describe(self, **options: Any) -> str:
        return super().describe(nonlinearity=self.nonlinearity != "tanh" and self.nonlinearity, **options)


class GRU(_Recurrent):
    """r, z = σ(Wx + b + Uh + c);  n = tanh(Wx + b + r · (Uh + c));  h ← (1 - z) · n + z · h.

    Returns h for every step, or the final one with `last=True`. `lengths` masks the padding: the final h
    is that of each sequence's own last step, and outputs past it are 0.

    >>> GRU(3, 5, last=True)(np.ones((2, 7, 3)), lengths=[7, 4]).shape
    (2, 5)
    """

    gates, state_count = 3, 1

    def _get_cell(self) -> Cell:
        return apply_gru_cell


class LSTM(_Recurrent):
    """i, f, g, o = Wx + b + Uh + b';  c ← σ(f) · c + σ(i) · tanh(g);  h ← σ(o) · tanh(c).

    Returns h for every step, or the final one with `last=True`. `lengths` works as in `GRU`.

    >>> LSTM(3, 5)(np.ones((2, 7, 3))).shape
    (2, 7, 5)
    """

    gates, state_count = 4, 2

    def _get_cell(self) -> Cell:
        return apply_lstm_cell
