"""Watch the arrays in `live=`.

A replay repeats their transfers, but not the host's work on them.
"""

import ctypes
import sys
import weakref
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from cmdbuf.capture.diagnostics import Diagnostics
from cmdbuf.ir.sourceline import SourceLine, user_line
from cmdbuf.opencl.internals import WeakObject
from cmdbuf.opencl.memory import HOST_SPACE, Storage

HostArray = np.ndarray[Any, Any]

_UNUSED, _TRANSFERRED, _IN_FLIGHT = range(3)  # the states of a byte


def as_array(data: Any) -> HostArray:
    """Return a numpy view of anything that has the buffer protocol."""
    if isinstance(data, np.ndarray):
        return data
    view = memoryview(data)
    return np.frombuffer(view, np.uint8) if view.c_contiguous else np.asarray(view)


class _Bytes(NamedTuple):
    """Hold a range of host memory, beside what it held when we last looked."""

    now: HostArray
    seen: HostArray
    states: HostArray

    @classmethod
    def at(cls, start: int, stop: int) -> "_Bytes":
        now = as_array((ctypes.c_char * (stop - start)).from_address(start))
        return cls(now, now.copy(), np.zeros(len(now), np.uint8))

    def changes(self) -> HostArray:
        """Return the states of the bytes that the host has written since we last looked."""
        states = self.states[self.now != self.seen]
        self.seen[:] = self.now
        return states[states != _IN_FLIGHT]


