"""Device memory in a replay: its signature, its allocation, and each queue's scratch pool.

A pool keeps buffers for reuse, and each trace that needs some has a share of it. A share is kept
only while both its trace and its users live. Its users are the program's buffers of the size that
the trace works on. The pools of one device keep no more than an eighth of its memory in all. A
small share is exempt from both rules, and lives as long as its trace.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import attrs
import pyopencl as cl
from pyopencl import tools

from cmdbuf.opencl.memory import Memory
from cmdbuf.opencl.queues import Queue

SMALL_BYTES = 256 << 10
_SHARE_OF_DEVICE = 8

# All that a command's checks and a merge's proof read of a memory object; its handle; its space.
Signature = tuple[str, int, int]


class _Users:
    """A token that lives while the program has a buffer of one size, since each refers to it."""

    @cached_property
    def kept(self) -> "weakref.WeakKeyDictionary[Share, Blocks]":
        """The blocks that live as long as this token does, unless their share goes first."""
        return weakref.WeakKeyDictionary()


_users: weakref.WeakValueDictionary[int, _Users] = weakref.WeakValueDictionary()  # by size


def _users_of(size: int) -> _Users:
    return _users.get(size) or _users.setdefault(size, _Users())


def signature_of(memory: cl.MemoryObjectHolder) -> Signature:
    """Return a buffer's signature. From now on it counts as a user of memory of its size."""
    try:
        return memory._cmdbuf_signature
    except AttributeError:
        about = Memory(memory)
        traits = repr((about.traits, about.size, about.start))  # which is quick to compare
        memory._cmdbuf_users = _users_of(about.size)
        memory._cmdbuf_signature = traits, about.handle, about.space
        return memory._cmdbuf_signature


def transfer_fits(host: Any, offset: int, size: int, is_read: bool) -> bool:
    """Return whether PyOpenCL and the driver take a transfer, with a buffer of this size."""
    view = memoryview(host)
    is_usable = view.contiguous and not (is_read and view.readonly)
    return is_usable and 0 <= offset < offset + view.nbytes <= size


class Blocks(list[Any]):
    """The buffers of a share. Unlike a plain list, this takes weak references."""

    capacity = 0  # how many a free list may hold before it has to ask the pool again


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

    def admit(self, share: "Share", blocks: Sequence[cl.Buffer]) -> bool:
        """Count a share's blocks toward the bound, or return False if they alone exceed it.

        If they do not fit beside the device's other shares, all of those are evicted.
        """
        device = self._queue.device
        bound = device.cl.global_mem_size // _SHARE_OF_DEVICE
        if _total_bytes(blocks) > bound:
            return False
        pools = [e for e in list(_pools.values()) if e._queue.device.handle == device.handle]
        others = [each for pool in pools for each in list(pool._counted) if each is not share]
        if _total_bytes(chain(blocks, *(each.blocks() or () for each in others))) > bound:
            for each in others:
                each.evict()
        self._counted.add(share)
        return True


_pools: weakref.WeakValueDictionary[int, ScratchPool] = weakref.WeakValueDictionary()  # by handle


def pool_of(queue: Queue) -> ScratchPool:
    return _pools.get(queue.handle) or _pools.setdefault(queue.handle, ScratchPool(queue))


def _total_bytes(blocks: Iterable[cl.Buffer]) -> int:
    return sum({id(each): each.size for each in blocks}.values())


class Share:
    """The buffers that a pool keeps for a trace: a segment's scratch blocks, or a free list.

    A free list has buffers of one kind that calls have finished with. `blocks()` returns the
    buffers, or None once they have been freed.
    """

    def __init__(self, pool: ScratchPool, users_size: int, *, is_small: bool) -> None:
        self.pool, self._users_size, self._is_small = pool, users_size, is_small
        self.blocks: Callable[[], Blocks | None] = lambda: None
        self._small_blocks: Blocks | None = None  # larger ones are owned by their users

    def keep(self, blocks: Blocks, *coming: cl.Buffer) -> bool:
        """Keep blocks, with space for any that are `coming`. Return False if they do not fit."""
        if self._is_small:
            self._small_blocks = blocks
        elif self.pool.admit(self, [*blocks, *coming]):
            _users_of(self._users_size).kept[self] = blocks
        else:
            return False
        self.blocks = weakref.ref(blocks)
        return True

    def evict(self) -> None:
        _users_of(self._users_size).kept.pop(self, None)

    def give_back(self, memory: cl.MemoryObjectHolder) -> None:
        """Add a buffer to this free list, if it fits. `allocate` takes it out again."""
        if (blocks := self.blocks()) is None:
            blocks = Blocks()
        if len(blocks) < blocks.capacity or self.keep(blocks, memory):
            blocks.append(memory)
            blocks.capacity = max(blocks.capacity, len(blocks))
        if not self._is_small:
            memory._cmdbuf_users = None  # or it would keep its own free list alive


_free_lists: weakref.WeakValueDictionary[tuple[Queue, str], Share] = weakref.WeakValueDictionary()


@attrs.define(eq=False)
class Allocation:
    """A buffer that the function asks for, and that outlives the segment."""

    arguments: tuple[Any, ...]
    traits: str
    size: int
    is_plain: bool  # it is not from an allocator, which would miss it
    from_pool: tuple[int, int, int] | None  # the size, flags and context that a pool has to give
    free_list: Share | None = None
    users: Callable[[], _Users | None] = lambda: None

    @classmethod
    def of(
        cls, sample: cl.MemoryObjectHolder, arguments: tuple[Any, ...], maker: Any
    ) -> "Allocation":
        """Describe the allocation in which `maker(*arguments)` gave `sample`."""
        from_pool = _kind_of(sample) if isinstance(maker, tools.MemoryPool) else None
        return cls(arguments, signature_of(sample)[0], sample.size, maker is cl.Buffer, from_pool)


def _kind_of(memory: cl.MemoryObjectHolder) -> tuple[int, int, int]:
    return memory.size, memory.flags, memory.context.int_ptr


def free_list_of(queue: Queue, allocation: Allocation) -> Share:
    """Return the free list that all allocations of this kind share on a queue."""
    share = Share(pool_of(queue), allocation.size, is_small=allocation.size <= SMALL_BYTES)
    return _free_lists.setdefault((queue, allocation.traits), share)


def allocate(allocation: Allocation, maker: Any) -> tuple[cl.MemoryObjectHolder, int]:
    """Return a buffer for this allocation, from its free list if possible, and its handle."""
    free = allocation.free_list and allocation.free_list.blocks()
    try:
        memory = free.pop() if free else maker(*allocation.arguments)
    except IndexError:  # another thread was first
        memory = maker(*allocation.arguments)
    if allocation.from_pool and allocation.from_pool != _kind_of(memory):
        raise LookupError("this pool gives other buffers than the trace's did")
    handle = memory.int_ptr
    memory._cmdbuf_signature = allocation.traits, handle, handle
    if (users := allocation.users()) is None:
        allocation.users = weakref.ref(users := _users_of(allocation.size))
    memory._cmdbuf_users = users
    return memory, handle
