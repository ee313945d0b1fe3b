"""The traces of functions that have the same code, as a step has that a solver defines anew.

A trace guards the function itself like any argument, so it is right for whichever passes. Only the
traces are shared, and nothing that has been decided about them.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from cmdbuf.jit.cache import Stats, TraceCache
from cmdbuf.jit.policy import Policy
from cmdbuf.jit.profile import Wrapper

_MOST_OF_ONE_CODE, _MOST_KEPT, _MOST_CODES = 4, 16, 256


class LoopKey(tuple[Hashable, ...]):
    """The key of a loop's step, which is jitted anew for each loop."""


class Predecessor(NamedTuple):
    """What an earlier function with the same code has, or has left."""

    cache: TraceCache
    policy: Policy
    was_for_one_call: bool  # and is gone, as in `jit(step)(x)`


class _Entry:
    def __init__(self, cache: TraceCache, policy: Policy, owner: object, stats: Stats) -> None:
        self.cache, self.policy, self.stats = weakref.ref(cache), policy, stats
        self.data = cache.profile.data
        self.owner = weakref.ref(owner, partial(_free_scratch, self.cache))


_entries = OrderedDict[Hashable, list[_Entry]]()  # the latest come last
_kept: dict[TraceCache, None] = {}  # beyond the lives of their functions
_lock = threading.RLock()


def code_of(function: Any) -> Hashable:
    """Return the code behind a callable, which keeps none of its data alive."""
    while isinstance(function, partial | Wrapper):
        function = function.func if isinstance(function, partial) else function.__wrapped__
    code = getattr(function, "__code__", None)
    cells = getattr(function, "__closure__", None) if code else None
    # A trace takes it that the function's cells differ, if they did in the first.
    return (id(code or type(function)), len({*map(id, cells or ())}))


def predecessors(key: Hashable) -> list[Predecessor]:
    """Return the functions whose traces may serve another, with the latest last."""
    with _lock:
        return [
            Predecessor(cache, each.policy, each.owner() is None and each.stats.calls == 1)
            for each in _entries.get(key, ())
            if (cache := each.cache()) and not cache.fallback
        ]


def latest_data(key: Hashable) -> dict[str, Any]:
    """Return the data in the latest function's value profile, which outlives its traces."""
    with _lock:
        return dict(_entries[key][-1].data) if key in _entries else {}


def offer(key: Hashable, cache: TraceCache, policy: Policy, owner: object, stats: Stats) -> None:
    """Let later functions use these traces.

    They outlive their owner only if they are likely to be wanted: they are a loop's, or the code
    has been jitted before. And never if they have a class that may keep a solver's data alive.
    """
    with _lock:
        earlier = _entries.pop(key, None)
        others = [each for each in earlier or () if each.cache() not in (None, cache)]
        _entries[key] = [*others[1 - _MOST_OF_ONE_CODE :], _Entry(cache, policy, owner, stats)]
        _kept.pop(cache, None)
        if (earlier or isinstance(key, LoopKey)) and not cache.has_local_class:
            _kept[cache] = None
        if len(_kept) > _MOST_KEPT:
            del _kept[next(iter(_kept))]
        if len(_entries) > _MOST_CODES:
            _entries.popitem(last=False)


def _free_scratch(reference: "weakref.ref[TraceCache]", _owner: object) -> None:
    if (cache := reference()) in _kept:
        cache.free_scratch()
