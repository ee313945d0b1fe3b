"""The table that a buffer runs from: plain or merged, and kept in step with its updates."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from cmdbuf.commands.base import Command
from cmdbuf.commands.launch import Launch
from cmdbuf.errors import Code, Error
from cmdbuf.graph import Graph
from cmdbuf.opencl.lanes import Lane
from cmdbuf.replay.table import Table

if TYPE_CHECKING:
    from cmdbuf.optimize.optimizer import Optimized, Optimizer

# Merging takes about as long as this many plain executions, so it waits until they are due.
_EXECUTIONS_WORTH_A_MERGE = 16


def _optimizer_for(lanes: tuple[Lane, ...]) -> "Optimizer":
    try:
        from cmdbuf.optimize.optimizer import Optimizer
    except ModuleNotFoundError as error:
        raise Error(
            Code.INVALID_OPERATION,
            f"optimize=True needs {error.name}: pip install 'cmdbuf[optimize]'",
        ) from None
    return Optimizer([lane.device for lane in lanes])


class Tables:
    """A change to a merged command voids the proof, and the buffer runs plain until a new one."""

    def __init__(self, graph: Graph, lanes: tuple[Lane, ...], optimize: bool) -> None:
        self.ready: Table | None = None  # if nothing needs deciding before a run
        self.optimized: Optimized | None = None
        self._table: Table | None = None
        self._graph = graph
        self._optimizer = _optimizer_for(lanes) if optimize else None
        self._merge_at = 0  # an execution count
        self._changed_once: set[int] = set()
        self._kept_apart: set[int] = set()

    @property
    def optimizes(self) -> bool:
        return self._optimizer is not None

    def for_run(self, end: int) -> Table:
        """The table for a run that ends at execution `end`."""
        if end >= self._merge_at:
            self.merge()
        if self._table is None:
            self._table = Table(self._graph, range(len(self._graph.nodes)))
        if self._optimizer is None:
            self.ready = self._table
        return self._table

    def merge(self) -> "Optimized | None":
        if self._optimizer is not None and self.optimized is None:
            optimized = self._optimizer.optimize(self._graph, self._kept_apart)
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
        if self._optimizer is not None:
            for index in commands.keys() - self._kept_apart:
                self._merge_at = execution + _EXECUTIONS_WORTH_A_MERGE
                self._count_change(index, commands[index], execution)

    def _count_change(self, index: int, command: Command, execution: int) -> None:
        """A command that keeps changing is cheaper on its own. A new Series is meant to last."""
        series = command.series() if isinstance(command, Launch) else ()
        if not any(each.origin == execution for each in series):
            (self._kept_apart if index in self._changed_once else self._changed_once).add(index)
