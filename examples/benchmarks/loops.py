"""Gradients of loops, and of a likelihood with `gammaln`, compared with JAX and Diffrax.

Both libraries run the same cost function. The first call, which compiles, is timed in a new process.
"""

import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .timing import measure_seconds

WARM_SECONDS = 0.3  # the least duration of the timed calls


def apply_field(lib: Any, params: Any, y: Any) -> Any:
    for weight, bias in params[:-1]:
        y = lib.xp.tanh(y @ weight + bias)
    return y @ params[-1][0] + params[-1][1]


def compute_rk4_cost(lib: Any, params: Any, start: Any, step_count: int) -> Any:
    field, dt = partial(apply_field, lib, params), 2 / step_count

    def step(y: Any, _: None) -> Any:
        k1 = field(y)
        k2 = field(y + dt / 2 * k1)
        k3 = field(y + dt / 2 * k2)
        k4 = field(y + dt * k3)
        return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    return lib.xp.mean(lib.scan(step, start, length=step_count)[0] ** 2)


def compute_cell_cost(lib: Any, params: Any, xs: Any) -> Any:
    """A minimal gated unit."""
    xp, (gate_input, gate_state, gate_bias, new_input, new_state, new_bias) = lib.xp, params

    def step(h: Any, x: Any) -> Any:
        gate = lib.sigmoid(x @ gate_input + h @ gate_state + gate_bias)
        h = (1 - gate) * h + gate * xp.tanh(x @ new_input + (gate * h) @ new_state + new_bias)
        return h, h

    return xp.mean(lib.scan(step, xp.zeros((xs.shape[1], len(gate_bias)), xs.dtype), xs)[1] ** 2)


def compute_kalman_cost(lib: Any, params: Any, observations: Any) -> Any:
    xp, (transition, emission, process_factor, noise_factor) = lib.xp, params
    identity = xp.eye(len(transition), dtype=observations.dtype)
    process, noise = (factor @ factor.T + 0.1 * identity for factor in (process_factor, noise_factor))

    def step(state: Any, observation: Any) -> Any:
        mean, covariance = transition @ state[0], transition @ state[1] @ transition.T + process
        residual, innovation = observation - emission @ mean, emission @ covariance @ emission.T + noise
        gain = xp.linalg.solve(innovation, emission @ covariance).T
        cost = residual @ xp.linalg.solve(innovation, residual) + xp.linalg.slogdet(innovation)[1]
        return (mean + gain @ residual, covariance - gain @ innovation @ gain.T), cost

    return xp.sum(lib.scan(step, (0 * identity[0], identity), observations)[1]) / 2


def compute_predator_prey_cost(lib: Any, params: Any, start: Any, step_count: int) -> Any:
    growth, predation, death, conversion = params

    def step(state: Any) -> Any:
        prey, predators = state
        return (
            prey + 0.01 * (growth * prey - predation * prey * predators),
            predators + 0.01 * (conversion * prey * predators - death * predators),
        )

    prey, predators = lib.repeat(step, (start[0], start[1]), step_count)
    return prey**2 + predators**2


def compute_adaptive_cost(lib: Any, params: Any, start: Any, duration: float) -> Any:
    return lib.xp.mean(lib.integrate(partial(apply_field, lib, params), start, duration, 1e-6) ** 2)


def compute_count_cost(lib: Any, params: Any, x: Any, counts: Any) -> Any:
    """Negative binomial. `params` has the coefficients of the log mean, and then the log dispersion."""
    xp, gammaln, log_mean, log_dispersion = lib.xp, lib.gammaln, x @ params[:-1], params[-1]
    dispersion = xp.exp(log_dispersion)
    log_binomial = gammaln(counts + dispersion) - gammaln(dispersion) - gammaln(counts + 1)
    log_total = xp.log(dispersion + xp.exp(log_mean))
    return -xp.mean(
        log_binomial + dispersion * (log_dispersion - log_total) + counts * (log_mean - log_total)
    )


class Case(NamedTuple):
    cost: Callable[..., Any]
    arguments: tuple[Any, ...]  # the first is differentiated


def make_cases(scale: float = 1, seed: int = 0) -> dict[str, Case]:
    """`scale` multiplies the step counts, the widths and the batch sizes."""
    rng = np.random.default_rng(seed)

    def draw(*shape: int) -> Any:
        return np.float32(rng.normal(size=shape) / (shape[0] ** 0.5 if len(shape) == 2 else 1))

    batch, width, order, row_count = (round(n * scale) for n in (16, 32, 4, 10_000))
    rk4_steps, cell_steps, filter_steps, scalar_steps = (round(n * scale) for n in (1000, 250, 100, 500))
    field = [(draw(m, n), draw(n) / 10) for m, n in ((2, width), (width, width), (width, 2))]
    start, x = draw(1, batch, 2)[0], draw(1, row_count, 5)[0]
    cell = [draw(*shape) for shape in ((8, width), (width, width), (width,)) * 2]
    counts = np.float32(rng.negative_binomial(3, 3 / (3 + np.exp(1 + 0.3 * x.sum(1)))))
    network = f"2-{width}-{width}-2, batch {batch}"
    return {
        f"neural ODE, {network}, {rk4_steps:,} RK4 steps": Case(
            partial(compute_rk4_cost, step_count=rk4_steps), (field, start)
        ),
        f"gated cell of width {width}, batch {batch}, {cell_steps} steps": Case(
            compute_cell_cost, (cell, draw(cell_steps, batch, 8))
        ),
        f"Kalman likelihood, {order} × {order}, {filter_steps} steps": Case(
            compute_kalman_cost, ([draw(order, order) / 2 for _ in range(4)], draw(1, filter_steps, order)[0])
        ),
        f"ODE in two scalars, {scalar_steps} steps": Case(
            partial(compute_predator_prey_cost, step_count=scalar_steps),
            (np.float32([1.1, 0.4, 0.4, 0.1]), np.float32([10, 5])),
        ),
        f"adaptive Dormand-Prince, {network}": Case(
            partial(compute_adaptive_cost, duration=10.0), (field, start)
        ),
        f"negative-binomial likelihood, {row_count:,} rows": Case(
            compute_count_cost, (np.full(6, 0.3, np.float32), x, counts)
        ),
    }


