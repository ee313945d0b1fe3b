"""A table is a flat graph: a row for each command, and a schedule for each kind of queues."""

from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from cmdbuf.ir.command import Command
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.memory import SharedMemory
from cmdbuf.replay.plan import ScheduleEntry, plan
from cmdbuf.replay.rows import command_row, launch_row, words

_SIGNALS, _FLUSHES = 1, 2
_NO_ROW = 2**32 - 1


class Schedule(NamedTuple):
    """The order in which the C loop enqueues a table's rows, with the wait list of each."""

    entries: bytes  # each a `struct entry` of _loop.c
    waits: bytes

    def nodes(self) -> list[int | None]:
        """Return the node that each entry enqueues, or None for a join."""
        return [None if row == _NO_ROW else row for row in memoryview(self.entries).cast("I")[::6]]


class _Schedules(dict[tuple[tuple[bool, ...], bool], Schedule]):
    """A graph's schedules, each planned on first use.

    The key says which queues are in order, and whether barriers need events.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __missing__(self, key: tuple[tuple[bool, ...], bool]) -> Schedule:
        entries = plan(self._graph, key[0], keep_barriers=key[1])
        return self.setdefault(key, _encode(entries, dict(self._graph.bodies())))


class Table:
    """A graph in the form that the C loop reads.

    The table has private copies of its kernels, so the user's keep their arguments and need no
    lock.
    """

    def __init__(
        self, graph: Graph, origins: Sequence[int], batch: int = 1, commands: int = 0
    ) -> None:
        self.graph = graph
        self.batch = batch  # how many executions one pass over the rows can stand for
        self.commands = max(commands, len(graph.nodes), 1)  # in an execution, before merging
        self.schedules = _Schedules(graph)
        self.kernel_handles = bytearray()
        self._origins = origins  # of each node, the first recorded command that it stands for
        self._kernel_numbers: dict[Hashable, int] = {}
        self._kernels: list[PrivateKernel] = []
        self.rows = [self._encode(node.command) for node in graph.nodes]
        # The C loop notes here which arguments each kernel has, so as not to set them again.
        self.workspace = bytearray()

    @classmethod
    def of(cls, commands: Sequence[Command], batch: int = 1) -> "Table":
        """Make a table that runs cmdbuf's own commands one after another."""
        return cls(Graph(list(map(Node, commands)), (True,)), [0] * len(commands), batch)

    def replace(self, node: int, command: Command) -> None:
        """Encode a new command in the place of a node's."""
        self.workspace.clear()  # first, since it points into the old row
        self.rows[node] = self._encode(command)

    def _encode(self, command: Command) -> bytes:
        if type(command) is Launch:
            return launch_row(command, self._kernel_number(command))
        return command_row(command)

    def describe(self, node: int) -> str:
        """Name a node's command for an error message."""
        return self.graph.nodes[node].describe(self._origins[node])

    def _kernel_number(self, launch: Launch) -> int:
        """Return the number of the private kernel for a launch, creating the kernel if need be."""
        key: Hashable = launch.clone or launch.function
        if launch.exec_info:  # which cannot be unset, so launches without it get another kernel
            key = (key, *(value.name for value in launch.exec_info))
        if any(shared := [_is_svm(each) for each in launch.arguments]):
            key = (key, *shared)  # NVIDIA refuses a buffer where a kernel has had SVM
        if key not in self._kernel_numbers:
            clone = launch.clone and launch.clone.for_table()
            self._kernels.append(clone or launch.function.instantiate())
            self._kernel_numbers[key] = len(self._kernels) - 1
            self.kernel_handles += words(self._kernels[-1].handle)
        return self._kernel_numbers[key]


def _is_svm(argument: object) -> bool:
    return type(argument) is Pointer and type(argument.slot.value) is SharedMemory


def _encode(entries: list[ScheduleEntry], bodies: dict[int, int]) -> Schedule:
    """Pack a plan for the C loop. `bodies` maps each Repeat's node to its EndRepeat's."""
    flags = bytearray(len(entries))
    for entry in entries:
        for wait in entry.waits:
            # Some drivers never start an unflushed command that another queue waits for.
            flags[wait] |= _SIGNALS if entries[wait].queue == entry.queue else _SIGNALS | _FLUSHES
    entry_of = {entry.node: at for at, entry in enumerate(entries)} if bodies else {}
    ends = {entry_of[start]: entry_of[end] for start, end in bodies.items()}
    for start, end in ends.items():  # the loop lets either's event stand for the other's
        flags[start] = flags[end] = flags[start] | flags[end]
    encoded, waits = array("I"), array("I")
    for at, (node, queue, awaited) in enumerate(entries):
        row = _NO_ROW if node is None else node
        encoded.extend((row, queue, flags[at], ends.get(at, 0), len(waits), len(awaited)))
        waits.extend(awaited)
    return Schedule(encoded.tobytes(), waits.tobytes())
