"""A submission: one enqueue of a command buffer, and what it keeps alive until it ends."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.graph import Graph
from cmdbuf.opencl.lanes import Lane
from cmdbuf.recorder import Issuer, SyncPoint
from cmdbuf.replay import flight

COMMAND_COMMAND_BUFFER = 0x12A8


class Profile(NamedTuple):
    """Device times in nanoseconds, spanning the whole submission."""

    queued: int
    submit: int
    start: int
    end: int


@attrs.frozen
class CommandEvents:
    """The events of a submission that was asked for one for each command."""

    graph: Graph  # as it ran: merged launches are single nodes
    events: Sequence[cl.Event]  # by node
    node_of: Sequence[int]  # by recorded command
    issuer: Issuer


@attrs.define
class Ledger:
    """Shared by one buffer's submissions, so that no failure among them goes unreported."""

    unreported: Error | None = None


class Submission:
    """Work that was enqueued. `event` is a real event, for any wait list."""

    command_type = COMMAND_COMMAND_BUFFER
    _is_settled = False
    _failure: Error | None = None
    _commands: CommandEvents | None = None

    def __init__(
        self,
        first: cl.Event,
        last: cl.Event,
        lanes: tuple[Lane, ...],
        gates: Sequence[cl.Event],
        ledger: Ledger,
        kept: object,
    ) -> None:
        self.event = last
        self._first = first
        self._lanes = lanes
        self._gates = gates
        self._ledger = ledger
        self._kept = kept

    @property
    def queue(self) -> cl.CommandQueue | None:
        """The queue that it runs on; None if it spans several."""
        return self._lanes[0].queue if len(self._lanes) == 1 else None

    @property
    def context(self) -> cl.Context:
        return self._lanes[0].device.context

    @property
    def done(self) -> bool:
        """True once the results are visible. Raises, as wait() does, if they never will be."""
        if not self._poll():
            return False
        self.wait()
        return True

    def wait(self) -> None:
        self._settle()
        flight.reap()
        if self._failure is not None:
            if self._ledger.unreported is self._failure:
                self._ledger.unreported = None
            raise Error(*self._failure.args)

    def add_done_callback(self, callback: Callable[["Submission"], object]) -> None:
        """Call `callback(self)` once, on cmdbuf's one watcher thread, when it ends or fails."""
        if not callable(callback):
            raise Error(Code.INVALID_VALUE, f"the callback must be callable, not {callback!r}")
        flight.watch(self, callback)

    def __await__(self) -> Generator[Any, None, None]:
        if not self._poll():
            loop = asyncio.get_running_loop()
            ended = asyncio.Event()

            def wake(_: Submission) -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            flight.watch(self, wake)
            try:
                yield from ended.wait().__await__()
            finally:
                flight.unwatch(self, wake)
        self.wait()

    @property
    def profile(self) -> Profile:
        if not all(lane.profiles for lane in self._lanes):
            raise Error(
                Code.PROFILING_INFO_NOT_AVAILABLE,
                "every queue that the submission ran on needs the PROFILING_ENABLE property",
            )
        if not self.done:
            raise Error(Code.PROFILING_INFO_NOT_AVAILABLE, "the submission has not ended; wait()")
        first = self._first.profile
        start = first.start
        submit = min(first.submit, start)
        return Profile(min(first.queued, submit), submit, start, max(start, self.event.profile.end))

    def event_of(self, point: SyncPoint) -> cl.Event:
        """The event of one command, after `enqueue(events=True)`."""
        commands = self._command_events()
        return commands.events[commands.node_of[commands.issuer.index(point)]]

    def _command_events(self) -> CommandEvents:
        if self._commands is None:
            raise Error(
                Code.INVALID_OPERATION,
                "this submission has no event for each command. Use enqueue(events=True)",
            )
        return self._commands

    def _has_ended(self) -> bool:
        return self.event.get_info(flight.STATUS) <= 0

    def _has_begun(self) -> bool:
        return bool(
            self._first.get_info(flight.STATUS) <= self._lanes[0].device.quirks.begun_status
        )

    def _is_gated(self) -> bool:
        return any(map(is_unset_user_event, self._gates))

    def _poll(self) -> bool:
        needs_flush = self._lanes[0].device.quirks.flush_blocks and not self._has_ended()
        if needs_flush and not flight.is_any_gated(self._lanes):
            for lane in self._lanes:
                with lane.lock:
                    lane.queue.flush()  # which enqueue left undone
        return self._has_ended()

    def _settle(self) -> None:
        """Wait for the end, note how it went, and let go of the operands."""
        if self._is_settled:
            return
        try:
            self.event.wait()
            statuses = [self.event.get_info(flight.STATUS)]
        except cl.Error as error:
            statuses = [error.code]
        # Some drivers report success behind a failed event, so the gates are asked too.
        statuses += [gate.get_info(flight.STATUS) for gate in self._gates]
        if min(statuses) < 0 and self._failure is None:
            self._failure = Error(
                Code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
                "the submission, or an event that it waited for, failed with status "
                f"{[status for status in statuses if status < 0][-1]}. Its results are not valid",
            )
            self._ledger.unreported = self._ledger.unreported or self._failure
        self._is_settled = True
        flight.remove(self)
        self._kept = None


def is_unset_user_event(event: cl.Event) -> bool:
    return event.command_type == cl.command_type.USER and event.command_execution_status > 0
