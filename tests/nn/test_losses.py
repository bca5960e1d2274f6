import math
import pickle

import numpy as np
import pandas as pd
import pytest

from tinygrad_nn import (
    SGD,
    BCELoss,
    CrossEntropy,
    Dense,
    Dropout,
    Flatten,
    HuberLoss,
    MAELoss,
    MSELoss,
    Sequential,
    Tensor,
    grad,
    gradcheck,
    l1_penalty,
    l2_penalty,
    log_softmax,
    no_grad,
    onehot,
    sigmoid,
    softmax,
    train,
)

ELEMENTWISE = [MSELoss(), MAELoss(), HuberLoss(), BCELoss()]
THIRDS = np.full((2, 3), 1 / 3)


def compute_loss_and_gradient(cost, logits, dtype=np.float32):
    z = Tensor(logits, requires_grad=True, dtype=dtype)
    loss = cost(z)
    loss.backward()
    assert loss.shape == () and loss.dtype == dtype
    return loss.item(), z.grad.ravel().tolist()


@pytest.mark.parametrize(
    ("logit", "target", "loss", "derivative"),
    [(50, 0, 50, 1), (0, 0, math.log(2), 0.5), (-1000, 1, 1000, -1), (1000, 1, 0, 0), (np.inf, 1, 0, 0)],
)
def test_bce_is_exact_at_any_logit(logit, target, loss, derivative):
    for cost in (lambda z: BCELoss()(sigmoid(z), [target]), lambda z: BCELoss(from_logits=True)(z, [target])):
        assert compute_loss_and_gradient(cost, [logit]) == (pytest.approx(loss), [derivative])


@pytest.mark.parametrize("target", [[0], [[0]], [0.0], [[1, 0, 0]]])
def test_cross_entropy_is_exact_at_large_logits(target):
    for cost in (
        lambda z: CrossEntropy()(softmax(z), target),
        lambda z: CrossEntropy(from_logits=True)(z, target),
        lambda z: CrossEntropy(from_logits=True)(log_softmax(z), target),
    ):
        assert compute_loss_and_gradient(cost, [[-431, 279, 427]]) == (858, [-1, 0, 1])


def test_a_masked_class_adds_zero():
    loss, derivatives = compute_loss_and_gradient(
        lambda z: CrossEntropy()(softmax(z), [0]), [[0, -np.inf, 0]]
    )
    assert (loss, derivatives) == (pytest.approx(math.log(2)), [-0.5, 0, 0.5])


