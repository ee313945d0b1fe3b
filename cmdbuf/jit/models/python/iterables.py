"""Models of the built-ins that make, change or go through lists, dicts, sets and iterators."""

import ast
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import chain, product, takewhile
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from cmdbuf.jit.models.python.containers import (
    behind,
    is_iterator,
    is_sequence,
    view_of,
    viewed,
)
from cmdbuf.jit.models.python.operators import BINARY
from cmdbuf.jit.models.registry import Models
from cmdbuf.jit.trace.effects import Place
from cmdbuf.jit.trace.values import (
    DICTS,
    NONE,
    NUMBERS,
    VIEWS,
    Built,
    Constant,
    Keywords,
    Method,
    Value,
    current,
    is_fixed,
    is_plain,
    tuple_of,
)

if TYPE_CHECKING:
    from cmdbuf.jit.interpret.tracer import Tracer

_ZERO, _LAST, _EMPTY = Constant(0), Constant(-1), Constant(())
_TAKERS = {id(e): e.__name__ for e in (dict, list, max, min, set, sorted, str.join, tuple)}
_models = Models()
_model, call = _models.of, _models.call


def lazily(
    tracer: "Tracer", function: Value, args: Sequence[Value], keywords: Keywords
) -> Iterator[Value] | None:
    """The items of a call such as zip(a, b), where it is gone through at once."""
    if not isinstance(function, Constant) or not all(map(is_fixed, keywords.values())):
        return None
    options = {key: each.now for key, each in keywords.items() if isinstance(each, Constant)}
    if function.now is zip:
        return (tuple_of(list(each)) for each in zip(*map(tracer.items, args), **options))  # noqa: B905
    if function.now is chain and not keywords:
        return chain.from_iterable(map(tracer.items, args))
    if function.now is enumerate and args and all(isinstance(e, Constant) for e in args[1:]):
        start = [tracer.tape.pin(each).now for each in args[1:]]
        numbered = enumerate(tracer.items(args[0]), *start, **options)
        return (tuple_of([Constant(number), each]) for number, each in numbered)
    is_reversal = function.now is reversed and len(args) == 1 and not keywords
    if is_reversal and (is_sequence(whole := args[0]) or whole.kind is range):
        numbers = reversed(range(tracer.length(whole)))
        present = takewhile(lambda n: n < tracer.length(whole), numbers)
        return (tracer.item(whole, Constant(n)) for n in present)
    return None


def consumed(
    tracer: "Tracer", function: Value, items: Iterator[Value], rest: Sequence[Value] = (),
    keywords: Keywords | None = None,
) -> Value | None:  # fmt: skip
    """Model the built-ins that act on each item before they ask for the next."""
    others = [*rest, *(keywords or {}).values()]
    if isinstance(function, Method) and function.function.now is list.extend and not others:
        for each in items:
            tracer.call(Constant(list.append), [function.owner, each])
        return NONE
    if not isinstance(function, Constant):
        return None
    if (function.now is any or function.now is all) and not others:
        return Constant(function.now(map(tracer.truth, items)))
    if function.now is sum and len(others) <= 1 and {*(keywords or ())} <= {"start"}:
        return _summed(tracer, items, *others or [_ZERO])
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
    name = _TAKERS.get(id(callee.now)) if isinstance(callee, Constant) else None
    if name is None or (name == "join") != is_method or (name != "sorted" and "key" in keywords):
        return False
    for each in items:
        taken.append(each)
        is_pair = name == "dict" and isinstance(each, Built) and each.kind is tuple
        compared = each.parts[0] if is_pair else each  # type: ignore[union-attr]
        if name in ("dict", "max", "min", "set") and not is_plain(compared):
            return False
    return True


@_model(len)
def _len(tracer: "Tracer", value: Value, /) -> Value | None:
    if not is_sequence(value := behind(value)) and value.kind not in DICTS:
        method = None if is_plain(value) else tracer.special_method(value, "__len__")
        return method and tracer.call(method, [value])
    return tracer.size(value)


def _is_listable(tracer: "Tracer", value: Value) -> bool:
    """Whether it is worth going through it here: one that grows would need a trace each time."""
    value, _ = viewed(value) or (behind(value), "")
    if is_sequence(value) or value.kind in DICTS:
        return isinstance(tracer.size(value), Constant) or tracer.in_library
    return value.kind is range or is_iterator(value)


@_model(list)
def _list(tracer: "Tracer", given: Value = _EMPTY, /) -> Value | None:
    is_here = tracer.all_events(given) or _is_listable(tracer, given)
    return Built(list, tracer.contents(given)) if is_here else None


@_model(tuple)
def _tuple(tracer: "Tracer", given: Value = _EMPTY, /) -> Value | None:
    if given.kind is tuple:
        return given
    return tuple_of(list(tracer.items(given))) if _is_listable(tracer, given) else None


@_model(set)
def _set(tracer: "Tracer", given: Value = _EMPTY, /) -> Value | None:
    """Not of a dict, for which Python sizes the table at once, and so orders it otherwise."""
    if not (is_sequence(given) or viewed(given)) or not _is_listable(tracer, given):
        return None
    members = list(tracer.items(given))
    is_hashable = all(each.kind in (*NUMBERS, str) for each in members)
    return Built(set, [tuple_of(members)]) if is_hashable else None


