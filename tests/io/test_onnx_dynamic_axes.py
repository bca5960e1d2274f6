"""An axis is dynamic only where that is valid. At any length, a file gives the model's result or fails."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_nn as nn
from tests.io.onnx_sessions import assert_session_fails, assert_session_matches, draw_floats, export_session

TIME_AXIS = {"input": {1: "time"}}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx") / "net.onnx"


def get_input_shapes(session):
    return [value.shape for value in session.get_inputs()]


def swap_axes(x):
    return x.swapaxes(1, 2)


MODELS = {
    "recurrent": [nn.LSTM(4, 3, bidirectional=True), nn.GRU(6, 2, last=True)],
    "attention": [nn.MultiheadAttention(4, 2, causal=True), nn.LayerNorm(4)],
    "strided": [swap_axes, nn.Conv1d(4, 3, 3, 2, 1), nn.relu, nn.MaxPool1d(3, 3, 1), swap_axes, nn.RNN(3, 2)],
}


@pytest.mark.parametrize("name", MODELS)
def test_padded_sequences_of_any_length(path, name):
    model = nn.Sequential(nn.Embedding(7, 4), *MODELS[name])
    session = export_session(model, (np.ones((1, 4), int), [3]), path)
    assert get_input_shapes(session) == [["batch", "length"], ["batch"]]

    @settings(max_examples=15)
    @given(st.integers(1, 4), st.integers(1, 300))
    def check_shape(batch_size, step_count):
        rng = np.random.default_rng(step_count)
        tokens, lengths = (
            rng.integers(7, size=(batch_size, step_count)),
            rng.integers(step_count, size=batch_size) + 1,
        )
        assert_session_matches(session, model, tokens, lengths)

    check_shape()


def test_lengths_may_exceed_the_feature_count(path):
    model = nn.Sequential(nn.GRU(100, 2))
    session = export_session(model, (draw_floats(1, 5, 100), [5]), path)
    assert_session_matches(session, model, draw_floats(2, 300, 100), np.array([300, 101]))
    assert_session_fails(session, draw_floats(1, 7, 100), np.array([8]))


def test_inputs_share_an_axis_only_where_they_must(path):
    layer = nn.MultiheadAttention(4, 2)

    def model(x, memory, mask):
        return layer(x, memory=memory, mask=mask)

    def draw_inputs(batch_size, query_count, key_count):
        mask = draw_floats(batch_size, query_count, key_count) > 0
        return draw_floats(batch_size, query_count, 4), draw_floats(batch_size, key_count, 4), mask

    session = export_session(model, draw_inputs(1, 3, 5), path)
    assert get_input_shapes(session)[2] == ["batch", "length", "length_1"]
    assert_session_matches(session, model, *draw_inputs(2, 9, 2))


def test_strides_whose_lengths_rarely_differ(path):
    first, second = nn.AvgPool1d(16), nn.AvgPool1d(15, 16)

    def model(x):
        return first(x).mean(2) + second(x).mean(2)

    session = export_session(model, draw_floats(1, 1, 20), path)
    for length in range(16, 50):
        assert_session_matches(session, model, draw_floats(2, 1, length))


FUNCTIONS = {  # each with the lengths that its file accepts
    "mean": (lambda x: x.var(1, ddof=0) + x[:, -1], range(1, 700)),
    "reversed stride": (lambda x: x[:, ::-3].mean(1) + x[:, 1::2].sum(1), range(1, 700)),
    "lower triangle": (lambda x: np.tril(x[:, None] * x[..., None]), range(1, 700)),
    "short slice": (lambda x: x[:, :4].mean(1), range(4, 700)),
    "negative index": (lambda x: x[:, -3], range(3, 700)),
    "long slice": (lambda x: x[:, :600].mean(1), [5]),
    "slice past the example": (lambda x: x[:, :10].mean(1), [5]),
    "long stride": (lambda x: x[:, ::600].mean(1), [5]),
    "split": (lambda x: np.split(x, [600], 1)[0], [5]),
    "many sections": (lambda x: np.array_split(x, 600, 1)[0], [5]),
    "convolve": (nn.vmap(lambda row: np.convolve(row, [1, 2, 3], "same")), range(3, 700)),
    "cumsum": (lambda x: np.cumsum(x, 1), [5]),
    "prod": (lambda x: np.tanh(x).prod(1), [5]),
    "squeeze": (lambda x: x[..., None].squeeze().sum(-1), [5]),
    "final squeeze": (np.squeeze, [5]),
    "own error": (lambda x: x * {5: 2}[x.shape[1]], [5]),
    "resize": (lambda x: nn.Upsample(None, 0.998)(x[:, None]), range(2, 499)),
    "branch": (lambda x: -x if x.shape[1] > 600 else x, [5]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_file_is_never_wrong_at_another_length(path, name):
    model, accepted_lengths = FUNCTIONS[name]
    session = export_session(model, draw_floats(3, 5, dtype=float), path, dynamic_batch=False)
    for length in (1, 2, 3, 4, 5, 6, 33, 601):
        x = draw_floats(3, length, dtype=float)
        if length in accepted_lengths:
            assert_session_matches(session, model, x, tolerance=1e-12)
        else:
            assert_session_fails(session, x)


@pytest.mark.parametrize("max_length", [9, 500])
@pytest.mark.parametrize("is_slice", [False, True])
def test_a_declared_axis_with_a_table_of_positions(path, max_length, is_slice):
    table = nn.Embedding(max_length, 2)

    def model(x):
        length = x.shape[1]
        positions = table.weight[:length] if is_slice else table(np.arange(length))
        return np.triu(np.full((length, length), 0.5, np.float32), 1) @ (x + positions)

    assert get_input_shapes(export_session(model, draw_floats(1, 9, 2), path)) == [["batch", 9, 2]]
    session = export_session(model, draw_floats(1, 9, 2), path, dynamic_axes=TIME_AXIS)
    assert get_input_shapes(session) == [["batch", "time", 2]]
    for length in (1, 4, max_length):
        assert_session_matches(session, model, draw_floats(3, length, 2), tolerance=1e-4)
    assert_session_fails(session, draw_floats(3, max_length + 1, 2))


def test_dynamic_batch_does_not_declare_other_axes(path):
    session = export_session(lambda x: x / len(x), draw_floats(1, 5), path, dynamic_batch=True)
    assert get_input_shapes(session) == [["batch", "length"]]
    session = export_session(lambda x: x / x.size, draw_floats(1, 5), path, dynamic_batch=True)
    assert get_input_shapes(session) == [["batch", 5]]
    assert get_input_shapes(export_session(np.tanh, draw_floats(1, 5), path, dynamic_axes={})) == [
        ["batch", 5]
    ]


@pytest.mark.parametrize(
    ("model", "dynamic_axes", "message"),
    [
        (nn.Dense(5, 2), TIME_AXIS, "fails at another batch size or length.*time="),
        (lambda x: np.cumsum(x, 1), TIME_AXIS, "changes with the batch size or the time size"),
        (lambda x: x / x.size, TIME_AXIS, "reads the batch length"),
        (lambda x: x[:, ::600], TIME_AXIS, "cannot be exported.*do not determine"),
        (np.tanh, {"x": {1: "time"}}, r"names in \['input'\]"),
        (np.tanh, {"input": [1]}, "dicts such as"),
        (np.tanh, {"input": {0: "rows"}}, "use dynamic_batch"),
        (np.tanh, {"input": {2: "time"}}, "axes from 1 to 1"),
    ],
)
def test_invalid_dynamic_axes(path, model, dynamic_axes, message):
    with pytest.raises(ValueError, match=message):
        nn.export_onnx(model, draw_floats(1, 5), path, dynamic_axes=dynamic_axes)


def test_axes_of_one_name_need_one_length(path):
    with pytest.raises(ValueError, match=r"lengths \[2, 3\]"):
        nn.export_onnx(np.tanh, draw_floats(1, 2, 3), path, dynamic_axes={"input": {1: "side", 2: "side"}})


@pytest.mark.parametrize(
    ("down", "up", "example_size", "period"),
    [
        (nn.MaxPool2d(2), nn.ConvTranspose2d(2, 2, 2, 2), 8, 4),
        (nn.Conv2d(2, 2, 3, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear"), 4, 4),
        (nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(2, 2, 3, 2, 1), 9, 4),
        (nn.AvgPool2d(3), nn.Upsample(scale_factor=3), 9, 9),
    ],
)
def test_skip_connections_take_each_size_that_fits_their_strides(path, down, up, example_size, period):
    def model(x):
        skip = down(x)
        return np.concatenate([x, up(skip + up(down(skip)))], axis=1)

    session = export_session(model, draw_floats(1, 2, example_size, example_size), path)
    for height_count, width_count in (0, 1), (3, 0), (2, 7):
        x = draw_floats(2, 2, example_size + height_count * period, example_size + width_count * period)
        assert_session_matches(session, model, x)
    for offset in range(1, period):
        assert_session_fails(session, draw_floats(2, 2, example_size + offset, example_size))
