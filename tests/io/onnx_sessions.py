"""Exports a model and runs the file in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import tinygrad_nn as nn


def import_runtime():
    return pytest.importorskip("onnxruntime")


def export_session(model, example, path, dynamic_batch=None, dynamic_axes=None):
    nn.export_onnx(model, example, path, dynamic_batch=dynamic_batch, dynamic_axes=dynamic_axes)
    onnx.checker.check_model(path, full_check=True)
    options = import_runtime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return import_runtime().InferenceSession(path, options)


def run_session(session, *inputs):
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_session_matches(session, model, *inputs, tolerance=1e-5):
    expected = (model.eval() if isinstance(model, nn.Module) else model)(*map(nn.Tensor, inputs))
    outputs = expected if isinstance(expected, tuple | list) else [expected]
    for result, output in zip(run_session(session, *inputs), outputs, strict=True):
        assert_allclose(result, output.data, tolerance, tolerance, strict=True)


def assert_session_fails(session, *inputs):
    errors = import_runtime().capi.onnxruntime_pybind11_state
    with pytest.raises((errors.InvalidArgument, errors.Fail, errors.RuntimeException)):
        run_session(session, *inputs)


def get_op_types(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def draw_floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)
