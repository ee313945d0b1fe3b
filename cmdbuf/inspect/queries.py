"""Answer questions about a buffer's recorded commands."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.inspect.dot import Dot, to_dot
from cmdbuf.inspect.races import Race, find_races
from cmdbuf.ir.arguments import Argument, Local, Missing, SeriesValues
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.launch import Field, Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.optimize.report import Report
from cmdbuf.record.arguments import Series
from cmdbuf.record.operands import Window
from cmdbuf.record.points import SyncPoint
from cmdbuf.record.recorder import Recorder, State
from cmdbuf.record.transfers import arguments_of
from cmdbuf.replay.executable import Executable
from cmdbuf.validation import natural, shown


@attrs.frozen(eq=False)
class CommandInfo:
    """Describe a command as it stands now. The fields from `global_size` on are for kernels."""

    name: str
    label: str | None
    source: str | None
    queue: cl.CommandQueue
    wait_for: tuple[SyncPoint, ...]
    cost: int
    transfer: Mapping[str, Any] = attrs.Factory(dict)  # what update() takes of a fill or a copy
    global_size: tuple[int, ...] | None = None
    local_size: tuple[int, ...] | None = None
    global_offset: tuple[int, ...] | None = None
    args: tuple[Any, ...] = ()
    kernel: cl.Kernel | None = None
    updatable: Field | None = None


class Queries:
    """Provide the methods of CommandBuffer that only look at it."""

    _recorder: Recorder
    _executable: Executable | None

    def command(self, point: SyncPoint) -> CommandInfo:
        """Return what was recorded at a sync point, with any updates."""
        with self._locked() as recorder:
            index = recorder.sync_points.index(point, Code.INVALID_MUTABLE_COMMAND_KHR)
            if index >= len(recorder.graph.nodes):
                recorder.raise_overflow()
            return _info(recorder.settled_graph().nodes[index], recorder)

    def find(
        self, kernel: str | None = None, line: int | str | None = None, label: str | None = None
    ) -> list[SyncPoint]:
        """Return the commands with this kernel (or record call) name, source line and label."""
        with self._locked() as recorder:
            return list(
                map(recorder.sync_points.point, _matching(recorder.graph, kernel, line, label))
            )

    def find_races(self, limit: int = 1000) -> list[Race]:
        """Return up to `limit` pairs of unordered commands that share bytes which one writes."""
        with self._locked() as recorder:
            return find_races(recorder, natural(limit, "limit"))

    def to_dot(self) -> Dot:
        """Return the dependency graph as Graphviz text, which Jupyter shows as a picture."""
        with self._locked() as recorder:
            optimized = self._executable and self._executable.merging.merge()
            return to_dot(recorder.graph, optimized.report.merged if optimized else ())

    def optimization_report(self) -> Report:
        """Return what `finalize(optimize=True)` merged and, for the rest, why not."""
        with self._locked():
            if optimized := self._executable and self._executable.merging.merge():
                return optimized.report
        raise Error(Code.INVALID_OPERATION, "the buffer is not finalized with optimize=True")

    @contextmanager
    def _locked(self) -> Iterator[Recorder]:
        with self._recorder.lock:
            if self._recorder.state is State.RELEASED:
                raise self._recorder.wrong_state("inspect")
            yield self._recorder


def _info(node: Node, recorder: Recorder) -> CommandInfo:
    command, queue = node.command, recorder.queues[node.queue].cl
    source = None if node.line is None else str(node.line)
    wait_for = tuple(map(recorder.sync_points.point, node.waits))
    info = CommandInfo(command.name, node.label, source, queue, wait_for, command.cost)
    if not isinstance(command, Launch):
        given = ((k, v) for k, v in arguments_of(command).items() if not isinstance(v, Window))
        return attrs.evolve(info, transfer={name: _as_given(value) for name, value in given})
    return attrs.evolve(
        info,
        global_size=command.geometry.global_size,
        local_size=command.geometry.local_size,
        global_offset=command.geometry.offset,
        args=tuple(map(_as_given, command.arguments)),
        kernel=command.mutability.kernel,
        updatable=command.mutability.fields if recorder.mutable else None,
    )


def _as_given(argument: Argument) -> Any:
    match argument:
        case Pointer(slot):
            return slot.value.hold.owner
        case Slot():
            return argument.value
        case Local():
            return cl.LocalMemory(argument.size)
        case SeriesValues() if argument.values.size:
            return Series(argument.values)
        case SeriesValues():  # which was used up before it was saved
            return Missing.UNSET
    return argument


def _matching(graph: Graph, name: Any, line: Any, label: Any) -> Iterator[int]:
    for parameter, value, kinds, example in (
        ("kernel", name, str, "a name"),
        ("line", line, int | str, "as 12 or 'file.py:12'"),
        ("label", label, str, "text"),
    ):
        if value is not None and not isinstance(value, kinds):
            raise Error(Code.INVALID_VALUE, f"{parameter} must be {example}, not {shown(value)}")
    for index, node in enumerate(graph.nodes):
        if (
            name in (None, node.command.name)
            and label in (None, node.label)
            and (line is None or (node.line is not None and node.line.matches(line)))
        ):
            yield index
