"""The Python around the arithmetic decides the result: arguments, handlers, stores and type tests."""

import contextlib
import dataclasses
import functools
import itertools
import signal
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_nn as nn
from tinygrad_nn import SGD, Tensor, jit

pytestmark = pytest.mark.filterwarnings("ignore:jit cannot compile")
ROWS = np.ones((4, 1))


def jit_native(function):
    return jit(function, backend="native")


def compile_early(function):
    """The default back end, with a capture at the first call."""
    compiled = jit(function)
    compiled.expected_call_count = 10**6
    return compiled


@contextlib.contextmanager
def set_timer(handler, delay, interval=0.0):
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay, interval)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("make_rows", [range, slice])
def test_a_temporary_range_or_slice_selects_its_own_rows(make_rows):
    data = np.arange(96.0)
    step = jit_native(lambda rows: Tensor(data[rows]).sum())
    for start in [0, 32, 64] * 3:
        assert step(make_rows(start, start + 32)).item() == data[start : start + 32].sum()
        assert step.backend == "native"


def test_a_temporary_bound_method_selects_its_own_model():
    models = [nn.Dense(2, 2, rng=seed, dtype=np.float64) for seed in (0, 1)]
    matrix = nn.jacobian(lambda v, f: f(v))
    matrix.expected_call_count = 10**6
    with nn.no_grad():
        for model in models * 3:
            assert_allclose(matrix(np.ones(2), model.forward).data, model.weight.data)
    assert matrix.backend == "native"


def test_a_freed_argument_does_not_pass_its_code_to_a_new_object():
    scaled = jit_native(lambda x, settings: x * settings.factor)
    assert [scaled(1.0, types.SimpleNamespace(factor=factor)) for factor in range(6)] == list(range(6))


def test_a_handler_for_nan_batches_runs_only_for_those():
    w = Tensor(1.0, requires_grad=True)
    optimizer = SGD([w], lr=0.001)

    @compile_early
    def step(x):
        try:
            optimizer.zero_grad()
            (w * x).sum().backward()
            optimizer.step()
        except FloatingPointError:
            pass

    for index in range(500):
        step(ROWS * (np.nan if index % 5 == 0 else 1))
    assert (optimizer.steps, step.backend) == (400, "native")


def test_a_handler_for_a_failed_factorisation_is_not_compiled():
    @jit_native
    def factor(K):
        try:
            return np.linalg.cholesky(K)
        except np.linalg.LinAlgError:
            return np.linalg.cholesky(K + np.eye(2))

    assert [factor(scale * np.eye(2))[0, 0] for scale in (0, 4, 4, 0)] == [1, 2, 2, 1]


def test_a_store_of_an_equal_value_is_repeated():
    state, layer = {"epoch": 0}, nn.Dense(1, 1)
    layer.count = 0

    def store_item(x, epoch):
        state["epoch"] = epoch

    def store_attribute(x, epoch):
        layer.count += (abs(x) > 100).sum().item()

    for function in map(compile_early, (store_item, store_attribute)):
        for x, epoch in [(ROWS, 0)] * 3 + [(ROWS * 200, 7)]:
            function(x, epoch)
    assert [(type(value), value) for value in (state["epoch"], layer.count)] == [(int, 7), (int, 4)]


@pytest.mark.parametrize("make_array", [np.array, Tensor])
def test_aliasing_between_arguments_is_in_the_signature(make_array):
    kernel = jit_native(lambda a, b: a * b + 0.1 if a is b else a * b)
    a, b = make_array([1.0]), make_array([1.0])
    assert [kernel(*pair).item() for pair in [(a, b), (a, a), (b, a), (b, b)]] == [1.0, 1.1, 1.0, 1.1]
    assert kernel.backend == "native"


def test_identity_with_a_global_array_is_not_compiled():
    training_data = np.ones(1)
    function = compile_early(lambda x: x * (x is training_data))
    assert [function(x).item() for x in (np.ones(1), training_data)] == [0, 1]


