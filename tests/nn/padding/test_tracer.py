"""With `lengths`, padding changes nothing, or an error names the layer."""

import copy
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import gammaln

import tinygrad_nn as nn
from tinygrad_nn import Sequential, Tensor
from tinygrad_nn.autograd.core import Primitive

WIDTH = 3
FLOAT64 = {"dtype": np.float64}
dense = partial(nn.Dense, WIDTH, WIDTH, **FLOAT64)
conv = partial(nn.Conv1d, WIDTH, WIDTH, **FLOAT64)
gru = partial(nn.GRU, WIDTH, WIDTH, **FLOAT64)
batch_norm = partial(nn.BatchNorm, WIDTH, **FLOAT64)


def swap_axes(h):
    return h.swapaxes(1, 2)


def wrap_channels_first(*layers):
    return Sequential(swap_axes, *layers, swap_axes)


def compute_masked_mean(h, lengths):
    mask = np.arange(h.shape[1]) < lengths[:, None]
    return np.where(mask[..., None], h, 0).sum(1) / lengths[:, None]


def select_last_step(h, lengths):
    return h[np.arange(len(h)), lengths - 1]


class Residual(nn.Module):
    def __init__(self, body):
        self.body = body

    def forward(self, x):
        return x + self.body(x)


class Downsample(nn.Module):
    def __init__(self):
        self.main, self.shortcut = conv(3, 2, 1), conv(1, 2)

    def forward(self, x, lengths=None):
        return swap_axes(self.main(swap_axes(x), lengths) + self.shortcut(swap_axes(x)))


class CausalConv(nn.Module):
    def __init__(self):
        self.conv = conv(2)

    def forward(self, x, lengths=None):
        return swap_axes(self.conv(np.pad(swap_axes(x), [(0, 0), (0, 0), (1, 1)]))[..., :-1])


class Encoder(nn.Module):
    def __init__(self):
        self.projection, self.body = dense(), Sequential(gru(), dense())

    def forward(self, x, lengths=None):
        return self.body(self.projection(x), lengths=lengths)


class CrossAttention(nn.Module):
    """Attends to a shorter padded sequence, and adds the result of an unpadded query."""

    def __init__(self):
        self.attention, self.shorten = nn.MultiheadAttention(WIDTH, 1, **FLOAT64), conv(3, 2, 1)

    def forward(self, x):
        memory = np.cos(swap_axes(self.shorten(swap_axes(x))))
        return self.attention(x, memory=memory) + self.attention(np.ones((len(x), 1, WIDTH)), memory=memory)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdims=True)


