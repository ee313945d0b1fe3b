"""What a function may do, for those that the tracer calls and does not follow."""

import _thread
import builtins
import logging
from collections import deque
from enum import Enum, auto
from functools import lru_cache
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cmdbuf.buffer import CommandBuffer
from cmdbuf.chain import CommandChain
from cmdbuf.frontends.jit.values import module_of
from cmdbuf.replay.submission import Submission


class Effect(Enum):
    """None of these enqueues unseen. Any other call might."""

    STORES = auto()  # an item in its first operand, or takes one out, and looks at no other
    ITERATES = auto()  # over its operands, and leaves their items alone
    COMPUTES = auto()  # from all that its operands hold, and may write the first
    DRAWS = auto()  # the same, with a result that differs each time
    FORMATS = auto()  # text
    REPORTS = auto()  # prints, logs or reads a clock, and changes nothing that the step reads
    LOOKS_UP = auto()  # the same answer until a cache or a setting changes
    ENQUEUES = auto()  # or otherwise works with OpenCL, where the capture's hooks see it


_BY_MODULE = {
    **dict.fromkeys(["collections", "_collections", "itertools"], Effect.ITERATES),
    **dict.fromkeys(["numpy", "math", "cmath", "operator", "_operator"], Effect.COMPUTES),
    **dict.fromkeys(["_heapq", "_bisect", "_struct", "array"], Effect.COMPUTES),
    **dict.fromkeys(["numpy.random", "random", "_random"], Effect.DRAWS),
    **dict.fromkeys(["logging", "warnings", "_warnings", "pprint", "loguru"], Effect.REPORTS),
    **dict.fromkeys(["time", "datetime", "_datetime", "tqdm"], Effect.REPORTS),
    **dict.fromkeys(["numpy.lib.npyio", "numpy.lib._npyio_impl"], Effect.REPORTS),
    "pyopencl": Effect.ENQUEUES,
}
OUTPUT_PACKAGES = {name for name, effect in _BY_MODULE.items() if effect is Effect.REPORTS}


def _builtins(names: str) -> list[Any]:
    return [getattr(builtins, name) for name in names.split()]


def _methods(kind: type, names: str) -> list[Any]:
    return [getattr(kind, name) for name in names.split()]


_LISTED = {
    Effect.STORES: [
        *(next, *_methods(list, "append insert pop"), *_methods(set, "add discard")),
        *_methods(dict, "get pop setdefault"),
        *_methods(deque, "append appendleft pop popleft"),
    ],
    Effect.ITERATES: _builtins(
        "dict enumerate frozenset iter len list range reversed set slice tuple zip"
    ),
    Effect.COMPUTES: _builtins(
        "abs all any bool bytearray bytes complex divmod filter float int map max memoryview min "
        "pow round sorted sum"
    ),
    Effect.FORMATS: [*_builtins("ascii format repr str"), str.format, str.join],
    Effect.REPORTS: [*_builtins("hash id open print"), np.fromfile, np.datetime64],
    Effect.LOOKS_UP: [
        *(isinstance, issubclass),
        *_methods(logging.Logger, "isEnabledFor getEffectiveLevel"),
    ],
    Effect.ENQUEUES: [
        *(*_methods(CommandBuffer, "enqueue finish"), *_methods(CommandChain, "enqueue finish")),
        Submission.wait,
    ],
}
_BY_ID = {id(each): effect for effect, listed in _LISTED.items() for each in listed}
_CACHED = type(lru_cache(len))
_FILE_METHODS = ("write", "writelines", "flush", "close", "__enter__", "__exit__")
_LOCKS = (_thread.LockType, _thread.RLock)
_NATIVE_FUNCTIONS = ("builtins", "nanobind", "numpy", "_cython")  # the modules of their types


def unbound(function: Any) -> tuple[Any, list[Any]]:
    """Return a method as its class has it, and a list with its receiver. Others have none."""
    if type(function) is MethodType:
        return function.__func__, [function.__self__]
    owner = getattr(function, "__self__", None) if _is_native(function) else None
    if owner is None or isinstance(owner, ModuleType | type):
        return function, []
    return getattr(type(owner), function.__name__, function), [owner]


def effect_of(function: Any, receiver: Any) -> Effect | None:
    """Return None if the function might do anything. `receiver` is its first operand."""
    if id(function) in _BY_ID:
        return _BY_ID[id(function)]
    if type(function) is _CACHED:
        return Effect.LOOKS_UP
    if isinstance(function, np.ufunc):  # one from np.frompyfunc calls the program
        return Effect.COMPUTES if any("O" not in each for each in function.types) else None
    if owner := _is_native(function) and getattr(function, "__objclass__", None):
        is_file = module_of(owner) == "_io" and function.__name__ in _FILE_METHODS
        if is_file or owner in _LOCKS:
            return Effect.REPORTS
        if module_of(owner) == "builtins":
            is_container = owner in (list, dict, set, frozenset, tuple)
            return Effect.ITERATES if is_container else Effect.COMPUTES
        return effect_of_module(module_of(owner))
    if type(function) is FunctionType:  # whose __module__ may name what it wraps
        return effect_of_module(str(function.__globals__.get("__name__")))
    is_named = _is_native(function) or issubclass(type(function), type)
    module = getattr(function, "__module__", None) if is_named else module_of(type(function))
    return effect_of_module(module or module_of(type(receiver)))


def effect_of_module(module: str) -> Effect | None:
    while module and module not in _BY_MODULE:
        module = module.rpartition(".")[0]
    return _BY_MODULE.get(module)


def _is_native(function: Any) -> bool:
    kind = type(function)
    return kind not in (FunctionType, type) and module_of(kind).startswith(_NATIVE_FUNCTIONS)
