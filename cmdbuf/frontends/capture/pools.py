"""Keeping recorded memory out of a library's own pool.

Such a pool takes a block back when the object that wraps it dies, so the wrapper is kept alive.
Wrappers are looked for as they are made, in the calls that enqueue, and on the heap.
"""

import ctypes
import sys
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from types import FrameType, FunctionType
from typing import Any

import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import PooledBuffer

from cmdbuf.frontends.capture.findings import Findings
from cmdbuf.frontends.capture.heap import attributes, is_ours, variables
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.sourceline import SourceLine, user_line
from cmdbuf.opencl import optional
from cmdbuf.opencl.memory import Memory, SharedMemory, Storage
from cmdbuf.record.temporaries import Temporaries

_ITEMS_SEARCHED = 64  # of one container
_USES_SEARCHED = 4  # memory may be used before its wrapper is complete
_PAUSES_CHEAPLY = sys.version_info < (3, 12)  # later ones rewrite all code at each change
_MEMORY = (cl.MemoryObjectHolder, optional.SVMPointer)
_LOWEST_ADDRESS = 1 << 22  # no heap begins below it


def has_destructor(kind: type) -> bool:
    return isinstance(getattr(kind, "__del__", None), FunctionType) and not is_ours(kind.__module__)


class PoolGuard:
    def __init__(self, temporaries: Temporaries, findings: Findings) -> None:
        self.kept: dict[int, list[object]] = {}  # new memory and its wrappers, by its id
        # Memory whose wrapper is older than the capture and died in it; or is new, and lives on.
        self.given_back, self.taken = set[Storage](), set[Storage]()
        self._older: set[int] = set()  # the ids of those wrappers
        self._temporaries, self._findings = temporaries, findings
        self._spares: list[tuple[list[object], object]] = []  # a hold's keepers, and one of them
        self._is_paused = False
        self._uses: Counter[Slot[Any]] = Counter()
        self._by_handle: dict[int, Slot[Any]] = {}
        self._wrappers: dict[int, tuple[object, list[Any]]] = {}  # each with its memory
        self._free_lists: dict[int, tuple[Iterable[object], SourceLine | None]] = {}

    def watch(self) -> None:
        """A wrapper may come and go between two enqueues, which only a profile function sees."""
        if sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def stop_watching(self) -> None:
        self._is_paused = False
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def check(self) -> None:
        self._keep_wrappers()
        self._doubt_free_lists()

    def pause(self) -> None:
        """While cmdbuf records, which the profile function would slow down twofold."""
        self._is_paused = _PAUSES_CHEAPLY and sys.getprofile() == self._on_event
        if self._is_paused:
            sys.setprofile(None)

    def resume(self) -> None:
        if self._is_paused:
            sys.setprofile(self._on_event)

    def note_use(self, slot: Slot[Any], outermost: FrameType | None) -> None:
        if type(slot.value) in (Memory, SharedMemory):
            self._by_handle[slot.value.root] = self._by_handle[slot.value.handle] = slot
            self._uses[slot] += 1
            if self._uses[slot] <= _USES_SEARCHED:
                self._consider(_locals_inside(outermost))

    @staticmethod
    def is_wanted(kind: type) -> bool:
        return kind in (weakref.ref, PooledBuffer) or has_destructor(kind)

    def watch_among(self, living: Iterable[Any]) -> None:
        """For wrappers that the program has now, and may drop before the capture ends."""
        self._consider(_targets(living))
        self._older = set(self._wrappers)

    def keep_among(self, living: list[Any]) -> None:
        """For wrappers that the program still has, and may drop while the buffer lives."""
        self._consider(_targets(living))
        # One of these may be recorded through a sub-buffer only.
        self._wrappers |= {id(e): (e, [e]) for e in living if type(e) is PooledBuffer}
        self._keep_wrappers()

    def return_spares(self) -> None:
        """Of a step that will not be replayed, the last first, so that the next gets the same."""
        while self._spares:
            keepers, wrapper = self._spares.pop()
            del keepers[list(map(id, keepers)).index(id(wrapper))]

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "return":
            if frame.f_code.co_name == "__init__" and not is_ours(frame.f_globals.get("__name__")):
                self._consider(list(frame.f_locals.values()))
            elif weakref.getweakrefcount(value):
                self._consider([value])
        elif event == "c_call" and value.__name__ in ("pop", "popleft"):
            items = value.__self__
            is_new = isinstance(items, list | deque | set) and id(items) not in self._free_lists
            if is_new and not is_ours(frame.f_globals.get("__name__")):
                self._free_lists[id(items)] = items, user_line()

    def _consider(self, candidates: Iterable[object]) -> None:
        for candidate in candidates:
            if memory := _recycled_by(candidate):
                self._wrappers[id(candidate)] = candidate, memory

    def _keep_wrappers(self) -> None:
        for key, entry in self._wrappers.items():
            is_dropped = sys.getrefcount(entry[0]) == 2  # the entry, and this call
            kept = filter(None, [self._keep(entry[0], memory) for memory in entry[1]])
            if is_dropped and key in self._older:
                self.given_back.update(kept)
            elif not is_dropped and key not in self._older:
                self.taken.update(kept)
        self._wrappers.clear()

    def _keep(self, wrapper: object, memory: Any) -> Storage | None:
        """None if the memory is not recorded."""
        if not (slot := self._recorded(memory)):
            return None
        storage, hold = slot.value, slot.value.hold
        hold.keepers.append(wrapper)
        if self._temporaries.behind(storage):
            owner = hold.owner if type(memory) is int else memory
            self.kept.setdefault(id(owner), [owner]).append(wrapper)
        else:
            self._spares.append((hold.keepers, wrapper))
        return storage

    def _doubt_free_lists(self) -> None:
        for items, line in self._free_lists.values():
            if any(self._recorded(each) for item in list(items) for each in _memory_in(item)):
                self._findings.doubt(
                    "recorded memory has been put back where this line takes memory from. If that "
                    "is a pool, a replay will overwrite whatever gets the block next. Allocate "
                    "the block before the capture, and keep it",
                    line,
                )
        self._free_lists.clear()

    def _recorded(self, memory: Any) -> Slot[Any] | None:
        """The slot that holds this memory or a part of it."""
        slot = self._by_handle.get(_handle_of(memory))
        if slot and slot.value.hold is None and (temporary := self._temporaries.find(memory)):
            self._temporaries.pin(temporary)
        return slot if slot and slot.value.hold else None


