"""New pickles name no defining module, and released ones open in a process that has imported nothing."""

import doctest
import inspect
import json
import pickle
import pickletools
import pkgutil
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tinygrad_nn as nn
from tests.io.released.cases import CASES, get_public_name
from tests.io.test_released_files import ARCHIVES, list_cases
from tinygrad_nn import plot
from tinygrad_nn.io.pickle_migration import INTERNAL_NAMES

ROOT = Path(__file__).parents[2]
STABLE_MODULE = re.compile(r"tinygrad_nn((\.plot|\.sklearn)?\.api\.\w+)?")
pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")


def list_library_globals(pickled):
    """The (module, name) pairs of this library that `pickled` refers to."""
    memo, stack, pairs = [], [None], set()
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name == "MEMOIZE":
            memo.append(stack[-1])
        elif opcode.name != "FRAME":
            if opcode.name == "STACK_GLOBAL":
                pairs.add(tuple(stack[-2:]))
            stack.append(memo[argument] if opcode.name.endswith("BINGET") else argument)
    return sorted(pair for pair in pairs if pair[0].startswith("tinygrad_nn"))


def list_unstable_globals(value):
    pairs = list_library_globals(pickle.dumps(value))
    return [pair for pair in pairs if not STABLE_MODULE.fullmatch(pair[0])]


def run_python(code, stdin=b""):
    result = subprocess.run([sys.executable, "-c", code], input=stdin, capture_output=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def test_list_library_globals_finds_the_defining_modules_of_a_released_pickle():
    assert list_library_globals(ARCHIVES["0.2.0"]["jit_model.pickle"])[:3] == [
        ("tinygrad_nn.autograd.core", "Tensor"),
        ("tinygrad_nn.autograd.random", "Random"),
        ("tinygrad_nn.jit.function", "Jitted"),
    ]


@pytest.mark.parametrize("name", [name for version, name in list_cases(".pickle") if version == "0.2.0"])
def test_new_pickle_has_only_stable_names(name):
    for package in CASES[name].requires:
        pytest.importorskip(package)
    nn.manual_seed(0)
    is_slow_to_build = name in {"compiled", "compiled_predict", "estimator_streamed", "film", "jit_native"}
    value = pickle.loads(ARCHIVES["0.2.0"][f"{name}.pickle"]) if is_slow_to_build else CASES[name].build()
    assert list_unstable_globals(value) == []


def test_every_public_object_has_a_stable_name_and_its_source():
    estimators = pytest.importorskip("tinygrad_nn.sklearn")
    for package in nn, plot, estimators:
        for name in package.__all__:
            if callable(value := getattr(package, name)):
                assert list_unstable_globals(value) == []
                assert pickle.loads(pickle.dumps(value)) is value
                assert re.search(rf"^(class|def) {name}\b", inspect.getsource(value), re.MULTILINE), name


@pytest.mark.parametrize("location", [value for names in INTERNAL_NAMES.values() for value in names.values()])
def test_internal_name_points_at_an_object(location):
    if location.startswith("sklearn"):
        pytest.importorskip("sklearn")
    assert list_unstable_globals(pkgutil.resolve_name(f"tinygrad_nn.{location}")) == []


def test_unbound_tensor_method_of_0_2_0_resolves():
    pickled = b"cbuiltins\ngetattr\n(ctinygrad_nn.autograd.methods\n_Methods\nVreshape\ntR."
    assert pickle.loads(pickled) is nn.Tensor.reshape


def test_help_and_doctest_find_a_public_class():
    assert "forward(" in pydoc.render_doc(nn.Dense, renderer=pydoc.plaintext)
    tests = doctest.DocTestFinder().find(inspect.getmodule(nn.Dense))
    assert any(test.name.endswith(".Dense") and test.examples for test in tests)


# Each unpickling runs after the library has been removed from `sys.modules`, as in a new process.
RESOLVE_NAMES = """
import json, pickle, sys
for pairs in json.load(sys.stdin):
    for name in [name for name in sys.modules if name.startswith("tinygrad_nn")]:
        del sys.modules[name]
    for module, name in pairs:
        value = pickle.loads(f"c{module}\\n{name}\\n.".encode())
        assert callable(value) and callable(sys.modules["tinygrad_nn"].jit), (module, name)
"""


def test_released_and_stable_names_resolve_before_any_import():
    pytest.importorskip("sklearn")
    released = {
        pair
        for members in ARCHIVES.values()
        for name, contents in members.items()
        if name.endswith((".pickle", ".reference"))
        for pair in list_library_globals(contents)
    }
    first_pairs = [
        ("tinygrad_nn.training.diagnosis.report", "LayerRow"),
        ("tinygrad_nn.plot.curves", "history"),
        *list_library_globals(pickle.dumps(get_public_name("sklearn.MLPRegressor"))),
    ]
    groups = [[pair] for pair in first_pairs] + [[("tinygrad_nn.jit.function", "jit"), *sorted(released)]]
    run_python(RESOLVE_NAMES, json.dumps(groups).encode())


def test_joblib_opens_a_released_model_without_importing_sklearn_or_matplotlib(tmp_path):
    pytest.importorskip("joblib")
    (path := tmp_path / "model.joblib").write_bytes(ARCHIVES["0.2.0"]["jit_model.pickle"])
    code = f"""
import joblib, sys
model = joblib.load({str(path)!r})
import tinygrad_nn
print(type(model.function) is tinygrad_nn.Sequential, callable(tinygrad_nn.jit))
print(sorted({{"sklearn", "matplotlib"}} & sys.modules.keys()))
"""
    assert run_python(code).split() == ["True", "True", "[]"]
