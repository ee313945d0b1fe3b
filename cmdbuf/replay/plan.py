"""The planner turns a graph into enqueues with the fewest waits. It makes no call to the driver."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cmdbuf.ir.command import Barrier
from cmdbuf.ir.graph import Graph

# A barrier on more events than this becomes one join, not a list in each command behind it.
_MAX_BARRIER_LIST = 8
# How far back a wait is looked for among the others' ancestors. It keeps planning linear.
_SEARCH_BUDGET = 512


class ScheduleEntry(NamedTuple):
    """One enqueue. An entry with no node does nothing but join what it waits for."""

    node: int | None
    queue: int
    waits: tuple[int, ...] = ()  # indices of earlier entries


def plan(
    graph: Graph, in_order: Sequence[bool], *, keep_barriers: bool = False
) -> list[ScheduleEntry]:
    """Return the entries that run `graph` on queues that are, or are not, `in_order`.

    The first entry precedes all others and the last follows them, both on queue 0. So the first
    takes the submission's wait list, and the event of the last stands for the whole.
    """
    nodes = graph.nodes
    if len(in_order) == 1 and in_order[0]:
        entries = [
            ScheduleEntry(index, 0)
            for index, node in enumerate(nodes)
            if keep_barriers or type(node.command) is not Barrier
        ]
        return entries or [ScheduleEntry(None, 0)]

    planner = _Planner(in_order)
    completions: list[Sequence[int]] = []  # for each node, the entries that stand for it
    for index, (node, waits) in enumerate(zip(nodes, graph.dependencies(), strict=True)):
        awaited = {entry for wait in waits for entry in completions[wait]}
        if type(node.command) is Barrier and not keep_barriers:
            needed = planner.essential(awaited)
            if len(needed) <= _MAX_BARRIER_LIST:
                completions.append(needed)
                continue
        completions.append((planner.add(index, node.queue, awaited),))
    return planner.close()


class _Planner:
    """The entries so far, after an opening join that is dropped if it proves needless."""

    def __init__(self, in_order: Sequence[bool]) -> None:
        self._in_order = in_order
        self._entries = [ScheduleEntry(None, 0)]
        self._predecessors: list[tuple[int, ...]] = [()]  # queue order included
        self._latest_on = {0: 0}
        self._unawaited = {0}

    def add(self, node: int | None, queue: int, waits: Iterable[int]) -> int:
        """Append an entry with only the waits that it needs, and return its index."""
        index = len(self._entries)
        previous = self._latest_on.get(queue) if self._in_order[queue] else None
        predecessors = self.essential({*waits, previous or 0})
        listed = tuple(entry for entry in predecessors if entry != previous)
        self._entries.append(ScheduleEntry(node, queue, listed))
        self._predecessors.append(predecessors)
        self._latest_on[queue] = index
        self._unawaited.difference_update(waits, predecessors)
        self._unawaited.add(index)
        return index

    def essential(self, waits: set[int]) -> tuple[int, ...]:
        """Return `waits`, less those that another of them implies."""
        if len(waits) > 1:
            waits = waits - {0}
        if len(waits) > 1:
            # Of the entries on one in-order queue, the latest implies the rest, however far back.
            queues = {entry: self._entries[entry].queue for entry in sorted(waits)}
            latest = {queue: entry for entry, queue in queues.items()}
            waits = {s for s, q in queues.items() if not self._in_order[q] or latest[q] == s}
        if len(waits) <= 1:
            return tuple(waits)
        oldest, budget = min(waits), _SEARCH_BUDGET + 4 * len(waits)
        implied: set[int] = set()
        frontier = list(waits)
        for entry in frontier:
            for earlier in reversed(self._predecessors[entry]):
                budget -= 1
                if earlier < oldest or budget < 0:
                    break
                if earlier not in implied:
                    implied.add(earlier)
                    frontier.append(earlier)
        return tuple(sorted(waits - implied))

    def close(self) -> list[ScheduleEntry]:
        """Join all open ends on queue 0, and return the finished entries."""
        if len(self._unawaited) > 1 or self._entries[-1].queue != 0:
            self.add(None, 0, set(self._unawaited))
        entries = self._entries
        roots = [entry for entry, earlier in enumerate(self._predecessors) if earlier == (0,)]
        if roots != [1] or entries[1].queue != 0:
            return entries
        return [
            ScheduleEntry(node, queue, tuple(wait - 1 for wait in waits if wait))
            for node, queue, waits in entries[1:]
        ]
