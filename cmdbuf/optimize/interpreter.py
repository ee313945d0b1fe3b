"""A merged kernel for runs of any length: a loop over a tape, with a case for each routine.

Sizes, scalars and pointers all come from the tape. So one program serves every run of the same
kernels, and the compiler cannot carry a value from one call into the next, where it might fuse
a multiplication with an addition that the separate kernels rounded apart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cmdbuf.ir.arguments import Local, SeriesValues
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.devices import CompilerQuirks
from cmdbuf.optimize import calls
from cmdbuf.optimize.runs import Case
from cmdbuf.optimize.tape import SHAPE_OFFSET, layout_of, stride_of
from cmdbuf.optimize.teams import Team, Wait

_BODY = """
#define CMDBUF_AT(type, at) (*(__global const type *)(step + (at)))
{tables}
{warm_up}
for (; batch; batch--, execution++)
    for (int at = 0; at < steps; at++) {{
        __global const char *const entry = tape + at * {stride}, *const step = entry;
        const int4 head = CMDBUF_AT(int4, 0);
        const int items = head.y, bays = head.w, room_bytes = CMDBUF_AT(int, 16);
        {barrier}
        switch (head.x) {{
{cases}
        }}
    }}
"""
# The lanes read the tape together first, or each step would wait for its own cache miss.
_WARM_UP = """for (int at = 32 * lane; at < steps * {stride}; at += 32 * {lanes})
    if (zero & *(__global const int *)(tape + at)) zero = 0;"""


class Style(NamedTuple):
    """What the runs that share a program have in common."""

    options: tuple[str, ...]
    team: Team
    scalars: int  # parameters for slots, of each of the two sizes


def source_of(
    cases: Sequence[Case], style: Style, buffer_count: int, compiler: CompilerQuirks
) -> str:
    team, stride = style.team, stride_of(cases)
    buffers = [f"b{number}" for number in range(buffer_count)]
    scalars = [f"s{number}" for number in range(2 * style.scalars)]
    parameters = ["int steps", *(f"__global char *{name}" for name in buffers)]
    parameters += (f"{'uint' if n < style.scalars else 'ulong'} {s}" for n, s in enumerate(scalars))
    tables = calls.table(team, "__global char *", "buffers", buffers)
    tables += calls.table(team, "ulong ", "scalars", scalars) if scalars else ""
    barrier = "" if team.is_tiled else team.barrier(Wait.GROUP)
    if team.is_resident:
        barrier = f"if (head.z == {Wait.TEAM}) {{ {team.barrier(Wait.TEAM)} }} else {barrier}"
    bodies = (_case(each, team, compiler) for each in cases)
    body = _BODY.format(
        tables=tables + team.barrier(Wait.GROUP),
        stride=stride,
        warm_up=_WARM_UP.format(stride=stride, lanes=team.lanes) if team.lanes > 1 else "",
        cases="\n".join(f"case {n}: {{ {each} break; }}" for n, each in enumerate(bodies)),
        barrier=barrier,
    )
    routines = (part for case in cases for part in case.routine.source(team.lanes == 1))
    return calls.program(team, routines, parameters, body)


def _case(case: Case, team: Team, compiler: CompilerQuirks) -> str:
    routine, shape = case.routine, " ".join(_shape(case))
    loads = " ".join(["__global const char *step = entry + blind;", *_loads(case)])
    arguments = (f"a{index}" for index in range(len(case.forms)))
    call = calls.call(routine, routine.entry(team.lanes == 1), case.dimensions, arguments)
    if routine.is_cooperative:
        return shape + calls.for_each_group(team, loads, call)
    hint = calls.hint_for([routine], compiler, is_straight=False)
    return shape + calls.for_each_item(team, case.dimensions, loads, call, hint)


def _shape(case: Case) -> Iterator[str]:
    for axis in range(3):
        for name, at, absent in ("size", 0, 1), ("span", 4, 1), ("from", 8, 0):
            is_known = axis >= case.dimensions or (name == "from" and case.routine.is_strided)
            value = absent if is_known else f"CMDBUF_AT(int, {SHAPE_OFFSET + at + 12 * axis})"
            yield f"const int {name}{axis} = {value};"


def _loads(case: Case) -> Iterator[str]:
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
            values = f"(__global const {kind} *)(tape + CMDBUF_AT(long, {at}))"
            yield f"{kind} {name} = ({values})[execution];"
        elif form is Slot:
            yield calls.from_words(kind, name, [f"scalars[{number}]"])
        elif form is Local:
            yield f"__local void *{name} = room + {number};"
        else:
            yield f"__global void *{name} = buffers[{number}] + CMDBUF_AT(uint, {at + 4});"
