"""A convoy: a jitted call's segments and its native calls' commands, held back to go as one.

There is one at a time. It departs when the next stretch makes no such call, when the program gets
an event, or as soon as any code uses its queue in another way, which layer/convoy.c sees to. So no
event ever stands for work that the driver does not have.
"""

import atexit
import ctypes
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from ctypes import c_char_p, c_size_t, c_void_p
from functools import partial
from itertools import compress, islice
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.frontends.jit.ordering import Events
from cmdbuf.frontends.jit.segment import Segment
from cmdbuf.frontends.layer.native import shim
from cmdbuf.frontends.native.parts import Part, joined
from cmdbuf.opencl.queues import Queue

_KEPT_SEGMENTS = 16  # for convoys that begin alike
_REVIEWED_AFTER = 16  # executions, by when a merge has been checked and timed


class _Held(ctypes.Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("queue", "departing_thread", "depart", "give_back")),
        *((name, c_size_t) for name in ("key_count", "handle_count", "byte_count")),
        ("key", c_size_t * 4096),
        ("handles", c_size_t * 512),
        ("scalars", ctypes.c_ubyte * 65536),
    )


def _function(name: str, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(c_size_t, *parameters)((f"cmdbuf_{name}", shim))


_held = _Held.in_dll(shim, "cmdbuf_convoy")
_key, _handles, _scalars = (memoryview(each) for each in (_held.key, _held.handles, _held.scalars))
_hold_row = _function("hold_row", c_size_t, c_size_t, c_char_p, c_size_t, c_size_t)
_expect = _function("expect", c_void_p, c_size_t)
_close = shim.cmdbuf_close_convoy


@attrs.define(eq=False)
class Expectation:
    """The commands that a native call is likely to enqueue."""

    queue: Queue
    commands: Any  # for convoy.c
    parts: dict[int, Part]  # one for each, by number
    segments: dict[bytes, Segment] = attrs.Factory(dict)  # of the convoys that it began, by key
    latest: Segment | None = None  # if it began the latest that it was in
    pays: bool = True

    def give_up(self) -> None:
        """Let go of its kernels, even within its call."""
        self.parts, self.segments, self.latest = {}, {}, None


class _Convoy:
    """The shim adds a part and its row in one call, so no signal can come between them."""

    def __init__(self, first: Expectation) -> None:
        self.queue, self._first = first.queue, first
        self.expectations: list[Expectation] = []
        self._parts: list[Part] = []  # of segments

    def add(self, part: Part, row: bytes) -> bool:
        self._parts.append(part)
        return bool(_hold_row(self.queue.handle, part.number, row, len(part.memory), len(row)))

    def depart(self, *, gives_event: bool = False) -> Any:
        """If Ctrl-C comes before the driver has its work, it stays until the next chance."""
        segment, executions, done = None, 0, None
        try:
            _held.departing_thread = threading.get_ident()
            _expect(None, 0)
            if key := _key[: _held.key_count].tobytes():
                segment = self._first.latest = self._first.segments.get(key) or self._segment(key)
                executions, segment.has_event = segment.executions, gives_event
                row = b"".join((_handles[: _held.handle_count], _scalars[: _held.byte_count]))
                done = segment.submit(row)
            self._close()
        except BaseException as error:
            if isinstance(error, cl.Error) or (segment and segment.executions != executions):
                self._close()
            raise
        finally:
            _held.departing_thread = 0
        if segment and executions == _REVIEWED_AFTER:
            self._review(segment, key)
        return done

    def _close(self) -> None:
        _close()
        _open.clear()

    def _members(self, key: bytes) -> Iterator[tuple[Part, list[int]]]:
        """Each part, with a number for the memory in each of its slots."""
        parts = {part.number: part for part in self._parts}
        parts |= (pair for each in self.expectations for pair in each.parts.items())
        for number in (words := iter(memoryview(key).cast("P"))):
            yield parts[number], list(islice(words, len(parts[number].memory)))

    def _segment(self, key: bytes) -> Segment:
        if len(known := self._first.segments) >= _KEPT_SEGMENTS:
            del known[next(iter(known))]
        return known.setdefault(key, joined(self._members(key), self.queue))

    def _review(self, segment: Segment, key: bytes) -> None:
        """To hold commands back costs as much as a few launches, so some have to have merged."""
        optimized = segment.runner and segment.runner.merging.optimized
        is_native = [part not in self._parts for part, _ in self._members(key) for _ in part.nodes]
        sizes = Counter(launches := optimized.node_of if optimized else ())
        if all(sizes[each] == 1 for each in compress(launches, is_native)):
            for each in self.expectations:
                each.pays = False


_open: dict[None, _Convoy] = {}  # a dict, so that one thread's setdefault wins


def _convoy_for(expectation: Expectation) -> _Convoy | None:
    """None if the one that is open cannot be joined. Hold the queue's lock."""
    convoy = _open.get(None) or _open.setdefault(None, _Convoy(expectation))
    if convoy.queue is not expectation.queue or _held.departing_thread:
        return None
    _held.queue = convoy.queue.handle
    return convoy


def depart() -> None:
    if convoy := _open.get(None):
        with convoy.queue.lock:
            if convoy is _open.get(None) and not _held.departing_thread:
                convoy.depart()


def _leave_to_the_parent() -> None:
    _held.queue = _held.key_count = _held.handle_count = _held.byte_count = 0
    _open.clear()


def on_rebuilding(give_back: Callable[[], None]) -> None:
    """It must outlive every program that is noted as borrowed."""
    _held.give_back = id(give_back)


_held.depart = id(depart)
atexit.register(depart)  # Ctrl-C may have left one open
os.register_at_fork(after_in_child=_leave_to_the_parent)


def call_within(
    expectation: Expectation, function: Any, args: Any, keywords: Any
) -> tuple[Any, bool]:
    """Make a native call. Also returns whether it failed to enqueue all that was expected."""
    lock, count = expectation.queue.lock, len(expectation.parts)
    with lock:
        if convoy := _convoy_for(expectation):
            expectation.latest = None
            convoy.expectations.append(expectation)
            _expect(expectation.commands, count)
    try:
        result = function(*args, **keywords)
    finally:
        taken = _expect(None, 0) if convoy else count
    return result, taken < count


def submitter(segment: Segment, next_call: Callable[[], Expectation | None]) -> Callable[..., Any]:
    """In the place of `segment.submit`, next to a native call."""
    return partial(_submit, segment, Part.of(segment), next_call)


def _submit(
    segment: Segment, part: Part, next_call: Callable[[], Expectation | None], row: bytes,
    *awaited: Events,
) -> Any:  # fmt: skip
    expectation, queue = next_call(), segment.queue
    if segment.has_event or (expectation and expectation.queue is not queue):
        expectation = None
    if (expectation or _open) and segment.can_be_held_back(awaited):
        with queue.lock:
            convoy = _convoy_for(expectation) if expectation else _open.get(None)
            if convoy and convoy.queue is queue and convoy.add(part, row):
                return None if expectation else convoy.depart(gives_event=segment.has_event)
    depart()
    return segment.submit(row, *awaited)
