"""Schedules kernel launches into phases, and assigns an address to every buffer."""

from collections import Counter, defaultdict
from enum import Enum, auto
from typing import NamedTuple

from ..backend_settings import get_settings
from ..memory import Buffer, KernelContext
from . import cost_model
from .kernel_launch import Callback, KernelCall, KernelLaunch
from .tiling import Tiling


class PhaseKind(Enum):
    SERIAL = auto()  # one thread runs the calls
    PARALLEL = auto()  # each task runs the calls on its partition of the elements
    TILED = auto()  # each task runs the calls on each of its tiles
    PROLOGUE = auto()  # tiled, and run only in the first step of a launch
    CALLBACK = auto()  # a single callback


class Phase(NamedTuple):
    kind: PhaseKind
    calls: list[KernelCall]


def _is_odd(index: int) -> bool:
    return index % 2 == 1


def _group_into_stages(launches: list[KernelLaunch]) -> list[list[KernelLaunch]]:
    """Group `launches` into alternating tiled and untiled stages. A batch reduction ends a tiled stage.

    Few values should be live between stages. So each launch is scheduled as late as possible, except a batch
    reduction, whose result is smaller than its operands.
    """
    deadlines: Counter[Buffer] = Counter()  # stages are numbered backwards from the last, which is untiled
    latest_stages: dict[KernelLaunch, int] = {}
    for launch in reversed(launches):
        stage = max((deadlines[view.buffer.root] for view in launch.writes), default=0)
        if _is_odd(stage) != launch.is_tiled:
            stage += 1
        latest_stages[launch] = stage
        for view in launch.reads + [
            view for view in launch.writes if view.buffer.space != KernelContext.PARTIAL
        ]:
            # A buffer that is not tile-local must be complete before any tile reads it.
            is_needed_earlier = (
                launch.is_tiled and view.buffer.space != KernelContext.SCRATCH and view in launch.reads
            )
            deadline = stage + 1 if is_needed_earlier else stage
            deadlines[view.buffer.root] = max(deadlines[view.buffer.root], deadline)
    stages = defaultdict(list)
    readable_from: dict[Buffer, int] = {}  # the first tiled stage that may read each buffer
    for launch in launches:
        stage = latest_stages[launch]
        if launch.is_tiled and all(view.buffer.space == KernelContext.PARTIAL for view in launch.writes):
            roots = [view.buffer.root for view in launch.reads]
            stage = min((readable_from[root] for root in roots if root in readable_from), default=stage)
        stages[stage].append(launch)
        for view in launch.writes:
            next_tiled_stage = stage - 2 if launch.is_tiled else stage - 1
            is_tile_local = view.buffer.space == KernelContext.SCRATCH
            readable_from[view.buffer.root] = stage if is_tile_local else next_tiled_stage
    return [stages[index] for index in sorted(stages, reverse=True)]


def _schedule_untiled_stage(launches: list[KernelLaunch], calls: list[KernelCall]) -> list[Phase]:
    """Large, mutually independent launches form parallel phases. The others form serial phases."""
    depth: Counter[Buffer] = Counter()
    levels = defaultdict(list)  # odd levels hold the parallelisable calls
    for launch, call in zip(launches, calls, strict=True):
        level = max((depth[view.buffer] for view in launch.reads + launch.writes), default=0)
        if _is_odd(level) != bool(call.parallel_work):
            level += 1
        levels[level].append(call)
        for view in launch.writes:
            depth[view.buffer] = level + 1 if _is_odd(level) else level
    phases: list[Phase] = []
    for level in sorted(levels):
        if (
            sum(call.parallel_work for call in levels[level])
            >= get_settings().thresholds.min_parallel_elements
        ):
            phases.append(Phase(PhaseKind.PARALLEL, levels[level]))
            continue
        for call in levels[level]:
            if isinstance(call.kernel, Callback):
                phases.append(Phase(PhaseKind.CALLBACK, [call]))
            elif phases and phases[-1].kind is PhaseKind.SERIAL:
                phases[-1].calls.append(call)
            else:
                phases.append(Phase(PhaseKind.SERIAL, [call]))
    return phases


