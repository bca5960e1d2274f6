"""`load` rejects a file that does not match the model or the optimiser, and changes nothing."""

import json
import math
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import tinygrad_nn as nn
from tests.io.headers import read_header, write_header


class Container(nn.Module):
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


class CustomConv(nn.Conv1d):
    pass


def make_pooled(*layers):
    return nn.Sequential(nn.Conv1d(4, 4, 1), *layers)


DIFFERENT_MODELS = {
    "dilation": (nn.Conv1d(4, 2, 2), nn.Conv1d(4, 2, 2, dilation=2)),
    "stride": (nn.Conv1d(4, 2, 2), nn.Conv1d(4, 2, 2, stride=2)),
    "padding": (nn.Conv1d(4, 2, 2, padding="same"), nn.Conv1d(4, 2, 2, padding=1)),
    "num_heads": (nn.MultiheadAttention(4, 1), nn.MultiheadAttention(4, 2)),
    "causal": (nn.MultiheadAttention(4, 1), nn.MultiheadAttention(4, 1, causal=True)),
    "last": (nn.GRU(4, 2), nn.GRU(4, 2, last=True)),
    "eps": (nn.BatchNorm(4), nn.BatchNorm(4, eps=0.1)),
    "kernel_size": (make_pooled(nn.MaxPool1d(2, 1)), make_pooled(nn.MaxPool1d(3, 1))),
    "start_dim": (make_pooled(nn.Flatten()), make_pooled(nn.Flatten(0))),
    "normalized_shape": tuple(nn.LayerNorm(shape, elementwise_affine=False) for shape in (4, (4, 4))),
    "MaxPool1d and the model AvgPool1d": (make_pooled(nn.MaxPool1d(2)), make_pooled(nn.AvgPool1d(2))),
    "MaxPool1d and the model none": (make_pooled(nn.MaxPool1d(2)), make_pooled()),
    "tanh and the model AvgPool1d": (
        make_pooled(nn.tanh, nn.AvgPool1d(2)),
        make_pooled(nn.AvgPool1d(2), nn.tanh),
    ),
    "Dense and the model Embedding": (nn.Dense(4, 4, bias=False), nn.Embedding(4, 4)),
}
EQUIVALENT_MODELS = [
    (nn.Conv1d(4, 2, 3, padding="same"), nn.Conv1d(4, 2, 3, padding=1)),
    (nn.Conv1d(4, 2, 3, padding="valid"), CustomConv(4, 2, (3,))),
    (nn.BatchNorm(4, eps=np.float32(1e-5)), nn.BatchNorm(4, momentum=0.5, dtype=float)),
    (make_pooled(nn.relu, nn.Dropout(), nn.MaxPool1d(2)), make_pooled(nn.ReLU(), nn.MaxPool1d(2, 2))),
]
X = np.random.default_rng(0).integers(4, size=(2, 4, 4))


def assert_rejected(message, path, *targets):
    before = pickle.dumps(targets)
    with pytest.raises(ValueError, match=f"(?s){path.name}: .*{message}") as caught:
        nn.load(path, *targets)
    assert pickle.dumps(targets) == before
    assert len(str(caught.value)) < 1500


def edit_header(path, edit):
    edit(header := read_header(path))
    write_header(path, header)


@pytest.mark.parametrize("source", ["library model", "custom model", "0.2.0 header"])
@pytest.mark.parametrize("message", DIFFERENT_MODELS)
def test_setting_that_changes_the_output_is_rejected(path, message, source):
    saved, model = pickle.loads(pickle.dumps(DIFFERENT_MODELS[message]))
    if source == "custom model":
        saved, model = Container(saved), Container(model)
    nn.save(path, saved)
    if source == "0.2.0 header":
        edit_header(path, lambda header: header.pop("layer_settings"))
    assert_rejected(f"layer settings differ.*{message}.*load_state_dict", path, model)
    model.load_state_dict(safetensors.numpy.load_file(path))
    assert not np.array_equal(model.predict(X), saved.predict(X))


def test_settings_of_a_subclass_are_compared(path):
    nn.save(path, CustomConv(4, 2, 2))
    assert_rejected(r"dilation=\[1\] in the file and dilation=\[3\]", path, CustomConv(4, 2, 2, dilation=3))


@pytest.mark.parametrize(("saved", "model"), EQUIVALENT_MODELS, ids=range(len(EQUIVALENT_MODELS)))
def test_equivalent_settings_are_accepted(path, saved, model):
    nn.save(path, saved)
    nn.load(path, model)
    np.testing.assert_allclose(model.predict(X), saved.predict(X), rtol=1e-6)