# Each maps (batch, time, WIDTH) to (batch, time, WIDTH).
VALID_LAYERS = {
    "dense": lambda: dense(nn.gelu),
    "layer_norm": lambda: nn.LayerNorm(WIDTH, **FLOAT64),
    "softmax": lambda: nn.softmax,
    "elementwise": lambda: lambda h: np.tanh(h) * nn.sigmoid(h[..., ::-1]),
    "time_distributed": lambda: lambda h: np.sin(h.reshape(-1, WIDTH) @ np.tri(WIDTH)).reshape(h.shape),
    "gru": gru,
    "lstm": lambda: Sequential(
        nn.LSTM(WIDTH, 2, bidirectional=True, **FLOAT64), nn.Dense(4, WIDTH, **FLOAT64)
    ),
    "attention": lambda: Residual(nn.MultiheadAttention(WIDTH, 1, **FLOAT64)),
    "conv_same": lambda: wrap_channels_first(conv(2, padding="same", dilation=3, activation=nn.tanh)),
    "conv_strided": lambda: wrap_channels_first(conv(3, 2, 2)),
    "max_pool": lambda: wrap_channels_first(nn.MaxPool1d(3, 2, 1)),
    "average_pool": lambda: wrap_channels_first(nn.AvgPool1d(2, 1, 1)),
    "batch_norm": lambda: wrap_channels_first(batch_norm(eps=0.01)),
    "group_norm": lambda: wrap_channels_first(nn.GroupNorm(1, WIDTH, 0.01, **FLOAT64)),
    "rms_norm": lambda: nn.RMSNorm(WIDTH, 0.01, **FLOAT64),
    "depthwise_conv": lambda: wrap_channels_first(conv(3, padding=1, groups=WIDTH)),
    "transposed_conv": lambda: wrap_channels_first(nn.ConvTranspose1d(WIDTH, WIDTH, 3, 2, 1, 1, **FLOAT64)),
    "upsample_nearest": lambda: wrap_channels_first(nn.Upsample(scale_factor=2)),
    "upsample_linear": lambda: wrap_channels_first(nn.Upsample(scale_factor=3, mode="linear")),
    "cross_attention": CrossAttention,
    "residual_conv": lambda: Residual(wrap_channels_first(conv(3, padding=1))),
    "causal_conv": lambda: wrap_channels_first(lambda h: np.pad(h, [(0, 0), (0, 0), (2, 0)]), conv(3)),
    "class_token": lambda: lambda h: np.concatenate([np.ones((len(h), 1, WIDTH)), h], axis=1),
    "downsample": Downsample,
    "encoder": Encoder,
}
MIXING_LAYERS = {
    "mean": lambda h: h.mean(1),
    "mean_by_shape": lambda h: h.sum(1) / h.shape[1],
    "scaled_sum": lambda h: (h / h.shape[1]).sum(1),
    "maximum": lambda h: h.max(1),
    "last_step": lambda h: h[:, -1],
    "appended_step": lambda h: np.pad(h, [(0, 0), (1, 1), (0, 0)]),
    "reverse": lambda h: h[:, ::-1],
    "cumulative_sum": lambda h: np.cumsum(h, 1),
    "time_softmax": nn.Softmax(1),
    "batch_mean": lambda h: h - h.mean(0),
    "gram_matrix": lambda h: h @ h.mT @ h,
    "sort": lambda h: np.sort(h, 1),
    "array": lambda h: h - h.numpy().mean(1, keepdims=True),
    "copy": lambda h: h - Tensor(h.detach()).mean(),
    "flattened_mean": lambda h: nn.Flatten()(h).mean(1),
    "flattened_mean_into_dense": lambda h: nn.Dense(1, 1)(nn.Flatten()(h).mean(1, keepdims=True)),
    "indexed_padding": lambda h: h[np.arange(2), [-1, -1]],
    "array_after_block": lambda h: h.data.mean() + Sequential(np.tanh)(h),
    "array_result": lambda h: h.data.mean(1),
    "module": Centre(),
}
HEADS = {
    "none": lambda: [],
    "last": lambda: [gru(last=True), dense()],
    "first_step": lambda: [lambda h: h[:, 0]],
    "sum": lambda: [lambda h: h.sum(1), dense()],
    "masked_mean": lambda: [compute_masked_mean, dense()],
    "last_step": lambda: [select_last_step, dense()],
}


def pad_sequences(sequences, extra_steps, fill):
    step_count = max(map(len, sequences)) + extra_steps
    padded = fill((len(sequences), step_count, *sequences[0].shape[1:]))
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded


def run_model(model, x, lengths, output_lengths):
    """The outputs before the padding, the gradients and the statistics, from a copy of `model`."""
    model, x = copy.deepcopy(model), Tensor(x, requires_grad=True)
    y = model(x, lengths=lengths)
    if y.ndim == 3:
        y = y[np.arange(y.shape[1]) < output_lengths[:, None]]
    np.sin(y).sum().backward()
    is_real = np.arange(x.shape[1]) < lengths[:, None]
    assert not x.grad[~is_real].any()
    return [y.data, x.grad[is_real], *[p.grad for p in model.parameters()], *model.state_dict().values()]


