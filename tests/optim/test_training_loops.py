"""Custom training loops: the mistakes that are rejected, and the unusual loops that are valid."""

import math

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import SGD, Adam, Dense, Sequential, Tensor

X, Y = np.random.default_rng(0).normal(size=(2, 8, 2))


@pytest.mark.parametrize("make_optimizer", [SGD, Adam, lambda params: SGD(params, 0.1, 0.9, clip_norm=1)])
@pytest.mark.parametrize("size", [1, 5000])  # small parameters are updated together, and large ones alone
@pytest.mark.parametrize("is_zeroed", [True, False])
def test_a_forward_pass_outside_the_loop_is_rejected(make_optimizer, size, is_zeroed):
    w = Tensor(np.full(size, 3.0), requires_grad=True)
    optimizer, cost = make_optimizer([w]), (w * w).sum()
    cost.backward()
    optimizer.step()
    after_first_step = w.numpy()
    if is_zeroed:
        optimizer.zero_grad()
    (cost + w.sum()).backward()
    with pytest.raises(RuntimeError, match="move the forward pass into the loop"):
        optimizer.step()
    np.testing.assert_array_equal(w.data, after_first_step)


def test_gradient_rejects_a_stale_forward_pass():
    w = Tensor(3.0, requires_grad=True)
    square = w * w
    w -= 0.1 * nn.gradient(lambda: square, [w])[w]
    with pytest.raises(RuntimeError, match="out of date"):
        nn.gradient(lambda: square, [w])


@pytest.mark.parametrize("dampening", [0.5, 0, 1])
def test_pytorch_dampening_is_not_accepted_as_nesterov(dampening):
    with pytest.raises(TypeError, match="no dampening"):
        SGD(Dense(1, 1).parameters(), 0.1, 0.9, dampening)


def test_an_optimizer_of_another_model_raises():
    optimizer = SGD(Dense(2, 2).parameters())
    nn.MSELoss()(Dense(2, 2)(X), Y).backward()
    with pytest.raises(RuntimeError, match=r"belongs to another model.*model\.parameters\(\)"):
        optimizer.step()


def test_plotting_a_parameter_suggests_numpy():
    axes, layer = pytest.importorskip("matplotlib.figure").Figure().subplots(), Dense(2, 2)
    for draw in (axes.imshow, axes.plot, axes.hist):
        with pytest.raises(TypeError, match=r"\.numpy\(\)"):
            draw(layer.weight)
    np.testing.assert_array_equal(axes.imshow(layer.weight.numpy()).get_array(), layer.weight.data)


def test_float_works_only_on_the_root_of_a_backward_pass():
    w = Tensor(3.0, requires_grad=True)
    square = w * w
    cost = square + 1
    with pytest.raises(TypeError, match=r"\.item\(\)"):
        float(cost)
    cost.backward()
    assert float(cost) == 10
    for other in (square, w, cost + 0):
        with pytest.raises(TypeError, match="cut the graph"):
            math.exp(other)


def test_accumulated_gradients_take_the_step_of_the_whole_batch():
    models = [Dense(2, 2, dtype=np.float64, rng=0) for _ in range(2)]
    for model, part_count in zip(models, (1, 4), strict=True):
        optimizer = Adam(model.parameters(), lr=0.1)
        for _ in range(3):
            model.zero_grad()
            for x, y in zip(np.split(X, part_count), np.split(Y, part_count), strict=True):
                (nn.MSELoss()(model(x), y) / part_count).backward()
            optimizer.step()
    np.testing.assert_allclose(models[0].weight.data, models[1].weight.data, rtol=1e-10)


def test_two_optimisers_share_one_graph():
    a, b = Tensor(2.0, requires_grad=True), Tensor(3.0, requires_grad=True)
    first, second, expected = SGD([a], lr=0.1), SGD([b], lr=0.01), (2, 3)
    for _ in range(3):
        product = a * b
        for optimizer, cost in ((first, product), (second, -product)):  # as in a GAN
            optimizer.zero_grad()
            cost.backward()
            optimizer.step()
        expected = expected[0] - 0.1 * expected[1], expected[1] + 0.01 * expected[0]
    assert (a.item(), b.item()) == pytest.approx(expected)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_tied_weights_take_one_step_with_both_gradients(backend):
    first, second = (Dense(2, 2, bias=False, dtype=np.float64) for _ in range(2))
    second.weight = first.weight
    model, w = Sequential(first, second), first.weight.numpy()
    nn.train(model, nn.MSELoss(), (X, Y), SGD(model.parameters(), lr=0.1), epochs=3, backend=backend)
    for _ in range(3):
        g = 2 * (X @ w.T @ w.T - Y) / Y.size
        w = w - 0.1 * (g.T @ (X @ w.T) + (g @ w).T @ X)
    np.testing.assert_allclose(second.weight.data, w, rtol=1e-10)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_pairwise_distances_train_though_each_point_is_at_distance_zero_from_itself(backend):
    points, off_diagonal = Tensor(X, requires_grad=True), 1 - np.eye(8)

    def sum_distances(weights):
        return np.sum(weights * np.sqrt(np.sum((points[:, None] - points) ** 2, axis=-1)))

    nn.train(
        sum_distances, None, (off_diagonal,), SGD([points], lr=0.01), shuffle=False, epochs=1, backend=backend
    )
    differences = X[:, None] - X
    directions = differences / (np.linalg.norm(differences, axis=-1) + np.eye(8))[..., None]
    np.testing.assert_allclose(points.data, X - 0.02 * directions.sum(axis=1), rtol=1e-10)
