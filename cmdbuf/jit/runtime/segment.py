"""A segment is a run of a fragment's commands, as a recording whose slots each replay binds."""

import copy
import ctypes
import struct
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.transfers import Fill
from cmdbuf.jit.policy import WAIT_FOR_BACKLOG, Policy, is_idle_within
from cmdbuf.jit.runtime.memory import Blocks, Share, pool_of
from cmdbuf.jit.runtime.ordering import Events, OwnEvents, order_of
from cmdbuf.opencl import background, user_events
from cmdbuf.opencl.background import Job
from cmdbuf.opencl.memory import Storage
from cmdbuf.opencl.queues import Queue
from cmdbuf.record.capacity import Budget
from cmdbuf.record.recorder import Recorder
from cmdbuf.replay.pending import ErrorState
from cmdbuf.replay.player import NO_FIRST_EVENT, NO_LAST_EVENT, Player, QueueSet, gates_of
from cmdbuf.replay.runner import Runner
from cmdbuf.replay.stream import ArgumentStream

# A merge begins on another thread after so many commands, if the function has the time to lose.
COMMANDS_WORTH_A_MERGE = 1000
_SECONDS_FOR_A_MERGE = 0.1
_COMMANDS_BETWEEN_LOOKS = 250  # while it is under way
# After so many it has, since replaying them has saved some tenths of a second.
_COMMANDS_THAT_REPAY = 30_000
_NO_EVENTS = NO_FIRST_EVENT | NO_LAST_EVENT
_NEVER = float("inf")


def recorder_for(queue: Queue) -> Recorder:
    """Make an empty recorder for a segment's commands."""
    return Recorder((queue,), Budget(None, None, 32, None), mutable=False)


