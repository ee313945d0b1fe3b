"""The handlers that PyOpenCL's calls reach while a capture is open."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import pyopencl as cl

from cmdbuf import buffer
from cmdbuf.errors import CaptureError
from cmdbuf.frontends.capture.diversion import Diversion, Native, Wrapper
from cmdbuf.frontends.capture.session import Order, Session, open_sessions
from cmdbuf.frontends.capture.translations import TRANSLATIONS, Point, Translation, write_buffer
from cmdbuf.opencl import internals, optional
from cmdbuf.opencl.devices import SideQueue
from cmdbuf.opencl.queues import queues_of
from cmdbuf.record.calls import recorder_of
from cmdbuf.record.copying import nest
from cmdbuf.replay.submission import Submission, flight_of


def _listening() -> Session | None:
    session = open_sessions.get(threading.get_ident())
    return None if session is None or session.is_busy else session


@contextmanager
def _busy(session: Session) -> Iterator[None]:
    session.is_busy = True
    try:
        yield
    finally:
        session.is_busy = False


def _admit(queue: Any) -> Session | None:
    """The session that records this thread's work on `queue`, if there is one."""
    for thread, other in list(open_sessions.items()):
        if thread != threading.get_ident() and other.captures(queue):
            other.note_refusal(
                "another thread enqueued work on the captured queue, which the recording lacks. "
                "Enqueue it from the capturing thread, or on a queue of its own"
            )
    session = _listening()
    if session is None or isinstance(queue, SideQueue) or not isinstance(queue, cl.CommandQueue):
        return None
    if session.captures(queue):
        return session
    session.refuse(
        "this is enqueued on a queue that is not captured, so a replay would leave it out. "
        "Capture a list with both queues, or move the work out of the capture"
    )
    return None


