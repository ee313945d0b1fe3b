"""The OpenCL C that all merged kernels share: loops over work-items, and calls of routines."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from cmdbuf.ir.arguments import Local
from cmdbuf.opencl.devices import CompilerQuirks
from cmdbuf.optimize.grids import WARP, BarrierScope, Grid
from cmdbuf.optimize.routines import Routine, aligned
from cmdbuf.optimize.tasks import Task

_PRELUDE = """
typedef struct {
    size_t global_id[3], global_size[3], global_offset[3], local_id[3], local_size[3], group_id[3],
        num_groups[3];
    uint work_dim, barrier, lanes;
    __local char *arena;
} cmdbuf_ids;
#define cmdbuf_get_work_dim(item) item.work_dim
#define CMDBUF_GETTER(f, beyond) static inline size_t cmdbuf_get_##f(cmdbuf_ids item, uint d) \\
    { return d == 0 ? item.f[0] : d == 1 ? item.f[1] : d == 2 ? item.f[2] : beyond; }
CMDBUF_GETTER(global_id, 0) CMDBUF_GETTER(global_size, 1) CMDBUF_GETTER(global_offset, 0)
CMDBUF_GETTER(local_id, 0) CMDBUF_GETTER(local_size, 1) CMDBUF_GETTER(group_id, 0)
CMDBUF_GETTER(num_groups, 1)
"""
# For loads and stores of bits. A compiler would otherwise assume that no float is among them.
_ANY_TYPE = "".join(
    f"typedef {word}{width} __attribute__((may_alias)) cmdbuf_any_{word}{width};\n"
    for word in ("uchar", "ushort", "uint", "ulong")
    for width in ("", 2, 4)
)
_KERNEL = """
__attribute__((reqd_work_group_size({lanes}, 1, 1)))
__kernel void merged(__global const char *command_table, __global uint *state, int tile, int zero,
                     ulong execution, ulong batch, __local long16 *arena{parameters}) {{
    __local char *const local_base = (__local char *)arena;
    const int virtual_group = 0, span = 0;
    {opening}
    {body}
    {closing}
}}
"""
# From item v to its place (x0, x1, x2). With barriers, a lane must stay one local id.
_ON_A_LINE = "const int x0 = v, x1 = 0, x2 = 0;"
_ROW = "x1 = (uint)v / size0 % size1, x2 = (uint)v / size0 / size1"
_GROUP_BY_GROUP = """const uint across = size0 / span0, down = size1 / span1,
    x0 = g % across * span0 + l % span0, x1 = g / across % down * span1 + l / span0 % span1,
    x2 = g / across / down * span2 + l / span0 / span1;"""
# Our work-group is cut into virtual work-groups of whole warps. Each runs one of the kernel's own
# work-groups at a time.
_FOR_EACH_VIRTUAL_GROUP = """
const uint span = span0 * span1 * span2, width = (span + {warp} - 1) & -{warp};
const uint virtual_group = lane / width, l = lane % width;
__local char *const local_base = (__local char *)arena + virtual_group * local_bytes;
if (virtual_group < virtual_groups && l < span)
    for (uint number = rank + active_groups * virtual_group; number < items / span;
         number += active_groups * virtual_groups) {{
        const uint g = {group};
        const int v = g * span + l;
        {item}
        cmdbuf_await(virtual_group + 1, span);
    }}
