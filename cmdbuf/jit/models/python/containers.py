"""Python's rules for items and iteration, on the tracer's values."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from cmdbuf.jit.models.python.attributes import lookup
from cmdbuf.jit.trace.effects import Place
from cmdbuf.jit.trace.evaluation import path_of
from cmdbuf.jit.trace.events import EventLists
from cmdbuf.jit.trace.values import (
    DICTS,
    ITERATORS,
    MISSING,
    NONE,
    VIEWS,
    Built,
    Constant,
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


def view_of(owner: Value, name: str) -> Built:
    return Built(type(getattr(owner.kind(), name)()), [owner])


def viewed(value: Value) -> tuple[Value, str] | None:
    """The dict and the method, if the function has made a view such as `d.keys()`."""
    if isinstance(value := current(value), Built) and value.kind in VIEWS:
        return current(value.parts[0]), VIEWS[value.kind]
    return None


def is_iterator(value: Value) -> bool:
    return isinstance(value, Built) and value.kind in ITERATORS.values()


def behind(value: Value) -> Value:
    """The dict, if the function has made a read-only proxy of one."""
    value = current(value)
    is_proxy = isinstance(value, Built) and value.kind is MappingProxyType
    return current(value.parts[0]) if is_proxy else value  # type: ignore[union-attr]


class Containers(EventLists):
    def item(self, owner: Value, key: Value) -> Value:
        tape, owner, key = self.tape, self.counted(behind(owner)), self.unpacked(key)
        if isinstance(owner, Built) and is_plain(key) and key.kind is not np.ndarray:
            if owner.kind in DICTS:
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
        is_made = owner.kind is defaultdict and not self.has_key(owner, key)
        if not is_made and (place := self._item_place(owner, key)):
            if self.tries and owner.kind in DICTS and not self.has_key(owner, key):
                self.fail(KeyError, "{}[{}]", owner, key)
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
        if isinstance(owner, Built) or key.kind is np.ndarray:
            return None
        if not is_plain(key):
            return Place(owner, key) if owner.kind in DICTS and self._is_unique(key) else None
        if owner.kind in DICTS:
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

    def _is_unique(self, key: Value) -> bool:
        """Whether it is a key by its identity, as a parameter is in an optimizer's state."""
        return isinstance(key, Constant | Variable) and all(
            self.of_class(key.kind, name) is lookup(object, name) for name in ("__hash__", "__eq__")
        )

    def set_item(self, owner: Value, key: Value, value: Value) -> None:
        tape, owner, key = self.tape, self.counted(owner), self.unpacked(key)
        is_simple = is_plain(key) and key.kind not in (slice, np.ndarray)
        is_own_dict = isinstance(owner, Built) and owner.kind in DICTS
        if is_own_dict and is_simple and not self.has_key(owner, key):
            owner = self.resizable(owner)
        if isinstance(owner, Built) and owner.kind in (list, *DICTS) and is_simple:
            owner.parts[tape.pin(key).now] = value
            return
        if owner.kind in (list, *DICTS) and (place := self._item_place(owner, key)):
            resizes = self.adds_key(place)
            if owner.kind in DICTS or not resizes:
                peek = "dict.get({0}, {1})" if owner.kind in DICTS else "{0}[{1}]"
                self.replace(place, value, peek, resizes=resizes)
                return
        if method := self.special_method(owner, "__setitem__"):
            self.call(method, [owner, key, value])
            return
        what = f"a store to {path_of(owner)}[...]"
        self.hand_over(what, "{}({}, {}, {})", Constant(operator.setitem), owner, key, value)

    def adds_key(self, place: Place) -> bool:
        """Return whether a dict lacks the key, or a list the index."""
        assert place.key is not None
        exists = "{0} in {1}" if place.owner.kind in DICTS else "-len({1}) <= {0} < len({1})"
        return not self.tape.decide(exists, place.key, place.owner)

    def has_key(self, owner: Value, key: Value) -> bool | None:
        """Of a dict. None if only asking it would tell."""
        owner, key = current(owner), self.unpacked(key)
        if isinstance(owner, Built) and is_plain(key) and key.kind is not np.ndarray:
            return self.tape.pin(key).now in owner.parts
        if (place := self._item_place(owner, key)) is None:
            return None
        return bool(self.stored_at(place)) or self.tape.decide("{} in {}", key, owner)

    def size(self, owner: Value) -> Value:
        """Of a sequence or a dict: a Constant, unless it is known to change."""
        if isinstance(owner := self.counted(owner), Built | Constant):
            return Constant(self.length(owner))
        self.before_sizing(owner)
        return self.tape.load("len({})", owner, path=f"len({owner.path})")

    def length(self, owner: Value) -> int:
        """Of a sequence or a dict, as a constant."""
        if isinstance(owner := self.counted(owner), Built):
            return len(owner.parts)
        if self._is_frozen(owner):
            return self.tape.fact(len, owner)
        self.before_sizing(owner)
        return self.tape.decide("len({})", owner)

    def items(self, iterable: Value) -> Iterator[Value]:
        """In PyOpenCL's code, an array's events come as one Spread."""
        iterable = behind(iterable)
        kind = iterable.kind
        if self.in_library and (events := self.all_events(iterable)) is not None:
            yield from events
        elif isinstance(iterable, Constant) and kind in (tuple, range, str):
            yield from map(Constant, iterable.now)
        elif is_sequence(iterable) or (kind in (range, str, np.ndarray) and is_plain(iterable)):
            number = 0
            while number < self.length(iterable):
                yield self.item(iterable, Constant(number))
                number += 1
        else:
            what = f"going through {path_of(iterable)}"
            iterator = self.iterator(iterable) or self.hand_over(what, "iter({})", iterable)
            while each := self.next(iterator, what):
                yield each

    def contents(self, sequence: Value) -> list[Value]:
        """Its items, to be put into another list, where an array's events need not be counted."""
        events = self.all_events(sequence)
        if events is None or self.in_library:
            return list(self.items(sequence))
        return self.kept(events)

    def iterator(self, iterable: Value) -> Value | None:
        """Its parts are what it goes through, how many it has given, and a dict's keys."""
        if is_iterator(iterable := behind(iterable)):
            return iterable
        if iterable.kind in (list, tuple):
            return Built(ITERATORS[iterable.kind], [iterable, Constant(0), NONE])
        owner, name = viewed(iterable) or (iterable, "keys")
        if owner.kind not in DICTS:
            return None
        view = view_of(owner, name)
        iterator = Built(ITERATORS[view.kind], [view, Constant(0), self._keys(owner)])
        self.dict_iterators.append(weakref.ref(iterator))
        return iterator

    def _keys(self, owner: Value) -> Value:
        if isinstance(owner, Built):
            return Constant(tuple(owner.parts))
        self.before_sizing(owner)
        return self.tape.load("tuple({})", owner, path=f"keys of {path_of(owner)}")

    def next(self, iterator: Value, what: str) -> Value | None:
        """None at its end."""
        if not is_iterator(iterator := current(iterator)):
            each = self.hand_over(what, "next({}, {})", iterator, _END)
            is_end = each.kind is object and self.tape.decide("{} is {}", each, _END)
            return None if is_end else each
        assert isinstance(iterator, Built)
        source, taken, keys = iterator.parts
        if taken is NONE:
            return None
        owner, name = viewed(source) or (source, "")
        if name and not isinstance(owner, Built):
            self.before_sizing(owner)
            if iterator.escaped:  # since a store has changed the dict's size
                return self.next(iterator, what)
        length = self.length(keys if name else owner)
        iterator.parts[1] = Constant(taken.now + 1) if taken.now < length else NONE
        if taken.now >= length:
            return None
        key = self.item(keys, taken) if name else taken
        if name == "keys":
            return key
        return tuple_of([key, self.item(owner, key)]) if name == "items" else self.item(owner, key)

    def resizable(self, owner: Value) -> Value:
        """Return a dict whose keys are about to change: the real one, if it is being iterated."""
        if isinstance(owner := current(owner), Built):
            sources = (viewed(each.parts[0]) for each in self.open_dict_iterators())
            if any(source and source[0] is owner for source in sources):
                self.pause()
        return current(owner)

    def unpacked(self, value: Value) -> Value:
        """A tuple of the program's as its items, so that it can be seen to be plain."""
        if value.kind is tuple and isinstance(value, Variable) and not value.is_plain:
            return tuple_of([self.unpacked(each) for each in self.items(value)])
        return current(value)
