"""The memory that commands work on, kept alive for as long as they are recorded."""

import ctypes
import gc
import threading
import weakref
from enum import Enum
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import attrs
import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import driver, optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.internals import bound_queue, is_released
from cmdbuf.validation import natural

HOST_SPACE = 0
_StorageT = TypeVar("_StorageT", bound="Storage")


class Use(Enum):
    READ = "reads"
    WRITE = "writes"
    MAY_WRITE = "may write"


class Access(NamedTuple):
    """A use of a range of bytes. `space` is the outermost memory object, or HOST_SPACE."""

    space: int
    start: int
    stop: int
    use: Use


class Storage:
    """A run of bytes, wherever it lives."""

    space: int
    start: int
    size: int

    def access(self, offset: int, size: int, use: Use) -> Access:
        return Access(self.space, self.start + offset, self.start + offset + size, use)


class _DeferredRelease:
    """Stands in for an object's release() while commands refer to the object."""

    def __init__(self, operand: "Operand") -> None:
        self.operand = weakref.ref(operand)
        self.requested = False

    def __call__(self) -> None:
        if self.requested:
            raise Error(Code.INVALID_VALUE, "this memory was released twice")
        self.requested = True

    def enqueue(
        self, bound: Any, queue: cl.CommandQueue | None = None, wait_for: Any = None
    ) -> cl.Event:
        self()
        return cl.enqueue_marker(queue or bound, wait_for)


class Operand(Storage):
    """The one hold that all commands share on a PyOpenCL memory object.

    Retaining the handle is not enough: a pool would hand the block to someone else, and SVM
    has no count. So the object itself is held, and its release() is put off until we let go.
    """

    _lock = threading.RLock()

    def __init__(self, owner: Any, device: Device) -> None:
        self.owner = owner
        self.keepers: tuple[object, ...] = ()  # whatever else must live for the memory to stay ours
        self.claimants: frozenset[object] = frozenset()  # buffers that took it during a capture
        self.release = _DeferredRelease(self)
        vars(owner)["release"] = self.release

    @classmethod
    def hold(cls, owner: Any, device: Device) -> Self:
        with cls._lock:
            operand = held(owner)
            if operand.release.requested if operand else is_released(owner, device.side_queue):
                raise Error(
                    Code.INVALID_MEM_OBJECT,
                    f"this {type(owner).__name__} has been released. Record it before releasing it",
                )
            return operand or cls(owner, device)  # type: ignore[return-value]

    def __del__(self) -> None:
        with self._lock:
            shadows = vars(self.owner)
            if shadows.get("release") is self.release:
                del shadows["release"]
                shadows.pop("enqueue_release", None)
                if self.release.requested:
                    self.owner.release()


def held(owner: Any) -> Operand | None:
    """The hold that recorded commands have on an object, if any do."""
    release = getattr(owner, "release", None)
    return release.operand() if isinstance(release, _DeferredRelease) else None


class Memory(Operand):
    """A buffer, sub-buffer or image."""

    def __init__(self, owner: cl.MemoryObjectHolder, device: Device) -> None:
        super().__init__(owner, device)
        self.handle = owner.int_ptr
        self._retained = cl.MemoryObject.from_int_ptr(self.handle)
        self.context_handle = owner.context.int_ptr
        self.type = owner.type
        self.flags = owner.flags
        self.size = owner.size
        # Where it lies within the object that owns the storage.
        self.root, self.origin = self.handle, 0
        while parent := _number(self.root, cl.mem_info.ASSOCIATED_MEMOBJECT):
            self.origin += _number(self.root, cl.mem_info.OFFSET)
            self.root = parent
        self.traits = (self.context_handle, self.type, self.flags, self.origin)  # what checks read
        self.space, self.start = self.root, self.origin
        if self.flags & cl.mem_flags.USE_HOST_PTR and self.is_buffer:
            self.space = HOST_SPACE  # two of these may cover the same host memory
            self.start += _number(self.root, cl.mem_info.HOST_PTR)
        if self.flags & cl.mem_flags.USE_HOST_PTR and self.root != self.handle:
            # Only the parent's Python object holds the host memory, and nothing leads to it.
            self.keepers = tuple(e for e in _all_live(cl.Buffer) if e.int_ptr == self.root)

    @property
    def is_buffer(self) -> bool:
        return self.type == cl.mem_object_type.BUFFER

    @cached_property
    def image(self) -> "ImageLayout":
        return ImageLayout.of(self._retained)

    def check(self, device: Device, what: str) -> None:
        device.require_context(self.context_handle, what)
        if self.origin % device.buffer_alignment:
            raise Error(
                Code.MISALIGNED_SUB_BUFFER_OFFSET,
                f"{what} starts at byte {self.origin} of its parent, but {device.name} needs "
                f"a multiple of {device.buffer_alignment}",
            )


def _all_live(kind: Any) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _number(handle: int, name: int) -> int:
    return driver.query_number(driver.get_mem_info, handle, name)


