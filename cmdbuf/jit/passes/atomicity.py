"""Keeping signal handlers from seeing that a block has reordered stores and commands."""

import attrs

from cmdbuf.jit.ir import DRIVER_CALLS, Block, Effect, Op, Opcode


def defer_signals(block: Block) -> Block:
    """Return the block with signals put off from its submission to its last store, if need be."""
    ops = block.committed
    submissions = [at for at, op in enumerate(ops) if op.opcode in DRIVER_CALLS]
    stores = [at for at, op in enumerate(ops) if op.effect is Effect.WRITE]
    if not (block.is_reordered and submissions and stores):
        return block
    start, stop = submissions[0], stores[-1] + 1
    defer, resume = (Op.of(Effect.ANY, e()) for e in (Opcode.DEFER_SIGNALS, Opcode.RESUME_SIGNALS))
    return attrs.evolve(
        block, committed=[*ops[:start], defer, *ops[start:stop], resume, *ops[stop:]]
    )
