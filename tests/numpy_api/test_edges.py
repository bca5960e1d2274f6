"""Calls at the edge of what NumPy allows give its result, and calls beyond it are errors."""

import numpy as np
import pytest

from tinygrad_nn import Tensor

X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[[]],
        lambda x: x[[], []],
        lambda x: x[False],
        lambda x: x[np.uint8([1]), np.int8(-1)],
        lambda x: x[:0][:, [2]],
        lambda x: x[5:, -9::-1],
        lambda x: x[x > 2],
        lambda x: x[x.argmax(axis=0)],
        lambda x: x[(0, 1), (2, 0)],
        lambda x: np.where(x > 2)[1] * x[1],
        lambda x: x[:0].sum(axis=0),
        lambda x: x[:0].prod(axis=0),
        lambda x: x[:0].max(axis=1),
        lambda x: x[:0].std(axis=1),
        lambda x: x[:, :0] @ x[:, :0].T,
        lambda x: np.linalg.norm(x[:0]),
        lambda x: np.pad(x[0, 1], 1),
        lambda x: np.tensordot(x, x, np.int64(2)),
        lambda x: (x > 2).sum(),
        lambda x: (x > 2).mean(),
        lambda x: (x > 2).std(),
        lambda x: (x * 25).astype(np.int8).sum(),
        lambda x: (x * 25).astype(np.uint8).cumsum(),
        lambda x: (x * 10_000).astype(np.float16).mean(),
        lambda x: np.einsum("ij,k->k", X > 0, x[1]),
        lambda x: np.einsum("ij,k->k", np.int8([[100, 100]]), x[1]),
        lambda x: np.hypot([3, 4, 5], x),
        lambda x: np.logaddexp(np.uint8([1]), x.astype(np.int64)),
        lambda x: np.logaddexp(x - np.inf, [-np.inf, 0, np.inf]),
        lambda x: np.hypot(x, [np.inf, 0, np.nan]),
        lambda x: np.isnan(x + np.array([np.nan, np.inf, 0])),
        lambda x: np.isinf(x + np.array([np.nan, -np.inf, 0])),
        lambda x: np.isfinite(x + np.array([np.nan, -np.inf, 0])),
        lambda x: np.clip(x, max=2),
        lambda x: np.concatenate([x.astype(np.float32), X.astype(int), x > 2]),
    ],
)
def test_result_matches_numpy(call):
    actual = call(Tensor(X, requires_grad=True)).data
    np.testing.assert_allclose(actual, call(X), rtol=1e-15, strict=True)


@pytest.mark.parametrize(
    ("call", "error_type"),
    [
        (lambda x: x[2], IndexError),
        (lambda x: x[[0, 2]], IndexError),
        (lambda x: x[[0], [3]], IndexError),
        (lambda x: x[[1], [-4]], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x[..., [0], ...], IndexError),
        (lambda x: x[[0.5]], IndexError),
        (lambda x: x[[True]], IndexError),
        (lambda x: x[::0], ValueError),
        (lambda x: x.reshape(4), ValueError),
        (lambda x: x.sum(axis=2), ValueError),
        (lambda x: x.sum(axis=(0, 0)), ValueError),
        (lambda x: x[:0].max(), ValueError),
        (lambda x: x + x.T, ValueError),
        (lambda x: x @ x, ValueError),
        (lambda x: x @ x[:1], ValueError),
        (lambda x: x @ 2, ValueError),
        (lambda x: np.dot(x, x), ValueError),
        (lambda x: np.einsum("ij,ij", x, x.T), ValueError),
        (lambda x: np.einsum("ii", x[:1]), ValueError),
        (lambda x: np.einsum("ij->k", x), ValueError),
        (lambda x: np.concatenate([x, x[:, :1]]), ValueError),
        (lambda x: np.stack([x, x[:1]]), ValueError),
        (lambda x: np.split(x, 2, axis=1), ValueError),
        (lambda x: np.pad(x, -1), ValueError),
        (lambda x: np.diff(x, -1), ValueError),
    ],
)
def test_error_type_matches_numpy(call, error_type):
    for x in (X, Tensor(X, requires_grad=True)):
        with pytest.raises(error_type):
            call(x)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: np.sum(x, where=X > 0), "sum"),
        (lambda x: np.pad(x, 1, "mean"), "pad"),
        (lambda x: np.linalg.norm(x, 3), "norm"),
        (lambda x: x.astype(complex), "complex"),
    ],
)
def test_unsupported_option_raises(call, name):
    with pytest.raises(TypeError, match=name):
        call(Tensor(X, requires_grad=True))
