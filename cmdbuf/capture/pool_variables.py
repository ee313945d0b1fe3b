"""Detect pools that take memory back by a call, from the variables that track what is lent.

A pool variable is one near recorded memory, from which the captured code takes something and puts
it back: a block, the start of a free range, a flag. A depth counter looks the same, but only a
pool's variable lacks something between two replays. So each enqueue reads it again.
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

# Sampling is slow, so each function gets only so many calls, commands and entries read.
_CALLS, _COMMANDS, _ENTRIES_READ = 3, 64, 20_000
_OWNERS_SEARCHED, _PARTS_SEARCHED = 16, 1 << 14
_BITMAPS = (bytearray, np.ndarray)
_INTEGERS = (np.dtype(code).type for code in np.typecodes["AllInteger"])
_PLAIN = set(map(id, (int, bool, str, type(None), *_INTEGERS)))
_GONE = object()

Entries = Counter[object]  # of one variable: its numbers, names, lengths and blocks


@attrs.define(eq=False)
class PoolVariable:
    """Track a variable that may be a pool's, as a condition for each enqueue."""

    name: str
    first: Entries
    ever_missing: Entries = attrs.Factory(Counter)  # of `first`, at any time
    near: set[int] = attrs.Factory(set)  # the handles of memory that was seen beside it
    read: Callable[[], object] | None = None  # set late, since it may keep the owner alive
    baseline: Entries = attrs.Factory(Counter)

    def copy(self) -> "PoolVariable":
        return attrs.evolve(self)

    def accept(self, *, only_varying: bool = False) -> None:
        """Take the variable's present contents as the baseline."""
        if self.read and not only_varying:
            self.baseline = _entries(self.read())

    def violation(self) -> str | None:
        """Return why a replay is unsafe, if the variable lacks something that its baseline has."""
        value = self.read() if self.read else _GONE
        if value is _GONE or self.baseline <= _entries(value):
            return None
        return (
            f"the captured code took something from {self.name} and put it back, as from a pool, "
            "and now other code has taken something from it. If that is the same memory, a replay "
            "would overwrite it. Allocate the memory before the capture, and keep it"
        )


class _Observation(NamedTuple):
    """Hold a variable's value at one moment, and where the variable is."""

    owner: Any  # an object, a container, a module's globals, or a closure's code; None to skip it
    name: str
    value: object


class PoolVariableFinder:
    """Sample the variables near the captured code as it runs, to find those of pools."""

    def __init__(self) -> None:
        self.is_enabled = True
        self._variables: dict[tuple[int, str], PoolVariable] = {}
        self._calls, self._commands, self._entries_read = (Counter[CodeType]() for _ in range(3))
        self._watched: set[int] = set()  # the ids of frames

    def on_call(self, frame: FrameType) -> None:
        """Sample the variables of a function as it starts, for its first few calls."""
        if self._calls[frame.f_code] < _CALLS and _is_watchable(frame):
            self._calls[frame.f_code] += 1
            self._watched.add(id(frame))
            self.sample(frame)

    def on_return(self, frame: FrameType, value: object) -> None:
        """Sample the variables of a function as it returns, if they were sampled at its start."""
        if id(frame) in self._watched:
            self._watched.remove(id(frame))
            self.sample(frame, value)

    def on_command(self, frame: FrameType) -> None:
        """Sample a frame that is on the stack at an enqueue, as a pool may need no call."""
        if self._commands[frame.f_code] < _COMMANDS and _is_watchable(frame):
            self._commands[frame.f_code] += 1
            self.sample(frame)

    def sample(self, frame: FrameType, returned: object = None) -> None:
        """Read the variables that a frame can reach, and note what each has lost."""
        if not self.is_enabled or self._entries_read[frame.f_code] > _ENTRIES_READ:
            return
        near = set[int]()
        lends_memory = "memory" in _entries([returned], near)
        seen = [(each, _entries(each.value, near)) for each in _observations_near(frame)]
        self._entries_read[frame.f_code] += sum(entries.total() for _, entries in seen)
        for observation, now in seen:
            key = id(observation.owner), observation.name
            if (variable := self._variables.get(key)) is None:
                variable = self._variables[key] = PoolVariable(_name_of(observation), now)
            missing = Counter[object]() if now == variable.first else variable.first - now
            if lends_memory and ("length", 0) in now:  # an empty pool lends what it never had
                missing["memory"] = 1
            if missing:
                variable.ever_missing |= missing
                variable.read = variable.read or _reader(observation)
            if variable.read:
                variable.near |= near

    def close(self) -> list[PoolVariable]:
        """End the search, and return the variables to which something has been put back."""
        known, self._variables, found = self._variables, {}, []
        for variable in known.values():
            if variable.read and variable.near:
                variable.baseline = now = _entries(variable.read())
                lowest = variable.first - variable.ever_missing
                if any(now[entry] > lowest[entry] for entry in variable.ever_missing):
                    found.append(variable)
        return found


