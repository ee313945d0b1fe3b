"""Freeing what a submission keeps alive after the program has released or replaced it.

Python code frees it by waiting for the Submission. A C program waits through the driver, so the
shim tells us of clFinish and clWaitForEvents, and the watcher covers every other way to wait.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Iterator

from cmdbuf.layer.native import shim
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay import watcher
from cmdbuf.replay.pending import PendingSubmission

_lock = threading.RLock()
_by_queue: dict[Queue, deque[PendingSubmission]] = {}  # oldest first
_shim_reports_waits = ctypes.c_int.in_dll(shim, "cmdbuf_has_leftovers")


class Flights:
    """One buffer's flights since it last let go of an operand."""

    def __init__(self) -> None:
        self._flights: deque[PendingSubmission] = deque()

    def add(self, pending: PendingSubmission) -> None:
        with _lock:
            self._forget_settled()
            self._flights.append(pending)

    def _forget_settled(self) -> None:
        while self._flights and self._flights[0].kept is None:
            self._flights.popleft()

    def free_when_ended(self) -> None:
        with _lock:
            flights, self._flights = self._flights, deque()
            for pending in flights:
                _by_queue.setdefault(pending.queues[0], deque()).append(pending)
        free_ended()
        for pending in flights:
            # The watcher would flush, and so run such a driver's queue beside the program.
            if pending.kept is not None and not pending.queues[0].device.quirks.flush_blocks:
                watcher.watch(pending, free_ended)


def _take_ended() -> Iterator[PendingSubmission]:
    for queue, flights in list(_by_queue.items()):
        while flights and flights[0].has_ended():
            yield flights.popleft()
        if not flights:
            del _by_queue[queue]


def free_ended() -> None:
    with _lock:
        ended = list(_take_ended())
        _shim_reports_waits.value = bool(_by_queue)
    for pending in ended:  # outside the lock, since this runs the program's destructor callbacks
        watcher.unwatch(pending, free_ended)
        pending.settle()
