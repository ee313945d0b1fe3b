"""A run is a series of commands that are proved to give the same result as one launch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Self

from cmdbuf.ir.arguments import SeriesValues
from cmdbuf.ir.scalars import ScalarCommand
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.kernels import Unproved
from cmdbuf.optimize.formulas import Loop
from cmdbuf.optimize.fusion import Fusion
from cmdbuf.optimize.grids import BarrierScope
from cmdbuf.optimize.machines import LaunchConfig, Machine
from cmdbuf.optimize.routines import Routine
from cmdbuf.optimize.stages import barriers_for
from cmdbuf.optimize.tasks import SLOT_SIZES, BufferUse, Task

MAX_CASES = 24  # in one merged program
_MAX_SCALARS = 32  # slots of each size in one run
_MAX_TASKS = 1024
_MAX_COMPARISONS = 256  # of uses, for one task
_MAX_ITEMS = 2**31  # over all the tasks, so that no launch runs into a display's watchdog
_MAX_PASSES = 8  # of a work-group whose size a kernel with barriers has fixed, over another task
# One launch stands for many passes over its run only up to these, so that it stays short.
_BATCH_TASKS, _BATCH_ITEMS, _BATCH_WORK = 4096, 2**25, 2**28  # the last two, for each unit
_FUSED_SPEEDUP = 4  # at least, of a vectorized loop's operations over a task's
_BATCH_SECONDS, _UNTIMED_BATCH = 0.02, 16  # where the work cannot be counted


class Case(NamedTuple):
    """One way of calling a routine: a case of the merged kernel's switch."""

    routine: Routine
    axes: tuple[int, ...]
    forms: tuple[tuple[type, int], ...]  # of each argument: its class, and the size of bytes

    @classmethod
    def of(cls, task: Task) -> Self:
        forms = ((type(a or Pointer(a)), len(a) if type(a) is bytes else 0) for a in task.arguments)
        return cls(task.routine, task.axes, tuple(forms))


