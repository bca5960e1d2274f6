"""Row-sparse updates, compared with NumPy formulas on the dense gradient and with PyTorch."""

import sys
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import tinygrad_nn as nn

BACKENDS = ["numpy", "native"]
ROW_COUNT, WIDTH, BATCH_SIZE, STEP_COUNT = 1300, 13, 12, 4
RNG = np.random.default_rng(0)
TOKENS = RNG.choice([0, 5, 6, 70, 71, 800, ROW_COUNT - 1, *range(100, 120)], BATCH_SIZE * STEP_COUNT)
TARGETS = RNG.normal(size=(len(TOKENS), WIDTH))
DOCUMENTS = sparse.random_array((len(TOKENS), ROW_COUNT), density=0.01, format="csr", rng=RNG)
BATCHES = [slice(start, start + BATCH_SIZE) for start in range(0, len(TOKENS), BATCH_SIZE)]


def make_table(row_count=ROW_COUNT, dtype=float):
    return nn.Embedding(row_count, WIDTH, dtype=dtype, rng=0)


def compute_cost(output, target):
    return ((output - target) ** 2).sum()


def compute_gradient(table, tokens, targets):
    gradient = np.zeros_like(table)
    np.add.at(gradient, tokens, 2 * (table[tokens] - targets))
    return gradient


def make_step(model, optimizer, backend):
    def step(x, y):
        optimizer.zero_grad()
        compute_cost(model(x), y).backward()
        optimizer.step()

    return step if backend == "numpy" else nn.jit(step, backend=backend)


def run_steps(model, optimizer, inputs, interface, backend):
    if interface == "train":
        data = (inputs, TARGETS)
        nn.train(model, compute_cost, data, optimizer, batch_size=BATCH_SIZE, shuffle=False, backend=backend)
        return
    step = make_step(model, optimizer, backend)
    for batch in BATCHES:
        step(inputs[batch], TARGETS[batch])


