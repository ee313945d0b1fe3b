"""What a `for` goes through, kept so that Python can be given the rest of it at any item."""

import operator
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from pyopencl.array import Array

from cmdbuf.jit.data import NUMBERS, module_of
from cmdbuf.jit.ir import Expr
from cmdbuf.jit.models.context import Context
from cmdbuf.jit.models.python.containers import (
    get_item,
    is_sequence,
    iterate,
    iterator_over,
    next_item,
)
from cmdbuf.jit.trace.evaluation import applied, call_of
from cmdbuf.jit.trace.values import (
    Constant,
    Keywords,
    Value,
    Variable,
    Virtual,
    current,
    is_plain,
    path_of,
    tuple_of,
)

_ENDLESS = 2**62
_COUNTED = count, reversed, Array, type(iter(range(0))), type(reversed([0]))


class Source:
    """One iterable."""

    can_be_handed_over = True

    def __init__(self, ctx: Context, whole: Value) -> None:
        self._ctx, self._whole = ctx, whole
        is_builtin = whole.type in (range, str, np.ndarray) and is_plain(whole)
        self._is_indexed = is_builtin or is_sequence(whole)
        self._iterator: Value | None = None  # once one that is not indexed has begun

    def items(self) -> Iterator[Value]:
        ctx, whole, number = self._ctx, self._whole, 0
        if whole.type is range and isinstance(whole, Variable):  # which may be too long for len()
            while ctx.recorder.guard(applied(_has_item, whole, Constant(number))):
                yield get_item(ctx, whole, Constant(number))
                number += 1
        elif self._is_indexed or not ctx.stack.rules.is_observable:
            yield from iterate(ctx, whole)
        else:
            iterator, what = self._begun(), self._what
            del whole
            while each := next_item(ctx, iterator, what):
                yield each

    @property
    def _what(self) -> str:
        return f"going through {path_of(self._whole)}"

    def _begun(self) -> Value:
        if self._iterator is None:
            ctx, whole = self._ctx, self._whole
            self._iterator = iterator_over(ctx, whole) or ctx.graph_break(
                self._what, applied(iter, whole)
            )
        return self._iterator

    def length(self) -> int | None:
        """Return how many items this call has, if that is known. No guard holds others to it."""
        if isinstance(whole := current(self._whole), Virtual):
            return len(whole.parts) if self._is_indexed else None
        is_bar = module_of(whole.type).partition(".")[0] == "tqdm"
        if not (self._is_indexed or is_bar or whole.type in _COUNTED):
            return None
        return self._ctx.recorder.query(_length_of, whole, Constant(is_bar))

    def has_objects(self) -> bool:
        """Return whether the items may each need other code, as a list of kernels does."""
        if not is_sequence(whole := current(self._whole)):
            return False
        if isinstance(whole, Virtual):
            return any(each.type not in NUMBERS for each in whole.parts[:1])
        return self._ctx.recorder.query(
            lambda all: bool(all) and type(all[0]) not in NUMBERS, whole
        )

    def varies(self) -> bool:
        """Return whether it is a range that differs from call to call."""
        return self._whole.type is range and isinstance(self._whole, Variable)

    def prepare(self) -> None:
        """Begin it, if that may run the program's code."""
        if not self._is_indexed:
            self._begun()

    def rest(self, taken: int) -> Expr:
        """Return the expression for an iterator over the other items. Call `prepare` first."""
        if self._iterator:
            return applied(_continued, self._ctx.objects.materialize(self._iterator))
        return applied(_advanced, self._ctx.objects.materialize(self._whole), Constant(taken))


class Lazy(Source):
    """Items that only the tracer can give."""

    can_be_handed_over = False

    def __init__(self, items: Iterator[Value]) -> None:
        self._items = items

    def items(self) -> Iterator[Value]:
        return self._items

    def length(self) -> None:
        return None

    def has_objects(self) -> bool:
        return True

    def varies(self) -> bool:
        return False


class Zipped(Source):
    """A call of `zip`."""

    def __init__(self, parts: list[Source], keywords: Keywords) -> None:
        self._parts, self._keywords = parts, keywords
        self.can_be_handed_over = all(each.can_be_handed_over for each in parts)

    def items(self) -> Iterator[Value]:
        is_strict = any(getattr(each, "example", None) for each in self._keywords.values())
        inner = [each.items() for each in self._parts]
        return (tuple_of(list(each)) for each in zip(*inner, strict=is_strict))

    def length(self) -> int | None:
        lengths = [each.length() for each in self._parts]
        return min((each for each in lengths if each is not None), default=None)

    def has_objects(self) -> bool:
        return any(each.has_objects() for each in self._parts)

    def varies(self) -> bool:
        return any(each.varies() for each in self._parts)

    def prepare(self) -> None:
        for each in self._parts:
            each.prepare()

    def rest(self, taken: int) -> Expr:
        inner: list[Any] = [each.rest(taken) for each in self._parts]
        return call_of(Constant(zip), inner, self._keywords)


class Numbered(Zipped):
    """A call of `enumerate`."""

    def __init__(self, inner: Source, start: int) -> None:
        super().__init__([inner], {})
        self._start = start

    def items(self) -> Iterator[Value]:
        numbered = enumerate(self._parts[0].items(), self._start)
        return (tuple_of([Constant(number), each]) for number, each in numbered)

    def rest(self, taken: int) -> Expr:
        return applied(enumerate, self._parts[0].rest(taken), Constant(self._start + taken))


def _has_item(numbers: range, at: int) -> bool:
    return bool(numbers[at:])


def _length_of(sequence: Any, is_bar: bool) -> int | None:
    if is_bar:
        total = vars(sequence).get("total")
        return total if type(total) is int else None
    if type(sequence) is range:
        return len(sequence[:_ENDLESS])
    return _ENDLESS if type(sequence) is count else operator.length_hint(sequence)


def _advanced(sequence: Any, taken: int) -> Iterator[Any]:
    if type(sequence) is range:
        return iter(sequence[taken:])
    (iterator := iter(sequence)).__setstate__(taken)
    return iterator


def _continued(iterator: Any) -> Iterator[Any]:
    """Return an iterator that goes on with another. Its `__iter__` might start it again."""
    is_builtin = module_of(type(iterator)) in ("builtins", "itertools")
    return iterator if is_builtin else _Continued(iterator)


class _Continued:
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> "_Continued":
        return self

    def __next__(self) -> Any:
        return next(self._iterator)
