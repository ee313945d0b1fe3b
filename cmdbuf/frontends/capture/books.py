"""Pools that take memory back by a call, which show in the books that they keep.

A function *lends* if it launches nothing, changes numbers that lie near device memory, and returns
a number or memory. The loan has been *returned* once one of those numbers is back, as the start of
a free range is.
"""

import gc
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import attrs
import numpy as np

from cmdbuf.frontends.capture.heap import (
    ITEMS_SEARCHED,
    MEMORY_HOLDERS,
    attributes,
    handle_of,
    is_ours,
    memory_in,
    variables,
)
from cmdbuf.ir.sourceline import SourceLine, user_line

_CALLS_WATCHED = 4  # of a function that has not lent
_OWNERS_SEARCHED, _PARTS_SEARCHED = 16, 256
_LARGEST_BITMAP = 1 << 16
_CONTAINERS = (list, tuple, dict, set, deque)
_LEAVES = (*MEMORY_HOLDERS, int, np.integer)
_ENTERED = (*_CONTAINERS, *_LEAVES, bytearray, np.ndarray)

Entries = Counter[object]  # the numbers, lengths and handles in one variable
Field = tuple[int, str]  # a variable, with its owner's id


class _Handle(NamedTuple):
    value: int


class _Call(NamedTuple):
    launches: int
    books: dict[Field, Entries]


@attrs.define
class _Loan:
    owner: object
    line: SourceLine | None
    taken: set[object] = attrs.Factory(set)
    left: Entries = attrs.Factory(Counter)  # by the latest call that lent
    near: set[int] = attrs.Factory(set)  # handles
    is_returned: bool = False

    def compare(self, now: Entries) -> None:
        self.is_returned |= any(now[each] > self.left[each] for each in self.taken)


class Books:
    def __init__(self) -> None:
        self.launches = 0  # that have been recorded
        self._idle_calls = Counter[CodeType]()
        self._calls: dict[int, _Call] = {}  # by the id of their frames
        self._loans: dict[Field, _Loan] = {}
        self._popped: dict[int, tuple[Iterable[object], SourceLine | None]] = {}

    def on_call(self, frame: FrameType) -> None:
        if self._idle_calls[frame.f_code] < _CALLS_WATCHED and _may_lend(frame):
            books = {field: entries for field, _, entries in _books_near(frame)}
            self._calls[id(frame)] = _Call(self.launches, books)

    def on_return(self, frame: FrameType, value: object) -> None:
        if (call := self._calls.pop(id(frame), None)) and not self._lends(call, frame, value):
            self._idle_calls[frame.f_code] += 1

    def on_pop(self, frame: FrameType, items: object) -> None:
        """For a pool that has no function of its own."""
        if isinstance(items, list | deque | set) and id(items) not in self._popped:
            self._popped |= {id(items): (items, user_line())} if _may_lend(frame) else {}

    def close(self) -> dict[SourceLine | None, set[int]]:
        """The handles of what may have been lent and returned, by the line that took it."""
        found = defaultdict[SourceLine | None, set[int]](set)
        for (_, name), loan in self._loans.items():
            for value in _values_now(loan.owner, name):
                loan.compare(_entries(value))
            found[loan.line] |= loan.near if loan.is_returned else set()
        for items, line in self._popped.values():
            found[line] |= {handle_of(each) for item in list(items) for each in memory_in(item)}
        self._calls, self._loans, self._popped = {}, {}, {}
        return found

    def _lends(self, call: _Call, frame: FrameType, value: object) -> bool:
        is_passed_on = not isinstance(value, int) and id(value) in map(id, _arguments(frame))
        if call.launches != self.launches or is_passed_on or type(value) is bool:
            return False
        if not (lent := _entries(value)):
            return False
        books, has_lent = list(_books_near(frame)), False
        near = _handles(lent) or _handles(*(entries for _, _, entries in books))
        new = _handles(lent) - _handles(*call.books.values())  # as an empty pool lends
        for field, owner, now in books if near else ():
            before = call.books.get(field, now)
            if taken := set(before - now) | (new if ("length", 0) in now else set()):
                loan = self._loans.setdefault(field, _Loan(owner, user_line()))
                loan.compare(before)
                loan.taken |= taken
                loan.near |= {each.value for each in near}
                loan.left, has_lent = now, True
        return has_lent


