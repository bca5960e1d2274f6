"""Layers become ONNX's own operators, and a file gives the model's result at untraced shapes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_nn as nn
from tests.io.onnx_sessions import (
    assert_session_fails,
    assert_session_matches,
    draw_floats,
    export_session,
    get_op_types,
)

EXAMPLE_COUNT = 4
DTYPES = st.sampled_from([np.float32, np.float32, np.float64])
BATCH_SIZES = st.integers(0, 5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx") / "net.onnx"


def randomize_state(model):
    rng = np.random.default_rng(0)
    model.load_state_dict(
        {key: rng.uniform(0.2, 1, x.shape).astype(x.dtype) for key, x in model.state_dict().items()}
    )
    return model


def draw_axis_sizes(data, axis_count, low, high):
    return data.draw(st.tuples(*[st.integers(low, high)] * axis_count))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@settings(max_examples=EXAMPLE_COUNT)
@given(st.data(), st.integers(1, 2), st.tuples(*[st.booleans()] * 5), st.integers(1, 4))
def test_recurrent_layers(path, name, data, num_layers, flags, hidden_size):
    bias, bidirectional, last, has_state, has_lengths = flags
    layer = getattr(nn, name)(3, hidden_size, num_layers, bias=bias, bidirectional=bidirectional, last=last)

    def model(x, lengths, state):  # a file's inputs have the batch first
        state = state.swapaxes(0, 1)
        state = None if not has_state else (state, 2 * state) if name == "LSTM" else state
        outputs, final_state = layer.unroll(x, state, lengths if has_lengths else None)
        return outputs, *(final_state if name == "LSTM" else [final_state])

    def draw_inputs(batch_size, step_count):
        lengths = np.array(
            [data.draw(st.integers(not has_state, step_count)) for _ in range(batch_size)], int
        )
        x = draw_floats(batch_size, step_count, 3)
        x[(np.arange(step_count) >= lengths[:, None]) & has_lengths] = np.nan
        return x, lengths, draw_floats(batch_size, num_layers * (1 + bidirectional), hidden_size)

    session = export_session(model, draw_inputs(2, 5), path, dynamic_axes={"input_0": {1: "time"}})
    assert name in get_op_types(path)
    for _ in range(3):
        assert_session_matches(
            session, model, *draw_inputs(data.draw(BATCH_SIZES), data.draw(st.integers(1, 9)))
        )


class ReluCellRNN(nn.RNN):
    def __init__(self):
        super().__init__(3, 2)
        self.nonlinearity = "relu"


class ScaledGRU(nn.GRU):
    def forward(self, x):
        return 2 * super().forward(x + 1)


@pytest.mark.parametrize(
    "layer",
    [ScaledGRU(3, 2), ReluCellRNN(), nn.LSTM(3, 2, bidirectional=True, dtype=np.float64)],
)
def test_recurrent_layers_that_differ_from_the_operator(path, layer):
    session = export_session(layer, draw_floats(2, 5, 3), path)
    x = draw_floats(3, 8, 3)
    assert_session_matches(session, layer, x)


@pytest.mark.parametrize(
    "layer", [nn.RNN(3, 2), nn.GRU(3, 2), nn.LSTM(3, 2), nn.RNN(3, 2, nonlinearity="relu")]
)
def test_recurrent_layers_with_nan_or_no_steps(path, layer):
    x = draw_floats(2, 5, 3)
    session = export_session(layer, x, path)
    assert_session_fails(session, x[:, :0])
    x[0, 2] = np.nan
    if "Scan" in get_op_types(path):
        assert_session_matches(session, layer, x)
    else:
        assert_session_fails(session, x)


def test_a_nan_weight_of_a_recurrent_operator_fails_the_run(path):
    layer, x = nn.GRU(3, 2), draw_floats(2, 5, 3)
    layer.bias_hh_l0.data = np.full(6, np.nan)
    assert_session_fails(export_session(layer, x, path, dynamic_axes={}), x)


@pytest.mark.parametrize("name", ["Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"])
@settings(max_examples=EXAMPLE_COUNT)
@given(st.data(), st.integers(1, 2), st.booleans(), DTYPES)
def test_convolutions(path, name, data, groups, bias, dtype):
    axis_count = int(name[-2])
    kernel_size, stride, dilation = (draw_axis_sizes(data, axis_count, 1, 3) for _ in range(3))
    options = {"padding": draw_axis_sizes(data, axis_count, 0, 2)}
    if "Transpose" in name:
        options["output_padding"] = [
            data.draw(st.integers(0, n - 1)) for n in np.maximum(stride, dilation).tolist()
        ]
    elif max(stride) == 1 and data.draw(st.booleans()):
        options["padding"] = "same"
    layer = getattr(nn, name)(
        2, 4, kernel_size, stride, dilation=dilation, groups=groups, bias=bias, dtype=dtype, **options
    )
    session = export_session(randomize_state(layer), draw_floats(1, 2, *[8] * axis_count), path)
    if dtype == np.float32 and np.less(options.get("output_padding", 0), stride).all():
        assert name[:-2] in get_op_types(path)
    assert_matches_at_other_shapes(session, layer, data, axis_count)


def assert_matches_at_other_shapes(session, layer, data, axis_count):
    for _ in range(4):
        x = draw_floats(data.draw(BATCH_SIZES), 2, *draw_axis_sizes(data, axis_count, 1, 14))
        try:
            layer(x)
        except ValueError:
            assert_session_fails(session, x)
        else:
            assert_session_matches(session, layer, x)


@pytest.mark.parametrize("name", ["MaxPool1d", "MaxPool2d", "AvgPool1d", "AvgPool2d"])
@settings(max_examples=EXAMPLE_COUNT)
@given(st.data(), st.sampled_from([1, 1, 2]))
def test_pooling(path, name, data, dilation):
    axis_count = int(name[-2])
    kernel_size, stride = (draw_axis_sizes(data, axis_count, 1, 4) for _ in range(2))
    padding = [data.draw(st.integers(0, size // 2)) for size in kernel_size]
    layer = getattr(nn, name)(kernel_size, stride, padding, dilation=dilation)
    session = export_session(layer, draw_floats(1, 2, *[8] * axis_count), path)
    assert dilation > 1 or {"Max": "MaxPool", "Avg": "AveragePool"}[name[:3]] in get_op_types(path)
    if name.startswith("Max") and dilation > 1 and any(padding):  # its axes are fixed
        assert_session_matches(session, layer, draw_floats(3, 2, *[8] * axis_count))
    else:
        assert_matches_at_other_shapes(session, layer, data, axis_count)


@settings(max_examples=EXAMPLE_COUNT)
@given(st.data(), st.integers(1, 2), st.booleans(), st.booleans())
def test_upsampling(path, data, axis_count, is_linear, align_corners):
    mode = ["linear", "bilinear"][axis_count - 1] if is_linear else "nearest"
    layer = nn.Upsample(None, draw_axis_sizes(data, axis_count, 1, 7), mode, is_linear and align_corners)
    session = export_session(layer, draw_floats(1, 2, *[8] * axis_count), path)
    assert "Resize" in get_op_types(path)
    assert_matches_at_other_shapes(session, layer, data, axis_count)


@pytest.mark.parametrize("affine", [False, True])
def test_normalisation_and_activations(path, affine):
    model = nn.Sequential(
        nn.BatchNorm(2, 0.1, affine=affine),
        nn.gelu,
        nn.LayerNorm((3, 4), 0.2, affine),
        nn.GroupNorm(1, 2),
        nn.relu,
    )
    session = export_session(randomize_state(model), draw_floats(1, 2, 5, 3, 4), path)
    assert {"BatchNormalization", "Erf", "LayerNormalization", "Relu"} <= get_op_types(path)
    assert_session_matches(session, model, draw_floats(3, 2, 7, 3, 4))


def test_softmax_gives_zeros_for_a_masked_row_and_keeps_nan(path):
    x = np.array([[-np.inf, -np.inf], [np.nan, 0], [-np.inf, np.nan], [0, -np.inf], [1, 2]], np.float32)
    assert_session_matches(export_session(nn.softmax, x, path), nn.softmax, x)
    assert "Softmax" in get_op_types(path)


def test_a_derivative_through_operators(path):
    layers = nn.Sequential(
        nn.Conv1d(2, 3, 2, activation=nn.relu), nn.MaxPool1d(2), nn.LayerNorm(3), nn.softmax
    )
    model = nn.grad(lambda x: (layers(x) ** 2).sum())
    assert_session_matches(export_session(model, draw_floats(1, 2, 7), path), model, draw_floats(3, 2, 7))


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.AvgPool2d(2)])
def test_zero_padding_before_pooling(path, pool):
    model = nn.Sequential(lambda x: np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), pool)
    x = -abs(draw_floats(1, 2, 4, 4))
    assert_session_matches(export_session(model, x, path, False, {}), model, x)


@pytest.mark.parametrize("layers", [[], [nn.Conv2d(16, 16, 2, activation=nn.relu)]])
def test_max_pooling_never_drops_nan(path, layers):
    model, x = nn.Sequential(*layers, nn.MaxPool2d(2)), draw_floats(2, 16, 5, 5)
    session = export_session(model, x, path, dynamic_axes={})
    x[1, 0, 0, 0] = np.nan
    assert_session_fails(session, x)


@pytest.mark.parametrize("layer", [nn.Conv2d(16, 16, 1), nn.Conv2d(16, 3, 2), nn.Dense(5, 3)])
def test_a_fused_relu_keeps_nan(path, layer):
    model, x = nn.Sequential(layer, nn.relu), draw_floats(2, 16, 5, 5)
    x[1, 0, 0, 0] = np.nan
    assert_session_matches(export_session(model, x, path, dynamic_axes={}), model, x)
