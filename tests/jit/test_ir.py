"""The IR prints itself, checks itself, and becomes the Python that it says."""

from types import SimpleNamespace

import pytest

from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.codegen.fragment import compile_fragment
from cmdbuf.jit.ir import (
    Block,
    Const,
    Effect,
    Location,
    Op,
    Opcode,
    Symbol,
    Var,
    attribute_of,
    infix,
    substituted,
    variables,
)
from cmdbuf.jit.passes.verify import MalformedBlock, verify
from cmdbuf.jit.runtime.fragment import Fragment, Raised

owner, old, new = Var("v1", SimpleNamespace), Var("v2", int), Var("v3", int)
PLACE = Location(owner, "v3", True, attribute_of(owner, "__dict__"), dict)
LOAD = Op.of(Effect.READ, attribute_of(owner, "v3"), old, line=SourceLine("a.py", 7))
GUARD = Op.of(Effect.GUARD, Opcode.HAS_TYPE(old, Const(int)))
ADD = Op.of(Effect.PURE, infix(old, "+", Const(1)), new)
STORE = Op.of(Effect.WRITE, Opcode.SET_ATTR(owner, Symbol("v3"), new), location=PLACE)
RETURN = Op.of(Effect.ANY, Opcode.RETURN(new))


def counter():
    """Return the block for `owner.v3 += 1`, whose attribute is named like one of its variables."""
    return Block((owner,), [LOAD, GUARD, ADD], [STORE, RETURN])


def test_a_block_prints_itself():
    assert str(counter()).splitlines() == [
        "block(v1):",
        "  # a.py:7",
        "  read       v2: int = get_attr(v1, v3)",
        "  guard      has_type(v2, int)",
        "  pure       v3: int = binary(v2, +, 1)",
        "  write      set_attr(v1, v3, v3)",
        "  any        return(v3)",
    ]


def test_a_symbol_is_no_variable():
    assert LOAD.uses == [owner] and variables(STORE.expr, ADD.expr) == [owner, new, old]
    assert substituted(LOAD.expr, lambda _: old) == attribute_of(old, "v3")


def test_constants_are_equal_by_identity():
    assert Const(shared := [1]) == Const(shared) != Const([1])


def test_a_block_runs_and_a_failed_guard_changes_nothing():
    run = compile_fragment(counter(), Fragment(()))
    assert run([state := SimpleNamespace(v3=4)]) == [5] and state.v3 == 5
    assert run([state := SimpleNamespace(v3=4.0)]) == 0 and state.v3 == 4
    assert run([SimpleNamespace()]) == -1


def test_a_residual_call_that_raises_gives_its_error():
    result = Var("v1")
    call = Op.of(Effect.ANY, Opcode.CATCH(Opcode.CALL(Const(int), Const("x"))), result)
    block = Block((), [], [call, Op.of(Effect.ANY, Opcode.RETURN(result))])
    (raised,) = compile_fragment(block, Fragment(()))([])
    assert type(raised) is Raised and type(raised.error) is ValueError


HANDLE = Op.of(Effect.GUARD, Opcode.HANDLE(owner))
DELETE = Op.of(Effect.ANY, Opcode.DELETE(owner))


@pytest.mark.parametrize(
    ("guarded", "committed", "rule"),
    [
        ([GUARD, LOAD, ADD], [RETURN], "has no value"),
        ([LOAD, ADD], [DELETE, STORE, RETURN], "has no value"),
        ([LOAD, ADD, ADD], [RETURN], "assigned twice"),
        ([LOAD, ADD, STORE], [RETURN], "an effect comes before a guard"),
        ([LOAD, ADD], [GUARD, RETURN], "a guard comes after an effect"),
        ([LOAD, ADD, HANDLE], [RETURN], "not been described"),
        ([LOAD, ADD], [Op.of(Effect.WRITE, STORE.expr), RETURN], "has no location"),
        ([LOAD, Op.of(Effect.PURE, infix(old, "+", 1), new)], [RETURN], "not of the IR"),
        ([LOAD, ADD], [RETURN, STORE], "one return"),
    ],
)
def test_a_malformed_block_is_refused(guarded, committed, rule):
    with pytest.raises(MalformedBlock, match=rule):
        verify(Block((owner,), guarded, committed))
