"""Python's rules for items and iteration, on the tracer's values."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from cmdbuf.jit.data import DICTS, ITERATORS, MISSING, VIEWS, lookup
from cmdbuf.jit.ir import Opcode, infix
from cmdbuf.jit.models.context import Context
from cmdbuf.jit.models.python.attributes import is_frozen, raise_missing
from cmdbuf.jit.models.python.classes import class_attribute, special_method
from cmdbuf.jit.trace.effects import Reference
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.values import (
    NONE,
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

_END = Constant(MISSING)


def is_sequence(value: Value) -> bool:
    """Return whether a value is a list, a tuple or an ordinary named tuple."""
    kind = value.type
    return kind is list or (issubclass(kind, tuple) and (kind is tuple or is_named_tuple(kind)))


def is_named_tuple(kind: type) -> bool:
    own = ("__getitem__", "__iter__", "__len__", "__bool__", "__getattr__")
    return hasattr(kind, "_fields") and all(lookup(kind, n) is lookup(tuple, n) for n in own)


def view_of(owner: Value, name: str) -> Virtual:
    return Virtual(type(getattr(owner.type(), name)()), [owner])


def viewed(value: Value) -> tuple[Value, str] | None:
    """Return the dict and the method's name, if a value is a virtual view such as `d.keys()`."""
    if isinstance(value := current(value), Virtual) and value.type in VIEWS:
        return current(value.parts[0]), VIEWS[value.type]
    return None


def is_iterator(value: Value) -> bool:
    return isinstance(value, Virtual) and value.type in ITERATORS.values()


def behind(value: Value) -> Value:
    """Return the dict behind a virtual read-only proxy, and any other value as it is."""
    value = current(value)
    is_proxy = isinstance(value, Virtual) and value.type is MappingProxyType
    return current(value.parts[0]) if is_proxy else value  # type: ignore[union-attr]


def get_item(ctx: Context, owner: Value, key: Value) -> Value:
    """Return `owner[key]`."""
    recorder, owner, key = ctx.recorder, ctx.events.counted(behind(owner)), unpacked(ctx, key)
    if isinstance(owner, Virtual) and is_plain(key) and key.type is not np.ndarray:
        if owner.type in DICTS:
            return owner.parts[recorder.specialize(key).example]
        if is_sequence(owner) and (isinstance(key, Constant) or not is_plain(owner)):
            parts = owner.parts if owner.type is list else tuple(owner.parts)  # for its errors
            return _part(owner, parts[recorder.specialize(key).example], key.type is slice)
    if is_frozen(ctx, owner) and isinstance(key, Constant):
        return recorder.fold(Opcode.GET_ITEM(owner, key))
    if is_plain(owner) and is_plain(key):
        return recorder.compute(Opcode.GET_ITEM(owner, key))
    unrolls = ctx.stack.rules.has_short_lists
    if owner.type is list and key.type is slice and is_plain(key) and not unrolls:
        ctx.effects.stored_at(Reference(owner, None))
        return recorder.compute(Opcode.GET_ITEM(owner, key), path=f"{path_of(owner)}[...]")
    if is_sequence(owner) and key.type is slice and is_plain(key):
        return _part(owner, list(iterate(ctx, owner))[recorder.specialize(key).example], True)
    is_made = owner.type is defaultdict and not has_key(ctx, owner, key)
    if not is_made and (reference := _item_reference(ctx, owner, key)):
        if ctx.stack.try_depth and owner.type in DICTS and not has_key(ctx, owner, key):
            raise_missing(ctx, KeyError, Opcode.GET_ITEM(owner, key))
        return ctx.effects.read(reference, f"{path_of(owner)}[{path_of(key)}]")
    if method := special_method(ctx, owner, "__getitem__"):
        return ctx.call(method, [owner, key])
    return ctx.graph_break(f"{path_of(owner)}[...]", Opcode.GET_ITEM(owner, key))


def _part(whole: Value, part: Any, is_slice: bool) -> Value:
    if not is_slice:
        return part
    return Virtual(list, part) if whole.type is list else tuple_of(list(part))


