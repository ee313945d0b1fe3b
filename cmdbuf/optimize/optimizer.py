"""The optimizer cuts a graph into runs, and puts one launch in the place of each."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.ir.command import Barrier, EndRepeat, Repeat
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.scalars import ScalarCommand
from cmdbuf.ir.slots import Slot
from cmdbuf.kernels import Unproved
from cmdbuf.opencl.devices import Device
from cmdbuf.optimize.copies import too_costly_to_check
from cmdbuf.optimize.interpreter import ProgramVariant
from cmdbuf.optimize.machines import Machine
from cmdbuf.optimize.merged import InterpreterProgram, straight_launch, variant_of
from cmdbuf.optimize.report import Merged, Report, Unmerged
from cmdbuf.optimize.routines import Routine
from cmdbuf.optimize.runs import MAX_CASES, Case, Run
from cmdbuf.optimize.tasks import Task, TaskMaker

_ALONE = "no neighbour on its queue can be merged"
_UNBUILDABLE = "the driver could not build it as part of a merged kernel"
_ONLY_STRAIGHT = "images, and barriers on a CPU, merge only within a short sequence of commands"
_TOO_COSTLY = (
    "it writes a little of a large buffer, which the check of a merge would have to copy. "
    "optimize=True allows that"
)
# Straight-line code is compiled for each run, so it is for a few short runs, and no more.
_STRAIGHT_TASKS, _STRAIGHT_RUNS = 160, 8
_MOST_PLANNED_TASKS = 640  # in all, to find which runs can be joined

Lives = dict[Slot[Any], tuple[int, int]]  # the first and the last command of each temporary


@attrs.frozen
class Optimized:
    """A graph after merging, with how its nodes correspond to the recorded ones."""

    graph: Graph
    origins: Sequence[int]  # for each of its nodes, the first recorded one
    node_of: Sequence[int]  # for each recorded node, the one that runs it
    merged: Mapping[int, Run]  # its nodes that are merged launches
    whole: Run | None  # if that is all of the graph
    report: Report
    # All of a graph that has scalar commands, as a run that only a streamed launch can stand for.
    with_scalars: Run | None = None

    @property
    def batch(self) -> int:
        """The most executions that one launch may stand for."""
        return self.whole.batch if self.whole else 1

    @property
    def positions(self) -> list[int]:
        """The last recorded node that each of the nodes stands for."""
        return [origin - 1 for origin in (*self.origins[1:], len(self.node_of))]


class _BuildFailed(Exception):
    """Some routines have been refused, so the graph has to be cut into runs again."""


class Optimizer:
    """An optimizer merges one buffer's graph, and remembers the kernels that failed to build."""

    def __init__(
        self, devices: Sequence[Device], *, may_overlap: bool, limits_memory: bool
    ) -> None:
        """Prepare to merge for the device of each queue.

        With `limits_memory`, nothing is merged whose check takes far more memory than it touches.
        """
        self.devices, self.limits_memory = devices, limits_memory
        self._machines = [Machine.of(each, may_overlap=may_overlap) for each in devices]
        self._refused: dict[Routine, str] = {}
        self._joins_runs = True  # until one that needs fusion cannot be built
        self._latest: object = None  # held, so that merging again builds nothing

    def optimize(self, graph: Graph, excluded: Mapping[int, str]) -> Optimized:
        """Merge a graph. The `excluded` commands are left as they are, for the reasons given."""
        while True:
            reasons: dict[int, str] = {}
            tasks = self._tasks(graph, excluded, reasons)
            lives = _lives_of_temporaries(graph)
            runs = self._runs(graph, tasks, reasons)
            if self._joins_runs and len(graph.nodes) <= _STRAIGHT_RUNS * _STRAIGHT_TASKS:
                runs = _joined(runs, graph, lives)
            runs = list(_worth_merging(runs, graph, reasons))
            for run in runs:
                _note_temporaries(run, graph, lives)
            if self.limits_memory and (costly := list(too_costly_to_check(runs, self.devices))):
                excluded = {**excluded, **dict.fromkeys(costly, _TOO_COSTLY)}
                continue
            try:
                launches = self._latest = self._launches(runs, reasons)
            except _BuildFailed:
                continue  # without the kernels at fault
            with_scalars = self._run_with_scalars(graph, tasks)
            return attrs.evolve(_contracted(graph, launches, reasons), with_scalars=with_scalars)

    def _run_with_scalars(self, graph: Graph, tasks: dict[int, Task]) -> Run | None:
        """Return all of a graph as one run, if it has scalar commands that the device can do."""
        if not any(isinstance(node.command, ScalarCommand) for node in graph.nodes):
            return None
        run = Run(0, self._machines[0], None, needs_fusion=True)
        run.is_elementwise = False  # since every lane waits for what is read
        for index, node in enumerate(graph.nodes):
            if isinstance(node.command, ScalarCommand):
                run.scalar_commands.append((len(run.tasks), node.command))
            elif index not in tasks or run.add(tasks[index], index):
                return None
        _note_temporaries(run, graph, _lives_of_temporaries(graph))
        # A large kernel is slower as a phase, but such a launch is timed against the round trips.
        if not ((run.takes_phases or run.machine.may_persist) and is_straight(run) and run.fusion):
            return None
        is_exact = all(each.startswith("-cl-std") for each in run.options or ())
        has_doubles = self.devices[0].cl.double_fp_config & cl.device_fp_config.DENORM
        is_costly = self.limits_memory and list(too_costly_to_check([run], self.devices))
        return run if is_exact and has_doubles and not is_costly else None

    def _tasks(
        self, graph: Graph, excluded: Mapping[int, str], reasons: dict[int, str]
    ) -> dict[int, Task]:
        """Return a task for each command that may merge, and add to `reasons` for the others."""
        tasks, maker = {}, TaskMaker()
        # Kernels go first, so that fills and copies can be cut into the same elements.
        for index, node in sorted(
            enumerate(graph.nodes), key=lambda n: type(n[1].command) is not Launch
        ):
            if isinstance(node.command, Barrier):
                continue
            try:
                if index in excluded:
                    raise Unproved(excluded[index])
                task = maker.task_of(node.command, self.devices[node.queue])
                if task is None:
                    continue
                if task.routine in self._refused:
                    raise Unproved(self._refused[task.routine])
                self._machines[node.queue].admit(task)
            except Unproved as reason:
                reasons[index] = str(reason)
                continue
            is_promoted = self._machines[node.queue].promotes_elements(task)
            tasks[index] = task if is_promoted else task._replace(promoted={})
        return tasks

    def _runs(self, graph: Graph, tasks: dict[int, Task], reasons: dict[int, str]) -> list[Run]:
        """Join consecutive tasks into runs."""
        runs: list[Run] = []
        run = None
        for index, node in enumerate(graph.nodes):
            is_boundary = index in reasons or isinstance(node.command, Repeat | EndRepeat)
            if run is not None and (node.queue != run.queue or is_boundary):
                run = None
            if index not in tasks:
                continue
            reason = run.add(tasks[index], index) if run else None
            if run is not None and reason is None:
                continue
            if run is not None:
                run.ended_because = reason
            run = Run(node.queue, self._machines[node.queue], reason)
            if reason := run.add(tasks[index], index):
                reasons[index], run = reason, None
            else:
                runs.append(run)
        return runs

    def _launches(self, runs: list[Run], reasons: dict[int, str]) -> dict[Run, Launch]:
        """Build a launch for each run: straight-line code if possible, or else an interpreter."""
        launches = {}
        for run in runs if len(runs) <= _STRAIGHT_RUNS else ():
            if is_straight(run):
                with suppress(cl.Error, Unproved):  # the interpreter finds the kernel at fault
                    launches[run] = straight_launch(run, self.devices[run.queue])
                    run.is_fused = True
        rest = [run for run in runs if run not in launches]
        if any(run.needs_fusion for run in rest):
            self._joins_runs = False
            raise _BuildFailed
        if straight_only := {
            t.routine for r in rest for t in r.tasks if r.machine.needs_straight_code(t)
        }:
            self._refused |= dict.fromkeys(straight_only, _ONLY_STRAIGHT)
            raise _BuildFailed
        for (queue, variant), cases, members in _share_programs(rest):
            device, buffers = self.devices[queue], max(len(run.buffers) for run in members)
            try:
                program = InterpreterProgram(cases, variant, buffers, device)
            except (cl.Error, Unproved):
                self._refuse_unbuildable(cases, variant, device)
                raise _BuildFailed from None
            for run in members:
                try:
                    launches[run] = program.launch(run)
                except cl.Error as error:
                    _leave_unmerged(
                        run, f"the device cannot run the merged kernel: {error}", reasons
                    )
        return launches

    def _refuse_unbuildable(
        self, cases: list[Case], variant: ProgramVariant, device: Device
    ) -> None:
        """Build each case alone, and refuse the routines that fail, or all if none does."""
        unbuildable = set()
        for case in cases:
            try:
                InterpreterProgram([case], variant, 1, device)
            except (cl.Error, Unproved):
                unbuildable.add(case.routine)
        self._refused |= dict.fromkeys(
            unbuildable or (case.routine for case in cases), _UNBUILDABLE
        )


