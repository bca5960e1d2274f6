import gzip
import hashlib
import re
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pooch
import pytest

from examples import lenet

INSTALLED_DIRECTORY = lenet.DEBIAN_DIRECTORY


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


@pytest.fixture
def directory(tmp_path):
    """A small set in Fashion-MNIST's format, where the class is the height of a bright band."""
    directory, rng = tmp_path / "data", np.random.default_rng(0)
    directory.mkdir()
    for split, count in (("train", 60), ("t10k", 20)):
        labels = np.arange(count) % 10
        band = np.arange(28)[:, None] // 3 == labels[:, None, None]
        write_idx(
            directory / f"{split}-images-idx3-ubyte.gz", rng.integers(0, 56, (count, 28, 28)) + 200 * band
        )
        write_idx(directory / f"{split}-labels-idx1-ubyte.gz", labels)
    return directory


@pytest.fixture(autouse=True)
def downloads(directory, tmp_path, monkeypatch):
    """The paths requested from a loopback server, which replaces the real URL in every test here."""
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requested_paths.append(self.path)

    with HTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=directory)) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(lenet, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(lenet, "DEBIAN_DIRECTORY", tmp_path / "absent")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield requested_paths
        server.shutdown()
        thread.join()


def test_it_learns_from_a_directory_and_saves_a_figure(directory, downloads, tmp_path, capsys):
    lenet.main(["--data", str(directory), "--epochs", "7", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 7 and losses == sorted(set(losses), reverse=True)
    assert float(re.search(r"test accuracy (\S+)% on 20 images, backend", printed)[1]) > 30  # chance is 10
    assert "61,706 parameters" in printed and str(tmp_path / "lenet.png") in printed
    assert (tmp_path / "lenet.png").read_bytes().startswith(b"\x89PNG") and not downloads


def test_a_download_is_cached_and_a_damaged_copy_is_fetched_again(directory, downloads, monkeypatch):
    checksums = {
        name: f"md5:{hashlib.md5((directory / name).read_bytes()).hexdigest()}" for name in lenet.CHECKSUMS
    }
    monkeypatch.setattr(lenet, "CHECKSUMS", checksums)
    cache = lenet.get_data_directory()
    assert lenet.get_data_directory() == cache and downloads == [f"/{name}" for name in checksums]
    (cache / "t10k-images-idx3-ubyte.gz").write_bytes(b"damaged")
    np.testing.assert_equal(
        lenet.read_split(lenet.get_data_directory(), "t10k"), lenet.read_split(directory, "t10k")
    )
    assert len(downloads) == 5


def test_a_download_that_fails_its_checksum_is_not_kept(tmp_path, capsys):
    with pytest.raises(SystemExit):
        lenet.main([])
    assert re.search(r"MD5 hash.*does not match.*Pass --data", capsys.readouterr().err, re.DOTALL)
    assert not list((tmp_path / "cache" / "fashion-mnist").iterdir())


def test_installed_copy_is_used_without_a_download(directory, downloads, monkeypatch):
    monkeypatch.setattr(lenet, "DEBIAN_DIRECTORY", directory)
    assert lenet.get_data_directory() == directory and not downloads


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b"<html>"),
        lambda path: path.write_bytes(path.read_bytes()[:-20]),
        lambda path: path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:-1])),
        lambda path: path.write_bytes(gzip.compress(b"text")),
    ],
)
def test_a_missing_or_damaged_file_is_named(corrupt, directory, capsys):
    path = directory / "train-images-idx3-ubyte.gz"
    corrupt(path)
    with pytest.raises(SystemExit):
        lenet.main(["--data", str(directory)])
    assert str(path) in capsys.readouterr().err


@pytest.mark.skipif(not INSTALLED_DIRECTORY.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_test_set_reads_as_ten_equal_classes():
    images, labels = lenet.read_split(INSTALLED_DIRECTORY, "t10k")
    assert (images.shape, images.dtype, images.min(), images.max()) == ((10_000, 1, 28, 28), np.float32, 0, 1)
    assert np.bincount(labels).tolist() == [1000] * 10
