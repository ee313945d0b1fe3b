"""Materializing virtual objects, where the program or a residual call is about to have them."""

import weakref
from collections.abc import Generator, Iterable
from types import CellType, FunctionType
from typing import Any, TypeVar

import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.data import DICTS
from cmdbuf.jit.ir import Effect, Expr, Opcode, Symbol, Var, attribute_of, method_call
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.resume import skipped_on_resume
from cmdbuf.jit.trace.values import (
    MAKERS,
    NONE,
    Constant,
    Method,
    Value,
    Variable,
    Virtual,
    current,
    is_plain,
)

OWN_OBJECT = "<new "  # how the path of an object that the function has made begins

_Result = TypeVar("_Result")
_Making = Generator[Value, Value, _Result]  # yields each part, and is sent it once it is made


class Materializer:
    """Makes virtual objects real, and notes which kernels and events the program gets."""

    def __init__(self, recorder: TraceRecorder) -> None:
        self.recorder = recorder
        self.shared_kernels: dict[cl.Kernel, str] = {}  # from `program.name`, each with its site
        self.unseen_kernels: set[cl.Kernel] = set()  # those of them that only one call has
        self.shared_events: set[Var] = set()  # for which a replay may give its segment's last
        self.dict_iterators: list[weakref.ref[Virtual]] = []
        self._count = 0

    def materialize(self, value: Value) -> Value:
        """Return a value with all that is virtual in it made.

        This keeps a stack of its own, since a linked structure may be deeper than Python's.
        """
        stack, made = [self._making(value)], None
        while stack:
            try:
                stack.append(self._making(stack[-1].send(made)))  # type: ignore[arg-type]
                made = None
            except StopIteration as end:
                stack.pop()
                made = end.value
        assert made is not None
        return made

    def show(self, value: Value) -> Value:
        """Materialize a value for a callee that keeps no kernel."""
        return value if isinstance(value, Constant) else self.materialize(value)

    def lend(self, value: Value) -> Value:
        """Materialize a value for a callee that keeps nothing, and changes no list."""
        value = current(value)
        if isinstance(value, Virtual) and value.type is list:
            parts = [e if isinstance(e, Variable) else self.materialize(e) for e in value.parts]
            return Virtual(list, parts)
        return value if isinstance(value, Variable) else self.show(value)

    def open_dict_iterators(self) -> list[Virtual]:
        """Return the iterators over dicts that are still virtual, and have not ended."""
        living = (each() for each in self.dict_iterators)
        found = [e for e in living if e and not e.materialized and e.parts[1] is not NONE]
        self.dict_iterators = list(map(weakref.ref, found))
        return found

    def show_event(self, event: Value) -> None:
        """Note that the program gets an event, which therefore has to be its command's own."""
        recorder = self.recorder
        self._note_event()
        if isinstance(event, Variable) and event.var in self.shared_events:
            recorder.profile.keeps_events = True
            if event.var in recorder.replayed and event.example is not None:
                # A replay has lost its own. This one is at least distinct, and ends no sooner.
                recorder.replayed.remove(event.var)
                event.example = cl.enqueue_marker(event.example.command_queue, [event.example])

    @skipped_on_resume
    def _note_event(self) -> None:
        self.recorder.block.gives_event = True

    def note_unseen(self, constant: Any) -> None:
        """Note that nothing but one call has a program's attribute, which may be a new kernel."""
        if type(constant) is cl.Kernel and constant in self.shared_kernels:
            self.unseen_kernels.add(constant)

    def _stop_sharing(self, constant: Any) -> None:
        """Note that the program gets a kernel. It may rely on its arguments, so none shares it."""
        if type(constant) is tuple and self.shared_kernels:
            for each in constant:
                self._stop_sharing(each)
        elif type(constant) is cl.Kernel and (site := self.shared_kernels.get(constant)):
            self.recorder.profile.expect_change(site)
            self.recorder.abort(f"it keeps a new kernel, {site}")
            self.recorder.voids_others = True

    def _making(self, value: Value) -> _Making[Value]:
        if isinstance(value, Method):
            owner = yield value.owner
            if not value.made:
                value.made.append(self._make(method_call(value.function, "__get__", owner)))
            return value.made[0]
        if isinstance(value, Constant):
            self._stop_sharing(value.example)
        if not isinstance(value, Virtual):
            if issubclass(value.type, cl.Event):
                self.show_event(value)
            return value
        if not value.materialized:
            yield from self._make_virtual(value)
        assert value.materialized is not None
        if not issubclass(value.type, tuple):
            value.parts = None
        return value.materialized

    def _make_virtual(self, value: Virtual) -> _Making[None]:
        kind, parts = value.type, value.parts
        if kind is FunctionType:
            yield from self._make_function(value)
        elif kind is slice or issubclass(kind, tuple):
            effect = Effect.PURE if is_plain(value) else Effect.NEW_OBJECT
            made = Virtual(kind, (yield from _each(parts)))
            if not value.materialized:  # a part may lead back to it
                value.materialized = self._make(Opcode.VALUE(made), effect)
                self._note_fields(value.materialized, made)
        elif kind in MAKERS:
            made = Virtual(kind, (yield from _each(parts)))
            effect = Effect.NEW_DATA if kind is set else Effect.NEW_OBJECT  # guards read a set
            value.materialized = value.materialized or self._make(Opcode.VALUE(made), effect)
        elif value.is_events:
            value.materialized = self._make(Opcode.VALUE(value))
            self._note_event_list(value.materialized)
        elif kind is list and is_plain(value) and not any(isinstance(e, Virtual) for e in parts):
            value.materialized = self._make(Opcode.VALUE(value), Effect.NEW_DATA)
            self._note_fields(value.materialized, value)
        else:
            yield from self._make_and_initialize(value)

    def _make_and_initialize(self, value: Virtual) -> _Making[None]:
        """Make an empty object first and fill it afterwards, since a part may lead back to it."""
        kind, parts = value.type, value.parts
        is_container = kind in (list, *DICTS, CellType)
        empty = applied(kind) if is_container else applied(object.__new__, Constant(kind))
        made = value.materialized = self._make(empty)
        if issubclass(kind, Array) and isinstance(events := parts.get("events"), Virtual):
            events.is_events = events.type is list
        if kind is list:
            filled = Virtual(list, (yield from _each(parts)))
        else:
            filled = Virtual(
                dict, dict(zip(parts, (yield from _each(parts.values())), strict=True))
            )
        self._note_fields(made, filled)
        if kind in (list, *DICTS):
            self._initialize(method_call(made, "extend" if kind is list else "update", filled))
        elif kind is CellType:
            for name, contents in filled.parts.items():
                self._initialize(Opcode.SET_ATTR(made, Symbol(name), contents))
        elif kind.__setattr__ is object.__setattr__:  # type: ignore[comparison-overlap]
            self._initialize(Opcode.SET_ATTR(made, Symbol("__dict__"), filled))
        else:
            self._initialize(method_call(attribute_of(made, "__dict__"), "update", filled))

    def _make_function(self, value: Virtual) -> _Making[None]:
        names = "__code__", "__globals__", "__defaults__", "__closure__", "__kwdefaults__"
        parts = [value.parts[name] for name in names]  # first, since materializing clears them
        code, namespace, defaults, closure, by_keyword = yield from _each(parts)
        if not value.materialized:  # it may be in a cell of its own
            made = self._make(applied(FunctionType, code, namespace, NONE, defaults, closure))
            value.materialized = made
            if by_keyword is not NONE:
                self._initialize(Opcode.SET_ATTR(made, Symbol("__kwdefaults__"), by_keyword))

    def _make(self, expr: Expr, effect: Effect = Effect.NEW_OBJECT) -> Variable:
        self._count += 1
        return self.recorder.make(expr, effect, f"{OWN_OBJECT}object {self._count}>")

    def _initialize(self, expr: Expr) -> None:
        self.recorder.do(expr, Effect.INITIALIZE)

    @skipped_on_resume
    def _note_event_list(self, made: Variable) -> None:
        self.recorder.block.event_lists.append(made.var)

    @skipped_on_resume
    def _note_fields(self, made: Variable, filled: Virtual) -> None:
        if made.type is slice:
            return
        is_attribute = made.type not in (filled.type, *DICTS)
        pairs: Any = filled.parts.items() if filled.type is dict else enumerate(filled.parts)
        fields = {(is_attribute, key): self.recorder.lower(each) for key, each in pairs}
        if issubclass(made.type, tuple):
            names = enumerate(getattr(made.type, "_fields", ()))
            fields |= {(True, name): fields[False, at] for at, name in names}
        self.recorder.block.fields[made.var] = fields


def _each(parts: Iterable[Value]) -> _Making[list[Value]]:
    made = []
    for part in parts:
        made.append((yield part))  # a comprehension cannot yield
    return made
