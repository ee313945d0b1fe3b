"""Taking the steps of one loop: in batches where it can, and else one by one."""

import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from typing import Any, Protocol

import numpy as np
import pyopencl as cl

from cmdbuf import buffer
from cmdbuf.jit.cache import Stats, TraceCache
from cmdbuf.jit.codegen.batch import BatchCode, Plan
from cmdbuf.jit.data import NUMBERS
from cmdbuf.jit.debugging import is_watched
from cmdbuf.jit.loops.batches import Batch, batch_of, revise
from cmdbuf.jit.loops.lookahead import Lookahead
from cmdbuf.jit.loops.pacing import Pacer
from cmdbuf.jit.passes.scalars import reports_underflow
from cmdbuf.jit.policy import Policy, is_idle_within
from cmdbuf.jit.runtime.allocation import Allocation, allocate
from cmdbuf.jit.runtime.fragment import Fragment, first_read
from cmdbuf.jit.runtime.memory import Signature, signature_of
from cmdbuf.jit.runtime.ordering import Events
from cmdbuf.jit.runtime.signals import DeferredSignals
from cmdbuf.jit.timing import DRIVER, GUARDS, PYTHON, WAITING, Cost, Stopwatch, lap
from cmdbuf.opencl import background, user_events
from cmdbuf.replay.stream import Registers

_MAX_ROWS = 512  # the device has them to work on while the host makes the next
_MAX_STEPS = 2**15  # in one batch, each of which has a memo
_FIRST_SPECULATION = 64  # steps that are planned before the device has said whether they are taken
_WORTH_A_BATCH = 8  # steps
_MAX_CALLS = 64  # between two looks at the device, or two tries of a batch
_LONGEST_PLAIN_RUN = 1024  # steps
_SHORTEST_LAUNCH = 2e-6  # seconds. A quicker step has none
_PLAIN_ROUNDS, _PLAIN_SECONDS, _MOST_PLAIN_STEPS = 5, 0.004, 64  # to compare batches with
_LONGEST_BACKLOG = 0.1  # seconds

ENDED = False  # the outcome of a loop that has run out of items, or whose test is false
LEFT_TO_PYTHON = object()  # that of one which launches nothing, and has more steps to take


