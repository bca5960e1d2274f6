"""Training runs for the runtime's tests, in this process or in a child process."""

import subprocess
import sys
import textwrap

import numpy as np

import tinygrad_nn as nn

SCRIPT_PRELUDE = """
import numpy as np
from tinygrad_nn import *
rng = np.random.default_rng(0)
data = rng.normal(size=(600, 30)), rng.integers(0, 3, 600)
def make_model():
    model = Sequential(Dense(30, 40, relu, rng=0), BatchNorm(40), Dense(40, 3, softmax, rng=1))
    return model, Adam(model.parameters())
"""


def run_script(script):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT_PRELUDE + textwrap.dedent(script)],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def train_model(seed, width=200, epochs=30):
    rng = np.random.default_rng(seed)
    model = nn.Sequential(
        nn.Dense(50, width, nn.relu, rng=rng),
        nn.BatchNorm(width),
        nn.Dropout(rng=rng),
        nn.Dense(width, 2, rng=rng),
    )
    data = rng.normal(size=(1000, 50)), rng.normal(size=(1000, 2))
    optimizer = nn.Adam(model.parameters())
    history = nn.train(
        model, nn.MSELoss(), data, optimizer, epochs=epochs, batch_size=300, backend="native", rng=0
    )
    return history.loss, [array.tobytes() for array in model.state_dict().values()]
