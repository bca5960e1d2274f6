import pickle

import numpy as np
import pytest

from tinygrad_nn import GRU, Conv2d, Dense, Embedding, glorot_uniform, he_normal, manual_seed, normal, zeros


@pytest.mark.parametrize(
    ("shape", "fan_in", "fan_out"), [((300, 200), 200, 300), ((80, 50, 5, 3), 750, 1200)]
)
def test_variance_depends_on_fan_in_and_fan_out(shape, fan_in, fan_out, rng):
    assert abs(glorot_uniform(shape, rng)).max() == pytest.approx((6 / (fan_in + fan_out)) ** 0.5, rel=1e-3)
    assert he_normal(shape, rng).std() == pytest.approx((2 / fan_in) ** 0.5, rel=0.02)
    assert pickle.loads(pickle.dumps(normal(0.3)))(shape, rng).std() == pytest.approx(0.3, rel=0.02)


@pytest.mark.parametrize("build", [Dense, Embedding, GRU, lambda *sizes, **kw: Conv2d(*sizes, 2, **kw)])
def test_weights_come_from_the_init_and_the_seed(build):
    def weights(**options):
        return build(3, 4, **options).parameters()[0].data.tolist()

    assert weights(rng=1) == weights(rng=np.random.default_rng(1)) != weights(rng=2)
    manual_seed(5)
    first, second = weights(), weights()
    manual_seed(5)
    assert weights() == first != second
    assert not np.any(weights(init=zeros))


@pytest.mark.parametrize("init", ["he_normal", normal, np.ones((3, 2))])
def test_an_init_must_be_a_function_of_shape_and_rng(init):
    with pytest.raises(TypeError, match=r"normal\(0.01\)"):
        Dense(2, 3, init=init)


def test_an_init_must_keep_the_shape():
    with pytest.raises(ValueError, match=r"\(out, in\)"):
        Dense(2, 3, init=lambda shape, rng: np.ones(shape[::-1]))