def _handle_of(memory: Any) -> int:
    if type(memory) is int:
        return memory
    return int(memory.svm_ptr if isinstance(memory, optional.SVMPointer) else memory.int_ptr)


def _targets(living: Iterable[Any]) -> Iterator[object]:
    for each in living:
        if type(each) is not weakref.ref:
            yield each
        elif each.__callback__ is not None:
            yield each()


def _recycled_by(candidate: object) -> list[Any]:
    """The memory that may go back to a pool when `candidate` dies."""
    references, kind = _weak_references(candidate), type(candidate)
    callbacks = [each.__callback__ for each in references if each.__callback__ is not None]
    if not (callbacks or has_destructor(kind)) or is_ours(kind.__module__):
        return []
    finalizers = [each.peek() for each in callbacks if isinstance(each, weakref.finalize)]
    holders = chain([candidate], *(each[2] for each in finalizers if each))
    return [memory for holder in holders for memory in _memory_in(holder)]


def _weak_references(target: object) -> list[Any]:
    return [each for each in weakref.getweakrefs(target) if type(each) is weakref.ref]


def _memory_in(holder: Any, depth: int = 2) -> Iterator[Any]:
    """PyOpenCL's objects, and numbers that may be the handles of a library that does without."""
    if issubclass(type(holder), _MEMORY):
        yield holder
    elif issubclass(type(holder), ctypes._Pointer | ctypes.c_void_p):
        yield from _memory_in(ctypes.c_void_p.from_buffer(holder).value)
    elif type(holder) is int:
        if holder > _LOWEST_ADDRESS:
            yield holder
    elif issubclass(type(holder), Array) and not depth:
        yield from _memory_in(vars(holder).get("base_data"), 0)
    elif depth:
        for field in _fields(holder):
            yield from _memory_in(field, depth - 1)


def _fields(holder: Any) -> Iterable[object]:
    if type(holder) in (tuple, list, dict):
        return list(islice(holder.values() if type(holder) is dict else holder, _ITEMS_SEARCHED))
    return attributes(holder).values()


def _locals_inside(outermost: FrameType | None) -> Iterator[object]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outermost:
        if not is_ours(frame.f_globals.get("__name__")):
            for value in variables(frame).values():
                yield from value[:_ITEMS_SEARCHED] if type(value) in (tuple, list) else (value,)
        frame = frame.f_back
