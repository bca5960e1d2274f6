"""The vector polynomials against NumPy and SciPy, over every exponent."""

from functools import partial

import numpy as np
import pytest
from scipy import special

from tests.compiler.backend.helpers import run_compiled, train_with_backend
from tinygrad_nn import SGD, Tensor, grad, sigmoid

NAMES = ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "sinh", "cosh", "arctan", "arcsinh")
FUNCTIONS = {name: getattr(np, name) for name in NAMES}


def evaluate_in_step(function, x):
    """Run `function` as part of a step, and read its result from a tensor that the step assigns."""
    w, result = Tensor(1.0, requires_grad=True), Tensor(np.zeros_like(x))

    def cost(x):
        y = function(x)
        # State stores flush subnormals to zero, so small results are scaled up first.
        result.data = np.where(abs(y) < 1e-30, y * 2.0**60, y)
        small.data = abs(y) < 1e-30
        return w * w

    small, source = Tensor(np.zeros(x.shape, bool)), Tensor(x)
    train_with_backend("native", lambda _: cost(source), None, (np.ones(1),), SGD([w]))
    return np.where(small.data, result.data * x.dtype.type(2.0**-60), result.data)


def make_inputs(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    bits = np.frombuffer(rng.bytes(40_000 * info.bits // 8), dtype)
    edges = [0, np.inf, np.nan, 1, info.tiny, info.smallest_subnormal, info.max, np.log(info.max), 2.0**20]
    near = [rng.uniform(-scale, scale, 20_000) for scale in (0.01, 1, 10, 110, 760, 2e6)]
    quarter_turns = np.pi / 2 * np.concatenate([np.arange(2000), rng.integers(0, 600_000, 20_000)])
    with np.errstate(all="ignore"):
        return np.concatenate([bits, edges, np.negative(edges), *near, 1 + near[0], quarter_turns]).astype(
            dtype
        )


def check_accuracy(name, dtype):
    x = make_inputs(dtype)
    with np.errstate(all="ignore"):
        if name == "sigmoid":
            wide = x.astype(np.longdouble)
            expected = (np.exp(np.minimum(wide, 0)) / (1 + np.exp(-abs(wide)))).astype(dtype)
        else:
            expected = FUNCTIONS[name](x.astype(np.float64)).astype(dtype)
        actual = evaluate_in_step(FUNCTIONS.get(name, sigmoid), x)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        ulps = abs(actual[finite] - expected[finite]) / np.spacing(
            np.minimum(abs(expected[finite]), np.finfo(dtype).max / 2)
        )
    assert ulps.max() <= 4
    return ulps.max()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [*FUNCTIONS, "sigmoid"])
class TestWithinFourUlp:
    def test_on_this_cpu(self, name, dtype):
        check_accuracy(name, dtype)

    def test_on_other_cpus(self, name, dtype, other_cpu):
        check_accuracy(name, dtype)


def evaluate_gamma_functions(x):
    """log |Γ|, ψ and ψ₁, from native code."""

    def evaluate(x):
        trigamma = grad(lambda x: special.digamma(x).sum(), check_finite=False)
        return special.gammaln(Tensor(x)), special.digamma(Tensor(x)), trigamma(x)

    return [result.data for result in run_compiled(evaluate, x)]


def compute_digamma(x):
    """SciPy's is inaccurate near the poles, but the reflection formula with an exact offset is not."""
    reflected = special.digamma(1 - x) - np.pi / np.tan(np.pi * (x - np.rint(x)))
    return np.where((x < 0) & (x != np.rint(x)), reflected, special.digamma(x))


def check_gamma_functions(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    magnitudes = np.exp(rng.uniform(np.log(info.tiny), np.log(info.max), 5000))
    edges = [0, -0.0, 1, 2, -1, -2, -1e30, np.inf, -np.inf, np.nan, info.max]
    near_poles = rng.integers(-20, 1, 1000) + rng.choice([-1, 1], 1000) * 10 ** rng.uniform(-12, -1, 1000)
    x = np.concatenate([edges, magnitudes, near_poles, rng.uniform(-12, 12, 20_000)]).astype(dtype)
    wide = x.astype(np.float64)
    functions = (special.gammaln, compute_digamma, partial(special.polygamma, 1))
    with np.errstate(all="ignore"):
        for actual, function in zip(evaluate_gamma_functions(x), functions, strict=True):
            expected = function(wide).astype(dtype)
            is_finite = np.isfinite(expected)
            np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite], strict=True)
            # For x < 0, the reflection formula subtracts the value at 1 - x.
            # Near the zeros of log Γ, SciPy's error is absolute, so another test covers them.
            scale = 1 + abs(expected) + np.where(x < 0, abs(function(1 + abs(wide))), 0)
            assert np.all((abs(actual - expected) <= 8 * info.eps * scale)[is_finite])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
class TestGammaFunctions:
    def test_on_this_cpu(self, dtype):
        check_gamma_functions(dtype)

    def test_on_other_cpus(self, dtype, other_cpu):
        check_gamma_functions(dtype)

    def test_relative_error_near_the_positive_zeros(self, dtype):
        eps = np.finfo(dtype).eps
        offsets = (np.array([[-1], [1]]) * np.logspace(np.log10(eps), -2, 40)).ravel()
        digamma_zero, remainder = 1.4616321449683622, 9.549995429965697e-17
        for order, zero in ((0, 1), (0, 2), (1, digamma_zero)):
            x = (zero + offsets).astype(dtype)
            distance = x.astype(np.float64) - zero - order * remainder
            expected = sum(
                special.polygamma(order + k - 1, zero) / special.factorial(k) * distance**k
                for k in range(12, 0, -1)
            )
            np.testing.assert_allclose(evaluate_gamma_functions(x)[order], expected, 8 * eps)
