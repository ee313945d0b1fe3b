"""Closing a loop within a trace by a back edge, so that one iteration serves any number.

A loop is unrolled at first. But one that reads from the device to know when to stop would need a
trace for each count, and a long one would never end. So a fragment is ended at the loop's head. If
the tracer is then in the state that it was in at an earlier head, a replay goes back to there.

Should a guard fail after that, the resume log of the first time round leads the tracer to that same
state, and it is given the latest values.
"""

import weakref
from collections import Counter
from typing import Any, NamedTuple

from pyopencl.array import Array

from cmdbuf.jit.data import DICTS, NUMBERS, same
from cmdbuf.jit.interpret.context import FrameContext
from cmdbuf.jit.ir import Effect, Opcode, Var
from cmdbuf.jit.models.python.containers import is_iterator
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.trace.values import AllEvents, Constant, Keywords, Method, Value, Variable, Virtual

_MAX_HEADS = 6  # in one run of a loop. If its state is new at each, it will always be
_MAX_CLOSINGS = 12  # of one loop in all traces, since each costs a trace


class _LoopState(NamedTuple):
    """An outline of all that a frame can reach, which keeps none of that alive."""

    outline: tuple[Any, ...]
    members: list[weakref.ref[Variable | Virtual]]  # in the order in which the outline has them
    variables: list[Var | None]  # of those that are variables


