"""The implementations compute the same results. Nothing here asserts a time."""

import importlib.util
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from examples.benchmarks import __main__ as cli
from examples.benchmarks import interfaces
from examples.benchmarks.implementations import (
    IMPLEMENTATIONS,
    build_our_training,
    prepare_our_eager_loop,
    prepare_our_train,
)
from examples.benchmarks.layers import Recurrent, stack_layers
from examples.benchmarks.random_networks import make_random_layered_network, make_random_mlp
from examples.benchmarks.timing import run_benchmark
from examples.benchmarks.workloads import WORKLOADS, make_resnet, make_unet


def shrink_workload(workload):
    batch = min(workload.batch_size, 64)
    return replace(workload, sample_count=2 * batch, batch_size=batch, epochs=3, lr=3 * workload.lr)


def make_arguments(workload):
    return workload, workload.make_data(), workload.make_weights()


@cache
def compute_our_loss(name):
    return prepare_our_train(*make_arguments(shrink_workload(WORKLOADS[name])), backend="native")()


@pytest.mark.parametrize("name", ["planar", "digits", "minibatch", "regression"])
@pytest.mark.parametrize("peer", ["numpy", "scikit-learn", "pytorch"])
def test_peers_end_at_our_loss(name, peer):
    if peer == "pytorch":
        pytest.importorskip("torch")
    run = IMPLEMENTATIONS[peer](*make_arguments(shrink_workload(WORKLOADS[name])))
    assert run() == pytest.approx(compute_our_loss(name), rel=1e-3)


def test_run_that_is_too_short_to_compile_can_be_benchmarked():
    workload = replace(shrink_workload(WORKLOADS["planar"]), epochs=1)
    arguments = make_arguments(workload)
    assert prepare_our_train(*arguments)() == pytest.approx(prepare_our_eager_loop(*arguments)())


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_compile(seed):
    workload = shrink_workload(make_random_mlp(seed))
    arguments = make_arguments(workload)
    assert prepare_our_train(*arguments, backend="native")() == pytest.approx(
        prepare_our_eager_loop(*arguments)(), rel=1e-4
    )


def test_jax_ends_at_our_loss():
    """`run_benchmark` uses subprocesses, which isolate JAX's threads and settings from other tests."""
    if not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    workload = replace(make_random_layered_network(19), sample_count=8, batch_size=4, epochs=2, lr=0.01)
    jax_result = run_benchmark({"jax": IMPLEMENTATIONS[workload.peers[-1]]}, workload, rounds=1)["jax"]
    our_loss = prepare_our_train(*make_arguments(workload), backend="numpy")()
    assert our_loss == pytest.approx(jax_result.loss, rel=1e-6)


def test_pytorch_ends_at_our_loss_on_an_lstm():
    pytest.importorskip("torch")
    workload = replace(
        shrink_workload(WORKLOADS["lstm"]), body=stack_layers((4, 8), (Recurrent, "LSTM", 32, True))
    )
    arguments = make_arguments(workload)
    assert IMPLEMENTATIONS["pytorch"](*arguments)() == pytest.approx(
        prepare_our_train(*arguments, backend="numpy")(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("name", "body", "sizes"),
    [("resnet", make_resnet(4, (4, 8)), (8, 10)), ("unet", make_unet(4, (8, 8)), ())],
)
def test_pytorch_ends_at_our_loss_on_branching_convolutional_networks(name, body, sizes):
    pytest.importorskip("torch")
    workload = replace(shrink_workload(WORKLOADS[name]), body=body, sizes=sizes, optimizer="sgd", lr=0.1)
    arguments = make_arguments(workload)
    assert IMPLEMENTATIONS["pytorch"](*arguments)() == pytest.approx(
        prepare_our_train(*arguments, backend="numpy")(), rel=1e-4
    )


@pytest.mark.parametrize("seed", range(15))
def test_random_layers_have_compatible_shapes(seed):
    workload = replace(make_random_layered_network(seed), sample_count=2)
    model = build_our_training(workload, workload.make_weights())[0]
    output = model.predict(workload.make_data()[0])
    assert output.shape == (2, workload.sizes[-1])
    assert np.isfinite(output).all()


def test_flops_include_forward_and_backward_products():
    first, rest = 28 * 28 * 6 * 25, 10 * 10 * 16 * 6 * 25 + 400 * 120 + 120 * 84 + 84 * 10
    assert WORKLOADS["lenet"].flops == 2 * (2 * first + 3 * rest) * 59_904
    assert WORKLOADS["lstm"].flops == 2 * (600 * 128 * (2 * 8 + 3 * 32) + 3 * 32) * 16 * 40


@pytest.mark.parametrize("name", [name for name in interfaces.COMPARISONS if "LSTM window" in name])
def test_onnx_runtime_predictions_match(name):
    pytest.importorskip("onnxruntime")
    comparison = interfaces.COMPARISONS[name]
    workload = replace(comparison.workload, epochs=1)
    arguments = (
        workload,
        workload.make_data(),
        [weight + 0.1 for weight in workload.make_weights()],
    )  # non-zero biases
    assert comparison.baseline(*arguments)() == pytest.approx(comparison.ours(*arguments)(), rel=1e-5)


def test_filter_selects_rows_of_the_interfaces_report():
    rows = [line for line in interfaces.generate_report(1, only="IMPORT") if "---" not in line]
    assert [row.split(" | ")[0] for row in rows] == ["| import, after NumPy"]


def test_benchmark_rejects_implementations_whose_losses_differ():
    implementations = {
        "short": partial(prepare_our_train, backend="numpy"),
        "long": partial(prepare_our_train, backend="numpy", epochs=300),
    }
    with pytest.raises(AssertionError, match="different losses"):
        run_benchmark(implementations, shrink_workload(WORKLOADS["planar"]), rounds=1)


def test_cli_prints_a_table_and_saves_a_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "planar", replace(WORKLOADS["planar"], epochs=1000))
    monkeypatch.setattr(cli.os, "environ", dict(cli.os.environ))
    monkeypatch.setattr("examples.benchmarks.timing.PEAK_MATRIX_SIZE", 64)
    cli.main(["planar", "--peers", "numpy", "--rounds", "1", "--out", str(tmp_path)])
    assert "| planar | 1,000 |" in capsys.readouterr().out
    assert (tmp_path / "speed.png").stat().st_size
