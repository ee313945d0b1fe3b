"""A finalized recording: its table, kept up to date with changes, and its submissions."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.command import Command
from cmdbuf.ir.graph import Graph
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.queues import substitutes
from cmdbuf.record import updates
from cmdbuf.record.bindings import Bindings, Values
from cmdbuf.record.rebinding import forget_uses, rebound
from cmdbuf.record.recorder import Recorder, State
from cmdbuf.record.swaps import Swap
from cmdbuf.replay.pending import is_unset_user_event
from cmdbuf.replay.player import Player, QueueSet, gates_of
from cmdbuf.replay.runner import Runner
from cmdbuf.replay.stream import ArgumentStream, stream_until
from cmdbuf.replay.submission import CommandEvents, Submission, pending_of
from cmdbuf.validation import natural

_MAX_REPEAT = 2**62


class Change(NamedTuple):
    """New values for some slots, and new commands for the nodes at some indices."""

    values: Values
    commands: Mapping[int, Command]
    counts: list[int]  # of those nodes' earlier changes, which count against merging them


class Executable:
    """An executable applies updates to a finalized recording, and enqueues it.

    It is not thread-safe: the recorder's lock guards it.
    """

    def __init__(self, recorder: Recorder, player: Player, optimize: bool) -> None:
        self.player = player
        self._recorder = recorder
        self._graph = graph = recorder.settled_graph()
        self._queue_set = QueueSet(recorder.queues)
        self._substitute_set: QueueSet | None = None
        self._indexed: Bindings | None = None
        self._swap: Swap | None = None  # the latest change, if it was one
        self._incomplete: set[int] = set()  # launches with an argument still to be set
        self._series_ends: dict[int, int] = {}
        # Submissions hold this list. An update puts what it replaces there, and then the next
        # such list, so an operand lives exactly as long as a submission that may use it.
        self._replaced: list[object] = [graph]
        self.runner = Runner(graph, recorder.queues, player, optimize)
        self.merging = self.runner.merging
        self._is_busy = False
        self._note(range(len(graph.nodes)))

    def update(self, changes: Iterable[tuple[Any, Any]]) -> Change:
        """Apply pairs of a sync point and the keywords of CommandBuffer.update, all or none.

        Return the change that undoes this.
        """
        nodes, updated = self._graph.nodes, dict[int, Command]()
        for point, keywords in changes:
            index = self._recorder.sync_points.index(point, Code.INVALID_MUTABLE_COMMAND_KHR)
            device = self._recorder.queues[nodes[index].queue].device
            command = updated.get(index, nodes[index].command)
            updated[index] = updates.updated(command, keywords, device, self.player.executions)
        values, commands = dict[Slot[Any], Any](), {}
        for index, new in updated.items():
            old = nodes[index].command
            if (bound := updates.only_new_values(old, new)) is not None:
                values |= bound
            elif self.merging.changes[index]:  # a second change is likely not the last
                commands[index] = updates.with_value_slots(old, new)
            else:
                commands[index] = new
        undo = Change(
            {slot: slot.value for slot in values},
            {index: nodes[index].command for index in commands},
            [self.merging.changes[index] for index in commands],
        )
        self._apply(Change(values, commands, []))
        return undo

    def undo(self, change: Change) -> None:
        """Take back the latest update, given what that returned."""
        self._apply(change)
        for index, count in zip(change.commands, change.counts, strict=True):
            self.merging.changes[index] = count

    def _apply(self, change: Change) -> None:
        def apply() -> None:
            if change.commands:
                self._indexed = None
                self._replace(change.commands)
            for slot, value in change.values.items():
                if type(value) is int and self._indexed:
                    forget_uses(self._indexed)
                slot.bind(value)

        self._change(apply, change.values, change.commands)

    def rebind(self, old: Any, new: Any) -> None:
        """Make all later submissions use the memory `new` wherever they used `old`."""
        if self._swap is not None and not self._is_busy and self._swap.repeat(old, new):
            return
        bindings = self._bindings()
        values = rebound(bindings, old, new, self._queue_set.queues[0].device)
        swap = Swap.of(bindings, old, new, values)
        self.bind(values)
        self._swap = swap

    def bind(self, values: Values) -> None:
        """Give slots new values for all later submissions, all or none."""

        def apply() -> None:
            self._retire([slot.value for slot in values])
            if changed := self._bindings().bind(values):
                self._replace({index: self._graph.nodes[index].command for index in changed})

        self._change(apply, values, ())

    def _change(self, apply: Callable[[], None], slots: Values, indices: Iterable[int]) -> None:
        """Apply a change to these slots and nodes, and undo it if Ctrl-C stops it halfway.

        The slots and nodes are then put back, and all that derives from them is made anew.
        """
        if self._is_busy:
            raise _reentered()
        nodes = self._graph.nodes
        old_values, old_nodes = [(s, s.value) for s in slots], [(i, nodes[i]) for i in indices]
        self._swap, self._is_busy = None, True
        try:
            apply()
        except Error:
            raise  # it was refused before anything changed
        except BaseException:
            for slot, value in old_values:
                slot.bind(value)
            for index, node in old_nodes:
                nodes[index] = node
            self._indexed = None
            self.merging.forget()
            self._note(indices)
            raise
        finally:
            self._is_busy = False

    def enqueue(
        self, queue: Any, wait_for: Any, repeat: Any, events: bool, until: Any = None
    ) -> Submission:
        """Check the arguments of CommandBuffer.enqueue, and submit."""
        queue_set = self._queue_set if queue is None else self._queue_set_for(queue)
        if type(repeat) is not int or not 0 < repeat < _MAX_REPEAT:
            repeat = natural(repeat, "repeat", least=1)
            if repeat >= _MAX_REPEAT:
                raise Error(Code.INVALID_VALUE, f"repeat must be below 2**62, not {repeat}")
        if events and repeat != 1:
            raise Error(Code.INVALID_VALUE, f"events=True needs repeat=1, not {repeat}")
        if self._series_ends:
            self.check_series(repeat)
        gates = () if wait_for is None else gates_of(wait_for, queue_set)
        stream = None if until is None else self._stream_for(until, queue_set, gates, events)
        by_node: list[Any] | None = [] if events else None
        if self._is_busy:
            raise _reentered()
        self._is_busy = True
        try:
            submission = self.runner.submit(
                queue_set, gates, repeat, self._replaced, by_node, stream
            )
        finally:
            self._is_busy = False
        pending_of(submission).executions = repeat if stream is None else stream
        if by_node is not None:
            optimized = self.merging.optimized
            graph = optimized.graph if optimized else self._graph
            node_of = optimized.node_of if optimized else range(len(by_node))
            as_run, sync_points = (
                Graph(list(graph.nodes), graph.in_order),
                self._recorder.sync_points,
            )
            pending_of(submission).command_events = CommandEvents(
                as_run, by_node, node_of, sync_points
            )
        if warning := self.merging.warning:
            self.merging.warning = None
            warnings.warn(warning, RuntimeWarning, stacklevel=4)
        return submission

    def _stream_for(
        self, until: Any, queue_set: QueueSet, gates: Sequence[cl.Event], events: bool
    ) -> ArgumentStream:
        """Make the stream for `enqueue(until=)`, unless waiting for its flag would deadlock."""
        stream = stream_until(until, queue_set.queues[0].device)
        # The next enqueue has to know where each Series stands, and the caller needs the events.
        stream.may_defer = queue_set.can_defer and not self._series_ends and not events
        if not stream.may_defer and any(map(is_unset_user_event, gates)):
            raise Error(
                Code.INVALID_OPERATION,
                "enqueue(until=) has to wait for the device here, so wait_for cannot have an unset "
                "user event. That is so with a Series, with events=True, and on some drivers. Set "
                "the event first",
            )
        return stream

    def _queue_set_for(self, given: Any) -> QueueSet:
        queues = substitutes(given, self._queue_set.queues)
        if self._substitute_set is None or self._substitute_set.queues != queues:
            self._substitute_set = QueueSet(queues)
        return self._substitute_set

    def _bindings(self) -> Bindings:
        if self._indexed is None:
            self._indexed = Bindings(self._graph, self._queue_set.queues)
        return self._indexed

    def _retire(self, operands: object) -> None:
        """Keep replaced operands alive for as long as an earlier submission may use them."""
        successor: list[object] = [self._graph]
        self._replaced += operands, successor
        self._replaced = successor

    def _replace(self, commands: Mapping[int, Command]) -> None:
        nodes = self._graph.nodes
        self.merging.replace(commands, self.player.executions)
        self._retire([nodes[index] for index in commands])
        for index, command in commands.items():
            nodes[index] = attrs.evolve(nodes[index], command=command)
        self._note(commands)

    def _note(self, indices: Iterable[int]) -> None:
        """Note which of these commands have an unset argument or a Series, and set the state."""
        for index in indices:
            command = self._graph.nodes[index].command
            if type(command) is Launch:
                (self._incomplete.discard if command.is_complete else self._incomplete.add)(index)
            self._series_ends.pop(index, None)
            if ends := [each.origin + len(each.values) for each in command.series()]:
                self._series_ends[index] = min(ends)
        self._recorder.state = State.FINALIZED if self._incomplete else State.EXECUTABLE

    def check_series(self, repeat: int) -> None:
        """Raise an error unless every Series has values for `repeat` more executions."""
        if not self._series_ends:
            return
        index = min(self._series_ends, key=self._series_ends.__getitem__)
        left = self._series_ends[index] - self.player.executions
        if repeat > left:
            raise Error(
                Code.INVALID_OPERATION,
                f"{repeat} more execution(s) were asked for, but a Series of "
                f"{self._graph.nodes[index].describe(index)} has {left} value(s) left. "
                "Nothing was enqueued. Give it a new Series with update()",
            )


def _reentered() -> Error:
    return Error(
        Code.INVALID_OPERATION,
        "a signal handler cannot enqueue or change a command buffer while it interrupts a call on "
        "that buffer. Set a flag in the handler, and act on it afterwards",
    )