REARRANGEMENTS = {
    "column": lambda p: p[:, 0],
    "fancy": lambda p: p[[0], [0]],
    "mask": lambda p: p[np.array([[True]])],
    "tensor index": lambda p: p[Tensor([0])],
    "reshape": lambda p: p.reshape(1, 1, 1).ravel(),
    "squeeze": np.squeeze,
    "transpose": lambda p: p.T,
    "copy": lambda p: p.copy(),
    "cast": lambda p: p.astype(np.float64).astype(np.float32),
    "concatenate": lambda p: np.concatenate([p, p]),
    "stack": lambda p: np.stack(list(p)),
    "broadcast": lambda p: np.broadcast_to(p, (2, 2)),
    "layers": Sequential(Flatten(), Dropout().eval()),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rearranged_probabilities_keep_their_logarithm(name):
    def cost(z):
        p = REARRANGEMENTS[name](sigmoid(z))
        return BCELoss()(p, np.zeros(p.shape))

    assert compute_loss_and_gradient(cost, [[200]]) == (200, [1])
    with no_grad():
        assert cost(Tensor([[200.0]], requires_grad=True)).item() == 200


def test_a_softmax_over_steps_can_be_reshaped_into_rows():
    logits = [[[-431, 279, 427], [427, 279, -431]]]
    loss, derivatives = compute_loss_and_gradient(
        lambda z: CrossEntropy()(softmax(z).reshape(-1, 3), [0, 2]), logits
    )
    assert (loss, derivatives) == (858, [-0.5, 0, 0.5, 0.5, 0, -0.5])


@pytest.mark.parametrize(
    ("target", "logits", "derivatives"), [(0, [0, 300], [-1, 1]), (1, [300, 0], [1, -1])]
)
def test_bce_is_exact_on_one_column_of_a_softmax(target, logits, derivatives):
    assert compute_loss_and_gradient(lambda z: BCELoss()(softmax(z)[:, 1], [target]), [logits]) == (
        300,
        derivatives,
    )


@pytest.mark.parametrize("activation", [sigmoid, softmax])
def test_the_stored_logarithm_does_not_bypass_detach(activation):
    z = Tensor([[0.0, 300.0]], requires_grad=True)
    recorded = activation(z)
    with no_grad():
        unrecorded, sliced = activation(z), recorded[:, 1]
    for p in (recorded.detach()[:, 1], unrecorded[:, 1], sliced):
        loss = BCELoss()(p, [0])
        assert loss.item() == 300 and not loss.requires_grad


def test_the_stored_logarithm_is_not_stale_after_assignment():
    z = Tensor([3.0], requires_grad=True)
    p = sigmoid(z)
    z.data = [-3.0]
    assert BCELoss()(p, [1]).item() == pytest.approx(math.log1p(math.exp(-3)))
    edited = sigmoid([3.0])
    edited.data[0] = 0.5
    assert BCELoss()(edited, [1]).item() == pytest.approx(math.log(2))


def test_probabilities_that_were_rounded_by_a_cast_drop_their_logarithm():
    assert BCELoss()(sigmoid([3.0]).astype(bool), [1]).item() == 0


@pytest.mark.parametrize("loss", [BCELoss(), CrossEntropy()], ids=repr)
def test_a_probability_that_rounded_to_zero_is_not_clamped(loss):
    z = Tensor(np.float32([[0, 200]]), requires_grad=True)
    mixture = 0.5 * softmax(z) + 0.5 * softmax(2 * z)
    assert loss(mixture.data, [[1, 0]]).item() == np.inf
    with pytest.raises(FloatingPointError, match=f"{loss} got a probability of 0.*from_logits=True"):
        loss(mixture, [[1, 0]]).backward()


def test_probabilities_without_an_origin_are_used_directly():
    assert CrossEntropy()([[1.0, 1e-320]], [1]).item() == pytest.approx(-math.log(1e-320))
    assert compute_loss_and_gradient(lambda p: BCELoss()(p, [0, 1]), [0, 1]) == (0, [0.5, -0.5])


def test_values_match_the_formulas():
    prediction, target = [0.5, 0.25, 0.9], [1, 0, 1]
    assert MSELoss()(prediction, target).item() == pytest.approx((0.25 + 0.0625 + 0.01) / 3)
    assert MAELoss()(prediction, target).item() == pytest.approx(0.85 / 3)
    assert HuberLoss(0.3)(prediction, target).item() == pytest.approx((0.105 + 0.03125 + 0.005) / 3)
    assert BCELoss()(prediction, target).item() == pytest.approx(-math.log(0.5 * 0.75 * 0.9) / 3)
    smoothed = CrossEntropy(label_smoothing=0.2)([[0.25, 0.75]], [1])
    assert smoothed.item() == pytest.approx(-0.1 * math.log(0.25) - 0.9 * math.log(0.75))


@pytest.mark.parametrize("loss", [*ELEMENTWISE, BCELoss(class_weight=[1, 3], label_smoothing=0.1)], ids=repr)
def test_gradients_of_predictions_targets_and_weights(loss, rng):
    assert gradcheck(loss, *rng.uniform(0.1, 0.9, (2, 4, 2)), rng.uniform(0.5, 2, 4))


def test_gradients_of_cross_entropy_and_of_bce_on_a_softmax(rng):
    loss = CrossEntropy(class_weight=[1, 2, 3], label_smoothing=0.1)
    assert gradcheck(lambda z, t: loss(softmax(z), softmax(t), [1, 2]), *rng.normal(size=(2, 2, 3)))
    assert gradcheck(lambda z: BCELoss()(softmax(z), [[0, 1, 0], [1, 0, 1]]), [[1, 1, 0], [0.2, -1, 2]])


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((4, 3), 1), ((3, 4), 0), ((2, 3, 4), 1), ((3,), 0)])
def test_class_indices_have_the_hand_derived_gradient_and_hessian(shape, axis, from_logits, rng):
    logits = 3 * rng.normal(size=shape)
    labels = rng.integers(3, size=shape[:axis] + shape[axis + 1 :])
    loss = CrossEntropy(from_logits=from_logits, axis=axis)

    def cost(z):
        return loss(z if from_logits else softmax(z, axis), labels)

    p = np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)
    y, direction = np.moveaxis(np.eye(3)[labels], -1, axis), rng.normal(size=shape)
    assert cost(Tensor(logits)).item() == pytest.approx(-(y * np.log(p)).sum() / labels.size)
    np.testing.assert_allclose(grad(cost)(logits), (p - y) / labels.size, atol=1e-14)
    curvature = grad(lambda z: (grad(cost)(z) * direction).sum())(logits)
    expected = p * (direction - (p * direction).sum(axis, keepdims=True)) / labels.size
    np.testing.assert_allclose(curvature, expected, atol=1e-14)


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((4, 3), 1), ((3, 4), 0), ((2, 3, 4), 1), ((2, 4, 3), 2)])
def test_class_indices_take_a_weight_for_each_label(shape, axis, from_logits, rng):
    logits, indices = rng.normal(size=shape), shape[:axis] + shape[axis + 1 :]
    labels, weights = rng.integers(3, size=indices), rng.uniform(size=indices)
    cost = CrossEntropy(from_logits=from_logits, axis=axis)(
        logits if from_logits else softmax(logits, axis), labels, weights
    )
    picked = np.take_along_axis(logits, np.expand_dims(labels, axis), axis).squeeze(axis)
    assert cost.item() == pytest.approx(
        np.average(np.log(np.exp(logits).sum(axis)) - picked, weights=weights)
    )


