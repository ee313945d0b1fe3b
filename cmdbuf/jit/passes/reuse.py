"""Escape analysis of the buffers that live through several fragments of a call.

Memory that the program has had is never used again, since it may still be read on another queue.
A non-escaping buffer has only been in our own commands and in reads and uploads, all on one
in-order queue. So it goes to a free list once it is dead.
"""

import attrs

from cmdbuf.jit.data import is_data_type
from cmdbuf.jit.ir import Block, Const, Effect, Op, Opcode, Var, leaves, method_call
from cmdbuf.jit.runtime.fragment import NonEscaping
from cmdbuf.jit.runtime.memory import free_list_of


def recycle_buffers(
    block: Block, inherited: dict[Var, NonEscaping]
) -> tuple[Block, dict[Var, NonEscaping]]:
    """Return the block with its dead buffers given back, and the non-escaping among its outputs."""
    *body, end = block.committed
    allocated = _allocated(block)
    buffers, outputs = _non_escaping(block, inherited | allocated), end.uses
    for allocation, queue, _ in allocated.values():  # one that escapes may come from there
        if allocation.is_plain and queue.in_order:
            allocation.free_list = free_list_of(queue, allocation)
    for variable, (allocation, _, _) in buffers.items():
        if variable not in outputs:
            give_back = method_call(Const(allocation.free_list), "give_back", variable)
            body.append(Op.of(Effect.ANY, give_back))
    passed_on = {variable: each for variable, each in buffers.items() if variable in outputs}
    return attrs.evolve(block, committed=[*body, end]), passed_on


def _allocated(block: Block) -> dict[Var, NonEscaping]:
    return {
        op.results[0]: NonEscaping(leaves(*op.args)[0].value, block.queues[op.results[0]][0])
        for op in block.find(Opcode.ALLOCATE)
        if op.results[0] in block.queues
    }


def _non_escaping(block: Block, buffers: dict[Var, NonEscaping]) -> dict[Var, NonEscaping]:
    if not buffers:
        return {}
    escaped = {each for op in block.ops if _may_leak(op) for each in op.uses}
    arguments = {each for op in block.find(Opcode.SET_ARGUMENTS) for each in op.uses}
    calls = block.find(Opcode.CATCH)
    may_launch = block.reads_presets or any(op.effect is Effect.ANY for op in calls)
    found = {}
    for variable, (allocation, queue, is_argument) in buffers.items():
        is_argument |= variable in arguments
        is_ordered = queue.in_order and all(e is queue for e in block.queues.get(variable, ()))
        escapes = variable in escaped or (is_argument and may_launch)
        if allocation.is_plain and is_ordered and not escapes:
            found[variable] = NonEscaping(allocation, queue, is_argument)
    return found


def _may_leak(op: Op) -> bool:
    """Return whether the program may come to have one of the operation's operands."""
    if op.effect is Effect.READ:
        return not all(is_data_type(each.type) for each in op.results)
    return op.effect not in (Effect.GUARD, Effect.DEVICE) and op.opcode is not Opcode.RETURN
