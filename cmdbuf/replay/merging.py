"""The choice of the table that a buffer runs from: plain, merged, or the check between the two."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs
import pyopencl as cl

from cmdbuf.ir.command import Command
from cmdbuf.ir.graph import Graph
from cmdbuf.kernels import Unproved, compiler_fault, require_compiler
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay.pending import status_of
from cmdbuf.replay.table import Table

if TYPE_CHECKING:
    from cmdbuf.optimize.check import MergeCheck
    from cmdbuf.optimize.optimizer import Optimized, Optimizer
    from cmdbuf.replay.streaming import StreamLauncher

# Merging takes about as long as this many plain executions, so it waits until they are due.
_EXECUTIONS_WORTH_A_MERGE = 16
# A second change moves a command's scalars into slots. One that needs a third is cheaper unmerged.
_CHANGES_TO_EXCLUDE = 3
_KEEPS_CHANGING = "its sizes or memory keep changing. rebind() keeps it merged"
_OTHER_BITS = "on this device, the merged kernel gave other bits than the commands"
_TIMED_SLOWER = "it was timed, and is faster on its own"
_ANY_REPEAT = 2**62
_EXECUTIONS_WORTH_STREAMING = 64  # since a streamed launch takes another compilation


class Merging:
    """The state of one graph's merge, which is first proved and then checked on the device.

    A change to a merged command invalidates both.
    """

    def __init__(
        self, graph: Graph, queues: tuple[Queue, ...], optimize: bool | None, *, may_overlap: bool
    ) -> None:
        """Prepare to merge, unless `optimize` is False.

        If it is None, nobody has asked for a merge, so it is no error to do without.
        """
        self.optimize = optimize
        self.optimizer: Optimizer | None = None
        self.compiler_fault = compiler_fault() if optimize is None else None
        if optimize is not False and not self.compiler_fault:
            require_compiler("optimize=True")
            from cmdbuf.optimize import optimizer

            devices = [queue.device for queue in queues]
            self.optimizer = optimizer.Optimizer(
                devices, may_overlap=may_overlap, limits_memory=not optimize
            )
        self.changes: Counter[int] = Counter()  # by command
        self.warning: str | None = None  # for a warning, once the enqueue is done
        self.streams_from = _EXECUTIONS_WORTH_STREAMING
        self._graph, self._quirks = graph, queues[0].device.quirks
        self._slower: set[int] = set()  # commands
        self._disabled_because: str | None = None  # why nothing is merged any more
        self._check_kernels: object = None  # kept, so that a check finds them built
        self._merge_at = 0  # an execution count
        self.forget()

    def forget(self) -> None:
        """Drop every table, so that each is made anew from the graph."""
        self._plain: Table | None = None
        self._invalidate()

    def _invalidate(self) -> None:
        """Drop the merge and its check, and keep the plain table."""
        self.ready_below = 0  # for a smaller repeat, `ready` is the table, and no check is due
        self.ready: Table | None = None
        self.optimized: Optimized | None = None
        self.merged: Table | None = None  # its batch is the largest that has passed the check
        self.check: MergeCheck | None = None  # whose result has yet to be collected
        self._stream_launcher: StreamLauncher | None = None

    def next_part(self, execution: int, repeat: int, due: int) -> tuple[Table, "MergeCheck | None"]:
        """Return the table for the next executions, and its check if it is one.

        `due` executions have been asked for, of which `repeat` are alike. A check's table serves
        only the check's own number of them.
        """
        self.collect_check()
        optimized = self.merge() if execution + due >= self._merge_at else self.optimized
        if optimized and optimized.merged and self.check is None:
            checked = self.merged.batch if self.merged else 0
            recheck_at = _ANY_REPEAT if checked >= optimized.batch else 2 * checked
            if self.merged and repeat < recheck_at:
                self._plain, self.ready, self.ready_below = None, self.merged, recheck_at
            elif check := self._new_check(
                optimized, range(execution, execution + min(repeat, optimized.batch))
            ):
                return Table(check.graph, check.origins, check.executions), check
        if self.merged:
            return self.merged, None
        self._plain = self._plain or Table(self._graph, range(len(self._graph.nodes)))
        if self.optimizer is None or (self.optimized and not self.optimized.merged):
            self.ready, self.ready_below = self._plain, _ANY_REPEAT
        return self._plain, None

    def merge(self) -> "Optimized | None":
        """Return the optimized graph, making it if need be, or None if nothing is to merge."""
        self.collect_check()
        if self.optimizer is not None and self.optimized is None:
            changing = (i for i, count in self.changes.items() if count >= _CHANGES_TO_EXCLUDE)
            excluded = dict.fromkeys(changing, _KEEPS_CHANGING) | dict.fromkeys(
                self._slower, _TIMED_SLOWER
            )
            if self._disabled_because:
                excluded = dict.fromkeys(range(len(self._graph.nodes)), self._disabled_because)
            self.optimized = self.optimizer.optimize(self._graph, excluded)
        return self.optimized

    def prepare_check(self) -> None:
        """Build the kernels of the check ahead of time."""
        if self.optimizer and self.optimized and self.optimized.merged:
            from cmdbuf.optimize.check_kernels import prebuilt

            self._check_kernels = list(map(prebuilt, self.optimizer.devices))

    def _new_check(self, optimized: "Optimized", executions: range) -> "MergeCheck | None":
        from cmdbuf.optimize.check import MergeCheck

        assert self.optimizer is not None
        self.ready_below = 0
        try:
            return MergeCheck(self._graph, optimized, self.optimizer.devices, executions)
        except Unproved as reason:
            self._give_up(str(reason))
        except cl.Error as error:
            self._give_up(f"the driver refused a buffer or a kernel for the merge's check: {error}")
        return None

    def collect_check(self) -> None:
        """Run the benchmarks of a check that has ended, and then trust the merge or give it up."""
        check, optimized = self.check, self.optimized
        if check is None or optimized is None or status_of(check.end, self._quirks) > 0:
            return
        if check.found_difference():
            self._give_up(_OTHER_BITS)
        elif check.has_passed() and self._is_faster(check):
            commands = len(self._graph.nodes)
            self.merged = self.merged or Table(optimized.graph, optimized.origins, 1, commands)
            self.merged.batch = min(check.executions, optimized.batch)
        self.check = None

    def _is_faster(self, check: "MergeCheck") -> bool:
        """Time the check's runs. If any is slower merged, exclude its timed commands."""
        from cmdbuf.replay.timing import seconds_if_faster

        assert self.optimizer is not None
        slower = set[int]()
        for benchmark in check.benchmarks:
            run = benchmark.run
            run.seconds = seconds_if_faster(benchmark, self.optimizer.devices[run.queue])
            slower.update(run.indices_to_time() if run.seconds is None else ())
        if slower:
            self._slower |= slower
            self._invalidate()
        return not slower

    def stream_launcher(self, due: int) -> "StreamLauncher | None":
        """Return the launcher of streams, or None if there is none yet.

        It is made once the graph is trusted as one launch, and enough executions in all are `due`.
        """
        if self._stream_launcher and self._stream_launcher.has_differed:
            self._give_up(_OTHER_BITS)
        optimized = self.optimized
        if self._stream_launcher or not (optimized and self.optimizer) or due < self.streams_from:
            return self._stream_launcher
        from cmdbuf.optimize.optimizer import is_straight
        from cmdbuf.replay.reading import ReadingLauncher
        from cmdbuf.replay.streaming import StreamLauncher

        run = optimized.whole or optimized.with_scalars
        single = self.merged if optimized.merged else self._plain
        if run and single and is_straight(run):
            self._stream_launcher = (ReadingLauncher if run.scalar_commands else StreamLauncher)(
                run, single, self.optimizer.devices[run.queue],
                limits_memory=self.optimizer.limits_memory,
            )  # fmt: skip
        return self._stream_launcher

    @property
    def has_streamed(self) -> bool:
        """Whether one launch has read rows of an argument stream."""
        return bool(self._stream_launcher and self._stream_launcher.has_launched)

    def _give_up(self, reason: str) -> None:
        self._disabled_because = reason
        if self.optimize:
            self.warning = f"optimize=True has no effect on this command buffer: {reason}"
        self._invalidate()

    def replace(self, commands: Mapping[int, Command], execution: int) -> None:
        """Put new commands in the tables, and invalidate the merge if it has any of the old."""
        optimized = self.optimized
        if optimized and any(optimized.node_of[index] in optimized.merged for index in commands):
            self._invalidate()
        for index, command in commands.items():
            if self._plain:
                self._plain.replace(index, command)
            if self.optimized:
                nodes, node = self.optimized.graph.nodes, self.optimized.node_of[index]
                nodes[node] = attrs.evolve(nodes[node], command=command)
                if self.merged:
                    self.merged.replace(node, command)
            if self.changes[index] < _CHANGES_TO_EXCLUDE:
                self._merge_at = execution + _EXECUTIONS_WORTH_A_MERGE
                # A new Series is meant to last.
                self.changes[index] += not any(e.origin == execution for e in command.series())
