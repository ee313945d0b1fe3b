"""CommandChain: a recording of any length, cut into buffers that fit."""

import threading
from bisect import bisect_right
from typing import Any, Self

from cmdbuf.buffer import CommandBuffer, Events, Queues, State
from cmdbuf.calls import RecordCalls, WaitFor
from cmdbuf.commands.base import Command
from cmdbuf.errors import CapacityError, Code
from cmdbuf.recorder import Issuer, SyncPoint
from cmdbuf.replay.submission import Submission
from cmdbuf.validation import listed, natural


class CommandChain(RecordCalls):
    """Takes the options and record calls of CommandBuffer. Each buffer runs after the last."""

    def __init__(self, queue: Queues, **options: Any) -> None:
        self._buffers = [CommandBuffer(queue, **options)]
        self._options = options
        self._lanes = self._buffers[0]._lanes
        self._mutable = self._buffers[0]._mutable
        self._issuer = Issuer()
        self._starts = [0]  # the index of each buffer's first command
        self._latest: Submission | None = None
        self._failure: CapacityError | None = None
        self._lock = threading.RLock()

    @property
    def buffers(self) -> tuple[CommandBuffer, ...]:
        return tuple(self._buffers)

    def locate(self, point: SyncPoint) -> tuple[CommandBuffer, SyncPoint]:
        """The buffer that has a command, and its sync point there, for updates and queries."""
        index = self._issuer.index(point, Code.INVALID_MUTABLE_COMMAND_KHR)
        if self._failure is not None:
            raise self._failure
        number = bisect_right(self._starts, index) - 1
        buffer = self._buffers[number]
        return buffer, buffer._issuer.point(index - self._starts[number])

    def finalize(self, optimize: bool = False) -> None:
        """Raises CapacityError only if the pool ran out, or one command fits in no buffer."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            # The last is the one that can overflow, and then no other must become executable.
            for buffer in reversed(self._buffers):
                buffer.finalize(optimize)

    def enqueue(
        self, queue: Queues | None = None, wait_for: Events = None, repeat: int = 1
    ) -> Submission:
        """Run all the buffers in order. Returns the last submission, which ends after the rest."""
        with self._lock:
            for buffer in self._buffers:
                buffer._require("enqueue", State.EXECUTABLE)
                assert buffer._executable is not None
                buffer._executable.check_series(natural(repeat, "repeat", least=1))
            if len(self._buffers) == 1:
                return self._buffers[0].enqueue(queue, wait_for, repeat)
            if self._latest and not self._latest._has_ended() and not buffer._simultaneous_use:
                given = listed(wait_for or (), "wait_for", Code.INVALID_EVENT_WAIT_LIST)
                wait_for = [*given, self._latest.event]
            for _ in range(repeat):
                for buffer in self._buffers:
                    submission = buffer.enqueue(queue, wait_for)
                    wait_for = [submission]
            self._latest = submission
            return submission

    def finish(self) -> None:
        for buffer in self._buffers:
            buffer.finish()

    def release(self) -> None:
        for buffer in self._buffers:
            buffer.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _require_recording(self) -> None:
        self._buffers[-1]._require_recording()

    def _append(self, command: Command, queue: int, wait_for: WaitFor, label: Any) -> SyncPoint:
        with self._lock:
            waits = self._issuer.indices(wait_for)
            buffer = self._buffer_for(command)
            # A wait on an earlier buffer is met by the order of the buffers.
            here = [wait - self._starts[-1] for wait in waits if wait >= self._starts[-1]]
            if self._failure is None:
                buffer._append(command, queue, map(buffer._issuer.point, here), label)
            self._issuer.count += 1
            return self._issuer.point(self._issuer.count - 1)

    def _buffer_for(self, command: Command) -> CommandBuffer:
        buffer = self._buffers[-1]
        is_full = self._issuer.count > self._starts[-1] and not buffer.can_record(1, command.cost)
        if is_full and self._failure is None and not buffer._recorder.has_overflowed:
            try:
                self._buffers.append(CommandBuffer(buffer.queues, **self._options))
                self._starts.append(self._issuer.count)
            except CapacityError as error:
                self._failure = CapacityError(*error.args)
        return self._buffers[-1]
