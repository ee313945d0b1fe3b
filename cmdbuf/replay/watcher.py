"""The watcher waits for submissions on the program's behalf: to call it back, and when it exits."""

import atexit
import ctypes
import logging
import os
import sys
import threading
import time
from collections.abc import Callable

from cmdbuf.opencl.queues import Queue
from cmdbuf.replay.pending import PendingSubmission, in_flight

Callback = Callable[[], object]

_SHORTEST_SLEEP, _LONGEST_SLEEP = 50e-6, 2e-3
# At exit, how long to wait for a submission that may be behind somebody's unset user event.
_EXIT_TIMEOUT = 3.0

_lock = threading.RLock()
_watched: dict[PendingSubmission, list[Callback]] = {}
_watcher: threading.Thread | None = None
_inherited: list[object] = []  # from the process that forked this one
_leaving = threading.Event()


def watch(pending: PendingSubmission, callback: Callback) -> None:
    """Have the watcher thread call `callback` once a submission has ended.

    One thread polls for all, since drivers drop or misreport the callbacks of failed events.
    """
    global _watcher
    with _lock:
        _watched.setdefault(pending, []).append(callback)
        if _watcher is None or not _watcher.is_alive():
            _watcher = threading.Thread(target=_watch, name="cmdbuf watcher", daemon=True)
            _watcher.start()


def unwatch(pending: PendingSubmission, callback: Callback) -> None:
    with _lock:
        if callback in (callbacks := _watched.get(pending, [])):
            callbacks.remove(callback)
            if not callbacks:
                del _watched[pending]


def _watch() -> None:
    global _watcher
    pause = _SHORTEST_SLEEP
    while not _leaving.wait(pause):
        started = time.monotonic()
        if _call_back():
            pause = _SHORTEST_SLEEP
        else:  # at most a tenth of a core, however many are watched
            pause = max(min(2 * pause, _LONGEST_SLEEP), 10 * (time.monotonic() - started))
        with _lock:
            if not _watched:
                _watcher = None
                return


def _call_back() -> bool:
    """Run the callbacks of the submissions that have ended, and say whether there were any."""
    ended = [each for each in list(_watched) if each.poll()]
    for pending in ended:
        pending.settle()
        with _lock:
            callbacks = _watched.pop(pending, [])
        for callback in callbacks:
            try:
                callback()
            except BaseException:  # such as CancelledError, which would end this thread
                logging.getLogger("cmdbuf").exception("a submission's callback raised")
    return bool(ended)


def ends_soon(pending: PendingSubmission, timeout: float) -> bool:
    """Wait for a submission, or return False if it has not begun in `timeout` seconds.

    One that has not begun may be behind a user event that only the caller can set.
    """
    deadline = time.monotonic() + (0 if pending.is_gated() else timeout)
    while not pending.poll():
        if not pending.has_begun() and time.monotonic() > deadline:
            return False
        time.sleep(_SHORTEST_SLEEP)
    return True


def ends_before_exit(pending: PendingSubmission) -> bool:
    """Wait for a submission, or return False if the program exits while it is held up."""
    while threading.main_thread().is_alive():
        if pending.has_ended():
            return True
        time.sleep(_LONGEST_SLEEP)
    return ends_soon(pending, _EXIT_TIMEOUT)


def _forget_after_fork() -> None:
    """Forget the parent's submissions, which never end without the driver's threads."""
    global _lock, _watcher
    _inherited.extend([*in_flight, *_watched.items()])  # freeing them now would call the driver
    in_flight.clear()
    _watched.clear()
    _lock, _watcher = threading.RLock(), None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_after_fork)


def let_work_end() -> None:
    """Wait for all submissions that no user event holds back."""
    gated: set[Queue] = set()
    timeout = _EXIT_TIMEOUT
    for pending in list(in_flight):
        if pending.is_gated():
            gated.update(queue for queue in pending.queues if queue.in_order)
        elif gated.isdisjoint(pending.queues):
            if ends_soon(pending, timeout):
                pending.settle()
            else:
                timeout = 0


@atexit.register
def leave() -> None:
    """Let running work end at exit, since drivers crash if the process is torn down under it."""
    _leaving.set()
    if (watcher := _watcher) and watcher.is_alive():
        watcher.join(_EXIT_TIMEOUT)
    let_work_end()
    _call_back()
    # What can never run is never freed: releasing its queue would wait for it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(in_flight)))
