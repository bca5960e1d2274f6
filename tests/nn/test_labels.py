import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from tinygrad_nn import Tensor, accuracy, onecold, onehot

SCORES = np.array([[0.1, 0.7, 0.2], [0.8, 0.1, 0.1], [0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])
LABELS = np.array([1, 0, 2, 2])


@given(
    st.sampled_from([["b", "a", "c"], [7, -1, 3], [3.0, 5.0, 4.0]]),
    st.lists(st.integers(0, 2), min_size=1, max_size=6),
    st.sampled_from([-1, 0, 1]),
)
def test_onecold_undoes_onehot(classes, numbers, axis):
    labels = [classes[number] for number in numbers]
    one_hot = onehot(labels, classes, axis)
    assert one_hot.dtype == np.float32
    np.testing.assert_array_equal(one_hot.T if axis == 0 else one_hot, np.eye(3)[numbers])
    assert onecold(one_hot, classes, axis).tolist() == labels
    assert accuracy(onecold(one_hot, classes, axis), labels) == 1


@pytest.mark.parametrize(
    "labels",
    [
        LABELS[:, None],
        LABELS * 1.0,
        Tensor(LABELS),
        pd.Series(LABELS, dtype="category"),
        pd.DataFrame(LABELS),
    ],
)
def test_onehot_takes_any_column_of_labels(labels):
    np.testing.assert_array_equal(onehot(labels, range(3)), np.eye(3)[LABELS])


def test_onehot_of_a_row_a_single_label_and_sequences():
    np.testing.assert_array_equal(onehot(LABELS[None], 3, axis=0), np.eye(3)[LABELS].T)
    assert onehot("b", ["a", "b"]).tolist() == [0, 1]
    assert onehot(LABELS[None], 3).shape == (1, 4, 3)


@pytest.mark.parametrize(
    "labels",
    [
        LABELS,
        LABELS[:, None],
        np.eye(3)[LABELS],
        sparse.csr_array(np.eye(3)[LABELS]),
        pd.Series(LABELS * 1.0),
    ],
)
def test_accuracy_takes_class_indices_or_one_hot_rows(labels):
    assert accuracy(SCORES, labels) == 0.75
    assert accuracy(Tensor(np.log(SCORES), requires_grad=True), labels) == 0.75


def test_accuracy_with_samples_in_columns():
    for labels in (LABELS, LABELS[None], onehot(LABELS, 3, axis=0)):
        assert accuracy(SCORES.T, labels, axis=0) == 0.75
    assert accuracy([[0.9, 0.2, 0.6, 0.1]], [[1, 0, 0, 0]], axis=0) == 0.75


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
@pytest.mark.parametrize("label_shape", [(4,), (4, 1)])
def test_a_single_column_has_threshold_one_half(shape, label_shape):
    scores, labels = np.reshape([0.9, 0.5, 0.51, 0.1], shape), np.reshape([1, 0, 0, 0], label_shape)
    assert accuracy(scores, labels) == 0.75
    assert onecold(scores.reshape(4, 1), ["no", "yes"]).tolist() == ["yes", "no", "yes", "no"]


def test_accuracy_compares_predicted_labels():
    assert accuracy(["a", "b"], pd.Series(["a", "c"])) == 0.5
    assert accuracy([5.0, 6.0], [5, 7]) == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: onehot([3], 3), "label 3 is not among"),
        (lambda: onehot([-1], 3), "label -1 is not among"),
        (lambda: onehot(["a"], ["a", "a"]), "without repeats"),
        (lambda: onecold([[0.0, 1.0], [np.nan, 1.0]]), "NaN in row 1"),
        (lambda: onecold(SCORES, ["a", "b"]), "do not fit 2 classes"),
        (lambda: onecold(0.5), "the scores"),
        (lambda: accuracy([[2.5], [-1.5]], [1, 0]), "Apply sigmoid"),
        (lambda: accuracy(SCORES, [1, 2, 3, 3]), "label 3 is not a class"),
        (lambda: accuracy(SCORES, [0, 1]), r"\(4, 3\) do not fit labels of shape \(2,\)"),
        (lambda: accuracy([2, 1, 0], [0, 1]), r"\(3,\) do not fit labels of shape \(2,\)"),
        (lambda: accuracy(SCORES.T, onehot(LABELS, 3, axis=0)), "axis=0"),
        (lambda: accuracy(np.zeros((0, 3)), []), "no samples"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_class_indices_are_not_compared_with_text():
    with pytest.raises(TypeError, match="text"):
        accuracy([0, 1], ["0", "1"])