@settings(max_examples=80)
@given(
    names=st.lists(st.sampled_from(list(VALID_LAYERS)), max_size=3),
    anchor=st.sampled_from(["gru", "conv_strided", "batch_norm"]),
    head=st.sampled_from(list(HEADS)),
    lengths=st.lists(st.integers(1, 6), min_size=2, max_size=3).map(np.array),
    extra_steps=st.integers(0, 4),
    scale=st.sampled_from([1.0, 1e30, np.inf, np.nan]),
    seed=st.integers(0, 2**32 - 1),
)
def test_padding_changes_no_output_gradient_or_statistic(
    names, anchor, head, lengths, extra_steps, scale, seed
):
    rng = np.random.default_rng(seed)
    nn.manual_seed(seed)
    body = Sequential(*[VALID_LAYERS[name]() for name in rng.permutation([*names, anchor])])
    model = Sequential(*body, *HEADS[head]())
    sequences = [rng.normal(size=(length, WIDTH)) for length in lengths]
    output_lengths = np.array([body.predict(sequence[None]).shape[1] for sequence in sequences])
    padded = pad_sequences(sequences, extra_steps, lambda shape: scale * rng.normal(size=shape))

    expected = run_model(model, pad_sequences(sequences, 0, np.zeros), lengths, output_lengths)
    for actual, reference in zip(run_model(model, padded, lengths, output_lengths), expected, strict=True):
        assert_allclose(actual, reference, rtol=1e-7, atol=1e-9, equal_nan=False)
    for row, sequence in zip(model.eval()(padded, lengths=lengths).data, sequences, strict=True):
        unpadded = body.predict(sequence[None])
        for layer in model[len(body) :]:
            is_pooling = layer in (compute_masked_mean, select_last_step)
            unpadded = layer(unpadded, np.array([unpadded.shape[1]])) if is_pooling else layer(unpadded)
        unpadded = unpadded.data if isinstance(unpadded, Tensor) else unpadded
        assert_allclose(row[: unpadded.shape[1]], unpadded[0], atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("name", MIXING_LAYERS)
@settings(max_examples=4)
@given(names=st.lists(st.sampled_from(list(VALID_LAYERS)), max_size=2), step_count=st.integers(9, 12))
def test_a_layer_that_mixes_time_steps_is_named(name, names, step_count):
    layers = [gru(), *[VALID_LAYERS[valid]() for valid in names], MIXING_LAYERS[name]]
    with pytest.raises(ValueError, match=rf"padding would change the result: layer {len(layers) - 1} \("):
        Sequential(*layers)(np.ones((2, step_count, WIDTH)), lengths=[step_count, 2])


@pytest.mark.parametrize("consumer", [gru, lambda: wrap_channels_first(conv(1)), lambda: compute_masked_mean])
@pytest.mark.parametrize("step_count", [WIDTH, 5])
def test_mixing_before_the_first_sequence_layer_is_named(consumer, step_count):
    with pytest.raises(ValueError, match=r"layer 0 \(Centre\) mixes"):
        Sequential(Centre(), consumer())(np.ones((2, step_count, WIDTH)), lengths=[3, 2])


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: Sequential(gru(), nn.BatchNorm(5)), r"layer 1 \(BatchNorm\(5\)\) mixes"),
        (lambda: Sequential(gru(), nn.LayerNorm((5, WIDTH))), r"layer 1 \(LayerNorm"),
        (lambda: Sequential(gru(), nn.RMSNorm((5, WIDTH))), r"layer 1 \(RMSNorm"),
        (lambda: Sequential(gru(), nn.GroupNorm(1, 5)), r"layer 1 \(GroupNorm"),
        (lambda: Sequential(gru(), nn.ConvTranspose1d(5, 5, 2)), r"layer 1 \(ConvTranspose1d"),
        (
            lambda: wrap_channels_first(nn.ConvTranspose1d(WIDTH, 1, 1, padding=1)),
            "ConvTranspose1d.* length 2",
        ),
        (lambda: wrap_channels_first(nn.Upsample(10)), "Upsample.* integer scale_factor"),
        (lambda: wrap_channels_first(nn.Upsample(None, 1.5)), "Upsample.* integer scale_factor"),
        (lambda: wrap_channels_first(nn.Upsample(None, 2, "linear", True)), "Upsample.* no align_corners"),
        (lambda: Sequential(gru(), lambda h: h[:, None], nn.Upsample(None, 2)), r"layer 2 \(Upsample"),
        (
            lambda: Sequential(lambda h: nn.MultiheadAttention(WIDTH, 1)(h, return_weights=True)[1].mean(2)),
            r"layer 0 \(<lambda>\) mixes",
        ),
        (
            lambda: Sequential(gru(), lambda h: nn.MultiheadAttention(5, 1)(np.ones((2, 1, 5)), memory=h.mT)),
            r"layer 1 \(<lambda>\) needs time on axis 1 of its memory",
        ),
        (lambda: Sequential(gru(), swap_axes, nn.GRU(5, 2)), r"layer 2 \(GRU\(5, 2\)\) needs time on axis 1"),
        (lambda: Sequential(gru(), lambda h: h[:, None], nn.MaxPool2d(2)), r"layer 2 \(MaxPool2d"),
        (lambda: Sequential(lambda h, lengths: h[:, ::2], gru()), r"layer 0 \(<lambda>\) returns .* unknown"),
        (lambda: wrap_channels_first(conv(3)), r"Conv1d.* at least 3 steps, got length 2"),
        (lambda: wrap_channels_first(conv(1, activation=nn.softmax)), r"layer 1 \(Conv1d.* mixes"),
        (lambda: nn.Conv1d(5, 1, 1, activation=nn.softmax), "the activation of Conv1d.* mixes"),
    ],
)
def test_errors_name_the_layer(build_model, message):
    with pytest.raises(ValueError, match=message):
        build_model()(np.ones((2, 5, WIDTH)), lengths=[3, 2])


