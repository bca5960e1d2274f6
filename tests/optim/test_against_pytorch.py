"""Every step of every optimiser and schedule, compared with PyTorch's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import tinygrad_nn as nn
from tinygrad_nn import Tensor

torch = pytest.importorskip("torch")
schedulers = torch.optim.lr_scheduler

many_examples = settings(max_examples=40)
rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)
shapes = st.lists(array_shapes(min_dims=0, max_dims=2, max_side=3), min_size=1, max_size=3)
dtypes = st.sampled_from(["f8", "f4"])
learning_rates = st.floats(0.001, 0.3)
decays = st.sampled_from([0, 0.01, 0.5])
clip_norms = st.sampled_from([None, 0.1, 2.0, 100.0])


def compare_with_torch(name, rng, all_shapes, dtype="f8", clip_norm=None, schedules=None, steps=8, **options):
    initial_values = [rng.normal(size=shape).astype(dtype) for shape in all_shapes]
    own_params = [Tensor(initial_value, requires_grad=True) for initial_value in initial_values]
    torch_params = [torch.tensor(initial_value, requires_grad=True) for initial_value in initial_values]
    own_optimizer = getattr(nn, name)(own_params, clip_norm=clip_norm, **options)
    torch_optimizer = getattr(torch.optim, name)(torch_params, **options)
    if schedules:
        own_optimizer.lr, scheduler = schedules[0], schedules[1](torch_optimizer)
    tolerance = 1e-10 if dtype == "f8" else 2e-5
    for _ in range(steps):
        # Some parameters get no gradient, which must leave their moments and step counts unchanged.
        used = [k for k in range(len(initial_values)) if k == 0 or rng.random() < 0.7]
        targets = [rng.normal(0, 2, shape).astype(dtype) for shape in all_shapes]
        for optimizer, params, tensor in (
            (own_optimizer, own_params, Tensor),
            (torch_optimizer, torch_params, torch.tensor),
        ):
            optimizer.zero_grad()
            sum(((params[k] - tensor(targets[k])) ** 2).sum() for k in used).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(torch_params, clip_norm)
        own_optimizer.step()
        torch_optimizer.step()
        if schedules:
            scheduler.step()
        for param, reference in zip(own_params, torch_params, strict=True):
            np.testing.assert_allclose(
                param.data, reference.detach().numpy(), tolerance, tolerance, strict=True
            )
            for key, value in torch_optimizer.state[reference].items():
                np.testing.assert_allclose(
                    own_optimizer.state[param][key].data, value.numpy(), tolerance, tolerance
                )


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_defaults(name):
    compare_with_torch(
        name, np.random.default_rng(0), [(3, 2), (2,)], **({"lr": 0.1} if name == "SGD" else {})
    )


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.9, False), (0.6, True)])
@many_examples
@given(rngs, shapes, dtypes, clip_norms, learning_rates, decays)
def test_sgd(momentum, nesterov, rng, all_shapes, dtype, clip, lr, decay):
    compare_with_torch(
        "SGD", rng, all_shapes, dtype, clip, lr=lr, momentum=momentum, nesterov=nesterov, weight_decay=decay
    )


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@many_examples
@given(
    rngs,
    shapes,
    clip_norms,
    learning_rates,
    decays,
    st.tuples(st.sampled_from([0.9, 0.5, 0.0]), st.sampled_from([0.999, 0.8, 0.0])),
    st.sampled_from([1e-8, 0.1]),
)
def test_adam(name, rng, all_shapes, clip, lr, decay, betas, eps):
    compare_with_torch(name, rng, all_shapes, "f8", clip, lr=lr, betas=betas, eps=eps, weight_decay=decay)


# A small β₂ can divide by a gradient near 0, and there PyTorch's float32 is far from its own float64.
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@settings(max_examples=20)
@given(rngs, shapes, clip_norms, learning_rates, decays)
def test_adam_in_float32_with_the_usual_betas(name, rng, all_shapes, clip, lr, decay):
    compare_with_torch(name, rng, all_shapes, "f4", clip, lr=lr, weight_decay=decay)


def compare_schedules(rng, lr, schedule, make_scheduler, steps):
    compare_with_torch(
        "SGD", rng, [(2,)], schedules=(schedule, make_scheduler), steps=steps, lr=lr, momentum=0.5
    )
    compare_with_torch(
        "AdamW", rng, [(2,)], schedules=(schedule, make_scheduler), steps=steps, lr=lr, weight_decay=0.5
    )


@settings(max_examples=15)
@given(rngs, learning_rates, st.integers(1, 4), st.floats(0.05, 1))
def test_step_schedule(rng, lr, size, gamma):
    compare_schedules(
        rng, lr, nn.step_schedule(lr, size, gamma), lambda o: schedulers.StepLR(o, size, gamma), 9
    )


@settings(max_examples=15)
@given(rngs, learning_rates, st.integers(1, 10), st.sampled_from([0, 0.0005]))
def test_cosine_schedule(rng, lr, total, min_lr):
    schedule = nn.cosine_schedule(lr, total, min_lr)
    compare_schedules(rng, lr, schedule, lambda o: schedulers.CosineAnnealingLR(o, total, min_lr), total + 1)


@settings(max_examples=15)
@given(rngs, learning_rates, st.integers(2, 5), st.integers(1, 5))
def test_warmup_schedule(rng, lr, warmup, total):
    def make_warmup(optimizer):
        return schedulers.LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1)

    def make_warmup_cosine(optimizer):
        parts = [make_warmup(optimizer), schedulers.CosineAnnealingLR(optimizer, total)]
        return schedulers.SequentialLR(optimizer, parts, [warmup])

    compare_schedules(rng, lr, nn.warmup_schedule(lr, warmup), make_warmup, warmup + total)
    schedule = nn.warmup_schedule(nn.cosine_schedule(lr, total), warmup)
    compare_schedules(rng, lr, schedule, make_warmup_cosine, warmup + total)


def test_a_classifier_follows_the_same_trajectory():
    rng = np.random.default_rng(0)
    model = nn.Sequential(
        nn.Dense(5, 8, dtype="f8"),
        nn.BatchNorm(8, dtype="f8"),
        nn.gelu,
        nn.Dense(8, 3, dtype="f8"),
        nn.softmax,
    )
    torch_model = torch.nn.Sequential(
        torch.nn.Linear(5, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU(), torch.nn.Linear(8, 3)
    ).double()
    torch_model.load_state_dict({name: torch.from_numpy(value) for name, value in model.state_dict().items()})
    own_optimizer, torch_optimizer = (
        nn.AdamW(model.parameters(), 0.02, eps=1e-4),
        torch.optim.AdamW(torch_model.parameters(), 0.02, eps=1e-4),
    )
    for _ in range(30):
        x, y = rng.normal(size=(16, 5)), rng.integers(0, 3, 16)
        loss = nn.CrossEntropy(label_smoothing=0.1)(model(x), y)
        torch_loss = torch.nn.CrossEntropyLoss(label_smoothing=0.1)(
            torch_model(torch.tensor(x)), torch.tensor(y)
        )
        assert loss.item() == pytest.approx(torch_loss.item(), rel=1e-10)
        for optimizer, cost in ((own_optimizer, loss), (torch_optimizer, torch_loss)):
            optimizer.zero_grad()
            cost.backward()
            optimizer.step()
    expected = torch_model.eval()(torch.tensor(x)).softmax(-1).detach().numpy()
    np.testing.assert_allclose(model.predict(x), expected, rtol=1e-9)
