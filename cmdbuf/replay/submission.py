"""A submission is one enqueue of a command buffer, as its caller sees it."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.graph import Graph
from cmdbuf.record.points import SyncPoint, SyncPointFactory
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
    """The event of each command in a submission, as `enqueue(events=True)` asks for."""

    graph: Graph  # as it ran: merged launches are single nodes
    events: Sequence[cl.Event]  # by node
    node_of: Sequence[int]  # by recorded command
    sync_points: SyncPointFactory


class Submission:
    """The work of one enqueue. Its `event` is a real OpenCL event, for any wait list."""

    command_type = COMMAND_COMMAND_BUFFER

    def __init__(self, pending: PendingSubmission) -> None:
        self.event = pending.last
        self._pending = pending

    @property
    def queue(self) -> cl.CommandQueue | None:
        """The queue that the submission runs on, or None if it spans several."""
        return self._pending.queues[0].cl if len(self._pending.queues) == 1 else None

    @property
    def context(self) -> cl.Context:
        """The context of the queues that the submission runs on."""
        return self._pending.queues[0].device.context

    @property
    def done(self) -> bool:
        """Say whether the results are visible. Raise, as wait() does, if they never will be."""
        if not self._pending.poll():
            return False
        self.wait()
        return True

    @property
    def executions(self) -> int:
        """The number of executions in the submission. After `until=`, this waits for the end."""
        if isinstance(count := self._pending.executions, int):
            return count
        self.wait()
        return int(count.executions)

    def wait(self) -> None:
        """Block until the submission has ended, and raise an error if it failed."""
        pending = self._pending
        pending.settle()
        reap()
        if pending.failure is not None:
            if pending.error_state.unreported is pending.failure:
                pending.error_state.unreported = None
            raise Error(*pending.failure.args)

    def add_done_callback(self, callback: Callable[["Submission"], object]) -> None:
        """Call `callback(self)` once, on cmdbuf's watcher thread, when the work ends or fails."""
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
        """The submission's device times in nanoseconds. Its queues must have profiling on."""
        if not all(queue.profiles for queue in self._pending.queues):
            raise Error(
                Code.PROFILING_INFO_NOT_AVAILABLE,
                "every queue that the submission ran on needs the PROFILING_ENABLE property",
            )
        if not self.done:
            raise Error(
                Code.PROFILING_INFO_NOT_AVAILABLE, "the submission has not ended. Call wait() first"
            )
        first = self._pending.first.profile
        start = first.start
        submit = min(first.submit, start)
        return Profile(min(first.queued, submit), submit, start, max(start, self.event.profile.end))

    def event_of(self, point: SyncPoint) -> cl.Event:
        """Return the event of one command, after `enqueue(events=True)`."""
        commands = command_events(self)
        return commands.events[commands.node_of[commands.sync_points.index(point)]]


def pending_of(submission: Submission) -> PendingSubmission:
    return submission._pending


def command_events(submission: Submission) -> CommandEvents:
    """Return the events of a submission's commands, or raise an error if it has none."""
    if (events := pending_of(submission).command_events) is None:
        raise Error(
            Code.INVALID_OPERATION,
            "this submission has no event for each command. Use enqueue(events=True)",
        )
    return events