def _item_reference(ctx: Context, owner: Value, key: Value) -> Reference | None:
    """Return a reference to an item, or None if only Python can tell which it is."""
    if isinstance(owner, Virtual) or key.type is np.ndarray:
        return None
    if exact := ctx.effects.exact_reference(owner, key):
        return exact
    if not is_plain(key):
        return Reference(owner, key) if owner.type in DICTS and _is_unique(ctx, key) else None
    if owner.type in DICTS:
        return Reference(
            owner, key if isinstance(key, Constant) else ctx.recorder.compute(Opcode.VALUE(key))
        )
    if not is_sequence(owner) or not issubclass(key.type, int | np.integer):
        return None
    if isinstance(key, Constant) and key.example < 0 and owner.type is not list:
        at = length_of(ctx, owner) + int(key.example)
        return Reference(owner, Constant(at)) if at >= 0 else None
    if isinstance(key, Constant) and key.example < 0:
        ctx.effects.before_sizing(owner)
        from_start = infix(Opcode.LEN(owner), "+", key)
        if not ctx.recorder.guard(infix(from_start, ">=", Constant(0))):
            return None
        key = ctx.recorder.compute(from_start, is_typed=True)
    return Reference(owner, key)


def _is_unique(ctx: Context, key: Value) -> bool:
    """Return whether a value is a key by its identity, as a parameter is in an optimizer."""
    return isinstance(key, Constant | Variable) and all(
        class_attribute(ctx, key.type, name) is lookup(object, name)
        for name in ("__hash__", "__eq__")
    )


def set_item(ctx: Context, owner: Value, key: Value, value: Value) -> None:
    """Do `owner[key] = value`."""
    recorder, owner, key = ctx.recorder, ctx.events.counted(owner), unpacked(ctx, key)
    is_simple = is_plain(key) and key.type not in (slice, np.ndarray)
    is_own_dict = isinstance(owner, Virtual) and owner.type in DICTS
    if is_own_dict and is_simple and not has_key(ctx, owner, key):
        owner = resizable(ctx, owner)
    if isinstance(owner, Virtual) and owner.type in (list, *DICTS) and is_simple:
        owner.parts[recorder.specialize(key).example] = value
        return
    if owner.type in (list, *DICTS) and (reference := _item_reference(ctx, owner, key)):
        resizes = ctx.effects.adds_key(reference)
        if owner.type in DICTS or not resizes:
            peek = (
                applied(dict.get, *reference.load.args) if owner.type in DICTS else reference.load
            )
            ctx.lifetimes.replace(reference, value, peek, resizes=resizes)
            return
    if method := special_method(ctx, owner, "__setitem__"):
        ctx.call(method, [owner, key, value])
        return
    what = f"a store to {path_of(owner)}[...]"
    ctx.graph_break(what, applied(operator.setitem, owner, key, value))


def has_key(ctx: Context, owner: Value, key: Value) -> bool | None:
    """Return whether a dict has a key, or None if only asking the real one would tell."""
    owner, key = current(owner), unpacked(ctx, key)
    if isinstance(owner, Virtual) and is_plain(key) and key.type is not np.ndarray:
        return ctx.recorder.specialize(key).example in owner.parts
    if (reference := _item_reference(ctx, owner, key)) is None:
        return None
    return bool(ctx.effects.stored_at(reference)) or ctx.recorder.guard(Opcode.CONTAINS(key, owner))


def size_of(ctx: Context, owner: Value) -> Value:
    """Return the length of a sequence or a dict: a Constant, unless it is known to change."""
    if isinstance(owner := ctx.events.counted(owner), Virtual | Constant):
        return Constant(length_of(ctx, owner))
    ctx.effects.before_sizing(owner)
    return ctx.recorder.load(Opcode.LEN(owner), path=f"len({owner.path})")


def length_of(ctx: Context, owner: Value) -> int:
    """Return the length of a sequence or a dict, and guard that it stays the same."""
    if isinstance(owner := ctx.events.counted(owner), Virtual):
        return len(owner.parts)
    if is_frozen(ctx, owner):
        return ctx.recorder.query(len, owner)
    ctx.effects.before_sizing(owner)
    return ctx.recorder.guard(Opcode.LEN(owner))


