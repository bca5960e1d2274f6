"""Arguments, results, failures, threads, and when `jit` compiles."""

import copy
import gc
import pickle
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_nn as nn
from tests.compiler.frontend.profiling import profile_calls
from tinygrad_nn import SGD, Tensor, compiler, jit
from tinygrad_nn.compiler.frontend.state_buffers import StateBuffer

pytestmark = pytest.mark.filterwarnings("ignore:jit cannot compile")
X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


def jit_native(function):
    return jit(function, backend="native")


@pytest.fixture
def compilations(monkeypatch):
    events = []
    monkeypatch.setattr(compiler.settings, "on_compile", events.append)
    return events


def test_results_have_the_types_that_python_gives():
    def function(x, options):
        t = Tensor(x) * options["scale"]
        return {"t": t, "rest": (x + 1, x.sum(), [t.sum().item(), (x > 0).sum().item()], x > 0, None, "text")}

    compiled = jit_native(function)
    for x in (X, 2 * X):
        actual, expected = compiled(x, {"scale": 0.5}), function(x, {"scale": 0.5})
        assert_allclose(actual["t"].data, expected["t"].data, strict=True)
        for a, b in zip(actual["rest"], expected["rest"], strict=True):
            assert type(a) is type(b)
        assert_array_equal(actual["rest"][3].view(np.uint8), x > 0)
        assert actual["rest"][2] == pytest.approx(expected["rest"][2], rel=1e-5)
        assert list(map(type, actual["rest"][2])) == [float, int]


def test_a_result_is_never_overwritten():
    compiled = jit_native(lambda x: (x * 2, Tensor(x) * 2))
    first = compiled(X)
    compiled(X + 1)
    assert_array_equal([first[0], first[1].data], [2 * X, 2 * X])


def test_numbers_are_inputs_unless_python_reads_them(compilations):
    compiled = jit_native(lambda x, base, step, term_count: sum(x * base**step for _ in range(term_count)))
    for base, step, term_count in [(0.5, 1, 2), (0.25, 2, 2), (2.0, 3, 2), (2.0, 3, 3), (3.0, 1, 2)]:
        assert_allclose(
            compiled(X, base, step, term_count), term_count * X * base**step, rtol=1e-6, strict=True
        )
    assert len(compilations) == 2


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda n: n * n * n, [2, 2**30, 2**70]),
        (lambda n: {1: 10.0}.get(n, 20.0), [2, 1, 2]),
        (lambda x: 1.0 if x > 0.5 else 2.0, [0.1, 0.9]),
        (lambda x: x * (2 if isinstance(x, float) else 3), [0.0, 1.0]),
        (lambda x: (x > 0) + (x > 1), [-1.0, 2.0]),
        (lambda x: ~np.less(x, 0) * 1.0, [1.0, -1.0]),
        (lambda x: x**0.5, [4.0, -4.0]),
        (lambda n: (np.uint8([200]) + n).tolist(), [1, 100]),
    ],
)
def test_numbers_keep_python_semantics(function, values):
    compiled = jit_native(function)
    assert [compiled(value) for value in values] == [function(value) for value in values]


def test_dividing_a_number_by_zero_raises():
    compiled = jit_native(lambda x: 1 / x)
    assert compiled(2.0) == 0.5
    with pytest.raises(ZeroDivisionError):
        compiled(0.0)


def add_in_place(x):
    x += 1


def write_through_view(x):
    y = x * 1
    view = y.T
    y += 1
    return view


@pytest.mark.parametrize(
    "function", [add_in_place, write_through_view, lambda x: np.copyto(x, x + 1), lambda x: x.fill(x[0] + 1)]
)
def test_an_in_place_write_disables_compilation(function):
    compiled, actual, expected = jit(function), np.zeros(2), np.zeros(2)
    for _ in range(100):
        assert_array_equal(compiled(actual), function(expected))
    assert_array_equal(actual, expected)
    assert "test_jit.py, line" in compiled.backend_reason


def test_a_list_that_is_passed_in_gets_every_append():
    compiled, log = jit(lambda x, log: log.append(x.sum())), []
    for _ in range(50):
        compiled(X, log)
        assert log.pop() == X.sum()


