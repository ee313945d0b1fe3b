"""Keep PyOpenCL's memory objects alive for as long as commands are recorded on them."""

import ctypes
import mmap
import sys
import threading
import weakref
from bisect import bisect_right, insort
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import chain, compress, count, repeat, takewhile
from operator import methodcaller
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.driver import Finalized, RetainedMemory
from cmdbuf.opencl.internals import WeakObject, bound_queue, is_released
from cmdbuf.opencl.living import OLDEST, living
from cmdbuf.opencl.memory import MEMORY_TYPES, Memory, Storage, describe, exporter_of

_lock = threading.RLock()


class _DeferredRelease:
    """Replace an object's release() while commands refer to the object, and note a call."""

    def __init__(self, storage: Storage) -> None:
        self.storage = weakref.ref(storage)
        self.names = ["release", "enqueue_release"]  # of the methods to give back
        self.requested: list[bool] = []

    def __call__(self) -> None:
        if self.requested:
            raise Error(Code.INVALID_VALUE, "this memory was released twice")
        self.requested.append(True)

    def enqueue(self, bound: Any, queue: Any = None, wait_for: Any = None) -> cl.Event:
        self()
        return cl.enqueue_marker(queue or bound, wait_for)


class Hold(Finalized):
    """Keep one memory object alive, and put its release() off until this hold is dropped.

    Retaining the handle is not enough: a pool would give the block to someone else, and SVM has no
    reference count. So the Python object itself is held.
    """

    def __init__(self, owner: Any, storage: Storage, device: Device) -> None:
        self._owner = [owner]  # one reference, which the destructor shares
        self.kept_alive: list[object] = []  # whatever else must live for the memory to stay ours
        shadows, release = vars(owner), _DeferredRelease(storage)
        if type(former := shadows.get("release")) is _DeferredRelease:
            # Its hold is garbage that has yet to be finalized, and must not undo this one.
            former.names.clear()
        restore = map(shadows.pop, release.names, repeat(None))
        let_go = map(methodcaller("release"), compress(self._owner, release.requested))
        self.__del__ = partial(deque, chain(restore, let_go), 0)  # which runs the lazy maps
        shadows["release"] = release
        if isinstance(storage, Memory):
            self.kept_alive.append(RetainedMemory(storage.handle))
            if storage.flags & cl.mem_flags.USE_HOST_PTR and storage.root != storage.handle:
                # Only the parent's Python object holds the host memory, and nothing leads to it.
                self.kept_alive += _index.buffers_on_host(storage.root)
            return
        if hasattr(owner, "enqueue_release"):
            shadows["enqueue_release"] = partial(release.enqueue, bound_queue(owner))
        allocation = svm_allocation_behind(owner)
        if allocation is not None and allocation is not owner:
            self.kept_alive.append(whole := hold(allocation, device))
            storage.root = whole.handle

    @property
    def owner(self) -> Any:
        return self._owner[0]


def held(owner: Any) -> Storage | None:
    """Return an object's description if commands are recorded on it, or else None."""
    release = getattr(owner, "release", None)
    storage = release.storage() if type(release) is _DeferredRelease else None
    return storage if storage and storage.hold else None  # a traceback may keep a half-made one


def hold(owner: Any, device: Device) -> Storage:
    """Return the one description that all commands share of an object, which keeps it alive."""
    if (storage := held(owner)) and not owner.release.requested:
        return storage
    with _lock:
        storage, release = held(owner), getattr(owner, "release", None)
        if getattr(release, "requested", None) or (
            not storage and is_released(owner, device.side_queue)
        ):
            raise Error(
                Code.INVALID_MEM_OBJECT,
                f"this {type(owner).__name__} has been released. Record it before releasing it",
            )
        if storage is None:
            storage = describe(owner)
            storage.hold = Hold(owner, storage, device)
        return storage


class PossibleArguments:
    """Keep alive whatever a cloned kernel may have as arguments.

    A clone's arguments cannot be read, so that is all the memory and samplers that the program has.
    """

    def __init__(self) -> None:
        self._held: list[object] = []
        self._latest = 0  # the number of the newest object that has been looked at

    def update(self, device: Device) -> None:
        """Hold the objects that the program has made since the last call."""
        with _lock:
            self._latest, new_objects = _index.since(self._latest)
            for reference in new_objects:
                if _is_abandoned(held(reference())) or (owner := reference()) is None:
                    continue
                with suppress(cl.Error):  # it has been released, or its context has
                    if isinstance(owner, cl.Sampler):
                        self._held.append(owner)
                    elif (storage := hold(owner, device)).may_be_in(device):
                        self._held.append(storage)


