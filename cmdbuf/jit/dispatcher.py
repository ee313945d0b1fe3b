"""The dispatcher makes each call of a jitted function: by a replay, by a new trace, or plain."""

import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

from cmdbuf import buffer
from cmdbuf.errors import CaptureError, Code, Error
from cmdbuf.jit import sharing
from cmdbuf.jit.cache import Stats, TraceCache
from cmdbuf.jit.debugging import is_disabled, is_watched
from cmdbuf.jit.ir import INPUTS
from cmdbuf.jit.loops.calls import note_replay, run_joined
from cmdbuf.jit.options import Options
from cmdbuf.jit.patches import bind_real_builtins
from cmdbuf.jit.policy import Policy
from cmdbuf.jit.runtime.callers import READS_LOCALS, Variables
from cmdbuf.jit.runtime.fragment import Fragment, Reason, outputs_left, running, try_others
from cmdbuf.jit.runtime.signals import DeferredSignals
from cmdbuf.jit.runtime.tracebacks import own_depth
from cmdbuf.jit.sharing import Traces
from cmdbuf.jit.timing import Stopwatch
from cmdbuf.jit.trace.device import DeviceWork
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.resume import Diverged
from cmdbuf.jit.trace.values import concrete
from cmdbuf.opencl.internals import unrecognised

try:
    from cmdbuf.jit.interpret.outlining import OutlinedLoop
    from cmdbuf.jit.interpret.tracer import LocalsFound, Tracer, has_stack_to_trace
    from cmdbuf.jit.loops.outlined import Loop
except Exception as error:  # its models name what another PyOpenCL may have changed
    TRACER_FAULT: str | None = unrecognised(f"the internals ({error!r})").what
else:
    TRACER_FAULT = None
    bind_real_builtins("cmdbuf")

_MOST_SEARCHES = 8  # after which a function goes by its own traces alone
_DIVERGED = "cmdbuf could not trace it again from the middle of a call"


