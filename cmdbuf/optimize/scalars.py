"""The OpenCL C by which a merged kernel reads scalars and computes with them.

Every lane does so for itself, so all leave the loop together, and none waits for another's result.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cmdbuf.ir.scalars import Evaluate, Operation, ReadScalar, ScalarCommand
from cmdbuf.ir.slots import Slot
from cmdbuf.optimize.routines import WORDS

PRELUDE = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"
OUTCOME_WORDS = 2  # the passes that were made whole, and the exit
# The mix with a zero keeps the compiler from fusing two operations, or reordering them.
_ROUNDED = "{result} = as_double(as_long({}) ^ zero);"
_STATEMENTS = {
    Operation.CONSTANT: "{result} = as_double({bits}UL);",
    Operation.MOVE: "{result} = {left};",
    Operation.MOVE_IF: "{result} = {right} != 0 ? {left} : {result};",
    Operation.ADD: _ROUNDED.replace("{}", "{left} + {right}"),
    Operation.SUBTRACT: _ROUNDED.replace("{}", "{left} - {right}"),
    Operation.MULTIPLY: _ROUNDED.replace("{}", "{left} * {right}"),
    Operation.DIVIDE: _ROUNDED.replace("{}", "{left} / {right}"),
    Operation.ROOT: _ROUNDED.replace("{}", "sqrt({left})"),
    Operation.NEGATE: "{result} = as_double(as_ulong({left}) ^ 1UL << 63);",
    Operation.ABSOLUTE: "{result} = fabs({left});",
    Operation.TO_FLOAT32: "{result} = as_float(as_int((float){left}) ^ zero);",
    Operation.TRUNCATE: "{result} = fabs({left}) < 1 ? 0 : trunc({left});",
    Operation.LESS: "{result} = {left} < {right};",
    Operation.AT_MOST: "{result} = {left} <= {right};",
    Operation.EQUAL: "{result} = {left} == {right};",
    Operation.REQUIRE: "goes_on &= {left} != 0;",
}


class Ports(NamedTuple):
    """The slots by which the host and such a kernel exchange values."""

    carried: tuple[Slot[bytes], ...]  # what the first registers start with
    # If it is not zero, no exit is taken, and each computed scalar is taken from its slot instead.
    # That lets a check run the commands on made-up values.
    rehearses: Slot[bytes]
    results: Slot[Any]  # a buffer: the outcome, the carried registers, and then the log

    @property
    def log_start(self) -> int:
        """The number of words before the log."""
        return OUTCOME_WORDS + len(self.carried)


class ScalarCode:
    """Writes the statements for one kernel's scalar commands."""

    def __init__(
        self, commands: list[ScalarCommand], ports: Ports, word: Callable[[Slot[bytes]], str],
        buffer: Callable[[Slot[Any]], str], results: str,
    ) -> None:  # fmt: skip
        """`word` spells the value of a scalar's slot, and `buffer` that of a memory's."""
        self._ports, self._word, self._buffer, self._results = ports, word, buffer, results
        evaluations = [each for each in commands if isinstance(each, Evaluate)]
        reads = [each for each in commands if isinstance(each, ReadScalar)]
        outputs = (output.slot for each in evaluations for output in each.outputs)
        self.computed = {slot: f"computed{number}" for number, slot in enumerate(outputs)}
        self._columns = len(reads) + len(ports.carried)
        self._registers = {
            *range(len(ports.carried)),
            *(each.register for each in reads),
            *(register for each in evaluations for register, _ in each.inputs),
            *(instruction.result for each in evaluations for instruction in each.instructions),
        }

    def opening(self) -> str:
        """Return the declarations that go ahead of the loop over passes."""
        ports = self._ports
        lines = [f"double r{each} = 0;" for each in sorted(self._registers)]
        lines += (f"r{at} = as_double({self._word(e)});" for at, e in enumerate(ports.carried))
        lines += (f"ulong {name} = 0;" for name in self.computed.values())
        rehearses = self._word(ports.rehearses)
        return f"{' '.join(lines)} uint exit_taken = 0; const bool rehearses = {rehearses};"

    def logging_carried(self) -> str:
        """Return the statements that log the registers with which a pass begins."""
        count = len(self._ports.carried)
        places = (self._in_log(self._columns - count + at) for at in range(count))
        return _by_one_lane(" ".join(f"{e} = as_ulong(r{at});" for at, e in enumerate(places)))

    def closing(self) -> str:
        """Return the statements that report how the loop has ended."""
        carried = (f"as_ulong(r{at})" for at in range(len(self._ports.carried)))
        words = enumerate(["taken", "exit_taken", *carried])
        return _by_one_lane(" ".join(f"{self._results}[{at}] = {each};" for at, each in words))

    def statements(self, command: ScalarCommand) -> str:
        """Return the code of a command, which sets `exit_taken` if the loop ends there."""
        if isinstance(command, ReadScalar):
            return f"{{ {self._read(command)} }}"
        assert isinstance(command, Evaluate)
        return f"{{ {' '.join(self._evaluation(command))} }}"

    def _in_log(self, column: int) -> str:
        return f"{self._results}[{self._ports.log_start + column} + taken * {self._columns}]"

    def _read(self, read: ReadScalar) -> str:
        dtype = read.dtype
        kind, place = WORDS[dtype.itemsize], f"{self._buffer(read.source)} + {read.offset}"
        number = "bits" if dtype.kind in "bu" else f"as_{kind[1:]}(bits)"
        if dtype.kind == "f" and dtype.itemsize == 4:
            number = "bits & 0x7F800000 || !(bits & 0x7FFFFF) ? as_float(bits) : NAN"
        elif dtype.kind == "f":
            number = "as_double(bits)"
        logging = _by_one_lane(f"{self._in_log(read.column)} = bits;")
        loading = f"const {kind} bits = *(__global cmdbuf_any_{kind} *)({place});"
        return f"{loading} r{read.register} = {number}; {logging}"

    def _evaluation(self, command: Evaluate) -> Iterator[str]:
        yield "int goes_on = 1;"
        yield from (f"r{at} = as_double({self._word(slot)});" for at, slot in command.inputs)
        for operation, result, left, right in command.instructions:
            names = {"result": f"r{result}", "left": f"r{left}", "right": f"r{right}"}
            yield _STATEMENTS[operation].format(**names, bits=left)
        yield f"if (!goes_on && !rehearses) exit_taken = {command.exit};"
        for register, dtype, slot in command.outputs:
            bits = _bits_of(f"r{register}", dtype)
            yield f"{self.computed[slot]} = rehearses ? {self._word(slot)} : {bits};"


def _bits_of(register: str, dtype: np.dtype[Any]) -> str:
    if dtype.kind != "f":
        return f"(ulong)(long){register}"
    return f"as_ulong({register})" if dtype.itemsize == 8 else f"as_uint((float){register})"


def _by_one_lane(statements: str) -> str:
    return f"if (rank == 0 && lane == 0) {{ {statements} }}"
