"""Record each OpenCL call of a C library in a capture. layer/listen.c lists the calls."""

import ctypes
from contextlib import suppress
from ctypes import c_size_t
from functools import partial
from typing import Any

import pyopencl as cl

from cmdbuf.capture import observers, translations
from cmdbuf.capture.live import HostArray, as_array
from cmdbuf.capture.session import Order, Session
from cmdbuf.capture.translations import TRANSLATIONS, Point
from cmdbuf.errors import Code, Error
from cmdbuf.ir.regions import Box
from cmdbuf.layer import native
from cmdbuf.layer.arguments import settings_of
from cmdbuf.layer.native import adopt, sizes
from cmdbuf.layer.transfers import TRANSFERS, Transfers
from cmdbuf.opencl import optional
from cmdbuf.opencl.functions import function_of
from cmdbuf.opencl.holds import hold
from cmdbuf.opencl.internals import WeakObject, is_released
from cmdbuf.opencl.living import living
from cmdbuf.opencl.memory import Memory

# These have their blocking flag after their first operand.
_MAY_BLOCK = ("Read", "Write", "Map")
_FROM_HOST = cl.mem_flags.COPY_HOST_PTR | cl.mem_flags.USE_HOST_PTR


class NativeCalls:
    """Decode a C library's OpenCL calls for one session.

    A method that is named for an enqueue function takes its operands, and records the command.
    layer/transfers.py has those for fills and for copies on the device.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._buffer = session, session.buffer
        self.queues = {queue.int_ptr: queue for queue in session.buffer.queues}
        self._kernels = native.Kernels()
        self._has_searched = False

    def dispatch(self, name: str, words: list[int], result: int) -> None:
        """Record or note one call that has succeeded, given its arguments as machine words."""
        session = self._session
        match name, words:
            case "Finish", _:
                session.note_wait(None)
            case "WaitForEvents", [count, events]:
                session.note_wait(_events(count, events))
            case "ReleaseMemObject", [memory]:
                session.pools.note_released(memory)
            case "SetEventCallback", _:
                session.diagnostics.refuse(
                    "native code sets a callback, which a replay would not call"
                )
            case "Marker", [queue, event]:
                self._enqueue("MarkerWithWaitList", queue, 0, 0, event)
            case "Barrier", [queue]:
                self._enqueue("BarrierWithWaitList", queue, 0, 0, 0)
            case "WaitInQueue", _:
                self._enqueue("BarrierWithWaitList", *words, 0)
            case "MapBuffer" | "MapImage", [*operands, _]:
                self._enqueue(name, *operands)
            case _, [*_, host, _] if name.startswith("Create"):
                self._note_new(self._adopt(result), host)
            case _:
                self._enqueue(name, *words)

    def _enqueue(self, name: str, handle: int, *words: int) -> None:
        session, (*operands, count, waits, event_out) = self._session, words
        if (queue := self.queues.get(handle)) is None:
            session.diagnostics.refuse(
                "native code enqueues this on a queue that is not captured, so a replay would "
                "leave it out. Give the library the captured queue, or capture both"
            )
            return
        event = _events(1, event_out)[0] if event_out else None
        session.record(partial(self._record, name, operands), queue, _events(count, waits), event)
        if name.startswith(_MAY_BLOCK) and operands[1]:
            session.note_wait(event and [event])

    def _note_new(self, memory: Any, host: int) -> None:
        """Note memory that a library has made, and hold it, since the library may release it."""
        is_read = memory.flags & _FROM_HOST and isinstance(memory, cl.Buffer)
        self._session.exposed[memory.int_ptr] = WeakObject(memory)
        observers.note_constructed(self._session, memory, _host(host, memory.size * bool(is_read)))
        if temporary := self._session.temporaries.find(memory):
            self._session.temporaries.pin(temporary)

    def _owner(self, handle: int) -> Any:
        """Return the program's own object for a handle, if it has one.

        Only that object keeps a pool from giving the block out again.
        """
        known = self._session.exposed
        if handle not in known and not self._has_searched:
            self._has_searched = True
            for each in living(lambda kind: issubclass(kind, cl.MemoryObjectHolder)):
                if not is_released(each, self._session.recorder.queues[0].device.side_queue):
                    known.setdefault(each.int_ptr, WeakObject(each))
        return known[handle]() if handle in known else None

    def _memory(self, handle: int) -> Any:
        """Return a PyOpenCL object for a handle: the program's own, or else a new one."""
        if (owner := self._owner(handle)) is not None:
            return owner
        owner = self._adopt(handle)
        if owner.flags & cl.mem_flags.USE_HOST_PTR:
            raise Error(
                Code.INVALID_MEM_OBJECT,
                "native code uses a USE_HOST_PTR buffer on host memory of its own, which it may "
                "free before a replay",
            )
        self._session.exposed[handle] = WeakObject(owner)
        return owner

    def _adopt(self, handle: int) -> Any:
        """Return a new PyOpenCL object for a handle, which also holds a sub-buffer's parent.

        A sub-buffer keeps the driver from freeing its parent, but not a pool from reusing it.
        """
        self._session.pools.note_adopted(memory := native.memory(handle))
        if (root := Memory(memory).root) != handle and (parent := self._owner(root)) is not None:
            with suppress(Error):  # the program has released it
                memory._cmdbuf_parent = hold(parent, self._session.recorder.queues[0].device)
        return memory

    def _record(self, name: str, operands: list[int], order: Order) -> Point:
        if name in TRANSFERS:
            return TRANSFERS[name](Transfers(self._buffer, self._memory, **order), *operands)
        if not hasattr(self, name):
            raise Error(Code.INVALID_OPERATION, f"native code calls clEnqueue{name}")
        return getattr(self, name)(order, *operands)

    def NDRangeKernel(
        self, order: Order, handle: int, dimensions: int, offset: int, size: int, local: int
    ) -> Point:
        if not size:
            return translations.marker(self._session, order)
        return self._launch(order, handle, *native.launch_sizes(dimensions, size, local, offset))

    def Task(self, order: Order, handle: int) -> Point:
        return self._launch(order, handle, (1,), (1,), None)

    def _launch(self, order: Order, handle: int, size: Any, local: Any, offset: Any) -> Point:
        kernel = self._kernels[handle]
        function = function_of(kernel, self._session.recorder.device(order["queue"]))
        arguments, exec_info = settings_of(handle, function, self._memory)
        if exec_info or any(isinstance(each, optional.SVMPointer) for each in arguments):
            raise Error(
                Code.INVALID_ARG_VALUE,
                f"native code gives kernel {function.name} SVM, which cannot be kept alive",
            )
        return self._buffer.nd_range_kernel(
            kernel, size, local, *arguments, global_offset=offset, **order
        )

    def WriteBuffer(self, order: Order, mem: int, _: int, at: int, size: int, host: int) -> Point:
        given = self._memory(mem), _host(host, size), at
        return translations.write_buffer(self._session, order, *given)

    def WriteBufferRect(self, order: Order, mem: int, _: int, *rest: int) -> Point:
        (at, host_at, region), pitches, host_pitches = map(sizes, rest[:3]), rest[3:5], rest[5:7]
        box = Box.of(host_at, region, host_pitches, "host")
        host = _host(rest[7], box.start + box.span)
        given = self._memory(mem), host, at, host_at, region, pitches, host_pitches
        return translations.write_buffer_rect(self._session, order, *given)

    def ReadBuffer(self, order: Order, mem: int, _: int, at: int, size: int, host: int) -> Point:
        given = self._memory(mem), _host(host, size), at
        return translations.read_buffer(self._session, order, *given)

    def ReadImage(self, order: Order, *operands: int) -> Point:
        return TRANSLATIONS["read_image"](self._session, order, hostbuf=_host(operands[-1], 1))

    def MapBuffer(self, order: Order, _mem: int, _blocks: int, flags: int, *_: int) -> Point:
        return TRANSLATIONS["map_buffer"](self._session, order, flags)

    def MarkerWithWaitList(self, order: Order, *_: int) -> Point:
        return translations.marker(self._session, order)

    def BarrierWithWaitList(self, order: Order) -> Point:
        return translations.barrier(self._session, order)

    ReadBufferRect, MapImage = ReadImage, MapBuffer
    UnmapMemObject = MigrateMemObjects = MarkerWithWaitList


def _events(count: int, address: int) -> list[cl.Event]:
    handles = native.array(c_size_t, address, count) if count else []
    return [adopt(cl.Event, each, Code.INVALID_EVENT_WAIT_LIST) for each in handles]


def _host(address: int, size: int) -> HostArray:
    return as_array((ctypes.c_char * size).from_address(address))
