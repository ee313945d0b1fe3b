"""How far a loop is unrolled, before the rest of it is outlined and left to the loop driver."""

import ast
import operator

import numpy as np

from cmdbuf.jit.interpret.context import FrameContext
from cmdbuf.jit.interpret.sources import Source
from cmdbuf.jit.profile import SIZE_LIMIT
from cmdbuf.jit.trace.values import Keywords

COST_OF_A_CALL = 400  # in loads, computations and guards. It also cuts the device's work in two
# Unrolled iterations merge with the work around them, and each may launch other kernels.
FEW_ITERATIONS, MOST_NUMBERS, MOST_OBJECTS = 32, 64, 256
_FEW_FROM_AN_ITERATOR = 8


def may_outline(ctx: FrameContext) -> bool:
    return ctx.stack.rules.is_observable and ctx.device.is_replayed


def is_open_ended(test: ast.expr, variables: Keywords) -> bool:
    """Return whether a `while` runs until a time or a tolerance, and not through a few sizes."""
    parts = list(ast.walk(test))
    kinds = [variables[e.id].type for e in parts if isinstance(e, ast.Name) and e.id in variables]
    has_float = any(issubclass(each, float | np.floating | np.ndarray) for each in kinds)
    reads = any(getattr(each, "attr", "") == "get" for each in parts)
    return has_float or reads


class Unrolling:
    """Measures one run of a loop as it is traced."""

    def __init__(self, ctx: FrameContext, source: Source | None, *, may_stop: bool) -> None:
        """A loop that `may_stop` can end after any iteration."""
        self._ctx, self._source, self._may_stop = ctx, source, may_stop
        self.iterations, self._start, self._is_expected_long = 0, self._counts(), False

    def expect_long(self, name: str) -> None:
        """Unroll none of it, unless it has proved short. Its first step would be traced twice."""
        recorder = self._ctx.recorder
        self._is_expected_long = recorder.query(lambda: name not in recorder.profile.unprofitable)

    def _counts(self) -> tuple[int, int, int, int]:
        recorder = self._ctx.recorder
        operations = recorder.query(lambda: recorder.operations) if may_outline(self._ctx) else 0
        return recorder.device_calls, recorder.graph_breaks, recorder.loads_and_guards, operations

    @property
    def launches_nothing(self) -> bool:
        """Whether it has been seen to give the device no work."""
        recorder = self._ctx.recorder
        is_seen = self.iterations and not recorder.aborted
        return bool(is_seen) and recorder.device_calls == self._start[0]

    def close(self) -> None:
        """Let go of the source, and with it of the iterator."""
        self._source = None

    def has_ended(self) -> bool:
        """Return whether the rest is better outlined, by what the loop has done so far."""
        ctx, done = self._ctx, self.iterations
        if not may_outline(ctx) or ctx.recorder.aborted:
            return may_outline(ctx)
        length = self._source.length() if self._source else None
        if not done:
            return self._is_expected_long or (length is not None and self._is_long(length))
        if (left := done if length is None else length - done) < 1:
            return False
        device_calls, graph_breaks, work, operations = map(
            operator.sub, self._counts(), self._start
        )
        if length is None and self._source:  # each item of a real iterator is a graph break
            graph_breaks *= done >= _FEW_FROM_AN_ITERATOR
        if graph_breaks and (self._may_stop or length is None or length > FEW_ITERATIONS):
            return True
        if not device_calls and length is None:
            return work > COST_OF_A_CALL or done >= MOST_OBJECTS
        if not device_calls:
            is_costly = done > 1 and work * left > COST_OF_A_CALL * done
            return left > 1 and (graph_breaks >= done or is_costly)
        has_room = ctx.recorder.query(lambda: ctx.recorder.has_room_for(operations // done * left))
        most = FEW_ITERATIONS if not self._source else MOST_OBJECTS
        return done >= most or (not has_room and (length is None or left > 2))

    def _is_long(self, length: int) -> bool:
        assert self._source is not None
        if length > MOST_NUMBERS:
            return length > MOST_OBJECTS or not self._source.has_objects()
        recorder = self._ctx.recorder
        path = f"the length of the loop at {recorder.line}"
        return self._source.varies() and not recorder.query(
            lambda: recorder.profile.is_steady(path, length, SIZE_LIMIT)
        )
