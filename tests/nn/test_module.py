import copy
import pickle
import sys

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import Dense, Module, Sequential, Tensor, relu


class NestedModel(Module):
    def __init__(self):
        self.scale = Tensor(2.0, requires_grad=True)
        self.offset = Tensor(1.0)
        self.blocks = [Dense(2, 2, bias=False), (nn.Dropout(), relu)]
        self.heads = {"main": Dense(2, 1)}
        self.cycle = [self]

    def forward(self, x):
        return self.heads["main"](self.blocks[0](x)) * self.scale + self.offset


def build_tied_model():
    first, second = Dense(2, 2, bias=False), Dense(2, 2, bias=False)
    second.weight = first.weight
    return Sequential(first, second)


def assert_state(model, expected):
    np.testing.assert_equal(model.state_dict(), expected)


def test_tensors_are_found_through_attributes_lists_and_dicts_despite_a_cycle():
    model = NestedModel()
    names = ["scale", "offset", "blocks.0.weight", "heads.main.weight", "heads.main.bias"]
    assert list(model.state_dict()) == names
    assert [p.shape for p in model.parameters()] == [(), (2, 2), (1, 2), (1,)]


def test_a_kept_activation_is_not_state():
    model = NestedModel()
    names = list(model.state_dict())
    model.kept = model(np.eye(2))
    assert list(model.state_dict()) == names and len(model.parameters()) == 4


def test_modes_reach_every_module():
    model = NestedModel()
    assert model.blocks[1][0].training
    assert model.eval() is model and not model.blocks[1][0].training
    assert model.train() is model and model.blocks[1][0].training


def test_a_shared_weight_is_listed_once_and_gets_both_gradients():
    model = build_tied_model()
    (weight,) = model.parameters()
    weight.data = [[3, 0], [0, 0]]
    model([1, 0])[0].backward()
    assert weight.grad[0, 0] == 6
    assert list(model.state_dict()) == ["0.weight", "1.weight"]


def test_loading_keeps_weights_shared_and_rejects_copies_that_differ():
    model = build_tied_model()
    model.load_state_dict({"0.weight": np.eye(2), "1.weight": np.eye(2)})
    assert model[0].weight is model[1].weight and model.predict([1, 2]).tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight differ"):
        model.load_state_dict({"0.weight": np.eye(2), "1.weight": np.ones((2, 2))})


def test_frozen_parameters_are_listed_and_get_no_gradient():
    model = Sequential(Dense(2, 2).freeze(), Dense(2, 1))
    model(np.eye(2)).sum().backward()
    assert [p.grad is None for p in model.parameters()] == [True, True, False, False]
    model.freeze(False)(np.eye(2)).sum().backward()
    assert model[0].weight.grad.any()


def test_state_is_copied_in_both_directions():
    source, model = Dense(2, 2), Dense(2, 2)
    state, expected, weight = source.state_dict(), source.state_dict(), model.weight
    model.load_state_dict(state)
    state["weight"] += 1
    assert_state(source, expected)
    assert_state(model, expected)
    assert model.weight is weight and weight.requires_grad


def test_another_models_parameters_load_as_values():
    source, model = Dense(2, 2), Dense(2, 2)
    model.load_state_dict(source.named_tensors())
    assert_state(model, source.state_dict())
    assert model.weight is not source.weight


def test_loading_the_argument_of_grad_is_rejected_even_if_it_is_also_used():
    model = Dense(1, 1, bias=False)

    def cost(w):
        model.load_state_dict({"weight": w})
        return (model([1.0]) + w).sum()

    with pytest.raises(RuntimeError, match="functional_call"):
        nn.grad(cost)([[2.0]])


def test_state_sees_writes_to_data_and_loading_keeps_the_dtype():
    model = Dense(1, 1)
    model.weight.data[0, 0] = 7
    assert model.state_dict()["weight"].item() == 7
    model.load_state_dict({"weight": [[2]], "bias": np.array([0.5])})
    assert model.weight.dtype == model.bias.dtype == np.float32 and model.predict([1]).item() == 2.5


def test_a_failed_load_names_every_problem_and_changes_nothing():
    model = Sequential(Dense(2, 3), Dense(3, 1))
    before = model.state_dict()
    state = {"0.weight": np.ones((3, 2)), "0.bias": np.ones(4), "1.weight": np.ones((1, 3)), "other": 0}
    with pytest.raises(ValueError, match=r"missing 1\.bias; extra other; 0\.bias has shape \(4,\)"):
        model.load_state_dict(state)
    assert_state(model, before)


def test_an_array_cannot_take_a_parameters_place():
    layer = Dense(2, 2)
    with pytest.raises(TypeError, match=r"\.weight\.data"):
        layer.weight = np.eye(2)
    weight = layer.weight
    layer.weight -= weight.data
    assert layer.weight is weight and not weight.data.any()


