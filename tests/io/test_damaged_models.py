"""A damaged or oversized description is rejected. As a module, it loads files under a memory limit."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_nn as nn
from tests.io.headers import read_header, write_header
from tinygrad_nn import MultiheadAttention, load_model

MAX_EXTRA_BYTES, MAX_CPU_SECONDS = 200 * 2**20, 20


def make_model():
    dense = nn.Dense(4, 4, nn.relu)
    return nn.Sequential(
        dense,
        nn.GRU(4, 2, 2, dropout=0.5),
        nn.Conv2d(1, 2, 3),
        nn.BatchNorm(2),
        nn.LayerNorm(2),
        nn.Embedding(3, 2),
        MultiheadAttention(2, 1),
        nn.MaxPool2d(2),
        dense,
    )


def make_sequential_entry(*parts):
    return {"layer": "Sequential", "arguments": {}, "frozen": False, "parts": list(parts), "state": {}}


def nest_entry(entry, depth):
    return nest_entry(make_sequential_entry(entry), depth - 1) if depth else entry


def set_layer_fields(index, **fields):
    return lambda header: header["model"]["parts"][index].update(fields)


def set_arguments(index, **values):
    return lambda header: header["model"]["parts"][index]["arguments"].update(values)


def set_state(index, **roles):
    return lambda header: header["model"]["parts"][index]["state"].update(roles)


def append_parts(*parts):
    return lambda header: header["model"]["parts"].extend(parts)


def set_header_fields(**values):
    return lambda header: header.update(values)


def nest_json_deeply(header):
    return json.dumps(header)[:-1] + ', "model": ' + '{"parts": [' * 10**5 + "]}" * 10**5 + "}"


RELU = {"function": "relu", "arguments": {}}
DOUBLING = [
    make_sequential_entry(RELU),
    *[make_sequential_entry(*[{"same_as": str(9 + index)}] * 2) for index in range(45)],
]
DEEPENING = [
    make_sequential_entry(),
    *[make_sequential_entry({"same_as": str(9 + index)}) for index in range(60)],
]
CORRUPTIONS = [
    (set_layer_fields(0, layer="Linear"), "at 0: 'Linear' is not a layer"),
    (set_layer_fields(0, layer="Module"), "'Module' is not a layer"),
    (set_layer_fields(0, layer=["Dense"]), "is not a layer"),
    (set_layer_fields(0, layer="x" * 10**6), "is not a layer"),
    (append_parts({"function": "this.s", "arguments": {}}), "at 9: 'this.s' is not a function"),
    (append_parts({"function": "np.load", "arguments": {}}), "'np.load' is not a function"),
    (append_parts({"function": "np.tanh", "arguments": {"out": 1}}), "arguments should have the fields []"),
    (append_parts("relu"), "a layer should have the fields"),
    (set_arguments(0, init="zeros"), "arguments should have the fields"),
    (set_arguments(0, in_features="4"), "in_features cannot be '4'"),
    (set_arguments(0, in_features=4.0), "in_features cannot be 4.0"),
    (set_arguments(0, bias="no"), "bias cannot be 'no'"),
    (set_arguments(0, bias=False), "state should have the fields ['weight']"),
    (set_arguments(3, eps=float("nan")), "eps cannot be nan"),
    (set_arguments(3, momentum=2), "BatchNorm: momentum must be from 0 to 1"),
    (set_arguments(4, dtype="O"), "dtype cannot be 'O'"),
    (set_arguments(6, num_heads=3), "num_heads must divide embed_dim"),
    (
        set_arguments(0, in_features=10**8),
        "0.weight of shape (4, 100000000), and the file has one of shape (4, 4)",
    ),
    (set_arguments(0, out_features=10**400), "out_features cannot be"),
    (set_arguments(1, hidden_size=10**5), "1.weight_ih_l0 of shape"),
    (set_arguments(1, num_layers=10**12), "1.weight_ih_l2 of shape (6, 2), and the file has none"),
    (set_arguments(2, kernel_size=[10**5, 10**5]), "2.weight of shape"),
    (set_arguments(2, padding=10**9), "padding cannot be"),
    (set_arguments(3, num_features=10**9), "3.running_mean of shape"),
    (set_arguments(4, normalized_shape=[10**5] * 2), "4.weight of shape"),
    (
        set_arguments(4, normalized_shape=[10**5] * 2, elementwise_affine=False),
        "state should have the fields []",
    ),
    (set_arguments(5, num_embeddings=10**9), "5.weight of shape"),
    (set_arguments(6, embed_dim=10**5), "6.in_proj_weight of shape"),
    (set_arguments(7, kernel_size=[10**9] * 2), "kernel_size cannot be"),
    (set_layer_fields(0, parts={"forward": RELU}), "'forward' is not a part of Dense"),
    (set_layer_fields(1, parts={"dropout": RELU}), "expected a Dropout"),
    (set_layer_fields(1, parts={}), "header is damaged"),
    (set_layer_fields(0, parts={}), "header is damaged"),
    (set_state(0, bias={"same_as": "0.weight"}), "0.bias cannot be the same as 0.weight"),
    (set_state(3, running_var={"same_as": "3.running_mean"}), "3.running_mean and 3.running_var differ"),
    (set_state(3, num_batches_tracked="trainable"), "cannot be trainable"),
    (set_layer_fields(8, same_as=""), "'' is not an earlier layer"),
    (set_layer_fields(8, same_as="8"), "'8' is not an earlier layer"),
    (append_parts({"same_as": "7"}, {"same_as": "9"}), "'9' is not an earlier layer"),
    (append_parts(nest_entry(RELU, 200)), "nested more than 50 deep"),
    (append_parts(*DEEPENING), "nested more than 50 deep"),
    (append_parts(*DOUBLING), "more than 10,000 layers"),
    (append_parts(*[{"same_as": "1"}] * 4000), "at 9: it requires more tensors than the file has"),
    (lambda header: header["model"].update(parts=[]), "the file has 0.bias, which the model lacks"),
    (append_parts(*[RELU] * 10**5), "more than 10,000 layers"),
    (nest_json_deeply, "header is damaged"),
    (lambda header: "[" + "[]," * 5 * 10**6 + "0]", "header is damaged"),
    (set_header_fields(model=RELU), "expected a Module"),
    (set_header_fields(model=[]), "at the root: a layer should have the fields"),
    (set_header_fields(model={"needs_code": "\x1b" * 10**6}), r"its model has \x1b"),
    (set_header_fields(input_columns="abc"), "header is damaged"),
    (set_header_fields(split_seed=-1), "header is damaged"),
    (set_header_fields(version="2"), "header is damaged"),
]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
def test_each_corruption_is_rejected_under_a_memory_limit(tmp_path):
    for index, (corrupt, _) in enumerate(CORRUPTIONS):
        nn.save(path := tmp_path / f"{index:02}", make_model())
        header = read_header(path)
        write_header(path, corrupt(header) or header)
    command = [sys.executable, "-m", "tests.io.test_damaged_models", tmp_path]
    messages = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    for index, ((_, expected), message) in enumerate(zip(CORRUPTIONS, messages, strict=True)):
        assert message.startswith(f"cannot load {tmp_path / f'{index:02}'}: ")
        assert expected in message and len(message) < 1500


def iter_json_slots(item):
    for key, child in item.items() if isinstance(item, dict) else enumerate(item):
        yield item, key
        if isinstance(child, dict | list):
            yield from iter_json_slots(child)


JSON = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2, 10**12, 0.5, float("inf"), "", "0", "same", "random", "Dense"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["same_as", "x"]), inner),
    max_leaves=3,
)


def test_any_header_mutation_gives_a_model_or_a_value_error(path):
    nn.save(path, original := make_model())
    text = json.dumps(read_header(path))

    @settings(max_examples=150)
    @given(st.integers(0, len(list(iter_json_slots(json.loads(text)))) - 1), JSON, st.booleans())
    def check(index, value, remove):
        header = json.loads(text)
        parent, key = list(iter_json_slots(header))[index]
        parent[key] = value
        if remove:
            del parent[key]
        write_header(path, header)
        try:
            loaded = load_model(path)
        except ValueError as error:
            assert str(error).startswith(f"cannot load {path}: ")
        else:
            np.testing.assert_equal(loaded.state_dict(), original.state_dict())
            assert repr(loaded).startswith("Sequential(")

    check()


def get_load_error(path):
    with pytest.raises(ValueError) as caught:
        load_model(path)
    return str(caught.value)


if __name__ == "__main__":
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MAX_EXTRA_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS,) * 2)  # terminates an infinite loop
    print(json.dumps([get_load_error(path) for path in sorted(Path(sys.argv[1]).iterdir())]))
    assert "this" not in sys.modules
