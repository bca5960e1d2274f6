import errno
import os
import pickle
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import tinygrad_nn as nn
from tests.io.headers import read_header, write_header
from tinygrad_nn import load, load_model, save
from tinygrad_nn.autograd.state import assign


def make_model():
    return nn.Sequential(nn.Dense(3, 4), nn.BatchNorm(4), nn.relu, nn.Dropout(0.25), nn.Dense(4, 2))


def make_trained_pair(**options):
    model, rng = make_model(), np.random.default_rng(0)
    optimizer = nn.Adam(model.parameters(), lr=0.01, **options)
    data = rng.normal(size=(8, 3)), rng.normal(size=(8, 2))
    nn.train(model, nn.MSELoss(), data, optimizer, batch_size=4, backend="numpy")
    return model, optimizer


def pickle_state(model, optimizer):
    return pickle.dumps((model, optimizer))


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, tinygrad_nn; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "numpy" in loaded
    assert not loaded & {"safetensors", "onnx", "sklearn", "scipy", "matplotlib", "llvmlite", "tqdm"}


def test_weights_statistics_and_metadata_round_trip(path):
    (model, optimizer), other = make_trained_pair(), make_model()
    save(path, model, optimizer, {"score": np.float32(0.5), "classes": np.array(["é", "b"]), "no": None})
    assert load(path, other) == {"score": 0.5, "classes": ["é", "b"], "no": None}
    np.testing.assert_equal(other.state_dict(), model.state_dict())
    assert other.state_dict()["1.num_batches_tracked"].shape == ()


def test_step_after_load_raises_the_eval_mode_error(path):
    model = nn.Sequential(nn.Dense(3, 2), nn.Dropout())
    save(path, model)
    assert load(path, model) == {}
    for loaded in (model, load_model(path)):
        loaded(np.ones((2, 3))).sum().backward()
        with pytest.raises(RuntimeError, match="eval mode"):
            nn.SGD(loaded.parameters()).step()


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float64])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_any_dtype_shape_and_memory_order(path, dtype, shape):
    values = np.arange(np.prod(shape)).reshape(shape[::-1]).T.astype(dtype)
    model, other = nn.Module(), nn.Module()
    model.x, other.x = nn.Tensor(np.zeros(shape, dtype)), nn.Tensor(np.zeros(shape, dtype))
    assign(model.x, values)  # keeps the column order, as an optimiser's update may
    assert shape != (2, 3) or not model.x.read().flags.c_contiguous
    save(path, model)
    load(path, other)
    assert_array_equal(other.x.data, values, strict=True)


def test_shared_weights_stay_shared_and_must_agree(path):
    def make_tied_model():
        model = nn.Sequential(nn.Dense(2, 2), nn.Dense(2, 2))
        model[1].weight = model[0].weight
        return model

    model, other = make_tied_model(), make_tied_model()
    save(path, model, nn.Adam(model.parameters()))
    load(path, other, nn.Adam(other.parameters()))
    assert other[0].weight is other[1].weight
    assert_array_equal(other[1].weight.data, model[0].weight.data)
    save(path, nn.Sequential(nn.Dense(2, 2), nn.Dense(2, 2)))
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight differ"):
        load(path, other)


def test_save_waits_for_another_threads_step(path):
    """The update rule starts a save on another thread after the first parameter has been assigned."""
    model = nn.Module()
    model.first, model.second = nn.Tensor(0.0, True), nn.Tensor([0.0], True)

    class Decrement(nn.Optimizer):
        def update(self, param, grad, state):
            if param.ndim:
                saver.start()
                saver.join(timeout=0.1)
            return param - 1, state

    optimizer = Decrement(model.parameters(), lr=1)
    saver = threading.Thread(target=save, args=(path, model, optimizer))
    (model.first + model.second).backward()
    optimizer.step()
    saver.join()
    np.testing.assert_equal(load_file(path), {"first": -1, "second": [-1], "optimizer/counter": 1})


def test_adam_keeps_its_moments(path):
    def step(model, optimizer, gradient):
        (gradient * model.w).backward()
        optimizer.step()

    first, second = nn.Module(), nn.Module()
    first.w, second.w = nn.Tensor(0.0, True), nn.Tensor(5.0, True)
    old, new = nn.Adam([first.w], lr=0.1), nn.Adam([second.w])
    step(first, old, 1)
    save(path, first, old)
    load(path, second, new)
    step(second, new, -1)
    assert second.w.item() == pytest.approx(-0.0947368, abs=1e-7)


def test_optimizer_state_is_restored_in_any_parameter_order(path):
    (model, old), other = (
        make_trained_pair(betas=(0.5, 0.75), weight_decay=0.125, clip_norm=2.0),
        make_model(),
    )
    old.lr = 0.25
    new = nn.Adam(other.parameters()[::-1], lr=nn.cosine_schedule(1, 10))
    save(path, model, old)
    load(path, other, new)
    assert (new.lr, new.betas, new.weight_decay, new.clip_norm, new.steps) == (0.25, (0.5, 0.75), 0.125, 2, 2)
    assert_array_equal(new.state[other[0].weight]["exp_avg"].data, old.state[model[0].weight]["exp_avg"].data)


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_every_bit_generator_resumes(path, kind):
    (model, old), (other, new) = make_trained_pair(), make_trained_pair()
    old.rng = np.random.Generator(getattr(np.random, kind)(1))
    old.rng.integers(100, size=3, dtype=np.uint32)  # leaves half a word in the buffer
    save(path, model, old)
    load(path, other, new)
    assert_array_equal(new.rng.permutation(50), old.rng.permutation(50))


