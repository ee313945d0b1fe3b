"""The device work of the stretch that is being traced: it runs now, and is recorded as well."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import pyopencl as cl

from cmdbuf.ir.arguments import Argument
from cmdbuf.ir.command import Command
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.graph import Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.jit.ir import Line, Role, Submit
from cmdbuf.jit.profile import SIZE_PATIENCE
from cmdbuf.jit.runtime.memory import Allocation, signature_of
from cmdbuf.jit.runtime.ordering import OwnEvents, WaitGuard, order_of
from cmdbuf.jit.runtime.segment import Segment, recorder_for
from cmdbuf.jit.trace.evaluation import evaluated
from cmdbuf.jit.trace.recorder import Tape, step
from cmdbuf.jit.trace.values import Constant, Spread, Value, Variable
from cmdbuf.opencl.functions import function_of
from cmdbuf.opencl.invokers import bulk_setter
from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.queues import Queue, queue_of
from cmdbuf.record.arguments import convert
from cmdbuf.record.recorder import Recorder

# The template and the values of the call that enqueues a command.
Enqueue = tuple[Any, ...]
Arguments = dict[int, Constant | Variable]


class DeviceWork:
    memory_kinds: tuple[type, ...] = (cl.MemoryObjectHolder,)  # that its commands may be given

    def __init__(self, tape: Tape, optimize: bool | None) -> None:
        self.tape, self._optimize = tape, optimize
        self._begin()

    def _begin(self) -> None:
        self._recorder: Recorder | None = None
        self._events: dict[str, int] = {}  # the position of each one's command, by variable
        self._fresh: dict[str, Slot[Any]] = {}  # buffers allocated in this stretch, by variable
        self._given: dict[str, Slot[Any]] = {}  # the others
        self._by_handle: dict[int, Variable] = {}  # the first of those with each handle
        self._by_space: dict[int, Variable] = {}
        self._used: set[str] = set()  # of both
        self._scalars: dict[str, Slot[bytes]] = {}
        self._awaited: dict[str, None] = {}  # the first command's lists of events, as code
        self._awaited_later: dict[str, str] = {}  # the others', each with its place in the program
        self._noted: dict[str, tuple[Variable, Variable]] = {}  # arrays' lists, and their new event
        self._copied: dict[str, str] = {}  # the list of which each variable is a copy
        self._set: dict[cl.Kernel, Arguments] = {}  # for a launch that passes none
        self._left_set: dict[cl.Kernel, dict[int, tuple[type, Constant | str]]] = {}
        self._released: list[str] = []

    @property
    def has_work(self) -> bool:
        return self._recorder is not None

    @step
    def is_elsewhere(self, queue: Constant) -> bool:
        return self._recorder is not None and self._recorder.queues[0].cl != queue.now

    @step
    def event_due_to(self, events: Variable) -> Variable | None:
        """Return the event that an array's list will get. Views of an array share one list."""
        if events.name in self._noted:
            return self._noted[events.name][1]
        noted = reversed(self._noted.values())
        return next((e for each, e in noted if self.tape.decide("{} is {}", each, events)), None)

    @step
    def would_hold_up(self, waits: list[Value]) -> bool:
        """Return whether a command with these waits needs a segment that starts with it.

        A segment waits as a whole, but its earlier commands must not wait for another queue or for
        a user event. Where that has not been seen, a guard looks for it.
        """
        if self._recorder is None:
            return False
        queue, profile, places = self._recorder.queues[0], self.tape.profile, {}
        for code, events in self._lists_in(waits):
            place = f"the wait for {events.path} at {self.tape.line}"
            if code not in self._awaited and code not in self._awaited_later:
                if order_of(queue).unordered(events.now if events.kind is list else [events.now]):
                    profile.expect_change(place)
                if not profile.is_steady(place, None, 1):
                    return True
                places[code] = place
        self._awaited_later |= places
        return False

    def _lists_in(self, waits: list[Value]) -> Iterator[tuple[str, Variable]]:
        """Yield the code for a list of each wait's events, but for those of this segment."""
        for each in waits:
            if isinstance(each, Spread):
                yield self._copied.get(each.events.name, each.events.name), each.events
            elif isinstance(each, Variable) and each.name not in self._events:
                yield f"[{self.tape.text(each)}]", each

    @step
    def copy_events(self, events: Variable) -> Variable:
        """A replay copies them only if the copy outlives the stretch, or is looked into."""
        copy = self.tape.variable(events.now[:], events.path)
        self.tape.deferred[copy.name] = Line(Role.FRESH, f"{events.name}[:]", copy.name)
        self._copied[copy.name] = events.name
        return copy

    @step
    def allocate(self, maker: Constant | Variable, *arguments: Constant) -> Variable:
        """Allocate a buffer. A replay does so only if it outlives the stretch.

        A `maker` that is a Variable is a pool, which the trace must not keep alive.
        """
        given = tuple(each.now for each in arguments)
        buffer = self.tape.variable(maker.now(*given), "a new buffer")
        try:
            about = Memory(buffer.now)
        except cl.Error:  # Intel's driver disowns a context that the program has dropped
            self.tape.abandon("its queue's context has been released", is_hopeless=True)
            return buffer
        allocation = Allocation.of(buffer.now, given, maker.now)
        code = f"{self.tape.name_of(allocation)}, {self.tape.text(maker)}"
        line = Line(Role.ALLOCATE, code, buffer.name)
        self.tape.deferred[buffer.name] = line
        self._fresh[buffer.name] = self._slot(about, None)
        if about.flags != cl.mem_flags.READ_WRITE:  # no scratch memory can take its place
            self.tape.text(buffer)
        return buffer

    @step
    def is_fresh(self, buffer: Value) -> bool:
        is_new = isinstance(buffer, Variable) and buffer.name in self._fresh
        return is_new and buffer.name not in self._released  # type: ignore[union-attr]

    @step
    def release(self, fresh: Variable) -> None:
        fresh.now.release()
        self._released.append(fresh.name)

    @step
    def set_arguments(self, call: Enqueue, kernel: cl.Kernel, arguments: Arguments) -> None:
        evaluated(call[0], call[1:])
        self._set.setdefault(kernel, {}).update(arguments)
        self._leave_set(kernel, arguments)

    def _leave_set(self, kernel: cl.Kernel, arguments: Arguments) -> None:
        """By name, so as not to keep a buffer alive."""
        self._left_set.setdefault(kernel, {}).update(
            (index, (each.kind, each.name if isinstance(each, Variable) else each))
            for index, each in arguments.items()
        )

    @step
    def launch(
        self,
        enqueue: Enqueue,
        queue: Constant,
        waits: list[Value],
        kernel: cl.Kernel,
        sizes: Constant,
        passed: Arguments | None,
        is_visible: bool,
    ) -> Variable | None:
        """None if it cannot be recorded. A kernel that `is_visible` is left with its arguments.

        With none `passed`, it takes those that this stretch has set.
        """
        arguments = self._set.get(kernel, {}) if passed is None else passed

        def command() -> Launch:
            device = queue_of(queue.now).device
            function = function_of(kernel, device)
            geometry = Geometry.of(*sizes.now).completed(function.limits(device))
            if not geometry.items or len(arguments) != function.argument_count:
                raise _Unrecordable
            converted: list[Argument] = [
                convert(function, (index, None, each.now), _no_slot)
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

    @step
    def transfer(
        self,
        enqueue: Enqueue,
        queue: Constant,
        waits: list[Value],
        command: Callable[..., Command],
        *operands: Constant | Variable,
    ) -> Variable | None:
        """`command` is given a slot for each Variable, and the value of each Constant."""

        def converted(each: Constant | Variable) -> Any:
            given = each.now if isinstance(each, Constant) else self._argument(each)
            return given.slot if isinstance(given, Pointer) else given

        return self._add(lambda: command(*map(converted, operands)), enqueue, queue, waits)

    def _add(
        self, make: Callable[[], Command], enqueue: Enqueue, queue: Constant, waits: list[Value]
    ) -> Variable | None:
        tape = self.tape
        tape.script.is_reordered |= tape.script.defers_store
        try:
            on = queue_of(queue.now)
            if not on.in_order:
                raise _Unrecordable
            (command := make()).check(on.device)
        except Exception:  # so it is handed over, and PyOpenCL has the last word
            return None
        event = tape.variable(evaluated(enqueue[0], enqueue[1:]), "an event")
        if self._recorder is None:
            self._recorder = recorder_for(on)
            self._awaited = dict.fromkeys(code for code, _ in self._lists_in(waits))
        self._events[event.name] = len(self._events)
        self._recorder.store([Node(command, line=tape.line)])
        return event

    @step
    def is_own(self, event: Value) -> bool:
        """Return whether it is the event of a command in the segment."""
        return isinstance(event, Variable) and event.name in self._events

    @step
    def queue(self) -> Queue | None:
        return self._recorder.queues[0] if self._recorder else None

    @step
    def note_event(self, events: Variable, event: Variable) -> None:
        self._noted.pop(events.name, None)
        self._noted[events.name] = events, event

    def _argument(self, given: Variable) -> Argument:
        if given.kind is bytes:
            return self._scalars.setdefault(given.name, Slot(given.now))
        if given.name in self._released:
            raise _Unrecordable
        self._used.add(given.name)
        if given.name not in self._fresh and given.name not in self._given:
            self._given[given.name] = self._guarded_slot(given)
        return Pointer(self._fresh.get(given.name) or self._given[given.name])

    def _guarded_slot(self, memory: Variable) -> Slot[Any]:
        """Any memory of the same kind will do, if it overlaps the others as this does."""
        tape, name = self.tape, memory.name
        traits, handle, space = signature_of(memory.now)
        if not tape.profile.is_steady(f"{memory.path} at {tape.line}", traits, SIZE_PATIENCE):
            raise _Unrecordable
        tape.write(Line(Role.CARD, name))
        meaning = f"`{memory.path}` has {memory.now.size:,} bytes, and the same flags"
        tape.require(f"{name}_traits == {tape.name_of(traits)}", meaning)
        for part, first in (
            ("handle", self._by_handle.setdefault(handle, memory := memory.twin())),
            ("space", self._by_space.setdefault(space, memory)),
        ):
            if first is not memory:
                meaning = f"`{memory.path}` shares memory with `{first.path}`"
                tape.require(f"{name}_{part} == {first.name}_{part}", meaning)
            if first is not memory and part == "handle":
                return self._given[first.name]
        return self._slot(Memory(memory.now), self._given.get(first.name))

    def _slot(self, about: Memory, overlapped: Slot[Any] | None) -> Slot[Any]:
        """With a handle that no real memory has: its own may be freed, and given out again."""
        about.handle = about.root = 2 * (len(self._fresh) + len(self._given)) + 1
        about.space = overlapped.value.space if overlapped else about.handle
        return Slot(about)

    @step
    def submit(self) -> tuple[str, ...]:
        """End the guarded part of the stretch, and enqueue its commands.

        Returns the events for which a replay may give another, that of the segment's end.
        """
        tape, shared = self.tape, tuple[str, ...]()
        if self._recorder and self._awaited_later:
            guard = WaitGuard(self._recorder.queues[0], self._awaited_later.values(), tape.profile)
            condition = f"{tape.name_of(guard.passes)}({', '.join(self._awaited_later)})"
            tape.require(condition, "only its first command waits for another queue")
        for part, firsts in ("handle", self._by_handle), ("space", self._by_space):
            if len(firsts) > 1 and (part == "space" or len(firsts) > len(self._by_space)):
                names = ", ".join(f"{each.name}_{part}" for each in firsts.values())
                tape.require(f"len({{{names}}}) == {len(firsts)}", "no more buffers share memory")
        given = {f"{each.name}_handle": self._given[each.name] for each in self._by_handle.values()}
        self._by_handle, self._by_space, self._set = {}, {}, {}
        tape.forget()
        for name in filter(tape.alive.__contains__, [*self._fresh, *self._copied]):
            tape.text(tape.alive[name])
        tape.commit()
        if self._recorder:
            shared = self._write_submission(self._recorder, given)
        for kernel, arguments in self._left_set.items():
            self._write_arguments(kernel, arguments)
        for name in self._released:
            if name not in tape.deferred:
                tape.write(Line(Role.OTHER, f"{name}.release()"))
        self._begin()
        return shared

    def _write_submission(self, recorder: Recorder, given: dict[str, Slot[Any]]) -> tuple[str, ...]:
        tape, fresh = self.tape, self._fresh.items()
        kept = {f"{name}_handle": s for name, s in fresh if name not in tape.deferred}
        slots = given | kept | self._scalars
        formats = ["N" * len(given | kept), *(f"{len(s.cell)}s" for s in self._scalars.values())]
        temporaries = [slot for name, slot in fresh if name in tape.deferred]
        segment = Segment(recorder, list(slots.values()), temporaries, self._optimize)
        events = {name: at for name, at in self._events.items() if name in tape.alive}
        own = (name for name, at in events.items() if at == len(self._events) - 1)
        shared = events.keys() - (() if segment.queue.profiles else set(own))
        segment.has_event = bool(events)
        if shared:
            segment.events = OwnEvents(list(events.values()), tape.profile)
        tape.stretch.segment = segment
        tape.script.names |= {"submit": segment.submit, "note": segment.order.note}
        row = f"{tape.name_of(struct.Struct(''.join(formats)).pack)}({', '.join(slots)})"
        done = list(events) or ["_"]
        tape.script.submit = Submit(row, list(self._awaited), done, list(self._noted))
        tape.script.queues |= {name: [segment.queue] for name in self._used}
        tape.write(Line(Role.DEVICE, tape.script.submit.statement))
        if segment.events:
            taken = f"{tape.name_of(segment.events.taken)}"
            code = (
                f"if {taken}: [{', '.join(done)}] = {taken}.pop(id({done[0]}), [{', '.join(done)}])"
            )
            tape.write(Line(Role.OTHER, code))
        for array_events, event in self._noted.values():
            tape.write(Line(Role.OTHER, f"note({event.name}, {array_events.name})"))
            segment.order.note(event.now, array_events.now)
        return tuple(shared)

    def _write_arguments(
        self, kernel: cl.Kernel, given: dict[int, tuple[type, Constant | str]]
    ) -> None:
        """The program may launch its kernel again without setting them."""
        tape, by_setter = self.tape, dict[bool, list[str]]()
        for index, (kind, each) in given.items():
            if each not in tape.deferred:
                code = tape.text(each) if isinstance(each, Constant) else each
                by_setter.setdefault(kind is bytes, []).append(f"{index}, {code}, ")
        for is_bytes, pairs in by_setter.items():
            setter = tape.name_of(bulk_setter(kernel, is_bytes))
            tape.write(Line(Role.SET_ARGUMENTS, f"{setter}(({''.join(pairs)}))"))


class _Unrecordable(Exception):
    pass


def _no_slot(memory: Any) -> Slot[Any]:
    raise _Unrecordable
