"""Models of the built-ins that make or ask about one object, where it is not a plain value."""

import dataclasses
import keyword
import operator
import typing
from abc import ABCMeta
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cmdbuf.jit.data import is_data, lookup, module_of
from cmdbuf.jit.models.context import Context
from cmdbuf.jit.models.python.attributes import get_attribute, has_attribute, set_attribute
from cmdbuf.jit.models.python.classes import class_attribute, is_ordinary, is_sealed, special_method
from cmdbuf.jit.models.python.containers import (
    is_named_tuple,
)
from cmdbuf.jit.models.python.operators import BINARY, Operator, binary_op, truth_of
from cmdbuf.jit.models.registry import Models
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Keywords,
    Method,
    Value,
    Virtual,
    concrete,
    is_plain,
    tuple_of,
)

_models = Models()
_model, call = _models.of, _models.call


def named_tuple(ctx: Context, kind: Any, args: Sequence[Value], keywords: Keywords) -> Value | None:
    """Model the making of a named tuple. Returns None for any other class."""

    def is_generated() -> bool:
        new = getattr(lookup(kind, "__new__"), "__func__", None)
        is_own = "_tuple_new" in getattr(new, "__globals__", ())
        return is_own and is_named_tuple(kind) and kind.__init__ is object.__init__

    if not ctx.recorder.query(is_generated):
        return None
    names = kind._fields[len(args) :]
    if len(args) > len(kind._fields) or set(names) != keywords.keys():
        return None
    return Virtual(kind, [*args, *(keywords[name] for name in names)])


def data_class(ctx: Context, kind: Any, args: Sequence[Value], keywords: Keywords) -> Value | None:
    """Model the making of a dataclass, whose `__init__` has no source to inline."""

    fields = ctx.recorder.query(lambda: _simple_fields(kind))
    if fields is None or len(args) > len(fields):
        return None
    rest = fields[len(args) :]
    defaults = {f.name: Constant(f.default) for f in rest if is_data(f.default)}
    if (given := defaults | keywords).keys() != {each.name for each in rest}:
        return None
    values = [*args, *(given[each.name] for each in rest)]
    return Virtual(kind, dict(zip((each.name for each in fields), values, strict=True)))


def _simple_fields(kind: Any) -> tuple[dataclasses.Field[Any], ...] | None:
    """Return the fields of a dataclass whose `__init__` only stores its arguments."""
    code = getattr(vars(kind).get("__init__"), "__code__", None)
    if not code or code.co_filename != "<string>" or "__dataclass_fields__" not in vars(kind):
        return None
    if hasattr(kind, "__post_init__") or not is_ordinary(kind, frozen=True):
        return None
    fields = dataclasses.fields(kind)
    names = tuple(each.name for each in fields)
    has_descriptor = any(hasattr(lookup(kind, name), "__get__") for name in names)
    return (
        fields if code.co_varnames[1 : code.co_argcount] == names and not has_descriptor else None
    )


def _operator_model(op: Operator) -> None:
    @_model(getattr(operator, f"__{op.name}__"))
    def model(ctx: Context, left: Value, right: Value, /) -> Value:
        return binary_op(ctx, op, left, right)


for _op in BINARY.values():
    _operator_model(_op)


@_model(typing.cast)
def _cast(ctx: Context, kind: Value, value: Value, /) -> Value:
    return value


@_model(type)
def _type(ctx: Context, value: Value, /) -> Value:
    return Constant(value.type)


@_model(isinstance)
def _isinstance(ctx: Context, value: Value, kinds: Value, /) -> Value | None:
    def by_class(wanted: Any) -> bool | None:
        each = wanted if isinstance(wanted, tuple) else typing.get_args(wanted) or (wanted,)
        is_generic = type(wanted) is typing.GenericAlias  # type: ignore[attr-defined]
        is_usual = not is_generic and all(map(_goes_by_class, _flat(each)))
        is_honest = lookup(value.type, "__class__") is lookup(object, "__class__")
        return issubclass(value.type, wanted) if is_usual and is_honest else None

    is_proxy = module_of(value.type) == "weakref"
    answer = ctx.recorder.query(by_class, kinds) if isinstance(kinds, Constant) else None
    if answer is None or is_proxy:
        return None
    # A class may be registered with an ABC later, or be given other bases.
    is_settled = is_sealed(value.type) and type(concrete(kinds)) is type
    if not (is_settled or ctx.stack.rules.trusts_constants):
        ctx.recorder.guard(applied(issubclass, Constant(value.type), kinds))
    return Constant(answer)


