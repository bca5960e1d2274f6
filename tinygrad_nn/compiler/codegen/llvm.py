"""Compiles LLVM IR to machine code, once for each distinct kernel."""

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any, Protocol

import llvmlite.binding as llvm

from ...introspection import is_from_signal_handler
from ..memory import UnsupportedOpError
from .ir_builder import IRBuilder
from .target import Target, llvm_mutex

_MAX_IR_LINES = 30_000  # LLVM takes a few seconds at this size


class Kernel(Protocol):
    """A hashable description of a function. Equal descriptions share their machine code."""

    def emit(self, builder: IRBuilder) -> None: ...


class CompiledKernel:
    """A function's address, and the engine that keeps it valid."""

    def __init__(self, engine: _Engine, name: str) -> None:
        self.engine = engine
        self.address: int = engine.engine.get_function_address(name)


class _Engine:
    def __init__(self, source: str, target: Target) -> None:
        context = llvm.create_context()  # the global context never frees constants
        module = llvm.parse_assembly(source, context)
        # Registered first: if compilation is interrupted, freeing `context` before `module` would crash.
        resources = [context, module]
        weakref.finalize(self, _close_resources, resources).atexit = False
        self.engine = llvm.create_mcjit_compiler(module, create_target_machine(target))
        resources.append(self.engine)
        self.engine.finalize_object()


def _close_resources(resources: list[Any]) -> None:
    with llvm_mutex:
        for resource in reversed(resources):
            resource.close()


@cache
def _initialize_llvm() -> None:
    try:
        llvm.check_jit_execution()
    except OSError as error:
        if is_from_signal_handler(error):
            raise
        raise UnsupportedOpError(f"this system does not permit executable memory ({error})") from None
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def create_target_machine(target: Target) -> Any:
    """Not cached, because an execution engine takes ownership of its target machine."""
    _initialize_llvm()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=1, jit=True
    )


def emit_module(kernels: Iterable[Kernel], target: Target) -> str:
    """One function for each kernel, named f0, f1, ..."""
    lines: list[str] = []
    declarations: dict[str, None] = {}
    for index, kernel in enumerate(kernels):
        builder = IRBuilder(target)
        kernel.emit(builder)
        lines += builder.finish_function(f"f{index}")
        declarations |= builder.declarations
    if len(lines) > _MAX_IR_LINES:
        raise UnsupportedOpError(f"the graph is too large to compile quickly ({len(lines):,} instructions)")
    width = 8 * target.vector_bytes
    attributes = (
        f'attributes #0 = {{ nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}" }}'
    )
    return "\n".join([f'target triple = "{target.triple}"', *lines, *declarations, attributes])


_kernel_cache: weakref.WeakValueDictionary[tuple[type, Kernel, Target], CompiledKernel] = (
    weakref.WeakValueDictionary()
)


def compile_kernels(kernels: Iterable[Kernel], target: Target) -> dict[Kernel, CompiledKernel]:
    with llvm_mutex:
        cached = {kernel: _kernel_cache.get((type(kernel), kernel, target)) for kernel in kernels}
        functions = {kernel: function for kernel, function in cached.items() if function}
        if missing := [kernel for kernel in cached if kernel not in functions]:
            engine = _Engine(emit_module(missing, target), target)
            for index, kernel in enumerate(missing):
                functions[kernel] = _kernel_cache[type(kernel), kernel, target] = CompiledKernel(
                    engine, f"f{index}"
                )
        return functions
