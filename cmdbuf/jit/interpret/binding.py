"""Binding a call's arguments, defaults and closure to the variables of a frame."""

import ast
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from cmdbuf.jit.data import MISSING
from cmdbuf.jit.interpret.outlining import LoopNode
from cmdbuf.jit.interpret.source import Definition, Untraceable, definition_of
from cmdbuf.jit.interpret.unrolling import MOST_NUMBERS
from cmdbuf.jit.ir import ARGS, FUNCTION, KEYWORDS, Opcode, attribute_of
from cmdbuf.jit.models.context import Context
from cmdbuf.jit.models.python.attributes import get_attribute
from cmdbuf.jit.models.python.containers import get_item, has_key, iterate, length_of
from cmdbuf.jit.models.python.operators import truth_of
from cmdbuf.jit.trace.effects import Reference
from cmdbuf.jit.trace.values import Constant, Keywords, Value, Variable, Virtual, current, tuple_of


def outer_arguments(ctx: Context, function: Any) -> tuple[list[Value], Keywords]:
    """Load the arguments of the jitted call, and give each the path of its parameter."""
    recorder = ctx.recorder
    given, by_keyword = (recorder.argument(each) for each in (ARGS, KEYWORDS))
    code = getattr(function, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    names = names[1:] if isinstance(function, MethodType) else names

    def loaded(holder: Value, key: int | str, name: str) -> Value:
        if recorder.query(lambda all: _is_likely_to_change(all[key], name, function), holder):
            recorder.profile.expect_change(name)
        return ctx.effects.read(Reference(holder, Constant(key)), name)

    numbers = range(length_of(ctx, given))
    args = [loaded(given, n, names[n] if n < len(names) else f"args[{n}]") for n in numbers]
    keys = iterate(ctx, by_keyword) if truth_of(ctx, by_keyword) else ()
    spelled = [recorder.specialize(key).example for key in keys]
    return args, {key: loaded(by_keyword, key, key) for key in spelled}


def _is_likely_to_change(argument: Any, name: str, function: Any) -> bool:
    """Return whether an argument is a float, such as the time, or the length of a long loop."""
    if type(argument) is not int or argument <= MOST_NUMBERS:
        return isinstance(argument, float | np.floating)
    try:
        body = definition_of(function.__code__, function.__globals__).body
    except (AttributeError, Untraceable):
        return False
    loops = (e for statement in body for e in ast.walk(statement) if isinstance(e, LoopNode))
    heads = (each.iter if isinstance(each, ast.For) else each.test for each in loops)
    return any(getattr(each, "id", None) == name for head in heads for each in ast.walk(head))


def outer_function(ctx: Context, function: Any) -> Value:
    """Load the jitted function. Any other that is made by the same `def` may take its place."""
    recorder, given = ctx.recorder, ctx.recorder.argument(FUNCTION)
    is_inner = type(function) is FunctionType and "<" in function.__code__.co_qualname
    name = getattr(getattr(function, "__code__", None), "co_name", "the function")
    loaded = recorder.load(Opcode.VALUE(given), name, limit=0 if is_inner else None)
    if isinstance(loaded, Variable):
        recorder.watch.lasting.add(loaded.var)
    return loaded


def bound_arguments(
    ctx: Context, function: Value, definition: Definition, args: list[Value], keywords: Keywords
) -> Keywords | None:
    """Return the value of each parameter, or None if the arguments do not fit."""
    try:
        bound = definition.bind(*args, **keywords)
    except TypeError:
        return None
    positional = definition.code.co_varnames[: definition.code.co_argcount]
    for name, given in bound.items():
        if type(given) is tuple:
            bound[name] = tuple_of(list(given))
        elif type(given) is dict:
            bound[name] = Virtual(dict, given)
        elif given is MISSING and name in positional:
            defaults = get_attribute(ctx, function, "__defaults__")
            from_end = len(positional) - positional.index(name)
            if defaults.type is not tuple or (count := length_of(ctx, defaults)) < from_end:
                return None
            bound[name] = get_item(ctx, defaults, Constant(count - from_end))
        elif given is MISSING:
            defaults = get_attribute(ctx, function, "__kwdefaults__")
            if defaults.type is not dict or not has_key(ctx, defaults, Constant(name)):
                return None
            bound[name] = get_item(ctx, defaults, Constant(name))
    return bound


def closure_of(ctx: Context, function: Value, definition: Definition) -> Keywords:
    """Return the cell of each of a function's free variables."""
    if not (names := definition.code.co_freevars):
        return {}
    if isinstance(function, Constant):
        cells = function.example.__closure__
        return {name: Constant(cell, name) for name, cell in zip(names, cells, strict=True)}
    if isinstance(function, Variable) and function.var in ctx.recorder.watch.lasting:
        return _outer_cells(ctx, function, names)
    return dict(zip(names, iterate(ctx, get_attribute(ctx, function, "__closure__")), strict=True))


def _outer_cells(ctx: Context, function: Variable, names: tuple[str, ...]) -> Keywords:
    """Return the jitted function's cells, which need no guards but that on its code."""
    recorder = ctx.recorder
    closure = recorder.load_fixed(attribute_of(function, "__closure__"), "its closure")
    items = (Opcode.GET_ITEM(closure, Constant(at)) for at in range(len(names)))
    cells = list(map(recorder.load_fixed, items, names))
    recorder.watch.lasting.update(each.var for each in cells)
    if recorder.query(lambda all: len({*map(id, all)}) == len(all), closure):
        ctx.effects.distinct_cells.update(each.var for each in cells)
    return dict(zip(names, cells, strict=True))


def built_ins_of(ctx: Context, function: Value) -> Constant:
    """Return the built-ins that a function's globals had when it was made."""
    if isinstance(function := current(function), Virtual):
        return function.parts["__builtins__"]
    return ctx.recorder.fold(attribute_of(function, "__builtins__"))
