"""Files from `export_onnx` compared with PyTorch's export of the same model, both in ONNX Runtime."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .timing import measure_seconds

ROUND_SECONDS = 0.05


class Case(NamedTuple):
    build_models: Callable[[], tuple[Any, Any]]  # ours and PyTorch's, with the same state keys
    sample_shape: tuple[int, ...]
    batch_sizes: tuple[int, ...] = (1, 64)


def build_mlps(width: int) -> tuple[Any, Any]:
    import torch

    import tinygrad_nn

    def build(nn: Any, dense: Any) -> Any:
        return nn.Sequential(dense(64, width), nn.ReLU(), dense(width, width), nn.ReLU(), dense(width, 10))

    return build(tinygrad_nn, tinygrad_nn.Dense), build(torch.nn, torch.nn.Linear)


def build_cnns(channels: tuple[int, ...], side: int, has_batch_norm: bool) -> tuple[Any, Any]:
    import torch

    import tinygrad_nn

    def build(nn: Any, dense: Any, batch_norm: Any) -> Any:
        layers = []
        for in_channels, out_channels in itertools.pairwise(channels):
            layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1)]
            layers += [batch_norm(out_channels)] * has_batch_norm + [nn.ReLU(), nn.MaxPool2d(2)]
        feature_count = channels[-1] * (side >> (len(channels) - 1)) ** 2
        return nn.Sequential(*layers, nn.Flatten(), dense(feature_count, 10))

    ours = build(tinygrad_nn, tinygrad_nn.Dense, tinygrad_nn.BatchNorm)
    return ours, build(torch.nn, torch.nn.Linear, torch.nn.BatchNorm2d)


def build_recurrent_networks(name: str, input_size: int, hidden_size: int, **options: Any) -> tuple[Any, Any]:
    import torch

    import tinygrad_nn as nn

    class LastStep(torch.nn.Sequential):
        def forward(self, x: Any) -> Any:
            return self[1](self[0](x)[0][:, -1])

    ours = nn.Sequential(
        getattr(nn, name)(input_size, hidden_size, last=True, **options), nn.Dense(hidden_size, 10)
    )
    layer = getattr(torch.nn, name)(input_size, hidden_size, batch_first=True, **options)
    return ours, LastStep(layer, torch.nn.Linear(hidden_size, 10))


def build_transformers(width: int, head_count: int) -> tuple[Any, Any]:
    import torch

    import tinygrad_nn as nn

    class Block(nn.Module):
        def __init__(self) -> None:
            self.self_attn = nn.MultiheadAttention(width, head_count)
            self.linear1, self.linear2 = nn.Dense(width, 4 * width, nn.gelu), nn.Dense(4 * width, width)
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

        def forward(self, x: Any) -> Any:
            x = self.norm1(x + self.self_attn(x))
            return self.norm2(x + self.linear2(self.linear1(x)))

    build_block = partial(
        torch.nn.TransformerEncoderLayer, width, head_count, 4 * width, 0, "gelu", batch_first=True
    )
    return nn.Sequential(Block(), Block()), torch.nn.Sequential(build_block(), build_block())


CASES = {
    "MLP, 64-128-128-10": Case(partial(build_mlps, 128), (64,), (1, 1024)),
    "CNN, 28 × 28": Case(partial(build_cnns, (1, 16, 32), 28, False), (1, 28, 28)),
    "CNN with batch norm, 64 × 64": Case(
        partial(build_cnns, (3, 24, 48, 96), 64, True), (3, 64, 64), (1, 16)
    ),
    "GRU, 50 steps of 64 units": Case(partial(build_recurrent_networks, "GRU", 16, 64), (50, 16)),
    "GRU, 2 layers, 20 steps of 24 units": Case(
        partial(build_recurrent_networks, "GRU", 40, 24, num_layers=2), (20, 40)
    ),
    "LSTM, 600 steps of 32 units": Case(partial(build_recurrent_networks, "LSTM", 4, 32), (600, 4), (1, 16)),
    "transformer, 48 steps of width 64": Case(partial(build_transformers, 64, 4), (48, 64), (1, 16)),
}


def export_models(case: Case, our_path: Path, peer_path: Path) -> None:
    """Both files have the same weights and a dynamic batch axis. Ours also has any dynamic length."""
    import torch

    from tinygrad_nn import export_onnx

    torch.manual_seed(0)
    ours, peer = case.build_models()
    ours.load_state_dict({key: value.numpy() for key, value in peer.state_dict().items()})
    example = np.zeros((2, *case.sample_shape), np.float32)
    export_onnx(ours, example, our_path)
    inputs, dynamic_shapes = (torch.from_numpy(example),), ({0: "batch"},)
    torch.onnx.export(peer.eval(), inputs, peer_path, dynamic_shapes=dynamic_shapes, verbose=False)


def measure_files(paths: list[Path], x: Any, rounds: int) -> list[float]:
    """The median seconds of one run of each file, after checking that their outputs agree."""
    import onnxruntime

    sessions = [onnxruntime.InferenceSession(path) for path in paths]
    runs = [partial(session.run, None, {session.get_inputs()[0].name: x}) for session in sessions]
    np.testing.assert_allclose(*[run()[0] for run in runs], atol=1e-4)
    call_count = 1 + int(ROUND_SECONDS / measure_seconds(runs[-1]))
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, seconds in zip(runs, samples, strict=True):
            time.sleep(0.05)  # until the other session's threads have stopped spinning
            seconds += [measure_seconds(run) for _ in range(call_count)]
    return [statistics.median(seconds) for seconds in samples]


def generate_report(rounds: int) -> Iterator[str]:
    yield "| Model | Batch | Our file, µs | PyTorch's file, µs | Speed ratio |\n|---|--:|--:|--:|--:|"
    rng = np.random.default_rng(0)
    for label, case in CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, "ours.onnx"), Path(directory, "peer.onnx")]
            export_models(case, *paths)
            for batch_size in case.batch_sizes:
                x = rng.standard_normal((batch_size, *case.sample_shape), np.float32)
                ours, peer = measure_files(paths, x, rounds)
                times = f"{1e6 * ours:,.1f} | {1e6 * peer:,.1f}"
                yield f"| {label} | {batch_size} | {times} | {peer / ours:.2f}× |"
