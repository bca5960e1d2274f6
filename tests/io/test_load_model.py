"""`load_model` returns the model as it was when it was saved."""

import inspect
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

import tinygrad_nn as nn
from tests.io import random_models
from tinygrad_nn import MultiheadAttention, Random, load, load_model, save
from tinygrad_nn.io import registry
from tinygrad_nn.nn import activations

X = np.random.default_rng(0).normal(size=(6, 2, 4, 4)).astype(np.float32)


@pytest.fixture
def round_trip(path):
    def save_and_load(model):
        save(path, model)
        return load_model(path)

    return save_and_load


def test_random_models_predict_and_train_identically_in_another_process(tmp_path):
    expected, class_names = [], set()

    @settings(max_examples=80)
    @given(random_models.models())
    def write(case):
        model, x = case
        optimizer, path = nn.Adam(model.parameters(), lr=0.02), tmp_path / f"{len(expected)}.safetensors"
        random_models.train(model, optimizer, x)
        save(path, model, optimizer)
        np.save(path.with_suffix(".npy"), x)
        expected.append(random_models.observe_and_train(model, optimizer, x))
        class_names.update(type(module).__name__ for module in model.modules())

    write()
    command = [sys.executable, "-W", "error", "-m", "tests.io.random_models", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    for index, expected_values in enumerate(expected):
        with np.load(tmp_path / f"{index}.npz") as actual_values:
            assert list(actual_values) == list(expected_values)
            for name, value in expected_values.items():
                assert_array_equal(
                    actual_values[name], value, f"{name} of {expected_values['text']}", strict=True
                )
    assert len(class_names) >= 0.75 * len(registry.LAYERS)


def test_every_public_layer_and_argument_is_in_the_registry():
    public = [getattr(nn, name) for name in nn.__all__]
    layers = {item for item in public if isinstance(item, type) and issubclass(item, nn.Module)} - {nn.Module}
    assert layers <= {spec.layer_class for spec in registry.LAYERS.values()}
    implicit_arguments = {"init", "rng", "dtype", "layers", "options", "batch_first"}
    for spec in registry.LAYERS.values():
        serialized = {*spec.arguments.split(), *spec.parts, *implicit_arguments}
        assert set(inspect.signature(spec.layer_class).parameters) <= serialized, spec.layer_class


def test_every_public_activation_round_trips(round_trip):
    public = [getattr(nn, name) for name in nn.__all__]
    functions = [f for f in public if inspect.isfunction(f) and inspect.getmodule(f) is activations]
    assert nn.relu in functions
    functions += registry.FUNCTIONS.values()
    assert list(round_trip(nn.Sequential(*functions))) == functions
    positive = nn.Tensor([0.5, 2.0], requires_grad=True)
    assert all(nn.gradcheck(function, positive) for function in functions)


def test_changes_after_construction_are_kept(round_trip):
    conv, norm, leaky, drop = nn.Conv2d(2, 3, 2), nn.BatchNorm(3), nn.LeakyReLU(), nn.Dropout()
    dense, gru = nn.Dense(2, 1), nn.GRU(3, 2, 2)
    model = nn.Sequential(conv, norm, leaky, drop, nn.Flatten(2), gru, dense)
    conv.stride, conv.activation, conv.bias, conv.padding = (1, 2), nn.gelu, None, 7  # padding is not read
    norm.eps, leaky.negative_slope, drop.p = 0.5, np.float32(0.3), 0.25
    model[4].start_dim, model[4].end_dim = 1, 2
    model.layers[4:5] = [model[4], nn.Dense(2, 3)]
    gru.last, gru.dropout = 1, nn.Dropout(0.4)
    dense.weight, dense.bias = nn.Tensor(np.arange(10.0).reshape(5, 2), True), nn.Tensor(np.ones(5), True)
    conv.bias = nn.Tensor([1.0, 2.0, 3.0])
    model.note = "a remark, which is not saved"
    loaded = round_trip(model)
    assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    assert_array_equal(loaded.train()(X).data, model(X).data)
    assert not loaded[0].bias.is_parameter


def test_sharing_and_freezing_round_trip(round_trip):
    block = nn.Sequential(nn.Dense(4, 4), nn.BatchNorm(4)).freeze()
    attention, first, second = MultiheadAttention(4, 2), nn.Dropout(), nn.Dropout()
    table, head = nn.Embedding(7, 4), nn.Dense(4, 7)
    head.weight, second.stream, attention.out_proj = table.weight, first.stream, block[0]
    head.bias.requires_grad = False
    loaded = round_trip(nn.Sequential(table, block, first, attention, block, second, head))
    assert loaded[1] is loaded[4] and loaded[3].out_proj is loaded[1][0]
    assert loaded[0].weight is loaded[6].weight and loaded[2].stream is loaded[5].stream
    trainable = [name for name, parameter in loaded.named_parameters() if parameter.requires_grad]
    assert trainable == ["0.weight", "3.in_proj_weight", "3.in_proj_bias"]
    assert not loaded.training
    loaded.train()(np.arange(8).reshape(2, 4) % 7)
    assert loaded[1][1].num_batches_tracked.item() == 0
    assert all(parameter.requires_grad for parameter in loaded.freeze(False).parameters())


@pytest.mark.parametrize("model", [nn.Dense(4, 2, nn.relu, dtype=np.float16), nn.Sequential(), nn.Softmax(1)])
def test_single_layer_and_empty_models_round_trip(round_trip, model):
    assert_array_equal(round_trip(model).predict(X), model.predict(X), strict=True)


def test_save_and_load_model_do_not_advance_the_default_generator(round_trip):
    layers = nn.Dense(2, 2), nn.Dropout(), nn.GRU(2, 2), nn.RNN(2, 2), MultiheadAttention(2, 1)
    model = nn.Sequential(*layers, nn.Embedding(2, 2), nn.Conv2d(1, 1, 1))
    nn.manual_seed(1)
    round_trip(model)
    assert_array_equal(nn.Dense(2, 2).weight.data, nn.Dense(2, 2, rng=1).weight.data)


def test_input_columns_and_split_seed_round_trip(path, round_trip):
    model, built = nn.Dense(2, 1), nn.Dense(2, 1)
    model.input_columns, model.split_seed = ("größe", '"=1+1"\n'), np.int64(2**62)
    opened = round_trip(model)
    load(path, built)
    for loaded in (opened, built):
        assert (loaded.input_columns, loaded.split_seed) == (model.input_columns, 2**62)


def test_model_compiled_on_a_data_frame_keeps_its_input_columns(round_trip):
    frame = pytest.importorskip("pandas").DataFrame(X[:, 0, 0], columns=list("abcd"))
    model = nn.Sequential(nn.Dense(4, 3, nn.tanh), nn.Dense(3, 1))
    nn.train(model, nn.MSELoss(), (frame, X[:, 1, 0, 0]), nn.Adam(model.parameters()), backend="native")
    expected = model.predict(frame)
    assert_array_equal(round_trip(model).predict(frame[list("dcab")]), expected)


def swish(x):
    return x * nn.sigmoid(x)


class Dense(nn.Dense):
    def forward(self, x):
        return 2 * super().forward(x)


def set_attributes(layer, **attributes):
    vars(layer).update(attributes)
    return layer


def make_nested_model(depth):
    return nn.Sequential(make_nested_model(depth - 1)) if depth else nn.ReLU()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dense(2, 2, swish), "the function swish at 1.activation"),
        (lambda: lambda x: x, "the function <lambda> at 1"),
        (lambda: partial(np.clip, min=0), "the function clip at 1"),
        (lambda: partial(np.tanh, dtype=float), "the function tanh at 1"),
        (lambda: nn.Sequential(Dense(2, 2)), r"the layer Dense at 1\.0"),
        (lambda: set_attributes(nn.Dense(2, 2), forward=swish), "Dense at 1.*additional attribute forward"),
        (
            lambda: set_attributes(nn.Sequential(), extra=[nn.Dense(2, 2)]),
            "Sequential at 1.*additional attribute extra",
        ),
        (lambda: set_attributes(layer := nn.Dense(2, 2), weight=layer.weight.T), "Dense at 1.*its weight"),
        (lambda: set_attributes(nn.Dense(2, 2), bias=nn.Tensor([[1.0, 2.0]])), "Dense at 1.*its bias"),
        (lambda: nn.LeakyReLU(nn.Tensor(0.1, True)), "LeakyReLU at 1.*negative_slope"),
        (lambda: make_nested_model(registry.MAX_NESTING_DEPTH), "nested more than 50 deep"),
        (lambda: nn.Sequential(*[nn.Sequential(*[nn.relu] * 100)] * 100), "more than 10,000 layers"),
    ],
)
def test_user_code_is_named_in_the_error_and_load_works(path, make, message):
    model, loaded = (nn.Sequential(nn.Dense(2, 2), make()) for _ in range(2))
    save(path, model)
    with pytest.raises(ValueError, match=rf"{path.name}.*{message}.*call load\(path, model\)"):
        load_model(path)
    load(path, loaded)
    np.testing.assert_equal(loaded.state_dict(), model.state_dict())


def test_model_at_the_limits_round_trips(round_trip):
    assert round_trip(make_nested_model(registry.MAX_NESTING_DEPTH)).predict([-1.0, 1.0]).tolist() == [0, 1]
    assert len(round_trip(nn.Sequential(*[nn.Sequential(*[nn.relu] * 100)] * 99))) == 99


def test_model_with_a_reference_cycle_can_be_saved(path):
    model = nn.Sequential(nn.Dense(2, 2))
    model.layers += [model, model]
    save(path, model)
    with pytest.raises(ValueError, match="nested"):
        load_model(path)


def test_user_random_stream_resumes(path):
    model, loaded = nn.Module(), nn.Module()
    model.noise, loaded.noise = Random(1), Random(2)
    model.noise.normal(size=3)
    save(path, model)
    load(path, loaded)
    assert_array_equal(loaded.noise.normal(size=3).data, model.noise.normal(size=3).data)
