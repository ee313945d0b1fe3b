"""How the variables of a loop's step depend on the steps before, if one script serves them all.

The script is followed for some steps on terms in the place of values. Equal terms are equal values.
After a few steps each variable has settled as one of three things: steady, changing, or an object
that a step of a certain age has made.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from cmdbuf.jit.ir import EXPRESSIONS, VARIABLE, Key, Line, Role, Spot

MAX_AGE = 6  # a state that reaches further back is taken to grow
_STEPS = 2 * MAX_AGE + 6
_READS_ALL = Role.PIN, Role.COMPUTE, Role.TALLY, Role.FRESH


class Irregular(Exception):
    """The steps have to be called one by one."""


class Aged(NamedTuple):
    """What a variable or a constant was that many steps ago."""

    code: str
    age: int


class Flow:
    def __init__(
        self,
        lines: list[Line],
        parts: dict[str, dict[tuple[bool, Any], str]],
        stored: dict[Spot, str],
        counter: Spot,
    ) -> None:
        """Each step finds what the last has `stored`, and its own number at the `counter`."""
        self._parts, self._stored, self._counter = parts, stored, counter
        self.uses = {line.code: VARIABLE.findall(line.code) for line in lines}
        self.carried: dict[str, Aged] = {}  # loads of what a step has made or stored
        self._numbers: dict[Hashable, int] = {}
        self._terms: list[dict[str, Any]] = []  # by step and variable
        assignments = [each for each in lines if each.role in (*EXPRESSIONS, Role.ALLOCATE)]
        for _ in range(_STEPS):
            self._terms.append(terms := dict[str, Any]())
            for line in assignments:
                terms[line.target] = self._term(line, terms)
        self.made, made_at = _settled(self._made_at)
        self.changing, changing_at = self.differing(1)
        self.settled_at = max(made_at, changing_at)
        for line in lines:
            reads_all = line.role in _READS_ALL or (line.role is Role.LOAD and _is_any(line.spot))
            if reads_all and not self.made.keys().isdisjoint(self.uses[line.code]):
                raise Irregular

    def differing(self, period: int) -> tuple[set[str], int]:
        """The variables that are not as they were that many steps ago, and from which step on."""

        def at(step: int) -> set[str] | None:
            now, then = self._terms[step], self._terms[step - period]
            return {name for name in now if now[name] != then[name]} if step >= period else None

        return _settled(at)

    def is_fixed(self, code: str) -> bool:
        """Whether it is the very same object from the first step on."""
        return code not in self.made and len({terms.get(code) for terms in self._terms}) == 1

    def _made_at(self, step: int) -> dict[str, Aged]:
        return {name: term for name, term in self._terms[step].items() if type(term) is Aged}

    def _term(self, line: Line, terms: dict[str, Any]) -> Hashable:
        if line.role is Role.MAKE or line.role is Role.ALLOCATE:
            return Aged(line.target, 0)
        if line.role is Role.FRESH or line.spot == self._counter:
            return object()
        if line.spot and (source := self._source(line.spot, terms)):
            if source.age > MAX_AGE:
                raise Irregular
            self.carried[line.target] = source
            term = self._terms[-1 - source.age].get(source.code, source.code)
            return Aged(term.code, term.age + source.age) if type(term) is Aged else term
        return self._number([line.code, *map(terms.get, self.uses[line.code])])

    def _source(self, spot: Spot, terms: dict[str, Any]) -> Aged | None:
        if type(owner := terms.get(spot.owner)) is not Aged:
            is_stored = spot in self._stored and len(self._terms) > 1
            return Aged(self._stored[spot], 1) if is_stored else None
        if owner.code not in self._parts:
            raise Irregular
        part = self._parts[owner.code].get((spot.is_attribute, spot.key))
        return Aged(part, owner.age) if part else None  # or else it is its class's

    def _number(self, parts: Iterable[Hashable]) -> int:
        return self._numbers.setdefault(tuple(parts), len(self._numbers))


def _is_any(spot: Spot | None) -> bool:
    return spot is not None and spot.key is Key.ANY


def _settled(at: Callable[[int], Any]) -> tuple[Any, int]:
    """The last answer, and since which step. It will last if no step can see back beyond that."""
    last, since = at(_STEPS - 1), _STEPS - 1
    while since and at(since - 1) == last:
        since -= 1
    if _STEPS - since <= MAX_AGE:
        raise Irregular
    return last, since
