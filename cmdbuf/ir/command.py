"""Define what every command has in common, and the commands that only order others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, Self

import attrs

from cmdbuf.ir.arguments import SeriesValues
from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.opencl.devices import Device

COMMAND_BYTES = 64


class Blocking(Enum):
    """Stand for a transfer's `blocking` argument, where each submission has to choose it."""

    IF_DOWNLOADS_BLOCK = auto()


# The name of a clEnqueue function, then its arguments between the queue and the wait list. It is
# given the address of bytes, of a pattern in a Series, and of a tuple as an array of size_t.
_Operand = int | bytes | tuple[int, ...] | Slot[Any] | Pointer | SeriesValues | Blocking
DriverCall = tuple[str | _Operand, ...]
Substitution = Callable[[Slot[Any]], Any]


@attrs.frozen(eq=False, weakref_slot=False)
class Command(ABC):
    """Describe one operation on a device. A command never changes, though its slots' values may."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Return the kernel's name, or the record call's."""

    @abstractmethod
    def check(self, device: Device) -> None:
        """Raise what the matching clEnqueue call should."""

    @abstractmethod
    def accesses(self) -> Iterable[Access]:
        """Return the ranges of bytes that the command reads and writes."""

    def call(self) -> DriverCall:
        """Return the call that the replay loop makes, or () if there is nothing to do."""
        return ()

    @property
    def sizes(self) -> str:
        """Return the command's sizes as text, for a listing."""
        return ""

    @property
    def cost(self) -> int:
        """Return how many bytes of a buffer's `max_bytes` the command takes."""
        return COMMAND_BYTES

    def slots(self) -> list[Slot[Any]]:
        """Return the slots that the command reads at each enqueue."""
        return [each for each in attrs.astuple(self, recurse=False) if type(each) is Slot]

    def with_slots(self, substitute: Substitution) -> Self:
        """Return a copy that has `substitute(slot)` in the place of each slot."""
        fields = attrs.asdict(self, recurse=False).items()
        return attrs.evolve(self, **{k: substitute(v) for k, v in fields if type(v) is Slot})

    def series(self) -> list[SeriesValues]:
        """Return the operands that take a new value at each execution."""
        return [e for e in attrs.astuple(self, recurse=False) if isinstance(e, SeriesValues)]

    def with_series(self, change: Callable[[SeriesValues], SeriesValues]) -> Self:
        """Return a copy that has `change(series)` in the place of each Series."""
        fields = attrs.asdict(self, recurse=False).items()
        return attrs.evolve(
            self, **{k: change(v) for k, v in fields if isinstance(v, SeriesValues)}
        )

    def __str__(self) -> str:
        return f"{self.name} {self.sizes}".rstrip()


@attrs.frozen(eq=False, weakref_slot=False)
class Barrier(Command):
    """Order other commands. A barrier that holds nothing back only joins what it waits for."""

    waits_for_all: bool = False
    holds_later: bool = True

    @property
    def name(self) -> str:
        return "barrier" if self.holds_later else "join"

    def check(self, device: Device) -> None:
        """Raise nothing, since a barrier is valid anywhere."""

    def accesses(self) -> Iterable[Access]:
        return ()


JOIN = Barrier(holds_later=False)


@attrs.frozen(eq=False, weakref_slot=False, kw_only=True)
class Repeat(Barrier):
    """Start a body: the commands up to the matching EndRepeat, which run `count` times.

    A slot that holds 0 or 1 makes the body conditional.
    """

    count: int | Slot[int]
    batch: int = 1  # how many of those times one pass over a merged body can stand for
    waits_for_all: bool = True

    name = "repeat"

    @property
    def sizes(self) -> str:
        return f"{self.count if isinstance(self.count, int) else self.count.value:,} times"


@attrs.frozen(eq=False, weakref_slot=False, kw_only=True)
class EndRepeat(Barrier):
    """End the body that the latest open Repeat started."""

    waits_for_all: bool = True

    name = "end of repeat"
