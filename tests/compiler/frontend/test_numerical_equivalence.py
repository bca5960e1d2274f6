"""Where the traced run and the eager run can diverge: rounding, small integers and labels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_nn as nn
from tests.compiler.backend import random_cases
from tests.compiler.frontend.profiling import profile_calls
from tinygrad_nn import Tensor, jit


@pytest.mark.parametrize("seed", [2029, 2096, 3068])
def test_random_cases_whose_gradient_is_pure_rounding_error(seed):
    random_cases.check(seed)


def test_adam_may_amplify_rounding_error_in_a_bias_before_batch_norm():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 4)), rng.normal(size=(300, 1))
    losses = {}
    for backend in ("numpy", "native"):
        first = nn.Dense(4, 16, lambda x: np.clip(x, -9, 9), rng=0)
        model = nn.Sequential(first, nn.BatchNorm(16), nn.Dense(16, 1, rng=1))
        optimizer = nn.Adam(model.parameters(), lr=0.01)
        losses[backend] = nn.train(model, nn.MSELoss(), (X, y), optimizer, epochs=3, backend=backend).loss
    assert_allclose(losses["native"], losses["numpy"], rtol=1e-4)


def test_a_type_test_beside_a_cancelling_sum_is_rejected():
    def f(x):
        return (x - x.mean()).sum() + 1e-10 * isinstance(x, np.ndarray)

    with pytest.raises(RuntimeError, match="tests the type"):
        jit(f, backend="native")(np.linspace(0, 1, 50))


SMALL_INTEGER_FUNCTIONS = {
    "clip above": lambda x, k: np.clip(x, 0, 300),
    "clip below": lambda x, k: x.clip(-300, 120),
    "clip at an argument": lambda x, k: np.clip(x, 0, k),
    "where": lambda x, k: np.where(x > 0, x, np.uint8(2)) + np.select([x > 0], [x], k % 100),
    "append": lambda x, k: np.append(x, 2),
    "square of a mask": lambda x, k: (x > 50) ** 2 * 100,
    "dot": lambda x, k: np.dot(x, 3),
    "diff": lambda x, k: np.diff(x, prepend=0),
    "fmax": lambda x, k: np.fmax(x, k % 100),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", SMALL_INTEGER_FUNCTIONS)
@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.filterwarnings("ignore:np.append converted:FutureWarning")  # NumPy 2.6 warns of its own rule
def test_small_integers_wrap_around_as_in_python(name, dtype):
    def f(x, k):
        return SMALL_INTEGER_FUNCTIONS[name](x, k) * 7 / 2

    compiled = jit(f)
    compiled.expected_call_count = 10**6  # so that it compiles at once if it can, on values that do not wrap
    for values, k in (([1, 2, 3], 5), ([1, 2, 3], 5), ([100, 127, 3], 5), ([100, 127, 3], 300)):
        x = np.array(values, dtype)
        assert_array_equal(compiled(x, k), f(x, k), strict=True)


def test_small_integers_compile_where_the_dtype_is_numpys():
    x = np.array([0, 100, 255], np.uint8)
    assert jit(lambda x: np.clip(x, 1, 200) * 2, backend="native")(x).tolist() == [2, 200, 144]
    with pytest.raises(RuntimeError, match=r"NumPy gives uint8 here.*astype"):
        jit(lambda x: np.clip(x, 1, 300), backend="native")(x)


SCORES = np.array([[0.1, 0.7, 0.2], [0.8, 0.1, 0.1], [0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])
LABELS, PROBABILITIES = np.array([1, 0, 2, 2]), np.array([0.9, 0.5, 0.51, 0.1])


@pytest.mark.parametrize("make_array", [np.array, Tensor])
@pytest.mark.parametrize(
    ("scores", "labels", "axis"),
    [
        (SCORES, LABELS, -1),
        (SCORES, LABELS[:, None] * 1.0, -1),
        (SCORES, LABELS.astype(np.uint8), -1),
        (SCORES.T, np.eye(3, dtype=bool)[LABELS].T, 0),
        (PROBABILITIES, np.array([True, False, False, False]), -1),
        (PROBABILITIES[:, None], np.array([[1], [0], [0], [0]]), -1),
        (np.array([1, 0, 2, 0]), LABELS, -1),
    ],
)
def test_accuracy_compiles(scores, labels, axis, make_array):
    compiled = jit(lambda scores, labels: nn.accuracy(scores, labels, axis), backend="native")
    assert compiled(make_array(scores), make_array(labels)) == 0.75
    other = np.roll(labels, 1, axis=1 if axis == 0 else 0)
    result = compiled(make_array(scores), make_array(other))
    assert (type(result), compiled.backend) == (float, "native")
    assert result == nn.accuracy(scores, other, axis) != 0.75


@pytest.mark.parametrize(
    ("valid", "invalid", "message"),
    [
        ((SCORES, LABELS), (SCORES, LABELS + 1), "label 3 is not a class"),
        ((SCORES, LABELS * 1.0), (SCORES, LABELS / 2), "label 0.5 is not a class"),
        ((SCORES, LABELS), (np.where(SCORES == 0.8, np.nan, SCORES), LABELS), "NaN in row 1"),
        ((SCORES, np.eye(3)[LABELS]), (SCORES, np.ones((4, 3))), "one class per row"),
        ((PROBABILITIES, LABELS % 2), (PROBABILITIES * 3, LABELS % 2), "Apply sigmoid"),
    ],
)
def test_compiled_accuracy_raises_the_ordinary_errors(valid, invalid, message):
    compiled = jit(lambda scores, labels: nn.accuracy(scores, labels), backend="native")
    compiled(*valid)
    with pytest.raises(ValueError, match=message):
        compiled(*invalid)


def test_compiled_accuracy_accepts_integer_valued_float_labels():
    compiled = jit(lambda scores, labels: nn.accuracy(scores, labels), backend="native")
    compiled(PROBABILITIES, LABELS % 2)
    assert compiled(np.array([1.0, 0.0, 2.0, 7.0]), LABELS) == 0.75


def test_a_tensor_of_a_tensor_compiles():
    w = Tensor(3.0, requires_grad=True)

    @jit(backend="native")
    def compute_gradient(t):
        x = Tensor(t, requires_grad=True, dtype=np.float32)
        with nn.no_grad():
            scale = Tensor(w)
        (scale * x * x).sum().backward()
        return x.grad

    for values, w.data in (([1, 2], 3.0), ([4, 5], 0.5)):
        assert_array_equal(
            compute_gradient(Tensor(values)), np.float32(2 * w.data * np.array(values)), strict=True
        )
        assert compute_gradient.backend == "native"
    with pytest.raises(TypeError, match="would cut the graph"):
        jit(lambda t: Tensor(t * w), backend="native")(Tensor([1.0]))
    assert_array_equal(nn.vmap(lambda row: Tensor(row) * 2)(Tensor(SCORES)), 2 * SCORES)


@pytest.mark.parametrize("writer", ["assignment", "in place", "compiled code"])
def test_packed_data_is_updated_when_its_tensor_changes(writer):
    rng = np.random.default_rng(0)
    data, w = Tensor(rng.normal(size=(40, 3))), Tensor(rng.normal(size=(3, 2)))
    cost = jit(lambda scale: np.tanh(np.sin(data) @ w * scale).sum(), backend="native")

    def double():
        data.data = 2 * data.data

    compiled_double = jit(double, backend="native")
    for call in range(24):
        if call % 6 == 5 and writer == "in place":
            data.data[0] += 1
        elif call % 6 == 5:
            for _ in range(2):  # so that compiled code leaves the value in the same half of its double buffer
                (double if writer == "assignment" else compiled_double)()
        actual = cost(0.5).item()
        if call % 3 == 2:
            assert actual == pytest.approx(np.tanh(np.sin(data.numpy()) @ w.numpy() * 0.5).sum(), rel=1e-12)
    assert "only in the first step" in cost.explain()


def test_a_call_during_a_data_access_does_not_hide_the_write():
    """Another thread may complete a call at any point of `.data`. Here one runs at each function entry."""
    data, x = Tensor(np.zeros((20, 3))), np.ones(3)
    total = jit(lambda x: (data @ x).sum(), backend="native")
    total(x)
    with profile_calls(lambda frame: total(x)):
        array = data.data
    array[:] = 1
    assert total(x).item() == 60


def test_a_long_float32_mean_compiles():
    x = np.full((300_000, 2), 0.7, np.float32)
    centred = jit(lambda x: (Tensor(x) - Tensor(x).mean(axis=0))[:3], backend="native")
    np.testing.assert_allclose(centred(x).data, 0, atol=1e-6)


def test_a_custom_optimizer_is_monitored_to_the_end_of_the_traced_step():
    class TypeTestingOptimizer(nn.Optimizer):
        def update(self, param, grad, state):
            if param.ndim == 1 and isinstance(grad, np.ndarray):  # the bias, which comes last
                return param - self.lr * grad, state
            return param - self.lr * grad, state

    model, x = nn.Dense(2, 1, lambda z: z * z), np.ones((4, 2))
    with pytest.raises(RuntimeError, match="tests the type"):
        nn.train(
            model,
            nn.MSELoss(),
            (x, x[:, :1]),
            TypeTestingOptimizer(model.parameters(), 0.1),
            backend="native",
        )
