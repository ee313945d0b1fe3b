"""Objects whose death runs code: a `__del__`, a weak reference's callback, a wait or an unmap.

That code may read or change anything, so it is like a residual call. The tracer keeps such an
object alive, ends the fragment where the function lets go of it, and drops it only then.
"""

import gc
import weakref
from collections.abc import Container, Iterable, Mapping
from logging import Logger
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.jit.data import module_of
from cmdbuf.jit.ir import Var
from cmdbuf.jit.trace.values import Variable
from cmdbuf.opencl.heap import referents, walk

_MOST_OBJECTS = 2048  # that one search looks at
_OUTLIVE_CALLS = (
    *(type, ModuleType, CodeType, FrameType, Logger),
    *(cl.Context, cl.Device, cl.CommandQueue),
)
_PLAIN = (int, float, complex, str, bytes, np.number, np.dtype, type(None))


def may_finalize(dropped: Any, kept: Iterable[Any] = (), gaining: Container[int] = ()) -> bool:
    """Return whether dropping an object may run code, if some others live on.

    This itself runs none. `gaining` has the ids of objects that are about to be given a finalizer.
    """
    living_on = set(map(id, kept))

    def dies(thing: Any) -> bool:
        return _is_mortal(type(thing)) and id(thing) not in living_on

    dying = walk([dropped], referents, only=dies, max_references=_MOST_OBJECTS)
    return any(id(thing) in gaining or _has_finalizer(thing) for thing in dying)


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


def _has_finalizer(thing: Any) -> bool:
    """A map's destructor unmaps it, and a transfer's event waits unless somebody has done so."""
    has_callback = any(map(gc.get_referents, weakref.getweakrefs(thing)))
    kind = type(thing)
    is_native = kind is cl.MemoryMap or (kind is cl.NannyEvent and thing.get_ward() is not None)
    return has_callback or is_native or any("__del__" in vars(k) for k in kind.__mro__)


class FinalizerWatch:
    """The variables of a trace whose objects may have finalizers.

    The tracer may steer by `watched`. What the methods return has to go through the resume log.
    """

    def __init__(self) -> None:
        self.watched: set[Var] = set()
        self.examined: set[Var] = set()  # all that have lived through a graph break
        self.lasting: set[Var] = set()  # the jitted function and its cells, which outlive the call
        self._held: dict[Var, tuple[Any, weakref.ref[Variable]]] = {}
        self._deaths: list[Var] = []

    def add(self, variable: Variable) -> None:
        var, deaths = variable.var, self._deaths
        self.watched.add(var)
        self._held[var] = variable.example, weakref.ref(variable, lambda _: deaths.append(var))

    def found_in(self, live: Mapping[Var, Variable], held: Container[Var]) -> frozenset[Var]:
        """Return the live variables to watch. Something else has those that are `held`."""
        exempt = self.examined, self.lasting, held
        new = {n: each for n, each in live.items() if not any(n in group for group in exempt)}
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