def _is_abandoned(storage: Storage | None) -> bool:
    """Return whether only recordings still refer to this memory.

    Such memory is skipped, or each recording would inherit all that the last one held.
    """
    return storage is not None and sys.getrefcount(storage.hold.owner) == 2  # and this call


def svm_allocation_behind(pointer: Any) -> Any:
    """Return the allocation that an SVM pointer lies in, or None if it wraps ordinary memory."""
    if not isinstance(pointer, optional.SVM):
        return pointer
    base = exporter_of(pointer)
    if base is None or isinstance(base, optional.SVMPointer):
        return base
    if isinstance(base, bytearray | ctypes.Array | mmap.mmap):
        return None
    # `allocation.buf` keeps no reference that can be followed back.
    return _index.allocation_at(pointer.svm_ptr)


class _Marker:
    """Show, by the collector's generation that it is in, how far back the index has to look."""


class _ObjectIndex:
    """List PyOpenCL's living memory objects and samplers, in the order in which they were found.

    No handle leads back to its Python object, so they are found through the garbage collector.
    """

    _KINDS = (*MEMORY_TYPES, cl.Sampler)
    _NUMBER = "_cmdbuf_index_number"

    def __init__(self) -> None:
        self._numbers = count(1)
        self._members: dict[int, WeakObject] = {}  # by number, ascending
        self._by_handle: dict[int, list[WeakObject]] = {}  # those that own host memory or SVM
        self._handles: list[int] = []  # ascending
        self._unfinished: list[WeakObject] = []
        self._sweep_at = 0
        self._marker: _Marker | None = None  # older than any object that is not a member

    def since(self, latest: int) -> tuple[int, list[WeakObject]]:
        """Return the last member's number, and the members after number `latest`."""
        self._update()
        numbers = list(takewhile(latest.__lt__, reversed(self._members)))
        return max(numbers, default=latest), [self._members[number] for number in numbers]

    def buffers_on_host(self, handle: int) -> list[Any]:
        """Return the Buffers with this handle that own host memory."""
        with _lock:
            self._update()
            return self._owners(handle, cl.Buffer)

    def allocation_at(self, address: int) -> Any:
        """Return the SVM allocation that contains an address, or None."""
        with _lock:
            self._update()
            holders = (
                owner
                for at in reversed(range(bisect_right(self._handles, address)))
                for owner in self._owners(self._handles[at], optional.SVMPointer)
                if owner.svm_ptr and address - owner.svm_ptr < owner.size
            )
            return next(holders, None)

    def _owners(self, handle: int, kind: type) -> list[Any]:
        """Return the objects with a handle, the newest first, since a pool reuses its blocks."""
        owners = [reference() for reference in reversed(self._by_handle.get(handle, ()))]
        return [owner for owner in owners if isinstance(owner, kind)]

    def _update(self) -> None:
        """Add the objects that are new.

        Only the collector's young generations are searched where that is enough, and they are
        small.
        """
        marker, self._marker = self._marker, None
        next_marker = _Marker()
        found, self._unfinished = [reference() for reference in self._unfinished], []
        for generation in range(OLDEST + 1):
            objects = living(lambda kind: issubclass(kind, (*self._KINDS, _Marker)), generation)
            found[:0] = [each for each in objects if type(each) is not _Marker]
            if any(each is marker for each in objects):
                break
        for each in found:
            if each is not None and self._NUMBER not in vars(each):
                self._add(each)
        self._marker = next_marker
        if len(self._members) > self._sweep_at:
            self._sweep()

    def _add(self, owner: Any) -> None:
        reference = WeakObject(owner)
        try:
            handle = owner.svm_ptr if isinstance(owner, optional.SVMPointer) else owner.int_ptr
        except TypeError:  # another thread is still in its __init__
            self._unfinished.append(reference)
            return
        is_svm = isinstance(owner, optional.SVMAllocation | optional.PooledSVM)
        if is_svm or (isinstance(owner, cl.Buffer) and owner.hostbuf is not None):
            if handle not in self._by_handle:
                insort(self._handles, handle)
            self._by_handle.setdefault(handle, []).append(reference)
        self._members[vars(owner).setdefault(self._NUMBER, next(self._numbers))] = reference

    def _sweep(self) -> None:
        """Forget the members that have died."""
        self._members = {n: each for n, each in self._members.items() if each() is not None}
        alive = set(self._members.values())
        owners = ((at, [e for e in each if e in alive]) for at, each in self._by_handle.items())
        self._by_handle = {handle: each for handle, each in owners if each}
        self._handles = sorted(self._by_handle)
        self._sweep_at = 2 * len(self._members) + 64


_index = _ObjectIndex()
