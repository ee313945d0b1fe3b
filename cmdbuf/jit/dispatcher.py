"""The dispatcher makes each call of a jitted function: by a replay, by a new trace, or plain."""

import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import (
    Any,
    NamedTuple,
)

from cmdbuf import buffer
from cmdbuf.errors import CaptureError, Code, Error
from cmdbuf.jit import sharing
from cmdbuf.jit.cache import Stats, TraceCache
from cmdbuf.jit.patches import bind_real_builtins
from cmdbuf.jit.policy import Policy
from cmdbuf.jit.runtime.callers import READS_LOCALS, Variables
from cmdbuf.jit.runtime.fragment import Fragment, Reason, outputs_left, running
from cmdbuf.jit.runtime.signals import DeferredSignals
from cmdbuf.jit.runtime.tracebacks import own_depth
from cmdbuf.jit.sharing import Traces
from cmdbuf.jit.trace.device import DeviceWork
from cmdbuf.jit.trace.recorder import BackEdge, TraceRecorder
from cmdbuf.jit.trace.resume import Diverged
from cmdbuf.jit.trace.values import concrete
from cmdbuf.kernels import require_compiler
from cmdbuf.opencl.internals import unrecognised
from cmdbuf.validation import flag

try:
    from cmdbuf.jit.interpret.tracer import LocalsFound, Tracer, has_stack_to_trace
except Exception as error:  # its models name what another PyOpenCL may have changed
    TRACER_FAULT: str | None = unrecognised(f"the internals ({error!r})").what
else:
    TRACER_FAULT = None
    bind_real_builtins("cmdbuf")

_MOST_SEARCHES = 8  # after which a function goes by its own traces alone
_DIVERGED = "cmdbuf could not trace it again from the middle of a call"


class Options(NamedTuple):
    """The options of a jitted function or a loop, checked."""

    optimize: bool | None
    strict: bool

    @classmethod
    def of(cls, optimize: Any, strict: Any) -> "Options":
        if optimize is not None and (optimize := flag(optimize, "optimize")):
            require_compiler("optimize=True")
        return cls(optimize, flag(strict, "strict"))

    def or_else(self, other: "Options") -> "Options":
        optimize = other.optimize if self.optimize is None else self.optimize
        return Options(optimize, self.strict or other.strict)


