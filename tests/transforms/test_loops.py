"""`scan` and `while_loop`, against Python's loops."""

import signal
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_nn as nn
from tests.transforms.random_loops import TRANSFORMS, assert_all_close, check_case, scan_in_python
from tinygrad_nn import GRU, LSTM, RNN, Tensor, grad, jit, scan, vmap, while_loop
from tinygrad_nn.autograd import require
from tinygrad_nn.compiler.backend_settings import override_settings
from tinygrad_nn.compiler.passes.cost_model import Thresholds

BACKENDS = ["numpy", "native"]


@pytest.mark.parametrize("transform_name", TRANSFORMS)
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6))
def test_random_loops_equal_python_loops(transform_name, seed):
    check_case(seed, transform_name)


def test_a_third_derivative():
    def compute_power(x):
        return scan(lambda product, _: (product * x, None), 1.0, length=5)[0]

    assert grad(grad(grad(compute_power)))(2.0).item() == pytest.approx(5 * 4 * 3 * 2.0**2)


def test_a_while_loop_has_a_step_count_for_each_example():
    def compute_root(a):
        return while_loop(lambda x: abs(x * x - a) > 1e-12 * a, lambda x: (x + a / x) / 2, a, max_steps=60)

    a = np.array([1.0, 2.0, 1e6])
    derivatives = jit(vmap(grad(compute_root)), "native")(a)
    np.testing.assert_allclose(derivatives.data, [1, *0.5 / np.sqrt(a[1:])])  # no step is taken for 1


def test_backward_gives_the_gradients_of_modules_in_the_body():
    cell, xs = nn.Dense(3, 3, np.tanh, dtype=np.float64), np.random.default_rng(0).normal(size=(4, 2, 3))
    gradients = []
    for run_scan in (scan, scan_in_python):
        cell.zero_grad()
        h, ys = run_scan(lambda h, x: (cell(h + x), h * x), Tensor(np.ones((2, 3))), xs)
        (h.sum() + (ys**2).sum()).backward()
        gradients.append([Tensor(p.grad) for p in cell.parameters()])
    assert_all_close(*gradients)


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_dropout_and_running_statistics_advance_as_in_a_python_loop(backend):
    results = []
    for run_scan, loop_backend in ((scan, backend), (scan_in_python, "numpy")):
        noise, dropout, norm = nn.Random(0), nn.Dropout(0.3, rng=1), nn.BatchNorm(3, dtype=np.float64)

        def step(h, _, noise=noise, dropout=dropout, norm=norm):
            return dropout(norm(h + noise.normal(size=h.shape))), noise.random()

        run = jit(lambda h, step=step, run_scan=run_scan: run_scan(step, h, length=4), loop_backend)
        outputs = [x for _ in range(3) for x in run(Tensor(np.ones((5, 3))))]
        results.append([*outputs, noise.draws, *norm.named_tensors().values()])
        assert loop_backend == "numpy" or "loop(" in run.explain()
    assert_all_close(*results)


def test_a_number_argument_does_not_widen_the_carry():
    decay = jit(lambda h, dt: scan(lambda h, _: (h - dt / 2 * h, None), h, length=3)[0], "native")
    for dt in (0.2, 0.4):
        result = decay(np.ones(2, np.float32), dt)
        assert result.dtype == np.float32
        np.testing.assert_allclose(result.data, (1 - dt / 2) ** 3, rtol=1e-6)
    assert "loop(" in decay.explain()


def advance_in_time(carry, x):
    t, total, count = carry
    inner = scan(lambda h, _: (h * t, None), x, length=2)[0]
    return (t + 0.1, total + np.sum(np.sin(t) * inner), count + 0.5), (total, x * count)


