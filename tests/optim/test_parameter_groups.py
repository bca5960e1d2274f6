import copy
import json
import pickle

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tinygrad_nn as nn

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(16, 3)), RNG.normal(size=(16, 2))
OVERRIDES = {
    "SGD": [{"lr": 0.02, "momentum": 0.9, "nesterov": True}, {"weight_decay": 0.3}, {}],
    "Adam": [{"betas": (0.5, 0.9), "eps": 1e-3}, {"weight_decay": 0.3}, {}],
    "AdamW": [{"lr": 0.002, "weight_decay": 0}, {"betas": (0.8, 0.99)}, {}],
}


def make_model(seed=0):
    nn.manual_seed(seed)
    return nn.Sequential(nn.Dense(3, 4, nn.tanh, dtype=float), nn.Dense(4, 2, dtype=float))


def make_groups(params, overrides):
    parts = (params[:2], params[2:3], params[3:])
    return [{"params": part, **settings} for part, settings in zip(parts, overrides, strict=True)]


def make_parameters(count):
    return [nn.Tensor([1.0], requires_grad=True) for _ in range(count)]


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("name", OVERRIDES)
def test_groups_match_pytorch_across_a_save_and_a_resume(tmp_path, name, backend):
    torch = pytest.importorskip("torch")
    schedule = nn.step_schedule(0.05, 2, gamma=0.5)
    model = make_model()
    torch_params = [torch.tensor(p.numpy(), requires_grad=True) for p in model.parameters()]
    reference = getattr(torch.optim, name)(make_groups(torch_params, OVERRIDES[name]), lr=0.01)
    for step in range(8):
        reference.param_groups[2]["lr"] = schedule(step)
        if step == 4:
            reference.param_groups[1]["lr"] *= 3
        w1, b1, w2, b2 = torch_params
        reference.zero_grad()
        ((torch.tanh(torch.tensor(X) @ w1.T + b1) @ w2.T + b2 - torch.tensor(Y)) ** 2).mean().backward()
        reference.step()

    groups = make_groups(list(model.parameters()), [*OVERRIDES[name][:2], {"lr": schedule}])
    optimizer = getattr(nn, name)(groups, lr=0.01)
    nn.train(model, nn.MSELoss(), (X, Y), optimizer, epochs=4, backend=backend)
    optimizer.param_groups[1]["lr"] *= 3
    nn.save(tmp_path / "run", model, optimizer)
    model = make_model(seed=1)
    optimizer = getattr(nn, name)(make_groups(list(model.parameters()), [{}, {"lr": 9}, {"lr": schedule}]))
    nn.load(tmp_path / "run", model, optimizer)
    assert nn.train(model, nn.MSELoss(), (X, Y), optimizer, epochs=4, backend=backend).backend == backend
    for actual, expected in zip(model.parameters(), torch_params, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.detach().numpy(), rtol=1e-9)


class ScaledDescent(nn.Optimizer):
    def __init__(self, params, lr, scale=1.0, offset=0.0):
        super().__init__(params, lr)
        self.scale, self.offset = scale, offset

    def update(self, param, grad, state):
        return param - self.lr * self.scale * grad + self.offset, state


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_subclass_reads_the_current_hyperparameters_of_each_group(backend):
    a, b = make_parameters(2)
    optimizer = ScaledDescent([{"params": a, "scale": 2.0}, {"params": b, "scale": 3.0, "lr": 10}], lr=1)

    @nn.jit(backend=backend)
    def step():
        optimizer.zero_grad()
        (a + b).backward()
        optimizer.step()

    def measure_step():
        before = a.item(), b.item()
        step()
        return a.item() - before[0], b.item() - before[1]

    assert measure_step() == measure_step() == (-2, -30)
    optimizer.offset = 0.5
    assert measure_step() == (-1.5, -29.5)
    optimizer.param_groups[1].update(scale=4.0, lr=1)
    assert measure_step() == (-1.5, -3.5)
    assert step.backend == backend and optimizer.scale == 1


@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.parametrize(("key", "backend"), [("lr", "native"), ("momentum", "auto")])
def test_a_jitted_function_can_assign_a_hyperparameter(key, backend):
    a, b = make_parameters(2)
    optimizer = nn.SGD([{"params": a}, {"params": b}], lr=0.5, momentum=0.5)

    @nn.jit(backend=backend)
    def decay():
        for group in optimizer.param_groups:
            group[key] *= 0.5

    for _ in range(12):
        decay()
    assert [group[key] for group in optimizer.param_groups] == [0.5**13] * 2


