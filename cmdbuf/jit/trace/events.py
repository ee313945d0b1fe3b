"""Arrays' lists of events, which change with every launch.

Code that only passes them on is traced with one AllEvents in the place of them all. To count them
or to pick one makes their number a guard.
"""

from cmdbuf.jit.ir import Opcode, Var
from cmdbuf.jit.trace.device import DeviceWork
from cmdbuf.jit.trace.effects import SideEffects
from cmdbuf.jit.trace.objects import Materializer
from cmdbuf.jit.trace.stack import CallStack
from cmdbuf.jit.trace.values import AllEvents, Constant, Value, Variable, Virtual, current
from cmdbuf.opencl.queues import Queue


class EventLists:
    """Knows which lists are an array's events, and which events are of an in-order queue."""

    def __init__(
        self, device: DeviceWork, effects: SideEffects, objects: Materializer, stack: CallStack
    ) -> None:
        self._device, self._effects, self._objects, self._stack = device, effects, objects, stack
        self._recorder = device.recorder
        self.of_arrays: set[Var] = set()
        self.queues: dict[Var, Queue | None] = {}  # by event

    def all_in(self, sequence: Value) -> list[Value] | None:
        """Return the items of an array's list, or of one that has been given such a list's."""
        if isinstance(sequence := current(sequence), Variable) and sequence.var in self.of_arrays:
            self._effects.finish_stores(sequence)
            return [AllEvents(sequence)]
        return list(sequence.parts) if _has_all_events(sequence) else None  # type: ignore[union-attr]

    def snapshot(self, events: list[Value]) -> list[Value]:
        """Return events as they are now: the program may change an array's list, and keep these."""
        kept: list[Value] = []
        for each in events:
            if isinstance(each, AllEvents) and each.events.var in self.of_arrays:
                kept.append(AllEvents(self._device.copy_events(each.events)))
                kept += filter(None, [self._device.event_due_to(each.events)])
            else:
                kept.append(each)
        return kept

    def is_due_an_event(self, value: Value) -> bool:
        """Return whether it is an array's list, by any name, and will get the fragment's event."""
        is_list = isinstance(value, Variable) and value.type is list
        return is_list and self._device.event_due_to(value) is not None  # type: ignore[arg-type]

    def counted(self, value: Value) -> Value:
        """Return a value, made ready for the program to use its length or one of its items."""
        value = current(value)
        if self._stack.rules.passes_events_on or value.type is not list:
            return value
        if isinstance(value, Variable) and (event := self._device.event_due_to(value)):
            self._effects.end_fragment()
            self._objects.show_event(event)
        elif isinstance(value, Virtual) and _has_all_events(value):
            value.parts[:] = [one for each in value.parts for one in self._one_by_one(each)]
        return value

    def _one_by_one(self, part: Value) -> list[Value]:
        if not isinstance(part, AllEvents):
            return [part]
        numbers = map(Constant, range(self._recorder.guard(Opcode.LEN(part.events))))
        return [self._recorder.compute(Opcode.GET_ITEM(part.events, each)) for each in numbers]


def _has_all_events(value: Value) -> bool:
    is_list = isinstance(value, Virtual) and value.type is list
    return is_list and AllEvents in map(type, value.parts)  # type: ignore[union-attr]
