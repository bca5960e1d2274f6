"""Random models, graphs and jitted functions, each trained on both back ends.

The tests run a few hundred. For more:
python -m tests.compiler.backend.random_cases FIRST_SEED END_SEED [--guard]
"""
# ruff: noqa: B008  (a default argument is how each random step keeps its own parameters)

import argparse
import faulthandler
import sys
import traceback
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

import tinygrad_nn as nn
from tests.compiler.backend.guard_regions import guard_allocations
from tests.compiler.backend.helpers import train_with_backend
from tinygrad_nn import Tensor
from tinygrad_nn.compiler.backend_settings import override_settings
from tinygrad_nn.compiler.passes.cost_model import Thresholds

WIDTHS = [1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 70]
BATCH_SIZES = [*WIDTHS, 32, 64, 65, 100, 257, 700]
cbrt = nn.primitive(np.cbrt, lambda g, out, x: g / (3 * out**2))
ACTIVATIONS = [
    nn.relu, nn.tanh, nn.sigmoid, nn.gelu, nn.silu, nn.softplus, nn.leaky_relu, np.sin, np.cos, np.arctan,
    lambda x: x / (1 + abs(x)),
    lambda x: np.where(x > 0, x, np.expm1(x)),
    lambda x: np.where(x > 1, np.sqrt(x), x),
    lambda x: np.clip(x, -1, 1),
    lambda x: np.log1p(x * x),
    lambda x: (1 + x * x) ** -0.5,
    lambda x: (1 + x * x) ** 0.3,
    lambda x: np.log(np.cosh(np.arcsinh(x))),
    lambda x: abs((x + 0.37) % -2 + 1),
    lambda x: x // 0.75 * 0.75 + x % 0.75,
    lambda x: cbrt(1 + x * x),
    lambda x: scipy.special.gammaln(2 + np.tanh(x)),
]  # fmt: skip


class RandomCase(NamedTuple):
    model: object
    loss: object
    data: tuple
    params: list
    options: dict
    parts: tuple = ()  # of a graph: the function that returns all its values, and the loss function of those


def choose(rng, options):
    return options[rng.integers(len(options))]


def randomize_layout(rng, array):
    """`array` in a random memory layout, and randomly read-only."""
    layout_index = rng.integers(6)
    if layout_index == 0:
        array = np.asfortranarray(array)
    elif layout_index == 1:
        array = np.repeat(array, 2, axis=-1)[..., ::2]
    elif layout_index == 2:
        array = array[::-1].copy()[::-1]
    array.flags.writeable = bool(rng.integers(2))
    return array


