"""Compare the tabular estimators with gradient-boosted trees, on bundled tables or on your own CSV files."""

import argparse
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped, unused-ignore]
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from tinygrad_nn.sklearn import TabularClassifier, TabularRegressor

if TYPE_CHECKING or __package__:
    from .abstracts_data import DataError, normalise_labels, read_rows
else:  # run as a script
    from abstracts_data import DataError, normalise_labels, read_rows

BUNDLED_TABLES = ["breast_cancer", "diabetes", "digits", "iris", "wine"]
MISSING_MARKERS = ["", "?", "-", "na", "n/a", "#n/a", "nan", "null"]
FORMATTED_NUMBER = "\\W*\\d[\\d\\s.,'\u2019]*( \\w{1,5})?\\W*"  # with separators, a currency or a unit
MAX_NUMERIC_CLASSES, MIN_CLASS_SIZE, MIN_ROW_COUNT = 10, 4, 50
TREE_SETTINGS: list[dict[str, Any]] = [{}, {"learning_rate": 0.05, "early_stopping": True, "max_iter": 1000}]


def convert_column(cells: pd.Series, decimal: str) -> pd.Series:
    """Numbers if every cell is one, and otherwise text."""
    cells = cells.str.normalize("NFKC")
    cells = cells.mask(cells.str.lower().isin(MISSING_MARKERS))
    numbers = pd.to_numeric(cells.str.translate(str.maketrans(decimal + ".", "." + decimal)), errors="coerce")
    texts = cells[numbers.isna()].dropna()
    if texts.empty:
        return numbers
    is_mostly_numeric = numbers.count() > 9 * len(texts) or texts.str.fullmatch(FORMATTED_NUMBER).all()
    if is_mostly_numeric and cells.nunique() > MAX_NUMERIC_CLASSES:
        raise DataError(
            f"column {cells.name!r} has {texts.iloc[0]!r}, which is not a plain number. Pass --decimal, "
            "correct the cell, remove units and thousands separators, or --drop the column."
        )
    return cells


def load_table(name: str, args: argparse.Namespace) -> tuple[pd.DataFrame, pd.Series]:
    if name in BUNDLED_TABLES:
        return getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)  # type: ignore[no-any-return]
    rows = read_rows(Path(name), args.separator, args.encoding)
    header = [str(index + 1) for index in range(len(rows[0]))] if args.no_header else rows.pop(0)
    if len(rows) < MIN_ROW_COUNT or len(header) < 2 or len(set(header)) < len(header):
        raise DataError(
            f"{name} needs {MIN_ROW_COUNT} rows and at least 2 columns with distinct names. It has "
            f"{len(rows)} rows, and its first line has {header}. Delete any lines above the column names, "
            "or check --separator and --no-header."
        )
    if rows[-1][0].casefold() in ("total", "sum"):
        raise DataError(f"the last row of {name} starts with {rows[-1][0]!r}. Delete it, as it is no sample.")
    target = args.target or header[-1]
    if unknown := {target, *args.drop} - set(header):
        raise DataError(f"{name} has no column {unknown.pop()!r}. Its first line has {header}.")
    if target in args.drop or len(set(header) - set(args.drop)) < 2:
        raise DataError(f"--drop must leave the target, {target!r}, and at least one other column.")
    table = (
        pd.DataFrame(rows, columns=header).drop(columns=args.drop).apply(convert_column, args=[args.decimal])
    )
    y = table.pop(target)
    if (is_invalid := y.isna() | y.isin([np.inf, -np.inf])).any():
        raise DataError(
            f"row {is_invalid.argmax() + 1} of {name} has no {target!r}. Fill it in, or drop the row."
        )
    return table, y if y.dtype.kind in "if" else pd.Series(normalise_labels(list(y)), name=target)


