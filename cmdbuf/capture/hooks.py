"""Divert PyOpenCL's enqueue functions, and enqueues of command buffers, into an open capture."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyopencl as cl

from cmdbuf import buffer
from cmdbuf.capture.enqueue_hooks import CapturedEnqueueHooks
from cmdbuf.capture.observers import OBSERVERS
from cmdbuf.capture.scope import Scope
from cmdbuf.capture.session import Order, Session, memory_of, other_sessions, own_session
from cmdbuf.capture.tracking import Tracking, is_capturing, notes_of
from cmdbuf.capture.translations import (
    Point,
    Translation,
    note_host_transfers,
    translation_of,
)
from cmdbuf.errors import CaptureError
from cmdbuf.opencl import internals
from cmdbuf.opencl.devices import SideQueue
from cmdbuf.opencl.diversion import Diversion, Native, Wrapper
from cmdbuf.opencl.memory import MEMORY_TYPES, Storage, describe
from cmdbuf.opencl.queues import queues_of
from cmdbuf.record.calls import recorder_of
from cmdbuf.record.copying import nest
from cmdbuf.replay.submission import Submission, pending_of


def _session_for(
    queue: Any, operands: Callable[[], Iterable[Storage] | None], name: str
) -> Session | None:
    """Return the session that records this thread's work on `queue`, if there is one.

    Work that some open capture would miss is reported to that capture.
    """
    if isinstance(queue, SideQueue) or not isinstance(queue, cl.CommandQueue):
        return None
    for other in other_sessions():
        if other.captures(queue):
            other.diagnostics.refuse(
                "another thread enqueued work on the captured queue, which the recording lacks. "
                "Enqueue it from the capturing thread"
            )
        elif not is_capturing():
            other.note_order(None)  # that thread may pass an event on to the capturing one
            is_let_through = name.startswith("read_") and other.permissions.allow_reads
            if not is_let_through and (used := operands()) is not None:
                other.other_threads.note(used, is_launch=name == "nd_range_kernel")
    session = own_session()
    if session is None or session.captures(queue):
        return session
    session.diagnostics.refuse(
        "this is enqueued on a queue that is not captured, so a replay would leave it out. "
        "Capture a list with both queues, or move the work out of the capture"
    )
    return None


def _operands_among(given: Iterable[Any]) -> list[Storage] | None:
    """Return the memory among a call's arguments, or None if the call only orders others."""
    values = list(given)
    kernels = [each for each in values if isinstance(each, cl.Kernel)]
    values += (value for kernel in kernels for value in notes_of(kernel).values_set())
    memory = [e for e in values if isinstance(e, MEMORY_TYPES)]
    return list(map(describe, memory)) if memory or kernels else None


def _enqueuing(name: str, translation: Translation, names: list[str], original: Native) -> Native:
    """Return the handler for an enqueue function, which calls it and then records the command."""

    def enqueue(*args: Any, **keywords: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | keywords
        queue = given.pop("queue", None)
        session = _session_for(queue, partial(_operands_among, given.values()), name)
        if session is None or len(args) > len(names):
            return original(*args, **keywords)
        for key, value in given.items():
            if isinstance(value, Iterator):  # both the call and its translation go through it
                given[key] = list(value)
            elif key != "hostbuf":
                session.live.note_value(value, f"the {key} of enqueue_{name}")
        with session.busy():
            result = original(queue, **given)
            event = result[1] if isinstance(result, tuple) else result
            wait_for = given.pop("wait_for", None) or ()
            session.record(partial(translation, session, **given), queue, wait_for, event)
            if given.get("is_blocking", "is_blocking" in names):
                session.note_wait([event])
            elif isinstance(event, cl.NannyEvent):  # it is waited for once it is dropped
                session.note_order([event])
        return result

    return enqueue


def _enqueue_buffer(
    inner: buffer.CommandBuffer, given: Any, wait_for: Any, repeat: Any, events: bool, until: Any
) -> Submission | None:
    """Enqueue a command buffer and nest it in this thread's capture. Without one, return None."""
    recorder = recorder_of(inner)
    queues = queues_of(inner.queues if given is None else given)
    sessions = [
        _session_for(queue.cl, partial(memory_of, recorder.graph), "command_buffer")
        for queue in queues
    ]
    if not all(sessions) or (session := sessions[0]) is None:
        return None
    if until is not None:
        session.diagnostics.refuse(
            "enqueue(until=) stops when its flag is set, but a replay of the capture could not "
            "stop there. Move it out of the capture"
        )
    session.live.note_value(repeat, "repeat")
    with session.busy():
        submission = inner.enqueue(given, wait_for, repeat, events=events, until=until)
        pending = pending_of(submission)
        on = [queue.cl for queue in pending.queues]
        if recorder.enqueue_hooks:
            session.note_order(None)  # its wait list leaves out the events that had ended

        def translate(order: Order) -> Point:
            point = nest(recorder, session.recorder, on, order["wait_for"], None, repeat)
            session.note_order(None if len(on) > 1 else ())  # it is one command to each queue
            note_host_transfers(session, recorder.graph)
            return point

        session.record(translate, on[0], pending.gates, submission.event)
        session.note_submission(pending)
        if (
            isinstance(recorder.enqueue_hooks, CapturedEnqueueHooks)
            and recorder.enqueue_hooks.blocks
        ):
            session.note_wait([submission.event])
    return submission


def _wrappers() -> Iterator[tuple[Any, Wrapper]]:
    natives = internals.enqueue_functions()
    for name in ("nd_range_kernel", "copy_buffer", "fill_buffer", "read_buffer", "write_buffer"):
        if name not in natives:
            raise internals.unrecognised(f"how enqueue_{name} is done", CaptureError)
    for name, (function, names) in natives.items():
        yield function, partial(_enqueuing, name, translation_of(name, names), names)
    for role, function in internals.observed_functions():
        yield function, OBSERVERS[role]


_diversion = Diversion(_wrappers)
# What receives C libraries' calls for a session, once track_native_calls() has been called.
native_listener: Callable[[Session], Any] | None = None


class Listening(Scope[None]):
    """Record this thread's calls in a session, for the length of a `with` block."""

    def __init__(self, session: Session) -> None:
        self._session, self._tracking = session, Tracking()
        self._hook = partial(_enqueue_buffer)  # a new object, so that only ours is removed
        self._native: Any = None

    def begin(self) -> None:
        _diversion.hold(self._hook)
        self._tracking.begin()
        buffer.interceptors.append(self._hook)
        if native_listener:
            self._native, self._session.tracks_native_calls = native_listener(self._session), True
            self._native.start()
        self._session.open()

    def end(self) -> None:
        self._session.close()
        if self._native:
            self._native.stop()
            self._native.check()
        self._session.check()
        self.abandon()

    def abandon(self) -> None:
        self._session.close()
        if self._native:
            self._native.stop()
        if self._hook in buffer.interceptors:
            buffer.interceptors.remove(self._hook)
        self._tracking.abandon()
        _diversion.release(self._hook)
