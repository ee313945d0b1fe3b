"""The device work of the fragment that is being traced. It runs now, and is recorded as well."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import pyopencl as cl

from cmdbuf.ir.arguments import Argument
from cmdbuf.ir.command import Command
from cmdbuf.ir.graph import Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.jit.ir import Const, Effect, Expr, Op, Opcode, Operand, Var, infix, method_call
from cmdbuf.jit.profile import SIZE_LIMIT
from cmdbuf.jit.runtime.memory import Allocation, signature_of
from cmdbuf.jit.runtime.ordering import OwnEvents, WaitGuard, order_of
from cmdbuf.jit.runtime.segment import Segment, recorder_for
from cmdbuf.jit.trace.evaluation import evaluated
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.resume import logged, skipped_on_resume
from cmdbuf.jit.trace.values import AllEvents, Constant, Value, Variable
from cmdbuf.opencl.functions import function_of
from cmdbuf.opencl.invokers import bulk_setter
from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.queues import Queue, queue_of
from cmdbuf.record.arguments import convert
from cmdbuf.record.enqueues import launch_geometry
from cmdbuf.record.recorder import Recorder

Arguments = dict[int, Constant | Variable]


class DeviceWork:
    """Builds the segment of each fragment, and the operations that submit it."""

    memory_types: tuple[type, ...] = (cl.MemoryObjectHolder,)  # that its commands may be given

    def __init__(self, recorder: TraceRecorder, optimize: bool | None) -> None:
        self.recorder, self._optimize = recorder, optimize
        self._begin()

    def _begin(self) -> None:
        self._commands: Recorder | None = None
        self._has_store = False  # whether the fragment has deferred one so far
        self._events: dict[Var, int] = {}  # the position of each one's command
        self._fresh: dict[Var, Slot[Any]] = {}  # buffers that this fragment allocates
        self._given: dict[Var, Slot[Any]] = {}  # the others
        self._by_handle: dict[int, Variable] = {}  # the first of those with each handle
        self._by_space: dict[int, Variable] = {}
        self._used: set[Var] = set()  # of both
        self._scalars: dict[Var, Slot[bytes]] = {}
        self._awaited: dict[Operand, None] = {}  # the first command's lists of events
        self._awaited_later: dict[Operand, str] = {}  # the others', each with its site
        self._noted: dict[Var, tuple[Variable, Variable]] = {}  # arrays' lists, and their new event
        self._copied: dict[Var, Var] = {}  # the list of which each variable is a copy
        self._set: dict[cl.Kernel, Arguments] = {}  # for a launch that passes none
        self._left_set: dict[cl.Kernel, dict[int, Var | Const]] = {}
        self._released: list[Var] = []

    @property
    def has_work(self) -> bool:
        return self._commands is not None

    @skipped_on_resume
    def note_store(self) -> None:
        """Note that the program has stored something, ahead of any further command."""
        self._has_store = True

    @logged
    def queue(self) -> Queue | None:
        """Return the segment's queue, if it has a command."""
        return self._commands.queues[0] if self._commands else None

    @logged
    def is_elsewhere(self, queue: Constant) -> bool:
        """Return whether the segment has commands for another queue."""
        return self._commands is not None and self._commands.queues[0].cl != queue.example

    # Events.

    @logged
    def is_own(self, event: Value) -> bool:
        """Return whether a value is the event of a command in the segment."""
        return isinstance(event, Variable) and event.var in self._events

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
        order, profile, sites = order_of(self._commands.queues[0]), self.recorder.profile, {}
        for operand, events in self._lists_in(waits):
            site = f"the wait for {events.path} at {self.recorder.line}"
            if operand not in self._awaited and operand not in self._awaited_later:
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
            elif isinstance(each, Variable) and each.var not in self._events:
                yield Opcode.LIST(self.recorder.use(each)), each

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
        allocation = Const(Allocation.of(buffer.example, given, maker.example))
        self._defer(buffer, Effect.NEW_OBJECT, Opcode.ALLOCATE(allocation, recorder.lower(maker)))
        self._fresh[buffer.var] = Slot(about.placeholder())
        if about.flags != cl.mem_flags.READ_WRITE:  # no scratch memory can take its place
            recorder.use(buffer)
        return buffer

    @logged
    def is_fresh(self, buffer: Value) -> bool:
        """Return whether this fragment has allocated a buffer, and has not released it."""
        is_new = isinstance(buffer, Variable) and buffer.var in self._fresh
        return is_new and buffer.var not in self._released  # type: ignore[union-attr]

    @logged
    def release(self, fresh: Variable) -> None:
        fresh.example.release()
        self._released.append(fresh.var)

    def _defer(self, result: Variable, effect: Effect, expr: Expr) -> None:
        self.recorder.deferred[result.var] = Op.of(
            effect, expr, result.var, line=self.recorder.line
        )

    def _argument(self, given: Variable) -> Argument:
        if given.type is bytes:
            return self._scalars.setdefault(given.var, Slot(given.example))
        if given.var in self._released:
            raise _Unrecordable
        self._used.add(given.var)
        if given.var not in self._fresh and given.var not in self._given:
            self._given[given.var] = self._guarded_slot(given)
        return Pointer(self._fresh.get(given.var) or self._given[given.var])

    def _guarded_slot(self, memory: Variable) -> Slot[Any]:
        """Return a slot for any memory with the same traits, which overlaps others as this does."""
        recorder, (traits, handle, space) = self.recorder, signature_of(memory.example)
        if not recorder.profile.is_steady(f"{memory.path} at {recorder.line}", traits, SIZE_LIMIT):
            raise _Unrecordable
        recorder.emit(Effect.READ, Opcode.DESCRIBE(memory))
        meaning = f"`{memory.path}` has {memory.example.size:,} bytes, and the same flags"
        recorder.require(infix(Opcode.TRAITS(memory), "==", Const(traits)), meaning)
        for part, first in (
            (Opcode.HANDLE, self._by_handle.setdefault(handle, memory := memory.twin())),
            (Opcode.SPACE, self._by_space.setdefault(space, memory)),
        ):
            if first is not memory:
                meaning = f"`{memory.path}` shares memory with `{first.path}`"
                recorder.require(infix(part(memory), "==", part(first)), meaning)
            if first is not memory and part is Opcode.HANDLE:
                return self._given[first.var]
        overlapped = self._given.get(first.var)
        return Slot(Memory(memory.example).placeholder(overlapped.value if overlapped else None))

    # Commands.

    @logged
    def set_arguments(self, call: Expr, kernel: cl.Kernel, arguments: Arguments) -> None:
        """Make a call that sets some of a kernel's arguments."""
        evaluated(call)
        self._set.setdefault(kernel, {}).update(arguments)
        self._leave_set(kernel, arguments)

    def _leave_set(self, kernel: cl.Kernel, arguments: Arguments) -> None:
        """Note arguments as operands of the IR, which keep no buffer alive."""
        self._left_set.setdefault(kernel, {}).update(
            (index, each.var if isinstance(each, Variable) else Const(each.example))
            for index, each in arguments.items()
        )

    @logged
    def launch(
        self, enqueue: Expr, queue: Constant, waits: list[Value], kernel: cl.Kernel,
        sizes: Constant, passed: Arguments | None, is_visible: bool,
    ) -> Variable | None:  # fmt: skip
        """Enqueue and record a launch, and return its event, or None if it cannot be recorded.

        With no arguments `passed`, it takes those that this fragment has set. A kernel that
        `is_visible` to the program is left with its arguments.
        """
        arguments = self._set.get(kernel, {}) if passed is None else passed

        def command() -> Launch:
            device = queue_of(queue.example).device
            function = function_of(kernel, device)
            geometry = launch_geometry(function, device, *sizes.example)
            if not geometry.items or len(arguments) != function.argument_count:
                raise _Unrecordable
            converted: list[Argument] = [
                convert(function, (index, None, each.example), _no_slot)
                if isinstance(each, Constant)
                else self._argument(each)
                for index, each in sorted(arguments.items())
            ]
            return Launch(function, geometry, tuple(converted))

        done = self._add(command, enqueue, queue, waits)
        if done and passed is not None:
            self._set.pop(kernel, None)
            if is_visible or kernel in self._left_set:
                self._leave_set(kernel, passed)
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
            given = each.example if isinstance(each, Constant) else self._argument(each)
            return given.slot if isinstance(given, Pointer) else given

        return self._add(lambda: command(*map(converted, operands)), enqueue, queue, waits)

    def _add(
        self, make: Callable[[], Command], enqueue: Expr, queue: Constant, waits: list[Value]
    ) -> Variable | None:
        recorder = self.recorder
        try:
            on = queue_of(queue.example)
            if not on.in_order:
                raise _Unrecordable
            (command := make()).check(on.device)
        except Exception:  # so it becomes a residual call, and PyOpenCL has the last word
            return None
        event = recorder.variable(evaluated(enqueue), "an event")
        if self._commands is None:
            self._commands = recorder_for(on)
            self._awaited = dict.fromkeys(operand for operand, _ in self._lists_in(waits))
        recorder.block.is_reordered |= self._has_store
        self._events[event.var] = len(self._events)
        self._commands.store([Node(command, line=recorder.line)])
        return event

    # The end of a fragment.

    @logged
    def submit(self) -> tuple[Var, ...]:
        """End the guarded part of the fragment, and record the submission of its commands.

        Returns the events for which a replay may give another, that of the segment's end.
        """
        recorder, shared = self.recorder, tuple[Var, ...]()
        self._guard_segment()
        given = {each.var: self._given[each.var] for each in self._by_handle.values()}
        self._by_handle, self._by_space, self._set = {}, {}, {}
        recorder.forget()
        for each in filter(None, map(recorder.live.get, [*self._fresh, *self._copied])):
            recorder.use(each)
        recorder.commit()
        if self._commands:
            shared = self._emit_submission(self._commands, given)
        for kernel, arguments in self._left_set.items():
            self._emit_arguments(kernel, arguments)
        for buffer in self._released:
            if buffer not in recorder.deferred:
                recorder.emit(Effect.ANY, method_call(buffer, "release"))
        self._begin()
        return shared

    def _guard_segment(self) -> None:
        """Add the guards that are about all the segment's waits and buffers together."""
        recorder = self.recorder
        if self._commands and self._awaited_later:
            guard = WaitGuard(
                self._commands.queues[0], self._awaited_later.values(), recorder.profile
            )
            condition = Opcode.CALL(Const(guard.passes), *self._awaited_later)
            recorder.require(condition, "only its first command waits for another queue")
        for part, firsts in (Opcode.HANDLE, self._by_handle), (Opcode.SPACE, self._by_space):
            if len(firsts) > 1 and (part is Opcode.SPACE or len(firsts) > len(self._by_space)):
                distinct = Opcode.LEN(Opcode.SET(*map(part, firsts.values())))
                condition = infix(distinct, "==", Const(len(firsts)))
                recorder.require(condition, "no more buffers share memory")

    def _emit_submission(self, commands: Recorder, given: dict[Var, Slot[Any]]) -> tuple[Var, ...]:
        recorder, fresh = self.recorder, self._fresh.items()
        memory = given | {var: slot for var, slot in fresh if var not in recorder.deferred}
        temporaries = [slot for var, slot in fresh if var in recorder.deferred]
        slots = [*memory.values(), *self._scalars.values()]
        segment = recorder.fragment.segment = Segment(commands, slots, temporaries, self._optimize)
        events = {var: at for var, at in self._events.items() if var in recorder.live}
        own = (var for var, at in events.items() if at == len(self._events) - 1)
        shared = events.keys() - (() if segment.queue.profiles else set(own))
        segment.has_event = bool(events)
        layout = "N" * len(memory) + "".join(f"{len(e.cell)}s" for e in self._scalars.values())
        pack = Const(struct.Struct(layout).pack)
        row = Opcode.CALL(pack, *map(Opcode.HANDLE, memory), *self._scalars)
        recorder.block.queues |= {var: [segment.queue] for var in self._used}
        submission = Opcode.SUBMIT(Const(segment.submit), row, *self._awaited)
        recorder.emit(Effect.DEVICE, submission, *events)
        if shared:
            segment.events = OwnEvents(list(events.values()), recorder.profile)
            recorder.emit(Effect.DEVICE, Opcode.OWN_EVENTS(Const(segment.events.taken), *events))
        note = Const(segment.order.note)
        for array_events, event in self._noted.values():
            recorder.emit(Effect.DEVICE, Opcode.NOTE_EVENT(note, event.var, array_events.var))
            segment.order.note(event.example, array_events.example)
        return tuple(shared)

    def _emit_arguments(self, kernel: cl.Kernel, given: dict[int, Var | Const]) -> None:
        """Leave a kernel with its arguments: the program may launch it without setting them."""
        by_setter = dict[bool, list[Operand]]()
        for index, each in given.items():
            if each not in self.recorder.deferred:
                by_setter.setdefault(each.type is bytes, []).extend([Const(index), each])
        for is_bytes, pairs in by_setter.items():
            setter = Const(bulk_setter(kernel, is_bytes))
            self.recorder.emit(Effect.DEVICE, Opcode.SET_ARGUMENTS(setter, *pairs))


class _Unrecordable(Exception):
    pass


def _no_slot(memory: Any) -> Slot[Any]:
    raise _Unrecordable
