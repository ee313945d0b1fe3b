"""Runs: consecutive commands that are proved to give the same result as one launch."""

from collections import defaultdict
from typing import NamedTuple

from cmdbuf.arguments import SeriesValues
from cmdbuf.optimize.machines import Machine
from cmdbuf.optimize.routines import Routine
from cmdbuf.optimize.tasks import Address, Footprint, Task

MAX_CASES = 24  # in one merged program
_MAX_TASKS = 1024
_MAX_COMPARISONS = 256  # of footprints, for one task
_MAX_ITEMS = 2**31  # over all the tasks, so that no launch runs into a display's watchdog


class Case(NamedTuple):
    """One way of calling a routine: a case of the merged kernel's switch."""

    routine: Routine
    dimensions: int
    value_sizes: tuple[int, ...]  # for each argument; 0 for a pointer, negative for a Series

    @classmethod
    def of(cls, task: Task) -> "Case":
        sizes = (
            len(a)
            if isinstance(a, bytes)
            else -a.values.itemsize
            if isinstance(a, SeriesValues)
            else 0
            for a in task.arguments
        )
        return cls(task.routine, len(task.geometry.global_size), tuple(sizes))


class Run:
    """It stays element-wise while no work-item depends on another's, and small while all are."""

    def __init__(self, queue: int, machine: Machine, began_because: str | None) -> None:
        self.indices: list[int] = []  # of its commands in the graph
        self.began_because = began_because
        self.ended_because: str | None = None
        self.queue = queue
        self.machine = machine
        self.tasks: list[Task] = []
        self.cases: dict[Case, None] = {}
        self.buffers: dict[int, Address | None] = {}  # by handle
        self.options: tuple[str, ...] | None = None
        self.is_elementwise = self.is_small = True
        self.group_size: int | None = None  # that the kernels with barriers have
        self.total_items = 0
        self._footprints: defaultdict[int, set[Footprint]] = defaultdict(set)

    @property
    def items(self) -> int:
        return max(task.geometry.items for task in self.tasks)

    @property
    def lanes(self) -> int:
        return self.group_size or self.machine.lanes(self.items, in_phases=not self.is_elementwise)

    def add(self, task: Task, index: int) -> str | None:
        """Take the task in, or say why not."""
        case, routine = Case.of(task), task.routine
        buffers = {
            each.memory.handle if each else 0: each
            for each in task.arguments
            if each is None or isinstance(each, Address)
        }
        group_size = task.geometry.items // task.geometry.groups if routine.is_cooperative else None
        fresh = [
            each for each in task.footprints if each not in self._footprints[each.memory.space]
        ]
        pairs = [(new, old) for new in fresh for old in self._footprints[new.memory.space]]
        is_small = self.is_small and self.machine.is_small(task)
        is_elementwise = self.is_elementwise and self.machine.streams(task)
        is_elementwise = is_elementwise and not any(new.crosses(old) for new, old in pairs)

        if len({self.options, routine.options} - {None}) > 1:
            return "its build options differ from its neighbour's"
        if any(new.aliases(old) for new, old in pairs):
            return "it and its neighbour reach the same bytes through different buffers"
        if not is_elementwise and not is_small:
            return "it needs other elements than its own from a neighbour, and one of them is large"
        if len({self.group_size, group_size} - {None}) > 1:
            return "it and its neighbour have barriers, and different work-group sizes"
        if self._would_starve(task, group_size):
            return "its neighbour's work-group size is too small for it, or its own for them"
        if (
            len(self.tasks) == _MAX_TASKS
            or len(pairs) > _MAX_COMPARISONS
            or self.total_items + task.geometry.items > _MAX_ITEMS
            or len(self.buffers.keys() | buffers.keys()) > self.machine.max_buffers
            or len(self.cases) + (case not in self.cases) > MAX_CASES
        ):
            return "a merged kernel cannot take that many buffers, kernels or launches"

        self.indices.append(index)
        self.tasks.append(task)
        self.cases[case] = None
        self.buffers |= buffers
        self.options = self.options if routine.options is None else routine.options
        self.is_small, self.is_elementwise = is_small, is_elementwise
        self.group_size = self.group_size or group_size
        self.total_items += task.geometry.items
        for footprint in fresh:
            self._footprints[footprint.memory.space].add(footprint)
        return None

    def _would_starve(self, task: Task, group_size: int | None) -> bool:
        """Barriers fix the number of lanes, and too few would take too many passes."""
        if group_size and not self.group_size and self.tasks:
            return self.items > 8 * group_size
        return bool(self.group_size) and task.geometry.items > 8 * (self.group_size or 0)
