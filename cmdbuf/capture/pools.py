"""Keep recorded memory out of a library's own pool.

Most pools take a block back when the object that wraps it dies, so the wrapper is kept alive.
Wrappers are looked for as they are made, in the calls that enqueue, and on the heap. Other pools
cannot be stopped, and are refused: those that pool_variables.py finds, and whatever C code keeps.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from types import FrameType, FunctionType
from typing import Any

import pyopencl as cl
from pyopencl.tools import PooledBuffer

from cmdbuf.capture.diagnostics import Diagnostics
from cmdbuf.capture.handles import handle_of, memory_in
from cmdbuf.capture.pool_variables import PoolVariable, PoolVariableFinder
from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.sourceline import SourceLine, user_line
from cmdbuf.kernels import access_finder
from cmdbuf.opencl.heap import is_ours, items, variables, walk
from cmdbuf.opencl.living import living
from cmdbuf.opencl.memory import Memory, SharedMemory, Storage
from cmdbuf.record.recorder import Recorder
from cmdbuf.record.temporaries import Temporaries

_USES_SEARCHED = 4  # memory may be used before its wrapper is complete
_PAUSES_CHEAPLY = sys.version_info < (3, 12)  # later ones rewrite all code at each change


def has_destructor(kind: type) -> bool:
    """Return whether a class of the program's has a `__del__` that is written in Python."""
    found = next((vars(each)["__del__"] for each in kind.__mro__ if "__del__" in vars(each)), None)
    return type(found) is FunctionType and not is_ours(kind.__module__)


class PoolGuard:
    """Find the wrappers and the variables of libraries' pools, during one session."""

    def __init__(self, temporaries: Temporaries, diagnostics: Diagnostics) -> None:
        self.kept: dict[int, list[object]] = {}  # new memory and its wrappers, by its id
        # Memory whose wrapper is older than the capture and died in it; or is new, and lives on.
        self.given_back, self.taken = set[Storage](), set[Storage]()
        self._older: set[int] = set()  # the ids of those wrappers
        self.finder = PoolVariableFinder()
        self.pool_variables: list[PoolVariable] = []  # of pools that may lend written memory
        self._of_c: dict[int, SourceLine | None] = {}  # handles that may be owned by C code alone
        self._temporaries, self._diagnostics = temporaries, diagnostics
        self._older_wrappers: list[
            tuple[list[object], object]
        ] = []  # each after the list that keeps it
        self._is_paused = self._is_off = False
        self._uses: Counter[Slot[Any]] = Counter()
        self._by_handle: dict[int, Slot[Any]] = {}
        self._wrappers: dict[int, tuple[object, list[Any]]] = {}  # each with its memory

    def watch(self) -> None:
        """Start to watch calls and returns.

        A wrapper may come and go between two enqueues, which only a profile or trace function sees.
        """
        if sys.getprofile() is None:
            sys.setprofile(self._on_event)
        elif sys.gettrace() is None:
            sys.settrace(self._on_trace)
        else:
            self._diagnostics.refuse(
                "under both a profiler and a tracer, a library's own pool cannot be watched, and a "
                "replay may overwrite memory that it hands out later. Stop one of them to capture"
            )

    def stop_watching(self) -> None:
        self._is_off = False
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        if sys.gettrace() == self._on_trace:
            sys.settrace(None)

    def check(self, recorder: Recorder, *, trusts_c: bool) -> None:
        """Keep the wrappers of recorded memory, and find pools that cannot be stopped."""
        candidates = self.finder.close()
        written = set(_written_among({handle for e in candidates for handle in e.near}, recorder))
        self.pool_variables = [each for each in candidates if each.near & written]
        self._keep_wrappers()
        if not trusts_c:
            self._refuse_memory_of_c(recorder)

    def note_adopted(self, memory: cl.MemoryObjectHolder) -> None:
        """Note an object that was made from a handle, and so does not own its memory."""
        memory._cmdbuf_is_adopted = True
        self._of_c.setdefault(Memory(memory).root, user_line())

    def note_released(self, handle: int) -> None:
        """Note that native code has released a handle."""
        if handle in self._by_handle and self._temporaries.behind(self._by_handle[handle].value):
            self._of_c.pop(handle, None)  # it was a call's scratch memory

    def pause(self) -> None:
        """Stop watching while cmdbuf records, which a profile function slows down twofold."""
        self._is_paused = True
        self._is_off = _PAUSES_CHEAPLY and sys.getprofile() == self._on_event
        if self._is_off:
            sys.setprofile(None)

    def resume(self) -> None:
        self._is_paused = False
        if self._is_off:
            sys.setprofile(self._on_event)

    def sample_stack(self, outermost: FrameType | None) -> None:
        """Sample the variables of the calls under way, out to `outermost`."""
        for frame in _frames_inside(outermost and outermost.f_back):
            self.finder.on_command(frame)

    def note_use(self, slot: Slot[Any]) -> None:
        """Note that a command has been recorded on a slot."""
        if type(slot.value) in (Memory, SharedMemory):
            self._by_handle[slot.value.root] = self._by_handle[slot.value.handle] = slot
            self._uses[slot] += 1

    def look_for_wrappers(self, slots: Iterable[Slot[Any]], outermost: FrameType | None) -> None:
        """Search the calls under way, if a command has memory that is not yet well known."""
        if any(0 < self._uses[slot] <= _USES_SEARCHED for slot in slots):
            self._consider(_locals_inside(outermost))

    @staticmethod
    def is_wanted(kind: type) -> bool:
        """Return whether an object of this type may be a wrapper, or a weak reference to one."""
        return kind in (weakref.ref, PooledBuffer) or has_destructor(kind)

    def watch_among(self, objects: Iterable[Any]) -> None:
        """Note the wrappers that the program has now, and may drop before the capture ends."""
        self._consider(_targets(objects))
        self._older = set(self._wrappers)

    def keep_among(self, objects: list[Any]) -> None:
        """Keep the wrappers that the program still has, and may drop while the buffer lives."""
        self._consider(_targets(objects))
        # One of these may be recorded through a sub-buffer only.
        self._wrappers |= {id(e): (e, [e]) for e in objects if type(e) is PooledBuffer}
        self._keep_wrappers()

    def release_older_wrappers(self) -> None:
        """Let go of the wrappers of older memory, after a step that will not be replayed.

        The last goes first, so that the next step gets the same blocks from the pool.
        """
        while self._older_wrappers:
            kept_alive, wrapper = self._older_wrappers.pop()
            del kept_alive[list(map(id, kept_alive)).index(id(wrapper))]

    def _on_trace(self, frame: FrameType, event: str, value: Any) -> Any:
        frame.f_trace_lines = False
        self._on_event(frame, event, value)
        return self._on_trace

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if self._is_paused:
            return
        if event == "call":
            self.finder.on_call(frame)
        elif event == "return":
            self.finder.on_return(frame, value)
            if frame.f_code.co_name == "__init__" and not is_ours(frame.f_globals.get("__name__")):
                self._consider(variables(frame).values())
            elif weakref.getweakrefcount(value):
                self._consider([value])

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
        """Keep a wrapper for as long as its memory is recorded. Return that memory, or None."""
        if not (slot := self._recorded(memory)):
            return None
        storage, hold = slot.value, slot.value.hold
        hold.kept_alive.append(wrapper)
        if self._temporaries.behind(storage):
            owner = hold.owner if type(memory) is int else memory
            self.kept.setdefault(id(owner), [owner]).append(wrapper)
        else:
            self._older_wrappers.append((hold.kept_alive, wrapper))
        return storage

    def _refuse_memory_of_c(self, recorder: Recorder) -> None:
        """Refuse each write to memory that no Python object owns."""
        unowned = dict(self._of_c)
        for each in living(_may_own) if unowned else ():
            if not issubclass(type(each), cl.MemoryObjectHolder):
                owned = [memory for target in _targets([each]) for memory in _recycled_by(target)]
            else:
                owned = [] if hasattr(each, "_cmdbuf_is_adopted") else [each]
            for memory in owned:
                unowned.pop(handle_of(memory), None)
        for handle in _written_among(set(unowned), recorder):
            self._diagnostics.refuse(
                "a replay writes memory that C code keeps for itself. If that is a block of a "
                "pool, it will overwrite whatever gets the block next. Pass "
                "allow_queue_handle=True if it stays with one owner, as a plan's workspace does",
                line=unowned[handle],
            )

    def _recorded(self, memory: Any) -> Slot[Any] | None:
        """Return the slot that holds this memory or a part of it, if there is one."""
        slot = self._by_handle.get(handle_of(memory))
        if slot and slot.value.hold is None and (temporary := self._temporaries.find(memory)):
            self._temporaries.pin(temporary)
        return slot if slot and slot.value.hold else None


