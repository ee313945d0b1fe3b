"""The merged kernel: a loop over a tape of calls, with one case for each routine.

Sizes, scalars and pointers all come from the tape. So one program serves every run of the same
kernels, and the compiler cannot carry a value from one call into the next, where it might fuse
a multiplication with an addition that the separate kernels rounded apart.
"""

import struct
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyopencl as cl

from cmdbuf.arguments import Counter, Local, SeriesValues
from cmdbuf.commands.geometry import Geometry
from cmdbuf.commands.launch import Launch
from cmdbuf.opencl import programs
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function, function_of
from cmdbuf.opencl.memory import Memory
from cmdbuf.optimize.runs import Case, Run
from cmdbuf.optimize.tasks import Address, Task

_LOCAL_ALIGNMENT = 128
_PRELUDE = """
typedef struct { size_t id[3], size[3], offset[3], in_group[3], group_size[3], group[3]; uint n; }
    cmdbuf_ids;
#define cmdbuf_get_work_dim() cmdbuf_item.n
#define cmdbuf_get_global_id(d) cmdbuf_item.id[d]
#define cmdbuf_get_global_size(d) cmdbuf_item.size[d]
#define cmdbuf_get_global_offset(d) cmdbuf_item.offset[d]
#define cmdbuf_get_local_id(d) cmdbuf_item.in_group[d]
#define cmdbuf_get_local_size(d) cmdbuf_item.group_size[d]
#define cmdbuf_get_group_id(d) cmdbuf_item.group[d]
#define cmdbuf_get_num_groups(d) (cmdbuf_item.size[d] / cmdbuf_item.group_size[d])
#define CMDBUF_AT(type, at) (*(__global const type *)(step + (at)))
#define CMDBUF_BUFFER(at) (buffers[CMDBUF_AT(uint, at)] + CMDBUF_AT(uint, at + 4))
"""
_KERNEL = """
__attribute__((reqd_work_group_size({lanes}, 1, 1)))
__kernel void merged(__global const char *tape, int steps, int tile, int zero, ulong execution,
                     ulong batch, __local uint4 *arena, {parameters}) {{
    {locals}
    {table}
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
_ON_A_LINE = "const int l0 = {local}, g0 = {group}, l1 = 0, g1 = 0, l2 = 0, g2 = 0;"
_IN_A_GRID = """
const uint span = span0 * span1 * span2, across = size0 / span0, down = size1 / span1,
    l = v % span, l0 = l % span0, l1 = l / span0 % span1, l2 = l / span0 / span1,
    g = v / span, g0 = g % across, g1 = g / across % down, g2 = g / across / down;"""
# Assigned one by one: an initializer with a row of zeros crashes rusticl's compiler.
_AXIS = """
ids.id[{0}] = g{0} * span{0} + l{0} + from{0}; ids.size[{0}] = size{0}; ids.offset[{0}] = from{0};
ids.in_group[{0}] = l{0}; ids.group_size[{0}] = span{0}; ids.group[{0}] = g{0};"""
_INDEPENDENT = "\n#pragma clang loop vectorize(assume_safety) interleave_count(4)\n"
_BARRIER = "barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);"


class Style(NamedTuple):
    """What the runs that share a program have in common."""

    options: tuple[str, ...]
    lanes: int
    is_elementwise: bool

    @classmethod
    def of(cls, run: Run) -> "Style":
        return cls(run.options or (), run.lanes, run.is_elementwise)


class _Layout(NamedTuple):
    """A step on the tape: case and item count, then size, group size and offset, then arguments."""

    offsets: list[int]
    size: int
    alignment: int

    @classmethod
    def of(cls, case: Case) -> "_Layout":
        offsets, end, widest = [], 8 + 12 * case.dimensions, 8
        for size in case.value_sizes:
            size = size if size > 0 else 8
            alignment = min(size & -size, 128)
            offsets.append(_aligned(end, alignment))
            end, widest = offsets[-1] + size, max(widest, alignment)
        return cls(offsets, end, widest)


def _aligned(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class MergedProgram:
    def __init__(self, cases: Sequence[Case], style: Style, buffers: int, device: Device) -> None:
        self._numbers = {case: number for number, case in enumerate(cases)}
        self._layouts = {case: _Layout.of(case) for case in cases}
        self._style = style
        self._slots = max(4, 1 << (buffers - 1).bit_length())
        self._device = device
        layouts = self._layouts.values()
        self._stride = _aligned(max(e.size for e in layouts), max(e.alignment for e in layouts))
        self._function = _built(self._source(), style.options, device)

    def launch(self, run: Run) -> Launch:
        tape, arena = self._tape(run)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        memory = Memory.hold(cl.Buffer(self._device.context, flags, hostbuf=tape), self._device)
        lanes, items = self._style.lanes, run.items
        tile = run.machine.tile(items, lanes) if run.is_elementwise else items
        buffers = [address and address.memory for address in run.buffers.values()]
        arguments = (
            *(memory, *(struct.pack("i", number) for number in (len(run.tasks), tile, 0))),
            *(Counter.EXECUTION, Counter.BATCH, Local(arena)),
            *(buffers + [None] * self._slots)[: self._slots],
        )
        launch = Launch(self._function, Geometry((-(-items // tile) * lanes,), (lanes,)), arguments)
        launch.check(self._device)
        return launch

    def _tape(self, run: Run) -> tuple[bytearray, int]:
        tape, arena = bytearray(self._stride * len(run.tasks)), 16
        slots = {handle: slot for slot, handle in enumerate(run.buffers)}
        series_starts: dict[int, int] = {}
        for number, task in enumerate(run.tasks):
            case, start, used = Case.of(task), number * self._stride, 0
            header = self._header(case, task)
            struct.pack_into(f"{len(header)}i", tape, start, *header)
            for offset, argument in zip(self._layouts[case].offsets, task.arguments, strict=True):
                match argument:
                    case Address():
                        data = struct.pack("II", slots[argument.memory.handle], argument.offset)
                    case SeriesValues(values=values, origin=origin):
                        if id(values) not in series_starts:
                            series_starts[id(values)] = _aligned(len(tape), 128)
                            tape += bytes(-len(tape) % 128) + values.tobytes()
                        data = struct.pack(
                            "q", series_starts[id(values)] - origin * values.itemsize
                        )
                    case Local():
                        data = struct.pack("II", used, 0)
                        used += _aligned(argument.size, _LOCAL_ALIGNMENT)
                    case _:
                        data = argument or struct.pack("II", slots[0], 0)
                tape[start + offset : start + offset + len(data)] = data
            arena = max(arena, used)
        return tape, arena

    def _header(self, case: Case, task: Task) -> list[int]:
        size, local, offset = task.geometry
        axes = zip(size, local or size, offset or (0, 0, 0), strict=False)
        return [self._numbers[case], task.geometry.items, *(n for axis in axes for n in axis)]

    def _source(self) -> str:
        lanes, slots = self._style.lanes, range(self._slots)
        routines = dict.fromkeys(case.routine for case in self._numbers)
        prefixes = {routine: f"cmdbuf{number}_" for number, routine in enumerate(routines)}
        lent = "".join(f"{p}_locals {p};" for r, p in prefixes.items() if r.has_local_variables)
        if lanes == 1:
            table = f"__global char *buffers[] = {{{', '.join(f'b{slot}' for slot in slots)}}};"
        else:
            filling = " ".join(f"buffers[{slot}] = b{slot};" for slot in slots)
            table = f"__global char *__local buffers[{self._slots}];\n"
            table += f"if (get_local_id(0) == 0) {{ {filling} }}\nbarrier(CLK_LOCAL_MEM_FENCE);"
        kernel = _KERNEL.format(
            lanes=lanes,
            lane="get_local_id(0)" if lanes > 1 else 0,
            parameters=", ".join(f"__global char *b{slot}" for slot in slots),
            locals=lent and f"__local union {{ {lent} }} lent;",
            table=table,
            stride=self._stride,
            warm_up=_WARM_UP.format(stride=self._stride, lanes=lanes) if lanes > 1 else "",
            cases="\n".join(self._case(case, prefixes[case.routine]) for case in self._numbers),
            barrier=_BARRIER if lanes > 1 and not self._style.is_elementwise else "",
        )
        sources = (each.source(p, unrolls_stride=lanes == 1) for each, p in prefixes.items())
        return "\n".join([_PRELUDE, *sources, kernel])

    def _case(self, case: Case, prefix: str) -> str:
        routine, lanes = case.routine, self._style.lanes
        names = [f"a{index}" for index in range(len(case.value_sizes))]
        lent = [f"&lent.{prefix}"] if routine.has_local_variables else []
        call = f"{_ids(case)} {prefix}_run({', '.join(['ids', *names, *lent])});"
        loads = " ".join([*_shape(case), *self._loads(case, prefix)])
        if lanes == 1:  # loaded once, so that the loop can be vectorized
            hint = _INDEPENDENT if self._style.is_elementwise else ""
            loop = f"{hint}for (int v = first; v < end; v++) {{ {call} }}"
            body = f"__global const char *step = entry; {loads} {loop}"
        else:
            # Loaded for each item, or a GPU's compiler would lift products out of our loop, and
            # so round them where the kernel alone fuses them.
            item = f"__global const char *step = entry + (v & zero); {loads} {call}"
            body = f"for (int v = first + lane; v < end; v += {lanes}) {{ {item} }}"
            if routine.is_cooperative:
                group = f"int v = base + lane; {item} {_BARRIER}"
                body = f"for (int base = 0; base < end; base += {lanes}) {{ {group} }}"
        return f"case {self._numbers[case]}: {{ {body} break; }}"

    def _loads(self, case: Case, prefix: str) -> Iterator[str]:
        parts = zip(
            case.routine.parameter_types, case.value_sizes, self._layouts[case].offsets, strict=True
        )
        for index, (words, size, at) in enumerate(parts):
            kind = case.routine.spell(
                [word for word in words if size == 0 or word != "const"], prefix
            )
            if size > 0:
                value = f"CMDBUF_AT({kind}, {at})"
            elif size < 0:
                value = f"((__global const {kind} *)(tape + CMDBUF_AT(long, {at})))[execution]"
            elif "__local" in words:
                value = f"({kind})((__local char *)arena + CMDBUF_AT(uint, {at}))"
            else:
                value = f"({kind})CMDBUF_BUFFER({at})"
            yield f"{kind} a{index} = {value};"


def _shape(case: Case) -> Iterator[str]:
    for axis in range(3):
        for name, at, absent in ("size", 8, 1), ("span", 12, 1), ("from", 16, 0):
            value = f"CMDBUF_AT(int, {at + 12 * axis})" if axis < case.dimensions else absent
            yield f"const int {name}{axis} = {value};"


def _ids(case: Case) -> str:
    """Item v's ids. Items are numbered group by group, so a lane stays one local id."""
    if case.routine.effects.stride_bound is not None:  # as one group of n items
        places, shortcut = _ON_A_LINE.format(local="v", group=0), "ids.id[0] = v;"
    elif case.dimensions == 1:
        places = _ON_A_LINE.format(local="v % span0", group="v / span0")
        shortcut = "ids.id[0] = (size_t)v + from0;"  # with no division, so that it vectorizes
    else:
        places, shortcut = _IN_A_GRID, ""
    axes = "".join(map(_AXIS.format, range(3)))
    return f"{places} cmdbuf_ids ids; ids.n = {case.dimensions}; {axes} {shortcut}"


# Merging again after an update or a rebind finds the program that is in use.
_in_use: weakref.WeakValueDictionary[object, Function] = weakref.WeakValueDictionary()


def _built(source: str, options: tuple[str, ...], device: Device) -> Function:
    key = (source, options, device.context_handle, device.handle)
    if (function := _in_use.get(key)) is None:
        program = programs.build(device, source, [*options, "-w"])
        function = _in_use[key] = function_of(cl.Kernel(program, "merged"), device)
    return function
