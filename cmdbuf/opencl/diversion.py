"""Divert the calls of PyOpenCL's native functions to handlers, for a while.

Replacing attributes would miss a function that was imported by name or bound earlier. So the
function object stays, and only the entry point inside it changes.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cmdbuf.errors import CaptureError
from cmdbuf.opencl import _divert
from cmdbuf.opencl.internals import unrecognised

Native = Callable[..., Any]
# Given a way to call the function as it was, returns what to call in its place.
Wrapper = Callable[[Native], Native]

CMDBUF = ("cmdbuf.",)
CMDBUF_OR_PYOPENCL = ("cmdbuf.", "pyopencl")

_VECTORCALL_OFFSET_FIELD = 7 * ctypes.sizeof(ctypes.c_void_p)  # within PyTypeObject


def is_called_by(packages: tuple[str, ...]) -> bool:
    """Return whether the diverted call came from one of these packages. Only a handler may ask."""
    frame = sys._getframe(1).f_back
    return str(frame and frame.f_globals.get("__name__")).startswith(packages)


def entry_point(function: Any) -> ctypes.c_size_t:
    """Return the field of a native function object that holds the address of its C code."""
    kind = type(function)
    offset = ctypes.c_ssize_t.from_address(id(kind) + _VECTORCALL_OFFSET_FIELD).value
    if kind.__name__ not in ("nb_func", "nb_method") or not 0 < offset < kind.__basicsize__:
        raise unrecognised(f"{function!r}, which another tool may have patched,", CaptureError)
    return ctypes.c_size_t.from_address(id(function) + offset)


class _Entry(NamedTuple):
    """A function's entry point, with its handler while it is diverted and its state otherwise."""

    function: Any
    field: ctypes.c_size_t
    handler: Native
    usual_address: int
    usual_handler: Native | None  # of a diversion that is never released


class Diversion:
    """Keep a set of functions diverted for as long as anyone holds it.

    Holders are named rather than counted, so a release is right wherever Ctrl-C cut in before it.
    Two diversions may share a function only if the one that is held first is never released.
    """

    def __init__(self, wrappers: Callable[[], Iterable[tuple[Any, Wrapper]]]) -> None:
        self._wrappers = wrappers
        self._entries: list[_Entry] = []
        self._holders: set[object] = set()
        self._lock = threading.RLock()  # the collector may end a capture that was never left

    def hold(self, holder: object) -> None:
        """Divert the functions, until every holder has been released."""
        with self._lock:
            if not self._entries:
                self._entries = [self._prepare(*pair) for pair in dict(self._wrappers()).items()]
            self._holders.add(holder)
            for entry in self._entries:
                _divert.handlers[entry.function] = entry.handler
                entry.field.value = _divert.trampoline

    def release(self, holder: object) -> None:
        """Remove a holder, if it is one, and restore the functions if it was the last."""
        with self._lock:
            self._holders.discard(holder)
            for entry in () if self._holders else self._entries:
                self._restore(entry)

    @staticmethod
    def _restore(entry: _Entry) -> None:
        entry.field.value = entry.usual_address
        if entry.usual_handler:
            _divert.handlers[entry.function] = entry.usual_handler

    @staticmethod
    def _prepare(function: Any, wrapper: Wrapper) -> _Entry:
        field = entry_point(function)
        usual = _divert.handlers[function] if field.value == _divert.trampoline else None
        handler = wrapper(usual or _divert.bypass(function, field.value))
        return _Entry(function, field, handler, field.value, usual)
