"""Objects whose death runs code: a `__del__`, a weak reference's callback, a wait or an unmap.

That code may read or change anything, so it is like a residual call. The tracer keeps such an
object alive, ends the fragment where the function lets go of it, and drops it only then.
"""

import gc
import weakref
from collections import deque
from collections.abc import Container, Iterable, Mapping
from itertools import chain, islice
from logging import Logger
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.data import module_of
from cmdbuf.jit.ir import Var
from cmdbuf.jit.trace.values import Variable

_MOST_OBJECTS, _MOST_ITEMS = 2048, 256  # that one search looks at, in all and in each container
_OUTLIVE_CALLS = (
    *(type, ModuleType, CodeType, FrameType, Logger),
    *(cl.Context, cl.Device, cl.CommandQueue),
)
_NATIVE = {id(cl.NannyEvent), id(cl.MemoryMap)}  # whose destructors wait, and unmap
_PLAIN = (int, float, complex, str, bytes, np.number, np.dtype, type(None))
# Not tuple: the one that an iterator fills may have empty places, and to read those crashes.
_SEQUENCES = {id(each) for each in (list, set, deque)}


def may_finalize(dropped: Any, kept: Iterable[Any] = (), gaining: Container[int] = ()) -> bool:
    """Return whether dropping an object may run code, if some others live on.

    This itself runs none. `gaining` has the ids of objects that are about to be given a finalizer.
    """
    waiting, seen = list[Iterable[Any]]([[dropped]]), set(map(id, kept))
    for thing in islice(chain.from_iterable(waiting), _MOST_OBJECTS):
        if id(thing) not in seen and _is_mortal(type(thing)):
            seen.add(id(thing))
            if id(thing) in gaining or _has_finalizer(thing):
                return True
            waiting.append(list(islice(_parts(thing), _MOST_ITEMS)))
    return False


def slot_value(owner: Any, name: str) -> Any:
    """Return what a slot or a cell holds, or None if it is empty."""
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return None


def _is_mortal(kind: type) -> bool:
    is_plain = issubclass(kind, _PLAIN) and not kind.__dictoffset__
    return not (
        is_plain or issubclass(kind, _OUTLIVE_CALLS) or module_of(kind).startswith("cmdbuf.")
    )


def _parts(thing: Any) -> Iterable[Any]:
    kind = type(thing)
    if id(kind) in _SEQUENCES:
        return thing
    if kind is dict:
        return chain.from_iterable(thing.items())
    if kind is FunctionType:
        return thing.__closure__, thing.__defaults__
    if kind is np.ndarray:
        return chain([thing.base], thing.reshape(-1) if thing.dtype.kind == "O" else ())
    if issubclass(kind, Array):
        return (part for name, part in vars(thing).items() if name not in ("allocator", "events"))
    return gc.get_referents(thing)


def _has_finalizer(thing: Any) -> bool:
    has_callback = any(map(gc.get_referents, weakref.getweakrefs(thing)))
    kind = type(thing)
    return has_callback or id(kind) in _NATIVE or any("__del__" in vars(k) for k in kind.__mro__)


class FinalizerWatch:
    """The variables of a trace whose objects may have finalizers.

    The tracer may steer by `watched`. What the methods return has to go through the resume log.
    """

    def __init__(self) -> None:
        self.watched: set[Var] = set()
        self.examined: set[Var] = set()  # all that have lived through a graph break
        self._held: dict[Var, tuple[Any, weakref.ref[Variable]]] = {}
        self._deaths: list[Var] = []

    def add(self, variable: Variable) -> None:
        var, deaths = variable.var, self._deaths
        self.watched.add(var)
        self._held[var] = variable.example, weakref.ref(variable, lambda _: deaths.append(var))

    def found_in(self, live: Mapping[Var, Variable], held: Container[Var]) -> frozenset[Var]:
        """Return the live variables to watch. Something else has those that are `held`."""
        new = {n: each for n, each in live.items() if n not in self.examined and n not in held}
        self.examined.update(new)
        known = self.watched.intersection(live)
        return frozenset({*known, *(n for n in new if n in known or may_finalize(new[n].example))})

    def dead(self) -> tuple[Var, ...]:
        """Return the watched variables that the function has let go of, in that order."""
        return tuple(var for var in dict.fromkeys(self._deaths) if var in self.watched)

    def release_dead(self) -> None:
        while self._deaths:
            self._held.pop(self._deaths.pop(0), None)

    def release_all(self) -> None:
        self.release_dead()
        self._held.clear()
