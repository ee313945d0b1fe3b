"""The objects behind the handles that the layer gives out."""

import itertools
import json
import os
import threading
from collections import deque
from ctypes import c_void_p
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.buffer import CommandBuffer
from cmdbuf.errors import Code
from cmdbuf.frontends.layer.leftovers import Flights
from cmdbuf.frontends.layer.native import Note, adopt, mark, require, shim
from cmdbuf.opencl.driver import retain_event
from cmdbuf.record.points import SyncPoint
from cmdbuf.replay.flight import Flight

OPTIONS: dict[str, Any] = json.loads(os.environ.get("CMDBUF_LAYER_OPTIONS", "{}"))

# Handles are never reused, so a stale one is refused and not mistaken for another.
_new_handles = itertools.count(0x1000, 16)
_lock = threading.RLock()


@attrs.define
class Buffer:
    buffer: CommandBuffer
    properties: Any
    promises_no_more_groups: bool
    handle: int = attrs.field(factory=_new_handles.__next__)
    references: int = 1
    kernels: dict[int, cl.Kernel] = attrs.Factory(dict)  # which are slow to wrap
    commands: list[int] = attrs.Factory(list)
    flights: Flights = attrs.Factory(Flights)

    def kernel(self, handle: int) -> cl.Kernel:
        if handle not in self.kernels:
            self.kernels[handle] = adopt(cl.Kernel, handle, Code.INVALID_KERNEL)
        return self.kernels[handle]

    def add_command(self, command: "MutableCommand") -> int:
        self.commands.append(handle := next(_new_handles))
        _commands[handle] = command
        return handle


@attrs.define
class MutableCommand:
    owner: Buffer
    point: SyncPoint
    kernel: cl.Kernel
    properties: Any
    has_local_size: bool  # from the program, and not from reqd_work_group_size


_buffers: dict[int, Buffer] = {}
_commands: dict[int, MutableCommand] = {}


def register(entry: Buffer) -> int:
    _buffers[entry.handle] = entry
    return entry.handle


def buffer_of(handle: int) -> Buffer:
    require(handle in _buffers, Code.INVALID_COMMAND_BUFFER_KHR)
    return _buffers[handle]


def command_of(handle: int | None) -> MutableCommand:
    require(handle in _commands, Code.INVALID_MUTABLE_COMMAND_KHR)
    return _commands[handle or 0]


def add_references(handle: int, change: int) -> None:
    with _lock:
        entry = buffer_of(handle)
        entry.references += change
        if entry.references:
            return
        del _buffers[handle]
        for command in entry.commands:
            del _commands[command]
    entry.buffer.release()
    entry.flights.free_when_ended()
    _sweep_events()


# The events given to the program, with the first of each submission. Holding an event keeps its
# address from being reused while the shim has a note on it.
_events: deque[tuple[cl.Event, cl.Event]] = deque()


def publish(flight: Flight) -> int:
    """The submission's event, with a reference that is the program's."""
    event, first = flight.last, flight.first
    mark(event.int_ptr, Note.FIRST_EVENT, bytes(c_void_p(first.int_ptr)))
    retain_event(event.int_ptr)
    _sweep_events()
    _events.append((event, first))
    return event.int_ptr


def _sweep_events() -> None:
    """Let go of those that only we hold. Each sweep stops at its third live one, to cost O(1)."""
    live: list[tuple[cl.Event, cl.Event]] = []
    with _lock:
        while _events and len(live) < 3:
            event, _ = pair = _events.popleft()
            if event.reference_count > 1:
                live.append(pair)
            else:
                shim.cmdbuf_forget(event.int_ptr)
        _events.extend(live)
