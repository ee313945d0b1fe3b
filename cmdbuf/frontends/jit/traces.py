"""A function's traces: the tree that they form, and when to stop making them."""

import threading

import attrs

from cmdbuf.frontends.jit.constants import Habits
from cmdbuf.frontends.jit.stretch import Remark, Stretch
from cmdbuf.frontends.jit.tape import Tape

MAX_TRACES = 32  # that are kept, and that may be made before any has paid off
_REPLAYS_FOR_A_TRACE = 100  # about what one costs
_TRIALS = 3  # traces in which a package may settle down
_MAX_FAILURES = 4  # of traces in a row, with no replay in between


@attrs.define
class Stats:
    calls: int = 0
    replays: int = 0  # calls that ran none of the function's Python
    traces: int = 0


@attrs.frozen(eq=False)
class Trace:
    """One run of the tracer, from the start of a call or from a guard that failed within it."""

    number: int
    cause: Remark | None  # the guard
    stretches: list[Stretch]
    abandoned: Remark | None


class Traces:
    def __init__(self) -> None:
        self.root = Stretch(("args", "keywords"))
        self.habits = Habits()
        self.kept: tuple[Trace, ...] = ()
        self.fallback: Remark | None = None  # why the function is plain Python from now on
        self.has_cleanup = False  # whether one has met a `try` or a `with`
        self._entered: set[str] = set()  # installed packages
        self.unprofitable: set[str] = set()  # those of them that the latest trace lost by
        self._credit: float = MAX_TRACES
        self._replays = self._failures = 0
        self._lock = threading.RLock()

    def count(self, stats: Stats) -> int:
        """One that is about to be made. Returns its number."""
        with self._lock:
            stats.traces += 1
            replays, self._replays = max(stats.replays - self._replays, 0), stats.replays
            self._credit = min(self._credit + replays / _REPLAYS_FOR_A_TRACE, MAX_TRACES) - 1
            self._failures = 0 if replays else self._failures
            if replays >= _REPLAYS_FOR_A_TRACE:
                self.habits.forgive()
            return stats.traces

    def add(self, number: int, cause: Remark | None, tape: Tape, *, has_raised: bool) -> bool:
        """Returns whether it is the one that makes the function fall back."""
        with self._lock:
            self.has_cleanup |= tape.has_cleanup
            for stretch in tape.written:
                assert stretch.before is not None
                stretch.before.next = [stretch, *stretch.before.next]
            self.kept += (Trace(number, cause, tape.written, tape.abandoned),)
            if tape.voids_others:
                self.root, self.kept = Stretch(self.root.outputs), ()
            if len(self.kept) > MAX_TRACES:
                self._drop_oldest()
            self._failures += bool(tape.abandoned) and not has_raised
            if self.fallback:
                return False
            self._entered.update(losses := tape.visits.losses)
            self.unprofitable = set(+losses)
            is_stuck = tape.is_hopeless or self._failures >= _MAX_FAILURES
            if self._entered and (is_stuck or self._credit < 1):
                self._leave(self._entered)  # their code may be what cannot be traced
            elif is_stuck:
                self.fallback = tape.abandoned
            elif self._credit < 1:
                text, line = tape.abandoned or cause or Remark("a call that was new", tape.line)
                last = text if tape.abandoned or not cause else f"this no longer held: {text}"
                reason = f"it needs over {MAX_TRACES} traces. In the last, {last}"
                self.fallback = Remark(reason, line)
            if self.fallback:
                self.root = Stretch(self.root.outputs)
            return bool(self.fallback)

    def review(self, stats: Stats) -> None:
        """Not before the latest trace has been replayed: it may only have filled their caches."""
        with self._lock:
            if self.unprofitable and (stats.replays > self._replays or len(self.kept) > _TRIALS):
                self._leave(self.unprofitable)

    def _leave(self, packages: set[str]) -> None:
        """Start again, and hand their calls over."""
        self.root = Stretch(self.root.outputs)
        self.habits = Habits(self.habits.left_packages | packages)
        self.kept, self._credit, self._failures = (), MAX_TRACES, 0
        self._entered, self.unprofitable = set(), set()
        self.has_cleanup = False

    def _drop_oldest(self) -> None:
        oldest, self.kept = self.kept[0], self.kept[1:]
        for first in oldest.stretches[:1]:
            assert first.before is not None
            first.before.next = [each for each in first.before.next if each is not first]
