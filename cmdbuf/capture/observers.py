"""Handle those of PyOpenCL's calls that enqueue no work, but bear on a capture."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyopencl as cl

from cmdbuf.capture.live import as_array
from cmdbuf.capture.session import Session, open_sessions, other_sessions, own_session
from cmdbuf.capture.tracking import is_capturing
from cmdbuf.capture.translations import write_buffer
from cmdbuf.ir.sourceline import user_line
from cmdbuf.opencl import optional
from cmdbuf.opencl.diversion import CMDBUF, CMDBUF_OR_PYOPENCL, Native, Wrapper, is_called_by
from cmdbuf.opencl.internals import WeakObject


def _observing(observe: Callable[..., Any], original: Native) -> Native:
    """Return a handler that has `observe(session, call, *arguments)` make a captured call."""

    def handler(*args: Any, **keywords: Any) -> Any:
        session = own_session()
        if session is None or is_called_by(CMDBUF):
            return original(*args, **keywords)
        with session.busy():
            return observe(session, partial(original, *args, **keywords), *args, **keywords)

    return handler


def _waiting(original: Native) -> Native:
    """Return the handler for a wait. A query counts as one, since the program may be polling."""

    def handler(subject: Any, /, *args: Any, **keywords: Any) -> Any:
        result = original(subject, *args, **keywords)
        if session := own_session():
            events = [subject] if isinstance(subject, cl.Event) else subject
            # An Array waits for old events now and then, which no program can count on.
            is_incidental = sys._getframe(1).f_code.co_name == "add_event"
            with session.busy():
                note = session.note_order if is_incidental else session.note_wait
                note(events if isinstance(events, list | tuple) else None)
        for other in () if is_capturing() else other_sessions():
            other.note_order(None)  # the capturing thread may be waiting for this one
        return result

    return handler


def _exposing(original: Native, *, is_raw: bool = False) -> Native:
    """Return the handler for a call after which more than one Python object refers to memory."""

    def handler(*args: Any, **keywords: Any) -> Any:
        for session in () if is_called_by(CMDBUF) else list(open_sessions.values()):
            for temporary in filter(None, map(session.temporaries.find, args)):
                session.temporaries.pin(temporary)
        own = own_session() if is_raw and not is_called_by(CMDBUF_OR_PYOPENCL) else None
        if own and own.tracks_native_calls:
            own.exposed[original(*args)] = WeakObject(args[0])
        elif own and not (own.permissions.allow_queue_handle or own.permissions.is_proved):
            own.lasting_diagnostics.refuse(
                "this takes the raw handle of memory, as a native library does to enqueue work "
                "that a replay would leave out. Pass allow_queue_handle=True if there is none"
            )
        return original(*args, **keywords)

    return handler


def _taking_handle(original: Native) -> Native:
    """Return the handler for `queue.int_ptr`, with which native code could enqueue unseen."""

    def handler(queue: Any) -> Any:
        if not is_called_by(CMDBUF_OR_PYOPENCL):
            for session in [own_session(), *(e for e in other_sessions() if e.captures(queue))]:
                if session and session.tracks_native_calls:
                    session.queue_exposed_at.append(user_line())
                elif session and not session.permissions.allow_queue_handle:
                    session.lasting_diagnostics.refuse(
                        "this takes the queue's raw handle, as a native library does to enqueue "
                        "work that a capture cannot see. Call cmdbuf.track_native_calls() first, "
                        "or pass allow_queue_handle=True if nothing is enqueued through it"
                    )
        return original(queue)

    return handler


def _set_callback(session: Session, call: Native, *_: Any, **__: Any) -> Any:
    session.diagnostics.refuse(
        "a replay would not call this callback. Use Submission.add_done_callback"
    )
    return call()


class _Buffers(NamedTuple):
    """Allocate plain buffers. Two of these are equal if their buffers are of the same kind."""

    context: cl.Context
    flags: int

    def __call__(self, size: int) -> cl.Buffer:
        return cl.Buffer(self.context, self.flags & ~cl.mem_flags.COPY_HOST_PTR, size)


def _note_allocation(session: Session, memory: Any, allocator: Any, size: int) -> None:
    if type(memory) is cl.Buffer:
        is_plain = not memory.flags & cl.mem_flags.USE_HOST_PTR
        allocator = _Buffers(memory.context, memory.flags) if is_plain else None
    if size or allocator is None:
        session.temporaries.note(memory, allocator, size)


def _allocate(session: Session, call: Native, allocator: Any, size: int) -> Any:
    if (memory := call()) is not None:
        _note_allocation(session, memory, allocator, size)
    return memory


def _adopt(session: Session, call: Native, *_: Any, **__: Any) -> Any:
    session.pools.note_adopted(memory := call())
    return memory


def _construct(session: Session, call: Native, memory: Any, *args: Any, **named: Any) -> None:
    call()
    note_constructed(session, memory, named.get("hostbuf", args[-1] if args else None))


def note_constructed(session: Session, memory: Any, host: Any) -> None:
    """Note new memory. If it is made with contents, record an upload of those for each replay."""
    _note_allocation(session, memory, None, memory.size)
    if isinstance(memory, optional.SVMPointer):
        return
    flags = memory.flags & (cl.mem_flags.COPY_HOST_PTR | cl.mem_flags.USE_HOST_PTR)
    if not flags or memory.context != session.buffer.context:
        return
    is_shared = flags == cl.mem_flags.USE_HOST_PTR
    if not isinstance(memory, cl.Buffer) or (is_shared and host not in session.live):
        session.diagnostics.refuse(
            "a replay cannot make this memory from host data again. Make it before the capture"
        )
        return
    # Shared memory is written too: a GPU works on a copy, and would not see new contents.
    contents = as_array(host).ravel("K").view("u1")[: memory.size]
    translate = partial(write_buffer, session, mem=memory, hostbuf=contents)
    session.record(translate, session.buffer.queues[0], (), None)
    session.note_order(None)
    session.live.note_wait()
    if is_shared:
        session.live.note_shared(contents)


OBSERVERS: dict[str, Wrapper] = {
    "wait": _waiting,
    "callback": partial(_observing, _set_callback),
    "handle": _taking_handle,
    "allocate": partial(_observing, _allocate),
    "adopt": partial(_observing, _adopt),
    "construct": partial(_observing, _construct),
    "expose": _exposing,
    "expose raw": partial(_exposing, is_raw=True),
}
