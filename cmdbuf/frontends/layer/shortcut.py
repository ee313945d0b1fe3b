"""Enqueuing a buffer again as it was just enqueued, with none of a submission's bookkeeping.

The driver keeps alive what its commands use, and an in-order queue orders them, as it does for a
program's own launches. So only the latest event is kept, for whatever has to follow it.
"""

from collections.abc import Callable

import pyopencl as cl

from cmdbuf.buffer import CommandBuffer, executable_of
from cmdbuf.opencl.queues import Queue
from cmdbuf.record.calls import recorder_of
from cmdbuf.replay.flight import Flight, is_any_gated
from cmdbuf.replay.player import Route


class Shortcut:
    """Hold the `lock` around each call, and `close` it before any other use of the buffer."""

    def __init__(self, buffer: CommandBuffer) -> None:
        recorder = recorder_of(buffer)
        self._buffer, self.lock, self.home = buffer, recorder.lock, recorder.queues[0].handle
        self._queue: Queue | None = None  # that it is open on
        self._enqueue: Callable[[], cl.Event] | None = None
        self._latest: cl.Event | None = None

    def open_after(self, flight: Flight) -> None:
        """A submission has just put the buffer's earlier ones in order on its queue."""
        self._queue = flight.queues[0] if flight.queues[0].in_order else None

    def enqueue(self, handle: int, gives_event: bool) -> cl.Event | None:
        """None if it has to take the long way."""
        queue = self._queue
        # A profile needs the first command's event too.
        if queue is None or queue.handle != handle or (gives_event and queue.profiles):
            return None
        with queue.lock:
            # Some drivers crash if a user event fails ahead of commands whose events are not held.
            if is_any_gated(queue.device.context):
                return None
            self._enqueue = self._enqueue or self._prepare(queue)
            if self._enqueue is None:
                return None
            self._latest = self._enqueue()
        return self._latest

    def _prepare(self, queue: Queue) -> Callable[[], cl.Event] | None:
        """None while a merge has yet to be checked."""
        executable = executable_of(self._buffer, "enqueue")
        merging = executable.merging
        if merging.ready is None or merging.ready_below <= 1:
            return None
        return executable.player.bare(merging.ready, Route((queue,)), has_event=True)

    def close(self) -> Flight | None:
        """Returns the flight that now stands for its executions, if there were any."""
        queue, latest = self._queue, self._latest
        self._queue = self._enqueue = self._latest = None  # and with them the table's operands
        if queue is None or latest is None:
            return None
        route = Route((queue,))
        with queue.lock:
            route.flush(queue.cl)  # or work on another queue may wait for it for ever
        return executable_of(self._buffer, "enqueue").player.follow(latest, route)
