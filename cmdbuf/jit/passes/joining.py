"""Joining the blocks of a step that reads scalars from the device, so that they are one block.

Each but the last ends at a read, and leaves its stores to the last. So all of them see the same
objects, and a load that one repeats from another has the same result.
"""

from typing import Any, NamedTuple

import attrs
import numpy as np

from cmdbuf.jit.ir import Block, Const, Effect, Location, Op, Opcode, Operand, Var, substituted

_MAKING = Effect.NEW_OBJECT, Effect.INITIALIZE, Effect.PURE, Effect.NEW_DATA
_REPEATABLE = Effect.GUARD, Effect.READ, Effect.PURE
_BLANK_ARRAYS = Const(np.empty), Const(np.zeros)


class Irregular(Exception):
    """The steps of a loop cannot be batched, and have to be called one by one. It says why."""


class Boundary(NamedTuple):
    """The end of a block other than the last. A loop can be left there, in mid-step."""

    position: int  # among the joined block's guarded operations
    outputs: list[Operand]
    settings: list[Op]  # of kernels' arguments, up to here


@attrs.define(eq=False)
class Joined:
    """A step as one block. Its guarded part has all that changes nothing, and so makes objects."""

    block: Block
    boundaries: list[Boundary] = attrs.Factory(list)
    reads: list[Var] = attrs.Factory(list)  # the arrays of one item that are read into
    renamed: dict[Var, Var] = attrs.Factory(dict)  # each repeated result, with the first

    def operand(self, operand: Any) -> Any:
        """Return an operand of one of the blocks as the joined block has it."""
        return substituted(operand, lambda leaf: self.renamed.get(leaf, leaf))

    def location(self, location: Location) -> Location:
        owner, holder = map(self.operand, (location.owner, location.holder))
        return location._replace(owner=owner, holder=holder)

    def op(self, op: Op) -> Op:
        if not self.renamed:
            return op
        location = op.location and self.location(op.location)
        return attrs.evolve(op, args=self.operand(op.expr).args, location=location)


def joined(blocks: list[Block]) -> Joined:
    """Join the blocks of a whole step. Raises Irregular."""
    _check(blocks)
    result, known = Joined(whole := Block(blocks[0].inputs)), dict[Operand, Op]()
    for block in blocks:
        *committed, end = block.committed
        making = (op for op in committed if op.effect in _MAKING)
        for op in map(result.op, [*_without_looks_at_reads(block, result.reads), *making]):
            first = known.setdefault(op.expr, op) if op.effect in _REPEATABLE else op
            if first is op or len(first.results) != len(op.results):
                whole.guarded.append(op)
            else:
                result.renamed.update(zip(op.results, first.results, strict=True))
        whole.committed += (result.op(op) for op in committed if op.effect not in _MAKING)
        whole.reads += map(result.location, block.reads)
        whole.event_lists += block.event_lists
        for made, fields in block.fields.items():
            whole.fields[made] = {key: result.operand(each) for key, each in fields.items()}
        outputs, settings = list(result.op(end).args), whole.find(Opcode.SET_ARGUMENTS)
        if block is not blocks[-1]:
            result.boundaries.append(Boundary(len(whole.guarded), outputs, settings))
    return result


def _check(blocks: list[Block]) -> None:
    if any(each.find(Opcode.CATCH) for each in blocks):
        raise Irregular("a step calls Python")
    if any(each.gives_event or each.find(Opcode.KEEP_ALIVE) for each in blocks):
        raise Irregular("a step keeps an event, or drops an object that may have a finalizer")
    for block in blocks[:-1]:
        if not block.find(Opcode.TRANSFER) or any(op.effect is Effect.WRITE for op in block.ops):
            raise Irregular("a step needs the device's work or its own stores to be done halfway")
    setters = [each for each in blocks if each.find(Opcode.SET_ARGUMENTS)]
    if any(e.changes_presets or (e.reads_presets and set(setters) - {e}) for e in blocks):
        raise Irregular("a launch takes arguments that an earlier part or step may have set")


def _without_looks_at_reads(block: Block, reads: list[Var]) -> list[Op]:
    """Add the block's reads to a list, and return its guarded part without their checks.

    Those look only at the layout of an array that is made in the same way each time.
    """
    made = {op.results[0]: op for op in block.guarded if op.results}
    own = list[Var]()
    for transfer in block.find(Opcode.TRANSFER):
        function, _, _, host, offset, *_ = transfer.args
        maker = made.get(host) if isinstance(host, Var) and host.item else None
        is_read = "read" in function.value.__name__  # type: ignore[union-attr]
        is_blank = maker and maker.args[0] in _BLANK_ARRAYS and not maker.uses
        if not (maker and is_read and is_blank and isinstance(offset, Const)) or host in own:
            raise Irregular("a step moves more than one number to or from an array on the host")
        own += maker.results
    reads += own
    derived = block.derived_from(own)
    looks = [op for op in block.guarded if not derived.isdisjoint(op.uses)]
    is_used = any(each in derived and each not in own for op in block.committed for each in op.uses)
    if is_used or any(op.effect not in (Effect.GUARD, Effect.READ) for op in looks):
        raise Irregular("a step uses an array before it reads into it")
    return [op for op in block.guarded if op not in looks] if looks else block.guarded