def _dict_models(kind: Any) -> None:
    @_model(kind)
    def make(tracer: "Tracer", /, *given: Value, **keywords: Value) -> Value | None:
        return None if given else Built(kind, keywords)

    @_model(kind.pop)
    def pop(tracer: "Tracer", owner: Value, key: Value, /, *default: Value) -> Value | None:
        owner = tracer.resizable(owner)
        is_key = isinstance(key, Constant) or key.kind is str
        if not (is_key and isinstance(owner, Built) and owner.kind is kind):
            return None
        return owner.parts.pop(tracer.tape.pin(key).now, *default)


def _view_model(kind: type, name: str) -> None:
    @_model(method := getattr(kind, name))
    def model(tracer: "Tracer", owner: Value, /) -> Value | None:
        is_known = getattr(owner.kind, name, None) is method and behind(owner).kind in DICTS
        return view_of(behind(owner), name) if is_known else None


_dict_models(dict)
_dict_models(OrderedDict)
for _kind, _name in product((*DICTS, MappingProxyType), set(VIEWS.values())):
    _view_model(_kind, _name)


@_model(MappingProxyType)
def _proxy(tracer: "Tracer", owner: Value, /) -> Value | None:
    return Built(MappingProxyType, [owner]) if owner.kind in DICTS else None


@_model(iter)
def _iter(tracer: "Tracer", given: Value, /) -> Value | None:
    return tracer.iterator(given) if _is_listable(tracer, given) else None


@_model(next)
def _next(tracer: "Tracer", iterator: Value, default: Value | None = None, /) -> Value | None:
    if not is_iterator(iterator):
        return None
    if result := tracer.next(iterator, "next()") or default:
        return result
    raise StopIteration


@_model(sum)
def _sum(tracer: "Tracer", given: Value, /, start: Value = _ZERO) -> Value | None:
    is_here = given.kind is not range and _is_listable(tracer, given)
    return _summed(tracer, tracer.items(given), start) if is_here else None


def _summed(tracer: "Tracer", terms: Iterator[Value], start: Value) -> Value:
    """Python sums a run of its own numbers with extra care, so those go to it together."""
    if issubclass(start.kind, str | bytes | bytearray):
        return tracer.hand_over("sum()", "sum((), {})", start)  # which raises
    numbers: list[Value] = []
    for term in terms:
        if not {term.kind, start.kind} <= {bool, int, float, complex}:
            rest = chain([term], terms)
            break
        numbers.append(term)
    else:
        rest = chain()
    if numbers:
        start = tracer.tape.compute("sum({}, {})", Built(list, numbers), start, path="sum(...)")
    return reduce(lambda a, b: tracer.binary(BINARY[ast.Add], a, b), rest, start)


def _consumer_model(function: Callable[..., bool]) -> None:
    @_model(function)
    def model(tracer: "Tracer", given: Value, /) -> Value | None:
        is_here = _is_listable(tracer, given)
        return consumed(tracer, Constant(function), tracer.items(given)) if is_here else None


_consumer_model(any)
_consumer_model(all)


@_model(reduce)
def _reduce(tracer: "Tracer", function: Value, given: Value, start: Value, /) -> Value | None:
    if not is_sequence(given):
        return None
    return reduce(lambda a, b: tracer.call(function, [a, b]), tracer.items(given), start)


@_model(list.append)
def _append(tracer: "Tracer", owner: Value, value: Value, /) -> Value | None:
    if owner.kind is not list:
        return None
    if isinstance(owner, Built):
        owner.parts.append(value)
    else:
        tracer.store(Place(owner, None), value, resizes=True)
    return NONE


@_model(list.extend)
def _extend(tracer: "Tracer", owner: Value, given: Value, /) -> Value | None:
    if owner.kind is not list or not is_sequence(given):
        return None
    is_own = isinstance(owner, Built)
    for each in tracer.contents(given) if is_own else list(tracer.items(given)):
        _append(tracer, current(owner), each)
    return NONE


@_model(list.pop)
def _pop(tracer: "Tracer", owner: Value, at: Value = _LAST, /) -> Value | None:
    is_known = isinstance(owner := tracer.counted(owner), Built) and isinstance(at, Constant)
    return owner.parts.pop(at.now) if is_known else None  # type: ignore[union-attr]


@_model(list.index)
def _index(tracer: "Tracer", owner: Value, wanted: Value, /) -> Value | None:
    if owner.kind is not list or not tracer.in_library:  # the program's lists may be long
        return None
    items = Built(list, list(tracer.items(owner)))
    is_pure = is_plain(items) and is_plain(wanted)
    return tracer.tape.compute("{}.index({})", items, wanted) if is_pure else None


@_model(dict.get)
def _get(tracer: "Tracer", owner: Value, key: Value, default: Value = NONE, /) -> Value | None:
    has_it = tracer.has_key(owner, key) if owner.kind in DICTS else None
    return None if has_it is None else tracer.item(owner, key) if has_it else default