def update_by_optimizer(w, x, lr, optimizer):
    w.grad = None
    (w * x).sum().backward()
    optimizer.lr = lr
    optimizer.step()


def update_by_gradient(w, x, lr, optimizer):
    w -= lr * nn.gradient(lambda: (w * x).sum(), [w])[w]


def update_by_data(w, x, lr, optimizer):
    (w * x).sum().backward()
    w.grad *= 2
    w.data -= lr / 2 * w.grad
    w.grad = None


@pytest.mark.parametrize("update", [update_by_optimizer, update_by_gradient, update_by_data])
def test_each_update_style_compiles(update):
    w, step = Tensor(np.zeros(3, np.float32), requires_grad=True), jit_native(update)
    optimizer = SGD([w])
    for x in X:
        step(w, x, 0.5, optimizer)
    assert step.backend == "native"
    assert_allclose(w.data, -0.5 * X.sum(axis=0), rtol=1e-5, strict=True)


def build_training_step(backend="native", lr=0.01):
    model = nn.Sequential(nn.Dense(3, 4, nn.tanh, rng=0), nn.BatchNorm(4), nn.Dense(4, 2, nn.softmax, rng=1))
    optimizer = nn.Adam(model.parameters(), lr)

    @jit(backend=backend)
    def step(x, y):
        model.train()
        optimizer.zero_grad()
        cost = nn.CrossEntropy()(model(x), y)
        cost.backward()
        optimizer.step()
        return cost

    return model, optimizer, step


LABELS = np.array([0, 1, 0, 1, 1, 0])


def test_a_call_copies_no_state_and_a_new_lr_does_not_recompile(compilations):
    model, optimizer, step = build_training_step()
    predict = jit_native(model.predict)
    for _ in range(3):
        step(X, LABELS), predict(X)
    before, copies = len(compilations), []
    copy_functions = StateBuffer.fetch.__code__, StateBuffer.load_value.__code__
    with profile_calls(lambda frame: frame.f_code in copy_functions and copies.append(frame.f_code)):
        for _ in range(3):
            step(X, LABELS), predict(X)
    assert not copies
    optimizer.lr = 0.0
    weights = model[0].weight.numpy()
    step(X, LABELS)
    assert_array_equal(model[0].weight.data, weights)
    assert len(compilations) == before


def test_a_schedule_matches_numpy():
    runs = []
    for backend in ("numpy", "native"):
        _, _, step = build_training_step(backend, nn.cosine_schedule(0.1, 5))
        runs.append([float(step(X, LABELS)) for _ in range(8)])
    assert_allclose(*runs, rtol=1e-4)


def test_a_failed_call_raises_the_ordinary_error_and_takes_no_step():
    model, optimizer, step = build_training_step()
    for _ in range(3):
        step(X, LABELS)
    weights = model[0].weight.numpy()
    with pytest.raises(ValueError, match="label 7"):
        step(X, LABELS + 7)
    assert optimizer.steps == 3
    assert_array_equal(model[0].weight.data, weights)
    step(X, LABELS)
    assert (optimizer.steps, step.backend) == (4, "native")


def test_backward_through_a_compiled_result_names_jit():
    _, _, step = build_training_step()
    cost = [step(X, LABELS) for _ in range(3)][-1]
    for misuse in (cost.backward, (2 * cost).backward, lambda: cost.grad):
        with pytest.raises(RuntimeError, match="jit"):
            misuse()


def test_a_differentiated_result_keeps_its_graph():
    w = Tensor(2.0, requires_grad=True)
    forward = jit(lambda x: w * x)
    for _ in range(3000):
        forward(1.0).backward()
    assert w.grad == 3000
    assert nn.grad(jit_native(lambda x: x * x))(3.0).item() == 6


def test_compiled_probabilities_keep_their_logits():
    with nn.no_grad():
        forward = jit_native(nn.sigmoid)
        assert [nn.BCELoss()(forward(np.array([z])), [0]).item() for z in (50.0, 70.0)] == [50, 70]


def test_a_stale_forward_pass_is_rejected_after_a_compiled_step():
    w = Tensor(3.0, requires_grad=True)
    optimizer, cost = SGD([w], lr=1.0), w * w
    step = jit_native(optimizer.step)
    cost.backward()
    step()
    optimizer.zero_grad()
    cost.backward()
    with pytest.raises(RuntimeError, match="forward pass"):
        step()
    assert w.item() == -3