@pytest.mark.parametrize(
    "is_array",
    [
        lambda x: isinstance(x, np.ndarray),
        lambda x: type(x) is np.ndarray,
        lambda x: x.__class__ is np.ndarray,
        lambda x: not hasattr(x, "numpy"),
        lambda x: getattr(x, "requires_grad", None) is None,
        lambda x: np.ndarray in map(type, [x]),
    ],
)
def test_a_type_test_is_rejected_whatever_the_values(is_array):
    with pytest.raises(RuntimeError, match="type"):
        jit_native(lambda x: x * is_array(x))(np.zeros(2))


def test_computed_attribute_names_partials_and_keyword_defaults_are_guarded():
    layer, function = nn.Dense(1, 1), functools.partial(abs)
    layer.mask0 = function.scale = 1.0

    def get_offset(*, offset=0.0):
        return offset

    compiled = jit_native(lambda x: x * getattr(layer, f"mask{0 * len(x)}") * function.scale + get_offset())
    results = [compiled(ROWS)[0, 0]]
    for owner, name, value in [
        (layer, "mask0", 2.0),
        (function, "scale", 3.0),
        (get_offset, "__kwdefaults__", {"offset": 1.0}),
    ]:
        setattr(owner, name, value)
        results.append(compiled(ROWS)[0, 0])
    assert results == [1, 2, 6, 7]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_an_unlisted_numpy_function_or_a_clock_is_rejected():
    from numpy import matlib

    for read in (lambda: matlib.rand(1)[0, 0], lambda: np.array("now", "M8[s]").astype(float)):
        with pytest.raises(RuntimeError, match="cannot be compiled"):
            jit_native(lambda x, read: x * read())(ROWS, read)


def test_a_view_of_an_argument_stays_a_view():
    head = compile_early(lambda a: a[:2])
    for _ in range(5):
        a = np.zeros(4)
        head(a)[:] = 1
        assert a.tolist() == [1, 1, 0, 0]


def test_results_keep_their_identity():
    def function(x, labels):
        y = x + 1
        return y, [y], labels

    compiled = jit_native(function)
    for labels in (np.arange(4), np.arange(4)):
        first, [second], returned = compiled(ROWS, labels)
        assert first is second and returned is labels and compiled.backend == "native"


def test_the_callers_errstate_raises():
    inverse = compile_early(lambda x: 1 / x)
    inverse(ROWS)
    assert inverse.backend == "native"
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        inverse(0 * ROWS)


