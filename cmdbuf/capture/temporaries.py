"""Memory that is allocated while a capture is open."""

import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Memory, Operand, SharedMemory

# How many blocks of one size are tried for reuse. It keeps a long capture linear.
_TRIES = 64


def address_of(allocation: Any) -> int:
    return allocation.svm_ptr if isinstance(allocation, optional.SVMPointer) else allocation.int_ptr


def is_abandoned(operand: Operand) -> bool:
    """Whether the program has released the object, or dropped it: only our hold is left."""
    return operand.release.requested or sys.getrefcount(operand.owner) == 2


class Temporaries:
    """Recorded blocks never go back to their pool, so the capture hands them out again itself."""

    def __init__(self, device: Device, claimant: object) -> None:
        self._claimant = claimant
        self.serials: dict[int, int] = {}  # by address: which allocation it is now
        self._count = 0
        self._device = device
        self._blocks: defaultdict[tuple[Any, int], deque[Operand]] = defaultdict(deque)
        self._unused_since_reuse: set[Operand] = set()

    def note_allocation(self, allocation: Any) -> None:
        if allocation is not None:
            self._count += 1
            self.serials[address_of(allocation)] = self._count

    def note_use(self, operand: Operand) -> None:
        self._unused_since_reuse.discard(operand)

    def from_pool(self, pool: Any, size: int, allocate: Callable[[], Any]) -> Any:
        blocks = self._blocks[pool, size]
        for _ in range(min(len(blocks), _TRIES)):
            blocks.rotate(-1)
            if is_abandoned(block := blocks[-1]) and block.claimants <= {self._claimant}:
                block.release.requested = False
                self._unused_since_reuse.add(block)
                return block.owner
        allocation = allocate()
        if size and allocation is not None:
            kind = SharedMemory if isinstance(allocation, optional.SVMPointer) else Memory
            blocks.append(kind.hold(allocation, self._device))
        return allocation

    def has_stray_block(self) -> bool:
        """Whether the program keeps a block as blank memory that a replay uses as a temporary."""
        return not all(map(is_abandoned, self._unused_since_reuse))


def recycling_wrappers(operand: Operand, outermost: FrameType | None) -> tuple[object, ...]:
    """Objects in the calls under way that hold the memory and would recycle it when they die.

    That is how a library's own pool gets its memory back, so keeping them keeps the memory ours.
    """
    return tuple(
        candidate
        for candidate in _locals_inside(outermost)
        if (hasattr(type(candidate), "__del__") or _has_finalizer(candidate))
        and not isinstance(candidate, Operand)
        and _holds(candidate, operand.owner, depth=2)
    )


def _has_finalizer(candidate: object) -> bool:
    references = weakref.getweakrefs(candidate)
    return any(
        isinstance(getattr(each, "__callback__", None), weakref.finalize) for each in references
    )


def _holds(holder: object, owner: object, depth: int) -> bool:
    fields = getattr(holder, "__dict__", {}).values()
    return any(
        field is owner or (depth > 1 and _holds(field, owner, depth - 1)) for field in fields
    )


def _locals_inside(outermost: FrameType | None) -> Iterator[object]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outermost:
        if not str(frame.f_globals.get("__name__")).startswith("cmdbuf."):
            for value in list(frame.f_locals.values()):
                yield from value[:_TRIES] if type(value) in (tuple, list) else (value,)
        frame = frame.f_back
