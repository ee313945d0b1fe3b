"""Putting Ctrl-C off until a place where the program itself could have met it.

Within a replay or the tracer, it would skip the function's `finally` and `with` blocks. Within a
loop that runs ahead, it would leave the host's stores ahead of the device.
"""

import signal
import sys
import threading
from types import FrameType
from typing import Any, Self

from cmdbuf.ir.sourceline import is_library, is_own


class Postponed:
    """A second Ctrl-C is never put off, nor is one that finds the program's own code running."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._is_due = False

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler = handler
            signal.signal(signal.SIGINT, self._arrive)
        return self

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        self._is_due = not self._is_due and _is_in_cmdbuf(frame)
        if not self._is_due:
            self._handler(number, frame)

    def deliver(self) -> None:
        if self._is_due:
            self._is_due = False
            self._handler(signal.SIGINT, sys._getframe())

    def __exit__(self, *exception: object) -> None:
        if self._handler and signal.getsignal(signal.SIGINT) == self._arrive:
            signal.signal(signal.SIGINT, self._handler)
        self.deliver()


def _is_in_cmdbuf(frame: FrameType | None) -> bool:
    """Or in a library that cmdbuf has called."""
    while frame and not is_own(file := frame.f_code.co_filename):
        if not is_library(file):
            return False
        frame = frame.f_back
    return frame is not None
