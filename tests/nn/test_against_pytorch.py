"""Values, gradients and state, compared with PyTorch's over random shapes and arguments."""

import math
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import tinygrad_nn as nn
from tinygrad_nn import Tensor

torch = pytest.importorskip("torch")
F = torch.nn.functional

# PyTorch remarks on the cost of its own padding="same".
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same':UserWarning")

few_examples = settings(max_examples=15)
many_examples = settings(max_examples=60)
rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)
sizes = st.integers(1, 4)
flags = st.booleans()
shapes = array_shapes(max_dims=3, max_side=4)
TOLERANCE = {np.dtype("f8"): 1e-9, np.dtype("f4"): 2e-5}


def expand_to_axes(count, minimum, maximum):
    lengths = st.integers(minimum, maximum)
    return lengths | st.tuples(*[lengths] * count)


def assert_same(nn_callable, torch_callable):
    torch_callable = torch_callable.detach().numpy()
    tolerance = TOLERANCE.get(torch_callable.dtype, 0)
    np.testing.assert_allclose(nn_callable, torch_callable, rtol=tolerance, atol=tolerance, strict=True)


def compare(nn_callable, torch_callable, rng, *inputs):
    """The outputs, and the gradients of float inputs under a random upstream gradient."""
    nn_inputs = [Tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    torch_inputs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    out, expected = nn_callable(*nn_inputs), torch_callable(*torch_inputs)
    assert_same(out.data, expected)
    upstream = rng.normal(size=out.shape).astype(out.dtype)
    out.backward(upstream)
    expected.backward(torch.tensor(upstream))
    for x, torch_x in zip(nn_inputs, torch_inputs, strict=True):
        if torch_x.requires_grad:
            assert_same(x.grad, torch_x.grad)


def assert_same_state(nn_callable, torch_callable):
    state = nn_callable.state_dict()
    assert list(state) == list(torch_callable.state_dict())
    for name, value in torch_callable.state_dict().items():
        assert_same(state[name], value)


def exchange_state(nn_callable, torch_callable, rng):
    """Random weights go from our module to PyTorch's, and other random weights come back."""
    for param in nn_callable.parameters():
        param.data = rng.normal(0, 0.5, param.shape)
    torch_callable.load_state_dict(
        {name: torch.from_numpy(value) for name, value in nn_callable.state_dict().items()}
    )
    assert_same_state(nn_callable, torch_callable)
    for param in torch_callable.parameters():
        param.data = torch.tensor(rng.normal(0, 0.5, tuple(param.shape)), dtype=param.dtype)
    nn_callable.load_state_dict(torch_callable.state_dict())


def compare_layers(nn_callable, torch_callable, rng, *inputs, call=None):
    exchange_state(nn_callable, torch_callable, rng)
    compare(nn_callable, call or torch_callable, rng, *inputs)
    for param, torch_x in zip(nn_callable.parameters(), torch_callable.parameters(), strict=True):
        assert_same(param.grad, torch_x.grad)
    assert_same_state(nn_callable, torch_callable)


def make_layer_pair(nn_callable, torch_callable, *args, **kwargs):
    return nn_callable(*args, **kwargs, dtype=np.float64), torch_callable(
        *args, **kwargs, dtype=torch.float64
    )


ACTIVATIONS = {
    "relu": (nn.relu, F.relu),
    "leaky_relu": (nn.leaky_relu, F.leaky_relu),
    "tanh": (nn.tanh, torch.tanh),
    "sigmoid": (nn.sigmoid, torch.sigmoid),
    "step": (nn.step, lambda x: (x > 0) + 0 * x),
    "softplus": (nn.softplus, partial(F.softplus, threshold=50)),
    "gelu": (nn.gelu, F.gelu),
    "silu": (nn.silu, F.silu),
    "ReLU": (nn.ReLU(), torch.nn.ReLU()),
    "LeakyReLU": (nn.LeakyReLU(0.3), torch.nn.LeakyReLU(0.3)),
    "Tanh": (nn.Tanh(), torch.nn.Tanh()),
    "Sigmoid": (nn.Sigmoid(), torch.nn.Sigmoid()),
    "Softmax": (nn.Softmax(0), torch.nn.Softmax(0)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@few_examples
@given(rngs, shapes, st.sampled_from([0.01, 1, 30]), st.sampled_from(["f4", "f8"]))
def test_activations(name, rng, shape, scale, dtype):
    x = rng.normal(0, scale, shape) * (rng.random(shape) < 0.8)  # with exact zeros, where the kinks are
    compare(*ACTIVATIONS[name], rng, x.astype(dtype))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@many_examples
@given(rngs, shapes, st.sampled_from([1, 500]), st.sampled_from(["f4", "f8"]))
def test_softmax_along_any_axis(name, rng, shape, scale, dtype):
    axis = int(rng.integers(-len(shape), len(shape)))
    x = rng.normal(0, scale, shape).astype(dtype)
    compare(partial(getattr(nn, name), axis=axis), partial(getattr(F, name), dim=axis), rng, x)


@many_examples
@given(rngs, array_shapes(min_dims=0, max_dims=3, max_side=3), sizes, sizes, flags)
def test_dense(rng, rows, inputs, outputs, bias):
    layers = make_layer_pair(nn.Dense, torch.nn.Linear, inputs, outputs, bias=bias)
    compare_layers(*layers, rng, rng.normal(size=(*rows, inputs)))


def make_image(rng, axes, channels, kernel, padding, dilation):
    """A batch of signals or images, from the smallest that the kernel fits."""
    kernel_span = (np.broadcast_to(kernel, axes) - 1) * dilation + 1
    minimum = np.maximum(kernel_span - 2 * np.array(padding), 1)
    return rng.normal(size=(rng.integers(1, 4), channels, *(minimum + rng.integers(0, 6, axes))))


def convolutions(axes, *args, **kwargs):
    return make_layer_pair(*[getattr(library, f"Conv{axes}d") for library in (nn, torch.nn)], *args, **kwargs)


@pytest.mark.parametrize("axes", [1, 2])
@many_examples
@given(rngs, sizes, sizes, st.integers(1, 3), flags, st.data())
def test_convolutions(axes, rng, inputs, outputs, groups, bias, data):
    kernel, stride, padding, dilation = (
        data.draw(expand_to_axes(axes, *bounds)) for bounds in [(1, 4), (1, 3), (0, 3), (1, 3)]
    )
    arguments = inputs * groups, outputs * groups, kernel, stride, padding
    layers = convolutions(axes, *arguments, dilation=dilation, groups=groups, bias=bias)
    compare_layers(*layers, rng, make_image(rng, axes, inputs * groups, kernel, padding, dilation))


@pytest.mark.parametrize("axes", [1, 2])
@many_examples
@given(rngs, sizes, sizes, st.integers(1, 3), flags, st.data())
def test_transposed_convolutions(axes, rng, inputs, outputs, groups, bias, data):
    kernel, stride, padding, dilation = (
        data.draw(expand_to_axes(axes, *bounds)) for bounds in [(1, 4), (1, 3), (0, 3), (1, 3)]
    )
    output_padding = tuple(rng.integers(0, np.maximum(stride, dilation), axes).tolist())
    layers = make_layer_pair(
        *[getattr(library, f"ConvTranspose{axes}d") for library in (nn, torch.nn)],
        *(inputs * groups, outputs * groups, kernel, stride, padding, output_padding),
        dilation=dilation,
        groups=groups,
        bias=bias,
    )
    lengths = 2 * np.array(padding) // stride + rng.integers(2, 5, axes)
    compare_layers(*layers, rng, rng.normal(size=(rng.integers(1, 4), inputs * groups, *lengths)))


@pytest.mark.parametrize(("mode", "axes"), [("nearest", 1), ("nearest", 2), ("linear", 1), ("bilinear", 2)])
@many_examples
@given(rngs, flags, st.data())
def test_upsample(mode, axes, rng, align_corners, data):
    factors = st.sampled_from([0.5, 0.75, 1, 1.25, 1.5, 1.7, 2, 2.5, 3.0])
    size = st.fixed_dictionaries({"size": expand_to_axes(axes, 1, 12)})
    options = data.draw(
        size | st.fixed_dictionaries({"scale_factor": factors | st.tuples(*[factors] * axes)})
    )
    if mode != "nearest":
        options["align_corners"] = align_corners
    layers = [library.Upsample(mode=mode, **options) for library in (nn, torch.nn)]
    lengths = rng.integers(2, 8, axes)
    # If a factor above 1 keeps a length, PyTorch's "nearest" gradient contradicts its own 1-D output.
    factor = np.array(options.get("scale_factor", 1))
    assume(mode != "nearest" or not np.any((factor > 1) & (np.floor(lengths * factor) == lengths)))
    compare_layers(*layers, rng, rng.normal(size=(2, 3, *lengths)))


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("padding", ["same", "valid"])
@few_examples
@given(rngs, st.data())
def test_convolutions_with_named_padding(axes, padding, rng, data):
    kernel, dilation = data.draw(expand_to_axes(axes, 1, 5)), data.draw(expand_to_axes(axes, 1, 3))
    layers = convolutions(axes, 2, 3, kernel, padding=padding, dilation=dilation)
    compare_layers(*layers, rng, make_image(rng, axes, 2, kernel, 0, dilation))


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("name", ["MaxPool", "AvgPool"])
@many_examples
@given(rngs, sizes, flags, st.data())
def test_pools(axes, name, rng, channels, ties, data):
    kernel, stride = data.draw(expand_to_axes(axes, 1, 4)), data.draw(st.none() | expand_to_axes(axes, 1, 3))
    padding = tuple(rng.integers(0, np.broadcast_to(kernel, axes) // 2 + 1).tolist())
    options = {"dilation": data.draw(expand_to_axes(axes, 1, 3))} if name == "MaxPool" else {}
    dilation = options.get("dilation", 1)
    # No patch may be all padding, as PyTorch sends the gradient of its -inf to some real value.
    x = make_image(rng, axes, channels, kernel, padding if dilation == 1 else 0, dilation)
    kinds = [getattr(library, f"{name}{axes}d") for library in (nn, torch.nn)]
    compare(*[kind(kernel, stride, padding, **options) for kind in kinds], rng, x.round() if ties else x)


@few_examples
@given(rngs, array_shapes(min_dims=2, max_dims=5, max_side=3))
def test_flatten(rng, shape):
    start, end = sorted(rng.integers(0, len(shape), 2).tolist())
    for axes in [(), (start, end), (start - len(shape), end - len(shape))]:
        compare(nn.Flatten(*axes), torch.nn.Flatten(*axes), rng, rng.normal(size=shape))


@many_examples
@given(rngs, shapes, st.integers(2, 6), sizes, st.sampled_from([None, 0, 1, -1]))
def test_embedding(rng, shape, tokens, width, padding_idx):
    layers = make_layer_pair(nn.Embedding, torch.nn.Embedding, tokens, width, padding_idx)
    compare_layers(*layers, rng, rng.integers(0, tokens, shape))


@many_examples
@given(rngs, sizes, array_shapes(min_dims=0, max_dims=2), st.sampled_from([0.1, 0, 0.7, 1, None]), flags)
def test_batch_norm_over_several_batches_and_then_in_eval_mode(rng, features, rest, momentum, affine):
    peer = torch.nn.BatchNorm2d if len(rest) == 2 else torch.nn.BatchNorm1d
    layers = make_layer_pair(nn.BatchNorm, peer, features, 1e-3, momentum, affine)
    for training in (True, True, True, False):
        for layer in layers:
            layer.train(training)
        compare_layers(*layers, rng, rng.normal(2, 3, (rng.integers(2, 6), features, *rest)))


@many_examples
@given(rngs, array_shapes(min_dims=0, max_dims=2), shapes, flags, flags)
def test_layer_norm(rng, rows, shape, affine, bias):
    layers = make_layer_pair(nn.LayerNorm, torch.nn.LayerNorm, shape, 1e-3, affine, bias)
    compare_layers(*layers, rng, rng.normal(2, 3, (*rows, *shape)))


@many_examples
@given(rngs, sizes, st.integers(2, 4), array_shapes(min_dims=0, max_dims=3, max_side=3), flags, flags)
def test_group_norm(rng, groups, group_size, rest, affine, bias):
    channels = groups * group_size
    layers = make_layer_pair(nn.GroupNorm, torch.nn.GroupNorm, groups, channels, 1e-3, affine, bias=bias)
    compare_layers(*layers, rng, rng.normal(2, 3, (rng.integers(1, 4), channels, *rest)))


@many_examples
@given(rngs, array_shapes(min_dims=0, max_dims=2), shapes, st.sampled_from([None, 1e-3]), flags)
def test_rms_norm(rng, rows, shape, eps, affine):
    layers = make_layer_pair(nn.RMSNorm, torch.nn.RMSNorm, shape, eps, affine)
    compare_layers(*layers, rng, rng.normal(2, 3, (*rows, *shape)))


@pytest.mark.parametrize(
    ("name", "arguments"), [("GroupNorm", (2, 4)), ("LayerNorm", (4,)), ("RMSNorm", (4,))]
)
@pytest.mark.parametrize("scale", [0.01, 1000])
def test_float16_norms_neither_overflow_nor_underflow(name, arguments, scale, rng):
    x = rng.normal(0, scale, (2, 4, 4)).astype("f2")
    expected = getattr(torch.nn, name)(*arguments, dtype=torch.float16)(torch.tensor(x)).detach().numpy()
    np.testing.assert_allclose(
        getattr(nn, name)(*arguments, dtype="f2")(x).data, expected, atol=4e-3, strict=True
    )


@pytest.mark.parametrize(("p", "training"), [(0, True), (1, True), (0.5, False)])
def test_dropout_where_it_is_not_random(p, training):
    rng = np.random.default_rng(0)
    layers = [library.Dropout(p).train(training) for library in (nn, torch.nn)]
    compare_layers(*layers, rng, rng.normal(size=(3, 4)))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@many_examples
@given(rngs, st.tuples(sizes, st.integers(1, 5), sizes), sizes, st.integers(1, 3), flags, flags, flags, flags)
def test_recurrent_layers(name, rng, shape, hidden, depth, bias, bidirectional, last, padded):
    batch, time, features = shape
    nn_callable, torch_callable = make_layer_pair(
        partial(getattr(nn, name), last=last),
        getattr(torch.nn, name),
        *(features, hidden, depth),
        bias=bias,
        bidirectional=bidirectional,
        batch_first=True,
    )
    rnn = torch.nn.utils.rnn

    def call(x, lengths=None):
        steps, state = torch_callable(rnn.pack_padded_sequence(x, lengths, True, False) if padded else x)
        if last:
            return torch.cat(list((state[0] if name == "LSTM" else state)[-1 - bidirectional :]), -1)
        return rnn.pad_packed_sequence(steps, True, total_length=time)[0] if padded else steps

    lengths = [rng.integers(1, time + 1, batch)] if padded else []
    compare_layers(nn_callable, torch_callable, rng, rng.normal(size=shape), *lengths, call=call)


@pytest.mark.parametrize(
    ("name", "options"), [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {})]
)
@few_examples
@given(rngs, st.tuples(sizes, sizes, sizes), sizes, st.integers(1, 2), flags, flags)
def test_unroll_from_a_given_state(name, options, rng, shape, hidden, depth, bidirectional, padded):
    (batch, time, features), rnn, paired = shape, torch.nn.utils.rnn, name == "LSTM"
    kinds = getattr(nn, name), getattr(torch.nn, name)
    nn_callable, torch_callable = make_layer_pair(
        *kinds, features, hidden, depth, bidirectional=bidirectional, batch_first=True, **options
    )
    lengths = rng.integers(1, time + 1, batch) if padded else None

    def run_layer(x, *state):
        steps, end = nn_callable.unroll(x, state if paired else state[0], lengths)
        assert (end[1] if paired else end).shape == state[0].shape
        return np.concatenate([part.ravel() for part in (steps, *(end if paired else [end]))])

    def run_torch_layer(x, *state):
        x = rnn.pack_padded_sequence(x, lengths, True, False) if padded else x
        steps, end = torch_callable(x, state if paired else state[0])
        steps = rnn.pad_packed_sequence(steps, True, total_length=time)[0] if padded else steps
        return torch.cat([part.ravel() for part in (steps, *(end if paired else [end]))])

    exchange_state(nn_callable, torch_callable, rng)
    state = rng.normal(size=(1 + paired, depth * (1 + bidirectional), batch, hidden))
    compare(run_layer, run_torch_layer, rng, rng.normal(size=shape), *state)
    for param, torch_x in zip(nn_callable.parameters(), torch_callable.parameters(), strict=True):
        assert_same(param.grad, torch_x.grad)


@many_examples
@given(rngs, sizes, sizes, sizes, sizes, flags, flags, flags, flags)
def test_attention(rng, batch, time, heads, head_dim, bias, causal, padded, masked):
    nn_callable, torch_callable = make_layer_pair(
        partial(nn.MultiheadAttention, causal=causal),
        partial(torch.nn.MultiheadAttention, batch_first=True),
        *(heads * head_dim, heads),
        bias=bias,
    )
    lengths = rng.integers(1, time + 1, batch) if padded else np.full(batch, time)
    mask = rng.random((batch, time, time)) < (0.6 if masked else 1)
    mask[:, :, 0] = True  # PyTorch gives NaN for a row that may attend to nothing
    padding = torch.tensor(np.arange(time) >= lengths[:, None])
    hidden = torch.tensor(~(np.tril(mask) if causal else mask)).repeat_interleave(heads, 0)

    def run_torch_layer(x):
        return torch_callable(x, x, x, key_padding_mask=padding, attn_mask=hidden)[0] * ~padding[..., None]

    exchange_state(nn_callable, torch_callable, rng)
    run_layer = partial(nn_callable, lengths=lengths if padded else None, mask=mask if masked else None)
    compare(run_layer, run_torch_layer, rng, rng.normal(size=(batch, time, heads * head_dim)))
    for param, torch_x in zip(nn_callable.parameters(), torch_callable.parameters(), strict=True):
        assert_same(param.grad, torch_x.grad)


@many_examples
@given(rngs, sizes, sizes, sizes, sizes, sizes, flags, flags, flags)
def test_cross_attention_and_its_weights(rng, batch, queries, keys, heads, head_dim, bias, padded, masked):
    layer, peer = make_layer_pair(
        nn.MultiheadAttention,
        partial(torch.nn.MultiheadAttention, batch_first=True),
        *(heads * head_dim, heads),
        bias=bias,
    )
    lengths, memory_lengths = (rng.integers(1 if padded else n, n + 1, batch) for n in (queries, keys))
    mask = rng.random((batch, queries, keys)) < (0.6 if masked else 1)
    mask[:, :, 0] = True  # PyTorch gives NaN for a row that may attend to nothing

    def run_layer(x, memory):
        options = {"lengths": lengths, "memory_lengths": memory_lengths} if padded else {}
        parts = layer(x, memory=memory, mask=mask if masked else None, return_weights=True, **options)
        assert parts[1].shape == (batch, heads, queries, keys)
        return np.concatenate([part.ravel() for part in parts])

    def run_torch_layer(x, memory):
        y, weights = peer(
            *(x, memory, memory),
            key_padding_mask=torch.tensor(np.arange(keys) >= memory_lengths[:, None]),
            attn_mask=torch.tensor(~mask).repeat_interleave(heads, 0),
            average_attn_weights=False,
        )
        is_real = torch.tensor(np.arange(queries) < lengths[:, None])[..., None]
        return torch.cat([(y * is_real).ravel(), (weights * is_real[:, None]).ravel()])

    exchange_state(layer, peer, rng)
    inputs = [rng.normal(size=(batch, step_count, heads * head_dim)) for step_count in (queries, keys)]
    compare(run_layer, run_torch_layer, rng, *inputs)
    for param, torch_param in zip(layer.parameters(), peer.parameters(), strict=True):
        assert_same(param.grad, torch_param.grad)


def test_a_nested_float32_model_has_the_same_keys_values_and_gradients():
    def build(lib, norm, dense, relu):
        features = lib.Sequential(lib.Conv2d(1, 3, 3, padding=1), norm(3), relu, lib.MaxPool2d(2))
        return lib.Sequential(features, lib.Flatten(), lib.Dropout(0), dense(27, 5), lib.LayerNorm(5))

    nn_callable = build(nn, nn.BatchNorm, nn.Dense, nn.relu)
    torch_callable = build(torch.nn, torch.nn.BatchNorm2d, torch.nn.Linear, torch.nn.ReLU())
    rng = np.random.default_rng(0)
    compare_layers(nn_callable, torch_callable, rng, rng.normal(size=(4, 1, 6, 6)).astype("f4"))


def compute_weighted_mean(losses, weights, counts=1):
    weights = torch.tensor(weights).reshape(-1, *[1] * (losses.ndim - 1)).expand_as(losses)
    return (weights * losses).sum() / (weights * counts).sum()


def compare_losses(nn_callable, torch_callable, rng, prediction, target):
    """With no weights, against PyTorch's mean; with weights, against its unreduced losses."""
    compare(nn_callable, torch_callable, rng, prediction, target)
    weights = rng.uniform(0.1, 3, len(target))
    compare(
        partial(nn_callable, sample_weight=weights),
        lambda *pair: compute_weighted_mean(torch_callable(*pair, reduction="none"), weights),
        rng,
        prediction,
        target,
    )


@pytest.mark.parametrize(
    ("nn_callable", "torch_callable"),
    [
        (nn.MSELoss(), F.mse_loss),
        (nn.MAELoss(), F.l1_loss),
        (nn.HuberLoss(), F.huber_loss),
        (nn.HuberLoss(0.3), partial(F.huber_loss, delta=0.3)),
    ],
)
@few_examples
@given(rngs, shapes, flags)
def test_regression_losses(nn_callable, torch_callable, rng, shape, on_kinks):
    pair = rng.normal(0, 2, (2, *shape))
    compare_losses(nn_callable, torch_callable, rng, *(pair.round() if on_kinks else pair))


def make_loss_variants(loss, activation):
    """A log loss as a function of logits: directly, through a stored logarithm, and through none."""
    return [
        loss(from_logits=True),
        lambda z, *rest, **weights: loss()(activation(z), *rest, **weights),
        lambda z, *rest, **weights: loss()(1 * activation(z), *rest, **weights),
    ]


@many_examples
@given(rngs, shapes, flags, st.sampled_from([0, 0.2]))
def test_bce(rng, shape, soft, smoothing):
    target = rng.random(shape) if soft else rng.integers(0, 2, shape)

    def torch_callable(z, y, **options):
        return F.binary_cross_entropy_with_logits(z, y.double().lerp(z.new_tensor(0.5), smoothing), **options)

    for nn_callable in make_loss_variants(partial(nn.BCELoss, label_smoothing=smoothing), nn.sigmoid):
        compare_losses(nn_callable, torch_callable, rng, rng.normal(0, 2, shape), target)


@few_examples
@given(rngs, shapes)
def test_bce_class_weights_are_a_weighted_mean(rng, shape):
    weights = rng.uniform(0.1, 3, 2)

    def torch_callable(z, y):
        each = torch.tensor(weights)[y]
        return F.binary_cross_entropy_with_logits(z, y.double(), each, reduction="sum") / each.sum()

    for nn_callable in make_loss_variants(partial(nn.BCELoss, class_weight=weights), nn.sigmoid):
        compare(nn_callable, torch_callable, rng, rng.normal(0, 2, shape), rng.integers(0, 2, shape))


@many_examples
@given(rngs, shapes, st.integers(2, 5), flags, st.sampled_from([0, 0.2, 1]))
def test_cross_entropy_with_class_indices(rng, shape, classes, weighted, smoothing):
    axis = int(rng.integers(-len(shape) - 1, len(shape) + 1))
    logits = np.moveaxis(rng.normal(0, 2, (*shape, classes)), -1, axis)
    weights = rng.uniform(0.1, 3, classes) if weighted else None
    loss = partial(nn.CrossEntropy, class_weight=weights, label_smoothing=smoothing, axis=axis)

    def torch_callable(z, y, **options):
        weight = torch.tensor(weights) if weighted else None
        return F.cross_entropy(z.movedim(axis, 1), y, weight, label_smoothing=smoothing, **options)

    for nn_callable in make_loss_variants(loss, partial(nn.softmax, axis=axis)):
        (compare if weighted else compare_losses)(
            nn_callable, torch_callable, rng, logits, rng.integers(0, classes, shape)
        )


@few_examples
@given(rngs, sizes, st.integers(2, 5), st.sampled_from([0, 0.2]))
def test_cross_entropy_with_soft_targets(rng, rows, classes, smoothing):
    torch_callable = partial(F.cross_entropy, label_smoothing=smoothing)
    for nn_callable in make_loss_variants(partial(nn.CrossEntropy, label_smoothing=smoothing), nn.softmax):
        compare_losses(
            nn_callable,
            torch_callable,
            rng,
            rng.normal(size=(rows, classes)),
            rng.dirichlet([1] * classes, rows),
        )


@few_examples
@given(rngs, sizes, st.integers(2, 5))
def test_class_weights_and_sample_weights_multiply(rng, rows, classes):
    by_class, by_row = torch.tensor(rng.uniform(0.1, 3, classes)), rng.uniform(0.1, 3, rows)
    compare(
        partial(nn.CrossEntropy(from_logits=True, class_weight=by_class.tolist()), sample_weight=by_row),
        lambda z, y: compute_weighted_mean(
            F.cross_entropy(z, y, by_class, reduction="none"), by_row, by_class[y]
        ),
        rng,
        rng.normal(size=(rows, classes)),
        rng.integers(0, classes, rows),
    )


@pytest.mark.parametrize("reduction", ["sum", "none"])
@few_examples
@given(rngs, sizes, st.integers(2, 4), sizes, flags, st.sampled_from([0, 0.2]))
def test_reductions(reduction, rng, rows, classes, steps, weighted, smoothing):
    scores, targets = rng.normal(0, 2, (rows, classes, steps)), rng.random((rows, classes, steps))
    class_weight, sample_weight = rng.uniform(0.1, 3, classes) if weighted else None, rng.uniform(0, 3, rows)
    cross_entropy = partial(
        nn.CrossEntropy, class_weight=class_weight, label_smoothing=smoothing, axis=1, reduction=reduction
    )
    torch_cross_entropy = partial(
        F.cross_entropy, weight=torch.tensor(class_weight) if weighted else None, label_smoothing=smoothing
    )
    cases = [
        (nn.MSELoss(reduction=reduction), F.mse_loss, targets),
        (nn.MAELoss(reduction=reduction), F.l1_loss, targets),
        (nn.HuberLoss(0.3, reduction=reduction), partial(F.huber_loss, delta=0.3), targets),
    ]
    for loss in make_loss_variants(partial(nn.BCELoss, reduction=reduction), nn.sigmoid):
        cases.append((loss, F.binary_cross_entropy_with_logits, targets))
    for loss in make_loss_variants(cross_entropy, partial(nn.softmax, axis=1)):
        cases.append((loss, torch_cross_entropy, rng.integers(0, classes, (rows, steps))))
    for loss, torch_loss, target in cases:
        compare(loss, partial(torch_loss, reduction=reduction), rng, scores, target)
        terms = torch_loss(torch.tensor(scores), torch.tensor(target), reduction="none")
        terms = terms * torch.tensor(sample_weight).reshape(-1, *[1] * (terms.ndim - 1))
        assert_same(loss(scores, target, sample_weight).data, terms.sum() if reduction == "sum" else terms)


@pytest.mark.parametrize(("penalty", "size"), [(nn.l1_penalty, torch.abs), (nn.l2_penalty, torch.square)])
@few_examples
@given(rngs, st.lists(shapes, min_size=1, max_size=3))
def test_penalties(penalty, size, rng, all_shapes):
    params = [rng.normal(size=shape).round(1) for shape in all_shapes]
    compare(lambda *ps: penalty(ps), lambda *ps: sum(size(p).sum() for p in ps), rng, *params)


@pytest.mark.parametrize("shape", [(300, 200), (60, 40, 5, 3)])
def test_initialisers_have_the_same_variance(shape):
    torch.manual_seed(0)
    peers = {nn.glorot_uniform: torch.nn.init.xavier_uniform_, nn.he_normal: torch.nn.init.kaiming_normal_}
    for nn_callable, torch_callable in peers.items():
        standard_deviation = nn_callable(shape, np.random.default_rng(0)).std()
        assert standard_deviation == pytest.approx(
            torch_callable(torch.empty(shape)).std().item(), rel=5 / math.prod(shape) ** 0.5
        )
