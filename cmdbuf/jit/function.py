"""cmdbuf.jit: a function that replays its traces, traces anew, or runs as plain Python."""

import copy
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial, update_wrapper
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from cmdbuf import buffer
from cmdbuf.errors import CaptureError, Code, Error
from cmdbuf.jit import sharing
from cmdbuf.jit.cache import Stats, TraceCache
from cmdbuf.jit.explain import explanation
from cmdbuf.jit.patches import bind_real_builtins
from cmdbuf.jit.pickling import STAND_IN, reduced, stand_in_for
from cmdbuf.jit.policy import Policy
from cmdbuf.jit.profile import Wrapper
from cmdbuf.jit.runtime.callers import READS_LOCALS, Variables
from cmdbuf.jit.runtime.fragment import Fragment, Reason, outputs_left, running
from cmdbuf.jit.runtime.signals import DeferredSignals
from cmdbuf.jit.runtime.tracebacks import own_depth
from cmdbuf.jit.trace.device import DeviceWork
from cmdbuf.jit.trace.recorder import BackEdge, TraceRecorder
from cmdbuf.jit.trace.resume import Diverged
from cmdbuf.jit.trace.values import concrete
from cmdbuf.kernels import require_compiler
from cmdbuf.opencl.internals import unrecognised
from cmdbuf.validation import flag, shown

try:
    from cmdbuf.jit.interpret.tracer import LocalsFound, Tracer, has_stack_to_trace
except Exception as error:  # its models name what another PyOpenCL may have changed
    TRACER_FAULT: str | None = unrecognised(f"the internals ({error!r})").what
else:
    TRACER_FAULT = None
    bind_real_builtins("cmdbuf")

_DIVERGED = "cmdbuf could not trace it again from the middle of a call"

P = ParamSpec("P")
Bound = ParamSpec("Bound")
R = TypeVar("R")
AnyJitted: TypeAlias = "Jitted[..., Any]"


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


@overload
def jit(
    function: Callable[P, R], /, *, optimize: bool | None = None, strict: bool = False
) -> "Jitted[P, R]": ...
@overload
def jit(
    *, optimize: bool | None = None, strict: bool = False
) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...
def jit(function: Any = None, /, *, optimize: bool | None = None, strict: bool = False) -> Any:
    """Make a function do what it does, with its host work and its device work replayed.

    `optimize=None` merges launches once that repays. With `strict`, a function that cannot be
    traced raises, where it would otherwise warn and run as plain Python.
    """
    options = Options.of(optimize, strict)
    if function is None:
        return partial(jit, optimize=optimize, strict=strict)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(jit(function.__func__, optimize=optimize, strict=strict))
    if not callable(function):
        raise Error(Code.INVALID_VALUE, f"jit takes a function, not {shown(function)}")
    return Jitted(function, options)


