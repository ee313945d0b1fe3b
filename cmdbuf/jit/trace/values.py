"""The symbolic values that the tracer has in the place of the program's objects.

The tracer may steer by a value's `type`, and by a Constant's `example`, since guards vouch for
those. Only a logged method may read a Variable's `example`.
"""

import builtins
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import methodcaller
from types import MappingProxyType, MethodType
from typing import Any, NamedTuple, TypeAlias

from numpy import ndarray

from cmdbuf.jit.data import DEEPEST, DICTS, ITERATORS, VIEWS, is_data, is_deep, is_host_array
from cmdbuf.jit.ir import Const, Var, abbreviated


def _advanced(source: Iterable[Any], taken: int | None, _keys: object) -> Iterator[Any]:
    """Return an iterator that has given so many items, or with None all of them."""
    for _ in islice(iterator := iter(source), taken):
        pass
    return iterator


# The types whose virtual objects hold the arguments of a function that makes them.
MAKERS: dict[type, Callable[..., Any]] = {
    **{kind: methodcaller(name) for kind, name in VIEWS.items()},
    **dict.fromkeys(ITERATORS.values(), _advanced),
    MappingProxyType: MappingProxyType,
    set: set,
}


class Constant:
    """An object that is the same at every replay."""

    __slots__ = ("example", "path", "type")

    def __init__(self, example: Any, path: str = "") -> None:
        self.example, self.type, self.path = example, type(example), path


class Variable:
    """A variable of the IR, with its value in this trace.

    `path` is how the program came by it, as in `self.t`. It `is_plain` if it is data or a numpy
    array. It lives as long as the traced function can reach the object.
    """

    __slots__ = ("__weakref__", "example", "is_plain", "path", "type", "var")

    def __init__(self, var: Var, path: str, is_plain: bool, example: Any) -> None:
        self.var, self.type, self.path = var, var.type, path
        self.is_plain, self.example = is_plain, example

    def twin(self) -> "Variable":
        """Return a copy for our own notes, which does not hide that the function has let go."""
        return Variable(self.var, self.path, self.is_plain, self.example)


class Virtual:
    """A container or an object that the function has made, and that nobody else has yet.

    A replay makes it only if it is materialized. `parts` has its items, its attributes by name, or
    the arguments of its maker.
    """

    __slots__ = ("__weakref__", "is_events", "materialized", "parts", "type")
    path = "..."

    def __init__(self, kind: type, parts: Any) -> None:
        self.type, self.parts = kind, parts
        self.materialized: Variable | None = None
        self.is_events = False  # whether it is an array's list of them


class Method(NamedTuple):
    """A function that is bound to an object."""

    function: Constant
    owner: "Value"
    made: list[Variable]  # the bound method itself, once it is materialized
    type: builtins.type = MethodType
    path: str = "..."


class AllEvents(NamedTuple):
    """All the items of an array's list of events, however many there are at the time."""

    events: Variable
    type: builtins.type = object
    path: str = "..."


Value: TypeAlias = Constant | Variable | Virtual | Method | AllEvents
Keywords: TypeAlias = dict[str, Value]
NONE = Constant(None)


def current(value: Value) -> Value:
    """Return the variable for a mutable object that is materialized: its parts are stale."""
    if type(value) is Virtual and value.materialized and not issubclass(value.type, tuple):
        return value.materialized
    return value


def variables_in(*values: Value) -> list[Variable]:
    """Return the variables that some values are, or are built of."""
    waiting, seen, found = list(values), set[Virtual](), []
    while waiting:
        value = waiting.pop()
        if isinstance(value, Variable):
            found.append(value)
        elif isinstance(value, Method):
            waiting += value.owner, *value.made
        elif isinstance(value, Virtual) and value not in seen:
            seen.add(value)
            parts = [value.materialized] if value.materialized else value.parts
            waiting += parts.values() if isinstance(parts, dict) else parts
    return found


def tuple_of(parts: list[Value]) -> Value:
    """Return a tuple of values, which is constant if they all are."""
    constants = [each.example for each in parts if type(each) is Constant]
    is_constant = len(constants) == len(parts) and not is_deep(tuple(constants))
    return Constant(tuple(constants)) if is_constant else Virtual(tuple, parts)


def sequence_of(kind: type, parts: list[Value]) -> Value:
    """Return a list or a tuple of values."""
    return Virtual(list, parts) if kind is list else tuple_of(parts)


def is_plain(value: Value, depth: int = 1, levels: int = DEEPEST) -> bool:
    """Return whether a value is data or a numpy array, or is built of such with lists that deep."""
    value = current(value)
    if type(value) is Constant:
        return is_data(value.example) or is_host_array(value.example)
    if type(value) is Virtual and value.type in (tuple, list, slice) and levels:
        if value.type is slice and any(each.type is ndarray for each in value.parts):
            return False  # which could not be taken as constant
        inner = depth - 1 if value.type is list else depth if depth > 1 else 0
        return inner >= 0 and all(is_plain(each, inner, levels - 1) for each in value.parts)
    return type(value) is Variable and value.is_plain


def is_fixed(value: Value, levels: int = DEEPEST) -> bool:
    """Return whether a value is a Constant, or is built of such."""
    if type(value) is Constant:
        return True
    value = current(value)
    if type(value) is Virtual and value.type in (tuple, list, slice, dict) and levels:
        parts = value.parts.values() if value.type is dict else value.parts
        return all(is_fixed(each, levels - 1) for each in parts)
    return False


def concrete(value: Value | Const) -> Any:
    """Return the object that a value is in this trace, or a copy of it if it is virtual."""
    if isinstance(value, (Constant, Variable)):
        return value.example
    if isinstance(value, Const):
        return value.value
    if isinstance(value, Method):
        function = value.function.example
        return value.made[0].example if value.made else function.__get__(concrete(value.owner))
    assert isinstance(value, Virtual)
    if value.materialized:
        return value.materialized.example
    kind, parts = value.type, value.parts
    if kind in DICTS:
        return kind({key: concrete(each) for key, each in parts.items()})
    if kind in MAKERS:
        return MAKERS[kind](*map(concrete, parts))
    if isinstance(parts, dict):
        instance: Any = object.__new__(kind)
        vars(instance).update({name: concrete(each) for name, each in parts.items()})
        return instance
    items: list[Any] = []
    for each in parts:
        items += each.events.example if isinstance(each, AllEvents) else [concrete(each)]
    if kind is slice:
        return slice(*items)
    return items if kind is list else tuple.__new__(kind, items)


def path_of(value: Value | Const) -> str:
    """Return how the program would name a value, for messages and for the value profile."""
    if isinstance(value, Const) or (type(value) is Constant and not value.path):
        return abbreviated(concrete(value)) or "..."
    return value.path
