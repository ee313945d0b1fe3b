"""A streamed launch is checked on the device, against executions that are enqueued one by one."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cmdbuf.ir.command import Command
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.scalars import Evaluate, ReadScalar
from cmdbuf.ir.slots import Slot
from cmdbuf.kernels import Unproved
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Memory
from cmdbuf.optimize import copies
from cmdbuf.optimize.comparison import (
    BATCH,
    EXECUTION,
    HashComparison,
    ShadowCopy,
    Slots,
    copying,
    counting,
    free_scalars,
    on_slots,
    outputs_of,
    reading,
    replacing,
)
from cmdbuf.optimize.copies import BufferRange
from cmdbuf.optimize.merged import outcome_of
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.scalars import Ports


class StreamCheck(HashComparison):
    """The check of a streamed launch against executions that are enqueued one by one.

    The caller enqueues those between the commands of `before` and those of `after`.
    """

    def __init__(
        self,
        run: Run,
        launch: Launch,
        singles: Sequence[Command],
        rows: Sequence[Slots],
        pool: Sequence[Slot[Memory]],
        execution: int,
        device: Device,
        *,
        limits_memory: bool,
        ports: Ports | None = None,
    ) -> None:
        """Make `before`, or raise Unproved if the copies would take too much memory.

        `rows` bind the slots of `singles` for the first executions, each of which is sure to run. A
        buffer that changes is bound to one of the `pool`. A launch with scalar commands has
        `ports`.
        """
        super().__init__(0, device)
        self._launch, self._device = launch, device
        self._outcome, self._expected = np.zeros(2, np.uint32), [0, 0]
        # For each read of a rehearsal: its column, and its number in each of the two forms.
        self._reads: list[tuple[int, np.ndarray[Any, Any]]] = []
        rotating = {run.handles[slot] for slot in rows[0] if slot in run.handles}
        own, critical_inputs = copies.parts_of(run, device), copies.critical_inputs(run, rotating)
        is_sparse = any(own[handle].sparse_bytes for handle in rotating)
        if (
            limits_memory
            and is_sparse
            and sum(s.value.size for s in pool) > copies.MOST_SPARSE_BYTES
        ):
            raise Unproved("its check would have to copy large buffers of which it touches little")
        parts = {h: part for h, part in copies.copied(own).items() if h not in rotating}
        has_floats = any(own[handle].has_floats for handle in rotating)
        places = {-1 - at: slot for at, slot in enumerate(pool)}  # no handle is negative
        parts |= {
            k: BufferRange(s, 0, s.value.size, 0, True, True, has_floats) for k, s in places.items()
        }
        critical_inputs.update(places if rotating & critical_inputs else ())
        made = copies.allocated({0: parts}, 0, [device])[0]
        self._allocated += made.values()
        self._kept = [
            ShadowCopy(made[key], part, key in critical_inputs) for key, part in parts.items()
        ]
        self._on_copies = replacing(run, made) | {s: made[key] for key, s in places.items()}

        def one_by_one(passes: int, scalars: Slots) -> list[Command]:
            commands: list[Command] = []
            for number, row in enumerate(rows[:passes], execution):
                rotated = {run.handles[s]: self._on_copies[row[s]] for s in row if s in run.handles}
                slots = {**row, **scalars, **replacing(run, made | rotated)}
                bound = (
                    on_slots(each, slots) for each in singles if not isinstance(each, Evaluate)
                )
                plain = (self._noting(e) if isinstance(e, ReadScalar) else e for e in bound)
                commands += (counting(each, {EXECUTION: number, BATCH: 1}) for each in plain)
            return commands

        def at_once(passes: int, scalars: Slots) -> list[Command]:
            executions = range(execution, execution + passes)
            if not ports:
                return [self._streamed_launch(executions, scalars)]
            slots = {**scalars, ports.rehearses: Slot(struct.pack("Q", 1))}
            logged = [
                reading(pair[1:], ports.results, 8 * (ports.log_start + column))
                for column, pair in self._reads[-len(_reads_of(singles)) :]
            ]
            return [self._streamed_launch(executions, slots), *logged]

        scalars = [slot for slot in free_scalars(run, critical_inputs) if slot not in rows[0]]
        # A rehearsal passes the exits, which may be what keeps a changing address within bounds.
        changing = [*(key for key, part in parts.items() if part.is_written), *_computed_in(run)]
        is_safe = not ports or critical_inputs.isdisjoint(changing)
        made_up = self._on_made_up_data(
            self._kept, scalars, len(rows) * is_safe, (one_by_one, at_once), device
        )
        self._rehearsal = list(made_up) if ports else []
        self.before = [self._opening(), *made_up, *copying(self._kept, device)]
        self.after: list[Command] = []

    def _noting(self, read: ReadScalar) -> Command:
        """Return a command that reads the same number, for the launch's to be compared with."""
        self._reads.append((read.column, pair := np.zeros(2, read.dtype)))
        return reading(pair[:1], read.source, read.offset)

    def on_real_data(self, executions: range) -> list[Command]:
        """Return the commands that run the launch for those that began, and compare the results."""
        launch = self._streamed_launch(executions, {})
        return self._on_real_data(self._kept, launch, self._device)[1]

    def rehearsed(self, executions: int) -> list[Command]:
        """Return the commands that end the check of a launch with scalar commands.

        Only once one of the `executions` has run whole is it known to stay within bounds.
        """
        self.executions = executions
        return [*(self._rehearsal if executions else ()), self._closing()]

    def follow(self, executions: range, has_stopped: bool | None) -> None:
        """Make `after`, given the executions that ran. With no flag, `has_stopped` is None."""
        self.executions, self.after = len(executions), self.on_real_data(executions)
        if has_stopped is not None:
            self._expected = [len(executions), has_stopped]
            self.after.append(outcome_of(self._launch, self._outcome))
        self.after.append(self._closing())

    def found_difference(self) -> bool:
        stopped_elsewhere = self._result[0] and self._outcome.tolist() != self._expected
        reads_differ = not all(np.array_equal(a, b, equal_nan=True) for _, (a, b) in self._reads)
        return super().found_difference() or bool(stopped_elsewhere) or reads_differ

    def _streamed_launch(self, executions: range, scalars: Slots) -> Launch:
        launch = on_slots(self._launch, {**self._on_copies, **scalars})
        return counting(launch, {EXECUTION: executions.start, BATCH: len(executions)})


def _reads_of(commands: Iterable[Command]) -> list[ReadScalar]:
    return [each for each in commands if isinstance(each, ReadScalar)]


def _computed_in(run: Run) -> list[Slot[bytes]]:
    return outputs_of(command for _, command in run.scalar_commands)
