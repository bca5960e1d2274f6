"""The benchmark workloads: networks, their data and their initial weights, in plain NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .blocks import Autoencoder, Branches, Burgers, Tokens, Transformer
from .layers import (
    Activation,
    Conv,
    Dense,
    FlatDense,
    GlobalAvgPool,
    GroupNorm,
    Layer,
    Norm,
    Pool,
    Recurrent,
    SpecTuple,
    UpConv,
    stack_layers,
)

CUSTOM_LOSSES: dict[str, Callable[[Any, Any], Any]] = {
    "cauchy": lambda xp, error: xp.log1p(error**2).mean(),
    "pseudo-huber": lambda xp, error: (xp.sqrt(1 + error**2) - 1).mean(),
    "welsch": lambda xp, error: (1 - xp.exp(-(error**2) / 2)).mean(),
}


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple[int, ...]  # the widths of the final dense layers, starting with their input
    activation: str  # "relu", or one of ACTIVATIONS
    loss: str  # "bce", "cross-entropy", "mse", "mean" of the output, or one of CUSTOM_LOSSES
    sample_count: int
    batch_size: int
    optimizer: str
    lr: float
    epochs: int
    goal: float  # the target speed-up over the fastest peer
    peers: tuple[str, ...] = ("jax", "pytorch", "scikit-learn", "numpy")
    dtype: str = "float32"
    body: tuple[Layer, ...] = ()  # the layers before the dense layers

    @property
    def layers(self) -> tuple[Layer, ...]:
        hidden = [(Dense, width, self.activation) for width in self.sizes[1:-1]]
        shape = self.body[-1].get_output_shape() if self.body else self.sizes[:1]
        return self.body + stack_layers(shape, *hidden, *[(Dense, width) for width in self.sizes[-1:]])

    @property
    def channels_first(self) -> bool:
        return isinstance(self.layers[0], Conv)

    @property
    def flops(self) -> int:
        """The FLOPs of the run's matrix products. Each forward product has two in the backward pass."""
        products = (
            3 * sum(layer.count_multiplications() for layer in self.layers)
            - self.layers[0].count_input_multiplications()
        )
        return 2 * products * self.sample_count * self.epochs

    @property
    def steps(self) -> int:
        return self.epochs * -(-self.sample_count // self.batch_size)

    def make_data(self) -> tuple[Any, Any]:
        rng = np.random.default_rng(0)
        if self.name == "lenet":
            from examples.lenet import get_data_directory, read_split

            x, y = read_split(get_data_directory(), "train")
            return x[: self.sample_count], y[: self.sample_count].astype(np.int64)
        if self.name in ("digits", "minibatch", "vae"):
            from sklearn.datasets import load_digits

            x, y = load_digits(return_X_y=True)
            x = x / 16 if self.name == "vae" else x
            return np.ascontiguousarray(x[: self.sample_count], self.dtype), y[: self.sample_count]
        if self.name == "pinn":
            points = rng.uniform((-1, 0), (1, 1), (self.sample_count, 2))
            return points.astype(self.dtype), np.zeros((self.sample_count, 1), self.dtype)
        shape = self.layers[0].shape
        if self.name == "transformer":  # each token is the previous token plus 1 to 4
            tokens = rng.integers(1, 5, (self.sample_count, shape[0] + 1)).cumsum(axis=1) % self.sizes[-1]
            return tokens[:, :-1].astype(np.int32), tokens[:, 1:].astype(np.int32)
        if self.name == "unet":  # predict the noise that was added to blocky images, as in diffusion
            noise = rng.normal(size=(self.sample_count, *np.roll(shape, 1)))
            images = rng.choice([-1, 1], noise[..., ::4, ::4].shape).repeat(4, axis=2).repeat(4, axis=3)
            return (images + noise / 2).astype(self.dtype), noise.astype(self.dtype)
        if self.name == "text":
            x, topics = _make_documents(rng, self.sample_count, *shape, self.sizes[-1])
            return x.astype(self.dtype), topics
        x = rng.normal(size=(self.sample_count, *(np.roll(shape, 1) if self.channels_first else shape)))
        # A recurrent layer can learn a target that depends on the last step.
        features = x[:, -1] if isinstance(self.layers[0], Recurrent) else x.reshape(self.sample_count, -1)
        scores = features @ rng.normal(size=(features.shape[1], self.sizes[-1]))
        scores = (scores - scores.mean(axis=0)) / scores.std()
        if self.loss == "cross-entropy":
            return x.astype(self.dtype), scores.argmax(axis=1)
        return x.astype(self.dtype), (
            np.sin(2 * scores) > 0 if self.loss == "bce" else np.sin(scores)
        ).astype(self.dtype)

    def make_weights(self) -> list[Any]:
        """In the shapes and the order of our model's `parameters()`."""
        rng = np.random.default_rng(1)
        return [array.astype(self.dtype) for layer in self.layers for array in layer.init_weights(rng)]


def _make_documents(rng: np.random.Generator, sample_count: int, term_count: int, topic_count: int) -> Any:
    """TF-IDF rows of 150 terms each, with Zipf-like frequencies, and each row's topic.

    Each term belongs to one topic. A document draws 12 terms from its own topic, and the others from all.
    """
    from scipy.sparse import csr_matrix
    from sklearn.feature_extraction.text import TfidfTransformer

    frequencies = 1 / (np.arange(term_count) + 50)
    ranks = rng.choice(term_count, (sample_count, 150), p=frequencies / frequencies.sum())
    topics = rng.integers(topic_count, size=sample_count)
    ranks[:, :12] += topics[:, None] - ranks[:, :12] % topic_count
    terms = rng.permutation(term_count)[ranks.ravel() % term_count]
    counts = csr_matrix(
        (np.ones(len(terms)), (np.arange(len(terms)) // 150, terms)), (sample_count, term_count)
    )
    return TfidfTransformer().fit_transform(counts), topics


def make_resnet(side: int, widths: tuple[int, ...]) -> tuple[Layer, ...]:
    """One residual block for each of `widths`. Each block after the first halves the resolution."""
    norm, relu = (Norm, "Batch"), (Activation, "relu")
    specs: list[tuple[Any, ...]] = [(Conv, widths[0], 3, 1, 1), norm, relu]
    for index, width in enumerate(widths):
        main = (Conv, width, 3, 2 if index else 1, 1), norm, relu, (Conv, width, 3, 1, 1), norm
        specs += [(Branches, main, ((Conv, width, 1, 2, 0), norm) if index else ()), relu]
    return stack_layers((side, side, 3), *specs, (GlobalAvgPool,))


def make_unet(side: int, widths: tuple[int, ...]) -> tuple[Layer, ...]:
    """One level for each of `widths`. Each level after the first halves the resolution."""

    def make_level(width: int, *inner_widths: int) -> SpecTuple:
        block = (Conv, width, 3, 1, 1), (GroupNorm,), (Activation, "swish")
        if not inner_widths:
            return *block, *block
        inner = (Pool, "Avg"), *make_level(*inner_widths), (UpConv, width)
        return *block, (Branches, inner, (), True), *block

    return stack_layers((side, side, 1), *make_level(*widths), (Conv, 1, 3, 1, 1))


JAX = ("jax",)
# Inside a scan, XLA does not give a convolution's gradients the layout that its fast kernels need.
JAX_SCAN_AND_STEP = ("jax", "jax-step")
CONV_PEERS = ("jax-step", "pytorch")
LENET = stack_layers(
    (28, 28, 1),
    (Conv, 6, 5, 1, 2, "relu"),
    (Pool, "Max"),
    (Conv, 16, 5, 1, 0, "relu"),
    (Pool, "Max"),
    (FlatDense, 120, "relu"),
)
RESNET = make_resnet(32, (16, 32, 64))
UNET = make_unet(16, (16, 32, 64))
GRU = stack_layers((30, 8), (Recurrent, "GRU", 32, True))
LSTM = stack_layers((600, 8), (Recurrent, "LSTM", 32, True))
TRANSFORMER = stack_layers(
    (32,), (Tokens, 64, 48), *[(Transformer, 4, True, 192, "relu")] * 2, (Norm, "Layer")
)
VAE = stack_layers((64,), (Autoencoder, 128, 8))
PINN = stack_layers((2,), (Burgers, 20, 4))

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("planar", (2, 4, 1), "tanh", "bce", 400, 400, "sgd", 0.3, 10_000, 5, dtype="float64"),
        Workload("digits", (64, 20, 15, 10), "relu", "cross-entropy", 1437, 1437, "sgd", 0.005, 2000, 5),
        Workload("minibatch", (64, 20, 15, 10), "relu", "cross-entropy", 1408, 32, "adam", 1e-4, 200, 4),
        Workload("regression", (4, 32, 16, 4), "tanh", "mse", 10_000, 10_000, "adam", 1e-3, 500, 2.7),
        Workload("wide", (784, 256, 128, 10), "relu", "cross-entropy", 12_800, 128, "adam", 1e-4, 5, 1.5),
        Workload(
            "lenet",
            (120, 84, 10),
            "relu",
            "cross-entropy",
            59_904,
            128,
            "adam",
            1e-3,
            1,
            2,
            CONV_PEERS,
            body=LENET,
        ),
        Workload(
            "resnet",
            (64, 10),
            "relu",
            "cross-entropy",
            1024,
            32,
            "adam",
            1e-4,
            4,
            1.5,
            CONV_PEERS,
            body=RESNET,
        ),
        Workload("unet", (), "swish", "mse", 1024, 32, "adam", 1e-4, 8, 1.5, CONV_PEERS, body=UNET),
        Workload("gru", (32, 4), "tanh", "mse", 2048, 32, "adam", 1e-4, 20, 2, JAX, body=GRU),
        Workload("lstm", (32, 1), "tanh", "mse", 16, 16, "adam", 1e-3, 40, 1, ("pytorch",), body=LSTM),
        Workload(
            "transformer",
            (48, 64),
            "relu",
            "cross-entropy",
            1024,
            16,
            "adam",
            1e-3,
            3,
            2,
            JAX,
            body=TRANSFORMER,
        ),
        Workload("vae", (), "relu", "mean", 1408, 64, "adam", 1e-3, 150, 2, JAX, body=VAE),
        Workload("pinn", (), "tanh", "mse", 2048, 256, "adam", 1e-4, 125, 2, JAX, "float64", PINN),
        Workload(
            "text", (50_000, 64, 6), "relu", "cross-entropy", 9280, 64, "adam", 1e-3, 1, 3, ("scikit-learn",)
        ),
    )
}
