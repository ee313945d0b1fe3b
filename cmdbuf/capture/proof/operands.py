"""All that a call can read through its operands."""

import gc
from types import MappingProxyType
from typing import Any

import numpy as np
from pyopencl.array import Array

from cmdbuf.capture.proof.callees import CallEffect, effect_of, effect_of_module, unbound
from cmdbuf.capture.proof.dataflow import ValueNode
from cmdbuf.capture.proof.memory import HostAccesses, is_host_memory
from cmdbuf.capture.proof.state import CONTAINERS, HostState, holder_of
from cmdbuf.chain import CommandChain
from cmdbuf.jit.data import VIEWS, is_data, module_of
from cmdbuf.jit.ir import Const, attribute_of
from cmdbuf.replay.submission import Submission

Operand = tuple[Any, str]  # with its name in the program
_ITERATOR_MODULES = ("builtins", "itertools", "collections", "_collections")
_STATELESS = (np.generic, np.finfo, np.iinfo, *map(type, (np.r_, np.c_, np.s_, np.mgrid, np.ogrid)))


class Unseen(Exception):
    """A call may run code that cannot be followed. The argument names the operand that has it."""


def is_iterator(thing: Any) -> bool:
    """Return whether it is a native iterator or view, whose parts the collector can list."""
    kind = type(thing)
    is_lazy = hasattr(kind, "__next__") and not hasattr(kind, "send")
    is_view = kind in VIEWS or kind is MappingProxyType
    return is_view or kind is np.flatiter or (is_lazy and module_of(kind) in _ITERATOR_MODULES)


def parts_of(iterator: Any) -> list[Any]:
    """Return what an iterator goes through, and any function that it calls."""
    if type(iterator) is np.flatiter:
        return [iterator.base]
    parts = [each for each in gc.get_referents(iterator) if not _is_half_filled(each)]
    if type(iterator) in (zip, map, enumerate):  # their tuples hold iterators, or the last result
        within = [each for part in parts if type(part) is tuple for each in part]
        parts = [each for each in parts if type(each) is not tuple]
        parts += [each for each in within if hasattr(type(each), "__next__")]
    return [each for each in parts if each is not type(iterator)]


def _is_half_filled(thing: Any) -> bool:
    """Return whether it is a tuple with empty places, as `product` leaves. Reading it crashes."""
    return type(thing) is tuple and len(gc.get_referents(thing)) < len(thing)


class Operands:
    """Gathers the inputs of one call's node."""

    def __init__(
        self, state: HostState, memory: HostAccesses, effect: CallEffect, node: ValueNode
    ) -> None:
        self._state, self._memory, self._effect, self._node = state, memory, effect, node
        self.containers: list[Operand] = []
        self.mutables: list[
            Operand
        ] = []  # containers and host memory, in the order of the operands
        self.iterators: list[Any] = []
        self.reached: dict[int, Any] = {}  # all that it has come across, by id
        self._read: set[int] = set()

    def read(self, thing: Any, path: str, *, is_item: bool = False) -> None:
        """Add what an operand holds. Raises Unseen."""
        if is_data(thing) and type(thing) is not tuple:
            return
        if id(thing) in self._read:
            return
        self._read.add(id(thing))
        self.reached[id(thing)] = thing
        if is_host_memory(thing) or type(thing) in CONTAINERS:
            self.mutables.append((thing, path))
        if is_host_memory(thing):
            if self._effect is not CallEffect.ENQUEUES or thing not in self._memory.live:
                self._node.inputs.append(self._memory.read(thing, path))
        elif type(thing) in CONTAINERS or issubclass(type(thing), tuple | frozenset):
            self._read_container(thing, path, is_item)
        elif is_iterator(thing):
            self._read_iterator(thing, path)
        elif self._effect is CallEffect.ENQUEUES and issubclass(type(thing), Array):
            for name in "base_data", "offset":
                place = holder_of(thing, name), name, attribute_of(Const(thing), name)
                self._node.inputs.append(self._state.read(*place, f"the {name} of {path}"))
        elif self._effect is CallEffect.FORMATS:
            self._node.cause = f"the text of {path} may change from step to step"
        elif not self._is_known(thing, path):
            raise Unseen(path)

    def _read_container(self, container: Any, path: str, is_item: bool) -> None:
        if type(container) in CONTAINERS:
            contents = self._state.read_all(container, container, f"what {path} holds")
            self._node.inputs.append(contents)
        self.containers.append((container, path))
        items = [*container, *container.values()] if isinstance(container, dict) else container
        self.reached.update((id(each), each) for each in items)
        if self._effect is CallEffect.UNPACKS:
            items = () if is_item or isinstance(container, dict) else filter(_is_iterable, items)
        if self._effect not in (CallEffect.STORES, CallEffect.ITERATES):
            for each in items:
                self.read(each, f"an item of {path}", is_item=True)

    def _read_iterator(self, iterator: Any, path: str) -> None:
        if self._state.is_new(iterator):
            self._node.inputs.append(self._state.made_of(iterator))
        elif hasattr(type(iterator), "__next__"):
            self._node.cause = f"{path} is an iterator, which moves on at each step"
        self.iterators.append(iterator)
        for part in parts_of(iterator):
            self.read(part, path)

    def _is_known(self, thing: Any, path: str) -> bool:
        """Return whether the code of an object or a function can do no more than the call."""
        if type(thing) is object or issubclass(type(thing), _STATELESS):
            return True
        of_type = effect_of_module(module_of(type(thing)))
        effect = effect_of(unbound(thing)[0]) if callable(thing) else of_type
        if self._effect is CallEffect.ENQUEUES:
            is_ours = isinstance(thing, CommandChain | Submission)
            return is_ours or CallEffect.ENQUEUES in (effect, of_type)
        if (
            effect in (CallEffect.DRAWS, CallEffect.REPORTS, CallEffect.OPENS)
            or type(thing) is np.errstate
        ):
            self._node.cause = f"{path} has a state, which may change from step to step"
            return True
        if not callable(thing) or effect in (None, CallEffect.ENQUEUES, CallEffect.LOOKS_UP):
            return False
        for receiver in unbound(thing)[1]:
            self.read(receiver, path)
        return True


def _is_iterable(thing: Any) -> bool:
    """Return whether it is iterable by native code."""
    is_container = type(thing) in CONTAINERS or issubclass(type(thing), tuple)
    return is_container or is_host_memory(thing) or is_iterator(thing)
