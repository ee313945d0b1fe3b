"""A merged kernel for one short run, as straight-line code.

Element-wise neighbours share a loop, and hand their elements on in variables, called cells. Each
call gets its operands mixed with a zero that the compiler cannot see through. So it cannot carry a
product from one call into the next, and fuse what the separate kernels rounded apart.
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from cmdbuf.ir.arguments import Argument, Local, SeriesValues
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.kernels import Unproved
from cmdbuf.optimize import calls
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.stages import Stage, fused, waits
from cmdbuf.optimize.tape import Tape
from cmdbuf.optimize.tasks import Cell, Task, Use
from cmdbuf.optimize.teams import OUTCOME_OFFSET, Team, Wait

_BITS = {"float": "int", "double": "long"}
# NVIDIA's compiler fuses the product whose factors came first, so cells must come as loads would.
_IN_TURN = {"float": 'asm volatile("" : "+f"({}));', "double": 'asm volatile("" : "+d"({}));'}
# Never done. It keeps the stages in order, though they may take the same bytes for other types.
_FENCE = "if (zero) ((__global char *)state)[zero] = 0;"
_NEXT_ROW = """{barrier}
for (int at = lane; at < {count}; at += {lanes}) {{
    const ulong word = rows[taken * {count} + at];
    if (at < {buffers}) fed_buffers[at] = pool[word]; else fed_words[at] = word;
}}
{barrier}"""


class Flag(NamedTuple):
    """A loop goes on while these bytes have, or have not, a bit of the mask."""

    pointer: Pointer
    mask: bytes
    goes_on_if: bool


class Diet(NamedTuple):
    """What a launch is fed. Each pass has a row, with a word for each of these slots.

    For a buffer, the word is its place in a pool of parameters.
    """

    buffers: tuple[Slot[Any], ...] = ()
    scalars: tuple[Slot[bytes], ...] = ()
    pool: int = 0
    flag: Flag | None = None


class Straight:
    def __init__(self, run: Run, team: Team, diet: Diet) -> None:
        """Raises Unproved if the passes would have to wait for each other, and cannot."""
        self.tape = Tape()
        self.parameters: dict[object, tuple[str, Argument]] = {}  # their declarations and values
        self._run, self._team, self._diet = run, team, diet
        self._routines: list[str] = []
        self._masks = count(1, 2)
        self._fed = {run.handles[slot]: f"fed_buffers[{n}]" for n, slot in enumerate(diet.buffers)}
        spaces = {(use.extent.space, use.handle) for use in run.uses()}
        if any(a == b and h != k and h in self._fed for a, h in spaces for b, k in spaces):
            raise Unproved("a buffer that changes is a part of another")
        body = self._passes(run.period)
        declarations = [declaration for declaration, _ in self.parameters.values()]
        if diet.buffers or diet.scalars:
            declarations.append("__global const ulong *rows")
            declarations += (f"__global char *p{n}" for n in range(diet.pool))
        self.source = calls.program(team, self._routines, declarations, body)

    def _passes(self, tasks: Sequence[Task]) -> str:
        team, flag, loops = self._team, self._diet.flag, list(fused(tasks))
        stages = [Stage.of(tasks[at] for at in loop) for loop in loops]
        before, before_flag = waits(stages, team, self._fed), Wait.NOBODY
        if flag:  # it is read after the last period, and not between one and the next
            *around_flag, before_flag = waits([*stages, self._reading(flag)], team, self._fed)
            is_one_period = len(tasks) == len(self._run.tasks)
            before = around_flag if is_one_period else list(map(max, before, around_flag))
        if team.is_tiled and (any(before) or before_flag):
            raise Unproved("a tile would need what another did in the same launch")
        body = "\n".join(
            f"{team.barrier(wait)} {{ {self._stage(tasks, loop)} }} {_FENCE}"
            for wait, loop in zip(before, loops, strict=True)
        )
        if (periods := len(self._run.tasks) // len(tasks)) > 1:
            times = self._constant(struct.pack("Q", periods))
            body = f"for (int period = 0; period < (int){times}; period++) {{ {body} }}"
        tables, next_row = self._feeding()
        test, outcome = self._stopping(flag, before_flag) if flag else ("", "")
        return (
            f"{tables} uint taken = 0, has_stopped = 0;"
            " for (; batch && !has_stopped; batch--, execution++, taken++)"
            f" {{ {next_row} {body} {test} }} {outcome}"
        )

    def _feeding(self) -> tuple[str, str]:
        team, buffers = self._team, len(self._diet.buffers)
        if not (width := buffers + len(self._diet.scalars)):
            return "", ""
        space, pool = "__local" * (team.lanes > 1), [f"p{n}" for n in range(self._diet.pool)]
        tables = calls.table(team, "__global char *", "pool", pool)
        tables += f"__global char *{space} fed_buffers[{width}]; {space} ulong fed_words[{width}];"
        barrier = team.barrier(Wait.GROUP)
        row = _NEXT_ROW.format(barrier=barrier, count=width, lanes=team.lanes, buffers=buffers)
        return tables, row

    def _reading(self, flag: Flag) -> Stage:
        handle = self._run.handles[flag.pointer.slot]
        extents = [
            use.extent._replace(writes=False) for use in self._run.uses() if use.handle == handle
        ]
        if not extents:
            raise Unproved("it never touches the flag")
        return Stage(frozenset([Use(extents[0], handle, extents[0])]), math.inf, False)

    def _stopping(self, flag: Flag, wait: Wait) -> tuple[str, str]:
        """Every lane reads the flag, so all of them stop together."""
        start = f"{self._buffer(flag.pointer.slot)} + {flag.pointer.offset}"
        bits = " | ".join(f"({start})[{at}] & {mask}" for at, mask in enumerate(flag.mask))
        test = (
            f"{self._team.barrier(wait)} has_stopped = {'!' if flag.goes_on_if else '!!'}({bits});"
        )
        outcome = f"vstore2((uint2)(taken, has_stopped), 0, state + {OUTCOME_OFFSET // 4});"
        return test, f"if (rank == 0 && lane == 0) {outcome}"

    def _stage(self, tasks: Sequence[Task], loop: range) -> str:
        team, first = self._team, tasks[loop.start]
        dimensions = len(first.geometry.global_size)
        head = f"const int items = {first.geometry.items}; {_shape(first)}"
        arguments = " ".join(each for at in loop for each in self._arguments(tasks[at], at))
        cells: dict[Cell, str] = {}
        if len(loop) > 1:
            distinct = dict.fromkeys(cell for at in loop for cell in tasks[at].cells.values())
            cells = {cell: f"c{number}" for number, cell in enumerate(distinct)}
        body = " ".join(self._call(tasks[at], at, cells) for at in loop)
        if first.routine.is_cooperative:
            bays, size, _ = calls.Rooms.of(first, team)
            head += f"const int bays = {bays}, room_bytes = {size};"
            return head + calls.for_each_group(team, arguments, body)
        if cells:
            body = self._with_cells(body, cells, tasks, loop)
        routines = [tasks[at].routine for at in loop]
        hint = calls.hint_for(routines, self._run.machine.compiler, is_straight=True)
        return head + calls.for_each_item(team, dimensions, arguments, body, hint)

    def _with_cells(
        self, body: str, cells: Mapping[Cell, str], tasks: Sequence[Task], loop: range
    ) -> str:
        """A temporary that only this loop sees never reaches memory."""
        hidden = self._run.confined_to(loop)
        loads, stores = dict[Cell, str](), dict[Cell, str]()
        for task in (tasks[at] for at in loop):
            for index, cell in task.cells.items():
                slot, name = task.arguments[index].slot, cells[cell]
                start = f"{self._buffer(slot)} + {cell.offset}"
                place = f"*(__global {cell.type} *)({start} + (size_t)v * {cell.stride})"
                if index in task.routine.reads:
                    loads.setdefault(cell, f"{cell.type} {name} = {place};")
                if index == task.routine.written:
                    loads.setdefault(cell, f"{cell.type} {name} = 0;")
                    stores |= {} if slot in hidden else {cell: f"{place} = {name};"}
        return " ".join([*loads.values(), body, *stores.values()])

    def _call(self, task: Task, number: int, cells: Mapping[Cell, str]) -> str:
        routine, own = task.routine, task.cells if cells else {}
        is_unrolled = self._team.lanes == 1 or bool(task.cells)
        self._routines += routine.source(is_unrolled, tuple(own))
        copies, results = [], []
        for index, cell in own.items():
            bits, name = _BITS.get(cell.type, cell.type), f"e{index}"
            mixed = f"({bits})(as_{bits}({cells[cell]}) ^ {self._zero()})"
            copies.append(f"{cell.type} {name} = as_{cell.type}({mixed});")
            copies.append(_IN_TURN.get(cell.type, "").format(name) * self._team.is_nvidia)
            results.append(f"{cells[cell]} = {name};" * (index == routine.written))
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
                    offset = calls.Rooms.of(task, self._team).offsets[index]
                    yield f"__local void *{name} = room + {offset};"
                case SeriesValues():
                    start = self._constant(struct.pack("q", self.tape.start_of(argument)))
                    values = f"(__global const {kind} *)(tape + (long){start} + {self._zero()})"
                    yield f"{kind} {name} = ({values})[execution];"
                case _:
                    words = self._words(argument)
                    if not task.cells:  # which have no arithmetic of scalars alone
                        words = [f"{word} ^ {self._zero()}" for word in words]
                    yield calls.from_words(kind, name, words)

    def _zero(self) -> str:
        """Another one each time, for all that the compiler knows."""
        return f"(blind & {next(self._masks)})"

    def _words(self, scalar: bytes | Slot[bytes]) -> list[str]:
        if isinstance(scalar, bytes):
            return [self._constant(scalar[at : at + 8]) for at in range(0, len(scalar), 8)]
        if scalar in self._diet.scalars:
            return [f"fed_words[{len(self._diet.buffers) + self._diet.scalars.index(scalar)}]"]
        return [self._parameter(scalar, "uint " if len(scalar.value) == 4 else "ulong ", scalar)]

    def _constant(self, word: bytes) -> str:
        word = word.ljust(8, b"\0")
        return self._parameter(word, "ulong ", word)

    def _buffer(self, slot: Slot[Any]) -> str:
        handle = self._run.handles[slot]
        pointer = self._run.buffers[handle]
        return self._fed.get(handle) or self._parameter(handle, "__global char *", pointer)

    def _parameter(self, key: object, kind: str, value: Argument) -> str:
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
