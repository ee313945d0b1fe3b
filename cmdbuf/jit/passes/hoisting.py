"""Loop-invariant code motion: which operations of a loop's body have to run at every step."""

from cmdbuf.jit.data import NUMBERS
from cmdbuf.jit.ir import Effect, Op, Opcode, Var
from cmdbuf.jit.passes.carried import CarriedValues
from cmdbuf.jit.passes.loop_body import LoopBody


def variant_ops(body: LoopBody, carried: CarriedValues, changing: set[Var]) -> list[Op]:
    """Return the operations that have to run again if these variables change.

    None of them makes an object: those are made only for the last step.
    """
    return [
        op
        for op in body.ops
        if not changing.isdisjoint([*op.results, *op.uses])
        and op.effect not in (Effect.NEW_OBJECT, Effect.INITIALIZE)
        and not _is_implied(op, carried)
    ]


def _is_implied(op: Op, carried: CarriedValues) -> bool:
    """Return whether it guards the type of a number that an earlier step guarded or computed."""
    if op.opcode is not Opcode.HAS_TYPE or (variable := op.uses[0]).type not in NUMBERS:
        return False
    source = carried.sources.get(variable)
    return bool(source and type(source.operand) is Var and source.operand.type is variable.type)
