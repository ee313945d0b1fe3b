"""Find the process's objects of some types through the garbage collector."""

import gc
import sys
from collections.abc import Callable, Iterator
from itertools import chain, compress
from typing import Any

OLDEST = 2  # of the collector's generations
_FROZEN_AT_START = 1000  # Python 3.12 begins with some hundreds of its own tuples frozen


def living(is_wanted: Callable[[type], bool], generation: int | None = None) -> list[Any]:
    """Return every object of a wanted type, or those of one generation. It reads the whole heap.

    No Python runs while the collector's list exists. Another thread would fail to resize a tuple
    that it is building, if that list held it.
    """
    wanted = set(filter(is_wanted, set(map(type, _listed(generation)))))
    objects: list[Any] = []
    fill: Iterator[Any] = filter(None, map(objects.extend, [_listed(generation) if wanted else ()]))
    chosen = compress(objects, map(wanted.__contains__, map(type, objects)))
    found = list(chain(fill, chosen, filter(None, map(list.clear, [objects]))))
    if generation in (None, OLDEST) and gc.get_freeze_count() > _FROZEN_AT_START:
        found += (each for each in _frozen() if is_wanted(type(each)))
    return found


def _listed(generation: int | None) -> Iterator[Any]:
    """Return the collector's list as an iterator, which asks for it only once it is advanced."""
    return chain.from_iterable(map(gc.get_objects, [generation]))


def _frozen() -> Iterator[Any]:
    """Yield the objects that `gc.freeze()` has taken off the collector's list.

    They are found by following references from the others, with no bound, since none may be missed.
    """
    seen = set(map(id, _listed(None)))
    roots: list[Any] = [sys.modules]
    for frame in sys._current_frames().values():
        while frame:
            roots += frame.f_globals, *frame.f_locals.values()
            frame = frame.f_back  # type: ignore[assignment]
    reached = [*roots, *chain.from_iterable(map(gc.get_referents, _listed(None)))]
    while new := {
        id(each): each for each in filter(gc.is_tracked, reached) if id(each) not in seen
    }:
        seen.update(new)
        yield from new.values()
        reached = gc.get_referents(*new.values())
