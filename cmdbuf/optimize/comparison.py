"""Two forms of the same work are compared here, on the device, by hashes of their results.

Zeros would hide most faults, so both forms also run on made-up values, in the copies where those
can reach no address and no loop's bound. With hashes, one set of copies serves both forms.
"""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeVar

import attrs
import numpy as np
import pyopencl as cl

from cmdbuf.ir import arguments
from cmdbuf.ir.command import Command
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.scalars import Evaluate
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import HostMemory, Memory
from cmdbuf.optimize import check_kernels, copies
from cmdbuf.optimize.check_kernels import MadeUpData
from cmdbuf.optimize.copies import BufferRange
from cmdbuf.optimize.runs import Run

Slots = Mapping[Slot[Any], Slot[Any]]  # what takes the place of each
Form = Callable[[int, Slots], list[Command]]  # the commands of that many passes, on those slots
_Command = TypeVar("_Command", bound=Command)

EXECUTION, BATCH = arguments.Counter.EXECUTION, arguments.Counter.BATCH
# Two passes show what one hands to the next.
_MADE_UP_PASSES = {MadeUpData.ORDINARY: 2, MadeUpData.EXTREME: 1}


class ShadowCopy(NamedTuple):
    """A buffer that stands in for one of the program's during a check."""

    slot: Slot[Memory]
    part: BufferRange  # of the original
    is_critical: bool  # and so always holds the original's values


class HashComparison:
    """A comparison of the results of two forms of the same work, on the device.

    One form adds the hashes of its results to a sum, and the other subtracts its own.
    """

    def __init__(self, executions: int, device: Device) -> None:
        self.executions = executions
        self.end: cl.Event | None = None  # once it has been enqueued. Wait for it before asking
        self._result = np.zeros(2, np.uint32)  # 1 if the check has run; the sum of the hashes
        self._total = copies.new_buffer(self._result.nbytes, device)
        self._seeds = count()
        self._allocated: list[Slot[Memory]] = []  # the copies

    def note_enqueued(self, end: cl.Event) -> None:
        """Note the last event, and leave the copies to the driver, which frees them at the end.

        The result is collected by a later execution, and there may never be one.
        """
        self.end = end
        for slot in self._allocated:
            slot.value.hold = None

    def has_passed(self) -> bool:
        """Say whether the check ran and found no difference. A failed event may skip it."""
        return bool(self._result[0]) and not self.found_difference()

    def found_difference(self) -> bool:
        return bool(self._result.all())

    def _opening(self) -> Command:
        return Fill(self._total, struct.pack("II", 1, 0), 0, self._result.nbytes)

    def _closing(self) -> Command:
        return reading(self._result, self._total, 0)

    def _digests(self, kept: Sequence[ShadowCopy], device: Device) -> tuple[list[Command], ...]:
        """Return the commands that add the copies' hashes, and those that subtract them."""
        compared = [(each, next(self._seeds)) for each in kept if each.part.is_compared]
        return tuple(
            [
                check_kernels.digesting(*each[:2], seed, sign, self._total, device)
                for each, seed in compared
            ]
            for sign in (1, -1)
        )

    def _on_real_data(
        self, kept: Sequence[ShadowCopy], merged: Command, device: Device
    ) -> tuple[list[Command], list[Command]]:
        """Return what goes before the real executions, and what goes after them."""
        adding, subtracting = self._digests(kept, device)
        results = copying([each for each in kept if each.part.is_compared], device)
        return copying(kept, device), [merged, *adding, *results, *subtracting]

    def _on_made_up_data(
        self,
        kept: Sequence[ShadowCopy],
        scalars: Collection[Slot[bytes]],
        passes: int,
        forms: tuple[Form, Form],
        device: Device,
    ) -> Iterator[Command]:
        """Yield the rounds that go before the real executions, of which there are `passes`.

        They take no more passes than that, so critical inputs go only through values that the
        program gives them.
        """
        free = [each for each in kept if not each.is_critical]
        for data, most in _MADE_UP_PASSES.items() if passes and (free or scalars) else ():
            filling = copying([each for each in kept if each.is_critical], device)
            filling += (
                check_kernels.making_up(*e[:2], data, next(self._seeds), device) for e in free
            )
            values = {
                slot: check_kernels.made_up_scalar(slot, next(self._seeds)) for slot in scalars
            }
            for form, digests in zip(forms, self._digests(kept, device), strict=True):
                yield from (*filling, *form(min(passes, most), values), *digests)


def reading(into: np.ndarray[Any, Any], source: Slot[Any], offset: int) -> Command:
    return Copy(Slot(HostMemory(into, "")), source, into.nbytes, offset, 0)


def outputs_of(commands: Iterable[Command]) -> list[Slot[bytes]]:
    return [output.slot for e in commands if isinstance(e, Evaluate) for output in e.outputs]


def free_scalars(run: Run, critical_inputs: Collection[object]) -> list[Slot[bytes]]:
    return [slot for alike in run.scalars.values() for slot in alike if slot not in critical_inputs]


def replacing(run: Run, by_handle: Mapping[int, Slot[Any]]) -> dict[Slot[Any], Slot[Any]]:
    return {slot: by_handle[handle] for slot, handle in run.handles.items() if handle in by_handle}


def copying(kept: Sequence[ShadowCopy], device: Device) -> list[Command]:
    return [check_kernels.copying(each.slot, each.part, device) for each in kept]


def on_slots(command: _Command, slots: Slots) -> _Command:
    """Return a command with some of its slots replaced."""
    return command.with_slots(lambda slot: slots.get(slot, slot))


def counting(launch: _Command, counters: Mapping[arguments.Counter, int]) -> _Command:
    """Return a command with these values in the place of the C loop's counters."""
    if not isinstance(launch, Launch):
        return launch
    given = (
        struct.pack("Q", counters[each])
        if type(each) is arguments.Counter and each in counters
        else each
        for each in launch.arguments
    )
    return attrs.evolve(launch, arguments=tuple(given))
