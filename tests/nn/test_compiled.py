"""Every layer, loss and optimiser stays traceable: it compiles, and takes the steps that NumPy takes."""

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import Dense, Sequential

pytest.importorskip("llvmlite")

ROW_COUNT, F8 = 10, {"dtype": np.float64}


def make_table_case(rng):
    layers = [Dense(3, 4, nn.gelu, **F8), nn.BatchNorm(4, momentum=None, **F8), nn.silu, nn.Dropout(0.2)]
    layers += [nn.LayerNorm(4, **F8), nn.leaky_relu, Dense(4, 3, **F8), nn.softmax]
    loss = nn.CrossEntropy(class_weight=[1, 2, 3], label_smoothing=0.1)
    return (
        layers,
        loss,
        (rng.normal(size=(ROW_COUNT, 3)), rng.integers(0, 3, ROW_COUNT), rng.random(ROW_COUNT)),
    )


def make_image_case(rng):
    layers = [nn.Conv2d(2, 3, (3, 2), (1, 2), 1, **F8), nn.BatchNorm(3, **F8), nn.MaxPool2d(3, 2, 1)]
    layers += [nn.softplus, nn.AvgPool2d(2, 1), nn.Flatten(), Dense(6, 1, nn.sigmoid, **F8)]
    loss = nn.BCELoss(class_weight=[1, 2], label_smoothing=0.1)
    return layers, loss, (rng.normal(size=(ROW_COUNT, 2, 5, 6)), rng.integers(0, 2, ROW_COUNT))


def make_sequence_case(rng):
    layers = [nn.Embedding(5, 2, 0, **F8), nn.GRU(2, 2, bidirectional=True, **F8)]
    layers += [nn.LSTM(4, 2, last=True, **F8)]
    inputs = rng.integers(0, 5, (ROW_COUNT, 3)), rng.integers(1, 4, ROW_COUNT)
    return layers, nn.HuberLoss(0.5), (inputs, rng.normal(size=(ROW_COUNT, 2)))


def make_signal_case(rng):
    layers = [nn.Conv2d(1, 2, 2, dilation=(2, 3), **F8), nn.Flatten(2)]
    layers += [
        nn.Conv1d(2, 3, 3, 2, 2, dilation=2, **F8),
        nn.MaxPool1d(2, 1, 1, dilation=3),
        nn.AvgPool1d(3, 2, 1),
    ]
    layers += [nn.Flatten(), Dense(12, 1, **F8)]
    return layers, nn.MSELoss(), (rng.normal(size=(ROW_COUNT, 1, 5, 8)), rng.normal(size=(ROW_COUNT, 1)))


def make_decoder_case(rng):
    layers = [
        nn.Conv2d(2, 4, 2, groups=2, **F8),
        nn.Upsample(scale_factor=(2, 1.5)),
        nn.GroupNorm(2, 4, **F8),
    ]
    layers += [nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, **F8), nn.Upsample((3, 4), mode="bilinear")]
    layers += [nn.Flatten(2), nn.Conv1d(6, 6, 3, 2, groups=6, **F8), nn.ConvTranspose1d(6, 2, 2, 2, **F8)]
    layers += [nn.RMSNorm(10, **F8)]
    data = rng.normal(size=(ROW_COUNT, 2, 3, 3)), rng.normal(size=(ROW_COUNT, 2, 10))
    return layers, nn.MSELoss(reduction="sum"), data


class Translator(nn.Module):
    """One layer's final state starts another, whose steps then attend to earlier ones, and to the input."""

    def __init__(self):
        self.encoder, self.decoder = nn.LSTM(4, 4, **F8), nn.RNN(4, 4, **F8)
        self.attention = nn.MultiheadAttention(4, 2, dropout=0.2, **F8)

    def forward(self, x):
        _, (hidden, memory) = self.encoder.unroll(x)
        steps, _ = self.decoder.unroll(x, hidden + memory)
        return self.attention(self.attention(steps, mask=np.tri(3, k=-1, dtype=bool)[None]), memory=x)


def make_attention_case(rng):
    layers = [nn.Embedding(5, 4, **F8), nn.MultiheadAttention(4, 2, causal=True, **F8), Translator()]
    inputs = rng.integers(0, 5, (ROW_COUNT, 3)), np.arange(ROW_COUNT) % 4
    return layers, nn.MSELoss(), (inputs, rng.normal(size=(ROW_COUNT, 3, 4)))


def make_penalty_case(rng):
    layers = [Dense(3, 4, nn.relu, **F8), nn.tanh, Dense(4, 2, nn.log_softmax, **F8)]

    def loss(out, y):
        penalty = nn.l1_penalty(layers[0].weight) + nn.l2_penalty(layers[2].parameters())
        return nn.MSELoss()(out + nn.step(out + 1), y) + nn.MAELoss()(out, y) + 0.1 * penalty

    return layers, loss, (rng.normal(size=(ROW_COUNT, 3)), rng.normal(size=(ROW_COUNT, 2)))


@pytest.mark.parametrize(
    ("task", "optimizer"),
    [
        (make_table_case, lambda params: nn.AdamW(params, nn.cosine_schedule(0.05, 6), clip_norm=0.5)),
        (make_image_case, lambda params: nn.SGD(params, 0.1, 0.9, nesterov=True, weight_decay=0.01)),
        (make_sequence_case, lambda params: nn.SGD(params, 0.1, 0.9)),
        (make_signal_case, lambda params: nn.SGD(params, 0.1, 0.9)),
        (make_decoder_case, lambda params: nn.SGD(params, 0.001, 0.9)),
        (make_attention_case, lambda params: nn.SGD(params, 0.1, 0.9)),
        (make_penalty_case, lambda params: nn.Adam(params, 0.05, weight_decay=0.01)),
    ],
)
def test_both_backends_take_the_same_steps(task, optimizer):
    def run(backend):
        nn.manual_seed(0)
        layers, loss, data = task(np.random.default_rng(0))
        model = Sequential(*layers)
        history = nn.train(
            model, loss, data, optimizer(model.parameters()), epochs=3, batch_size=5, backend=backend
        )
        assert history.backend == backend
        return {"loss": history.loss, **model.state_dict()}

    compiled = run("native")
    for name, expected in run("numpy").items():
        np.testing.assert_allclose(compiled[name], expected, rtol=1e-9, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_compiled_function_carries_the_state_from_call_to_call(kind):
    layer, x = kind(2, 3, 2, **F8), np.random.default_rng(0).normal(size=(4, 12, 2))
    step = nn.jit(nn.no_grad()(layer.unroll), backend="native")
    state, chunks = layer.unroll(x[:, :2])[1], []
    state = tuple(part.detach() for part in state) if kind is nn.LSTM else state.detach()
    for chunk in np.split(x[:, 2:], 5, axis=1):
        outputs, state = step(chunk, state)
        chunks.append(outputs.data)
    assert step.backend == "native"
    np.testing.assert_allclose(np.concatenate(chunks, 1), layer(x).data[:, 2:], atol=1e-12)
