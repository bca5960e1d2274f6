"""Both sides of each comparison are the same model. Nothing here asserts a time."""

import numpy as np
import pytest

from examples.benchmarks.exports import CASES


@pytest.mark.parametrize("name", CASES)
def test_model_matches_pytorch(name):
    torch = pytest.importorskip("torch")
    ours, peer = CASES[name].build_models()
    ours.load_state_dict({key: value.numpy() for key, value in peer.state_dict().items()})
    x = np.random.default_rng(0).standard_normal((2, *CASES[name].sample_shape), np.float32)
    np.testing.assert_allclose(ours.predict(x), peer.eval()(torch.from_numpy(x)).detach(), atol=1e-4)
