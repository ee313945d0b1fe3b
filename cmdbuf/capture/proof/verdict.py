"""Taking one step under the tracer, and deciding from its dataflow whether it repeats."""

from collections.abc import Callable, Collection, Container
from typing import NamedTuple

from cmdbuf.capture.proof.assumptions import Assumptions
from cmdbuf.capture.proof.dataflow import Scalar, Sink, ValueNode, ancestors, causes
from cmdbuf.capture.proof.recorder import ProofRecorder
from cmdbuf.capture.proof.tracer import ProofTracer
from cmdbuf.capture.session import Session, memory_of
from cmdbuf.jit.runtime.signals import DeferredSignals
from cmdbuf.jit.scan.steps import call_step
from cmdbuf.jit.trace.values import Constant

_REMEDY = "Use cmdbuf.jit, or pass assume_repeats=True if you know that the step's commands repeat"


class Proof(NamedTuple):
    varying: set[Scalar]  # the scalars that may change, of the kernels that are allowed them
    assumptions: Assumptions


def prove(step: Callable[[], object], session: Session, varying: Collection[str]) -> Proof:
    """Call `step` within its open session, and refuse there all that a replay would not repeat."""
    recorder = ProofRecorder(session.live)
    with DeferredSignals() as signals:
        tracer = ProofTracer(recorder, session.recorder.graph, signals)
        try:
            tracer.call(Constant(call_step), [Constant(step, "the step")])
        finally:
            tracer.stack.errors.clear()
            tracer.effects.trusted_attributes.clear()
            recorder.may_catch = bool  # or it would keep the tracer alive
    refuse = session.diagnostics.refuse
    for line, what in tracer.unseen.items():
        reason = f"cmdbuf cannot see into {what}, so it may enqueue work or lend memory"
        refuse(f"{reason}. {_REMEDY}", line=line)
    if recorder.aborted:
        reason = f"cmdbuf cannot follow the step, since {recorder.aborted.text}"
        refuse(f"{reason}. {_REMEDY}", line=recorder.aborted_at)
    if tracer.unseen or recorder.aborted:
        return Proof(set(), Assumptions([], [], (), []))
    return _verdict(recorder, session, varying)


def _verdict(recorder: ProofRecorder, session: Session, varying: Collection[str]) -> Proof:
    state, refuse = recorder.state, session.diagnostics.refuse
    state.close()
    recorded = memory_of(session.recorder.graph)
    for reason, line in recorder.memory.close(e for e in recorded if e.root not in session.uploads):
        refuse(reason, line=line)
    needed = ancestors(each.node for each in state.uses)
    changing = causes(needed)
    allowed = [each for each in state.uses if _may_vary(each, changing, varying)]
    others = [each for each in state.uses if not _may_vary(each, changing, varying)]
    told = set[tuple[str, str | None]]()
    # Naming a kernel in `varying` is no remedy for a cause that reaches a branch as well.
    for node, what, line, scalar in sorted(others, key=lambda each: each.scalar is not None):
        cause, kernel = changing.get(node), scalar.kernel if scalar else None
        if cause and told.isdisjoint([(cause, None), (cause, kernel)]):
            told.add((cause, kernel))
            option = f"name {kernel!r} in varying=" if kernel else "keep it on the device"
            reason = f"the step does not repeat: {cause}, and reaches {what}"
            refuse(f"{reason}. Use cmdbuf.jit, or {option}", line=line)
    steady = set(needed).difference(changing)
    by_value = [each for each in state.reads if each in steady or each.is_result]
    by_type = [e for e in state.reads if not (e in steady or e.is_result or e.is_snapshot)]
    by_value += state.reads_of_item_types()
    of_varying = steady.difference(ancestors(each.node for each in others))
    assumptions = Assumptions(by_value, by_type, of_varying, list(recorder.watches.values()))
    return Proof({each.scalar for each in allowed if each.scalar}, assumptions)


def _may_vary(use: Sink, changing: Container[ValueNode], varying: Collection[str]) -> bool:
    return use.scalar is not None and use.node in changing and use.scalar.kernel in varying
