"""Classify research articles by their abstracts, or the texts of your own CSV file, from a bag of words."""

import argparse
import time
import warnings
from collections import Counter
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import snowballstemmer  # type: ignore[import-untyped, unused-ignore]
from matplotlib import pyplot as plt
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from tinygrad_nn import (
    Adam,
    CrossEntropy,
    Dense,
    Dropout,
    History,
    Sequential,
    accuracy,
    manual_seed,
    onecold,
    plot,
    relu,
    softmax,
    train,
)

if TYPE_CHECKING or __package__:
    from . import abstracts_data as data
else:  # run as a script
    import abstracts_data as data

HIDDEN_SIZE, BATCH_SIZE, PATIENCE, MIN_TEXTS_PER_CLASS = 64, 64, 5, 10
SVM_FEATURES = "TF-IDF, 1- and 2-grams"
WORD_PATTERN = (
    r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0eff]{2,}"  # \w alone omits accents and Indic vowel signs
)


def stem_texts(texts: list[str], language: str) -> list[str]:
    """Lower-case `texts`, remove punctuation and English stop words, and stem each word."""
    stop_words = "english" if language == "english" else None
    words = CountVectorizer(token_pattern=WORD_PATTERN, stop_words=stop_words).build_analyzer()
    stem = cache(snowballstemmer.stemmer(language).stemWord)
    return [" ".join(map(stem, words(text))) for text in texts]


def make_vectorisers(characters: bool) -> dict[str, Any]:
    common_options: dict[str, Any] = {"max_features": 50_000, "dtype": np.float32}
    common_options |= {"analyzer": "char_wb"} if characters else {"token_pattern": r"\S+"}
    return {
        "presence": CountVectorizer(binary=True, **common_options),
        "counts": CountVectorizer(**common_options),
        "TF-IDF": TfidfVectorizer(sublinear_tf=True, **common_options),
        "presence, 1- and 2-grams": CountVectorizer(binary=True, ngram_range=(1, 2), **common_options),
        "TF-IDF, 1- and 2-grams": TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), **common_options),
    }


def fit(X: Any, y: Any, classes: int, **options: Any) -> tuple[Sequential, History]:
    """`X` is a SciPy sparse matrix, and is never converted to a dense array."""
    manual_seed(0)
    model = Sequential(
        Dense(X.shape[1], HIDDEN_SIZE, relu), Dropout(0.5), Dense(HIDDEN_SIZE, classes), softmax
    )
    optimizer = Adam(model.parameters(), lr=0.003, lazy=True)  # updates only the words of each batch
    loss = CrossEntropy(label_smoothing=0.1)
    return model, train(model, loss, (X, y), optimizer, batch_size=BATCH_SIZE, **options)


def find_best_epoch(history: History) -> int:
    """The last epoch with the best validation accuracy, counted from 1. The loss is lowest at another one."""
    scores = history.val_metrics["accuracy"]
    return len(scores) - int(np.argmax(scores[::-1]))


def has_stopped_improving(history: History) -> bool:
    return len(history.val_loss) - find_best_epoch(history) >= PATIENCE


def split_texts(texts: list[str], y: Any) -> Any:
    return train_test_split(texts, y, test_size=0.2, stratify=y, random_state=0)


def vectorise_texts(vectoriser: Any, train_texts: list[str], test_texts: list[str]) -> tuple[Any, Any]:
    if not any(train_texts):
        raise data.DataError(
            "the training texts contain no words except stop words. Check the column given as --text."
        )
    return vectoriser.fit_transform(train_texts), vectoriser.transform(test_texts)


def select_features(
    texts: list[str], y: Any, classes: int, max_epochs: int, characters: bool
) -> tuple[str, History]:
    """The name of the vectoriser with the best validation accuracy, and its history. No test text is used."""
    train_texts, validation_texts, y_train, y_validation = split_texts(texts, y)
    histories, ranks = {}, {}
    print(f"{'features':25} columns  epochs  validation")
    for name, vectoriser in make_vectorisers(characters).items():
        X, X_validation = vectorise_texts(vectoriser, train_texts, validation_texts)
        _, run = fit(
            X,
            y_train,
            classes,
            epochs=max_epochs,
            validation=(X_validation, y_validation),
            metrics=[accuracy],
            callbacks=[has_stopped_improving],
        )
        score = max(run.val_metrics["accuracy"])
        histories[name], ranks[name] = run, (score, -min(run.val_loss))
        print(f"{name:25} {X.shape[1]:7,} {find_best_epoch(run):7} {score:11.2%}", flush=True)
    best = max(ranks, key=ranks.__getitem__)
    return best, histories[best]