def prepare_ours(case: Case) -> Callable[[], list[Any]]:
    from scipy.special import gammaln

    from examples.neural_ode import integrate
    from tinygrad_nn import grad, jit, scan, sigmoid
    from tinygrad_nn.autograd.tree_util import tree_leaves

    lib = SimpleNamespace(
        xp=np,
        scan=scan,
        sigmoid=sigmoid,
        gammaln=gammaln,
        repeat=lambda step, state, count: scan(lambda s, _: (step(s), None), state, length=count)[0],
        integrate=lambda f, y, end, tolerance: integrate(f, y, np.float32(end), np.float32(0.1), tolerance)[
            0
        ],
    )
    gradient = jit(grad(partial(case.cost, lib)), backend="native")
    return lambda: [x.numpy() for x in tree_leaves(gradient(*case.arguments))]


def prepare_jax(case: Case) -> Callable[[], list[Any]]:
    import diffrax
    import jax

    def integrate(field: Any, y: Any, end: float, tolerance: float) -> Any:
        term, controller = (
            diffrax.ODETerm(lambda t, y, _: field(y)),
            diffrax.PIDController(tolerance, tolerance),
        )
        return diffrax.diffeqsolve(
            term, diffrax.Dopri5(), 0, end, 0.1, y, stepsize_controller=controller, max_steps=500
        ).ys[0]

    lib = SimpleNamespace(
        xp=jax.numpy,
        scan=jax.lax.scan,
        sigmoid=jax.nn.sigmoid,
        gammaln=jax.scipy.special.gammaln,
        repeat=lambda step, state, count: jax.lax.fori_loop(0, count, lambda _, s: step(s), state),
        integrate=integrate,
    )
    gradient, arguments = jax.jit(jax.grad(partial(case.cost, lib))), jax.device_put(case.arguments)
    return lambda: jax.tree.leaves(jax.block_until_ready(gradient(*arguments)))


class Timing(NamedTuple):
    first: float  # seconds
    warm: float
    gradient: Any


def time_case(prepare: Callable[[Case], Callable[[], list[Any]]], case: Case, rounds: int) -> Timing:
    run = prepare(case)
    first = measure_seconds(run)
    call_count = 1 + int(WARM_SECONDS / rounds / min(measure_seconds(run) for _ in range(5)))
    seconds = [measure_seconds(lambda: [run() for _ in range(call_count)]) for _ in range(rounds)]
    return Timing(first, statistics.median(seconds) / call_count, np.concatenate([x.ravel() for x in run()]))


def generate_report(rounds: int, only: str = "", scale: float = 1) -> Iterator[str]:
    yield "| Gradient of | µs | JAX, µs | Ratio | First call, s | JAX, s | Ratio |\n|---|" + "--:|" * 6
    for name, case in make_cases(scale).items():
        if only not in name:
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            ours, peer = (
                pool.submit(time_case, f, case, rounds).result() for f in (prepare_ours, prepare_jax)
            )
        np.testing.assert_allclose(ours.gradient, peer.gradient, atol=2e-3 * np.abs(peer.gradient).max())
        warm = f"{1e6 * ours.warm:,.0f} | {1e6 * peer.warm:,.0f} | {peer.warm / ours.warm:.1f}×"
        yield f"| {name} | {warm} | {ours.first:.2f} | {peer.first:.2f} | {peer.first / ours.first:.1f}× |"
    if not only:
        yield from generate_scaling_report()


def measure_long_loop(step_count: int, is_gradient: bool) -> str:
    """A table row for the neural ODE at batch size 1. The memory is what compiled code retains."""
    import tracemalloc

    from tinygrad_nn import grad, jit, scan

    field, start = next(iter(make_cases().values())).arguments
    cost = partial(compute_rk4_cost, SimpleNamespace(xp=np, scan=scan), step_count=step_count)
    function = jit(grad(cost) if is_gradient else cost, backend="native")
    tracemalloc.start()  # NumPy allocates the native buffers
    function(field, start[:1])
    megabytes = tracemalloc.get_traced_memory()[0] / 1e6
    tracemalloc.stop()
    seconds = measure_seconds(lambda: function(field, start[:1]))
    line_count = len(function.explain().splitlines())
    kind = "gradient" if is_gradient else "forward"
    return f"| {kind} | {step_count:,} | {line_count} | {megabytes:.1f} | {1e6 * seconds / step_count:.2f} |"


def generate_scaling_report() -> Iterator[str]:
    yield "\n| Pass | Steps | Lines of `explain()` | Memory, MB | µs a step |\n|---|--:|--:|--:|--:|"
    for is_gradient in (False, True):
        measure_long_loop(999, is_gradient)  # loads the compiler and the kernels
        yield from (measure_long_loop(step_count, is_gradient) for step_count in (1000, 10_000, 100_000))
