"""Define the fills and copies of buffers, shared virtual memory (SVM) and numpy arrays."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeAlias

import attrs
import numpy as np
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.arguments import SeriesOffsets, SeriesValues, scalar_size
from cmdbuf.ir.command import Blocking, Command, DriverCall
from cmdbuf.ir.regions import Access, Box, check_apart, check_range
from cmdbuf.ir.slots import Pointer, Slot, current
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.driver import is_pocl
from cmdbuf.opencl.memory import HostMemory, Memory, SharedMemory, Storage

_IMMUTABLE = 1 << 6  # CL_MEM_IMMUTABLE_EXT
_NOT_BLOCKING, _MAY_BLOCK = 0, Blocking.IF_DOWNLOADS_BLOCK

Offset: TypeAlias = int | Slot[int] | SeriesOffsets  # a slot only for a buffer
# The offset and the size of the Array that an operand was given as, or None for all of its memory.
# An update counts from there, as the record call did.
Extent: TypeAlias = tuple[int, int] | None


def bounds(offset: Offset) -> tuple[int, int]:
    """Return the least and the greatest value that an offset takes."""
    if not isinstance(offset, SeriesOffsets):
        return current(offset), current(offset)
    values = offset.values if offset.values.size else np.zeros(1)  # since it has been used up
    return offset.start + int(values.min()), offset.start + int(values.max())


def access_at(storage: Storage, offset: Offset, size: int, *, writes: bool) -> Access:
    """Return an access that covers `size` bytes at each value of an offset."""
    least, most = bounds(offset)
    access = Access.of(storage, least, size and most - least + size, writes=writes)
    return access if least == most else access._replace(is_certain=False)


def _check_apart_each_time(src: Storage, at: Offset, dest: Storage, to: Offset, size: int) -> None:
    """Raise if a copy's source overlaps its destination in any execution."""
    if series := [each for each in (at, to) if isinstance(each, SeriesOffsets)]:
        first = max(each.origin for each in series)
        count = min(len(each.starting_at(first).values) for each in series)
        sources, targets = (
            e.starting_at(first).values[:count] + e.start
            if isinstance(e, SeriesOffsets)
            else np.full(count, current(e))
            for e in (at, to)
        )
        if not count:
            return
        nearest = np.abs(sources - targets + (src.start - dest.start)).argmin()
        at, to = int(sources[nearest]), int(targets[nearest])
    source, target = access_at(src, at, size, writes=False), access_at(dest, to, size, writes=True)
    check_apart([source], [target])


def check_memory(memory: Memory, what: str, device: Device, *, writes: bool) -> None:
    """Raise unless the device can use a memory object, and write to it if it `writes`."""
    memory.check(device, what)
    if writes and memory.flags & _IMMUTABLE:
        raise Error(Code.INVALID_OPERATION, f"{what} is immutable")


def check_bytes(
    storage: Storage, offset: Offset, count: int, what: str, device: Device, *, writes: bool
) -> None:
    """Raise unless the device can transfer `count` bytes at `offset` of a buffer, SVM or array."""
    if isinstance(storage, Memory):
        if not storage.is_buffer:
            raise Error(Code.INVALID_MEM_OBJECT, f"{what} must be a buffer, not an image")
        check_memory(storage, what, device, writes=writes)
    elif isinstance(storage, SharedMemory):
        device.require(device.svm_capabilities, "shared virtual memory")
    check_range(storage.size, bounds(offset)[1], count, what)


def needs_tiling(storage: Storage, device: Device) -> bool:
    """Return whether a fill of this memory has to be done as a copy.

    A driver may copy to memory that it did not allocate, but only some can fill it.
    """
    if not isinstance(storage, SharedMemory) or not storage.is_ordinary:
        return False
    # PoCL 7 says that it can, and crashes.
    return not device.svm_capabilities & optional.SVM_FINE_GRAIN_SYSTEM or is_pocl(device.cl)


