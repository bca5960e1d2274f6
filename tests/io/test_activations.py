"""`load` rejects weights that were trained with other activations."""

import pickle
import re
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

import tinygrad_nn as nn
from tinygrad_nn import RNN, Dense, Sequential, load, relu, save, softmax, tanh


class Net(nn.Module):
    def __init__(self, **attributes):
        self.fc = Dense(2, 2)
        vars(self).update(attributes)


class Swish(nn.Module):
    def forward(self, x):
        return x * nn.sigmoid(x)


def mish(x):
    return x * tanh(nn.softplus(x))


def make_mlp(*functions):
    return Sequential(Dense(2, 2), *functions, Dense(2, 2))


def make_shared_pair(activation):
    return Sequential(*[Net(act=activation)] * 2)


DIFFERENT = [
    (make_mlp(relu), make_mlp(tanh), "after 0 the file has relu and the model tanh"),
    (make_mlp(nn.ReLU()), make_mlp(nn.Dropout()), "after 0 the file has relu and the model none"),
    (make_mlp(relu, tanh), make_mlp(tanh, relu), "has relu, tanh and the model tanh, relu"),
    (make_mlp(nn.LeakyReLU(0.2)), make_mlp(nn.leaky_relu), r"leaky_relu\(negative_slope=0.2\) and"),
    (make_mlp(Swish()), make_mlp(mish), "has Swish and the model mish"),
    (make_mlp(np.sin), make_mlp(np.cos), "has np.sin and the model np.cos"),
    (Dense(2, 2), Dense(2, 2, mish), "has none and the model mish"),
    (Sequential(Dense(2, 2), softmax), Sequential(Dense(2, 2)), "has softmax and the model none"),
    (Sequential(Dense(2, 2, relu), Dense(2, 2)), Sequential(Dense(2, 2), Dense(2, 2, relu)), "after 1"),
    (nn.Conv2d(1, 1, 1, activation=relu), nn.Conv2d(1, 1, 1), "has relu"),
    (RNN(2, 2, nonlinearity="relu"), RNN(2, 2), "has relu and the model tanh"),
    (Net(act=relu), Net(act=nn.Tanh()), "at act the file has relu and the model tanh"),
    (Net(act=relu), Net(act=mish), "at act the file has relu"),
    (Net(body=make_mlp(relu)), Net(body=make_mlp(tanh)), "after body.0"),
    (Net(body=[Dense(2, 2), mish]), Net(body=[Dense(2, 2), Swish()]), "after body.0"),
    (Net(heads={"a": Dense(2, 2, relu)}), Net(heads={"a": Dense(2, 2)}), "after heads.a"),
]
EQUIVALENT = [
    (make_mlp(relu), make_mlp(nn.ReLU())),
    (make_mlp(np.tanh), make_mlp(nn.Tanh())),
    (make_mlp(nn.LeakyReLU(np.float32(0.2))), make_mlp(partial(nn.leaky_relu, negative_slope=0.2))),
    (make_mlp(nn.LeakyReLU()), make_mlp(nn.leaky_relu)),
    (make_mlp(mish), make_mlp(mish)),
    (make_mlp(relu, nn.Dropout(0.5)), make_mlp(nn.Dropout(0.1), relu)),
    (make_mlp(relu), make_mlp(Sequential(relu, nn.Dropout()))),
    (make_mlp(relu), Sequential(Dense(2, 2, relu), nn.Dropout(), Dense(2, 2))),
    (Sequential(Dense(2, 2, softmax)), Sequential(Dense(2, 2), nn.Softmax())),
    (Net(init=nn.he_normal, log=print, words=["a"]), Net(loss=nn.MSELoss(), hooks=[print])),
    (make_shared_pair(relu), Sequential(Net(act=relu), Net(act=relu))),
]


@pytest.mark.parametrize(("saved", "model", "message"), DIFFERENT, ids=range(len(DIFFERENT)))
def test_different_activations_are_rejected_and_nothing_changes(path, saved, model, message):
    save(path, saved)
    before = pickle.dumps((model.state_dict(), model.training))
    with pytest.raises(ValueError, match=f"{path.name}: the activations differ.*{message}.*load_state_dict"):
        load(path, model)
    assert pickle.dumps((model.state_dict(), model.training)) == before


@pytest.mark.parametrize(("saved", "model"), EQUIVALENT, ids=range(len(EQUIVALENT)))
def test_equivalent_activations_are_accepted(path, saved, model):
    save(path, saved)
    load(path, model)
    np.testing.assert_equal(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_override_call_in_the_error_message_works(path, with_optimizer):
    saved, model = make_mlp(relu), make_mlp(tanh)
    save(path, saved, nn.Adam(saved.parameters()) if with_optimizer else None)
    with pytest.raises(ValueError) as caught:
        load(path, model)
    exec(
        re.search(r"call (.*)\.$", str(caught.value))[1],
        {"model": model, "path": path, "safetensors": safetensors},
    )
    np.testing.assert_equal(model.state_dict(), saved.state_dict())
