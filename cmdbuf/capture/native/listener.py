"""Receive the OpenCL calls of a capturing thread, and make sure that none was missed."""

import ctypes
import sys
import threading
from collections import Counter, defaultdict
from ctypes import c_size_t, c_void_p

import pyopencl as cl

from cmdbuf.capture.native import loaders
from cmdbuf.capture.native.calls import NativeCalls
from cmdbuf.capture.session import Session
from cmdbuf.layer.native import Note, mark, shim

# PyOpenCL's calls come through the capture's handlers, which record them themselves.
_NOT_NATIVE = (
    *("pyopencl.", "cmdbuf.opencl.", "cmdbuf.replay."),
    *("cmdbuf.capture.hooks.", "cmdbuf.capture.observers."),
)
_work_counters = defaultdict[int, c_size_t](
    c_size_t
)  # by queue. The shim may write to them at any time
_listeners: dict[int, "Listener"] = {}  # by thread
_vendors_enqueue = (ctypes.c_char * 64).in_dll(shim, "cmdbuf_vendors_enqueue")


class Listener:
    """Pass the calls that the layer reports for this thread on to one session."""

    def __init__(self, session: Session) -> None:
        self._session, self._calls = session, NativeCalls(session)
        self._thread = threading.get_ident()
        self._outer = _listeners.get(self._thread)
        self._work_seen = Counter[int]()
        self._has_native_work = False
        loaders.why_layer_is_missing()
        self._loader_count = loaders.known_count()
        for queue in self._calls.queues:
            mark(queue, Note.WORK_COUNTER, bytes(c_void_p(ctypes.addressof(_work_counters[queue]))))
        self._before = {queue: _work_counters[queue].value for queue in self._calls.queues}

    def start(self) -> None:
        _listeners[self._thread] = self
        shim.cmdbuf_listen(id(_on_call))

    def stop(self) -> None:
        """Stop receiving calls. This may be called twice, or by the collector on another thread."""
        if _listeners.get(self._thread) is not self:
            return
        if self._outer:
            _listeners[self._thread] = self._outer
            return
        del _listeners[self._thread]
        if self._thread == threading.get_ident():
            shim.cmdbuf_listen(None)

    def check(self) -> None:
        """Refuse the capture if native code may have enqueued work that was not reported."""
        session, refuse = self._session, self._session.diagnostics.refuse
        if fault := loaders.why_layer_is_missing():
            refuse(f"what native code enqueues cannot be seen: {fault}")
        elif loaders.known_count() > self._loader_count:
            refuse("a library brought its own OpenCL loader during the capture. Import it before")
        is_all = all(
            _work_counters[q].value == n + self._work_seen[q] for q, n in self._before.items()
        )
        if not is_all and not session.diagnostics.refusals:
            refuse(
                "native code enqueued work on the captured queue from another thread, which the "
                "recording lacks. Enqueue it from the capturing thread"
            )
        if session.permissions.allow_queue_handle:
            return
        if name := _vendors_enqueue.value.decode():
            refuse(
                f"a library has looked up {name}, and work that is enqueued with a vendor's "
                "function cannot be seen. Pass allow_queue_handle=True if the capture has none"
            )
        if session.queue_exposed_at and not self._has_native_work:
            refuse(
                "this takes the queue's raw handle, but no work came through the OpenCL loader. "
                "Pass allow_queue_handle=True if nothing is enqueued through the handle",
                line=session.queue_exposed_at[0],
            )

    def on_call(self, name: str, words: list[int], is_work: bool, result: int, caller: str) -> None:
        """Record one call, unless it came from PyOpenCL or cmdbuf, and count it if it is work."""
        session = self._session
        if not session.is_busy and not f"{caller}.".startswith(_NOT_NATIVE):
            self._has_native_work |= is_work
            try:
                with session.busy():
                    self._calls.dispatch(name, words, result)
            except BaseException as error:
                code = error.code if isinstance(error, cl.Error) else cl.status_code.INVALID_VALUE
                session.diagnostics.refuse(f"a native call cannot be recorded: {error!r}", code)
                if not isinstance(error, Exception):
                    raise  # the shim keeps it until the library has returned
        self._work_seen[words[0]] += (
            is_work  # last, so that a call which Ctrl-C cuts short is missed
        )


def _on_call(name: str, is_work: int, result: int, *words: int) -> None:
    if listener := _listeners.get(threading.get_ident()):
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        listener.on_call(name, list(words), bool(is_work), result, caller)