class LiveArrays:
    """Refuse host writes to the live arrays during one step or block.

    A transfer costs time for its own bytes only.
    """

    def __init__(self, arrays: Iterable[HostArray], diagnostics: Diagnostics) -> None:
        self._arrays, self._diagnostics = list(arrays), diagnostics
        spans = _merged(bounds(array) for array in self._arrays if array.size)
        self._stops = [stop for _, stop in spans]
        self._ranges = [(start, _Bytes.at(start, stop)) for start, stop in spans]
        self.first_read: SourceLine | None = None
        self._is_awaited = self._has_transfers = False
        self._latest: list[_Bytes] | None = None  # what the call under way transfers and overwrites
        self._reads: deque[tuple[cl.Event, list[_Bytes]]] = deque()
        self._nannies: list[WeakObject] = []
        self._other_nannies: list[WeakObject] = []
        self._snapshots: list[tuple[weakref.ref[HostArray], SourceLine | None]] = []

    def __contains__(self, data: Any) -> bool:
        if not self._stops or data is None:
            return False
        return any(self._parts(as_array(data)))

    def covers(self, storage: Storage) -> bool:
        """Return whether recorded memory overlaps a live array."""
        at = bisect_right(self._stops, storage.start)
        is_host = storage.space == HOST_SPACE and at < len(self._stops)
        return is_host and self._ranges[at][0] < storage.start + storage.size

    def note_upload(self, array: HostArray) -> None:
        """Note an upload from a live array, and refuse it if the host has written those bytes."""
        self._latest = []
        for part in self._parts(array):
            changes = part.changes()
            if changes.any():
                self._diagnostics.refuse(
                    "a live array has changed since its last transfer in this capture, and a "
                    "replay would not repeat the change. Use an array for each transfer"
                )
            elif changes.size and self.first_read:
                self._diagnostics.refuse(
                    f"the host writes this live array after the read at {self.first_read}, and a "
                    "replay would not repeat that work. Capture the parts before and after it "
                    "as two buffers"
                )
            elif changes.size:
                self._refuse_writes()
            np.maximum(part.states, _TRANSFERRED, out=part.states)

    def note_value(self, value: Any, what: str) -> None:
        """Refuse a live array that is taken by value, as a scalar or a pattern is."""
        with suppress(TypeError, ValueError):  # it is not host memory
            if value in self:
                self._diagnostics.refuse(
                    f"{what} is a live array, but is taken by value, so every replay would keep "
                    "what it holds now. Upload it to a buffer that a kernel reads, or pass a copy "
                    "if this part never changes"
                )

    def note_snapshot(self, data: Any) -> None:
        """Note an upload of data that is not live, whose bytes are recorded."""
        if self._arrays and isinstance(data, np.ndarray):
            self._snapshots.append((weakref.ref(_whole(data)), user_line()))

    def refuse_snapshots(self) -> None:
        """Refuse each upload of an array that has not lasted.

        Such an array was made for its upload, and so may have been computed from a live one.
        """
        events = (each() for each in self._other_nannies)  # each keeps the array of its transfer
        held_by_events = Counter(
            id(_whole(event.get_ward())) for event in events if event is not None
        )
        for array, line in self._snapshots:
            if array() is not None and sys.getrefcount(array()) > 1 + held_by_events[id(array())]:
                continue
            self._diagnostics.refuse(
                "this uploads a short-lived array. If it is computed from a live one, every replay "
                "will still upload these values. Compute it on the device, make it before the "
                "capture, or pass allow_reads=True if it does not depend on a live array",
                line=line,
            )

    def note_read(self, array: HostArray) -> None:
        """Note a read from the device into a live array."""
        self.note_shared(array)
        self._latest = list(self._parts(array))
        if self.first_read is None:
            self.first_read = user_line()
            self._look_for_writes()

    def note_shared(self, array: HostArray) -> None:
        """Note that the device may be writing an array, so that a change proves nothing."""
        for part in self._parts(array):
            part.states[:] = _IN_FLIGHT

    def note_event(self, event: cl.Event | None) -> None:
        """Note the event of the call that has just been recorded."""
        if self._latest is None:
            if self._snapshots and isinstance(event, cl.NannyEvent):
                self._other_nannies.append(WeakObject(event))
            return
        self._has_transfers = True
        if self._latest and event is not None:
            self._reads.append((cl.Event.from_int_ptr(event.int_ptr, True), self._latest))
        if isinstance(event, cl.NannyEvent):
            self._nannies.append(WeakObject(event))
        self._latest = None

    def note_wait(self) -> None:
        """Note that the host has waited, and take in the bytes of the reads that have ended."""
        self._is_awaited = self._has_transfers
        while self._reads and self._reads[0][0].command_execution_status <= 0:
            for part in self._reads.popleft()[1]:
                part.seen[:], part.states[:] = part.now, _TRANSFERRED

    def is_awaited(self) -> bool:
        """Return whether the program waits for a transfer. Dropping its event does that too."""
        return self._is_awaited or any(nanny() is None for nanny in self._nannies)

    def check(self) -> None:
        """Refuse any write by the host, and any live array that was never transferred."""
        self._look_for_writes()
        for array in self._arrays:
            if not any(part.states.any() for part in self._parts(array)):
                self._diagnostics.refuse(
                    f"an array in live= ({array.dtype}, shape {array.shape}) is never transferred, "
                    "so changing it would have no effect. The program may upload a copy or a "
                    "conversion of it: name that array"
                )

    def _look_for_writes(self) -> None:
        if sum(memory.changes().size for _, memory in self._ranges):
            self._refuse_writes()

    def _refuse_writes(self) -> None:
        self._diagnostics.refuse(
            "the captured code writes a live array on the host, and a replay will not. "
            "Write the array outside that code, before each enqueue"
        )

    def _parts(self, array: HostArray) -> Iterator[_Bytes]:
        low, high = bounds(array)
        for number in range(bisect_right(self._stops, low), len(self._stops) if array.size else 0):
            start, memory = self._ranges[number]
            if start >= high:
                break
            yield _Bytes(*(each[max(low - start, 0) : high - start] for each in memory))


def _whole(data: Any) -> Any:
    while isinstance(data, np.ndarray) and isinstance(data.base, np.ndarray):
        data = data.base
    return data


def bounds(array: HostArray) -> tuple[int, int]:
    """Return the address of an array's lowest byte, and the address just past its highest."""
    reaches = [
        (count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True)
    ]
    first = array.ctypes.data
    low = first + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged
