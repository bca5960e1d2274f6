"""Benchmark tinygrad_nn against its peers. From the project root: python -m examples.benchmarks"""

import argparse
import os
import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from . import derivatives, estimators, exports, interfaces, loops, resources, sparse_updates
from .implementations import IMPLEMENTATIONS
from .random_networks import RANDOM_GENERATORS
from .timing import Result, measure_peak_flops, run_benchmark
from .workloads import WORKLOADS, Workload

OUR_NAME = "tinygrad_nn"
REPORTS = {
    "interfaces": interfaces.generate_report,
    "estimators": estimators.generate_report,
    "derivatives": derivatives.generate_report,
    "loops": loops.generate_report,
    "sparse": sparse_updates.generate_report,
    "exports": exports.generate_report,
    "resources": resources.generate_report,
}
SUITES = [*WORKLOADS, *RANDOM_GENERATORS, *REPORTS, "sizes"]


def benchmark_workload(
    workload: Workload, rounds: int, selected_peers: list[str] | None
) -> tuple[dict[str, Result], float]:
    """The result of each implementation, and tinygrad_nn's warm speed-up over the fastest peer."""
    peers = [
        peer for peer in workload.peers if not selected_peers or peer in selected_peers
    ] or workload.peers
    results = run_benchmark({name: IMPLEMENTATIONS[name] for name in (OUR_NAME, *peers)}, workload, rounds)
    return results, min(results[peer].warm for peer in peers) / results[OUR_NAME].warm


def format_peak_fraction(workload: Workload, result: Result) -> str:
    """The FLOP/s of the run's matrix products as a fraction of the peak. Empty for sparse input."""
    return (
        ""
        if workload.name == "text"
        else f"{workload.flops / result.warm / measure_peak_flops(workload.dtype):.0%}"
    )


def print_workload_table(
    workloads: list[Workload], rounds: int, selected_peers: list[str] | None
) -> dict[str, dict[str, Result]]:
    print("\nWarm µs a step (cold seconds for the whole run)\n")
    columns = ["Steps", *IMPLEMENTATIONS, "Warm ratio", "Cold ratio", "Goal", "Share of limit"]
    print(f"| Workload | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    results_by_workload = {}
    for workload in workloads:
        results, ratio = benchmark_workload(workload, rounds, selected_peers)
        cells = [
            f"{1e6 * result.warm / workload.steps:,.1f} ({result.cold:.2f})"
            if (result := results.get(name))
            else ""
            for name in IMPLEMENTATIONS
        ]
        cold = (
            min(result.cold for name, result in results.items() if name != OUR_NAME) / results[OUR_NAME].cold
        )
        peak_fraction = format_peak_fraction(workload, results[OUR_NAME])
        ratios = f"{ratio:.1f}× | {cold:.1f}× | {workload.goal}× | {peak_fraction}"
        print(f"| {workload.name} | {workload.steps:,} | {' | '.join(cells)} | {ratios} |")
        results_by_workload[workload.name] = results
    for dtype in sorted({workload.dtype for workload in workloads}):
        print(f"\nThe machine's limit in {dtype} is {measure_peak_flops(dtype) / 1e9:.0f} GFLOP/s.")
    return results_by_workload


def print_random_network_table(
    workloads: list[Workload], rounds: int, selected_peers: list[str] | None
) -> None:
    columns = ["Name", "Network", "Activation", "Loss", "Batch", "Optimiser", "Type", "µs", "Share of limit"]
    print(f"\n| {' | '.join(columns)} | Ratio to JAX |\n|{'---|' * (len(columns) + 1)}")
    ratios = []
    for workload in workloads:
        results, ratio = benchmark_workload(workload, rounds, selected_peers)
        ratios.append(ratio)
        body = [workload.body[0].shape, *workload.body] if workload.body else []
        network = " ".join(map(str, [*body, "-".join(map(str, workload.sizes))]))
        description = (
            workload.name,
            network,
            workload.activation,
            workload.loss,
            workload.batch_size,
            workload.optimizer,
            workload.dtype,
        )
        microseconds = 1e6 * results[OUR_NAME].warm / workload.steps
        peak_fraction = format_peak_fraction(workload, results[OUR_NAME])
        print(
            f"| {' | '.join(map(str, description))} | {microseconds:.1f} | {peak_fraction} | {ratio:.1f}× |"
        )
    print(f"\nMedian {statistics.median(ratios):.1f}×, worst {min(ratios):.1f}×")


def plot_speedups(results_by_workload: dict[str, dict[str, Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    ax = figure.subplots()
    for offset, peer in enumerate(list(IMPLEMENTATIONS)[1:]):
        positions, ratios = [], []
        for index, results in enumerate(results_by_workload.values()):
            if peer in results:
                positions.append(index + (list(results).index(peer) - len(results) / 2) * 0.21)
                ratios.append(results[peer].warm / results[OUR_NAME].warm)
        ax.bar_label(ax.bar(positions, ratios, 0.2, label=peer, color=f"C{offset}"), fmt="%.1f", fontsize=7)
    ax.axhline(1, color="black", linewidth=1)
    ax.set(
        yscale="log",
        ylabel="peer's time / tinygrad_nn's",
        title="Warm training time (above 1: we are faster)",
    )
    ax.set_xticks(range(len(results_by_workload)), list(results_by_workload))
    ax.set_yticks(ticks := [0.5, 1, 2, 5, 10, 20, 50, 100], [f"{tick}×" for tick in ticks])
    ax.legend(ncols=5)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"\nSaved {path}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=SUITES, help=f"some of: {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=3, help="warm runs of each implementation")
    parser.add_argument(
        "--peers", nargs="+", choices=list(IMPLEMENTATIONS)[1:], help="benchmark only these peers"
    )
    parser.add_argument("--seed", type=int, default=0, help="seed of the first random network")
    parser.add_argument("--count", type=int, default=20, help="number of random networks")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="substring filter for the interfaces suite"
    )
    parser.add_argument("--out", type=Path, default=Path("pictures"))
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(sorted(unknown))}")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # these overrides slow `np.matmul`
        os.environ.pop(name, None)

    if named := [WORKLOADS[name] for name in args.parts if name in WORKLOADS]:
        plot_speedups(print_workload_table(named, args.rounds, args.peers), args.out / "speed.png")
    for name, make_workload in RANDOM_GENERATORS.items():
        if name in args.parts:
            workloads = [make_workload(args.seed + k) for k in range(args.count)]
            print_random_network_table(workloads, args.rounds, args.peers)
    for name, generate_report in (
        REPORTS | {"interfaces": partial(interfaces.generate_report, only=args.only)}
    ).items():
        if name in args.parts:
            print()
            for line in generate_report(args.rounds):
                print(line)
    if "sizes" in args.parts:
        wide = replace(WORKLOADS["wide"], sample_count=3072, batch_size=256, peers=("jax", "pytorch"), goal=1)
        widths = [(256, 30), (512, 8), (1024, 2), (2048, 1), (2048, 5)]  # (width, epochs)
        workloads = [replace(wide, name=f"{n}-{n}-{n}-10", sizes=(n, n, n, 10), epochs=e) for n, e in widths]
        print_workload_table(workloads, args.rounds, args.peers)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)  # a Windows pipe may not encode µ or ×
    main()
