import numpy as np
import pytest

import tinygrad_nn as nn

X = np.random.default_rng(0).normal(size=(40, 3))


@pytest.mark.parametrize("validation", [None, (X, X[:, 0])])
@pytest.mark.parametrize("failing_step", [1, 37, 40])
def test_a_schedule_raises_after_all_earlier_steps(failing_step, validation):
    def schedule(step):
        return 0.01 / (step != failing_step)

    weights = []
    for backend in ("numpy", "native"):
        model = nn.Dense(3, 1, rng=0, dtype=np.float64)
        optimizer = nn.SGD(model.parameters(), schedule)
        options = {"epochs": 100, "batch_size": 10, "rng": 0, "backend": backend, "validation": validation}
        with pytest.raises(ZeroDivisionError):
            nn.train(model, nn.MSELoss(), (X, X[:, 0]), optimizer, **options)
        assert optimizer.steps == failing_step
        weights.append(model.weight.data)
    np.testing.assert_allclose(*weights, rtol=1e-12)
