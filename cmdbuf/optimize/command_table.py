"""A command table is the data that a merged kernel reads from memory.

For the interpreter, it begins with an entry for each call: its case, its count of work-items, the
barrier before it, its virtual work-groups and their local memory; the global size, local size and
offset of each axis; and its arguments. The values of any Series follow.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cmdbuf.ir.arguments import Local, SeriesValues
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.optimize.calls import LocalMemoryPlan
from cmdbuf.optimize.grids import Grid
from cmdbuf.optimize.routines import aligned
from cmdbuf.optimize.runs import Case, Run
from cmdbuf.optimize.stages import Stage, barriers_for
from cmdbuf.optimize.tasks import SLOT_SIZES

SHAPE_OFFSET = 20


class CommandTable(bytearray):
    """The bytes of a command table, which grow as the values of each Series are added."""

    def __init__(self, size: int = 16) -> None:
        super().__init__(size)
        self._starts: dict[SeriesValues, int] = {}

    def start_of(self, series: SeriesValues) -> int:
        """Return the offset at which a Series' value for execution 0 would be, adding it if new."""
        if series not in self._starts:
            self.extend(bytes(aligned(len(self)) - len(self)))
            self._starts[series] = len(self) - series.origin * series.values.itemsize
            self.extend(series.values.tobytes())
        return self._starts[series]


class EntryLayout(NamedTuple):
    """The places of one call's arguments within its entry of the table."""

    offsets: list[int]  # of the arguments within an entry
    size: int
    alignment: int


@lru_cache(maxsize=256)
def layout_of(axes: tuple[int, ...], forms: tuple[tuple[type, int], ...]) -> EntryLayout:
    """Lay out the entry for a call with arguments of these forms."""
    offsets, end, widest = [], SHAPE_OFFSET + 12 * len(axes), 16
    for form, size in forms:
        size = size if form is bytes else 8
        alignment = min(size & -size, 128)
        offsets.append(aligned(end, alignment))
        end, widest = offsets[-1] + size, max(widest, alignment)
    return EntryLayout(offsets, end, widest)


def stride_of(cases: Sequence[Case]) -> int:
    """Return a size of entry that suits all of these cases."""
    layouts = [layout_of(*case[1:]) for case in cases]
    return aligned(max(each.size for each in layouts), max(each.alignment for each in layouts))


def command_table_of(run: Run, cases: Sequence[Case], grid: Grid, scalars: int) -> CommandTable:
    """Encode a run for an interpreter that has `scalars` parameters for slots of each size."""
    stride = stride_of(cases)
    command_table = CommandTable(stride * len(run.tasks))
    numbers = {case: number for number, case in enumerate(cases)}
    buffers = {handle: number for number, handle in enumerate(run.buffers)}
    before = (
        barriers_for([Stage.of(task) for task in run.tasks], grid) if grid.is_persistent else None
    )
    for number, (task, case) in enumerate(zip(run.tasks, run.task_cases, strict=True)):
        (size, local, offset), local_memory, start = (
            task.geometry,
            LocalMemoryPlan.of(task, grid),
            number * stride,
        )
        header = [
            numbers[case],
            task.geometry.items,
            before[number] if before else 0,
            *local_memory[:2],
        ]
        axes = zip(size, local or size, offset or (0, 0, 0), strict=False)
        header += (n for axis in axes for n in axis)
        struct.pack_into(f"{len(header)}i", command_table, start, *header)
        for index, at in enumerate(layout_of(*case[1:]).offsets):
            match argument := task.arguments[index]:
                case bytes():
                    data = argument
                case Pointer(slot, shift):
                    data = struct.pack("II", buffers[slot.value.handle], shift)
                case Slot(value=value):
                    first = scalars * SLOT_SIZES.index(len(value))
                    data = struct.pack("I", first + run.scalars[len(value)].index(argument))
                case SeriesValues():
                    data = struct.pack("q", command_table.start_of(argument))
                case Local():
                    data = struct.pack("I", local_memory.offsets[index])
                case _:
                    data = struct.pack("II", buffers[0], 0)
            command_table[start + at : start + at + len(data)] = data
    return command_table
