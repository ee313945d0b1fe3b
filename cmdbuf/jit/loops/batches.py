"""A batch is what it takes to submit many steps at once, all by the same trace."""

import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from cmdbuf.jit.codegen.batch import BatchCode, compile_batch
from cmdbuf.jit.ir import Const, Opcode, Operand, Var, leaves
from cmdbuf.jit.loops.host_memory import guards_on_host_arrays
from cmdbuf.jit.loops.recording import JoinedRecording
from cmdbuf.jit.passes.carried import CarriedValues
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.loop_body import LoopBody, loop_body_of
from cmdbuf.jit.passes.scalars import ScalarProgram, late_variables
from cmdbuf.jit.policy import Policy
from cmdbuf.jit.runtime.allocation import Allocation
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.runtime.segment import Segment


@attrs.define(eq=False)
class Batch:
    """The code and the segment for one path through a step."""

    code: BatchCode
    segment: Segment
    allocations: list[Allocation]  # one for each ring of buffers
    waits: bool  # whether the host waits in each step, and so has to for the batch
    fragments: list[weakref.ref[Fragment]]
    reads: list[tuple[tuple[int, ...], np.dtype[np.generic]]]  # the shape and dtype of each
    registers: int
    same: dict[Var, Var]  # variables that it takes for other names of earlier ones
    may_be_same: list[tuple[Var, Var]]  # those that it takes to differ, since one is stored to
    stride: int = 0  # about how many steps to take at once, as the last loop found
    steps: int = 0  # that it has taken


def batch_of(path: list[Fragment], policy: Policy) -> Batch | None:
    """Return the batch for the trace that ran last, if the loop went on and it can have one.

    A trace has to be replayed first, as that of a first step may never be.
    """
    if not path:
        return None
    last = path[-1]
    if last.batch is None and last.is_last and any(s.runner for e in path for s in e.segments):
        goes_on = last.block.committed[-1].args == (Const(None),)
        last.batch = _batch_or_reason(path, {}, policy) if goes_on else ""
    return last.batch if isinstance(last.batch, Batch) else None


def revise(batch: Batch, ids: Mapping[str, int], policy: Policy) -> None:
    """Replace a batch that has failed since a step knows one object by two names.

    A load has to name its owner as the store does that it follows.
    """
    found = {
        later: earlier
        for earlier, later in batch.may_be_same
        if earlier.name in ids and ids[earlier.name] == ids.get(later.name)
    }
    fragments = [each for reference in batch.fragments if (each := reference())]
    if found.keys() - batch.same.keys() and fragments[-1:] and fragments[-1].batch is batch:
        fragments[-1].batch = _batch_or_reason(fragments, found | batch.same, policy)


def _batch_or_reason(
    fragments: list[Fragment], same: dict[Var, Var], policy: Policy
) -> Batch | str:
    start = time.perf_counter()
    try:
        return _compiled(fragments, same)
    except Irregular as reason:
        return str(reason)
    finally:
        policy.charge(time.perf_counter() - start)


def _compiled(fragments: list[Fragment], same: dict[Var, Var]) -> Batch:
    body = loop_body_of([each.block for each in fragments], same)
    carried, step, block = CarriedValues(body), body.step, body.block
    late, inputs, registers = late_variables(step, carried.sources), [], 0
    body.ops += guards_on_host_arrays(block, fragments, late)
    row: Operand
    if step.reads:
        program = ScalarProgram(step, carried.sources, late)
        recording = JoinedRecording(fragments, step, program)
        segment, row = recording.segment, recording.row
        inputs, registers = list(program.carried), program.size
        body.ops += recording.guards(late)
    else:
        (segment,), row = fragments[0].segments, block.find(Opcode.SUBMIT)[0].args[1]
    return Batch(
        compile_batch(body, carried, row, late, inputs),
        segment,
        allocations=[leaves(op.expr)[0].value for op in block.find(Opcode.ALLOCATE)],
        waits=bool(block.find(Opcode.WAIT) or step.reads),
        fragments=list(map(weakref.ref, fragments)),
        reads=[each.item for each in step.reads if each.item],
        registers=registers,
        same=same,
        may_be_same=list(_owners_that_may_alias(body)),
    )


def _owners_that_may_alias(body: LoopBody) -> Iterator[tuple[Var, Var]]:
    """Yield pairs of variables, the earlier first."""
    order: dict[Any, int] = {each: at for at, op in enumerate(body.ops) for each in op.results}
    for a, b in ((store.owner, other.owner) for store, other in body.aliases):
        if isinstance(a, Var) and isinstance(b, Var) and a in order and b in order and a is not b:
            yield (a, b) if order[a] < order[b] else (b, a)
