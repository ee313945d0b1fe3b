"""What a buffer says about its recorded commands."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import attrs
import pyopencl as cl

from cmdbuf.arguments import Argument, Local, Series, SeriesValues, SharedPointer
from cmdbuf.commands.launch import Field, Launch
from cmdbuf.errors import Code, Error
from cmdbuf.graph import Graph, Node
from cmdbuf.inspect.dot import Dot, to_dot
from cmdbuf.inspect.races import Race, find_races
from cmdbuf.opencl.lanes import Lane
from cmdbuf.opencl.memory import Memory
from cmdbuf.optimize.report import Report
from cmdbuf.recorder import Issuer, Recorder, SyncPoint
from cmdbuf.tables import Tables
from cmdbuf.validation import natural


@attrs.frozen(eq=False)
class CommandInfo:
    """A command as it stands now. The fields from `global_size` on are for kernels."""

    name: str
    label: str | None
    source: str | None
    queue: cl.CommandQueue
    wait_for: tuple[SyncPoint, ...]
    cost: int
    global_size: tuple[int, ...] | None = None
    local_size: tuple[int, ...] | None = None
    global_offset: tuple[int, ...] | None = None
    args: tuple[Any, ...] = ()
    kernel: cl.Kernel | None = None
    updatable: Field | None = None


class View(NamedTuple):
    """A buffer, held still."""

    recorder: Recorder
    lanes: tuple[Lane, ...]
    is_mutable: bool
    tables: Tables | None  # once it is finalized


class Queries(ABC):
    @abstractmethod
    def _viewed(self) -> AbstractContextManager[View]: ...

    def command(self, point: SyncPoint) -> CommandInfo:
        with self._viewed() as (recorder, lanes, is_mutable, _):
            index = recorder.issuer.index(point, Code.INVALID_MUTABLE_COMMAND_KHR)
            if index >= len(recorder.graph.nodes):
                recorder.raise_overflow()
            node = recorder.graph.nodes[index]
            return _info(node, lanes[node.queue].queue, recorder.issuer, is_mutable)

    def find(
        self, kernel: str | None = None, line: int | str | None = None, label: str | None = None
    ) -> list[SyncPoint]:
        """The commands with this kernel (or record call) name, source line and label."""
        with self._viewed() as (recorder, *_):
            return list(map(recorder.issuer.point, _matching(recorder.graph, kernel, line, label)))

    def find_races(self, limit: int = 1000) -> list[Race]:
        """The first `limit` pairs of unordered commands that touch the same bytes, one writing."""
        with self._viewed() as (recorder, lanes, *_):
            devices = [lane.device for lane in lanes]
            return find_races(recorder.graph, devices, recorder.issuer, natural(limit, "limit"))

    def to_dot(self) -> Dot:
        """The dependency graph as Graphviz text, which Jupyter shows as a picture."""
        with self._viewed() as view:
            optimized = view.tables and view.tables.merge()
            return to_dot(view.recorder.graph, optimized.report.merged if optimized else ())

    def optimization_report(self) -> Report:
        """What `finalize(optimize=True)` merged and, for the rest, why not."""
        with self._viewed() as view:
            if not (optimized := view.tables and view.tables.merge()):
                raise Error(
                    Code.INVALID_OPERATION, "the buffer is not finalized with optimize=True"
                )
            return optimized.report


def _info(node: Node, queue: cl.CommandQueue, issuer: Issuer, mutable: bool) -> CommandInfo:
    command = node.command
    source = None if node.line is None else str(node.line)
    wait_for = tuple(map(issuer.point, node.waits))
    info = CommandInfo(command.name, node.label, source, queue, wait_for, command.cost)
    if not isinstance(command, Launch):
        return info
    return attrs.evolve(
        info,
        global_size=command.geometry.global_size,
        local_size=command.geometry.local_size,
        global_offset=command.geometry.offset,
        args=tuple(map(_as_given, command.arguments)),
        kernel=command.mutability.kernel,
        updatable=command.mutability.fields if mutable else None,
    )


def _as_given(argument: Argument) -> Any:
    match argument:
        case Memory():
            return argument.owner
        case SharedPointer():
            return argument.memory.owner
        case Local():
            return cl.LocalMemory(argument.size)
        case SeriesValues():
            return Series(argument.values)
    return argument


def _matching(graph: Graph, name: Any, line: Any, label: Any) -> Iterator[int]:
    if not isinstance(name, str | None) or not isinstance(line, int | str | None):
        raise Error(
            Code.INVALID_VALUE,
            f"find() takes a name, and a line as 12 or 'file.py:12', not {name!r} and {line!r}",
        )
    for index, node in enumerate(graph.nodes):
        if (
            name in (None, node.command.name)
            and label in (None, node.label)
            and (line is None or (node.line is not None and node.line.matches(line)))
        ):
            yield index
