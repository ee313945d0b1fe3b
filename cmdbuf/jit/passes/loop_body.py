"""Making a block into the body of a loop, which can run for many steps before any store is done."""

import struct
from collections.abc import Iterator

import attrs

from cmdbuf.jit.data import NUMBERS
from cmdbuf.jit.ir import (
    ARGS,
    AnyKey,
    Block,
    Const,
    Effect,
    Expr,
    Location,
    Op,
    Opcode,
    Operand,
    Var,
    attribute_of,
    infix,
    variables,
)

STATE, COUNTER = (Location(ARGS, at, False, ARGS, tuple) for at in range(2))  # as in loops/steps.py
IS_FLAG = Var("is_flag")  # an input of the loop: tells whether the C loop can read an answer
_MAKING = Effect.NEW_OBJECT, Effect.INITIALIZE, Effect.PURE, Effect.NEW_DATA
_pack_flag = struct.Struct("NN").pack


class Irregular(Exception):
    """The steps of a loop cannot be batched, and have to be called one by one."""


@attrs.define(eq=False)
class LoopBody:
    """One step of a loop, split into what changes nothing and what is done afterwards."""

    block: Block
    ops: list[Op]  # which change nothing
    row: Operand  # the bytes for the slots of its segment
    awaited: list[Operand]  # lists of events
    results: list[Operand]  # the next state, and the answer of a `cond`
    final_stores: dict[Location, Op]  # only the last step's are done
    logged_stores: list[Op]  # every step's are done, at the end
    aliases: list[tuple[Location, Location]]  # stores, with what may be the same by another name
    has_flag: bool = False  # whether the row ends with the place of the answer on the device

    @property
    def stored(self) -> dict[Location, Operand]:
        """Return what each step leaves for the next to read."""
        stores = {location: op.args[-1] for location, op in self.final_stores.items()}
        return stores | {STATE: self.results[0]}


def loop_body_of(block: Block) -> LoopBody:
    """Return the body for a block that is a whole step, with one submission. Raises Irregular."""
    submissions = block.find(Opcode.SUBMIT)
    if len(submissions) != 1 or block.find(Opcode.TRANSFER) or block.changes_presets:
        raise Irregular
    if block.gives_event or block.find(Opcode.KEEP_ALIVE):
        raise Irregular
    (result,), (_, row, *awaited) = block.committed[-1].uses, submissions[0].args
    stores = [op for op in block.committed if op.effect is Effect.WRITE]
    final = {
        op.location: op for op in stores if op.location and type(op.location.key) is not AnyKey
    }
    if any(each.holder_type is not list and type(each.key) not in (str, int) for each in final):
        raise Irregular
    logged = [op for op in stores if op.location not in final]
    aliases = list(_aliases(stores, block.reads, final))
    making = (op for op in block.committed if op.effect in _MAKING and subject(op) is not result)
    ops = [*block.guarded, *_store_guards(aliases, final), *making]
    results = list(block.fields[result].values())
    body = LoopBody(block, ops, row, awaited, results, final, logged, aliases)
    if results[1:]:
        _add_exit(body, results[1])
    _trim_counter(body, stores)
    return body


def subject(op: Op) -> Var | None:
    """Return the variable that an operation assigns, initializes, or checks the type of."""
    is_about_operand = op.effect is Effect.INITIALIZE or op.opcode is Opcode.HAS_TYPE
    return next(iter(op.uses if is_about_operand else op.results), None)


def _aliases(
    stores: list[Op], reads: list[Location], final: dict[Location, Op]
) -> Iterator[tuple[Location, Location]]:
    for store in filter(None, (op.location for op in stores)):
        for other in *reads, *final:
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


def _add_exit(body: LoopBody, answer: Operand) -> None:
    """End the loop on a false answer: by a guard if the host has it, and else by the device."""
    if not isinstance(answer, Var) or answer.type in NUMBERS:
        body.ops.append(Op.of(Effect.GUARD, Opcode.BOOL(answer)))
        return
    body.ops.append(Op.of(Effect.GUARD, Opcode.CALL(IS_FLAG, answer)))
    parts = {name: Var(f"flag_{name}") for name in ("base_data", "offset", "events")}
    for name, variable in parts.items():
        location = Location(answer, name, True, answer, object)
        body.ops.append(Op.of(Effect.READ, attribute_of(answer, name), variable, location=location))
    memory, offset, events = parts.values()
    body.ops.append(Op.of(Effect.READ, Opcode.DESCRIBE(memory)))
    place: Expr = Opcode.CALL(Const(_pack_flag), Opcode.HANDLE(memory), offset)
    body.row, body.awaited, body.has_flag = (
        infix(body.row, "+", place),
        [*body.awaited, events],
        True,
    )


def _trim_counter(body: LoopBody, stores: list[Op]) -> None:
    """Drop the guard on the step's number, and its load if it is unused: steps may be alike."""
    load = next(op for op in body.ops if op.location == COUNTER)
    counter = subject(load)
    ops = [op for op in body.ops if op is load or subject(op) is not counter]
    is_used = counter in variables(*body.results, *(op.expr for op in ops + stores))
    body.ops = [op for op in ops if is_used or op is not load]
