"""Receive the shim's calls, and serve the entry points for a buffer as a whole."""

import atexit
import ctypes
import logging
import os
from collections.abc import Callable
from ctypes import c_int32, c_size_t, c_uint32, c_void_p

import pyopencl as cl

from cmdbuf.archive.memory_table import native_svm_finders
from cmdbuf.buffer import CommandBuffer, Flags, interceptors
from cmdbuf.errors import Code, Error
from cmdbuf.layer import deferred_free, handles, mutable, native, recording
from cmdbuf.layer.handles import OPTIONS, buffer_of
from cmdbuf.layer.launcher import shim_path
from cmdbuf.layer.native import adopt, array, log, require, shim
from cmdbuf.opencl import driver, user_events
from cmdbuf.record.recorder import State
from cmdbuf.replay import watcher
from cmdbuf.replay.submission import pending_of

_FLAGS, _ASSERTS = 0x1293, 0x12B7


def _only_handle(count: int, queues: int) -> int:
    require(count == 1 and queues)
    return c_size_t.from_address(queues).value


def _create(count: int, queues: int, properties: int, _code_out: int) -> int:
    queue = adopt(cl.CommandQueue, _only_handle(count, queues), Code.INVALID_COMMAND_QUEUE)
    found = native.properties(
        properties, {_FLAGS: Flags.MUTABLE | Flags.SIMULTANEOUS_USE, _ASSERTS: 1}
    )
    flags = Flags(found.get(_FLAGS, 0))
    buffer = CommandBuffer(
        queue,
        mutable=Flags.MUTABLE in flags,
        simultaneous_use=Flags.SIMULTANEOUS_USE in flags,
        **OPTIONS.get("limits", {}),
    )
    echo = native.echoed(properties, found)
    return handles.register(handles.Buffer(buffer, echo, bool(found.get(_ASSERTS))))


def _finalize(handle: int) -> None:
    buffer_of(handle).buffer.finalize(OPTIONS.get("optimize", False))


def _enqueue(count: int, queues: int, handle: int, waits: int, events: int, event_out: int) -> None:
    entry = buffer_of(handle)
    shortcut = entry.shortcut
    queue = _only_handle(count, queues) if count or queues else shortcut.home
    with shortcut.lock:
        ends = None if interceptors else shortcut.enqueue(queue, waits, events, bool(event_out))
        first, last = ends or _submit(entry, queue, waits, events)
    if event_out and (code := shim.cmdbuf_give_event(first.int_ptr, last.int_ptr, event_out)):
        raise Error(code, "the layer has run out of host memory")


def _submit(
    entry: handles.Buffer, queue: int, waits: int, events: int
) -> tuple[cl.Event, cl.Event]:
    """Enqueue a buffer as the Python interface does, and return its first and last events."""
    entry.close_shortcut()
    queue_set = entry.shortcut.queue_set_for(queue)
    substitute = None if queue == entry.shortcut.home else queue_set.queues[0].cl
    bad = Code.INVALID_EVENT_WAIT_LIST
    gates = [adopt(cl.Event, each, bad) for each in array(c_size_t, events, waits, bad)]
    pending = pending_of(entry.buffer.enqueue(substitute, gates or None))
    entry.submissions.add(pending)
    if not interceptors:
        entry.shortcut.open_after(pending)
    return pending.first, pending.last


def _get_info(handle: int, name: int, room: int, value: int, size: int) -> None:
    entry = buffer_of(handle)
    buffer = entry.buffer
    answers = {
        0x1294: c_void_p(buffer.queues[0].int_ptr),
        0x1295: c_uint32(1),
        0x1296: c_uint32(entry.references),
        0x1297: c_uint32(State.RECORDING if buffer.state is State.FAILED else buffer.state),
        0x1298: entry.properties,
        0x1299: c_void_p(buffer.context.int_ptr),
    }
    native.answer(answers, name, room, value, size)


_ENTRIES: dict[str, Callable[..., int | None]] = {
    "CreateCommandBuffer": _create,
    "FinalizeCommandBuffer": _finalize,
    "RetainCommandBuffer": lambda handle: handles.add_references(handle, 1),
    "ReleaseCommandBuffer": lambda handle: handles.add_references(handle, -1),
    "EnqueueCommandBuffer": _enqueue,
    "GetCommandBufferInfo": _get_info,
    "UpdateMutableCommands": mutable.update,
    "GetMutableCommandInfo": mutable.get_command_info,
    "FreeDeferred": deferred_free.free_ended,
    **recording.ENTRIES,
}


def _handle(name: str, *words: int) -> int:
    """Serve one call, and turn any error into an OpenCL code. Ctrl-C is left to the shim."""
    result, code = None, 0
    try:
        result = _ENTRIES[name](*words)
    except cl.Error as error:
        code = error.code
        # C has only the code, and this one is worth its explanation.
        level = logging.WARNING if code == Code.OUT_OF_RESOURCES else logging.DEBUG
        log.log(level, "cl%sKHR: %s", name, error)
    except (OverflowError, ValueError):
        code = Code.INVALID_VALUE
    except Exception:
        code = Code.OUT_OF_HOST_MEMORY
        log.exception("cl%sKHR failed", name)
    if name != "CreateCommandBuffer":
        return code
    native.put(c_int32, words[3], code)
    return result or 0


def _initialize_loader() -> None:
    """Have PyOpenCL's loader load the layer, and so follow the program's loader.

    cl.get_platforms() will not do: a program that is linked to a loader takes PyOpenCL's calls over
    to that one, but not the calls that cmdbuf makes by address.
    """
    signature = ctypes.CFUNCTYPE(c_int32, c_uint32, c_void_p, c_void_p)
    # Ours alone: other layers do not expect a second loader, and ocl-icd cuts the list as it reads.
    os.putenv("OPENCL_LAYERS", shim_path())
    signature(driver.address_of("clGetPlatformIDs"))(0, None, ctypes.byref(c_uint32()))
    os.putenv("OPENCL_LAYERS", os.environ.get("OPENCL_LAYERS", ""))


def start() -> None:
    """Attach to the shim, which calls this before it forwards its first call."""
    _initialize_loader()
    native_svm_finders.append(native.svm_allocation_at)
    user_events.native_counts.append(native.unset_or_failed_user_events)
    shim.cmdbuf_attach(id(_handle))
    atexit.register(handles.close_shortcuts)
    atexit.register(shim.cmdbuf_attach, None)


def let_work_end() -> None:
    """Let submissions end as the main thread does. The program's exit handlers may still call."""
    handles.close_shortcuts()
    watcher.let_work_end()


def leave() -> None:
    """Clean up at exit, in an interpreter that the shim started and that never runs atexit."""
    handles.close_shortcuts()
    watcher.leave()
