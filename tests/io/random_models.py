"""Random models of the library's layers. As a module, it loads each file in a directory and trains it."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

import tinygrad_nn as nn
from tinygrad_nn import RNN, AvgPool1d, Conv1d, MaxPool1d, MultiheadAttention, load_model

SAMPLE_COUNT = 12
ACTIVATIONS = [
    *(nn.relu, nn.tanh, nn.sigmoid, nn.gelu, nn.silu, nn.softplus, nn.leaky_relu, nn.softmax, nn.log_softmax),
    *(np.tanh, np.sin, partial(nn.leaky_relu, negative_slope=0.3), partial(nn.softmax, axis=1)),
    *(nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.LeakyReLU(0.2), nn.Softmax(1)),
]


def draw_layer(rng, shape):
    """A layer for samples of this shape."""

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    def choose_bool():
        return choose(True, False)

    size, dtype = choose(2, 3, 4), choose(np.float32, np.float64)
    weights = {"bias": choose_bool(), "dtype": dtype, "rng": rng}
    activation = choose(None, choose(*ACTIVATIONS))
    factories = [
        lambda: nn.Dense(shape[-1], size, activation, **weights),
        lambda: nn.Dense(shape[-1], shape[-1], activation, **weights),
        lambda: choose(*ACTIVATIONS),
        lambda: nn.Dropout(choose(0, 0.2, 0.5), rng=rng),
        lambda: nn.BatchNorm(shape[0], choose(1e-5, 0.1), choose(0.1, 0.7, None), choose_bool(), dtype=dtype),
        lambda: nn.LayerNorm(
            choose(shape, shape[-1]), choose(1e-5, 0.1), choose_bool(), choose_bool(), dtype=dtype
        ),
        lambda: nn.RMSNorm(choose(shape, shape[-1]), choose(None, 0.1), choose_bool(), dtype=dtype),
        lambda: nn.GroupNorm(1, shape[0], 0.1, choose_bool(), bias=choose_bool(), dtype=dtype),
    ]
    if len(shape) > 1:
        axes = len(shape) - 1
        conv, *pools = (
            (Conv1d, MaxPool1d, AvgPool1d) if axes == 1 else (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)
        )
        kernel, dilation = tuple(choose(2, 3) for _ in range(axes)), choose(1, 2)
        stride, padding = choose((1, "same"), (2, 2), (1, (2, 3)[:axes]))
        groups = choose(1, shape[0])
        channels = shape[0], size if groups == 1 else groups
        conv_options = {"dilation": dilation, "groups": groups, "activation": activation, **weights}
        transposed, linear = (nn.ConvTranspose1d, "linear") if axes == 1 else (nn.ConvTranspose2d, "bilinear")
        factories += [
            lambda: conv(*channels, kernel, stride, padding, **conv_options),
            lambda: transposed(*channels, kernel, stride, stride - 1, stride - 1, **conv_options),
            lambda: nn.Upsample(
                *choose((kernel, None), (None, 1.5), (None, 2)),
                *choose(("nearest", None), (linear, choose_bool())),
            ),
            lambda: choose(*pools)(
                kernel, choose(None, 1), 1, dilation=dilation if min(shape[1:]) > 2 else 1
            ),
            lambda: nn.Flatten(*choose((1, -1), (-2, -1), (1, 2))),
        ]
    if len(shape) == 2:
        depth, heads = choose(1, 2), choose(*[k for k in (1, 2, 3) if shape[1] % k == 0])
        options = {
            "dropout": 0.3 * (depth - 1),
            "bidirectional": choose_bool(),
            "last": choose_bool(),
            **weights,
        }
        factories += [
            lambda: choose(nn.GRU, nn.LSTM)(shape[1], size, depth, **options),
            lambda: RNN(shape[1], size, depth, choose("tanh", "relu"), **options),
            lambda: MultiheadAttention(shape[1], heads, choose_bool(), dropout=choose(0, 0.3), **weights),
        ]
    return choose(*factories)()


@st.composite
def models(draw):
    """A model and its input. Layers are nested, shared, tied and frozen."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    shape = draw(st.sampled_from([(3,), (4, 4), (4, 2), (2, 4, 3), "tokens"]))
    if shape == "tokens":
        x, layers = (
            rng.integers(5, size=(SAMPLE_COUNT, 3)),
            [nn.Embedding(5, 4, [None, 0, -1][rng.integers(3)], rng=rng)],
        )
    else:
        x, layers = rng.normal(size=(SAMPLE_COUNT, *shape)).astype(np.float32), []
    for _ in range(draw(st.integers(1, 6))):
        shape = nn.Sequential(*layers).predict(x).shape[1:]
        layer = draw_layer(rng, shape)
        layers.append(layer)
        if nn.Sequential(*layers).predict(x).shape[1:] == shape and rng.random() < 0.3:
            layers.append(layer)
        if isinstance(layer, nn.Module) and rng.random() < 0.2:
            layer.freeze()
        if rng.random() < 0.3:
            layers[-2:] = [nn.Sequential(*layers[-2:])]
    width = nn.Sequential(*layers).predict(x)[0].size
    head = [nn.Dense(width, 2, np.tanh, rng=rng), nn.Dense(2, 2, rng=rng), nn.Dense(2, 2, rng=rng)]
    if draw(st.booleans()):
        head[2].weight = head[1].weight
    return nn.Sequential(*layers, nn.Flatten(), *head), x


def train(model, optimizer, x):
    y = np.cos(np.arange(2.0 * SAMPLE_COUNT)).reshape(SAMPLE_COUNT, 2)
    return nn.train(model, nn.MSELoss(), (x, y), optimizer, batch_size=5, validation=0.2, backend="numpy")


def observe_and_train(model, optimizer, x):
    """The observable state of `model`, before and after further training."""
    observed = {"text": repr(model), "parameters": len(model.parameters()), "before": model.predict(x)}
    history = train(model, optimizer, x)
    return (
        observed
        | {"losses": [*history.loss, *history.val_loss], "after": model.predict(x)}
        | model.state_dict()
    )


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*.safetensors"):
        model = load_model(path)
        optimizer = nn.Adam(model.parameters())
        nn.load(path, model, optimizer)
        np.savez(
            path.with_suffix(".npz"), **observe_and_train(model, optimizer, np.load(path.with_suffix(".npy")))
        )
