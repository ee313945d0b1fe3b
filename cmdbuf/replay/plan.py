"""The planner: a graph and the kinds of its queues in, enqueues with wait lists out. No driver."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cmdbuf.ir.command import Barrier
from cmdbuf.ir.graph import Graph

# A barrier on more events than this becomes one join, not a list in each command behind it.
_MAX_BARRIER_LIST = 8
# How far back a wait is looked for among the others' ancestors. It keeps planning linear.
_SEARCH_BUDGET = 512


class Step(NamedTuple):
    """One enqueue. A step with no node does nothing but join what it waits for."""

    node: int | None
    queue: int
    waits: tuple[int, ...] = ()  # indices of earlier steps


def plan(graph: Graph, in_order: Sequence[bool], *, keep_barriers: bool = False) -> list[Step]:
    """The steps that run `graph` on queues that are, or are not, `in_order`.

    The first step precedes all others and the last follows them, both on queue 0. So the first
    takes the submission's wait list, and the event of the last stands for the whole.
    """
    nodes = graph.nodes
    if len(in_order) == 1 and in_order[0]:
        steps = [
            Step(index, 0)
            for index, node in enumerate(nodes)
            if keep_barriers or type(node.command) is not Barrier
        ]
        return steps or [Step(None, 0)]

    schedule = _Schedule(in_order)
    completions: list[Sequence[int]] = []  # for each node, the steps that stand for it
    for index, (node, waits) in enumerate(zip(nodes, graph.dependencies(), strict=True)):
        steps_awaited = {step for wait in waits for step in completions[wait]}
        if type(node.command) is Barrier and not keep_barriers:
            needed = schedule.essential(steps_awaited)
            if len(needed) <= _MAX_BARRIER_LIST:
                completions.append(needed)
                continue
        completions.append((schedule.add(index, node.queue, steps_awaited),))
    return schedule.close()


class _Schedule:
    """Steps so far, after an opening join that is dropped if it proves needless."""

    def __init__(self, in_order: Sequence[bool]) -> None:
        self._in_order = in_order
        self._steps = [Step(None, 0)]
        self._predecessors: list[tuple[int, ...]] = [()]  # queue order included
        self._latest_on = {0: 0}
        self._unawaited = {0}

    def add(self, node: int | None, queue: int, waits: Iterable[int]) -> int:
        index = len(self._steps)
        previous = self._latest_on.get(queue) if self._in_order[queue] else None
        predecessors = self.essential({*waits, previous or 0})
        listed = tuple(step for step in predecessors if step != previous)
        self._steps.append(Step(node, queue, listed))
        self._predecessors.append(predecessors)
        self._latest_on[queue] = index
        self._unawaited.difference_update(waits, predecessors)
        self._unawaited.add(index)
        return index

    def essential(self, waits: set[int]) -> tuple[int, ...]:
        """`waits`, less those that another of them implies."""
        if len(waits) > 1:
            waits = waits - {0}
        if len(waits) > 1:
            # Of the steps on one in-order queue, the latest implies the rest, however far back.
            queues = {step: self._steps[step].queue for step in sorted(waits)}
            latest = {queue: step for step, queue in queues.items()}
            waits = {s for s, q in queues.items() if not self._in_order[q] or latest[q] == s}
        if len(waits) <= 1:
            return tuple(waits)
        oldest, budget = min(waits), _SEARCH_BUDGET + 4 * len(waits)
        implied: set[int] = set()
        frontier = list(waits)
        for step in frontier:
            for earlier in reversed(self._predecessors[step]):
                budget -= 1
                if earlier < oldest or budget < 0:
                    break
                if earlier not in implied:
                    implied.add(earlier)
                    frontier.append(earlier)
        return tuple(sorted(waits - implied))

    def close(self) -> list[Step]:
        if len(self._unawaited) > 1 or self._steps[-1].queue != 0:
            self.add(None, 0, set(self._unawaited))
        steps = self._steps
        roots = [step for step, earlier in enumerate(self._predecessors) if earlier == (0,)]
        if roots != [1] or steps[1].queue != 0:
            return steps
        return [
            Step(node, queue, tuple(wait - 1 for wait in waits if wait))
            for node, queue, waits in steps[1:]
        ]
