"""NumPy's `__array__` and `__array_ufunc__` protocols."""

import operator

import numpy as np
import pytest

from tinygrad_nn import Tensor, jit

ARITHMETIC = ["add", "sub", "mul", "truediv", "matmul", "floordiv", "mod", "pow", "and", "or", "xor"]
COMPARISONS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
REFLECTED = {name: f"r{name}" for name in ARITHMETIC} | COMPARISONS


def make_operand(method_name, base):
    members = {"__array_ufunc__": None, f"__{method_name}__": lambda self, other: method_name}
    return type("Operand", (base,), members)()


@pytest.mark.parametrize("base", [object, float])
@pytest.mark.parametrize(("name", "reflected"), REFLECTED.items())
def test_operators_defer_to_an_operand_without_array_ufunc(name, reflected, base):
    function, operand = getattr(operator, f"__{name}__"), make_operand(reflected, base)
    assert function(Tensor(np.eye(2), requires_grad=True), operand) == reflected


@pytest.mark.parametrize("name", ARITHMETIC)
def test_in_place_operators_defer_except_on_a_parameter(name):
    function, operand = getattr(operator, f"__i{name}__"), make_operand(f"r{name}", object)
    assert function(Tensor(np.eye(2)), operand) == f"r{name}"
    with pytest.raises(TypeError, match="__array_ufunc__ is None"):
        function(Tensor(np.eye(2), requires_grad=True), operand)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_reflected_method_runs_under_jit(backend):
    class Doubler:
        __array_ufunc__ = None

        def __rmul__(self, other):
            return other + other

    doubler = Doubler()
    function = jit(lambda x: x * doubler, backend=backend)
    for value in (1.0, 2.0, 3.0):
        assert function(np.full(2, value)).tolist() == [2 * value] * 2
    assert function.backend == backend


def test_conversion_without_a_copy_raises():
    tensor = Tensor([1.0, 2.0])
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(tensor, copy=False)
    assert np.asarray(tensor, copy=None).tolist() == np.asarray(tensor, copy=True).tolist() == [1, 2]
