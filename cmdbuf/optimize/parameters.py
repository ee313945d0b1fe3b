"""The parameters of a kernel of straight-line code, and the expressions that read them."""

import struct
import sys
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

from cmdbuf.ir.arguments import Argument, Local, SeriesValues
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.kernels import Unproved
from cmdbuf.optimize import calls
from cmdbuf.optimize.command_table import CommandTable
from cmdbuf.optimize.grids import STATE_BYTES, Grid
from cmdbuf.optimize.machines import may_be_unsafe
from cmdbuf.optimize.routines import aligned
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.tasks import Task

_UNITS = {struct.pack(code, unit): str(unit) for code in "fd" for unit in (1, -1)}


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


class Variable(NamedTuple):
    """A variable of the merged kernel, with the statement that declares it and gives its value."""

    type: str
    name: str
    declaration: str

    @classmethod
    def of(cls, kind: str, name: str, value: str) -> "Variable":
        return cls(kind, name, f"{kind} {name} = {value};")


class Parameters:
    """Spells the values that a run's tasks are given, and adds a parameter for each new one."""

    def __init__(self, run: Run, grid: Grid, signature: StreamSignature) -> None:
        self.command_table = CommandTable()
        self.declared: dict[object, tuple[str, Argument]] = {}  # each declaration and its value
        self.computed: Mapping[Slot[bytes], str] = {}  # the scalars that the kernel works out
        # By handle: the expression for each buffer that comes from the stream.
        self.streamed = {
            run.handles[slot]: f"stream_buffers[{n}]" for n, slot in enumerate(signature.buffers)
        }
        spaces = {(use.extent.space, use.handle) for use in run.uses()}
        if any(a == b and h != k and h in self.streamed for a, h in spaces for b, k in spaces):
            raise Unproved("a buffer that changes is a part of another")
        self._run, self._grid, self._signature = run, grid, signature
        self._masks, self._names = count(1, 2), count()
        self._scratch: dict[Slot[Any], int] = {}  # offsets in the launch's state
        self.state_bytes = STATE_BYTES
        for slot, size in run.fusion.scratch.items():
            self._scratch[slot] = aligned(self.state_bytes)
            self.state_bytes = self._scratch[slot] + size

    def arguments(self, task: Task, *, hides_scalars: bool) -> Iterator[Variable]:
        """Yield a new variable for each of a task's arguments.

        With `hides_scalars`, the compiler cannot tell that they equal those of any other call.
        """
        literals = self._literals(task)
        for index, argument in enumerate(task.arguments):
            name, kind = self.new_name("a"), calls.type_of(task.routine, index)
            match argument:
                case _ if task.routine.kernel.parameters[index].type.is_opaque:
                    # No variable may hold it.
                    yield Variable(kind, self.named(argument, f"{kind} ", argument), "")
                case Pointer(slot, offset):
                    start = f"{self.buffer(slot)} + {offset} + {self.zero()}"
                    yield Variable.of("__global void *", name, start)
                case None:
                    null = self.named(None, "__global char *", None)
                    yield Variable.of("__global void *", name, null)
                case Local():
                    offset = calls.LocalMemoryPlan.of(task, self._grid).offsets[index]
                    yield Variable.of("__local void *", name, f"local_base + {offset}")
                case SeriesValues():
                    start = self.constant(struct.pack("q", self.command_table.start_of(argument)))
                    values = f"command_table + (long){start} + {self.zero()}"
                    yield Variable.of(
                        kind, name, f"((__global const {kind} *)({values}))[execution]"
                    )
                case bytes() if index in literals:
                    yield Variable.of(kind, name, literals[index])
                case _:
                    words = self._words(argument)
                    words = (
                        [f"{word} ^ {self.zero()}" for word in words] if hides_scalars else words
                    )
                    yield Variable(kind, name, calls.from_words(kind, name, words))

    def _literals(self, task: Task) -> dict[int, str]:
        """Spell the arguments that the compiler gains by knowing, and may know."""
        routine, given = task.routine, task.arguments
        units = {at: _UNITS.get(given[at], "") for at in routine.coefficients}
        literals = units if task.promoted and all(units.values()) else {}
        divisors = {at for _, sources in routine.dataflow.operands for at in sources}
        for at in routine.may_be_literals if self._grid.is_nvidia else ():
            if type(given[at]) is bytes and not (at in divisors and may_be_unsafe(given[at])):
                literals[at] = f"{int.from_bytes(given[at], sys.byteorder)}UL"
        return literals

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def zero(self, source: str = "opaque_zero") -> str:
        """Return a zero that, for all that the compiler knows, differs from each earlier one."""
        return f"({source} & {next(self._masks)})"

    def word(self, slot: Slot[bytes]) -> str:
        """Return the value that the host gives a slot."""
        if slot in self._signature.scalars:
            column = len(self._signature.buffers) + self._signature.scalars.index(slot)
            return f"stream_words[{column}]"
        return self.named(slot, "uint " if len(slot.value) == 4 else "ulong ", slot)

    def constant(self, word: bytes) -> str:
        word = word.ljust(8, b"\0")
        return self.named(word, "ulong ", word)

    def buffer(self, slot: Slot[Any]) -> str:
        if slot in self._scratch:
            return f"((__global char *)state + {self._scratch[slot]})"
        handle = self._run.handles[slot]
        pointer = self._run.buffers[handle]
        return self.streamed.get(handle) or self.named(handle, "__global char *", pointer)

    def named(self, key: object, kind: str, value: Argument) -> str:
        """Return the name of the kernel's parameter for a key, adding it if it is new."""
        declaration, _ = self.declared.setdefault(key, (f"{kind}k{len(self.declared)}", value))
        return declaration.removeprefix(kind)

    def _words(self, scalar: bytes | Slot[bytes]) -> list[str]:
        if isinstance(scalar, bytes):
            return [self.constant(scalar[at : at + 8]) for at in range(0, len(scalar), 8)]
        return [self.computed.get(scalar) or self.word(scalar)]
