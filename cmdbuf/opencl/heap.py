"""Search the program's objects, without running any of its code.

`walk` follows references from some roots, within bounds. It takes an object's parts from `members`
(what code can name), `referents` (what the object keeps alive) or a function built on them.
living.py asks the garbage collector instead, for objects to which no known root leads.
"""

import ctypes
import gc
import inspect
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from pyopencl.array import Array

CONTAINERS = (list, tuple, dict, set, deque)

_MAX_ITEMS, _MAX_REFERENTS = 64, 256  # that are taken from one object
# Not tuple: the one that an iterator is filling may have empty places, and to read those crashes.
_SAFE_TO_ITERATE = {id(each) for each in (list, set, deque)}
_dict_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)  # whatever a class makes of `__dict__`
)


def walk(
    roots: Iterable[Any],
    parts_of: Callable[[Any], Iterable[Any]],
    *,
    only: Callable[[Any], bool] | None = None,
    identity: Callable[[Any], int] = id,
    max_depth: float = math.inf,
    max_opened: float = math.inf,
    max_references: int | None = None,
) -> Iterator[Any]:
    """Yield the roots, then their parts, then the parts of those, and so on.

    An object is yielded for each reference to it, but is opened (its parts are taken) only once.
    One that `only` rejects is neither yielded nor opened. The bounds are how far from a root to
    go, how many objects with parts to open, or how many references to look at in all.
    """
    reached, opened = list(roots), set[int]()
    depth, end_of_depth = 0, len(reached)
    # The list grows as it is read. It also keeps its objects alive, so that no id is used twice.
    for position, thing in enumerate(islice(reached, max_references)):
        if position == end_of_depth:
            depth, end_of_depth = depth + 1, len(reached)
        if only is not None and not only(thing):
            continue
        yield thing
        if depth < max_depth and len(opened) < max_opened and identity(thing) not in opened:
            count = len(reached)
            reached += parts_of(thing)
            if len(reached) > count:
                opened.add(identity(thing))


def members(thing: Any) -> list[Any]:
    """Return the objects that code can name through `thing`: its first items and its attributes."""
    return [*(item for _, item in items(thing)), *attributes(thing).values()]


def referents(thing: Any) -> Iterable[Any]:
    """Return the first of the objects that `thing` keeps alive, whether or not code can name them.

    A function's globals and an Array's allocator and events are left out.
    """
    kind = type(thing)
    found: Iterable[Any]
    if id(kind) in _SAFE_TO_ITERATE:
        found = thing
    elif kind is dict:
        found = chain.from_iterable(thing.items())
    elif kind is FunctionType:
        found = thing.__closure__, thing.__defaults__
    elif kind is np.ndarray:
        found = chain([thing.base], thing.reshape(-1) if thing.dtype.kind == "O" else ())
    elif issubclass(kind, Array):
        found = (part for name, part in vars(thing).items() if name not in ("allocator", "events"))
    else:
        found = gc.get_referents(thing)
    return islice(found, _MAX_REFERENTS)


def container_base(kind: type) -> Any:
    """Return the built-in container type that `kind` is or derives from, or None.

    Its methods are safe to call, where a subclass's may be the program's.
    """
    if not issubclass(kind, CONTAINERS):
        return None
    return next(base for base in CONTAINERS if issubclass(kind, base))


def items(thing: Any) -> list[tuple[Any, Any]]:
    """Return the first items of a dict, a sequence or a numpy array of objects, with their keys."""
    base = container_base(type(thing))
    if base is dict:
        return list(islice(dict.items(thing), _MAX_ITEMS))
    if base in (list, tuple, deque):
        return list(enumerate(islice(base.__iter__(thing), _MAX_ITEMS)))
    if type(thing) is np.ndarray and thing.dtype.kind == "O":  # as pytools' vectors of arrays
        return list(enumerate(thing.flat[:_MAX_ITEMS]))
    return []


def is_ours(module: object) -> bool:
    """Return whether a module's name is that of one of cmdbuf's."""
    return str(module).startswith("cmdbuf.")


def attributes(holder: object) -> dict[str, Any]:
    """Return an instance's own attributes, from its dict and its slots."""
    kind, found = type(holder), {}
    if issubclass(kind, type | ModuleType):
        return {}
    if issubclass(kind, threading.local):
        found.update(threading.local.__getattribute__(holder, "__dict__"))  # type: ignore[arg-type]
    elif kind.__dictoffset__:
        found.update(dict.items(_dict_of(ctypes.py_object(holder), None)))
    for base in kind.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # it is unset
                    found[name] = member.__get__(holder)
    return found


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a frame's local variables, without making the frame keep their values alive."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # The frame keeps this snapshot, and with it values that the program drops. It is written back
    # at once, or that would happen as a profile function returns, and undo other threads' stores.
    write_back, given = ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame)
    snapshot = frame.f_locals
    write_back(given, 0)
    found = dict(snapshot)
    if sys.getrefcount(snapshot) == 3:  # not while eval() or the like is using it
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found
