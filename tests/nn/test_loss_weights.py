"""`mean_weight`, which keeps class and sample weights from cancelling in small batches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tinygrad_nn import BCELoss, CrossEntropy, HuberLoss, MSELoss, Tensor

ROW_COUNT = 12
CASES = {
    "mse": (MSELoss(), (ROW_COUNT, 3), lambda rng: rng.normal(size=(ROW_COUNT, 3))),
    "huber": (HuberLoss(), (ROW_COUNT, 1), lambda rng: rng.normal(size=ROW_COUNT)),
    "bce": (
        BCELoss(from_logits=True, class_weight=(1, 9)),
        (ROW_COUNT, 1),
        lambda rng: rng.integers(0, 2, ROW_COUNT),
    ),
    "bce, soft": (
        BCELoss(from_logits=True, class_weight=(2, 0)),
        (ROW_COUNT, 2),
        lambda rng: rng.random((ROW_COUNT, 2)),
    ),
    "classes": (CrossEntropy(from_logits=True), (ROW_COUNT, 3), lambda rng: rng.integers(0, 3, ROW_COUNT)),
    "class weights": (
        CrossEntropy(from_logits=True, class_weight=(1, 2, 7), label_smoothing=0.1),
        (ROW_COUNT, 3),
        lambda rng: rng.integers(0, 3, (ROW_COUNT, 1)).astype(float),
    ),
    "shares": (
        CrossEntropy(from_logits=True, class_weight=(1, 2, 7)),
        (ROW_COUNT, 3),
        lambda rng: rng.dirichlet(np.ones(3), ROW_COUNT),
    ),
    "sequences": (
        CrossEntropy(from_logits=True, class_weight=(1, 2, 7), axis=1),
        (ROW_COUNT, 3, 5),
        lambda rng: rng.integers(0, 3, (ROW_COUNT, 5)),
    ),
}


@pytest.mark.parametrize("case", CASES)
@given(seed=st.integers(0, 2**16), weighted=st.booleans(), batch=st.sampled_from([1, 3, ROW_COUNT]))
def test_batches_with_the_mean_weight_average_to_the_weighted_mean(case, seed, weighted, batch):
    loss, shape, targets = CASES[case]
    rng = np.random.default_rng(seed)
    prediction, target = rng.normal(size=shape), targets(rng)
    weights = rng.random(ROW_COUNT) * 5 if weighted else None
    mean_weight = loss.mean_weight(shape, target, weights)
    parts = [
        loss(
            prediction[rows], target[rows], weights[rows] if weighted else None, mean_weight=mean_weight
        ).item()
        for rows in np.arange(ROW_COUNT).reshape(-1, batch)
    ]
    assert np.mean(parts) == pytest.approx(loss(prediction, target, weights).item())


def test_mean_weight_matches_the_formula():
    assert BCELoss(class_weight=(1, 99)).mean_weight((4, 1), [0, 0, 0, 1], [1, 1, 1, 2]) == (3 + 198) / 4
    # No array of the prediction's size is made: this one would take 8 TB.
    many = CrossEntropy(class_weight=np.arange(10**6))
    assert many.mean_weight((10**6, 10**6), np.full(10**6, 7), None) == 7


def test_a_mean_weight_may_be_a_tensor_without_dtype_promotion():
    cost = MSELoss()(np.float32([1, 3]), [0, 0], [1, 2], mean_weight=Tensor(4.0))
    assert cost.dtype == np.float32 and cost.item() == (1 + 18) / 8


def test_is_weighted():
    assert not MSELoss().is_weighted(None) and not CrossEntropy().is_weighted(None)
    assert MSELoss().is_weighted([1.0]) and BCELoss(class_weight=(1, 2)).is_weighted(None)


def test_mean_weight_validates_its_arguments():
    with pytest.raises(ValueError, match="got label -1 with 2 classes"):
        CrossEntropy(class_weight=(1, 2)).mean_weight((2, 2), [0, -1], None)
    with pytest.raises(ValueError, match="Weights must be finite"):
        MSELoss().mean_weight((2, 1), [0, 1], [1, -1])
