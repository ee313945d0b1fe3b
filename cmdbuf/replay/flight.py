"""The submissions in flight: freeing them as they end, calling back, and leaving at exit."""

import atexit
import ctypes
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import pyopencl as cl

from cmdbuf.opencl.lanes import Lane

if TYPE_CHECKING:
    from cmdbuf.replay.submission import Ledger, Submission

Callback = Callable[["Submission"], object]

STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_FEW = 32
_SHORTEST_NAP, _LONGEST_NAP = 50e-6, 2e-3
# At exit, how long to wait for a submission that may be behind somebody's unset user event.
_EXIT_PATIENCE = 3.0

_lock = threading.RLock()  # for the watcher; each use of the other collections is atomic
_in_flight: OrderedDict["Submission", None] = OrderedDict()
_sweep_at = _FEW
_with_wait_lists: set["Submission"] = set()
_watched: dict["Submission", list[Callback]] = {}
_watcher: threading.Thread | None = None
_leaving = threading.Event()


def add(submission: "Submission") -> None:
    _in_flight[submission] = None
    if submission._gates:
        _with_wait_lists.add(submission)
    if len(_in_flight) >= _sweep_at:
        _sweep()


def remove(submission: "Submission") -> None:
    _in_flight.pop(submission, None)
    _with_wait_lists.discard(submission)


def reap() -> None:
    """Free submissions from the oldest on, up to the first that has not ended."""
    with suppress(RuntimeError):  # another thread has just added one, and will look in its turn
        while (oldest := next(iter(_in_flight), None)) and oldest._has_ended():
            oldest._settle()


def _sweep() -> None:
    """Free all that have ended. It is next due when they have doubled, so each costs O(1)."""
    global _sweep_at
    for submission in list(_in_flight):
        status = submission.event.get_info(STATUS)
        if status == 0 and not submission._gates:  # the common case, with no failure to look for
            _in_flight.pop(submission, None)
            submission._kept = None
        elif status <= 0:
            submission._settle()
    _sweep_at = 2 * len(_in_flight) + _FEW


def submissions(ledger: "Ledger | None" = None) -> list["Submission"]:
    """Those of one buffer, or all, oldest first."""
    everyone = list(_in_flight)
    return everyone if ledger is None else [each for each in everyone if each._ledger is ledger]


def is_any_gated(lanes: tuple[Lane, ...]) -> bool:
    context = lanes[0].device.context
    return any(each._is_gated() for each in list(_with_wait_lists) if each.context == context)


def watch(submission: "Submission", callback: Callback) -> None:
    """One thread polls for all, since drivers drop or misreport the callbacks of failed events."""
    global _watcher
    with _lock:
        _watched.setdefault(submission, []).append(callback)
        if _watcher is None:
            _watcher = threading.Thread(target=_watch, name="cmdbuf watcher", daemon=True)
            _watcher.start()


def unwatch(submission: "Submission", callback: Callback) -> None:
    with _lock:
        if callback in (callbacks := _watched.get(submission, [])):
            callbacks.remove(callback)
            if not callbacks:
                del _watched[submission]


def _watch() -> None:
    global _watcher
    nap = _SHORTEST_NAP
    while not _leaving.wait(nap):
        started = time.monotonic()
        if _call_back():
            nap = _SHORTEST_NAP
        else:  # at most a tenth of a core, however many are watched
            nap = max(min(2 * nap, _LONGEST_NAP), 10 * (time.monotonic() - started))
        with _lock:
            if not _watched:
                _watcher = None
                return


def _call_back() -> bool:
    ended = [each for each in list(_watched) if each._poll()]
    for submission in ended:
        submission._settle()
        with _lock:
            callbacks = _watched.pop(submission, [])
        for callback in callbacks:
            try:
                callback(submission)
            except Exception:
                logging.getLogger("cmdbuf").exception("a submission's callback raised")
    return bool(ended)


@atexit.register
def leave() -> None:
    """Drivers crash if the process is torn down under running work, so let that work end."""
    _leaving.set()
    if watcher := _watcher:
        watcher.join(_EXIT_PATIENCE)
    gated: set[Lane] = set()
    deadline = time.monotonic() + _EXIT_PATIENCE
    for submission in submissions():
        if submission._is_gated():
            gated.update(lane for lane in submission._lanes if lane.in_order)
        elif gated.isdisjoint(submission._lanes):
            while not (submission._poll() or submission._has_begun()):
                if time.monotonic() > deadline:
                    break
                time.sleep(_LONGEST_NAP)
            else:
                submission._settle()
                deadline = time.monotonic() + _EXIT_PATIENCE
    _call_back()
    # What can never run is never freed: releasing its queue would wait for it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(submissions()))
