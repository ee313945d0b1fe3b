"""The buffers that a replay allocates, and the free lists from which it takes them.

The program gets a new `cl.Buffer` each time, which has a lease on a block of memory. When that
object dies, the block goes back to the free list of its queue. The queue is in order, so the
block's next commands follow its last, and nobody waits. The lease is revoked, and the block is left
to the driver, once the buffer may get to any other queue or to native code. opencl/presets.py sees
to that for PyOpenCL's calls, and `Opcode.DESCRIBE` for a replay's.
"""

import weakref
from collections.abc import Callable
from itertools import repeat
from typing import Any

import attrs
import pyopencl as cl
from pyopencl import tools

from cmdbuf.jit.runtime.memory import Blocks, Share, Users, pool_of, signature_of, users_of
from cmdbuf.jit.runtime.ordering import order_of
from cmdbuf.opencl import presets
from cmdbuf.opencl._presets import Lease
from cmdbuf.opencl.queues import Queue
from cmdbuf.opencl.user_events import is_any_pending

_SCALAR_BYTES = 16
_from_handle = cl.MemoryObject.from_int_ptr


class _FreeBlocks(Blocks):
    """The blocks of a free list. Its whole capacity counts, since a dying lease cannot ask."""

    def __init__(self, size: int) -> None:
        self._size, self.capacity = size, 0
        self.refused = 0  # blocks that have come back and found no room

    def sizes(self, more: int = 0) -> dict[int, int]:
        return {id(self): (self.capacity + more) * self._size}


class FreeList(Share):
    """The unused blocks of one kind, which only one in-order queue has had."""

    def __init__(self, queue: Queue, size: int) -> None:
        super().__init__(pool_of(queue), size)
        self.queue, self.order, self._size = queue.cl, order_of(queue), size

    def note_miss(self) -> None:
        """Make room for a first block, or for another if one that was refused would have served.

        So a program that keeps all its results takes up little of the bound. No scratch memory is
        evicted for this, since the two would take turns.
        """
        if (blocks := self.blocks()) is None:
            blocks = _FreeBlocks(self._size)
        elif blocks.refused:
            blocks.refused -= 1
        else:
            return
        if self.keep(blocks, blocks.sizes(more=1), may_evict=False):
            blocks.capacity += 1


_free_lists = weakref.WeakValueDictionary[tuple[Queue, str], FreeList]()  # also by traits


@attrs.define(eq=False)
class Allocation:
    """A buffer that the function asks for, and that outlives the segment."""

    arguments: tuple[Any, ...]
    traits: str
    size: int
    is_plain: bool  # it is not from an allocator, which would miss it
    from_pool: tuple[int, int, int] | None  # the size, flags and context that a pool has to give
    free_list: FreeList | None = None
    stayed: list[bool] = attrs.Factory(lambda: [False])  # on its queue: the last buffer to die
    users: Callable[[], Users | None] = lambda: None

    @classmethod
    def of(
        cls, sample: cl.MemoryObjectHolder, arguments: tuple[Any, ...], maker: Any
    ) -> "Allocation":
        """Describe the allocation in which `maker(*arguments)` gave `sample`."""
        from_pool = _kind_of(sample) if isinstance(maker, tools.MemoryPool) else None
        return cls(arguments, signature_of(sample)[0], sample.size, maker is cl.Buffer, from_pool)

    def note_first_use(self, queue: Queue) -> None:
        """Note the in-order queue on which a replay uses the buffer before anything else can."""
        if self.is_plain and presets.SEES_ALL_USES:
            fresh = FreeList(queue, self.size)
            self.free_list = _free_lists.setdefault((queue, self.traits), fresh)


def _kind_of(memory: cl.MemoryObjectHolder) -> tuple[int, int, int]:
    return memory.size, memory.flags, memory.context.int_ptr


def allocate(allocation: Allocation, maker: Any) -> tuple[cl.MemoryObjectHolder, int]:
    """Return a buffer for this allocation, from its free list if possible, and its handle."""
    if (users := allocation.users()) is None:
        users, is_scalar = users_of(allocation.size), allocation.size <= _SCALAR_BYTES
        # No large share goes by a scalar's token, and making one at each call would be slow.
        allocation.users = repeat(users).__next__ if is_scalar else weakref.ref(users)
    if (free_list := allocation.free_list) is None:
        memory = _new_buffer(allocation, maker)
        memory._cmdbuf_users = users
        return memory, memory._cmdbuf_signature[1]
    # A second queue that writes another part of the buffer could overtake a used block's commands.
    # So revoking the lease waits for those, and used blocks go only where buffers have stayed.
    blocks = free_list.blocks()
    try:
        block = blocks.pop() if blocks and allocation.stayed[0] and not is_any_pending() else None
    except IndexError:  # another thread was first
        block = None
    fence = None if block is None else free_list.order.fence()
    if block is None:
        block = _new_buffer(allocation, maker)
        if not blocks:
            free_list.note_miss()
    signature = block._cmdbuf_signature
    memory = _from_handle(signature[1])
    memory._cmdbuf_signature, memory._cmdbuf_users = signature, users
    memory._cmdbuf_lease = Lease(block, free_list.queue, free_list.blocks, allocation.stayed, fence)
    return memory, signature[1]


def _new_buffer(allocation: Allocation, maker: Any) -> cl.MemoryObjectHolder:
    memory = maker(*allocation.arguments)
    if allocation.from_pool and allocation.from_pool != _kind_of(memory):
        raise LookupError("this pool gives other buffers than the trace's did")
    handle = memory.int_ptr
    memory._cmdbuf_signature = allocation.traits, handle, handle
    return memory
