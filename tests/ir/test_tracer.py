from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.op_table import TABLE
from tinygrad_nn import Tensor, grad, gradient, no_grad, primitive, relu
from tinygrad_nn.autograd.context import override_context
from tinygrad_nn.autograd.core import OpKind, as_tensor
from tinygrad_nn.autograd.state import assign
from tinygrad_nn.ir.base_tracer import TraceError
from tinygrad_nn.ir.graph_tracer import GraphTracer
from tinygrad_nn.ir.interpreter import Interpreter
from tinygrad_nn.ir.trace import CONSTANT, INPUT, STATE


def trace_function(function, *arrays):
    tracer = GraphTracer()
    with override_context(tracer=tracer):
        return tracer.finish([function(*[tracer.add_input(as_tensor(x), k) for k, x in enumerate(arrays)])])


def replay(trace, *inputs):
    """The value of every op of `trace`, for new inputs."""
    sources = {INPUT: inputs, CONSTANT: trace.constants, STATE: [t.data for t in trace.tensors]}
    with np.errstate(all="ignore"):
        values = Interpreter(trace.ops).evaluate(lambda _, op: sources[op.primitive][op.param("index")])
    values = [np.asarray(value) for value in values]
    assert [(value.shape, value.dtype) for value in values] == [(op.shape, op.dtype) for op in trace.ops]
    return values


@pytest.mark.parametrize("name", [name for name in TABLE if not name.startswith("sparse")])
def test_trace_of_an_op_and_its_vjp_is_valid_for_other_inputs(name):
    @settings(max_examples=3)
    @given(TABLE[name], st.integers(0, 2**32 - 1))
    def check_case(case, seed):
        def compute_with_gradients(*xs):
            positions = tuple(range(len(xs)))
            gradients = grad(lambda *xs: np.sum(np.sin(case.function(*xs) * 1.0)), positions)(*xs)
            return np.concatenate([case.function(*xs), *gradients], axis=None)

        dtype = case.dtypes[0]
        function = compute_with_gradients if dtype is np.float64 else case.function
        trace, other_inputs = (
            trace_function(function, *case.inputs(dtype)),
            case._replace(seed=seed).inputs(dtype),
        )
        replayed = replay(trace, *other_inputs)[trace.outputs[0]]
        np.testing.assert_array_equal(replayed, function(*map(Tensor, other_inputs)).data, strict=True)

    check_case()


def test_composites_are_decomposed_and_common_subexpressions_merged():
    trace = trace_function(lambda x: relu(x.detach()) + relu(x), np.ones(2))
    assert [op.name for op in trace.ops] == ["input", "scalar", "maximum", "add"]


def test_state_is_read_in_each_run_and_later_ops_see_assignments():
    w = Tensor(1.0)

    def step(x):
        assign(w, w + x)
        return w * 10

    trace = trace_function(step, 2.0)
    values = replay(trace, np.array(4.0))
    assert (values[trace.updates[0]], values[trace.outputs[0]]) == (7, 70)


def test_an_index_is_checked_in_the_trace():
    trace = trace_function(lambda x, index: x[index], np.ones(3), np.array([2]))
    del trace.ops[[op.name for op in trace.ops].index("require") + 1 :]
    check_results = [bool(replay(trace, np.ones(3), np.array([k]))[-1]) for k in (-4, -3, 2, 3)]
    assert check_results == [False, True, True, False]


@pytest.mark.parametrize(("first", "second", "same"), [(np.nan, np.nan, True), (0.0, -0.0, False)])
def test_scalars_are_compared_bit_by_bit(first, second, same):
    traces = [trace_function(lambda x, c=constant: x * c, np.ones(2)) for constant in (first, second)]
    assert (traces[0].ops == traces[1].ops) == same


def test_repr_of_a_constant_is_unchanged_by_tracing():
    with override_context(tracer=GraphTracer()):
        assert repr(Tensor([1.0, 2.0])) == "Tensor([1., 2.])"


def test_a_users_op_is_opaque_whatever_its_name():
    assert trace_function(primitive(np.exp, None), np.ones(2)).ops[-1].kind is OpKind.OPAQUE


def call_in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


W = Tensor(2.0, requires_grad=True)
COMPUTED_EARLIER = W * W


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda x: x * x[0].item(), "reads a tensor's value"),
        (lambda x: repr(x) and x, "reads a tensor's value"),
        (lambda x: x * x.data, "reads a tensor's value"),
        (lambda x: x * np.ptp(x), "reads a tensor's value"),
        (lambda x: x[x > 0], "reads a tensor's value"),
        (lambda x: x[: x.argmax()], "reads a tensor's value"),
        (lambda x: x * gradient(lambda: (W * x).sum(), W)[W], "reads a tensor's value"),
        (lambda x: no_grad()((W * x).sum().backward)() or x, "sets a gradient"),
        (lambda x: x * COMPUTED_EARLIER, "computed from parameters outside"),
        (lambda x: call_in_thread(np.exp, W * x) + 1, "another thread"),
    ],
)
def test_untraceable_operations_raise_trace_error(function, reason):
    with pytest.raises(TraceError, match=reason):
        trace_function(function, np.ones(2))
