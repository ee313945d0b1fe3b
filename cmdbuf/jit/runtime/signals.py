"""Putting signals off until a place where the program itself could have met them.

Within a replay or the tracer, a handler that raises would skip the function's `finally` and `with`
blocks. Within a loop that runs ahead, it would find the host's stores behind the device.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds enums, at ten times the cost
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from itertools import compress, pairwise
from types import FrameType
from typing import Any, Self

from cmdbuf.ir.sourceline import is_library
from cmdbuf.jit.runtime.callers import is_in_residual_call
from cmdbuf.jit.runtime.tracebacks import is_ours

_SIGNALS = tuple(_signal.valid_signals())


class DeferredSignals:
    """Puts signal handlers off while it is entered.

    A second Ctrl-C is never put off, nor is a signal that finds the program's code running.
    """

    def __init__(self, *, is_final: bool = False) -> None:
        """One that `is_final` delivers where the program is whole, so no outer one has a say."""
        self._is_final = is_final
        self.due: dict[int, None] = {}
        self.hurry: Callable[[], object] | None = None  # called when one is put off
        self._handlers: dict[int, Any] = {}
        self._is_open = False  # the program may have kept our handler, and put it back later

    def __enter__(self) -> Self:
        self._is_open = True
        if threading.get_ident() == threading.main_thread().ident:
            try:
                for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
                    self._handlers[number] = _signal.getsignal(number)
                    _signal.signal(number, self._arrive)
                    for outer in self._outer_ones(number):
                        if number in outer.due:
                            self.due[number] = outer.due.pop(number)
            except BaseException:  # from a handler that was still in its place
                self.__exit__()
                raise
        return self

    def _outer_ones(self, number: int) -> list["DeferredSignals"]:
        """Return those that would put a signal off again, if this one passes them by."""
        found = [self]
        while self._is_final and isinstance(
            outer := getattr(found[-1]._handlers.get(number), "__self__", None), DeferredSignals
        ):
            found.append(outer)
        return found[1:]

    def _handler_of(self, number: int) -> Any:
        return [self, *self._outer_ones(number)][-1]._handlers[number]

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        is_urgent = number == _signal.SIGINT and number in self.due
        if is_urgent or not self._is_open or not _is_in_cmdbuf(frame):
            self.due.pop(number, None)
            self._handler_of(number)(number, frame)
            return
        self.due[number] = None
        if self.hurry:
            self.hurry()

    def deliver(self) -> None:
        if self.due:
            del self.due[number := next(iter(self.due))]
            try:
                self._handler_of(number)(number, sys._getframe())
            finally:
                self.deliver()

    def __exit__(self, *exception: object) -> None:
        try:
            self._put_back()
        except BaseException:  # from one that is back in its place
            self.__exit__()
            raise
        self._is_open = False
        self.deliver()

    def _put_back(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._arrive:
                _signal.signal(number, handler)


def _is_in_cmdbuf(frame: FrameType | None) -> bool:
    """Return whether a frame is ours, a library's that we called, or has only just begun."""
    while frame and not is_ours(frame.f_code):
        is_programs = frame.f_lasti > 0 and not is_library(frame.f_code.co_filename)
        if is_programs or is_in_residual_call(frame):
            return False
        frame = frame.f_back
    return frame is not None


def is_from_handler(error: BaseException) -> bool:
    """Return whether a signal's handler raised an error. It has the frame that it stopped."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in pairwise(frames):
        names, star, _, values = inspect.getargvalues(frame)
        given = *map(values.get, names), *values.get(star or "", ())
        if any(each is caller for each in given):
            return True
    return False
