"""Identity, cycles and attributes of objects are the same under `jit` as in plain Python."""

import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.compiler.frontend.program_grammar import compile_at_first_call
from tinygrad_nn import Tensor, jit

pytestmark = pytest.mark.filterwarnings("ignore:jit cannot compile")


def test_a_returned_container_keeps_its_identity_beside_a_returned_argument():
    log = [1]
    function = jit(lambda x: (x, log, x * 2), backend="native")
    for x in (np.ones(2), np.zeros(2)):
        argument, container, doubled = function(x)
        assert argument is x and container is log
        assert_array_equal(doubled, x * 2)


@pytest.mark.parametrize("is_external", [False, True])
def test_a_result_may_contain_a_cycle(is_external):
    external = []
    external.append(external)

    @compile_at_first_call
    def build_cycle(x):
        local = []
        local.append(local)
        return x * 2, external if is_external else local

    for _ in range(2):
        _, cycle = build_cycle(np.ones(2))
        assert cycle[0] is cycle
    assert build_cycle.backend == ("native" if is_external else "numpy")


def test_a_failed_trace_keeps_the_write_to_a_held_data_array():
    weight = Tensor(np.ones(2), requires_grad=True)
    held = weight.data

    @compile_at_first_call
    def increment_weight(x):
        weight.data += 1
        return float(x.sum())

    assert increment_weight(np.ones(2)) == 2
    assert_array_equal(held, [2, 2])


def test_arrays_in_compared_namespaces_are_guarded():
    first, second = types.SimpleNamespace(value=np.ones(1)), types.SimpleNamespace(value=np.ones(1))
    function = compile_at_first_call(lambda x: x * (first == second))
    assert function(2.0) == 2
    first.value[0] = 5
    assert function(2.0) == 0


def test_an_integer_constant_may_exceed_64_bits():
    function = compile_at_first_call(lambda n: n * 2**70)
    assert [function(n) for n in (0, 1, 0)] == [0, 2**70, 0]


def test_the_class_and_attributes_of_a_tensor_argument_select_the_code():
    class Subclass(Tensor):
        pass

    annotated = Tensor(1.0)
    annotated.scale = 5
    function = compile_at_first_call(lambda x: x * getattr(x, "scale", 1) + isinstance(x, Subclass))
    assert [function(x).item() for x in (Tensor(1.0), annotated, Subclass(1.0))] == [1, 5, 2]


def test_a_returned_tensor_keeps_its_attributes():
    @compile_at_first_call
    def annotate_tensor(x):
        result = x * 2
        result.scale = 2
        return result

    assert [annotate_tensor(Tensor(1.0)).scale for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(
    "reduce_table", [np.nanvar, np.nanmedian, np.isrealobj, lambda table: np.apply_along_axis(sum, 0, table)]
)
def test_pure_numpy_functions_of_a_constant_compile(reduce_table):
    table = np.arange(4.0)
    function = jit(lambda x: x * reduce_table(table), backend="native")
    for _ in range(2):
        assert_array_equal(function(np.ones(2)), [reduce_table(table)] * 2)
        table *= 2


@pytest.mark.parametrize("hook", [dict.get, dict.__getitem__])
def test_a_c_method_as_getattr_is_guarded(hook):
    settings = type("AttributeDict", (dict,), {"__getattr__": hook})(scale=2.0)
    function = jit(lambda x: x * settings.scale, backend="native")
    assert function(1.0) == 2
    settings["scale"] = 3.0
    assert function(1.0) == 3


def test_an_argument_that_is_left_in_a_grad_stays_aliased():
    weight = Tensor(np.zeros(2), requires_grad=True)
    function = compile_at_first_call(lambda x: setattr(weight, "grad", x))
    for x in (np.ones(2), np.ones(2)):
        function(x)
        assert weight.grad is x
