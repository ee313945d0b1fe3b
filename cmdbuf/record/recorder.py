"""Define the recorder, through which every front end adds commands to a buffer."""

import threading
import weakref
from collections.abc import Collection, Iterable
from enum import IntEnum
from typing import Any, Protocol

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.command import Command
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.sourceline import user_line
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold
from cmdbuf.opencl.memory import Storage
from cmdbuf.opencl.queues import Queue
from cmdbuf.record.capacity import Budget, Shortfall
from cmdbuf.record.points import SyncPoint, SyncPointFactory
from cmdbuf.record.temporaries import Temporaries
from cmdbuf.validation import shown

WaitFor = Iterable[SyncPoint] | None


class State(IntEnum):
    """List the values of `CommandBuffer.state`."""

    RECORDING = 0
    EXECUTABLE = 1
    FINALIZED = 2  # but a kernel argument is still unset
    FAILED = 3  # it overflowed
    RELEASED = 4


_EXPLANATIONS = {
    State.RECORDING: "is still recording. Call finalize() first",
    State.EXECUTABLE: "is finalized. Record further commands in a new one",
    State.FINALIZED: "is finalized, and has kernel arguments that update() has yet to set",
    State.FAILED: "failed to finalize, and can only be released",
    State.RELEASED: "has been released",
}


class EnqueueHooks(Protocol):
    """Let a front end act before and after each enqueue of its buffer."""

    def before(self, queue: Any, wait_for: Any) -> Any:
        """Return the wait list to use, or raise to refuse the enqueue."""

    def after(self, submission: Any, *, is_moved: bool, may_overlap: bool) -> bool:
        """Note a submission, and return whether enqueue is to wait for it."""

    def note_update(self, changes: Iterable[tuple[Any, Any]]) -> None:
        """Note the sync points and changes of a successful update()."""

    def note_rebind(self, old: Any, new: Any) -> None:
        """Note the arguments of a successful rebind()."""

    def array_events(self) -> list[cl.Event]:
        """Return the events of other work on the arrays that the commands use."""

    def stale_arguments(self) -> Collection[tuple[int, int]]:
        """Return the sync point's id and the number of each scalar that awaits an update."""

    def copied_to(
        self, other: "EnqueueHooks | None", queues: tuple[Queue, ...], shift: int
    ) -> "EnqueueHooks":
        """Return the hooks for a buffer that has taken in our commands, from index `shift` on.

        `other` is the hooks that it had until now, if any.
        """


@attrs.define
class _Overflow:
    shortfall: Shortfall
    first_command: str
    commands: int = 0  # asked for beyond what was stored
    bytes: int = 0


class Recorder:
    """Hold one buffer's graph, slots and state, and give out its sync points.

    An overflow of capacity is remembered, and raised at finalize.
    """

    def __init__(self, queues: tuple[Queue, ...], budget: Budget, *, mutable: bool) -> None:
        self.queues, self.budget, self.mutable = queues, budget, mutable
        self.state = State.RECORDING
        self.lock = threading.RLock()  # guards the whole buffer
        self.sync_points = SyncPointFactory()
        self.preceding: list[cl.Event] = []  # the work that a capture ran, which replays follow
        self.varying: dict[SyncPoint, tuple[int, ...]] = {}
        self.temporaries = Temporaries(queues[0].device)
        self._start_empty()

    def _start_empty(self) -> None:
        self.graph = Graph([], tuple(queue.in_order for queue in self.queues))
        self.temporaries.clear()
        self.overflow: _Overflow | None = None
        self.enqueue_hooks: EnqueueHooks | None = None
        self._slots: weakref.WeakValueDictionary[int, Slot[Any]] = weakref.WeakValueDictionary()

    def wrong_state(self, action: str) -> Error:
        """Return the error for an action that the present state does not allow."""
        released = self.state is State.RELEASED
        code = Code.INVALID_COMMAND_BUFFER_KHR if released else Code.INVALID_OPERATION
        return Error(code, f"cannot {action}: the command buffer {_EXPLANATIONS[self.state]}")

    def require(self, action: str, *states: State) -> None:
        """Raise that `action` is not allowed, unless the buffer is in one of these states."""
        if self.state not in states:
            raise self.wrong_state(action)

    def queue_index(self, queue: Any) -> int:
        """Return the index of a record call's `queue=`.

        Every record call asks this first, so it also raises if the buffer is not recording.
        """
        if self.state:
            raise self.wrong_state("record")
        if queue is None and len(self.queues) == 1:
            return 0
        for index, own in enumerate(self.queues):
            if isinstance(queue, cl.CommandQueue) and own.cl == queue:
                return index
        raise Error(
            Code.INVALID_COMMAND_QUEUE,
            f"queue= must be one of the buffer's {len(self.queues)} queue(s), not {shown(queue)}",
        )

    def device(self, queue: Any) -> Device:
        return self.queues[self.queue_index(queue)].device

    def slot_of(self, owner: Any) -> Slot[Any]:
        """Return the one slot that stands for a PyOpenCL memory object in this recording."""
        if temporary := self.temporaries.find(owner):
            return temporary.slot
        return self.slot_holding(hold(owner, self.queues[0].device))

    def slot_holding(self, storage: Storage) -> Slot[Any]:
        """Return the one slot for memory that is held already."""
        slot = self._slots.get(id(storage))
        if slot is None:
            slot = self._slots[id(storage)] = Slot(storage)
            whole = self.temporaries.behind(storage)
            if whole and self.temporaries.pin(whole) and whole.slot.value is not storage:
                storage.hold.kept_alive.append(whole.slot.value)
        return slot

    def node(self, command: Command, queue: int, wait_for: WaitFor, label: Any) -> Node:
        """Return a node for a command, with its wait list checked and the user's source line."""
        if label is not None and not isinstance(label, str):
            raise Error(Code.INVALID_VALUE, f"a label is text, not {shown(label)}")
        return Node(command, queue, self.sync_points.indices(wait_for), label, user_line())

    def add(
        self, command: Command, queue: Any = None, wait_for: WaitFor = None, label: Any = None
    ) -> SyncPoint:
        """Check a command and store it. If this raises, nothing was recorded."""
        index = self.queue_index(queue)
        command.check(self.queues[index].device)
        return self.store((self.node(command, index, wait_for, label),))

    def store(self, nodes: Iterable[Node]) -> SyncPoint:
        """Keep the nodes if there is room, and return the last one's sync point either way."""
        with self.lock:
            self.require("record", State.RECORDING)
            for node in nodes:
                cost = node.command.cost
                if self.overflow is None and (shortfall := self.budget.spend(1, cost)):
                    self.overflow = _Overflow(shortfall, node.describe(self.sync_points.count))
                self.sync_points.count += 1  # no call comes between, where Ctrl-C could land
                if self.overflow is None:
                    self.graph.nodes.append(node)
                else:
                    self.overflow.commands += 1
                    self.overflow.bytes += cost
            return SyncPoint(self.sync_points, self.sync_points.count)

    def raise_overflow(self) -> None:
        """Raise CapacityError if some command did not fit."""
        if over := self.overflow:
            detail = f"The first one over is {over.first_command}. No part of this buffer can run."
            raise over.shortfall.error(over.commands, over.bytes, detail)

    def settled_graph(self) -> Graph:
        """Return the graph, once every temporary has been given memory that lasts."""
        with self.lock:
            self.temporaries.settle(self.graph)
            return self.graph

    def release(self) -> None:
        """Drop the graph, and give its capacity back to the pool."""
        self.state = State.RELEASED
        self._start_empty()
        self.budget.close()
