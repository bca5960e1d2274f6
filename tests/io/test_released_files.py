"""Each release's pickles and files open, and compute what they did in that release. See `released/`."""

import json
import math
import pickle
import zipfile
from pathlib import Path

import pytest

import tinygrad_nn as nn
from tests.io.released.cases import CASES, METADATA, OPTIMIZER_RUNS, RUNS, get_public_name
from tests.io.released.generate import to_json


def read_archive(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


ARCHIVES = {path.stem: read_archive(path) for path in sorted(Path(__file__).parent.glob("released/*.zip"))}
pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")


def list_cases(suffix):
    return [
        (version, name.removesuffix(suffix))
        for version, members in ARCHIVES.items()
        for name in members
        if name.endswith(suffix)
    ]


def flatten(value, key=""):
    if not isinstance(value, dict | list):
        return {key: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for index, item in items for path, leaf in flatten(item, f"{key}/{index}").items()}


def assert_matches_release(version, name, observed):
    actual = flatten(json.loads(to_json(observed)))
    expected = flatten(json.loads(ARCHIVES[version][f"{name}.json"]))
    assert actual.keys() == expected.keys()
    tolerance = CASES[name].tolerance
    for key, leaf in expected.items():
        if type(leaf) is float:
            assert math.isclose(actual[key], leaf, rel_tol=tolerance, abs_tol=tolerance / 100), key
        else:
            assert actual[key] == leaf, key


def test_every_release_has_an_archive():
    assert ARCHIVES.keys() >= {"0.1.0", "0.2.0"}


@pytest.mark.parametrize(("version", "name"), list_cases(".json"))
def test_pickle_computes_the_released_values(version, name):
    for package in CASES[name].requires:
        pytest.importorskip(package)
    value = pickle.loads(ARCHIVES[version][f"{name}.pickle"])
    repickled = pickle.loads(pickle.dumps(value))
    assert_matches_release(version, name, CASES[name].observe(value))
    if name not in {"film", *OPTIMIZER_RUNS}:  # the former is slow, and other runs cover the latter's classes
        assert_matches_release(version, name, CASES[name].observe(repickled))


@pytest.mark.parametrize("version", ARCHIVES)
def test_unpickled_run_compiles(version):
    pair = pickle.loads(ARCHIVES[version]["compiled.pickle"])
    assert_matches_release(version, "compiled", RUNS["compiled"].observe(pair, "native"))


@pytest.mark.parametrize(("version", "name"), list_cases(".reference"))
def test_pickled_reference_resolves_to_the_public_name(version, name):
    if name.startswith("sklearn."):
        pytest.importorskip("sklearn")
    assert pickle.loads(ARCHIVES[version][f"{name}.reference"]) is get_public_name(name)


@pytest.mark.parametrize(
    ("version", "name", "source"),
    [(*case, "released file") for case in list_cases(".safetensors")]
    + [(*case, "saved pickle") for case in list_cases(".safetensors") if case[1] not in OPTIMIZER_RUNS],
)
def test_file_resumes_the_released_run(path, version, name, source):
    run = RUNS[name]
    if source == "released file":
        path.write_bytes(ARCHIVES[version][f"{name}.safetensors"])
    else:
        nn.save(path, *pickle.loads(ARCHIVES[version][f"{name}.pickle"]), METADATA)
    nn.manual_seed(1)  # the release built its model with seed 0
    models = [run.make_model()]
    if run.has_user_code or (version, source) == ("0.1.0", "released file"):
        with pytest.raises(ValueError, match=r"load\(path, model\)"):
            nn.load_model(path)
    elif name not in OPTIMIZER_RUNS:
        models.append(nn.load_model(path))
    for model in models:
        optimizer = run.make_optimizer(model.parameters())
        assert nn.load(path, model, optimizer) == METADATA
        assert_matches_release(version, name, run.observe((model, optimizer)))


def test_file_of_0_2_0_is_rejected_by_a_model_with_another_head_count(path):
    path.write_bytes(ARCHIVES["0.2.0"]["attention.safetensors"])
    model = RUNS["attention"].make_model()
    model[0].num_heads = 4
    with pytest.raises(ValueError, match="num_heads=2 in the file and num_heads=4 in the model"):
        nn.load(path, model)
