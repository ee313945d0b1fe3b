"""The check of a merge: a proof cannot cover the driver's compiler.

It is a graph that stands for the first executions. The recorded commands give the real results.
Each merged launch runs beside them on copies of its buffers, and a kernel compares the bits. So
nothing is ever run on data that the program would not have run it on.
"""

import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import attrs
import numpy as np
import pyopencl as cl

from cmdbuf.ir import arguments
from cmdbuf.ir.command import Command, EndRepeat, Repeat
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.ir.transfers import Copy, Fill
from cmdbuf.kernels import Unproved
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold
from cmdbuf.opencl.memory import HostMemory, Memory
from cmdbuf.optimize.merged import built, outcome_of, with_own_state
from cmdbuf.optimize.optimizer import Optimized
from cmdbuf.optimize.runs import Run

_Copies = dict[Slot[Memory], Slot[Memory]]

_SAME, _DIFFERENT = 1, 2  # the result stays 0 if the check is skipped behind a failed event
EXECUTION, BATCH = arguments.Counter.EXECUTION, arguments.Counter.BATCH
_TIMED_PASSES = 64
_SHARE_OF_MEMORY = 4  # the copies may take a quarter of the device's
_COPIED_WHOLE = 2**20  # bytes; of a larger buffer, only the part that the run is known to touch
_COPY_FROM_SVM = """
kernel void copy(global uchar *to, global const uchar *from) {
    to[get_global_id(0)] = from[get_global_id(0)];
}
"""
_COMPARISON = """
kernel void compare(global const uchar *a, global const uchar *b, ulong start, ulong stop,
                    global int *verdict) {
    ulong at = start + 256 * (ulong)get_global_id(0), end = min(at + 256, stop);
    int differs = 0;
    for (; at + 16 <= end; at += 16) differs |= any(vload16(0, a + at) != vload16(0, b + at));
    for (; at < end; at++) differs |= a[at] != b[at];
    if (differs) atomic_max(verdict, 2);
}
"""


