"""The layers and functions that a file can name. Nothing outside these tables is ever built from a file."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import Shape
from ..nn import activations, layers
from ..nn.init import zeros
from ..nn.layers import Dense, Embedding, MultiheadAttention, Sequential
from ..nn.module import Module

MAX_LAYER_COUNT = 10_000  # functions count too, and a shared layer counts at each use
MAX_NESTING_DEPTH = 50
MAX_WINDOW_SIZE = (
    2**20
)  # of a kernel, stride, dilation, padding or resizing, which no weight's shape may bound

type Arguments = Mapping[str, Any]
type Shapes = Iterable[tuple[str, Shape]]

_WINDOW_ARGUMENTS = "kernel_size stride padding dilation"
_ZERO_WEIGHTS = {"init": zeros, "rng": 0}


class LayerSpec(NamedTuple):
    """How one layer class is serialised."""

    layer_class: type[Module]
    arguments: str = ""  # the constructor's parameter names, separated by spaces
    # The arguments that are not attributes of the layer under the same name.
    get_derived_arguments: Callable[[Any], Arguments] = lambda layer: {}
    # The large tensors that the constructor allocates for given arguments.
    get_weight_shapes: Callable[[Arguments], Shapes] = lambda arguments: ()
    parts: Mapping[str, type] = {}  # attributes that may hold another layer or a function, with its class
    fixed_arguments: Mapping[str, Any] = {}  # these avoid drawing from the default generator
    added_arguments: Mapping[str, Any] = {}  # the values of arguments that files of earlier versions lack

    def build_layer(self, arguments: Arguments) -> Module:
        """A layer with placeholder weights."""
        return self.layer_class(**arguments, **self.fixed_arguments)


def _make_weight_spec(
    layer: type[Module], axes: str, other_arguments: str, get_derived_arguments: Any, **parts: type
) -> LayerSpec:
    """For a layer whose weight's shape is the two arguments named in `axes`."""
    first, second = axes.split()
    return LayerSpec(
        layer,
        f"{axes} {other_arguments}",
        lambda instance: {
            first: instance.weight.shape[0],
            second: instance.weight.shape[1],
            **get_derived_arguments(instance),
        },
        lambda values: [("weight", (values[first], values[second]))],
        parts,
        _ZERO_WEIGHTS,
    )


def _get_bias_argument(layer: Any) -> Arguments:
    return {"bias": layer.bias is not None}


def _get_padding_argument(layer: Any) -> Arguments:
    """Derived from `layer.margins`, which the forward pass reads instead of `layer.padding`."""
    if layer.padding == "same":
        return {}
    widths = [before for before, _ in layer.margins]
    return {"padding": widths[0] if np.isscalar(layer.padding) and len(set(widths)) == 1 else widths}


