"""A feed as a merged launch reads it: only what changes, and each buffer as its place in a pool."""

import struct
from array import array
from itertools import chain, count
from typing import Any, NamedTuple

import pyopencl as cl

from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.opencl.memory import stands_alone
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.straight import Flag, StreamSignature
from cmdbuf.replay.stream import ArgumentStream

_TURNS, _LARGEST_POOL = 4, 80  # buffers for each slot that changes, and in all
_LONGEST_FLAG = 16


class PackedStream(NamedTuple):
    signature: StreamSignature
    rows: bytes  # one for each of the feed's
    pool: list[tuple[int, Slot[Any]]]  # each buffer's handle, and a slot that holds it at some step

    def next_rows(self, stream: ArgumentStream, passes: int) -> bytes:
        width, first = len(self.rows) // stream.period, stream.executions % stream.period
        return (self.rows * ((first + passes) // stream.period + 1))[first * width :][
            : passes * width
        ]


class StreamPacker:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._rotating: set[Slot[Any]] = set()  # in any feed so far, so that one diet serves all

    def pack(self, stream: ArgumentStream) -> PackedStream | None:
        if self not in stream.packed:
            stream.packed[self] = self._pack(stream)
        return stream.packed[self]

    def _pack(self, stream: ArgumentStream) -> PackedStream | None:
        columns = {slot: stream.column(slot) for slot in self._run.slots if stream.binds(slot)}
        scalars = tuple(slot for slot in columns if type(slot.value) is bytes)
        changing = (slot for slot, each in columns.items() if each.count(each[0]) < len(each))
        self._rotating.update(set(changing) - set(scalars))
        rotating = tuple(slot for slot in columns if slot in self._rotating)
        pool = {handle: slot for slot in rotating for handle in dict.fromkeys(columns[slot])}
        pool_size = min(_TURNS * len(rotating), _LARGEST_POOL)
        flag = self._flag(stream, columns) if stream.flag_size else None
        if (
            (stream.flag_size and not flag)
            or not self._rotating <= self._run.handles.keys()  # an image
            or len(pool) > pool_size
            or not all(map(stands_alone, pool))
        ):
            return None
        place_of = dict(zip(pool, count())).__getitem__
        values = [
            *(map(place_of, columns[slot]) for slot in rotating),
            *(columns[slot] for slot in scalars),
        ]
        rows = array("Q", chain.from_iterable(zip(*values, strict=True))).tobytes()
        return PackedStream(
            StreamSignature(rotating, scalars, pool_size, flag), rows, list(pool.items())
        )

    def _flag(self, stream: ArgumentStream, columns: dict[Slot[Any], list[int]]) -> Flag | None:
        """It has to be at the same place of the same slot at every step."""
        handles, offsets = stream.flag_places
        # After Ctrl-C, only the C loop's count of executions says where a Series stands.
        if stream.flag_size > _LONGEST_FLAG or len(set(offsets)) > 1 or self._run.has_series:
            return None
        for slot in self._run.handles:
            held = columns.get(slot) or [*struct.unpack("N", slot.cell.raw)] * stream.period
            if held == handles and not getattr(slot.value, "flags", 0) & cl.mem_flags.WRITE_ONLY:
                return Flag(Pointer(slot, offsets[0]), stream.flag_mask, bool(stream.goes_on_if))
        return None
