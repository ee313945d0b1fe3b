"""The player: runs a table on queues, and turns what the C loop did into a Submission."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import driver
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay import _loop
from cmdbuf.replay.pending import Ledger, PendingSubmission, add, in_flight, status_of
from cmdbuf.replay.rows import words
from cmdbuf.replay.stream import ArgumentStream
from cmdbuf.replay.submission import Submission, pending_of
from cmdbuf.replay.table import Schedule, Table
from cmdbuf.validation import listed, shown

_loop.bind(driver.address_of)
BACKLOG: int = _loop.BACKLOG  # commands that may be queued before the device has begun
_MAY_FLUSH, _HOLD_UNTIL_BEGUN, _KEEP_EVENTS, _MAY_STALL, _MAY_BLOCK = 1, 2, 4, 8, 16
NO_FIRST_EVENT, NO_LAST_EVENT = 32, 64
_adopt = cl.Event.from_int_ptr


class _HeldEvents(driver.Finalized):
    __slots__ = ()

    def __init__(self, packed: bytes) -> None:
        self.__del__ = partial(_loop.release_events, packed)


class Route:
    """What the loop needs to know about the queues that a submission runs on."""

    def __init__(self, queues: tuple[Queue, ...], *, is_private: bool = False) -> None:
        """Nothing can hold back work on private queues."""
        self.queues = queues
        self.in_order = tuple(queue.in_order for queue in queues)
        self.encoded = b"".join(queue.encoded for queue in queues)
        self.quirks = quirks = queues[0].device.quirks
        self.can_defer = not quirks.flush_blocks
        patience = _MAY_BLOCK if is_private else _MAY_STALL
        self.flags = _MAY_FLUSH | patience if self.can_defer else 0
        self.flags |= _HOLD_UNTIL_BEGUN if quirks.needs_gated_events_held else 0
        self.locks = [queue.lock for queue in sorted(set(queues), key=id)]
        # The submission is one command to these too, though it starts and ends on the first.
        self.other_in_order = [queue.cl for queue in queues[1:] if queue.in_order]

    def mark(self, queue: cl.CommandQueue, wait_for: list[cl.Event] | None = None) -> cl.Event:
        event = cl.enqueue_marker(queue, wait_for)
        self.flush(queue)
        return event

    def flush(self, queue: cl.CommandQueue) -> None:
        if self.flags & _MAY_FLUSH:
            queue.flush()
            self.let_finish_wait(queue.int_ptr)

    def flush_queue_of(self, event: cl.Event) -> None:
        if (queue := event.command_queue) is not None:
            queue.flush()
            handle = queue.int_ptr
            del queue  # ahead of the marker, since to release a wrapper flushes again
            self.let_finish_wait(handle)

    def let_finish_wait(self, handle: int) -> None:
        """Our flush must not make the user's `queue.finish()` return early."""
        is_needed = self.quirks.finish_needs_unflushed_work
        if is_needed and (code := driver.enqueue_marker(handle, 0, None, None)):
            raise Error(code, "the driver refused a marker")


def gates_of(wait_for: Any, route: Route) -> list[cl.Event]:
    """The events of a wait list, checked, and on their way."""
    gates = []
    for each in listed(wait_for, "wait_for", Code.INVALID_EVENT_WAIT_LIST):
        if isinstance(each, Submission):
            gates += _standing_for(each, route)
        elif isinstance(each, cl.Event):
            gates.append(each)
        else:
            raise Error(
                Code.INVALID_EVENT_WAIT_LIST,
                f"wait_for takes events or submissions, not {shown(each)}",
            )
    for gate in gates:
        route.queues[0].device.require_context(gate.context.int_ptr, "an event in wait_for")
        if (status := status_of(gate, route.quirks)) < 0:
            raise Error(
                Code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
                f"an event in wait_for has failed with status {status}, so nothing was enqueued",
            )
        if status and route.quirks.needs_every_queue_flushed:
            route.flush_queue_of(gate)
    return gates


def _standing_for(submission: Submission, route: Route) -> list[cl.Event]:
    """Its gates too, since not every driver passes a failure on."""
    pending = pending_of(submission)
    if pending.has_ended():
        submission.wait()
    inherited = [gate for gate in pending.gates if status_of(gate, route.quirks)]
    if inherited and route.quirks.crashes_on_two_failed_waits and route.in_order == (True,):
        route.queues[0].device.require_context(submission.context.int_ptr, "a submission")
        route.mark(route.queues[0].cl, [submission.event])
        return inherited
    return [submission.event, *inherited]


