"""The player runs a table on queues, and turns what the C loop did into a Submission."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import driver
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay import _loop
from cmdbuf.replay.pending import ErrorState, PendingSubmission, add, in_flight, status_of
from cmdbuf.replay.rows import words
from cmdbuf.replay.stream import ArgumentStream
from cmdbuf.replay.submission import Submission, pending_of
from cmdbuf.replay.table import Schedule, Table
from cmdbuf.validation import listed, shown

_loop.bind(driver.address_of)
BACKLOG: int = _loop.BACKLOG  # commands that may be queued before the device has begun
_MAY_FLUSH, _HOLD_UNTIL_BEGUN, _KEEP_EVENTS, _MAY_STOP_EARLY, _MAY_BLOCK = 1, 2, 4, 8, 16
NO_FIRST_EVENT, NO_LAST_EVENT, _DOWNLOADS_BLOCK = 32, 64, 128
_adopt = cl.Event.from_int_ptr


class _HeldEvents(driver.Finalized):
    """References to events, which are released when this object is freed."""

    __slots__ = ()

    def __init__(self, packed: bytes) -> None:
        self.__del__ = partial(_loop.release_events, packed)


class QueueSet:
    """The queues that a submission runs on, with what the C loop needs to know about them."""

    def __init__(self, queues: tuple[Queue, ...], *, is_private: bool = False) -> None:
        """Describe the queues. If they are private, the loop may block until they advance."""
        self.queues = queues
        self.in_order = tuple(queue.in_order for queue in queues)
        self.encoded = b"".join(queue.encoded for queue in queues)
        self.quirks = quirks = queues[0].device.quirks
        self.can_defer = not quirks.flush_blocks
        when_blocked = _MAY_BLOCK if is_private else _MAY_STOP_EARLY
        self.flags = _MAY_FLUSH | when_blocked if self.can_defer else 0
        self.flags |= _HOLD_UNTIL_BEGUN if quirks.needs_gated_events_held else 0
        self.locks = [queue.lock for queue in sorted(set(queues), key=id)]
        # The submission is one command to these too, though it starts and ends on the first.
        self.other_in_order = [queue.cl for queue in queues[1:] if queue.in_order]

    def mark(self, queue: cl.CommandQueue, wait_for: list[cl.Event] | None = None) -> cl.Event:
        """Enqueue a marker, flush it, and return its event."""
        event = cl.enqueue_marker(queue, wait_for)
        self.flush(queue)
        return event

    def flush(self, queue: cl.CommandQueue) -> None:
        """Flush a queue, unless a flush may block on this driver."""
        if self.flags & _MAY_FLUSH:
            queue.flush()
            self.let_finish_wait(queue.int_ptr)

    def flush_queue_of(self, event: cl.Event) -> None:
        """Flush the queue of an event's command, if it has one."""
        if (queue := event.command_queue) is not None:
            queue.flush()
            handle = queue.int_ptr
            del queue  # ahead of the marker, since to release a wrapper flushes again
            self.let_finish_wait(handle)

    def let_finish_wait(self, handle: int) -> None:
        """Enqueue a marker if our flush would make the user's `queue.finish()` return early."""
        is_needed = self.quirks.finish_needs_unflushed_work
        if is_needed and (code := driver.enqueue_marker(handle, 0, None, None)):
            raise Error(code, "the driver refused a marker")


def listed_events(wait_for: Any) -> list[Any]:
    """Return the items of a `wait_for` argument, unchecked. None has none."""
    return [] if wait_for is None else listed(wait_for, "wait_for", Code.INVALID_EVENT_WAIT_LIST)


def gates_of(wait_for: Any, queue_set: QueueSet) -> list[cl.Event]:
    """Check a `wait_for` argument and return its events, flushed if the driver needs that."""
    gates = []
    for each in listed_events(wait_for):
        if isinstance(each, Submission):
            gates += _standing_for(each, queue_set)
        elif isinstance(each, cl.Event):
            gates.append(each)
        else:
            raise Error(
                Code.INVALID_EVENT_WAIT_LIST,
                f"wait_for takes events or submissions, not {shown(each)}",
            )
    for gate in gates:
        queue_set.queues[0].device.require_context(gate.context.int_ptr, "an event in wait_for")
        if (status := status_of(gate, queue_set.quirks)) < 0:
            raise Error(
                Code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
                f"an event in wait_for has failed with status {status}, so nothing was enqueued",
            )
        if status and queue_set.quirks.needs_every_queue_flushed:
            queue_set.flush_queue_of(gate)
    return gates


