"""A finalized recording: its table, kept in step with updates, and its submissions."""

from collections.abc import Mapping
from typing import Any

import attrs

from cmdbuf.commands.base import Command
from cmdbuf.commands.launch import Launch
from cmdbuf.errors import Code, Error
from cmdbuf.graph import Graph
from cmdbuf.opencl.lanes import Lane, substitutes
from cmdbuf.recorder import Issuer
from cmdbuf.replay.player import Player, Route, gates_of
from cmdbuf.replay.submission import CommandEvents, Submission
from cmdbuf.tables import Tables
from cmdbuf.validation import natural

_MAX_REPEAT = 2**62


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
        for index, node in enumerate(graph.nodes):
            self._note(index, node.command)
        self.tables = Tables(graph, lanes, optimize)
        self.tables.for_run(0).schedules[self._route.in_order, False]  # now, not at the first run

    @property
    def has_series(self) -> bool:
        return bool(self._series_ends)

    def replace(self, commands: Mapping[int, Command]) -> None:
        self.tables.replace(commands, self.player.executions)
        successor: list[object] = [self.graph]
        self._replaced += [self.graph.nodes[index] for index in commands], successor
        self._replaced = successor
        for index, command in commands.items():
            self.graph.nodes[index] = attrs.evolve(self.graph.nodes[index], command=command)
            self._note(index, command)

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
        table = self.tables.ready or self.tables.for_run(self.player.executions + repeat)
        submission = self.player.play(table, route, gates, repeat, self._replaced, by_node)
        if by_node is not None:
            as_run = Graph(list(table.graph.nodes), table.graph.in_order)
            optimized = self.tables.optimized
            node_of = optimized.node_of if optimized else range(len(by_node))
            submission._commands = CommandEvents(as_run, by_node, node_of, self._issuer)
        return submission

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
