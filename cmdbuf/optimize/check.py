"""The check of a merge: a proof cannot cover the driver's compiler.

It is a graph that stands for the first executions. The recorded commands give the real results.
Each merged launch runs beside them on copies of its buffers, and a kernel compares the bits. So
nothing is ever run on data that the program would not have run it on.
"""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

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
from cmdbuf.optimize.merged import built
from cmdbuf.optimize.optimizer import Optimized
from cmdbuf.optimize.runs import Run

_Copies = dict[Slot[Memory], Slot[Memory]]

_SAME, _DIFFERENT = 1, 2  # the result stays 0 if the check is skipped behind a failed event
_SHARE_OF_MEMORY = 4  # the copies may take a quarter of the device's
_COPIED_WHOLE = 2**20  # bytes; of a larger buffer, only the part that the run is known to touch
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


class Check:
    def __init__(
        self, recorded: Graph, optimized: Optimized, devices: Sequence[Device], executions: int
    ) -> None:
        """More than one execution only if all of the graph is one run. Raises if out of room."""
        self.executions = executions
        self.graph = Graph([], optimized.graph.in_order)
        self.origins: list[int] = []  # as in Optimized
        self.positions: list[int] = []  # for each optimized node, ours that ends it
        self.end: cl.Event | None = None  # once it has been enqueued
        self._recorded, self._devices = recorded, devices
        self._is_peeled = False  # within a body whose first passes have been checked already
        self._result = np.zeros(1, np.int32)
        self._copies = _allocated(optimized.merged, devices)
        self._flag = _buffer(4, devices[0])
        self._add(Fill(self._flag, struct.pack("i", _SAME), 0, 4), 0)
        for number, origin in enumerate(optimized.origins):
            self._add_node(optimized, number, origin)
        self._add(Copy(Slot(HostMemory(self._result, "")), self._flag, 4, 0, 0), 0)

    def has_ended(self) -> bool:
        return self.end is not None and self.end.command_execution_status <= 0

    def has_passed(self) -> bool:
        return bool(self._result[0] == _SAME)

    def found_difference(self) -> bool:
        return bool(self._result[0] == _DIFFERENT)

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
            self._add(Copy(copies[slot], slot, stop - start, start, start), origin)
        for execution in range(passes):
            self._add_plain(run, execution)
        batch = struct.pack("Q", passes)
        given = (batch if each is arguments.Counter.BATCH else each for each in launch.arguments)
        launch = attrs.evolve(launch, arguments=tuple(given))
        merged = self._add(launch.with_slots(lambda slot: copies.get(slot, slot)), origin)
        compare = built(_COMPARISON, "compare", (), self._devices[run.queue])
        for slot, (start, stop) in spans.items():
            real = slot
            if slot.value.flags & cl.mem_flags.WRITE_ONLY:  # no kernel may read it
                real = _buffer(slot.value.size, self._devices[run.queue])
                self._add(Copy(real, slot, stop - start, start, start), origin)
            ends = struct.pack("Q", start), struct.pack("Q", stop)
            operands = Pointer(real), Pointer(copies[slot]), *ends, Pointer(self._flag)
            self._add(Launch(compare, Geometry(((stop - start) // 256 + 1,)), operands), origin)
        return merged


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
    needed = sum(size for size, _ in distinct)
    if needed * _SHARE_OF_MEMORY > min(device.cl.global_mem_size for device in devices):
        raise Unproved(f"the device has no room for the {needed:,} bytes that checking it takes")
    pool = {key: _buffer(key[0], devices[0]) for key in distinct}
    return {n: {slot: pool[key] for slot, key in each.items()} for n, each in keys.items()}


def _buffer(size: int, device: Device) -> Slot[Any]:
    memory = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size)
    cl.enqueue_copy(device.side_queue, memory, bytes(1))  # drivers allocate at the first use
    return Slot(hold(memory, device))
