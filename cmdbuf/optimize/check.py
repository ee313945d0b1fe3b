"""A merge is checked on the device, since a proof cannot cover the driver's compiler.

The check is a graph that stands for the first executions. The recorded commands give the real
results, and each merged launch runs beside them on copies of its buffers.
"""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import attrs
import pyopencl as cl

from cmdbuf.ir.command import Command, EndRepeat, Repeat
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.launch import Launch
from cmdbuf.opencl.devices import Device
from cmdbuf.optimize import copies
from cmdbuf.optimize.comparison import (
    BATCH,
    HashComparison,
    ShadowCopy,
    Slots,
    copying,
    counting,
    free_scalars,
    on_slots,
    outputs_of,
    replacing,
)
from cmdbuf.optimize.merged import with_own_state
from cmdbuf.optimize.optimizer import Optimized
from cmdbuf.optimize.runs import Run

_TIMED_PASSES = 64


class Benchmark(NamedTuple):
    """The commands that time a run, merged and plain, on copies of the data of its check."""

    run: Run
    execution: int
    passes: int
    restoring: list[Command]
    merged: list[Command]
    plain: list[Command]


class MergeCheck(HashComparison):
    """The check of a graph's merged launches against its recorded commands."""

    def __init__(
        self,
        recorded: Graph,
        optimized: Optimized,
        devices: Sequence[Device],
        executions: range,
    ) -> None:
        """Build the check's graph, or raise Unproved if the device lacks memory for the copies.

        There may be more than one execution only if all of the graph is one run.
        """
        super().__init__(len(executions), devices[0])
        self.graph = Graph([], optimized.graph.in_order)
        self.origins: list[int] = []  # as in Optimized
        self.positions: list[int] = []  # for each optimized node, ours that ends it
        self.benchmarks: list[Benchmark] = []
        self._recorded, self._devices, self._execution = recorded, devices, executions.start
        self._computed = outputs_of(node.command for node in recorded.nodes)
        self._is_peeled = False  # within a body whose first passes have been checked already
        self._parts = {
            number: copies.copied(copies.parts_of(run, devices[run.queue]))
            for number, run in optimized.merged.items()
        }
        timed = (self._parts[n] for n, run in optimized.merged.items() if run.needs_timing)
        extra = sum(part.slot.value.size for parts in timed for part in parts.values())
        self._copies = copies.allocated(self._parts, extra, devices)
        self._allocated += (slot for each in self._copies.values() for slot in each.values())
        self._kept_for_benchmarks: list[object] = []
        self._add(self._opening(), 0)
        for number, origin in enumerate(optimized.origins):
            self._add_node(optimized, number, origin)
        self._add(self._closing(), 0)

    def note_enqueued(self, end: cl.Event) -> None:
        self._kept_for_benchmarks += (
            slot.value.hold for slot in self._allocated if self.benchmarks
        )
        super().note_enqueued(end)

    @property
    def may_outlive_the_originals(self) -> bool:
        """Say whether the benchmarks keep copies of buffers that the program is free to drop.

        A command buffer holds its own buffers, but a jitted function does not.
        """
        parts = (part for each in self._parts.values() for part in each.values())
        return bool(self.benchmarks) and not any(part.slot.value.hold for part in parts)

    def _add(self, command: Command, origin: int) -> int:
        """Append a command after the last, so that nothing changes a buffer as it is compared."""
        nodes, like = self.graph.nodes, self._recorded.nodes[origin]
        waits = (len(nodes) - 1,) if nodes else ()
        nodes.append(Node(command, like.queue, waits, like.label, like.line))
        self.origins.append(origin)
        return len(nodes) - 1

    def _add_node(self, optimized: Optimized, number: int, origin: int) -> None:
        """Append the commands that stand for one node of the optimized graph."""
        command, run = optimized.graph.nodes[number].command, optimized.merged.get(number)
        if isinstance(command, Repeat) and command.batch > 1 and isinstance(command.count, int):
            # The body is one run. Its first batch is checked ahead of the rest.
            inner = next(each for each in count(number) if each in optimized.merged)
            passes = min(command.count, command.batch)
            self._add_checked(optimized, inner, passes)
            self.positions.append(self._add(Repeat(count=command.count - passes), origin))
            self._is_peeled = True
        elif run is None:
            plain = attrs.evolve(command, batch=1) if isinstance(command, Repeat) else command
            self.positions.append(self._add(plain, origin))
            self._is_peeled &= not isinstance(command, EndRepeat)
        elif self._is_peeled:
            self.positions.append(self._add_plain(run, 0))
        else:
            self.positions.append(self._add_checked(optimized, number, self.executions))

    def _add_plain(self, run: Run, execution: int) -> int:
        for index in run.indices:
            last = self._add(_later(self._recorded.nodes[index].command, execution), index)
        return last

    def _add_checked(self, optimized: Optimized, number: int, passes: int) -> int:
        """Append a run's recorded commands, with its merged launch beside them on copies."""
        run, launch = optimized.merged[number], optimized.graph.nodes[number].command
        assert isinstance(launch, Launch)
        origin, device, critical_inputs = (
            run.indices[0],
            self._devices[run.queue],
            copies.critical_inputs(run),
        )
        by_handle = self._copies[number]
        kept = [
            ShadowCopy(by_handle[h], p, h in critical_inputs)
            for h, p in self._parts[number].items()
        ]
        on_copies = replacing(run, by_handle)

        def plain(passes: int, scalars: Slots) -> list[Command]:
            slots = {**on_copies, **scalars}
            once = [on_slots(self._recorded.nodes[index].command, slots) for index in run.indices]
            return [_later(each, execution) for execution in range(passes) for each in once]

        def merged(passes: int, scalars: Slots) -> list[Command]:
            return [counting(on_slots(launch, {**on_copies, **scalars}), {BATCH: passes})]

        scalars = free_scalars(run, critical_inputs)
        commands = list(self._on_made_up_data(kept, scalars, passes, (plain, merged), device))
        # A benchmark runs later, when the originals may have changed or gone. No image has a copy.
        has_copies = all(type(slot.value) is bytes or slot in on_copies for slot in run.slots)
        # Nor is a scalar known yet that the execution will compute, and an address may depend on.
        has_copies &= critical_inputs.isdisjoint(self._computed)
        if passes and run.needs_timing and self._surely_runs(origin) and has_copies:
            timed = min(passes, _TIMED_PASSES)
            frozen = {slot: on_copies.get(slot) or slot.snapshot() for slot in run.slots}
            independent = counting(on_slots(with_own_state(launch, device), frozen), {BATCH: timed})
            saving, restoring = self._saving(kept, device)
            commands += saving
            benchmark = Benchmark(
                run, self._execution, timed, restoring, [independent], plain(timed, frozen)
            )
            self.benchmarks.append(benchmark)
        before, after = self._on_real_data(kept, merged(passes, {})[0], device)
        for command in (*commands, *before):
            self._add(command, origin)
        for execution in range(passes):
            self._add_plain(run, execution)
        for command in after:
            last = self._add(command, origin)
        return last

    def _saving(
        self, kept: Sequence[ShadowCopy], device: Device
    ) -> tuple[list[Command], list[Command]]:
        """Return commands that save the originals in new buffers, and that copy them from there."""
        saved = [e._replace(slot=copies.new_buffer(e.part.slot.value.size, device)) for e in kept]
        self._allocated += (each.slot for each in saved)
        pairs = zip(kept, saved, strict=True)
        restored = [each._replace(part=each.part._replace(slot=to.slot)) for each, to in pairs]
        return copying(saved, device), copying(restored, device)

    def _surely_runs(self, index: int) -> bool:
        """Say whether each Repeat around a command has a fixed count that is not zero."""
        nodes = self._recorded.nodes
        around = (
            nodes[start].command for start, end in self._recorded.bodies() if start < index < end
        )
        return all(isinstance(e, Repeat) and isinstance(e.count, int) and e.count for e in around)


def _later(command: Command, executions: int) -> Command:
    """Return a command with each Series advanced by that many executions."""
    if not (executions and command.series()):
        return command
    return command.with_series(lambda each: attrs.evolve(each, values=each.values[executions:]))
