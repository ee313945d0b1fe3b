"""Deleting each variable after its last use, so that its object dies when the program's would."""

from collections import defaultdict

import attrs

from cmdbuf.jit.data import is_data_type
from cmdbuf.jit.ir import DRIVER_CALLS, INPUTS, Block, Effect, Op, Opcode, Var


def delete_dead_variables(block: Block) -> Block:
    """Return the block with a DELETE after the last use of each variable that is not mere data.

    None is deleted before the device has its work and the host has waited, whatever its death
    would set off.
    """
    calls = (at for at, op in enumerate(block.committed) if op.opcode in DRIVER_CALLS)
    earliest = max(calls, default=-1)
    early = [*block.inputs, *(each for op in block.guarded for each in op.results)]
    last_use = dict.fromkeys(early, earliest)
    for at, op in enumerate(block.committed):
        last_use |= dict.fromkeys([*op.results, *op.uses], max(at, earliest))
    dead = defaultdict[int, list[Var]](list)
    for variable, at in last_use.items():
        if not is_data_type(variable.type) and variable not in INPUTS:
            dead[at].append(variable)
    committed = []
    for at, op in enumerate(block.committed):
        if dead[at - 1]:
            committed.append(Op.of(Effect.ANY, Opcode.DELETE(*dead[at - 1])))
        committed.append(op)
    return attrs.evolve(block, committed=committed)