class Step(Protocol):
    """A dispatcher for a function of one item, which returns None if the loop is to go on."""

    function: Callable[..., Any]
    cache: TraceCache
    policy: Policy
    stats: Stats

    def dispatch(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any: ...
    def call_unmeasured(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any: ...
    def for_function(self, function: Callable[..., Any]) -> "Step": ...
    def resume(self, after: Fragment, outputs: list[Any], signals: DeferredSignals) -> Any: ...


class _Ring(dict[int, tuple[cl.MemoryObjectHolder, int]]):
    """The buffers that take turns at one allocation. No other code sees them between two steps."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self.maker: Any = None

    def __missing__(self, turn: int) -> tuple[cl.MemoryObjectHolder, int]:
        return self.setdefault(turn, allocate(self._allocation, self.maker))


class LoopDriver:
    """Takes one step for each item of an iterator, until a step has another outcome than None."""

    def __init__(
        self, step: Step, items: Iterator[Any], private: Collection[object], *, is_explicit: bool,
        length: int = 0,
    ) -> None:  # fmt: skip
        """No other code sees the `private` cells between two steps.

        The loop is sure to take `length` steps, unless one raises.

        A loop that `is_explicit` is a `scan` or a `while_loop`. It is never left to Python, and it
        waits for a device that is held up.
        """
        self._step, self._items, self._is_explicit = step, items, is_explicit
        self._length = length
        self._private, self._done = set(map(id, private)), 0  # steps
        self._signals, self._pacer = DeferredSignals(is_final=True), Pacer(may_block=is_explicit)
        self._usual: Callable[[], Batch | None] = lambda: None  # the last that took many steps
        self._rings: list[_Ring] = []  # of that, if nobody has seen them
        self._calls_to_batch, self._backoff, self._batch_began = 0, 1, 0.0
        self._calls, self._plain_run = 0, 1  # the first, since the last look at the device

    def run(self) -> Any:
        """Return the outcome of the last step, or ENDED, or LEFT_TO_PYTHON."""
        try:
            with self._signals:
                return self._take_all()
        finally:
            self._step.policy.allowance()  # which credits the function with what the loop has saved
            vars(self).clear()  # a traceback keeps this

    def _take_all(self) -> Any:
        step = self._step
        while True:
            if step.policy.timing.is_comparison_due and not background.is_busy():
                outcome = self._time_plain_steps()
            else:
                outcome = (
                    self._advance_sampled() if self._usual() or not self._done else self._advance()
                )
            if outcome is not None:
                return outcome
            self._signals.deliver()

    def _advance_sampled(self) -> Any:
        """Advance, and note where the time goes. Outside batches, the step's policy does that."""
        stats, timing = self._step.stats, self._step.policy.timing
        calls, replays = stats.calls, stats.replays
        with Stopwatch(timing) as watch:
            outcome = self._advance()
            if self._usual() and stats.calls - calls == stats.replays - replays:
                # A trial's steps are single ones, and say nothing of a batch's.
                watch.calls, timing.jitted = stats.calls - calls, None
        return outcome

    def _time_plain_steps(self) -> Any:
        """Take a few steps as plain Python, so that explain() can say what the loop gains."""
        timing, count, best, self._rings = self._step.policy.timing, 1, math.inf, []
        queues = {each.queue for each in self._step.cache.latest_segments()}
        timing.tries_left -= 1
        for _ in range(_PLAIN_ROUNDS):  # the first are slow, since that code has gone cold
            if user_events.is_any_pending() or not is_idle_within(queues, _LONGEST_BACKLOG):
                return None
            start, done = time.perf_counter(), self._done
            if (outcome := self._take_plain_steps(count)) is not None:
                return None if outcome is LEFT_TO_PYTHON else outcome
            is_idle_within(queues, _LONGEST_BACKLOG)
            best = min(best, (time.perf_counter() - start) / (self._done - done))
            count = int(min(max(_PLAIN_SECONDS / best, 1), _MOST_PLAIN_STEPS))
        timing.plain = best
        return None

    def _advance(self) -> Any:
        """Take at least one step, and return the outcome of the last."""
        step, cache = self._step, self._step.cache
        has_long_loop = cache.has_long_loop and step.policy.may_overdraw
        # A loop's very first step often sets things up, and a trace of that would serve no other.
        is_first = not (step.stats.calls or self._is_explicit or step.policy.is_strict)
        if is_first or (step.policy.needs_plain_steps() and not has_long_loop) or is_watched():
            self._rings = []
            return self._take_plain_steps()
        if not self._calls_to_batch:
            if not (batch := self._next_batch()):
                self._calls_to_batch = min(self._done // 4, _MAX_CALLS)
            elif taken := self._take_batch(batch):
                return taken[0]
        self._rings = []
        if cache.launches_nothing and not self._is_explicit:
            return LEFT_TO_PYTHON
        if not has_long_loop and step.policy.is_plain(has_trace=cache.has_whole_call):
            return self._take_plain_steps()
        return self._take_single_steps()

    def _take_single_steps(self) -> Any:
        step, pacer, due, taken = self._step, self._pacer, self._signals.due, 0
        wanted = max(min(self._calls_to_batch, pacer.stride - pacer.steps), 1)
        # Between batches, too few steps are left for a trial to matter.
        call = step.call_unmeasured if self._usual() else step.dispatch
        for item in islice(self._items, wanted):
            if not step.cache.kept:
                _expect_change(step.cache, step.function.__code__.co_varnames[0], item)
            if (outcome := call((item,), {})) is not None:
                return outcome
            taken += 1
            if due:
                break
        self._count(taken)
        return None if due or taken == wanted else ENDED

    def _take_plain_steps(self, count: int = 0) -> Any:
        step, function, taken, start = self._step, self._step.function, 0, time.perf_counter()
        most = max(step.policy.countdown, 1) if step.policy.is_aside else _LONGEST_PLAIN_RUN
        wanted = count or min(self._plain_run, most)
        for item in islice(self._items, wanted):
            if (outcome := function(item)) is not None:
                step.stats.calls += taken + 1
                return outcome
            taken += 1
        seconds = time.perf_counter() - start
        step.policy.note_plain(taken, seconds, self._length - self._done - taken)
        step.stats.calls += taken
        self._plain_run = min(2 * self._plain_run, _LONGEST_PLAIN_RUN) if seconds < 0.005 else 1
        self._count(taken)
        if taken < wanted:
            return ENDED
        is_quick = seconds < _SHORTEST_LAUNCH * taken and not self._is_explicit
        return LEFT_TO_PYTHON if is_quick else None

    def _count(self, steps: int, batch: Batch | None = None) -> None:
        """Note some steps, and look at the device if that is due."""
        pacer = self._pacer
        self._done, pacer.steps = self._done + steps, pacer.steps + steps
        self._calls += 1 if batch else steps
        self._calls_to_batch = max(self._calls_to_batch - steps, 0)
        if batch and batch.waits:  # so the host is not ahead
            pacer.in_use.clear()
            pacer.restart()
        elif pacer.steps < pacer.stride and self._calls < _MAX_CALLS:
            return
        elif self._is_explicit or pacer.in_use:  # single steps are no further ahead than Python's
            queues = [batch.segment] if batch else self._step.cache.latest_segments()
            lap(PYTHON)
            pacer.look({each.queue for each in queues})
            lap(WAITING)
        else:
            pacer.restart()
        self._calls = 0

    # Batches.

    def _next_batch(self) -> Batch | None:
        (cache := self._step.cache).drop_if_patched()
        if buffer.interceptors or not self._pacer.may_submit_many:
            return None
        usual = self._usual()
        is_valid = usual and (last := usual.fragments[-1]()) and last.batch is usual
        batch = usual if is_valid else batch_of(cache.latest_path(), self._step.policy)
        if batch is not usual:
            self._rings = []
        return None if batch and batch.reads and reports_underflow() else batch

    def _most_steps(self, batch: Batch) -> int:
        pacer = self._pacer
        first = _FIRST_SPECULATION if batch.reads and not batch.stride else 0
        most = max(pacer.stride - pacer.steps, batch.stride, first)
        most = min(most, _MAX_STEPS if batch.code.repeats else _MAX_ROWS)
        return max(int(min(most, batch.segment.executions_to_merge)), 1)

    def _take_batch(self, batch: Batch) -> tuple[Any] | None:
        """Take some steps at once, and return the last one's outcome, or None if there was none."""
        step, segment, ahead = self._step, batch.segment, Lookahead(self._items)
        if ahead.items is None:
            self._calls_to_batch = 1 if self._done < 2 else _MAX_CALLS  # a bar has yet to begin
            return None
        self._batch_began = time.perf_counter()
        if batch.waits:  # a read from before the loop may still change what the plan looks at
            segment.queue.cl.finish()
        wanted, plan, held = self._most_steps(batch), Plan(), {}
        rings = self._rings or list(map(_Ring, batch.allocations))

        def signature(memory: cl.MemoryObjectHolder) -> Signature:
            held[id(memory)] = memory  # a row has only its handle
            return signature_of(memory)

        items = islice(ahead.items, wanted)
        steps = batch.code.run(
            step.function, items, self._done, plan, rings, signature, segment.order.note
        )
        loud: Any = {kind: "raise" for kind, action in np.geterr().items() if action != "ignore"}
        with np.errstate(**loud):  # a step that is not taken must not warn, so it fails instead
            planned = next(steps)
        if not planned or not set(map(id, ahead.sequences)).isdisjoint(map(id, plan.changed_lists)):
            revise(batch, plan.ids, step.policy)
            self._note_miss(0)
            return None
        registers = Registers(batch.registers, plan.registers, batch.reads, planned)
        lap(GUARDS)
        done, taken = self._submit(batch, plan, planned, registers)
        lap(_cost_of_submitting(batch))
        if batch.waits:
            done.wait()
            lap(WAITING)
        for events in _distinct(plan.noted):
            segment.order.note(done, events)
        outputs = steps.send((taken, done, registers.columns(), registers.boundary))
        del steps
        self._usual, self._pacer.in_use = weakref.ref(batch), [*self._pacer.in_use, rings, held]
        self._rings = rings if self._private.issuperset(map(id, plan.keepers)) else []
        is_enough = plan.has_timed_out and planned >= _WORTH_A_BATCH
        self._note_batch(
            batch, taken, planned if is_enough else wanted, has_left=registers.has_left
        )
        deque(islice(self._items, taken + bool(registers.boundary)), maxlen=0)
        if not registers.boundary:
            return (None,) if taken or self._signals.due else None
        self._rings, after = [], batch.fragments[registers.boundary - 1]()
        assert after is not None
        self._done += 1
        step.stats.calls += 1
        return (step.resume(after, outputs, self._signals),)

    def _note_batch(self, batch: Batch, taken: int, wanted: int, *, has_left: bool) -> None:
        step, pacer = self._step, self._pacer
        step.stats.calls += taken
        step.stats.replays += taken
        batch.steps += taken
        self._count(taken, batch)
        step.policy.note_batch(taken, time.perf_counter() - self._batch_began)
        if taken < wanted and not self._signals.due:
            self._note_miss(taken)
        if has_left:  # the next loop is likely to be about as long
            batch.stride = min(2 * self._done, max(batch.stride, wanted))
        elif taken == wanted:
            is_measured = pacer.has_waited or batch.waits
            batch.stride = pacer.stride if is_measured else min(pacer.stride, 2 * wanted)

    def _note_miss(self, taken: int) -> None:
        """Have a step called singly after a batch that was cut short. Tiny ones back off."""
        if taken < _WORTH_A_BATCH:
            self._usual = lambda: None
        self._backoff = 1 if taken >= _WORTH_A_BATCH else min(2 * self._backoff, _MAX_CALLS)
        self._calls_to_batch = self._backoff

    def _submit(
        self, batch: Batch, plan: Plan, planned: int, registers: Registers
    ) -> tuple[cl.Event, int]:
        """Enqueue the planned steps. Return the last event, and how many were taken whole."""
        taken, segment, awaited = 0, batch.segment, _distinct(plan.awaited)
        for rows, count in _parts(plan.rows[:planned], batch.code, planned):
            stream = segment.stream_of(rows)
            if batch.reads:
                stream.attach(registers, taken)
            self._signals.hurry = partial(setattr, stream, "has_stopped", True)
            stream.has_stopped |= bool(self._signals.due)
            done, executions = segment.submit_many(stream, count, awaited)
            taken, registers.exit = taken + executions, stream.exit
            if stream.has_stopped:
                break
        return done, taken


def _cost_of_submitting(batch: Batch) -> Cost:
    """Return what a batch's submission counts as. With reads it waits, for each or for all."""
    if not batch.reads:
        return DRIVER
    is_one_launch = batch.segment.runner and batch.segment.runner.merging.has_streamed
    return WAITING if is_one_launch else first_read(each() for each in batch.fragments)


def _expect_change(cache: TraceCache, path: str, item: Any) -> None:
    """Spare a step the trace in which the numbers of its first item would be constants."""
    if type(item) in (*NUMBERS, tuple):
        cache.profile.expect_change(path)
    for at, each in enumerate(item[:8]) if type(item) is tuple and path.count("[") < 4 else ():
        _expect_change(cache, f"{path}[{at}]", each)


def _parts(rows: list[bytes], code: BatchCode, total: int) -> list[tuple[list[bytes], int]]:
    """Split rows into a lead-in and a cycle, each with how many steps it serves."""
    start, period = code.lead, code.period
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