def _find_step_invariant(launches: list[KernelLaunch], tiling: Tiling) -> list[KernelLaunch]:
    """The tiled launches that depend only on the data, provided that their results fit in cache."""
    writer_counts = Counter(view.buffer for launch in launches for view in launch.writes)
    invariant, invariant_buffers = [], set[Buffer]()
    for launch in launches:
        reads, writes = ({view.buffer for view in views} for views in (launch.reads, launch.writes))
        is_invariant = all(
            b in invariant_buffers or b.is_data or (b.space == KernelContext.FIXED and not writer_counts[b])
            for b in reads
        )
        if (
            launch.is_tiled
            and is_invariant
            and all(b.space == KernelContext.SCRATCH and writer_counts[b] == 1 for b in writes)
        ):
            invariant.append(launch)
            invariant_buffers |= writes
    size = sum(buffer.byte_count for buffer in invariant_buffers) * tiling.task_count * tiling.tiles_per_task
    return invariant if size <= cost_model.MAX_HOISTED_BYTES else []


def schedule_launches(launches: list[KernelLaunch], tiling: Tiling, is_batch_invariant: bool) -> list[Phase]:
    written: set[Buffer] = set()

    def is_first_write(buffer: Buffer) -> bool:
        is_first = buffer.space != KernelContext.PARTIAL or buffer.root not in written
        written.add(buffer.root)
        return is_first

    prologue = dict.fromkeys(_find_step_invariant(launches, tiling) if is_batch_invariant else ())
    phases = (
        [Phase(PhaseKind.PROLOGUE, [launch.build_call(is_first_write) for launch in prologue])]
        if prologue
        else []
    )
    for stage in _group_into_stages([launch for launch in launches if launch not in prologue]):
        calls = [launch.build_call(is_first_write) for launch in stage]
        phases += (
            [Phase(PhaseKind.TILED, calls)] if stage[0].is_tiled else _schedule_untiled_stage(stage, calls)
        )
    return phases


class _Use(NamedTuple):
    phase: int
    call: int


def allocate_buffers(phases: list[Phase], sizes: Counter[KernelContext]) -> None:
    """Set each buffer's address, and add to `sizes` the bytes used in each address space."""
    uses: dict[Buffer, list[_Use]] = defaultdict(list)
    for index, phase in enumerate(phases):
        for position, call in enumerate(phase.calls):
            for view in [view for inner in call.iter_calls() for view in inner.operands]:
                uses[view.buffer.root].append(_Use(index, position))
    first_used_at, last_used_at = defaultdict(list), defaultdict(list)
    for buffer, buffer_uses in uses.items():
        first_use, last_use = buffer_uses[0], buffer_uses[-1]
        if buffer.space == KernelContext.SCRATCH and first_use.phase != last_use.phase:
            buffer.space = KernelContext.PERSISTENT
        is_live_across_steps = (
            buffer.space == KernelContext.PERSISTENT and phases[first_use.phase].kind is PhaseKind.PROLOGUE
        )
        if buffer.space in (KernelContext.SCRATCH, KernelContext.PERSISTENT) and not is_live_across_steps:
            first_used_at[first_use].append(buffer)
            last_used_at[last_use].append(buffer)
        elif buffer.address is None:
            buffer.address = sizes[buffer.space]
            sizes[buffer.space] += buffer.byte_count
    # A tile's memory is reused as soon as it is dead, while it is still in cache.
    free_lists = defaultdict[tuple[KernelContext, int], list[int | None]](list)
    for index, phase in enumerate(phases):
        for position in range(len(phase.calls)):
            for buffer in first_used_at[_Use(index, position)]:
                if free_addresses := free_lists[buffer.space, buffer.byte_count]:
                    buffer.address = free_addresses.pop()
                else:
                    buffer.address = sizes[buffer.space]
                    sizes[buffer.space] += buffer.byte_count
            for buffer in last_used_at[_Use(index, position)]:
                free_lists[buffer.space, buffer.byte_count].append(buffer.address)
