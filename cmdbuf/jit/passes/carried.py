"""Loop-carried values: how the variables of a loop's body depend on the steps before.

The body is run for some steps on value numbers, so that equal numbers are equal values. After a few
steps each variable has settled as one of three things: invariant, changing, or an object that a
step of a certain age has made.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from cmdbuf.jit.ir import AnyKey, Effect, Location, Op, Opcode, Operand, Var
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.loop_body import ITEM, LoopBody

MAX_AGE = 6  # a state that reaches further back is taken to grow
_STEPS = 2 * MAX_AGE + 6
GROWING = f"the state reaches back by more than {MAX_AGE} steps"
_MOVING_STORE = "the steps store into objects that change places"


class Aged(NamedTuple):
    """What a variable or a constant was so many steps ago."""

    operand: Any
    age: int


class CarriedValues:
    """The result of the analysis. Making one raises Irregular if the steps cannot be batched."""

    def __init__(self, body: LoopBody) -> None:
        self._fields, self._stored = body.block.fields, body.stored
        self.sources: dict[Var, Aged] = {}  # of the loads of what a step has made or stored
        self._numbers: dict[Hashable, int] = {}
        self._values: list[dict[Any, Any]] = []  # by step and variable
        assignments = [(op, op.uses) for op in body.ops if op.results]
        for _ in range(_STEPS):
            self._values.append(values := dict[Any, Any]())
            for op, uses in assignments:
                values[op.results[0]] = self._value(op, uses, values)
        self.made, made_at = _settled(self._made_at)
        self.changing, changing_at = self.differing(1)
        self.settled_at = max(made_at, changing_at)
        self._check(body)

    def differing(self, period: int) -> tuple[set[Var], int]:
        """Return the variables that are not as they were a period ago, and from which step on."""

        def at(step: int) -> set[Var] | None:
            now, then = self._values[step], self._values[step - period]
            return {each for each in now if now[each] != then[each]} if step >= period else None

        return _settled(at)

    def _check(self, body: LoopBody) -> None:
        # Most steps make no objects, so nothing may look into one.
        readers = *filter(_reads_contents, body.ops), *body.logged_stores
        if any(each in self.made for op in readers for each in op.uses):
            raise Irregular("it collects what it makes, or picks from that by a changing index")
        if not all(self._is_invariant(each.owner) for each in body.final_stores):
            raise Irregular(_MOVING_STORE)
        # Their guard compares them within a step. If both move, one may be where the other was.
        if not all(any(self._is_invariant(each.owner) for each in pair) for pair in body.aliases):
            raise Irregular(_MOVING_STORE)

    def _is_invariant(self, operand: Operand) -> bool:
        """Return whether an operand is the very same object from the first step on."""
        return operand not in self.made and len({each.get(operand) for each in self._values}) == 1

    def _made_at(self, step: int) -> dict[Var, Aged]:
        return {each: value for each, value in self._values[step].items() if type(value) is Aged}

    def _value(self, op: Op, uses: list[Var], values: dict[Any, Any]) -> Hashable:
        if op.effect is Effect.NEW_OBJECT:
            return Aged(op.results[0], 0)
        if op.effect is Effect.NEW_DATA or op.location == ITEM:
            return object()
        if op.location and (source := self._source(op.location, values)):
            if source.age > MAX_AGE:
                raise Irregular(GROWING)
            self.sources[op.results[0]] = source
            value = self._values[-1 - source.age].get(source.operand, source.operand)
            return Aged(value.operand, value.age + source.age) if type(value) is Aged else value
        return self._numbers.setdefault((op.expr, *map(values.get, uses)), len(self._numbers))

    def _source(self, location: Location, values: dict[Any, Any]) -> Aged | None:
        """Return what an earlier step has put at a location, if any has."""
        if type(owner := values.get(location.owner)) is not Aged:
            is_stored = location in self._stored and len(self._values) > 1
            return Aged(self._stored[location], 1) if is_stored else None
        if owner.operand not in self._fields:
            raise Irregular("it looks into an object that an earlier one has made")
        field = self._fields[owner.operand].get((location.is_attribute, location.key))
        return None if field is None else Aged(field, owner.age)  # or else it is its class's


def _reads_contents(op: Op) -> bool:
    """Return whether an operation may read more of an object than its identity or one field."""
    if op.effect is Effect.READ:
        return op.location is not None and op.location.key is AnyKey.ITEM
    is_comparison = op.opcode in (Opcode.HAS_VALUE, Opcode.HAS_SHAPE)
    return is_comparison or op.effect in (Effect.PURE, Effect.NEW_DATA)


def _settled(at: Callable[[int], Any]) -> tuple[Any, int]:
    """Return the last answer, and since which step. It lasts if no step sees back beyond that."""
    last, since = at(_STEPS - 1), _STEPS - 1
    while since and at(since - 1) == last:
        since -= 1
    if _STEPS - since <= MAX_AGE:
        raise Irregular(GROWING)
    return last, since
