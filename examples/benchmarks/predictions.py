"""`predict` compared with ONNX Runtime. A run returns the largest absolute output of the last sample."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from .implementations import Run, build_our_training
from .workloads import Workload

type Predict = Callable[[Any], Any]


def prepare_predictions(
    predictor: Callable[..., Predict], sample_count: int, workload: Workload, data: Any, weights: Any
) -> Run:
    x = data[0].take(range(sample_count), axis=0, mode="wrap")
    predict = predictor(workload, weights, x[:1])

    def run() -> float:
        for _ in range(workload.epochs):
            output = predict(x)
        return float(abs(output[-1]).max())

    return run


def make_our_predictor(workload: Workload, weights: Any, example: Any) -> Predict:
    return build_our_training(workload, weights)[0].predict


def _create_session(model: str | bytes) -> Predict:
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    return lambda x: session.run(None, {"input": x})[0]


def make_exported_predictor(workload: Workload, weights: Any, example: Any) -> Predict:
    """ONNX Runtime on the file that `export_onnx` writes."""
    from tinygrad_nn import export_onnx

    with tempfile.TemporaryDirectory() as directory:
        export_onnx(build_our_training(workload, weights)[0], example, f"{directory}/net.onnx")
        return _create_session(f"{directory}/net.onnx")


def make_onnx_lstm_predictor(workload: Workload, weights: Any, example: Any) -> Predict:
    """ONNX Runtime on an LSTM and a dense layer, with the operator that ONNX has for the whole LSTM."""
    from onnx import TensorProto, helper, numpy_helper

    def reorder_gates(array: Any) -> Any:
        input_gate, forget_gate, candidate, output_gate = np.split(array, 4)
        return np.concatenate([input_gate, output_gate, forget_gate, candidate])[None]

    weight_ih, weight_hh, *biases = map(reorder_gates, weights[:4])
    arrays = {"W": weight_ih, "R": weight_hh, "B": np.hstack(biases), "head": weights[4], "bias": weights[5]}
    nodes = [
        helper.make_node("Transpose", ["input"], ["steps"], perm=[1, 0, 2]),
        helper.make_node("LSTM", ["steps", "W", "R", "B"], ["", "state"], hidden_size=workload.sizes[0]),
        helper.make_node("Flatten", ["state"], ["last"], axis=2),
        helper.make_node("Gemm", ["last", "head", "bias"], ["output"], transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        "lstm",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", *example.shape[1:]])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", workload.sizes[-1]])],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    return _create_session(model.SerializeToString())
