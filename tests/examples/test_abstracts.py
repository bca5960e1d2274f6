import csv
import hashlib
import json
import re
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from matplotlib import pyplot as plt
from scipy import sparse

from examples import abstracts, abstracts_data
from examples.abstracts_data import DataError, read_csv

TOPICS = {
    "planets": "orbit transit rocky habitable moons",
    "stars": "flare dwarf corona pulsation convection",
}
EDGE_CASE_ROWS = [("", "a"), ("NA", "None"), ('one, two; "three"\nfour', "01"), ("звёзды 星系", "ё")]


def make_corpus(topics):
    rng = np.random.default_rng(0)
    return [
        (" ".join(rng.choice(words.split(), 6)), name) for name, words in topics.items() for _ in range(20)
    ]


def write_csv(path, rows, delimiter=",", encoding="utf-8", header=("text", "label")):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return path


@pytest.fixture(autouse=True)
def served_directory(tmp_path, monkeypatch):
    """A directory that a loopback server serves instead of the real URL, in every test."""
    directory = tmp_path / "served"
    directory.mkdir()
    for name in TOPICS:
        articles = [
            {"summary": text, "category": name} for text, label in make_corpus(TOPICS) if label == name
        ]
        (directory / f"{name}.json").write_text(json.dumps({"articles": articles}))
    checksums = {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(directory.iterdir())
    }
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        monkeypatch.setattr(abstracts_data, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(abstracts_data, "SHA256", checksums)
        monkeypatch.setattr(abstracts_data.pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield directory
        server.shutdown()
    plt.close("all")


def test_with_no_arguments_it_downloads_learns_and_caches(served_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sparse.csr_matrix, "toarray", None)  # the features must stay sparse
    abstracts.main([])
    printed = capsys.readouterr().out
    assert re.search("test accuracy 100.00%; a linear SVM.* 100.00%", printed) and "abstracts.png" in printed
    assert (tmp_path / "pictures" / "abstracts.png").exists()
    expected = abstracts_data.read_arxiv(sorted(served_directory.iterdir()))
    for file in served_directory.iterdir():
        file.unlink()
    assert abstracts_data.read_arxiv(abstracts_data.download_arxiv()) == expected


def test_a_failed_or_altered_download_names_the_cause(served_directory):
    (served_directory / "stars.json").write_text("{}")
    with pytest.raises(SystemExit, match=r"(?s)could not download.*SHA256.*stars\.json.*--data"):
        abstracts.main([])
    (served_directory / "stars.json").unlink()
    with pytest.raises(SystemExit, match=r"(?s)could not download.*404.*--data"):
        abstracts.main([])


def test_local_directory_is_not_cached_and_time_option_runs_scikit_learn(served_directory, tmp_path, capsys):
    abstracts.main(["--data", str(served_directory), "--epochs", "2", "--time"])
    assert re.search(r"tinygrad_nn: 2 epochs.*\nscikit-learn's MLP: 2 epochs", capsys.readouterr().out)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [("планета орбита", "किताब पानी", []), ("行星 轨道", "恒星 耀斑", ["--characters"])],
)
def test_other_scripts_empty_texts_and_unseen_words(first, second, options, tmp_path, capsys):
    file = write_csv(
        tmp_path / "own.csv", [*make_corpus({"x": first, "y": second}), ("", "x")], header=("body", "kind")
    )
    new = [first, second, "", "unseen"]
    abstracts.main(["--data", str(file), "--text", "Body", "--label", "kind", *options, "--predict", *new])
    predictions = dict(re.findall(r"'(.*)': (\w) \(\d+%\)", capsys.readouterr().out))
    assert list(predictions) == new and (predictions[first], predictions[second]) == ("x", "y")


def test_stem_texts_lowercases_removes_stop_words_and_stems():
    assert abstracts.stem_texts(["The Orbiting, of GALAXIES!", "किताब"], "english") == [
        "orbit galaxi",
        "किताब",
    ]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("blanks", [[], [(), ("", ""), (" ", "")]])
def test_read_csv_is_independent_of_delimiter_encoding_and_blank_rows(delimiter, encoding, blanks, tmp_path):
    file = write_csv(
        tmp_path / "own.csv",
        [*blanks, *EDGE_CASE_ROWS[:2], *blanks, *EDGE_CASE_ROWS[2:], *blanks],
        delimiter,
        encoding,
    )
    assert list(zip(*read_csv(file, "text", "label"), strict=True)) == EDGE_CASE_ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"body,label\nx,a\n", r"named 'text'.*\['body', 'label'\].*--text"),
        (b"text,label\nx,a\ny,\n", "text 2.*'y', has no 'label'"),
        (b"text,label\nx, y,a\n", "line 2.*quote"),
        (b"text,label\ncaf\xe9,a\n", "--encoding"),
        (b"", "could not read"),
        (b"text,label\n" + b"x,stars\ny,Stars\n" * 10, "'stars' and 'Stars' differ only"),
        (b"text,label\n" + b"x,stars\ny,stars.\n" * 10, "'stars' and 'stars.' differ only"),
        (b"text,label\nx,a\ny,b\n", "10 texts each"),
        (b"text,label\n" + b"the,a\n,b\n" * 10, "no words"),
    ],
)
def test_invalid_csv_error_names_the_cause(content, message, tmp_path):
    (tmp_path / "own.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        abstracts.main(["--data", "own.csv"])


def test_labels_that_differ_only_in_unicode_normalisation_are_one_class():
    labels = ["caf\xe9", "cafe\u0301", "a b", "\uff41\xa0b", "cafe"]
    assert abstracts_data.normalise_labels(labels) == ["caf\xe9", "caf\xe9", "a b", "a b", "cafe"]


def test_upper_case_extension_is_not_skipped(served_directory):
    (served_directory / "stars.json").rename(served_directory / "stars.JSON")
    assert set(abstracts_data.read_arxiv(abstracts_data.find_arxiv_files(served_directory, None))[1]) == set(
        TOPICS
    )


def test_invalid_path_error_names_the_cause(tmp_path):
    with pytest.raises(DataError, match=r"could not open missing\.csv"):
        read_csv("missing.csv", "text", "label")
    with pytest.raises(SystemExit, match=r"no \.json files"):
        abstracts.main(["--data", str(tmp_path)])
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(SystemExit, match=r"other\.json is not a list of articles"):
        abstracts.main(["--data", str(tmp_path)])
