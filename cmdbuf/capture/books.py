"""Pools that take memory back by a call, which show in the books that they keep.

Books are a variable near recorded memory, from which the captured code takes something and puts it
back: a block, the start of a free range, a flag. A count of depth looks the same, but only a pool's
books lack something between two replays. So that is when they are read again.
"""

import dis
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import attrs
import numpy as np

from cmdbuf.capture.handles import MEMORY_HOLDERS, handle_of, memory_in
from cmdbuf.opencl.heap import CONTAINERS, attributes, container_base, variables, walk

# Each function is looked at for so many calls and commands, or until so many entries were read.
_CALLS, _COMMANDS, _ENTRIES_READ = 3, 64, 20_000
_OWNERS_SEARCHED, _PARTS_SEARCHED = 16, 1 << 14
_BITMAPS = (bytearray, np.ndarray)
_INTEGERS = (np.dtype(code).type for code in np.typecodes["AllInteger"])
_PLAIN = set(map(id, (int, bool, str, type(None), *_INTEGERS)))
_GONE = object()

Entries = Counter[object]  # of one variable: its numbers, names, lengths and blocks


@attrs.define(eq=False)
class Book:
    name: str
    first: Entries
    lacked: Entries = attrs.Factory(Counter)  # of those, at one time or another
    near: set[int] = attrs.Factory(set)  # handles
    read: Callable[[], object] | None = None  # once it matters, since this may keep it alive
    at_rest: Entries = attrs.Factory(Counter)

    def copy(self) -> "Book":
        return attrs.evolve(self)

    def accept(self, *, only_varying: bool = False) -> None:
        if self.read and not only_varying:
            self.at_rest = _entries(self.read())

    def violation(self) -> str | None:
        """Say so if it lacks something that it had as the capture ended."""
        value = self.read() if self.read else _GONE
        if value is _GONE or self.at_rest <= _entries(value):
            return None
        return (
            f"the captured code took something from {self.name} and put it back, as from a pool, "
            "and now it is taken again. If that is memory, a replay would overwrite it. Have the "
            "step's memory allocated before the capture, and keep it"
        )


class _Sight(NamedTuple):
    owner: Any  # an object, a container, a module's globals, or a closure's code; None to skip it
    name: str
    value: object


class Books:
    def __init__(self) -> None:
        self.are_watched = True
        self._books: dict[tuple[int, str], Book] = {}
        self._calls, self._commands, self._effort = (Counter[CodeType]() for _ in range(3))
        self._watched: set[int] = set()  # the ids of frames

    def on_call(self, frame: FrameType) -> None:
        if self._calls[frame.f_code] < _CALLS and _is_watchable(frame):
            self._calls[frame.f_code] += 1
            self._watched.add(id(frame))
            self.look(frame)

    def on_return(self, frame: FrameType, value: object) -> None:
        if id(frame) in self._watched:
            self._watched.remove(id(frame))
            self.look(frame, value)

    def on_command(self, frame: FrameType) -> None:
        """For each frame on the stack, which may keep a pool's books with no call."""
        if self._commands[frame.f_code] < _COMMANDS and _is_watchable(frame):
            self._commands[frame.f_code] += 1
            self.look(frame)

    def look(self, frame: FrameType, returned: object = None) -> None:
        if not self.are_watched or self._effort[frame.f_code] > _ENTRIES_READ:
            return
        near = set[int]()
        lends_memory = "memory" in _entries([returned], near)
        seen = [(each, _entries(each.value, near)) for each in _sights_near(frame)]
        self._effort[frame.f_code] += sum(entries.total() for _, entries in seen)
        for sight, now in seen:
            key = id(sight.owner), sight.name
            if (book := self._books.get(key)) is None:
                book = self._books[key] = Book(_name_of(sight), now)
            lacks = Counter[object]() if now == book.first else book.first - now
            if lends_memory and ("length", 0) in now:  # an empty pool lends what it never had
                lacks["memory"] = 1
            if lacks:
                book.lacked |= lacks
                book.read = book.read or _reader(sight)
            if book.read:
                book.near |= near

    def close(self) -> list[Book]:
        """Those to which something has been put back."""
        books, self._books, found = self._books, {}, []
        for book in books.values():
            if book.read and book.near:
                book.at_rest = now = _entries(book.read())
                lowest = ((each, book.first[each] - count) for each, count in book.lacked.items())
                found += [book] * any(now[each] > max(least, 0) for each, least in lowest)
        return found


def _is_watchable(frame: FrameType) -> bool:
    return _may_keep_books(frame.f_globals.get("__name__"))


def _may_keep_books(module: object) -> bool:
    return str(module).partition(".")[0] not in ("cmdbuf", "pyopencl", "numpy", "builtins")


