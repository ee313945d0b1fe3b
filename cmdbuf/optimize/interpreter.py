"""The interpreter is a merged kernel for runs of any length.

It loops over a command table, with a case for each routine. Sizes, scalars and pointers all come
from the table. So one program serves every run of the same kernels, and the compiler cannot carry a
value from one call into the next, where it might fuse a multiplication with an addition that the
separate kernels rounded apart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cmdbuf.ir.arguments import Local, SeriesValues
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.devices import CompilerQuirks
from cmdbuf.optimize import calls
from cmdbuf.optimize.command_table import SHAPE_OFFSET, layout_of, stride_of
from cmdbuf.optimize.grids import BarrierScope, Grid
from cmdbuf.optimize.runs import Case

_BODY = """
#define CMDBUF_AT(type, at) (*(__global const type *)(fields + (at)))
{arrays}
{warm_up}
for (; batch; batch--, execution++)
    for (int at = 0; at < entries; at++) {{
        __global const char *const entry = command_table + at * {stride}, *const fields = entry;
        const int4 head = CMDBUF_AT(int4, 0);
        const int items = head.y, virtual_groups = head.w, local_bytes = CMDBUF_AT(int, 16);
        {barrier}
        switch (head.x) {{
{cases}
        }}
    }}
"""
# The lanes read the table together first, or each entry would wait for its own cache miss.
_WARM_UP = """for (int at = 32 * lane; at < entries * {stride}; at += 32 * {lanes})
    if (zero & *(__global const int *)(command_table + at)) zero = 0;"""


class ProgramVariant(NamedTuple):
    """The settings that runs must have in common to share a program."""

    options: tuple[str, ...]
    grid: Grid
    scalars: int  # parameters for slots, of each of the two sizes


def source_of(
    cases: Sequence[Case], variant: ProgramVariant, buffer_count: int, compiler: CompilerQuirks
) -> str:
    """Return the source of an interpreter that has these cases."""
    grid, stride = variant.grid, stride_of(cases)
    buffers = [f"b{number}" for number in range(buffer_count)]
    scalars = [f"s{number}" for number in range(2 * variant.scalars)]
    parameters = ["int entries", *(f"__global char *{name}" for name in buffers)]
    parameters += (
        f"{'uint' if n < variant.scalars else 'ulong'} {s}" for n, s in enumerate(scalars)
    )
    arrays = calls.parameter_array(grid, "__global char *", "buffers", buffers)
    arrays += calls.parameter_array(grid, "ulong ", "scalars", scalars) if scalars else ""
    barrier = "" if grid.is_tiled else grid.barrier(BarrierScope.GROUP)
    if grid.is_persistent:
        scope = BarrierScope.GRID
        barrier = f"if (head.z == {scope}) {{ {grid.barrier(scope)} }} else {barrier}"
    bodies = (_case(each, grid, compiler) for each in cases)
    body = _BODY.format(
        arrays=arrays + grid.barrier(BarrierScope.GROUP),
        stride=stride,
        warm_up=_WARM_UP.format(stride=stride, lanes=grid.lanes) if grid.lanes > 1 else "",
        cases="\n".join(f"case {n}: {{ {each} break; }}" for n, each in enumerate(bodies)),
        barrier=barrier,
    )
    routines = (part for case in cases for part in case.routine.source(grid.lanes == 1))
    return calls.program(grid, routines, parameters, body)


def _case(case: Case, grid: Grid, compiler: CompilerQuirks) -> str:
    routine, shape = case.routine, " ".join(_shape(case))
    loads = " ".join(["__global const char *fields = entry + opaque_zero;", *_loads(case)])
    arguments = (f"a{index}" for index in range(len(case.forms)))
    call = calls.call(routine, routine.entry(grid.lanes == 1), case.axes, arguments)
    if routine.is_cooperative:
        return shape + calls.for_each_group(grid, loads, call)
    hint = calls.hint_for([routine], compiler, is_straight=False)
    return shape + calls.for_each_item(grid, len(case.axes), loads, call, hint)


def _shape(case: Case) -> Iterator[str]:
    """Yield the declarations that read a call's sizes and offsets from its entry."""
    for axis in range(3):
        for name, at, absent in ("size", 0, 1), ("span", 4, 1), ("from", 8, 0):
            is_known = axis >= len(case.axes) or (name == "from" and case.routine.is_strided)
            value = absent if is_known else f"CMDBUF_AT(int, {SHAPE_OFFSET + at + 12 * axis})"
            yield f"const int {name}{axis} = {value};"


def _loads(case: Case) -> Iterator[str]:
    """Yield the declarations that read a call's arguments from its entry."""
    offsets = layout_of(*case[1:]).offsets
    for index, ((form, _), at) in enumerate(zip(case.forms, offsets, strict=True)):
        kind, name, number = (
            calls.type_of(case.routine, index),
            f"a{index}",
            f"CMDBUF_AT(uint, {at})",
        )
        if form is bytes:
            yield f"{kind} {name} = CMDBUF_AT({kind}, {at});"
        elif form is SeriesValues:
            values = f"(__global const {kind} *)(command_table + CMDBUF_AT(long, {at}))"
            yield f"{kind} {name} = ({values})[execution];"
        elif form is Slot:
            yield calls.from_words(kind, name, [f"scalars[{number}]"])
        elif form is Local:
            yield f"__local void *{name} = local_base + {number};"
        else:
            yield f"__global void *{name} = buffers[{number}] + CMDBUF_AT(uint, {at + 4});"
