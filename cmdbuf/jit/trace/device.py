"""The device work of the fragment that is being traced. It runs now, and is recorded as well."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Error
from cmdbuf.ir.arguments import Argument, Missing
from cmdbuf.ir.command import Command
from cmdbuf.ir.graph import Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.ir.transfers import Fill
from cmdbuf.jit.ir import (
    Const,
    Effect,
    Expr,
    Op,
    Opcode,
    Operand,
    Var,
    method_call,
)
from cmdbuf.jit.policy import Policy
from cmdbuf.jit.runtime.allocation import Allocation
from cmdbuf.jit.runtime.memory import transfer_fits
from cmdbuf.jit.runtime.ordering import QueueOrder, WaitGuard, order_of
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.trace.arguments import Arguments, KernelArguments
from cmdbuf.jit.trace.commands import CommandList, HostTransfer, Item, Setting
from cmdbuf.jit.trace.evaluation import applied, evaluated
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.resume import logged, skipped_on_resume
from cmdbuf.jit.trace.slots import SlotTable, Unrecordable
from cmdbuf.jit.trace.values import AllEvents, Constant, Value, Variable, path_of
from cmdbuf.opencl import user_events
from cmdbuf.opencl.driver import BorrowedKernel
from cmdbuf.opencl.functions import function_of
from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.presets import handle_of, note_unseen_launches
from cmdbuf.opencl.queues import Queue, queue_of
from cmdbuf.record.arguments import convert
from cmdbuf.record.enqueues import launch_geometry

# Bytes. NVIDIA's driver is slower for so many unless it blocks, and a round trip is then little.
_LARGE_TRANSFER = 256 << 10


class DeviceWork:
    """Records the commands of each fragment, with their memory, their arguments and their waits."""

    memory_types: tuple[type, ...] = (cl.MemoryObjectHolder,)  # that its commands may be given
    is_replayed = True

    def __init__(
        self, recorder: TraceRecorder, optimize: bool | None = False, policy: Policy | None = None,
        *, is_step: bool = False,
    ) -> None:  # fmt: skip
        """A function that `is_step` is called by a loop driver, which puts signals off."""
        self.recorder, self.is_step = recorder, is_step
        self._make_segment = partial(Segment, optimize=optimize, policy=policy or Policy())
        self._begin()

    def _begin(self) -> None:
        self._commands: CommandList | None = None
        self._slots, self._arguments = SlotTable(self.recorder), KernelArguments(self.recorder)
        self._allocations: dict[Var, Allocation] = {}
        self._awaited_later: dict[Operand, str] = {}  # lists of events, each with its site
        self._noted: dict[Var, tuple[Variable, Variable]] = {}  # arrays' lists, and their new event
        self._copied: dict[Var, Var] = {}  # the list of which each variable is a copy

    @property
    def command_count(self) -> int:
        """The number of commands so far. A resumption does not count them."""
        return len(self._commands.items) if self._commands else 0

    @logged
    def queue(self) -> Queue | None:
        """Return the segment's queue, if it has a command."""
        return self._commands.queue if self._commands else None

    @logged
    def is_elsewhere(self, queue: Constant) -> bool:
        """Return whether the segment has commands for another queue."""
        return self._commands is not None and self._commands.queue.cl != queue.example

    # Events.

    @logged
    def is_own(self, event: Value) -> bool:
        """Return whether a value is the event of a command in the segment."""
        return self._has(event)

    def _has(self, event: Value) -> bool:
        commands = self._commands
        return (
            commands is not None and isinstance(event, Variable) and event.var in commands.positions
        )

    @skipped_on_resume
    def note_named(self, event: Value) -> None:
        """Note that the program has an event in a variable, so that it may read its profile."""
        if self._commands and isinstance(event, Variable):
            self._commands.named.add(event.var)

    @logged
    def note_event(self, events: Variable, event: Variable) -> None:
        """Have an event added to an array's list, once the segment is submitted."""
        self._noted.pop(events.var, None)
        self._noted[events.var] = events, event

    @logged
    def event_due_to(self, events: Variable) -> Variable | None:
        """Return the event that an array's list will get. Views of an array share one list."""
        if events.var in self._noted:
            return self._noted[events.var][1]
        noted = reversed(self._noted.values())
        return next((e for each, e in noted if self.recorder.guard(Opcode.IS(each, events))), None)

    @logged
    def copy_events(self, events: Variable) -> Variable:
        """Return a copy of a list, which a replay makes only if it is kept or looked into."""
        copy = self.recorder.variable(events.example[:], events.path)
        self._defer(copy, Effect.NEW_DATA, method_call(events.var, "copy"))
        self._copied[copy.var] = events.var
        return copy

    @logged
    def would_hold_up(self, waits: list[Value]) -> bool:
        """Return whether a command with these waits needs a segment that starts with it.

        A segment waits as a whole, but its earlier commands must not wait for another queue or for
        a user event. Where that has not been seen, a guard looks for it.
        """
        if self._commands is None:
            return False
        order, profile, sites = order_of(self._commands.queue), self.recorder.profile, {}
        for operand, events in self._lists_in(waits):
            site = f"the wait for {events.path} at {self.recorder.line}"
            if operand not in self._commands.awaited and operand not in self._awaited_later:
                if order.unordered(events.example if events.type is list else [events.example]):
                    profile.expect_change(site)
                if not profile.is_steady(site, None, 1):
                    return True
                sites[operand] = site
        self._awaited_later |= sites
        return False

    def _lists_in(self, waits: list[Value]) -> Iterator[tuple[Operand, Variable]]:
        """Yield an operand for a list of each wait's events, but for those of this segment."""
        for each in waits:
            if isinstance(each, AllEvents):
                yield self._copied.get(each.events.var, each.events.var), each.events
            elif isinstance(each, Variable) and not self._has(each):
                yield Opcode.LIST(self.recorder.use(each)), each

    # The host's waits.

    @logged
    def may_defer_waits(self) -> bool:
        """Return whether no user event is pending, and guard that.

        Only by one of those could another thread hold up a wait, make it fail, or count on it to
        order its own stores before the function's loads.
        """
        recorder, is_gated = self.recorder, Opcode.CALL(Const(user_events.is_any_pending))
        if (period := user_events.quiet_period()) is None:
            recorder.require(is_gated, "a user event is pending")
        elif period == recorder.quiet_period:
            recorder.require_first(Opcode.NOT(is_gated), "no user event is pending")
        return period is not None and period == recorder.quiet_period

    @skipped_on_resume
    def wait_for(self, *own: Any) -> None:
        """Wait for some of the segment's events now, and have a replay do so later."""
        assert self._commands is not None
        for event in own:
            event.example.wait()
            self._commands.wait_for(event.var)
        self.recorder.clock.count_none()

    @skipped_on_resume
    def wait_for_all(self) -> None:
        """Finish the queue now, and have a replay do so later."""
        assert self._commands is not None
        self._commands.queue.cl.finish()
        self._commands.finish()
        self.recorder.clock.count_none()

    # Memory.

    @logged
    def allocate(self, maker: Constant | Variable, *arguments: Constant) -> Variable:
        """Allocate a buffer. A replay does so only if it outlives the fragment.

        A `maker` that is a Variable is a pool, which the trace must not keep alive.
        """
        recorder, given = self.recorder, tuple(each.example for each in arguments)
        buffer = recorder.variable(maker.example(*given), "a new buffer")
        try:
            about = Memory(buffer.example)
        except cl.Error:  # Intel's driver disowns a context that the program has dropped
            recorder.abort("its queue's context has been released", is_permanent=True)
            return buffer
        self._allocations[buffer.var] = Allocation.of(buffer.example, given, maker.example)
        allocation = Const(self._allocations[buffer.var])
        self._defer(buffer, Effect.NEW_OBJECT, Opcode.ALLOCATE(allocation, recorder.lower(maker)))
        self._slots.fresh[buffer.var] = Slot(about.placeholder())
        if about.flags != cl.mem_flags.READ_WRITE:  # no scratch memory can take its place
            recorder.use(buffer)
        return buffer

    @logged
    def is_fresh(self, buffer: Value) -> bool:
        """Return whether this fragment has allocated a buffer, and has not released it."""
        is_new = isinstance(buffer, Variable) and buffer.var in self._slots.fresh
        return is_new and buffer.var not in self._slots.released  # type: ignore[union-attr]

    @logged
    def is_unshared(self, buffer: Value) -> bool:
        """Return whether a buffer is fresh, and no kernel of the program's is left with it."""
        return self.is_fresh(buffer) and not self._arguments.is_left(buffer.var)  # type: ignore[union-attr]

    @logged
    def release(self, fresh: Variable) -> None:
        fresh.example.release()
        self._slots.released.append(fresh.var)

    def _defer(self, result: Variable, effect: Effect, expr: Expr) -> None:
        self.recorder.deferred[result.var] = Op.of(
            effect, expr, result.var, line=self.recorder.line
        )

    # Commands.

    @logged
    def set_arguments(self, call: Expr, kernel: cl.Kernel, arguments: Arguments) -> None:
        """Make a call that sets some of a kernel's arguments."""
        evaluated(call)
        self._arguments.note_set(kernel, arguments)

    @logged
    def unset_indices(self, kernel: cl.Kernel) -> tuple[int, ...] | None:
        return self._arguments.unset_indices(kernel)

    @logged
    def launch(
        self, enqueue: Expr, queue: Constant, waits: list[Value], kernel: cl.Kernel,
        sizes: Constant, passed: Arguments | None, is_visible: bool, preset: Arguments | None,
    ) -> Variable | None:  # fmt: skip
        """Enqueue and record a launch, and return its event, or None if it cannot be recorded.

        With no arguments `passed`, it takes those that this fragment has set, and the `preset`
        ones. If some are still unknown, a replay launches this very kernel. A kernel that
        `is_visible` to the program is left with its arguments.
        """
        own = self._arguments.pending.get(kernel, {})
        arguments = (preset or {}) | own if passed is None else passed
        is_borrowed = passed is None and len(arguments) < kernel.num_args

        def command() -> Node:
            device = queue_of(queue.example).device
            function = function_of(kernel, device)
            geometry = launch_geometry(function, device, *sizes.example)
            if not geometry.items or not (is_borrowed or len(arguments) == function.argument_count):
                raise Unrecordable
            if is_borrowed:
                note_unseen_launches(kernel)
                unknown = (Missing.CLONED,) * function.argument_count
                return self._node(
                    Launch(
                        function, geometry, unknown, clone=BorrowedKernel(kernel, handle_of(kernel))
                    ),
                    queue,
                )
            converted: list[Argument] = [
                convert(function, (index, None, each.example), _no_slot)
                if isinstance(each, Constant)
                else self._slots.argument(each, queue)
                for index, each in sorted(arguments.items())
            ]
            return self._node(Launch(function, geometry, tuple(converted)), queue)

        done = self._add(command, enqueue, queue, waits, kernel if is_borrowed else None)
        if done and passed is not None:
            self._arguments.note_passed(kernel, passed, is_visible=is_visible)
        elif done:
            known = () if is_borrowed else own
            self._arguments.note_taken(kernel, set(range(kernel.num_args)).difference(known))
        return done

    @logged
    def transfer(
        self, enqueue: Expr, queue: Constant, waits: list[Value],
        command: Callable[..., Command], *operands: Constant | Variable,
    ) -> Variable | None:  # fmt: skip
        """Enqueue and record a copy or a fill, and return its event, or None if it cannot be.

        `command` is given a slot for each Variable, and the value of each Constant.
        """

        def converted(each: Constant | Variable) -> Any:
            given = (
                each.example if isinstance(each, Constant) else self._slots.argument(each, queue)
            )
            return given.slot if isinstance(given, Pointer) else given

        return self._add(
            lambda: self._node(command(*map(converted, operands)), queue), enqueue, queue, waits
        )

    @logged
    def host_transfer(
        self, enqueue: Expr, queue: Constant, waits: list[Value], operands: tuple[Any, ...],
        *, is_read: bool, is_blocking: bool, pattern: Constant | Variable | None,
    ) -> Variable | None:  # fmt: skip
        """Enqueue and record a read or an upload, and return its event, or None if it cannot be.

        `operands` are as in HostTransfer. An upload may become a fill with its bytes as `pattern`.
        """
        recorder, (_, _, memory, host, offset) = self.recorder, operands

        def transfer() -> HostTransfer:
            place = self._slots.argument(memory, queue)
            assert isinstance(place, Pointer)
            fits = applied(
                transfer_fits, host, offset, *map(Constant, (memory.example.size, is_read))
            )
            if not evaluated(fits):
                raise Unrecordable
            fill = None
            if pattern and isinstance(offset, Constant):
                given = (
                    pattern.example
                    if isinstance(pattern, Constant)
                    else self._slots.argument(pattern, queue)
                )
                with suppress(Error):
                    command = Fill(place.slot, given, offset.example, len(pattern.example))  # type: ignore[arg-type]
                    fill = self._node(command, queue)
            if not (fill and isinstance(host, Constant)):
                recorder.require(fits, f"`{path_of(host)}` fits `{memory.path}`")
            blocks = is_blocking and memoryview(host.example).nbytes >= _LARGE_TRANSFER
            return HostTransfer(
                tuple(map(recorder.lower, operands)),
                place.slot,
                is_read,
                blocks,
                fill,
                recorder.line,
            )

        return self._add(transfer, enqueue, queue, waits)

    def _node(self, command: Command, queue: Constant) -> Node:
        command.check(queue_of(queue.example).device)
        return Node(command, line=self.recorder.line)

    def _add(
        self, make: Callable[[], Item], enqueue: Expr, queue: Constant, waits: list[Value],
        borrowed: cl.Kernel | None = None,
    ) -> Variable | None:  # fmt: skip
        recorder = self.recorder
        try:
            on = queue_of(queue.example)
            if not on.in_order:
                raise Unrecordable
            item = make()
        except Exception:  # so it becomes a residual call, and PyOpenCL has the last word
            return None
        recorder.clock.count_operation()
        event = recorder.variable(evaluated(enqueue), "an event")
        recorder.clock.count_none()
        if self._commands is None:
            awaited = dict.fromkeys(operand for operand, _ in self._lists_in(waits))
            self._commands = CommandList(recorder, on, list(awaited))
        if borrowed:
            self._commands.borrows_kernel = True
            if calls := self._arguments.setting_now(borrowed):
                self._commands.items.append(Setting(calls))
        self._commands.add(item, event.var)
        return event

    # The end of a fragment.

    @logged
    def submit(self) -> tuple[Var, ...]:
        """End the guarded part of the fragment, and record the submission of its commands.

        Returns the events for which a replay may give another, that of their segment's end.
        """
        recorder, commands, shared = self.recorder, self._commands, set[Var]()
        self._guard_waits()
        self._slots.close()
        self._arguments.pending.clear()
        recorder.forget()
        for each in filter(None, map(recorder.live.get, [*self._slots.fresh, *self._copied])):
            recorder.use(each)
        if commands:
            parts = commands.settle()
            slots = self._slots.settled(map(commands.slots_in, parts))
        recorder.commit()
        if commands:
            for var in self._allocations.keys() & self._slots.used:
                self._allocations[var].note_first_use(commands.queue)
            recorder.fragment.recording = commands.recording(slots)
            shared = commands.emit(parts, slots, self._make_segment)
            self._emit_notes(order_of(commands.queue))
        self._arguments.emit()
        if commands:
            commands.emit_wait()
        for buffer in self._slots.released:
            if buffer not in recorder.deferred:
                recorder.emit(Effect.ANY, method_call(buffer, "release"))
        self._begin()
        return tuple(shared)

    def _guard_waits(self) -> None:
        """Guard that the queue already orders all that the later commands wait for."""
        recorder = self.recorder
        if self._commands and self._awaited_later:
            guard = WaitGuard(self._commands.queue, self._awaited_later.values(), recorder.profile)
            condition = Opcode.CALL(Const(guard.passes), *self._awaited_later)
            recorder.require(condition, "only its first command waits for another queue")

    def _emit_notes(self, order: QueueOrder) -> None:
        """Give the arrays' lists their new events."""
        for events, event in self._noted.values():
            note = Opcode.NOTE_EVENT(Const(order.note), event.var, events.var)
            self.recorder.emit(Effect.DEVICE, note)
            order.note(event.example, events.example)


def _no_slot(memory: Any) -> Slot[Any]:
    raise Unrecordable