def _sights_near(frame: FrameType) -> Iterator[_Sight]:
    """The variables that outlast a function and that it can reach, the nearest first."""
    code, own, outer = frame.f_code, variables(frame), frame.f_globals
    named = {name: outer[name] for name in code.co_names if name in outer}
    named = named if own.keys() == outer.keys() else named | own
    for name in _assigned(code) & named.keys():
        yield _Sight(code if name in code.co_freevars else outer, name, named[name])
    roots = (_Sight(None, name, value) for name, value in named.items())
    reached = walk(
        roots, _variables_within, identity=lambda each: id(each.value), max_opened=_OWNERS_SEARCHED
    )
    yield from (each for each in reached if each.owner is not None)


def _variables_within(variable: _Sight) -> list[_Sight]:
    """Return the fields of a variable's value, and its class, whose own fields are searched too."""
    owner = variable.value
    if variable.owner is not None and _is_read_whole(owner):
        return []
    fields = [_Sight(owner, name, value) for name, value in _fields(owner).items()]
    return [*fields, _Sight(None, "", type(owner))] if fields else []


@lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> frozenset[str]:
    """Its `global` and `nonlocal` names."""
    return frozenset(
        each.argval
        for each in dis.get_instructions(code)
        if each.opname == "STORE_GLOBAL"
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
    )


def _is_read_whole(value: object) -> bool:
    return issubclass(type(value), (*CONTAINERS, *_BITMAPS, *MEMORY_HOLDERS))


def _fields(owner: Any) -> dict[str, Any]:
    """A container or an array is its own one field, which has no name."""
    if _is_read_whole(owner):
        return {"": owner}
    if not _may_keep_books(_class_of(owner).__module__):
        return {}
    if not issubclass(type(owner), type):
        return _fields(type(owner)) | attributes(owner)
    return {k: v for k, v in vars(owner).items() if k[:2] != "__" and not _is_descriptor(v)}


def _is_descriptor(value: object) -> bool:
    return any("__get__" in vars(each) for each in type(value).__mro__)


def _class_of(owner: Any) -> type:
    return owner if issubclass(type(owner), type) else type(owner)


def _name_of(sight: _Sight) -> str:
    owner, name, _ = sight
    if not name:
        return f"a {type(owner).__name__}"
    if type(owner) in (dict, CodeType):
        return f"`{name}`"
    return f"`{_class_of(owner).__name__}.{name}`"


def _reader(sight: _Sight) -> Callable[[], object]:
    owner, name, value = sight
    if type(owner) is CodeType:
        functions = (each for each in gc.get_referrers(owner) if type(each) is FunctionType)
        cells = [(each.__closure__ or ())[owner.co_freevars.index(name)] for each in functions]
        cells = [each for each in cells if any(held is value for held in gc.get_referents(each))]
        return lambda: next(iter(gc.get_referents(*cells[:1])), None)
    if name and type(owner) is dict:
        return lambda: owner.get(name)
    if type(owner).__weakrefoffset__:
        reference, owner = weakref.ref(owner), None
        return lambda: _fields(reference()).get(name, _GONE)
    return lambda: _fields(owner).get(name, _GONE)


def _entries(value: object, near: set[int] | None = None) -> Entries:
    """Books are flat: an object within them counts with its own fields, and no further.

    The handles of its memory are added to `near`.
    """
    parts = list(walk([value], _contents, max_references=_PARTS_SEARCHED))
    objects = [part for part in parts if part is not value and _entry(part) == "object"]
    parts += (field for each in objects for field in attributes(each).values())
    entries = Counter(map(_entry, parts))
    if near is not None and "memory" in entries:
        holders = (each for each in parts if issubclass(type(each), MEMORY_HOLDERS))
        near.update(handle_of(each) for holder in holders for each in memory_in(holder, 0))
    if "object" in entries and len(parts) == 1:  # as the head of a linked list is
        return Counter([("object", id(value))])
    return entries


def _contents(thing: Any) -> Iterable[object]:
    """Return what a container holds; for a dict, pairs of a key and a value."""
    if (base := container_base(type(thing))) is None:
        return ()
    return islice(dict.items(thing) if base is dict else base.__iter__(thing), _PARTS_SEARCHED)


def _entry(thing: Any) -> object:
    kind = type(thing)
    if id(kind) in _PLAIN:
        return "plain", thing
    if issubclass(kind, float | complex | np.inexact | tuple):
        return None
    if base := container_base(kind):
        return "length", base.__len__(thing)
    if issubclass(kind, _BITMAPS):
        return _bits(thing)
    if issubclass(kind, Enum):
        return "member", id(thing)
    return "memory" if issubclass(kind, MEMORY_HOLDERS) else "object"


def _bits(thing: Any) -> object:
    """Not those of a mapping, which may have been closed."""
    array = np.asarray(thing)
    owner = array.base if type(array.base) is np.ndarray else array
    is_own = issubclass(type(thing), bytearray) or owner.flags.owndata
    is_bitmap = is_own and array.itemsize == 1 and array.size <= _PARTS_SEARCHED
    return ("bits", hash(array.tobytes())) if is_bitmap else None
