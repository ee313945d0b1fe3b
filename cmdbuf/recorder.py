"""The recorder: it hands out sync points, and latches an overflow until finalize."""

from collections.abc import Sequence
from typing import Any

import attrs

from cmdbuf.capacity import Budget, Shortfall
from cmdbuf.errors import Code, Error
from cmdbuf.graph import Graph, Node
from cmdbuf.validation import listed


class SyncPoint:
    """A recorded command, for wait lists, updates and queries. `int(point)` is its id."""

    __slots__ = ("_id", "_issuer")

    def __init__(self, issuer: object, id: int) -> None:
        self._issuer = issuer
        self._id = id

    def __int__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, SyncPoint) and self._issuer is other._issuer and self._id == other._id
        )

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        return f"SyncPoint({self._id})"


class Issuer:
    """The source of one buffer's sync points. It holds nothing, so neither do they."""

    def __init__(self) -> None:
        self.count = 0
        self._inherited: dict[object, int] = {}

    def inherit(self, original: "Issuer") -> None:
        """Honour the points that `original` honours now, as those of a copy of its buffer."""
        self._inherited = {**original._inherited, original: original.count}

    def point(self, index: int) -> SyncPoint:
        return SyncPoint(self, index + 1)

    def index(self, point: Any, code: Code = Code.INVALID_SYNC_POINT_WAIT_LIST_KHR) -> int:
        if not isinstance(point, SyncPoint):
            raise Error(code, f"expected a SyncPoint from a record call, not {point!r}")
        if point._issuer is not self and point._id > self._inherited.get(point._issuer, 0):
            raise Error(
                code,
                f"{point} belongs to another command buffer. To order whole buffers, "
                "use enqueue(wait_for=...)",
            )
        return point._id - 1

    def indices(self, points: Any) -> tuple[int, ...]:
        if points is None:
            return ()
        code = Code.INVALID_SYNC_POINT_WAIT_LIST_KHR
        return tuple(map(self.index, listed(points, "wait_for", code)))


@attrs.define
class _Overflow:
    shortfall: Shortfall
    first_command: str
    commands: int = 0  # asked for beyond what was stored
    bytes: int = 0


class Recorder:
    """Not thread-safe: the buffer's lock guards it."""

    def __init__(self, in_order: tuple[bool, ...], budget: Budget, issuer: Issuer) -> None:
        self.graph = Graph([], in_order)
        self.budget = budget
        self.issuer = issuer
        self._overflow: _Overflow | None = None

    @property
    def has_overflowed(self) -> bool:
        return self._overflow is not None

    def record(self, nodes: Sequence[Node]) -> SyncPoint:
        """Store the nodes if there is room, and return the last one's sync point either way."""
        for node in nodes:
            cost = node.command.cost
            if self._overflow is None and (shortfall := self.budget.spend(1, cost)):
                self._overflow = _Overflow(shortfall, node.describe(self.issuer.count))
            if self._overflow is None:
                self.graph.nodes.append(node)
            else:
                self._overflow.commands += 1
                self._overflow.bytes += cost
            self.issuer.count += 1
        return SyncPoint(self.issuer, self.issuer.count)

    def raise_overflow(self) -> None:
        if over := self._overflow:
            detail = f"The first one over is {over.first_command}. No part of this buffer can run."
            raise over.shortfall.error(over.commands, over.bytes, detail)