def make_batch_options(rng, sample_count, width):
    batch_size = choose(
        rng, [None, None, width, int(rng.integers(1, sample_count + 1)), max(sample_count - 1, 1)]
    )
    if batch_size is not None:
        batch_size = max(batch_size, -(-sample_count // 4))
    return {"batch_size": batch_size, "shuffle": bool(rng.integers(2)), "epochs": 2, "rng": 0}


def make_input_layers(rng, sample_count, dtype):
    """Random inputs, the layers that map them to a feature matrix, and its width."""
    kind, width = rng.integers(12), choose(rng, WIDTHS)
    options = {"dtype": dtype, "rng": rng}
    if kind == 0:
        shape = (sample_count, *rng.integers(1, 4, 1), *rng.integers(5, 10, 2))
        pairs = [tuple(rng.integers(low, high, 2)) for low, high in ((1, 4), (1, 3), (0, 3))]
        layers = [nn.Conv2d(shape[1], choose(rng, [1, 2, 3, 7]), *pairs, **options), nn.tanh]
        if rng.integers(2):
            layers.append(nn.Conv2d(layers[0].out_channels, choose(rng, [1, 4]), 2, padding=1, **options))
        layers += [
            choose(rng, [nn.MaxPool2d, nn.AvgPool2d])(2, choose(rng, [1, 2]), choose(rng, [0, 1])),
            nn.Flatten(),
        ]
        x = rng.normal(size=shape).astype(np.float32)
        return x, layers, nn.Sequential(*layers).predict(x[:1]).shape[1]
    if kind == 1:
        time, hidden, bidirectional = rng.integers(1, 5), choose(rng, [1, 3, 8, 13]), bool(rng.integers(2))
        layer = choose(rng, [nn.GRU, nn.LSTM, nn.RNN])(
            3, hidden, bidirectional=bidirectional, last=bool(rng.integers(2)), **options
        )
        layers = [nn.Embedding(6, 3, choose(rng, [None, 0]), **options), layer, nn.Flatten()]
        inputs = (rng.integers(0, 6, (sample_count, time)), rng.integers(1, time + 1, sample_count))
        return (
            inputs[: rng.integers(1, 3)],
            layers,
            hidden * (1 + bidirectional) * (1 if layer.last else time),
        )
    if kind == 4:
        x = rng.normal(size=(sample_count, rng.integers(1, 4), rng.integers(9, 20))).astype(np.float32)
        size, stride, padding, dilation = map(int, rng.integers([1, 1, 0, 1], [4, 3, 3, 3]))
        layers = [
            nn.Conv1d(
                x.shape[1], choose(rng, [1, 2, 7]), size, stride, padding, dilation=dilation, **options
            ),
            nn.tanh,
            choose(rng, [nn.MaxPool1d, nn.AvgPool1d])(2, choose(rng, [1, 2])),
            nn.Flatten(),
        ]
        return x, layers, nn.Sequential(*layers).predict(x[:1]).shape[1]
    if kind == 5:
        time, heads = int(rng.integers(1, 6)), choose(rng, [1, 2, 3])
        features = heads * choose(rng, [1, 2, 4])
        layer = nn.MultiheadAttention(features, heads, causal=bool(rng.integers(2)), **options)
        inputs = (
            rng.normal(size=(sample_count, time, features)).astype(np.float32),
            rng.integers(1, time + 1, sample_count),
        )
        return inputs[: rng.integers(1, 3)], [layer, nn.Flatten()], time * features
    x = (
        rng.normal(size=(sample_count, width))
        .astype(np.float32)
        .astype(choose(rng, [np.float32, np.float64]))
    )
    if kind == 2:
        hidden = choose(rng, WIDTHS)
        return (
            scipy.sparse.csr_array(x * (rng.random(x.shape) < 0.3)),
            [nn.Dense(width, hidden, **options)],
            hidden,
        )
    if kind == 3:
        return (
            randomize_layout(rng, rng.integers(0, 256, x.shape).astype(np.uint8)),
            [lambda x: x / 255],
            width,
        )
    return randomize_layout(rng, x), [], width


def make_random_model(rng, dtype):
    sample_count = choose(rng, BATCH_SIZES)
    x, layers, width = make_input_layers(rng, sample_count, dtype)
    options = make_batch_options(rng, sample_count, width)
    for _ in range(rng.integers(0, 4)):
        hidden = choose(rng, [width if width < 40 else 5, *WIDTHS])
        layers.append(
            nn.Dense(width, hidden, choose(rng, ACTIVATIONS), bias=rng.random() < 0.8, dtype=dtype, rng=rng)
        )
        extra = rng.integers(10)
        if extra == 0 and width == hidden:
            layers.append(layers[-1])
        elif extra == 1 and min(sample_count, options["batch_size"] or sample_count) > 1:
            layers.append(nn.BatchNorm(hidden, eps=0.01, dtype=dtype))
        elif extra == 2:
            layers.append(nn.LayerNorm(hidden, eps=0.01, dtype=dtype))
        elif extra == 3:
            layers.append(nn.Dropout(0.3, rng=rng))
        elif extra == 4:
            layers[-1].freeze()
        elif extra == 5:
            noise = nn.Random(int(rng.integers(100)))
            layers.append(lambda x, noise=noise: x + noise.normal(0, 0.1, x.shape).astype(x.dtype))
        width = hidden
    outputs, kind = choose(rng, [2, 3, 8, 10]), int(rng.integers(6))
    outputs = 1 if kind > 1 and rng.integers(2) else outputs
    layers.append(nn.Dense(width, outputs, dtype=dtype, rng=rng))
    if kind < 2:
        weights = choose(rng, [None, rng.uniform(0.5, 2, outputs)])
        loss = nn.CrossEntropy(
            from_logits=kind == 1, class_weight=weights, label_smoothing=choose(rng, [0, 0.1])
        )
        layers += [nn.softmax] * (kind == 0)
        y = rng.integers(0, outputs, sample_count)
        y = nn.onehot(y, outputs) if rng.integers(2) else y
    elif kind == 2:
        loss, y = (
            nn.BCELoss(),
            rng.integers(0, 2, (sample_count, outputs)).astype(choose(rng, [bool, int, float])),
        )
        layers.append(nn.sigmoid)
    else:
        custom_losses = [
            lambda p, y, w=None: np.sqrt(np.mean((p - y) ** 2) + 0.1),
            lambda p, y, w=None: np.log(np.cosh(p - y)).mean(),
        ]
        loss, y = (
            choose(rng, [nn.MSELoss(), nn.MAELoss(), nn.HuberLoss(), *custom_losses]),
            rng.normal(size=(sample_count, outputs)),
        )
    model = nn.Sequential(*layers)
    data = (x, randomize_layout(rng, y), rng.uniform(0, 2, sample_count))[: rng.integers(2, 4)]
    return RandomCase(model, loss, data, model.parameters(), options)


def break_ties(a):
    """`a` with distinct offsets, since rounding could reorder nearly equal values."""
    return a + np.sin(np.arange(a.size)).reshape(a.shape).astype(a.dtype)


def make_random_op(rng, width, other_width, make_parameter):
    """A function of two arrays, of shapes (rows, width) and (rows, other_width), and its result's width."""
    w, order = choose(rng, WIDTHS), rng.integers(0, width, 4)
    matrix, vector = (lambda *shape: make_parameter(shape)), (lambda n: make_parameter((n,)))
    return choose(
        rng,
        [
            lambda: (lambda a, b, f=choose(rng, ACTIVATIONS): f(a), width),
            lambda: (lambda a, b, m=matrix(width, w): np.tanh(a @ m), w),
            lambda: (lambda a, b, m=matrix(w, width): a @ m.T, w),
            lambda: (lambda a, b, m=matrix(w, width), c=matrix(w, 1): np.tanh(m @ a.T + c).T, w),
            lambda: (lambda a, b, m=matrix(w, width): np.tanh(a @ m.T) @ m, width),
            lambda: (
                lambda a, b, m=matrix(w, width): a @ (m / np.linalg.norm(m, axis=1, keepdims=True)).T,
                w,
            ),
            lambda: (lambda a, b, v=vector(width): a * v + b[:, :1], width),
            lambda: (lambda a, b: a - a.mean(axis=0), width),
            lambda: (lambda a, b: a - a.max(axis=0) + b.min(axis=1, keepdims=True), width),
            lambda: (lambda a, b: a / (1 + b.var()) + a.max(), width),
            lambda: (lambda a, b: nn.softmax(a, axis=0) + nn.log_softmax(a), width),
            lambda: (lambda a, b: nn.softmax(a @ a.T / width) @ b, other_width),
            lambda: (lambda a, b: a @ (a.T @ b) / (len(a) * width), other_width),
            lambda: (
                lambda a, b: np.concatenate([a, b, np.ones((len(a), 1), a.dtype)], 1),
                width + other_width + 1,
            ),
            lambda: (
                lambda a, b, m=matrix(width, width), f=choose(rng, ACTIVATIONS): nn.scan(
                    lambda h, x: (f(np.tanh(h @ m + x[:, None])), None), a, b[:, :3].T
                )[0],
                width,
            ),
            lambda: (
                lambda a, b, v=vector(width): nn.scan(
                    lambda c, rate: ((c[0] + 0.3, np.sin(c[1] * c[0] + rate * v)), c[1]),
                    (0.5, a),
                    np.arange(3, dtype=a.dtype),
                    reverse=True,
                )[1].mean(0),
                width,
            ),
            lambda: (
                lambda a, b, v=vector(width): nn.while_loop(
                    lambda c: c[0] < 3, lambda c: (c[0] + 1, np.tanh(c[1] * v + b[:, :1])), (0, a), 5
                )[1],
                width,
            ),
            lambda: (lambda a, b: a[:, ::-2], (width + 1) // 2),
            lambda: (lambda a, b: a[:, order], 4),
            lambda: (lambda a, b: a[::-1] + a[:1], width),
            lambda: (lambda a, b: a[np.arange(len(a)), np.arange(len(a)) % width][:, None], 1),
            lambda: (lambda a, b: np.pad(a, ((0, 0), (1, 2))), width + 3),
            lambda: (lambda a, b: np.cumsum(a, axis=1) / width, width),
            lambda: (lambda a, b: np.cumsum(a[:, :2], axis=0) / len(a), min(width, 2)),
            lambda: (lambda a, b: np.prod(np.tanh(a[:, :5]), axis=1, keepdims=True), 1),
            lambda: (lambda a, b: (a[:, :, None] * b[:, None, :]).mean(axis=1), other_width),
            lambda: (lambda a, b: np.einsum("ni,nj,nj->ni", a, b, np.tanh(b)) / other_width, width),
            lambda: (
                lambda a, b, m=matrix(width, 3, 2): np.einsum("ni,ijk->nkj", a, m).reshape(len(a), -1),
                6,
            ),
            lambda: (
                lambda a, b: np.stack([a, a * a], 2).transpose(0, 2, 1).reshape(len(a), -1)[:, 1:],
                2 * width - 1,
            ),
            lambda: (
                lambda a, b, v=matrix(1, 2): np.tanh(a.reshape(-1, 1) @ v).sum(1).reshape(a.shape),
                width,
            ),
            lambda: (lambda a, b: np.maximum(a, b[:, :1] + 0.1) + np.logaddexp(a, 0.5), width),
            lambda: (lambda a, b: a * (a > 0.1).sum(axis=1, keepdims=True).astype(a.dtype) / width, width),
            lambda: (lambda a, b: (a.astype(np.float64) / 3).astype(a.dtype) + a.detach(), width),
            lambda: (lambda a, b, v=vector(width): np.broadcast_to(v, a.shape), width),
            lambda: (lambda a, b, m=matrix(width, w): nn.grad(lambda z: np.tanh(z @ m).sum())(a), width),
            lambda: (
                lambda a, b: a * np.cos(break_ties(b).argmax(axis=1, keepdims=True).astype(a.dtype)),
                width,
            ),
            lambda: (lambda a, b: a + a[break_ties(a).argmin(axis=0), np.arange(width)], width),
            lambda: (lambda a, b: a * ((np.argmax(break_ties(b)) // 3 % 4) ** 2).astype(a.dtype) / 9, width),
            lambda: (lambda a, b, axis=int(rng.integers(2)): np.sort(break_ties(a), axis), width),
            lambda: (
                lambda a, b: np.linalg.solve(a.T @ a / a.size + np.eye(width, dtype=a.dtype), a.T).T,
                width,
            ),
            lambda: (
                lambda a, b, noise=nn.Random(1): a * noise.uniform(0.5, 1, a.shape).astype(a.dtype),
                width,
            ),
        ],
    )()


def make_random_graph(rng, dtype):
    params = []

    def make_parameter(shape):
        values = (rng.normal(size=shape) / np.sqrt(max(shape))).astype(np.float32)
        params.append(Tensor(values, requires_grad=True, dtype=dtype))
        return params[-1]

    sample_count, widths, steps = choose(rng, BATCH_SIZES[:-1]), [choose(rng, WIDTHS)], []
    shift = make_parameter((widths[0],))
    for _ in range(rng.integers(1, 6)):
        other = rng.integers(len(widths))
        function, width = make_random_op(rng, widths[-1], widths[other], make_parameter)
        steps.append((function, other))
        widths.append(width)
    penalty = choose(rng, [0, 0.01])

    def forward(x):
        values = [x + shift]
        for function, other in steps:
            values.append(function(values[-1], values[other]))
        return values

    def compute_loss(values, y):
        loss_value = np.mean(np.tanh(values[-1] - y) ** 2) + values[0].mean()
        return loss_value + penalty * nn.l2_penalty(params) if penalty else loss_value

    x, y = (
        rng.normal(size=(sample_count, width)).astype(np.float32).astype(dtype)
        for width in (widths[0], widths[-1])
    )
    data, options = (
        (randomize_layout(rng, x), randomize_layout(rng, y)),
        make_batch_options(rng, sample_count, widths[0]),
    )
    return RandomCase(
        lambda x, y: compute_loss(forward(x), y), None, data, params, options, (forward, compute_loss)
    )


def run_jitted(rng, case, optimizer, backend):
    """The results of three calls of a jitted step, for which the compiler must infer the batch axis."""
    (forward, compute_loss), in_columns = case.parts, bool(rng.integers(2))
    updates_parameters, output_index = rng.random() < 0.7, int(rng.integers(100))

    @nn.jit(backend=backend)
    def step(x, y):
        values = forward(x.T if in_columns else x)
        loss_value = compute_loss(values, y.T if in_columns else y)
        if updates_parameters:
            optimizer.zero_grad()
            loss_value.backward()
            optimizer.step()
        arrays = values[-1].T if in_columns else values[-1], values[output_index % len(values)]
        return loss_value.data, *[array.data for array in arrays], x > 0, x.argmax(axis=1)

    data = [array.T.copy() if in_columns else array for array in case.data]
    results = []
    for call in range(3):
        results += [np.array(result, float) for result in step(*[array * (1 - call / 4) for array in data])]
        assert step.backend == backend, step.backend_reason
    return results


def run_case(seed, dtype, backend, perturbation=0.0):
    """The losses or other results, followed by the change in each tensor."""
    rng = np.random.default_rng(seed)
    is_jitted = seed % 5 == 4
    case = (make_random_model if seed % 4 < 2 and not is_jitted else make_random_graph)(rng, dtype)
    tensors = list(case.model.named_tensors().values()) if isinstance(case.model, nn.Module) else case.params
    noise = np.random.default_rng(seed)
    for param in case.params:
        param.data = param.data * (1 + perturbation * noise.choice([-1, 1], param.shape))
    before = [tensor.data.copy() for tensor in tensors]
    # Adam's default eps would amplify the rounding error of a zero gradient to a full step.
    optimizer = choose(
        rng,
        [
            lambda: nn.SGD(case.params, lr=0.05),
            lambda: nn.SGD(
                case.params, lr=nn.cosine_schedule(0.03, 5), momentum=0.9, nesterov=True, clip_norm=0.5
            ),
            lambda: nn.Adam(case.params, lr=0.01, eps=0.01, weight_decay=0.01),
            lambda: nn.AdamW(case.params, lr=0.01, eps=0.01),
        ],
    )()
    if is_jitted:
        results = run_jitted(rng, case, optimizer, backend)
    else:
        results = [
            np.array(
                train_with_backend(backend, case.model, case.loss, case.data, optimizer, **case.options).loss
            )
        ]
    return [*results, *[tensor.data - old for tensor, old in zip(tensors, before, strict=True)]]


def make_small_thresholds(seed):
    """Thresholds under which a small case takes the code paths of a large one."""
    thresholds = Thresholds(always_pack=seed % 3 == 0)
    if seed % 3 < 2:  # many tiles, in one task or in as many as possible, and parallel updates
        min_task_cycles = 1 if seed % 3 else np.inf
        thresholds = thresholds._replace(
            tile_bytes=1, min_task_cycles=min_task_cycles, min_parallel_elements=1
        )
    if seed % 7 < 2:  # compensated sums
        thresholds = thresholds._replace(max_plain_sum_terms=3, sum_block_terms=3, max_plain_sum_tiles=1)
        thresholds = thresholds._replace(max_plain_product_terms=3, product_block_terms=3)
    if seed % 11 == 10:  # BLAS callbacks
        thresholds = thresholds._replace(
            min_blas_multiply_adds=200, min_blas_matrix_size=2, max_partial_weight_elements=40
        )
    return thresholds


def check(seed, dtype=None):
    """Native results may differ from eager ones by a few ulp, or by the effect of a few-ulp perturbation.

    The tolerance never exceeds sqrt(eps). A float32 case that is too ill-conditioned is rerun in float64.
    """
    dtype = dtype or (np.float32, np.float64)[seed % 2]
    eps = np.finfo(dtype).eps
    eager, perturbed = (run_case(seed, dtype, "numpy", perturbation) for perturbation in (0, 4 * eps))
    tolerances = []
    for expected, other in zip(eager, perturbed, strict=True):
        size = 1 + abs(expected).max()
        tolerance, max_tolerance = 64 * eps * size + 16 * abs(other - expected).max(), np.sqrt(eps) * size
        if tolerance > max_tolerance and dtype == np.float32:
            return check(seed, np.float64)
        tolerances.append(min(tolerance, max_tolerance))
    with override_settings(thresholds=make_small_thresholds(seed), thread_count=3):
        native = run_case(seed, dtype, "native")
    for actual, expected, tolerance in zip(native, eager, tolerances, strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("first_seed", type=int)
    parser.add_argument("end_seed", type=int)
    parser.add_argument("--guard", action="store_true", help="put guard regions around native allocations")
    options, failures, allocation_count = parser.parse_args(), [], 0
    faulthandler.enable()  # an access to a guard page is a segmentation fault
    for case_seed in range(options.first_seed, options.end_seed):
        try:
            with guard_allocations() if options.guard else nullcontext([]) as allocations:
                check(case_seed)
            allocation_count += len(allocations)
        except Exception:
            failures.append(case_seed)
            print(f"seed {case_seed}", traceback.format_exc(limit=-3), flush=True)
    print(f"failed seeds: {failures}, guarded allocations: {allocation_count}")
    sys.exit(bool(failures))
