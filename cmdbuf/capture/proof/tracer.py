"""jit's tracer, made to account for every call and every store of a step."""

import dis
import operator
import re
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

from pyopencl.array import Array

from cmdbuf.capture.proof.callees import CACHED, OUTPUT_PACKAGES, Effect, effect_of, unbound
from cmdbuf.capture.proof.calls import Call
from cmdbuf.capture.proof.dataflow import Node
from cmdbuf.capture.proof.device import ProofDevice
from cmdbuf.capture.proof.operands import Operand, Unseen
from cmdbuf.capture.proof.recorder import ProofTape
from cmdbuf.capture.proof.state import EVERYTHING, holder_of
from cmdbuf.ir.graph import Graph
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.interpret.tracer import Tracer
from cmdbuf.jit.ir import Role, Spot
from cmdbuf.jit.models.pyopencl import library
from cmdbuf.jit.models.python.attributes import lookup
from cmdbuf.jit.profile import OBJECT_PATIENCE, patience_for
from cmdbuf.jit.runtime.fragment import OWN_OBJECT
from cmdbuf.jit.runtime.signals import Postponed
from cmdbuf.jit.trace.effects import Place
from cmdbuf.jit.trace.evaluation import call_template, path_of
from cmdbuf.jit.trace.lifetimes import path_at
from cmdbuf.jit.trace.packages import NEVER
from cmdbuf.jit.trace.values import (
    DICTS,
    MISSING,
    Built,
    Constant,
    Keywords,
    Method,
    Spread,
    Value,
    Variable,
    concrete,
    current,
    is_plain,
    variables_in,
)

_ATTRIBUTE = re.compile(r"\{\}\.(\w+)")
_TYPE_TESTS = {*map(id, (getattr, hasattr, isinstance, type))}
_SPECIAL_METHODS = {"iter({})": "__iter__", "{} in {}": "__contains__"}
# The function that stands for each of the tracer's templates. Any other is an operator.
_FUNCTIONS: dict[str, Any] = {
    "{}[{}]": operator.getitem,
    "iter({})": iter,
    "next({}, {})": next,
    "{}.pop({})": dict.pop,
    "dict(**{})": dict,
    "{{**{}}}": dict,
    "bool({})": len,
    "{}.release()": Array.finish,
    "({} % {})": format,
}