class Player:
    """One buffer's replays. Not thread-safe: the buffer's lock guards it."""

    def __init__(
        self, ledger: Ledger, preceding: list[cl.Event], *, simultaneous_use: bool
    ) -> None:
        self._preceding = preceding
        self._counter = ctypes.c_uint64()  # the loop's own, so that Ctrl-C cannot lose a count
        self._counter_address = ctypes.addressof(self._counter)
        self.ledger = ledger
        self.simultaneous_use = simultaneous_use
        self._latest: cl.Event | None = None
        self._ordered_route: Route | None = None  # where the queue itself waits for the latest

    @property
    def executions(self) -> int:
        return self._counter.value

    @executions.setter
    def executions(self, count: int) -> None:
        self._counter.value = count

    def play(
        self,
        table: Table,
        route: Route,
        gates: Sequence[cl.Event],
        repeat: int,
        kept: object,
        events: list[Any] | None,
        before: PendingSubmission | None = None,
        *,
        is_counted: bool = True,
        stream: ArgumentStream | None = None,
    ) -> Submission:
        """Enqueue `repeat` executions, or fewer if the device is held up. Hold the route's locks.

        A list of `events` is given one for each node. `before` is the submission's earlier part.
        """
        waits: Sequence[cl.Event] = ()
        guard_count, keep = 0, [kept, table, before and before.kept]
        try:
            if gates or route is not self._ordered_route:
                waits, guard_count = self._wait_list(route, gates, before)
                keep.append(waits)
            first, last, held, interruption = self.enqueue(
                table,
                route,
                words(*[event.int_ptr for event in waits]) if waits else b"",
                route.flags if events is None else route.flags | _KEEP_EVENTS,
                repeat,
                guard_count,
                stream,
                is_counted,
                keep,
            )
            self._latest = last
            for queue in route.other_in_order:
                keep.append(route.mark(queue, [last]))
            for each in route.queues if route.quirks.finish_needs_unflushed_work else ():
                route.let_finish_wait(each.handle)
            start = before.first if before else first
            pending = PendingSubmission(start, last, route.queues, gates, self.ledger, keep)
            add(pending, submission := Submission(pending))
        except BaseException:
            self._abandon(route, gates, keep)
            raise
        if before:
            in_flight.pop(before, None)
        if interruption is not None:
            raise interruption
        if events is not None:
            events += _events_by_node(table.schedules[route.in_order, True], held)
        return submission

    def enqueue(
        self,
        table: Table,
        route: Route,
        waits: bytes,
        flags: int,
        repeat: int = 1,
        guard_count: int = 0,
        stream: ArgumentStream | None = None,
        is_counted: bool = True,
        keep: list[Any] | None = None,
    ) -> tuple[Any, Any, bytes, BaseException | None]:
        """Hand a table to the driver. Every submission, full or direct, comes through here.

        Return the first event, the last, the handles of those that the C loop has held, and what a
        signal handler raised. The events that must outlive the call are added to `keep`, even if
        the driver refuses a command. _loop.pyi describes the other arguments.
        """
        schedule = table.schedules[route.in_order, flags & _KEEP_EVENTS != 0]
        code, failed_step, head, tail, held, interruption = _loop.run(
            table.rows,
            schedule.steps,
            schedule.waits,
            table.kernel_handles,
            route.encoded,
            waits,
            guard_count,
            self._counter_address if is_counted else 0,
            0 if stream is None else ctypes.addressof(stream),
            table.batch,
            repeat,
            table.commands,
            flags,
            route.quirks.begun_status,
            table.workspace,
        )
        first = _adopt(head, False) if head else None
        if keep is not None:
            keep += first, held and _HeldEvents(held)
        if code:
            raise _refusal(code, table, schedule.nodes()[failed_step])
        return first, _adopt(tail, False) if tail else first, held, interruption

    def track(self, event: cl.Event, route: Route) -> PendingSubmission:
        """Make a flight of the latest bare execution, so that others and the exit wait for it."""
        self._latest, self._ordered_route = event, None
        pending = PendingSubmission(event, event, route.queues, (), self.ledger, ())
        add(pending, Submission(pending))
        return pending

    def _wait_list(
        self, route: Route, gates: Sequence[cl.Event], before: PendingSubmission | None
    ) -> tuple[list[cl.Event], int]:
        """All that the first command waits for, and how many of those the others list too."""
        guards = []
        if route.quirks.needs_gate_on_every_command:
            # Any of them may be behind a user event.
            guards = [gate for gate in gates if gate.command_execution_status > 0]
        waits = [*guards, *(gate for gate in gates if gate not in guards)]
        latest = None if self.simultaneous_use or route is self._ordered_route else self._latest
        earlier = self._preceding if latest is None else [latest]
        if before:
            earlier = [] if route.in_order == (True,) else [before.last]
        waits += [event for event in earlier if status_of(event, route.quirks) > 0]
        self._ordered_route = route if route.in_order == (True,) else None
        return [*waits, *map(route.mark, route.other_in_order)], len(guards)

    def _abandon(self, route: Route, gates: Sequence[cl.Event], kept: object) -> None:
        """Keep the operands for as long as the commands that did go out may use them."""
        ends = [route.mark(queue.cl) for queue in route.queues]
        self._latest = end = route.mark(route.queues[0].cl, ends)
        pending = PendingSubmission(end, end, route.queues, gates, self.ledger, kept)
        add(pending, Submission(pending))


def _refusal(code: int, table: Table, node: int | None) -> Error:
    command = "a join between commands" if node is None else table.describe(node)
    return Error(code, f"the driver refused {command}. The commands before it were enqueued")


def _events_by_node(schedule: Schedule, held: bytes) -> list[cl.Event]:
    nodes = schedule.nodes()
    by_step = zip(nodes, memoryview(held).cast("P")[-len(nodes) :], strict=True)
    return [_adopt(event, True) for node, event in by_step if node is not None]
