"""The runner makes one submission in as many parts as it takes.

The parts may be the check of a merge, ordinary executions, and a rest that a thread enqueues later.
"""

import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.command import Repeat
from cmdbuf.ir.graph import Graph
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl import user_events
from cmdbuf.opencl.devices import SideQueue
from cmdbuf.opencl.queues import Queue, queue_of
from cmdbuf.replay import watcher
from cmdbuf.replay.host_transfers import HostTransfers
from cmdbuf.replay.merging import Merging
from cmdbuf.replay.pending import ErrorState, PendingSubmission, is_any_gated
from cmdbuf.replay.player import BACKLOG, NO_FIRST_EVENT, Player, QueueSet
from cmdbuf.replay.stream import ArgumentStream
from cmdbuf.replay.submission import Submission, pending_of
from cmdbuf.replay.table import Table

_START_TIMEOUT = 0.1  # seconds to wait for a part to begin, before the rest goes on without it
_CHECK_START_TIMEOUT = 2.0  # likewise; the work ahead of a check of large buffers takes a while


class Runner:
    """A runner submits one graph, from whichever table its merge has reached."""

    def __init__(
        self, graph: Graph, queues: tuple[Queue, ...], player: Player, optimize: bool | None
    ) -> None:
        self.player = player
        self.merging = Merging(graph, queues, optimize, may_overlap=player.simultaneous_use)
        self._graph = graph
        self._enqueues = _enqueues(graph)
        is_needed = queues[0].device.quirks.uploads_early
        self._host_transfers = (is_needed and HostTransfers(graph)) or None
        if not self.merging.merge():  # now, and not in the first run
            self.merging.next_part(0, 0, 0)[0].schedules[tuple(q.in_order for q in queues), False]

    def submit_direct(
        self, queue_set: QueueSet, waits: bytes, flags: int
    ) -> tuple[Any, ...] | None:
        """Enqueue one execution as PyOpenCL would its commands: with no flush and no Submission.

        This is the fast way to submit. Return a tuple that starts with the first event and the
        last, or None if a merge is due or has yet to be checked, which only `submit` does. So it is
        too where transfers have to be kept in order.

        `waits` has the handles of a wait list, and `flags` may have NO_FIRST_EVENT and
        NO_LAST_EVENT. There must be one queue, whose lock the caller holds. The caller also orders
        this execution after the one before. Nothing keeps the operands alive but the driver.
        """
        merging = self.merging
        if merging.ready is None or merging.ready_below <= 1 or self._host_transfers is not None:
            return None
        return self.player.enqueue(merging.ready, queue_set, waits, flags)

    def submit_reading(self, queue_set: QueueSet, stream: ArgumentStream) -> cl.Event | None:
        """Run one execution that has scalar commands. Return its event, or None to use `submit`."""
        merging, player = self.merging, self.player
        if merging.ready is None or merging.ready_below <= 1:
            return None
        launcher: Any = merging.stream_launcher(player.executions + 1)
        if launcher and launcher.is_of_use:
            return launcher.launch_one(
                stream, partial(player.enqueue, queue_set=queue_set), queue_set.queues[0].cl
            )
        _, last, _, interruption = player.enqueue(
            merging.ready, queue_set, b"", NO_FIRST_EVENT, stream=stream
        )
        if interruption is not None:
            raise interruption
        return last

    def submit(
        self,
        queue_set: QueueSet,
        gates: Sequence[cl.Event],
        repeat: int,
        kept: object,
        events: list[Any] | None,
        stream: ArgumentStream | None = None,
    ) -> Submission:
        """Enqueue `repeat` executions behind the `gates`, and return their Submission.

        `kept` stays alive until they have ended. A list of `events` is given one for each node of
        the optimized graph, if there is one.
        """
        if (transfers := self._host_transfers) is None:
            return self._submit(queue_set, gates, repeat, kept, events, stream)
        self.player.downloads_block = transfers.uploads_a_download()
        submission = self._submit(queue_set, gates, repeat, kept, events, stream)
        transfers.note_submission(pending_of(submission))
        return submission

    def _submit(
        self, queue_set: QueueSet, gates: Sequence[cl.Event], repeat: int, kept: object,
        events: list[Any] | None, stream: ArgumentStream | None, locked: int = 0,
    ) -> Submission:  # fmt: skip
        """Take the queues' locks, of which `locked` are held already, and enqueue each part."""
        with queue_set.locks[locked]:  # the one way to take a lock that Ctrl-C cannot come between
            if locked + 1 < len(queue_set.locks):
                return self._submit(queue_set, gates, repeat, kept, events, stream, locked + 1)
            player, merging, pending = self.player, self.merging, None
            end = player.executions + repeat
            is_long = gates and self._enqueues * repeat > BACKLOG and events is None
            if (is_long if stream is None else stream.may_defer) and queue_set.can_defer:
                pending = pending_of(self._mark(queue_set, gates, kept, None))
                if not watcher.ends_soon(pending, _START_TIMEOUT):
                    return self._defer(queue_set, gates, end, kept, pending, stream)
            elif player.downloads_block and queue_set.can_defer:
                # A barrier holds an out-of-order queue up too, and `_mark` leaves those out.
                marks = [queue_set.mark(e.cl) for e in queue_set.queues[1:] if not e.in_order]
                pending = pending_of(self._mark(queue_set, [*gates, *marks], kept, None))
                may_defer = events is None and stream is None
                if not _ends_unless_gated(pending, is_patient=not may_defer):
                    if not may_defer:
                        raise _gated_download()
                    return self._defer(queue_set, gates, end, kept, pending, stream)
            while True:
                table, check = merging.ready, None
                batch = repeat if stream is None else 1
                if stream is not None:
                    stream.bind_next_row()  # a check, or a streamed launch, reads the slots now
                if table is None or batch >= merging.ready_below:
                    table, check = merging.next_part(player.executions, batch, repeat)
                if (
                    stream is not None
                    and check is None
                    and events is None
                    and len(queue_set.queues) == 1
                ):
                    launched = self._launch_streamed(queue_set, gates, end, kept, pending, stream)
                    if launched and (player.executions == end or stream.has_stopped):
                        return launched
                    if launched:
                        pending, repeat = pending_of(launched), end - player.executions
                        continue
                part = check.executions if check else repeat
                submission = player.play(
                    table, queue_set, gates, part, kept, events, pending, stream=stream
                )
                if check:
                    check.note_enqueued(submission.event)
                    merging.check = check
                if events is not None and merging.optimized and table is not merging.merged:
                    events[:] = (events[i] for i in (check or merging.optimized).positions)
                if check and check.may_outlive_the_originals:
                    self._settle_check(pending_of(submission))
                if not (repeat := end - player.executions) or (
                    stream is not None and stream.has_stopped
                ):
                    return submission
                pending = pending_of(submission)
                if not check:
                    return self._defer(queue_set, gates, end, kept, pending, stream)
                watcher.ends_soon(pending, _START_TIMEOUT)

    def _settle_check(self, pending: PendingSubmission) -> None:
        """Collect a check now, to free its benchmarks' copies: no execution may ever follow."""
        may_be_gated = is_any_gated(pending.queues[0].device.context)
        if watcher.ends_soon(pending, 0 if may_be_gated else _CHECK_START_TIMEOUT):
            self.merging.collect_check()

    def _launch_streamed(
        self,
        queue_set: QueueSet,
        gates: Sequence[cl.Event],
        end: int,
        kept: object,
        pending: PendingSubmission | None,
        stream: ArgumentStream,
    ) -> Submission | None:
        """Enqueue the next executions as one launch, or return None if that cannot be done."""
        player, held = self.player, kept
        if not (queue_set.in_order[0] and (launcher := self.merging.stream_launcher(end))):
            return None

        def play(table: Table, repeat: int, kept: object = None, **options: Any) -> Submission:
            nonlocal pending
            if pending and pending.kept and pending.has_ended():
                pending.kept = ()  # or each part of a long loop would keep all those before it
            submission = player.play(
                table, queue_set, gates, repeat, (held, kept), None, pending, **options
            )
            pending = pending_of(submission)
            return submission

        start, streamed_before = player.executions, stream.executions
        submission = launcher.launch_next(stream, end - start, start, play, queue_set.queues[0].cl)
        player.executions = start + stream.executions - streamed_before
        if submission and pending and launcher.is_checking and player.executions < end:
            watcher.ends_soon(pending, _START_TIMEOUT)
        return submission

    def _mark(
        self,
        queue_set: QueueSet,
        gates: Sequence[cl.Event],
        kept: object,
        before: PendingSubmission | None,
    ) -> Submission:
        """Enqueue an empty submission that waits for the gates."""
        nothing = Table(Graph([], queue_set.in_order), ())
        return self.player.play(nothing, queue_set, gates, 1, kept, None, before, is_counted=False)

    def _defer(
        self,
        queue_set: QueueSet,
        gates: Sequence[cl.Event],
        end: int,
        kept: object,
        before: PendingSubmission,
        stream: ArgumentStream | None,
    ) -> Submission:
        """Leave the remaining executions to a thread, which runs them on queues of its own.

        The device is held up, perhaps by a user event, and the rest is too long to queue. An event
        keeps the submission's place on the user's queues.
        """
        graph, start = _frozen(self._graph), self.player.executions
        optimize = self.merging.optimize
        done = user_events.OwnEvent(queue_set.queues[0].device.context)
        awaited = attrs.evolve(before, error_state=ErrorState())

        def run_rest() -> None:
            status = cl.command_execution_status.COMPLETE
            try:
                if not watcher.ends_before_exit(awaited):
                    return
                awaited.settle()
                if awaited.failure is not None:
                    raise awaited.failure
                _run_alone(graph, queue_set, start, end, optimize, stream)
            except BaseException as error:
                status = error.code if isinstance(error, Error) else Code.OUT_OF_HOST_MEMORY
            done.set_status(status)

        threading.Thread(target=run_rest, name="cmdbuf deferred submission").start()
        self.player.executions = end
        submission = self._mark(queue_set, [done], kept, before)
        pending_of(submission).gates = [done, *gates]
        return submission