def _written_among(handles: set[int], recorder: Recorder) -> Iterator[int]:
    """Yield those of the handles whose memory a recorded command may write."""
    accesses_of = cache(access_finder)
    for node in recorder.graph.nodes if handles else ():
        for memory in (slot.value for slot in node.command.slots()):
            if isinstance(memory, Storage) and (found := handles & {memory.handle, memory.root}):
                accesses = accesses_of()(node.command, recorder.queues[node.queue].device)
                if any(map(Access.anywhere_in(memory, writes=False).conflicts, accesses)):
                    yield from found


def _may_own(kind: type) -> bool:
    return issubclass(kind, cl.MemoryObjectHolder) or PoolGuard.is_wanted(kind)


def _targets(objects: Iterable[Any]) -> Iterator[object]:
    """Yield each object or, for a weak reference with a callback, the object that it refers to."""
    for each in objects:
        if type(each) is not weakref.ref:
            yield each
        elif each.__callback__ is not None:
            yield each()


def _recycled_by(candidate: object) -> list[Any]:
    """Return the memory that may go back to a pool when `candidate` dies."""
    references, kind = _weak_references(candidate), type(candidate)
    callbacks = [each.__callback__ for each in references if each.__callback__ is not None]
    if not (callbacks or has_destructor(kind)) or is_ours(kind.__module__):
        return []
    finalizers = [each.peek() for each in callbacks if isinstance(each, weakref.finalize)]
    holders = chain([candidate], *(each[2] for each in finalizers if each))
    return [memory for holder in holders for memory in memory_in(holder)]


def _weak_references(target: object) -> list[Any]:
    return [each for each in weakref.getweakrefs(target) if type(each) is weakref.ref]


def _frames_inside(outermost: FrameType | None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outermost:
        if not is_ours(frame.f_globals.get("__name__")):
            yield frame
        frame = frame.f_back


def _locals_inside(outermost: FrameType | None) -> Iterator[object]:
    """Yield the values of the variables of the calls under way, and the items of those."""
    values = (value for frame in _frames_inside(outermost) for value in variables(frame).values())
    return walk(values, _sequence_items, max_depth=1)


def _sequence_items(value: object) -> list[object]:
    is_sequence = type(value) is tuple or type(value) is list
    return [item for _, item in items(value)] if is_sequence else []
