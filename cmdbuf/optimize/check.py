"""A merge is checked on the device, since a proof cannot cover the driver's compiler.

The check is a graph that stands for the first executions. The recorded commands give the real
results, and each merged launch runs beside them on copies of its buffers. Zeros would hide most
faults, so both forms also run on made-up values, in the copies where those can reach no address and
no loop's bound. Hashes of the results are compared, so that one set of copies serves both forms.
"""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeVar

import attrs
import numpy as np
import pyopencl as cl

from cmdbuf.ir import arguments
from cmdbuf.ir.command import Command, EndRepeat, Repeat
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.scalars import Evaluate, ReadScalar
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.kernels import Unproved
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import HostMemory, Memory
from cmdbuf.optimize import check_kernels, copies
from cmdbuf.optimize.check_kernels import MadeUpData
from cmdbuf.optimize.copies import BufferRange
from cmdbuf.optimize.merged import outcome_of, with_own_state
from cmdbuf.optimize.optimizer import Optimized
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.scalars import Ports

Slots = Mapping[Slot[Any], Slot[Any]]  # what takes the place of each
Form = Callable[[int, Slots], list[Command]]  # the commands of that many passes, on those slots
_Command = TypeVar("_Command", bound=Command)

EXECUTION, BATCH = arguments.Counter.EXECUTION, arguments.Counter.BATCH
_TIMED_PASSES = 64
# Two passes show what one hands to the next.
_MADE_UP_PASSES = {MadeUpData.ORDINARY: 2, MadeUpData.EXTREME: 1}


class _ShadowCopy(NamedTuple):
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
        return _reading(self._result, self._total, 0)

    def _digests(self, kept: Sequence[_ShadowCopy], device: Device) -> tuple[list[Command], ...]:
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
        self, kept: Sequence[_ShadowCopy], merged: Command, device: Device
    ) -> tuple[list[Command], list[Command]]:
        """Return what goes before the real executions, and what goes after them."""
        adding, subtracting = self._digests(kept, device)
        results = _copying([each for each in kept if each.part.is_compared], device)
        return _copying(kept, device), [merged, *adding, *results, *subtracting]

    def _on_made_up_data(
        self,
        kept: Sequence[_ShadowCopy],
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
            filling = _copying([each for each in kept if each.is_critical], device)
            filling += (
                check_kernels.making_up(*e[:2], data, next(self._seeds), device) for e in free
            )
            values = {
                slot: check_kernels.made_up_scalar(slot, next(self._seeds)) for slot in scalars
            }
            for form, digests in zip(forms, self._digests(kept, device), strict=True):
                yield from (*filling, *form(min(passes, most), values), *digests)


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
        self._computed = _outputs_of(node.command for node in recorded.nodes)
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
            _ShadowCopy(by_handle[h], p, h in critical_inputs)
            for h, p in self._parts[number].items()
        ]
        on_copies = _replacing(run, by_handle)

        def plain(passes: int, scalars: Slots) -> list[Command]:
            slots = {**on_copies, **scalars}
            once = [_on(self._recorded.nodes[index].command, slots) for index in run.indices]
            return [_later(each, execution) for execution in range(passes) for each in once]

        def merged(passes: int, scalars: Slots) -> list[Command]:
            return [_counting(_on(launch, {**on_copies, **scalars}), {BATCH: passes})]

        scalars = _free_scalars(run, critical_inputs)
        commands = list(self._on_made_up_data(kept, scalars, passes, (plain, merged), device))
        # A benchmark runs later, when the originals may have changed or gone. No image has a copy.
        has_copies = all(type(slot.value) is bytes or slot in on_copies for slot in run.slots)
        # Nor is a scalar known yet that the execution will compute, and an address may depend on.
        has_copies &= critical_inputs.isdisjoint(self._computed)
        if passes and run.needs_timing and self._surely_runs(origin) and has_copies:
            timed = min(passes, _TIMED_PASSES)
            frozen = {slot: on_copies.get(slot) or slot.snapshot() for slot in run.slots}
            independent = _counting(_on(with_own_state(launch, device), frozen), {BATCH: timed})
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
        self, kept: Sequence[_ShadowCopy], device: Device
    ) -> tuple[list[Command], list[Command]]:
        """Return commands that save the originals in new buffers, and that copy them from there."""
        saved = [e._replace(slot=copies.new_buffer(e.part.slot.value.size, device)) for e in kept]
        self._allocated += (each.slot for each in saved)
        pairs = zip(kept, saved, strict=True)
        restored = [each._replace(part=each.part._replace(slot=to.slot)) for each, to in pairs]
        return _copying(saved, device), _copying(restored, device)

    def _surely_runs(self, index: int) -> bool:
        """Say whether each Repeat around a command has a fixed count that is not zero."""
        nodes = self._recorded.nodes
        around = (
            nodes[start].command for start, end in self._recorded.bodies() if start < index < end
        )
        return all(isinstance(e, Repeat) and isinstance(e.count, int) and e.count for e in around)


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
            _ShadowCopy(made[key], part, key in critical_inputs) for key, part in parts.items()
        ]
        self._on_copies = _replacing(run, made) | {s: made[key] for key, s in places.items()}

        def one_by_one(passes: int, scalars: Slots) -> list[Command]:
            commands: list[Command] = []
            for number, row in enumerate(rows[:passes], execution):
                rotated = {run.handles[s]: self._on_copies[row[s]] for s in row if s in run.handles}
                slots = {**row, **scalars, **_replacing(run, made | rotated)}
                bound = (_on(each, slots) for each in singles if not isinstance(each, Evaluate))
                plain = (self._noting(e) if isinstance(e, ReadScalar) else e for e in bound)
                commands += (_counting(each, {EXECUTION: number, BATCH: 1}) for each in plain)
            return commands

        def at_once(passes: int, scalars: Slots) -> list[Command]:
            executions = range(execution, execution + passes)
            if not ports:
                return [self._streamed_launch(executions, scalars)]
            slots = {**scalars, ports.rehearses: Slot(struct.pack("Q", 1))}
            logged = [
                _reading(pair[1:], ports.results, 8 * (ports.log_start + column))
                for column, pair in self._reads[-len(_reads_of(singles)) :]
            ]
            return [self._streamed_launch(executions, slots), *logged]

        scalars = [slot for slot in _free_scalars(run, critical_inputs) if slot not in rows[0]]
        # A rehearsal passes the exits, which may be what keeps a changing address within bounds.
        changing = [*(key for key, part in parts.items() if part.is_written), *_computed_in(run)]
        is_safe = not ports or critical_inputs.isdisjoint(changing)
        made_up = self._on_made_up_data(
            self._kept, scalars, len(rows) * is_safe, (one_by_one, at_once), device
        )
        self._rehearsal = list(made_up) if ports else []
        self.before = [self._opening(), *made_up, *_copying(self._kept, device)]
        self.after: list[Command] = []

    def _noting(self, read: ReadScalar) -> Command:
        """Return a command that reads the same number, for the launch's to be compared with."""
        self._reads.append((read.column, pair := np.zeros(2, read.dtype)))
        return _reading(pair[:1], read.source, read.offset)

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
        launch = _on(self._launch, {**self._on_copies, **scalars})
        return _counting(launch, {EXECUTION: executions.start, BATCH: len(executions)})


