"""Summaries of the calls within PyOpenCL that each array operation repeats.

Its code is trusted, so a call on the same constants does the same. One trace follows it only once.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.models.context import DeviceContext
from cmdbuf.jit.trace.stack import PYOPENCL
from cmdbuf.jit.trace.values import Constant, Keywords, Value, Variable, Virtual

_READ_WRITE = Constant(cl.mem_flags.READ_WRITE)


def key_of(values: Iterable[Value]) -> Hashable | None:
    """Return a key for some values if all are constant. Keep them alive for as long as the key."""
    keys = []
    for each in values:
        if type(each) is not Constant:
            return None
        keys.append(_key_of(each.example))
    return tuple(keys)


def _key_of(thing: Any) -> Any:
    kind = type(thing)
    if kind is tuple:
        return tuple(map(_key_of, thing))
    if kind in (int, str):
        return kind, thing
    return (kind, repr(thing)) if issubclass(kind, float | complex | np.number) else id(thing)


def summarized(
    ctx: DeviceContext, given: list[Value], follow: Callable[[], Value | None]
) -> Value | None:
    """Return the result of a call that has no effect if it is given constants and gives one."""
    if (key := key_of(given)) is None:
        return follow()
    if known := ctx.effects.summaries.get(key):
        return known[0]
    if type(result := follow()) is Constant:
        ctx.effects.summaries[key] = result, given
    return result


def new_array(
    ctx: DeviceContext, kind: type, args: list[Value], keywords: Keywords,
    follow: Callable[[], Value | None],
) -> Value | None:  # fmt: skip
    """Return a new array, as a copy of an earlier one if that was given the same constants."""
    given = [Constant(kind), Constant(tuple(keywords)), *args, *keywords.values()]
    if kind is not Array or ctx.stack.rules is not PYOPENCL or (key := key_of(given)) is None:
        return follow()
    if (known := ctx.effects.summaries.get(key)) is None:
        array = follow()
        if isinstance(array, Virtual) and not ctx.recorder.aborted and _is_new(array):
            ctx.effects.summaries[key] = array.parts | dict.fromkeys(["base_data", "events"]), given
        return array
    parts = known[0]
    if parts["allocator"].example is None:
        memory = ctx.call(Constant(cl.Buffer), [parts["context"], _READ_WRITE, parts["nbytes"]])
    else:
        memory = ctx.call(parts["allocator"], [parts["nbytes"]])
    return Virtual(Array, parts | {"base_data": memory, "events": Virtual(list, [])})


def _is_new(array: Virtual) -> bool:
    """Return whether an array has a new buffer and no events, and is constant otherwise."""
    others = dict(array.parts or {})
    memory, events = others.pop("base_data", None), others.pop("events", None)
    is_allocated = isinstance(memory, Variable) and memory.type is cl.Buffer
    is_quiet = isinstance(events, Virtual) and events.parts == []
    return is_allocated and is_quiet and key_of(others.values()) is not None
