"""Every function takes NumPy's arguments, by position or by name, and other libraries' idioms get a hint."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

from tinygrad_nn import Tensor
from tinygrad_nn.autograd.numpy_dispatch import IMPLEMENTATIONS

X = np.array([[4.0, 1.0, 0.5], [1.5, 3.0, -1.0], [0.2, -0.7, 5.0]])

# The arguments that have no default, for the functions that need more than one matrix.
REQUIRED = {
    "full_like tile repeat roll take expand_dims quantile matrix_power": lambda x: (x, 1),
    "split array_split hsplit vsplit pad": lambda x: (x, 3),
    "dsplit": lambda x: (x[None], 3),
    "reshape": lambda x: (x, (9,)),
    "broadcast_to": lambda x: (x, (2, 3, 3)),
    "swapaxes moveaxis": lambda x: (x, 0, 1),
    "concatenate stack hstack vstack dstack column_stack": lambda x: ([x, X],),
    "append dot inner outer tensordot kron cross solve lstsq linspace vecdot": lambda x: (x, X),
    "isclose allclose": lambda x: (x, X),
    "take_along_axis": lambda x: (x, np.array([[1]]), -1),
    "searchsorted": lambda x: (np.sort(x[0]), x),
    "bincount": lambda x: (x[0] > 1,),
    "convolve": lambda x: (x[0], x[1]),
    "interp": lambda x: (x, [0, 1, 2], x[0]),
    "select": lambda x: ([X > 1], [x]),
    "astype": lambda x: (x, np.float32),
}
ARGUMENTS = {name: make for names, make in REQUIRED.items() for name in names.split()}


def assert_same(actual, expected):
    if isinstance(expected, tuple | list):
        assert type(actual) is type(expected)
        for part, expected_part in zip(actual, expected, strict=True):
            assert_same(part, expected_part)
    else:
        assert isinstance(actual, Tensor | int)
        assert_allclose(getattr(actual, "data", actual), expected, rtol=1e-6, atol=1e-14, strict=True)


@pytest.mark.parametrize(
    "function",
    [f for f in IMPLEMENTATIONS if not isinstance(f, np.ufunc) and f.__name__ not in ("getitem", "where")],
    ids=lambda function: function.__name__,
)
@pytest.mark.parametrize("by_name", [False, True])
def test_every_default_may_be_passed_explicitly(function, by_name):
    signature = inspect.signature(function)

    def call(x):
        required = (
            ("ij->j", x) if function is np.einsum else ARGUMENTS.get(function.__name__, lambda x: [x])(x)
        )
        bound = signature.bind(*required)
        bound.apply_defaults()
        args, kwargs = list(bound.args), bound.kwargs
        for parameter in reversed(signature.parameters.values()):
            if by_name and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                kwargs[parameter.name] = args.pop()
        return function(*args, **kwargs)

    assert_same(call(Tensor(X, requires_grad=True)), call(X))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.atleast_2d(x[0], x[0, 0], x),
        lambda x: np.atleast_1d(x[0, 0], x),
        lambda x: np.atleast_3d(x, x[0]),
        lambda x: np.vstack([x, x], dtype=np.float32),
        lambda x: np.stack([x, x], 1, dtype=int, casting="unsafe"),
        lambda x: np.concatenate([x, x], 1, None),
        lambda x: np.clip(x, min=1),
        lambda x: x.clip(0, max=2),
        lambda x: x.clip(min=0),
        lambda x: np.sum(x, 0, np.float32, None, True),
        lambda x: np.sum(x, dtype=np.int8, where=True),
        lambda x: x.sum(0, np.float32) + x.sum(dtype=None, out=None),
        lambda x: x.mean(0, np.float32),
        lambda x: x.max(1, None, True),
        lambda x: x.std(0, None, None, 1),
        lambda x: np.var(x, correction=1),
        lambda x: x.prod(dtype=np.float32),
        lambda x: x.cumprod(1, np.float32) + x.cumsum(0, dtype=np.int32),
        lambda x: x.trace(dtype=np.float32) + x.diagonal() + x.mT,
        lambda x: np.diff(x, prepend=0, append=x[:, :2]),
        lambda x: np.roll(x, (1, -1), axis=(0, 1)),
        lambda x: np.roll(x, (1, 3)),
        lambda x: np.zeros_like(x, shape=2),
        lambda x: np.pad(x, 1, "reflect", reflect_type="even"),
        lambda x: np.exp(x, dtype=None, out=None, where=True, casting="same_kind"),
        lambda x: special.erf(x, dtype=None),
        lambda x: x.reshape(9, 1, order="C").astype(np.float32, copy=False).copy("C").flatten("C"),
        lambda x: np.linspace(x[0], 7, 4, retstep=True, dtype=int),
        lambda x: np.einsum("ij->j", x, dtype=None, order="K", casting="safe"),
    ],
)
def test_numpys_options(call):
    assert_same(call(Tensor(X, requires_grad=True)), call(X))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: np.clip(x, 0, 1, min=3), ValueError),
        (lambda x: np.var(x, ddof=1, correction=1), ValueError),
        (lambda x: np.vstack([x, x], dtype=int), TypeError),
        (lambda x: x.mean(axes=0), TypeError),
        (lambda x: x.mean(0, axis=0), TypeError),
        (lambda x: np.average(x, weights=X - X), ZeroDivisionError),
        (lambda x: np.select([x], [x]), TypeError),
        (lambda x: np.dsplit(x, 3), ValueError),
        (lambda x: np.fliplr(x[0]), ValueError),
        (lambda x: np.diag(x[None]), ValueError),
        (lambda x: np.convolve(x, x), ValueError),
        (lambda x: np.convolve(x[0], x[0], "wrap"), ValueError),
        (lambda x: np.cross(x[0, :1], x[1]), ValueError),
        (lambda x: np.einsum(x, [0, 52]), ValueError),
    ],
)
def test_numpys_errors(call, error):
    for x in (X, Tensor(X, requires_grad=True)):
        with pytest.raises(error):
            call(x)


@pytest.mark.parametrize(
    ("call", "error", "hint"),
    [
        (lambda t: t.sum(dim=0), TypeError, "axis= for dim="),
        (lambda t: t.sum(1, keepdim=True), TypeError, "keepdims= for keepdim="),
        (lambda t: t.mean(dim=0), TypeError, "axis= for dim="),
        (lambda t: t.argmax(dim=1), TypeError, "axis= for dim="),
        (lambda t: t.squeeze(dim=0), TypeError, "axis= for dim="),
        (lambda t: t.max(1, keepdim=True), TypeError, "keepdims= for keepdim="),
        (lambda t: t.std(unbiased=False), TypeError, "ddof"),
        (lambda t: t.flatten(1), TypeError, r"reshape\(len\(t\), -1\)"),
        (lambda t: t.flatten(start_dim=1), TypeError, r"reshape\(len\(t\), -1\)"),
        (lambda t: t[None].transpose(1, 2), ValueError, "swapaxes"),
        (lambda t: t.view(-1), AttributeError, "reshape"),
        (lambda t: t.unsqueeze(0), AttributeError, "expand_dims"),
        (lambda t: t.permute(1, 0), AttributeError, "transpose"),
        (lambda t: t.exp(), AttributeError, r"np\.exp\(t\)"),
        (lambda t: t.softmax(1), AttributeError, "softmax from tinygrad_nn"),
        (lambda t: t.to("cpu"), AttributeError, "astype"),
        (special.logsumexp, TypeError, "Import logsumexp from tinygrad_nn"),
        (special.softmax, TypeError, "Import softmax from tinygrad_nn"),
        (linalg.inv, TypeError, r"Use np\.linalg\.inv"),
        (linalg.expm, TypeError, r"scipy\.linalg\.expm has no derivative rule"),
        (stats.norm.logpdf, TypeError, "SciPy has no derivative rule"),
        (special.i0, TypeError, r"scipy\.special\.i0 has no derivative rule"),
    ],
)
def test_other_libraries_idioms_get_a_migration_hint(call, error, hint):
    with pytest.raises(error, match=hint):
        call(Tensor(X, requires_grad=True))


def test_migration_hints_are_not_attributes():
    t = Tensor(X)
    assert not hasattr(t, "view") and "view" not in dir(t) and "reshape" in dir(t)
    assert not hasattr(Tensor, "__getattr__")


def test_scipy_is_not_imported():
    program = (
        "import sys, numpy as np, tinygrad_nn as nn\n"
        "nn.grad(lambda a: np.linalg.det(np.sort(a)))(np.eye(2)); np.cbrt(nn.Tensor(1.0))\n"
        "assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
