"""The commands of one fragment, and the operations that hand them to the driver.

They are all for one in-order queue, so the host's last wait among them implies the earlier ones.
Only that wait is kept, and it comes after all the commands have been enqueued.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from cmdbuf.ir.graph import Node
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.ir import Const, Effect, Expr, Opcode, Operand, Var, method_call
from cmdbuf.jit.runtime.ordering import OwnEvents
from cmdbuf.jit.runtime.segment import Segment, recorder_for
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.slots import Slots
from cmdbuf.opencl.queues import Queue
from cmdbuf.record.recorder import Recorder
from cmdbuf.replay.player import BACKLOG


class HostTransfer(NamedTuple):
    """A read or an upload. PyOpenCL enqueues it, since its event has to keep the host's array."""

    operands: tuple[Operand, ...]  # the function, the queue, the buffer, the array and the offset
    slot: Slot[Any]  # of the buffer
    is_read: bool
    blocks: bool  # in a replay too
    fill: Node | None  # which does the same, and can merge
    line: SourceLine | None


class Setting(NamedTuple):
    """The calls that set a kernel's arguments, for a launch of that very kernel."""

    calls: list[Expr]


Item = Node | HostTransfer | Setting
MakeSegment = Callable[[Recorder, list[Slot[Any]], list[Slot[Any]]], Segment]


class Recording(NamedTuple):
    """A fragment's commands as they were traced, for a loop that joins them to other fragments'."""

    queue: Queue
    items: list[Item]
    slots: Slots
    values: dict[Slot[Any], Any]  # of the slots. A segment binds its temporaries to blocks


