"""Pickling a jitted function wherever the plain one could be pickled."""

import pkgutil
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import FunctionType
from typing import Any

STAND_IN = "_cmdbuf_stand_in"
_originals: weakref.WeakKeyDictionary[FunctionType, Callable[[], Any]] = weakref.WeakKeyDictionary()


def reduced(jitted: Any, decorate: Callable[[Any], Any], state: object) -> str | tuple[Any, ...]:
    """Return what `__reduce__` does."""
    if not _is_found_by_name(jitted):
        return decorate, (jitted.__wrapped__,), state or None
    if jitted.__module__ != "__main__" or type(jitted.__wrapped__) is not FunctionType:
        return jitted.__qualname__
    return _restored, (getattr(jitted, STAND_IN), decorate, state)


def _is_found_by_name(jitted: Any) -> bool:
    with suppress(AttributeError, ValueError):
        is_imported = jitted.__module__ in sys.modules
        return (
            is_imported
            and pkgutil.resolve_name(f"{jitted.__module__}:{jitted.__qualname__}") is jitted
        )
    return False


def stand_in_for(jitted: Any) -> FunctionType:
    """Return a copy of the plain function, which has a name of its own as an attribute of `jitted`.

    So pickle can refer to it by name, while cloudpickle sends it whole, as they do with any
    function of `__main__`. The plain function's name leads to `jitted`, so pickle refuses it.
    """
    plain = jitted.__wrapped__
    given = plain.__code__, plain.__globals__, None, plain.__defaults__, plain.__closure__
    twin: Any = update_wrapper(FunctionType(*given), plain)
    del twin.__wrapped__
    twin.__kwdefaults__, twin.__qualname__ = (
        plain.__kwdefaults__,
        f"{jitted.__qualname__}.{STAND_IN}",
    )
    _originals[twin] = weakref.ref(jitted)
    return vars(jitted).setdefault(STAND_IN, twin)


def _restored(stand_in: FunctionType, decorate: Callable[[Any], Any], state: Any) -> Any:
    if original := _originals.get(stand_in):
        return original()
    stand_in.__qualname__ = stand_in.__qualname__.removesuffix(f".{STAND_IN}")
    vars(jitted := decorate(stand_in)).update(state)
    return jitted
