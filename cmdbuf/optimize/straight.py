"""A short run becomes a merged kernel of straight-line code.

Element-wise neighbours share a loop, and their elements are promoted from memory to variables. Each
call gets its operands mixed with a zero that the compiler cannot see through. So it cannot carry a
product from one call into the next, and fuse what the separate kernels rounded apart.
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from cmdbuf.ir.arguments import Argument, Local, SeriesValues
from cmdbuf.ir.scalars import ReadScalar
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.kernels import Unproved
from cmdbuf.optimize import calls, scalars
from cmdbuf.optimize.command_table import CommandTable
from cmdbuf.optimize.grids import OUTCOME_OFFSET, BarrierScope, Grid
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.scalars import Ports, ScalarCode
from cmdbuf.optimize.stages import Stage, barriers_for, fused
from cmdbuf.optimize.tasks import BufferUse, PromotedElement, Task

_BITS = {"float": "int", "double": "long"}
# NVIDIA's compiler fuses the product whose factors came first, so promoted elements must come in
# the order that loads would.
_ORDERING_FENCE = {
    "float": 'asm volatile("" : "+f"({}));',
    "double": 'asm volatile("" : "+d"({}));',
}
# This store never runs. It keeps the stages in order, though they may alias under other types.
_FENCE = "if (zero) ((__global char *)state)[zero] = 0;"
_NEXT_ROW = """{barrier}
for (int at = lane; at < {count}; at += {lanes}) {{
    const ulong word = rows[taken * {count} + at];
    if (at < {buffers}) stream_buffers[at] = pool[word]; else stream_words[at] = word;
}}
{barrier}"""


class Flag(NamedTuple):
    """A loop's exit test: it goes on while these bytes have, or have not, a bit of the mask."""

    pointer: Pointer
    mask: bytes
    goes_on_if: bool


class StreamSignature(NamedTuple):
    """The slots that a launch reads from a stream. Each pass has a row, with a word for each.

    For a buffer, the word is its place in a pool of parameters.
    """

    buffers: tuple[Slot[Any], ...] = ()
    scalars: tuple[Slot[bytes], ...] = ()
    pool: int = 0
    flag: Flag | None = None
    carried: int = 0  # how many registers go from one execution to the next


