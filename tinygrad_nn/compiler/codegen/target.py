"""The target CPU: its LLVM triple, features and vector registers."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from ...autograd.locks import Mutex
from ..memory import UnsupportedOpError

llvm_mutex = Mutex()  # guards all llvmlite calls: llvmlite's own lock is not fork-safe


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    register_count: int
    core_count: int = os.cpu_count() or 1  # ignores this process's affinity

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


# The values of TINYGRAD_NN_CPU: (required feature, bytes per vector, vector register count).
_X86_LEVELS = {"x86-64-v4": ("avx512vl", 64, 32), "x86-64-v3": ("avx2", 32, 16), "x86-64": ("sse2", 16, 16)}


def get_host_target() -> Target:
    with llvm_mutex:
        return _detect_target(os.environ.get("TINYGRAD_NN_CPU", ""))


@cache
def _detect_target(level: str) -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    available = [name for name, (feature, _, _) in _X86_LEVELS.items() if features.get(feature)]
    if level:
        if level not in available:
            raise UnsupportedOpError(f"TINYGRAD_NN_CPU is {level!r}, and this CPU runs only {available}")
        return Target(triple, level, "", *_X86_LEVELS[level][1:])
    vector_bytes, register_count = _X86_LEVELS[available[0]][1:] if available else (16, 32)
    target = Target(triple, llvm.get_host_cpu_name(), features.flatten(), vector_bytes, register_count)
    return disable_sve(target) if target.is_arm else target


def disable_sve(target: Target) -> Target:
    """Some virtual machines report SVE features that they cannot execute, and no kernel needs SVE."""
    enabled = [
        name for name in target.features.split(",") if name and "sve" not in name and "sme" not in name
    ]
    # `target.cpu` can imply these features too. Disabling them also disables their extensions.
    return target._replace(features=",".join([*enabled, "-sve", "-sve2", "-sme"]))
