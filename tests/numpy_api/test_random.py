import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from scipy import stats

from tinygrad_nn import (
    SGD,
    Dense,
    Dropout,
    Module,
    MSELoss,
    Random,
    Tensor,
    jit,
    load,
    manual_seed,
    save,
    train,
)
from tinygrad_nn.numpy_api.random import get_generator


def test_a_seed_fixes_the_default_generator():
    draws = []
    for seed in (1, 1, 2):
        manual_seed(seed)
        draws.append(get_generator(None).random())
    assert draws[0] == draws[1] != draws[2]


def test_a_given_generator_is_used_and_advanced():
    for rng in (np.random.default_rng(0), np.random.RandomState(0)):
        assert get_generator(rng).random() != get_generator(rng).random()
    assert get_generator(5).random() == get_generator(5).random()


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)])
def test_masks_with_probability_0_or_1(shape):
    for probability in (0, 1):
        mask = Random(0).bernoulli(shape, probability)
        np.testing.assert_array_equal(mask.data, np.full(shape, bool(probability)), strict=True)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_masks_are_independent_across_draws_rows_and_columns(probability):
    stream = Random(0)
    masks = np.array([stream.bernoulli((60, 70), probability).data for _ in range(50)])
    scores = (masks - probability) / np.sqrt(probability * (1 - probability))
    five_deviations = 5 / np.sqrt(scores.size)
    assert abs(scores.mean()) < five_deviations
    for axis in range(3):
        for lag in (1, 2):
            assert abs(np.mean(scores * np.roll(scores, lag, axis))) < five_deviations


def test_a_mask_depends_on_the_seed_and_not_on_the_number_of_rows():
    def draw_mask(seed, rows):
        return Random(seed).bernoulli((rows, 30), 0.5).data

    assert np.array_equal(draw_mask(0, 3), draw_mask(0, 8)[:3])
    assert not np.array_equal(draw_mask(0, 3), draw_mask(1, 3))


@pytest.mark.parametrize(
    ("seed", "p", "shape", "recorded"),
    [
        (0, 0.5, (4, 16), "d92bdbe027acd8fe a299366e7c5df893 6c58793631304284"),
        (7, 0.1, (64,), "ffebbddff7dffff7 f7ff9ffdefffefbd fff7bdfbeeffdfbf"),
        (123, 0.8, (2, 2, 4, 4), "000000040232614e 1064c03050800410 0020400000441002"),
    ],
)
def test_dropout_draws_the_masks_of_version_0_1_0(seed, p, shape, recorded):
    layer = Dropout(p, rng=seed)
    masks = [np.packbits(layer(np.ones(shape)).data != 0).tobytes().hex() for _ in range(3)]
    assert masks == recorded.split()


# A true hypothesis fails one of these tests by chance once in 100,000 times.
SIGNIFICANCE_LEVEL = 1e-5
CONTINUOUS = {
    "random": ((), stats.uniform()),
    "uniform": ((-2, 3), stats.uniform(-2, 5)),
    "normal": ((1, 3), stats.norm(1, 3)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(100_000,), (1, 100_000), (50, 40, 50)])
@pytest.mark.parametrize("method", CONTINUOUS)
def test_distributions(method, shape, dtype):
    parameters, distribution = CONTINUOUS[method]
    samples = getattr(Random(0), method)(*parameters, size=shape, dtype=dtype)
    assert (samples.shape, samples.dtype) == (shape, dtype)
    assert stats.kstest(samples.data.ravel(), distribution.cdf).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_tails_of_the_normal(dtype):
    sizes = np.abs(Random(0).normal(size=(1000, 1000), dtype=dtype).data)
    for edge in (3, 4):
        assert (
            stats.binomtest(int((sizes > edge).sum()), sizes.size, 2 * stats.norm.sf(edge)).pvalue
            > SIGNIFICANCE_LEVEL
        )


@pytest.mark.parametrize(("dtype", "bits"), [(np.float32, 24), (np.float64, 53)])
def test_every_mantissa_bit_is_unbiased(dtype, bits):
    mantissas = (Random(0).random(20_000, dtype).data * 2.0**bits).astype(np.int64)
    ones = (mantissas[:, None] >> np.arange(bits) & 1).sum(0)
    assert np.abs(ones - 10_000).max() < 5 * np.sqrt(20_000 / 4)