class Segment:
    """A segment submits its recording, and merges it once it has run often enough.

    Each execution is given a row: the bytes of all the slots, one after another.
    """

    def __init__(
        self,
        recorder: Recorder,
        slots: list[Slot[Any]],
        temporaries: list[Slot[Any]],
        optimize: bool | None,
        policy: Policy,
    ) -> None:
        self.recorder, self.queue = recorder, recorder.queues[0]
        self.has_event = True  # whether anyone gets the last event, which costs as much as a launch
        self.runner: Runner | None = None  # made at the first replay, if there is one
        self.events: OwnEvents | None = None  # unless only the last command's can be kept
        self.order = order_of(self.queue)
        # On Intel's driver, a fill's event would keep its buffer alive.
        self._remembers_event = type(recorder.graph.nodes[-1].command) is not Fill
        self._queue_set = QueueSet(recorder.queues)
        # A loop waits for a device that is held up, since no thread could take its stream over.
        self._blocking_queue_set = QueueSet(recorder.queues, is_private=True)
        self._player = Player(ErrorState(), [], simultaneous_use=False)
        self._row = ctypes.create_string_buffer(sum(len(slot.cell) for slot in slots))
        offset = 0
        for slot in slots:
            slot.move_to(self._row, offset)
            offset += len(slot.cell)
        self._slots, self._temporaries = slots, temporaries
        self._scratch = Share(pool_of(self.queue), 0)
        self._slots_by_block: dict[tuple[int, int], list[Slot[Any]]] = {}  # by size and number
        self._optimize = self._asked_to_optimize = optimize
        self._policy = policy
        self._merge: Job[Runner] | None = None  # once it has begun
        self._is_put_off = False  # for lack of time
        self._merge_at: float = _NEVER  # the execution count at which it next needs a look
        # A lone command gains only in a loop, whose steps then share a launch.
        self._merges_in_loop = optimize is None and len(recorder.graph.nodes) == 1
        if optimize is not False and not self._merges_in_loop:
            self._merge_at = 0 if optimize else COMMANDS_WORTH_A_MERGE // len(recorder.graph.nodes)
        self._prepare_at: float = 0
        self._executions = 0
        self._is_busy = False

    def submit(self, row: bytes, *awaited: Events) -> cl.Event:
        """Enqueue one execution, and return its last event if `has_event` is set.

        The first command waits for the `awaited` lists of events.
        """
        order = self.order
        recent, ended = order.recent, order.ended
        for events in awaited:
            for event in events:
                if id(event) not in recent and id(event) not in ended:
                    if order.unordered(events):
                        return self._run(self._queue_set, self._gates(awaited), 1, row)
                    break
        with self.queue.lock:
            blocks = self._scratch.blocks()  # kept until the driver has the commands
            runner, own, ends = self.runner, self.events, None
            if (
                runner is not None
                and blocks is not None
                and self._executions < self._prepare_at
                and not self._is_busy
            ):
                try:
                    self._is_busy, self._row.raw = True, row
                    if own is None or not own.are_needed:
                        flags = NO_FIRST_EVENT if self.has_event else _NO_EVENTS
                        ends = runner.submit_direct(self._queue_set, b"", flags)
                    elif self._optimize is False:
                        ends = self._submit_with_events(runner, own)
                finally:
                    self._is_busy = False
            if ends is None:
                return self._run(self._queue_set, [], 1, row)
            self._executions += 1
            if self.has_event and self._remembers_event:
                order.remember(ends[1])
        return ends[1]

    def submit_reading(
        self, row: bytes, stream: ArgumentStream, awaited: Iterable[Events]
    ) -> tuple[cl.Event, bytes, int]:
        """Run one execution that has scalar commands. Return its event, its log and its exit."""
        gates = self._gates(awaited)
        with self.queue.lock:
            if not self._is_busy:  # or `_run` refuses
                stream.rewind()
            blocks, runner, done = self._scratch.blocks(), self.runner, None
            is_ready = blocks is not None and self._executions < self._prepare_at
            if runner and is_ready and not (gates or self._is_busy):
                try:
                    self._is_busy, self._row.raw = True, row
                    done = runner.submit_reading(self._blocking_queue_set, stream)
                finally:
                    self._is_busy = False
            if done is None:
                done = self._run(self._blocking_queue_set, gates, 1, row, stream)
            else:
                self._executions += 1
                if self._remembers_event:
                    self.order.remember(done)
            return done, stream.logged.tobytes(), stream.exit

    def _submit_with_events(self, runner: Runner, own: OwnEvents) -> tuple[cl.Event, cl.Event]:
        """Enqueue one unmerged execution, and return its first event and its last."""
        assert runner.merging.ready is not None
        events = self._player.enqueue_with_events(runner.merging.ready, self._queue_set)
        own.put(events[-1], events)
        for at in own.positions[:-1]:  # `submit` sees to the last
            if type(self.recorder.graph.nodes[at].command) is not Fill:
                self.order.remember(events[at])
        return events[0], events[-1]

    @property
    def executions_to_merge(self) -> float:
        """The number of executions before the merge needs a look, or infinity if it never will."""
        return max(self._merge_at - self._executions, 1)

    @property
    def expects_merge(self) -> bool:
        """Whether a merge is under way, or has yet to be considered."""
        return self._merge_at != _NEVER and not self._is_put_off

    @property
    def merge_fault(self) -> str | None:
        """Why there will be no merge, although one was due."""
        own = self.runner.merging.compiler_fault if self.runner else None
        return own or (self._merge.fault if self._merge else None)

    def free_scratch(self) -> None:
        self._scratch.evict()

    def for_other(
        self, recorder: Recorder, slots: list[Slot[Any]], temporaries: list[Slot[Any]]
    ) -> "Segment":
        """Return a segment of the same function for other commands."""
        return Segment(recorder, slots, temporaries, self._asked_to_optimize, self._policy)

    def stream_of(self, rows: list[bytes]) -> ArgumentStream:
        return ArgumentStream(b"".join(rows), len(rows[0]), self._row)

    def submit_many(
        self, stream: ArgumentStream, count: int, awaited: Iterable[Events]
    ) -> tuple[cl.Event, int]:
        """Enqueue up to `count` executions from a stream. Return the last event, and how many."""
        if self._merges_in_loop:
            self._merges_in_loop, self._merge_at, self._prepare_at = (
                False,
                COMMANDS_WORTH_A_MERGE,
                0,
            )
        gates, row = self._gates(awaited), stream.kept[0][: len(self._row)]
        if stream.period == 1 and not stream.registers and not gates:  # one launch may do several
            return self._run(self._blocking_queue_set, gates, count, row), count
        done = self._run(self._blocking_queue_set, gates, count, row, stream)
        self._executions -= count - stream.executions
        return done, stream.executions

    def _run(
        self,
        queue_set: QueueSet,
        gates: Events,
        count: int,
        row: bytes,
        stream: ArgumentStream | None = None,
    ) -> cl.Event:
        """Enqueue executions as a full submission, which may also merge, check and allocate."""
        with self.queue.lock:
            if self._is_busy:
                raise Error(
                    Code.INVALID_OPERATION,
                    "a signal handler cannot call a jitted function while it interrupts a call of "
                    "that function. Set a flag in the handler, and act on it afterwards",
                )
            try:
                self._is_busy = True
                keeps_events = self.events is not None and self.events.are_needed
                by_command = list[Any]() if keeps_events and queue_set is self._queue_set else None
                if by_command is not None and self._optimize is not False:
                    self._optimize, self._merge_at, self._prepare_at = False, _NEVER, 0
                    self.runner = self._merge = None
                blocks = self._prepare() if self._executions >= self._prepare_at else []
                runner, blocks = self.runner, self._bind_scratch()  # which may be the same
                assert runner is not None
                self._row.raw = row
                self._executions += count
                # Behind a gate, the rest of a long submission may be enqueued later.
                kept = (self, blocks) if gates else None
                done = runner.submit(queue_set, gates, count, kept, by_command, stream).event
            finally:
                self._is_busy = False
            if self._remembers_event:
                self.order.remember(done)
            if by_command and self.events:
                self.events.put(done, by_command)
        if warning := runner.merging.warning:
            runner.merging.warning = None
            warnings.warn(warning, RuntimeWarning, stacklevel=5)
        return done

    def _prepare(self) -> list[cl.Buffer]:
        """Make the runner, or take a merge further. Return any blocks that this allocated."""
        blocks = self._assign_blocks() if self._temporaries else []
        make = partial(Runner, self.recorder.settled_graph(), self.recorder.queues, self._player)
        if self._optimize:
            start = time.perf_counter()
            self.runner, self._merge_at = make(True), _NEVER
            self._policy.timing.merging += time.perf_counter() - start
        elif self.runner is None:
            self.runner = make(False)
        if self._executions >= self._merge_at:
            self._advance_merge(make)
        self._prepare_at = self._merge_at
        return blocks

    def _advance_merge(self, make: Callable[[None], Runner]) -> None:
        """Begin a merge on another thread, or take its result, or say when to look again."""
        count = len(self.recorder.graph.nodes)
        self._merge_at = self._executions + 1 + _COMMANDS_BETWEEN_LOOKS // count
        if self._merge is None:
            has_time = self._policy.allowance() >= _SECONDS_FOR_A_MERGE
            self._is_put_off = not has_time and self._executions * count < _COMMANDS_THAT_REPAY
            self._merge = None if self._is_put_off else Job(partial(_merged, make))
            if self.queue.device.quirks.flush_blocks:  # such a driver is not made for threads
                background.wait_for_all()
        elif self._merge.has_ended:
            self.runner, self._merge_at = self._merge.result or self.runner, _NEVER
            self._policy.note_merge(self._merge.seconds)
        elif not user_events.is_any_pending():
            # What the host enqueues ahead stays unmerged, and may keep the job from the device.
            is_idle_within([self.queue], WAIT_FOR_BACKLOG)

    def _assign_blocks(self) -> list[cl.Buffer]:
        """Give each temporary a block of the queue's pool, and return the blocks."""
        pool, counts = self._scratch.pool, Counter[int]()
        blocks: dict[tuple[int, int], cl.Buffer] = {}  # by size and number

        def take(size: int) -> cl.Buffer:
            counts[size] += 1
            return blocks.setdefault((size, counts[size]), pool.block(size, counts[size]))

        for slot in self._temporaries:
            self.recorder.temporaries.note_dropped(slot, take)
        self.recorder.settled_graph()
        by_handle: dict[int, list[Slot[Any]]] = {each.int_ptr: [] for each in blocks.values()}
        for slot in self._temporaries:
            by_handle.get(slot.value.handle, []).append(slot)
        for slots in by_handle.values():  # the pool decides how long a block lives, not the slots
            described = copy.copy(slots[0].value)
            described.hold = None
            for slot in slots:
                slot.value = described
        sizes = (slot.value.size for slot in self._slots if isinstance(slot.value, Storage))
        self._scratch = Share(pool, max(sizes, default=0))
        self._slots_by_block = dict(zip(blocks, by_handle.values(), strict=True))
        self._temporaries = []
        return list(blocks.values())

    def _bind_scratch(self) -> Blocks:
        """Return the scratch blocks. If they have been freed, bind the temporaries to new ones."""
        if (blocks := self._scratch.blocks()) is None:
            blocks = Blocks(self._scratch.pool.block(*key) for key in self._slots_by_block)
            for block, slots in zip(blocks, self._slots_by_block.values(), strict=True):
                for slot in slots:
                    slot.cell.raw = struct.pack("N", block.int_ptr)
            self._scratch.keep(
                blocks, blocks.sizes(), may_evict=True
            )  # last, since `submit` takes kept blocks to be bound
        return blocks

    def _gates(self, awaited: Iterable[Events]) -> Events:
        """Return the awaited events that the queue does not order by itself."""
        gates = [gate for events in awaited for gate in self.order.unordered(events)]
        return gates and gates_of(gates, self._queue_set)


def _merged(make: Callable[[None], Runner]) -> Runner:
    runner = make(None)
    # That takes another compilation, and saves a launch in each execution, or else a round trip.
    has_reads = runner.merging.optimized and runner.merging.optimized.with_scalars
    runner.merging.streams_from = COMMANDS_WORTH_A_MERGE if has_reads else _COMMANDS_THAT_REPAY
    runner.merging.prepare_check()
    return runner