def make_trees(X: pd.DataFrame, is_classification: bool, **settings: Any) -> Any:
    """The trees accept at most 255 categories in a column."""
    text_columns = make_column_selector(dtype_exclude="number")(X)
    encoder = OrdinalEncoder(max_categories=250, handle_unknown="use_encoded_value", unknown_value=np.nan)
    trees = HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor
    return make_pipeline(
        make_column_transformer((encoder, text_columns), remainder="passthrough"),
        trees(categorical_features=np.arange(X.shape[1]) < len(text_columns), **settings),
    )


def compare_models(name: str, args: argparse.Namespace) -> float:
    """Print the mean test losses over the splits, and return the ratio of ours to the better trees'."""
    X, y = load_table(name, args)
    X = X.dropna(axis=1, how="all")
    is_classification = y.dtype.kind not in "if" or (
        y.nunique() <= MAX_NUMERIC_CLASSES and not args.regression
    )
    if is_classification:
        y = y.astype(str)
        if y.nunique() < 2 or y.value_counts().min() < MIN_CLASS_SIZE:
            raise DataError(
                f"the target {y.name!r} needs at least 2 classes of {MIN_CLASS_SIZE} rows each, and the "
                f"rarest are {y.value_counts().tail(3).to_dict()}. Drop rare classes, or check --target."
            )
    losses, seconds = np.zeros((2, args.splits, 1 + len(TREE_SETTINGS)))
    for seed in range(args.splits):
        X_train, X_test, y_train, y_test = train_test_split(
            X, y, stratify=y if is_classification else None, random_state=args.seed + seed
        )
        models = [(TabularClassifier if is_classification else TabularRegressor)(random_state=0)]
        models += [make_trees(X, is_classification, random_state=0, **settings) for settings in TREE_SETTINGS]
        for index, model in enumerate(models):
            start = time.perf_counter()
            model.fit(X_train, y_train)
            seconds[seed, index] = time.perf_counter() - start
            if is_classification:
                losses[seed, index] = log_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
            else:
                losses[seed, index] = root_mean_squared_error(y_test, model.predict(X_test))
    text_count, metric = (
        X.select_dtypes(exclude="number").shape[1],
        "log loss" if is_classification else "RMSE",
    )
    print(
        f"{Path(name).stem}: {len(X):,} rows, {X.shape[1]} columns ({text_count} of text), target {y.name!r}"
    )
    losses, seconds = losses.mean(axis=0), seconds.mean(axis=0)
    for label, loss, duration in zip(
        ["networks", "default trees", "early-stopped trees"], losses, seconds, strict=True
    ):
        print(f"  {label:20} {metric} {loss:<10.4g} fit in {duration:.1f} s")
    ratio = float(losses[0] / losses[1:].min())
    print(f"  ratio to the better trees: {ratio:.3f}", flush=True)
    return ratio


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--data",
        nargs="+",
        default=["breast_cancer"],
        help=f"CSV files, or any of {', '.join(BUNDLED_TABLES)}",
    )
    add("--target", help="the column to predict (default: the last)")
    add("--drop", nargs="+", default=[], metavar="COLUMN", help="columns to ignore")
    add(
        "--regression",
        action="store_true",
        help=f"also if the target has at most {MAX_NUMERIC_CLASSES} numbers",
    )
    add(
        "--no-header", action="store_true", help="the first line is data, and the columns are named 1, 2, ..."
    )
    add("--separator", help="the files' separator, if pandas does not detect it")
    add(
        "--decimal",
        default=".",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark (default: a point)",
    )
    add("--encoding", default="utf-8-sig", help="the files' encoding, if not UTF-8")
    add("--splits", type=int, default=1, help="the number of random splits, each of which tests on a quarter")
    add("--seed", type=int, default=0, help="the seed of the first split")
    args = parser.parse_args(argv)
    if args.splits < 1:
        parser.error("--splits must be at least 1")
    try:
        ratios = [compare_models(name, args) for name in args.data]
    except DataError as error:
        raise SystemExit(f"error: {error}") from error
    if len(ratios) > 1:
        print(f"geometric mean of the ratios: {np.exp(np.log(ratios).mean()):.3f}")


if __name__ == "__main__":
    main()