class Jitted(Wrapper, Generic[P, R]):
    """A jitted function. It is called like the plain one, and has `stats` and `explain()`."""

    __qualname__: str

    def __init__(
        self, function: Callable[..., Any], options: Options, key: Hashable = None
    ) -> None:
        """Functions with the same `key` may share traces. By default that is their code."""
        update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self.stats = Stats()
        self._options, self._policy = options, Policy()
        self._key: Hashable = key or (sharing.code_of(function), options)
        self._cache = self._own_cache = TraceCache()  # the first may come to be a predecessor's
        self._predecessors: list[sharing.Predecessor] | None = None  # that are yet to be tried
        self._tracing: set[int] = set()  # threads
        self._loops: dict[object, AnyJitted] = {}  # the steps that it is the body of

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Bound], R]", instance: object, owner: Any = None
    ) -> "Jitted[Bound, R]": ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name == STAND_IN:
            return stand_in_for(self)
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return reduced(self, partial(jit, **self._options._asdict()), self._attributes())

    def __copy__(self) -> Any:
        return self._around(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        function = copy.deepcopy(self.__wrapped__, memo)
        return memo.get(id(self)) or self._around(function)  # it may lead back to this

    def _around(self, function: Callable[..., Any]) -> "AnyJitted":
        if function is self.__wrapped__:
            return self
        twin: AnyJitted = Jitted(function, self._options, key=object())
        vars(twin).update(self._attributes())
        return twin

    def _attributes(self) -> dict[str, Any]:
        """Return those that the program has given it."""
        own = vars(Jitted(self.__wrapped__, self._options))
        return {k: v for k, v in vars(self).items() if k not in own and k != STAND_IN}

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R:
        self.stats.calls += 1
        policy = self._policy
        policy.countdown -= 1
        if policy.countdown < 0 and not self._options.strict:
            return self._call_by_policy(args, keywords)
        if policy.is_aside:
            return self.__wrapped__(*args, **keywords)
        return self._run(args, keywords)

    def _call_by_policy(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._is_plain_now():
            return self.__wrapped__(*args, **keywords)
        policy, segments = self._policy, self._cache.latest_segments()
        result = policy.call(
            partial(self.__wrapped__, *args, **keywords),
            partial(self._run, args, keywords),
            {each.queue for each in segments},
            expects_merge=any(each.expects_merge for each in segments),
        )
        self.stats.speedup = policy.speedup
        return result

    def _is_plain_now(self) -> bool:
        # A capture has to see each enqueue, and traces within traces would run out of stack.
        return (
            bool(self._cache.fallback or buffer.interceptors)
            or threading.get_ident() in self._tracing
        )

    def _run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make a call by the traces."""
        cache = self._cache
        if cache.unprofitable:
            cache.review(self.stats)
        if (cache.fallback or buffer.interceptors or self._tracing) and self._is_plain_now():
            if cache.fallback and cache is not self._own_cache:
                self._cache = self._own_cache
                return self._run(args, keywords)
            if cache.fallback and self._options.strict:
                raise self._refusal("Nothing of this call has run")
            return self.__wrapped__(*args, **keywords)
        cache.drop_if_patched()
        if cache.has_cleanup:
            with DeferredSignals() as signals:
                return self._replay(cache, cache.root, [args, keywords, self.__wrapped__], signals)
        return self._replay(cache, cache.root, [args, keywords, self.__wrapped__], None)

    def _turn_to_other_traces(self) -> bool:
        """Go on to a predecessor's traces, or back to our own. Return False if those are tried."""
        if self._predecessors is None:
            self._predecessors = sharing.predecessors(self._key)
            for each in self._predecessors:
                self._own_cache.profile.learn_numbers(each.cache.profile)
            if self._predecessors and self._predecessors[-1].was_for_one_call:
                self._own_cache, self._policy, _ = self._predecessors[-1]
                self._predecessors = []
                self.stats.speedup = self._policy.speedup
                self._offer(self._own_cache)
        tried = self._cache
        self._cache = self._predecessors.pop().cache if self._predecessors else self._own_cache
        if self._cache is not self._own_cache:
            self._offer(self._cache)
        return self._cache is not tried

    def _offer(self, cache: TraceCache) -> None:
        sharing.offer(self._key, cache, self._policy, self, self.stats)

    def _replay(
        self,
        cache: TraceCache,
        fragment: Fragment,
        outputs: list[Any],
        signals: DeferredSignals | None,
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
        allowance = math.inf if self._options.strict else self._policy.allowance()
        if fragment.before is None:
            args, keywords, _ = outputs
            if TRACER_FAULT or not has_stack_to_trace():
                return self._call_untraced(args, keywords)
            if self._turn_to_other_traces():
                return self._run(args, keywords)
            if not allowance:
                return self._policy.call_plain(partial(self.__wrapped__, *args, **keywords))
            del args, keywords
        is_borrowed = cache is not self._own_cache
        recorder = TraceRecorder(
            cache.profile, fragment, outputs, due, 0 if is_borrowed else allowance
        )
        if is_borrowed:  # what this call meets must not count against their owner
            self._cache, cache = self._own_cache, TraceCache()
        with nullcontext(signals) if signals else DeferredSignals() as signals:
            return self._trace(cache, recorder, cause, signals)

    def _call_untraced(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if TRACER_FAULT:
            self._fall_back(TRACER_FAULT)
            if self._options.strict:
                raise self._refusal("Nothing of this call has run")
        return self.__wrapped__(*args, **keywords)

    def _fall_back(self, reason: str) -> None:
        self._cache = self._own_cache
        self._cache.fall_back(Reason(reason, None))
        if not self._options.strict:
            self._warn()

    def _trace(
        self, cache: TraceCache, recorder: TraceRecorder, cause: Reason | None,
        signals: DeferredSignals,
    ) -> Any:  # fmt: skip
        """Run the rest of the call through the tracer."""
        thread, closed_loop, number = threading.get_ident(), None, cache.count(self.stats)
        after = recorder.fragment.before
        assert after is not None
        self._predecessors = []
        self._offer(self._own_cache)
        find_locals = partial(_locals_in_replay, weakref.ref(self))
        tracer = Tracer(
            DeviceWork(recorder, self._options.optimize), self._package, signals, find_locals
        )
        self._tracing.add(thread)
        try:
            result = concrete(tracer.run(self.__wrapped__))
        except BackEdge as going:
            closed_loop = going.args
        except Diverged as error:
            self._fall_back(_DIVERGED)
            raise Error(
                Code.INVALID_OPERATION,
                f"{self._name} has stopped after {after.call or 'its first launches'}, since "
                f"{_DIVERGED}. Later calls run as plain Python. Please report this as a bug",
            ) from error
        except BaseException as error:
            recorder.abort_for(error)
            tracer.finish_stores()
            if cache.add(number, cause, recorder, has_raised=True) and not self._options.strict:
                self._warn()
            raise
        finally:
            self._tracing.discard(thread)
            tracer.stack.errors.clear()
            recorder.watch.release_all()
            self._policy.note_trace(
                recorder.clock.lost, has_overrun=recorder.has_overrun and cache is self._cache
            )
        falls_back = cache.add(number, cause, recorder, has_raised=False)
        if falls_back and not self._options.strict:
            self._warn()
        if closed_loop:
            result = self._replay(cache, closed_loop[0], closed_loop[1], signals, is_whole=False)
        if falls_back and self._options.strict:
            raise self._refusal("This call has run to its end")
        return result

    @property
    def _package(self) -> str:
        return str(self.__module__).partition(".")[0]

    @property
    def _name(self) -> str:
        return getattr(self, "__qualname__", None) or type(self.__wrapped__).__name__

    def _warn(self) -> None:
        message = f"{self._name} runs as plain Python: {self._cache.fallback}"
        warnings.warn(message, RuntimeWarning, stacklevel=own_depth() + 1)

    def _refusal(self, state: str) -> Error:
        return CaptureError(
            Code.INVALID_OPERATION,
            f"{self._name} cannot be traced: {self._cache.fallback}. {state}. "
            "Change that, or leave out strict=True to run it as plain Python",
        )

    def explain(self) -> str:
        """Describe the traces: their guards, their launches, and each use of Python."""
        of_loops = map(cache_of, list(self._loops.values()))
        return explanation(
            self._name, self.stats, [self._cache, *of_loops], is_aside=self._policy.is_aside
        )


def _locals_in_replay(reference: Callable[[], "AnyJitted | None"]) -> Variables:
    """Return a function's variables, for a callee that had not read them when it was traced.

    A replay does not have them by name, so the tracer is led to that call by the resume log.
    """
    if (function := reference()) is None or (place := running()) is None:
        return {}
    recorder = TraceRecorder(function._cache.profile, *place, None)
    tracer = Tracer(DeviceWork(recorder, False), function._package, DeferredSignals())
    tracer.stops_for_locals = True
    try:
        tracer.run(function.__wrapped__)
    except LocalsFound as stop:
        function._fall_back(READS_LOCALS)
        return stop.args[0]
    finally:
        tracer.stack.errors.clear()
    raise AssertionError("the tracer has passed the call")


def options_of(function: AnyJitted) -> Options:
    return function._options


def step_of(body: AnyJitted, key: object, make: Callable[[], AnyJitted]) -> AnyJitted:
    """Return the step of a loop over a jitted body. It shows in its `stats` and `explain()`."""
    if (step := body._loops.get(key)) is None:
        step = body._loops[key] = make()
        step.stats = body.stats
    return step


def cache_of(function: AnyJitted) -> TraceCache:
    return function._cache


def _try_others(before: Fragment, tried: Fragment, outputs: Any, miss: int) -> tuple[Fragment, Any]:
    """Return the fragment whose guards pass and its result, or the nearest and its failure."""
    nearest = tried
    for each in [other for other in before.next if other is not tried]:
        if type(result := each.run(outputs)) is not int:
            before.next = [each, *(other for other in before.next if other is not each)]
            return each, result
        if result > miss:
            nearest, miss = each, result
    return nearest, miss