"""
# Assigned one by one: an initializer with a row of zeros crashes rusticl's compiler.
_AXIS = """
ids.global_id[{axis}] = (size_t)x{0} + from{0}; ids.global_offset[{axis}] = from{0};
ids.global_size[{axis}] = size{0}; ids.local_size[{axis}] = span{0};
ids.num_groups[{axis}] = size{0} / span{0};
ids.local_id[{axis}] = {1}; ids.group_id[{axis}] = {2};"""
_AS_VECTORS = "\n#pragma clang loop vectorize({}) vectorize_width(16) interleave_count(2)\n"
_AS_SCALARS = "\n#pragma clang loop vectorize(disable)\n"
_IDS = re.findall(r"ids\.(\w+)", _AXIS)
_NAMED_BARRIERS, _ARENA_BYTES = 15, 32768


class LocalMemoryPlan(NamedTuple):
    """The layout of a task's local memory within that of the merged kernel."""

    virtual_groups: int  # how many of the task's work-groups one of ours runs at once
    size: int  # for each
    offsets: dict[int, int]  # of its LocalMemory arguments

    @classmethod
    def of(cls, task: Task, grid: Grid) -> "LocalMemoryPlan":
        """Lay out a task's local memory, and fit as many of its work-groups as the grid allows."""
        size, offsets, virtual_groups = task.routine.local_bytes, {}, 1
        for index, argument in enumerate(task.arguments):
            if type(argument) is Local:
                offsets[index], size = size, size + aligned(argument.size)
        if grid.has_virtual_groups and task.routine.is_cooperative:
            fitting = grid.lanes // aligned(task.group_size, WARP), _ARENA_BYTES // max(size, 1)
            virtual_groups = max(1, min(*fitting, task.geometry.groups, _NAMED_BARRIERS))
        return cls(virtual_groups, size, offsets)


def program(grid: Grid, routines: Iterable[str], parameters: Iterable[str], body: str) -> str:
    """Return the source of a merged program: its helpers, its routines and its kernel."""
    kernel = _KERNEL.format(
        lanes=grid.lanes,
        parameters="".join(f", {each}" for each in parameters),
        opening=grid.opening(),
        body=body,
        closing=grid.closing(),
    )
    return "\n".join([_PRELUDE, _ANY_TYPE, grid.prelude(), *dict.fromkeys(routines), kernel])


def hint_for(routines: Sequence[Routine], compiler: CompilerQuirks, *, is_straight: bool) -> str:
    """Return the pragma for a CPU's loop over the work-items of these routines.

    `assume_safety` is true, since OpenCL forbids a launch to race with itself. But under it, LLVM's
    vectorizer may move a work-item's load ahead of its store to the same place. It also slows down
    the interpreter, whose sizes are not constants.
    """
    if compiler.crashes_on_calls_after_branching and any(e.calls_after_branching for e in routines):
        return _AS_SCALARS
    if not all(each.may_be_vectorized for each in routines):
        return ""
    assumes_safety = compiler.needs_assume_safety and is_straight
    return _AS_VECTORS.format("assume_safety" if assumes_safety else "enable")


def shape(task: Task) -> str:
    """Declare a task's global size, local size and offset."""
    size, local, offset = task.geometry
    parts = ("size", size, 1), ("span", local or size, 1), ("from", offset or (), 0)
    return "".join(
        f"const int {name}{axis} = {(*values, *[absent] * 3)[axis]};"
        for name, values, absent in parts
        for axis in range(3)
    )


def position(dimensions: int) -> str:
    """Declare the place of item `v` within the shape."""
    return f"const int x0 = (uint)v % size0, {_ROW};" if dimensions > 1 else _ON_A_LINE


def for_each_item(
    grid: Grid, dimensions: int, arguments: str, body: str, hint: str, start: int = 0
) -> str:
    """Return a loop that runs `body` for each work-item from `start`. It expects `items` too.

    A CPU works out the `arguments` once, so that the loop can be vectorized. A GPU does so for each
    item, or its compiler would lift products out of our loop, and round what it otherwise fuses.
    """
    end = "const int end = first + min(tile, items - first);"
    if grid.lanes > 1:
        rounds = f"(max({start} - first - lane, 0) + grid_stride - 1) / grid_stride"
        own = f"first + lane + {rounds} * grid_stride" if start else "first + lane"
        loop = f"\n#pragma unroll 1\nfor (int v = {own}; v < end; v += grid_stride)"
        return f"{end} {loop} {{ {opaque_zero('v')} {arguments} {position(dimensions)} {body} }}"
    own = f"max(first, {start})" if start else "first"
    loop = f"{hint}for (int v = {own}; v < end; v++) {{ {_ON_A_LINE} {body} }}"
    if dimensions > 1:
        loop = (
            "for (int v = first; v < end;) {"
            f" const int left = v % size0, right = min(size0, left + end - v), {_ROW};"
            f" {hint}for (int x0 = left; x0 < right; x0++) {{"
            f" const int v = x0 + size0 * (x1 + size1 * x2); {body} }} v += right - left; }}"
        )
    return f"{end} {opaque_zero('0')} {arguments} {loop}"