def test_a_group_with_its_own_clip_norm_is_clipped_alone():
    a, b, c = params = make_parameters(3)
    optimizer = nn.SGD([{"params": a}, {"params": b, "clip_norm": 2}, {"params": c}], lr=1, clip_norm=1)
    (3 * a + 100 * b + 4 * c).backward()
    optimizer.step()
    assert [p.item() for p in params] == pytest.approx([0.4, -1, 0.2], abs=1e-6)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_added_group_starts_with_a_new_state_and_survives_a_copy(clone):
    a, b = make_parameters(2)
    optimizer = nn.SGD([a], lr=1, momentum=0.5)
    a.backward()
    optimizer.step()
    optimizer.add_param_group({"params": [b], "lr": 2})
    b.backward()
    a, b, optimizer = clone((a, b, optimizer))
    optimizer.step()
    assert (a.item(), b.item()) == (-1.5, -1)


def test_a_single_group_and_the_attributes_are_the_same_values():
    optimizer = nn.SGD(make_parameters(1))
    (group,) = optimizer.param_groups
    group["lr"], group["momentum"], optimizer.weight_decay = 0.5, 0.25, 0.125
    assert (optimizer.lr, optimizer.momentum, group["weight_decay"]) == (0.5, 0.25, 0.125)
    assert set(group) == {"params", "lr", "momentum", "nesterov", "weight_decay", "clip_norm"}


def test_assigning_lr_sets_all_groups_only_if_their_rates_are_equal():
    optimizer = nn.SGD([{"params": p} for p in make_parameters(2)])
    optimizer.lr = 0.5
    optimizer.param_groups[1]["lr"] *= 2
    with pytest.raises(ValueError, match="different learning rates"):
        optimizer.lr *= 0.1
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 1]


@pytest.mark.parametrize(
    ("make_argument", "message"),
    [
        (lambda w: [{"params": w, "momentum": 0.9}], "unknown key 'momentum'.*lr, betas"),
        (lambda w: [{"params": w}, {"params": [w]}], r"shape \(1,\) is in groups 0 and 1"),
        (lambda w: [{"lr": 0.1}], 'group 0 must be a dict with the key "params"'),
        (lambda w: [{"params": []}, w], "group 1 must be a dict"),
        (lambda w: {"params": w}, "list of groups"),
        (lambda w: [{"params": []}], "no parameters"),
        (lambda w: [{"params": w, "lr": -1}], "lr must be"),
        (lambda w: [{"params": w, "betas": (0.9, 1)}], r"betas\[1\] must be"),
    ],
)
def test_invalid_groups_are_rejected(make_argument, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.Adam(make_argument(*make_parameters(1)))


def test_an_override_or_an_assignment_that_would_be_lost_is_an_error():
    class Counting(nn.Optimizer):
        def __init__(self, params, lr, scale=1, unstored=1):
            super().__init__(params, lr)
            self.scale, self.call_count = scale, 0

        def update(self, param, grad, state):
            self.call_count += 1
            return param - grad, state

    (w,) = make_parameters(1)
    w.backward()
    with pytest.raises(ValueError, match=r"set self\.unstored = unstored"):
        Counting([{"params": w, "unstored": 2}], lr=1).step()
    with pytest.raises(RuntimeError, match=r"assigns self\.call_count"):
        Counting([{"params": w, "scale": 2}], lr=1).step()
    assert w.item() == 1


def test_load_rejects_other_groups_and_migrates_version_2(tmp_path):
    path, model = tmp_path / "run", make_model()
    groups = make_groups(list(model.parameters()), [{}] * 3)
    nn.save(path, model, nn.SGD(groups))
    with pytest.raises(ValueError, match=r"has 1\.bias in parameter group 2"):
        nn.load(path, model, nn.SGD(groups[::-1]))
    with pytest.raises(ValueError, match="number of parameter groups is 3"):
        nn.load(path, model, nn.SGD(model.parameters()))

    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["tinygrad_nn"])
    del header["optimizer"]["groups"]
    header["version"], header["optimizer"]["lr"] = 2, 0.25
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, {"tinygrad_nn": json.dumps(header)})
    optimizer = nn.SGD([{"params": model.parameters(), "momentum": 0.9}])
    nn.load(path, model, optimizer)
    assert (optimizer.lr, optimizer.param_groups[0]["momentum"]) == (0.25, 0)
    with pytest.raises(ValueError, match="number of parameter groups is 1"):
        nn.load(path, model, nn.SGD(groups))


def test_a_group_with_its_own_settings_rejects_a_gradient_of_replaced_weights():
    weight = nn.Tensor([1.0], requires_grad=True)
    optimizer, cost = nn.SGD([{"params": weight, "momentum": 0.5}]), (weight * weight).sum()
    cost.backward()
    optimizer.step()
    cost.backward()
    with pytest.raises(RuntimeError, match="has since replaced"):
        optimizer.step()
