"""What every command has in common, and the commands that only order others."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Self

import attrs

from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.opencl.devices import Device

COMMAND_BYTES = 64

# The name of a clEnqueue function, then its arguments between the queue and the wait list. It is
# given the address of bytes, and of a tuple as an array of size_t.
Call = tuple[str | int | bytes | tuple[int, ...] | Slot[Any] | Pointer, ...]
Substitution = Callable[[Slot[Any]], Any]


@attrs.frozen(eq=False, weakref_slot=False)
class Command(ABC):
    @property
    @abstractmethod
    def name(self) -> str:
        """The kernel's name, or the record call's."""

    @abstractmethod
    def check(self, device: Device) -> None:
        """Raise what the matching clEnqueue call should."""

    @abstractmethod
    def accesses(self) -> Iterable[Access]:
        """The bytes that it reads and writes."""

    def call(self) -> Call:
        """What the replay loop calls for it; empty if there is nothing to do."""
        return ()

    @property
    def sizes(self) -> str:
        return ""

    @property
    def cost(self) -> int:
        return COMMAND_BYTES

    def slots(self) -> list[Slot[Any]]:
        return [each for each in attrs.astuple(self, recurse=False) if type(each) is Slot]

    def with_slots(self, substitute: Substitution) -> Self:
        fields = attrs.asdict(self, recurse=False).items()
        return attrs.evolve(self, **{k: substitute(v) for k, v in fields if type(v) is Slot})

    def __str__(self) -> str:
        return f"{self.name} {self.sizes}".rstrip()


@attrs.frozen(eq=False, weakref_slot=False)
class Barrier(Command):
    """Orders other commands. One that holds nothing back only joins what it waits for."""

    waits_for_all: bool = False
    holds_later: bool = True

    @property
    def name(self) -> str:
        return "barrier" if self.holds_later else "join"

    def check(self, device: Device) -> None:
        """A barrier is valid anywhere."""

    def accesses(self) -> Iterable[Access]:
        return ()


JOIN = Barrier(holds_later=False)


@attrs.frozen(eq=False, weakref_slot=False, kw_only=True)
class Repeat(Barrier):
    """The commands from here to the matching EndRepeat are a body, which runs `count` times.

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
    waits_for_all: bool = True

    name = "end of repeat"
