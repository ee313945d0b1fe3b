"""The player: runs a table on queues, and turns what the C loop did into a Submission."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import driver
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay import _loop
from cmdbuf.replay.flight import Flight, Ledger, add, is_unset_user_event
from cmdbuf.replay.rows import words
from cmdbuf.replay.submission import Submission, flight_of
from cmdbuf.replay.table import Schedule, Table
from cmdbuf.validation import listed

_loop.bind(driver.address_of)
_MAY_FLUSH, _HOLD_UNTIL_BEGUN, _KEEP_EVENTS = 1, 2, 4
_adopt = cl.Event.from_int_ptr


class _HeldEvents:
    __slots__ = ("packed",)

    def __init__(self, packed: bytes) -> None:
        self.packed = packed

    def __del__(self, release: Any = _loop.release_events) -> None:
        release(self.packed)


class _Locks:
    def __init__(self, locks: Sequence[Any]) -> None:
        self._locks = locks

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for lock in self._locks:
                stack.enter_context(lock)
            stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        for lock in self._locks:
            lock.release()


class Route:
    """What the loop needs to know about the queues that a submission runs on."""

    def __init__(self, queues: tuple[Queue, ...]) -> None:
        self.queues = queues
        self.in_order = tuple(queue.in_order for queue in queues)
        self.encoded = b"".join(queue.encoded for queue in queues)
        self.quirks = quirks = queues[0].device.quirks
        self.flags = 0 if quirks.flush_blocks else _MAY_FLUSH
        self.flags |= _HOLD_UNTIL_BEGUN if quirks.needs_gated_events_held else 0
        locks = [queue.lock for queue in sorted(set(queues), key=id)]
        self.lock: Any = locks[0] if len(locks) == 1 else _Locks(locks)
        # The submission is one command to these too, though it starts and ends on the first.
        self.other_in_order = [queue.cl for queue in queues[1:] if queue.in_order]

    def mark(self, queue: cl.CommandQueue, wait_for: list[cl.Event] | None = None) -> cl.Event:
        event = cl.enqueue_marker(queue, wait_for)
        if self.flags & _MAY_FLUSH:
            queue.flush()
        return event


def gates_of(wait_for: Any, route: Route) -> list[cl.Event]:
    """The events of a wait list, checked."""
    gates = []
    for each in listed(wait_for, "wait_for", Code.INVALID_EVENT_WAIT_LIST):
        if isinstance(each, Submission):
            if flight_of(each).has_ended():
                each.wait()
            gates += [each.event, *filter(is_unset_user_event, flight_of(each).gates)]
        elif isinstance(each, cl.Event):
            gates.append(each)
        else:
            raise Error(
                Code.INVALID_EVENT_WAIT_LIST, f"wait_for takes events or submissions, not {each!r}"
            )
    for gate in gates:
        route.queues[0].device.require_context(gate.context.int_ptr, "an event in wait_for")
        if (status := gate.command_execution_status) < 0:
            raise Error(
                Code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
                f"an event in wait_for has failed with status {status}, so nothing was enqueued",
            )
    return gates


class Player:
    """One buffer's replays. Not thread-safe: the buffer's lock guards it."""

    def __init__(
        self, ledger: Ledger, preceding: list[cl.Event], *, simultaneous_use: bool
    ) -> None:
        self._preceding = preceding
        self.executions = 0
        self.ledger = ledger
        self._scratch = bytearray()
        self._simultaneous_use = simultaneous_use
        self._latest: cl.Event | None = None
        self._ordered_route: Route | None = None  # where the queue itself waits for the latest

    def play(
        self,
        table: Table,
        route: Route,
        gates: Sequence[cl.Event],
        repeat: int,
        kept: object,
        events: list[Any] | None,
    ) -> Submission:
        """Enqueue `repeat` executions. A list of `events` is given one for each node."""
        schedule = table.schedules[route.in_order, events is not None]
        with route.lock:
            waits: Sequence[cl.Event] = ()
            guard_count = 0
            if gates or route is not self._ordered_route:
                waits, guard_count = self._wait_list(route, gates)
            code, failed_step, self.executions, head, tail, held, interruption = _loop.run(
                table.rows,
                schedule.steps,
                schedule.waits,
                table.kernel_handles,
                route.encoded,
                words(*[event.int_ptr for event in waits]) if waits else b"",
                guard_count,
                self.executions,
                table.batch,
                repeat,
                route.flags if events is None else route.flags | _KEEP_EVENTS,
                route.quirks.begun_status,
                self._scratch,
            )
            first = _adopt(head, False) if head else None
            keep = [kept, table, waits, first, held and _HeldEvents(held)]
            if code:
                self._abandon(route, gates, keep)
                raise _refusal(code, table, schedule.nodes()[failed_step])
            last = self._latest = _adopt(tail, False) if tail else first
            for queue in route.other_in_order:
                keep.append(route.mark(queue, [last]))
            flight = Flight(first, last, route.queues, gates, self.ledger, keep)
            add(flight, submission := Submission(flight))
        if interruption is not None:
            raise interruption
        if events is not None:
            events += _events_by_node(schedule, held)
        return submission

    def _wait_list(self, route: Route, gates: Sequence[cl.Event]) -> tuple[list[cl.Event], int]:
        """All that the first command waits for, and how many of those the others list too."""
        guards = []
        if route.quirks.needs_gate_on_every_command:
            guards = list(filter(is_unset_user_event, gates))
        waits = [*guards, *(gate for gate in gates if gate not in guards)]
        latest = None if self._simultaneous_use or route is self._ordered_route else self._latest
        earlier = self._preceding if latest is None else [latest]
        waits += [event for event in earlier if event.command_execution_status > 0]
        self._ordered_route = route if route.in_order == (True,) else None
        return [*waits, *map(route.mark, route.other_in_order)], len(guards)

    def _abandon(self, route: Route, gates: Sequence[cl.Event], kept: object) -> None:
        """Keep the operands for as long as the commands that did go out may use them."""
        for queue in route.queues:
            end = route.mark(queue.cl)
            flight = Flight(end, end, (queue,), gates, self.ledger, kept)
            add(flight, Submission(flight))


def _refusal(code: int, table: Table, node: int | None) -> Error:
    command = "a join between commands" if node is None else table.describe(node)
    return Error(code, f"the driver refused {command}. The commands before it were enqueued")


def _events_by_node(schedule: Schedule, held: bytes) -> list[cl.Event]:
    nodes = schedule.nodes()
    by_step = zip(nodes, memoryview(held).cast("P")[-len(nodes) :], strict=True)
    return [_adopt(event, True) for node, event in by_step if node is not None]
