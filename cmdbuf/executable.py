"""A finalized recording: its table, kept in step with updates, and its submissions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from cmdbuf.commands.base import Command
from cmdbuf.commands.launch import Launch
from cmdbuf.errors import Code, Error
from cmdbuf.graph import Graph
from cmdbuf.lanes import Lane, substitutes
from cmdbuf.recorder import Issuer
from cmdbuf.replay.player import Player, Route, gates_of
from cmdbuf.replay.submission import CommandEvents, Submission
from cmdbuf.replay.table import Table
from cmdbuf.validation import natural

if TYPE_CHECKING:
    from cmdbuf.optimize.optimizer import Optimized, Optimizer

_MAX_REPEAT = 2**62


def _optimizer_for(lanes: tuple[Lane, ...]) -> "Optimizer":
    try:
        from cmdbuf.optimize.optimizer import Optimizer
    except ModuleNotFoundError as error:
        raise Error(
            Code.INVALID_OPERATION,
            f"optimize=True needs {error.name}: pip install 'cmdbuf[optimize]'",
        ) from None
    return Optimizer([lane.device for lane in lanes])


class Executable:
    """Not thread-safe: the buffer's lock guards it."""

    def __init__(
        self, graph: Graph, lanes: tuple[Lane, ...], issuer: Issuer, player: Player, optimize: bool
    ) -> None:
        self.graph = graph
        self.player = player
        self.incomplete: set[int] = set()  # launches with an argument still to be set
        self._issuer = issuer
        self._route = Route(lanes)
        self._substitute_route: Route | None = None
        self._series_ends: dict[int, int] = {}
        # Submissions hold this list. An update puts what it replaces there, and then the next
        # such list, so a command lives exactly as long as a submission that may run it.
        self._replaced: list[object] = [graph]
        self._optimizer = _optimizer_for(lanes) if optimize else None
        self._optimized: Optimized | None = None
        self._is_stale = False  # a merged command has changed
        self._updated_once: set[int] = set()
        self._kept_apart: set[int] = set()
        for index, node in enumerate(graph.nodes):
            self._note(index, node.command)
        self._build()

    @property
    def optimized(self) -> "Optimized | None":
        if self._is_stale:
            self._build()
        return self._optimized

    @property
    def has_series(self) -> bool:
        return bool(self._series_ends)

    def replace(self, commands: Mapping[int, Command], *, may_recur: bool) -> None:
        """A merged launch is proved and made again, but not before it is next needed."""
        table, optimized = self._table, self._optimized
        rows = {index: table.encode(command) for index, command in commands.items()}
        successor: list[object] = [self.graph]
        self._replaced += [self.graph.nodes[index] for index in commands], successor
        self._replaced = successor
        for index, command in commands.items():
            self.graph.nodes[index] = attrs.evolve(self.graph.nodes[index], command=command)
            self._note(index, command)
            node = optimized.node_of[index] if optimized else index
            if optimized and node in optimized.merged:
                self._is_stale = True
                if may_recur:
                    self._count_update(index, command)
            else:
                table.graph.nodes[node] = attrs.evolve(table.graph.nodes[node], command=command)
                table.rows[node] = rows[index]

    def enqueue(self, queue: Any, wait_for: Any, repeat: Any, events: bool) -> Submission:
        route = self._route if queue is None else self._route_on(queue)
        if type(repeat) is not int or not 0 < repeat < _MAX_REPEAT:
            repeat = natural(repeat, "repeat", least=1)
            if repeat >= _MAX_REPEAT:
                raise Error(Code.INVALID_VALUE, f"repeat must be below 2**62, not {repeat}")
        if events and repeat != 1:
            raise Error(Code.INVALID_VALUE, f"events=True needs repeat=1, not {repeat}")
        if self._series_ends:
            self.check_series(repeat)
        gates = () if wait_for is None else gates_of(wait_for, route)
        by_node: list[Any] | None = [] if events else None
        if self._is_stale:
            self._build()
        table = self._table
        submission = self.player.play(table, route, gates, repeat, self._replaced, by_node)
        if by_node is not None:
            as_run = Graph(list(table.graph.nodes), table.graph.in_order)
            node_of = self._optimized.node_of if self._optimized else range(len(by_node))
            submission._commands = CommandEvents(as_run, by_node, node_of, self._issuer)
        return submission

    def _build(self) -> None:
        if self._optimizer is None:
            table = Table(self.graph, range(len(self.graph.nodes)))
        else:
            optimized = self._optimizer.optimize(self.graph, self._kept_apart)
            table = Table(optimized.graph, optimized.origins, optimized.batch)
            self._optimized = optimized
        table.schedules[self._route.in_order, False]  # planned now, not at the first enqueue
        self._table, self._is_stale = table, False

    def _count_update(self, index: int, command: Command) -> None:
        """A command that keeps changing is cheaper on its own than merged anew each time."""
        series = command.series() if isinstance(command, Launch) else ()
        if not any(each.origin == self.player.executions for each in series):
            (self._kept_apart if index in self._updated_once else self._updated_once).add(index)

    def _route_on(self, queues: Any) -> Route:
        lanes = substitutes(queues, self._route.lanes)
        if self._substitute_route is None or self._substitute_route.lanes != lanes:
            self._substitute_route = Route(lanes)
        return self._substitute_route

    def _note(self, index: int, command: Command) -> None:
        if type(command) is not Launch:
            return
        if command.is_complete:
            self.incomplete.discard(index)
        else:
            self.incomplete.add(index)
        self._series_ends.pop(index, None)
        if ends := [series.end for series in command.series()]:
            self._series_ends[index] = min(ends)

    def check_series(self, repeat: int) -> None:
        if not self._series_ends:
            return
        index = min(self._series_ends, key=self._series_ends.__getitem__)
        left = self._series_ends[index] - self.player.executions
        if repeat > left:
            raise Error(
                Code.INVALID_OPERATION,
                f"{repeat} more execution(s) were asked for, but a Series of "
                f"{self.graph.nodes[index].describe(index)} has {left} value(s) left. "
                "Nothing was enqueued. Give it a new Series with update()",
            )
