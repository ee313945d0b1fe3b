"""Define slots: the parameters of a recording, which the replay loop reads at each enqueue."""

import ctypes
import struct
from typing import Any, Generic, NamedTuple, TypeVar

from cmdbuf.opencl.memory import Storage

Value = TypeVar("Value", bound=Storage | int | bytes)


class Slot(Generic[Value]):
    """Hold memory, an offset, or the bytes of a scalar or a pattern.

    A row of the replay table has the slot's `address` and not its value, so a new value costs the
    same however many commands use it.
    """

    __slots__ = ("__weakref__", "address", "cell", "value")

    def __init__(self, value: Value) -> None:
        self.cell = ctypes.create_string_buffer(len(value) if isinstance(value, bytes) else 8)
        self.address = ctypes.addressof(self.cell)
        self.bind(value)

    def bind(self, value: Value) -> None:
        """Give the slot a new value, unchecked. A finalized recording's Bindings checks it."""
        self.value = value
        if isinstance(value, Storage):
            self.cell.raw = value.word
        else:
            self.cell.raw = value if isinstance(value, bytes) else struct.pack("N", value)

    def move_to(self, block: ctypes.Array[ctypes.c_char], offset: int) -> None:
        """Move the slot's cell into a shared block, before any row has its address.

        Whoever then writes to the block binds the slot, unchecked.
        """
        self.cell = type(self.cell).from_buffer(block, offset)
        self.address = ctypes.addressof(self.cell)

    def snapshot(self) -> "Slot[Value]":
        """Return a new slot with this one's present value."""
        copy = Slot(self.value)
        copy.cell.raw = self.cell.raw
        return copy


class Pointer(NamedTuple):
    """Name a place in the memory that a slot holds."""

    slot: Slot[Any]
    offset: Any = 0  # in bytes. Only in a transfer's call can it be a Series


def current(given: Value | Slot[Value]) -> Value:
    """Return a slot's value, or anything else as it is."""
    return given.value if isinstance(given, Slot) else given