def _joined(runs: list[Run], graph: Graph, lives: Lives) -> list[Run]:
    """Join neighbours that are too large to merge as they are, but not once they are fused."""
    joined, planned = runs[:1], 0
    for run in runs[1:]:
        is_next = run.began_because and joined[-1].indices[-1] + 1 == run.indices[0]
        may_join = is_next and joined[-1].queue == run.queue and planned < _MOST_PLANNED_TASKS
        if may_join and (both := joined[-1].joined(run)) and is_straight(both):
            planned += len(both.period)
            _note_temporaries(both, graph, lives)
            both.is_elementwise = both.fuses_into_tiles()
            if both.is_elementwise or both.takes_phases:
                joined[-1] = both
                continue
        joined.append(run)
    return joined


def _worth_merging(runs: list[Run], graph: Graph, reasons: dict[int, str]) -> Iterator[Run]:
    """Yield the runs that are worth a merged launch, and add to `reasons` for the others."""
    for run in runs:
        # A lone command gains only as all that is repeated, whose passes then share a launch.
        is_small = all(map(run.machine.is_small, run.tasks))
        is_whole = run.takes_phases and _enclosing_repeat(run, graph) is not None
        has_kernel = not all(task.routine.is_transfer for task in run.tasks)
        if (len(run.tasks) > 1 or is_whole) and (has_kernel or is_small):
            yield run
        else:
            why = run.began_because or run.ended_because or _ALONE
            _leave_unmerged(
                run,
                why if len(run.tasks) == 1 else "the driver fills and copies faster",
                reasons,
            )


