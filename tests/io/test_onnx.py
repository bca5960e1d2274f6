import itertools
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import tinygrad_nn as nn
from tests.io.onnx_sessions import (
    assert_session_matches,
    export_session,
    get_op_types,
    import_runtime,
    run_session,
)
from tinygrad_nn.autograd.state import make_leaf, set_node
from tinygrad_nn.ops.structural import strided_slice

BATCH_SIZES = (1, 3, 4, 45)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


def assert_export_matches(model, draw, path, tolerance=1e-5, batch_sizes=BATCH_SIZES, dynamic_batch=None):
    """Export from 4 samples, a length that other axes have too, and run other batches in ONNX Runtime."""
    rng = np.random.default_rng(0)
    session = export_session(model, draw(rng, 4), path, dynamic_batch, dynamic_axes={})
    for count in batch_sizes:
        batch = draw(rng, count)
        batch = batch if isinstance(batch, tuple) else (batch,)
        assert_session_matches(session, model, *batch, tolerance=tolerance)
    return get_op_types(path)


def make_float_sampler(*shape, dtype=np.float32):
    return lambda rng, rows: rng.normal(size=(rows, *shape)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "tanh", "sigmoid", "step", "softplus", "gelu", "silu", "log_softmax"]
)
def test_dense_networks(path, name, dtype):
    model = nn.Sequential(
        nn.Dense(4, 4, getattr(nn, name), dtype=dtype), nn.Dense(4, 3, dtype=dtype), nn.softmax
    )
    assert "MatMul" in assert_export_matches(
        model, make_float_sampler(4, dtype=dtype), path, 100 * np.finfo(dtype).eps
    )


def test_export_uses_eval_mode_and_leaves_the_model_unchanged(path):
    model = nn.Sequential(nn.Dense(4, 4), nn.BatchNorm(4), nn.Dropout(), nn.LayerNorm(4))
    model(make_float_sampler(4)(np.random.default_rng(1), 9))
    before = model.state_dict()
    x = make_float_sampler(4, dtype=np.float64)(np.random.default_rng(2), 3)
    assert_allclose(run_exported(model, path, x)[0], model.predict(x), atol=1e-5)
    np.testing.assert_equal(model.state_dict(), before)
    graph = onnx.load(path).graph
    assert model.training and "model.1.running_mean" in {weight.name for weight in graph.initializer}
    for value, name in ((graph.input[0], "input"), (graph.output[0], "output")):
        assert value.name == name and value.type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (1, "same"), ((2, 1), (1, 2))])
