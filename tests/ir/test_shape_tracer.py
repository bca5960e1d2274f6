"""For every op in the table, the inferred shape and dtype are those of the computed result."""

import pytest
from hypothesis import given, settings

from tests.ops.op_table import TABLE
from tinygrad_nn import Tensor
from tinygrad_nn.autograd.context import override_context
from tinygrad_nn.ir.base_tracer import TraceError
from tinygrad_nn.ir.shape_tracer import ShapeTracer

UNTRACEABLE = {
    *("median", "quantile"),
    *("polygamma", "sort", "argsort", "sparse_dot", "sparse_outer", "solve", "inv", "det", "slogdet"),
    *("qr", "lstsq"),
    *("cofactors", "cholesky", "eigh", "eigvalsh", "svd", "svdvals", "norm of matrices"),
}


@pytest.mark.parametrize("name", [name for name in TABLE if name not in UNTRACEABLE])
def test_inferred_shape_and_dtype(name):
    @settings(max_examples=3)
    @given(TABLE[name])
    def check_case(case):
        inputs, tracer = [Tensor(array) for array in case.inputs(case.dtypes[-1])], ShapeTracer()
        expected = case.function(*inputs)
        with override_context(tracer=tracer):
            result = case.function(*[tracer.add_input(x, index) for index, x in enumerate(inputs)])
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)

    check_case()


def test_a_placeholder_cannot_be_read():
    tracer = ShapeTracer()
    x = tracer.add_input(Tensor([1.0, 2.0]), 0)
    with override_context(tracer=tracer), pytest.raises(TraceError, match="reads a tensor's value"):
        bool(x.sum() > 0)
