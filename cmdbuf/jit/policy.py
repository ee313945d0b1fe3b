"""Whether tracing and replaying pay, by the budget and by trials against plain calls."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Collection
from typing import Any

import pyopencl as cl

from cmdbuf.jit.budget import Budget
from cmdbuf.jit.timing import Timing
from cmdbuf.opencl import background, user_events
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay.player import QueueSet

_FEW_MISSES = 3  # calls in a row that no trace serves
_COLD_STEPS = 7  # a loop's first plain ones are slow, and would overstate what batches save

_FIRST_TRIAL = 256  # calls, unless they are so slow that they take
_FIRST_TRIAL_SECONDS = 0.5
_PAUSE = 16  # calls, after something has disturbed a trial
_BLOCK_SECONDS, _LONGEST_BLOCK = 0.002, 50  # of the calls that are timed together
_FEWEST_ROUNDS, _MOST_ROUNDS, _CLEAR_GAIN = 2, 7, 1.5
_LEAST_SPEEDUP = 0.97  # below which a function steps aside
_LEAST_BEFORE_A_MERGE = 0.5
_SHORTEST_REST, _LONGEST_REST = 30, 240  # from one trial to the next, in the times that it took
WAIT_FOR_BACKLOG = 0.03  # seconds in each call, at first
# A wait for the backlog loses little, so one at the end of a block counts as a third of them all.
_MOST_TIMEOUTS = 60


class _Trial:
    """Times blocks of replays and of plain calls in turn, each from an idle device to the next."""

    def __init__(self) -> None:
        self.replays = True  # in this block
        self.seconds: dict[bool, list[float]] = {True: [], False: []}  # for a call, in each block
        self.spent = 0.0
        self.patience, self.timeouts = WAIT_FOR_BACKLOG, 0  # of the waits for the device
        self.restart_block()

    def restart_block(self) -> None:
        self.calls, self._elapsed = 0, 0.0

    @property
    def is_last_of_block(self) -> bool:
        earlier = self.seconds[self.replays]
        return not earlier or self.calls + 1 >= min(_BLOCK_SECONDS / earlier[-1], _LONGEST_BLOCK)

    def note_call(self, seconds: float, *, is_last: bool) -> None:
        self.calls, self._elapsed = self.calls + 1, self._elapsed + seconds
        self.spent += seconds
        if is_last:
            self.seconds[self.replays].append(self._elapsed / self.calls)
            self.replays = not self.replays
            self.restart_block()

    def speedup(self) -> float | None:
        """Return the result, once there is one. The first round only warms up."""
        pairs = zip(self.seconds[False][1:], self.seconds[True][1:], strict=False)
        ratios = [plain / replayed for plain, replayed in pairs]
        is_long = self.spent > _FIRST_TRIAL_SECONDS
        is_clear = len(ratios) >= (1 if is_long else _FEWEST_ROUNDS) and (
            min(ratios) > _CLEAR_GAIN or max(ratios) < 1 / _CLEAR_GAIN
        )
        return statistics.median(ratios) if is_clear or len(ratios) >= _MOST_ROUNDS else None


class Policy:
    """Decides whether each call of one function is replayed or is plain.

    A call takes one off `countdown`. If any is left it goes by `is_aside`, and else by `call`.
    """

    def __init__(self, *, is_strict: bool = False) -> None:
        """If it `is_strict`, every call is traced or replayed, whatever that costs."""
        self.is_strict = is_strict
        self.speedup: float | None = None
        self.timing = Timing(compares=not is_strict)
        self.is_aside = False  # whether plain calls have proved faster
        self.countdown = self._granted = sys.maxsize if is_strict else 1
        self._budget = Budget(is_endless=is_strict)
        self._calls = 0  # before the first trial
        self._plain_steps = 0  # that a loop has taken
        self._uncredited = 0  # calls that have yet to earn their share
        self._batched = 0, 0.0  # steps that have yet to, and their seconds
        self._seconds: dict[bool, float] = {}  # for a replay and for a plain call
        self._rest, self._put_off = _SHORTEST_REST, _FIRST_TRIAL
        self._trial: _Trial | None = None
        self._calls_to_earn = 0.0  # that are plain, unless a trace can be paid for sooner
        self._misses, self._replays = 0, 0  # in a row, and the function's replays before those
        self._is_timing = self._was_untypical = False

    @classmethod
    def always_plain(cls) -> "Policy":
        """Return the policy of a function that has fallen back."""
        policy = cls(is_strict=True)
        policy.is_aside = True
        return policy

    def for_loop(self) -> "Policy":
        """Return the policy for the step of one of the function's loops."""
        policy = Policy(is_strict=self.is_strict and not self.is_aside)
        if not self.is_aside:
            policy._budget = self._budget.shared()
        return policy

    def take_earnings(self, other: "Policy") -> None:
        """Take over the time that was earned by borrowed traces, which serve no longer."""
        other.allowance()
        self._budget.take_surplus(other._budget)

    def is_plain(self, *, has_trace: bool) -> bool:
        """Return whether the next call is sure to be plain. A loop then makes it by itself."""
        return (self.is_aside and self.countdown > 0) or not (has_trace or self.allowance())

    def needs_plain_steps(self) -> bool:
        """Return whether a loop's steps have to be plain, since the budget is spent.

        Batches can earn nothing until a plain step is timed. And after an abandoned trace, they
        would come to the same place and need the tracer again.
        """
        return self._is_earning() or (False not in self._seconds and not self._budget.allowance)

    @property
    def has_overrun(self) -> bool:
        """Whether its latest trace was abandoned, and no other has been begun."""
        return self._calls_to_earn == math.inf

    def _is_earning(self) -> bool:
        """Return whether the next call has to be plain, without even a look at the traces."""
        if self._calls_to_earn > 0 and self.allowance():
            self._calls_to_earn = 0
        return self._calls_to_earn > 0

    def note_plain(self, calls: int, seconds: float, to_come: int = 0) -> None:
        """Note the plain calls that a loop has made, and how many more steps it is sure to take."""
        if self.is_aside:
            self.countdown -= calls
        else:
            self._budget.earn(seconds)
        self._plain_steps += calls
        self._calls_to_earn -= calls
        if calls and self.speedup is None and self._plain_steps > _COLD_STEPS:
            self._seconds[False] = min(seconds / calls, self._seconds.get(False, math.inf))
            self._budget.advance(to_come * self._seconds[False])

    def note_batch(self, steps: int, seconds: float) -> None:
        """Note some steps that a loop has taken at once, which earn once a plain one is timed."""
        self._batched = self._batched[0] + steps, self._batched[1] + seconds

    def allowance(self) -> float:
        """Return the seconds that a trace or a merge may take now."""
        left = max(self.countdown, 0)
        self._uncredited, self._granted = self._uncredited + self._granted - left, left
        if False in self._seconds and self._uncredited > 0:
            plain, calls, self._uncredited = self._seconds[False], self._uncredited, 0
            saved = 0 if self.is_aside else max(plain - self._seconds.get(True, plain), 0)
            self._budget.earn(calls * plain, calls * saved)
        if False in self._seconds and self._batched[0]:
            (steps, seconds), self._batched = self._batched, (0, 0.0)
            plain = steps * self._seconds[False]
            self._budget.earn(plain, max(plain - seconds, 0))
        return self._budget.allowance

    @property
    def may_overdraw(self) -> bool:
        """Whether long loops have saved more than it has cost to reach them by the tracer."""
        return self._budget.may_overdraw

    @property
    def verdict(self) -> str:
        """Why calls are plain for now, or nothing if they are not."""
        if not self._budget.allowance:
            return (
                "The budget for tracing is spent, so calls with no trace are plain for now. If the "
                "whole run is long, strict=True traces them at once"
            )
        return "Calls are plain for now, since that is faster" * bool(
            self.is_aside and self.speedup
        )

    def charge(self, seconds: float) -> None:
        """Pay for tracing."""
        if not self._budget.allowance:
            self._budget.overdraw(seconds)
        self._budget.charge(seconds)
        self.timing.tracing += seconds

    def note_trace(self, seconds: float, *, has_overrun: bool) -> None:
        """Note how long a trace has taken. It has been charged for."""
        self._budget.expect(seconds * (2 if has_overrun else 1.25))
        self._uncredited -= 1
        self._was_untypical = True
        if has_overrun:  # a replay would come to the same place, and need the tracer to go on
            self._calls_to_earn = math.inf
            self._grant(0)

    def note_merge(self, seconds: float) -> None:
        """Pay for a merge, and have the replays measured again once it has been checked."""
        self._budget.charge(seconds)
        self._was_untypical = True
        self.timing.merging += seconds
        self.timing.samples.clear()
        if self.speedup or self._trial:
            self._trial = _Trial()
            self._grant(_PAUSE)

    def put_trial_off(self) -> None:
        """Let a call go by unmeasured, since its loops take far longer than the rest of it."""
        self._trial = None
        self._grant(0)

    def call_untraced(self, plain: Callable[[], Any], replays: int) -> Any:
        """Make a call for which there is no trace, and no time to make one.

        Trying the guards takes time too. So while the count of `replays` stands still, ever more
        calls go without that.
        """
        self._uncredited -= 1
        self._misses, self._replays = self._misses + 1 if replays == self._replays else 0, replays
        if self._misses >= _FEW_MISSES and not self.is_aside:
            self._calls_to_earn = max(2 ** min(self._misses - _FEW_MISSES, 6), self._calls_to_earn)
            self._grant(0)
        return self._call_plain(plain)

    def _call_plain(self, plain: Callable[[], Any]) -> Any:
        start, self._was_untypical = time.perf_counter(), True
        try:
            return plain()
        finally:
            self._budget.earn(seconds := time.perf_counter() - start)
            if self.speedup is None:
                self._seconds[False] = min(seconds, self._seconds.get(False, seconds))

    def call(
        self, plain: Callable[[], Any], replay: Callable[[], Any], queues: Collection[Queue],
        *, expects_merge: bool,
    ) -> Any:  # fmt: skip
        """Make a call in one way or the other, and learn from it. It may use the `queues`."""
        if self._is_earning():
            self._calls_to_earn -= 1
            return self._call_plain(plain)
        usual = plain if self.is_aside else replay
        if self._is_timing:  # on another thread, or further out
            return usual()
        try:
            self._is_timing, self._was_untypical = True, False
            if self._trial is None and self.speedup is None:
                return self._look(replay)
            self._trial = trial = self._trial or _Trial()
            if _is_disturbed():
                trial.restart_block()
                self._grant(_PAUSE)
                return usual()
            if not trial.calls and not is_idle_within(queues, trial.patience):
                self._note_timeout(trial, 1)
                return usual()
            result = self._time(trial, replay if trial.replays else plain, queues)
            if not trial.calls and (speedup := trial.speedup()):
                self._conclude(trial, speedup, expects_merge)
            return result
        finally:
            self._is_timing = False

    def _grant(self, calls: int) -> None:
        """Let so many calls go by unseen."""
        self.allowance()
        self.countdown = self._granted = calls

    def _look(self, replay: Callable[[], Any]) -> Any:
        """Time one replay, to see whether enough time has passed for a first trial."""
        start, result = time.perf_counter(), replay()
        seconds = 0 if self._was_untypical else time.perf_counter() - start
        steady = min(seconds, self._seconds.get(True, 0))  # a first replay may compile
        if seconds:
            self._seconds[True] = seconds
        self._calls = 2 * self._calls or 1
        if self._calls >= _FIRST_TRIAL or steady * self._calls >= _FIRST_TRIAL_SECONDS:
            self._trial = _Trial()
        self._grant(0 if self._trial else self._calls)
        return result

    def _time(self, trial: _Trial, run: Callable[[], Any], queues: Collection[Queue]) -> Any:
        start, result = time.perf_counter(), run()
        if self._was_untypical or _is_disturbed():
            trial.restart_block()
            self._grant(_PAUSE)
            return result
        if (is_last := trial.is_last_of_block) and not is_idle_within(queues, trial.patience):
            trial.restart_block()
            self._note_timeout(trial, _MOST_TIMEOUTS // 3 + 1)
            return result
        trial.note_call(time.perf_counter() - start, is_last=is_last)
        return result

    def _note_timeout(self, trial: _Trial, weight: int) -> None:
        """Be more patient, or else put the trial off: a kernel may even be waiting for the host."""
        trial.patience, trial.timeouts = trial.patience * 1.03**weight, trial.timeouts + weight
        if trial.timeouts >= _MOST_TIMEOUTS:
            self._trial, self._put_off = _Trial(), 8 * self._put_off
            self._grant(self._put_off)

    def _conclude(self, trial: _Trial, speedup: float, expects_merge: bool) -> None:
        is_aside = speedup < (_LEAST_BEFORE_A_MERGE if expects_merge else _LEAST_SPEEDUP)
        is_settled = self.speedup and is_aside == self.is_aside and not expects_merge
        self._rest = min(2 * self._rest, _LONGEST_REST) if is_settled else _SHORTEST_REST
        self._seconds = {key: statistics.median(each[1:]) for key, each in trial.seconds.items()}
        self.timing.plain, self.timing.jitted = self._seconds[False], self._seconds[False] / speedup
        self.speedup, self.is_aside, self._trial = speedup, is_aside, None
        self._grant(int(self._rest * trial.spent / self._seconds[not is_aside]))


def _is_disturbed() -> bool:
    """Return whether a user event may hold up the device, or a merge the host."""
    return user_events.is_any_pending() or background.is_busy()


def is_idle_within(queues: Collection[Queue], seconds: float) -> bool:
    """Wait for the queues' backlog, but not for long: no single call should pay for all of it."""
    deadline = time.perf_counter() + seconds
    try:
        for queue in queues:
            mark = QueueSet((queue,)).mark(queue.cl)
            if queue.device.quirks.flush_blocks:  # such a driver runs nothing until it is asked
                mark.wait()
            if not ends_within(mark, deadline - time.perf_counter()):
                return False
    except cl.Error:
        return False
    return True


def ends_within(event: cl.Event, seconds: float) -> bool:
    """Wait for an event whose queue has been flushed, but only for so long."""
    deadline = time.perf_counter() + seconds
    while event.command_execution_status > 0:
        if time.perf_counter() > deadline:
            return False
        time.sleep(0.00001)
    return True
