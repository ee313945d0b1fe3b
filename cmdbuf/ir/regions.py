"""Define ranges of bytes, and when two uses of them conflict. All overlap tests are here."""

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
    """Say that work-item i touches only `size` bytes from `base + i * stride`."""

    base: int
    stride: int
    size: int

    def keeps_clear_of(self, other: "Element") -> bool:
        """Return whether no work-item's part here overlaps another work-item's part of `other`."""
        distance = other.base - self.base
        nearest = -((other.size - 1 + distance) // self.stride)
        farthest = (self.size - 1 - distance) // self.stride
        return self.stride == other.stride and (nearest > farthest or nearest == farthest == 0)


class Access(NamedTuple):
    """Describe a read or a write of bytes `start` to `stop` of a Storage's space.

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
        """Return an access that may touch any byte of the storage."""
        return cls(storage.space, storage.start, storage.start + storage.size, writes, False)

    def overlaps(self, other: "Access") -> Any:
        """Return whether the two share a byte. Neither may be empty."""
        return self.space == other.space and (self.start < other.stop) & (other.start < self.stop)

    def conflicts(self, other: "Access") -> bool:
        """Return whether the order of the two matters: they overlap, and one writes."""
        return (self.writes or other.writes) and self.overlaps(other)

    def crosses(self, other: "Access") -> bool:
        """Return whether a work-item of one conflicts with a different work-item of the other."""
        mine, theirs = self.element, other.element
        return self.conflicts(other) and not (mine and theirs and mine.keeps_clear_of(theirs))


def check_apart(source: Iterable[Access], destination: Iterable[Access]) -> None:
    """Raise if a copy's source overlaps its destination.

    The accesses of each must be ascending, and must not overlap one another.
    """
    ordered = heapq.merge(source, destination, key=lambda access: access[:3])
    if any(earlier.overlaps(later) for earlier, later in pairwise(ordered)):
        raise Error(
            Code.MEM_COPY_OVERLAP,
            "src and dest overlap. Copy by way of a temporary buffer",
        )


def check_range(size: int, offset: int, count: int, what: str) -> None:
    """Raise unless `count` bytes at `offset` lie within `size` bytes."""
    if offset + count > size:
        raise Error(
            Code.INVALID_VALUE,
            f"{count} bytes at offset {offset} run past the end of {what}, which has {size}",
        )


@attrs.frozen
class Box:
    """Describe a block of rows and slices. The first entry of `origin` and `region` is in bytes."""

    origin: Triple
    region: Triple
    row_pitch: int
    slice_pitch: int
    given: tuple[Triple, Triple] = ((), ())  # the call's own origin and pitches

    @classmethod
    def of(cls, origin: Any, region: Any, pitches: Any, side: str) -> Self:
        """Return the checked box for a call's arguments. A pitch of 0 means no gaps."""
        size = padded(region, "region", 3, 1)
        row_pitch, slice_pitch = pitches = padded(pitches, f"{side}_pitches", 2, 0)
        row_pitch = row_pitch or size[0]
        start = padded(origin, f"{side}_origin", 3, 0)
        box = cls(start, size, row_pitch, slice_pitch or row_pitch * size[1], (start, pitches))
        box._check(side)
        return box

    @property
    def start(self) -> int:
        x, y, z = self.origin
        return x + y * self.row_pitch + z * self.slice_pitch

    @property
    def span(self) -> int:
        """Return the distance from the box's first byte to just past its last."""
        width, rows, slices = self.region
        return width + (rows - 1) * self.row_pitch + (slices - 1) * self.slice_pitch

    def moved(self, offset: int) -> "Box":
        """Return the box that starts `offset` bytes later."""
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
        """Yield an access for each contiguous piece of the box, in ascending order."""
        width, rows, slices = self.region
        if width == self.row_pitch:
            width, rows = width * rows, 1
        for z in range(slices):
            for y in range(rows):
                offset = self.start + y * self.row_pitch + z * self.slice_pitch
                yield Access.of(storage, offset, width, writes=writes)
