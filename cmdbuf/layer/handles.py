"""Keep the objects behind the handles that the layer gives out."""

import itertools
import json
import os
import threading
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.buffer import CommandBuffer
from cmdbuf.errors import Code, Error
from cmdbuf.layer.deferred_free import SubmissionList
from cmdbuf.layer.native import Kernels, require, shim
from cmdbuf.layer.shortcut import Shortcut
from cmdbuf.record.points import SyncPoint

OPTIONS: dict[str, Any] = json.loads(os.environ.get("CMDBUF_LAYER_OPTIONS", "{}"))

# Handles are never reused, so a stale one is refused and not mistaken for another.
_new_handles = itertools.count(0x1000, 16)
_lock = threading.RLock()


@attrs.define
class Buffer:
    """Hold what lies behind a cl_command_buffer_khr."""

    buffer: CommandBuffer
    properties: Any
    promises_no_more_groups: bool
    handle: int = attrs.field(factory=_new_handles.__next__)
    references: int = 1
    kernels: Kernels = attrs.Factory(Kernels)
    commands: list[int] = attrs.Factory(list)
    submissions: SubmissionList = attrs.Factory(SubmissionList)
    shortcut: Shortcut = attrs.Factory(lambda self: Shortcut(self.buffer), takes_self=True)

    def close_shortcut(self) -> None:
        """End a series of shortcut enqueues, and keep the submission that stands for them."""
        with self.shortcut.lock:
            if pending := self.shortcut.close():
                self.submissions.add(pending)

    def add_command(self, command: "MutableCommand") -> int:
        """Keep a mutable command, and return its new handle."""
        self.commands.append(handle := next(_new_handles))
        _commands[handle] = command
        return handle


@attrs.define
class MutableCommand:
    """Hold what lies behind a cl_mutable_command_khr."""

    owner: Buffer
    point: SyncPoint
    kernel: cl.Kernel
    properties: Any
    has_local_size: bool  # from the program, and not from reqd_work_group_size


_buffers: dict[int, Buffer] = {}
_commands: dict[int, MutableCommand] = {}


def register(entry: Buffer) -> int:
    """Keep a new buffer, and return its handle."""
    _buffers[entry.handle] = entry
    return entry.handle


def buffer_of(handle: int) -> Buffer:
    """Return the buffer with this handle, or raise if there is none."""
    if (entry := _buffers.get(handle)) is None:
        raise Error(Code.INVALID_COMMAND_BUFFER_KHR, "a handle is not valid")
    return entry


def close_shortcuts() -> None:
    """Close every buffer's shortcut, since at exit only pending submissions are waited for."""
    for entry in list(_buffers.values()):
        entry.close_shortcut()


def command_of(handle: int | None) -> MutableCommand:
    """Return the mutable command with this handle, or raise if there is none."""
    require(handle in _commands, Code.INVALID_MUTABLE_COMMAND_KHR)
    return _commands[handle or 0]


def add_references(handle: int, change: int) -> None:
    """Change a buffer's reference count, and release the buffer if that reaches zero."""
    with _lock:
        entry = buffer_of(handle)
        entry.references += change
        if entry.references:
            return
        del _buffers[handle]
        for command in entry.commands:
            del _commands[command]
    entry.close_shortcut()
    entry.buffer.release()
    entry.submissions.free_when_ended()
    shim.cmdbuf_sweep_events()
