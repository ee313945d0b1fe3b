"""Models of the built-ins that make, change or go through lists, dicts, sets and iterators."""

import ast
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain, product, takewhile
from types import MappingProxyType
from typing import Any

from cmdbuf.jit.data import DICTS, NUMBERS, VIEWS
from cmdbuf.jit.ir import method_call
from cmdbuf.jit.models.context import Context
from cmdbuf.jit.models.python.classes import special_method
from cmdbuf.jit.models.python.containers import (
    behind,
    contents_of,
    get_item,
    has_key,
    is_iterator,
    is_sequence,
    iterate,
    iterator_over,
    length_of,
    next_item,
    resizable,
    set_item,
    size_of,
    view_of,
    viewed,
)
from cmdbuf.jit.models.python.operators import BINARY, binary_op, truth_of
from cmdbuf.jit.models.registry import Models
from cmdbuf.jit.trace.effects import Reference
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Keywords,
    Method,
    Value,
    Variable,
    Virtual,
    current,
    is_fixed,
    is_plain,
    tuple_of,
)

_ZERO, _LAST, _EMPTY = Constant(0), Constant(-1), Constant(())
_MOST_NUMBERS = 100
_TAKERS = {id(e): e.__name__ for e in (dict, list, max, min, set, sorted, str.join, tuple)}
_models = Models()
_model, call = _models.of, _models.call


def lazily(
    ctx: Context, function: Value, args: Sequence[Value], keywords: Keywords
) -> Iterator[Value] | None:
    """Return the items of a call such as `zip(a, b)` that is iterated over at once, or None."""
    if not isinstance(function, Constant) or not all(map(is_fixed, keywords.values())):
        return None
    options = {key: each.example for key, each in keywords.items() if isinstance(each, Constant)}
    if function.example is zip:
        return (tuple_of(list(each)) for each in zip(*map(partial(iterate, ctx), args), **options))  # noqa: B905
    if function.example is chain and not keywords:
        return chain.from_iterable(map(partial(iterate, ctx), args))
    if function.example is enumerate and args and all(isinstance(e, Constant) for e in args[1:]):
        start = [ctx.recorder.specialize(each).example for each in args[1:]]
        numbered = enumerate(iterate(ctx, args[0]), *start, **options)
        return (tuple_of([Constant(number), each]) for number, each in numbered)
    is_reversal = function.example is reversed and len(args) == 1 and not keywords
    if is_reversal and (is_sequence(whole := args[0]) or whole.type is range):
        numbers = reversed(range(length_of(ctx, whole)))
        present = takewhile(lambda n: n < length_of(ctx, whole), numbers)
        return (get_item(ctx, whole, Constant(n)) for n in present)
    return None


def consumed(
    ctx: Context, function: Value, items: Iterator[Value], rest: Sequence[Value] = (),
    keywords: Keywords | None = None,
) -> Value | None:  # fmt: skip
    """Model the built-ins that act on each item before they ask for the next."""
    others = [*rest, *(keywords or {}).values()]
    if isinstance(function, Method) and function.function.example is list.extend and not others:
        for each in items:
            ctx.call(Constant(list.append), [function.owner, each])
        return NONE
    if not isinstance(function, Constant):
        return None
    if (function.example is any or function.example is all) and not others:
        return Constant(function.example(map(partial(truth_of, ctx), items)))
    if function.example is sum and len(others) <= 1 and {*(keywords or ())} <= {"start"}:
        return _summed(ctx, items, *others or [_ZERO])
    return None


def take_all(
    function: Value, items: Iterator[Value], keywords: Keywords, taken: list[Value]
) -> bool:
    """Move a generator's items into `taken`, for as long as the callee could not tell.

    Returns whether that is all of them, so that a list can stand for the generator. It can if the
    callee makes one first, or only compares and hashes plain values, which runs no other code.
    """
    is_method = isinstance(function, Method)
    callee = function.function if isinstance(function, Method) else function
    name = _TAKERS.get(id(callee.example)) if isinstance(callee, Constant) else None
    if name is None or (name == "join") != is_method or (name != "sorted" and "key" in keywords):
        return False
    for each in items:
        taken.append(each)
        is_pair = name == "dict" and isinstance(each, Virtual) and each.type is tuple
        compared = each.parts[0] if is_pair else each  # type: ignore[union-attr]
        if name in ("dict", "max", "min", "set") and not is_plain(compared):
            return False
    return True


