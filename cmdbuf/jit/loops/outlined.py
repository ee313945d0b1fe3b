"""A loop of a jitted function, once the tracer has outlined it."""

import math
import time
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from cmdbuf.jit.cache import TraceCache
from cmdbuf.jit.interpret.outlining import OutlinedLoop
from cmdbuf.jit.interpret.unbound import unbound_local
from cmdbuf.jit.interpret.unrolling import FEW_ITERATIONS
from cmdbuf.jit.loops.driver import LEFT_TO_PYTHON, LoopDriver, Step
from cmdbuf.jit.loops.lookahead import ENDLESS, items_left
from cmdbuf.jit.policy import Policy
from cmdbuf.jit.profile import holds_number, loop_name

_SHORT_RUNS = 16


class Loop:
    """Runs the loop for each call of the function, and keeps the traces of its step."""

    def __init__(self, outlined: OutlinedLoop, step: Step, outer: TraceCache) -> None:
        """`outer` has the traces of the function."""
        self._outer, self._short_runs = weakref.ref(outer), 0.0
        self._outlined, self._step, self.cache, self.stats = outlined, step, step.cache, step.stats
        self.line, self.seconds = outlined.line, 0.0  # as cache.Loop describes

    @property
    def policy(self) -> Policy:
        return self._step.policy

    def __call__(self, step: FunctionType, items: Iterator[Any] | None) -> tuple[Any, ...] | None:
        """Return what the loop's `whole` function would."""
        start, outcome = self._clock(), LEFT_TO_PYTHON
        unbound, steps = None, self.stats.calls
        try:
            if not self.cache.launches_nothing:
                outcome = self._driven(step, ENDLESS if items is None else items)
            if outcome is LEFT_TO_PYTHON:
                whole = self._outlined.whole
                outcome = FunctionType(whole, step.__globals__, closure=step.__closure__)(items)
        except NameError as error:
            unbound = self._as_local(error)
            if unbound is None:
                raise
        finally:
            self.seconds = self._clock() - start
            del step, items  # a traceback keeps this frame
        self._note_run(self.stats.calls - steps)
        if unbound:
            raise unbound
        return outcome if isinstance(outcome, tuple) else None

    def _clock(self) -> float:
        """Return a time in seconds that stands still while the step is traced."""
        return time.perf_counter() - self.policy.timing.tracing

    def _note_run(self, steps: int) -> None:
        """Have the function traced again, if a `while` that was taken to be long never is."""
        self._short_runs += 1 if steps <= FEW_ITERATIONS else -math.inf
        if self._short_runs == _SHORT_RUNS and self._outlined.is_while and (outer := self._outer()):
            name = loop_name(self._outlined.step, self.line)
            outer.unprofitable |= {name} - outer.profile.unprofitable

    def _driven(self, step: FunctionType, items: Iterator[Any]) -> Any:
        outlined = self._outlined
        cells = dict(zip(outlined.step.co_freevars, step.__closure__ or (), strict=True))
        for name in () if self.cache.kept else outlined.assigned & cells.keys():
            if holds_number(cells[name]):
                self.cache.profile.expect_change(name)
        private = [cells[name] for name in outlined.private & cells.keys()]
        own, length = self._step.for_function(step), 0 if outlined.may_stop else items_left(items)
        return LoopDriver(own, items, private, is_explicit=False, length=length).run()

    def _as_local(self, error: NameError) -> UnboundLocalError | None:
        """Return the error that the function itself would raise for a variable with no value."""
        last, own = error.__traceback__, self._outlined.step
        while last and last.tb_next:
            last = last.tb_next
        code = last and last.tb_frame.f_code
        is_here = code and (code.co_name, code.co_filename) == (own.co_name, own.co_filename)
        if not (is_here and type(error) is NameError and error.name in self._outlined.locals):
            return None
        return unbound_local(str(error.name)).with_traceback(error.__traceback__)