class StraightLineKernel:
    """The source of one run's merged kernel, with the arguments for its parameters."""

    def __init__(
        self, run: Run, grid: Grid, signature: StreamSignature, ports: Ports | None = None
    ) -> None:
        """Write the source. Raise Unproved if it needs a barrier that this grid cannot have."""
        self.command_table = CommandTable()
        self.parameters: dict[object, tuple[str, Argument]] = {}  # their declarations and values
        self._run, self._grid, self._signature = run, grid, signature
        self._routines: list[str] = []
        self._masks = count(1, 2)
        # By handle: the expression for each buffer that comes from the stream.
        self._streamed = {
            run.handles[slot]: f"stream_buffers[{n}]" for n, slot in enumerate(signature.buffers)
        }
        spaces = {(use.extent.space, use.handle) for use in run.uses()}
        if any(a == b and h != k and h in self._streamed for a, h in spaces for b, k in spaces):
            raise Unproved("a buffer that changes is a part of another")
        self._computed: Mapping[Slot[bytes], str] = {}
        body = self._passes_with_scalars(ports) if ports else self._passes(run.period)
        declarations = [declaration for declaration, _ in self.parameters.values()]
        if signature.buffers or signature.scalars:
            declarations.append("__global const ulong *rows")
            declarations += (f"__global char *p{n}" for n in range(signature.pool))
        self.source = calls.program(grid, self._routines, declarations, body)

    def _passes(self, tasks: Sequence[Task]) -> str:
        """Return the kernel's body: a loop that makes one pass over the run for each execution."""
        grid, flag, loops = self._grid, self._signature.flag, list(fused(tasks))
        stages = [Stage.of(tasks[at] for at in loop) for loop in loops]
        before, before_flag = barriers_for(stages, grid, self._streamed), BarrierScope.NONE
        if flag:  # it is read after the last period, and not between one and the next
            *around_flag, before_flag = barriers_for(
                [*stages, self._reading(flag.pointer.slot)], grid, self._streamed
            )
            is_one_period = len(tasks) == len(self._run.tasks)
            before = around_flag if is_one_period else list(map(max, before, around_flag))
        if grid.is_tiled and (any(before) or before_flag):
            raise Unproved("a tile would need what another did in the same launch")
        body = "\n".join(
            f"{grid.barrier(scope)} {{ {self._stage(tasks, loop)} }} {_FENCE}"
            for scope, loop in zip(before, loops, strict=True)
        )
        if (periods := len(self._run.tasks) // len(tasks)) > 1:
            times = self._constant(struct.pack("Q", periods))
            body = f"for (int period = 0; period < (int){times}; period++) {{ {body} }}"
        arrays, next_row = self._streaming()
        test, outcome = self._stopping(flag, before_flag) if flag else ("", "")
        return (
            f"{arrays} uint taken = 0, has_stopped = 0;"
            " for (; batch && !has_stopped; batch--, execution++, taken++)"
            f" {{ {next_row} {body} {test} }} {outcome}"
        )

    def _passes_with_scalars(self, ports: Ports) -> str:
        """Return the body for a run with scalar commands, which may end the loop between stages."""
        run, grid, tasks = self._run, self._grid, self._run.tasks
        results = self._parameter(ports.results, "__global ulong *", Pointer(ports.results))
        commands = [command for _, command in run.scalar_commands]
        code = ScalarCode(commands, ports, self._word, self._buffer, results)
        self._computed = code.computed
        self._routines.append(scalars.PRELUDE)
        parts: list[tuple[int, Stage, str]] = []  # each with the number of its first task
        for at, command in run.scalar_commands:
            is_read = isinstance(command, ReadScalar)
            if isinstance(command, ReadScalar) and command.offset % command.dtype.itemsize:
                raise Unproved("it reads a number that is not aligned")
            stage = self._reading(*command.slots()) if is_read else Stage(frozenset(), math.inf)
            parts.append((at, stage, code.statements(command)))
        for loop in fused(tasks, {at for at, _ in run.scalar_commands}):
            stage = Stage.of(tasks[at] for at in loop)
            parts.append((loop.start, stage, f"{{ {self._stage(tasks, loop)} }} {_FENCE}"))
        parts.sort(key=lambda part: part[0])
        before = barriers_for([stage for _, stage, _ in parts], grid, self._streamed)
        # After a `break`, or a test that it can turn into one, PoCL 7 runs a stage twice.
        body = "\n".join(
            f"if (!(exit_taken | zero)) {{ {grid.barrier(scope)} {text} }}"
            for scope, (*_, text) in zip(before, parts, strict=True)
        )
        arrays, next_row = self._streaming()
        return (
            f"{arrays} {code.opening()} uint taken = 0;"
            " for (; batch && !exit_taken; batch--, execution++, taken += !exit_taken)"
            f" {{ {next_row} {code.logging_carried()} {body} }} {code.closing()}"
        )

    def _streaming(self) -> tuple[str, str]:
        """Return the arrays that hold a row of the stream, and the code that loads the next."""
        grid, buffers = self._grid, len(self._signature.buffers)
        if not (width := buffers + len(self._signature.scalars)):
            return "", ""
        space, pool = "__local" * (grid.lanes > 1), [f"p{n}" for n in range(self._signature.pool)]
        arrays = calls.parameter_array(grid, "__global char *", "pool", pool)
        arrays += (
            f"__global char *{space} stream_buffers[{width}]; {space} ulong stream_words[{width}];"
        )
        barrier = grid.barrier(BarrierScope.GROUP)
        row = _NEXT_ROW.format(barrier=barrier, count=width, lanes=grid.lanes, buffers=buffers)
        return arrays, row

    def _reading(self, source: Slot[Any]) -> Stage:
        """Return a stage in which every lane reads a flag or a scalar."""
        handle = self._run.handles.get(source)
        extents = [
            use.extent._replace(writes=False) for use in self._run.uses() if use.handle == handle
        ]
        if handle is None or not extents:
            raise Unproved("it never touches what is read")
        return Stage(frozenset([BufferUse(extents[0], handle, extents[0])]), math.inf, False)

    def _stopping(self, flag: Flag, scope: BarrierScope) -> tuple[str, str]:
        """Return the code that tests the flag, and the code that stores the outcome.

        Every lane reads the flag, so all of them stop together.
        """
        start = f"{self._buffer(flag.pointer.slot)} + {flag.pointer.offset}"
        bits = " | ".join(f"({start})[{at}] & {mask}" for at, mask in enumerate(flag.mask))
        test = (
            f"{self._grid.barrier(scope)} has_stopped = {'!' if flag.goes_on_if else '!!'}({bits});"
        )
        outcome = f"vstore2((uint2)(taken, has_stopped), 0, state + {OUTCOME_OFFSET // 4});"
        return test, f"if (rank == 0 && lane == 0) {outcome}"

    def _stage(self, tasks: Sequence[Task], loop: range) -> str:
        """Return one loop over work-items, which calls each of the tasks in `loop`."""
        grid, first = self._grid, tasks[loop.start]
        dimensions = len(first.geometry.global_size)
        head = f"const int items = {first.geometry.items}; {_shape(first)}"
        arguments = " ".join(each for at in loop for each in self._arguments(tasks[at], at))
        promoted: dict[PromotedElement, str] = {}
        if len(loop) > 1:
            distinct = dict.fromkeys(
                element for at in loop for element in tasks[at].promoted.values()
            )
            promoted = {element: f"c{number}" for number, element in enumerate(distinct)}
        body = " ".join(self._call(tasks[at], at, promoted) for at in loop)
        if first.routine.is_cooperative:
            virtual_groups, size, _ = calls.LocalMemoryPlan.of(first, grid)
            head += f"const int virtual_groups = {virtual_groups}, local_bytes = {size};"
            return head + calls.for_each_group(grid, arguments, body)
        if promoted:
            body = self._with_promoted(body, promoted, tasks, loop)
        routines = [tasks[at].routine for at in loop]
        hint = calls.hint_for(routines, self._run.machine.compiler, is_straight=True)
        return head + calls.for_each_item(grid, dimensions, arguments, body, hint)

    def _with_promoted(
        self, body: str, promoted: Mapping[PromotedElement, str], tasks: Sequence[Task], loop: range
    ) -> str:
        """Put the loads of the promoted elements before a loop's body, and their stores after.

        A temporary that only this loop sees never reaches memory.
        """
        hidden = self._run.confined_to(loop)
        loads, stores = dict[PromotedElement, str](), dict[PromotedElement, str]()
        for task in (tasks[at] for at in loop):
            for index, element in task.promoted.items():
                slot, name = task.arguments[index].slot, promoted[element]
                start = f"{self._buffer(slot)} + {element.offset}"
                place = f"*(__global {element.type} *)({start} + (size_t)v * {element.stride})"
                if index in task.routine.reads:
                    loads.setdefault(element, f"{element.type} {name} = {place};")
                if index == task.routine.written:
                    loads.setdefault(element, f"{element.type} {name} = 0;")
                    stores |= {} if slot in hidden else {element: f"{place} = {name};"}
        return " ".join([*loads.values(), body, *stores.values()])

    def _call(self, task: Task, number: int, promoted: Mapping[PromotedElement, str]) -> str:
        routine, own = task.routine, task.promoted if promoted else {}
        is_unrolled = self._grid.lanes == 1 or bool(task.promoted)
        self._routines += routine.source(is_unrolled, tuple(own))
        copies, results = [], []
        for index, element in own.items():
            bits, name = _BITS.get(element.type, element.type), f"e{index}"
            mixed = f"({bits})(as_{bits}({promoted[element]}) ^ {self._zero()})"
            copies.append(f"{element.type} {name} = as_{element.type}({mixed});")
            copies.append(_ORDERING_FENCE.get(element.type, "").format(name) * self._grid.is_nvidia)
            results.append(f"{promoted[element]} = {name};" * (index == routine.written))
        arguments = [
            self._parameter(given, f"{calls.type_of(routine, index)} ", given)
            if routine.kernel.parameters[index].type.is_opaque
            else f"a{number}_{index}"
            for index, given in enumerate(task.arguments)
        ]
        arguments += (f"&e{index}" for index in own)
        entry = routine.entry(is_unrolled, tuple(own))
        call = calls.call(routine, entry, len(task.geometry.global_size), arguments)
        return f"{{ {_shape(task)} {' '.join(copies)} {call} {' '.join(results)} }}"

    def _arguments(self, task: Task, number: int) -> Iterator[str]:
        """Yield the declaration of a variable for each of a task's arguments."""
        for index, argument in enumerate(task.arguments):
            name, kind = f"a{number}_{index}", calls.type_of(task.routine, index)
            match argument:
                case _ if task.routine.kernel.parameters[index].type.is_opaque:
                    pass  # no variable may hold it
                case Pointer(slot, offset):
                    start = f"{self._buffer(slot)} + {offset}"
                    yield f"__global void *{name} = {start} + {self._zero()};"
                case None:
                    null = self._parameter(None, "__global char *", None)
                    yield f"__global void *{name} = {null};"
                case Local():
                    offset = calls.LocalMemoryPlan.of(task, self._grid).offsets[index]
                    yield f"__local void *{name} = local_base + {offset};"
                case SeriesValues():
                    start = self._constant(struct.pack("q", self.command_table.start_of(argument)))
                    values = (
                        f"(__global const {kind} *)(command_table + (long){start} + {self._zero()})"
                    )
                    yield f"{kind} {name} = ({values})[execution];"
                case _:
                    words = self._words(argument)
                    if not task.promoted:  # which have no arithmetic of scalars alone
                        words = [f"{word} ^ {self._zero()}" for word in words]
                    yield calls.from_words(kind, name, words)

    def _zero(self) -> str:
        """Return a zero that, for all that the compiler knows, differs from each earlier one."""
        return f"(opaque_zero & {next(self._masks)})"

    def _words(self, scalar: bytes | Slot[bytes]) -> list[str]:
        if isinstance(scalar, bytes):
            return [self._constant(scalar[at : at + 8]) for at in range(0, len(scalar), 8)]
        return [self._computed.get(scalar) or self._word(scalar)]

    def _word(self, slot: Slot[bytes]) -> str:
        """Return the value that the host gives a slot."""
        if slot in self._signature.scalars:
            column = len(self._signature.buffers) + self._signature.scalars.index(slot)
            return f"stream_words[{column}]"
        return self._parameter(slot, "uint " if len(slot.value) == 4 else "ulong ", slot)

    def _constant(self, word: bytes) -> str:
        word = word.ljust(8, b"\0")
        return self._parameter(word, "ulong ", word)

    def _buffer(self, slot: Slot[Any]) -> str:
        handle = self._run.handles[slot]
        pointer = self._run.buffers[handle]
        return self._streamed.get(handle) or self._parameter(handle, "__global char *", pointer)

    def _parameter(self, key: object, kind: str, value: Argument) -> str:
        """Return the name of the kernel's parameter for a key, adding it if it is new."""
        declaration, _ = self.parameters.setdefault(key, (f"{kind}k{len(self.parameters)}", value))
        return declaration.removeprefix(kind)


def _shape(task: Task) -> str:
    size, local, offset = task.geometry
    parts = ("size", size, 1), ("span", local or size, 1), ("from", offset or (), 0)
    return "".join(
        f"const int {name}{axis} = {(*values, *[absent] * 3)[axis]};"
        for name, values, absent in parts
        for axis in range(3)
    )
