"""An argument stream has values for the slots of each execution, and a flag that may end them."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold
from cmdbuf.record.operands import buffer_window
from cmdbuf.replay.rows import words

_WORDS = """rows stride block block_size mask reading flag_size goes_on_if executions has_stopped
    period registers log columns carried exit"""


class Registers:
    """The state of a loop's arithmetic on scalars, and its log.

    That has a row for each step: what it read, and then the carried registers that it began with.
    """

    def __init__(
        self, size: int, carried: list[float], reads: Sequence[tuple[Any, Any]], steps: int
    ) -> None:
        """`carried` has the values of the first few, and `reads` the shape and dtype of each."""
        self.values, self.carried = np.zeros(size), len(carried)
        self.values[: len(carried)] = carried
        self._layouts = [*reads, *[((), np.float64)] * self.carried]
        self.log = np.empty((steps, len(self._layouts)), np.uint64)
        self.exit = 0  # that of the command which has left the loop, if one has

    @property
    def has_left(self) -> bool:
        return bool(self.exit)

    @property
    def boundary(self) -> int:
        """How many fragments of the last step have been done, if it was left halfway."""
        return max(self.exit - 1, 0)

    def columns(self) -> list[np.ndarray[Any, Any]]:
        """Return an array for each column of the log, whose first axis is the step."""
        return self._columns_of(self.log)

    def numbers_in(self, row: bytes) -> list[np.ndarray[Any, Any]]:
        """Return a read-only array for each read, from one row of a log."""
        return [np.ndarray(*layout, row, 8 * at) for at, layout in enumerate(self._layouts)]

    def are_alike(self, a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
        """Return whether two parts of a log have the same numbers, if one NaN is like another."""
        pairs = zip(self._columns_of(a), self._columns_of(b), strict=True) if len(a) else ()
        return all(np.array_equal(*each, equal_nan=True) for each in pairs)

    def _columns_of(self, log: np.ndarray[Any, Any]) -> list[np.ndarray[Any, Any]]:
        return [
            np.ndarray((len(log), *shape), dtype, log, 8 * at, (log.strides[0], *[0] * len(shape)))
            for at, (shape, dtype) in enumerate(self._layouts)
        ]


class ArgumentStream(ctypes.Structure):
    """The arguments of many executions, laid out as the `struct stream` of _loop.c.

    Each execution has a row: the bytes for the block of slots, then the flag's buffer and offset.
    After `period` rows they begin again. A signal handler may set `has_stopped` to end the run.
    A loop that reads scalars has registers too, and may end in the middle of an execution.
    """

    _fields_ = [(name, ctypes.c_size_t) for name in _WORDS.split()]
    exit: int
    may_defer = False  # whether a thread may run it, if the device is held up

    def __init__(
        self,
        rows: bytes,
        stride: int,
        block: Any = None,
        mask: bytes = b"",
        goes_on_if: bool = False,
    ) -> None:
        """Copy the rows. The flag counts as set if it has any bit of the `mask`."""
        self.kept: list[Any] = [*map(ctypes.create_string_buffer, (rows, mask, mask))]
        self.packed: dict[object, Any] = {}  # by packer: what packing.py has made of it
        self.rows, self.mask, self.reading = map(ctypes.addressof, self.kept)
        self.stride, self.flag_size, self.goes_on_if = stride, len(mask), goes_on_if
        self.period = len(rows) // stride if stride else 1
        if block is not None:
            self.block, self.block_size = ctypes.addressof(block), len(block)

    @classmethod
    def for_calls(cls, registers: Registers) -> "ArgumentStream":
        """Make a stream that binds no slot, and serves for one execution after another."""
        stream = cls(b"", 0)
        stream.attach(registers, 0)
        return stream

    def rewind(self) -> None:
        """Make such a stream ready for its next execution, however the last has ended."""
        self.executions = self.exit = self.has_stopped = 0

    def attach(self, registers: Registers, first: int) -> None:
        """Give the executions their registers, and the rows of the log from the `first` on."""
        self.state, self.logged = registers, registers.log[first:]
        self.registers, self.log = registers.values.ctypes.data, self.logged.ctypes.data
        self.columns, self.carried = registers.log.shape[1], registers.carried

    def binds(self, slot: Slot[Any]) -> bool:
        return bool(0 <= slot.address - self.block < self.block_size)

    def column(self, slot: Slot[Any]) -> np.ndarray:
        """Return a slot's bits in each row, as numbers."""
        return self._numbers(slot.address - self.block, len(slot.cell))

    def _numbers(self, start: int, size: int) -> np.ndarray:
        return np.ndarray(self.period, f"u{size}", self.kept[0], start, (self.stride,))

    def bind_next_row(self) -> None:
        """Copy the next execution's row into the slots, as the C loop will."""
        row = self.rows + self.executions % self.period * self.stride
        ctypes.memmove(self.block, row, self.block_size)

    @property
    def flag_places(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the handle of the flag's buffer in each row, and its offset in each."""
        return self._numbers(self.block_size, 8), self._numbers(self.block_size + 8, 8)

    @property
    def flag_mask(self) -> bytes:
        return ctypes.string_at(self.mask, self.flag_size)

    @property
    def flag_says_stop(self) -> bool:
        """Say whether the flag, as the C loop last read it, ends the run."""
        return any(map(int.__and__, self.flag_mask, self.kept[2].raw)) != bool(self.goes_on_if)


def mask_for(dtype: np.dtype[Any]) -> bytes:
    """Return the bits that make a value true. The sign bit of -0.0 does not."""
    signs = -np.zeros(1, dtype) if dtype.kind in "fc" else np.zeros(1, dtype)
    return bytes(~byte & 0xFF for byte in signs.tobytes())


def stream_until(flag: Any, device: Device) -> ArgumentStream:
    """Make the stream for `enqueue(until=flag)`, which has a flag and binds no slot."""
    window = buffer_window(flag, "until", lambda owner: Slot(hold(owner, device)), device)
    memory = window.slot.value
    if memory.flags & (cl.mem_flags.HOST_NO_ACCESS | cl.mem_flags.HOST_WRITE_ONLY):
        raise Error(
            Code.INVALID_OPERATION, "the host has to read until, but its memory flags forbid that"
        )
    mask = mask_for(flag.dtype) * flag.size if isinstance(flag, Array) else b"\xff" * window.size
    stream = ArgumentStream(words(memory.handle, window.offset), 0, mask=mask)
    stream.kept.append(memory)
    return stream