def _ends_unless_gated(pending: PendingSubmission, *, is_patient: bool) -> bool:
    """Wait for a submission, or return False if a user event may be holding it up."""
    if not user_events.may_the_program_set_any():
        pending.last.wait()
        return True
    is_gated = is_any_gated(pending.queues[0].device.context)
    return watcher.ends_soon(pending, 0 if is_gated and not is_patient else _START_TIMEOUT)


def _gated_download() -> Error:
    return Error(
        Code.INVALID_OPERATION,
        "on this driver the host has to wait before it uploads an array that a command reads into, "
        "and with events=True or until= it cannot do so while a user event may hold up the queue. "
        "Set the event first",
    )


def _run_alone(
    graph: Graph,
    like: QueueSet,
    start: int,
    end: int,
    optimize: bool | None,
    stream: ArgumentStream | None,
) -> None:
    """Run executions `start` to `end` on new queues of the same devices, and wait for them."""
    queues = tuple(queue_of(SideQueue(q.device.context, q.device.cl)) for q in like.queues)
    player = Player(ErrorState(), [], simultaneous_use=False)
    player.executions = start
    queue_set = QueueSet(queues, is_private=True)
    runner = Runner(graph, queues, player, optimize)
    runner.submit(queue_set, (), end - start, None, None, stream).wait()


def _frozen(graph: Graph) -> Graph:
    """Return a copy of a graph that later updates do not reach."""
    copy_of = cache(Slot.snapshot)
    nodes = [attrs.evolve(node, command=node.command.with_slots(copy_of)) for node in graph.nodes]
    return Graph(nodes, graph.in_order)


def _enqueues(graph: Graph) -> int:
    """Count the enqueues of one execution. The count is a lower bound."""
    total = len(graph.nodes)
    for start, end in graph.bodies():
        head = graph.nodes[start].command
        assert isinstance(head, Repeat)
        total += (end - start) * (head.count if isinstance(head.count, int) else head.count.value)
    return total