def _enqueuing(translation: Translation, names: list[str], original: Native) -> Native:
    def enqueue(*args: Any, **keywords: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | keywords
        session = _admit(queue := given.pop("queue", None))
        if session is None or len(args) > len(names):
            return original(*args, **keywords)
        for name, value in given.items():
            if isinstance(value, Iterator):  # both the call and its translation go through it
                given[name] = list(value)
        with _busy(session):
            result = original(queue, **given)
            event = result[1] if isinstance(result, tuple) else result
            wait_for = given.pop("wait_for", None) or ()
            session.record(partial(translation, session, **given), queue, wait_for, event)
            # Even a transfer that does not block is waited for, once its event is dropped.
            if isinstance(event, cl.NannyEvent) or given.get("is_blocking"):
                session.note_wait([event])
        return result

    return enqueue


def _untranslatable(name: str, session: Session, order: Order, /, **_: Any) -> Point:
    session.refuse(f"enqueue_{name} cannot be replayed. Move it out of the capture")
    return None


def _enqueue_buffer(
    inner: buffer.CommandBuffer, given: Any, wait_for: Any, repeat: Any, events: bool
) -> Submission | None:
    sessions = [_admit(queue.cl) for queue in queues_of(inner.queues if given is None else given)]
    if not all(sessions) or (session := sessions[0]) is None:
        return None
    with _busy(session):
        submission = inner.enqueue(given, wait_for, repeat, events=events)
        flight = flight_of(submission)
        on = [queue.cl for queue in flight.queues]

        def translate(order: Order) -> Point:
            point = nest(recorder_of(inner), session.recorder, on, order["wait_for"], None, repeat)
            session.note_wait(None if len(on) > 1 else ())  # it is one command to each queue
            return point

        session.record(translate, on[0], flight.gates, submission.event)
    return submission


def _caller() -> str:
    """The module that made the call which a handler has been given."""
    frame = sys._getframe(1).f_back
    return str(frame and frame.f_globals.get("__name__"))


def _observing(observe: Callable[..., Any], original: Native) -> Native:
    """For calls that are not enqueues: `observe(session, call, *arguments)` makes the call."""

    def handler(*args: Any, **keywords: Any) -> Any:
        session = _listening()
        if session is None or _caller().startswith(_TRUSTED.get(observe, ())):
            return original(*args, **keywords)
        with _busy(session):
            return observe(session, partial(original, *args, **keywords), *args, **keywords)

    return handler


def _exposing(original: Native) -> Native:
    """For calls by which memory comes to be known by more than its one Python object."""

    def handler(*args: Any, **keywords: Any) -> Any:
        for session in () if _caller().startswith("cmdbuf.") else list(open_sessions.values()):
            for temporary in filter(None, map(session.temporaries.find, args)):
                session.temporaries.pin(temporary)
        return original(*args, **keywords)

    return handler


def _wait(session: Session, call: Native, events: Any, *_: Any, **__: Any) -> Any:
    """A query counts as a wait, since the program may be polling."""
    result = call()
    if isinstance(events, cl.Event | list | tuple):
        session.note_wait([events] if isinstance(events, cl.Event) else events)
    else:
        session.note_wait(None)
    return result


def _set_callback(session: Session, call: Native, *_: Any, **__: Any) -> Any:
    session.refuse("a replay would not call this callback. Use Submission.add_done_callback")
    return call()


def _take_handle(session: Session, call: Native, queue: Any) -> Any:
    if not session.permissions.allow_queue_handle:
        session.refuse(
            "this takes the queue's raw handle, as a native library does to enqueue work that a "
            "capture cannot see. Call the library between two captured buffers, or pass "
            "allow_queue_handle=True if nothing is enqueued through the handle"
        )
    return call()


class _Buffers(NamedTuple):
    """Allocates plain buffers."""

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


def _construct_memory(
    session: Session, call: Native, memory: Any, *args: Any, **named: Any
) -> None:
    """Memory that is made with contents starts each replay with those contents."""
    call()
    _note_allocation(session, memory, None, memory.size)
    if isinstance(memory, optional.SVMPointer):
        return
    host = named.get("hostbuf", args[-1] if args else None)
    flags = memory.flags & (cl.mem_flags.COPY_HOST_PTR | cl.mem_flags.USE_HOST_PTR)
    if not flags or memory.context != session.buffer.context:
        return
    if flags == cl.mem_flags.USE_HOST_PTR and session.is_live(host):
        return
    if flags == cl.mem_flags.USE_HOST_PTR or not isinstance(memory, cl.Buffer):
        session.refuse(
            "a replay cannot make this memory from host data again. Make it before the capture"
        )
    else:
        translate = partial(write_buffer, session, mem=memory, hostbuf=host)
        session.record(translate, session.buffer.queues[0], (), None)
        session.note_wait(None)


_TRUSTED: dict[Any, tuple[str, ...]] = {
    _take_handle: ("cmdbuf.", "pyopencl"),
    **dict.fromkeys([_allocate, _construct_memory], ("cmdbuf.",)),
}
_OBSERVERS: dict[str, Callable[..., Any]] = {
    "wait": _wait,
    "callback": _set_callback,
    "handle": _take_handle,
    "allocate": _allocate,
    "construct": _construct_memory,
}


def _wrappers() -> Iterator[tuple[Any, Wrapper]]:
    natives = internals.enqueue_functions()
    for name in ("nd_range_kernel", "copy_buffer", "fill_buffer", "read_buffer", "write_buffer"):
        if name not in natives:
            raise internals.unrecognised(f"how enqueue_{name} is done", CaptureError)
    for name, (function, names) in natives.items():
        translation = TRANSLATIONS.get(name, partial(_untranslatable, name))
        try:
            passed = dict.fromkeys(set(names) - {"queue", "wait_for"})
            inspect.signature(translation).bind(None, None, **passed)
        except TypeError:
            raise internals.unrecognised(
                f"the parameters of enqueue_{name}", CaptureError
            ) from None
        yield function, partial(_enqueuing, translation, names)
    for role, function in internals.observed_functions():
        yield function, _exposing if role == "expose" else partial(_observing, _OBSERVERS[role])


_diversion = Diversion(_wrappers)


@contextmanager
def installed() -> Iterator[None]:
    with _diversion:
        buffer.enqueue_hook.append(_enqueue_buffer)
        try:
            yield
        finally:
            buffer.enqueue_hook.pop()