@_model(issubclass)
def _issubclass(ctx: Context, kind: Value, kinds: Value, /) -> Value | None:
    """Model `issubclass` where no metaclass has a say, so that it runs no other code."""

    def is_usual(given: Any, wanted: Any) -> bool:
        each = _flat(wanted) if type(wanted) is tuple else [wanted]
        return issubclass(type(given), type) and all(type(one) is type for one in each)

    is_known = isinstance(kind, Constant) and isinstance(kinds, Constant)
    if not is_known or not ctx.recorder.query(is_usual, kind, kinds):
        return None
    return Constant(ctx.recorder.guard(applied(issubclass, kind, kinds)))  # `__bases__` may change


def _goes_by_class(wanted: Any) -> bool:
    """Return whether `isinstance(x, wanted)` looks at no more of `x` than its class."""
    usual = lookup(type, "__instancecheck__"), lookup(ABCMeta, "__instancecheck__")
    has_usual_check = lookup(type(wanted), "__instancecheck__") in usual
    return isinstance(wanted, type) and (has_usual_check or wanted is np.dtype)


def _flat(kinds: tuple[Any, ...]) -> Iterator[Any]:
    for each in kinds:
        yield from _flat(each) if isinstance(each, tuple) else [each]


@_model(np.isscalar)
def _isscalar(ctx: Context, value: Value, /) -> Value:
    return Constant(
        not isinstance(value, Virtual | Method) and ctx.recorder.query(np.isscalar, value)
    )


@_model(callable)
def _callable(ctx: Context, value: Value, /) -> Value:
    return Constant(callable(class_attribute(ctx, value.type, "__call__")))


@_model(getattr)
def _getattr(ctx: Context, owner: Value, name: Value, /, *default: Value) -> Value | None:
    if not (spelled := _identifier(ctx, name)):
        return None
    if not default or (has_it := has_attribute(ctx, owner, spelled)):
        return get_attribute(ctx, owner, spelled)
    return None if has_it is None else default[0]


@_model(hasattr)
def _hasattr(ctx: Context, owner: Value, name: Value, /) -> Value | None:
    spelled = _identifier(ctx, name)
    has_it = has_attribute(ctx, owner, spelled) if spelled else None
    return None if has_it is None else Constant(has_it)


@_model(setattr)
def _setattr(ctx: Context, owner: Value, name: Value, value: Value, /) -> Value | None:
    if spelled := _identifier(ctx, name):
        set_attribute(ctx, owner, spelled, value)
    return NONE if spelled else None


def _identifier(ctx: Context, name: Value) -> str:
    """Return an attribute's name if generated code can spell it, and else an empty string."""
    spelled = ctx.recorder.specialize(name).example if name.type is str else ""
    is_spellable = spelled.isascii() and spelled.isidentifier() and not keyword.iskeyword(spelled)
    return spelled if is_spellable else ""


@_model(abs)
def _abs(ctx: Context, value: Value, /) -> Value | None:
    method = None if is_plain(value) else special_method(ctx, value, "__abs__")
    return method and ctx.call(method, [value])


@_model(bool)
def _bool(ctx: Context, value: Value, /) -> Value | None:
    return None if is_plain(value) else Constant(truth_of(ctx, value))


@_model(slice)
def _slice(ctx: Context, first: Value, /, *rest: Value) -> Value | None:
    parts = [first, *rest, NONE][:3] if rest else [NONE, first, NONE]
    return slice_of(parts) if len(rest) < 3 else None


def slice_of(parts: list[Value]) -> Value:
    whole = tuple_of(parts)
    return Constant(slice(*whole.example)) if isinstance(whole, Constant) else Virtual(slice, parts)