def test_conv2d_and_pooling(path, stride, padding, dtype):
    layers = nn.Sequential(
        nn.Conv2d(4, 4, (3, 2), stride, padding, activation=nn.relu, dtype=dtype),
        *[nn.BatchNorm(4, dtype=dtype), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, 1, 1), nn.Flatten()],
    )
    op_types = assert_export_matches(layers, make_float_sampler(4, 9, 8, dtype=dtype), path)
    assert ("Conv" in op_types) == (dtype == np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_conv1d_and_dilation(path, dtype):
    layers = nn.Sequential(
        *[nn.Conv2d(4, 2, 2, dilation=(2, 3), dtype=dtype), nn.Flatten(2)],
        *[
            nn.Conv1d(2, 4, 3, 2, 1, dilation=2, dtype=dtype),
            nn.MaxPool1d(2, 1, 1, dilation=2),
            nn.AvgPool1d(2),
        ],
    )
    op_types = assert_export_matches(layers, make_float_sampler(4, 5, 8, dtype=dtype), path)
    assert ("MatMul" in op_types) == (dtype == np.float64)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_lengths_and_a_mask(path, causal):
    layer = nn.MultiheadAttention(4, 2, causal)

    def draw(rng, rows):
        return make_float_sampler(4, 4)(rng, rows), rng.integers(5, size=rows), rng.random((rows, 4, 4)) < 0.5

    assert_export_matches(lambda x, lengths, mask: layer(x, lengths, mask=mask), draw, path)


def test_input_that_the_model_rejects_is_rejected_by_the_file(path):
    model = nn.Sequential(nn.Embedding(7, 4), nn.GRU(4, 2, last=True))
    session = export_session(model, ([[1, 2]], [2]), path)
    for tokens, lengths in (([[1, -1]], [2]), ([[1, 2]], [3])):
        with pytest.raises(
            import_runtime().capi.onnxruntime_pybind11_state.InvalidArgument, match="out of range"
        ):
            session.run(None, {"input_0": np.array(tokens), "input_1": np.array(lengths)})


class Attention(nn.Module):
    def __init__(self):
        self.project, self.bias = nn.Dense(4, 12), nn.Tensor(np.linspace(0, 1, 4), True, np.float32)

    def forward(self, x, mask):
        query, key, value = (
            part.reshape(len(x), -1, 2, 2).swapaxes(1, 2) for part in np.split(self.project(x), 3, -1)
        )
        scores = np.where(mask[:, None, None], query @ key.swapaxes(-1, -2) + self.bias, -1e9)
        return x + (nn.softmax(scores) @ value).swapaxes(1, 2).reshape(x.shape)


def test_custom_layer_with_two_inputs(path):
    def draw(rng, rows):
        return make_float_sampler(4, 4)(rng, rows), rng.random((rows, 4)) < 0.7

    assert_export_matches(Attention(), draw, path, dynamic_batch=True)


def test_several_outputs(path):
    x = np.arange(6.0).reshape(3, 2)
    session = export_session(lambda x: (x, x.sum(1), x), x[:1], path)
    same, sums = session.run(["output_2", "output_1"], {"input": x})
    assert same.tolist() == x.tolist() and sums.tolist() == [1, 5, 9]


UNARY = "exp expm1 log log1p sqrt sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementwise_functions(path, dtype):
    def model(x):
        unit, y = nn.sigmoid(x) * 0.9, x[:, ::-1]
        columns = [getattr(np, name)(unit) for name in UNARY.split()]
        columns += [f(2 * x) for f in (np.sign, np.floor, np.ceil, np.rint, np.abs, np.negative, np.expm1)]
        columns += [f(x, y) for f in (np.arctan2, np.maximum, np.minimum, np.hypot, np.logaddexp)]
        return np.stack([*columns, np.arccosh(1.5 + unit), unit**y, np.log1p(1e-12 * x) * 1e12])

    assert_export_matches(
        model, make_float_sampler(4, dtype=dtype), path, 1e-5 if dtype == np.float32 else 1e-13
    )


FUNCTIONS = {
    "logic": lambda x: ((x > 0) & (x <= 1) | ~(x != x[:, :1])) ^ (x < -1),
    "where of booleans": lambda x: np.where(x > 0, x > 1, x < -1),
    "integers": lambda x: np.right_shift(~((x * 50).astype(np.int32) & -3 | 4) ^ 9, 2),
    "wrapping bytes": lambda x: (abs(x) * 40).astype(np.uint8) * 7,
    "reductions": lambda x: x.max(1) - x.min(1) + x.std(1) + x.prod(1) + (x > 0).sum(1),
    "positions": lambda x: x.argmax(1) + np.argmin(x, 1, keepdims=True)[:, 0] + x.argmax(),
    "centred": lambda x: x - x.mean(0),
    "feature count": lambda x: x.reshape(-1, x.shape[1] // 2, 2) / x.shape[-1],
    "transposed scalar": lambda x: x * x.sum().T,
    "over the batch": lambda x: x - x.mean(0) + x.mean() / len(x),
    "batch by batch": lambda x: nn.softmax(x @ x.T) @ x,
    "batch last": lambda x: np.tanh(x.T).reshape(-1).reshape(4, -1),
    "joined rows": lambda x: np.concatenate([x, 2 * x, x[-1:]]),
    "alternate rows": lambda x: x[::2],
    "reversed rows": lambda x: x[::-1] + x[-1],
    "ones": lambda x: np.hstack([np.ones((len(x), 1), np.float32), x, np.zeros_like(x)]),
    "row numbers": lambda x: x[np.arange(len(x)), x.argmax(1)],
    "take along": lambda x: np.take_along_axis(x, x.argmin(1, keepdims=True), 1),
    "columns": lambda x: np.cumsum(x[:, [3, 0, 0]], 1) + np.roll(x, 1, 1)[:, 1:] + x[:, ::3].sum(1)[:, None],
    "padding": lambda x: np.pad(np.pad(x, ((0, 0), (2, 1)), "reflect"), 1),
    "a border": lambda x: np.pad(x, ((0, 0), (2, 1)), constant_values=3),
    "tiles": lambda x: np.tile(x, (2, 3)),
    "mapped over the rows": nn.vmap(nn.grad(lambda row: np.tanh(row @ row))),
    "a derivative": nn.grad(lambda x: (np.tanh(x[:, ::2]) * x[:, [1, 1]]).sum() + (x[:, 1:] ** 3).sum()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_array_functions(path, name):
    reads_batch_length = name in ("over the batch", "ones", "row numbers")
    assert_export_matches(
        FUNCTIONS[name], make_float_sampler(4), path, dynamic_batch=reads_batch_length or None
    )


def run_exported(model, path, *inputs):
    session = export_session(model, tuple(np.ones_like(x[:1]) for x in inputs), path)
    return run_session(session, *inputs)


SIZES = np.array([0, 1e-300, 1e-12, 0.1, 0.5, 1 - 1e-9, 1, 1 + 1e-9, 2, 7.7, 710, 1e10, 1e300, np.inf])
EDGES = np.array([*SIZES, *-SIZES, np.nan])


@np.errstate(all="ignore")
def test_float64_functions_are_accurate_at_edge_cases(path):
    def model(y, x):
        return [getattr(np, name)(x) for name in (*UNARY.split(), "arccosh")] + [np.arctan2(y, x)]

    pairs = [grid.ravel() for grid in np.meshgrid(EDGES, EDGES)]
    for result, expected in zip(run_exported(model, path, *pairs), model(*pairs), strict=True):
        assert_allclose(result, expected, rtol=1e-14, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.int8, np.uint8])
@np.errstate(all="ignore")
def test_divmod_and_extrema_match_numpy(path, dtype):
    def model(a, b):
        both = np.stack([a, b] * 5, 1)
        more = [] if a.dtype.kind == "f" else [np.right_shift(a, b)]
        return [a // b, a % b, both.max(1), both.min(1), both.argmax(1), both.argmin(-1), *more]

    integers = np.array([0, 1, -1, 2, 3, -7, 39, 64, -128, 2**53 + 1, 2**63 - 1, -(2**63)])
    values = (EDGES if np.dtype(dtype).kind == "f" else integers).astype(dtype)
    pairs = [grid.ravel() for grid in np.meshgrid(values, values)]
    for result, expected in zip(run_exported(model, path, *pairs), model(*pairs), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("model", "dtype", "too_large"),
    [
        (lambda x: x.sum(1), np.int64, 2**53 + 1),
        (lambda x: x**9, np.uint8, 255),
        (lambda x: x // 3, np.uint64, 2**63),
        (lambda x: x.max(1), np.uint64, 2**63),
    ],
)
def test_an_integer_that_the_runtime_would_get_wrong_is_an_error(path, model, dtype, too_large):
    small = np.array([[5, 2]], dtype)
    np.testing.assert_array_equal(run_exported(model, path, small)[0], model(small), strict=True)
    with pytest.raises(
        import_runtime().capi.onnxruntime_pybind11_state.InvalidArgument, match="out of range"
    ):
        run_exported(model, path, np.array([[too_large, 2]], dtype))


class Chunked(nn.Module):
    def __init__(self):
        self.conv, self.settings = nn.Conv2d(1, 8, 5), SimpleNamespace(rows=(96, 3000))

    def forward(self, x):
        y = nn.MaxPool2d(3, 2, 1)(self.conv(x))
        return -y if len(x) == self.settings.rows[self.index] else y


@pytest.mark.parametrize("index", [0, 1])
def test_a_branch_for_one_batch_size_in_a_setting_is_found(path, index):
    model = Chunked()
    model.index = index
    with pytest.raises(ValueError, match="reads the batch length"):
        nn.export_onnx(model, np.zeros((1, 1, 28, 28), np.float32), path)


def test_large_constants_and_batch_assertions_are_accepted(path):
    def model(x):
        assert len(x) <= 5000
        return (x * 3000 + x.mean(0)).reshape(-1, 4) / 10_000 + x.sum(1, keepdims=True) / 64

    assert_export_matches(model, make_float_sampler(4), path, dynamic_batch=True)


def test_a_fixed_batch_size(path):
    adjacency = np.random.default_rng(0).random((4, 4), np.float32)
    model = nn.Sequential(lambda h: adjacency @ h / np.sqrt(len(h)), nn.Dense(4, 2))
    with pytest.raises(ValueError, match=r"another batch size.*dynamic_batch=False"):
        nn.export_onnx(model, np.ones((4, 4)), path)
    assert_export_matches(model, make_float_sampler(4), path, batch_sizes=[4], dynamic_batch=False)
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 4
    with pytest.raises(TypeError, match="dynamic_batch must be None, True or False, got 4"):
        nn.export_onnx(model, np.ones((4, 4)), path, dynamic_batch=4)


@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_dynamic_batch_does_not_admit_a_counter(path, dynamic_batch):
    with pytest.raises(ValueError, match="a counter"):
        calls = itertools.count()
        nn.export_onnx(lambda x: x + next(calls) ** 2, np.ones((4, 4)), path, dynamic_batch=dynamic_batch)


def test_a_stored_activation_is_exported(path):
    class Recorder(nn.Module):
        def forward(self, x):
            self.activation = np.tanh(x)
            return self.activation * 2

    assert_export_matches(Recorder(), make_float_sampler(4), path)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.MultiheadAttention(4, 2, causal=True), (3, 4)),
        (nn.Sequential(nn.GRU(4, 2), nn.Dense(2, 3), nn.LayerNorm(3), nn.softmax), (3, 4)),
        (nn.Sequential(nn.Conv2d(1, 2, 2), nn.MaxPool2d(2), nn.AvgPool2d(1), nn.Flatten()), (1, 3, 3)),
        (nn.Conv1d(1, 2, 2, dtype=np.float64), (1, 3)),
        (nn.Sequential(lambda x: np.einsum("nij,nkj->nik", x, x)), (3, 4)),
    ],
)
def test_an_empty_batch(path, model, shape):
    assert_export_matches(model, make_float_sampler(*shape), path, batch_sizes=[0, 2])


def test_model_over_2_gb_is_rejected(path):
    weight = nn.Tensor(0.0)
    set_node(weight, make_leaf(weight, np.broadcast_to(1.0, 2**28), False, None))  # 2 GiB, with zero strides
    with pytest.raises(ValueError, match=r"2,147,483,648 bytes.*2 GB"):
        nn.export_onnx(lambda x: x * weight[:4], np.ones((1, 4)), path)
    assert not path.exists()


def test_estimator_or_pipeline_error_names_the_fix(path):
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from tinygrad_nn.sklearn import MLPRegressor

    X = make_float_sampler(3)(np.random.default_rng(0), 20)
    pipeline = make_pipeline(
        StandardScaler(), MLPRegressor(hidden_layer_sizes=4, tol=1e9, random_state=0)
    ).fit(X, X[:, :2])
    for invalid_model, hint in [
        (pipeline, r"pipeline\[-1\].to_module\(\), and feed the file pipeline\[:-1\].transform"),
        (pipeline[-1], r"MLPRegressor. Pass its .to_module"),
        (GridSearchCV(pipeline, {}), "best_estimator_"),
        (nn.Dense, "Pass an instance"),
        (path, "model first"),
    ]:
        with pytest.raises(TypeError, match=hint):
            nn.export_onnx(invalid_model, X, path)
    (result,) = run_exported(pipeline[-1].to_module(), path, pipeline[:-1].transform(X))
    assert_allclose(result, pipeline.predict(X), atol=1e-5)


def make_counting_model():
    calls = itertools.count()
    return lambda x: x + next(calls)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda x: x[x > 0], "reads a tensor's value"),
        (nn.primitive(np.cbrt, None), "cbrt"),
        (lambda x: x.reshape(4, 2, 2), "another batch size"),
        (lambda x: np.stack([row * 2 for row in x]), "list of operations"),
        (lambda x: x * 2 if len(x) > 100 else x * 3, "a number changes"),
        (lambda x: x * 2 if len(x) == 1 else x * 3, "reads the batch length"),
        (lambda x: x * 2 if len(x) == 4 else x * 3, "reads the batch length"),
        (lambda x: x * 2 if len(x) > 5000 else x * 3, "reads the batch length"),
        (lambda x: np.tanh(x) if x.size > 2**11 * len(x.T) ** 4 else x, "reads the batch length"),
        (lambda x: x + 1 if len(x) % 48 == 0 else x, "reads the batch length"),
        (lambda x: x - x.mean(0) if len(x) == 2 else x * 0, "reads the batch length"),
        (lambda x: x if 2000 < len(x) < 3000 else -x, "reads the batch length"),
        (lambda x: x / min(len(x), 50_000), "reads the batch length"),
        (lambda x: x * 2 if x.size == 1000 else x, "reads the batch length.*dynamic_batch=True"),
        (lambda x: x * 2 if np.shape(x.T)[1] == 1000 else x, "reads the batch length"),
        (lambda x: x * 2 if x.ravel().shape == (5000,) else x, "reads the batch length"),
        (lambda x: -x if 1000 in map(len, [x]) else x, "reads the batch length"),
        (lambda x: -x if np.ones_like(x).sum() == 1000 else x, "reads a tensor's value"),
        (lambda x: print(end="") or x, "cannot be ruled out.*dynamic_batch=True"),
        (lambda x: x[:100_000], "slices the batch axis"),
        (lambda x: nn.softmax(x).T[1:, -(10**9) :], "slices the batch axis"),
        (lambda x: np.tril(x, -5000), "slices the batch axis"),
        (lambda x: np.split(x, [5000])[0], "slices the batch axis"),
        (lambda x: x[-3:].sum(0), "slices the batch axis"),
        (lambda x: x - x.squeeze().max(0), "batch of 1"),
        (lambda x: x[:, 1] * 2 + (len(x) == 37), "reads the batch length"),
        (lambda x, odd=range(90, 99): -x if len(x) in odd else x, "reads the batch length"),
        (lambda x, noise=nn.Random(0): x + noise.normal(size=x.shape), "draws from a Random"),  # noqa: B008
        (lambda x: x[:100], "changes with the batch size"),
        (lambda x: x[:3].sum(1), "slices the batch axis"),
        (lambda x: np.array_split(x, 2)[0], f"shape of {strided_slice.name}"),
        (lambda x: x / np.sqrt(len(x)), "a number changes"),
        (lambda x: np.eye(len(x)) @ x, "an array"),
        (lambda x: x + np.random.default_rng().normal(size=4), "random numbers"),
        (make_counting_model(), "a counter"),
        (lambda x: {"y": x}, "returned a dict"),
    ],
)
def test_unexportable_model_is_rejected_and_the_old_file_kept(path, model, message):
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match=f"cannot be exported.*{message}"):
        nn.export_onnx(model, np.ones((4, 4)), path)
    assert path.read_bytes() == b"earlier"


def test_assignment_in_eval_mode_is_rejected_and_rolled_back(path):
    total = nn.Tensor(0.0)

    def model(x):
        total.data = total + x.sum()
        return x * total

    with pytest.raises(ValueError, match="assigns to a tensor"):
        nn.export_onnx(model, np.ones((4, 4)), path)
    assert total.item() == 0


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (np.ones((0, 4)), "no samples"),
        (1.0, "no samples"),
        (np.ones(4), "first axis"),
        (np.ones((2, 3)), "Dense"),
    ],
)
def test_invalid_example_input(path, example, message):
    with pytest.raises(ValueError, match=message):
        nn.export_onnx(nn.Dense(4, 2), example, path)
