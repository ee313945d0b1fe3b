"""An argument stream is packed here for a merged launch to read.

The packed rows have only what changes, and give each buffer as its place in a pool of parameters.
"""

import struct
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.opencl.memory import stands_alone
from cmdbuf.optimize.parameters import Flag, StreamSignature
from cmdbuf.optimize.runs import Run
from cmdbuf.replay.stream import ArgumentStream

_BUFFERS_PER_SLOT, _LARGEST_POOL = 4, 80  # for each slot that changes, and in all
_LONGEST_FLAG = 16


class PackedStream(NamedTuple):
    """An argument stream in the form that a merged launch reads."""

    signature: StreamSignature
    rows: bytes  # one for each of the stream's
    pool: list[tuple[int, Slot[Any]]]  # each buffer's handle, and a slot that is bound to it

    def next_rows(self, stream: ArgumentStream, passes: int) -> bytes:
        """Return the packed rows of the stream's next `passes` executions."""
        width, first = len(self.rows) // stream.period, stream.executions % stream.period
        return (self.rows * ((first + passes) // stream.period + 1))[first * width :][
            : passes * width
        ]


class StreamPacker:
    """A packer packs the argument streams of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._rotating: set[Slot[Any]] = set()  # in any stream so far, so one signature serves all

    def pack(self, stream: ArgumentStream) -> PackedStream | None:
        """Return a stream's packed form, or None if no merged launch can read the stream."""
        if self not in stream.packed:
            stream.packed[self] = self._pack(stream)
        return stream.packed[self]

    def _pack(self, stream: ArgumentStream) -> PackedStream | None:
        columns = {slot: stream.column(slot) for slot in self._run.slots if stream.binds(slot)}
        scalars = tuple(slot for slot in columns if type(slot.value) is bytes)
        buffers = (slot for slot in columns if slot not in scalars)
        self._rotating.update(each for each in buffers if (columns[each] != columns[each][0]).any())
        rotating = tuple(slot for slot in columns if slot in self._rotating)
        handles = np.array([columns[slot] for slot in rotating], np.uint64)
        distinct, first, places = np.unique(handles, return_index=True, return_inverse=True)
        holders = (rotating[at // stream.period] for at in first.tolist())
        pool = list(zip(distinct.tolist(), holders, strict=True))
        pool_size = min(_BUFFERS_PER_SLOT * len(rotating), _LARGEST_POOL)
        flag = self._flag(stream, columns) if stream.flag_size else None
        if (
            (stream.flag_size and not flag)
            or not self._rotating <= self._run.handles.keys()  # an image
            or len(pool) > pool_size
            or not all(stands_alone(handle) for handle, _ in pool)
        ):
            return None
        values = [*places.reshape(handles.shape), *(columns[slot] for slot in scalars)]
        rows = np.array(values, np.uint64).T.tobytes()
        carried = stream.state.carried if stream.registers else 0
        signature = StreamSignature(rotating, scalars, pool_size, flag, carried)
        return PackedStream(signature, rows, pool)

    def _flag(self, stream: ArgumentStream, columns: dict[Slot[Any], np.ndarray]) -> Flag | None:
        """Locate the stream's flag, or return None if the device cannot test it.

        It has to be at the same offset of the same slot in every execution.
        """
        handles, offsets = stream.flag_places
        # After Ctrl-C, only the C loop's count of executions says where a Series stands.
        if (
            stream.flag_size > _LONGEST_FLAG
            or (offsets != offsets[0]).any()
            or self._run.has_series
        ):
            return None
        for slot in self._run.handles:
            held = columns.get(slot, *struct.unpack("N", slot.cell.raw))
            if (handles == held).all() and not getattr(
                slot.value, "flags", 0
            ) & cl.mem_flags.WRITE_ONLY:
                return Flag(
                    Pointer(slot, int(offsets[0])), stream.flag_mask, bool(stream.goes_on_if)
                )
        return None