@_model(len)
def _len(ctx: Context, value: Value, /) -> Value | None:
    if not is_sequence(value := behind(value)) and value.type not in DICTS:
        method = None if is_plain(value) else special_method(ctx, value, "__len__")
        return method and ctx.call(method, [value])
    return size_of(ctx, value)


def _has_many_numbers(container: Any) -> bool:
    """Return whether Python goes through it faster than a replay, which guards each item."""
    items = container.values() if type(container) in DICTS else container
    return len(items) > _MOST_NUMBERS and type(next(iter(items))) in NUMBERS


def _is_listable(ctx: Context, value: Value) -> bool:
    """Return whether a value is worth unrolling. One that grows needs a trace each time."""
    value, _ = viewed(value) or (behind(value), "")
    if is_sequence(value) or value.type in DICTS:
        if (
            isinstance(value, Variable)
            and ctx.recorder.calls_long_loops
            and ctx.recorder.query(_has_many_numbers, value)
        ):
            return False
        return isinstance(size_of(ctx, value), Constant) or ctx.stack.rules.has_short_lists
    return value.type is range or is_iterator(value)


@_model(list)
def _list(ctx: Context, given: Value = _EMPTY, /) -> Value | None:
    is_here = ctx.events.all_in(given) or _is_listable(ctx, given)
    return Virtual(list, contents_of(ctx, given)) if is_here else None


@_model(tuple)
def _tuple(ctx: Context, given: Value = _EMPTY, /) -> Value | None:
    if given.type is tuple:
        return given
    return tuple_of(list(iterate(ctx, given))) if _is_listable(ctx, given) else None


@_model(set)
def _set(ctx: Context, given: Value = _EMPTY, /) -> Value | None:
    """Model `set()`, but not of a dict: Python sizes that table at once, in another order."""
    if not (is_sequence(given) or viewed(given)) or not _is_listable(ctx, given):
        return None
    members = list(iterate(ctx, given))
    is_hashable = all(each.type in (*NUMBERS, str) for each in members)
    return Virtual(set, [tuple_of(members)]) if is_hashable else None


def _dict_models(kind: Any) -> None:
    @_model(kind)
    def make(ctx: Context, /, *given: Value, **keywords: Value) -> Value | None:
        return None if given else Virtual(kind, keywords)

    @_model(kind.pop)
    def pop(ctx: Context, owner: Value, key: Value, /, *default: Value) -> Value | None:
        owner = resizable(ctx, owner)
        is_key = isinstance(key, Constant) or key.type is str
        if not (is_key and isinstance(owner, Virtual) and owner.type is kind):
            return None
        return owner.parts.pop(ctx.recorder.specialize(key).example, *default)


def _view_model(kind: type, name: str) -> None:
    @_model(method := getattr(kind, name))
    def model(ctx: Context, owner: Value, /) -> Value | None:
        is_known = getattr(owner.type, name, None) is method and behind(owner).type in DICTS
        return view_of(behind(owner), name) if is_known else None


_dict_models(dict)
_dict_models(OrderedDict)
for _kind, _name in product((*DICTS, MappingProxyType), set(VIEWS.values())):
    _view_model(_kind, _name)


@_model(MappingProxyType)
def _proxy(ctx: Context, owner: Value, /) -> Value | None:
    return Virtual(MappingProxyType, [owner]) if owner.type in DICTS else None


@_model(iter)
def _iter(ctx: Context, given: Value, /) -> Value | None:
    return iterator_over(ctx, given) if _is_listable(ctx, given) else None


@_model(next)
def _next(ctx: Context, iterator: Value, default: Value | None = None, /) -> Value | None:
    if not is_iterator(iterator):
        return None
    if result := next_item(ctx, iterator, "next()") or default:
        return result
    raise StopIteration


