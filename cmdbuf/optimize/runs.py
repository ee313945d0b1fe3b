"""Runs: consecutive commands that are proved to give the same result as one launch."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Self

from cmdbuf.ir.arguments import SeriesValues
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.optimize.machines import Machine
from cmdbuf.optimize.routines import Routine
from cmdbuf.optimize.tasks import SLOT_SIZES, Task, Use

MAX_CASES = 24  # in one merged program
MAX_SCALARS = 8  # slots of each size in one run
_MAX_TASKS = 1024
_MAX_COMPARISONS = 256  # of uses, for one task
_MAX_ITEMS = 2**31  # over all the tasks, so that no launch runs into a display's watchdog
_MAX_PASSES = 8  # of a work-group whose size a kernel with barriers has fixed, over another task
# One launch stands for many passes over its run only up to these, so that it stays short.
_BATCH_TASKS, _BATCH_ITEMS = 4096, 2**28


class Case(NamedTuple):
    """One way of calling a routine: a case of the merged kernel's switch."""

    routine: Routine
    dimensions: int
    forms: tuple[tuple[type, int], ...]  # of each argument: its class, and the size of bytes

    @classmethod
    def of(cls, task: Task) -> Self:
        forms = ((type(a or Pointer(a)), len(a) if type(a) is bytes else 0) for a in task.arguments)
        return cls(task.routine, len(task.geometry.global_size), tuple(forms))


class Run:
    """It stays element-wise while no work-item depends on another's, and small while all are."""

    def __init__(self, queue: int, machine: Machine, began_because: str | None) -> None:
        self.queue, self.machine, self.began_because = queue, machine, began_because
        self.ended_because: str | None = None
        self.indices: list[int] = []  # of its commands in the graph
        self.tasks: list[Task] = []
        self.task_cases: list[Case] = []
        self.cases: dict[Case, None] = {}
        self.buffers: dict[int, Pointer | None] = {}  # by handle: any slot that holds it
        self.scalars: dict[int, list[Slot[bytes]]] = {size: [] for size in SLOT_SIZES}
        self.options: tuple[str, ...] | None = None
        self.is_elementwise = self.is_small = True
        self.items = 0  # of its largest task
        self._group_size: int | None = None  # that the kernels with barriers have
        self._total_items, self._loop_passes = 0, 0
        self._uses: defaultdict[int, set[Use]] = defaultdict(set)

    @property
    def lanes(self) -> int:
        return self._group_size or self.machine.lanes(self.items, in_phases=not self.is_elementwise)

    @property
    def batch(self) -> int:
        most = min(_BATCH_TASKS // len(self.tasks), _BATCH_ITEMS // self._total_items)
        return max(1, int(min(most, self.machine.max_loop_passes / self._loop_passes)))

    @property
    def has_series(self) -> bool:
        return any(form is SeriesValues for case in self.cases for form, _ in case.forms)

    def uses(self) -> Iterator[Use]:
        return (use for in_space in self._uses.values() for use in in_space)

    def add(self, task: Task, index: int) -> str | None:
        """Take the task in, or say why not."""
        case, routine, items = Case.of(task), task.routine, task.geometry.items
        pointers = (each for each in task.arguments if each is None or type(each) is Pointer)
        buffers = {p.slot.value.handle if p else 0: p and Pointer(p.slot) for p in pointers}
        scalars = self.scalars
        for slot in (each for each in task.arguments if type(each) is Slot):
            if slot not in (alike := scalars[len(slot.value)]):
                scalars = scalars | {len(slot.value): [*alike, slot]}
        own_size = items // task.geometry.groups if routine.is_cooperative else None
        group_size = self._group_size or own_size
        fresh = [each for each in task.uses if each not in self._uses[each.access.space]]
        pairs = [(new, old) for new in fresh for old in self._uses[new.access.space]]
        is_small = self.is_small and self.machine.is_small(task)
        is_elementwise = self.is_elementwise and self.machine.streams(task)
        is_elementwise = is_elementwise and not any(a.access.crosses(b.access) for a, b in pairs)

        if len({self.options, routine.options} - {None}) > 1:
            return f"{routine.name} has other build options than the kernels before it"
        if any(new.aliases(old) for new, old in pairs):
            return f"{routine.name} and a command before it reach the same bytes by two buffers"
        if not is_elementwise and not is_small:
            return (
                f"a work-item of {routine.name} may need what a different work-item did before it, "
                f"and {max(items, self.items):,} work-items are too many for one work-group"
            )
        if own_size not in (None, group_size):
            return f"{routine.name} needs groups of {own_size}, and a kernel before it {group_size}"
        if group_size and self.tasks and max(items, self.items) > _MAX_PASSES * group_size:
            return (
                f"barriers fix the work-group size at {group_size}, which would be slow for "
                f"{max(items, self.items):,} work-items"
            )
        loop_passes = self._loop_passes + self.machine.loop_passes(task, MAX_CASES)
        if loop_passes > self.machine.max_loop_passes:
            return "this driver would cut the merged kernel's loops short"
        if (
            len(self.tasks) == _MAX_TASKS
            or len(pairs) > _MAX_COMPARISONS
            or self._total_items + items > _MAX_ITEMS
            or len(self.buffers.keys() | buffers.keys()) > self.machine.max_buffers
            or max(map(len, scalars.values())) > MAX_SCALARS
            or len(self.cases) + (case not in self.cases) > MAX_CASES
        ):
            return "a merged kernel cannot take more buffers, changing scalars, kernels or launches"

        self.indices.append(index)
        self.tasks.append(task)
        self.task_cases.append(case)
        self.cases[case] = None
        self.buffers |= buffers
        self.options = self.options if routine.options is None else routine.options
        self.is_small, self.is_elementwise = is_small, is_elementwise
        self.scalars, self._group_size, self._loop_passes = scalars, group_size, loop_passes
        self.items, self._total_items = max(self.items, items), self._total_items + items
        for use in fresh:
            self._uses[use.access.space].add(use)
        return None