def is_straight(run: Run) -> bool:
    """Say whether a run may become straight-line code."""
    return run.machine.takes_straight_code and len(run.period) <= _STRAIGHT_TASKS


def _enclosing_repeat(run: Run, graph: Graph) -> int | None:
    """Return the index of the Repeat whose whole body a run is, or -1 for the whole graph.

    Return None if the run is neither.
    """
    nodes, before, after = graph.nodes, run.indices[0] - 1, run.indices[-1] + 1
    while before >= 0 and type(nodes[before].command) is Barrier:
        before -= 1
    while after < len(nodes) and type(nodes[after].command) is Barrier:
        after += 1
    ends = [type(nodes[at].command) if 0 <= at < len(nodes) else None for at in (before, after)]
    return before if ends in ([None, None], [Repeat, EndRepeat]) else None


def _lives_of_temporaries(graph: Graph) -> Lives:
    lives: Lives = {}
    for index, node in enumerate(graph.nodes if graph.temporaries else ()):
        for slot in graph.temporaries.intersection(node.command.slots()):
            lives[slot] = lives.get(slot, (index,))[0], index
    return lives


def _note_temporaries(run: Run, graph: Graph, lives: Lives) -> None:
    """Tell a run of the temporaries that only it uses, in blocks that it needs for no other."""
    span = range(run.indices[0], run.indices[-1] + 1)
    slots = {slot for index in run.indices for slot in graph.nodes[index].command.slots()}
    own = {slot for slot in slots & lives.keys() if all(end in span for end in lives[slot])}
    needed = {slot.value.handle for slot in slots - own if type(slot.value) is not bytes}
    run.temporaries = {slot: lives[slot] for slot in own if slot.value.handle not in needed}