@pytest.mark.parametrize("mode", ["eager", "native", "python loop"])
def test_a_python_number_in_the_carry_adopts_the_dtype_of_other_operands(mode):
    xs, steps = Tensor(np.arange(6, dtype=np.float32).reshape(3, 2)), []

    def step(carry, x):
        if mode == "python loop":
            steps.append(x)
        return advance_in_time(carry, x)

    def run(start):
        return scan(step, (start, 0, 0), xs)

    run = jit(run, "native") if mode == "native" else run
    for start in (0.3, 0.7):
        (t, total, count), (totals, scaled) = run(start)
        assert [x.dtype.name for x in (t, count)] == ["float64"] * 2
        assert [x.dtype.name for x in (total, totals, scaled)] == ["float32"] * 3
        assert {type(x) for x in (t, total, count, totals)} == {Tensor}
        times = start + np.array([0, 0.1, 0.2])
        expected = np.cumsum([0, *np.sin(times) * times**2 * xs.data.sum(1)])
        np.testing.assert_allclose([*totals.data, total.item()], expected, rtol=1e-6)
        np.testing.assert_array_equal(scaled.data, xs.data * [[0], [0.5], [1]])
        assert t.item() == start + 0.1 + 0.1 + 0.1
    assert mode != "native" or "repeat" in run.explain()


def test_a_while_loop_from_a_python_number_keeps_float32():
    def compute_power(base):
        return while_loop(lambda x: x < 20, lambda x: x * base, 1, max_steps=50)

    power, derivative = jit(nn.value_and_grad(compute_power), "native")(Tensor(np.float32(3)))
    assert (power.dtype, power.item(), derivative.item()) == (np.float32, 3**3, 3 * 3**2)


def test_a_python_number_is_not_truncated_to_an_integer_carry():
    with pytest.raises(TypeError, match=r"carry must keep.*float64.*int64"):
        scan(lambda previous, x: (x, previous), 0.5, np.arange(3))


def test_a_list_of_numbers_as_xs():
    run = jit(lambda a, b: scan(lambda total, x: (total + x, total), 0, [a, b, 3])[1], "native")
    assert [run(a, 2).data.tolist() for a in (1.5, 2.5)] == [[0, 1.5, 3.5], [0, 2.5, 4.5]]


@pytest.mark.parametrize("max_steps", [10**15, sys.maxsize])
def test_a_gradient_that_cannot_reserve_memory_for_max_steps(max_steps):
    gradient = grad(lambda x: while_loop(lambda x: x < 100, lambda x: x * x, x, max_steps))
    assert gradient(4.0).item() == 4 * 4**3
    with pytest.raises(RuntimeError, match=f"memory for max_steps={max_steps}"):
        jit(gradient, "native")(4.0)


