"""Objects whose death runs code: a `__del__`, a weak reference's callback, or an event's wait.

That code may read or change anything, so it is like a call that is handed over. The tracer keeps
such an object alive, ends the stretch where the function lets go of it, and drops it only then.
"""

import gc
import weakref
from collections.abc import Container, Iterable, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.frontends.jit.values import Variable, is_plain_kind, module_of

_MOST_LOOKED_AT = 256  # what holds more objects is taken to hold a finalizer
_OUTLIVE_CALLS = type, ModuleType, CodeType, FrameType, cl.Context, cl.CommandQueue, cl.Device


def may_finalize(dropped: Any, kept: Iterable[Any] = (), gaining: Container[int] = ()) -> bool:
    """Whether to drop an object may run code, if some others live on.

    `gaining` has the ids of objects that are about to be given one with a finalizer.
    """
    waiting, seen = list[Iterable[Any]]([[dropped]]), set(map(id, kept))
    for things in waiting:
        for thing in things:
            if id(thing) not in seen and _is_mortal(thing):
                seen.add(id(thing))
                if len(seen) > _MOST_LOOKED_AT or id(thing) in gaining or _has_finalizer(thing):
                    return True
                waiting.append(_parts(thing))
    return False


def slot_value(owner: Any, name: str) -> Any:
    """Of a slot or a cell. None if it is empty."""
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return None


def _is_mortal(thing: Any) -> bool:
    if is_plain_kind(kind := type(thing)):
        return False
    return not (issubclass(kind, _OUTLIVE_CALLS) or module_of(kind).startswith("cmdbuf."))


def _parts(thing: Any) -> Iterable[Any]:
    kind = type(thing)
    if kind is FunctionType:
        return thing.__closure__, thing.__defaults__
    if kind is np.ndarray:
        return thing.base, *(thing.flat[:_MOST_LOOKED_AT] if thing.dtype.hasobject else ())
    if issubclass(kind, Array):
        return (part for name, part in vars(thing).items() if name not in ("allocator", "events"))
    return gc.get_referents(thing)


def _has_finalizer(thing: Any) -> bool:
    if hasattr(type(thing), "__del__") or type(thing) is cl.NannyEvent:
        return True
    references = (
        each for each in weakref.getweakrefs(thing) if type(each) not in weakref.ProxyTypes
    )
    return any(each.__callback__ for each in references)


class Watch:
    """The variables of a trace whose objects may have finalizers.

    The tracer may steer by `names`. What the methods return is for the tape's steps only.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.examined: set[str] = set()  # all that have lived through a call that was handed over
        self._held: dict[str, tuple[Any, weakref.ref[Variable]]] = {}
        self._deaths: list[str] = []

    def add(self, variable: Variable) -> None:
        name, deaths = variable.name, self._deaths
        self.names.add(name)
        self._held[name] = variable.now, weakref.ref(variable, lambda _: deaths.append(name))

    def found_in(self, alive: Mapping[str, Variable]) -> frozenset[str]:
        new = {name: each for name, each in alive.items() if name not in self.examined}
        self.examined.update(new)
        known = self.names.intersection(alive)
        return frozenset({*known, *(n for n in new if n in known or may_finalize(new[n].now))})

    def dead(self) -> tuple[str, ...]:
        """Those that the function has let go of, in that order."""
        return tuple(name for name in dict.fromkeys(self._deaths) if name in self.names)

    def release_dead(self) -> None:
        while self._deaths:
            self._held.pop(self._deaths.pop(0), None)

    def release_all(self) -> None:
        self.release_dead()
        self._held.clear()