class CommandList:
    """Collects a fragment's commands, and cuts them into segments where it has to."""

    def __init__(self, recorder: TraceRecorder, queue: Queue, awaited: list[Operand]) -> None:
        """The first command waits for the `awaited` lists of events."""
        self._recorder, self.queue, self.awaited = recorder, queue, awaited
        self.items: list[Item] = []
        self.positions: dict[Var, int] = {}  # of each event's command
        self.named: set[Var] = set()  # the events that the program has had in its variables
        self.borrows_kernel = False  # whether a launch is of the program's own kernel
        self._waited = -1  # the position of the last command that the host waits for
        self._finished = -1  # the same, by `queue.finish()`
        self._wait: Expr | None = None
        self._wait_line: SourceLine | None = None
        self._transfers: list[Var] = []  # their events, which would wait if they were dropped

    def add(self, item: Item, event: Var) -> None:
        self.positions[event] = len(self.items)
        self.items.append(item)

    def wait_for(self, event: Var) -> None:
        if (at := self.positions[event]) > self._waited:
            item = self.items[at]
            self._waited = at
            self._wait_line = item.line if isinstance(item, HostTransfer) else self._recorder.line

    def finish(self) -> None:
        self._waited = self._finished = len(self.items) - 1
        self._wait_line = self._recorder.line

    def settle(self) -> list[range]:
        """Return the positions of each part that goes to the driver by one call.

        Call this once the recorder's `live` has only what the function can reach.
        """
        for event, at in self.positions.items():
            if (
                isinstance(item := self.items[at], HostTransfer)
                and event not in self._recorder.live
            ):
                self.wait_for(event)  # as PyOpenCL does when such an event is dropped
                self.items[at] = item.fill or item
        return list(self._parts())

    def _parts(self) -> Iterator[range]:
        start = 0
        for at, (item, following) in enumerate(
            zip(self.items, [*self.items[1:], None], strict=True)
        ):
            # A thread may take over the rest of a long submission, when the kernel has changed.
            is_full = self.borrows_kernel and at - start >= BACKLOG // 2
            if (
                type(item) is not Node
                or type(following) is not Node
                or at == self._waited
                or is_full
            ):
                yield range(start, at + 1)
                start = at + 1

    def slots_in(self, part: range) -> set[Slot[Any]]:
        nodes = (self.items[at] for at in part)
        return {slot for each in nodes if type(each) is Node for slot in each.command.slots()}

    def recording(self, slots: Slots) -> Recording:
        every = *slots.memory.values(), *slots.temporaries, *slots.scalars.values()
        return Recording(self.queue, self.items, slots, {each: each.value for each in every})

    def emit(self, parts: list[range], slots: Slots, make: MakeSegment) -> set[Var]:
        """Record the enqueues. Return the events for which a replay may give a later one."""
        shared, awaited = set[Var](), self.awaited
        for part in parts:
            events = {var: at for var, at in self.positions.items() if at in part}
            match self.items[part[0]]:
                case Setting(calls):
                    for each in calls:
                        self._recorder.emit(Effect.DEVICE, each)
                    continue
                case HostTransfer() as transfer:
                    self._emit_transfer(transfer, next(iter(events)), awaited)
                case _:
                    shared |= self._emit_segment(part, events, slots, awaited, make)
            awaited = []
        return shared

    def emit_wait(self) -> None:
        """Record the host's wait, if there is one."""
        if self._wait:
            self._recorder.emit(
                Effect.DEVICE, Opcode.WAIT(self._wait, *self._transfers), line=self._wait_line
            )

    def _needs_event(self, at: int) -> bool:
        """Choose the wait if it is for this command, and return whether it takes its event."""
        if at == self._finished == len(self.items) - 1:
            self._wait = method_call(Const(self.queue.cl), "finish")
            return False
        return at == self._waited

    def _emit_transfer(self, transfer: HostTransfer, event: Var, awaited: list[Operand]) -> None:
        at = self.positions[event]
        is_waited_for = self._needs_event(at)
        is_last_read = transfer.is_read and at == len(self.items) - 1
        blocks = transfer.blocks or (is_waited_for and is_last_read)
        wait_list = Opcode.LIST(*map(Opcode.STAR, awaited)) if awaited else Const(None)
        call = Opcode.TRANSFER(*transfer.operands, wait_list, Const(blocks))
        self._recorder.emit(Effect.DEVICE, call, event, line=transfer.line)
        self._transfers.append(event)
        if is_waited_for and not (blocks and transfer.is_read):
            self._wait = method_call(event, "wait")
        elif is_waited_for and event in self._recorder.live:  # so that it lets go of its array
            self._recorder.emit(Effect.DEVICE, method_call(event, "wait"))

    def _emit_segment(
        self, part: range, events: dict[Var, int], slots: Slots, awaited: list[Operand],
        make: MakeSegment,
    ) -> set[Var]:  # fmt: skip
        recorder, last = self._recorder, part[-1]
        segment, row = self._segment(part, slots, make)
        live = {var: at for var, at in events.items() if var in recorder.live}
        results = list(live)
        if self._needs_event(last):
            (event,) = (var for var, at in events.items() if at == last)
            results += [event] * (event not in live)
            self._wait = method_call(event, "wait")
        segment.has_event = bool(results)
        recorder.emit(Effect.DEVICE, Opcode.SUBMIT(Const(segment.submit), row, *awaited), *results)
        # A merged launch has other times than its last command.
        shared = {var for var, at in live.items() if at != last or self.queue.profiles}
        if not shared:
            return shared
        may_be_profiled = self.queue.profiles and not self.named.isdisjoint(live)
        positions = [at - part[0] for at in live.values()]
        segment.events = OwnEvents(positions, recorder.profile, may_be_profiled)
        recorder.emit(Effect.DEVICE, Opcode.OWN_EVENTS(Const(segment.events.taken), *live))
        return set() if may_be_profiled else shared

    def _segment(self, part: range, slots: Slots, make: MakeSegment) -> tuple[Segment, Expr]:
        """Return the segment of some commands, and the expression for its row."""
        nodes: Sequence[Any] = self.items[part.start : part.stop]
        used = self.slots_in(part)
        memory = {var: slot for var, slot in slots.memory.items() if slot in used}
        scalars = {var: slot for var, slot in slots.scalars.items() if slot in used}
        given = [*memory.values(), *scalars.values()]
        if len(part) < len(self.items):  # a slot belongs to one segment's row
            own = dict(zip(given, map(Slot.snapshot, given), strict=True))
            given, replace = list(own.values()), lambda slot: own.get(slot, slot)
            nodes = [attrs.evolve(each, command=each.command.with_slots(replace)) for each in nodes]
        (commands := recorder_for(self.queue)).store(nodes)
        segment = make(commands, given, [each for each in slots.temporaries if each in used])
        self._recorder.fragment.segments.append(segment)
        layout = "N" * len(memory) + "".join(f"{len(each.cell)}s" for each in scalars.values())
        pack = Const(struct.Struct(layout).pack)
        return segment, Opcode.CALL(pack, *map(Opcode.HANDLE, memory), *scalars)