class Dispatcher:
    """Holds one function's traces, its policy and its counts."""

    _is_step = False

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
        self.is_disabled = is_disabled()
        if self.is_disabled:
            self.policy = Policy.always_plain()

    def call_by_policy(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make a call that the policy has asked to see."""
        if is_watched() or self._is_plain_now():
            return self.call(args, keywords)
        if self._has_long_loop():  # whose steps have trials of their own
            self.policy.put_trial_off()
            return self.call(args, keywords)
        policy, segments = self.policy, self.cache.latest_segments()
        result = policy.call(
            partial(self.function, *args, **keywords),
            partial(
                self._sampled_call if policy.timing.wants_sample() else self.call, args, keywords
            ),
            {each.queue for each in segments},
            expects_merge=any(each.expects_merge for each in segments),
        )
        self.stats.speedup = policy.speedup
        return result

    def _sampled_call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make a call, and note where its time goes if it is a replay."""
        replays = self.stats.replays
        with Stopwatch(self.policy.timing) as watch:
            result = self.call(args, keywords)
            watch.calls = int(self.stats.replays == replays + 1)
            return result

    def _has_long_loop(self) -> bool:
        """Return whether a call is worth making by the tracer, for the sake of its loops."""
        return self.cache.has_long_loop and self.policy.may_overdraw

    def _is_plain_now(self) -> bool:
        # A capture has to see each enqueue, and traces within traces would run out of stack.
        is_nested = threading.get_ident() in self._tracing
        return is_nested or bool(self.cache.fallback or buffer.interceptors)

    def call(
        self,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        untried: list[Traces] | None = None,
    ) -> Any:
        """Make a call by the traces, or else by those of the `untried` caches."""
        if is_watched():
            return self.function(*args, **keywords)
        cache = self.cache
        if cache.unprofitable:
            cache.review(self.stats)
        if (cache.fallback or buffer.interceptors or self._tracing) and self._is_plain_now():
            if cache.fallback and cache is not self._own.cache:
                self._turn_to(self._own)
                return self.call(args, keywords)
            if cache.fallback and self.options.strict:
                raise self._refusal("Nothing of this call has run")
            if self._has_long_loop() and not (buffer.interceptors or self._tracing):
                return self._interpret(args, keywords)
            if cache.fallback:
                timing, self.policy = self.policy.timing, Policy.always_plain()
                self.policy.timing.tracing = timing.tracing  # for explain()
            return self.function(*args, **keywords)
        cache.drop_if_patched()
        replay = self._replay_joined if cache.joined else self._replay
        if cache.has_cleanup:
            with DeferredSignals() as signals:
                return replay(cache, cache.root, [args, keywords, self.function], signals, untried)
        return replay(cache, cache.root, [args, keywords, self.function], None, untried)

    def _replay_joined(
        self, cache: TraceCache, fragment: Fragment, outputs: list[Any],
        signals: DeferredSignals | None, untried: list[Traces] | None = None,
    ) -> Any:  # fmt: skip
        """Replay as much of a call as its joined fragments can, and the rest as usual."""
        fragment, outputs = run_joined(cache, outputs) or (fragment, outputs)
        if fragment.is_last:
            self.stats.replays += 1
            return outputs[0]
        return self._replay(cache, fragment, outputs, signals, untried)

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
        if traces is self._own and self.policy is not traces.policy:
            traces.policy.take_earnings(self.policy)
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
    ) -> Any:
        """Run the fragments after this one, and trace the rest of the call if none fits."""
        cause = due = None
        try:
            while choices := fragment.next:
                following = choices[0]
                if type(result := following.run(outputs)) is int:
                    following, result = try_others(fragment, following, outputs, result)
                    if type(result) is int:
                        cause = following.why(result)
                        break
                if following.is_last:
                    self.stats.replays += 1
                    if following.replays_to_join and not self._is_step:
                        note_replay(cache, following)
                    return result[0]
                fragment, outputs = following, result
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
            if not (self.policy.allowance() or self._has_long_loop()):
                plain = partial(self.function, *args, **keywords)
                return self.policy.call_untraced(plain, self.stats.replays)
            del args, keywords
        if is_borrowed := cache is not self._own.cache:
            self._turn_to(self._own)
        allowance = self.policy.allowance()
        recorder = TraceRecorder(cache.profile, fragment, outputs, due, allowance)
        find_loop = partial(self._loop_for, cache, recorder)
        if is_borrowed:  # what this call meets must not count against their owner
            recorder.clock.allowance, cache, self._searches = 0, TraceCache(), _MOST_SEARCHES
        with nullcontext(signals) if signals else DeferredSignals() as signals:
            return self._trace(cache, recorder, cause, signals, find_loop)

    def _loop_for(
        self, cache: TraceCache, recorder: TraceRecorder, outlined: "OutlinedLoop",
        launches_nothing: bool,
    ) -> Callable[..., Any]:  # fmt: skip
        """Return the object that runs one of the function's loops, and keeps its step's traces."""
        self.policy.charge(recorder.clock.take_uncharged())  # since the loop shares the budget
        if outlined.step not in cache.loops:
            step = _OutlinedStep(self, cache, is_quiet=bool(recorder.aborted))
            step.cache.has_launched = False if launches_nothing else None
            cache.loops[outlined.step] = Loop(outlined, step, cache)
        return cache.loops[outlined.step]

    def _interpret(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make a call by the tracer, which records nothing, so that its loops have drivers."""
        cache = self.cache
        recorder = TraceRecorder(
            cache.profile, Fragment(INPUTS), [args, keywords, self.function], None
        )
        recorder.abort("it has fallen back")
        cache.forget_loop_times()
        find_loop = partial(self._loop_for, cache, recorder)
        with DeferredSignals() as signals:
            tracer = Tracer(DeviceWork(recorder), self._package, signals, find_loop=find_loop)
            try:
                return concrete(tracer.run(self.function))
            except BaseException:
                tracer.finish_stores()
                raise
            finally:
                tracer.stack.errors.clear()
                recorder.watch.release_all()
                self.policy.charge(recorder.clock.take_uncharged())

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
        signals: DeferredSignals, find_loop: Callable[..., Any],
    ) -> Any:  # fmt: skip
        """Run the rest of the call through the tracer."""
        thread, number = threading.get_ident(), cache.count(self.stats)
        recorder.failed_subject = cause and cause.subject
        after = recorder.fragment.before
        assert after is not None
        if after.before is None:
            cache.forget_loop_times()
        tracer = Tracer(
            DeviceWork(recorder, self.options.optimize, self.policy, is_step=self._is_step),
            self._package,
            signals,
            _locals_in_replay,
            find_loop,
        )
        self._tracing.add(thread)
        try:
            result = concrete(tracer.run(self.function))
        except Diverged as error:
            cache.loops.clear()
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
            self.policy.charge(recorder.clock.take_uncharged())
            self.policy.note_trace(
                recorder.clock.lost, has_overrun=recorder.has_overrun and cache is self.cache
            )
        falls_back = cache.add(number, cause, recorder, has_raised=False)
        self._offer()
        if falls_back and not self.options.strict:
            self._warn()
        if cache.fallback and self.options.strict:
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


class StepDispatcher(Dispatcher):
    """The dispatcher of a loop's step. Each run of the loop has another closure for that."""

    _is_step = True
    _original: "StepDispatcher | None" = None  # of which this is the copy for one run

    def __init__(self, options: Options, key: Hashable, name: str, module: str) -> None:
        super().__init__(tuple, options, key, name, module)

    def for_function(self, function: Callable[..., Any]) -> Self:
        """Return a dispatcher with the same traces and counts, for the step of one run."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), function=function, _original=self)
        return other

    def dispatch(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make a call, as `Jitted.__call__` does."""
        self.stats.calls += 1
        policy = self.policy
        policy.countdown -= 1
        if policy.countdown < 0:
            return self.call_by_policy(args, keywords)
        return self.function(*args, **keywords) if policy.is_aside else self.call(args, keywords)

    def call_unmeasured(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make a call by the traces, whatever trials have found or are due."""
        self.stats.calls += 1
        return self.call(args, keywords)

    def resume(self, after: Fragment, outputs: list[Any], signals: DeferredSignals) -> Any:
        """Go on with a call whose first fragments a batch has done."""
        return self._replay(self.cache, after, outputs, signals)

    def _turn_to(self, traces: Traces) -> None:
        super()._turn_to(traces)
        if self._original:
            self._original._turn_to(traces)

    def _offer(self) -> None:
        if self._original:  # which may outlive the run, and keep its scratch memory
            self._original._offer()
        else:
            super()._offer()


class _OutlinedStep(StepDispatcher):
    """The step of a jitted function's own loop. Its traces are shared only with that function's."""

    def __init__(self, outer: Dispatcher, cache: TraceCache, *, is_quiet: bool) -> None:
        """`cache` has the function's traces. If that is known to fall back, this `is_quiet`."""
        options, name = outer.options._replace(strict=False), f"a loop of {outer.name}"
        super().__init__(options, object(), name, outer._package)
        self._own = self._own._replace(policy=outer.policy.for_loop())
        self._turn_to(self._own)
        self._strict_cache = weakref.ref(cache) if outer.options.strict else None
        self._is_quiet = is_quiet

    def _offer(self) -> None:
        pass

    def _warn(self) -> None:
        """Warn, or have a strict function raise once its call has run to its end."""
        if self._strict_cache and (cache := self._strict_cache()) and self.cache.fallback:
            cache.fall_back(self.cache.fallback)
        elif not self._is_quiet:
            super()._warn()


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
    device = DeviceWork(recorder, is_step=owner._is_step)
    tracer = Tracer(device, owner._package, DeferredSignals())
    tracer.stops_for_locals = True
    try:
        tracer.run(owner.function)
    except LocalsFound as stop:
        owner._fall_back(READS_LOCALS)
        return stop.args[0]
    finally:
        tracer.stack.errors.clear()
    raise AssertionError("the tracer has passed the call")
