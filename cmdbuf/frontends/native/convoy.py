"""A convoy: a jitted call's segments and its native calls' commands, held back to go as one.

There is one at a time. It departs when the next stretch makes no such call, or as soon as any code
uses its queue or its event in another way, which layer/convoy.c sees to.
"""

import copy
import ctypes
import itertools
import struct
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_size_t, c_void_p
from functools import partial
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.frontends.jit.segment import Events, Segment, recorder_for
from cmdbuf.frontends.layer.native import shim
from cmdbuf.ir.graph import Node
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.internals import swap_events
from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.queues import Queue

_KEPT_SEGMENTS = 16  # for convoys that end alike


class _Held(ctypes.Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("queue", "stand_in", "departing_thread", "depart")),
        *((name, c_size_t) for name in ("part_count", "handle_count", "byte_count")),
        ("parts", c_size_t * 1024),
        ("handles", c_size_t * 4096),
        ("scalars", ctypes.c_ubyte * 65536),
    )


_held = _Held.in_dll(shim, "cmdbuf_convoy")
_scalars = memoryview(_held.scalars)
_hold_row = ctypes.PYFUNCTYPE(ctypes.c_int, c_size_t, c_size_t, c_char_p, c_size_t, c_size_t)(
    ("cmdbuf_hold_row", shim)
)
_expect = ctypes.PYFUNCTYPE(c_size_t, c_void_p, c_size_t)(("cmdbuf_expect", shim))


@attrs.define(eq=False)
class Part:
    """Commands whose slots are given anew each time: first those of memory, then the scalars."""

    nodes: list[Node]
    memory: list[Slot[Any]]
    scalars: list[Slot[Any]]
    temporaries: dict[Slot[Any], Memory] = attrs.Factory(dict)
    number: int = attrs.Factory(itertools.count().__next__)  # by which the shim knows it
    segments: dict[object, Segment] = attrs.Factory(dict)  # of the convoys that end with it


@attrs.define(eq=False)
class Expectation:
    """The commands that a native call is likely to enqueue."""

    queue: Queue
    commands: Any  # for convoy.c
    parts: dict[int, Part]  # one for each, by number
    optimize: bool | None
    stand_in: cl.Event  # which has ended
    segment: Segment | None = None  # of the latest convoy in which these were the last


class _Convoy:
    """The shim adds a part and its row in one call, so no signal can come between them."""

    def __init__(self, first: Expectation) -> None:
        self.queue, self.latest = first.queue, first
        self.parts: dict[int, Part] = {}  # all that it may have
        self._event: cl.Event | None = None

    def event(self, segment: Segment) -> cl.Event:
        """It becomes the real one as the convoy departs."""
        if self._event is None:
            _held.stand_in = self.latest.stand_in.int_ptr
            segment.remember(event := cl.Event.from_int_ptr(_held.stand_in))
            self._event = event
        return self._event

    def add(self, part: Part, row: bytes) -> bool:
        self.parts[part.number] = part
        return bool(_hold_row(self.queue.handle, part.number, row, len(part.memory), len(row)))

    def depart(self, *, gives_event: bool = False) -> Any:
        """If Ctrl-C comes before the driver has its work, it stays until the next chance."""
        segment, executions = None, 0
        try:
            _held.departing_thread = threading.get_ident()
            _expect(None, 0)
            if _held.part_count:
                segment, row = self._segment_and_row()
                executions = segment.executions
                segment.has_event = gives_event or self._event is not None
            done = segment and segment.submit(row)
            self._close(done)
        except BaseException as error:
            if isinstance(error, cl.Error) or (segment and segment.executions != executions):
                self._close(cl.enqueue_marker(self.queue.cl))
            raise
        finally:
            _held.departing_thread = 0
        return done

    def _close(self, done: cl.Event | None) -> None:
        if self._event is not None and done is not None:
            swap_events(self._event, cl.Event.from_int_ptr(done.int_ptr))
        shim.cmdbuf_let_go()
        _open.clear()

    def _segment_and_row(self) -> tuple[Segment, bytes]:
        numbers, distinct = _held.parts[: _held.part_count], dict[int, int]()
        sharing = [
            distinct.setdefault(e, len(distinct)) for e in _held.handles[: _held.handle_count]
        ]
        known, key = self.parts[numbers[-1]].segments, (*numbers, None, *sharing)
        if (segment := known.get(key)) is None:
            if len(known) >= _KEPT_SEGMENTS:
                del known[next(iter(known))]
            parts = [self.parts[number] for number in numbers]
            segment = known[key] = _joined(parts, sharing, self.queue, self.latest.optimize)
        self.latest.segment = segment
        return segment, struct.pack(f"{len(distinct)}N", *distinct) + _scalars[: _held.byte_count]


