"""The number of CPUs available to this process. Workers spin-wait, so oversubscription is costly."""

import ctypes
import math
import os
import sys
from functools import cache
from pathlib import Path, PurePosixPath

from ...introspection import is_from_signal_handler
from ..backend_settings import get_settings
from ..passes.tiling import MAX_TASKS

_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def get_available_threads(
    cgroup_root: Path = _CGROUP_ROOT, membership_file: Path = _CGROUP_MEMBERSHIP
) -> int:
    """The number of cores that this process may use, capped by OMP_NUM_THREADS."""
    if thread_count := get_settings().thread_count:
        return thread_count
    core_count = os.process_cpu_count() or 1
    if sys.platform == "linux":
        core_count = min(core_count, read_cpu_quota(cgroup_root, membership_file) or core_count)
    elif sys.platform == "darwin":
        core_count = _count_performance_cores() or core_count
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(core_count, MAX_TASKS, int(limit) if limit.isdigit() and int(limit) else core_count)


@cache
def read_cpu_quota(root: Path, membership_file: Path) -> int | None:
    """The lowest quota, in cores, of this process's cgroups and their ancestors. See cgroups(7)."""
    try:
        lines = os.fsdecode(membership_file.read_bytes()).splitlines()
    except OSError as error:
        if is_from_signal_handler(error):
            raise
        return None
    quotas = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount, file_names = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, file_names = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        cgroup = PurePosixPath(path.lstrip("/"))
        quotas += [_read_cgroup_quota(mount / level, file_names) for level in (cgroup, *cgroup.parents)]
    return min(filter(None, quotas), default=None)


def _read_cgroup_quota(directory: Path, file_names: list[str]) -> int | None:
    try:
        quota, period = [int(word) for name in file_names for word in (directory / name).read_text().split()]
    except (OSError, ValueError) as error:  # a level that is not mounted, or a quota of "max"
        if is_from_signal_handler(error):
            raise
        return None
    return math.ceil(quota / period) if quota > 0 else None


def _count_performance_cores() -> int:
    """The number of Apple performance cores, or 0 if unknown. An efficiency core would delay every step."""
    count = ctypes.c_int32(0)
    size = ctypes.c_size_t(ctypes.sizeof(count))
    ctypes.CDLL(None).sysctlbyname(
        b"hw.perflevel0.logicalcpu", ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return count.value
