"""Ranges of bytes, and when two uses of them conflict. All of cmdbuf's overlap tests are here."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self

import attrs

from cmdbuf.errors import Code, Error
from cmdbuf.opencl.memory import Storage
from cmdbuf.validation import padded

Triple = tuple[int, ...]


class Element(NamedTuple):
    """Work-item i keeps to `size` bytes from `base + i * stride`."""

    base: int
    stride: int
    size: int

    def keeps_clear_of(self, other: "Element") -> bool:
        """Whether no item's part here overlaps another item's part of `other`."""
        distance = other.base - self.base
        nearest = -((other.size - 1 + distance) // self.stride)
        farthest = (self.size - 1 - distance) // self.stride
        return self.stride == other.stride and (nearest > farthest or nearest == farthest == 0)


class Access(NamedTuple):
    """A use of bytes `start` to `stop` of a Storage's space.

    With arrays for `start` and `stop`, `overlaps` tests many at once.
    """

    space: Any
    start: Any
    stop: Any
    writes: bool
    is_certain: bool = True  # all of the bytes are touched, whatever the data
    element: Element | None = None

    @classmethod
    def of(cls, storage: Storage, offset: int, size: int, *, writes: bool) -> Self:
        return cls(storage.space, storage.start + offset, storage.start + offset + size, writes)

    @classmethod
    def anywhere_in(cls, storage: Storage, *, writes: bool) -> Self:
        return cls(storage.space, storage.start, storage.start + storage.size, writes, False)

    def overlaps(self, other: "Access") -> Any:
        """Neither may be empty."""
        return self.space == other.space and (self.start < other.stop) & (other.start < self.stop)

    def conflicts(self, other: "Access") -> bool:
        """Whether the order of the two matters."""
        return (self.writes or other.writes) and self.overlaps(other)

    def crosses(self, other: "Access") -> bool:
        """Whether it matters for a work-item of one and a different work-item of the other."""
        mine, theirs = self.element, other.element
        return self.conflicts(other) and not (mine and theirs and mine.keeps_clear_of(theirs))


def check_apart(source: Iterable[Access], destination: Iterable[Access]) -> None:
    """Both are ascending, and neither overlaps itself."""
    ordered = heapq.merge(source, destination, key=lambda access: access[:3])
    if any(earlier.overlaps(later) for earlier, later in pairwise(ordered)):
        raise Error(
            Code.MEM_COPY_OVERLAP,
            "src and dest overlap. Copy by way of a temporary buffer",
        )


def check_range(size: int, offset: int, count: int, what: str) -> None:
    if offset + count > size:
        raise Error(
            Code.INVALID_VALUE,
            f"{count} bytes at offset {offset} run past the end of {what}, which has {size}",
        )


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
                f"{what}_pitches {self.row_pitch, self.slice_pitch} do not fit region "
                f"{self.region}: a row must hold its width, and a slice whole rows",
            )

    def accesses(self, storage: Storage, *, writes: bool) -> Iterator[Access]:
        width, rows, slices = self.region
        if width == self.row_pitch:
            width, rows = width * rows, 1
        for z in range(slices):
            for y in range(rows):
                offset = self.start + y * self.row_pitch + z * self.slice_pitch
                yield Access.of(storage, offset, width, writes=writes)