@_model(sum)
def _sum(ctx: Context, given: Value, /, start: Value = _ZERO) -> Value | None:
    is_here = given.type is not range and _is_listable(ctx, given)
    return _summed(ctx, iterate(ctx, given), start) if is_here else None


def _summed(ctx: Context, terms: Iterator[Value], start: Value) -> Value:
    """Return a sum. Python adds a run of its own numbers with extra care, so it is given those."""
    if issubclass(start.type, str | bytes | bytearray):
        return ctx.graph_break("sum()", applied(sum, _EMPTY, start))  # which raises
    numbers: list[Value] = []
    for term in terms:
        if not {term.type, start.type} <= {bool, int, float, complex}:
            rest = chain([term], terms)
            break
        numbers.append(term)
    else:
        rest = chain()
    if numbers:
        start = ctx.recorder.compute(applied(sum, Virtual(list, numbers), start), path="sum(...)")
    return reduce(lambda a, b: binary_op(ctx, BINARY[ast.Add], a, b), rest, start)


def _consumer_model(function: Callable[..., bool]) -> None:
    @_model(function)
    def model(ctx: Context, given: Value, /) -> Value | None:
        is_here = _is_listable(ctx, given)
        return consumed(ctx, Constant(function), iterate(ctx, given)) if is_here else None


_consumer_model(any)
_consumer_model(all)


@_model(reduce)
def _reduce(ctx: Context, function: Value, given: Value, start: Value, /) -> Value | None:
    if not is_sequence(given):
        return None
    return reduce(lambda a, b: ctx.call(function, [a, b]), iterate(ctx, given), start)


@_model(list.append)
def _append(ctx: Context, owner: Value, value: Value, /) -> Value | None:
    if owner.type is not list:
        return None
    if isinstance(owner, Virtual):
        owner.parts.append(value)
    else:
        ctx.effects.store(Reference(owner, None), value, resizes=True)
    return NONE


@_model(list.extend)
def _extend(ctx: Context, owner: Value, given: Value, /) -> Value | None:
    if owner.type is not list or not is_sequence(given):
        return None
    is_own = isinstance(owner, Virtual)
    for each in contents_of(ctx, given) if is_own else list(iterate(ctx, given)):
        _append(ctx, current(owner), each)
    return NONE


@_model(list.pop)
def _pop(ctx: Context, owner: Value, at: Value = _LAST, /) -> Value | None:
    is_known = isinstance(owner := ctx.events.counted(owner), Virtual) and isinstance(at, Constant)
    return owner.parts.pop(at.example) if is_known else None  # type: ignore[union-attr]


@_model(list.index)
def _index(ctx: Context, owner: Value, wanted: Value, /) -> Value | None:
    if (
        owner.type is not list or not ctx.stack.rules.has_short_lists
    ):  # the program's lists may be long
        return None
    items = Virtual(list, list(iterate(ctx, owner)))
    is_pure = is_plain(items) and is_plain(wanted)
    return ctx.recorder.compute(method_call(items, "index", wanted)) if is_pure else None


@_model(dict.get)
def _get(ctx: Context, owner: Value, key: Value, default: Value = NONE, /) -> Value | None:
    has_it = has_key(ctx, owner, key) if owner.type in DICTS else None
    return None if has_it is None else get_item(ctx, owner, key) if has_it else default


@_model(dict.setdefault)
def _setdefault(ctx: Context, owner: Value, key: Value, default: Value = NONE, /) -> Value | None:
    """Model `dict.setdefault`, but not on an OrderedDict, whose order it would pass by."""
    if isinstance(current(owner), Virtual) and not (isinstance(key, Constant) or key.type is str):
        return None  # which would need a trace for each key
    has_it = has_key(ctx, owner, key) if owner.type in (dict, defaultdict) else None
    if has_it is None:
        return None
    if has_it:
        return get_item(ctx, owner, key)
    set_item(ctx, owner, key, default)
    return default
