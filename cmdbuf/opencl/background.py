"""Compile on another thread, one job at a time, so that no call of the program's has to wait."""

import os
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")

_running = threading.RLock()  # held by the job that is at work
_threads: set[threading.Thread] = set()


class _Cancelled(BaseException):
    """The program has ended, so the job is of no more use."""


class Job(Generic[Result]):
    """Work that begins at once on a thread of its own, for which the program's exit waits."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self.has_ended = False
        self.result: Result | None = None
        self.fault: str | None = None  # why there is none
        self.seconds = 0.0  # that its thread has run for
        thread = threading.Thread(
            target=self._run, args=[work], name="cmdbuf compiler", daemon=False
        )
        _threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:  # as when Python is shutting down
            _threads.discard(thread)
            self.has_ended, self.fault = True, str(error)

    def _run(self, work: Callable[[], Result]) -> None:
        with _running:
            try:
                stop_if_unwanted()
                self.result = work()
            except (Exception, _Cancelled) as error:
                self.fault = str(error) or repr(error)
            self.seconds, self.has_ended = time.thread_time(), True
        _threads.discard(threading.current_thread())


def stop_if_unwanted() -> None:
    """End this thread's job, if it has one and the program has ended."""
    if threading.current_thread() in _threads and not threading.main_thread().is_alive():
        raise _Cancelled


def is_busy() -> bool:
    return bool(_threads)


def wait_for_all() -> None:
    """Wait for the jobs of other threads."""
    if threading.current_thread() not in _threads:
        for thread in filter(threading.Thread.is_alive, list(_threads)):
            thread.join()


def _begin_child() -> None:
    _threads.clear()
    _running.release()


# A child would inherit the locks that a job holds, of Python's and of the driver's.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_running.acquire, after_in_parent=_running.release, after_in_child=_begin_child
    )
