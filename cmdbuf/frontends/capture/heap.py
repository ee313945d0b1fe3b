"""Looking at the program's own objects, without running any of its code."""

import gc
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any


def is_ours(module: object) -> bool:
    return str(module).startswith("cmdbuf.")


def living(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Every object of a wanted type. It takes a pass over the heap."""
    objects = gc.get_objects()
    kinds = list(map(type, objects))
    wanted = set(filter(is_wanted, set(kinds)))
    return list(compress(objects, map(wanted.__contains__, kinds)))


def attributes(holder: object) -> dict[str, Any]:
    """An instance's own, from its dict and its slots."""
    kind, found = type(holder), {}
    if issubclass(kind, type | ModuleType):
        return {}
    with suppress(AttributeError):
        found.update(object.__getattribute__(holder, "__dict__"))
    for base in kind.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # it is unset
                    found[name] = member.__get__(holder)
    return found


def variables(frame: FrameType) -> dict[str, Any]:
    code, snapshot = frame.f_code, frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, and with it values that the program drops.
    is_kept = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    if is_kept and sys.getrefcount(snapshot) == 3:  # not while eval() or the like is using it
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found