class ProofTracer(Tracer):
    """Stores are done at once, and a call that is not followed has to be of a known effect."""

    tape: ProofTape

    def __init__(self, tape: ProofTape, graph: Graph, interrupts: Postponed) -> None:
        super().__init__(tape, False, "", interrupts)
        self.device, tape.tracer = ProofDevice(tape, graph), self
        # Each line's first call that might do anything.
        self.unseen: dict[SourceLine | None, str] = {}

    def may_catch(self) -> bool:
        """Return whether an exception here may be caught within the step."""
        exits = (each for frame in self.frames for each in frame.exits)
        return bool(self.tries) or any(map(_may_swallow, exits))

    # Stores.

    def store(self, place: Place, value: Value, *, resizes: bool = False) -> None:
        self.members.clear()
        if resizes and place.owner.kind in DICTS:
            self.commit()  # for the iterators over it
        kinds = (Array, *self.device.memory_kinds)
        is_result = any(issubclass(each.kind, kinds) for each in variables_in(value))
        path = f"`{path_at(place)}`" if place.key else ""
        self.tape.store(place, self.escape(value), path, is_result=is_result)

    def replace(self, place: Place, value: Value, peek: str, *, resizes: bool) -> None:
        self.store(place, value, resizes=resizes)

    def adds_key(self, place: Place) -> bool:
        owner, key = concrete(place.owner), concrete(place.key or place.owner)
        return key not in owner if isinstance(owner, dict) else not -len(owner) <= key < len(owner)

    def _item_place(self, owner: Value, key: Value) -> Place | None:
        """Take any key of a dict, whose hash and equality Python requires to be fixed.

        Leave an index from the end as it is, or the list's length would become a branch.
        """
        if owner.kind is list and isinstance(owner, Variable) and key.kind is int:
            return Place(owner, key)
        if place := super()._item_place(owner, key):
            return place
        is_lookup = owner.kind in DICTS and not isinstance(owner, Built)
        return Place(owner, self.tape.as_key(self.escape(key))) if is_lookup else None

    def _stop_sharing(self, constant: Any) -> None:
        """No kernel is shared, since no call is replayed."""

    # Calls.

    def _traced(self, function: Value, args: list[Value], keywords: Keywords) -> Value | None:
        if args and isinstance(function, Constant) and id(function.now) in _TYPE_TESTS:
            self.tape.state.use_type(self.tape.node_of(args[0]))
        return super()._traced(function, args, keywords)

    def _construct(self, kind: type, args: list[Value], keywords: Keywords) -> Value | None:
        """Follow the `__init__` of a class with slots or attribute hooks, on a real instance."""
        if built := super()._construct(kind, args, keywords):
            return built
        is_plain_object = lookup(kind, "__new__") is object.__new__ and not hasattr(kind, "__del__")
        initialize = self.special_method(Built(kind, {}), "__init__")
        if not (is_plain_object and initialize and effect_of(kind) is None):
            return None
        parts = map(Constant, (object.__new__, kind))
        instance = self.tape.make(Role.COMPUTE, f"a new {kind.__name__}", "{}({})", *parts)
        self.tape.state.note_new(holder_of(instance.now, ""), Node())
        self.call(initialize, [instance, *args], keywords)
        return instance

    def _is_worth_entering(self, package: str, args: list[Value]) -> bool:
        return not (
            package in NEVER or package in sys.stdlib_module_names or package in OUTPUT_PACKAGES
        )

    def call_out(self, function: Value, args: Sequence[Value], keywords: Keywords) -> Value:
        what, why = f"{path_of(function)}()", self.refusal
        self.commit()
        give = self.lend if library.only_borrows(function) else self.escape
        args, keywords = [*map(give, args)], {key: give(each) for key, each in keywords.items()}
        function = self.escape(function)
        make = partial(super().call_out, function, args, keywords)
        if why and why.line:
            what = f"{what}, which cannot be followed since {why}"
        whole = call_template(function, args, keywords)
        return self._account_for(make, what, function, [*args, *keywords.values()], whole, keywords)

    def hand_over(self, what: str, template: str, *values: Value) -> Value:
        self.commit()
        values = tuple(map(self.escape, values))
        make = partial(self.tape.hand_over, what, template, *values)
        if self.tape.abandoned or template.startswith("super("):
            return self._result(make(), self.tape.node_of(*values))
        if found := _ATTRIBUTE.fullmatch(template):
            return self._attribute(make, what, values[0], found[1])
        name = _SPECIAL_METHODS.get(template)
        if name and (method := self.special_method(values[-1], name)):
            return self.call(method, values[::-1])
        if template.startswith(("setattr(", "delattr(")):
            return self._set_attribute(make, what, *values)
        if template.startswith("{}("):
            return self._account_for(make, what, values[0], values[1:])
        is_text = template != "({} % {})" or values[0].kind is str
        function = _FUNCTIONS.get(template, operator.add) if is_text else operator.add
        return self._account_for(make, what, Constant(function), values)

    def _account_for(
        self, make: Callable[[], Value], what: str, function: Value, values: Sequence[Value],
        whole: tuple[Any, ...] = (), keywords: Collection[str] = (),
    ) -> Value:  # fmt: skip
        """Make a call, and note what it reads and writes. `whole` is its template and values."""
        tape = self.tape
        if tape.abandoned:
            return self._result(make(), Node())
        callee, receivers = unbound(concrete(function))
        operands = [(each, f"`{path_of(function)}`") for each in receivers] + _operands(values)
        effect = effect_of(callee, [each for each, _ in operands])
        given = tape.node_of(*values)
        tape.state.use(tape.node_of(function), "the choice of a function")
        if effect is None:
            return self._unseen(make, what)
        if effect is Effect.LOOKS_UP:
            misses = _misses(callee)
            result = make()
            if _misses(callee) != misses:
                return self._unseen(lambda: result, f"{what}, which misses its cache at each step")
            read = tape.state.note_read(whole[0], map(concrete, whole[1:]), f"the result of {what}")
            tape.state.use(given, what)
            return self._result(result, read)
        try:
            call = Call(tape, what, callee, effect, operands, given, keywords)
        except Unseen as error:
            return self._unseen(make, f"{what}, which may run the code of {error}")
        try:
            result = make()
        except Exception:
            tape.state.use(call.finish(None), "an exception")
            raise
        node = call.finish(concrete(result))
        if effect not in (Effect.REPORTS, Effect.FORMATS):
            tape.may_raise(node)
        return self._result(result, node, keeps_length=call.picks)

    def _unseen(self, make: Callable[[], Value], what: str) -> Value:
        self.unseen.setdefault(self.tape.state.line, what)
        return self._result(make(), Node())

    def _result(self, result: Value, node: Node, *, keeps_length: bool = False) -> Value:
        assert isinstance(result, Variable)
        if result.now is None or result.now is NotImplemented:
            return Constant(result.now)
        self.tape.assign(result, node, keeps_length=keeps_length)
        return self.tape.pin(result) if patience_for(result.now, "") == OBJECT_PATIENCE else result

    def _attribute(self, make: Callable[[], Value], what: str, owner: Value, name: str) -> Value:
        """Read an attribute by way of a descriptor or a hook."""
        thing, own = concrete(owner), holder_of(concrete(owner), "")
        has_hook = type(getattr(owner.kind, "__getattribute__", None)) is FunctionType
        found = MISSING if has_hook else self.of_class(owner.kind, name)
        is_own = isinstance(own, dict) and name in own and not hasattr(type(found), "__set__")
        if not has_hook and (is_own or (isinstance(own, dict) and name == "__dict__")):
            spot = Spot("", name, is_attribute=True)  # as with a cached_property that has its value
            return self.tape.load(f"{{}}.{name}", owner, path=what, spot=spot)
        if not has_hook and not isinstance(thing, type):
            if owner.kind is ModuleType:
                self.tape.decide("{} in {}", Constant(name), Constant(own))
                return self.call(Constant(own["__getattr__"]), [Constant(name)])
            if found is MISSING and (method := self.special_method(owner, "__getattr__")):
                return self.call(method, [owner, Constant(name)])
            if method := self.special_method(descriptor := Constant(found, what), "__get__"):
                return self.call(method, [descriptor, owner, Constant(owner.kind)])
        effect = effect_of(type(thing))
        if effect is None:
            return self._unseen(make, f"`{what}`")
        result = make()
        is_method = unbound(concrete(result))[1] == [] and effect is not Effect.ENQUEUES
        cause = f"`{what}` may change from step to step"
        is_steady = callable(concrete(result)) or (not is_method and not is_plain(result))
        node = Node(self.tape.node_of(owner), cause=None if is_steady else cause)
        return self._result(result, node)

    def _set_attribute(
        self, make: Callable[[], Value], what: str, owner: Value, *rest: Value
    ) -> Value:
        """Set or delete an attribute of a class, a cell or an ordinary object."""
        state, thing = self.tape.state, concrete(owner)
        name = concrete(rest[0]) if rest else "cell_contents"
        hooks = (getattr(owner.kind, each) for each in ("__setattr__", "__delattr__"))
        has_setter = hasattr(type(getattr(owner.kind, name, None)), "__set__")
        if FunctionType in map(type, hooks) or (has_setter and not isinstance(thing, type)):
            return self._unseen(make, what)
        holder = thing if isinstance(thing, type) else holder_of(thing, "")
        state.use(self.tape.node_of(owner), "the choice of an object")
        state.before_writing(holder, f"what `{path_of(owner)}` holds")
        state.write(holder, name if rest[1:] else EVERYTHING, self.tape.node_of(*rest))
        return self._result(make(), Node())


def _operands(values: Sequence[Value]) -> list[Operand]:
    """Return the real objects. Of a list that is only lent, those are its items."""
    found: list[Operand] = []
    for value in map(current, values):
        if isinstance(value, Built) and not value.escaped:
            found += _operands([each for each in value.parts if not isinstance(each, Spread)])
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
    function = leave.function.now if isinstance(leave, Method) else None
    if type(function) is not FunctionType:
        return False
    for before, each in pairwise(dis.get_instructions(function)):
        given = each if each.opname == "RETURN_CONST" else before
        if each.opname.startswith("RETURN_") and ("_CONST" not in given.opname or given.argval):
            return True
    return False
