"""Host memory that a step reads or writes, which may be live, or shared with the device."""

import array
import ctypes
import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from cmdbuf.capture.live import LiveArrays, as_array, bounds
from cmdbuf.capture.proof.dataflow import ValueNode
from cmdbuf.capture.proof.state import EVERYTHING, HostState, owner_of_memory
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.opencl.memory import HOST_SPACE, Storage

_ARRAYS = (np.ndarray, np.memmap, np.recarray)  # another subclass may have more state, or code
_KINDS = (np.void, bytearray, memoryview, array.array, mmap.mmap, ctypes.Array)
WRITES_LIVE = (
    "this writes a live array on the host, and a replay will not. Write the array outside the "
    "captured code, before each enqueue"
)
_WRITES_SHARED = (
    "this writes memory that the host shares with the device, and a replay will not. Write it "
    "outside the captured code, or with a kernel"
)


def is_host_memory(thing: Any) -> bool:
    return not thing.dtype.hasobject if type(thing) in _ARRAYS else issubclass(type(thing), _KINDS)


class _HostAccess(NamedTuple):
    start: int
    stop: int
    is_mapped: bool
    is_write: bool
    node: ValueNode
    owner: int  # its id
    path: str
    line: SourceLine | None


class HostAccesses:
    """Notes the step's reads and writes of host memory, with their addresses."""

    def __init__(self, state: HostState, live: LiveArrays) -> None:
        self.live, self._state = live, state
        self._accesses: list[_HostAccess] = []
        self._live_writes: list[SourceLine | None] = []

    def read(self, view: Any, path: str) -> ValueNode:
        if view in self.live:
            return ValueNode(cause=f"{path} is a live array")
        owner = owner_of_memory(view)
        part = owner if type(owner) in (bytearray, array.array) else view  # a view stops it growing
        node = ValueNode(self._state.read_all(owner, part, f"what {path} holds"))
        self._note(view, node, path, is_write=False)
        return node

    def before_writing(self, view: Any, path: str) -> None:
        if view not in self.live:
            self._state.before_writing(owner_of_memory(view), f"what {path} holds")

    def write(self, view: Any, value: ValueNode, path: str) -> None:
        """Note a write by the host."""
        if view in self.live:
            self._live_writes.append(self._state.line)
        else:
            self._state.write(owner_of_memory(view), EVERYTHING, value)
            self._note(view, value, path, is_write=True)

    def download(self, view: Any) -> None:
        """Note a write by the device."""
        if view not in self.live:
            cause = f"what is read from the device at {self._state.line} may change"
            self._state.write(owner_of_memory(view), EVERYTHING, ValueNode(cause=cause))

    def close(self, recorded: Iterable[Storage]) -> Iterator[tuple[str, SourceLine | None]]:
        """Mark the reads of memory that the device shares, and yield a refusal for each write."""
        yield from ((WRITES_LIVE, line) for line in self._live_writes)
        shared = [(e.start, e.start + e.size) for e in recorded if e.space == HOST_SPACE]
        for each in self._accesses:
            if each.is_mapped or any(each.start < high and low < each.stop for low, high in shared):
                if each.is_write:
                    yield _WRITES_SHARED, each.line
                else:
                    each.node.cause = f"{each.path} is memory that the device may write"
        self._join_aliases()

    def _join_aliases(self) -> None:
        """Join reads to writes of the same bytes that have another owner, as through ctypes."""
        writes = defaultdict[tuple[int, int, int], ValueNode](ValueNode)
        for each in (each for each in self._accesses if each.is_write):
            writes[each.owner, each.start, each.stop].inputs.append(each.node)
        for each in (each for each in self._accesses if not each.is_write):
            for (owner, start, stop), node in writes.items():
                if owner != each.owner and start < each.stop and each.start < stop:
                    each.node.inputs.append(node)

    def _note(self, view: Any, node: ValueNode, path: str, *, is_write: bool) -> None:
        owner = owner_of_memory(view)
        if (bytes_ := as_array(view)).size and not self._state.is_new(owner):
            (start, stop), is_mapped = bounds(bytes_), type(owner) is cl.MemoryMap
            self._accesses.append(
                _HostAccess(
                    start, stop, is_mapped, is_write, node, id(owner), path, self._state.line
                )
            )
