"""Fills and copies of shared virtual memory."""

from collections.abc import Iterable

import attrs

from cmdbuf.commands.base import NOTHING, Command, Opcode, row
from cmdbuf.commands.ranges import check_apart, check_pattern
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Access, Storage, Use, check_range


@attrs.frozen(eq=False, weakref_slot=False)
class FillSvm(Command):
    dest: Storage
    pattern: bytes
    offset: int
    size: int

    name = "svm_memfill"

    def check(self, device: Device) -> None:
        device.require(device.svm_capabilities, "shared virtual memory")
        check_range(self.dest.size, self.offset, self.size, "dest")
        check_pattern(self.pattern, self.dest.start + self.offset, self.size)

    def encode(self) -> bytes:
        operands = (self.dest.start + self.offset, self.size, len(self.pattern))
        return row(Opcode.FILL_SVM, *operands, data=self.pattern) if self.size else NOTHING

    def accesses(self) -> Iterable[Access]:
        return (self.dest.access(self.offset, self.size, Use.WRITE),)

    @property
    def sizes(self) -> str:
        return f"{self.size} B"


@attrs.frozen(eq=False, weakref_slot=False)
class CopySvm(Command):
    dest: Storage
    src: Storage
    size: int
    src_offset: int
    dst_offset: int

    name = "svm_memcpy"

    def check(self, device: Device) -> None:
        device.require(device.svm_capabilities, "shared virtual memory")
        check_range(self.src.size, self.src_offset, self.size, "src")
        check_range(self.dest.size, self.dst_offset, self.size, "dest")
        source, destination = self.accesses()
        check_apart([source], [destination])

    def encode(self) -> bytes:
        source, destination = self.accesses()
        operands = (destination.start, source.start, self.size)
        return row(Opcode.COPY_SVM, *operands) if self.size else NOTHING

    def accesses(self) -> Iterable[Access]:
        return (
            self.src.access(self.src_offset, self.size, Use.READ),
            self.dest.access(self.dst_offset, self.size, Use.WRITE),
        )

    @property
    def sizes(self) -> str:
        return f"{self.size} B"
