"""Each pass, on a few operations of IR."""

import pyopencl as cl
import pytest

from cmdbuf.jit.ir import (
    ARGS,
    KEYWORDS,
    AnyKey,
    Block,
    Const,
    Effect,
    Location,
    Op,
    Opcode,
    Precedes,
    Var,
    attribute_of,
    infix,
)
from cmdbuf.jit.passes.atomicity import defer_signals, restore_order
from cmdbuf.jit.passes.carried import Aged, CarriedValues
from cmdbuf.jit.passes.history import History
from cmdbuf.jit.passes.hoisting import variant_ops
from cmdbuf.jit.passes.induction import repetition_of, unrepeated_ops
from cmdbuf.jit.passes.irregular import Irregular
from cmdbuf.jit.passes.liveness import delete_dead_variables
from cmdbuf.jit.passes.loop_body import loop_body_of
from cmdbuf.jit.passes.verify import verify


class Builder:
    """Writes a block as the recorder would."""

    def __init__(self):
        self.block, self._count = Block((ARGS, KEYWORDS)), 0
        self.ops = self.block.guarded

    def add(self, effect, expr, kind=None, **details):
        self._count += 1
        results = [Var(f"v{self._count}", kind)] if kind else []
        self.ops.append(Op.of(effect, expr, *results, **details))
        return next(iter(results), None)

    def item(self, owner, at, kind):
        location = Location(owner, at, False, owner, owner.type)
        self.block.reads.append(location)
        loaded = self.add(Effect.READ, Opcode.GET_ITEM(owner, Const(at)), kind, location=location)
        self.add(Effect.GUARD, Opcode.HAS_TYPE(loaded, Const(kind)))
        return loaded

    def compute(self, left, sign, right):
        return self.add(Effect.PURE, infix(left, sign, Const(right)), left.type)

    def allocate(self):
        expr = Opcode.ALLOCATE(Const(None), Const(cl.Buffer))
        return self.add(Effect.NEW_OBJECT, expr, cl.Buffer)

    def submit(self, *row):
        self.ops = self.block.committed
        self.add(Effect.DEVICE, Opcode.SUBMIT(Const(print), Opcode.TUPLE(*row)))

    def store(self, owner, key, value):
        location = Location(owner, key, False, owner, owner.type)
        self.add(Effect.WRITE, Opcode.SET_ITEM(owner, Const(key), value), location=location)

    def make(self, display, *parts):
        made = self.add(
            Effect.NEW_OBJECT, display(*parts), list if display is Opcode.LIST else tuple
        )
        self.block.fields[made] = {(False, at): each for at, each in enumerate(parts)}
        return made

    def end(self, *outputs):
        self.block.committed.append(Op.of(Effect.ANY, Opcode.RETURN(*outputs)))
        return verify(self.block)


class Step(Builder):
    """A loop's step, which keeps a state of this type in a dict."""

    def __init__(self, kind):
        super().__init__()
        self.number, self._variables = self.item(ARGS, 0, int), self.item(ARGS, 1, dict)
        self.state = self.item(self._variables, "state", kind)

    def analysed(self, state):
        self.store(self._variables, "state", state)
        body = loop_body_of([self.end(Const(None))], {})
        return body, CarriedValues(body)

    def repetition(self, state):
        return repetition_of(self.analysed(state)[1])


def opcodes(ops):
    return " ".join(each.opcode.name.lower() for each in ops)


def test_a_variable_is_deleted_after_its_last_use_and_never_before_the_submission():
    b = Builder()
    table, unused, number = b.item(ARGS, 0, dict), b.item(ARGS, 1, list), b.item(ARGS, 2, int)
    b.submit()
    b.store(table, "n", number)
    ops = verify(delete_dead_variables(b.end())).committed
    assert opcodes(ops) == "submit delete set_item delete return"
    assert (ops[1].uses, ops[3].uses) == ([unused], [table])


