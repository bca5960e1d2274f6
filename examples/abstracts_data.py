"""Data for abstracts.py, transformer.py and tables.py: the arXiv files, local or downloaded, or a CSV file.

The arXiv files were collected from the arXiv API by Rasmi Elasmar (github.com/rasmi/arxiv-classifier).
Their labels are arXiv's categories.
"""

import csv
import json
import unicodedata
from pathlib import Path

import pandas as pd  # type: ignore[import-untyped, unused-ignore]
import pooch  # type: ignore[import-untyped, unused-ignore]

URL = "https://raw.githubusercontent.com/rasmi/arxiv-classifier/337812326bb9b0235127d834d9ee921609fd349b/articles/"
SHA256 = {
    "astro-ph.CO.json": "68477191edd079b23ca06832f961fbe9a2da06410e4d9d3d39aa2d0348330710",
    "astro-ph.EP.json": "d94a024471f1bab07c7853a82da1df3bfe664b750e91ae077e3b04704c5cbadf",
    "astro-ph.GA.json": "3a06a1066f8cfb8ba0f29dc69d096d119f8a714da73d39bff2bb2becc7f3b3bb",
    "astro-ph.HE.json": "23aa1b55428390182674935106ae4b208d5652e593417afe06f55807d97307f1",
    "astro-ph.IM.json": "e70986ea01091efcd28523814ed7b51d8f73f7f080754c58773eb60deecf9901",
    "astro-ph.SR.json": "189ef7f3ce1468528b0e860a96769bd16972c63f352d3b3f9fcf9e8fbd5cff66",
}

type LabelledTexts = tuple[list[str], list[str]]  # texts, and a label for each


class DataError(Exception):
    """Invalid input data. The message names the cause and the fix."""


def download_arxiv(cache: Path | None = None) -> list[Path]:
    """The arXiv files. Each is fetched unless the cache has a copy with a matching checksum."""
    store = pooch.create(cache or pooch.os_cache("tinygrad_nn"), URL, registry=SHA256)
    try:
        return [Path(store.fetch(name)) for name in SHA256]
    except (OSError, ValueError) as error:
        raise DataError(
            f"could not download the abstracts into {store.abspath}: {error}\n"
            f"Try again, or save the files of {URL} in a directory and pass it as --data."
        ) from error


def find_arxiv_files(directory: Path | None, cache: Path | None) -> list[Path]:
    return (
        download_arxiv(cache) if directory is None else sorted(directory.glob("*.json", case_sensitive=False))
    )


def read_arxiv(files: list[Path]) -> LabelledTexts:
    """Only the abstract is kept: in these files, dates and ids would leak the label."""
    if not files:
        raise DataError("the directory has no .json files. Pass the directory of the arXiv files as --data.")
    texts, labels = [], []
    for file in files:
        try:
            for article in json.loads(file.read_bytes())["articles"]:
                texts.append(article["summary"] or "")
                labels.append(str.strip(article["category"]))  # a TypeError unless it is a string
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"{file} is not a list of articles with a summary and a category ({error!r}). "
                "Fetch it again, or move it out of the directory."
            ) from error
    return texts, labels


def normalise_labels(labels: list[str]) -> list[str]:
    """Merge labels that differ only in Unicode normalisation, and reject other variants of one spelling."""
    forms: dict[str, str] = {}  # the first spelling of each normal form
    labels = [forms.setdefault(unicodedata.normalize("NFKC", label), label) for label in labels]
    spellings: dict[str, str] = {}
    for label in labels:
        key = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
        if (first := spellings.setdefault(key, label)) != label:
            raise DataError(
                f"the labels {first!r} and {label!r} differ only in case, spacing or a final period. "
                "Spell them alike if they are one class, or rename one."
            )
    return labels


def read_rows(file: Path, separator: str | None, encoding: str) -> list[list[str]]:
    """The rows that are not blank. pandas detects the separator if `separator` is None."""
    try:
        # The header is read as a row: otherwise pandas treats a surplus cell as an index and shifts the rest.
        cells = pd.read_csv(
            file,
            sep=separator,
            engine="python",
            encoding=encoding,
            header=None,
            dtype=str,
            keep_default_na=False,
        )
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"could not decode {file}: {error}. Name its --encoding, such as cp1252 or utf-16."
        ) from error
    except OSError as error:
        raise DataError(
            f"could not open {file}: {error.strerror}. Check the path given as --data."
        ) from error
    except (ValueError, csv.Error) as error:
        raise DataError(
            f"could not read {file} as a table: {error}. Put the column names in the first line, "
            "quote texts that contain the separator, or pass --separator."
        ) from error
    rows = [[cell.strip() for cell in row] for row in cells.fillna("").to_numpy()]
    return [row for row in rows if any(row)] or [[]]


def read_csv(
    file: Path, text: str, label: str, separator: str | None = None, encoding: str = "utf-8-sig"
) -> LabelledTexts:
    """The named columns."""
    header, *rows = read_rows(file, separator, encoding)
    names = [name.casefold() for name in header]
    for option, name in ("--text", text), ("--label", label):
        if names.count(name.casefold()) != 1:
            raise DataError(
                f"{file} needs one column named {name!r}, and its first line has {header}. "
                f"Choose one with {option}, delete any lines above the column names, or pass --separator."
            )
    texts, labels = ([row[names.index(name.casefold())] for row in rows] for name in (text, label))
    if "" in labels:
        row = labels.index("")
        raise DataError(
            f"text {row + 1} of {file}, {texts[row][:40]!r}, has no {label!r}. Fill it in, or drop the row."
        )
    return texts, labels
