"""The objects behind the handles that the layer gives out."""

import itertools
import json
import os
import threading
from ctypes import c_void_p
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.buffer import CommandBuffer
from cmdbuf.errors import Code
from cmdbuf.frontends.layer.native import Note, adopt, mark, require, shim
from cmdbuf.opencl.driver import retain_event
from cmdbuf.record.points import SyncPoint
from cmdbuf.replay.submission import Submission, flight_of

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
    _sweep_events()


# The events given to the program, with the first of each submission. Holding an event keeps its
# address from being reused while the shim has a note on it.
_events: list[tuple[cl.Event, cl.Event]] = []
_sweep_at = 16


def publish(submission: Submission) -> int:
    """The submission's event, with a reference that is the program's."""
    event, first = submission.event, flight_of(submission).first
    mark(event.int_ptr, Note.FIRST_EVENT, bytes(c_void_p(first.int_ptr)))
    retain_event(event.int_ptr)
    with _lock:
        _events.append((event, first))
        if len(_events) >= _sweep_at:
            _sweep_events()
    return event.int_ptr


def _sweep_events() -> None:
    global _events, _sweep_at
    with _lock:
        needed = []
        for event, first in _events:
            if event.reference_count > 1:
                needed.append((event, first))
            else:
                shim.cmdbuf_forget(event.int_ptr)
        _events, _sweep_at = needed, 2 * len(needed) + 16
