"""jit's tracer, made to account for every call and every store of a step."""

import dis
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

from cmdbuf.capture.proof.callees import CACHED, OUTPUT_PACKAGES, CallEffect, effect_of, unbound
from cmdbuf.capture.proof.calls import AccountedCall
from cmdbuf.capture.proof.computations import callee_of
from cmdbuf.capture.proof.dataflow import ValueNode
from cmdbuf.capture.proof.device import ProofDevice
from cmdbuf.capture.proof.operands import Operand, Unseen
from cmdbuf.capture.proof.parts import ProofEffects, ProofLifetimes, ProofObjects
from cmdbuf.capture.proof.recorder import ProofRecorder
from cmdbuf.capture.proof.state import EVERYTHING, holder_of
from cmdbuf.ir.graph import Graph
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.data import MISSING, lookup
from cmdbuf.jit.interpret.tracer import Tracer
from cmdbuf.jit.ir import Effect, Expr, Opcode, attribute_of, leaves, substituted
from cmdbuf.jit.models.pyopencl import library
from cmdbuf.jit.models.python.classes import class_attribute, special_method
from cmdbuf.jit.profile import OBJECT_LIMIT, limit_for
from cmdbuf.jit.runtime.signals import DeferredSignals
from cmdbuf.jit.trace.effects import Reference
from cmdbuf.jit.trace.evaluation import applied, call_of
from cmdbuf.jit.trace.objects import OWN_OBJECT
from cmdbuf.jit.trace.packages import NEVER
from cmdbuf.jit.trace.values import (
    AllEvents,
    Constant,
    Keywords,
    Method,
    Value,
    Variable,
    Virtual,
    concrete,
    current,
    is_plain,
    path_of,
)

_TYPE_TESTS = {*map(id, (getattr, hasattr, isinstance, type))}
# The function that has the effect of each opcode. Any other has that of an operator.
_FUNCTIONS: dict[Opcode, Any] = {Opcode.GET_ITEM: operator.getitem, Opcode.BOOL: len}


