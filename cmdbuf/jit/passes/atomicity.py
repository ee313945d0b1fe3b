"""Keeping signal handlers from seeing that a block has reordered stores and commands."""

from itertools import takewhile

import attrs

from cmdbuf.jit.ir import DRIVER_CALLS, Block, Effect, Op, Opcode, Precedes


def restore_order(block: Block) -> Block:
    """Return the block with its first stores ahead of its commands, if the program has them there.

    They then need no signals put off, which costs as much as a launch.
    """
    late = {each for op in block.committed for each in op.results}
    stores = (op for op in block.committed if op.effect is Effect.WRITE)
    early = list(
        takewhile(lambda op: op.precedes is Precedes.ALL and late.isdisjoint(op.uses), stores)
    )
    moved = [attrs.evolve(op, precedes=Precedes.NONE) for op in early]
    others = [op for op in block.committed if op not in early]
    return attrs.evolve(block, committed=[*moved, *others])


def defer_signals(block: Block) -> Block:
    """Return the block with signals put off from its submission to its last store, if need be."""
    ops = block.committed
    if all(op.precedes is Precedes.NONE for op in ops):
        return block
    start = min(at for at, op in enumerate(ops) if op.opcode in DRIVER_CALLS)
    stop = max(at for at, op in enumerate(ops) if op.effect is Effect.WRITE) + 1
    defer, resume = (Op.of(Effect.ANY, e()) for e in (Opcode.DEFER_SIGNALS, Opcode.RESUME_SIGNALS))
    return attrs.evolve(
        block, committed=[*ops[:start], defer, *ops[start:stop], resume, *ops[stop:]]
    )
