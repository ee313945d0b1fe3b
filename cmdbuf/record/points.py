"""Define sync points: the names that a buffer gives its commands."""

from typing import Any

from cmdbuf.errors import Code, Error
from cmdbuf.validation import listed, shown

_BAD_WAIT = Code.INVALID_SYNC_POINT_WAIT_LIST_KHR


class SyncPoint:
    """Name a recorded command, for wait lists, updates and queries. `int(point)` is its id."""

    __slots__ = ("_factory", "_id")

    def __init__(self, factory: object, id: int) -> None:
        self._factory = factory
        self._id = id

    def __int__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, SyncPoint)
            and self._factory is other._factory
            and self._id == other._id
        )

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        return f"SyncPoint({self._id})"


class SyncPointFactory:
    """Make one buffer's sync points, and recognise them.

    A sync point refers to this and not to the buffer, and so keeps no memory alive.
    """

    def __init__(self) -> None:
        self.count = 0
        self._inherited: dict[object, int] = {}

    def inherit(self, original: "SyncPointFactory") -> None:
        """Accept the points that `original` accepts now, as its buffer's copy should."""
        self._inherited = {**original._inherited, original: original.count}

    def point(self, index: int) -> SyncPoint:
        """Return the sync point of the node at `index`."""
        return SyncPoint(self, index + 1)

    def index(self, point: Any, code: Code = _BAD_WAIT, name: str = "point") -> int:
        """Return the index of a sync point's node, or raise if it is not one of this buffer's."""
        if not isinstance(point, SyncPoint):
            raise Error(code, f"{name} takes a record call's SyncPoint, not {shown(point)}")
        if point._factory is not self and point._id > self._inherited.get(point._factory, 0):
            raise Error(
                code,
                f"{point} in {name} belongs to another command buffer. To order whole buffers, "
                "use enqueue(wait_for=...)",
            )
        return point._id - 1

    def indices(self, points: Any) -> tuple[int, ...]:
        """Return the indices of the nodes in a wait list."""
        if points is None:
            return ()
        given = listed(points, "wait_for", _BAD_WAIT)
        return tuple([self.index(point, _BAD_WAIT, "wait_for") for point in given])
