"""The rules of the IR, as a pass that changes nothing. The tests run it on every block."""

from collections.abc import Iterator
from typing import Any

from cmdbuf.jit.ir import Block, Const, Effect, Expr, Op, Opcode, Symbol, Var

_HARMLESS = Effect.GUARD, Effect.READ, Effect.PURE, Effect.NEW_DATA, Effect.NEW_OBJECT
_OF_BUFFERS = Opcode.TRAITS, Opcode.HANDLE, Opcode.SPACE


class MalformedBlock(AssertionError):
    """The tracer or a pass has broken a rule of the IR."""


def verify(block: Block) -> Block:
    """Return the block, or raise MalformedBlock."""
    defined, live, described = set(block.inputs), set(block.inputs), set[Var]()

    def require(condition: object, op: Op | None, rule: str) -> None:
        if not condition:
            raise MalformedBlock(f"{rule}: {op}\n{block}")

    for op in block.guarded:
        require(op.effect in _HARMLESS, op, "an effect comes before a guard")
    for op in block.committed:
        require(op.effect is not Effect.GUARD, op, "a guard comes after an effect")
    for op in block.ops:
        for each in _within(op.expr):
            require(type(each) in (Var, Const, Symbol, Expr), op, "an operand is not of the IR")
            require(type(each) is not Var or each in live, op, "a variable has no value")
            if type(each) is Expr and each.opcode in _OF_BUFFERS:
                require(each.args[0] in described, op, "a buffer has not been described")
        require(defined.isdisjoint(op.results), op, "a variable is assigned twice")
        require(op.location or op.effect is not Effect.WRITE, op, "a store has no location")
        defined.update(op.results)
        live.update(op.results)
        if op.opcode is Opcode.DELETE:
            live.difference_update(op.uses)
        elif op.opcode in (Opcode.DESCRIBE, Opcode.ALLOCATE):
            described.update(op.results or op.uses)
    returns = block.find(Opcode.RETURN)
    require(returns and returns == block.committed[-1:], None, "it does not end with one return")
    return block


def _within(operand: Any) -> Iterator[Any]:
    """Yield an operand, and all that it is made of."""
    yield operand
    for each in operand.args if type(operand) is Expr else ():
        yield from _within(each)
