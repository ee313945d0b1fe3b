"""A call that reads several scalars goes to the device as one step of a loop would."""

import weakref
from collections.abc import Callable
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.jit.codegen.joined import compile_joined
from cmdbuf.jit.loops.recording import JoinedRecording
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.joining import joined
from cmdbuf.jit.passes.scalars import ScalarProgram, late_variables, reports_underflow
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.runtime.ordering import Events
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.replay.stream import ArgumentStream, Registers

_FULL_CREDIT, _COST_OF_A_MISS = 32, 4  # in calls that went through


@attrs.define(eq=False)
class JoinedCall:
    """One path through a function, with one submission in the place of its round trips."""

    run: Callable[..., Any]  # see codegen/joined.py
    segment: Segment
    fragments: list[weakref.ref[Fragment]]
    reads: int
    calls: int = 0  # that it has made
    credit: int = _FULL_CREDIT

    def living_fragments(self) -> list[Any]:
        """Return the fragments, or nothing if the call has to be replayed by them this time."""
        fragments = [each() for each in self.fragments]
        return fragments if all(fragments) and not reports_underflow() else []

    def note(self, result: Any) -> None:
        """Count a result of `run`. The credit runs out if many calls take other paths."""
        is_whole = result is not None and result[0] == len(self.fragments)
        self.calls += is_whole
        self.credit = (
            min(self.credit + 1, _FULL_CREDIT) if is_whole else self.credit - _COST_OF_A_MISS
        )


def joined_call_of(last: Fragment) -> JoinedCall | None:
    """Return the joined call for the path that ends with a fragment, with full credit, or None."""
    if last.batch is None:
        path = [last]
        while (before := path[0].before) and before.before:
            path.insert(0, before)
        try:
            last.batch = _compiled(path)
        except Irregular as reason:
            last.batch = str(reason)
    if not isinstance(last.batch, JoinedCall):
        return None
    last.batch.credit = _FULL_CREDIT
    return last.batch


def _compiled(fragments: list[Fragment]) -> JoinedCall:
    call = joined([each.block for each in fragments], {}, is_loop=False)
    late = late_variables(call, {})
    program = ScalarProgram(call, {}, late)
    recording = JoinedRecording(fragments, call, program)
    call.block.guarded += recording.guards(late)
    segment, count = recording.segment, len(fragments)
    registers = Registers(program.size, [], [each.item for each in call.reads if each.item], 1)
    stream = ArgumentStream.for_calls(registers)

    def submit(row: bytes, *awaited: Events) -> tuple[cl.Event, list[Any], int]:
        done, log, exit_taken = segment.submit_reading(row, stream, awaited)
        return done, registers.numbers_in(log), exit_taken - 1 if exit_taken else count

    run = compile_joined(call, late, recording.row, submit)
    return JoinedCall(run, segment, list(map(weakref.ref, fragments)), len(call.reads))
