"""The training loop of each library, written as its users would write it for speed.

An implementation takes a workload, its data and its initial weights. It returns a function that trains from
those weights and returns the mean loss of the last epoch. Imports are local, so cold times include them.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .layers import build_our_model, build_pytorch_layers, convert_weights_to_jax, jax_forward
from .workloads import CUSTOM_LOSSES, Workload

type Run = Callable[..., float]
MIN_COMPILED_STEPS = 8  # a shorter run may not amortise compilation, and then stays on NumPy


def _iter_batches(workload: Workload, x: Any, y: Any) -> Iterator[tuple[Any, Any]]:
    for _ in range(workload.epochs):
        for start in range(0, workload.sample_count, workload.batch_size):
            yield x[start : start + workload.batch_size], y[start : start + workload.batch_size]


def _get_last_epoch_loss(workload: Workload, losses: Any) -> float:
    sizes = np.diff([*range(0, workload.sample_count, workload.batch_size), workload.sample_count])
    return float(np.average(np.ravel(losses)[-len(sizes) :], weights=sizes))


def build_our_training(workload: Workload, weights: list[Any]) -> tuple[Any, Any, Any]:
    import tinygrad_nn as nn

    model = build_our_model(nn, workload.layers, workload.dtype)
    if output_activation := {"bce": nn.sigmoid, "cross-entropy": nn.softmax}.get(workload.loss):
        model[-1].activation = output_activation
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data = weight
    built_in = {"bce": nn.BCELoss(), "cross-entropy": nn.CrossEntropy(), "mse": nn.MSELoss()}
    built_in["mean"] = lambda costs, y: costs.mean()
    custom_loss = CUSTOM_LOSSES.get(workload.loss)
    loss = built_in.get(workload.loss, lambda prediction, y: custom_loss(np, prediction - y))
    return (
        model,
        loss,
        {"sgd": nn.SGD, "adam": nn.Adam}[workload.optimizer](model.parameters(), lr=workload.lr),
    )


def get_train_options(workload: Workload, **options: Any) -> dict[str, Any]:
    return {
        "epochs": workload.epochs,
        "batch_size": workload.batch_size,
        "shuffle": False,
        "progress": False,
    } | options


def prepare_our_train(workload: Workload, data: tuple[Any, Any], weights: list[Any], **options: Any) -> Run:
    from tinygrad_nn import train

    def run() -> float:
        model, loss, optimizer = build_our_training(workload, weights)
        history = train(model, loss, data, optimizer, **get_train_options(workload, **options))
        is_short = workload.steps < MIN_COMPILED_STEPS and "break-even count" in history.backend_reason
        assert history.backend == options.get("backend", "native") or is_short, history.backend_reason
        return history.epoch_loss[-1]

    return run


def prepare_our_eager_loop(workload: Workload, data: tuple[Any, Any], weights: list[Any]) -> Run:
    def run() -> float:
        model, loss, optimizer = build_our_training(workload, weights)
        return _run_eager_loop(workload, data, model, loss, optimizer)

    return run


def prepare_our_jitted_loop(workload: Workload, data: tuple[Any, Any], weights: list[Any]) -> Run:
    """The compiled step is reused across runs, as in JAX. The weights and moments are reset."""
    from tinygrad_nn import jit

    model, loss, optimizer = build_our_training(workload, weights)
    tensors = [*model.parameters(), *[t for state in optimizer.state.values() for t in state.values()]]
    initial_values = [tensor.numpy() for tensor in tensors]

    @jit
    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        cost = loss(model(x), y)
        cost.backward()
        optimizer.step()
        return cost

    def run() -> float:
        for tensor, values in zip(tensors, initial_values, strict=True):
            tensor.data = values
        losses = [step(x, y).item() for x, y in _iter_batches(workload, *data)]
        assert step.backend == "native", step.backend_reason
        return _get_last_epoch_loss(workload, losses)

    return run


def _run_eager_loop(
    workload: Workload, data: tuple[Any, Any], model: Any, loss: Any, optimizer: Any
) -> float:
    losses = []
    for x, y in _iter_batches(workload, *data):
        optimizer.zero_grad()
        cost = loss(model(x), y)
        cost.backward()
        optimizer.step()
        losses.append(cost.item())
    return _get_last_epoch_loss(workload, losses)


def build_pytorch_model(workload: Workload, weights: list[Any]) -> Any:
    import torch

    model = build_pytorch_layers(torch.nn, workload.layers)
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data = torch.tensor(weight)
    return model.to(memory_format=torch.channels_last)


def prepare_pytorch(workload: Workload, data: tuple[Any, Any], weights: list[Any]) -> Run:
    import torch

    losses = {
        "bce": torch.nn.BCEWithLogitsLoss,
        "cross-entropy": torch.nn.CrossEntropyLoss,
        "mse": torch.nn.MSELoss,
    }

    def run() -> float:
        model = build_pytorch_model(workload, weights)
        optimizer = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[workload.optimizer]
        tensors = torch.from_numpy(data[0]), torch.from_numpy(data[1])
        return _run_eager_loop(
            workload,
            tensors,
            model,
            losses[workload.loss](),
            optimizer(model.parameters(), workload.lr, fused=True),
        )

    return run


def _adam_update(xp: Any, lr: float, step: Any, w: Any, g: Any, m: Any, v: Any) -> tuple[Any, Any, Any]:
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    root = (1 - 0.999**step) ** 0.5
    return w - (lr * root / (1 - 0.9**step)) * m / (xp.sqrt(v) + 1e-8 * root), m, v


def _make_jax_step(workload: Workload) -> Any:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", workload.dtype == "float64")

    def cost(params: list[Any], key: Any, x: Any, y: Any) -> Any:
        x = jax_forward(jax, workload.layers, params, key, x)
        if workload.loss == "mean":
            return x.mean()
        if workload.loss == "cross-entropy":
            return -(jax.nn.one_hot(y, x.shape[-1]) * jax.nn.log_softmax(x)).sum(axis=-1).mean()
        if workload.loss == "bce":
            return (jax.nn.softplus(x) - y * x).mean()
        return ((x - y) ** 2).mean() if workload.loss == "mse" else CUSTOM_LOSSES[workload.loss](jnp, x - y)

    def step(state: Any, batch: Any) -> tuple[Any, Any]:
        count, params, *moments = state
        key = jax.random.key(count.astype(jnp.uint32))  # dead code if no layer samples noise
        loss, grads = jax.value_and_grad(cost)(params, key, *batch)
        if workload.optimizer == "sgd":
            return (count, [w - workload.lr * g for w, g in zip(params, grads, strict=True)]), loss
        updated = map(
            partial(_adam_update, jnp, workload.lr, count + 1), params, grads, *moments, strict=True
        )
        return (count + 1, *map(list, zip(*updated, strict=True))), loss

    return step


def _make_jax_state(workload: Workload, params: list[Any]) -> Any:
    import jax.numpy as jnp

    moments = [[jnp.zeros_like(w) for w in params]] * (2 if workload.optimizer == "adam" else 0)
    return jnp.zeros((), workload.dtype), params, *moments


def _to_jax_layout(workload: Workload, data: tuple[Any, Any], weights: list[Any]) -> tuple[Any, list[Any]]:
    """The data and the weights in JAX's layout, converted outside the timed run."""
    x, y = (
        np.ascontiguousarray(np.moveaxis(array, 1, -1))
        if workload.channels_first and array.ndim > 2
        else array
        for array in data
    )
    return (x, y), convert_weights_to_jax(workload.layers, weights)


