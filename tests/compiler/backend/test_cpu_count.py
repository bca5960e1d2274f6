"""The thread limit: OMP_NUM_THREADS, CPU affinity and cgroup quotas."""

import os
import sys

import pytest

from tests.compiler.backend.workloads import run_script
from tinygrad_nn.compiler.runtime import cpu_count
from tinygrad_nn.compiler.runtime.cpu_count import get_available_threads


def test_omp_num_threads_limits_the_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert get_available_threads() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "4096")
    assert get_available_threads() <= os.cpu_count()


@pytest.mark.skipif(sys.platform != "linux", reason="affinity is Linux's")
def test_affinity_limits_the_threads():
    script = """
        import os
        from tinygrad_nn.compiler.runtime.cpu_count import get_available_threads
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(get_available_threads())
    """
    assert run_script(script) == "1"


def make_v1_quota(directory, microseconds):
    return {
        f"{directory}/cpu.cfs_quota_us": f"{microseconds}\n",
        f"{directory}/cpu.cfs_period_us": "100000\n",
    }


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", {"a/b/cpu.max": "300000 100000\n", "other/cpu.max": "1 100000\n"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "300000 100000\n", "a/cpu.max": "200000 100000\n"}, 2),
        ("3:cpu,cpuacct:/a\n2:cpuset:/b\n0::/", make_v1_quota("cpu/a", 50000), 1),
        ("3:cpu,cpuacct:/not/mounted", make_v1_quota("cpu", 400000), 4),
        ("3:cpu,cpuacct:/", make_v1_quota("cpu", -1), None),
        ("0::/", {}, None),
    ],
)
def test_the_lowest_cgroup_quota_is_read(membership, files, expected, tmp_path):
    for name, text in (files | {"membership": membership + "\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_count.read_cpu_quota(tmp_path, tmp_path / "membership") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
def test_a_cgroup_quota_limits_the_threads(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text("300000 100000\n")
    assert get_available_threads(tmp_path, tmp_path / "membership") == 3