def iterate(ctx: Context, iterable: Value) -> Iterator[Value]:
    """Yield the items of a value. In PyOpenCL's code, an array's events come as one AllEvents."""
    iterable = behind(iterable)
    kind = iterable.type
    if ctx.stack.rules.passes_events_on and (events := ctx.events.all_in(iterable)) is not None:
        yield from events
    elif isinstance(iterable, Constant) and kind in (tuple, range, str):
        yield from map(Constant, iterable.example)
    elif is_sequence(iterable) or (kind in (range, str, np.ndarray) and is_plain(iterable)):
        number = 0
        while number < length_of(ctx, iterable):
            yield get_item(ctx, iterable, Constant(number))
            number += 1
    else:
        what = f"going through {path_of(iterable)}"
        iterator = iterator_over(ctx, iterable) or ctx.graph_break(what, applied(iter, iterable))
        while each := next_item(ctx, iterator, what):
            yield each


def contents_of(ctx: Context, sequence: Value) -> list[Value]:
    """Return a sequence's items for another list, where an array's events need no count."""
    events = ctx.events.all_in(sequence)
    if events is None or ctx.stack.rules.passes_events_on:
        return list(iterate(ctx, sequence))
    return ctx.events.snapshot(events)


def iterator_over(ctx: Context, iterable: Value) -> Value | None:
    """Return a virtual iterator over a list, a tuple or a dict, and else None.

    Its parts are what it goes through, how many it has given, and a dict's keys.
    """
    if is_iterator(iterable := behind(iterable)):
        return iterable
    if iterable.type in (list, tuple):
        return Virtual(ITERATORS[iterable.type], [iterable, Constant(0), NONE])
    owner, name = viewed(iterable) or (iterable, "keys")
    if owner.type not in DICTS:
        return None
    view = view_of(owner, name)
    iterator = Virtual(ITERATORS[view.type], [view, Constant(0), _keys(ctx, owner)])
    ctx.objects.dict_iterators.append(weakref.ref(iterator))
    return iterator


def _keys(ctx: Context, owner: Value) -> Value:
    if isinstance(owner, Virtual):
        return Constant(tuple(owner.parts))
    ctx.effects.before_sizing(owner)
    return ctx.recorder.load(Opcode.KEYS(owner), path=f"keys of {path_of(owner)}")


def next_item(ctx: Context, iterator: Value, what: str) -> Value | None:
    """Return an iterator's next item, or None at its end."""
    if not is_iterator(iterator := current(iterator)):
        each = ctx.graph_break(what, applied(next, iterator, _END))
        is_end = each.type is object and ctx.recorder.guard(Opcode.IS(each, _END))
        return None if is_end else each
    assert isinstance(iterator, Virtual)
    source, taken, keys = iterator.parts
    if taken is NONE:
        return None
    owner, name = viewed(source) or (source, "")
    if name and not isinstance(owner, Virtual):
        ctx.effects.before_sizing(owner)
        if iterator.materialized:  # since a store has changed the dict's size
            return next_item(ctx, iterator, what)
    length = length_of(ctx, keys if name else owner)
    iterator.parts[1] = Constant(taken.example + 1) if taken.example < length else NONE
    if taken.example >= length:
        return None
    key = get_item(ctx, keys, taken) if name else taken
    if name == "keys":
        return key
    return (
        tuple_of([key, get_item(ctx, owner, key)]) if name == "items" else get_item(ctx, owner, key)
    )


def resizable(ctx: Context, owner: Value) -> Value:
    """Return a dict whose keys are about to change: the real one, if it is being iterated."""
    if isinstance(owner := current(owner), Virtual):
        sources = (viewed(each.parts[0]) for each in ctx.objects.open_dict_iterators())
        if any(source and source[0] is owner for source in sources):
            ctx.effects.end_fragment()
    return current(owner)


def unpacked(ctx: Context, value: Value) -> Value:
    """Return a tuple of the program's as a virtual one, so that it can be seen to be plain."""
    if value.type is tuple and isinstance(value, Variable) and not value.is_plain:
        return tuple_of([unpacked(ctx, each) for each in iterate(ctx, value)])
    return current(value)


def keywords_of(ctx: Context, mapping: Value) -> Keywords:
    """Return the keyword arguments that `**mapping` gives."""
    if mapping.type not in DICTS:
        mapping = ctx.graph_break(
            f"**{path_of(mapping)}", applied(dict, Opcode.DOUBLE_STAR(mapping))
        )
    keys = iterate(ctx, mapping)
    return {ctx.recorder.specialize(key).example: get_item(ctx, mapping, key) for key in keys}
