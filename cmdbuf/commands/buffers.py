"""Fills and copies of buffers, and transfers between buffers and numpy arrays."""

from collections.abc import Iterable

import attrs
import pyopencl as cl

from cmdbuf.commands.base import NOTHING, Command, Opcode, row
from cmdbuf.commands.ranges import Box, check_apart, check_buffer, check_pattern
from cmdbuf.errors import Code, Error
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Access, HostMemory, Memory, Use


@attrs.frozen(eq=False, weakref_slot=False)
class FillBuffer(Command):
    dest: Memory
    pattern: bytes
    offset: int
    size: int

    name = "fill_buffer"

    def check(self, device: Device) -> None:
        device.require(device.version >= (1, 2), "fills, which came with OpenCL 1.2")
        check_buffer(self.dest, self.offset, self.size, "the buffer", device, Use.WRITE)
        check_pattern(self.pattern, self.offset, self.size)

    def encode(self) -> bytes:
        operands = (self.dest.handle, self.offset, self.size, len(self.pattern))
        return row(Opcode.FILL_BUFFER, *operands, data=self.pattern) if self.size else NOTHING

    def accesses(self) -> Iterable[Access]:
        return (self.dest.access(self.offset, self.size, Use.WRITE),)

    @property
    def sizes(self) -> str:
        return f"{self.size} B"


@attrs.frozen(eq=False, weakref_slot=False)
class CopyBuffer(Command):
    dest: Memory
    src: Memory
    size: int
    src_offset: int
    dst_offset: int

    name = "copy_buffer"

    def check(self, device: Device) -> None:
        check_buffer(self.src, self.src_offset, self.size, "src", device, Use.READ)
        check_buffer(self.dest, self.dst_offset, self.size, "dest", device, Use.WRITE)
        source, destination = self.accesses()
        check_apart([source], [destination])

    def encode(self) -> bytes:
        operands = (self.src.handle, self.dest.handle, self.src_offset, self.dst_offset, self.size)
        return row(Opcode.COPY_BUFFER, *operands) if self.size else NOTHING

    def accesses(self) -> Iterable[Access]:
        return (
            self.src.access(self.src_offset, self.size, Use.READ),
            self.dest.access(self.dst_offset, self.size, Use.WRITE),
        )

    @property
    def sizes(self) -> str:
        return f"{self.size} B"


@attrs.frozen(eq=False, weakref_slot=False)
class CopyRect(Command):
    dest: Memory
    src: Memory
    src_box: Box
    dst_box: Box

    name = "copy_buffer_rect"

    def check(self, device: Device) -> None:
        source, destination = self.src_box, self.dst_box
        check_buffer(self.src, source.start, source.span, "src", device, Use.READ)
        check_buffer(self.dest, destination.start, destination.span, "dest", device, Use.WRITE)
        if self.src.handle == self.dest.handle and (
            source.row_pitch != destination.row_pitch
            and source.slice_pitch != destination.slice_pitch
        ):
            raise Error(Code.INVALID_VALUE, "a copy within one buffer must keep its pitches")
        if self.src.space == self.dest.space:
            check_apart(
                source.accesses(self.src, Use.READ), destination.accesses(self.dest, Use.WRITE)
            )

    def encode(self) -> bytes:
        source, destination = self.src_box, self.dst_box
        return row(
            *(Opcode.COPY_RECT, self.src.handle, self.dest.handle),
            *(*source.origin, *destination.origin, *source.region),
            *(source.row_pitch, source.slice_pitch, destination.row_pitch, destination.slice_pitch),
        )

    def accesses(self) -> Iterable[Access]:
        yield from self.src_box.accesses(self.src, Use.READ)
        yield from self.dst_box.accesses(self.dest, Use.WRITE)

    @property
    def sizes(self) -> str:
        return "x".join(map(str, self.src_box.region)) + " B"


@attrs.frozen(eq=False, weakref_slot=False)
class Transfer(Command):
    """A read into an array, or a write from one. The specification has neither."""

    buffer: Memory
    array: HostMemory
    offset: int
    to_host: bool

    def check(self, device: Device) -> None:
        use = Use.READ if self.to_host else Use.WRITE
        check_buffer(self.buffer, self.offset, self.array.size, "the buffer", device, use)
        flags = cl.mem_flags
        opposite = flags.HOST_WRITE_ONLY if self.to_host else flags.HOST_READ_ONLY
        if self.buffer.flags & (flags.HOST_NO_ACCESS | opposite):
            raise Error(Code.INVALID_OPERATION, f"the buffer's host flags forbid {self.name}")

    def encode(self) -> bytes:
        opcode = Opcode.READ_BUFFER if self.to_host else Opcode.WRITE_BUFFER
        operands = (self.buffer.handle, self.offset, self.array.size, self.array.start)
        return row(opcode, *operands) if self.array.size else NOTHING

    def accesses(self) -> Iterable[Access]:
        on_device, on_host = (Use.READ, Use.WRITE) if self.to_host else (Use.WRITE, Use.READ)
        size = self.array.size
        return self.buffer.access(self.offset, size, on_device), self.array.access(0, size, on_host)

    @property
    def name(self) -> str:
        return "read_buffer" if self.to_host else "write_buffer"

    @property
    def sizes(self) -> str:
        return f"{self.array.size} B"
