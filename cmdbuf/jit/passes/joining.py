"""Joining the blocks of a step that reads scalars from the device, so that they are one block.

Each but the last ends at a read, and leaves its stores to the last. So all of them see the same
objects, and a load that one repeats from another has the same result.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from cmdbuf.jit.ir import Block, Const, Effect, Location, Op, Opcode, Operand, Var, substituted
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.read_targets import KeptArrays, is_blank, target_of, without_early_uses

_MAKING = Effect.NEW_OBJECT, Effect.INITIALIZE, Effect.PURE, Effect.NEW_DATA
_REPEATABLE = Effect.GUARD, Effect.READ, Effect.PURE


class Boundary(NamedTuple):
    """The end of one of the blocks. The device can leave a step at any but the last."""

    position: int  # among the joined block's guarded operations
    commits: int  # among its committed ones
    outputs: list[Operand]


@attrs.define(eq=False)
class Joined:
    """A step as one block."""

    block: Block
    boundaries: list[Boundary] = attrs.Factory(list)
    end: Boundary = attrs.field(init=False)
    reads: list[Var] = attrs.Factory(list)  # an array of one item for each, in their order
    renamed: dict[Var, Var] = attrs.Factory(dict)  # each repeated result, with the first
    kept_arrays: KeptArrays = attrs.Factory(lambda: KeptArrays(set()))

    @property
    def awaited(self) -> list[Operand]:
        """The lists of events that its commands wait for."""
        lists = [each for op in self.block.find(Opcode.SUBMIT) for each in op.args[2:]]
        lists += (op.args[-2] for op in self.block.find(Opcode.TRANSFER))
        return [each for each in lists if each != Const(None)]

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


def joined(blocks: list[Block], same: Mapping[Var, Var], *, is_loop: bool) -> Joined:
    """Join the blocks of a whole step. Raises Irregular.

    If it `is_loop`, the making of its objects goes to the guarded part, since that changes nothing.
    `same` has variables that are to be guarded to hold the same object as an earlier one.
    """
    _check(blocks)
    kept = KeptArrays(_kept_targets(blocks))
    result, known = Joined(whole := Block(blocks[0].inputs), kept_arrays=kept), dict[Operand, Op]()
    for block in blocks:
        *committed, end = block.committed
        blank = _blank_targets(block)
        making = [op for op in committed if op.effect in _MAKING and is_loop]
        for given in *without_early_uses(block, blank), *making:
            for op in kept.rewritten(result.op(given), whole):
                _add_unless_known(op, result, known)
                for each in same.keys() & op.results:
                    first = result.operand(same[each])
                    whole.guarded.append(
                        Op.of(Effect.GUARD, Opcode.IS(result.operand(each), first))
                    )
                    result.renamed[each] = first
        for op in map(result.op, (op for op in committed if op not in making)):
            whole.committed.append(op)
            if op.opcode is Opcode.TRANSFER and (target := target_of(op)) in blank:
                result.reads.append(target)
            elif op.opcode is Opcode.TRANSFER:
                read, store = kept.read_into(target)
                whole.guarded.append(read)
                whole.committed.append(store)
                result.reads += read.results
        whole.reads += map(result.location, block.reads)
        whole.event_lists += block.event_lists
        whole.distinct |= block.distinct
        for made, fields in block.fields.items():
            whole.fields[made] = {key: result.operand(each) for key, each in fields.items()}
        outputs = list(result.op(end).args)
        result.boundaries.append(Boundary(len(whole.guarded), len(whole.committed), outputs))
    result.end = result.boundaries.pop()
    return result


def _add_unless_known(op: Op, result: Joined, known: dict[Operand, Op]) -> None:
    first = known.setdefault(op.expr, op) if op.effect in _REPEATABLE else op
    if first is op or len(first.results) != len(op.results):
        result.block.guarded.append(op)
    else:
        result.renamed.update(zip(op.results, first.results, strict=True))


def _blank_targets(block: Block) -> list[Var]:
    makers = {op.results[0]: op for op in block.guarded if op.results}
    targets = list(map(target_of, block.find(Opcode.TRANSFER)))
    return [each for each in targets if is_blank(makers.get(each)) and targets.count(each) == 1]


def _kept_targets(blocks: list[Block]) -> set[Var]:
    """Return the program's own arrays that are read into, as the joined block will name them."""
    targets = [
        target
        for block in blocks
        for target in map(target_of, block.find(Opcode.TRANSFER))
        if target not in _blank_targets(block)
    ]
    loads, known = Joined(Block(())), dict[Operand, Op]()
    for op in (op for block in blocks for op in block.guarded if targets):
        if op.effect is Effect.READ:
            _add_unless_known(loads.op(op), loads, known)
    found = set(map(loads.operand, targets))
    if not found <= loads.block.loads().keys():
        raise Irregular("it reads into an array that it has computed")
    return found


def _check(blocks: list[Block]) -> None:
    if any(each.find(Opcode.CATCH) for each in blocks):
        raise Irregular("it calls Python")
    if any(each.gives_event or each.find(Opcode.KEEP_ALIVE) for each in blocks):
        raise Irregular("it keeps an event, or drops an object that may have a finalizer")
    for block in blocks[:-1]:
        if not block.find(Opcode.TRANSFER) or any(op.effect is Effect.WRITE for op in block.ops):
            raise Irregular("it needs the device's work or its own stores to be done halfway")
    setters = [each for each in blocks if each.find(Opcode.SET_ARGUMENTS)]
    if any(e.changes_presets or (e.reads_presets and set(setters) - {e}) for e in blocks):
        raise Irregular("a launch takes arguments that an earlier part or step may have set")
