"""`reduction=` in `train`, and the class axis of segmentation scores."""

import numpy as np
import pytest

import tinygrad_nn as nn


def test_train_minimises_the_weighted_sum_of_each_batch(rng, backend):
    x, y, weights = rng.normal(size=(6, 2)), rng.normal(size=(6, 1)), rng.uniform(0, 3, 6)
    model = nn.Dense(2, 1, bias=False, dtype=np.float64)
    expected, costs = model.weight.numpy(), []
    for rows in [slice(0, 3), slice(3, 6)] * 3:
        error = x[rows] @ expected.T - y[rows]
        costs.append(weights[rows] @ error[:, 0] ** 2)
        expected = expected - 0.02 * (weights[rows, None] * error).T @ x[rows]
    loss, optimizer, data = nn.MSELoss(reduction="sum"), nn.SGD(model.parameters(), 0.01), (x, y, weights)
    options = {"epochs": 3, "batch_size": 3, "shuffle": False, "validation": data, "backend": backend}
    history = nn.train(model, loss, data, optimizer, **options)
    np.testing.assert_allclose(model.weight.data, expected)
    np.testing.assert_allclose(history.loss, costs)
    np.testing.assert_allclose(history.val_loss[-1], weights @ (x @ expected.T - y)[:, 0] ** 2)


def test_validation_in_chunks_sums_over_all_samples(rng):
    x, model = rng.normal(size=(20_000, 1)), nn.Dense(1, 1, dtype=np.float64)
    optimizer = nn.SGD(model.parameters(), 0.01)
    history = nn.train(model, nn.MAELoss(reduction="sum"), (x[:4], x[:4]), optimizer, validation=(x, x))
    np.testing.assert_allclose(history.val_loss, abs(model.predict(x) - x).sum())


def test_train_rejects_unreduced_terms():
    model, x = nn.Dense(1, 1), np.ones((4, 1))
    with pytest.raises(ValueError, match=r"reduction='none'.*'mean' or 'sum'"):
        nn.train(model, nn.MSELoss(reduction="none"), (x, x), nn.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("loss_class", [nn.MSELoss, nn.MAELoss, nn.HuberLoss, nn.BCELoss, nn.CrossEntropy])
def test_unknown_reduction_is_rejected(loss_class):
    with pytest.raises(ValueError, match="reduction must be 'mean', 'sum' or 'none', got 'batchmean'"):
        loss_class(reduction="batchmean")


@pytest.mark.parametrize("spatial_shape", [(5,), (3,), (4, 5), (4, 3), (3, 3), (4, 1)])
@pytest.mark.parametrize("activation", [None, nn.softmax, nn.Softmax(1)])
@pytest.mark.parametrize("class_weight", [None, [1, 2, 3]])
def test_segmentation_scores_without_axis_name_the_remedy(rng, spatial_shape, activation, class_weight):
    model = (nn.Conv1d, nn.Conv2d)[len(spatial_shape) - 1](1, 3, 1, activation=activation)
    data = rng.normal(size=(2, 1, *spatial_shape)), rng.integers(0, 3, (2, *spatial_shape))
    loss = nn.CrossEntropy(from_logits=activation is None, class_weight=class_weight)
    with pytest.raises(ValueError, match="Pass axis=1 to CrossEntropy"):
        nn.train(model, loss, data, nn.SGD(model.parameters(), 0.1))


def test_square_scores_are_accepted_from_a_dense_layer_or_with_an_explicit_axis(rng):
    x, labels = rng.normal(size=(2, 3, 3)), rng.integers(0, 3, (2, 3))
    for layer, options in [(nn.Dense(3, 3), {}), (nn.Conv1d(3, 3, 1), {"axis": -1})]:
        expected = -np.take_along_axis(nn.log_softmax(layer(x)).data, labels[..., None], 2).mean()
        assert nn.CrossEntropy(from_logits=True, **options)(layer(x), labels).item() == pytest.approx(
            expected
        )
