"""The discrete distributions of `Random`."""

import numpy as np
import pytest

from tinygrad_nn import Random, Tensor, jit

P = np.array([0.1, 0, 0.6, 0.3, 0])
LOGITS = np.log(P, where=P > 0, out=np.full(5, -np.inf))


def test_frequencies_match_probabilities():
    noise = Random(0)
    for samples in (noise.choice(5, 20_000, p=P), noise.categorical(np.tile(LOGITS, (20_000, 1)))):
        frequencies = np.bincount(samples.data, minlength=5) / 20_000
        assert np.all(abs(frequencies - P) <= 4 * np.sqrt(P * (1 - P) / 20_000))


def test_sampling_without_replacement_has_no_duplicates():
    noise, x = Random(0), Tensor(np.arange(50.0), requires_grad=True)
    assert sorted(noise.choice(5, 3, replace=False, p=P).tolist()) == [0, 2, 3]
    shuffled = noise.permutation(x)
    assert sorted(shuffled.tolist()) == x.tolist() != shuffled.tolist()
    (shuffled**2).sum().backward()
    np.testing.assert_array_equal(x.grad, 2 * x.data)


def test_back_ends_draw_equal_samples():
    def draw_samples(noise, p):
        choices = [noise.choice(5, 2, replace, weights) for replace in (True, False) for weights in (p, None)]
        return np.concatenate([*choices, noise.permutation(6), noise.categorical(np.log(p))[None]])

    eager_noise, compiled_noise = Random(1), Random(1)
    compiled = jit(lambda p: draw_samples(compiled_noise, p), backend="native")
    for _ in range(5):
        assert compiled(Tensor(P)).tolist() == draw_samples(eager_noise, Tensor(P)).tolist()
    assert compiled.backend == "native", compiled.backend_reason


@pytest.mark.parametrize(
    "draw",
    [
        lambda noise: noise.choice(0),
        lambda noise: noise.choice(2, 3, replace=False),
        lambda noise: noise.choice(5, 4, replace=False, p=P),
        lambda noise: noise.choice(5, p=2 * P),
        lambda noise: noise.permutation(1.5),
        lambda noise: noise.categorical([0, np.nan]),
    ],
)
def test_invalid_arguments_raise(draw):
    with pytest.raises(ValueError, match=r"Random\."):
        draw(Random(0))
