"""Enqueuing a buffer again as it was just enqueued, with none of a submission's bookkeeping.

The driver keeps alive what its commands use, and an in-order queue orders them, as it does for a
program's own launches. So only the latest event is kept, for whatever has to follow it.
"""

import pyopencl as cl

from cmdbuf.buffer import CommandBuffer, executable_of
from cmdbuf.record.calls import recorder_of
from cmdbuf.replay.flight import Flight, is_any_gated
from cmdbuf.replay.player import Route


class Shortcut:
    """Hold the `lock` around each call, and `close` it before any other use of the buffer."""

    def __init__(self, buffer: CommandBuffer) -> None:
        recorder = recorder_of(buffer)
        self._buffer, self._route, self.lock = buffer, Route(recorder.queues), recorder.lock
        self._queue = recorder.queues[0]
        self.queue_handle = self._queue.cl.int_ptr
        self.gives_events = not self._queue.profiles  # or the first command's is needed too
        self.is_open = False
        self._latest: cl.Event | None = None

    def open_after(self, flight: Flight) -> None:
        """A submission has just put the buffer's earlier ones in order on its own queue."""
        executable, queue = executable_of(self._buffer, "enqueue"), self._queue
        table = executable.merging.ready if executable.merging.ready_below > 1 else None
        # Some drivers crash if a user event fails ahead of commands whose events are not held.
        is_plain = flight.queues == (queue,) and not is_any_gated(queue.device.context)
        if table is not None and is_plain and queue.in_order:
            self._enqueue = executable.player.bare(table, self._route, has_event=True)
            self.is_open = True

    def enqueue(self) -> cl.Event:
        with self._queue.lock:
            self._latest = self._enqueue()
        return self._latest

    def close(self) -> Flight | None:
        """Returns the flight that now stands for its executions, if there were any."""
        if self.is_open:
            self.is_open = False
            del self._enqueue  # and with it the table's operands
        latest, self._latest = self._latest, None
        if latest is None:
            return None
        with self._queue.lock:
            self._route.flush(self._queue.cl)  # or work on another queue may wait for it for ever
        return executable_of(self._buffer, "enqueue").player.follow(latest, self._route)