def for_each_group(grid: Grid, arguments: str, body: str, *, is_sweep: bool = False) -> str:
    """Return a loop over the work-groups of a kernel that has barriers or local memory.

    It expects `virtual_groups` and `local_bytes`, as well as `items` and the shape. A sweep also
    expects `is_backwards`.
    """
    item, barrier = (
        f"{opaque_zero('v')} {arguments} {_GROUP_BY_GROUP} {body}",
        grid.barrier(BarrierScope.GROUP),
    )
    if grid.has_virtual_groups:
        group = "is_backwards ? items / span - 1 - number : number" if is_sweep else "number"
        return _FOR_EACH_VIRTUAL_GROUP.format(warp=WARP, item=item, group=group)
    group = f"const uint l = lane; const int v = g * {grid.lanes} + l; {item} {barrier}"
    return f"for (uint g = rank; g < items / {grid.lanes}; g += active_groups) {{ {group} }}"


def opaque_zero(item: str) -> str:
    """Declare a zero that the compiler can know neither to be zero, nor to stay the same."""
    return f"const int opaque_zero = ({item} + (int)execution) & zero;"


def call(routine: Routine, entry: str, axes: Sequence[int], arguments: Iterable[str]) -> str:
    """Return the code that works out a work-item's ids and calls a routine with them.

    A grid-stride loop runs as one group of all its passes, so that no id needs a division.
    """
    within = ("x{0}", "0") if routine.is_strided else ("x{0} % span{0}", "x{0} / span{0}")
    ids: Iterable[str] = (
        _AXIS.format(ours, *(each.format(ours) for each in within), axis=axis)
        for ours, axis in enumerate([*axes, *range(len(axes), 3)])
    )
    hidden = (f"ids.{name}[{axis}] ^= opaque_zero;" for name in _IDS for axis in range(3))
    if routine.hides_ids:
        ids = chain(ids, hidden, ["ids.work_dim ^= opaque_zero;"])
    return (
        f"cmdbuf_ids ids; ids.work_dim = {len(axes)}; ids.arena = local_base;"
        " ids.barrier = virtual_group + 1; ids.lanes = span;"
        f" {''.join(ids)} {entry}({', '.join(['ids', *arguments])});"
    )


def type_of(routine: Routine, index: int) -> str:
    """Return the type of a routine's scalar parameter, as the merged program spells it."""
    text = routine.kernel.parameters[index].type.text
    return routine.renamed(re.sub(r"\b(const|__private)\b", "", text))


def from_words(kind: str, name: str, words: list[str]) -> str:
    """Declare a variable of any type, whose bits are these 64-bit words."""
    union = f"union {{ ulong bits[{len(words)}]; {kind} value; }} u{name};"
    filling = "".join(f" u{name}.bits[{at}] = {word};" for at, word in enumerate(words))
    return f"{union}{filling} {kind} {name} = u{name}.value;"


def parameter_array(grid: Grid, kind: str, name: str, entries: list[str]) -> str:
    """Declare an array of the kernel's parameters. A barrier must come before it is read."""
    if grid.lanes == 1:
        return f"{kind}{name}[] = {{{', '.join(entries)}}};\n"
    filling = " ".join(f"{name}[{number}] = {entry};" for number, entry in enumerate(entries))
    return f"{kind}__local {name}[{len(entries)}]; if (lane == 0) {{ {filling} }}\n"
