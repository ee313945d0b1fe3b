"""The source of a merged kernel: a loop over a tape of calls, with a case for each routine.

Sizes, scalars and pointers all come from the tape. So one program serves every run of the same
kernels, and the compiler cannot carry a value from one call into the next, where it might fuse
a multiplication with an addition that the separate kernels rounded apart.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cmdbuf.ir.arguments import Local, SeriesValues
from cmdbuf.ir.slots import Slot
from cmdbuf.optimize.runs import MAX_SCALARS, Case
from cmdbuf.optimize.tape import layout_of, stride_of

_PRELUDE = """
typedef struct {
    size_t global_id[3], global_size[3], global_offset[3], local_id[3], local_size[3], group_id[3],
        num_groups[3];
    uint work_dim;
    __local char *arena;
} cmdbuf_ids;
#define cmdbuf_get_work_dim(item) item.work_dim
#define CMDBUF_GETTER(f, beyond) static inline size_t cmdbuf_get_##f(cmdbuf_ids item, uint d) \\
    { return d == 0 ? item.f[0] : d == 1 ? item.f[1] : d == 2 ? item.f[2] : beyond; }
CMDBUF_GETTER(global_id, 0) CMDBUF_GETTER(global_size, 1) CMDBUF_GETTER(global_offset, 0)
CMDBUF_GETTER(local_id, 0) CMDBUF_GETTER(local_size, 1) CMDBUF_GETTER(group_id, 0)
CMDBUF_GETTER(num_groups, 1)
#define CMDBUF_AT(type, at) (*(__global const type *)(step + (at)))
"""
_KERNEL = """
__attribute__((reqd_work_group_size({lanes}, 1, 1)))
__kernel void merged(__global const char *tape, int steps, int tile, int zero, ulong execution,
                     ulong batch, __local long16 *arena, {parameters}) {{
    {tables}
    const int lane = {lane};
    const int first = get_group_id(0) * tile;
    {warm_up}
    for (; batch; batch--, execution++)
        for (int at = 0; at < steps; at++) {{
            __global const char *const entry = tape + at * {stride};
            const int2 head = *(__global const int2 *)entry;
            const int end = first + min(tile, head.y - first);
            switch (head.x) {{
{cases}
            }}
            {barrier}
        }}
}}
"""
# The lanes read the tape together first, or each step would wait for its own cache miss.
_WARM_UP = """for (int at = 32 * lane; at < steps * {stride}; at += 32 * {lanes})
    if (zero & *(__global const int *)(tape + at)) zero = 0;"""
# From item v to its place (x0, x1, x2). With barriers, a lane must stay one local id.
_ROW_BY_ROW = "x1 = v / size0 % size1, x2 = v / size0 / size1"
_GROUP_BY_GROUP = """const uint span = span0 * span1 * span2, l = v % span, g = v / span,
    across = size0 / span0, down = size1 / span1, x0 = g % across * span0 + l % span0,
    x1 = g / across % down * span1 + l / span0 % span1,
    x2 = g / across / down * span2 + l / span0 / span1;"""
# Assigned one by one: an initializer with a row of zeros crashes rusticl's compiler.
_AXIS = """
ids.global_id[{0}] = (size_t)x{0} + from{0}; ids.global_offset[{0}] = from{0};
ids.global_size[{0}] = size{0}; ids.local_size[{0}] = span{0};
ids.num_groups[{0}] = size{0} / span{0}; ids.local_id[{0}] = {1}; ids.group_id[{0}] = {2};"""
_INDEPENDENT = "\n#pragma clang loop vectorize(assume_safety) interleave_count(4)\n"
_BARRIER = "barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);"


class Style(NamedTuple):
    """What the runs that share a program have in common."""

    options: tuple[str, ...]
    lanes: int
    is_elementwise: bool
    has_scalars: bool


def source_of(cases: Sequence[Case], style: Style, buffer_count: int) -> str:
    lanes, stride = style.lanes, stride_of(cases)
    buffers = [f"b{number}" for number in range(buffer_count)]
    scalars = [f"s{number}" for number in range(2 * MAX_SCALARS * style.has_scalars)]
    parameters = [f"__global char *{name}" for name in buffers]
    parameters += (f"{'uint' if n < MAX_SCALARS else 'ulong'} {s}" for n, s in enumerate(scalars))
    tables = _table("__global char *", "buffers", buffers, lanes)
    tables += _table("ulong ", "scalars", scalars, lanes) if scalars else ""
    kernel = _KERNEL.format(
        lanes=lanes,
        lane="get_local_id(0)" if lanes > 1 else 0,
        parameters=", ".join(parameters),
        tables=tables + "barrier(CLK_LOCAL_MEM_FENCE);" * (lanes > 1),
        stride=stride,
        warm_up=_WARM_UP.format(stride=stride, lanes=lanes) if lanes > 1 else "",
        cases="\n".join(f"case {n}: {{ {_case(c, style)} break; }}" for n, c in enumerate(cases)),
        barrier=_BARRIER if lanes > 1 and not style.is_elementwise else "",
    )
    parts = (part for case in cases for part in case.routine.source(unrolls_stride=lanes == 1))
    return "\n".join([_PRELUDE, *dict.fromkeys(parts), kernel])


def _table(kind: str, name: str, entries: list[str], lanes: int) -> str:
    if lanes == 1:
        return f"{kind}{name}[] = {{{', '.join(entries)}}};\n"
    filling = " ".join(f"{name}[{number}] = {entry};" for number, entry in enumerate(entries))
    return f"{kind}__local {name}[{len(entries)}]; if (get_local_id(0) == 0) {{ {filling} }}\n"


def _case(case: Case, style: Style) -> str:
    routine, lanes = case.routine, style.lanes
    loads, call = " ".join([*_shape(case), *_loads(case)]), _call(case)
    on_a_line = "const int x0 = v, x1 = 0, x2 = 0;"
    if lanes == 1:  # loaded once, so that the loop can be vectorized
        # The hint would let the items of one vector share what is private to each.
        hint = _INDEPENDENT * (style.is_elementwise and not routine.has_private_memory)
        loop = f"{hint}for (int v = first; v < end; v++) {{ {on_a_line} {call} }}"
        if case.dimensions > 1:
            loop = (
                "for (int v = first; v < end;) {"
                f" const int left = v % size0, right = min(size0, left + end - v), {_ROW_BY_ROW};"
                f" {hint}for (int x0 = left; x0 < right; x0++) {{ {call} }} v += right - left; }}"
            )
        return f"__global const char *step = entry; {loads} {loop}"
    place = (
        _GROUP_BY_GROUP if routine.is_cooperative else f"const int x0 = v % size0, {_ROW_BY_ROW};"
    )
    # Loaded for each item, or a GPU's compiler would lift products out of our loop, and so round
    # them where the kernel alone fuses them.
    item = f"__global const char *step = entry + (v & zero); {loads}"
    item += f" {place if case.dimensions > 1 else on_a_line} {call}"
    if routine.is_cooperative:
        group = f"int v = base + lane; {item} {_BARRIER}"
        return f"for (int base = 0; base < end; base += {lanes}) {{ {group} }}"
    return f"for (int v = first + lane; v < end; v += {lanes}) {{ {item} }}"


def _shape(case: Case) -> Iterator[str]:
    for axis in range(3):
        for name, at, absent in ("size", 8, 1), ("span", 12, 1), ("from", 16, 0):
            is_known = axis >= case.dimensions or (name == "from" and _is_strided(case))
            value = absent if is_known else f"CMDBUF_AT(int, {at + 12 * axis})"
            yield f"const int {name}{axis} = {value};"


def _loads(case: Case) -> Iterator[str]:
    routine, offsets = case.routine, layout_of(*case[1:]).offsets
    for index, ((form, _), at) in enumerate(zip(case.forms, offsets, strict=True)):
        kind = routine.kernel.parameters[index].type.text
        kind = routine.renamed(re.sub(r"\b(const|__private)\b", "", kind))
        name, number = f"a{index}", f"CMDBUF_AT(uint, {at})"
        if form is bytes:
            yield f"{kind} {name} = CMDBUF_AT({kind}, {at});"
        elif form is SeriesValues:
            values = f"(__global const {kind} *)(tape + CMDBUF_AT(long, {at}))"
            yield f"{kind} {name} = ({values})[execution];"
        elif form is Slot:
            yield f"union {{ ulong bits; {kind} value; }} u{name} = {{scalars[{number}]}};"
            yield f"{kind} {name} = u{name}.value;"
        elif form is Local:
            yield f"__local void *{name} = (__local char *)arena + {number};"
        else:
            yield f"__global void *{name} = buffers[{number}] + CMDBUF_AT(uint, {at + 4});"


def _call(case: Case) -> str:
    """A grid-stride loop runs as one group of all its passes, so that no id needs a division."""
    within = ("x{0}", "0") if _is_strided(case) else ("x{0} % span{0}", "x{0} / span{0}")
    axes = (_AXIS.format(axis, *(each.format(axis) for each in within)) for axis in range(3))
    arguments = ", ".join(["ids", *(f"a{index}" for index in range(len(case.forms)))])
    return (
        f"cmdbuf_ids ids; ids.work_dim = {case.dimensions}; ids.arena = (__local char *)arena;"
        f"{''.join(axes)} {case.routine.entry}({arguments});"
    )


def _is_strided(case: Case) -> bool:
    return case.routine.kernel.effects.stride is not None
