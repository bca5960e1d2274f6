"""Train LeNet-5 to classify 28 by 28 images of clothing into ten classes.

The data is Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT
licence: https://github.com/zalandoresearch/fashion-mnist
"""

import argparse
import gzip
import zlib
from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt
from numpy.typing import NDArray

from tinygrad_nn import (
    Adam,
    Conv2d,
    CrossEntropy,
    Dense,
    Flatten,
    History,
    MaxPool2d,
    Sequential,
    accuracy,
    manual_seed,
    plot,
    relu,
    softmax,
    train,
)

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
# The checksums that Zalando publishes. Debian recompresses its copies, so only downloads are checked.
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}
CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def get_data_directory() -> Path:
    """Debian's copy if it is installed, and else the user's cache, which is filled on first use."""
    if all((DEBIAN_DIRECTORY / name).is_file() for name in CHECKSUMS):
        return DEBIAN_DIRECTORY
    import pooch  # type: ignore[import-untyped, unused-ignore]

    cache = Path(pooch.os_cache("tinygrad_nn")) / "fashion-mnist"
    for name, checksum in CHECKSUMS.items():
        pooch.retrieve(URL + name, checksum, name, cache)
    return cache


def read_idx(path: Path) -> NDArray[np.uint8]:
    """Parse the magic number 0 0 8, the number of axes, their big-endian lengths, and the uint8 values."""
    try:
        raw = gzip.decompress(path.read_bytes())
        if raw[:3] != b"\0\0\x08":
            raise ValueError("the magic number is not that of unsigned bytes")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (gzip.BadGzipFile, zlib.error, EOFError, IndexError, ValueError) as error:
        raise ValueError(f"{path} is not a valid gzipped IDX file: {error}") from None


def read_split(directory: Path, split: str) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """Images of shape (n, 1, 28, 28) with pixels from 0 to 1, and their class indices."""
    images = read_idx(directory / f"{split}-images-idx3-ubyte.gz")
    return np.divide(images[:, None], 255, dtype=np.float32), read_idx(
        directory / f"{split}-labels-idx1-ubyte.gz"
    )


def lenet() -> Sequential:
    return Sequential(
        Conv2d(1, 6, 5, padding=2, activation=relu),
        MaxPool2d(2),
        Conv2d(6, 16, 5, activation=relu),
        MaxPool2d(2),
        Flatten(),
        Dense(16 * 5 * 5, 120, relu),
        Dense(120, 84, relu),
        Dense(84, 10),
        softmax,
    )


def print_epoch_loss(history: History) -> None:
    print(f"epoch {len(history.epoch_loss)}: loss {history.epoch_loss[-1]:.4f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of the four .gz files (Debian's, or a download)")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        directory = args.data or get_data_directory()
        training, (X_test, y_test) = read_split(directory, "train"), read_split(directory, "t10k")
    except (OSError, ValueError) as error:
        parser.error(f"{error}\nPass --data with a directory that contains {', '.join(CHECKSUMS)}.")

    manual_seed(args.seed)
    model = lenet()
    print(model)
    optimizer = Adam(model.parameters())
    history = train(
        model,
        CrossEntropy(),
        training,
        optimizer,
        epochs=args.epochs,
        batch_size=128,
        callbacks=[print_epoch_loss],
    )
    scores = model.predict(X_test)
    print(
        f"test accuracy {accuracy(scores, y_test):.2%} on {len(y_test):,} images, backend {history.backend}"
    )

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(15, 4.5), layout="constrained")
    plot.history(history, ax=left).set_title("Training")
    plot.confusion_matrix(scores, y_test, classes=CLASSES, ax=middle).set_title("Test set")
    plot.image_grid(X_test, scores, y_test, classes=CLASSES, ax=right).set_title("The first test images")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "lenet.png")
    plt.close(figure)
    print(f"Saved {args.out / 'lenet.png'}")


if __name__ == "__main__":
    main()