def test_a_vector_of_targets_fits_a_column_of_predictions():
    assert MSELoss()([[1], [2], [3]], [1, 2, 3]).item() == 0
    assert MSELoss()([1, 2, 3], [[1], [2], [3]]).item() == 0


@pytest.mark.parametrize("loss", ELEMENTWISE, ids=repr)
@pytest.mark.parametrize(
    ("prediction", "target", "hint"),
    [
        ((3, 3), (3,), "one output for each"),
        ((3, 2), (3, 1), "one output for each"),
        ((3, 1), (), "one output for each"),
        ((3, 1), (1,), "one output for each"),
        ((3, 1), (1, 3), r"\.T"),
        ((1, 3), (3,), r"target\[None\]"),
        ((3, 5, 1), (3,), "last=True"),
    ],
)
def test_targets_are_never_broadcast(loss, prediction, target, hint):
    with pytest.raises(ValueError, match=f"{loss}: got a prediction of shape .*{hint}"):
        loss(np.zeros(prediction), np.zeros(target))


@pytest.mark.parametrize("loss", [*ELEMENTWISE, CrossEntropy()], ids=repr)
def test_a_sample_weight_equals_repeating_the_row(loss, rng):
    prediction, target = rng.dirichlet([1, 1, 1], (2, 3))
    repeated = loss(prediction[[0, 0, 2]], target[[0, 0, 2]]).item()
    for weights in ([2, 0, 1], [[2], [0], [1]], pd.Series([0.5, 0, 0.25])):
        assert loss(prediction, target, weights).item() == pytest.approx(repeated)
    assert loss(prediction, target, [0, 0, 0]).item() == 0


def test_a_class_weight_equals_repeating_the_class(rng):
    p, labels, rows = rng.dirichlet([1, 1], 3), np.array([0, 1, 1]), [0, 0, 0, 1, 2]
    expected = CrossEntropy()(p[rows], labels[rows]).item()
    assert CrossEntropy(class_weight=[3, 1])(p, labels).item() == pytest.approx(expected)
    assert CrossEntropy(class_weight=[3, 1])(p, onehot(labels, 2)).item() == pytest.approx(expected)
    assert BCELoss(class_weight=[3, 1])(p[:, 1], labels).item() == pytest.approx(expected)


def test_weights_for_each_step_mask_padding(rng):
    p, labels = rng.dirichlet([1, 1, 1], (2, 2)), np.array([[0, 1], [2, 0]])
    real = np.array([[True, True], [True, False]])
    assert CrossEntropy()(p, labels, real).item() == pytest.approx(
        CrossEntropy()(p[real], labels[real]).item()
    )


