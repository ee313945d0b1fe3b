"""The traces of functions that have the same code, as a step has that a solver defines anew.

A trace guards the function itself like any argument, so it is right for whichever passes. A
function goes by the policy of other traces only while they serve it. It never falls back with them.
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


class Traces(NamedTuple):
    """A function's traces, with the policy that has measured them."""

    cache: TraceCache
    policy: Policy


class _Entry:
    def __init__(self, traces: Traces, owner: object, stats: Stats) -> None:
        self.cache, self.policy, self.stats = weakref.ref(traces.cache), traces.policy, stats
        self.data = traces.cache.profile.data
        self.owner = weakref.ref(owner, partial(_free_scratch, self.cache))


_entries = OrderedDict[Hashable, list[_Entry]]()  # the latest come last
_kept: dict[TraceCache, bool] = {}  # beyond the lives of their functions
_lock = threading.RLock()


def key_of(function: Any) -> Hashable:
    """Return a key for the code behind a callable, which keeps none of its data alive."""
    while isinstance(function, partial | Wrapper):
        function = function.func if isinstance(function, partial) else function.__wrapped__
    code = getattr(function, "__code__", None)
    cells = getattr(function, "__closure__", None) if code else None
    # A trace takes it that the function's cells differ, if they did in the first.
    return (id(code or type(function)), len({*map(id, cells or ())}))


def offered(key: Hashable) -> list[Traces]:
    """Return the traces that may serve another function, with the latest last."""
    with _lock:
        entries = ((each.cache(), each.policy) for each in _entries.get(key, ()))
        return [
            Traces(cache, policy) for cache, policy in entries if cache and cache.has_whole_call
        ]


def policy_left(key: Hashable) -> Policy | None:
    """Return the latest function's policy, if that function is gone before it could gain.

    That is after one call, as in `jit(step)(x)`, or while it was earning the time for a trace.
    """
    with _lock:
        latest = _entries[key][-1] if key in _entries else None
    is_early = latest and (latest.stats.calls == 1 or latest.policy.has_overrun)
    return latest.policy if latest and is_early and latest.owner() is None else None


def latest_data(key: Hashable) -> dict[str, Any]:
    """Return the data in the latest function's value profile, which outlives its traces."""
    with _lock:
        return dict(_entries[key][-1].data) if key in _entries else {}


def offer(key: Hashable, traces: Traces, owner: object, stats: Stats) -> None:
    """Let later functions use these traces.

    They outlive their owner only if they are likely to be wanted: they are a loop's, or the code
    has been jitted before. And never if they have a class that may keep a solver's data alive.
    """
    with _lock:
        cache, earlier = traces.cache, _entries.pop(key, None)
        others = [each for each in earlier or () if each.cache() not in (None, cache)]
        _entries[key] = [*others[1 - _MOST_OF_ONE_CODE :], _Entry(traces, owner, stats)]
        was_kept = _kept.pop(cache, False)
        is_again = any(each.stats is not stats for each in earlier or ())
        if (is_again or was_kept or isinstance(key, LoopKey)) and not cache.has_local_class:
            _kept[cache] = True
        if len(_kept) > _MOST_KEPT:
            del _kept[next(iter(_kept))]
        if len(_entries) > _MOST_CODES:
            _entries.popitem(last=False)


def _free_scratch(reference: "weakref.ref[TraceCache]", _owner: object) -> None:
    if (cache := reference()) in _kept:
        cache.free_scratch()