class Run:
    """Consecutive tasks on one queue that become one launch.

    A run stays element-wise while no work-item depends on another's, and otherwise runs in phases.
    """

    def __init__(
        self, queue: int, machine: Machine, began_because: str | None, *, needs_fusion: bool = False
    ) -> None:
        """A run that `needs_fusion` takes tasks of any size. Its maker sees that it can run."""
        self.needs_fusion = self.is_fused = needs_fusion
        self.queue, self.machine, self.began_because = queue, machine, began_because
        self.ended_because: str | None = None
        self.indices: list[int] = []  # of its commands in the graph
        self.tasks: list[Task] = []
        self.scalar_commands: list[tuple[int, ScalarCommand]] = []  # after that many tasks
        self.task_cases: list[Case] = []
        self.cases: dict[Case, None] = {}
        self.buffers: dict[int, Pointer | None] = {}  # by handle: any slot that holds it
        self.handles: dict[Slot[Any], int] = {}  # as they were when it was proved
        self.scalars: dict[int, list[Slot[bytes]]] = {size: [] for size in SLOT_SIZES}
        self.options: tuple[str, ...] | None = None
        self.is_elementwise = self.takes_phases = True
        # The temporaries that only it sees, each with its first and last command in the graph.
        self.temporaries: Mapping[Slot[Any], tuple[int, int]] = {}
        self.items = 0  # of its largest task
        self._group_sizes: set[int] = set()  # that the kernels with barriers have
        self.seconds: float | None = None  # for each pass, if it has been timed
        self._total_items, self._loop_passes, self._work, self._is_guessed = 0, 0, 0.0, False
        self._uses: defaultdict[int, set[BufferUse]] = defaultdict(set)

    def launch_config(self, *, may_tile: bool = True) -> LaunchConfig:
        """Return the shape of the run's launch: tiles if it may have them, or else phases."""
        if not self.is_elementwise:
            return self._phases
        if may_tile:
            return self._tiles
        is_sure = all(self._is_sure_to_gain(each, self._phases) for each in self.tasks)
        if not (is_sure and all(map(self.machine.takes_as_phase, self.tasks))):
            raise Unproved("it is too large to run between barriers")
        return self._phases

    @cached_property
    def _tiles(self) -> LaunchConfig:
        hidden = {slot.value.handle for slot in self.temporaries}
        lengths = {
            e.handle: e.access.stop - e.access.start for e in self.uses() if e.access.element
        }
        kept = sum(length for handle, length in lengths.items() if handle not in hidden)
        return self.machine.tiles(self.items, max(kept / self.items, 1))

    @cached_property
    def _phases(self) -> LaunchConfig:
        return self.machine.phases(self.tasks)

    @cached_property
    def period(self) -> list[Task]:
        """The fewest tasks which, done again and again, make up the whole run."""
        if self.scalar_commands:
            return self.tasks
        alike: dict[object, int] = {}
        keys = [
            alike.setdefault((*task[:3], *map(_value, task.arguments)), len(alike))
            for task in self.tasks
        ]
        lengths = (n for n in range(1, len(keys) + 1) if len(keys) % n == 0)
        return self.tasks[: next(n for n in lengths if keys[n:] == keys[:-n])]

    @cached_property
    def fusion(self) -> Fusion:
        """The stages of a period as straight-line code. Ask while the slots are as in the proof."""
        numbers = {index: number for number, index in enumerate(self.indices[: len(self.period)])}
        breaks = [at for at, _ in self.scalar_commands]
        read = {slot for _, command in self.scalar_commands for slot in command.slots()}
        last_uses = {
            slot: numbers[last]
            for slot, (first, last) in self.temporaries.items()
            if last in numbers and slot not in read
            if not any(numbers[first] < at <= numbers[last] for at in breaks)
        }
        return Fusion(self.period, last_uses, breaks, has_epilogues=self.machine.max_lanes > 1)

    def joined(self, other: "Run") -> "Run | None":
        """Return one run for this and the next, which only straight-line code can stand for."""
        run = Run(self.queue, self.machine, self.began_because, needs_fusion=True)
        run.ended_because = other.ended_because
        pairs = zip([*self.tasks, *other.tasks], [*self.indices, *other.indices], strict=True)
        return None if any(run.add(*each) for each in pairs) else run

    def fuses_into_tiles(self) -> bool:
        """Say whether the fused stages need no barrier, whatever the tasks themselves would."""
        stages, tiles = (
            [part.stage for part in self.fusion.stages],
            self._tiles,
        )
        return (
            all(map(self.machine.can_tile, self.tasks))
            and all(each.items <= self.items for each in stages)
            and BarrierScope.GRID not in barriers_for(stages, tiles.grid)
        )

    @property
    def needs_timing(self) -> bool:
        """Say whether only a measurement can show that the run is faster than its commands."""
        return bool(self.indices_to_time())

    def indices_to_time(self) -> list[int]:
        """Return the commands that are not sure to be faster merged."""
        config, pairs = self.launch_config(), zip(self.indices, self.tasks, strict=True)
        return [index for index, task in pairs if not self._is_sure_to_gain(task, config)]

    def _is_sure_to_gain(self, task: Task, config: LaunchConfig) -> bool:
        is_fused = self.is_fused and task.promoted and not task.gathers
        return bool(is_fused and config.grid.is_persistent) or self.machine.is_sure_to_gain(
            task, config
        )

    @property
    def time_to_beat(self) -> float:
        """The time that the merged launch must beat, as a share of the commands' time.

        The tasks that are sure to gain would merge without the others. On a GPU, a phase costs so
        much less than a launch that this makes no difference.
        """
        timed = set(self.indices_to_time())
        launches = len(timed) + sum(not key for key, _ in groupby(self.indices, timed.__contains__))
        return launches / len(self.tasks) if self.machine.max_lanes == 1 else 1

    @property
    def batch(self) -> int:
        """How many executions one launch may stand for. Its check runs as many unmerged."""
        return self._passes_within(_BATCH_TASKS, self._total_items, self._work)

    @cached_property
    def _fused_cost(self) -> tuple[int, float]:
        """The items and the work of the fused stages, in a pass over the run."""
        items, work, periods = 0, 0.0, len(self.tasks) // len(self.period)
        for part in self.fusion.stages:
            if isinstance(part, Loop):
                formula = part.formula
                items += len(formula.items)
                work += len(formula.items) * (formula.work + formula.loaded_bytes) / _FUSED_SPEEDUP
            else:
                formulas = [
                    *part.computed.values(),
                    *([part.epilogue.formula] if part.epilogue else []),
                ]
                items += part.task.geometry.items
                work += part.task.work + sum(len(each.items) * each.work for each in formulas)
        return max(periods * items, 1), max(periods * work, 1)

    def streamed_batch(self, tasks: int) -> int:
        """Return how many rows of a stream one launch may take, if it may have that many tasks."""
        return self._passes_within(tasks, *self._fused_cost)

    def _passes_within(self, tasks: int, items: int, work: float) -> int:
        units = min(self.launch_config().groups, self.machine.compute_units)
        limits = [tasks / len(self.tasks), units * _BATCH_ITEMS / items, units * _BATCH_WORK / work]
        limits.append(self.machine.compiler.max_loop_passes / self._loop_passes)
        if self.seconds is not None:
            limits.append(_BATCH_SECONDS / self.seconds)
        elif self._is_guessed:
            limits.append(_UNTIMED_BATCH)
        return max(1, int(min(limits)))

    @property
    def has_series(self) -> bool:
        return any(form is SeriesValues for case in self.cases for form, _ in case.forms)

    @cached_property
    def slots(self) -> list[Slot[Any]]:
        given = (getattr(each, "slot", each) for task in self.tasks for each in task.arguments)
        others = (slot for _, command in self.scalar_commands for slot in command.slots())
        return list(dict.fromkeys(each for each in (*given, *others) if type(each) is Slot))

    def uses(self) -> Iterator[BufferUse]:
        return (use for in_space in self._uses.values() for use in in_space)

    def add(self, task: Task, index: int) -> str | None:
        """Append a task and return None, or return the reason why it cannot join the run."""
        case, routine, items = Case.of(task), task.routine, task.geometry.items
        pointers = task.pointers
        buffers = {p.slot.value.handle if p else 0: p and Pointer(p.slot) for p in pointers}
        scalars = self.scalars
        for slot in (each for each in task.arguments if type(each) is Slot):
            if slot not in (alike := scalars[len(slot.value)]):
                scalars = scalars | {len(slot.value): [*alike, slot]}
        sizes = self._group_sizes | {task.group_size} - {0}
        fixed_size = next(
            (each for each in sizes if not self.machine.fits_virtual_group(each)), None
        )
        fresh = [each for each in task.uses if each not in self._uses[each.access.space]]
        pairs = [(new, old) for new in fresh for old in self._uses[new.access.space]]
        is_fused = self.needs_fusion and self.machine.may_persist and bool(task.promoted)
        takes_phases = self.takes_phases and (is_fused or self.machine.takes_as_phase(task))
        is_elementwise = self.is_elementwise and self.machine.can_tile(task)
        is_elementwise = is_elementwise and not any(a.access.crosses(b.access) for a, b in pairs)

        if len({self.options, routine.options} - {None}) > 1:
            return f"{routine.name} has other build options than the kernels before it"
        if any(new.aliases(old) for new, old in pairs):
            return f"{routine.name} and a command before it reach the same bytes by two buffers"
        if not (is_elementwise or takes_phases or self.needs_fusion):
            return (
                f"a work-item of {routine.name} may need what a different work-item did before it, "
                f"and {max(items, self.items):,} work-items are too many for one work-group"
            )
        if fixed_size and len(sizes) > 1:
            other = min(self._group_sizes)
            return (
                f"{routine.name} needs groups of {task.group_size}, and a kernel before it "
                f"needs groups of {other}"
            )
        is_narrow = fixed_size and max(items, self.items) > _MAX_PASSES * fixed_size
        if is_narrow and self.tasks and not self.machine.may_persist:
            return (
                f"barriers fix the work-group size at {fixed_size}, which would be slow for "
                f"{max(items, self.items):,} work-items"
            )
        loop_passes = self._loop_passes + self.machine.loop_passes(task, MAX_CASES)
        if loop_passes > self.machine.compiler.max_loop_passes:
            return "this driver may cut the merged kernel's loops short"
        if (
            len(self.tasks) == _MAX_TASKS
            or len(pairs) > _MAX_COMPARISONS
            or self._total_items + items > _MAX_ITEMS
            or len(self.buffers.keys() | buffers.keys()) > self.machine.max_buffers
            or max(map(len, scalars.values())) > _MAX_SCALARS
            or len(self.cases) + (case not in self.cases) > MAX_CASES
        ):
            return "a merged kernel cannot take more buffers, changing scalars, kernels or launches"

        self.indices.append(index)
        self.tasks.append(task)
        self.task_cases.append(case)
        self.cases[case] = None
        self.buffers |= buffers
        self.handles |= {p.slot: p.slot.value.handle for p in pointers if p}
        self._work += task.work
        self._is_guessed |= not task.is_counted
        self.options = self.options if routine.options is None else routine.options
        self.takes_phases, self.is_elementwise = takes_phases, is_elementwise
        self.scalars, self._group_sizes, self._loop_passes = scalars, sizes, loop_passes
        self.items, self._total_items = max(self.items, items), self._total_items + items
        for use in fresh:
            self._uses[use.access.space].add(use)
        return None


def _value(argument: Any) -> object:
    return (argument.slot.value.handle, argument.offset) if type(argument) is Pointer else argument