def _leave_unmerged(run: Run, reason: str, reasons: dict[int, str]) -> None:
    reasons.update(dict.fromkeys(run.indices, reason))


def _share_programs(
    runs: list[Run],
) -> Iterator[tuple[tuple[int, ProgramVariant], list[Case], list[Run]]]:
    """Group runs so that as few interpreters as possible serve them."""
    programs: defaultdict[tuple[int, ProgramVariant], list[tuple[dict[Case, None], list[Run]]]]
    programs = defaultdict(list)
    for run in runs:
        alike = programs[run.queue, variant_of(run)]
        fitting = next((each for each in alike if len(each[0] | run.cases) <= MAX_CASES), None)
        if fitting is None:
            alike.append(fitting := ({}, []))
        fitting[0].update(run.cases)
        fitting[1].append(run)
    for key, alike in programs.items():
        for cases, members in alike:
            yield key, list(cases), members


def _contracted(graph: Graph, launches: dict[Run, Launch], reasons: dict[int, str]) -> Optimized:
    """Replace each run's nodes with one node for its launch.

    Record order is a valid schedule, so joining consecutive nodes makes no cycle.
    """
    runs = {run.indices[0]: run for run in launches}
    origins, index = [], 0
    while index < len(graph.nodes):
        origins.append(index)
        index = runs[index].indices[-1] + 1 if index in runs else index + 1
    spans = list(pairwise([*origins, len(graph.nodes)]))
    node_of = [number for number, span in enumerate(spans) for _ in range(*span)]
    waits: list[set[int]] = [set() for _ in origins]
    for number, earlier in zip(node_of, graph.dependencies(), strict=True):
        waits[number].update(node_of[each] for each in earlier)

    nodes = []
    for number, origin in enumerate(origins):
        node = attrs.evolve(graph.nodes[origin], waits=tuple(sorted(waits[number] - {number})))
        if run := runs.get(origin):
            node = Node(launches[run], node.queue, node.waits, _summary(run), node.line)
        nodes.append(node)
    whole = None
    for run in launches:
        if (repeat_index := _enclosing_repeat(run, graph)) == -1:
            whole = run
        elif repeat_index is not None and not run.has_series:  # which counts executions, not passes
            node = nodes[node_of[repeat_index]]
            assert isinstance(node.command, Repeat)
            nodes[node_of[repeat_index]] = attrs.evolve(
                node, command=attrs.evolve(node.command, batch=run.batch)
            )
    merged = {node_of[origin]: run for origin, run in runs.items()}
    optimized = Graph(nodes, (False,) * len(graph.in_order))
    return Optimized(optimized, origins, node_of, merged, whole, _report(graph, runs, reasons))


def _summary(run: Run) -> str:
    counts = Counter(task.routine.name for task in run.tasks)
    return ", ".join(f"{count} x {name}" for name, count in counts.items())


def _report(graph: Graph, runs: dict[int, Run], reasons: dict[int, str]) -> Report:
    merged = (
        Merged(
            first + 1,
            run.indices[-1] + 1,
            len(run.tasks),
            "element-wise"
            if run.is_elementwise
            else "resident"
            if run.launch_config().grid.is_persistent
            else "phases",
            run.ended_because,
        )
        for first, run in sorted(runs.items())
    )
    unmerged = (
        Unmerged(index + 1, node.command.name, str(node.line) if node.line else None, reason)
        for index, reason in sorted(reasons.items())
        for node in [graph.nodes[index]]
        if not isinstance(node.command, ScalarCommand)
    )
    return Report(tuple(merged), tuple(unmerged))