@pytest.mark.parametrize("function", [lambda n: -n, abs, lambda n: n // -1, lambda n: 2 ** (n % 3 - 1)])
def test_integers_do_not_wrap_around(function):
    compiled = jit_native(lambda n: function(n))
    assert [compiled(n) for n in (1, -(2**63), 3)] == [function(n) for n in (1, -(2**63), 3)]


def make_counting_schedule(optimizer):
    counter = itertools.count()
    return lambda _: 0.01 / (1 + next(counter))


def make_late_counting_schedule(optimizer):
    counter = itertools.count()
    return lambda step: 0.01 if step < 500 else 0.01 / (1 + next(counter) + optimizer.steps)


@dataclasses.dataclass
class Decay:
    lr: float
    milestones: tuple[int, ...]

    def __call__(self, step):
        return self.lr * 0.5 ** sum(step >= milestone for milestone in self.milestones)


@pytest.mark.parametrize(
    ("make_schedule", "backend"),
    [
        (lambda optimizer: lambda _: 0.01 / (1 + optimizer.steps), "native"),
        (lambda optimizer: nn.warmup_schedule(Decay(0.01, (100, 300)), 10), "native"),
        (make_counting_schedule, "numpy"),
        (make_late_counting_schedule, "numpy"),
    ],
)
def test_a_schedule_gives_the_same_learning_rates_as_on_numpy(make_schedule, backend):
    histories = []
    for requested in ("numpy", "auto"):
        w = Tensor(0.0, requires_grad=True)
        optimizer = SGD([w])
        optimizer.lr = make_schedule(optimizer)
        histories.append(
            nn.train(lambda x, w=w: w * x.sum(), None, (ROWS,), optimizer, epochs=1000, backend=requested)
        )
    assert_allclose(histories[1].loss, histories[0].loss, rtol=1e-12)
    assert histories[1].backend == backend


def test_a_schedule_may_read_a_setting_that_a_callback_changes():
    w, settings = Tensor(0.0, requires_grad=True), {"lr": 1.0, "rng": np.random.default_rng(0)}
    callbacks = [lambda history: settings.update(lr=settings["lr"] + 1)]
    optimizer = SGD([w], lambda _: settings["lr"])
    history = nn.train(lambda x: w * x.mean(), None, (ROWS,), optimizer, epochs=1000, callbacks=callbacks)
    assert (w.item(), history.backend) == (-500_500, "native")


@pytest.mark.usefixtures("timer_signals")
@pytest.mark.parametrize("delay", np.geomspace(2e-4, 2e-2, 12))
def test_an_exception_from_a_signal_handler_propagates(delay):
    def raise_timeout(signal_number, frame):
        raise TimeoutError

    model = nn.Dense(1, 1)
    with pytest.raises(TimeoutError), set_timer(raise_timeout, delay):
        for _ in range(200):  # far longer than the delay
            jit_native(lambda x: np.sort(model(x), axis=0).sum().item())(ROWS)


@pytest.mark.usefixtures("timer_signals")
def test_a_signal_timer_does_not_stop_compiling():
    ticks = []
    with set_timer(lambda signal_number, frame: ticks.append(signal_number), 1e-4, 1e-4):
        compiled = jit_native(lambda x: sum(np.tanh(x * k) for k in range(50)))
        compiled(ROWS)
    assert compiled.backend == "native" and ticks


def test_vmap_gives_the_loops_values_for_hidden_state():
    table = dict.fromkeys(range(3000)) | {"rng": np.random.default_rng(0)}
    counter, buffer = itertools.count(), np.zeros(())
    drawn = nn.vmap(lambda x: x + table["rng"].random())(np.zeros(3))
    assert_array_equal(drawn.data, np.random.default_rng(0).random(3))
    assert nn.vmap(lambda x: x + next(counter))(np.zeros(3)).tolist() == [0, 1, 2]
    assert nn.vmap(lambda x: x + np.add(buffer, 1, buffer))(np.zeros(3)).tolist() == [1, 2, 3]


def test_vmap_monitors_again_when_the_path_may_differ():
    settings, switch, counter = {"noisy": False}, Tensor(0.0), itertools.count()
    by_setting = nn.vmap(lambda x: x + (next(counter) if settings["noisy"] else 0))
    by_value = nn.vmap(lambda x: x + (next(counter) if switch > 0 else 0))
    assert [f(np.zeros(2)).tolist() for f in (by_setting, by_value)] == [[0, 0], [0, 0]]
    settings["noisy"], switch.data = True, 1.0
    assert [f(np.zeros(2)).tolist() for f in (by_setting, by_value)] == [[0, 1], [2, 3]]


def test_the_first_gelu_compiles_and_a_main_function_runs_in_joblib_workers(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
            import pickle, numpy as np, tinygrad_nn as nn
            @nn.jit(backend="native")
            def activate(x):
                return nn.gelu(x).item()
            expected = activate(np.ones(1))
            from joblib import Parallel, delayed
            results = Parallel(2)(delayed(activate)(np.ones(1)) for _ in range(2))
            print(results == [expected] * 2, pickle.loads(pickle.dumps(activate))(np.ones(1)) == expected)
        """)
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.stdout == "True True\n", result.stderr