def _reading(into: np.ndarray[Any, Any], source: Slot[Any], offset: int) -> Command:
    return Copy(Slot(HostMemory(into, "")), source, into.nbytes, offset, 0)


def _reads_of(commands: Iterable[Command]) -> list[ReadScalar]:
    return [each for each in commands if isinstance(each, ReadScalar)]


def _computed_in(run: Run) -> list[Slot[bytes]]:
    return _outputs_of(command for _, command in run.scalar_commands)


def _outputs_of(commands: Iterable[Command]) -> list[Slot[bytes]]:
    return [output.slot for e in commands if isinstance(e, Evaluate) for output in e.outputs]


def _free_scalars(run: Run, critical_inputs: Collection[object]) -> list[Slot[bytes]]:
    return [slot for alike in run.scalars.values() for slot in alike if slot not in critical_inputs]


def _replacing(run: Run, by_handle: Mapping[int, Slot[Any]]) -> dict[Slot[Any], Slot[Any]]:
    return {slot: by_handle[handle] for slot, handle in run.handles.items() if handle in by_handle}


def _copying(kept: Sequence[_ShadowCopy], device: Device) -> list[Command]:
    return [check_kernels.copying(each.slot, each.part, device) for each in kept]


def _on(command: _Command, slots: Slots) -> _Command:
    """Return a command with some of its slots replaced."""
    return command.with_slots(lambda slot: slots.get(slot, slot))


def _counting(launch: _Command, counters: Mapping[arguments.Counter, int]) -> _Command:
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


def _later(command: Command, executions: int) -> Command:
    """Return a command with each Series advanced by that many executions."""
    if not (executions and isinstance(command, Launch) and any(command.series())):
        return command
    given = (
        attrs.evolve(each, values=each.values[executions:])
        if isinstance(each, arguments.SeriesValues)
        else each
        for each in command.arguments
    )
    return attrs.evolve(command, arguments=tuple(given))