def _is_watchable(frame: FrameType) -> bool:
    return _may_have_a_pool(frame.f_globals.get("__name__"))


def _may_have_a_pool(module: object) -> bool:
    return str(module).partition(".")[0] not in ("cmdbuf", "pyopencl", "numpy", "builtins")


def _observations_near(frame: FrameType) -> Iterator[_Observation]:
    """Yield the variables that outlast a function and that it can reach, the nearest first."""
    code, own, outer = frame.f_code, variables(frame), frame.f_globals
    named = {name: outer[name] for name in code.co_names if name in outer}
    named = named if own.keys() == outer.keys() else named | own
    for name in _assigned(code) & named.keys():
        yield _Observation(code if name in code.co_freevars else outer, name, named[name])
    roots = (_Observation(None, name, value) for name, value in named.items())
    reached = walk(
        roots, _variables_within, identity=lambda each: id(each.value), max_opened=_OWNERS_SEARCHED
    )
    yield from (each for each in reached if each.owner is not None)


def _variables_within(variable: _Observation) -> list[_Observation]:
    """Return the fields of a variable's value, and its class, whose own fields are searched too."""
    owner = variable.value
    if variable.owner is not None and _is_read_whole(owner):
        return []
    fields = [_Observation(owner, name, value) for name, value in _fields(owner).items()]
    return [*fields, _Observation(None, "", type(owner))] if fields else []


@lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> frozenset[str]:
    """Return the names that a function assigns as `global` or `nonlocal`."""
    return frozenset(
        each.argval
        for each in dis.get_instructions(code)
        if each.opname == "STORE_GLOBAL"
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
    )


def _is_read_whole(value: object) -> bool:
    return issubclass(type(value), (*CONTAINERS, *_BITMAPS, *MEMORY_HOLDERS))


def _fields(owner: Any) -> dict[str, Any]:
    """Return an object's fields by name. A container or an array is its own one field, ""."""
    if _is_read_whole(owner):
        return {"": owner}
    if not _may_have_a_pool(_class_of(owner).__module__):
        return {}
    if not issubclass(type(owner), type):
        return _fields(type(owner)) | attributes(owner)
    return {k: v for k, v in vars(owner).items() if k[:2] != "__" and not _is_descriptor(v)}


def _is_descriptor(value: object) -> bool:
    return any("__get__" in vars(each) for each in type(value).__mro__)


def _class_of(owner: Any) -> type:
    return owner if issubclass(type(owner), type) else type(owner)


def _name_of(observation: _Observation) -> str:
    owner, name, _ = observation
    if not name:
        return f"a {type(owner).__name__}"
    if type(owner) in (dict, CodeType):
        return f"`{name}`"
    return f"`{_class_of(owner).__name__}.{name}`"


def _reader(observation: _Observation) -> Callable[[], object]:
    """Return a function that reads a variable again, and keeps its owner alive only if it must."""
    owner, name, value = observation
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
    """Count what a variable holds: its numbers, names, lengths and blocks of memory.

    Containers are opened at any depth, but an object within them counts with its own fields and no
    further. The handles of the memory are added to `near`.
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
    """Return what one object is counted as."""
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
    """Return a hash of a small array of bytes, which may be a bitmap of used blocks.

    Memory that the array does not own is not read, since it may be a mapping that has been closed.
    """
    array = np.asarray(thing)
    owner = array.base if type(array.base) is np.ndarray else array
    is_own = issubclass(type(thing), bytearray) or owner.flags.owndata
    is_bitmap = is_own and array.itemsize == 1 and array.size <= _PARTS_SEARCHED
    return ("bits", hash(array.tobytes())) if is_bitmap else None