class LoopCloser:
    """Looks for a back edge in one run of a loop."""

    def __init__(
        self, ctx: FrameContext, variables: list[Keywords], cells: Keywords, length: int,
        *, may_stop: bool,
    ) -> None:  # fmt: skip
        """The body reaches only the `variables` and the `cells`. An unknown `length` is 0."""
        self._ctx, self._variables, self._cells = ctx, variables, cells
        self._length, self._may_stop = length, may_stop  # after any number of iterations
        self._heads: list[tuple[Fragment, _LoopState]] = []
        self._numbers = self._constant_numbers()
        self._lengths = weakref.WeakKeyDictionary[Virtual, int]()
        self._graph_breaks, self._line = ctx.recorder.graph_breaks, ctx.recorder.line
        self._operations = ctx.recorder.query(lambda: ctx.recorder.operations)
        self._count = self._specialized_numbers = 0

    @property
    def has_head(self) -> bool:
        """Whether the loop is on its way to being closed."""
        return bool(self._heads)

    def end_iteration(self) -> None:
        """Come back to the loop's head. Raises BackEdge if the loop is closed here."""
        ctx, recorder = self._ctx, self._ctx.recorder
        self._count += 1
        if recorder.aborted or not recorder.closes_loops or len(self._heads) >= _MAX_HEADS:
            return
        is_cut = self._may_stop and recorder.graph_breaks > self._graph_breaks
        is_long = self._count.bit_count() == 1 and recorder.query(self._is_too_long)
        if not (self._heads or is_cut or is_long):
            self._numbers = self._constant_numbers()
            return
        ctx.effects.commit()
        self._free_numbers()
        self._free_containers()
        state = self._state()
        if closing := recorder.query(lambda: self._closing(state)):
            recorder.back_edge(*closing)
        recorder.graph_break("", None)
        self._heads.append((recorder.loop_head(), state))
        self._specialized_numbers = recorder.specialized_numbers

    def _is_too_long(self) -> bool:
        """Return whether the loop has device work, and is too long to unroll."""
        recorder, left = (
            self._ctx.recorder,
            self._length - self._count if self._length else self._count,
        )
        to_come = (recorder.operations - self._operations) // self._count * left
        return self._ctx.device.has_work and not recorder.has_room_for(to_come)

    def _constant_numbers(self) -> dict[str, Constant]:
        return {
            name: value
            for variables in self._variables
            for name, value in variables.items()
            if isinstance(value, Constant) and value.type in NUMBERS and value.type is not bool
        }

    def _free_numbers(self) -> None:
        """Make variables of the constants that this iteration has changed, such as a count."""
        before, self._numbers = self._numbers, self._constant_numbers()
        for name, number in self._numbers.items():
            if name not in before or not same(before[name].example, number.example):
                (variables,) = (each for each in self._variables if name in each)
                variables[name] = self._ctx.recorder.make(Opcode.VALUE(number), Effect.PURE, name)

    def _free_containers(self) -> None:
        """Materialize iterators and growing containers, which would make each state new."""
        for variables in self._variables:
            for name, value in variables.items():
                if is_iterator(value):
                    variables[name] = self._ctx.objects.materialize(value)
        for member in (each() for each in self._state().members):
            if isinstance(member, Virtual) and self._has_grown(member):
                self._ctx.objects.materialize(member)

    def _has_grown(self, virtual: Virtual) -> bool:
        if virtual.type not in (list, *DICTS) or virtual.materialized or virtual.is_events:
            return False
        length = len(virtual.parts)
        return length > self._lengths.setdefault(virtual, length) and AllEvents not in map(
            type, virtual.parts
        )

    def _state(self) -> _LoopState:
        outline: list[Any] = []
        members: dict[Variable | Virtual, int] = {}
        roots = (dict(sorted(each.items())) for each in (*self._variables, self._cells))
        waiting: list[Value] = [Virtual(dict, each) for each in roots]
        while waiting:
            value = waiting.pop()
            outline += type(value), value.type
            if isinstance(value, Constant):
                outline.append(value.example)
            elif isinstance(value, AllEvents):
                waiting.append(value.events)
            elif isinstance(value, Method):
                outline.append(len(value.made))
                waiting += value.function, value.owner, *value.made
            elif value in members:
                outline.append(members[value])
            else:
                members[value] = len(members)
                outline.append(self._notes_on(value))
                waiting += _parts_of(value, outline) if isinstance(value, Virtual) else ()
        variables = [each.var if isinstance(each, Variable) else None for each in members]
        return _LoopState(tuple(outline), list(map(weakref.ref, members)), variables)

    def _notes_on(self, value: Variable | Virtual) -> tuple[object, ...]:
        """Return all that steers the tracer about a value, besides its type and its parts."""
        if isinstance(value, Virtual):
            return (value.is_events,)
        ctx, var = self._ctx, value.var
        groups = ctx.events.of_arrays, ctx.objects.shared_events, ctx.recorder.watch.watched
        return value.is_plain, ctx.events.queues.get(var), *(var in each for each in groups)

    def _closing(self, state: _LoopState) -> tuple[Fragment, list[Any]] | None:
        """Return an earlier head with this state, and the variables that are its outputs now."""
        recorder = self._ctx.recorder
        if recorder.specialized_numbers > self._specialized_numbers:
            return None  # the next iteration would need its own trace
        for head, earlier in reversed(self._heads):
            if not same(earlier.outline, state.outline):
                continue
            # A caller may have one too. If so it is alive, and then nothing else may stand for it.
            pairs = zip(earlier.members, state.members, strict=True)
            if any(old() is not None and old() is not new() for old, new in pairs):
                continue
            renamed = dict(zip(earlier.variables, state.variables, strict=True))
            outputs = [renamed.get(each, each) for each in head.outputs[:-1]]
            is_whole = Counter(outputs) == Counter(list(recorder.live))
            if is_whole and recorder.profile.is_steady(
                f"the loop at {self._line}", object(), _MAX_CLOSINGS
            ):
                return head, outputs
        return None


def _parts_of(virtual: Virtual, outline: list[Any]) -> list[Value]:
    parts = virtual.parts or ()
    if isinstance(parts, dict):
        # An array's flags follow from its other parts, but are a new object each time.
        is_array = issubclass(virtual.type, Array)
        parts = {key: each for key, each in parts.items() if not (is_array and key == "_flags")}
        outline.append(tuple(parts))
        parts = parts.values()
    outline += len(parts), bool(virtual.materialized)
    return [*parts, virtual.materialized] if virtual.materialized else [*parts]