def test_a_compiled_step_is_rejected_in_eval_mode_after_train():
    model = nn.Sequential(nn.Dense(3, 1), nn.Dropout()).eval()
    optimizer = SGD(model.parameters())
    step = jit_native(lambda x: (optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()))
    step(X), step(X)
    nn.train(model, nn.MSELoss(), (X, X[:, 0]), optimizer)
    with pytest.raises(RuntimeError, match="eval mode"):
        step(X)


def test_methods_copies_and_explanations():
    class Net(nn.Module):
        def __init__(self, scale):
            self.scale = Tensor(scale)

        @jit(backend="native")
        def scaled(self, x):
            return np.tanh(self.scale * x)

    a, b = Net(1.0), Net(2.0)
    assert_allclose([a.scaled(0.5).item(), b.scaled(0.5).item()], np.tanh([0.5, 1]))
    assert "tanh" in a.scaled.explain()
    assert pickle.loads(pickle.dumps(jit(np.tanh)))(0.0) == copy.deepcopy(jit(np.tanh))(0.0) == 0


def test_auto_waits_for_enough_calls_and_numpy_never_compiles():
    for backend, expected in (("auto", "native"), ("numpy", "numpy")):
        _, _, step = build_training_step(backend)
        backends = [(step(X, LABELS), step.backend)[1] for _ in range(200)]
        assert (backends[20], backends[-1]) == ("numpy", expected)


def test_varying_shapes_are_not_compiled_or_cached(compilations):
    compiled = jit(lambda x: np.tanh(Tensor(x)).sum())
    for rows in range(1, 3000):
        compiled(np.ones(rows))
    assert not compilations
    assert len(compiled._compiler.cache.entries) <= 256


def test_threads_share_a_compiled_predict(compilations):
    model = nn.Sequential(nn.Dense(3, 8, nn.relu), nn.Dense(8, 2))
    expected = model(X).numpy()
    for _ in range(2000):
        model.predict(X[:1])
    assert [item.backend for item in compilations] == ["native"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: model.predict(X[k % 6][None]), range(3000)))
    assert_allclose(np.reshape(results, (500, 6, 2)), np.broadcast_to(expected, (500, 6, 2)), atol=1e-6)


def test_threads_that_share_a_step_lose_no_update():
    w = Tensor(np.zeros(5000))
    add = jit_native(lambda: setattr(w, "data", w.data + 1))
    add()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: add(), range(999)))
    assert_array_equal(w.data, 1000)


def test_a_model_that_has_predicted_is_copied_without_its_code_and_freed():
    model = nn.Dense(3, 2)
    for _ in range(3000):
        model.predict(X)
    model_copy, reference = copy.deepcopy(model), weakref.ref(model)
    model_copy.weight.data = np.zeros((2, 3))
    assert not model_copy.predict(X).any() and model.predict(X).any()
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.usefixtures("timer_signals")
def test_repeated_keyboard_interrupts_leave_steps_atomic():
    script = """
        import signal, numpy as np
        from tinygrad_nn import *
        ws = [Tensor(np.zeros(20_000), requires_grad=True) for _ in range(12)]
        optimizer, is_in_call = SGD(ws, lr=1.0), False
        def step():
            optimizer.zero_grad()
            sum(-w.sum() for w in ws).backward()
            optimizer.step()
        def interrupt(number, frame):
            if is_in_call and frame.f_code.co_filename != "<string>":
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        compiled = jit(step, backend="native")
        compiled()
        run = lambda: train(lambda x: sum(-w.sum() for w in ws), None, (np.ones(1),), optimizer, epochs=10**4)
        interrupt_count, is_atomic = 0, True
        signal.setitimer(signal.ITIMER_REAL, 0.03, 0.03)
        for call in [compiled] * 600 + [jit(step, backend="numpy")] * 200 + [run] * 10:
            try:
                is_in_call = True
                call()
                is_in_call = False
            except KeyboardInterrupt:
                is_in_call, interrupt_count = False, interrupt_count + 1
            is_atomic &= all((w.numpy() == optimizer.steps).all() for w in ws)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(is_atomic, interrupt_count > 10)
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert result.stdout == "True True\n", result.stderr
