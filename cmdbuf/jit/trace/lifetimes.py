"""Ending a fragment where the function lets go of an object that may have a finalizer."""

from collections.abc import Sequence
from weakref import getweakrefcount

from cmdbuf.jit.data import NUMBERS, is_data_type
from cmdbuf.jit.ir import Expr, Opcode, Var
from cmdbuf.jit.trace.effects import Reference, SideEffects
from cmdbuf.jit.trace.evaluation import applied, evaluated
from cmdbuf.jit.trace.finalizers import may_finalize
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.resume import logged
from cmdbuf.jit.trace.stack import CallStack
from cmdbuf.jit.trace.values import NONE, Constant, Value, Variable, concrete, variables_in


class Lifetimes:
    """Sees to it that a finalizer runs where it would in plain Python."""

    def __init__(self, recorder: TraceRecorder, effects: SideEffects, stack: CallStack) -> None:
        self.recorder, self._effects, self._stack = recorder, effects, stack

    def let_go(self) -> None:
        """End the fragment if the function has dropped what may have a finalizer."""
        recorder = self.recorder
        if recorder.watch.watched and self._stack.rules.is_observable:
            if recorder.is_about_to_raise:  # which is for an operation of the function's to do
                return
            self._effects.trusted_attributes.clear()
            if dead := recorder.query(recorder.watch.dead):
                self._effects.end_fragment(self._held_without(dead))

    @logged
    def _held_without(self, dead: Sequence[Var]) -> frozenset[Var]:
        """Return the variables that stay where they were read from, and so need no watching."""
        block = self.recorder.block
        loaded = frozenset(block.loads())
        return loaded - block.derived_from(dead) if loaded.isdisjoint(dead) else frozenset()

    def replace(self, target: Reference, value: Value, peek: Expr, *, resizes: bool) -> None:
        """Defer a store that may run the finalizer of what was there.

        `peek` reads what is there, or None, and runs none of the program's code.
        """
        recorder, owner = self.recorder, target.owner
        if self._stack.rules.is_observable:
            self.let_go()
            given = (each for each in variables_in(value) if not is_data_type(each.type))
            kept = [each for each in given if recorder.query(may_finalize, each)]
            for each in *kept, self._doomed_at(target, peek, value.type, kept):
                if each:
                    recorder.watch_for_finalizer(each)
            if kept and isinstance(owner, Variable) and self._may_be_last(owner):
                recorder.watch_for_finalizer(owner)
        self._effects.store(target, value, resizes=resizes)

    @logged
    def _may_be_last(self, reference: Variable) -> bool:
        return reference.var in self.recorder.watch.examined

    @logged
    def _doomed_at(
        self, target: Reference, peek: Expr, new_type: type, kept: list[Variable]
    ) -> Variable | None:
        """Return what a store replaces, if its finalizer may run."""
        recorder, watched = self.recorder, self.recorder.watch.watched
        old, gaining, stored = evaluated(peek), set(), [*kept]
        for store in self._effects.stores if watched else ():
            if found := [each for each in variables_in(store.value) if each.var in watched]:
                stored += found
                gaining.add(id(concrete(store.target.owner)))
        if not (kept or may_finalize(old, (), gaining)):
            self._require_no_finalizer(target, peek, {type(old), new_type})
            return None
        # What was taken from it and stored again lives on, in every call, as it does in a swap.
        load, block = recorder.lower(target.load), recorder.block
        own = block.derived_from(var for var, each in block.loads().items() if each == load)
        spared = [each.example for each in stored if each.var in own]
        if spared and not may_finalize(old, spared, gaining):
            return None
        if old is None:  # as it is if there is nothing
            recorder.guard(Opcode.IS(peek, NONE), f"`{target.path}` was not set")
            return None
        location = self._effects.location_of(target)
        loaded = recorder.load(target.load, target.path, limit=0, location=location)
        return loaded if isinstance(loaded, Variable) and not is_data_type(loaded.type) else None

    def _require_no_finalizer(self, target: Reference, peek: Expr, types: set[type]) -> None:
        """Guard as much as a replay can afford to. Those types are known to have no finalizer."""
        recorder = self.recorder
        if not recorder.has_loaded(target.load):  # which has guarded its type
            harmless = Constant(frozenset({*types, type(None), *NUMBERS}))
            meaning = f"`{target.path}` was of a type with no finalizer"
            recorder.guard(Opcode.CONTAINS(Opcode.TYPE(peek), harmless), meaning)
        if any(each.__weakrefoffset__ for each in types):
            meaning = f"`{target.path}` had as many weak references"
            recorder.guard(applied(getweakrefcount, peek), meaning)