def test_mismatch_error_lists_every_key_and_changes_nothing(path):
    model, optimizer = make_trained_pair()
    arrays = make_model().state_dict() | {"stray": np.zeros(1), "0.weight": np.zeros((3, 4))}
    del arrays["4.bias"], arrays["1.bias"]
    save_file(arrays, path)
    before = pickle_state(model.train(), optimizer)
    with pytest.raises(ValueError) as caught:
        load(path, model)
    for part in (str(path), "missing 4.bias", "missing 1.bias", "extra stray", "0.weight has shape (3, 4)"):
        assert part in str(caught.value)
    assert pickle_state(model, optimizer) == before


def make_header_edit(change):
    def edit(path):
        change(header := read_header(path))
        write_header(path, header)

    return edit


def make_overwrite(make_optimizer):
    return lambda path: save(path, model := make_model(), make_optimizer(model.parameters()))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:20]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(pickle.dumps(make_model())), "pickles are never opened"),
        (lambda path: save_file({"x": np.zeros(1)}, path, {"tinygrad_nn": "{"}), "damaged"),
        (make_header_edit(lambda header: header.update(version=4)), "version 4.*Upgrade"),
        (make_header_edit(lambda header: header["streams"]["3.stream"].pop("draws")), "damaged"),
        (make_header_edit(lambda header: header["optimizer"]["groups"][0].update(lr=-1)), "lr must be"),
        (
            make_header_edit(lambda header: header["optimizer"]["rng"].update(bit_generator="seed")),
            "with seed",
        ),
        (make_overwrite(lambda params: None), "no optimiser"),
        (make_overwrite(nn.AdamW), "AdamW, not Adam"),
        (make_overwrite(lambda params: nn.Adam(params, nn.step_schedule(1, 2))), "schedule"),
        (make_overwrite(lambda params: nn.Adam(params[1:])), "missing optimizer/0.weight/exp_avg"),
    ],
)
def test_invalid_file_raises_and_changes_nothing(path, corrupt, message):
    save(path, *make_trained_pair(eps=0.5))
    corrupt(path)
    model, optimizer = make_trained_pair()
    before = pickle_state(model.train(), optimizer)
    with pytest.raises(ValueError, match=f"net.safetensors.*{message}"):
        load(path, model, optimizer)
    assert pickle_state(model, optimizer) == before


def test_invalid_paths_and_arguments(path):
    for call in (save, load):
        with pytest.raises(FileNotFoundError, match="nowhere"):
            call(path.parent / "nowhere" / "x", make_model())
        with pytest.raises(OSError, match=path.parent.name):
            call(path.parent, make_model())
        with pytest.raises(TypeError, match=r"\(path, model, optimizer\)"):
            call(make_model(), path)
    with pytest.raises(TypeError, match=r"metadata\['a'\]\[0\] is a set"):
        save(path, make_model(), metadata={"a": [{1}]})
    with pytest.raises(TypeError, match="key 0"):
        save(path, make_model(), metadata={"names": {0: "cat"}})
    assert not list(path.parent.iterdir())


posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")


@posix_only
def test_links_and_permissions_survive_a_save(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    umask = os.umask(0o027)
    try:
        save(link, make_model())
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o664)
        save(link, make_model(), metadata={"second": True})
    finally:
        os.umask(umask)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o664
    assert load(path, make_model()) == {"second": True}
    assert sorted(path.parent.iterdir()) == [link, path]


def test_saving_over_a_file_that_is_open_on_windows_names_the_file(path, monkeypatch):
    def deny_access(source, target):
        raise PermissionError(errno.EACCES, "Access is denied", os.fspath(source), None, os.fspath(target))

    path.write_bytes(b"previous")
    if os.name != "nt":
        monkeypatch.setattr(Path, "replace", deny_access)
    with open(path, "rb"), pytest.raises(PermissionError, match="has the file open, close it") as caught:
        save(path, make_model())
    assert caught.value.filename == str(path) and ".tmp" not in str(caught.value)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"previous"


def test_a_read_only_file_is_not_replaced(path, monkeypatch):
    path.write_bytes(b"previous")
    path.chmod(0o444)
    # The superuser may write anywhere, so emulate the file's owner.
    monkeypatch.setattr(os, "access", lambda name, mode: bool(os.stat(name).st_mode & stat.S_IWUSR))
    with pytest.raises(PermissionError, match="read-only"):
        save(path, make_model())
    assert path.read_bytes() == b"previous"


@posix_only
@pytest.mark.parametrize("killed", [True, False])
def test_interrupted_write_leaves_the_previous_file_intact(path, killed):
    save(path, make_model())
    before = path.read_bytes()
    # At its limit on file size the system kills the process or, if the signal is ignored, fails the write.
    code = f"""if True:
        import resource, signal, sys, safetensors.numpy, tinygrad_nn as nn
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        nn.save(sys.argv[1], nn.Dense(300, 300))
    """
    child = subprocess.run([sys.executable, "-B", "-c", code, path], capture_output=True, text=True)
    assert child.returncode < 0 if killed else "File too large" in child.stderr
    assert path.read_bytes() == before
    assert [other.stat().st_size for other in path.parent.iterdir() if other != path] == [100_000] * killed
