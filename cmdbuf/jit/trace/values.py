"""What the tracer has in the place of each of the program's values.

It may steer by a value's `kind`, and by a Constant's `now`, since guards vouch for those. Only the
tape reads a Variable's `now`.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from itertools import chain, islice
from operator import methodcaller
from types import FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

MISSING: Any = object()
_DEEPEST = 12  # tuples within tuples, beyond which one counts as any other object, such as a chain
NUMBERS = (bool, int, float, complex, *{np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG"})
_DATA = frozenset([*NUMBERS, str, bytes, range, type(None), type(...), type(NotImplemented)])
DICTS: tuple[type, ...] = dict, OrderedDict, defaultdict
_VIEWS = {name: [getattr(kind(), name)() for kind in DICTS] for name in ("keys", "values", "items")}
VIEWS = {type(view): name for name, views in _VIEWS.items() for view in views}
# By the kind that each goes through.
ITERATORS: dict[type, type] = {
    type(each): type(iter(each)) for each in chain([list[Any](), ()], *_VIEWS.values())
}


def _advanced(source: Iterable[Any], taken: int | None, _keys: object) -> Iterator[Any]:
    """With None, it is exhausted."""
    for _ in islice(iterator := iter(source), taken):
        pass
    return iterator


# The kinds that are built of what they would be made from, with the function that makes each.
MAKERS: dict[type, Callable[..., Any]] = {
    **{kind: methodcaller(name) for kind, name in VIEWS.items()},
    **dict.fromkeys(ITERATORS.values(), _advanced),
    MappingProxyType: MappingProxyType,
    set: set,
}


class Constant:
    """The same at every replay."""

    __slots__ = ("kind", "now", "path")

    def __init__(self, now: Any, path: str = "") -> None:
        self.now, self.kind, self.path = now, type(now), path


class Variable:
    """A local of the generated code. `path` is how the program came by it, as in `self.t`."""

    __slots__ = ("__weakref__", "is_plain", "kind", "name", "now", "path")

    def __init__(self, name: str, kind: type, path: str, is_plain: bool, now: Any) -> None:
        self.name, self.kind, self.path, self.is_plain, self.now = name, kind, path, is_plain, now

    def twin(self) -> "Variable":
        """For our own notes, which must not hide that the function has let go of it."""
        return Variable(self.name, self.kind, self.path, self.is_plain, self.now)


class Built:
    """A container or an object that the function has made, and that nobody else has yet.

    A replay makes it only if it escapes. `parts` has its items, its attributes by name, or the
    arguments of its maker.
    """

    __slots__ = ("__weakref__", "escaped", "is_events", "kind", "parts")
    path = "..."

    def __init__(self, kind: type, parts: Any) -> None:
        self.kind, self.parts = kind, parts
        self.escaped: Variable | None = None
        self.is_events = False  # whether it is an array's list of them


class Method(NamedTuple):
    function: Constant
    owner: "Value"
    made: list[Variable]  # the bound method itself, once it has escaped
    kind: type = MethodType
    path: str = "..."


class Spread(NamedTuple):
    """All the items of an array's list of events, however many there are at the time."""

    events: Variable
    kind: type = object
    path: str = "..."


Value: TypeAlias = Constant | Variable | Built | Method | Spread
Keywords: TypeAlias = dict[str, Value]
NONE = Constant(None)


def current(value: Value) -> Value:
    """Once a mutable object has escaped, others may change it, so its parts are stale."""
    if type(value) is Built and value.escaped and not issubclass(value.kind, tuple):
        return value.escaped
    return value


def variables_in(*values: Value) -> list[Variable]:
    """Those that they are, or are built of."""
    waiting, seen, found = list(values), set[Built](), []
    while waiting:
        value = waiting.pop()
        if isinstance(value, Variable):
            found.append(value)
        elif isinstance(value, Method):
            waiting += value.owner, *value.made
        elif isinstance(value, Built) and value not in seen:
            seen.add(value)
            parts = [value.escaped] if value.escaped else value.parts
            waiting += parts.values() if isinstance(parts, dict) else parts
    return found


def tuple_of(parts: list[Value]) -> Value:
    constants = [each.now for each in parts if type(each) is Constant]
    is_constant = len(constants) == len(parts) and not is_deep(tuple(constants))
    return Constant(tuple(constants)) if is_constant else Built(tuple, parts)


def is_deep(thing: Any, levels: int = _DEEPEST) -> bool:
    """Return whether it nests tuples too deeply for the functions that look into them."""
    if type(thing) not in (tuple, frozenset):
        return False
    return not levels or any(is_deep(each, levels - 1) for each in thing)


def module_of(kind: type) -> str:
    """A class that ctypes makes for an array may have none."""
    return str(getattr(kind, "__module__", ""))


def is_data(thing: Any) -> bool:
    """Whether it is immutable, and computing with it runs none of the program's code."""
    if (kind := type(thing)) in _DATA:
        return True
    if kind is tuple or kind is frozenset:
        return not is_deep(thing) and all(map(is_data, thing))
    if kind is slice:
        return is_data((thing.start, thing.stop, thing.step))
    if kind is type:
        return thing in _DATA or thing is object or issubclass(thing, np.generic)
    return issubclass(kind, np.dtype) or (issubclass(kind, Enum) and _is_plain_member(thing))


def _is_plain_member(member: Enum) -> bool:
    """Return whether an enum's member holds data, and has no operator of the program's."""
    operators = (
        method
        for base in type(member).__mro__
        for name, method in vars(base).items()
        if name.startswith("__") and name != "__init__" and type(method) is FunctionType
    )
    return is_data(member._value_) and all(each.__module__ == "enum" for each in operators)


def is_host_array(thing: Any) -> bool:
    return type(thing) is np.ndarray and not thing.dtype.hasobject


def is_plain_kind(kind: type) -> bool:
    return kind in _DATA or issubclass(kind, np.dtype)


def is_plain(value: Value, depth: int = 1, levels: int = _DEEPEST) -> bool:
    """Whether it is data or a numpy array, or was built of such, with lists only that deep."""
    value = current(value)
    if type(value) is Constant:
        return is_data(value.now) or is_host_array(value.now)
    if type(value) is Built and value.kind in (tuple, list, slice) and levels:
        inner = depth - 1 if value.kind is list else depth if depth > 1 else 0
        return inner >= 0 and all(is_plain(each, inner, levels - 1) for each in value.parts)
    return type(value) is Variable and value.is_plain


def is_fixed(value: Value, levels: int = _DEEPEST) -> bool:
    """Whether it is a Constant, or was built of such."""
    value = current(value)
    if type(value) is Built and value.kind in (tuple, list, slice, dict) and levels:
        parts = value.parts.values() if value.kind is dict else value.parts
        return all(is_fixed(each, levels - 1) for each in parts)
    return type(value) is Constant


def concrete(value: Value) -> Any:
    """The object itself, or a copy if it has only been built."""
    if isinstance(value, (Constant, Variable)):
        return value.now
    if isinstance(value, Method):
        return (
            value.made[0].now if value.made else value.function.now.__get__(concrete(value.owner))
        )
    assert isinstance(value, Built)
    if value.escaped:
        return value.escaped.now
    kind, parts = value.kind, value.parts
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
        items += each.events.now if isinstance(each, Spread) else [concrete(each)]
    if kind is slice:
        return slice(*items)
    return items if kind is list else tuple.__new__(kind, items)
