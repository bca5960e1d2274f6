"""Runs code on the native back end, and exposes what was launched."""

from contextlib import contextmanager

from tinygrad_nn import jit, train
from tinygrad_nn.compiler.backend_settings import get_settings, override_settings
from tinygrad_nn.compiler.codegen.target import get_host_target


def observe_launches(observer):
    """Call `observer(executor, step_count)` after each launch in the block, after any outer observer."""
    outer_observer = get_settings().on_launch

    def on_launch(executor, step_count):
        if outer_observer:
            outer_observer(executor, step_count)
        observer(executor, step_count)

    return override_settings(on_launch=on_launch)


@contextmanager
def record_programs():
    """Yields a list that receives each program of the executors that are launched in the block."""
    programs = []

    def record(executor, step_count):
        programs.extend(program for program in executor.programs if program not in programs)

    with observe_launches(record):
        yield programs


def capture_plan(jitted, *arguments):
    """The plan that the first call of `jitted` runs."""
    with record_programs() as programs:
        jitted(*arguments)
    (program,) = programs
    return program.plan


def override_core_count(core_count):
    return override_settings(target=get_host_target()._replace(core_count=core_count))


def train_with_backend(backend, *args, **kwargs):
    """`train`, asserting that no native step fails: the eager replay would hide a spurious NaN."""

    def assert_complete(executor, step_count):
        assert executor.steps_done == step_count, "a check failed in native code"

    with observe_launches(assert_complete):
        history = train(*args, backend=backend, **kwargs)
    assert history.backend == backend
    return history


def run_compiled(function, *arguments):
    """`function(*arguments)`, asserting that native code computed it."""
    jitted = jit(function, backend="native")
    result = jitted(*arguments)
    assert jitted.backend == "native", jitted.backend_reason
    return result
