"""Where a jitted function's time goes, from a sample of its replays."""

import statistics
from collections import defaultdict, deque
from enum import Enum
from threading import get_ident
from time import perf_counter
from typing import NamedTuple, Self

from cmdbuf.ir.sourceline import SourceLine

_SAMPLES, _TRIES = 64, 4
_SAMPLED_IN_FULL, _THEN_ONE_IN = 16, 7  # of the calls that the policy looks at
_SECONDS_BEFORE_PLAIN, _CALLS_BEFORE_PLAIN = 0.4, 1000
_OUTLIER = 50  # times the median: a compilation, or the machine's other work


class Part(Enum):
    """What time is spent on."""

    GUARDS = "guards"  # with the arithmetic on numbers, and allocation
    PYTHON = "Python"
    DRIVER = "driver"
    WAITING = "waiting"


class Cost(NamedTuple):
    """A part of the time, with what the program does to cause it, if there is one."""

    part: Part
    cause: str = ""  # the text of a residual call, or one of those below
    line: SourceLine | None = None


READ, UPLOAD, WAIT = "a read", "an upload", "a wait"
GUARDS, PYTHON, DRIVER, WAITING = map(Cost, Part)

# By thread. Generated code calls `lap` only while there is any.
stopwatches: dict[int, "Stopwatch"] = {}


def lap(cost: Cost, depth: int = 0) -> None:
    """Charge the time since the last lap. `depth` is 1 before a residual call, and -1 after it.

    What happens within such a call is charged to that call.
    """
    if watch := stopwatches.get(get_ident()):
        if not min(watch.depth, watch.depth + depth):
            before, watch.latest = watch.latest, perf_counter()
            watch.seconds[cost] += watch.latest - before
        watch.depth += depth


class Stopwatch:
    """Times the laps of a `with` block, which says how many `calls` it has replayed."""

    def __init__(self, timing: "Timing") -> None:
        self.calls = self.depth = 0
        self.seconds: defaultdict[Cost, float] = defaultdict(float)
        self._timing, self._overhead = timing, timing.tracing + timing.merging

    def __enter__(self) -> Self:
        self._outer, stopwatches[get_ident()] = stopwatches.get(get_ident()), self
        self.latest = perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        lap(PYTHON)
        timing, outer = self._timing, self._outer
        if outer:
            stopwatches[get_ident()] = outer
        else:
            stopwatches.pop(get_ident(), None)
        if self.calls and self._overhead == timing.tracing + timing.merging:
            timing.samples.append((self.calls, self.seconds))
            timing.sampled_seconds += sum(self.seconds.values())
            timing.sampled_calls += self.calls


class Timing:
    """The measurements of one function, or of one loop's step, in seconds."""

    def __init__(self, *, compares: bool) -> None:
        """If it `compares`, a long loop takes some plain steps, to time them."""
        self.tracing = self.merging = 0.0  # in all
        # For a call, until the device has done its work.
        self.plain: float | None = None
        self.jitted: float | None = None
        self.samples: deque[tuple[int, dict[Cost, float]]] = deque(maxlen=_SAMPLES)
        self.tries_left = _TRIES if compares else 0  # since the loop's end may cut a try short
        self.sampled_seconds, self.sampled_calls, self._offered = 0.0, 0, 0

    @property
    def is_comparison_due(self) -> bool:
        """Whether a loop has run for so long that timing some plain steps costs little."""
        is_long = (
            self.sampled_seconds >= _SECONDS_BEFORE_PLAIN
            and self.sampled_calls >= _CALLS_BEFORE_PLAIN
        )
        return is_long and self.plain is None and self.tries_left > 0

    def wants_sample(self) -> bool:
        """Return whether to sample a call. Most are not, since that would slow a trial's down."""
        self._offered += 1
        return len(self.samples) < _SAMPLED_IN_FULL or not self._offered % _THEN_ONE_IN

    def costs(self) -> dict[Cost, float]:
        """Return the mean time that a replay spends on each thing.

        They add up to `jitted` if that is known. What the host did not spend, the device did.
        """
        if not (samples := [(n, each, sum(each.values()) / n) for n, each in list(self.samples)]):
            return {}
        limit = _OUTLIER * statistics.median(seconds for _, _, seconds in samples)
        usual = [(calls, each) for calls, each, seconds in samples if seconds <= limit]
        calls, means = sum(n for n, _ in usual), defaultdict[Cost, float](float)
        for cost, seconds in (pair for _, each in usual for pair in each.items()):
            means[cost] += seconds / calls
        on_host = sum(means.values())
        means[WAITING] += max((self.jitted or 0) - on_host, 0)
        scale = min(self.jitted / on_host, 1) if self.jitted else 1
        return {cost: seconds * scale for cost, seconds in means.items()}