@pytest.mark.parametrize(
    ("build_layers", "sample_shape"),
    [
        (lambda: [nn.Embedding(5, WIDTH), CausalConv(), gru(last=True)], ()),
        (lambda: [lambda tokens: nn.onehot(tokens, 5), nn.GRU(5, 2, last=True)], ()),
        (lambda: [lambda tokens: Tensor(np.eye(5))[tokens], nn.GRU(5, 2, last=True)], ()),
        (lambda: [lambda x: x[..., None], nn.GRU(1, 2, last=True)], ()),
        (lambda: [lambda x: x[:, None], nn.Conv1d(1, WIDTH, 2), swap_axes, gru(last=True)], ()),
        (lambda: [gru(), Primitive("cbrt", np.cbrt, None), gru(last=True)], (WIDTH,)),
        (lambda: [gru(), lambda h: gammaln(h + 2), gru(last=True)], (WIDTH,)),
        (lambda: [nn.Flatten(2), nn.GRU(4, 2, last=True)], (2, 2)),
        (lambda: [lambda x: x + np.arange(x.shape[1])[:, None], gru(last=True)], (WIDTH,)),
        (lambda: [lambda x: np.concatenate([x, x * x], -1), nn.GRU(6, 2, last=True)], (WIDTH,)),
    ],
)
def test_other_input_layouts_equal_the_unpadded_call(build_layers, sample_shape, rng):
    model, x = Sequential(*build_layers()), rng.integers(0, 5, (2, 6, *sample_shape))
    assert_allclose(model(x, lengths=[6, 3]).data[1], model(x[1:, :3]).data[0], atol=1e-6)


@pytest.mark.parametrize("step_count", [1, 4])
@pytest.mark.parametrize("hidden_size", [1, 2])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_flatten_and_dense_equal_the_layers_called_separately(batch_size, hidden_size, step_count, rng):
    recurrent = nn.GRU(WIDTH, hidden_size, **FLOAT64)
    head = [nn.sigmoid, nn.Dense(hidden_size, hidden_size, **FLOAT64), nn.Flatten(), nn.tanh]
    head += [nn.Dense(step_count * hidden_size, WIDTH, **FLOAT64), nn.LayerNorm(WIDTH, **FLOAT64)]
    x, lengths = (
        rng.normal(size=(batch_size, step_count, WIDTH)),
        np.minimum([2, 4, 1], step_count)[:batch_size],
    )
    expected = Sequential(*head)(recurrent(x, lengths)).data
    x[np.arange(step_count) >= lengths[:, None]] = np.nan
    assert_allclose(Sequential(recurrent, *head)(x, lengths).data, expected, equal_nan=False)


def print_and_return(h):
    print(h, h.data.max())
    return np.tanh(h)


@pytest.mark.parametrize(
    "build_head",
    [
        lambda: [Residual(gru()), nn.Flatten(), nn.BatchNorm(4 * WIDTH), nn.Dense(4 * WIDTH, 2)],
        lambda: [nn.Flatten()],
        lambda: [lambda h: np.tanh((h * h).sum(1))],
        lambda: [lambda h: h[np.arange(2), np.array([4, 2]) - 1]],
        lambda: [print_and_return, lambda h: h.sum(1)],
    ],
)
def test_valid_uses_of_the_time_axis_need_no_lengths_parameter(build_head, rng):
    first, head, x, lengths = gru(), build_head(), rng.normal(size=(2, 4, WIDTH)), np.array([4, 2])
    expected = first(x, lengths)
    for layer in head:
        expected = (
            expected + layer.body(expected, lengths) if isinstance(layer, Residual) else layer(expected)
        )
    x[1, 2:] = np.nan
    assert_allclose(Sequential(first, *head)(x, lengths).data, expected.data, equal_nan=False)


def test_flatten_zeroes_padding_that_a_residual_connection_carries(rng):
    model = Sequential(Residual(gru()), nn.Flatten(), nn.Dense(4 * WIDTH, 2, **FLOAT64))
    x = rng.normal(size=(2, 4, WIDTH))
    x[1, 2:] = 0
    expected = model[1:](x + model[0].body(x, [4, 2])).data
    x[1, 2:] = np.nan
    assert_allclose(model(x, lengths=[4, 2]).data, expected, equal_nan=False)


