"""Keeping PyOpenCL's memory objects alive for as long as commands are recorded on them."""

import ctypes
import gc
import threading
import weakref
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.internals import bound_queue, is_released
from cmdbuf.opencl.memory import Memory, Storage, describe

_lock = threading.RLock()


class _DeferredRelease:
    """Stands in for an object's release() while commands refer to the object."""

    def __init__(self, storage: Storage) -> None:
        self.storage = weakref.ref(storage)
        self.requested = False

    def __call__(self) -> None:
        if self.requested:
            raise Error(Code.INVALID_VALUE, "this memory was released twice")
        self.requested = True

    def enqueue(self, bound: Any, queue: Any = None, wait_for: Any = None) -> cl.Event:
        self()
        return cl.enqueue_marker(queue or bound, wait_for)


class Hold:
    """Retaining the handle is not enough: a pool would hand the block to someone else, and SVM
    has no count. So the object itself is held, and its release() is put off until we let go.
    """

    def __init__(self, owner: Any, storage: Storage, device: Device) -> None:
        self.owner = owner
        self.keepers: list[object] = []  # whatever else must live for the memory to stay ours
        self._release = vars(owner)["release"] = _DeferredRelease(storage)
        if isinstance(storage, Memory):
            self.keepers.append(cl.MemoryObject.from_int_ptr(storage.handle))
            if storage.flags & cl.mem_flags.USE_HOST_PTR and storage.root != storage.handle:
                # Only the parent's Python object holds the host memory, and nothing leads to it.
                self.keepers += (e for e in _all_live(cl.Buffer) if e.int_ptr == storage.root)
            return
        if hasattr(owner, "enqueue_release"):
            vars(owner)["enqueue_release"] = partial(self._release.enqueue, bound_queue(owner))
        allocation = svm_allocation_behind(owner)
        if allocation is not None and allocation is not owner:
            self.keepers.append(whole := hold(allocation, device))
            storage.root = whole.handle

    def __del__(self, lock: Any = _lock) -> None:
        with lock:
            shadows = vars(self.owner)
            if shadows.get("release") is self._release:
                del shadows["release"]
                shadows.pop("enqueue_release", None)
                if self._release.requested:
                    self.owner.release()


def held(owner: Any) -> Storage | None:
    """An object's description, if commands are recorded on it."""
    release = getattr(owner, "release", None)
    return release.storage() if type(release) is _DeferredRelease else None


def hold(owner: Any, device: Device) -> Storage:
    """The one description that all commands share of an object. It keeps the object alive."""
    with _lock:
        storage = held(owner)
        if owner.release.requested if storage else is_released(owner, device.side_queue):
            raise Error(
                Code.INVALID_MEM_OBJECT,
                f"this {type(owner).__name__} has been released. Record it before releasing it",
            )
        if storage is None:
            storage = describe(owner)
            storage.hold = Hold(owner, storage, device)
        return storage


def svm_allocation_behind(pointer: Any) -> Any:
    """The allocation that an SVM pointer lies in; None if it wraps ordinary host memory."""
    if not isinstance(pointer, optional.SVM):
        return pointer
    base = pointer.mem
    while isinstance(base, np.ndarray) or (isinstance(base, memoryview) and base.obj is not None):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    if base is None or isinstance(base, optional.SVMPointer):
        return base
    if isinstance(base, bytearray | ctypes.Array):
        return None
    # `allocation.buf` keeps no reference that can be followed back.
    allocations = _all_live(optional.SVMAllocation | optional.PooledSVM)
    return next((e for e in allocations if 0 <= pointer.svm_ptr - e.svm_ptr < e.size), None)


def _all_live(kind: Any) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