@pytest.mark.parametrize("clip_norm", [None, 3.0])
@pytest.mark.parametrize(
    ("layer", "interface", "backend"),
    [
        *[("embedding", interface, backend) for interface in ("loop", "train") for backend in BACKENDS],
        ("dense", "loop", "numpy"),
        *[("dense", "train", backend) for backend in BACKENDS],
    ],
)
def test_sgd_gives_the_dense_result(layer, interface, backend, clip_norm):
    if layer == "embedding":
        model, inputs, matrix = make_table(), TOKENS, np.eye(ROW_COUNT)[TOKENS]
    else:
        model, inputs = nn.Dense(ROW_COUNT, WIDTH, bias=False, dtype=float, rng=0), DOCUMENTS
        matrix = DOCUMENTS.toarray()
    expected = model.weight.numpy().T if layer == "dense" else model.weight.numpy()
    for batch in BATCHES:
        gradient = matrix[batch].T @ (2 * (matrix[batch] @ expected - TARGETS[batch]))
        expected -= 0.1 * gradient * min(1, (clip_norm or np.inf) / (np.linalg.norm(gradient) + 1e-6))
    run_steps(model, nn.SGD(model.parameters(), 0.1, clip_norm=clip_norm), inputs, interface, backend)
    np.testing.assert_allclose(model.weight.data, expected.T if layer == "dense" else expected, atol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layer", ["embedding", "small embedding", "dense"])
def test_lazy_adam_matches_sparse_adam(layer, backend):
    torch = pytest.importorskip("torch")
    if layer == "dense":
        model, inputs = nn.Dense(ROW_COUNT, WIDTH, bias=False, dtype=float, rng=0), DOCUMENTS
        matrix, initial = DOCUMENTS.toarray(), model.weight.numpy().T
    else:
        row_count = ROW_COUNT if layer == "embedding" else 30
        model, inputs = make_table(row_count), TOKENS % row_count
        matrix, initial = np.eye(row_count)[inputs], model.weight.numpy()
    table = torch.tensor(np.ascontiguousarray(initial), requires_grad=True)
    # SparseAdam adds eps before the bias correction and Adam after it, so eps must be negligible.
    reference = torch.optim.SparseAdam([table], lr=0.1, eps=1e-30)
    for batch in BATCHES:
        samples, rows = matrix[batch].nonzero()
        terms = torch.nn.functional.embedding(torch.tensor(rows), table, sparse=True)
        terms = terms * torch.tensor(matrix[batch][samples, rows, None])
        output = torch.zeros(BATCH_SIZE, WIDTH, dtype=float).index_add(0, torch.tensor(samples), terms)
        reference.zero_grad()
        compute_cost(output, torch.tensor(TARGETS[batch])).backward()
        reference.step()
    run_steps(model, nn.Adam(model.parameters(), 0.1, eps=1e-30, lazy=True), inputs, "train", backend)
    actual = model.weight.data.T if layer == "dense" else model.weight.data
    np.testing.assert_allclose(actual, table.detach().numpy(), atol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_lazy_adamw_decays_only_the_used_rows_and_is_adamw_for_other_parameters(backend):
    table, unused = nn.Embedding(ROW_COUNT, WIDTH, padding_idx=0, dtype=float), nn.Dense(2, 2, dtype=float)
    optimizer = nn.AdamW([table.weight, unused.weight], lr=0.1, weight_decay=1, lazy=True)
    before, unused_before = table.weight.numpy(), unused.weight.numpy()
    make_step(lambda x: table(x) + 0 * unused.weight.sum(), optimizer, backend)(np.array([0, 3, 3]), 100.0)
    before[3] = 0.9 * before[3] + 0.1
    np.testing.assert_allclose(table.weight.data, before, atol=1e-9)
    np.testing.assert_allclose(unused.weight.data, 0.9 * unused_before)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("use", ["two lookups", "two backward calls", "two steps", "penalty", "momentum"])
def test_combined_gradients_give_the_dense_result_and_grad(use, backend):
    model = make_table()
    optimizer = nn.SGD(model.parameters(), 0.1, momentum=0.5 * (use == "momentum"))

    def step(x, y):
        optimizer.zero_grad()
        cost = compute_cost(model(x[:5]), y[:5])
        if use in ("two backward calls", "two steps"):
            cost.backward()
            cost = 0
        if use == "two steps":
            optimizer.step()
            optimizer.zero_grad()
        cost = cost + compute_cost(model(x[5:]), y[5:])
        (cost + nn.l2_penalty(model.weight) if use == "penalty" else cost).backward()
        optimizer.step()

    step, expected, velocity = nn.jit(step, backend=backend), model.weight.numpy(), 0
    for batch in BATCHES:
        x, y = TOKENS[batch], TARGETS[batch]
        step(x, y)
        if use == "two steps":
            expected -= 0.1 * compute_gradient(expected, x[:5], y[:5])
            x, y = x[5:], y[5:]
        gradient = compute_gradient(expected, x, y) + (use == "penalty") * 2 * expected
        velocity = optimizer.momentum * velocity + gradient
        expected -= 0.1 * velocity
        if batch is not BATCHES[1]:
            np.testing.assert_allclose(model.weight.grad, gradient, atol=1e-12)
    np.testing.assert_allclose(model.weight.data, expected, atol=1e-12)


@pytest.mark.parametrize("optimizer_class", [nn.SGD, lambda params: nn.Adam(params, lazy=True)])
def test_compiling_the_backward_pass_or_reading_grad_does_not_change_the_result(optimizer_class):
    def train_table(backend, reads_grad):
        model = make_table()
        optimizer = optimizer_class(model.parameters())
        accumulate = nn.jit(lambda x, y: compute_cost(model(x), y).backward(), backend=backend)
        for batches in (BATCHES[:1], BATCHES[1:], BATCHES[:1]):
            optimizer.zero_grad()
            for batch in batches:
                accumulate(TOKENS[batch], TARGETS[batch])
            assert not reads_grad or model.weight.grad.shape == (ROW_COUNT, WIDTH)
            optimizer.step()
        return model.weight.data

    expected = train_table("numpy", reads_grad=True)
    for backend in BACKENDS:
        np.testing.assert_allclose(train_table(backend, reads_grad=False), expected, atol=1e-12)


@settings(max_examples=20)
@given(st.lists(st.sampled_from(["step", "graph", "view", "data", "read graphs"]), max_size=12))
def test_values_taken_before_an_update_in_place_do_not_change(actions):
    model = make_table()
    step = make_step(model, nn.SGD(model.parameters(), 0.1), "numpy")
    expected, graphs, held = model.weight.numpy(), [], []
    for action in ["step", *actions, "step", "step", "read graphs"]:
        if action == "step":
            step(TOKENS, TARGETS)
            expected = expected - 0.1 * compute_gradient(expected, TOKENS, TARGETS)
        elif action == "graph":
            scale = nn.Tensor(np.ones_like(expected), requires_grad=True)
            graphs.append(((scale * model.weight).sum(), scale, expected))
        elif action == "read graphs":
            for cost, scale, values in graphs:
                scale.grad = None
                cost.backward()
                np.testing.assert_allclose(scale.grad, values, atol=1e-12)
        else:
            held.append((model.weight.data if action == "data" else model.weight.detach().T.T, expected))
    for value, values in [*held, (model.weight.data, expected)]:
        np.testing.assert_allclose(np.asarray(value), values, atol=1e-12)


def test_an_old_graph_keeps_a_bounded_undo_log_alive():
    model = make_table()
    step = make_step(model, nn.SGD(model.parameters(), 0.01), "numpy")
    step(TOKENS, TARGETS)
    old_output = model(TOKENS)
    tracemalloc.start()
    for _ in range(150):  # their undo records amount to over four tables
        step(TOKENS, TARGETS)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert old_output.requires_grad and retained_bytes < 3 * model.weight.data.nbytes


@pytest.mark.parametrize("earlier_run_count", [0, 3])
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_invalid_token_undoes_the_earlier_steps_of_train(backend, earlier_run_count):
    def make_trained_optimizer():
        model = make_table()
        optimizer = nn.SGD(model.parameters())
        for _ in range(earlier_run_count):
            run_steps(model, optimizer, TOKENS, "train", backend)
        return model, optimizer

    before = get_state(make_trained_optimizer()[1])  # reading `optimizer` would copy its compiled state out
    model, optimizer = make_trained_optimizer()
    with pytest.raises((ValueError, IndexError), match="got token"):
        run_steps(model, optimizer, np.append(TOKENS[:-1], ROW_COUNT), "train", backend)
    assert get_state(optimizer) == before


@pytest.mark.parametrize("layer", ["embedding", "dense"])
@pytest.mark.parametrize("interference", [None, "assignment", "dense update", "nested run"])
def test_invalid_input_undoes_a_run_that_starts_from_compiled_state(layer, interference):
    def make_trained_optimizer():
        model = make_table() if layer == "embedding" else nn.Dense(ROW_COUNT, WIDTH, dtype=float, rng=0)
        optimizer = nn.Adam(model.parameters(), lazy=True)

        @nn.jit(backend="native")
        def double_weight():
            model.weight.data = 2 * model.weight.data

        for _ in range(3):
            run_steps(model, optimizer, inputs, "train", "native")
            double_weight()
        run_steps(model, optimizer, inputs, "train", "native")
        return model, optimizer, double_weight

    def fail_validation(output, target):
        if interference == "assignment":
            model.weight.data = np.ones(model.weight.shape)
        if interference == "dense update":
            for _ in range(2):  # overwrites both copies of the double buffer
                double_weight()
        elif interference:
            run_steps(model, nn.SGD(model.parameters()), inputs, "train", "native")
        raise ValueError("invalid metric")

    inputs = TOKENS if layer == "embedding" else DOCUMENTS
    expected = get_state(make_trained_optimizer()[1])
    model, optimizer, double_weight = make_trained_optimizer()
    options = {"batch_size": BATCH_SIZE, "backend": "native", "metrics": [fail_validation]}
    with pytest.raises(ValueError, match="invalid metric"):
        nn.train(model, compute_cost, (inputs, TARGETS), optimizer, validation=(inputs, TARGETS), **options)
    assert get_state(optimizer) == expected


@pytest.mark.parametrize("reads_grad", [False, True])
def test_a_float16_layer_trains_on_sparse_input(reads_grad):
    weights = []
    for inputs in (DOCUMENTS, DOCUMENTS.toarray()):
        model = nn.Dense(ROW_COUNT, WIDTH, dtype=np.float16, rng=0)
        compute_cost(model(inputs), TARGETS).backward()
        assert not reads_grad or model.weight.grad.dtype == np.float16
        nn.SGD(model.parameters()).step()
        weights.append(model.weight.numpy())
    np.testing.assert_allclose(*weights, atol=4 * np.finfo(np.float16).eps, strict=True)


@pytest.mark.parametrize("step_count", [0, 1])
def test_a_saved_run_resumes_with_the_state_of_a_large_table(tmp_path, step_count):
    models = [make_table(), make_table()]
    optimizers = [nn.Adam(model.parameters(), lazy=True) for model in models]
    for _ in range(step_count):
        make_step(models[0], optimizers[0], "numpy")(TOKENS, TARGETS)
    nn.save(tmp_path / "run.safetensors", models[0], optimizers[0])
    nn.load(tmp_path / "run.safetensors", models[1], optimizers[1])
    for model, optimizer in zip(models, optimizers, strict=True):
        run_steps(model, optimizer, TOKENS, "train", "native")
    assert get_state(optimizers[0]) == get_state(optimizers[1])


def get_state(optimizer):
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return [tensor.numpy().tobytes() for tensor in (*optimizer.params, *moments, optimizer.counter)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failed_step_changes_nothing(backend):
    table, last = make_table(dtype=np.float32), nn.Tensor(np.float32(0), requires_grad=True)
    optimizer = nn.Adam([table.weight, last], lazy=True)

    @nn.jit(backend=backend)
    def step(x, scale):
        optimizer.zero_grad()
        (table(x).sum() + scale * last).backward()
        optimizer.step()

    for _ in range(2):
        step(TOKENS, np.float32(1))
    before = get_state(optimizer)
    with pytest.raises(FloatingPointError):
        step(TOKENS, np.float32(1e30))  # overflows the second moment of `last`, which is updated last
    with pytest.raises((ValueError, IndexError), match="got token"):
        step(TOKENS + ROW_COUNT - 100, np.float32(1))
    assert get_state(optimizer) == before


def test_an_interrupt_at_any_line_of_an_assignment_in_place_changes_nothing():
    def make_run():
        model = make_table()
        optimizer = nn.Adam(model.parameters(), lazy=True)
        make_step(model, optimizer, "numpy")(TOKENS, TARGETS)
        compute_cost(model(TOKENS), TARGETS).backward()
        return optimizer

    def interrupt_at(line_count):
        def trace_line(frame, event, argument):
            nonlocal line_count
            if event == "line" and (line_count := line_count - 1) < 0:
                raise KeyboardInterrupt
            return trace_line if frame.f_code.co_filename.endswith("row_assignment.py") else None

        return trace_line

    before, previous_tracer = get_state(make_run()), sys.gettrace()
    for line_count in range(1000):
        optimizer = make_run()
        sys.settrace(interrupt_at(line_count))
        try:
            optimizer.step()
            break
        except KeyboardInterrupt:
            assert get_state(optimizer) == before
        finally:
            sys.settrace(previous_tracer)
    assert line_count > 30 and get_state(optimizer) != before


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_reader_in_another_thread_sees_whole_steps(backend):
    table, tokens = nn.Embedding(ROW_COUNT, WIDTH, init=nn.zeros), np.arange(0, ROW_COUNT, 5)
    optimizer, is_done, samples = nn.SGD(table.parameters(), lr=1), threading.Event(), []

    @nn.jit(backend=backend)
    def step(x):
        optimizer.zero_grad()
        table(x).sum().backward()
        optimizer.step()

    def read_table():
        while not is_done.wait(1e-4) or not samples:
            samples.extend(np.unique(x) for x in (table.weight.data[tokens], table.predict(tokens)))

    step(tokens)
    reader = threading.Thread(target=read_table)
    reader.start()
    for _ in range(199):
        step(tokens)
    is_done.set()
    reader.join()
    assert {len(values) for values in samples} == {1}
    assert (table.weight.data[tokens] == -200).all()


@pytest.mark.parametrize("interface", ["loop", "train"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_allocates_nothing_of_the_size_of_the_table(interface, backend):
    model = make_table(50_000)
    optimizer = nn.Adam(model.parameters(), lazy=True)

    def run_train(tokens, targets):
        nn.train(model, compute_cost, (tokens, targets), optimizer, batch_size=20, backend=backend)

    step = run_train if interface == "train" else make_step(model, optimizer, backend)
    for _ in range(3):
        step(TOKENS, TARGETS)
    tracemalloc.start()
    step(TOKENS, TARGETS)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < model.weight.data.nbytes / 20
    if (interface, backend) == ("loop", "native"):
        assert step.explain().split("Phase")[-1].count("write rows") == 3
