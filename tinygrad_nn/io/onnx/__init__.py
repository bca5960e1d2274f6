"""`export_onnx`. It translates a trace, not layers, so user-defined layers need no special support."""

from collections.abc import Callable, Mapping
from typing import Any

from ...autograd.arrays import as_numeric_array
from ...autograd.core import Tensor
from ...autograd.locks import call_with_read_lock
from ...nn.prediction import list_tensors
from ...nn.tables import get_row_count
from ..atomic import FilePath, write_atomically


def export_onnx(
    model: Callable[..., Any],
    example_input: Any,
    path: FilePath,
    *,
    dynamic_batch: bool | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
) -> None:
    """Write `model`, as it acts in eval mode, to an ONNX file.

    `example_input` is a batch of one or more valid samples, or a tuple of such batches. It fixes the dtypes.
    The file's input is "input", or "input_0", "input_1" and so on, and its outputs are named likewise. A
    model that no single graph can describe is rejected, with the reason.

    By default the file takes any batch size, and a model whose own code reads the batch length is rejected.
    `dynamic_batch=True` states that the length only reaches shapes, as in `x.reshape(len(x), -1)`.
    `dynamic_batch=False` fixes the batch size at that of `example_input`.

    Any other axis, such as a sequence's length, is dynamic if that is provably valid, and otherwise fixed.
    `dynamic_axes={"input": {1: "time"}}` lists the dynamic ones instead, and states that their lengths only
    reach shapes, as in `positions[: x.shape[1]]`. Axes of one name have one length.

    >>> import tempfile, numpy as np
    >>> from onnx.reference import ReferenceEvaluator
    >>> from tinygrad_nn import Dense
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     export_onnx(Dense(3, 2), np.ones((1, 3), np.float32), f"{directory}/net.onnx")
    ...     session = ReferenceEvaluator(f"{directory}/net.onnx")
    >>> session.run(None, {"input": np.ones((50, 3), np.float32)})[0].shape
    (50, 2)
    """
    try:
        from .convert import convert_model
    except ImportError as error:
        raise ImportError(f"export_onnx needs the onnx package ({error}). Run: pip install onnx") from None
    _require_callable_model(model)
    if dynamic_batch is not None and not isinstance(dynamic_batch, bool):
        raise TypeError(f"export_onnx: dynamic_batch must be None, True or False, got {dynamic_batch!r}.")
    batches = example_input if isinstance(example_input, tuple) else (example_input,)
    example = [x.read() if isinstance(x, Tensor) else as_numeric_array(x, "example_input") for x in batches]
    if not example or not all(x.ndim for x in example) or not get_row_count(example, "example_input"):
        raise ValueError("export_onnx: example_input has no samples. Pass a batch, such as X[:1].")
    proto = call_with_read_lock(
        lambda: list_tensors(model), convert_model, model, example, dynamic_batch, dynamic_axes
    )
    write_atomically(path, proto.SerializeToString())


def _require_callable_model(model: Any) -> None:
    class_name = type(model).__name__
    if isinstance(model, type):
        raise TypeError(
            f"export_onnx got the class {model.__name__}. Pass an instance: {model.__name__}(...)."
        )
    if callable(model):
        return
    if hasattr(model, "to_module"):
        raise TypeError(
            f"export_onnx needs a network, and got the estimator {class_name}. Pass its .to_module()."
        )
    if hasattr(model, "steps"):
        raise TypeError(
            f"export_onnx needs a network, and got a {class_name}, whose other steps it cannot trace. Pass "
            "pipeline[-1].to_module(), and feed the file pipeline[:-1].transform(X)."
        )
    if hasattr(model, "fit"):
        raise TypeError(
            f"export_onnx needs a network, and got the estimator {class_name}. If it wraps one of this "
            "library's estimators, as a search does in .best_estimator_, pass that one's .to_module()."
        )
    raise TypeError(
        f"call export_onnx(model, example_input, path), with the model first. It got a {class_name}."
    )