class Verdict:
    def __init__(self, executions: int, device: Device) -> None:
        self.executions = executions
        self.end: cl.Event | None = None  # once it has been enqueued
        self._result = np.zeros(1, np.int32)
        self._flag = _buffer(4, device)

    def has_ended(self) -> bool:
        return self.end is not None and self.end.command_execution_status <= 0

    def has_passed(self) -> bool:
        return bool(self._result[0]) and not self.found_difference()

    def found_difference(self) -> bool:
        return bool(self._result[0] == _DIFFERENT)

    def _opening(self) -> Command:
        return Fill(self._flag, struct.pack("i", _SAME), 0, 4)

    def _closing(self) -> Command:
        return Copy(Slot(HostMemory(self._result, "")), self._flag, 4, 0, 0)

    def _comparing(
        self, real: Slot[Memory], copy: Slot[Memory], start: int, stop: int, device: Device
    ) -> Iterator[Command]:
        if (
            type(real.value) is Memory and real.value.flags & cl.mem_flags.WRITE_ONLY
        ):  # no kernel may read it
            hidden, real = real, _buffer(real.value.size, device)
            yield Copy(real, hidden, stop - start, start, start)
        ends = struct.pack("Q", start), struct.pack("Q", stop)
        operands = Pointer(real), Pointer(copy), *ends, Pointer(self._flag)
        compare = built(_COMPARISON, "compare", (), device)
        yield Launch(compare, Geometry(((stop - start) // 256 + 1,)), operands)


class Trial(NamedTuple):
    """What it takes to time a run on the data of its check. All of it is on copies."""

    run: Run
    execution: int
    passes: int
    restoring: list[Command]
    merged: list[Command]
    plain: list[Command]


class Check(Verdict):
    def __init__(
        self,
        recorded: Graph,
        optimized: Optimized,
        devices: Sequence[Device],
        executions: range,
    ) -> None:
        """More than one execution only if all of the graph is one run. Raises if out of room."""
        super().__init__(len(executions), devices[0])
        self.graph = Graph([], optimized.graph.in_order)
        self.origins: list[int] = []  # as in Optimized
        self.positions: list[int] = []  # for each optimized node, ours that ends it
        self.trials: list[Trial] = []
        self._recorded, self._devices, self._execution = recorded, devices, executions.start
        self._is_peeled = False  # within a body whose first passes have been checked already
        self._copies = _allocated(optimized.merged, devices)
        self._add(self._opening(), 0)
        for number, origin in enumerate(optimized.origins):
            self._add_node(optimized, number, origin)
        self._add(self._closing(), 0)

    def _add(self, command: Command, origin: int) -> int:
        """One after another, so that nothing else changes a buffer while it is compared."""
        nodes, like = self.graph.nodes, self._recorded.nodes[origin]
        waits = (len(nodes) - 1,) if nodes else ()
        nodes.append(Node(command, like.queue, waits, like.label, like.line))
        self.origins.append(origin)
        return len(nodes) - 1

    def _add_node(self, optimized: Optimized, number: int, origin: int) -> None:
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
        run, launch = optimized.merged[number], optimized.graph.nodes[number].command
        assert isinstance(launch, Launch)
        origin, copies = run.indices[0], self._copies[number]
        spans = _spans(run)
        for slot, (start, stop) in spans.items():
            self._add(_copying(copies[slot], slot, start, stop, self._devices[run.queue]), origin)
        has_images = any(task.routine.takes_images for task in run.tasks)  # which have no copies
        if passes and run.is_doubtful and self._surely_runs(origin) and not has_images:
            self._add_trial(run, launch, min(passes, _TIMED_PASSES), copies)
        for execution in range(passes):
            self._add_plain(run, execution)
        merged = self._add(_on_copies(launch, copies, {BATCH: passes}), origin)
        for slot, span in spans.items():
            if slot not in run.temporaries:  # which may never reach memory
                for command in self._comparing(slot, copies[slot], *span, self._devices[run.queue]):
                    self._add(command, origin)
        return merged

    def _surely_runs(self, index: int) -> bool:
        nodes = self._recorded.nodes
        around = (
            nodes[start].command for start, end in self._recorded.bodies() if start < index < end
        )
        return all(isinstance(e, Repeat) and isinstance(e.count, int) and e.count for e in around)

    def _add_trial(self, run: Run, launch: Launch, passes: int, copies: _Copies) -> None:
        restoring: list[Command] = []
        for slot, (start, stop) in _spans(run).items():
            kept = _buffer(slot.value.size, self._devices[run.queue])
            self._add(_copying(kept, slot, start, stop, self._devices[run.queue]), run.indices[0])
            restoring.append(Copy(copies[slot], kept, stop - start, start, start))
        by_handle = {run.handles[slot]: copy for slot, copy in copies.items()}
        frozen = {
            s: by_handle[run.handles[s]] if s in run.handles else s.snapshot() for s in run.slots
        }
        once = [
            self._recorded.nodes[i].command.with_slots(lambda s: frozen.get(s, s))
            for i in run.indices
        ]
        plain = [_later(each, execution) for execution in range(passes) for each in once]
        merged = _on_copies(
            with_own_state(launch, self._devices[run.queue]), frozen, {BATCH: passes}
        )
        self.trials.append(Trial(run, self._execution, passes, restoring, [merged], plain))


class FedCheck(Verdict):
    """Of a fed launch, against executions that are fed one by one between `before` and `after`."""

    def __init__(self, run: Run, slots: Sequence[Slot[Memory]], device: Device) -> None:
        super().__init__(0, device)
        _require_room(sum(slot.value.size for slot in slots), [device])
        self._copies = {slot: _buffer(slot.value.size, device) for slot in slots}
        self._outcome, self._expected = np.zeros(2, np.uint32), [0, 0]
        self.before, self.after = [self._opening()], list[Command]()
        for slot, copy in self._copies.items():
            self.before.append(_copying(copy, slot, 0, slot.value.size, device))
            if slot not in run.temporaries:
                self.after += self._comparing(slot, copy, 0, slot.value.size, device)

    def follow(self, launch: Launch, executions: range, has_stopped: bool | None) -> None:
        """Told what those did. `has_stopped` is None if there is no flag."""
        self.executions = passes = len(executions)
        merged = _on_copies(launch, self._copies, {EXECUTION: executions.start, BATCH: passes})
        self.after = [merged, *self.after]
        if has_stopped is not None:
            self._expected = [passes, has_stopped]
            self.after.append(outcome_of(launch, self._outcome))
        self.after.append(self._closing())

    def found_difference(self) -> bool:
        has_strayed = self._result[0] and self._outcome.tolist() != self._expected
        return super().found_difference() or bool(has_strayed)


def _copying(to: Slot[Memory], given: Slot[Any], start: int, stop: int, device: Device) -> Command:
    if type(given.value) is Memory:
        return Copy(to, given, stop - start, start, start)
    copy = built(_COPY_FROM_SVM, "copy", (), device)
    return Launch(copy, Geometry((stop - start,), None, (start,)), (Pointer(to), Pointer(given)))


def _on_copies(
    launch: Launch, copies: Mapping[Slot[Any], Slot[Any]], counters: Mapping[arguments.Counter, int]
) -> Launch:
    given = (
        struct.pack("Q", counters[each])
        if type(each) is arguments.Counter and each in counters
        else each
        for each in launch.arguments
    )
    return attrs.evolve(launch, arguments=tuple(given)).with_slots(lambda s: copies.get(s, s))


def _later(command: Command, executions: int) -> Command:
    """As it is that many executions on."""
    if not (executions and isinstance(command, Launch) and any(command.series())):
        return command
    given = (
        attrs.evolve(each, values=each.values[executions:])
        if isinstance(each, arguments.SeriesValues)
        else each
        for each in command.arguments
    )
    return attrs.evolve(command, arguments=tuple(given))


def _spans(run: Run) -> dict[Slot[Memory], tuple[int, int]]:
    """What to copy and compare of each buffer. The run knows them by the handles of its proof."""
    spans = {}
    for handle, pointer in run.buffers.items():
        if pointer and (uses := [use for use in run.uses() if use.handle == handle]):
            whole = uses[0].extent
            parts = [whole] if whole.stop - whole.start <= _COPIED_WHOLE else [u[0] for u in uses]
            start, stop = min(each.start for each in parts), max(each.stop for each in parts)
            spans[pointer.slot] = start - whole.start, stop - whole.start
    return spans


def _allocated(runs: Mapping[int, Run], devices: Sequence[Device]) -> dict[int, _Copies]:
    """For each run, a copy for each of its buffers. The runs take turns, so they share them."""
    keys: dict[int, dict[Slot[Memory], tuple[int, int]]] = {}
    for number, run in runs.items():
        seen, keys[number] = Counter[int](), {}
        for slot in (each.slot for each in run.buffers.values() if each):
            keys[number][slot] = slot.value.size, seen[slot.value.size]
            seen[slot.value.size] += 1
    distinct = {key for of_run in keys.values() for key in of_run.values()}
    timed = (size for n, run in runs.items() if run.is_doubtful for size, _ in keys[n].values())
    _require_room(sum(size for size, _ in distinct) + sum(timed), devices)
    pool = {key: _buffer(key[0], devices[0]) for key in distinct}
    return {n: {slot: pool[key] for slot, key in each.items()} for n, each in keys.items()}


def _require_room(needed: int, devices: Sequence[Device]) -> None:
    if needed * _SHARE_OF_MEMORY > min(device.cl.global_mem_size for device in devices):
        raise Unproved(f"the device has no room for the {needed:,} bytes that checking it takes")


def _buffer(size: int, device: Device) -> Slot[Any]:
    memory = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size)
    cl.enqueue_copy(device.side_queue, memory, bytes(1))  # drivers allocate at the first use
    return Slot(hold(memory, device))