def prepare_jax_loop(workload: Workload, data: tuple[Any, Any], weights: list[Any]) -> Run:
    """A jitted step, called from Python with NumPy batches. Each loss is read."""
    import jax

    step = jax.jit(_make_jax_step(workload))
    data, weights = _to_jax_layout(workload, data, weights)

    def run() -> float:
        state, losses = _make_jax_state(workload, [jax.numpy.asarray(w) for w in weights]), []
        for batch in _iter_batches(workload, *data):
            state, loss = step(state, batch)
            losses.append(loss.item())
        return _get_last_epoch_loss(workload, losses)

    return run


def prepare_jax_steps(workload: Workload, data: tuple[Any, Any], weights: list[Any]) -> Run:
    """A jitted step on batches that are JAX arrays. Losses are read last, so dispatch is asynchronous."""
    import jax

    step = jax.jit(_make_jax_step(workload))
    data, weights = _to_jax_layout(workload, data, weights)
    batches = jax.device_put(list(_iter_batches(replace(workload, epochs=1), *data)))

    def run() -> float:
        state, losses = _make_jax_state(workload, jax.device_put(weights)), []
        for batch in batches * workload.epochs:
            state, loss = step(state, batch)
            losses.append(loss)
        return _get_last_epoch_loss(workload, jax.device_get(losses[-len(batches) :]))

    return run