class CustomSGD(nn.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.mode, self.threshold, self.best_loss, self.milestones = "min", 0.5, None, [1, 2]


@pytest.mark.parametrize(
    ("optimizer_class", "name", "value"),
    [
        *[(nn.Adam, "betas", value) for value in (None, 0.9, [0.9], [0.9, "a"], [0.9, 1.0], [0.9, None])],
        *[(nn.AdamW, "eps", value) for value in (None, "1e-8", -1, math.nan, [0.1], True, {})],
        *[(nn.SGD, "clip_norm", value) for value in ("1", 0, [1.0])],
        *[(nn.SGD, "nesterov", value) for value in (None, "no", 0.5)],
        *[(nn.SGD, "lr", value) for value in ("0.1", [0.1], True)],
        *[(nn.SGD, "seed", value) for value in ("1", -1, 0.5)],
        *[(CustomSGD, name, value) for name, value in (("momentum", None), ("mode", 1), ("threshold", "a"))],
        (CustomSGD, "best_loss", {}),
    ],
)
def test_invalid_optimizer_setting_is_rejected(path, optimizer_class, name, value):
    def edit(header):
        entry = header["optimizer"]["groups"][0] if name == "lr" else header["optimizer"]
        (entry if name in entry else entry["settings"])[name] = value

    saved, model = nn.Dense(2, 2), nn.Dense(2, 2)
    nn.save(path, saved, optimizer_class(saved.parameters()))
    edit_header(path, edit)
    optimizer = optimizer_class(model.parameters())
    model(np.ones(2)).sum().backward()
    optimizer.step()
    assert_rejected(f"setting {name} has the invalid value", path, model, optimizer)


def test_optimizer_settings_changed_during_a_run_are_restored(path):
    model = nn.Dense(2, 2)
    saved, optimizer = CustomSGD(model.parameters()), CustomSGD(model.parameters())
    changes = {"nesterov": True, "clip_norm": 2, "threshold": None, "best_loss": 0.25, "milestones": [3]}
    vars(saved).update(changes)
    nn.save(path, model, saved)
    nn.load(path, model, optimizer)
    assert {name: getattr(optimizer, name) for name in changes} == changes


def test_float32_overflow_is_rejected(path):
    safetensors.numpy.save_file({"weight": np.full((2, 2), 1e300), "bias": np.zeros(2)}, path)
    assert_rejected("weight.*float32", path, nn.Dense(2, 2))


def test_num_batches_tracked_of_shape_1_loads(path):
    model = nn.BatchNorm(2)
    safetensors.numpy.save_file(model.state_dict() | {"num_batches_tracked": np.array([7])}, path)
    nn.load(path, model)
    np.testing.assert_array_equal(model.num_batches_tracked.data, np.array(7), strict=True)


def test_long_key_gives_a_short_message(path):
    safetensors.numpy.save_file({"k" * 10**5: np.zeros(1)}, path)
    assert_rejected("weight", path, nn.Dense(2, 2))


def test_20000_unexpected_keys_give_a_short_message(path):
    safetensors.numpy.save_file({f"layer{index}.weight": np.zeros(1) for index in range(20_000)}, path)
    assert_rejected("layer0.weight", path, nn.Dense(2, 2))


def write_sparse_file(path, dtype, shapes, metadata):
    """A valid safetensors file whose data is a hole, so that it occupies no disk space."""
    entries, offset = {"__metadata__": metadata}, 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * {"F32": 4, "BF16": 2}[dtype]
        entries[name], offset = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}, end
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + offset)


LOAD_UNDER_MEMORY_LIMIT = """
import re, resource, sys, pathlib, safetensors, tinygrad_nn as nn
used = int(re.search(r"VmData:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 200 * 2**20,) * 2)
for path in sys.argv[1:]:
    for load in (lambda: nn.load(path, nn.Dense(2, 2)), lambda: nn.load_model(path)):
        try:
            load()
        except ValueError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and RLIMIT_DATA")
def test_3_gb_file_of_another_model_is_rejected_from_its_header(path):
    nn.save(path, nn.Dense(2, 2))
    description = {"tinygrad_nn": json.dumps(read_header(path))}
    cases = [
        ("F32", {"weight": [2, 375_000_000], "bias": [2]}, {}),
        ("BF16", {"weight": [2, 2], "bias": [2], "table": [1_500_000_000]}, {}),
        ("F32", {"weight": [2, 2], "bias": [2], "table": [750_000_000]}, description),
    ]
    paths = [path.with_name(str(index)) for index in range(len(cases))]
    for sparse_path, case in zip(paths, cases, strict=True):
        write_sparse_file(sparse_path, *case)
    output = subprocess.check_output([sys.executable, "-c", LOAD_UNDER_MEMORY_LIMIT, *paths], text=True)
    expected = ["(2, 375000000)", "without their model", "table", "without their model", "table", "table"]
    for line, fragment in zip(output.splitlines(), expected, strict=True):
        assert fragment in line