@pytest.mark.parametrize(
    "function",
    [nn.primitive(np.cbrt, lambda g, out, x: g / (3 * out**2)), lambda h: h * np.log(abs(h))],
)
def test_a_function_that_is_singular_at_the_padding_changes_no_gradient(function, rng):
    body = [gru(), dense()] if function.__name__ == "cbrt" else [gru()]
    model, x = Sequential(*body, function, dense(), gru(last=True)), rng.normal(size=(1, 5, WIDTH))
    lengths = np.array([3])
    with np.errstate(all="ignore"):
        padded, unpadded = (run_model(model, inputs, lengths, lengths) for inputs in (x, x[:, :3]))
    for actual, expected in zip(padded, unpadded, strict=True):
        assert_allclose(actual, expected, atol=1e-9, equal_nan=False)


def test_a_reshape_may_create_the_time_axis(rng):
    layer, x = gru(last=True), rng.normal(size=(2, 4, WIDTH))
    model = Sequential(lambda rows: rows.reshape(-1, 4, WIDTH), layer)
    assert_array_equal(model(x.reshape(2, -1), [4, 2]).data, layer(x, [4, 2]).data)


def test_a_decoder_gets_the_lengths_after_the_time_axis_was_removed(rng):
    encoder, decoder, x = gru(last=True), gru(), rng.normal(size=(2, 4, WIDTH))
    model = Sequential(encoder, lambda h: np.repeat(h[:, None], 4, 1), decoder)
    assert_array_equal(model(x, [4, 2]).data, decoder(model[1](encoder(x, [4, 2])), [4, 2]).data)


def test_padding_need_not_be_a_valid_token():
    model = Sequential(nn.Embedding(5, WIDTH), gru(last=True))
    assert_allclose(model([[1, 2, -1, 99]], [2]).data, model([[1, 2]]).data)


def test_batch_norm_statistics_exclude_the_padding(rng):
    x, lengths = 1e6 + rng.normal(size=(3, WIDTH, 5)), np.array([0, 5, 2])
    is_real = np.arange(5) < lengths[:, None]
    layer, reference = batch_norm(), batch_norm()
    assert_allclose(
        swap_axes(layer(x, lengths).data)[is_real], reference(swap_axes(x)[is_real]).data, atol=1e-8
    )
    for name, value in reference.state_dict().items():
        assert_allclose(layer.state_dict()[name], value)


def test_a_second_input_is_not_taken_for_lengths():
    model = Sequential(lambda a, b: a + b[:, None], batch_norm()).eval()
    assert_allclose(model(np.ones((2, WIDTH)), np.array([1, 2])).data[:, 0], [2, 3], rtol=1e-4)


def test_vmap_over_batches_equals_the_loop(rng):
    model, x = Sequential(conv(2), swap_axes, dense(), gru(last=True)), rng.normal(size=(2, 2, WIDTH, 5))
    lengths = np.array([[5, 2], [3, 4]])
    assert_allclose(
        nn.vmap(model)(x, lengths).data, [model(*pair).data for pair in zip(x, lengths, strict=True)]
    )


@pytest.mark.parametrize("head", [lambda: [gru(last=True)], lambda: [Downsample(), compute_masked_mean]])
def test_training_ignores_padding_on_both_backends(head, rng):
    model = Sequential(
        conv(3, padding=1), batch_norm(), nn.relu, nn.MaxPool1d(2), swap_axes, *head(), dense()
    )
    sequences = [rng.normal(size=(length, WIDTH)) for length in (2, 7, 4, 5)]
    lengths, y, results = np.array(list(map(len, sequences))), rng.normal(size=(4, WIDTH)), []
    for backend, extra_steps in (("numpy", 0), ("native", 3)):
        x = swap_axes(pad_sequences(sequences, extra_steps, lambda shape: rng.normal(0, 100, shape)))
        trained = copy.deepcopy(model)
        optimizer = nn.SGD(trained.parameters(), 0.05)
        history = nn.train(trained, nn.MSELoss(), ((x, lengths), y), optimizer, epochs=5, backend=backend)
        assert history.backend == backend
        results.append([history.loss, *trained.state_dict().values()])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=1e-9)


def test_a_dense_layer_without_bias_may_follow_the_flattening_of_one_feature():
    layers = nn.RNN(2, 1), nn.Flatten(), nn.Dense(3, 4, bias=False)
    x, lengths = np.random.default_rng(0).normal(size=(2, 3, 2)), [3, 1]
    expected = layers[0](x, lengths=lengths).data[..., 0] @ layers[2].weight.data.T
    np.testing.assert_allclose(nn.Sequential(*layers)(x, lengths=lengths).data, expected, atol=1e-6)
