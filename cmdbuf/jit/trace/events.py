"""Arrays' lists of events, which change with every launch.

Code that only passes them on is traced with one Spread in the place of them all. To count them or
to pick one makes their number a guard.
"""

from cmdbuf.jit.models.python.attributes import Objects
from cmdbuf.jit.trace.values import Built, Spread, Value, Variable, current


class EventLists(Objects):
    def all_events(self, sequence: Value) -> list[Value] | None:
        """None unless it is an array's list, or one that has been given the events of some."""
        if isinstance(sequence := current(sequence), Variable) and self._is_events(sequence):
            self.finish_stores(sequence)
            return [Spread(sequence)]
        return list(sequence.parts) if _has_spread(sequence) else None  # type: ignore[union-attr]

    def kept(self, events: list[Value]) -> list[Value]:
        """As they are now, for the program: it may change an array's list, and keep these."""
        kept: list[Value] = []
        for each in events:
            if isinstance(each, Spread) and self._is_events(each.events):
                kept.append(Spread(self.device.copy_events(each.events)))
                kept += filter(None, [self.device.event_due_to(each.events)])
            else:
                kept.append(each)
        return kept

    def name_event(self, event: Value) -> None:
        """Note that the program has an event in a variable, so that it may read its profile."""
        if self.device.is_own(event) and (queue := self.device.queue()) and queue.profiles:
            self.tape.profile.keeps_events = True

    def is_due_an_event(self, value: Value) -> bool:
        """Whether it is an array's list, by any name, and will get the stretch's event."""
        if not isinstance(value, Variable) or value.kind is not list:
            return False
        return self.device.event_due_to(value) is not None

    def counted(self, value: Value) -> Value:
        """Ahead of the program's use of a list's length or of one item."""
        value = current(value)
        if self.in_library or value.kind is not list:
            return value
        if isinstance(value, Variable) and (event := self.device.event_due_to(value)):
            self.pause()
            self.show_event(event)
        elif isinstance(value, Built) and _has_spread(value):
            value.parts[:] = [one for each in value.parts for one in self._one_by_one(each)]
        return value

    def _one_by_one(self, part: Value) -> list[Value]:
        if not isinstance(part, Spread):
            return [part]
        count = self.tape.decide("len({})", part.events)
        return [self.tape.compute(f"{{}}[{at}]", part.events) for at in range(count)]

    def _is_events(self, variable: Variable) -> bool:
        return variable.name in self._event_lists


def _has_spread(value: Value) -> bool:
    is_list = isinstance(value, Built) and value.kind is list
    return is_list and Spread in map(type, value.parts)  # type: ignore[union-attr]
