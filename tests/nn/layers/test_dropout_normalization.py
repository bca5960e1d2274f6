import copy
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinygrad_nn import (
    SGD,
    BatchNorm,
    Dense,
    Dropout,
    GroupNorm,
    LayerNorm,
    Module,
    MSELoss,
    Sequential,
    Tensor,
    train,
)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.8])
def test_dropout_zeroes_independently_and_scales_the_rest(p):
    layer, x = Dropout(p), Tensor(np.ones((300, 200), np.float32), requires_grad=True)
    out = layer(x)
    out.sum().backward()
    np.testing.assert_array_equal(x.grad, out.data, strict=True)
    np.testing.assert_allclose(np.unique(out.data), [0, 1 / (1 - p)], rtol=1e-6)
    mask, five_sigma = out.data == 0, 5 * 0.5 / x.size**0.5
    assert mask.mean() == pytest.approx(p, abs=five_sigma)
    for other in (layer(x).data == 0, Dropout(p)(x).data == 0, np.roll(mask, 1, 0), np.roll(mask, 1, 1)):
        assert (mask & other).mean() == pytest.approx(p * p, abs=five_sigma)


def test_dropout_is_seeded_and_off_in_eval_mode():
    x = np.ones(50)
    np.testing.assert_array_equal(Dropout(rng=3)(x).data, Dropout(rng=3)(x).data)
    np.testing.assert_array_equal(Dropout().eval()(x).data, x)


def test_batch_norm_follows_its_formula(rng):
    layer, x = BatchNorm(3, dtype=np.float64), rng.normal(2, 3, (4, 3, 2, 2))
    mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(layer(x).data, (x - mean) / np.sqrt(variance + 1e-5), rtol=1e-12)
    mean, variance = 0.1 * mean, 0.9 + 0.1 * variance * 16 / 15
    np.testing.assert_allclose(layer.predict(x), (x - mean) / np.sqrt(variance + 1e-5), rtol=1e-12)
    assert layer.num_batches_tracked.item() == 1


def test_layer_norm_follows_its_formula(rng):
    x = rng.normal(2, 3, (4, 3, 2))
    expected = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 1e-5)
    np.testing.assert_allclose(LayerNorm((3, 2), dtype=np.float64)(x).data, expected, rtol=1e-12)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(4, 2), (2, 2, 3, 2)])
@pytest.mark.parametrize("kind", [BatchNorm, LayerNorm])
def test_gradients(kind, shape, training, check_gradients, rng):
    check_gradients(kind(2, eps=0.01, dtype=np.float64).train(training), rng.normal(size=shape))


@pytest.mark.parametrize("kind", [BatchNorm, LayerNorm])
def test_zero_variance_gives_a_finite_gradient(kind):
    x = Tensor(np.ones((2, 2)), requires_grad=True)
    kind(2)(x)[0, 0].backward()
    assert np.isfinite(x.grad).all()


def test_batch_norm_cannot_train_on_one_sample_and_is_unchanged():
    layer = BatchNorm(2)
    with pytest.raises(
        ValueError, match=r"BatchNorm\(2\): batch statistics require more than one sample.*predict"
    ):
        layer([[1.0, 2.0]])
    np.testing.assert_allclose(layer.predict([[1.0, 2.0]]), [[1, 2]], rtol=1e-4)


@pytest.mark.parametrize("affine", [True, False])
def test_freezing_batch_norm_keeps_its_statistics(affine, rng):
    model, x = Sequential(BatchNorm(2, affine=affine)), rng.normal(5, 1, (8, 2))
    np.testing.assert_array_equal(model.freeze()(x).data, model.predict(x))
    assert not model[0].running_mean.data.any()
    model.freeze(False)(x)
    assert model[0].running_mean.data.all()


def test_batch_norm_with_a_fixed_scale_still_uses_batch_statistics(rng):
    layer = BatchNorm(2)
    layer.weight.requires_grad = False
    np.testing.assert_allclose(layer(rng.normal(5, 1, (8, 2))).data.mean(0), 0, atol=1e-5)


@given(st.sampled_from([101325.3, -7.7e6, 1.7e9, 3.3e18]), st.integers(2, 600))
def test_a_constant_of_any_size_is_normalised_to_zero(offset, count):
    x = np.full((count, 3), offset, np.float32)
    assert not BatchNorm(3)(x).data.any()
    assert not BatchNorm(3)(x.T[None]).data.any()
    assert not LayerNorm(count)(x.T).data.any()


