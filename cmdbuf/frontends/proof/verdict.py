"""Taking one step under the tracer, and deciding from its dataflow whether it repeats."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from cmdbuf.frontends.capture.session import Session, memory_of
from cmdbuf.frontends.jit.interrupts import Postponed
from cmdbuf.frontends.jit.steps import call_step
from cmdbuf.frontends.jit.values import Constant
from cmdbuf.frontends.proof.assumptions import Assumptions
from cmdbuf.frontends.proof.dataflow import Scalar, ancestors, causes
from cmdbuf.frontends.proof.tape import ProofTape
from cmdbuf.frontends.proof.tracer import ProofTracer

_REMEDY = "Use cmdbuf.jit, or pass assume_repeats=True if you know that the step's commands repeat"


class Proof(NamedTuple):
    varying: set[Scalar]  # the scalars that may change, of the kernels that are allowed them
    assumptions: Assumptions


def prove(step: Callable[[], object], session: Session, varying: Collection[str]) -> Proof:
    """Call `step` within its open session, and refuse there all that a replay would not repeat."""
    tape = ProofTape(session.live)
    with Postponed() as interrupts:
        tracer = ProofTracer(tape, session.recorder.graph, interrupts)
        try:
            tracer.call(Constant(call_step), [Constant(step, "the step")])
        finally:
            tracer.wreckage.clear()
            tracer.members.clear()
            tape.tracer = None
    refuse = session.findings.refuse
    for line, what in tracer.unseen.items():
        reason = f"cmdbuf cannot see into {what}, so it may enqueue work or lend memory"
        refuse(f"{reason}. {_REMEDY}", line=line)
    if tape.abandoned:
        reason = f"cmdbuf cannot follow the step, since {tape.abandoned.text}"
        refuse(f"{reason}. {_REMEDY}", line=tape.abandoned_at)
    if tracer.unseen or tape.abandoned:
        return Proof(set(), Assumptions([], [], []))
    return _verdict(tape, session, varying)


def _verdict(tape: ProofTape, session: Session, varying: Collection[str]) -> Proof:
    state, refuse = tape.state, session.findings.refuse
    state.close()
    recorded = memory_of(session.recorder.graph)
    for reason, line in tape.memory.close(e for e in recorded if e.root not in session.uploads):
        refuse(reason, line=line)
    needed = ancestors(each.node for each in state.uses)
    changing, scalars, told = causes(needed), set[Scalar](), set[str]()
    for node, what, line, scalar in state.uses:
        if scalar and node in changing and scalar.kernel in varying:
            scalars.add(scalar)
        elif node in changing and (cause := changing[node]) not in told:
            told.add(cause)
            option = f"name {scalar.kernel!r} in varying=" if scalar else "keep it on the device"
            reason = f"the step does not repeat: {cause}, and reaches {what}"
            refuse(f"{reason}. Use cmdbuf.jit, or {option}", line=line)
    steady = set(needed).difference(changing)
    by_value = [each for each in state.reads if each in steady or each.is_result]
    by_type = [e for e in state.reads if not (e in steady or e.is_result or e.is_snapshot)]
    return Proof(scalars, Assumptions(by_value, by_type, list(tape.watches.values())))