class Dispatcher:
    """Holds one function's traces, its policy and its counts."""

    def __init__(
        self, function: Callable[..., Any], options: Options, key: Hashable, name: str, module: str
    ) -> None:
        """Functions with the same `key` may share traces."""
        self.function, self.options, self.name = function, options, name
        self.stats = Stats()
        self._own = Traces(TraceCache(), Policy(is_strict=options.strict))
        self.cache, self.policy = self._own  # or another function's, while those serve
        self._key, self._package = key, module.partition(".")[0]
        self._searches = 0  # for a trace among those of other functions
        self._tracing: set[int] = set()  # threads
        self._inherit_policy()

    def call_by_policy(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make a call that the policy has asked to see."""
        if self._is_plain_now():
            return self.call(args, keywords)
        policy, segments = self.policy, self.cache.latest_segments()
        result = policy.call(
            partial(self.function, *args, **keywords),
            partial(self.call, args, keywords),
            {each.queue for each in segments},
            expects_merge=any(each.expects_merge for each in segments),
        )
        self.stats.speedup = policy.speedup
        return result

    def _is_plain_now(self) -> bool:
        # A capture has to see each enqueue, and traces within traces would run out of stack.
        return (
            bool(self.cache.fallback or buffer.interceptors)
            or threading.get_ident() in self._tracing
        )

    def call(
        self,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        untried: list[Traces] | None = None,
    ) -> Any:
        """Make a call by the traces, or else by those of the `untried` caches."""
        cache = self.cache
        if cache.unprofitable:
            cache.review(self.stats)
        if (cache.fallback or buffer.interceptors or self._tracing) and self._is_plain_now():
            if cache.fallback and cache is not self._own.cache:
                self._turn_to(self._own)
                return self.call(args, keywords)
            if cache.fallback and self.options.strict:
                raise self._refusal("Nothing of this call has run")
            if cache.fallback:
                self.policy = Policy.always_plain()
            return self.function(*args, **keywords)
        cache.drop_if_patched()
        if cache.has_cleanup:
            with DeferredSignals() as signals:
                return self._replay(
                    cache, cache.root, [args, keywords, self.function], signals, untried
                )
        return self._replay(cache, cache.root, [args, keywords, self.function], None, untried)

    def _other_traces(self, tried: TraceCache) -> list[Traces]:
        """Return where else a call's trace may be, from the last to try, which is our own."""
        self._searches += 1
        if self._searches == 1:
            self._own.cache.profile.learn(sharing.latest_data(self._key))
            self._inherit_policy()
        found = sharing.offered(self._key) if self._searches <= _MOST_SEARCHES else []
        others = [each for each in found if each.cache not in (tried, self._own.cache)]
        return [self._own, *others] if others or tried is not self._own.cache else []

    def _inherit_policy(self) -> None:
        """Go on with the budget and the trials of a function that is jitted anew for each call."""
        if policy := sharing.policy_left(self._key):
            self._own = self._own._replace(policy=policy)
        self._turn_to(self._own)

    def _turn_to(self, traces: Traces) -> None:
        self.cache, self.policy = traces
        self.stats.speedup = self.policy.speedup

    def _offer(self) -> None:
        sharing.offer(self._key, Traces(self.cache, self.policy), self, self.stats)

    def _replay(
        self,
        cache: TraceCache,
        fragment: Fragment,
        outputs: list[Any],
        signals: DeferredSignals | None,
        untried: list[Traces] | None = None,
        is_whole: bool = True,
    ) -> Any:
        """Run the fragments after this one, and trace the rest of the call if none fits."""
        cause = due = None
        try:
            while choices := fragment.next:
                following = choices[0]
                if type(result := following.run(outputs)) is int:
                    following, result = _try_others(fragment, following, outputs, result)
                    if type(result) is int:
                        cause = following.why(result)
                        break
                if following.is_last:
                    self.stats.replays += is_whole
                    return result[0]
                fragment, outputs = following.goes_back_to or following, result
                if signals and following.goes_back_to:
                    signals.deliver()
        except BaseException as error:  # from the driver or a signal handler
            if not cache.has_cleanup or not fragment.before:
                raise
            outputs, due = outputs or outputs_left(fragment, error), error
        if fragment.before is None:
            args, keywords, _ = outputs
            if TRACER_FAULT or not has_stack_to_trace():
                return self._call_untraced(args, keywords)
            if untried := self._other_traces(cache) if untried is None else untried:
                self._turn_to(untried.pop())
                if self.cache.kept:
                    self._offer()
                return self.call(args, keywords, untried)
            if not self.policy.allowance():
                return self.policy.call_untraced(partial(self.function, *args, **keywords))
            del args, keywords
        if is_borrowed := cache is not self._own.cache:
            self._turn_to(self._own)
        allowance = self.policy.allowance()
        recorder = TraceRecorder(cache.profile, fragment, outputs, due, allowance)
        if is_borrowed:  # what this call meets must not count against their owner
            recorder.clock.allowance, cache, self._searches = 0, TraceCache(), _MOST_SEARCHES
        with nullcontext(signals) if signals else DeferredSignals() as signals:
            return self._trace(cache, recorder, cause, signals)

    def _call_untraced(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if TRACER_FAULT:
            self._fall_back(TRACER_FAULT)
            if self.options.strict:
                raise self._refusal("Nothing of this call has run")
        return self.function(*args, **keywords)

    def _fall_back(self, reason: str) -> None:
        self._turn_to(self._own)
        self.cache.fall_back(Reason(reason, None))
        if not self.options.strict:
            self._warn()

    def _trace(
        self, cache: TraceCache, recorder: TraceRecorder, cause: Reason | None,
        signals: DeferredSignals,
    ) -> Any:  # fmt: skip
        """Run the rest of the call through the tracer."""
        thread, closed_loop, number = threading.get_ident(), None, cache.count(self.stats)
        after = recorder.fragment.before
        assert after is not None
        tracer = Tracer(
            DeviceWork(recorder, self.options.optimize, self.policy),
            self._package,
            signals,
            _locals_in_replay,
        )
        self._tracing.add(thread)
        try:
            result = concrete(tracer.run(self.function))
        except BackEdge as going:
            closed_loop = going.args
        except Diverged as error:
            self._fall_back(_DIVERGED)
            raise Error(
                Code.INVALID_OPERATION,
                f"{self.name} has stopped after {after.call or 'its first launches'}, since "
                f"{_DIVERGED}. Later calls run as plain Python. Please report this as a bug",
            ) from error
        except BaseException as error:
            recorder.abort_for(error)
            tracer.finish_stores()
            if cache.add(number, cause, recorder, has_raised=True) and not self.options.strict:
                self._warn()
            self._offer()
            raise
        finally:
            self._tracing.discard(thread)
            tracer.stack.errors.clear()
            recorder.watch.release_all()
            self.policy.note_trace(
                recorder.clock.lost, has_overrun=recorder.has_overrun and cache is self.cache
            )
        falls_back = cache.add(number, cause, recorder, has_raised=False)
        self._offer()
        if falls_back and not self.options.strict:
            self._warn()
        if closed_loop:
            result = self._replay(cache, closed_loop[0], closed_loop[1], signals, is_whole=False)
        if falls_back and self.options.strict:
            raise self._refusal("This call has run to its end")
        return result

    def _warn(self) -> None:
        message = f"{self.name} runs as plain Python: {self.cache.fallback}"
        warnings.warn(message, RuntimeWarning, stacklevel=own_depth() + 1)

    def _refusal(self, state: str) -> Error:
        return CaptureError(
            Code.INVALID_OPERATION,
            f"{self.name} cannot be traced: {self.cache.fallback}. {state}. "
            "Change that, or leave out strict=True to run it as plain Python",
        )


def _locals_in_replay() -> Variables:
    """Return a function's variables, for a callee that had not read them when it was traced.

    A replay does not have them by name, so the tracer is led to that call by the resume log.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    replays = (
        each.f_locals["self"] for each in frames if each.f_code is Dispatcher._replay.__code__
    )
    if (owner := next(replays, None)) is None or (place := running()) is None:
        return {}
    recorder = TraceRecorder(owner.cache.profile, *place, None, owner.policy.allowance())
    tracer = Tracer(DeviceWork(recorder), owner._package, DeferredSignals())
    tracer.stops_for_locals = True
    try:
        tracer.run(owner.function)
    except LocalsFound as stop:
        owner._fall_back(READS_LOCALS)
        return stop.args[0]
    finally:
        tracer.stack.errors.clear()
    raise AssertionError("the tracer has passed the call")


def _try_others(before: Fragment, tried: Fragment, outputs: Any, miss: int) -> tuple[Fragment, Any]:
    """Return the fragment whose guards pass and its result, or the nearest and its failure.

    Branches often come round in a cycle, so the first to try is the one that came next last time.
    """
    nearest, others = tried, [each for each in before.next if each is not tried]
    if (expected := tried.successor()) in others:
        others.remove(expected)
        others.insert(0, expected)
    for each in others:
        if type(result := each.run(outputs)) is not int:
            before.next = [each, *[other for other in before.next if other is not each]]
            if each is not expected:
                tried.successor = weakref.ref(each)
            return each, result
        if result > miss:
            nearest, miss = each, result
    return nearest, miss
