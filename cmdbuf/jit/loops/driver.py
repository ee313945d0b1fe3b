"""Running a loop's host work ahead of the device, so that many steps go in one submission."""

import time
import weakref
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf import buffer
from cmdbuf.jit.codegen.batch import Batch, compile_batch
from cmdbuf.jit.function import AnyJitted, cache_of
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.runtime.memory import Allocation, Signature, allocate, signature_of
from cmdbuf.jit.runtime.ordering import Events
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.runtime.signals import DeferredSignals
from cmdbuf.replay.player import QueueSet
from cmdbuf.replay.stream import mask_for

_SECONDS_AHEAD = 0.02  # about how long Ctrl-C has to wait for what has been submitted
_MAX_ROWS = 512  # the device has them to work on while the host makes the next
_MAX_GROWTH = 8  # of a stride over the last, whose time on the device is not yet known
_MAX_STEPS = 2**20  # in one submission, since the host may have to count them afterwards
_FIRST_SPECULATION = 64  # steps that are prepared before the device has said whether they are taken
_WORTH_A_BATCH = 8  # steps
_MAX_CALLS = 64  # between two looks at the device, or two tries of a batch

_batches: weakref.WeakKeyDictionary[Fragment, Batch | None] = weakref.WeakKeyDictionary()


class _Ring(dict[int, tuple[cl.MemoryObjectHolder, int]]):
    """The buffers that take turns at one allocation. No other code sees them between two steps."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self.maker: Any = None

    def __missing__(self, turn: int) -> tuple[cl.MemoryObjectHolder, int]:
        return self.setdefault(turn, allocate(self._allocation, self.maker))


class LoopDriver:
    """Takes the steps of one loop, in batches where it can, and keeps pace with the device."""

    def __init__(self, step: AnyJitted, done: int, signals: DeferredSignals, bar: Any) -> None:
        self.done = done  # steps
        self._step = step
        self._signals, self._bar = signals, bar
        self._rings: dict[Fragment, list[_Ring]] = {}  # of the last batch, if nobody has seen them
        self._calls_to_batch, self._backoff = 0, 1
        self._stride = 1  # how many steps to take between two looks at the device
        self._paced_at, self._paced_done, self._advances = time.monotonic(), done, 0
        self._marks: list[cl.Event] = []
        # NVIDIA's driver waits for the device when memory in use is freed. So that of the latest
        # batches is kept, until a mark after them has been waited for.
        self._in_use: list[object] = []
        self._marked: list[object] = []

    def advance(
        self, state: Any, others: tuple[Any, ...], end: int, flag_type: np.dtype[Any] | None = None
    ) -> list[Any]:
        """Take at least one step, and none after a `cond` has said no. Returns the last result."""
        args = state, self.done, *others
        result = None if self._calls_to_batch else self._batched(args, end - self.done, flag_type)
        if result is None:
            self._rings.clear()
            self._calls_to_batch = max(self._calls_to_batch - 1, 0)
            result = self._step(*args)
            self.done += 1
        self._advances += 1
        if self.done - self._paced_done >= self._stride or self._advances >= _MAX_CALLS:
            self._pace()
        if self._bar is not None:
            self._bar.update(self.done - self._bar.n)
        self._signals.deliver()
        return result

    def _pace(self) -> None:
        """Wait for the steps of the time before."""
        earlier, self._marks = self._marks, []
        queues = {each.queue for each in cache_of(self._step).latest_segments()}
        for queue in queues:
            self._marks.append(cl.enqueue_marker(queue.cl))
            queue.cl.flush()
        for mark in earlier:
            mark.wait()
        self._marked, self._in_use = self._in_use, []
        for queue in queues:
            QueueSet((queue,)).let_finish_wait(queue.handle)
        start, self._paced_at = self._paced_at, time.monotonic()
        steps, self._paced_done, self._advances = self.done - self._paced_done, self.done, 0
        growth = _SECONDS_AHEAD / max(self._paced_at - start, _SECONDS_AHEAD / _MAX_GROWTH)
        self._stride = max(int(steps * max(growth, 0.5)), 1)

    def _batched(
        self, args: tuple[Any, ...], left: int, flag_type: np.dtype[Any] | None
    ) -> list[Any] | None:
        """Take a batch of steps by the trace that ran last. Returns None if it can take none."""
        (cache := cache_of(self._step)).drop_if_patched()
        fragment = next(iter(cache.root.next), None)
        if buffer.interceptors or not fragment or not (batch := _batch_for(fragment)):
            return None
        (segment,) = fragment.segments
        wanted = int(min(left, self._most_steps(batch), segment.executions_to_merge))
        count = min(wanted, batch.lead + batch.period if batch.repeats else _MAX_ROWS)
        rings = self._rings.get(fragment) or list(map(_Ring, batch.allocations))
        self._rings = {} if batch.stores_buffers else {fragment: rings}
        rows, awaited, noted, held = list[bytes](), list[Events](), list[Events](), {}

        def signature(memory: cl.MemoryObjectHolder) -> Signature:
            held[id(memory)] = memory  # a row has only its handle
            return signature_of(memory)

        is_flag = partial(_is_flag, segment.queue.cl, flag_type)
        steps = batch.run(
            args,
            self.done,
            count,
            rows,
            awaited,
            noted,
            rings,
            signature,
            is_flag,
            segment.order.note,
        )
        loud: Any = {kind: "raise" for kind, action in np.geterr().items() if action != "ignore"}
        with np.errstate(**loud):  # a step that is not taken must not warn, so it fails instead
            next(steps)
        if len(rows) < count:
            self._note_miss(len(rows))
        if not rows:
            return None
        noted = _distinct(noted)
        for events in noted:
            events[:] = [each for each in events if each is not None]  # the event to come
        mask = mask_for(flag_type) if batch.has_flag and flag_type is not None else b""
        total = wanted if batch.repeats and len(rows) == count else len(rows)
        done, taken = self._submit(segment, _parts(rows, batch, total), _distinct(awaited), mask)
        if batch.waits:
            done.wait()
        self._in_use += rings, held
        for events in noted:
            segment.order.note(done, events)
        self.done += taken
        self._step.stats.calls += taken
        self._step.stats.replays += taken
        return steps.send((taken, done))

    def _most_steps(self, batch: Batch) -> int:
        if not batch.has_flag:
            return min(self._stride - (self.done - self._paced_done), _MAX_STEPS)
        # The host waits for each answer, so it is never ahead, and a signal ends the submission.
        if batch.repeats and self._bar is None:
            return _MAX_STEPS
        return min(max(self._stride, _FIRST_SPECULATION), _MAX_STEPS)

    def _note_miss(self, taken: int) -> None:
        """Have some steps called singly after a batch that was cut short.

        Two calls bring the usual trace to the front again. Batches that stay tiny back off further.
        """
        self._backoff = 2 if taken >= _WORTH_A_BATCH else min(2 * self._backoff, _MAX_CALLS)
        self._calls_to_batch = self._backoff

    def _submit(
        self, segment: Segment, parts: list[tuple[list[bytes], int]], awaited: list[Events],
        mask: bytes,
    ) -> tuple[cl.Event, int]:  # fmt: skip
        taken = 0
        for rows, count in parts:
            stream = segment.stream_of(rows, mask)
            self._signals.hurry = partial(setattr, stream, "has_stopped", True)
            stream.has_stopped |= bool(self._signals.due)
            done, executions = segment.submit_many(stream, count, awaited)
            taken += executions
            if stream.has_stopped:
                break
        return done, taken


def _batch_for(fragment: Fragment) -> Batch | None:
    """Return a step's batch once it has been replayed, as a first step's trace may never be."""
    has_run = any(each.runner for each in fragment.segments)
    if fragment not in _batches and fragment.is_last and has_run:
        _batches[fragment] = compile_batch(fragment.block)
    return _batches.get(fragment)


def _parts(rows: list[bytes], batch: Batch, total: int) -> list[tuple[list[bytes], int]]:
    """Split rows into a lead-in and a cycle, each with how many steps it serves."""
    start, period = batch.lead, batch.period
    if len(rows) < start + period or rows[start + period :] != rows[start:-period]:
        return [(rows, total)]
    while start and rows[start - 1] == rows[start - 1 + period]:
        start -= 1
    if total == len(rows) and start and total < _FIRST_SPECULATION:
        return [(rows, total)]
    cycle = rows[start : start + period], total - start
    return [(rows[:start], start), cycle] if start else [cycle]


def _distinct(lists: list[Events]) -> list[Events]:
    return list({id(each): each for each in lists}.values())


def _is_flag(queue: cl.CommandQueue, dtype: np.dtype[Any] | None, answer: Any) -> bool:
    """Return whether the C loop can read the answer of a `cond` from the device."""
    if not isinstance(answer, Array) or dtype is None or dtype.kind == "V":
        return False
    is_alike = answer.size == 1 and answer.dtype == dtype and answer.queue == queue
    return is_alike and isinstance(answer.base_data, cl.MemoryObjectHolder)
