"""Describe command queues, as recording and replay see them."""

import struct
import threading
import weakref
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.validation import listed, shown


class Queue:
    """Describe one command queue. All buffers that use the queue share this object."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        properties = queue.properties
        if properties & optional.QUEUE_ON_DEVICE:
            raise Error(Code.INCOMPATIBLE_COMMAND_QUEUE_KHR, "a device-side queue cannot be used")
        self.cl = queue
        self.handle = queue.int_ptr
        self.device = Device(queue.context, queue.device)
        self.in_order = not properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.profiles = bool(properties & cl.command_queue_properties.PROFILING_ENABLE)
        # Held while enqueueing, so that submissions from several threads do not interleave.
        self.lock = threading.RLock()  # a signal handler may enqueue too
        # Out of order, a marker may wait for unrelated work, so events are joined by a tiny fill.
        is_legacy = self.device.version < (1, 2)
        self._scratch = None
        if not self.in_order and not is_legacy:
            self._scratch = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)
        scratch = self._scratch.int_ptr if self._scratch else 0
        self.encoded = struct.pack("4N", self.handle, self.in_order, is_legacy, scratch)


_queues: weakref.WeakValueDictionary[int, Queue] = weakref.WeakValueDictionary()
_registry = threading.RLock()


def queue_of(queue: Any) -> Queue:
    """Return the one Queue for a PyOpenCL queue."""
    if not isinstance(queue, cl.CommandQueue):
        raise Error(
            Code.INVALID_COMMAND_QUEUE, f"expected a pyopencl.CommandQueue, not {shown(queue)}"
        )
    with _registry:
        return _queues.get(queue.int_ptr) or _queues.setdefault(queue.int_ptr, Queue(queue))


def queues_of(given: Any) -> tuple[Queue, ...]:
    """Return the Queues for a PyOpenCL queue, or for a list of them in one context."""
    if isinstance(given, cl.CommandQueue):
        return (queue_of(given),)
    try:
        members = listed(given, "queues", Code.INVALID_COMMAND_QUEUE)
    except Error as error:
        fault = f"the queue must be a pyopencl.CommandQueue or a list of them, not {shown(given)}"
        raise Error(error.code, fault) from None
    queues = tuple(map(queue_of, members))
    if not queues:
        raise Error(Code.INVALID_VALUE, "the list of queues is empty; give at least one")
    for number, queue in enumerate(queues):
        queues[0].device.require_context(queue.device.context_handle, f"queue {number}")
    return queues


def substitutes(given: Any, recorded: tuple[Queue, ...]) -> tuple[Queue, ...]:
    """Return the given queues, once it is checked that each can replace a recorded one."""
    queues = queues_of(given)
    if len(queues) != len(recorded):
        raise Error(
            Code.INVALID_VALUE,
            f"the buffer was recorded on {len(recorded)} queue(s), but {len(queues)} were given",
        )
    for queue, original in zip(queues, recorded, strict=True):
        original.device.require_context(queue.device.context_handle, "the substitute queue")
        if queue.device.handle != original.device.handle:
            raise Error(
                Code.INVALID_DEVICE,
                "a substitute queue is on another device than the queue it replaces. "
                "Use remap() to move a buffer to other devices",
            )
    return queues
