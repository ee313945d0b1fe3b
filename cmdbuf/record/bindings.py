"""Give the slots of a finalized recording new values.

A command's checks, and a merge's proof, read only what kind of memory each slot holds and how the
slots overlap: their layout. While that stays the same, a new value needs neither done again.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cmdbuf.errors import Code, Error
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.launch import Field, Launch
from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.memory import Storage
from cmdbuf.opencl.queues import Queue

Values = Mapping[Slot[Any], Any]


class Bindings:
    """Index a graph's slots, and bind them. It is stale once a command is given other slots."""

    def __init__(self, graph: Graph, queues: Sequence[Queue]) -> None:
        self._graph, self._queues = graph, queues
        self._users: defaultdict[Slot[Any], list[int]] = defaultdict(list)
        self.in_space: dict[int, list[Slot[Storage]]] = {}
        self.cloned: Launch | None = None  # a launch with arguments that have no slots
        self.fixed: dict[Slot[Any], Launch] = {}  # used by a launch that may not be updated
        self._copied: set[Slot[Any]] = set()  # whose values are copied into the replay table
        for index, node in enumerate(graph.nodes):
            for slot in node.command.slots():
                self._users[slot].append(index)
            if type(launch := node.command) is Launch:
                self.cloned = launch if launch.clone else self.cloned
                self._copied.update(slot for each in launch.exec_info for slot in each.slots)
                if Field.ARGUMENTS not in launch.mutability.fields:
                    self.fixed |= dict.fromkeys(launch.slots(), launch)
        for slot in self._users:
            if isinstance(slot.value, Storage):
                self.in_space.setdefault(slot.value.space, []).append(slot)
        self._layout = dict(pair for slots in self.in_space.values() for pair in _layout(slots))

    def users(self, slot: Slot[Any]) -> Iterator[tuple[Node, Queue]]:
        """Return each node that uses a slot, with its queue."""
        nodes = (self._graph.nodes[index] for index in self._users[slot])
        return ((node, self._queues[node.queue]) for node in nodes)

    def is_alone(self, slot: Slot[Storage]) -> bool:
        """Return whether nothing but the slot's own value depends on which memory it holds."""
        return len(self.in_space[slot.value.space]) == 1 and slot not in self._copied

    def bind(self, values: Values) -> set[int]:
        """Bind all the values or, on an error, none.

        Return the commands for which more than a handle or a scalar has changed, which have been
        checked again.
        """
        old = {slot: slot.value for slot in values}
        for slot, value in values.items():
            if type(value) is bytes and len(value) != len(slot.value):
                sizes = f"{len(slot.value)} bytes, not {len(value)}"
                raise Error(Code.INVALID_ARG_SIZE, f"the recorded scalar or pattern takes {sizes}")
        changed = self._assign(values)
        users = {index for slot in changed for index in self._users[slot]}
        try:
            for index in sorted(users):
                node = self._graph.nodes[index]
                node.command.check(self._queues[node.queue].device)
        except Error:
            self._assign(old)
            raise
        return users

    def _assign(self, values: Values) -> list[Slot[Any]]:
        """Bind the values unchecked, and return the slots whose users need checking."""
        in_space, spaces, changed = self.in_space, set[int](), []
        for slot, value in values.items():
            if isinstance(value, Storage):
                in_space[slot.value.space].remove(slot)
                in_space.setdefault(value.space, []).append(slot)
                spaces.update((slot.value.space, value.space))
            if type(value) is int or slot in self._copied:
                changed.append(slot)
            slot.bind(value)
        for space in spaces:
            for slot, place in _layout(in_space[space] or in_space.pop(space)):
                if self._layout[slot] != place:
                    self._layout[slot] = place
                    changed.append(slot)
        return changed


def _layout(slots: list[Slot[Storage]]) -> Iterator[tuple[Slot[Storage], object]]:
    """Yield each slot of one space with its kind, and its place among those that it overlaps."""
    for group in (slots,) if len(slots) == 1 else _overlapping(slots):
        sharing: dict[int, Slot[Storage]] = {}
        for slot in group:
            memory = slot.value
            first_with_handle = sharing.setdefault(memory.handle, slot)
            place = (group[0], memory.start - group[0].value.start, first_with_handle)
            yield slot, (memory.traits, memory.size, place if len(group) > 1 else None)


def _overlapping(slots: list[Slot[Storage]]) -> Iterable[list[Slot[Storage]]]:
    """Group slots whose memory overlaps, directly or through others."""
    groups: list[list[Slot[Storage]]] = []
    farthest = None
    for slot in sorted(slots, key=lambda each: (each.value.start, id(each))):
        extent = Access.anywhere_in(slot.value, writes=True)
        if farthest is None or not farthest.overlaps(extent):
            groups.append([])
        groups[-1].append(slot)
        farthest = extent if farthest is None or extent.stop > farthest.stop else farthest
    return groups