@pytest.mark.parametrize(
    ("precedes", "wanted"),
    [
        (Precedes.NONE, "submit set_item return"),
        (Precedes.SOME, "defer_signals submit set_item resume_signals return"),
        (Precedes.ALL, "set_item submit return"),
    ],
)
def test_signals_are_deferred_only_around_what_stays_reordered(precedes, wanted):
    b = Builder()
    table = b.item(ARGS, 0, dict)
    b.submit()
    b.store(table, "n", Const(1))
    b.block.committed[-1].precedes = precedes
    assert opcodes(defer_signals(restore_order(b.end())).committed) == wanted


def test_a_body_guards_that_no_store_adds_a_key():
    s = Step(float)
    table = s.item(ARGS, 2, dict)
    s.submit()
    s.store(table, "last", s.state)
    body, _ = s.analysed(s.state)
    assert Opcode.CONTAINS(Const("last"), table) in [op.expr for op in body.ops]
    assert list(body.stored.values()) == [s.state, s.state]


def test_a_step_that_gives_the_program_an_event_has_no_body():
    s = Step(float)
    s.submit()
    s.block.gives_event = True
    with pytest.raises(Irregular):
        s.analysed(s.state)


def test_only_what_depends_on_a_carried_value_stays_in_the_loop():
    s = Step(float)
    rate = s.item(ARGS, 2, float)
    half, following = s.compute(rate, "/", 2), s.compute(s.state, "*", 0.5)
    s.submit(half, following)
    body, carried = s.analysed(following)
    assert carried.changing == {s.number, s.state, following}
    assert carried.sources == {s.state: Aged(following, 1)}
    # The last step has computed the state, so its type needs no guard.
    assert (
        opcodes(variant_ops(body, carried, carried.changing)) == "get_item has_type get_item binary"
    )


def test_a_swap_repeats_with_period_two():
    s = Step(tuple)
    a, b = s.item(s.state, 0, list), s.item(s.state, 1, list)
    s.submit(a, b)
    assert s.repetition(s.make(Opcode.TUPLE, b, a)).period == 2


def test_after_a_period_only_the_guards_on_induction_variables_are_left():
    s = Step(tuple)
    a, b = s.item(s.state, 0, list), s.item(s.state, 1, list)
    s.submit(a, b)
    body, carried = s.analysed(s.make(Opcode.TUPLE, b, a))
    ops, inductions = variant_ops(body, carried, carried.changing), repetition_of(carried)[0]
    left = unrepeated_ops(ops, carried, inductions, set(), set())
    assert inductions == {s.number} and opcodes(left) == "get_item has_type" != opcodes(ops)


def test_a_buffer_that_two_states_hold_needs_a_ring_of_three():
    s = Step(tuple)
    latest, new = s.item(s.state, 0, cl.Buffer), s.allocate()
    s.submit(Opcode.HANDLE(new))
    state = s.make(Opcode.TUPLE, new, latest)
    history = History(*s.analysed(state))
    assert history.ring_sizes == {new: 3}
    *buffers, (made, op) = history.remaking()
    assert [each for each, _ in buffers] == [Aged(new, 1), Aged(new, 0)]
    assert (made, op.args) == (Aged(state, 0), (Aged(new, 0), Aged(new, 1)))


def test_a_state_that_keeps_growing_is_irregular():
    s = Step(tuple)
    s.submit()
    body, carried = s.analysed(s.make(Opcode.TUPLE, s.state))
    with pytest.raises(Irregular):
        History(body, carried)


def test_a_step_that_looks_into_a_new_object_is_irregular():
    s = Step(tuple)
    anywhere = Location(s.state, AnyKey.ITEM, False, s.state, tuple)
    index = attribute_of(s.number, "real")
    s.add(Effect.READ, Opcode.GET_ITEM(s.state, index), int, location=anywhere)
    s.submit()
    with pytest.raises(Irregular):
        s.analysed(s.make(Opcode.TUPLE, Const(1)))
