"""Questions about real Python objects and their classes. None runs any of the program's code."""

from collections import OrderedDict, defaultdict
from enum import Enum
from itertools import chain
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import pyopencl as cl

MISSING: Any = object()
DEEPEST = 12  # tuples within tuples, beyond which one counts as any other object, such as a chain
NUMBERS = (bool, int, float, complex, *{np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG"})
_DATA = frozenset([*NUMBERS, str, bytes, range, type(None), type(...), type(NotImplemented)])
DICTS: tuple[type, ...] = dict, OrderedDict, defaultdict
_VIEWS = {name: [getattr(kind(), name)() for kind in DICTS] for name in ("keys", "values", "items")}
VIEWS = {type(view): name for name, views in _VIEWS.items() for view in views}
# The type of the iterator over each type of container.
ITERATORS: dict[type, type] = {
    type(each): type(iter(each)) for each in chain([list[Any](), ()], *_VIEWS.values())
}
# On numpy 1, a result's type can depend on a scalar's value.
TYPES_IGNORE_VALUES = int(np.__version__.partition(".")[0]) >= 2
bytes_of = b"".join  # of the items of a tuple
HANDLES = (cl.Context, cl.Device, cl.Platform)  # PyOpenCL wraps these anew at each query


def module_of(kind: type) -> str:
    """Return the name of a class's module. A class that ctypes makes for an array may have none."""
    return str(getattr(kind, "__module__", ""))


def lookup(kind: type, name: str) -> Any:
    """Return a class's attribute as it was defined, or MISSING."""
    for each in kind.__mro__:
        if name in each.__dict__:
            return each.__dict__[name]
    return MISSING


def is_deep(thing: Any, levels: int = DEEPEST) -> bool:
    """Return whether an object nests tuples too deeply for the functions that look into them."""
    if type(thing) not in (tuple, frozenset):
        return False
    return not levels or any(is_deep(each, levels - 1) for each in thing)


def is_data(thing: Any) -> bool:
    """Return whether an object is immutable, and computing with it runs no code of the program."""
    if (kind := type(thing)) in _DATA:
        return True
    if kind is tuple or kind is frozenset:
        return not is_deep(thing) and all(map(is_data, thing))
    if kind is slice:
        return is_data((thing.start, thing.stop, thing.step))
    if kind is type:
        return thing in _DATA or thing is object or issubclass(thing, np.generic)
    return issubclass(kind, np.dtype) or (issubclass(kind, Enum) and _is_plain_member(thing))


def _is_plain_member(member: Enum) -> bool:
    """Return whether an enum's member holds data, and has no operator of the program's."""
    operators = (
        method
        for base in type(member).__mro__
        for name, method in vars(base).items()
        if name.startswith("__") and name != "__init__" and type(method) is FunctionType
    )
    return is_data(member._value_) and all(each.__module__ == "enum" for each in operators)


def is_data_type(kind: type) -> bool:
    """Return whether every instance of a type is data."""
    return kind in _DATA or issubclass(kind, np.dtype)


def is_host_array(thing: Any) -> bool:
    return type(thing) is np.ndarray and not thing.dtype.hasobject


def contiguous_bytes(array: Any) -> int:
    return array.nbytes if array.flags.c_contiguous else 0


def has_nan(thing: Any) -> bool:
    """Return whether data is a NaN or holds one, which containers find by its identity alone."""
    if type(thing) in (tuple, frozenset):
        return not is_deep(thing) and any(map(has_nan, thing))
    return type(thing) in NUMBERS and bool(thing != thing)


def same(a: Any, b: Any) -> bool:
    """Return whether one object can stand for the other. 1 is not 1.0, and 0.0 is not -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float | complex | np.inexact):
        return np.array(a).tobytes() == np.array(b).tobytes()
    if type(a) is slice:
        return same((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    is_made_anew = isinstance(a, (*HANDLES, BuiltinFunctionType))  # as `dict.fromkeys` is
    return (is_made_anew or is_data(a)) and bool(a == b)
