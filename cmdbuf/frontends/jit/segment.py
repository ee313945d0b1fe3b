"""A segment: the device work of one stretch, as a recording whose slots each replay binds."""

import ctypes
import warnings
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import filterfalse
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl.holds import hold
from cmdbuf.opencl.memory import Memory, Storage
from cmdbuf.opencl.queues import Queue
from cmdbuf.record.capacity import Budget
from cmdbuf.record.recorder import Recorder
from cmdbuf.replay.feed import Feed
from cmdbuf.replay.flight import Ledger
from cmdbuf.replay.player import NO_FIRST_EVENT, NO_LAST_EVENT, Bare, Player, Route, gates_of
from cmdbuf.replay.runner import Runner

# Merging takes some tenths of a second, which is what replaying this many has saved by then.
COMMANDS_WORTH_A_MERGE = 30_000
_REMEMBERED_EVENTS, _REMEMBERED_ENDED = 64, 256
_NO_EVENTS = NO_FIRST_EVENT | NO_LAST_EVENT
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS

Events = list[cl.Event]
# All that a command's checks and a merge's proof read of a memory object; its handle; its space.
Card = tuple[str, int, int]


def card_of(memory: cl.MemoryObjectHolder) -> Card:
    try:
        return memory._cmdbuf_card
    except AttributeError:
        about = Memory(memory)
        traits = repr((about.traits, about.size, about.start))  # which is quick to compare
        memory._cmdbuf_card = traits, about.handle, about.space
        return memory._cmdbuf_card


class Spares(list[cl.MemoryObjectHolder]):
    """Buffers of one kind that calls have finished with, on one queue. See spares.py."""


@attrs.define(eq=False)
class Allocation:
    """A buffer that the function asks for, and that outlives the segment."""

    make: Callable[[], cl.MemoryObjectHolder]
    traits: str
    is_plain: bool  # it is not from an allocator, which would miss it
    spares: Spares | None = None


def allocate(allocation: Allocation) -> tuple[cl.MemoryObjectHolder, int]:
    """With its handle."""
    if allocation.spares:
        try:
            return (memory := allocation.spares.pop()), memory._cmdbuf_card[1]
        except IndexError:  # another thread was first
            pass
    memory = allocation.make()
    handle = memory.int_ptr
    memory._cmdbuf_card = allocation.traits, handle, handle
    return memory, handle


class _Shared:
    """Among the segments of one in-order queue, which never overlap in time."""

    def __init__(self) -> None:
        self.recent = OrderedDict[int, cl.Event]()  # our own, by id: the queue orders them already
        self.ended = OrderedDict[int, cl.Event]()  # others, so as not to ask the driver each time
        self.scratch: weakref.WeakValueDictionary[object, Storage] = weakref.WeakValueDictionary()
        self.spares: weakref.WeakValueDictionary[str, Spares] = weakref.WeakValueDictionary()

    def remember(self, event: cl.Event) -> None:
        self.recent[id(event)] = event
        if len(self.recent) > _REMEMBERED_EVENTS:
            self.recent.popitem(last=False)

    def is_settled(self, event: cl.Event) -> bool:
        """Whether it is one of our own, or has ended."""
        if id(event) in self.recent or id(event) in self.ended:
            return True
        if event.get_info(_STATUS) != cl.command_execution_status.COMPLETE:
            return False
        if type(event) is cl.NannyEvent:
            event.wait()  # so that it lets go of its host array
        self.ended[id(event)] = event
        if len(self.ended) > _REMEMBERED_ENDED:
            self.ended.popitem(last=False)
        return True


_shared: weakref.WeakKeyDictionary[Queue, _Shared] = weakref.WeakKeyDictionary()


def spares_of(queue: Queue, traits: str) -> Spares:
    return _shared.setdefault(queue, _Shared()).spares.setdefault(traits, Spares())


def may_merge(optimize: bool | None) -> bool:
    return optimize is not False


def recorder_for(queue: Queue) -> Recorder:
    return Recorder((queue,), Budget(None, None, 32, None), mutable=False)