def _standing_for(submission: Submission, queue_set: QueueSet) -> list[cl.Event]:
    """Return the events to wait for in the place of a submission.

    They include its own unfinished gates, since not every driver passes a failure on.
    """
    pending = pending_of(submission)
    if pending.has_ended():
        submission.wait()
    inherited = [gate for gate in pending.gates if status_of(gate, queue_set.quirks)]
    if inherited and queue_set.quirks.crashes_on_two_failed_waits and queue_set.in_order == (True,):
        queue_set.queues[0].device.require_context(submission.context.int_ptr, "a submission")
        queue_set.mark(queue_set.queues[0].cl, [submission.event])
        return inherited
    return [submission.event, *inherited]


class Player:
    """A player enqueues one buffer's tables, counts its executions and keeps them in order.

    It is not thread-safe: the buffer's lock guards it.
    """

    def __init__(
        self, error_state: ErrorState, preceding: list[cl.Event], *, simultaneous_use: bool
    ) -> None:
        self._preceding = preceding
        self._counter = ctypes.c_uint64()  # the loop's own, so that Ctrl-C cannot lose a count
        self._counter_address = ctypes.addressof(self._counter)
        self.error_state = error_state
        self.simultaneous_use = simultaneous_use
        self.downloads_block = False
        self._latest: cl.Event | None = None
        self._ordered_set: QueueSet | None = None  # where the queue itself waits for the latest

    @property
    def executions(self) -> int:
        return self._counter.value

    @executions.setter
    def executions(self, count: int) -> None:
        self._counter.value = count

    def play(
        self,
        table: Table,
        queue_set: QueueSet,
        gates: Sequence[cl.Event],
        repeat: int,
        kept: object,
        events: list[Any] | None,
        before: PendingSubmission | None = None,
        *,
        is_counted: bool = True,
        stream: ArgumentStream | None = None,
    ) -> Submission:
        """Enqueue `repeat` executions as a Submission, or fewer if the device is held up.

        The caller holds the queues' locks. `kept` stays alive until the work has ended. A list of
        `events` is given one for each node. `before` is the submission's earlier part.
        """
        waits: Sequence[cl.Event] = ()
        shared_gate_count, keep = 0, [kept, table, before and before.kept]
        try:
            if gates or queue_set is not self._ordered_set:
                waits, shared_gate_count = self._wait_list(queue_set, gates, before)
                keep.append(waits)
            first, last, held, interruption = self.enqueue(
                table,
                queue_set,
                words(*[event.int_ptr for event in waits]) if waits else b"",
                queue_set.flags if events is None else queue_set.flags | _KEEP_EVENTS,
                repeat,
                shared_gate_count,
                stream,
                is_counted,
                keep,
            )
            self._latest = last
            for queue in queue_set.other_in_order:
                keep.append(queue_set.mark(queue, [last]))
            for each in queue_set.queues if queue_set.quirks.finish_needs_unflushed_work else ():
                queue_set.let_finish_wait(each.handle)
            start = before.first if before else first
            pending = PendingSubmission(
                start, last, queue_set.queues, gates, self.error_state, keep
            )
            add(pending, submission := Submission(pending))
        except BaseException:
            self._abandon(queue_set, gates, keep)
            raise
        if before:
            in_flight.pop(before, None)
        if interruption is not None:
            raise interruption
        if events is not None:
            events += _events_by_node(table.schedules[queue_set.in_order, True], held)
        return submission

    def enqueue(
        self,
        table: Table,
        queue_set: QueueSet,
        waits: bytes,
        flags: int,
        repeat: int = 1,
        shared_gate_count: int = 0,
        stream: ArgumentStream | None = None,
        is_counted: bool = True,
        keep: list[Any] | None = None,
    ) -> tuple[Any, Any, bytes, BaseException | None]:
        """Hand a table to the driver. Every submission, full or direct, comes through here.

        Return the first event, the last, the handles of those that the C loop has held, and what a
        signal handler raised. The events that must outlive the call are added to `keep`, even if
        the driver refuses a command. _loop.pyi describes the other arguments.
        """
        schedule = table.schedules[queue_set.in_order, flags & _KEEP_EVENTS != 0]
        code, failed_entry, head, tail, held, interruption = _loop.run(
            table.rows,
            schedule.entries,
            schedule.waits,
            table.kernel_handles,
            queue_set.encoded,
            waits,
            shared_gate_count,
            self._counter_address if is_counted else 0,
            0 if stream is None else ctypes.addressof(stream),
            table.batch,
            repeat,
            table.commands,
            flags | _DOWNLOADS_BLOCK if self.downloads_block else flags,
            queue_set.quirks.begun_status,
            table.workspace,
        )
        first = _adopt(head, False) if head else None
        if keep is not None:
            keep += first, held and _HeldEvents(held)
        if code:
            raise _refusal(code, table, schedule.nodes()[failed_entry])
        return first, _adopt(tail, False) if tail else first, held, interruption

    def enqueue_with_events(self, table: Table, queue_set: QueueSet) -> list[cl.Event]:
        """Enqueue one execution on one in-order queue, with no flush, and return each event."""
        held = self.enqueue(table, queue_set, b"", _KEEP_EVENTS | NO_FIRST_EVENT)[2]
        return [_adopt(each, False) for each in memoryview(held).cast("P")]

    def track(self, event: cl.Event, queue_set: QueueSet) -> PendingSubmission:
        """Register the latest direct execution as pending, so that others wait for it.

        The program's exit waits for it too.
        """
        self._latest, self._ordered_set = event, None
        pending = PendingSubmission(event, event, queue_set.queues, (), self.error_state, ())
        add(pending, Submission(pending))
        return pending

    def _wait_list(
        self, queue_set: QueueSet, gates: Sequence[cl.Event], before: PendingSubmission | None
    ) -> tuple[list[cl.Event], int]:
        """Return the first command's wait list, and how many of those every command lists."""
        shared = []
        if queue_set.quirks.needs_gate_on_every_command:
            # Any of them may be behind a user event.
            shared = [gate for gate in gates if gate.command_execution_status > 0]
        waits = [*shared, *(gate for gate in gates if gate not in shared)]
        latest = None if self.simultaneous_use or queue_set is self._ordered_set else self._latest
        earlier = self._preceding if latest is None else [latest]
        if before:
            earlier = [] if queue_set.in_order == (True,) else [before.last]
        waits += [event for event in earlier if status_of(event, queue_set.quirks) > 0]
        self._ordered_set = queue_set if queue_set.in_order == (True,) else None
        return [*waits, *map(queue_set.mark, queue_set.other_in_order)], len(shared)

    def _abandon(self, queue_set: QueueSet, gates: Sequence[cl.Event], kept: object) -> None:
        """Keep the operands for as long as the commands that did go out may use them."""
        ends = [queue_set.mark(queue.cl) for queue in queue_set.queues]
        self._latest = end = queue_set.mark(queue_set.queues[0].cl, ends)
        pending = PendingSubmission(end, end, queue_set.queues, gates, self.error_state, kept)
        add(pending, Submission(pending))


def _refusal(code: int, table: Table, node: int | None) -> Error:
    command = (
        "a marker that cmdbuf put between the commands" if node is None else table.describe(node)
    )
    return Error(code, f"the driver refused {command}. The commands before it were enqueued")


def _events_by_node(schedule: Schedule, held: bytes) -> list[cl.Event]:
    nodes = schedule.nodes()
    by_entry = zip(nodes, memoryview(held).cast("P")[-len(nodes) :], strict=True)
    return [_adopt(event, True) for node, event in by_entry if node is not None]
