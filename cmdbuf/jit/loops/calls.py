"""A call that reads several scalars goes to the device as one step of a loop would."""

import weakref
from collections.abc import Callable
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.jit.cache import TraceCache
from cmdbuf.jit.codegen.joined import compile_joined
from cmdbuf.jit.ir import Precedes
from cmdbuf.jit.loops.host_memory import guards_on_host_arrays
from cmdbuf.jit.loops.recording import JoinedRecording
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.joining import joined
from cmdbuf.jit.passes.scalars import ScalarProgram, late_variables, reports_underflow
from cmdbuf.jit.runtime.fragment import Fragment, first_read
from cmdbuf.jit.runtime.ordering import Events
from cmdbuf.jit.runtime.segment import Segment
from cmdbuf.jit.timing import GUARDS, lap, stopwatches
from cmdbuf.replay.stream import ArgumentStream, Registers

_FULL_CREDIT, _COST_OF_A_MISS = 32, 4  # in calls that went through
_REPLAYS_TO_JOIN_AGAIN = 256


@attrs.define(eq=False)
class JoinedCall:
    """One path through a function, with one submission in the place of its round trips."""

    run: Callable[..., Any]  # see codegen/joined.py
    segment: Segment
    fragments: list[weakref.ref[Fragment]]
    reads: int
    calls: int = 0  # that it has made
    credit: int = _FULL_CREDIT  # which runs out if many calls take other paths


def note_replay(cache: TraceCache, last: Fragment) -> None:
    """Count a replay of a path with several reads, and join its fragments once that is due."""
    last.replays_to_join -= 1
    if last.replays_to_join:
        return
    if last.batch is None:
        path = [last]
        while (before := path[0].before) and before.before:
            path.insert(0, before)
        try:
            last.batch = _compiled(path)
        except Irregular as reason:
            last.batch = str(reason)
    if isinstance(last.batch, JoinedCall):
        cache.joined, last.batch.credit = last.batch, _FULL_CREDIT
        # No signal's handler may find the commands done, and not yet a store that precedes them.
        cache.has_cleanup |= any(op.precedes is not Precedes.NONE for op in last.block.committed)


def run_joined(cache: TraceCache, inputs: list[Any]) -> tuple[Fragment, list[Any]] | None:
    """Take a call as far as its joined fragments go. Return the last of them, and its outputs."""
    joined: JoinedCall | None = cache.joined
    fragments = [each for reference in joined.fragments if (each := reference())] if joined else []
    if not joined or len(fragments) < len(joined.fragments) or reports_underflow():
        return None
    count, outputs = joined.run(*inputs) or (0, [])
    if count == len(fragments):
        joined.calls, joined.credit = joined.calls + 1, min(joined.credit + 1, _FULL_CREDIT)
    else:
        joined.credit -= _COST_OF_A_MISS
    if joined.credit < 0:
        cache.joined, fragments[-1].replays_to_join = None, _REPLAYS_TO_JOIN_AGAIN
    if not count:
        return None
    inputs.clear()
    return fragments[count - 1], outputs


def _compiled(fragments: list[Fragment]) -> JoinedCall:
    call = joined([each.block for each in fragments], {}, is_loop=False)
    late = late_variables(call, {})
    program = ScalarProgram(call, {}, late)
    recording = JoinedRecording(fragments, call, program)
    call.block.guarded += (
        *recording.guards(late),
        *guards_on_host_arrays(call.block, fragments, late),
    )
    segment, count = recording.segment, len(fragments)
    registers = Registers(program.size, [], [each.item for each in call.reads if each.item], 1)
    stream = ArgumentStream.for_calls(registers)

    reading = first_read(fragments)

    def submit(row: bytes, *awaited: Events) -> tuple[cl.Event, list[Any], int]:
        if stopwatches:
            lap(GUARDS)
        done, log, exit_taken = segment.submit_reading(row, stream, awaited)
        if stopwatches:
            lap(reading)
        return done, registers.numbers_in(log), exit_taken - 1 if exit_taken else count

    run = compile_joined(call, late, recording.row, submit)
    return JoinedCall(run, segment, list(map(weakref.ref, fragments)), len(call.reads))