@attrs.frozen(slots=False)
class Tiling:
    """Hold the bytes that a fill would write, so that they can be copied instead."""

    pattern: bytes
    size: int

    @cached_property
    def array(self) -> np.ndarray[Any, Any]:
        return np.tile(np.frombuffer(self.pattern, np.uint8), self.size // len(self.pattern))


@attrs.frozen(eq=False, weakref_slot=False)
class Fill(Command):
    """Fill a part of a buffer or of SVM with a pattern."""

    dest: Slot[Any]
    pattern: bytes | Slot[bytes] | SeriesValues
    offset: Offset
    size: int
    tiling: Tiling | None = None
    extent: Extent = None

    @property
    def name(self) -> str:
        return "fill_buffer" if type(self.dest.value) is Memory else "svm_memfill"

    @property
    def sizes(self) -> str:
        return f"{self.size} B"

    def check(self, device: Device) -> None:
        dest, length, offset = self.dest.value, scalar_size(self.pattern), self.offset
        what, size = ("mem", "size") if type(dest) is Memory else ("dest", "byte_count")
        device.require(device.version >= (1, 2), "fills, which came with OpenCL 1.2")
        check_bytes(dest, offset, self.size, what, device, writes=True)
        if self.tiling is None and needs_tiling(dest, device):
            raise Error(
                Code.INVALID_OPERATION,
                f"{what} was recorded as SVM, and cannot be replaced by ordinary host memory",
            )
        if length not in (1, 2, 4, 8, 16, 32, 64, 128):
            raise Error(
                Code.INVALID_VALUE,
                f"the pattern has {length} bytes; it must have a power of two up to 128",
            )
        start = 0 if type(dest) is Memory else dest.start
        if isinstance(offset, SeriesOffsets):
            places = start + offset.start + offset.values
            place = int(places[(places % length).argmax()]) if places.size else 0
        else:
            place = start + current(offset)
        if place % length or self.size % length:
            raise Error(
                Code.INVALID_VALUE,
                f"offset {place} and {size} {self.size} must be multiples of the pattern's "
                f"{length} bytes",
            )

    def accesses(self) -> Iterable[Access]:
        return (access_at(self.dest.value, self.offset, self.size, writes=True),)

    def call(self) -> DriverCall:
        pattern = self.pattern, scalar_size(self.pattern)
        if not self.size:
            return ()
        if type(self.dest.value) is Memory:
            return "clEnqueueFillBuffer", self.dest, *pattern, self.offset, self.size
        place = Pointer(self.dest, self.offset)
        if self.tiling:
            source = self.tiling.array.ctypes.data
            return "clEnqueueSVMMemcpy", _MAY_BLOCK, place, source, self.size
        return "clEnqueueSVMMemFill", place, *pattern, self.size


@attrs.frozen(eq=False, weakref_slot=False)
class Copy(Command):
    """Copy between two buffers, two pieces of SVM, or a buffer and the start of a numpy array."""

    dest: Slot[Any]
    src: Slot[Any]
    size: int
    src_offset: Offset
    dst_offset: Offset
    extents: tuple[Extent, Extent] = (None, None)  # of dest, and of src

    @property
    def name(self) -> str:
        dest, src = type(self.dest.value), type(self.src.value)
        if HostMemory in (dest, src):
            return "read_buffer" if dest is HostMemory else "write_buffer"
        return "copy_buffer" if dest is Memory else "svm_memcpy"

    @property
    def sizes(self) -> str:
        return f"{self.size} B"

    def check(self, device: Device) -> None:
        dest, src, flags = self.dest.value, self.src.value, cl.mem_flags
        check_bytes(src, self.src_offset, self.size, "src", device, writes=False)
        check_bytes(dest, self.dst_offset, self.size, "dest", device, writes=True)
        if type(dest) is type(src):
            if self.size and src.space == dest.space:
                _check_apart_each_time(src, self.src_offset, dest, self.dst_offset, self.size)
        elif (
            src.flags & (flags.HOST_NO_ACCESS | flags.HOST_WRITE_ONLY)
            if type(src) is Memory
            else dest.flags & (flags.HOST_NO_ACCESS | flags.HOST_READ_ONLY)
        ):
            buffer = "src" if type(src) is Memory else "dest"
            raise Error(Code.INVALID_OPERATION, f"the host flags of {buffer} forbid {self.name}")

    def accesses(self) -> Iterable[Access]:
        return (
            access_at(self.src.value, self.src_offset, self.size, writes=False),
            access_at(self.dest.value, self.dst_offset, self.size, writes=True),
        )

    def call(self) -> DriverCall:
        dest, src, size, start, to, _ = attrs.astuple(self, recurse=False)
        match size and self.name:
            case "copy_buffer":
                return "clEnqueueCopyBuffer", src, dest, start, to, size
            case "read_buffer":
                return "clEnqueueReadBuffer", src, _MAY_BLOCK, start, size, dest
            case "write_buffer":
                return "clEnqueueWriteBuffer", dest, _NOT_BLOCKING, to, size, src
            case "svm_memcpy":
                places = Pointer(dest, to), Pointer(src, start)
                return "clEnqueueSVMMemcpy", _MAY_BLOCK, *places, size
        return ()


@attrs.frozen(eq=False, weakref_slot=False)
class CopyRect(Command):
    """Copy a box of rows and slices between two buffers."""

    dest: Slot[Memory]
    src: Slot[Memory]
    src_box: Box
    dst_box: Box
    extents: tuple[Extent, Extent] = (None, None)  # of dest, and of src

    name = "copy_buffer_rect"

    @property
    def sizes(self) -> str:
        return "x".join(map(str, self.src_box.region)) + " B"

    def check(self, device: Device) -> None:
        src, dest, source, target = self.src.value, self.dest.value, self.src_box, self.dst_box
        check_bytes(src, source.start, source.span, "src", device, writes=False)
        check_bytes(dest, target.start, target.span, "dest", device, writes=True)
        if src.handle == dest.handle and (
            source.row_pitch != target.row_pitch and source.slice_pitch != target.slice_pitch
        ):
            raise Error(Code.INVALID_VALUE, "a copy within one buffer must keep its pitches")
        if src.space == dest.space:
            check_apart(source.accesses(src, writes=False), target.accesses(dest, writes=True))
        if (src.parent or dest.parent) and device.quirks.crashes_on_copies_of_views:
            raise Error(
                Code.INVALID_OPERATION,
                "PoCL 3 crashes on a copy_buffer_rect of a sub-buffer. Use its parent",
            )

    def accesses(self) -> Iterable[Access]:
        yield from self.src_box.accesses(self.src.value, writes=False)
        yield from self.dst_box.accesses(self.dest.value, writes=True)

    def call(self) -> DriverCall:
        source, target = self.src_box, self.dst_box
        places = source.origin, target.origin, source.region
        pitches = source.row_pitch, source.slice_pitch, target.row_pitch, target.slice_pitch
        return "clEnqueueCopyBufferRect", self.src, self.dest, *places, *pitches
