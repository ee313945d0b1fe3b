"""Making a step into the body of a loop, which can run for many steps before any store is done."""

from collections.abc import Iterator, Mapping

import attrs

from cmdbuf.jit.ir import ARGS, AnyKey, Block, Const, Effect, Location, Op, Opcode, Operand, Var
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.joining import Joined, joined

ITEM = Location(ARGS, 0, False, ARGS, tuple)  # a step's one argument


@attrs.define(eq=False)
class LoopBody:
    """One step of a loop, split into what changes nothing and what is done afterwards."""

    step: Joined
    ops: list[Op]  # which change nothing
    final_stores: dict[Location, Op]  # only the last step's are done
    logged_stores: list[Op]  # every step's are done, at the end
    aliases: list[tuple[Location, Location]]  # stores, with what may be the same by another name

    @property
    def block(self) -> Block:
        return self.step.block

    @property
    def stored(self) -> dict[Location, Operand]:
        """Return what each step leaves for the next to read."""
        return {location: op.args[-1] for location, op in self.final_stores.items()}


def loop_body_of(blocks: list[Block], same: Mapping[Var, Var]) -> LoopBody:
    """Return the body for the blocks of a step after which the loop goes on. Raises Irregular."""
    block = (step := joined(blocks, same, is_loop=True)).block
    if not (submissions := block.find(Opcode.SUBMIT)) or (submissions[1:] and not step.reads):
        raise Irregular("its commands are not one submission")
    stores = [op for op in block.committed if op.effect is Effect.WRITE]
    final = {
        op.location: op for op in stores if op.location and type(op.location.key) is not AnyKey
    }
    if any(each.holder_type is not list and type(each.key) not in (str, int) for each in final):
        raise Irregular("it stores by a key that is neither a string nor an int")
    logged = [op for op in stores if op.location not in final]
    pairs = _aliases(stores, block.reads, final)
    aliases = [pair for pair in pairs if not {each.owner for each in pair} <= block.distinct]
    ops = [*block.guarded, *_store_guards(aliases, final)]
    return LoopBody(step, ops, final, logged, aliases)


def subject(op: Op) -> Var | None:
    """Return the variable that an operation assigns or initializes."""
    return next(iter(op.uses if op.effect is Effect.INITIALIZE else op.results), None)


def _aliases(
    stores: list[Op], reads: list[Location], final: dict[Location, Op]
) -> Iterator[tuple[Location, Location]]:
    for store in filter(None, (op.location for op in stores)):
        for other in dict.fromkeys([*reads, *final]):
            if other.holder_type is store.holder_type and (
                store not in final or (other != store and other.key in (AnyKey.ITEM, store.key))
            ):
                yield store, other


def _store_guards(
    aliases: list[tuple[Location, Location]], final: dict[Location, Op]
) -> Iterator[Op]:
    """Guard that a step finds a store only where it was made, and that no store adds a key."""
    conditions = [Opcode.NOT(Opcode.IS(other.holder, store.holder)) for store, other in aliases]
    for _, key, _, holder, holder_type in final:
        if holder_type is dict:
            conditions.append(Opcode.CONTAINS(Const(key), holder))
        elif holder_type is not list:
            conditions.append(Opcode.CALL(Const(hasattr), holder, Const(key)))
    return (Op.of(Effect.GUARD, each) for each in dict.fromkeys(conditions))