@pytest.mark.parametrize("method", ["random", "normal"])
def test_neighbours_are_independent_across_seeds_draws_rows_and_columns(method):
    streams = [Random(0) for _ in range(6)]
    for seed, stream in enumerate(streams):
        stream.seed.data = seed  # consecutive seeds
    samples = np.array([[getattr(s, method)(size=(30, 30)).data for _ in range(20)] for s in streams])
    assert len(np.unique(samples)) == samples.size
    cells = (CONTINUOUS[method][1].dist.cdf(samples) * 8).astype(int)
    for axis in range(4):
        for lag in (1, 2):
            pairs = np.bincount((8 * cells + np.roll(cells, lag, axis)).ravel(), minlength=64)
            assert stats.chisquare(pairs).pvalue > SIGNIFICANCE_LEVEL


def test_integers_are_uniform_even_over_a_huge_range():
    noise = Random(0)
    dice = noise.integers(1, 6, 60_000, endpoint=True).data
    assert stats.chisquare(np.bincount(dice - 1, minlength=6)).pvalue > SIGNIFICANCE_LEVEL and dice.max() == 6
    huge = noise.integers(-(2**60), 2**61, 60_000).data
    assert stats.kstest(huge / 2**60, stats.uniform(-1, 3).cdf).pvalue > SIGNIFICANCE_LEVEL
    assert stats.chisquare(np.bincount(huge % 16)).pvalue > SIGNIFICANCE_LEVEL


@given(st.sampled_from(["i1", "u1", "i4", "u4", "i8", "u8"]), st.data())
def test_integers_stay_within_their_bounds_and_reach_them(dtype, data):
    limits = np.iinfo(dtype)
    low = data.draw(st.integers(limits.min, limits.max - 1))
    max_value = data.draw(st.integers(low, min(limits.max - 1, low + 2 ** data.draw(st.integers(0, 63)))))
    samples = Random(0).integers(low, max_value + 1, 200, dtype).data
    assert samples.dtype == dtype and low <= int(samples.min()) <= int(samples.max()) <= max_value
    assert max(int(samples.min()) - low, max_value - int(samples.max())) <= (max_value - low) // 8


@given(st.none() | st.integers(0, 3) | array_shapes(min_dims=0, min_side=0, max_side=3), st.booleans())
def test_shapes_and_dtypes_are_numpys(size, parameter_has_the_shape):
    stream, generator = Random(0), np.random.default_rng(0)
    arguments = {"size": size}
    for method in ("random", "uniform", "normal", "integers"):
        bounds = () if method == "random" else (0, 3)
        if bounds and parameter_has_the_shape and size is not None:
            bounds, arguments = (0, np.full(size, 3)), {}
        samples, expected = (getattr(source, method)(*bounds, **arguments) for source in (stream, generator))
        assert isinstance(samples, Tensor)
        assert (samples.shape, samples.dtype) == (np.shape(expected), np.asarray(expected).dtype)


def test_gradients_reach_the_parameters():
    first, second = Tensor([1.0, 2.0], requires_grad=True), Tensor(3.0, requires_grad=True)
    Random(0).normal(first, second, (5, 2)).sum().backward()
    assert first.grad.tolist() == [5, 5]
    assert second.grad == pytest.approx(Random(0).normal(size=(5, 2)).data.sum())
    first.grad = second.grad = None
    Random(0).uniform(first, second).sum().backward()
    fractions = Random(0).random(2).data
    np.testing.assert_allclose([*first.grad, second.grad], [*(1 - fractions), fractions.sum()])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.normal(0, -1), "scale ≥ 0"),
        (lambda r: r.normal((3, 4), size=5), r"shape \(2,\) broadcasts"),
        (lambda r: r.random(-1), "shape of integers"),
        (lambda r: r.random((2.5, 1)), "shape of integers"),
        (lambda r: r.random(2**40), "at most 2³² rows"),
        (lambda r: r.random(3, int), "float32 or float64"),
        (lambda r: r.uniform(0, np.inf), "finite bounds"),
        (lambda r: r.uniform(np.uint8(2), np.uint8(1)), "low ≤ high"),
        (lambda r: r.integers(0), "low < high"),
        (lambda r: r.integers(2.5), "use uniform"),
        (lambda r: r.integers(300, dtype=np.uint8), "fit uint8"),
    ],
)
def test_invalid_arguments_raise_without_advancing_the_stream(call, message):
    noise = Random(0)
    with pytest.raises((ValueError, TypeError), match=f"Random.*{message}"):
        call(noise)
    assert noise.draws.item() == 0


