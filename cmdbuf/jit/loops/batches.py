"""A batch is what it takes to submit many steps at once, all by the same trace."""

import weakref

import attrs
import numpy as np

from cmdbuf.jit.codegen.batch import BatchCode, compile_batch
from cmdbuf.jit.ir import Const, Opcode, Operand, leaves
from cmdbuf.jit.loops.recording import JoinedRecording
from cmdbuf.jit.passes.carried import CarriedValues
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.loop_body import loop_body_of
from cmdbuf.jit.passes.scalars import ScalarProgram, late_variables
from cmdbuf.jit.runtime.fragment import Fragment
from cmdbuf.jit.runtime.memory import Allocation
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
    stride: int = 0  # about how many steps to take at once, as the last loop found
    steps: int = 0  # that it has taken


def batch_of(root: Fragment) -> Batch | None:
    """Return the batch for the trace that ran last, if the loop went on and it can have one.

    A trace has to be replayed first, as that of a first step may never be.
    """
    path = [root]
    while following := path[-1].next:
        path.append(following[0])
    last = path[-1]
    if last.batch is None and last.is_last and any(s.runner for e in path for s in e.segments):
        try:
            goes_on = last.block.committed[-1].args == (Const(None),)
            last.batch = _compiled(path[1:]) if goes_on else ""
        except Irregular as reason:
            last.batch = str(reason)
    return last.batch if isinstance(last.batch, Batch) else None


def _compiled(fragments: list[Fragment]) -> Batch:
    body = loop_body_of([each.block for each in fragments])
    carried, step, block = CarriedValues(body), body.step, body.block
    late, inputs, registers = late_variables(step, carried.sources), [], 0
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
    )
