import numpy as np
import pytest

from tinygrad_nn import gradcheck


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param


@pytest.fixture
def check_gradients(rng):
    """Run `gradcheck` on a float64 layer's input and on each of its weights, at random values."""

    def check(layer, x, **constants):
        for parameter in layer.parameters():
            parameter.data = rng.normal(0, 0.5, parameter.shape)
        inputs = [x] if x.dtype.kind == "f" else []
        assert gradcheck(
            lambda *tensors: layer(tensors[-1] if inputs else x, **constants), *layer.parameters(), *inputs
        )

    return check