@pytest.mark.parametrize(("layer", "axis"), [(BatchNorm(256), 0), (LayerNorm(256), 1)], ids=repr)
@pytest.mark.parametrize("offset", [101325.3, -3e6])
def test_an_offset_loses_no_precision_in_outputs_or_gradients(layer, axis, offset, rng):
    x = Tensor(rng.normal(offset, 1, (256, 256)), requires_grad=True, dtype=np.float32)
    exact, g = x.data.astype(np.float64), rng.normal(size=x.shape)
    standard_deviation = np.sqrt(exact.var(axis, keepdims=True) + 1e-5)
    y = (exact - exact.mean(axis, keepdims=True)) / standard_deviation
    out = layer(x)
    out.backward(g)
    np.testing.assert_allclose(out.data, y, atol=1e-5)
    derivatives = (
        g - g.mean(axis, keepdims=True) - y * (g * y).mean(axis, keepdims=True)
    ) / standard_deviation
    np.testing.assert_allclose(x.grad, derivatives, atol=1e-5)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_reach_a_large_offset_exactly(momentum, backend):
    norm, level = BatchNorm(2, momentum=momentum), np.float32([101325.3, -65536.0])
    model, x = Sequential(norm, LayerNorm(2)), np.tile(level, (256, 1))
    history = train(
        model, MSELoss(), (x, 0 * x), SGD(model.parameters(), 0), epochs=250, batch_size=256, backend=backend
    )
    assert history.backend == backend and not any(history.loss)
    np.testing.assert_array_equal(norm.running_mean.data, level)
    assert norm.running_var.data.max() < 1e-11 and not norm.predict(x).any()


def test_zero_momentum_keeps_the_running_statistics(rng):
    layer = BatchNorm(2, momentum=0)
    layer(rng.normal(5, 3, (8, 2)))
    assert layer.running_var.tolist() == [1, 1] and layer.running_mean.tolist() == [0, 0]


class Stack(Module):
    def __init__(self, block):
        self.blocks = [block]
        self.blocks += [copy.deepcopy(block) for _ in range(2)]


@pytest.mark.parametrize(
    "build",
    [
        Stack,
        lambda block: Sequential(*[copy.deepcopy(block) for _ in range(3)]),
        lambda block: Sequential(*[Sequential(copy.deepcopy(block)) for _ in range(2)], block),
    ],
)
def test_copies_in_one_model_draw_independent_masks(build):
    x = np.ones(4000)
    model = build(Sequential(Dropout(rng=5)))
    twin = pickle.loads(pickle.dumps(model))
    masks, unpickled_masks = (
        [m(x).data > 0 for m in full.modules() if isinstance(m, Dropout)] for full in (model, twin)
    )
    assert len(masks) == 3
    for a, b in itertools.combinations(masks, 2):
        assert (a == b).mean() == pytest.approx(0.5, abs=0.04)
    np.testing.assert_array_equal(masks, unpickled_masks)  # a pickle keeps the streams


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Dropout(1.5), "probability"),
        (lambda: BatchNorm(2, momentum=2), "momentum must be from 0 to 1"),
        (lambda: BatchNorm(3)(np.ones((2, 8, 8, 3))), r"BatchNorm\(3\).*moveaxis"),
        (lambda: BatchNorm(3)(np.ones((2, 1))), r"BatchNorm\(3\).*Change num_features"),
        (lambda: LayerNorm(3)(np.ones((2, 1))), r"LayerNorm\(3\).*Change normalized_shape"),
        (lambda: Sequential(Dense(2, 3), BatchNorm(3)).predict([1, 2]), r"batch of one: x\[None\]"),
        (lambda: BatchNorm(1)(np.ones(5)), r"reshape\(-1, 1\)"),
        (lambda: GroupNorm(2, 3), "num_groups must divide num_channels"),
        (lambda: GroupNorm(1, 3)(np.ones((2, 4))), r"GroupNorm\(1, 3\).*Change num_channels"),
        (lambda: GroupNorm(3, 3)(np.ones((2, 3))), "Use fewer groups"),
        (lambda: LayerNorm(()), "normalized_shape"),
        (lambda: LayerNorm(3, eps=-1), "eps"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