DRAWS = {
    "random": lambda r, x: r.random(x.shape),
    "float32": lambda r, x: r.random(x.shape, np.float32),
    "integers": lambda r, x: r.integers(-3, 10, x.shape),
    "huge integers": lambda r, x: r.integers(2**62 + 12345, size=x.shape),
    "one integer": lambda r, x: r.integers(1000),
    "uniform": lambda r, x: r.uniform(-1, x),
    "normal": lambda r, x: r.normal(x, 2),
    "normal float32": lambda r, x: r.normal(size=x.shape, dtype=np.float32),
}


def test_both_back_ends_draw_the_same_numbers():
    def get_last_draws(backend):
        noise, weight, x = Random(0), Tensor(1.0, requires_grad=True), np.ones((37, 5))
        results = {name: Tensor(draw(Random(1), x)) for name, draw in DRAWS.items()}

        def cost(x):
            for name, draw in DRAWS.items():
                results[name].data = draw(noise, x)
            return weight * x.mean()

        assert train(cost, None, (x,), SGD([weight]), epochs=6, backend=backend).backend == backend
        return {name: tensor.data for name, tensor in results.items()}

    compiled = get_last_draws("native")
    for name, expected in get_last_draws("numpy").items():
        if name.startswith("normal"):  # each back end rounds log and cos in its own way
            np.testing.assert_allclose(compiled[name], expected, 0, 16 * np.finfo(expected.dtype).eps)
        else:
            np.testing.assert_array_equal(compiled[name], expected, err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("draw", "valid", "invalid"),
    [
        (lambda r, scale: r.normal(0, scale, 3), [1.0, 0.0, 2.5], -1.0),
        (lambda r, high: r.uniform(0, high, 3), [1.0, 0.0, 2.5], -1.0),
        (lambda r, high: r.integers(high, size=3), [5, 1, 1000], 0),
    ],
)
def test_parameters_may_change_between_compiled_calls_and_are_still_checked(draw, valid, invalid):
    stream, reference = Random(0), Random(0)
    compiled = jit(lambda parameter: draw(stream, parameter), backend="native")
    for parameter in valid:
        np.testing.assert_allclose(
            compiled(parameter).data, draw(reference, parameter).data, 1e-12, strict=True
        )
    with pytest.raises(ValueError, match=r"Random.* requires"):
        compiled(invalid)
    assert stream.draws.item() == reference.draws.item()


class Noisy(Module):
    def __init__(self, seed):
        self.dense, self.noise = Dense(3, 1, rng=seed), Random(seed)

    def forward(self, x):
        return self.dense(x + self.noise.normal(size=x.shape))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_saved_run_resumes_exactly(backend, tmp_path):
    data = np.random.default_rng(0).normal(size=(8, 3)), np.arange(8.0)[:, None]

    def resume_training(model, optimizer):
        train(model, MSELoss(), data, optimizer, epochs=4, batch_size=4, backend=backend)

    first, second = Noisy(0), Noisy(1)
    optimizers = [SGD(model.parameters(), lr=0.01, momentum=0.9) for model in (first, second)]
    resume_training(first, optimizers[0])
    save(tmp_path / "run.safetensors", first, optimizers[0])
    load(tmp_path / "run.safetensors", second, optimizers[1])
    resume_training(first, optimizers[0])
    resume_training(second, optimizers[1])
    np.testing.assert_equal(second.state_dict(), first.state_dict())
    noises = [first.noise, second.noise, pickle.loads(pickle.dumps(first.noise))]
    assert len({noise.random().item() for noise in noises}) == 1
