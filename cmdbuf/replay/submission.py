"""A submission: one enqueue of a command buffer, as its caller sees it."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.graph import Graph
from cmdbuf.record.points import Issuer, SyncPoint
from cmdbuf.replay import watcher
from cmdbuf.replay.pending import PendingSubmission, reap
from cmdbuf.validation import shown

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


class Submission:
    """Work that was enqueued. `event` is a real event, for any wait list."""

    command_type = COMMAND_COMMAND_BUFFER

    def __init__(self, pending: PendingSubmission) -> None:
        self.event = pending.last
        self._pending = pending

    @property
    def queue(self) -> cl.CommandQueue | None:
        """The queue that it runs on; None if it spans several."""
        return self._pending.queues[0].cl if len(self._pending.queues) == 1 else None

    @property
    def context(self) -> cl.Context:
        """That of the queues that it runs on."""
        return self._pending.queues[0].device.context

    @property
    def done(self) -> bool:
        """True once the results are visible. Raises, as wait() does, if they never will be."""
        if not self._pending.poll():
            return False
        self.wait()
        return True

    @property
    def executions(self) -> int:
        """How many it stands for. After `until=`, it waits to see."""
        if isinstance(count := self._pending.executions, int):
            return count
        self.wait()
        return int(count.executions)

    def wait(self) -> None:
        """Block until it has ended, and raise if it failed."""
        pending = self._pending
        pending.settle()
        reap()
        if pending.failure is not None:
            if pending.ledger.unreported is pending.failure:
                pending.ledger.unreported = None
            raise Error(*pending.failure.args)

    def add_done_callback(self, callback: Callable[["Submission"], object]) -> None:
        """Call `callback(self)` once, on cmdbuf's one watcher thread, when it ends or fails."""
        if not callable(callback):
            raise Error(Code.INVALID_VALUE, f"the callback must be callable, not {shown(callback)}")
        watcher.watch(self._pending, partial(callback, self))

    def __await__(self) -> Generator[Any, None, None]:
        if not self._pending.poll():
            loop = asyncio.get_running_loop()
            ended = asyncio.Event()

            def wake() -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            watcher.watch(self._pending, wake)
            try:
                yield from ended.wait().__await__()
            finally:
                watcher.unwatch(self._pending, wake)
        self.wait()

    @property
    def profile(self) -> Profile:
        """Its times in nanoseconds, if its queues profile."""
        if not all(queue.profiles for queue in self._pending.queues):
            raise Error(
                Code.PROFILING_INFO_NOT_AVAILABLE,
                "every queue that the submission ran on needs the PROFILING_ENABLE property",
            )
        if not self.done:
            raise Error(Code.PROFILING_INFO_NOT_AVAILABLE, "the submission has not ended; wait()")
        first = self._pending.first.profile
        start = first.start
        submit = min(first.submit, start)
        return Profile(min(first.queued, submit), submit, start, max(start, self.event.profile.end))

    def event_of(self, point: SyncPoint) -> cl.Event:
        """The event of one command, after `enqueue(events=True)`."""
        commands = command_events(self)
        return commands.events[commands.node_of[commands.issuer.index(point)]]


def pending_of(submission: Submission) -> PendingSubmission:
    return submission._pending


def command_events(submission: Submission) -> CommandEvents:
    if (events := pending_of(submission).command_events) is None:
        raise Error(
            Code.INVALID_OPERATION,
            "this submission has no event for each command. Use enqueue(events=True)",
        )
    return events
