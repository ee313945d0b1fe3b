"""Looking at an iterator's coming items without taking them, where that runs none of its code."""

import copy
import gc
import operator
import re
from collections.abc import Iterator
from itertools import count, repeat
from types import GeneratorType
from typing import Any

import numpy as np
from pyopencl.array import Array

_OVER_RANGES = type(iter(range(0))), type(iter(range(2**64)))
_OVER_SEQUENCES = *map(type, [iter([0]), iter((0,)), iter(np.zeros(0)), reversed([0])]), reversed
_KNOWN = *_OVER_RANGES, *_OVER_SEQUENCES, enumerate, zip, count, GeneratorType
ENDLESS = repeat(None)  # the items of a `while`


class Lookahead:
    """A copy of an iterator, with the sequences that it goes through."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.sequences: list[Any] = []
        self._seen: set[int] = set()
        self.items: Iterator[Any] | None
        try:
            self.items = self._copy(iterator)
        except LookupError:
            self.items = None

    def _copy(self, iterator: Any) -> Iterator[Any]:
        kind = type(iterator)
        if iterator is ENDLESS:
            return iterator
        if id(iterator) in self._seen:  # as in `zip(it, it)`
            raise LookupError
        self._seen.add(id(iterator))
        if kind in _OVER_SEQUENCES:
            self.sequences += iterator.__reduce__()[1]
            if type(self.sequences[-1]) not in (list, tuple, np.ndarray, Array):
                raise LookupError
        if kind in _OVER_RANGES or kind in _OVER_SEQUENCES:
            return copy.copy(iterator)
        if kind is enumerate:
            inner, number = iterator.__reduce__()[1]
            return enumerate(self._copy(inner), number)
        if kind is zip:
            return zip(*map(self._copy, iterator.__reduce__()[1]), strict=False)
        if kind is count and (found := re.fullmatch(r"count\((-?\d+)\)", repr(iterator))):
            return count(int(found[1]))
        if kind is GeneratorType and _is_progress_bar(iterator):
            inner = {id(each): each for each in gc.get_referents(iterator) if type(each) in _KNOWN}
            if len(inner) == 1:  # the iterator of its one `for`
                return self._copy(*inner.values())
        raise LookupError


def items_left(iterator: Iterator[Any]) -> int:
    """Return how many items an iterator over a range or a sequence has, or 0 for any other."""
    is_sized = type(iterator) in (_OVER_RANGES[0], *_OVER_SEQUENCES[:3])
    return operator.length_hint(iterator) if is_sized and Lookahead(iterator).items else 0


def _is_progress_bar(generator: Any) -> bool:
    """Return whether it is tqdm's, which passes each item on, and has begun."""
    frame = generator.gi_frame if generator.gi_suspended else None
    package = str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""
    return package == "tqdm" and generator.gi_code.co_name == "__iter__"
