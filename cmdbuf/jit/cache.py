"""The trace cache: the tree of a function's traces, and the policy for when to stop making them."""

import gc
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType
from typing import Any, Protocol

import attrs

from cmdbuf.errors import CaptureError
from cmdbuf.jit.ir import INPUTS, Opcode, leaves
from cmdbuf.jit.policy import Policy
from cmdbuf.jit.profile import ValueProfile
from cmdbuf.jit.runtime.fragment import Fragment, Reason
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.opencl import background
from cmdbuf.opencl.diversion import Diversion, Native
from cmdbuf.opencl.internals import program_builders
from cmdbuf.replay import pending

MAX_TRACES = 32  # that are kept, and that may be made before any has paid off
_REPLAYS_FOR_A_TRACE = 100  # about what one costs
REPLAYS_TO_JOIN = 8  # of a path with several reads, since that costs about as much as a trace
_TRIALS = 3  # traces in which a package may settle down
_LONG_LOOP = 0.01  # seconds
_MAX_FAILURES = 4  # of traces in a row, with no replay in between


@attrs.define
class Stats:
    calls: int = 0
    replays: int = 0  # calls that needed no tracing and were not plain
    traces: int = 0
    speedup: float | None = None  # the time of a plain call over that of a replay, once measured


@attrs.frozen(eq=False)
class Trace:
    """One run of the tracer, from the start of a call or from a guard that failed within it."""

    number: int
    cause: Reason | None  # the guard
    fragments: list[Fragment]
    aborted: Reason | None
    found: str  # the value that the guard found, as text, if the trace has come across it


class Loop(Protocol):
    """A loop of the function, with the traces of its step."""

    cache: "TraceCache"
    stats: Stats
    line: int
    seconds: float  # that its latest run took, less any tracing

    @property
    def policy(self) -> Policy: ...
    def __call__(self, step: Any, items: Any) -> Any: ...