_open: dict[None, _Convoy] = {}  # a dict, so that one thread's setdefault wins


def _convoy_for(expectation: Expectation) -> _Convoy | None:
    """None if the one that is open cannot be joined. Hold the queue's lock."""
    convoy = _open.get(None) or _open.setdefault(None, _Convoy(expectation))
    if convoy.queue is not expectation.queue or _held.departing_thread:
        return None
    _held.queue = convoy.queue.handle
    return convoy


def depart(*_: object) -> None:
    if convoy := _open.get(None):
        with convoy.queue.lock:
            if convoy is _open.get(None) and not _held.departing_thread:
                convoy.depart()


_held.depart = id(depart)


def call_within(expectation: Expectation, call: Callable[[], Any]) -> tuple[Any, bool]:
    """Make a native call. Also returns whether it failed to enqueue all that was expected."""
    lock, count = expectation.queue.lock, len(expectation.parts)
    with lock:
        if convoy := _convoy_for(expectation):
            convoy.latest.segment, convoy.latest = None, expectation
            convoy.parts |= expectation.parts
            _expect(expectation.commands, count)
    try:
        result = call()
    finally:
        taken = _expect(None, 0) if convoy else count
    return result, taken < count


def submitter(segment: Segment, next_call: Callable[[], Expectation | None]) -> Callable[..., Any]:
    """In the place of `segment.submit`, next to a native call. Make it before any replay."""
    scalars = [slot for slot in segment.slots if type(slot.value) is bytes]
    memory = segment.slots[: len(segment.slots) - len(scalars)]
    temporaries = {slot: slot.value for slot in segment.temporaries}
    part = Part(list(segment.recorder.graph.nodes), memory, scalars, temporaries)
    return partial(_submit, segment, part, next_call)


def _submit(
    segment: Segment, part: Part, next_call: Callable[[], Expectation | None], row: bytes,
    *awaited: Events,
) -> Any:  # fmt: skip
    expectation, queue = next_call(), segment.queue
    stays = expectation is not None and expectation.queue is queue
    if (stays or _open) and not segment.is_gated(awaited):
        with queue.lock:
            convoy = _convoy_for(expectation) if expectation and stays else _open.get(None)
            if convoy and convoy.queue is queue:
                event = convoy.event(segment) if stays and segment.has_event else None
                if convoy.add(part, row):
                    return event if stays else convoy.depart(gives_event=segment.has_event)
    depart()
    return segment.submit(row, *awaited)


def _joined(parts: list[Part], sharing: list[int], queue: Queue, optimize: bool | None) -> Segment:
    """`sharing` numbers the memory in each of the parts' slots."""
    recorder, numbers = recorder_for(queue), iter(sharing)
    memory: dict[int, Slot[Any]] = {}
    scalars: list[Slot[Any]] = []
    temporaries: list[Slot[Any]] = []

    def slot_for(about: Memory) -> Slot[Any]:
        about = copy.copy(about)
        about.handle = about.root = about.space = 2 * (len(memory) + len(temporaries)) + 1
        return Slot(about)

    for part in parts:
        own = {slot: Slot(slot.value) for slot in part.scalars}
        scalars += own.values()
        for slot, number in zip(part.memory, numbers, strict=False):
            own[slot] = memory[number] = memory.get(number) or slot_for(slot.value)
        for slot, about in part.temporaries.items():
            temporaries.append(own.setdefault(slot, slot_for(about)))
        for node in part.nodes:
            recorder.store([Node(node.command.with_slots(own.__getitem__), line=node.line)])
    return Segment(recorder, [*memory.values(), *scalars], temporaries, optimize)
