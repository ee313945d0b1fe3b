"""Where a function lets go of an object that may have a finalizer, and so has to end a stretch."""

from collections.abc import Sequence

from cmdbuf.jit.trace.effects import Heap, Place
from cmdbuf.jit.trace.evaluation import evaluated, path_of
from cmdbuf.jit.trace.finalizers import may_finalize
from cmdbuf.jit.trace.recorder import step
from cmdbuf.jit.trace.values import (
    NONE,
    NUMBERS,
    Constant,
    Value,
    Variable,
    concrete,
    is_plain_kind,
    variables_in,
)


class Lifetimes(Heap):
    def let_go(self) -> None:
        """If the function has dropped what may have a finalizer, that has to run now."""
        tape = self.tape
        is_due = tape.due and not tape.old_answers  # which is for a step of the function's to raise
        if tape.watch.names and not (is_due or self.in_library):
            self.members.clear()
            if dead := tape.fact(tape.watch.dead):
                self.pause(self._held_without(dead))

    @step
    def _held_without(self, dead: Sequence[str]) -> frozenset[str]:
        """The variables that stay where they were read from. Each would cost a stretch to watch."""
        script = self.tape.script
        loaded = frozenset(script.loads())
        is_replaced = not loaded.isdisjoint(dead)
        return frozenset() if is_replaced else loaded - script.derived_from(dead)

    def replace(self, place: Place, value: Value, peek: str, *, resizes: bool) -> None:
        """A store that may run the finalizer of what was there.

        `peek` is a template of the owner and the key, which reads that, or None, and runs no code.
        """
        tape, owner = self.tape, place.owner
        if not self.in_library:
            self.let_go()
            given = (each for each in variables_in(value) if not is_plain_kind(each.kind))
            kept = [each for each in given if tape.fact(may_finalize, each)]
            for each in *kept, self._doomed_at(place, peek, value.kind, kept):
                if each:
                    tape.look_after(each)
            if kept and isinstance(owner, Variable) and self._may_be_last(owner):
                tape.look_after(owner)
        self.store(place, value, resizes=resizes)

    @step
    def _may_be_last(self, reference: Variable) -> bool:
        return reference.name in self.tape.watch.examined

    @step
    def _doomed_at(
        self, place: Place, peek: str, new_kind: type, kept: list[Variable]
    ) -> Variable | None:
        """What is there, if its finalizer may run."""
        tape, owner, key = self.tape, place.owner, place.key or NONE
        old, gaining, stored = evaluated(peek, (owner, key)), set(), [*kept]
        for store in self._stores if tape.watch.names else ():
            if watched := [e for e in variables_in(store.value) if e.name in tape.watch.names]:
                stored += watched
                gaining.add(id(concrete(store.place.owner)))
        if not (kept or may_finalize(old, (), gaining)):
            self._require_no_finalizer(place, peek, {type(old), new_kind})
            return None
        # What was taken from it and stored again lives on, in every call, as it does in a swap.
        code = tape.code(*place.load)
        own = tape.script.derived_from(n for n, each in tape.script.loads().items() if each == code)
        spared = [each.now for each in stored if each.name in own]
        if spared and not may_finalize(old, spared, gaining):
            return None
        if old is None:  # as it is if the place is empty
            tape.decide(f"{peek} is None", owner, key, meaning=f"`{path_at(place)}` was not set")
            return None
        loaded = tape.load(*place.load, path=path_at(place), patience=0, spot=self._spot(place))
        return loaded if isinstance(loaded, Variable) and not is_plain_kind(loaded.kind) else None

    def _require_no_finalizer(self, place: Place, peek: str, kinds: set[type]) -> None:
        """As far as a replay can afford to look. Those kinds are known to have none."""
        tape, path, operands = self.tape, path_at(place), (place.owner, place.key or NONE)
        if not tape.has_loaded(*place.load):  # which has guarded its type
            harmless = Constant(frozenset({*kinds, type(None), *NUMBERS}))
            meaning = f"`{path}` was of a type with no finalizer"
            tape.decide(f"type({peek}) in {{2}}", *operands, harmless, meaning=meaning)
        if any(kind.__weakrefoffset__ for kind in kinds):
            meaning = f"`{path}` had as many weak references"
            tape.decide(f"getweakrefcount({peek})", *operands, meaning=meaning)


def path_at(place: Place) -> str:
    key = place.key or NONE
    return path_of(place.owner) + (
        f".{concrete(key)}" if place.is_attribute else f"[{path_of(key)}]"
    )