class TraceCache:
    """Holds one function's traces, and decides when it falls back to plain Python."""

    def __init__(self) -> None:
        self.root = Fragment(INPUTS)
        self.profile = ValueProfile()
        self.kept: tuple[Trace, ...] = ()
        self.fallback: Reason | None = None  # why the function is plain Python from now on
        self.has_cleanup = False  # whether one has met a `try` or a `with`
        self.has_local_class = False  # whether one has a class that a function has defined
        self.loops: dict[CodeType, Loop] = {}  # those that its traces have outlined, by their steps
        self.joined: Any = None  # the joined call to try first, if there is one
        self.has_launched: bool | None = None  # whether any trace has, once there is one
        self._entered: set[str] = set()  # installed packages
        self.unprofitable: set[str] = set()  # those of them that the latest trace lost by
        self._credit: float = MAX_TRACES
        self._replays = self._failures = 0
        self._lock = threading.RLock()

    def count(self, stats: Stats) -> int:
        """Charge for a trace that is about to be made, and return its number."""
        with self._lock:
            stats.traces += 1
            replays, self._replays = max(stats.replays - self._replays, 0), stats.replays
            self._credit = min(self._credit + replays / _REPLAYS_FOR_A_TRACE, MAX_TRACES) - 1
            self._failures = 0 if replays else self._failures
            if replays >= _REPLAYS_FOR_A_TRACE:
                self.profile.decay()
            return stats.traces

    def add(
        self, number: int, cause: Reason | None, recorder: TraceRecorder, *, has_raised: bool
    ) -> bool:
        """Keep a trace, and return whether it is the one that makes the function fall back."""
        with self._lock:
            self.has_cleanup |= recorder.has_cleanup
            if recorder.device_calls or not recorder.has_overrun:
                self.has_launched = bool(self.has_launched or recorder.device_calls)
            self.has_local_class |= recorder.has_local_class
            if recorder.profile.programs:
                _all.add(self)
                with suppress(CaptureError):  # another tool has patched them
                    _builds.hold(TraceCache)
            for fragment in recorder.fragments:
                assert fragment.before is not None
                fragment.before.next = [fragment, *fragment.before.next]
                if fragment.is_last and _reads_up_to(fragment) > 1:
                    fragment.replays_to_join = REPLAYS_TO_JOIN
            trace = Trace(number, cause, recorder.fragments, recorder.aborted, recorder.found_value)
            self.kept += (trace,)
            if recorder.voids_others:
                self._drop_all()
                self.kept = ()
            if len(self.kept) > MAX_TRACES:
                self._drop_oldest()
            self._failures += bool(recorder.aborted) and not (has_raised or recorder.has_overrun)
            self._credit += recorder.has_overrun
            if self.fallback:
                return False
            self._entered.update(losses := recorder.inlining.losses)
            self.unprofitable = set(+losses)
            is_stuck = recorder.is_permanent or self._failures >= _MAX_FAILURES
            if self._entered and (is_stuck or self._credit < 1):
                self.start_again(self._entered)  # their code may be what cannot be traced
            elif is_stuck:
                self.fallback = recorder.aborted
            elif self._credit < 1:
                text, line = (
                    recorder.aborted or cause or Reason("a call that was new", recorder.line)
                )
                last = text if recorder.aborted or not cause else f"this no longer held: {text}"
                reason = f"it needs over {MAX_TRACES} traces. In the last, {last}"
                self.fallback = Reason(reason, line)
            if self.fallback:
                self._drop_all()
            return bool(self.fallback)

    def review(self, stats: Stats) -> None:
        """Stop inlining the packages and helpers that did not pay, and outlining such loops.

        That waits for a replay of the latest trace, which may only have filled their caches.
        """
        with self._lock:
            if self.unprofitable and (stats.replays > self._replays or len(self.kept) > _TRIALS):
                self.start_again(self.unprofitable)

    def drop_if_patched(self) -> None:
        """Start again if PyOpenCL has changed. The next trace finds out whether it can go on."""
        if self.profile.patch_check.has_changed():
            self.start_again()

    def fall_back(self, reason: Reason) -> None:
        with self._lock:
            self.fallback = reason
            self._drop_all()

    def start_again(self, unprofitable: Iterable[str] = ()) -> None:
        """Drop every trace, and all that they have seen."""
        with self._lock:
            self._drop_all()
            self.profile = ValueProfile(self.profile.unprofitable.union(unprofitable))
            self.kept, self._credit, self._failures = (), MAX_TRACES, 0
            self._entered, self.unprofitable = set(), set()
            self.has_cleanup = False

    @property
    def has_whole_call(self) -> bool:
        """Whether any call can be replayed to its end."""
        return not self.fallback and any(not each.aborted for each in self.kept)

    @property
    def launches_nothing(self) -> bool:
        """Whether a loop's step is better left to Python, since it has no device work to replay."""
        return self.has_launched is False or (bool(self.fallback) and not self.has_long_loop)

    @property
    def has_long_loop(self) -> bool:
        """Whether a loop that gains has taken far longer than the tracer needs to get there."""
        loops = list(self.loops.values())
        return any(e.seconds > _LONG_LOOP and not e.cache.launches_nothing for e in loops)

    def forget_loop_times(self) -> None:
        """Have the loops count as short until they run again. The next call may not reach them."""
        for loop in list(self.loops.values()):
            loop.seconds = 0

    def latest_segments(self) -> list[Segment]:
        """Return those that ran last. Others may have a queue that is held up or closed."""
        if self.joined:
            return [self.joined.segment]
        return [each for fragment in self.latest_path() for each in fragment.segments]

    def latest_path(self) -> list[Fragment]:
        """Return the fragments that ran last, in order."""
        path = [self.root]
        while following := path[-1].next:
            path.append(following[0])
        return path[1:]

    def free_scratch(self) -> None:
        """Free the memory that the traces keep. A replay allocates it again."""
        for loop in list(self.loops.values()):
            loop.cache.free_scratch()
        for fragment in (each for trace in self.kept for each in trace.fragments):
            for segment in *fragment.segments, getattr(fragment.batch, "segment", None):
                if segment:
                    segment.free_scratch()
            for op in fragment.block.find(Opcode.ALLOCATE):
                if free_list := leaves(op.expr)[0].value.free_list:
                    free_list.evict()

    def _drop_all(self) -> None:
        root, self.root, self.joined = self.root, Fragment(self.root.outputs), None
        _unlink(root)

    def _drop_oldest(self) -> None:
        oldest, self.kept, self.joined = self.kept[0], self.kept[1:], None
        for first in oldest.fragments[:1]:
            assert first.before is not None
            first.before.next = [each for each in first.before.next if each is not first]
            _unlink(first)

    def __del__(self) -> None:
        _unlink(self.root)


def _reads_up_to(last: Fragment) -> int:
    """Return how many fragments on the way to one, itself included, have a read or an upload."""
    count, fragment = 0, last
    while fragment.before:
        count, fragment = count + bool(fragment.block.find(Opcode.TRANSFER)), fragment.before
    return count


def _unlink(fragment: Fragment) -> None:
    """Break the cycles of a tree of fragments, so that its memory is freed at once."""
    waiting = [fragment]
    while waiting:
        fragment = waiting.pop()
        waiting += fragment.next
        fragment.next, fragment.batch = [], None


_all = weakref.WeakSet[TraceCache]()


def _releasing_kernels(build: Native) -> Native:
    """Wrap a program's build, which drivers refuse while any of its kernels lives."""

    def handler(program: Any, *args: Any, **keywords: Any) -> Any:
        if holders := [each for each in list(_all) if program.int_ptr in each.profile.programs]:
            background.wait_for_all()
            for each in holders:
                each.start_again()
            pending.sweep()
            gc.collect()
        return build(program, *args, **keywords)

    return handler


_builds = Diversion(lambda: ((each, _releasing_kernels) for each in program_builders()))
