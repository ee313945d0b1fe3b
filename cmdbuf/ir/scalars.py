"""Define the commands that read a number from the device and compute with it, within a loop.

They work on registers, each of which holds a double and lasts from one execution to the next. The
replay loop runs them on the host, and a merged kernel runs them in each of its lanes.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from cmdbuf.ir.command import Command, Substitution
from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.devices import Device


class Operation(IntEnum):
    """What an instruction does. Each is exact or correctly rounded. _loop.c has these too."""

    CONSTANT = 0  # `left` has its bits
    MOVE = 1
    MOVE_IF = 2  # `right` is not zero
    ADD = 3
    SUBTRACT = 4
    MULTIPLY = 5
    DIVIDE = 6
    ROOT = 7
    NEGATE = 8
    ABSOLUTE = 9
    TO_FLOAT32 = 10
    TRUNCATE = 11  # which never gives -0.0
    LESS = 12
    AT_MOST = 13
    EQUAL = 14
    REQUIRE = 15  # leaves the loop if `left` is zero


class Instruction(NamedTuple):
    """An operation, with the numbers of its registers."""

    operation: Operation
    result: int
    left: int = 0
    right: int = 0


class Output(NamedTuple):
    """A register whose value becomes a later command's scalar."""

    register: int
    dtype: np.dtype[Any]
    slot: Slot[bytes]


@attrs.frozen(eq=False, weakref_slot=False)
class ScalarCommand(Command):
    """Describe a command that only a loop with registers can run."""

    def check(self, device: Device) -> None:
        """Raise nothing, since the same was done when the step was traced."""

    def accesses(self) -> Iterable[Access]:
        return ()


@attrs.frozen(eq=False, weakref_slot=False)
class ReadScalar(ScalarCommand):
    """Read a number into a register, and its bits into a column of the log.

    A subnormal float32 gives the register a NaN, since a device may take it for zero.
    """

    source: Slot[Any]
    offset: int
    dtype: np.dtype[Any]
    register: int
    column: int

    name = "read of a scalar"

    def accesses(self) -> Iterable[Access]:
        return [Access.anywhere_in(self.source.value, writes=False)]


@attrs.frozen(eq=False, weakref_slot=False)
class Evaluate(ScalarCommand):
    """Load doubles from slots, run instructions, and bind slots to the results."""

    inputs: tuple[tuple[int, Slot[bytes]], ...]  # each with its register
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]
    exit: int  # what the loop reports, if it is left here. Never 0

    name = "arithmetic on scalars"

    def slots(self) -> list[Slot[Any]]:
        return [*(slot for _, slot in self.inputs), *(each.slot for each in self.outputs)]

    def with_slots(self, substitute: Substitution) -> Self:
        return attrs.evolve(
            self,
            inputs=tuple((register, substitute(slot)) for register, slot in self.inputs),
            outputs=tuple(each._replace(slot=substitute(each.slot)) for each in self.outputs),
        )
