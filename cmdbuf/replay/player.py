"""The player: runs a table on queues, and turns what the C loop did into a Submission."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pyopencl as cl

from cmdbuf import driver
from cmdbuf.commands.base import row
from cmdbuf.errors import Code, Error
from cmdbuf.lanes import Lane
from cmdbuf.replay import _loop, flight
from cmdbuf.replay.submission import Ledger, Submission, is_unset_user_event
from cmdbuf.replay.table import Schedule, Table
from cmdbuf.validation import listed

_loop.bind(driver.address_of)
_MAY_FLUSH, _HOLD_UNTIL_BEGUN, _HOLD_ALL = 1, 2, 4


class _HeldEvents:
    __slots__ = ("packed",)

    def __init__(self, packed: bytes) -> None:
        self.packed = packed

    def __del__(self, release: Any = _loop.release_events) -> None:
        release(self.packed)


class Route:
    """What the loop needs to know about the queues that a submission runs on."""

    def __init__(self, lanes: tuple[Lane, ...]) -> None:
        self.lanes = lanes
        self.in_order = tuple(lane.in_order for lane in lanes)
        self.encoded = b"".join(lane.encoded for lane in lanes)
        self.quirks = quirks = lanes[0].device.quirks
        self.flags = 0 if quirks.flush_blocks else _MAY_FLUSH
        self.flags |= _HOLD_UNTIL_BEGUN if quirks.needs_gated_events_held else 0
        self._locks = [lane.lock for lane in sorted(set(lanes), key=id)]
        # The submission is one command to these too, though it starts and ends on the first.
        self.other_in_order = [lane.queue for lane in lanes[1:] if lane.in_order]

    def locked(self) -> Any:
        if len(self._locks) == 1:
            return self._locks[0]
        with ExitStack() as stack:
            for lock in self._locks:
                stack.enter_context(lock)
            return stack.pop_all()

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
            if each._has_ended():
                each.wait()
            gates += [each.event, *filter(is_unset_user_event, each._gates)]
        elif isinstance(each, cl.Event):
            gates.append(each)
        else:
            raise Error(
                Code.INVALID_EVENT_WAIT_LIST, f"wait_for takes events or submissions, not {each!r}"
            )
    for gate in gates:
        route.lanes[0].device.require_context(gate.context.int_ptr, "an event in wait_for")
        if (status := gate.command_execution_status) < 0:
            raise Error(
                Code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
                f"an event in wait_for has failed with status {status}, so nothing was enqueued",
            )
    return gates


class Player:
    """One buffer's replays. Not thread-safe: the buffer's lock guards it."""

    def __init__(self, ledger: Ledger, *, simultaneous_use: bool) -> None:
        self.executions = 0
        self._ledger = ledger
        self._simultaneous_use = simultaneous_use
        self._latest: tuple[Route, cl.Event] | None = None

    def play(
        self,
        table: Table,
        route: Route,
        gates: list[cl.Event],
        repeat: int,
        batch: int,
        kept: object,
        events: list[Any] | None,
    ) -> Submission:
        """Enqueue `repeat` executions. A list of `events` is given one for each node."""
        schedule = table.schedule(route.in_order, keep_barriers=events is not None)
        guards: Sequence[cl.Event] = ()
        if gates and route.quirks.needs_gate_on_every_command:
            guards = list(filter(is_unset_user_event, gates))
        waits = [*guards, *(gate for gate in gates if gate not in guards)] if gates else []
        if self._latest is not None and not self._simultaneous_use:
            latest_route, latest = self._latest
            is_ordered = latest_route.lanes[0] is route.lanes[0] and route.in_order[0]
            if not is_ordered and latest.command_execution_status > 0:
                waits.append(latest)

        with route.locked():
            waits += map(route.mark, route.other_in_order)
            code, failed_step, self.executions, head, tail, held, interruption = _loop.run(
                table.rows,
                schedule.encoded,
                len(schedule.rows),
                table.kernel_handles,
                route.encoded,
                row(*(event.int_ptr for event in waits)) if waits else b"",
                len(guards),
                self.executions,
                batch,
                repeat,
                route.flags if events is None else route.flags | _HOLD_ALL,
                route.quirks.begun_status,
            )
            first = cl.Event.from_int_ptr(head, False) if head else None
            keep = [kept, table, waits, first, held and _HeldEvents(held)]
            if code:
                self._abandon(route, gates, keep)
                raise _refusal(code, table, schedule.node_of(failed_step))
            last = cl.Event.from_int_ptr(tail, False)
            keep += [route.mark(queue, [last]) for queue in route.other_in_order]
            assert first is not None
            submission = Submission(first, last, route.lanes, gates, self._ledger, keep)
            flight.add(submission)
        self._latest = route, last
        if interruption is not None:
            raise interruption
        if events is not None:
            events += _events_by_node(schedule, first, held)
        return submission

    def _abandon(self, route: Route, gates: list[cl.Event], kept: object) -> None:
        """Keep the operands for as long as the commands that did go out may use them."""
        for lane in route.lanes:
            end = route.mark(lane.queue)
            flight.add(Submission(end, end, (lane,), gates, self._ledger, kept))


def _refusal(code: int, table: Table, node: int | None) -> Error:
    command = "a join between commands" if node is None else table.describe(node)
    return Error(code, f"the driver refused {command}. The commands before it were enqueued")


def _events_by_node(schedule: Schedule, first: cl.Event, held: bytes) -> list[cl.Event]:
    by_step = [first, *map(cl.Event.from_int_ptr, memoryview(held).cast("P"))]
    return [event for step, event in enumerate(by_step) if schedule.node_of(step) is not None]
