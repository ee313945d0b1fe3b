"""Track the memory that is allocated while a recording is captured.

A temporary is recorded as a slot, and is not held, so the program frees it as it would eagerly. At
the end, those that the program still has are held. The rest no one else can see, so they are given
blocks of the recording's own, and share a block wherever their uses do not overlap in time.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import attrs

from cmdbuf.errors import Error
from cmdbuf.ir.graph import Graph
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold
from cmdbuf.opencl.internals import WeakObject
from cmdbuf.opencl.memory import Storage, describe

# Allocates that many bytes. Equal ones give memory of the same kind.
Allocator = Callable[[int], Any]

_SIZE_CLASS_BITS = 5  # as in PyOpenCL's pools: a class spans at most a sixteenth of its size


@attrs.frozen(eq=False)
class Temporary:
    """Describe one allocation, without keeping it alive."""

    owner: Callable[[], Any]  # None once the program has dropped it
    slot: Slot[Storage]
    allocator: Allocator | None
    size: int  # that was asked for, which a pool rounds up


class Temporaries:
    """Track one recording's temporaries, until `settle` gives them memory that lasts."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._all: list[Temporary] = []
        self._by_id: dict[int, Temporary] = {}
        self._by_handle: dict[int, Temporary] = {}

    def note(self, owner: Any, allocator: Allocator | None, size: int) -> None:
        """Note a new allocation. With no allocator, no other memory can take its place."""
        temporary = Temporary(WeakObject(owner), Slot(describe(owner)), allocator, size)
        self._all.append(temporary)
        self._by_id[id(owner)] = self._by_handle[temporary.slot.value.handle] = temporary
        if allocator is None:
            self.pin(temporary)

    def note_dropped(self, slot: Slot[Storage], allocator: Allocator) -> None:
        """Note a temporary that a front end already knows to be gone."""
        self._all.append(Temporary(lambda: None, slot, allocator, slot.value.size))

    def find(self, owner: Any) -> Temporary | None:
        """Return the temporary whose Python object is `owner`, if there is one."""
        temporary = self._by_id.get(id(owner))
        return temporary if temporary and temporary.owner() is owner else None

    def behind(self, storage: Storage) -> Temporary | None:
        """Return the temporary that `storage` describes or is a view of, if it is still alive."""
        temporary = self._by_handle.get(storage.root)
        return temporary if temporary and temporary.owner() is not None else None

    def pin(self, temporary: Temporary) -> bool:
        """Hold the very memory that the program has, and return False if that is gone."""
        if temporary.slot.value.hold is None and (owner := temporary.owner()) is not None:
            with suppress(Error):  # the program has released it
                temporary.slot.bind(hold(owner, self._device))
        return temporary.slot.value.hold is not None

    def pin_all(self) -> list[Temporary]:
        """Hold each temporary that the program still has, and return the others."""
        return [each for each in self._all if not self.pin(each)]

    def settle(self, graph: Graph) -> None:
        """Give every slot memory that lasts."""
        dropped = {each.slot: each for each in self.pin_all()}
        uses: defaultdict[Temporary, list[int]] = defaultdict(list)
        for index, node in enumerate(graph.nodes if dropped else ()):
            for slot in node.command.slots():
                if slot in dropped:
                    uses[dropped[slot]].append(index)
        for sharers in _share_blocks(uses):
            allocate, size = sharers[0].allocator, max(each.size for each in sharers)
            assert allocate is not None
            block = hold(allocate(size), self._device)
            for earlier, later in zip([None, *sharers], sharers, strict=False):
                later.slot.bind(block)
                if earlier is not None and graph.in_order != (True,):
                    _order_reuse(graph, uses[earlier], uses[later])
        graph.temporaries.update(each.slot for each in uses)
        self.clear()

    def clear(self) -> None:
        self._all, self._by_id, self._by_handle = [], {}, {}


def _share_blocks(uses: dict[Temporary, list[int]]) -> list[list[Temporary]]:
    """Return the temporaries that use each block, in turn. `uses` is in the order of first use."""
    blocks: list[list[Temporary]] = []
    busy_until: defaultdict[object, list[tuple[int, int]]] = defaultdict(list)
    for temporary, indices in uses.items():
        shift = max(temporary.size.bit_length() - _SIZE_CLASS_BITS, 0)
        alike = busy_until[temporary.allocator, shift, temporary.size >> shift]
        if alike and alike[0][0] < indices[0]:
            _, number = heapq.heappop(alike)
        else:
            number = len(blocks)
            blocks.append([])
        blocks[number].append(temporary)
        heapq.heappush(alike, (indices[-1], number))
    return blocks


def _order_reuse(graph: Graph, earlier: list[int], later: list[int]) -> None:
    """Make a block's next temporary wait for every use of the last, where no queue does."""
    last = earlier[-1]
    for index, waits in [(last, set(earlier) - {last}), *((each, {last}) for each in later)]:
        node = graph.nodes[index]
        graph.nodes[index] = attrs.evolve(node, waits=tuple(dict.fromkeys([*node.waits, *waits])))
