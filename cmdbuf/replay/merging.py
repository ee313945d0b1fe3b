"""Which table a buffer runs from, plain or merged, as its commands are updated."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from cmdbuf.ir.command import Command
from cmdbuf.ir.graph import Graph
from cmdbuf.ir.launch import Launch
from cmdbuf.kernels import require_compiler
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay.table import Table

if TYPE_CHECKING:
    from cmdbuf.optimize.optimizer import Optimized, Optimizer

# Merging takes about as long as this many plain executions, so it waits until they are due.
_EXECUTIONS_WORTH_A_MERGE = 16
# The second change gives scalars slots. A command that needs a third is cheaper on its own.
_CHANGES_TO_STAND_APART = 3


def _optimizer_for(queues: tuple[Queue, ...]) -> "Optimizer":
    require_compiler("optimize=True")
    from cmdbuf.optimize.optimizer import Optimizer

    return Optimizer([queue.device for queue in queues])


class Merging:
    """A change to a merged command voids the proof, and the buffer runs plain until a new one."""

    def __init__(self, graph: Graph, queues: tuple[Queue, ...], optimize: bool) -> None:
        self.ready: Table | None = None  # if nothing needs deciding before a run
        self.optimized: Optimized | None = None
        self.optimizer = _optimizer_for(queues) if optimize else None
        self.changes: Counter[int] = Counter()  # by command
        self._table: Table | None = None
        self._graph = graph
        self._merge_at = 0  # an execution count

    def table_for(self, end: int) -> Table:
        """For a run that ends at execution `end`."""
        if end >= self._merge_at:
            self.merge()
        if self._table is None:
            self._table = Table(self._graph, range(len(self._graph.nodes)))
        if self.optimizer is None:
            self.ready = self._table
        return self._table

    def merge(self) -> "Optimized | None":
        if self.optimizer is not None and self.optimized is None:
            apart = {i for i, count in self.changes.items() if count >= _CHANGES_TO_STAND_APART}
            optimized = self.optimizer.optimize(self._graph, apart)
            self.ready = self._table = Table(optimized.graph, optimized.origins, optimized.batch)
            self.optimized = optimized
        return self.optimized

    def replace(self, commands: Mapping[int, Command], execution: int) -> None:
        optimized, table = self.optimized, self._table
        if optimized and any(optimized.node_of[index] in optimized.merged for index in commands):
            self.optimized = self.ready = self._table = table = None
        if table is not None:
            rows = {index: table.encode(command) for index, command in commands.items()}
            for index, row in rows.items():
                node = optimized.node_of[index] if optimized else index
                table.rows[node] = row
                if optimized:
                    changed = attrs.evolve(table.graph.nodes[node], command=commands[index])
                    table.graph.nodes[node] = changed
        for index, command in commands.items():
            if self.changes[index] < _CHANGES_TO_STAND_APART:
                self._merge_at = execution + _EXECUTIONS_WORTH_A_MERGE
                series = command.series() if isinstance(command, Launch) else ()
                # A new Series is meant to last.
                self.changes[index] += not any(each.origin == execution for each in series)
