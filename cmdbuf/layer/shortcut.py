"""A buffer that is enqueued again is submitted directly, with none of a submission's bookkeeping.

The driver keeps alive what its commands use, as it does for a program's own launches, and each
execution follows the one before. So only the latest event is kept, for whatever has to follow it.
"""

import ctypes
from functools import lru_cache

import pyopencl as cl

from cmdbuf.buffer import CommandBuffer, Flags, executable_of
from cmdbuf.errors import Code
from cmdbuf.layer.native import adopt, shim, unset_or_failed_user_events
from cmdbuf.opencl.queues import substitutes
from cmdbuf.record.calls import recorder_of
from cmdbuf.record.recorder import State
from cmdbuf.replay.pending import PendingSubmission
from cmdbuf.replay.player import NO_FIRST_EVENT, QueueSet
from cmdbuf.replay.rows import words
from cmdbuf.replay.runner import Runner

_REMEMBERED_QUEUES, _HANDLE_SIZE = 4, ctypes.sizeof(ctypes.c_void_p)


class Shortcut:
    """A shortcut orders one buffer's direct executions, and checks their wait lists.

    Hold the `lock` around each call, and `close` the shortcut before any other submission.
    """

    def __init__(self, buffer: CommandBuffer) -> None:
        recorder = recorder_of(buffer)
        self._buffer, self.lock, self.home = buffer, recorder.lock, recorder.queues[0].handle
        self._may_overlap = Flags.SIMULTANEOUS_USE in buffer.flags
        self._queue_set: QueueSet | None = None  # of the latest execution, while it is open
        self._latest: cl.Event | None = None
        self._is_tracked = True  # for the latest
        self._runner: Runner | None = None

        @lru_cache(_REMEMBERED_QUEUES)
        def queue_set_for(handle: int) -> QueueSet:
            queue = adopt(cl.CommandQueue, handle, Code.INVALID_COMMAND_QUEUE)
            return QueueSet(substitutes(queue, recorder.queues))

        self.queue_set_for = (
            queue_set_for  # which keeps the wrapper: on rusticl, to release one flushes
        )

    def open_after(self, pending: PendingSubmission) -> None:
        """Allow direct executions, which will follow this full submission."""
        self._queue_set, self._latest = self.queue_set_for(pending.queues[0].handle), pending.last

    def enqueue(
        self, handle: int, wait_count: int, wait_list: int, gives_event: bool
    ) -> tuple[cl.Event, cl.Event] | None:
        """Enqueue one execution directly, or return None if it takes a full submission.

        Return its first event, as far as a profile can tell, and its last.
        """
        if (before := self._queue_set) is None or self._latest is None:
            return None
        queue_set = before if before.queues[0].handle == handle else self.queue_set_for(handle)
        queue, quirks = queue_set.queues[0], queue_set.quirks
        if quirks.needs_every_queue_flushed and (wait_list or queue_set is not before):
            return None
        waits = b""
        if wait_count or wait_list:
            is_valid = shim.cmdbuf_are_of_context(
                queue.device.context_handle, wait_count, wait_list
            )
            if not is_valid:
                return None
            waits = ctypes.string_at(wait_list, wait_count * _HANDLE_SIZE)
        if queue_set is not before or not queue.in_order:
            if self._may_overlap:
                return None
            waits += words(self._latest.int_ptr)
        # Without any, no wait list needs the care that drivers' faults call for.
        if unset_or_failed_user_events.value and (waits or quirks.needs_gated_events_held):
            return None
        if (runner := self._runner or self._find_runner()) is None:
            return None
        if queue_set is not before:
            before.flush(before.queues[0].cl)
        flags = 0 if waits or (gives_event and queue.profiles) else NO_FIRST_EVENT
        with queue.lock:
            if (ends := runner.submit_direct(queue_set, waits, flags)) is None:
                return None
            self._queue_set, self._latest, self._is_tracked = queue_set, ends[1], False
        return ends[:2]

    def _find_runner(self) -> Runner | None:
        """Return the buffer's runner, or None while a launch has an argument that is unset."""
        if self._buffer.state is State.EXECUTABLE:
            self._runner = executable_of(self._buffer, "enqueue").runner
        return self._runner

    def forget_table(self) -> None:
        """Look at the buffer's state again, since an update has replaced some of its commands."""
        self._runner = None

    def close(self) -> PendingSubmission | None:
        """End direct executions, and return a pending submission for them if there were any."""
        queue_set, latest, is_tracked = self._queue_set, self._latest, self._is_tracked
        self._queue_set = self._latest = self._runner = None
        self._is_tracked = True
        if queue_set is None or latest is None or is_tracked:
            return None
        with queue_set.locks[0]:  # flush, or work on another queue may wait for it for ever
            queue_set.flush(queue_set.queues[0].cl)
        return executable_of(self._buffer, "enqueue").player.track(latest, queue_set)
