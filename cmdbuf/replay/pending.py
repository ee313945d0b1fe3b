"""Pending submissions: how they end, and how what they kept alive is then freed."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl.devices import Quirks
from cmdbuf.opencl.queues import Queue

_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_FEWEST_TO_SWEEP = 32


@attrs.define
class ErrorState:
    """The error state that one buffer's submissions share, so that no failure goes unreported."""

    unreported: Error | None = None


@attrs.define(eq=False)
class PendingSubmission:
    """The commands of one enqueue, and what they keep alive. Users see it as a Submission."""

    first: cl.Event
    last: cl.Event
    queues: tuple[Queue, ...]
    gates: Sequence[cl.Event]  # its wait list
    error_state: ErrorState
    kept: object  # until it has ended, and then None
    failure: Error | None = None
    executions: Any = 1  # or the ArgumentStream that counts them
    command_events: Any = None  # after enqueue(events=True)

    def has_ended(self) -> bool:
        """Ask whether the last command has ended. Only `settle` makes its results visible."""
        return self.last.get_info(_STATUS) <= 0

    def has_begun(self) -> bool:
        return self.first.get_info(_STATUS) <= self.queues[0].device.quirks.begun_status

    def is_gated(self) -> bool:
        """Say whether the wait list has a user event that is still unset."""
        return any(map(is_unset_user_event, self.gates))

    def poll(self) -> bool:
        """Say whether the work has ended, after any flush that it needs in order to start."""
        device = self.queues[0].device
        if device.quirks.flush_blocks and not self.has_ended() and not is_any_gated(device.context):
            for queue in self.queues:
                with queue.lock:
                    queue.cl.flush()  # which enqueue left undone
        return self.has_ended()

    def settle(self) -> None:
        """Wait for the end, note how it went, and let go of the operands."""
        if self.kept is None:
            in_flight.pop(self, None)
            return
        quirks = self.queues[0].device.quirks
        try:
            if not (quirks.finish_needs_unflushed_work and self.has_ended()):
                self.last.wait()
            statuses = [self.last.get_info(_STATUS)]
        except cl.Error as error:
            statuses = [error.code]
        # Some drivers report success behind a failed event, so the gates are asked too.
        statuses += (status_of(gate, quirks) for gate in self.gates)
        if min(statuses) < 0 and self.failure is None:
            self.failure = Error(
                Code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
                "the submission, or an event that it waited for, failed with status "
                f"{[status for status in statuses if status < 0][-1]}. Its results are not valid",
            )
            self.error_state.unreported = self.error_state.unreported or self.failure
        in_flight.pop(self, None)
        _with_gates.discard(self)
        self.kept = None


# Oldest first, each with its Submission. Every use of these is atomic, so they have no lock.
in_flight: OrderedDict[PendingSubmission, Any] = OrderedDict()
_with_gates: set[PendingSubmission] = set()
_sweep_at = _FEWEST_TO_SWEEP


def add(pending: PendingSubmission, submission: object) -> None:
    """Register a pending submission, and now and then free those that have ended."""
    in_flight[pending] = submission
    if pending.gates:
        _with_gates.add(pending)
    if len(in_flight) >= _sweep_at:
        sweep()


def reap() -> None:
    """Free submissions from the oldest on, up to the first that has not ended."""
    with suppress(RuntimeError):  # another thread has just added one, and will look in its turn
        while (oldest := next(iter(in_flight), None)) and oldest.has_ended():
            oldest.settle()


def pending_submissions_of(error_state: ErrorState) -> list[PendingSubmission]:
    """Return one buffer's pending submissions, oldest first."""
    return [each for each in list(in_flight) if each.error_state is error_state]


def is_unset_user_event(event: cl.Event) -> bool:
    return event.command_type == cl.command_type.USER and event.command_execution_status > 0


def status_of(event: cl.Event, quirks: Quirks) -> int:
    """Return an event's status. If it is complete, what its command wrote is then visible.

    To ask for the status is no synchronization point, so this also waits. That shows a failure too:
    on Intel's driver, an event behind a failed one reads as complete.
    """
    status: int = event.get_info(_STATUS)
    try:
        if status == 0 and not quirks.finish_needs_unflushed_work:
            event.wait()
    except cl.Error as error:
        return int(error.code)
    return status


def sweep() -> None:
    """Free all submissions that have ended.

    The next sweep is due when their number has doubled, so each submission costs O(1).
    """
    global _sweep_at
    for pending in list(in_flight):
        if pending.has_ended():
            pending.settle()
    _sweep_at = 2 * len(in_flight) + _FEWEST_TO_SWEEP


def is_any_gated(context: cl.Context) -> bool:
    """Say whether any submission in a context waits for an unset user event."""
    return any(e.is_gated() for e in list(_with_gates) if e.queues[0].device.context == context)