def test_samples_may_be_in_columns(rng):
    z, labels, weights = rng.normal(size=(4, 3)), np.array([0, 2, 1, 2]), [1, 2, 3, 4]
    expected = CrossEntropy(class_weight=[1, 2, 3])(softmax(z), labels, weights).item()
    loss = CrossEntropy(class_weight=[1, 2, 3], axis=0)
    for target in (labels, labels[None], onehot(labels, 3, axis=0)):
        assert loss(softmax(z.T, axis=0), target, weights).item() == pytest.approx(expected)
    p, yes = sigmoid(z[:, :1]), labels[:, None] > 0
    assert BCELoss()(p.T, yes.T, weights).item() == pytest.approx(BCELoss()(p, yes, weights).item())


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float64", "Int64", "category", "bool"])
def test_labels_may_be_a_pandas_column_of_any_numeric_type(dtype):
    loss = CrossEntropy()(np.float32([[0.5, 0.5], [0.2, 0.8]]), pd.Series([0, 1]).astype(dtype))
    assert loss.dtype == np.float32 and loss.item() == pytest.approx(-math.log(0.4) / 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CrossEntropy(from_logits=True)(softmax(THIRDS), [0, 1]), "Drop from_logits=True.*softmax"),
        (lambda: CrossEntropy(from_logits=True)(softmax(THIRDS)[:1], [0]), "Drop from_logits=True"),
        (lambda: BCELoss(from_logits=True)(sigmoid([0.0]), [0]), "Drop from_logits=True.*sigmoid"),
        (lambda: CrossEntropy()(softmax([[1.0], [2.0]]), [0, 0]), "one class.*sigmoid with BCELoss"),
        (lambda: CrossEntropy(from_logits=True)([[1.0]], [0]), "one class.*sigmoid with BCELoss"),
        (lambda: BCELoss()(softmax([[1.0], [2.0]]), [0, 1]), "one class.*sigmoid"),
        (lambda: CrossEntropy()(THIRDS, [0, 3]), "label 3 with 3 classes"),
        (lambda: CrossEntropy()(THIRDS, [0, -1]), "label -1 with 3 classes"),
        (lambda: CrossEntropy()(THIRDS, [0, 0.5]), "label 0.5"),
        (lambda: CrossEntropy()(THIRDS, [0, np.nan]), "label nan"),
        (lambda: BCELoss()([0.5], [3]), "targets from 0 to 1, got 3"),
        (lambda: BCELoss()([0.5], [-1]), "targets from 0 to 1, got -1"),
        (lambda: BCELoss()([1.5], [1]), "got 1.5.*sigmoid.*from_logits=True"),
        (lambda: CrossEntropy()([[-2.0, 3.0]], [1]), "got -2.0.*softmax.*from_logits=True"),
        (lambda: CrossEntropy()(sigmoid(THIRDS), [0, 1]), "sum to one.*softmax"),
        (lambda: CrossEntropy()(softmax(THIRDS, axis=0), [0, 1]), "sum to one along axis -1"),
        (lambda: CrossEntropy()(THIRDS, np.ones((2, 3))), "target rows that sum to one.*BCELoss"),
        (lambda: CrossEntropy()(THIRDS, [[2, -1, 0], [1, 0, 0]]), "got 2.0 in a row"),
        (lambda: CrossEntropy()(softmax(THIRDS.T, axis=0), [0, 1]), "axis=0"),
        (lambda: CrossEntropy(from_logits=True)(THIRDS.T, [0, 1]), "axis=0"),
        (lambda: CrossEntropy()(THIRDS, onehot([0, 1], 3).T), r"\.T"),
        (lambda: CrossEntropy()(softmax(np.ones((2, 5, 3))), [0, 1]), "last=True"),
        (lambda: CrossEntropy(class_weight=[1, 2])(THIRDS, [0, 1]), "3 class weights"),
        (lambda: CrossEntropy(class_weight=[1, -2]), "class weights must be finite, >= 0"),
        (lambda: CrossEntropy(class_weight=[1, np.inf]), "class weights must be finite"),
        (lambda: BCELoss(label_smoothing=2), "label_smoothing must be from 0 to 1"),
        (lambda: HuberLoss(0), "delta must be positive"),
        (lambda: MSELoss()([], []), "no samples"),
        (lambda: MSELoss()([1, 2], [1, 2], [1, 2, 3]), "one sample_weight for each sample"),
        (lambda: MSELoss()([1, 2], [1, 2], [1, -1]), "sample_weight -1"),
        (lambda: MSELoss()([1, 2], [1, 2], [1, np.inf]), "sample_weight inf"),
        (lambda: MSELoss()([1, 2], [1, 2], [1, np.nan]), "sample_weight nan"),
    ],
)
def test_errors_name_the_value_or_the_fix(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_text_labels_and_named_class_weights_are_explained():
    with pytest.raises(TypeError, match=r"'cat'.*onehot"):
        CrossEntropy()(THIRDS, ["cat", "dog"])
    with pytest.raises(TypeError, match="as a list"):
        CrossEntropy(class_weight="balanced")


@pytest.mark.parametrize("kind", [MSELoss, HuberLoss, CrossEntropy])
def test_a_loss_class_called_as_a_function_is_explained(kind):
    with pytest.raises(TypeError, match=rf"{kind.__name__}\(\)\(prediction, target\)"):
        kind(softmax(THIRDS), THIRDS)


def test_a_loss_ignores_no_argument():
    for call in (
        lambda: MSELoss("sum"),
        lambda: MAELoss(size_average=False),
        lambda: MSELoss(THIRDS, THIRDS),
    ):
        with pytest.raises(TypeError, match=r"argument|is a class"):
            call()


def test_a_loss_survives_pickling():
    loss = CrossEntropy(class_weight=[1, 2], label_smoothing=0.1, axis=0)
    assert pickle.loads(pickle.dumps(loss))([0.2, 0.8], 1).item() == loss([0.2, 0.8], 1).item()


def test_penalties_count_a_shared_weight_once():
    w, b = Tensor([1.0, -2.0, 0.0], requires_grad=True), Tensor(3.0, requires_grad=True)
    assert l2_penalty([w, b, w]).item() == 14
    assert l2_penalty(w).item() == 5
    l1_penalty(p for p in (w, b, w)).backward()
    assert w.grad.tolist() == [1, -1, 0]


@pytest.mark.parametrize("params", [[], Dense(1, 1), Sequential(Dense(1, 1)), [np.ones(2)]])
def test_a_penalty_needs_tensors(params):
    with pytest.raises(TypeError, match=r"model.parameters\(\)"):
        l2_penalty(params)


@pytest.mark.parametrize(
    ("layers", "loss"),
    [
        ([softmax, softmax], CrossEntropy()),
        ([sigmoid, softmax], CrossEntropy()),
        ([sigmoid, Flatten(), softmax, Flatten()], CrossEntropy()),
        ([softmax, log_softmax], CrossEntropy(from_logits=True)),
        ([sigmoid, sigmoid], BCELoss()),
        ([softmax, sigmoid], BCELoss()),
    ],
)
def test_probabilities_with_a_second_sigmoid_or_softmax_are_rejected(layers, loss, backend):
    model = Sequential(Dense(3, 3), *layers)
    with pytest.raises(ValueError, match=f"drop the {layers[0].__name__} that comes first"):
        train(model, loss, (THIRDS, np.eye(2, 3)), SGD(model.parameters()), backend=backend)


def test_a_softmax_of_scaled_probabilities_or_of_logarithms_is_valid():
    z = np.array([[0.0, 2.0]])
    assert CrossEntropy()(softmax(log_softmax(z)), [0]).item() == pytest.approx(math.log1p(math.exp(2)))
    assert CrossEntropy()(softmax(2 * sigmoid(1000 * z)), [0]).item() == pytest.approx(math.log1p(math.e))


@pytest.mark.parametrize(
    "output", [lambda t: t, Tensor.detach, Tensor.numpy], ids=["graph", "constant", "array"]
)
@pytest.mark.parametrize(
    ("loss", "activation", "labels"),
    [
        (BCELoss(), sigmoid, [[0, 1], [1, 1]]),
        (BCELoss(), sigmoid, [[1.0, 1.0], [1.0, 1.0]]),
        (BCELoss(), lambda z: sigmoid(z[:, :1]), [False, True]),
        (BCELoss(from_logits=True), lambda z: z, [[0, 1], [1, 1]]),
        (CrossEntropy(), softmax, [[0, 1], [1, 0]]),
        (CrossEntropy(), softmax, [0, 1]),
        (CrossEntropy(from_logits=True), lambda z: z, [0, 1]),
    ],
)
def test_swapped_prediction_and_labels_are_rejected(loss, activation, labels, output):
    prediction = output(activation(Tensor([[0.5, -1.5], [2.5, 0.25]], requires_grad=True)))
    assert 0 < loss(prediction, labels).item() < 3
    with pytest.raises(ValueError, match=r"The order is loss\(prediction, target\)"):
        loss(labels, prediction)


def test_swapped_prediction_and_soft_targets_are_rejected():
    z, pixels = Tensor([0.0, 0.0], requires_grad=True), [0.25, 0.5]
    with pytest.raises(ValueError, match="The order is"):
        BCELoss()(pixels, sigmoid(z))
    for cost in (BCELoss()(sigmoid(z), sigmoid(z + 1)), BCELoss(from_logits=True)(z.data, pixels)):
        assert cost.item() == pytest.approx(math.log(2))
