"""Device memory in a replay: its signature, and each queue's scratch pool.

A pool keeps buffers for reuse, and each trace that needs some has a share of it. A share is kept
only while both its trace and its users live. Its users are the program's buffers of the size that
the trace works on. The pools of one device keep no more than an eighth of its memory in all. A
small share is exempt from both rules, and lives as long as its trace.
"""

import weakref
from collections import ChainMap
from collections.abc import Callable
from functools import cached_property
from types import NoneType
from typing import Any

import pyopencl as cl

from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.queues import Queue

SMALL_BYTES = 256 << 10
_SHARE_OF_DEVICE = 8

# All that a command's checks and a merge's proof read of a memory object; its handle; its space.
Signature = tuple[str, int, int]


class Users:
    """A token that lives while the program has a buffer of one size, since each refers to it."""

    @cached_property
    def kept(self) -> "weakref.WeakKeyDictionary[Share, Blocks]":
        """The blocks that live as long as this token does, unless their share goes first."""
        return weakref.WeakKeyDictionary()


_users: weakref.WeakValueDictionary[int, Users] = weakref.WeakValueDictionary()  # by size


def users_of(size: int) -> Users:
    return _users.get(size) or _users.setdefault(size, Users())


def signature_of(memory: cl.MemoryObjectHolder) -> Signature:
    """Return a buffer's signature. From now on it counts as a user of memory of its size."""
    try:
        return memory._cmdbuf_signature
    except AttributeError:
        about = Memory(memory)
        traits = repr((about.traits, about.size, about.start))  # which is quick to compare
        memory._cmdbuf_users = users_of(about.size)
        memory._cmdbuf_signature = traits, about.handle, about.space
        return memory._cmdbuf_signature


def transfer_fits(host: Any, offset: int, size: int, is_read: bool) -> bool:
    """Return whether PyOpenCL and the driver take a transfer, with a buffer of this size."""
    view = memoryview(host)
    is_usable = view.contiguous and not (is_read and view.readonly)
    return is_usable and 0 <= offset < offset + view.nbytes <= size


class Blocks(list[Any]):
    """The buffers of a share. Unlike a plain list, this takes weak references."""

    def sizes(self) -> dict[int, int]:
        """Return the bytes that count toward the bound, by a key that other shares may have too."""
        return {id(each): each.size for each in self}


class _WeakBuffer(cl.Buffer):
    """A buffer that takes weak references, which PyOpenCL's own class does not."""


class ScratchPool:
    """The buffers that one queue keeps for reuse. It lives as long as any share of it."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._blocks = weakref.WeakValueDictionary[tuple[int, int], _WeakBuffer]()
        self._counted = weakref.WeakSet[Share]()  # toward the bound

    def block(self, size: int, number: int) -> cl.Buffer:
        """Return the block with this number among those of its size, allocating it if need be.

        All segments of the queue use the same blocks, since they never overlap in time.
        """
        if (block := self._blocks.get((size, number))) is None:
            block = _WeakBuffer(self._queue.device.context, cl.mem_flags.READ_WRITE, size)
            self._blocks[size, number] = block
        return block

    def admit(self, share: "Share", sizes: dict[int, int], *, may_evict: bool) -> bool:
        """Count a share's sizes toward the bound, or return False if there is no room for them.

        If it `may_evict` and does not fit beside the device's other shares, all of those go.
        """
        device = self._queue.device
        bound = device.cl.global_mem_size // _SHARE_OF_DEVICE
        if sum(sizes.values()) > bound:
            return False
        pools = [e for e in list(_pools.values()) if e._queue.device.handle == device.handle]
        others = [each for pool in pools for each in list(pool._counted) if each is not share]
        kept = (blocks for each in others if (blocks := each.blocks()) is not None)
        if sum(ChainMap(sizes, *(each.sizes() for each in kept)).values()) > bound:
            if not may_evict:
                return False
            for each in others:
                each.evict()
        self._counted.add(share)
        return True


_pools: weakref.WeakValueDictionary[int, ScratchPool] = weakref.WeakValueDictionary()  # by handle


def pool_of(queue: Queue) -> ScratchPool:
    return _pools.get(queue.handle) or _pools.setdefault(queue.handle, ScratchPool(queue))


class Share:
    """The buffers that a pool keeps for a trace: a segment's scratch blocks, or a free list.

    `blocks()` returns the buffers, or None once they have been freed.
    """

    def __init__(self, pool: ScratchPool, users_size: int) -> None:
        self.pool, self._users_size = pool, users_size
        self.blocks: Callable[[], Any] = NoneType  # no Python, since a dying lease calls it
        self._small_blocks: Blocks | None = None  # larger ones are owned by their users

    def keep(self, blocks: Blocks, sizes: dict[int, int], *, may_evict: bool) -> bool:
        """Keep blocks that are to have these sizes. Return False if they do not fit."""
        if sum(sizes.values()) <= SMALL_BYTES:
            self._small_blocks = blocks
        elif self.pool.admit(self, sizes, may_evict=may_evict):
            users_of(self._users_size).kept[self], self._small_blocks = blocks, None
        else:
            return False
        self.blocks = weakref.ref(blocks)
        return True

    def evict(self) -> None:
        users_of(self._users_size).kept.pop(self, None)
