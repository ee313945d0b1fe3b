"""A script: the lines of Python that a trace has written for one stretch, and what each is for.

A line's code names the stretch's variables as `v1`, `v2`, and its constants as `k1`, `k2`.
"""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

import attrs

from cmdbuf.opencl.queues import Queue

VARIABLE = re.compile(r"(?<![.\w])v\d+")  # `v1_handle` counts as a use of `v1`


def variables(codes: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(VARIABLE.findall("\n".join(codes))))


class Role(Enum):
    # Guards. Their code is a condition.
    KIND = auto()  # of the type of its target
    GUARD = auto()  # that reads no more of an object than its identity, its length or its keys
    PIN = auto()  # of a whole value
    # Expressions, for their target.
    LOAD = auto()
    COMPUTE = auto()  # of something immutable
    TALLY = auto()  # the same, and it cannot fail: `n + 1`
    FRESH = auto()  # of a new list, set or numpy array
    MAKE = auto()  # of an object that escapes
    # The code of these is what they are applied to.
    CARD = auto()  # gives its memory `_traits`, a `_handle` and a `_space`
    ALLOCATE = auto()  # gives its target a `_handle` too
    # Statements.
    FILL = auto()  # of its target, which has just been made
    STORE = auto()  # of its target, at its spot
    SET_ARGUMENTS = auto()
    DROP = auto()  # the last use of a variable, whose finalizer may then run
    DEVICE = auto()  # hands its variables to the driver alone, on the queues that are noted
    OTHER = auto()


GUARDS = Role.KIND, Role.GUARD, Role.PIN
EXPRESSIONS = Role.LOAD, Role.COMPUTE, Role.TALLY, Role.FRESH, Role.MAKE


class Key(Enum):
    """In the place of a constant one."""

    ANY = auto()
    SIZE = auto()  # only the length or the keys are read


class Spot(NamedTuple):
    """An attribute or an item that a stretch reads or stores to."""

    owner: str
    key: Any
    is_attribute: bool = False
    holder: str = ""  # what has the spot: the owner, or its __dict__
    kind: type = object  # of the holder


class Line(NamedTuple):
    role: Role
    code: str
    target: str = ""
    spot: Spot | None = None
    placed: str = ""  # the same code, run from the program's line so that a warning names that

    @property
    def allocation(self) -> tuple[str, str]:
        """The code for the Allocation of an ALLOCATE line, and for what makes its buffer."""
        allocation, _, maker = self.code.partition(", ")
        return allocation, maker

    @property
    def statement(self) -> str:
        """Of any but a guard."""
        if self.role is Role.CARD:
            name = self.code
            return f"{name}_traits, {name}_handle, {name}_space = signature_of({name})"
        if self.role is Role.ALLOCATE:
            return f"{self.target}, {self.target}_handle = allocate({self.code})"
        return f"{self.target} = {self.code}" if self.role in EXPRESSIONS else self.code


class Submit(NamedTuple):
    """The code for the arguments of a segment's `submit`, and what becomes of its event."""

    row: str
    awaited: list[str]  # lists of events
    done: list[str]  # the events of those commands that anyone gets
    noted: list[str]  # arrays' lists of events, which get it

    @property
    def statement(self) -> str:
        return f"{' = '.join(self.done)} = submit({', '.join([self.row, *self.awaited])})"


@attrs.define(eq=False)
class Script:
    names: dict[str, Any]  # its constants
    guarded: list[Line] = attrs.Factory(list)  # these change nothing
    committed: list[Line] = attrs.Factory(list)
    kinds: dict[str, type] = attrs.Factory(dict)  # by variable
    reads: list[Spot] = attrs.Factory(list)
    # Of each object that is made, by whether a key is an attribute's, and the key.
    parts: dict[str, dict[tuple[bool, Any], str]] = attrs.Factory(dict)
    event_lists: list[str] = attrs.Factory(list)  # those of the arrays that are made
    queues: dict[str, list[Queue]] = attrs.Factory(dict)  # on which each buffer is used
    submit: Submit | None = None
    calls_out: bool = False  # it ends with a call that may do anything
    gives_event: bool = False  # to the program
    defers_store: bool = False
    is_reordered: bool = False  # a store comes before a command in the program, and after it here

    def loads(self) -> dict[str, str]:
        """The code of each variable that is read from an attribute or an item."""
        return {each.target: each.code for each in self.guarded if each.spot}

    def derived_from(self, names: Iterable[str]) -> set[str]:
        """Those variables, and all that are loaded or computed from them."""
        found = set(names)
        for line in self.guarded:
            if line.role in EXPRESSIONS and found.intersection(VARIABLE.findall(line.code)):
                found.add(line.target)
        return found
