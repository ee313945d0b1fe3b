"""The flat form of a graph: a row for each command, and a schedule for each kind of queues."""

from array import array
from collections.abc import Hashable, Sequence

import attrs

from cmdbuf.commands.base import Command, row
from cmdbuf.commands.launch import Launch
from cmdbuf.graph import Graph
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.plan import Step, plan

_SIGNALS, _FLUSHES = 1, 2
_NO_ROW = 2**32 - 1


@attrs.frozen
class Schedule:
    encoded: bytes
    step_count: int
    rows: "array[int]"  # of each step

    def node_of(self, step: int) -> int | None:
        return None if self.rows[step] == _NO_ROW else self.rows[step]


class _Schedules(dict[tuple[tuple[bool, ...], bool], Schedule]):
    """By which queues are in order, and whether barriers need events. Planned on first use."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __missing__(self, key: tuple[tuple[bool, ...], bool]) -> Schedule:
        return self.setdefault(key, _encode(plan(self._graph, key[0], keep_barriers=key[1])))


class Table:
    """Its kernels are its own, so the user's keep their arguments and need no lock."""

    def __init__(self, graph: Graph, origins: Sequence[int], batch: int = 1) -> None:
        self.graph = graph
        self.batch = batch  # how many executions one pass over the rows can stand for
        self.schedules = _Schedules(graph)
        self.kernel_handles = bytearray()
        self._origins = origins  # of each node, the first recorded command that it stands for
        self._slots: dict[Hashable, int] = {}
        self._kernels: list[PrivateKernel] = []
        self.rows = [self.encode(node.command) for node in graph.nodes]

    def encode(self, command: Command) -> bytes:
        return command.encode(self._slot(command)) if type(command) is Launch else command.encode()

    def describe(self, node: int) -> str:
        return self.graph.nodes[node].describe(self._origins[node])

    def _slot(self, launch: Launch) -> int:
        key: Hashable = launch.clone or launch.function
        if launch.exec_info:  # which cannot be unset, so launches without it get another kernel
            key = (key, *(setting.name for setting in launch.exec_info))
        if key not in self._slots:
            clone = launch.clone and PrivateKernel.clone(launch.clone.handle)
            self._kernels.append(clone or launch.function.instantiate())
            self._slots[key] = len(self._kernels) - 1
            self.kernel_handles += row(self._kernels[-1].handle)
        return self._slots[key]


def _encode(steps: list[Step]) -> Schedule:
    flags = bytearray(len(steps))
    for step in steps:
        for wait in step.waits:
            # Some drivers never start an unflushed command that another queue waits for.
            flags[wait] |= _SIGNALS if steps[wait].queue == step.queue else _SIGNALS | _FLUSHES
    rows = array("I", (_NO_ROW if step.node is None else step.node for step in steps))
    words = array("I")
    for step, row_index, flag in zip(steps, rows, flags, strict=True):
        words.extend((row_index, step.queue, flag, len(step.waits), *step.waits))
    return Schedule(words.tobytes(), len(steps), rows)
