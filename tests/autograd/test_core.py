"""The core is small, suffices for a first network, and sets `.grad` on every live tensor."""

import ast
import gc
import graphlib
import inspect
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tinygrad_nn
from tests import hand_derived
from tinygrad_nn import BCELoss, CrossEntropy, Tensor, sigmoid, softmax
from tinygrad_nn.autograd import core

PACKAGE = Path(tinygrad_nn.__file__).parent


def test_a_first_pass_runs_through_few_files():
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(Path(frame.f_code.co_filename)))
    try:
        x = Tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
        ((x * x + x) @ x.T).sum().backward()
    finally:
        sys.setprofile(None)
    package_files = [file for file in files if file.is_relative_to(PACKAGE)]
    assert len(package_files) <= 4
    assert sum(len(file.read_text(encoding="utf-8").splitlines()) for file in package_files) <= 750
    assert x.grad.tolist() == [[26, 56], [42, 80]]


def test_getsource_shows_the_class_statement_of_tensor():
    source = inspect.getsource(Tensor)
    assert source.startswith("class Tensor")
    assert "def backward" in source and "def __pow__" in source


def test_tanh_network_uses_only_core_primitives():
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(2, 5)), rng.integers(0, 2, (1, 5)).astype(float)
    shapes = {"W1": (3, 2), "b1": (3, 1), "W2": (1, 3), "b2": (1, 1)}
    values = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    W1, b1, W2, b2 = [Tensor(value, requires_grad=True) for value in values.values()]
    A2 = 1 / (1 + np.exp(-(W2 @ np.tanh(W1 @ Tensor(X) + b1) + b2)))
    cost = -(Y * np.log(A2) + (1 - Y) * np.log(1 - A2)).sum() / 5 + (W1**2).sum()
    cost.backward()
    assert all(node.op in vars(core).values() for node in core.topological_sort(cost.node) if node.op)
    assert_allclose(W1.grad, hand_derived.gradients(X, Y, values)["W1"] + 2 * values["W1"])


def iter_runtime_nodes(node):
    yield node
    is_type_checking = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_type_checking else ast.iter_child_nodes(node):
        yield from iter_runtime_nodes(child)


def iter_imported_files(file):
    for node in iter_runtime_nodes(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                candidates = [
                    base / f"{name.name}.py",
                    base / name.name / "__init__.py",
                    base.with_suffix(".py"),
                    base / "__init__.py",
                ]
                yield from [path for path in candidates if path.exists()][:1]


def test_import_graph_has_no_cycle():
    imports = {file: set(iter_imported_files(file)) for file in PACKAGE.rglob("*.py")}
    assert PACKAGE / "autograd" / "state.py" in imports[PACKAGE / "autograd" / "core.py"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError


def test_live_result_has_the_gradient_of_the_last_pass():
    x = Tensor(3.0, requires_grad=True)
    square = x * x
    cost = 5 * square
    cost.backward()
    assert (cost.grad, square.grad, x.grad) == (1, 5, 30)
    square.grad = np.array(100.0)  # a pass never reads it
    (2 * square).backward()
    assert (square.grad, x.grad) == (2, 42)


def test_the_graph_holds_results_weakly():
    gc.disable()
    try:
        hidden = sigmoid(Tensor([3.0], requires_grad=True))
        reference, cost = weakref.ref(hidden), BCELoss()(hidden, [1])
        del hidden
        assert reference() is None
        cost.backward()
    finally:
        gc.enable()


@given(st.integers(0, 2**32 - 1), st.booleans(), st.booleans())
def test_sigmoid_bypassed_by_a_loss_gets_the_textbook_gradient(seed, is_rearranged, is_reused):
    rng = np.random.default_rng(seed)
    z, y = Tensor(rng.normal(size=(1, 5)), requires_grad=True), rng.integers(0, 2, (1, 5))
    a = sigmoid(z)
    cost = BCELoss()(a.T[::-1], y.T[::-1]) if is_rearranged else BCELoss()(a, y)
    (cost + 3 * a.sum() if is_reused else cost).backward()
    p = a.data
    assert_allclose(a.grad, (-y / p + (1 - y) / (1 - p)) / 5 + 3 * is_reused)
    assert_allclose(z.grad, (p - y) / 5 + 3 * is_reused * p * (1 - p))


def test_softmax_bypassed_by_a_loss_gets_its_gradient_and_logits_stay_finite():
    z = Tensor([[0.0, np.log(3)], [0.0, 2000.0]], requires_grad=True)
    p = softmax(z)
    CrossEntropy()(p, [0, 0]).backward()
    assert p.grad.tolist() == [[pytest.approx(-2), 0], [-np.inf, 0]]
    assert_allclose(z.grad, [[-0.375, 0.375], [-0.5, 0.5]])