def prepare_jax_scan(workload: Workload, data: tuple[Any, Any], weights: list[Any]) -> Run:
    """The whole run is one jitted `lax.scan`."""
    import jax

    step = _make_jax_step(workload)
    data, weights = _to_jax_layout(workload, data, weights)

    @jax.jit
    def fit(params: list[Any], x: Any, y: Any) -> Any:
        batches = (
            x.reshape(-1, workload.batch_size, *x.shape[1:]),
            y.reshape(-1, workload.batch_size, *y.shape[1:]),
        )

        def epoch(state: Any, _: None) -> tuple[Any, Any]:
            return (
                step(state, (x, y))
                if workload.batch_size == workload.sample_count
                else jax.lax.scan(step, state, batches)
            )

        return jax.lax.scan(epoch, _make_jax_state(workload, params), length=workload.epochs)

    return lambda: _get_last_epoch_loss(workload, fit(weights, *data)[1])


def prepare_scikit_learn(workload: Workload, data: tuple[Any, Any], weights: list[Any]) -> Run:
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    regression = workload.loss == "mse"

    def run() -> float:
        model = (MLPRegressor if regression else MLPClassifier)(
            hidden_layer_sizes=workload.sizes[1:-1],
            activation=workload.activation,
            solver=workload.optimizer,
            alpha=0,
            batch_size=workload.batch_size,
            # scikit-learn halves the squared error. Adam's updates are invariant to that scale.
            learning_rate_init=workload.lr,
            max_iter=workload.epochs,
            shuffle=False,
            momentum=0,
            n_iter_no_change=workload.epochs,
        )
        pairs = zip(weights[::2], weights[1::2], strict=True)
        model._init_coef = lambda *_: tuple(array.T.copy() for array in next(pairs))  # no public API
        with warnings.catch_warnings(action="ignore"):
            model.fit(data[0], data[1] if regression else data[1].ravel())
        return float(model.loss_) * (1 + regression)

    return run


def prepare_numpy(workload: Workload, data: tuple[Any, Any], weights: list[Any]) -> Run:
    def compute_loss_and_gradient(z: Any, y: Any) -> tuple[float, Any]:
        """The loss, and its gradient with respect to the last layer's output `z`."""
        if workload.loss == "mse":
            return ((z - y) ** 2).mean(), (z - y) * (2 / z.size)
        if workload.loss == "bce":
            p = 1 / (1 + np.exp(-z))
            return -np.log(np.where(y, p, 1 - p)).mean(), (p - y) / len(z)
        p = np.exp(z - z.max(axis=1, keepdims=True))
        p /= p.sum(axis=1, keepdims=True)
        target_index = np.arange(len(z)), y
        loss = -np.log(p[target_index]).mean()
        p[target_index] -= 1
        return loss, p / len(z)

    def run() -> float:
        params, losses = [w.T.copy() for w in weights], []
        means, squares = [0 * w for w in params], [0 * w for w in params]
        for step, (x, y) in enumerate(_iter_batches(workload, *data), 1):
            inputs = [x]
            for k in range(0, len(params) - 2, 2):
                z = inputs[-1] @ params[k] + params[k + 1]
                inputs.append(np.maximum(z, 0) if workload.activation == "relu" else np.tanh(z))
            loss, g = compute_loss_and_gradient(inputs[-1] @ params[-2] + params[-1], y)
            losses.append(loss)
            for k in reversed(range(0, len(params), 2)):
                a = inputs[k // 2]
                grads = {k: a.T @ g, k + 1: g.sum(axis=0)}
                if k:
                    g = (g @ params[k].T) * (a > 0 if workload.activation == "relu" else 1 - a * a)
                for j, grad in grads.items():
                    if workload.optimizer == "sgd":
                        params[j] -= workload.lr * grad
                    else:
                        params[j], means[j], squares[j] = _adam_update(
                            np, workload.lr, step, params[j], grad, means[j], squares[j]
                        )
        return _get_last_epoch_loss(workload, losses)

    return run


IMPLEMENTATIONS: dict[str, Callable[..., Run]] = {
    "tinygrad_nn": prepare_our_train,
    "jax": prepare_jax_scan,
    "jax-step": prepare_jax_steps,
    "pytorch": prepare_pytorch,
    "scikit-learn": prepare_scikit_learn,
    "numpy": prepare_numpy,
}
