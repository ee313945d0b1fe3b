"""Closing a loop within a trace, so that one traced lap serves any number of them.

A loop is unrolled at first. But one that reads from the device to know when to stop would need a
trace for each count, and a long one would never end. So a stretch is ended at the loop's head. If
the tracer is then in the state that it was in at an earlier head, a replay goes back to there.

Should a guard fail after that, the tracer is served the answers of the first time round, which
lead it to that same state, and is given the latest values.
"""

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from pyopencl.array import Array

from cmdbuf.jit.ir import Role
from cmdbuf.jit.models.python.containers import is_iterator
from cmdbuf.jit.profile import same
from cmdbuf.jit.runtime.fragment import Stretch
from cmdbuf.jit.trace.values import (
    DICTS,
    NUMBERS,
    Built,
    Constant,
    Keywords,
    Method,
    Spread,
    Value,
    Variable,
)

if TYPE_CHECKING:
    from cmdbuf.jit.interpret.tracer import Tracer

_MAX_HEADS = 6  # in one run of a loop. If its state is new at each, it will always be
_MAX_CLOSINGS = 12  # of one loop in all traces, since each costs a trace


class _State(NamedTuple):
    """All that a frame can reach. It keeps none of that alive."""

    outline: tuple[Any, ...]
    members: list[weakref.ref[Variable | Built]]  # in the order in which the outline has them
    names: list[str]  # of those that are variables


class Laps:
    """One run of a loop, whose body can reach only the `cells` and the `variables`."""

    def __init__(
        self, tracer: "Tracer", variables: list[Keywords], cells: Keywords, length: int,
        *, may_stop: bool,
    ) -> None:  # fmt: skip
        """The `length` is 0 if it is not known."""
        self._tracer, self._variables, self._cells = tracer, variables, cells
        self._length, self._may_stop = length, may_stop  # after any number of laps
        self._heads: list[tuple[Stretch, _State]] = []
        self._numbers = self._constant_numbers()
        self._lengths = weakref.WeakKeyDictionary[Built, int]()
        self._hand_overs, self._line = tracer.tape.hand_overs, tracer.tape.line
        self._steps = tracer.tape.fact(lambda: tracer.tape.steps)
        self._count = self._pinned_numbers = 0

    def end_one(self) -> None:
        """Raises GoBack if the loop is closed here."""
        tracer, tape = self._tracer, self._tracer.tape
        self._count += 1
        if tape.abandoned or not tape.closes_loops or len(self._heads) >= _MAX_HEADS:
            return
        is_cut = self._may_stop and tape.hand_overs > self._hand_overs
        is_long = self._count.bit_count() == 1 and tape.fact(self._is_too_long)
        if not (self._heads or is_cut or is_long):
            self._numbers = self._constant_numbers()
            return
        tracer.commit()
        self._free_numbers()
        self._free_containers()
        state = self._state()
        if closing := tape.fact(lambda: self._closing(state)):
            tape.go_back(*closing)
        tape.hand_over("", "None")
        self._heads.append((tape.head(), state))
        self._pinned_numbers = tape.pinned_numbers

    def _is_too_long(self) -> bool:
        """To unroll. A loop with no device work is better left to Python."""
        tape, left = self._tracer.tape, self._length - self._count if self._length else self._count
        steps_to_come = (tape.steps - self._steps) // self._count * left
        return self._tracer.device.has_work and not tape.has_room_for(steps_to_come)

    def _constant_numbers(self) -> dict[str, Constant]:
        return {
            name: value
            for variables in self._variables
            for name, value in variables.items()
            if isinstance(value, Constant) and value.kind in NUMBERS and value.kind is not bool
        }

    def _free_numbers(self) -> None:
        """Those that have changed in this lap, such as a count, are variables from now on."""
        before, self._numbers = self._numbers, self._constant_numbers()
        for name, number in self._numbers.items():
            if name not in before or not same(before[name].now, number.now):
                (variables,) = (each for each in self._variables if name in each)
                variables[name] = self._tracer.tape.make(Role.COMPUTE, name, "{}", number)

    def _free_containers(self) -> None:
        """While only built, an iterator or a container that grows makes each lap's state new."""
        for variables in self._variables:
            for name, value in variables.items():
                if is_iterator(value):
                    variables[name] = self._tracer.escape(value)
        for member in (each() for each in self._state().members):
            if isinstance(member, Built) and self._has_grown(member):
                self._tracer.escape(member)

    def _has_grown(self, built: Built) -> bool:
        if built.kind not in (list, *DICTS) or built.escaped or built.is_events:
            return False
        length = len(built.parts)
        return length > self._lengths.setdefault(built, length) and Spread not in map(
            type, built.parts
        )

    def _state(self) -> _State:
        outline: list[Any] = []
        members: dict[Variable | Built, int] = {}
        roots = (dict(sorted(each.items())) for each in (*self._variables, self._cells))
        waiting: list[Value] = [Built(dict, each) for each in roots]
        while waiting:
            value = waiting.pop()
            outline += type(value), value.kind
            if isinstance(value, Constant):
                outline.append(value.now)
            elif isinstance(value, Spread):
                waiting.append(value.events)
            elif isinstance(value, Method):
                outline.append(len(value.made))
                waiting += value.function, value.owner, *value.made
            elif value in members:
                outline.append(members[value])
            else:
                members[value] = len(members)
                outline.append(self._tracer.notes_on(value))
                waiting += _parts_of(value, outline) if isinstance(value, Built) else ()
        names = [each.name if isinstance(each, Variable) else "" for each in members]
        return _State(tuple(outline), list(map(weakref.ref, members)), names)

    def _closing(self, state: _State) -> tuple[Stretch, list[str]] | None:
        """An earlier head with this state, and the variables that are its outputs now."""
        tape = self._tracer.tape
        if tape.pinned_numbers > self._pinned_numbers:  # so the next lap would need its own trace
            return None
        for head, earlier in reversed(self._heads):
            if not same(earlier.outline, state.outline):
                continue
            # A caller may have one too. If so it is alive, and then nothing else may stand for it.
            pairs = zip(earlier.members, state.members, strict=True)
            if any(old() is not None and old() is not new() for old, new in pairs):
                continue
            renamed = dict(zip(earlier.names, state.names, strict=True))
            outputs = [renamed.get(name, name) for name in head.outputs[:-1]]
            is_whole = sorted(outputs) == sorted(tape.alive)
            if is_whole and tape.profile.is_steady(
                f"laps at {self._line}", object(), _MAX_CLOSINGS
            ):
                return head, outputs
        return None


def _parts_of(built: Built, outline: list[Any]) -> list[Value]:
    parts = built.parts or ()
    if isinstance(parts, dict):
        # An array's flags follow from its other parts, but are a new object each time.
        is_array = issubclass(built.kind, Array)
        parts = {key: each for key, each in parts.items() if not (is_array and key == "_flags")}
        outline.append(tuple(parts))
        parts = parts.values()
    outline += len(parts), bool(built.escaped)
    return [*parts, built.escaped] if built.escaped else [*parts]