class ProofTracer(Tracer):
    """Requires each call that is not inlined to have a known effect."""

    objects_type, effects_type, lifetimes_type = ProofObjects, ProofEffects, ProofLifetimes
    recorder: ProofRecorder

    def __init__(self, recorder: ProofRecorder, graph: Graph, signals: DeferredSignals) -> None:
        super().__init__(ProofDevice(recorder, graph), "", signals)
        recorder.stack, recorder.may_catch = self.stack, self.may_catch
        # Each line's first call that might do anything.
        self.unseen: dict[SourceLine | None, str] = {}

    def may_catch(self) -> bool:
        """Return whether an exception here may be caught within the step."""
        exits = (each for frame in self.frames for each in frame.exits)
        return bool(self.stack.try_depth) or any(map(_may_swallow, exits))

    def _traced(self, function: Value, args: list[Value], keywords: Keywords) -> Value | None:
        if args and isinstance(function, Constant) and id(function.example) in _TYPE_TESTS:
            self.recorder.state.use_type(self.recorder.node_of(args[0]))
        return super()._traced(function, args, keywords)

    def _construct(self, kind: type, args: list[Value], keywords: Keywords) -> Value | None:
        """Follow the `__init__` of a class with slots or attribute hooks, on a real instance."""
        if virtual := super()._construct(kind, args, keywords):
            return virtual
        is_plain_object = lookup(kind, "__new__") is object.__new__ and not hasattr(kind, "__del__")
        initialize = special_method(self, Virtual(kind, {}), "__init__")
        if not (is_plain_object and initialize and effect_of(kind) is None):
            return None
        new = applied(object.__new__, Constant(kind))
        instance = self.recorder.make(new, Effect.NEW_OBJECT, f"a new {kind.__name__}")
        self.recorder.state.note_new(holder_of(instance.example, ""), ValueNode())
        self.call(initialize, [instance, *args], keywords)
        return instance

    def _is_worth_inlining(self, package: str, args: list[Value]) -> bool:
        return not (
            package in NEVER or package in sys.stdlib_module_names or package in OUTPUT_PACKAGES
        )

    def residual_call(self, function: Value, args: Sequence[Value], keywords: Keywords) -> Value:
        what, why = f"{path_of(function)}()", self.refusal
        self.effects.commit()
        give = self.objects.lend if library.only_borrows(function) else self.objects.materialize
        args, keywords = [*map(give, args)], {key: give(each) for key, each in keywords.items()}
        function = self.objects.materialize(function)
        make = partial(super().residual_call, function, args, keywords)
        if why and why.line:
            what = f"{what}, which cannot be followed since {why}"
        whole = call_of(function, args, keywords)
        return self._account_for(make, what, function, [*args, *keywords.values()], whole, keywords)

    def graph_break(self, what: str, expr: Expr) -> Value:
        self.effects.commit()
        expr = substituted(expr, self.objects.materialize)
        values, callee = leaves(expr), callee_of(expr)
        make = partial(self.recorder.graph_break, what, expr)
        is_attribute = expr.opcode is Opcode.GET_ATTR
        if self.recorder.aborted or (is_attribute and type(expr.args[0]) is Expr):  # of `super()`
            return self._result(make(), self.recorder.node_of(*values))
        if is_attribute:
            return self._attribute(make, what, expr.args[0], str(expr.args[1]))
        if callee is iter and (method := special_method(self, values[1], "__iter__")):
            return self.call(method, values[1:])
        is_search = expr.opcode is Opcode.CONTAINS
        if is_search and (method := special_method(self, values[1], "__contains__")):
            return self.call(method, values[::-1])
        if callee is setattr or callee is delattr:
            return self._set_attribute(make, what, *values[1:])
        if expr.opcode is Opcode.CALL:
            return self._account_for(make, what, values[0], values[1:])
        formats = expr.opcode is Opcode.BINARY and expr.args[1] == "%" and values[0].type is str
        function = format if formats else _FUNCTIONS.get(expr.opcode, operator.add)
        return self._account_for(make, what, Constant(function), values)

    def _account_for(
        self, make: Callable[[], Value], what: str, function: Value, values: Sequence[Value],
        whole: Expr | None = None, keywords: Collection[str] = (),
    ) -> Value:  # fmt: skip
        """Make a call, and note what it reads and writes. `whole` is its expression."""
        recorder = self.recorder
        if recorder.aborted:
            return self._result(make(), ValueNode())
        callee, receivers = unbound(concrete(function))
        operands = [(each, f"`{path_of(function)}`") for each in receivers] + _operands(values)
        effect = effect_of(callee, [each for each, _ in operands])
        given = recorder.node_of(*values)
        recorder.state.use(recorder.node_of(function), "the choice of a function")
        if effect is None:
            return self._unseen(make, what)
        if effect is CallEffect.LOOKS_UP:
            whole = whole or call_of(function, values)
            misses = _misses(callee)
            result = make()
            if _misses(callee) != misses:
                return self._unseen(lambda: result, f"{what}, which misses its cache at each step")
            read = recorder.state.note_read(whole, f"the result of {what}")
            recorder.state.use(given, what)
            return self._result(result, read)
        try:
            call = AccountedCall(recorder, what, callee, effect, operands, given, keywords)
        except Unseen as error:
            return self._unseen(make, f"{what}, which may run the code of {error}")
        try:
            result = make()
        except Exception:
            recorder.state.use(call.finish(None), "an exception")
            raise
        node = call.finish(concrete(result))
        if effect not in (CallEffect.REPORTS, CallEffect.FORMATS):
            recorder.may_raise(node)
        return self._result(result, node, keeps_length=call.picks)

    def _unseen(self, make: Callable[[], Value], what: str) -> Value:
        self.unseen.setdefault(self.recorder.state.line, what)
        return self._result(make(), ValueNode())

    def _result(self, result: Value, node: ValueNode, *, keeps_length: bool = False) -> Value:
        assert isinstance(result, Variable)
        if result.example is None or result.example is NotImplemented:
            return Constant(result.example)
        self.recorder.assign(result, node, keeps_length=keeps_length)
        return (
            self.recorder.specialize(result)
            if limit_for(result.example) == OBJECT_LIMIT
            else result
        )

    def _attribute(self, make: Callable[[], Value], what: str, owner: Value, name: str) -> Value:
        """Read an attribute by way of a descriptor or a hook."""
        thing, own = concrete(owner), holder_of(concrete(owner), "")
        has_hook = type(getattr(owner.type, "__getattribute__", None)) is FunctionType
        found = MISSING if has_hook else class_attribute(self, owner.type, name)
        is_own = isinstance(own, dict) and name in own and not hasattr(type(found), "__set__")
        if not has_hook and (is_own or (isinstance(own, dict) and name == "__dict__")):
            location = self.effects.location_of(
                Reference(owner, Constant(name), is_attribute=True)
            )  # as with a cached_property that has its value
            return self.recorder.load(attribute_of(owner, name), what, location=location)
        if not has_hook and not isinstance(thing, type):
            if owner.type is ModuleType:
                self.recorder.guard(Opcode.CONTAINS(Constant(name), Constant(own)))
                return self.call(Constant(own["__getattr__"]), [Constant(name)])
            if found is MISSING and (method := special_method(self, owner, "__getattr__")):
                return self.call(method, [owner, Constant(name)])
            if method := special_method(self, descriptor := Constant(found, what), "__get__"):
                return self.call(method, [descriptor, owner, Constant(owner.type)])
        effect = effect_of(type(thing))
        if effect is None:
            return self._unseen(make, f"`{what}`")
        result = make()
        is_method = unbound(concrete(result))[1] == [] and effect is not CallEffect.ENQUEUES
        cause = f"`{what}` may change from step to step"
        is_steady = callable(concrete(result)) or (not is_method and not is_plain(result))
        node = ValueNode(self.recorder.node_of(owner), cause=None if is_steady else cause)
        return self._result(result, node)

    def _set_attribute(
        self, make: Callable[[], Value], what: str, owner: Value, *rest: Value
    ) -> Value:
        """Set or delete an attribute of a class, a cell or an ordinary object."""
        state, thing = self.recorder.state, concrete(owner)
        name = concrete(rest[0])
        hooks = (getattr(owner.type, each) for each in ("__setattr__", "__delattr__"))
        has_setter = hasattr(type(getattr(owner.type, name, None)), "__set__")
        if FunctionType in map(type, hooks) or (has_setter and not isinstance(thing, type)):
            return self._unseen(make, what)
        holder = thing if isinstance(thing, type) else holder_of(thing, "")
        state.use(self.recorder.node_of(owner), "the choice of an object")
        state.before_writing(holder, f"what `{path_of(owner)}` holds")
        state.write(holder, name if rest[1:] else EVERYTHING, self.recorder.node_of(*rest))
        return self._result(make(), ValueNode())


def _operands(values: Sequence[Value]) -> list[Operand]:
    """Return the real objects. Of a list that is only lent, those are its items."""
    found: list[Operand] = []
    for value in map(current, values):
        if isinstance(value, Virtual) and not value.materialized:
            found += _operands([each for each in value.parts if not isinstance(each, AllEvents)])
        else:
            is_nameless = (path := path_of(value)).startswith(OWN_OBJECT)
            found.append(
                (concrete(value), "what the step has made" if is_nameless else f"`{path}`")
            )
    return found


def _misses(function: Any) -> int:
    return function.cache_info().misses if type(function) is CACHED else 0


def _may_swallow(leave: Value) -> bool:
    """Return whether an `__exit__` may return anything but a false constant."""
    function = leave.function.example if isinstance(leave, Method) else None
    if type(function) is not FunctionType:
        return False
    for before, each in pairwise(dis.get_instructions(function)):
        given = each if each.opname == "RETURN_CONST" else before
        if each.opname.startswith("RETURN_") and ("_CONST" not in given.opname or given.argval):
            return True
    return False
