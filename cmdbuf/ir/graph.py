"""Define a recording's graph: its commands, and the edges that the specification implies."""

from collections.abc import Iterator
from typing import Any

import attrs

from cmdbuf.ir.command import Barrier, Command, EndRepeat, Repeat
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.sourceline import SourceLine


@attrs.frozen(eq=False, weakref_slot=False)
class Node:
    """Place a command in a graph, with its queue, its wait list and where it was recorded."""

    command: Command
    queue: int = 0
    waits: tuple[int, ...] = ()  # indices of earlier nodes
    label: str | None = None
    line: SourceLine | None = None

    def describe(self, index: int) -> str:
        """Return what a message calls this node, if it is at `index` in its graph."""
        label = "" if self.label is None else f" {self.label!r}"
        line = "" if self.line is None else f", recorded at {self.line}"
        return f"command {index + 1}{label} ({self.command}{line})"


@attrs.frozen(eq=False)
class Graph:
    """Hold the nodes in record order, which is always a valid schedule.

    Node i has sync point i + 1. Graphs nest in place: a body is the nodes between a Repeat and its
    EndRepeat. So a command has one sync point however deep it lies, and however often it runs.
    """

    nodes: list[Node]
    in_order: tuple[bool, ...]  # for each queue that it was recorded on
    temporaries: set[Slot[Any]] = attrs.Factory(set)  # whose memory only these commands can see

    def bodies(self) -> Iterator[tuple[int, int]]:
        """Yield the index of each Repeat and of its EndRepeat, inner ones first."""
        starts = []
        for index, node in enumerate(self.nodes):
            if type(node.command) is Repeat:
                starts.append(index)
            elif type(node.command) is EndRepeat:
                yield starts.pop(), index

    def dependencies(self) -> Iterator[set[int]]:
        """Yield what each node waits for: by its list, by its queue's order, and by barriers."""
        latest_on: dict[int, int] = {}
        unawaited: set[int] = set()
        barrier = None
        for index, node in enumerate(self.nodes):
            waits = set(node.waits)
            if self.in_order[node.queue]:
                if node.queue in latest_on:
                    waits.add(latest_on[node.queue])
                latest_on[node.queue] = index
            command = node.command
            if isinstance(command, Barrier) and command.waits_for_all:
                waits, unawaited = waits | unawaited, set()
            # Whatever was recorded after the barrier has this edge already.
            if barrier is not None and max(waits, default=-1) < barrier:
                waits.add(barrier)
            if isinstance(command, Barrier) and command.holds_later:
                barrier = index
            unawaited -= waits
            unawaited.add(index)
            yield waits