@attrs.frozen
class ImageLayout:
    extent: tuple[int, int, int]
    pixel_bytes: int
    format: tuple[int, int]

    @classmethod
    def of(cls, image: cl.Image) -> Self:
        kinds = cl.mem_object_type
        rows = image.array_size if image.type == kinds.IMAGE1D_ARRAY else image.height
        slices = image.array_size if image.type == kinds.IMAGE2D_ARRAY else image.depth
        pixel_format = (image.format.channel_order, image.format.channel_data_type)
        return cls((image.width, rows or 1, slices or 1), image.element_size, pixel_format)


class SharedMemory(Operand):
    """Shared virtual memory (SVM)."""

    space = HOST_SPACE

    def __init__(self, owner: Any, device: Device) -> None:
        super().__init__(owner, device)
        self.start = owner.svm_ptr
        self.size = owner.size or 0
        if hasattr(owner, "enqueue_release"):
            vars(owner)["enqueue_release"] = partial(self.release.enqueue, bound_queue(owner))
        allocation = svm_allocation_behind(owner)
        self.allocation = None
        if allocation is not None and allocation is not owner:
            self.allocation = SharedMemory.hold(allocation, device)


def svm_allocation_behind(pointer: Any) -> Any:
    """The allocation that an SVM pointer lies in; None if it wraps ordinary host memory."""
    if not isinstance(pointer, optional.SVM):
        return pointer
    base = pointer.mem
    while isinstance(base, np.ndarray) or (isinstance(base, memoryview) and base.obj is not None):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    if base is None or isinstance(base, optional.SVMPointer):
        return base
    if isinstance(base, bytearray | ctypes.Array):
        return None
    # `allocation.buf` keeps no reference that can be followed back.
    allocations = _all_live(optional.SVMAllocation | optional.PooledSVM)
    return next((e for e in allocations if 0 <= pointer.svm_ptr - e.svm_ptr < e.size), None)


class HostMemory(Storage):
    """A numpy array, read or written when the command runs."""

    space = HOST_SPACE

    def __init__(self, array: Any, what: str) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise Error(Code.INVALID_VALUE, f"{what} must be a numpy array of plain data")
        if not array.flags.forc:
            raise Error(Code.INVALID_VALUE, f"{what} is not contiguous (strides {array.strides})")
        if not array.flags.writeable:
            raise Error(Code.INVALID_VALUE, f"{what} is read-only; pass a writeable array")
        self.array = array.view()  # a view makes numpy refuse to resize the array
        self.start = array.ctypes.data
        self.size = array.nbytes


def array_storage(array: Array, what: str) -> Any:
    if not array.flags.forc:
        raise Error(Code.INVALID_VALUE, f"{what} is not contiguous (strides {array.strides})")
    return array.base_data


class Window(NamedTuple, Generic[_StorageT]):
    """What a caller passed as an operand: all of some storage, or an Array's part of it."""

    storage: _StorageT
    offset: int
    size: int

    def locate(self, offset: Any, count: Any, what: str) -> tuple[int, int]:
        """The start within the storage, and the size; a count of None means the rest."""
        offset = natural(offset, f"the offset into {what}")
        count = max(self.size - offset, 0) if count is None else natural(count, "the size")
        check_range(self.size, offset, count, what)
        return self.offset + offset, count


def check_range(size: int, offset: int, count: int, what: str) -> None:
    if offset + count > size:
        raise Error(
            Code.INVALID_VALUE,
            f"{count} bytes at offset {offset} run past the end of {what}, which has {size}",
        )


def memory_of(owner: Any, what: str, device: Device) -> Memory:
    if not isinstance(owner, cl.MemoryObjectHolder):
        hint = ". Use svm_memcpy or svm_memfill" if isinstance(owner, optional.SVMPointer) else ""
        raise Error(
            Code.INVALID_MEM_OBJECT,
            f"{what} must be an OpenCL memory object, not {type(owner).__name__}{hint}",
        )
    memory = Memory.hold(owner, device)
    device.require_context(memory.context_handle, what)
    return memory


def buffer_window(given: Any, what: str, device: Device) -> Window[Memory]:
    if isinstance(given, Array):
        memory = memory_of(array_storage(given, what), what, device)
        return Window(memory, given.offset, given.nbytes)
    memory = memory_of(given, what, device)
    if not memory.is_buffer:
        raise Error(Code.INVALID_MEM_OBJECT, f"{what} must be a buffer, not an image")
    return Window(memory, 0, memory.size)


def svm_window(given: Any, what: str, device: Device) -> Window[Storage]:
    """Of an SVM pointer, an Array in SVM, or a numpy array."""
    device.require(device.svm_capabilities, "shared virtual memory")
    pointer = array_storage(given, what) if isinstance(given, Array) else given
    if isinstance(pointer, np.ndarray):
        pointer = optional.SVM(HostMemory(pointer, what).array)
    if not isinstance(pointer, optional.SVMPointer):
        raise Error(Code.INVALID_VALUE, f"{what} must be SVM, not {type(pointer).__name__}")
    memory = SharedMemory.hold(pointer, device)
    if isinstance(given, Array):
        return Window(memory, given.offset, given.nbytes)
    return Window(memory, 0, memory.size)