def _make_convolution_spec(layer: type[Module], axes: str, other_arguments: str = "") -> LayerSpec:
    """`axes` names the channel counts of the weight's first two axes. `groups` divides the second."""
    first, second = axes.split()
    return LayerSpec(
        layer,
        f"{axes} {_WINDOW_ARGUMENTS} groups bias {other_arguments}",
        lambda instance: {
            first: instance.weight.shape[0],
            second: instance.weight.shape[1] * instance.groups,
            **_get_bias_argument(instance),
            **_get_padding_argument(instance),
        },
        lambda values: [
            ("weight", (values[first], values[second] // values["groups"], *values["kernel_size"]))
        ],
        {"activation": object},
        _ZERO_WEIGHTS,
        {"groups": 1},
    )


def _make_norm_spec(layer: type[Module], shape: str, affine: str, other_arguments: str = "") -> LayerSpec:
    """For a layer whose weight has the shape in the argument `shape`, if the argument `affine` is true."""
    return LayerSpec(
        layer,
        f"{shape} eps {affine} {other_arguments} dtype",
        lambda instance: {
            affine: instance.weight is not None,
            "bias": getattr(instance, "bias", None) is not None,
            "dtype": np.dtype(instance.dtype).name,
        },
        lambda values: [("weight", _as_tuple(values[shape]))] if values[affine] else [],
    )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def _make_recurrent_spec(layer: Any, other_arguments: str = "") -> LayerSpec:
    def get_weight_shapes(values: Arguments) -> Shapes:
        hidden_size, directions = values["hidden_size"], ["", "_reverse"][: 1 + values["bidirectional"]]
        for depth in range(values["num_layers"]):
            width = hidden_size * len(directions) if depth else values["input_size"]
            for direction in directions:
                yield f"weight_ih_l{depth}{direction}", (layer.gates * hidden_size, width)
                yield f"weight_hh_l{depth}{direction}", (layer.gates * hidden_size, hidden_size)

    def get_derived_arguments(instance: Any) -> Arguments:
        bias = getattr(instance, "bias_ih_l0", None) is not None
        return {"bias": bias, "bidirectional": len(instance.directions) > 1, "last": bool(instance.last)}

    arguments = f"input_size hidden_size num_layers bias bidirectional last {other_arguments}"
    return LayerSpec(
        layer,
        arguments,
        get_derived_arguments,
        get_weight_shapes,
        {"dropout": layers.Dropout},
        _ZERO_WEIGHTS,
    )


_SPECS = [
    LayerSpec(Sequential),
    _make_weight_spec(Dense, "out_features in_features", "bias", _get_bias_argument, activation=object),
    _make_weight_spec(Embedding, "num_embeddings embedding_dim", "padding_idx", lambda instance: {}),
    _make_convolution_spec(layers.Conv1d, "out_channels in_channels"),
    _make_convolution_spec(layers.Conv2d, "out_channels in_channels"),
    _make_convolution_spec(layers.ConvTranspose1d, "in_channels out_channels", "output_padding"),
    _make_convolution_spec(layers.ConvTranspose2d, "in_channels out_channels", "output_padding"),
    LayerSpec(layers.Upsample, "size scale_factor mode align_corners"),
    *[
        LayerSpec(pool, _WINDOW_ARGUMENTS, _get_padding_argument)
        for pool in (layers.MaxPool1d, layers.MaxPool2d)
    ],
    *[
        LayerSpec(pool, _WINDOW_ARGUMENTS, _get_padding_argument)
        for pool in (layers.AvgPool1d, layers.AvgPool2d)
    ],
    LayerSpec(layers.Flatten, "start_dim end_dim"),
    _make_recurrent_spec(layers.RNN, "nonlinearity"),
    _make_recurrent_spec(layers.GRU),
    _make_recurrent_spec(layers.LSTM),
    LayerSpec(
        MultiheadAttention,
        "embed_dim num_heads causal bias",
        lambda instance: {"bias": instance.in_proj_bias is not None},
        lambda values: [("in_proj_weight", (3 * values["embed_dim"], values["embed_dim"]))],
        {"out_proj": object, "dropout": layers.Dropout},
        _ZERO_WEIGHTS,
    ),
    LayerSpec(layers.Dropout, "p", fixed_arguments={"rng": 0}),
    LayerSpec(
        layers.BatchNorm,
        "num_features eps momentum affine",
        lambda instance: {"affine": instance.weight is not None},
        lambda values: [("running_mean", (values["num_features"],))],
    ),
    _make_norm_spec(layers.GroupNorm, "num_channels", "affine", "num_groups bias"),
    _make_norm_spec(layers.LayerNorm, "normalized_shape", "elementwise_affine", "bias"),
    _make_norm_spec(layers.RMSNorm, "normalized_shape", "elementwise_affine"),
    *[LayerSpec(layer) for layer in (activations.ReLU, activations.Tanh, activations.Sigmoid)],
    LayerSpec(activations.LeakyReLU, "negative_slope"),
    LayerSpec(activations.Softmax, "axis"),
]
LAYERS = {spec.layer_class.__name__: spec for spec in _SPECS}

_LIBRARY_FUNCTIONS = "relu leaky_relu tanh sigmoid step softmax log_softmax softplus gelu silu"
_NUMPY_FUNCTIONS = "tanh sin cos arctan sinh arcsinh exp expm1 log log1p sqrt square absolute negative sign"
FUNCTIONS: dict[str, Any] = {name: getattr(activations, name) for name in _LIBRARY_FUNCTIONS.split()}
FUNCTIONS |= {f"np.{name}": getattr(np, name) for name in _NUMPY_FUNCTIONS.split()}
_FUNCTION_NAMES = {id(function): name for name, function in FUNCTIONS.items()}
FUNCTION_OPTIONS: dict[str, Arguments] = {  # what `functools.partial` may set, with the defaults
    "leaky_relu": {"negative_slope": 0.01},
    "softmax": {"axis": -1},
    "log_softmax": {"axis": -1},
}


def get_layer_spec(item: Any) -> LayerSpec | None:
    """None for a subclass, which may compute anything."""
    spec = LAYERS.get(type(item).__name__)
    return spec if spec and spec.layer_class is type(item) else None


def identify_function(item: Any) -> tuple[str, Arguments] | None:
    """The name and options of one of `FUNCTIONS`, or of a `partial` of it."""
    function, options = (item.func, item.keywords) if type(item) is partial and not item.args else (item, {})
    name = _FUNCTION_NAMES.get(id(function))
    return (name, options) if name and options.keys() <= FUNCTION_OPTIONS.get(name, {}).keys() else None


def _is_integer(value: Any, minimum: int = -(2**63), limit: int = 2**63) -> bool:
    return type(value) is int and minimum <= value < limit


def _is_number(value: Any) -> bool:
    return _is_integer(value) or (type(value) is float and math.isfinite(value))


def _is_shape(value: Any, minimum: int = 1, limit: int = MAX_WINDOW_SIZE + 1) -> bool:
    return (
        type(value) is tuple and 0 < len(value) <= 64 and all(_is_integer(n, minimum, limit) for n in value)
    )


def _is_padding(value: Any) -> bool:
    return value == "same" or _is_shape(_as_tuple(value), 0)


def _is_scale_factor(value: Any) -> bool:
    return all(_is_number(factor) and factor <= MAX_WINDOW_SIZE for factor in _as_tuple(value))


SIZE_ARGUMENTS = """in_features out_features in_channels out_channels num_embeddings embedding_dim
    num_features num_channels input_size hidden_size num_layers embed_dim num_heads"""
_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    SIZE_ARGUMENTS: lambda value: _is_integer(value, 1),
    "groups num_groups": lambda value: _is_integer(value, 1),
    "bias affine elementwise_affine bidirectional last causal align_corners": lambda value: (
        type(value) is bool
    ),
    "axis start_dim end_dim": lambda value: _is_integer(value, -64, 64),
    "p eps negative_slope": _is_number,
    "momentum": lambda value: value is None or _is_number(value),
    "padding_idx": lambda value: value is None or _is_integer(value),
    "kernel_size stride dilation": _is_shape,
    "padding": _is_padding,
    "output_padding": lambda value: _is_shape(value, 0),
    "size": lambda value: value is None or _is_shape(_as_tuple(value)),
    "scale_factor": lambda value: value is None or _is_scale_factor(value),
    "mode": lambda value: value in ("nearest", "linear", "bilinear"),
    "normalized_shape": lambda value: _is_shape(value, limit=2**31),
    "nonlinearity": lambda value: value in ("tanh", "relu"),
    "dtype": lambda value: value in ("float16", "float32", "float64"),
}
_VALIDATOR_BY_NAME = {name: validator for names, validator in _VALIDATORS.items() for name in names.split()}


def validate_arguments(arguments: Arguments) -> Arguments:
    """`arguments` with tuples for JSON's lists. An argument has one type in all layers."""
    arguments = {name: tuple(value) if type(value) is list else value for name, value in arguments.items()}
    for name, value in arguments.items():
        if not _VALIDATOR_BY_NAME[name](value):
            raise ValueError(f"{name} cannot be {reprlib.repr(value)}")
    return arguments


def join_name(name: str, key: object) -> str:
    """The dotted name of a member of the layer called `name`."""
    return f"{name}.{key}" if name else str(key)


def format_location(name: str) -> str:
    return f"at {name}" if name else "at the root"
