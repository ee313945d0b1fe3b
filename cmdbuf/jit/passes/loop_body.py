"""What a step of a loop hands to the next: its state, its stores, and its `cond`'s answer."""

from collections.abc import Iterator
from typing import NamedTuple

from cmdbuf.jit.ir import Key, Line, Role, Script, Spot, variables
from cmdbuf.jit.passes.carried import Flow, Irregular
from cmdbuf.jit.trace.values import NUMBERS

_STATE, COUNTER = (Spot("args", at, False, "args", tuple) for at in range(2))  # as in steps.py
_MAKES = Role.MAKE, Role.FILL, Role.COMPUTE, Role.FRESH
_LONGEST_SWAP = 4


class Repetition(NamedTuple):
    """From a step on, all but the tallies are as they were a period ago."""

    period: int
    since: int
    tallies: set[str]  # on which no guard and no row depends


class LoopStep:
    """A script's lines that change nothing, made fit to run again before its stores are done."""

    def __init__(self, script: Script, result: str) -> None:
        drops = any(each.role is Role.DROP for each in script.committed)
        if script.submit is None or script.gives_event or drops:
            raise Irregular
        self.script, self.submit = script, script.submit
        self.results = list(script.parts[result].values())
        stores = [each for each in script.committed if each.role is Role.STORE]
        # Only the last step's are done. The others are logged, and all done in the end.
        self.replaced = {e.spot: e for e in stores if e.spot and not isinstance(e.spot.key, Key)}
        if any(e.kind is not list and type(e.key) not in (str, int) for e in self.replaced):
            raise Irregular
        self.logged = [each for each in stores if each.spot not in self.replaced]
        self.stored = {spot: each.target for spot, each in self.replaced.items()}
        self.stored[_STATE] = self.results[0]
        makes = (e for e in script.committed if e.role in _MAKES and e.target != result)
        neighbours = list(self._neighbours(stores))
        self.lines = [*script.guarded, *self._store_guards(neighbours), *makes]
        self.has_flag = len(self.results) > 1 and self._add_answer(self.results[1])
        self._trim_counter(stores)
        self.flow = flow = Flow(self.lines, script.parts, self.stored, COUNTER)
        logs_objects = any(name in flow.made for name in variables(e.code for e in self.logged))
        if logs_objects or not all(flow.is_fixed(spot.owner) for spot in self.replaced):
            raise Irregular
        # Their guard compares them within a step. If both move, one may be where the other was.
        if not all(flow.is_fixed(a.owner) or flow.is_fixed(b.owner) for a, b in neighbours):
            raise Irregular

    def _neighbours(self, stores: list[Line]) -> Iterator[tuple[Spot, Spot]]:
        """Each store's spot, with those that may be the same by another name."""
        for store in filter(None, (each.spot for each in stores)):
            is_replaced = store in self.replaced
            for other in *self.script.reads, *self.replaced:
                if other.kind is store.kind and (
                    not is_replaced or (other != store and other.key in (Key.ANY, store.key))
                ):
                    yield store, other

    def _store_guards(self, neighbours: list[tuple[Spot, Spot]]) -> Iterator[Line]:
        """A step sees a store only at the very spot that it was made to, and sees no new key."""
        conditions = [f"{other.holder} is not {store.holder}" for store, other in neighbours]
        for store in self.replaced:
            if store.kind is not list:
                exists = "{1!r} in {0}" if store.kind is dict else "hasattr({0}, {1!r})"
                conditions.append(exists.format(store.holder, store.key))
        return (Line(Role.GUARD, each) for each in dict.fromkeys(conditions))

    def _add_answer(self, answer: str) -> bool:
        """As a guard if the host has it. Returns whether it is the end of the row instead."""
        if self.script.kinds.get(answer, bool) in NUMBERS:
            self.lines.append(Line(Role.PIN, answer))
            return False
        memory, offset, events = "v01", "v02", "v03"  # which no script has
        self.lines.append(Line(Role.GUARD, f"is_flag({answer})"))
        for name, key in (memory, "base_data"), (offset, "offset"), (events, "events"):
            self.lines.append(Line(Role.LOAD, f"{answer}.{key}", name, Spot(answer, key, True)))
        self.lines.append(Line(Role.CARD, memory))
        row = f"{self.submit.row} + pack_flag({memory}_handle, {offset})"
        self.submit = self.submit._replace(row=row, awaited=[*self.submit.awaited, events])
        return True

    def _trim_counter(self, stores: list[Line]) -> None:
        """The step's number needs no guard. If nothing uses it, the steps may all be alike."""
        counter = next(each.target for each in self.lines if each.spot == COUNTER)
        lines = [e for e in self.lines if e.target != counter or e.role is Role.LOAD]
        is_used = counter in variables([*self.results, *(e.code for e in lines + stores)])
        self.lines = [each for each in lines if is_used or each.target != counter]

    def lines_for(self, changing: set[str]) -> Iterator[Line]:
        """Those that have to run again if these variables change, and no object is made."""
        for line in self.lines:
            is_idle = line.role in (Role.MAKE, Role.FILL) or self._is_implied(line)
            if not is_idle and changing.intersection([line.target, *self.flow.uses[line.code]]):
                yield line

    def _is_implied(self, line: Line) -> bool:
        """Whether it guards the type of a number that an earlier step has guarded or computed."""
        kinds, source = self.script.kinds, self.flow.carried.get(line.target)
        if line.role is not Role.KIND or kinds[line.target] not in NUMBERS:
            return False
        return source is not None and kinds.get(source.code) is kinds[line.target]

    def repetition(self) -> Repetition | None:
        for period in () if self.logged else range(1, _LONGEST_SWAP + 1):
            try:
                tallies, since = self.flow.differing(period)
            except Irregular:
                continue
            is_seen = tallies.intersection(variables([self.submit.row, *self.submit.awaited]))
            if not is_seen and all(self._only_counts(e, tallies) for e in self.lines_for(tallies)):
                return Repetition(period, since, tallies)
        return None

    def _only_counts(self, line: Line, tallies: set[str]) -> bool:
        flow = self.flow
        if line.role is Role.TALLY:
            return flow.changing.intersection(flow.uses[line.code]) <= tallies
        return line.role is Role.LOAD and (line.target in flow.carried or line.spot == COUNTER)
