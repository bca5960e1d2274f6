"""Both implementations compute the same derivatives. Nothing here asserts a time."""

from dataclasses import replace

import pytest

from examples.benchmarks.derivatives import BENCHMARKS


@pytest.mark.parametrize("name", BENCHMARKS)
@pytest.mark.parametrize("compiled", [False, True])
def test_result_matches_pytorch(name, compiled):
    pytest.importorskip("torch")
    workload, prepare_ours, prepare_pytorch = BENCHMARKS[name]
    arguments = replace(workload, epochs=1), workload.make_data(), workload.make_weights()
    assert prepare_ours(*arguments, compiled)() == pytest.approx(prepare_pytorch(*arguments)(), rel=1e-4)