def _may_lend(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return not is_ours(module) and module.partition(".")[0] not in ("pyopencl", "numpy")


def _arguments(frame: FrameType) -> list[object]:
    code, found = frame.f_code, variables(frame)
    return [found.get(name) for name in code.co_varnames[: code.co_argcount]]


def _books_near(frame: FrameType) -> Iterator[tuple[Field, object, Entries]]:
    """The variables that a function names, and those of the objects nearest to it."""
    code, own, outer = frame.f_code, variables(frame), frame.f_globals
    owners: list[tuple[object, dict[str, Any]]] = [
        *((each, _fields(each)) for each in _arguments(frame)),
        (code, {name: own.get(name) for name in code.co_freevars}),
        (outer, {name: outer[name] for name in code.co_names if name in outer}),
    ]
    seen = set[int]()
    for owner, fields in owners:  # which grows
        if fields and id(owner) not in seen and len(seen) < _OWNERS_SEARCHED:
            seen.add(id(owner))
            owners.append((type(owner), _fields(type(owner))))
            for name, value in fields.items():
                if not issubclass(type(value), _ENTERED):
                    owners.append((value, _fields(value)))
                elif entries := _entries(value):
                    yield (id(owner), name), owner, entries


def _fields(owner: object) -> dict[str, Any]:
    """A container is its own one field, which has no name."""
    if issubclass(type(owner), _ENTERED):
        return {"": owner}
    if type(owner) is type:
        is_foreign = owner.__module__ != "builtins" and not is_ours(owner.__module__)
        return {k: v for k, v in vars(owner).items() if k[:2] != "__"} if is_foreign else {}
    return {} if is_ours(type(owner).__module__) else attributes(owner)


def _values_now(owner: Any, name: str) -> Iterator[object]:
    if type(owner) is not CodeType:
        yield (owner if name and type(owner) is dict else _fields(owner)).get(name)
        return
    for function in gc.get_referrers(owner):
        if type(function) is FunctionType and function.__closure__:
            with suppress(ValueError):  # it is unset
                yield function.__closure__[owner.co_freevars.index(name)].cell_contents


def _entries(value: object) -> Entries:
    """Books are flat: of an object within them, only its own numbers and memory count."""
    parts: list[Any] = [value]
    found: list[object] = []
    for part in islice(parts, _PARTS_SEARCHED):  # which grows
        kind = type(part)
        if issubclass(kind, int | np.integer):
            found.append(int(part))
        elif issubclass(kind, MEMORY_HOLDERS):
            found += (_Handle(handle_of(each)) for each in memory_in(part, 0))
        elif issubclass(kind, bytearray | np.ndarray):
            is_bitmap = (bits := np.asarray(part)).dtype.kind in "biu"
            found += [hash(bits.tobytes())] if is_bitmap and bits.size <= _LARGEST_BITMAP else []
        elif issubclass(kind, _CONTAINERS):
            found += [] if issubclass(kind, tuple) else [("length", len(part))]
            parts += islice(dict.items(part) if issubclass(kind, dict) else part, ITEMS_SEARCHED)
        elif kind in (slice, range):
            parts.append(part.start)
        elif not issubclass(kind, str | float | type):
            parts += (each for each in attributes(part).values() if issubclass(type(each), _LEAVES))
    return Counter(found)


def _handles(*books: Entries) -> set[_Handle]:
    return {each for entries in books for each in entries if type(each) is _Handle}
