import copy
import pickle

import numpy as np
import pytest

from tinygrad_nn import SGD, Adam, AdamW, Dense, Optimizer, Tensor, cosine_schedule, warmup_schedule


def make_parameter(*values, dtype=None):
    return Tensor(list(values), requires_grad=True, dtype=dtype)


def take_step(optimizer, *gradients):
    for param, gradient in zip(optimizer.params, gradients, strict=True):
        param.grad = None if gradient is None else np.array(gradient, param.dtype)
    optimizer.step()


def test_a_weight_listed_twice_moves_once():
    w = make_parameter(1.0)
    (w * w * 1).backward()
    SGD([w, w], lr=0.1).step()
    assert w.item() == pytest.approx(0.8)


def test_a_new_lr_applies_from_the_next_step():
    w = make_parameter(0.0)
    optimizer = SGD([w], lr=0.1)
    take_step(optimizer, [1])
    optimizer.lr = 0.01
    take_step(optimizer, [1])
    assert w.item() == pytest.approx(-0.11)
    optimizer.lr = lambda step: 10.0**step
    take_step(optimizer, [1])
    assert w.item() == pytest.approx(-100.11) and optimizer.steps == 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
@pytest.mark.parametrize("lr", [0.1, warmup_schedule(cosine_schedule(0.1, 100), 1)])
def test_adam_continues_in_a_copy(clone, lr):
    w = make_parameter(0.0)
    optimizer = Adam([w], lr=lr)
    take_step(optimizer, [1])
    w_copy, optimizer_copy = clone((w, optimizer))
    take_step(optimizer_copy, [-1])
    assert w_copy.item() == pytest.approx(-0.0947368, abs=1e-7)
    assert w.item() == pytest.approx(-0.1)


def test_gradients_accumulate_until_they_are_zeroed():
    w = make_parameter(0.0)
    optimizer = SGD(w, lr=1)
    for _ in range(2):
        (3 * w).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert w.item() == -6
    with pytest.raises(RuntimeError, match=r"backward\(\) before step"):
        optimizer.step()


def test_frozen_and_unused_parameters_neither_move_nor_decay():
    used, unused, frozen = make_parameter(1.0), make_parameter(1.0), make_parameter(1.0)
    optimizer = AdamW([used, unused, frozen], lr=0.1, weight_decay=1, clip_norm=10)
    frozen.requires_grad = False
    take_step(optimizer, [1], None, [np.nan])
    assert [used.item(), unused.item(), frozen.item()] == [pytest.approx(0.8), 1, 1]


@pytest.mark.parametrize(("scale", "expected_norm"), [(0.1, 0.5), (1, 1), (1e30, 1)])
def test_clipping_limits_the_global_norm_and_leaves_grad_unchanged(scale, expected_norm):
    a, b = make_parameter(0, dtype=np.float32), make_parameter(0, dtype=np.float32)
    take_step(SGD([a, b], lr=1, clip_norm=1), [3 * scale], [4 * scale])
    assert [a.item(), b.item()] == pytest.approx([-0.6 * expected_norm, -0.8 * expected_norm], rel=1e-5)
    assert a.grad.item() == pytest.approx(3 * scale)


@pytest.mark.parametrize("gradient", [np.nan, np.inf, 1e30])  # the last overflows Adam's second moment
def test_a_step_that_is_not_finite_changes_nothing(gradient):
    a, b = make_parameter(0, dtype=np.float32), make_parameter(0, dtype=np.float32)
    optimizer = Adam([a, b], lr=0.1)
    with pytest.raises(FloatingPointError, match="not finite"):
        take_step(optimizer, [5], [gradient])
    assert (a.item(), b.item(), optimizer.steps, optimizer.lr) == (0, 0, 0, 0.1)
    take_step(optimizer, [-1], [-1])
    assert a.item() == b.item() == pytest.approx(0.1)


def test_a_step_reads_writes_to_data_and_leaves_a_held_array_unchanged():
    w = make_parameter(0.0)
    optimizer, held = SGD([w], lr=1), w.data
    held[0] = 5
    take_step(optimizer, [1])
    assert (w.item(), held.item()) == (4, 5)


class Delayed(Optimizer):
    """Applies the gradient of the previous step."""

    def initial_state(self, param):
        return {"previous": np.zeros_like(param)}

    def update(self, param, grad, state):
        return param - self.lr * state["previous"], {"previous": grad}


def test_a_custom_update_may_keep_the_gradient():
    w = make_parameter(0.0)
    optimizer = Delayed([w], lr=1)
    take_step(optimizer, [3])
    w.grad *= 0
    optimizer.step()
    assert w.item() == -3


@pytest.mark.parametrize(
    ("result", "error_type", "message"),
    [
        (lambda param: param, TypeError, "must return a pair"),
        (lambda param: (param, {"speed": param}), KeyError, "initial_state"),
        (lambda param: (param[:1], {}), ValueError, "shape"),
    ],
)
def test_an_invalid_update_result_is_explained(result, error_type, message):
    class Faulty(Optimizer):
        def update(self, param, grad, state):
            return result(param)

    with pytest.raises(error_type, match=message):
        take_step(Faulty([make_parameter(1.0, 2.0)], lr=1), [1, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SGD([]), "no parameters"),
        (lambda: SGD(Dense(1, 1)), r"model.parameters\(\)"),
        (lambda: SGD([2 * make_parameter(1.0)]), "not a parameter"),
        (lambda: SGD(make_parameter(1.0), lr=-1), "lr must be"),
        (lambda: SGD(make_parameter(1.0), lr=np.nan), "lr must be"),
        (lambda: SGD(make_parameter(1.0), lr=None), "lr must be"),
        (lambda: SGD(make_parameter(1.0), clip_norm=0), "clip_norm must be > 0"),
        (lambda: take_step(SGD(make_parameter(1.0), lr=lambda step: -1), [1]), "lr must be"),
        (lambda: take_step(SGD(make_parameter(1.0, 2.0)), [1]), r"\.grad has shape \(1,\)"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
