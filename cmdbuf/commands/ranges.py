"""Byte ranges and boxes within memory: their bounds and their overlap."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any, Self

import attrs

from cmdbuf.errors import Code, Error
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Access, Memory, Storage, Use, check_range
from cmdbuf.validation import padded

Triple = tuple[int, ...]
_IMMUTABLE = 1 << 6  # CL_MEM_IMMUTABLE_EXT


def check_memory(memory: Memory, what: str, device: Device, use: Use, *, is_buffer: bool) -> None:
    if memory.is_buffer != is_buffer:
        expected = "a buffer, not an image" if is_buffer else "an image, not a buffer"
        raise Error(Code.INVALID_MEM_OBJECT, f"{what} must be {expected}")
    memory.check(device, what)
    if use is Use.WRITE and memory.flags & _IMMUTABLE:
        raise Error(Code.INVALID_OPERATION, f"{what} is immutable")


def check_buffer(
    buffer: Memory, offset: int, count: int, what: str, device: Device, use: Use
) -> None:
    check_memory(buffer, what, device, use, is_buffer=True)
    check_range(buffer.size, offset, count, what)


def check_pattern(pattern: bytes, offset: int, size: int) -> None:
    if len(pattern) not in (1, 2, 4, 8, 16, 32, 64, 128):
        raise Error(
            Code.INVALID_VALUE,
            f"the pattern has {len(pattern)} bytes; it must have a power of two up to 128",
        )
    if offset % len(pattern) or size % len(pattern):
        raise Error(
            Code.INVALID_VALUE,
            f"offset {offset} and size {size} must be multiples of the pattern's "
            f"{len(pattern)} bytes",
        )


def check_apart(source: Iterable[Access], destination: Iterable[Access]) -> None:
    """Both are ascending, and neither overlaps itself."""
    space, reach = None, 0
    for access in heapq.merge(source, destination, key=lambda access: access[:3]):
        if access.space == space and access.start < min(reach, access.stop):
            raise Error(
                Code.MEM_COPY_OVERLAP,
                "the source and the destination overlap. Copy by way of a temporary buffer",
            )
        space, reach = access.space, access.stop


@attrs.frozen
class Box:
    """A block of rows and slices. The first entry of `origin` and `region` is in bytes."""

    origin: Triple
    region: Triple
    row_pitch: int
    slice_pitch: int

    @classmethod
    def of(cls, origin: Any, region: Any, pitches: Any, side: str) -> Self:
        size = padded(region, "region", 3, 1)
        row_pitch, slice_pitch = padded(pitches, f"{side}_pitches", 2, 0)
        row_pitch = row_pitch or size[0]
        start = padded(origin, f"{side}_origin", 3, 0)
        box = cls(start, size, row_pitch, slice_pitch or row_pitch * size[1])
        box._check(side)
        return box

    @property
    def start(self) -> int:
        x, y, z = self.origin
        return x + y * self.row_pitch + z * self.slice_pitch

    @property
    def span(self) -> int:
        width, rows, slices = self.region
        return width + (rows - 1) * self.row_pitch + (slices - 1) * self.slice_pitch

    def moved(self, offset: int) -> "Box":
        slices, rest = divmod(self.start + offset, self.slice_pitch)
        rows, columns = divmod(rest, self.row_pitch)
        return attrs.evolve(self, origin=(columns, rows, slices)) if offset else self

    def _check(self, what: str) -> None:
        width, rows, _ = self.region
        if not all(self.region):
            raise Error(Code.INVALID_VALUE, f"region {self.region} is empty")
        if (
            self.row_pitch < width
            or self.slice_pitch < rows * self.row_pitch
            or self.slice_pitch % self.row_pitch
            or self.slice_pitch >= 2**63
        ):
            raise Error(
                Code.INVALID_VALUE,
                f"the pitches {self.row_pitch, self.slice_pitch} of {what} do not fit region "
                f"{self.region}: a row must hold its width, and a slice whole rows",
            )

    def accesses(self, storage: Storage, use: Use) -> Iterator[Access]:
        width, rows, slices = self.region
        if width == self.row_pitch:
            width, rows = width * rows, 1
        for z in range(slices):
            for y in range(rows):
                offset = self.start + y * self.row_pitch + z * self.slice_pitch
                yield storage.access(offset, width, use)