def time_against_scikit_learn(X: Any, y: Any, classes: int, epochs: int, test: tuple[Any, Any]) -> None:
    peer = MLPClassifier(
        (HIDDEN_SIZE,),
        alpha=0,
        batch_size=min(BATCH_SIZE, len(y)),
        max_iter=epochs,
        n_iter_no_change=epochs,
        random_state=0,
    )
    start = time.perf_counter()
    fit(X, y, classes, epochs=epochs)
    middle = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        peer.fit(X, y)
    ours, theirs = middle - start, time.perf_counter() - middle
    print(f"tinygrad_nn: {epochs} epochs in {ours:.2f} s, {theirs / ours:.1f} times as fast as")
    print(
        f"scikit-learn's MLP: {peer.n_iter_} epochs in {theirs:.2f} s, test accuracy {peer.score(*test):.2%}"
    )


def load_texts(args: argparse.Namespace) -> data.LabelledTexts:
    if args.data is None or args.data.is_dir():
        texts, labels = data.read_arxiv(data.find_arxiv_files(args.data, args.cache))
    else:
        texts, labels = data.read_csv(args.data, args.text, args.label, args.separator, args.encoding)
    labels = data.normalise_labels(labels)
    counts = Counter(labels)
    if len(counts) < 2 or min(counts.values()) < MIN_TEXTS_PER_CLASS:
        raise data.DataError(
            f"the splits need at least 2 labels with {MIN_TEXTS_PER_CLASS} texts each, "
            f"and the rarest labels are {dict(counts.most_common()[-5:])}. "
            "Add texts, merge or drop rare labels, or check --label."
        )
    return texts, labels


def classify_texts(args: argparse.Namespace) -> None:
    texts, labels = load_texts(args)
    classes, y = np.unique(labels, return_inverse=True)
    train_texts, test, y_train, y_test = split_texts(stem_texts(texts, args.language), y)
    print(f"{len(train_texts):,} training and {len(test):,} test texts of {', '.join(classes)}")

    name, run = select_features(train_texts, y_train, len(classes), args.epochs, args.characters)
    epochs, vectoriser = find_best_epoch(run), make_vectorisers(args.characters)[name]
    X, X_test = vectorise_texts(vectoriser, train_texts, test)
    model, history = fit(X, y_train, len(classes), epochs=epochs)
    scores = model.predict(X_test)
    print(f"chosen: {name}, for {epochs} epochs on all the training texts, backend {history.backend}")
    svm_X, svm_X_test = vectorise_texts(make_vectorisers(args.characters)[SVM_FEATURES], train_texts, test)
    svm_score = LinearSVC(random_state=0).fit(svm_X, y_train).score(svm_X_test, y_test)
    print(f"test accuracy {accuracy(scores, y_test):.2%}; a linear SVM on {SVM_FEATURES} has {svm_score:.2%}")
    for text, stemmed_text in zip(args.predict, stem_texts(args.predict, args.language), strict=True):
        probabilities = model.predict(vectoriser.transform([stemmed_text]))
        print(f"{text!r}: {onecold(probabilities, classes)[0]} ({probabilities.max():.0%})")
    if args.time:
        time_against_scikit_learn(X, y_train, len(classes), epochs, (X_test, y_test))

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
    plot.history(run, ax=left).set_title(name)
    plot.confusion_matrix(scores, y_test, classes=classes, ax=right).set_title("Test set")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "abstracts.png")
    print(f"Saved {args.out / 'abstracts.png'}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a directory of the arXiv files, or a CSV file (default: download 18 MB)")
    add("--cache", type=Path, help="download directory (default: the user's cache directory)")
    add("--text", default="text", help="the CSV file's column of texts")
    add("--label", default="label", help="the CSV file's column of labels")
    add("--separator", help="the CSV file's separator, if pandas does not detect it")
    add("--encoding", default="utf-8-sig", help="the CSV file's encoding, if not UTF-8")
    add(
        "--language",
        default="english",
        choices=snowballstemmer.algorithms(),
        metavar="NAME",
        help="the stemmer's language",
    )
    add("--characters", action="store_true", help="count characters, for scripts without spaces")
    add(
        "--epochs",
        type=int,
        default=30,
        help="maximum number of epochs; early stopping monitors the validation accuracy",
    )
    add("--predict", nargs="+", default=[], metavar="TEXT", help="new texts to classify")
    add("--time", action="store_true", help="time the last fit again, against scikit-learn's MLP")
    add("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        classify_texts(args)
    except data.DataError as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
