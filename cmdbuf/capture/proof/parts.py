"""The tracer's parts as a proof needs them. Nothing is replayed, so nothing is put off."""

from typing import Any

from pyopencl.array import Array

from cmdbuf.capture.proof.recorder import ProofRecorder
from cmdbuf.jit.data import DICTS
from cmdbuf.jit.ir import Expr
from cmdbuf.jit.trace.effects import Reference, SideEffects
from cmdbuf.jit.trace.lifetimes import Lifetimes
from cmdbuf.jit.trace.objects import Materializer
from cmdbuf.jit.trace.values import Value, Variable, concrete, is_plain, variables_in


class ProofObjects(Materializer):
    """Shares no kernel between calls."""

    def _stop_sharing(self, constant: Any) -> None:
        pass


class ProofEffects(SideEffects):
    """Does each store at once."""

    recorder: ProofRecorder

    def store(self, target: Reference, value: Value, *, resizes: bool = False) -> None:
        self.trusted_attributes.clear()
        if resizes and target.owner.type in DICTS:
            self.commit()  # for the iterators over it
        types = (Array, *self._device.memory_types)
        is_result = any(issubclass(each.type, types) for each in variables_in(value))
        self.recorder.store(target, self._objects.materialize(value), is_result=is_result)

    def adds_key(self, target: Reference) -> bool:
        owner, key = concrete(target.owner), concrete(target.key or target.owner)
        return key not in owner if isinstance(owner, dict) else not -len(owner) <= key < len(owner)

    def exact_reference(self, owner: Value, key: Value) -> Reference | None:
        """Take any key of a dict, whose hash and equality Python requires to be fixed.

        Leave an index from the end as it is, or the list's length would become a branch.
        """
        if owner.type is list and isinstance(owner, Variable) and key.type is int:
            return Reference(owner, key)
        if owner.type in DICTS and not is_plain(key):
            return Reference(owner, self.recorder.as_key(self._objects.materialize(key)))
        return None


class ProofLifetimes(Lifetimes):
    """Leaves finalizers to Python, which runs them as each store is done."""

    def replace(self, target: Reference, value: Value, peek: Expr, *, resizes: bool) -> None:
        self._effects.store(target, value, resizes=resizes)
