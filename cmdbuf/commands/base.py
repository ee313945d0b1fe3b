"""What every command has in common, and the barrier, which has nothing else."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, Self

import attrs

from cmdbuf import capacity
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Access, Operand

WORD = struct.calcsize("N")


class Opcode(IntEnum):
    """The cases of `issue` in replay/_loop.c."""

    NOTHING = 0
    LAUNCH = 1
    FILL_BUFFER = 2
    COPY_BUFFER = 3
    COPY_RECT = 4
    READ_BUFFER = 5
    WRITE_BUFFER = 6
    FILL_IMAGE = 7
    COPY_IMAGE = 8
    BUFFER_TO_IMAGE = 9
    IMAGE_TO_BUFFER = 10
    FILL_SVM = 11
    COPY_SVM = 12


def row(*words: int, data: bytes = b"") -> bytes:
    """Machine words, then `data`, padded to a whole word."""
    return struct.pack(f"{len(words)}N", *words) + data + bytes(-len(data) % WORD)


NOTHING = row(Opcode.NOTHING)


@attrs.frozen(eq=False, weakref_slot=False)
class Command(ABC):
    @abstractmethod
    def check(self, device: Device) -> None:
        """Raise what the matching clEnqueue call should."""

    @abstractmethod
    def encode(self) -> bytes:
        """Its row in the replay table: the opcode, then the operands."""

    @abstractmethod
    def accesses(self) -> Iterable[Access]:
        """The bytes that it reads and writes."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The kernel's name, or the record call's."""

    @property
    def sizes(self) -> str:
        return ""

    @property
    def cost(self) -> int:
        return capacity.COMMAND_BYTES

    def operands(self) -> Iterable[Operand]:
        fields = attrs.astuple(self, recurse=False)
        return [field for field in fields if isinstance(field, Operand)]

    def rebound(self, swap: Callable[[Any], Any]) -> Self:
        """With each operand put through `swap`; itself, if that changes none."""
        before = attrs.asdict(self, recurse=False)
        after = {name: swap(value) for name, value in before.items()}
        return self if after == before else type(self)(**after)

    def __str__(self) -> str:
        return f"{self.name} {self.sizes}".rstrip()


@attrs.frozen(eq=False, weakref_slot=False)
class Barrier(Command):
    """Orders other commands. One that holds nothing back only joins what it waits for."""

    waits_for_all: bool = False
    holds_later: bool = True

    def check(self, device: Device) -> None:
        """A barrier is valid anywhere."""

    def encode(self) -> bytes:
        return NOTHING

    def accesses(self) -> Iterable[Access]:
        return ()

    @property
    def name(self) -> str:
        return "barrier" if self.holds_later else "join"


JOIN = Barrier(holds_later=False)
