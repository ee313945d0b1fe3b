"""Free what a submission keeps alive after the program has released or replaced it.

Python code frees it by waiting for the Submission. A C program waits through the driver, so the
shim reports clFinish and clWaitForEvents, and the watcher covers every other way to wait.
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
_shim_reports_waits = ctypes.c_int.in_dll(shim, "cmdbuf_has_deferred_frees")


class SubmissionList:
    """Hold one buffer's pending submissions since it last let go of an operand."""

    def __init__(self) -> None:
        self._submissions: deque[PendingSubmission] = deque()

    def add(self, pending: PendingSubmission) -> None:
        with _lock:
            self._forget_settled()
            self._submissions.append(pending)

    def _forget_settled(self) -> None:
        while self._submissions and self._submissions[0].kept is None:
            self._submissions.popleft()

    def free_when_ended(self) -> None:
        """Have each submission so far drop its operands as soon as it is seen to have ended."""
        with _lock:
            submissions, self._submissions = self._submissions, deque()
            for pending in submissions:
                _by_queue.setdefault(pending.queues[0], deque()).append(pending)
        free_ended()
        for pending in submissions:
            # The watcher would flush, and so run such a driver's queue beside the program.
            if pending.kept is not None and not pending.queues[0].device.quirks.flush_blocks:
                watcher.watch(pending, free_ended)


def _take_ended() -> Iterator[PendingSubmission]:
    for queue, submissions in list(_by_queue.items()):
        while submissions and submissions[0].has_ended():
            yield submissions.popleft()
        if not submissions:
            del _by_queue[queue]


def free_ended() -> None:
    """Drop the operands of the submissions that have ended."""
    with _lock:
        ended = list(_take_ended())
        _shim_reports_waits.value = bool(_by_queue)
    for pending in ended:  # outside the lock, since this runs the program's destructor callbacks
        watcher.unwatch(pending, free_ended)
        pending.settle()
