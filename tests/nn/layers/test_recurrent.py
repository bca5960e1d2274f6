import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tinygrad_nn import GRU, LSTM, RNN, Tensor

every_kind = pytest.mark.parametrize("kind", [RNN, GRU, LSTM])


def activation(x):
    return 1 / (1 + np.exp(-x))


@every_kind
def test_steps_follow_the_formula(kind, rng):
    layer, x = kind(2, 3, dtype=np.float64), rng.normal(size=(4, 2))
    W, U, b, c = layer.state_dict().values()
    h = memory = np.zeros(3)
    for row, out in zip(x, layer(x[None]).data[0], strict=True):
        seen, recalled = (W @ row + b).reshape(-1, 3), (U @ h + c).reshape(-1, 3)
        if kind is RNN:
            h = np.tanh(seen[0] + recalled[0])
        elif kind is GRU:
            r, z = activation(seen[:2] + recalled[:2])
            h = (1 - z) * np.tanh(seen[2] + r * recalled[2]) + z * h
        else:
            i, f, g, o = seen + recalled
            memory = activation(f) * memory + activation(i) * np.tanh(g)
            h = activation(o) * np.tanh(memory)
        np.testing.assert_allclose(out, h, rtol=1e-12)


@every_kind
@pytest.mark.parametrize(
    ("hidden", "options", "lengths"),
    [(2, {}, None), (1, {"bidirectional": True}, [2, 3]), (1, {"num_layers": 2, "last": True}, [3, 1])],
)
def test_gradients(kind, hidden, options, lengths, check_gradients, rng):
    check_gradients(kind(1, hidden, **options, dtype=np.float64), rng.normal(size=(2, 3, 1)), lengths=lengths)


@every_kind
@pytest.mark.parametrize("last", [False, True])
def test_padding_changes_nothing_even_if_it_is_nan(kind, last, rng):
    layer = kind(2, 3, 2, bidirectional=True, last=last, dtype=np.float64)
    short = rng.normal(size=(1, 2, 2))
    padded = Tensor(np.concatenate([short, np.full((1, 3, 2), np.nan)], 1), requires_grad=True)
    out, expected = layer(padded, lengths=[2]), layer(short).data
    np.testing.assert_allclose(out.data, expected if last else np.pad(expected, [(0, 0), (0, 3), (0, 0)]))
    out.sum().backward()
    assert padded.grad[0].any(axis=1).tolist() == [True, True, False, False, False]
    assert all(np.isfinite(param.grad).all() for param in layer.parameters())


@every_kind
def test_dropout_acts_between_layers_in_training_only(kind, rng):
    layer, x = kind(2, 8, 2, dropout=0.5, rng=1), rng.normal(size=(3, 4, 2))
    first, second = layer(x).data, layer(x).data
    assert first.all() and (first != second).any()
    np.testing.assert_array_equal(layer.predict(x), kind(2, 8, 2, rng=1)(x).data)
    with pytest.warns(UserWarning, match="between its layers"):
        kind(2, 8, dropout=0.5)


def test_memory_is_linear_in_the_length():
    def peak(steps):
        layer, x = GRU(16, 16, last=True), np.ones((8, steps, 16), np.float32)
        tracemalloc.start()
        try:
            layer(x).sum().backward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400) < 5 * peak(100)


@every_kind
@pytest.mark.parametrize(
    ("shape", "lengths", "hint"),
    [
        ((2, 4, 3), [4, 5], "length 5.*from 1 to 4"),
        ((2, 4, 3), [0, 4], "length 0.*from 1 to 4"),
        ((2, 4, 3), [1.5, 4], "length 1.5"),
        ((2, 4, 3), [4], "one length for each sequence"),
        ((2, 4), None, "Embedding"),
        ((2, 4, 2), None, "Change input_size"),
        ((2, 0, 3), None, "time ≥ 1"),
    ],
)
def test_invalid_input_names_the_layer_and_the_fix(kind, shape, lengths, hint):
    with pytest.raises(ValueError, match=rf"{kind.__name__}\(3, 5\).*{hint}"):
        kind(3, 5)(np.ones(shape), lengths)


@every_kind
@settings(max_examples=12)
@given(st.integers(1, 5), st.lists(st.integers(1, 6), min_size=2, max_size=2))
def test_a_sequence_may_be_fed_in_chunks(kind, cut, lengths):
    layer, x = kind(2, 3, 2, dtype=np.float64, rng=0), np.random.default_rng(0).normal(size=(2, 6, 2))
    full, end = layer.unroll(x, lengths=lengths)
    first, state = layer.unroll(x[:, :cut], lengths=np.minimum(lengths, cut))
    second, state = layer.unroll(x[:, cut:], state, np.maximum(np.subtract(lengths, cut), 0))
    np.testing.assert_array_equal(full.data, layer(x, lengths).data)
    np.testing.assert_allclose(np.concatenate([first, second], 1).data, full.data, atol=1e-14)
    np.testing.assert_allclose(np.stack(state).data, np.stack(end).data, atol=1e-14)


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        (RNN, np.zeros((2, 5))),
        (GRU, np.zeros((1, 1, 5))),
        (GRU, (np.zeros((1, 2, 5)),) * 2),
        (LSTM, np.zeros((1, 2, 5))),
        (LSTM, np.zeros((2, 1, 2, 5))),
        (LSTM, (np.zeros((1, 2, 5)), np.zeros((1, 2, 1)))),
    ],
)
def test_a_wrong_state_shape_names_the_layer(kind, state):
    with pytest.raises(ValueError, match=rf"{kind.__name__}\(3, 5\): expected .*state.*\(1, 2, 5\), got"):
        kind(3, 5).unroll(np.ones((2, 4, 3)), state)


def test_the_fourth_argument_of_rnn_is_its_nonlinearity():
    assert RNN(3, 5, 1, "relu").describe() == "RNN(3, 5, nonlinearity='relu')"
    with pytest.raises(ValueError, match="'tanh' or 'relu'"):
        RNN(3, 5, 1, False)


def test_time_first_is_rejected():
    with pytest.raises(ValueError, match="swapaxes"):
        LSTM(3, 5, batch_first=False)


def test_predict_takes_lengths_by_name_or_none(rng):
    layer, x = GRU(2, 3, bias=np.False_, last=True), rng.normal(size=(2, 4, 2))
    for lengths in ([4, 2], None):
        np.testing.assert_array_equal(layer.predict(x, lengths=lengths), layer(x, lengths).data)


def test_a_state_that_overflows_is_not_attributed_to_the_data():
    layer = RNN(2, 3, nonlinearity="relu", init=lambda shape, rng: np.full(shape, 3.0))
    with pytest.raises(FloatingPointError, match="inside RNN, turned finite values into inf"):
        layer(np.ones((4, 200, 2))).sum().backward()


@every_kind
def test_nan_is_traced_to_the_input_or_the_weight_that_holds_it(kind):
    layer, x = kind(2, 3), np.ones((4, 5, 2))
    with pytest.raises(FloatingPointError, match=r"an input of shape \((4, 5|20), 2\) already holds nan"):
        layer(x * np.nan).sum().backward()
    layer.weight_hh_l0.data[0, 0] = np.nan
    with pytest.raises(FloatingPointError, match=r"weight_hh_l0 of shape .* already holds nan"):
        layer(x).sum().backward()
