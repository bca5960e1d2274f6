"""Every op in the table gives its NumPy result in ONNX Runtime, or is known to have no ONNX equivalent."""

import math

import numpy as np
import pytest
from hypothesis import given, settings

from tests.ops.op_table import TABLE
from tinygrad_nn import export_onnx

onnxruntime = pytest.importorskip("onnxruntime")

UNSUPPORTED = {
    *("trigamma", "polygamma", "median", "quantile"),
    *("gammaln", "psi", "sort", "argsort", "sparse_dot", "sparse_outer", "solve", "inv", "det", "slogdet"),
    *("qr", "lstsq"),
    *("cofactors", "cholesky", "eigh", "eigvalsh", "svd", "svdvals"),
}


def draw_largest_case(strategy):
    cases = []
    settings(max_examples=4)(given(strategy)(lambda case: cases.append(case)))()
    return max(cases, key=lambda case: sum(map(math.prod, case.shapes)))


# Some matrix norms are singular values, and the rest are sums, both of which have entries of their own.
@pytest.mark.parametrize("name", [name for name in TABLE if name != "norm of matrices"])
def test_op(name, tmp_path):
    case, path = draw_largest_case(TABLE[name]), tmp_path / "op.onnx"
    arrays = case.inputs(case.dtypes[0])
    batch = tuple(array[None] for array in arrays)

    def model(*rows):
        return case.function(*[row[0] for row in rows])

    if name in UNSUPPORTED:
        with pytest.raises(ValueError, match=r"has no ONNX equivalent|sparse matrix"):
            export_onnx(model, batch, path)
        return
    export_onnx(model, batch, path, dynamic_axes={})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    (result,) = session.run(None, {i.name: x for i, x in zip(session.get_inputs(), batch, strict=True)})
    expected = np.asarray(case.reference(*arrays))
    tolerance = 1e-12 if expected.dtype == np.float64 else 2e-5
    np.testing.assert_allclose(result, expected, tolerance, tolerance, strict=True)
