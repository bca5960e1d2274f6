import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import save_file

import tinygrad_nn as nn
from tinygrad_nn import BatchNorm, Dense, Module, Sequential


@pytest.mark.parametrize("make_layer", [lambda: Dense(1, 1), nn.Dropout])
@pytest.mark.parametrize("make_dict", [lambda a, b: {1: a, "1": b}, lambda a, b: {"a.b": a, "a": {"b": b}}])
def test_two_members_with_one_name_are_an_error(make_layer, make_dict):
    model = Module()
    model.layers = make_dict(make_layer(), make_layer())
    with pytest.raises(ValueError, match=r"two members of Module have the name layers\."):
        model.state_dict()


def test_many_wrong_keys_give_a_short_message():
    state = {f"key{index}": 0 for index in range(20_000)} | {"x" * 100_000: 0}
    with pytest.raises(ValueError, match=r"missing weight.*extra key0.*19,995 more") as caught:
        Dense(1, 1).load_state_dict(state)
    assert len(str(caught.value)) < 600


def test_a_scalar_may_have_shape_1():
    model = BatchNorm(2)
    model.load_state_dict(model.state_dict() | {"num_batches_tracked": np.array([7])})
    assert model.num_batches_tracked.shape == () and model.num_batches_tracked.item() == 7


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2"])
def test_a_low_precision_pytorch_state_dict_loads_exactly(dtype):
    torch = pytest.importorskip("torch")
    peer, model = torch.nn.Linear(3, 2).to(getattr(torch, dtype)), Dense(3, 2)
    model.load_state_dict(peer.state_dict())
    assert model.weight.tolist() == peer.weight.double().tolist()


@pytest.mark.parametrize(
    ("name", "value"), [("bias", [1e300]), ("num_batches_tracked", 1.5), ("num_batches_tracked", np.nan)]
)
def test_a_value_that_the_dtype_cannot_represent_is_an_error(name, value):
    model = BatchNorm(1)
    before = model.state_dict()
    with pytest.raises(ValueError, match=rf"{name} has values that \w+ cannot represent"):
        model.load_state_dict(before | {"weight": [5], name: value})
    assert_equal(model.state_dict(), before)


def test_a_moving_average_through_state_dicts_compiles(backend):
    def build_model():
        layer = Dense(2, 2)
        return Sequential(layer, nn.relu, BatchNorm(2), layer, lambda x: np.tanh(x))

    model, average = build_model(), build_model()
    expected = average.state_dict()

    @nn.jit(backend=backend)
    def update_average():
        old, new = average.state_dict(), model.state_dict()
        blended = {key: 0.5 * old[key] + 0.5 * new[key] for key in old if new[key].dtype.kind == "f"}
        average.load_state_dict(new | blended)

    for _ in range(4):
        model[0].weight.data += 1
        model[2].num_batches_tracked += 1
        update_average()
        expected = {key: 0.5 * (expected[key] + value) for key, value in model.state_dict().items()}
    assert update_average.backend == backend
    assert_equal(average.state_dict()["2.num_batches_tracked"], 4)
    assert_allclose(average[0].weight.data, expected["0.weight"], rtol=1e-6)


def test_weights_of_an_earlier_version_load_without_the_indirect_members(tmp_path):
    block = Dense(1, 1)
    model, before = Sequential(Dense(1, 1), lambda x: x + block(x)), block.state_dict()
    state = {"0.weight": np.array([[2.0]]), "0.bias": np.array([3.0])}
    save_file(state, tmp_path / "model")
    with pytest.warns(UserWarning, match=r"lack 1\.block\.weight, 1\.block\.bias") as caught:
        nn.load(tmp_path / "model", model)
    assert [warning.filename for warning in caught] == [__file__]
    assert model[0].predict([[1.0]]).item() == 5
    assert_equal(block.state_dict(), before)
    with pytest.raises(ValueError, match=r"missing 1\.block\.bias"):
        model.load_state_dict(state | {"1.block.weight": [[1]]})


def test_non_strict_loading_matches_pytorch():
    torch = pytest.importorskip("torch")
    model = Sequential(Dense(2, 3), Dense(3, 1))
    peer = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
    state = {"0.weight": torch.ones(3, 2), "head.bias": torch.ones(4), "1.bias": torch.ones(1)}
    expected_state = model.state_dict() | {key: state[key].numpy() for key in ("0.weight", "1.bias")}
    result, expected = model.load_state_dict(state, strict=False), peer.load_state_dict(state, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == tuple(expected)
    assert_equal(model.state_dict(), expected_state)
    assert model.load_state_dict(expected_state) == ([], [])


def test_non_strict_loading_rejects_a_wrong_shape_and_changes_nothing():
    model = Dense(2, 3)
    expected = model.state_dict()
    with pytest.raises(ValueError, match=r"bias has shape \(4,\)"):
        model.load_state_dict({"weight": np.ones((3, 2)), "bias": np.ones(4)}, strict=False)
    assert_equal(model.state_dict(), expected)
