"""cmdbuf.jit: a function that replays its traces, traces anew, or runs as plain Python."""

import threading
import warnings
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple, overload

import attrs
import pyopencl as cl

from cmdbuf import buffer
from cmdbuf.errors import CaptureError, Code, Error
from cmdbuf.frontends.jit.constants import Habits, Lasting
from cmdbuf.frontends.jit.explain import Trace, explanation
from cmdbuf.frontends.jit.stretch import Remark, Stretch
from cmdbuf.frontends.jit.tape import Tape
from cmdbuf.frontends.jit.tracer import Tracer
from cmdbuf.frontends.jit.values import concrete
from cmdbuf.ir.sourceline import user_line
from cmdbuf.kernels import require_compiler
from cmdbuf.validation import flag, shown

MAX_TRACES = 32  # that are kept, and that may be made before any has paid off
_REPLAYS_FOR_A_TRACE = 100  # about what one costs
_MAX_FAILURES = 4  # of traces in a row, with no replay in between


class Options(NamedTuple):
    optimize: bool | None
    strict: bool

    @classmethod
    def of(cls, optimize: Any, strict: Any) -> "Options":
        if optimize is not None and (optimize := flag(optimize, "optimize")):
            require_compiler("optimize=True")
        return cls(optimize, flag(strict, "strict"))


@attrs.define
class Stats:
    calls: int = 0
    replays: int = 0  # calls that ran none of the function's Python
    traces: int = 0


@overload
def jit(
    function: Callable[..., Any], /, *, optimize: bool | None = None, strict: bool = False
) -> "Jitted": ...
@overload
def jit(
    *, optimize: bool | None = None, strict: bool = False
) -> Callable[[Callable[..., Any]], "Jitted"]: ...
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


class Jitted(Lasting):
    __qualname__: str

    def __init__(
        self, function: Callable[..., Any], options: Options, changing: Iterable[str] = ()
    ) -> None:
        """`changing` names parameters that are never to be taken as constant."""
        update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self.stats = Stats()
        self._optimize, self._strict = options
        self._root = Stretch(("args", "keywords"))
        self._habits = Habits()
        for name in changing:
            self._habits.expect_change(name)
        self._traces: list[Trace] = []  # the latest ones
        self._fallback: Remark | None = None  # why it is plain Python from now on
        self._credit: float = MAX_TRACES
        self._replays_at_trace = self._failures = 0
        self._lock = threading.RLock()  # of the bookkeeping, never of a call

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        stats = self.stats
        stats.calls += 1
        if self._fallback or buffer.enqueue_hook:  # a capture has to see each enqueue
            if self._strict and self._fallback:
                raise self._refusal("Nothing of this call has run")
            return self.__wrapped__(*args, **keywords)
        stretch, outputs = self._root, (args, keywords)
        while stretch.next:
            following = stretch.next[0]
            if type(result := following.run(*outputs)) is not tuple:
                following, result = self._others(stretch, following, outputs, result)
                if type(result) is not tuple:
                    return self._trace(stretch, outputs, following.why(result))
            if following.is_last:
                stats.replays += 1
                return result[0]
            stretch, outputs = following, result
        return self._trace(stretch, outputs, None)

    def quiet_stretches(self) -> list[Stretch]:
        """Those that are a whole call, and that a loop may run ahead of the device."""
        stretches = [] if buffer.enqueue_hook else self._root.next
        return [each for each in stretches if each.is_last and not each.shares_objects]

    def count_replays(self, count: int) -> None:
        self.stats.calls += count
        self.stats.replays += count

    def queues(self) -> set[cl.CommandQueue]:
        stretches = [each for trace in list(self._traces) for each in trace.stretches]
        return {each.segment.queue.cl for each in stretches if each.segment}

    def _others(
        self, before: Stretch, tried: Stretch, outputs: Any, miss: int
    ) -> tuple[Stretch, Any]:
        """The one whose guards pass, and its result; or else the nearest, and its failed guard."""
        nearest = tried
        for each in [other for other in before.next if other is not tried]:
            if type(result := each.run(*outputs)) is tuple:
                before.next = [each, *(other for other in before.next if other is not each)]
                return each, result
            if result > miss:
                nearest, miss = each, result
        return nearest, miss

    def _trace(self, after: Stretch, outputs: Any, cause: Remark | None) -> Any:
        """Run the rest of the call through the tracer."""
        function, tape = self.__wrapped__, Tape(self._habits, after, outputs)
        tracer = Tracer(tape, self._optimize, str(self.__module__).partition(".")[0])
        trace = self._open(tape, cause)
        try:
            result = tracer.run(function)
        except BaseException:
            tape.abandon("it raised an exception")
            tracer.pause()  # the stores that came before it
            self._close(trace, tape, may_raise=False)
            raise
        self._close(trace, tape, may_raise=True)
        return concrete(result)

    def _open(self, tape: Tape, cause: Remark | None) -> Trace:
        with self._lock:
            self.stats.traces += 1
            replays = max(self.stats.replays - self._replays_at_trace, 0)
            self._replays_at_trace = self.stats.replays
            self._credit = min(self._credit + replays / _REPLAYS_FOR_A_TRACE, MAX_TRACES) - 1
            self._failures = 0 if replays else self._failures
            if replays >= _REPLAYS_FOR_A_TRACE:
                self._habits.forgive()
            return Trace(self.stats.traces, cause)

    def _close(self, trace: Trace, tape: Tape, *, may_raise: bool) -> None:
        with self._lock:
            trace.stretches, trace.abandoned = tape.written, tape.abandoned
            for stretch in tape.written:
                assert stretch.before is not None
                stretch.before.next = [stretch, *stretch.before.next]
            self._traces.append(trace)
            if len(self._traces) > MAX_TRACES:
                self._traces.pop(0).discard()
            self._failures += bool(tape.abandoned)
            if self._fallback:
                return
            if tape.abandoned and (
                tape.is_hopeless or (may_raise and self._failures >= _MAX_FAILURES)
            ):
                self._fallback = tape.abandoned
            elif self._credit < 1 and (may_raise or not self._strict):
                cause = trace.cause or tape.abandoned or Remark("", user_line())
                reason = f"it needs over {MAX_TRACES} traces. The last was for: {cause.text}"
                self._fallback = Remark(reason, cause.line)
            else:
                return
            self._root = Stretch(self._root.outputs)
        if not self._strict:
            warnings.warn(
                f"{self._name} runs as plain Python: {self._fallback}", RuntimeWarning, stacklevel=4
            )
        elif may_raise:
            raise self._refusal("This call has run to its end")

    @property
    def _name(self) -> str:
        return getattr(self, "__qualname__", None) or type(self.__wrapped__).__name__

    def _refusal(self, state: str) -> Error:
        return CaptureError(
            Code.INVALID_OPERATION,
            f"{self._name} cannot be traced: {self._fallback}. {state}. "
            "Change that, or leave out strict=True to run it as plain Python",
        )

    def explain(self) -> str:
        """Its traces, their guards and launches, and the line and reason of each use of Python."""
        with self._lock:
            stats = self.stats
            head = (
                f"{self._name}: {stats.calls} calls, {stats.replays} replays, {stats.traces} traces"
            )
            return explanation(head, self._traces, self._fallback)