class Segment:
    """A row is the bytes of all its slots, one after another."""

    def __init__(
        self,
        recorder: Recorder,
        slots: list[Slot[Any]],
        temporaries: list[Slot[Any]],
        optimize: bool | None,
        *,
        is_hot: bool = False,
    ) -> None:
        self.recorder, self.queue = recorder, recorder.queues[0]
        self.has_event = True  # whether anyone gets it: it costs as much as a launch
        self.runner: Runner | None = None  # made at the first replay, if there is one
        self._shared = _shared.setdefault(self.queue, _Shared())
        self._route = Route(recorder.queues)
        # A loop waits for a device that is held up, since no thread could take its feed over.
        self._patient_route = Route(recorder.queues, is_private=True)
        self._player = Player(Ledger(), [], simultaneous_use=False)
        self._row = ctypes.create_string_buffer(sum(len(slot.cell) for slot in slots))
        offset = 0
        for slot in slots:
            slot.move_to(self._row, offset)
            offset += len(slot.cell)
        self.slots, self.temporaries = slots, temporaries
        self._optimize = optimize
        self._merge_at: float = float("inf")  # an execution count
        if may_merge(optimize):
            wait = COMMANDS_WORTH_A_MERGE // len(recorder.graph.nodes)
            self._merge_at = 0 if optimize or is_hot else wait
        self._prepare_at: float = 0
        self._executions = 0
        self._is_busy = False
        self._bare: Bare | None = None  # once nothing is left to merge or check

    def submit(self, row: bytes, *awaited: Events) -> cl.Event:
        recent, ended = self._shared.recent, self._shared.ended
        for events in awaited:
            for event in events:
                if id(event) not in recent and id(event) not in ended:
                    if self._foreign(events):
                        return self._run(self._route, self._gates(awaited), 1, row)
                    break
        with self.queue.lock:
            if self._bare is None or self._executions >= self._prepare_at or self._is_busy:
                return self._run(self._route, [], 1, row)
            unwanted = NO_FIRST_EVENT if self.has_event else _NO_EVENTS
            try:
                self._is_busy, self._row.raw = True, row
                _, done = self._bare(self._route, b"", unwanted)
            finally:
                self._is_busy = False
            self._executions += 1
            if self.has_event:
                self._shared.remember(done)
        return done

    def is_gated(self, awaited: Iterable[Events]) -> bool:
        return any(map(self._foreign, awaited))

    @property
    def executions(self) -> int:
        """That the driver has been given, even if Ctrl-C came just afterwards."""
        return self._player.executions

    @property
    def executions_to_merge(self) -> float:
        left = self._merge_at - self._executions
        return left if left > 0 else float("inf")

    def feed_of(self, rows: list[bytes], mask: bytes) -> Feed:
        """With a mask, each row ends with a flag, and the run stops once that is clear."""
        return Feed(b"".join(rows), len(rows[0]), self._row, mask, goes_on_if=True)

    def submit_many(
        self, feed: Feed, count: int, awaited: Iterable[Events]
    ) -> tuple[cl.Event, int]:
        """Also returns how many executions it took."""
        gates, row = self._gates(awaited), feed.kept[0][: len(self._row)]
        if feed.period == 1 and not feed.flag_size and not gates:  # one launch may do several
            return self._run(self._patient_route, gates, count, row), count
        done = self._run(self._patient_route, gates, count, row, feed)
        self._executions -= count - feed.executions
        return done, feed.executions

    def _run(
        self, route: Route, gates: Events, count: int, row: bytes, feed: Feed | None = None
    ) -> cl.Event:
        with self.queue.lock:
            if self._is_busy:
                raise Error(
                    Code.INVALID_OPERATION,
                    "a signal handler cannot call a jitted function while it interrupts a call of "
                    "that function. Set a flag in the handler, and act on it afterwards",
                )
            try:
                self._is_busy, self._bare = True, None
                if self._executions >= self._prepare_at:
                    self._prepare()
                runner = self.runner
                assert runner is not None
                self._row.raw = row
                self._executions += count
                done = runner.run(route, gates, count, self, None, feed).event
            finally:
                self._is_busy = False
            self._shared.remember(done)
            table = runner.merging.ready if runner.merging.ready_below > 1 else None
            if table is not None:
                self._bare = self._player.bare(table)
        if complaint := runner.merging.complaint:
            runner.merging.complaint = None
            warnings.warn(complaint, RuntimeWarning, stacklevel=5)
        return done

    def note(self, done: cl.Event, events: Events) -> None:
        """Add it to an array's events, in the place of those that it is known to follow."""
        if len(events) == 1 and id(events[0]) in self._shared.recent:
            events[0] = done
        else:
            events[:] = [*filterfalse(self._shared.is_settled, events), done]

    def _prepare(self) -> None:
        recorder, is_hot = self.recorder, self._executions >= self._merge_at
        take = partial(self._scratch, Counter[int](), [])
        for slot in self.temporaries:
            recorder.temporaries.note_dropped(slot, take)
        optimize = self._optimize if is_hot else False
        self.runner = Runner(recorder.settled_graph(), recorder.queues, self._player, optimize)
        if self._merge_at:  # it takes another compilation, and saves a launch at each step
            self.runner.merging.feeds_from = COMMANDS_WORTH_A_MERGE
        self.temporaries, self._prepare_at = [], float("inf") if is_hot else self._merge_at

    def _scratch(self, taken: Counter[int], kept: list[Storage], size: int) -> cl.Buffer:
        device, key = self.queue.device, (size, taken[size])
        if (block := self._shared.scratch.get(key)) is None:
            block = hold(cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size), device)
        self._shared.scratch[key] = block
        taken[size] += 1
        kept.append(block)
        return block.hold.owner

    def _gates(self, awaited: Iterable[Events]) -> Events:
        gates = [gate for events in awaited for gate in self._foreign(events)]
        return gates and gates_of(gates, self._route)

    def _foreign(self, events: Events) -> Events:
        """Those that the queue does not order."""
        pending = filterfalse(self._shared.is_settled, events)
        return [each for each in pending if each.command_queue != self.queue.cl]
