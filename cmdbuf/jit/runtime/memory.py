"""Device memory in a replay: its signature, its allocation, and what is kept for reuse.

Scratch blocks and free lists are kept only while both their trace and their users live. Their users
are the program's buffers of the size that the trace works on. In all, they take no more than an
eighth of the device's memory. Small ones are exempt from both rules, and live as long as the trace.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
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
    """Lives as long as the program has a buffer of one size, since each of those refers to it."""

    @cached_property
    def kept(self) -> "weakref.WeakKeyDictionary[_Lease, Blocks]":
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


class Blocks(list[Any]):
    """Buffers that are kept for reuse."""

    room = 0  # for how many, in a free list


class _Lease:
    """A trace's claim on some blocks, which ends with the trace or with their last user."""

    def __init__(self, queue: Queue, users_size: int) -> None:
        self.blocks: Callable[[], Blocks | None] = lambda: None
        self._queue, self._users_size = queue, users_size

    def _keep(self, blocks: Blocks, size: int) -> bool:
        """Keep blocks, of which `size` bytes are new. Returns False if there is no room."""
        if size <= SMALL_BYTES:
            self.blocks = lambda: blocks
            return True
        device = self._queue.device
        if size > (room := device.cl.global_mem_size // _SHARE_OF_DEVICE):
            return False
        kept = [users.kept for users in list(_users.values())]
        leases = [(e, lease) for e in kept for lease in list(e) if lease._is_on(device.handle)]
        sizes = {id(e): e.size for _, lease in leases for e in lease.blocks() or ()}
        if sum(sizes.values()) + size > room:
            for each, lease in leases:
                each.pop(lease, None)
        _users_of(self._users_size).kept[self] = blocks
        self.blocks = weakref.ref(blocks)
        return True

    def _is_on(self, device_handle: int) -> bool:
        return bool(self._queue.device.handle == device_handle)


class _Block(cl.Buffer):
    """A scratch buffer. Unlike PyOpenCL's own class, this takes weak references."""


_blocks: weakref.WeakValueDictionary[object, _Block] = weakref.WeakValueDictionary()


def scratch_block(queue: Queue, size: int, number: int) -> cl.Buffer:
    """Return the queue's block with this number among those of its size.

    All segments of the queue share it, since they never overlap in time.
    """
    if (block := _blocks.get(key := (queue.handle, size, number))) is None:
        block = _blocks[key] = _Block(queue.device.context, cl.mem_flags.READ_WRITE, size)
        block.queue = queue  # so that no other has its handle meanwhile
    return block


class Scratch(_Lease):
    """The blocks that hold a segment's temporaries."""

    def __init__(self, queue: Queue, users_size: int, places: Sequence[tuple[int, int]]) -> None:
        """Each place has a block's size and its number."""
        super().__init__(queue, users_size)
        self._places = places

    def take(self) -> Blocks:
        """Return the blocks, newly allocated if they have been freed. Keep them if they may be."""
        blocks = Blocks(scratch_block(self._queue, *place) for place in self._places)
        self._keep(blocks, sum(size for size, _ in self._places))
        return blocks


class FreeList(_Lease):
    """Buffers of one kind that calls have finished with, on one queue. See spares.py."""

    def give_back(self, memory: cl.MemoryObjectHolder) -> None:
        blocks, size = self.blocks(), self._users_size
        blocks = Blocks() if blocks is None else blocks
        if len(blocks) < blocks.room or self._keep(blocks, size):
            blocks.append(memory)
            blocks.room = max(blocks.room, len(blocks))
        if size > SMALL_BYTES:
            memory._cmdbuf_users = None


_free_lists: weakref.WeakValueDictionary[object, FreeList] = weakref.WeakValueDictionary()


@attrs.define(eq=False)
class Allocation:
    """A buffer that the function asks for, and that outlives the segment."""

    arguments: tuple[Any, ...]
    traits: str
    size: int
    is_plain: bool  # it is not from an allocator, which would miss it
    from_pool: tuple[int, int, int] | None  # the size, flags and context that a pool has to give
    free_list: FreeList | None = None
    users: Callable[[], _Users | None] = lambda: None

    @classmethod
    def of(
        cls, sample: cl.MemoryObjectHolder, arguments: tuple[Any, ...], maker: Any
    ) -> "Allocation":
        from_pool = _kind_of(sample) if isinstance(maker, tools.MemoryPool) else None
        return cls(arguments, signature_of(sample)[0], sample.size, maker is cl.Buffer, from_pool)


def _kind_of(memory: cl.MemoryObjectHolder) -> tuple[int, int, int]:
    return memory.size, memory.flags, memory.context.int_ptr


def free_list_of(queue: Queue, allocation: Allocation) -> FreeList:
    return _free_lists.setdefault((queue, allocation.traits), FreeList(queue, allocation.size))


def allocate(allocation: Allocation, maker: Any) -> tuple[cl.MemoryObjectHolder, int]:
    """Return a buffer for this allocation, and its handle."""
    spares = allocation.free_list and allocation.free_list.blocks()
    try:
        memory = spares.pop() if spares else maker(*allocation.arguments)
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