def build_model_with_all_layers():
    images = Sequential(
        nn.Conv2d(1, 2, 2, activation=nn.gelu),
        nn.BatchNorm(2),
        nn.MaxPool2d(2),
        nn.AvgPool2d(1),
        nn.Flatten(2),
    )
    sequences = Sequential(nn.GRU(4, 3, 2, dropout=0.2), nn.LSTM(3, 2, last=True), nn.LayerNorm(2))
    return Sequential(
        images, sequences, nn.Dropout(), *build_tied_model(), Dense(2, 2, nn.LeakyReLU()).freeze(), nn.softmax
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_equal_independent_and_keeps_sharing_and_freezing(clone, rng):
    model, x = build_model_with_all_layers(), rng.normal(size=(6, 1, 5, 5))
    model(x)[0, 0].backward()
    twin = clone(model)
    np.testing.assert_array_equal(twin.predict(x), model.predict(x))
    assert twin[3].weight is twin[4].weight
    assert [p.requires_grad for p in twin.parameters()] == [p.requires_grad for p in model.parameters()]
    before = model.state_dict()
    assert_state(twin, before)
    optimizer = nn.SGD(twin.parameters())
    nn.CrossEntropy()(twin(x), [0] * 6).backward()
    optimizer.step()
    assert_state(model, before)
    assert (twin[3].weight.data != model[3].weight.data).any()


def test_printing_shows_each_layer_and_its_parameter_count():
    model = Sequential(
        nn.Conv2d(1, 6, 5, 2, 2, activation=relu),
        nn.MaxPool2d(3, 2),
        nn.GRU(2, 1, 2, dropout=0.5, last=True),
        Dense(100, 20, nn.ReLU()),
        NestedModel(),
    )
    assert repr(model).splitlines() == [
        "Sequential(",
        "  0: Conv2d(1, 6, (5, 5), stride=(2, 2), padding=2, activation=relu)  # 156 parameters",
        "  1: MaxPool2d((3, 3), stride=(2, 2))",
        "  2: GRU(2, 1, num_layers=2, dropout=0.5, last=True)  # 27 parameters",
        "  3: Dense(100, 20, ReLU)  # 2,020 parameters",
        "  4: NestedModel(",
        "    blocks.0: Dense(2, 2)  # 4 parameters",
        "    blocks.1.0: Dropout(0.5)",
        "    blocks.1.1: relu",
        "    heads.main: Dense(2, 1)  # 3 parameters",
        "  )  # 8 parameters",
        ")  # 2,211 parameters",
    ]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: Module()(1), NotImplementedError, "needs a forward"),
        (lambda: Dense(1, 1).train([[1.0]]), TypeError, r"train\(model, loss, data, optimizer\)"),
        (lambda: Dense(1, 1).load_state_dict("weights.safetensors"), TypeError, r"load\(path, model\)"),
    ],
)
def test_misuse_is_explained(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_named_parameters_and_zero_grad():
    model = Sequential(*build_tied_model(), nn.BatchNorm(2))
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "2.weight", "2.bias"]
    model(np.eye(2)).sum().backward()
    assert all(p.grad is not None for p in model.parameters())
    model.zero_grad()
    assert all(p.grad is None for p in model.parameters())


class Block(Module):
    visits = 0

    def __init__(self, *earlier):
        self.earlier, self.layer = list(earlier), Dense(1, 1)

    def children(self):
        Block.visits += 1
        return super().children()


def build_shared_blocks(count):
    blocks = []
    for _ in range(count):
        blocks.append(Block(*blocks[-2:]))
    return blocks[-1]


@pytest.mark.parametrize("count", [26, 1200])  # the second is deeper than Python's recursion limit
def test_traversal_is_linear_in_shared_blocks(count):
    model = build_shared_blocks(count)
    for walk in (Module.parameters, Module.modules, Module.train, Module.freeze, Module.leave_in_eval, repr):
        Block.visits = 0
        walk(model)
        assert Block.visits <= 2 * count
    assert len(model.parameters()) == len(model.modules()) == 2 * count
    assert repr(model).endswith(f")  # {2 * count:,} parameters")


def test_state_has_every_name_of_a_shared_block_up_to_a_limit():
    assert len(build_shared_blocks(5).state_dict()) == 2 * (5 + 3 + 2 + 1 + 1)
    with pytest.raises(ValueError, match="over 100,000 names"):
        build_shared_blocks(60).state_dict()


def test_printing_counts_what_is_shared_once():
    block = Sequential(Dense(2, 2))
    assert repr(Sequential(block, block, *build_tied_model())).splitlines()[4:] == [
        "  1: Sequential  # shared",
        "  2: Dense(2, 2)  # 4 parameters",
        "  3: Dense(2, 2)  # shared",
        ")  # 10 parameters",
    ]


def test_parameters_makes_few_python_calls_per_layer():
    layer_count = 20
    model = Sequential(*[Dense(2, 2, nn.sigmoid) for _ in range(layer_count)], nn.Dropout(), nn.softmax)
    events, previous_profiler = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        parameters = model.parameters()
    finally:
        sys.setprofile(previous_profiler)
    assert len(parameters) == 2 * layer_count
    assert events.count("call") < 5 * layer_count
