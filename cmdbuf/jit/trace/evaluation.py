"""Python with a `{}` for each value: how it is run at once, and how a value is shown in it."""

import reprlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cmdbuf.jit.runtime.fragment import BUILTINS
from cmdbuf.jit.trace.values import Built, Constant, Keywords, Value, concrete, is_data


@lru_cache(maxsize=4096)
def function_for(template: str, count: int) -> Callable[..., Any]:
    names = [f"a{number}" for number in range(count)]
    source = f"lambda {', '.join(names)}: {template.format(*names)}"
    return eval(compile(source, "<cmdbuf.jit>", "eval"), dict(BUILTINS))


def evaluated(template: str, values: Sequence[Value]) -> Any:
    return function_for(template, len(values))(*map(concrete, values))


def can_fold(template: str, values: Sequence[Value]) -> bool:
    """Return whether one result of a computation on constants can serve every call.

    It cannot if numpy flags it, since `np.errstate` decides anew each time whether that raises or
    warns. Nor can a NaN, which containers find by its identity alone.
    """
    try:
        with np.errstate(all="raise"):
            result = evaluated(template, values)
    except FloatingPointError:
        return False
    return not isinstance(result, float | complex | np.inexact) or bool(result == result)


@lru_cache(maxsize=1024)
def _statement_for(template: str, count: int) -> Any:
    return compile(template.format(*(f"a{n}" for n in range(count))), "<cmdbuf.jit>", "exec")


def execute(template: str, values: Sequence[Value]) -> None:
    names = {f"a{number}": concrete(each) for number, each in enumerate(values)}
    exec(_statement_for(template, len(values)), names)


def call_template(function: Value, args: Sequence[Value], keywords: Keywords) -> tuple[Any, ...]:
    """With its values."""
    mapping = [Built(dict, keywords)] if keywords else []
    spelled = ", ".join(["{}"] * len(args) + ["**{}"] * len(mapping))
    return f"{{}}({spelled})", function, *args, *mapping


class _Abbreviations(reprlib.Repr):
    """Shows data briefly, and survives a `repr` that raises, as that of a very large int does."""

    repr_int = reprlib.Repr.repr_instance


_abbreviations = _Abbreviations()
_abbreviations.maxother = _abbreviations.maxstring = 80


def path_of(value: Value) -> str:
    if type(value) is not Constant or value.path:
        return value.path
    now = value.now
    return _abbreviations.repr(now) if is_data(now) else getattr(now, "__name__", "...")
