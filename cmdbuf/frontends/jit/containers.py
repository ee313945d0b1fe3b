"""Python's rules for items and iteration, on the tracer's values."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from cmdbuf.frontends.jit.heap import Place
from cmdbuf.frontends.jit.objects import Objects, lookup
from cmdbuf.frontends.jit.tape import path_of
from cmdbuf.frontends.jit.values import (
    MISSING,
    Built,
    Constant,
    Spread,
    Value,
    Variable,
    current,
    is_plain,
    tuple_of,
)

_END = Constant(MISSING)


def is_sequence(value: Value) -> bool:
    kind = value.kind
    return kind is list or (issubclass(kind, tuple) and (kind is tuple or is_named_tuple(kind)))


def is_named_tuple(kind: type) -> bool:
    own = ("__getitem__", "__iter__", "__len__", "__bool__", "__getattr__")
    return hasattr(kind, "_fields") and all(lookup(kind, n) is lookup(tuple, n) for n in own)


class Containers(Objects):
    def item(self, owner: Value, key: Value) -> Value:
        tape, owner, key = self.tape, current(owner), self.unpacked(key)
        if isinstance(owner, Built) and is_plain(key) and key.kind is not np.ndarray:
            if owner.kind is dict:
                return owner.parts[tape.pin(key).now]
            if is_sequence(owner) and (isinstance(key, Constant) or not is_plain(owner)):
                parts = owner.parts if owner.kind is list else tuple(owner.parts)  # for its errors
                return self._part(owner, parts[tape.pin(key).now], key.kind is slice)
        if self._is_frozen(owner) and isinstance(key, Constant):
            return tape.fold("{}[{}]", owner, key)
        if is_plain(owner) and is_plain(key):
            return tape.compute("{}[{}]", owner, key)
        if owner.kind is list and key.kind is slice and is_plain(key) and not self.in_library:
            self.stored_at(Place(owner, None))
            return tape.compute("{}[{}]", owner, key, path=f"{path_of(owner)}[...]")
        if is_sequence(owner) and key.kind is slice and is_plain(key):
            return self._part(owner, list(self.items(owner))[tape.pin(key).now], True)
        if place := self._item_place(owner, key):
            return self.read(place, f"{path_of(owner)}[{path_of(key)}]")
        if method := self.special_method(owner, "__getitem__"):
            return self.call(method, [owner, key])
        return self.hand_over(f"{path_of(owner)}[...]", "{}[{}]", owner, key)

    @staticmethod
    def _part(whole: Value, part: Any, is_slice: bool) -> Value:
        if not is_slice:
            return part
        return Built(list, part) if whole.kind is list else tuple_of(list(part))

    def _item_place(self, owner: Value, key: Value) -> Place | None:
        if isinstance(owner, Built) or not is_plain(key) or key.kind is np.ndarray:
            return None
        if owner.kind is dict:
            return Place(owner, key if isinstance(key, Constant) else self.tape.compute("{}", key))
        if not is_sequence(owner) or not issubclass(key.kind, int | np.integer):
            return None
        if isinstance(key, Constant) and key.now < 0 and owner.kind is not list:
            at = self.length(owner) + int(key.now)
            return Place(owner, Constant(at)) if at >= 0 else None
        if isinstance(key, Constant) and key.now < 0:
            self.before_sizing(owner)
            if not self.tape.decide("len({}) + {} >= 0", owner, key):
                return None
            key = self.tape.compute("len({}) + {}", owner, key, is_typed=True)
        return Place(owner, key)

    def set_item(self, owner: Value, key: Value, value: Value) -> None:
        tape, owner, key = self.tape, current(owner), self.unpacked(key)
        is_simple = is_plain(key) and key.kind not in (slice, np.ndarray)
        if isinstance(owner, Built) and owner.kind in (list, dict) and is_simple:
            owner.parts[tape.pin(key).now] = value
            return
        if owner.kind in (list, dict) and (place := self._item_place(owner, key)):
            assert place.key is not None
            exists = "{0} in {1}" if owner.kind is dict else "-len({1}) <= {0} < len({1})"
            resizes = not tape.decide(exists, place.key, owner)
            if owner.kind is dict or not resizes:
                self.store(place, value, resizes=resizes)
                return
        if method := self.special_method(owner, "__setitem__"):
            self.call(method, [owner, key, value])
            return
        what = f"a store to {path_of(owner)}[...]"
        self.hand_over(what, "{}({}, {}, {})", Constant(operator.setitem), owner, key, value)

    def has_key(self, owner: Value, key: Value) -> bool | None:
        """Of a dict. None if only asking it would tell."""
        owner, key = current(owner), self.unpacked(key)
        if isinstance(owner, Built) and is_plain(key) and key.kind is not np.ndarray:
            return self.tape.pin(key).now in owner.parts
        if (place := self._item_place(owner, key)) is None:
            return None
        return bool(self.stored_at(place)) or self.tape.decide("{} in {}", key, owner)

    def keys(self, owner: Value) -> Iterator[Value]:
        if isinstance(owner := current(owner), Built):
            keys: list[Value] = list(map(Constant, owner.parts))
        else:
            self.before_sizing(owner)
            keys = list(
                self.items(self.tape.load("tuple({})", owner, path=f"keys of {owner.path}"))
            )
        for key in keys:
            yield key
            if self.length(owner) != len(keys):
                raise RuntimeError("dictionary changed size during iteration")

    def size(self, owner: Value) -> Value:
        """Of a sequence or a dict: a Constant, unless it is known to change."""
        if isinstance(owner := current(owner), Built | Constant):
            return Constant(self.length(owner))
        self.before_sizing(owner)
        return self.tape.load("len({})", owner, path=f"len({owner.path})")

    def length(self, owner: Value) -> int:
        """Of a sequence or a dict, as a constant."""
        if isinstance(owner := current(owner), Built):
            return len(owner.parts)
        if self._is_frozen(owner):
            return self.tape.fact(len, owner)
        self.before_sizing(owner)
        return self.tape.decide("len({})", owner)

    def items(self, iterable: Value, *, spreads: bool = False) -> Iterator[Value]:
        """In PyOpenCL's code, or with `spreads`, an array's events come as one Spread."""
        iterable = current(iterable)
        kind = iterable.kind
        is_events = isinstance(iterable, Variable) and iterable.name in self._event_lists
        if isinstance(iterable, Variable) and is_events and (spreads or self.in_library):
            yield Spread(iterable)
        elif isinstance(iterable, Constant) and kind in (tuple, range, str):
            yield from map(Constant, iterable.now)
        elif kind is dict:
            yield from self.keys(iterable)
        elif is_sequence(iterable) or (kind in (range, str, np.ndarray) and is_plain(iterable)):
            number = 0
            while number < self.length(iterable):
                yield self.item(iterable, Constant(number))
                number += 1
        else:
            what = f"going through {path_of(iterable)}"
            iterator = self.hand_over(what, "iter({})", iterable)
            while True:
                each = self.hand_over(what, "next({}, {})", iterator, _END)
                if each.kind is object and self.tape.decide("{} is {}", each, _END):
                    return
                yield each

    def unpacked(self, value: Value) -> Value:
        """A tuple of the program's as its items, so that it can be seen to be plain."""
        if value.kind is tuple and isinstance(value, Variable) and not value.is_plain:
            return tuple_of([self.unpacked(each) for each in self.items(value)])
        return current(value)