def test_a_body_with_a_side_effect_or_a_branch_runs_at_every_step():
    seen, rng = [], np.random.default_rng(0)
    scan(lambda total, x: (total + x, seen.append(x)), 0.0, np.arange(3.0))
    assert [x.item() for x in seen] == [0, 1, 2]
    _, draws = scan(lambda carry, _: (carry, rng.normal()), 0.0, length=3)
    np.testing.assert_array_equal(draws.data, np.random.default_rng(0).normal(size=3))
    _, ys = scan(lambda n, _: (n // 2 if n % 2 == 0 else 3 * n + 1, n), 6, length=5)
    assert ys.data.tolist() == [6, 3, 10, 5, 16]
    assert while_loop(lambda n: n.item() != 1, lambda n: n // 2, 8, max_steps=3).item() == 1


def test_a_changed_closure_gives_a_new_result():
    options = {"rate": 2.0}

    def step(x, _):
        return x * options["rate"], None

    run = jit(lambda x: scan(step, x, length=3)[0], "native")
    assert run(1.0).item() == 8
    options["rate"] = 3.0
    assert run(1.0).item() == scan(step, 1.0, length=3)[0].item() == 27


def test_a_user_primitive_whose_vjp_cannot_be_traced():
    scale = Tensor(2.0)
    double = nn.primitive(lambda x: 2 * x, lambda g, out, x: g * scale.item())
    gradient = grad(lambda x: scan(lambda h, _: (double(h), None), x, length=3)[0])
    assert gradient(1.0).item() == 8
    scale.data = 3.0
    assert gradient(1.0).item() == 27


def test_no_steps():
    carry, ys = scan(lambda h, x: (h + x, 2 * x), np.ones(3), np.zeros((0, 3)))
    assert (carry.data.tolist(), ys.shape) == ([1, 1, 1], (0, 3))
    assert grad(lambda x: while_loop(lambda x: x < 0, np.sin, x, max_steps=3))(2.0).item() == 1


def test_a_second_derivative_of_a_while_loop_that_solves_and_takes_no_step():
    def compute_cost(a):
        final = while_loop(lambda m: m[0, 0] < 0, lambda m: np.linalg.solve(m, m * m), a * np.eye(2), 3)
        return np.sum(final**3)

    assert grad(grad(compute_cost))(2.0).item() == 2 * 6 * 2.0


def test_no_steps_under_vmap():
    run = vmap(grad(lambda h: scan(lambda h, x: (h * x, None), h, np.zeros(0))[0]))
    assert run(np.ones(3)).data.tolist() == [1, 1, 1]


def test_a_parameter_of_an_unused_result_gets_no_gradient():
    used, unused = (Tensor(2.0, requires_grad=True) for _ in range(2))
    scan(lambda h, _: (h * used, h * unused), 1.0, length=3)[0].backward()
    assert (used.grad, unused.grad) == (12, None)  # a zero gradient would apply weight decay


@pytest.mark.parametrize(
    ("step", "init", "message"),
    [
        (
            lambda c, _: ({"h": c["h"][1:]}, None),
            {"h": np.ones(3)},
            r"carry\['h'\].*float64\[3\].*float64\[2\]",
        ),
        (lambda c, _: ((c[0], c[1] + 0.5), None), (1.0, np.int64(0)), r"carry\[1\].*int64\[\].*float64\[\]"),
        (lambda c, _: (c[:1], None), (1.0, 2.0), r"carry must keep.*\[0, 1\].*\[0\]"),
        (lambda c, _: c + 1, np.ones(2), r"must return a pair"),
    ],
)
def test_a_carry_that_changes_is_named(step, init, message):
    with pytest.raises(TypeError, match=message):
        scan(step, init, length=2)


def test_invalid_arguments():
    with pytest.raises(ValueError, match="needs xs, or length="):
        scan(lambda c, x: (c, x), 0.0)
    with pytest.raises(ValueError, match=r"one length, got \[2, 3\]"):
        scan(lambda c, x: (c, x), 0.0, (np.ones(2), np.ones(3)))
    with pytest.raises(ValueError, match="max_steps must be an integer >= 0"):
        while_loop(lambda x: x < 1, np.sin, 0.0, 1e3)
    with pytest.raises(TypeError, match=r"one boolean, got bool\[2\]"):
        while_loop(lambda x: x < 1, np.sin, np.ones(2), 3)
    with pytest.raises(TypeError, match=r"while_loop: carry must keep.*int64.*float64"):
        while_loop(lambda x: x < 1, lambda x: x + 0.5, np.int64(0), 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_passing_max_steps_raises(backend):
    count_up = jit(lambda limit: while_loop(lambda n: n < limit, lambda n: n + 1, 0, max_steps=10), backend)
    assert count_up(10).item() == 10
    with pytest.raises(RuntimeError, match="still true after max_steps=10"):
        count_up(11)
    assert count_up(0).item() == 0


def test_a_failure_inside_a_compiled_loop_leaves_the_step_undone():
    weight, noise = Tensor(1.0, requires_grad=True), nn.Random(0)
    optimizer = nn.SGD([weight], 0.1)

    def accumulate(total, x):
        require(x >= 0, lambda: ValueError("x is negative"))
        return total + weight * x, None

    @jit(backend="native")
    def step(xs):
        optimizer.zero_grad()
        scan(accumulate, 0.0, xs)[0].backward()
        optimizer.step()
        return noise.random()

    step(np.ones(5))
    draw_count = noise.draws.item()
    with pytest.raises(ValueError, match="x is negative") as raised:
        step(np.array([1.0, 1, 1, -1, 1]))
    assert raised.value.__notes__ == ["Raised in step 3 of scan."]
    assert (weight.item(), optimizer.steps, noise.draws.item()) == (0.5, 1, draw_count)


@pytest.mark.usefixtures("timer_signals")
def test_ctrl_c_stops_an_endless_compiled_loop():
    call_count = Tensor(0)

    @jit(backend="native")
    def iterate(limit):
        call_count.data += 1
        return while_loop(lambda x: x < limit, lambda x: np.sin(x) + 1, 0.0, max_steps=10**15)

    for _ in range(5):
        iterate(1.5)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            iterate(3.0)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    assert call_count.item() == 5
    assert (iterate(1.5).item(), iterate.backend) == (pytest.approx(np.sin(1) + 1), "native")


def test_a_long_loop_without_outputs_needs_constant_memory():
    def run(length):
        return scan(lambda h, _: (0.5 * h + 1, None), np.zeros(50), length=length)[0]

    run(20_000)
    tracemalloc.start()
    try:
        result = run(1_000_000)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(result.data, 2)
    assert peak_bytes < 1_000_000


def test_the_gradient_of_a_long_loop():
    length = 100_000
    gradient = grad(lambda rate: scan(lambda x, _: (x * (1 + rate / length), None), 1.0, length=length)[0])
    assert gradient(1.0).item() == pytest.approx((1 + 1 / length) ** (length - 1))


def test_a_nan_is_traced_through_a_loop():
    weight = Tensor(1.0, requires_grad=True)
    with pytest.raises(FloatingPointError, match="already holds nan"):
        scan(lambda h, x: (h * weight + x, None), 0.0, np.array([1, np.nan]))[0].backward()
    with pytest.raises(FloatingPointError, match="scan turned finite values into inf"):
        scan(lambda h, _: (np.exp(h * weight), None), 1.0, length=9)[0].backward()


def test_diagnose_reports_a_layer_inside_a_body():
    class Cell(nn.Module):
        def __init__(self):
            self.update = nn.Dense(2, 2, nn.relu)

        def forward(self, x):
            return scan(lambda h, _: (self.update(h), None), x, length=3)[0]

    x = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    assert "update: Dense(2, 2" in str(nn.diagnose(Cell(), nn.MSELoss(), (x, x)))


def test_two_backward_passes_do_not_share_a_run():
    rng = np.random.default_rng(0)
    layer, x = GRU(2, 3, dtype=np.float64), Tensor(rng.normal(size=(2, 4, 2)), requires_grad=True)
    out = layer(x)
    out.backward(np.ones(out.shape))
    once = x.grad
    out.backward(np.full(out.shape, 2.0))
    np.testing.assert_allclose(x.grad, 3 * once)


@pytest.mark.parametrize("length", [7, 200])
def test_a_time_major_sequence_is_tiled_along_its_second_axis(length):
    rng = np.random.default_rng(0)
    weight, xs = rng.normal(size=(12, 12)) / 4, rng.normal(size=(length, 37, 12))

    def compute_cost(weight, xs, run_scan=scan):
        def step(h, x):
            return (np.tanh(h @ weight + x),) * 2

        return np.sum(run_scan(step, np.zeros(xs.shape[1:]), xs)[1] ** 2)

    gradient = jit(grad(compute_cost), "native")
    with override_settings(thresholds=Thresholds(tile_bytes=20_000, min_task_cycles=1)):
        assert_all_close([gradient(weight, xs)], [grad(compute_cost)(weight, xs, scan_in_python)])
        lines = gradient.explain().splitlines()
    assert any("of the 37 samples" in line for line in lines)
    is_blocked = any("repeat" in line and "contract" in line for line in lines)  # the weight's gradient
    assert is_blocked == (length == 200)


@pytest.mark.parametrize("kind", [RNN, GRU, LSTM])
def test_the_compiled_graph_does_not_grow_with_the_length(kind):
    layer, line_counts = kind(2, 4, last=True), set()
    step = jit(grad(lambda x: layer(x).sum()), "native")
    for length in (30, 300):
        step(np.ones((9, length, 2), np.float32))
        lines = step.explain().splitlines()
        assert sum("repeat" in line and f"length={length}," in line for line in lines) == 2
        line_counts.add(lines.index(""))  # the graph comes first
    assert len(line_counts) == 1
