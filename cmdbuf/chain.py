"""Define CommandChain, which cuts a recording of any length into buffers that fit."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import attrs

from cmdbuf.buffer import CommandBuffer, Events, Flags, Queues, executable_of
from cmdbuf.errors import CapacityError, Code
from cmdbuf.ir.graph import Node
from cmdbuf.record.calls import RecordCalls, recorder_of
from cmdbuf.record.copying import own_slot
from cmdbuf.record.points import SyncPoint
from cmdbuf.record.recorder import Recorder, State
from cmdbuf.replay.player import listed_events
from cmdbuf.replay.submission import Submission, pending_of
from cmdbuf.validation import natural


class _ChainRecorder(Recorder):
    """Pass each command on to the last buffer, and add a buffer when that is full."""

    def __init__(self, queue: Queues, options: dict[str, Any]) -> None:
        self.buffers = [CommandBuffer(queue, **options)]
        self.starts = [0]  # the index of each buffer's first command
        self.failure: CapacityError | None = None
        self._options = options
        first = recorder_of(self.buffers[0])
        super().__init__(first.queues, first.budget, mutable=first.mutable)

    def queue_index(self, queue: Any) -> int:
        return recorder_of(self.buffers[-1]).queue_index(queue)

    def store(self, nodes: Iterable[Node]) -> SyncPoint:
        with self.lock:
            for node in nodes:
                last = self._with_room_for(node)
                # A wait on an earlier buffer is met by the order of the buffers.
                waits = tuple(w - self.starts[-1] for w in node.waits if w >= self.starts[-1])
                if self.failure is None:
                    command = node.command.with_slots(partial(own_slot, last))
                    last.store([attrs.evolve(node, command=command, waits=waits)])
                self.sync_points.count += 1
            return self.sync_points.point(self.sync_points.count - 1)

    def _with_room_for(self, node: Node) -> Recorder:
        last = self.buffers[-1]
        recorder_of(last).require("record", State.RECORDING)
        is_full = self.sync_points.count > self.starts[-1] and not last.can_record(
            1, node.command.cost
        )
        if is_full and self.failure is None and not recorder_of(last).overflow:
            try:
                self.buffers.append(CommandBuffer(last.queues, **self._options))
                self.starts.append(self.sync_points.count)
            except CapacityError as error:
                self.failure = CapacityError(*error.args)
        return recorder_of(self.buffers[-1])


class CommandChain(RecordCalls):
    """Record any number of commands into buffers that run one after another.

    A chain takes the options and the record calls of CommandBuffer.
    """

    _recorder: _ChainRecorder

    def __init__(self, queue: Queues, **options: Any) -> None:
        super().__init__(_ChainRecorder(queue, options))
        self._buffers = self._recorder.buffers
        self._latest: Submission | None = None

    @property
    def buffers(self) -> tuple[CommandBuffer, ...]:
        """Return the buffers that have been recorded into so far, in order."""
        return tuple(self._buffers)

    def locate(self, point: SyncPoint) -> tuple[CommandBuffer, SyncPoint]:
        """Return the buffer that has a command, and the command's sync point there.

        Updates and queries take those.
        """
        index = self._recorder.sync_points.index(point, Code.INVALID_MUTABLE_COMMAND_KHR)
        if self._recorder.failure is not None:
            raise self._recorder.failure
        number = bisect_right(self._recorder.starts, index) - 1
        buffer = self._buffers[number]
        return buffer, recorder_of(buffer).sync_points.point(index - self._recorder.starts[number])

    def finalize(self, optimize: bool = False) -> None:
        """Finalize every buffer.

        This raises CapacityError only if the pool ran out, or one command fits in no buffer.
        """
        with self._recorder.lock:
            if self._recorder.failure is not None:
                raise self._recorder.failure
            # The last is the one that can overflow, and then no other must become executable.
            for buffer in reversed(self._buffers):
                buffer.finalize(optimize)

    def enqueue(
        self, queue: Queues | None = None, wait_for: Events = None, repeat: int = 1
    ) -> Submission:
        """Run all the buffers in order, and return the last submission, which ends last."""
        with self._recorder.lock:
            for buffer in self._buffers:
                recorder_of(buffer).require("enqueue", State.EXECUTABLE)
                executable_of(buffer, "enqueue").check_series(natural(repeat, "repeat", least=1))
            if len(self._buffers) == 1:
                return self._buffers[0].enqueue(queue, wait_for, repeat)
            may_overlap = Flags.SIMULTANEOUS_USE in buffer.flags
            if self._latest and not may_overlap and not pending_of(self._latest).has_ended():
                wait_for = [*listed_events(wait_for), self._latest.event]
            for _ in range(repeat):
                for buffer in self._buffers:
                    submission = buffer.enqueue(queue, wait_for)
                    wait_for = [submission]
            self._latest = submission
            return submission

    def finish(self) -> None:
        """Wait for every submission of every buffer."""
        for buffer in self._buffers:
            buffer.finish()

    def release(self) -> None:
        """Release every buffer."""
        for buffer in self._buffers:
            buffer.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
