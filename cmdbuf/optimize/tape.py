"""The tape: the calls of a run, as the data that a merged kernel steps through.

A step is its case's number and its count of work-items; then the global size, local size and offset
of each axis; then its arguments.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cmdbuf.ir.arguments import Local, SeriesValues
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.optimize.routines import aligned
from cmdbuf.optimize.runs import MAX_SCALARS, Case, Run
from cmdbuf.optimize.tasks import SLOT_SIZES


class Layout(NamedTuple):
    offsets: list[int]  # of the arguments within a step
    size: int
    alignment: int


@lru_cache(maxsize=256)
def layout_of(dimensions: int, forms: tuple[tuple[type, int], ...]) -> Layout:
    offsets, end, widest = [], 8 + 12 * dimensions, 8
    for form, size in forms:
        size = size if form is bytes else 8
        alignment = min(size & -size, 128)
        offsets.append(aligned(end, alignment))
        end, widest = offsets[-1] + size, max(widest, alignment)
    return Layout(offsets, end, widest)


def stride_of(cases: Sequence[Case]) -> int:
    layouts = [layout_of(*case[1:]) for case in cases]
    return aligned(max(each.size for each in layouts), max(each.alignment for each in layouts))


def tape_of(run: Run, cases: Sequence[Case]) -> tuple[bytearray, int]:
    """Also the local memory that the run needs. The values of any Series follow the steps."""
    stride, arena = stride_of(cases), 16
    tape = bytearray(stride * len(run.tasks))
    numbers = {case: number for number, case in enumerate(cases)}
    buffers = {handle: number for number, handle in enumerate(run.buffers)}
    series_starts: dict[SeriesValues, int] = {}
    for start, task, case in zip(
        range(0, len(tape), stride), run.tasks, run.task_cases, strict=True
    ):
        size, local, offset = task.geometry
        axes = zip(size, local or size, offset or (0, 0, 0), strict=False)
        header = [numbers[case], task.geometry.items, *(n for axis in axes for n in axis)]
        struct.pack_into(f"{len(header)}i", tape, start, *header)
        lent = task.routine.local_bytes
        for at, argument in zip(layout_of(*case[1:]).offsets, task.arguments, strict=True):
            match argument:
                case bytes():
                    data = argument
                case Pointer(slot, shift):
                    data = struct.pack("II", buffers[slot.value.handle], shift)
                case Slot(value=value):
                    first = MAX_SCALARS * SLOT_SIZES.index(len(value))
                    data = struct.pack("I", first + run.scalars[len(value)].index(argument))
                case SeriesValues(values, origin):
                    if argument not in series_starts:
                        series_starts[argument] = aligned(len(tape))
                        tape += bytes(aligned(len(tape)) - len(tape)) + values.tobytes()
                    data = struct.pack("q", series_starts[argument] - origin * values.itemsize)
                case Local():
                    data, lent = struct.pack("I", lent), lent + aligned(argument.size)
                case _:
                    data = struct.pack("II", buffers[0], 0)
            tape[start + at : start + at + len(data)] = data
        arena = max(arena, lent)
    return tape, arena
