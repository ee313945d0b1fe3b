"""What a function may do, for those that the tracer calls and does not follow."""

import _thread
import builtins
import itertools
import json
import logging
import operator
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cmdbuf.buffer import CommandBuffer
from cmdbuf.chain import CommandChain
from cmdbuf.jit.data import DICTS, VIEWS, is_data, lookup, module_of
from cmdbuf.jit.interpret.expressions import as_dict, with_arguments
from cmdbuf.jit.models.pyopencl.enqueues import release
from cmdbuf.replay.submission import Submission


class CallEffect(Enum):
    """What a known function may do. None enqueues unseen, as any other might."""

    STORES = auto()  # an item in its first operand, or takes one out, and looks at no other
    ITERATES = auto()  # over its operands, and leaves their items alone
    UNPACKS = auto()  # the same, and over their items too, as dict() does with pairs
    COMPUTES = auto()  # from all that its operands hold, and may write one
    DRAWS = auto()  # the same, with a result that differs each time
    FORMATS = auto()  # text
    REPORTS = auto()  # prints, logs or reads a clock, and changes nothing that the step reads
    OPENS = auto()  # the same with a file, which may fail at one step and not at another
    LOOKS_UP = auto()  # the same answer until a cache or a setting changes
    ENQUEUES = auto()  # or otherwise works with OpenCL, where the capture's hooks see it


_BY_MODULE = {
    **dict.fromkeys(["collections", "_collections", "itertools"], CallEffect.COMPUTES),
    **dict.fromkeys(["numpy", "math", "cmath", "operator", "_operator"], CallEffect.COMPUTES),
    **dict.fromkeys(["_heapq", "_bisect", "_struct", "array"], CallEffect.COMPUTES),
    **dict.fromkeys(["numpy.random", "random", "_random"], CallEffect.DRAWS),
    **dict.fromkeys(["logging", "warnings", "_warnings", "pprint", "loguru"], CallEffect.REPORTS),
    **dict.fromkeys(["time", "datetime", "_datetime", "tqdm", "_csv"], CallEffect.REPORTS),
    **dict.fromkeys(
        ["numpy.lib.npyio", "numpy.lib._npyio_impl", "numpy.lib.format"], CallEffect.OPENS
    ),
    "numpy.lib._format_impl": CallEffect.OPENS,
    "pyopencl": CallEffect.ENQUEUES,
}
OUTPUT_PACKAGES = {name for name, effect in _BY_MODULE.items() if effect is CallEffect.REPORTS}


def _members(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split()]


_LISTED = {
    CallEffect.STORES: [
        *(next, *_members(list, "append insert pop"), *_members(set, "add discard")),
        *_members(dict, "get pop setdefault"),
        *_members(deque, "append appendleft pop popleft"),
    ],
    CallEffect.ITERATES: [
        *_members(builtins, "enumerate frozenset iter len list range reversed set slice tuple zip"),
        *_members(itertools, "chain combinations cycle islice pairwise product repeat zip_longest"),
        *_members(list, "clear copy extend reverse"),
        *_members(dict, "clear copy items keys popitem values"),
        *_members(OrderedDict, "clear copy items keys move_to_end pop popitem values"),
        *(deque, *_members(deque, "clear copy extend extendleft reverse rotate")),
    ],
    CallEffect.UNPACKS: [dict, dict.update, OrderedDict, OrderedDict.update, defaultdict, as_dict],
    CallEffect.COMPUTES: [
        with_arguments,
        *_members(
            builtins,
            "abs all any bool bytearray bytes complex divmod filter float int map max memoryview "
            "min pow round sorted sum",
        ),
    ],
    CallEffect.FORMATS: [
        *_members(builtins, "ascii format repr str"),
        str.format,
        str.join,
        json.dumps,
    ],
    CallEffect.REPORTS: [hash, id, print, np.datetime64, json.dump],
    CallEffect.OPENS: [open, np.fromfile, np.memmap],
    CallEffect.LOOKS_UP: [
        *(isinstance, issubclass, logging.getLogger),
        *_members(logging.Logger, "isEnabledFor getEffectiveLevel"),
    ],
    CallEffect.ENQUEUES: [
        *(*_members(CommandBuffer, "enqueue finish"), *_members(CommandChain, "enqueue finish")),
        *(Submission.wait, release),
    ],
}
_BY_ID = {id(each): effect for effect, listed in _LISTED.items() for each in listed}
CACHED = type(lru_cache(len))
_FILE_METHODS = ("write", "writelines", "flush", "close", "__enter__", "__exit__")
_LOCKS = (_thread.LockType, _thread.RLock)
_NATIVE_FUNCTIONS = ("builtins", "nanobind", "_cython")  # the modules of their types


def unbound(function: Any) -> tuple[Any, list[Any]]:
    """Return a method as its class has it, and a list with its receiver. Others have none."""
    if type(function) is MethodType:
        return function.__func__, [function.__self__]
    owner = getattr(function, "__self__", None) if _is_native(function) else None
    if owner is None or isinstance(owner, ModuleType | type):
        return function, []
    return getattr(type(owner), function.__name__, function), [owner]


def effect_of(function: Any, operands: Sequence[Any] = ()) -> CallEffect | None:
    """Return None if the function might do anything."""
    if operands and (effect := _effect_on(function, *operands)):
        return effect
    if id(function) in _BY_ID:
        return _BY_ID[id(function)]
    if type(function) in (CACHED, weakref.ref):
        return CallEffect.LOOKS_UP
    if isinstance(function, np.ufunc):  # one from np.frompyfunc calls the program
        return CallEffect.COMPUTES if any("O" not in each for each in function.types) else None
    if type(function) is FunctionType:  # whose __module__ may name what it wraps
        return effect_of_module(str(function.__globals__.get("__name__")))
    if issubclass(type(function), type):
        return (
            CallEffect.UNPACKS
            if _is_made_as_dict(function)
            else effect_of_module(module_of(function))
        )
    if not _is_native(function):
        effect = effect_of_module(module_of(type(function)))
        has_state = effect is CallEffect.COMPUTES and type(function) is not operator.itemgetter
        return None if has_state else effect  # as np.vectorize and np.poly1d have
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if isinstance(owner, type):
        return _effect_of_method(owner, function.__name__)
    receiver = type(operands[0] if operands else None)
    return effect_of_module(getattr(function, "__module__", None) or module_of(receiver))


def _effect_on(function: Any, first: Any, *others: Any) -> CallEffect | None:
    """Return the effect of a general function, where its first operand narrows that."""
    kind = type(first)
    is_query = any(function is each for each in (getattr, hasattr, operator.getitem))
    if is_query and module_of(kind) == "pyopencl._cl":
        return CallEffect.ENQUEUES
    if kind is deque and (function is operator.getitem or function is operator.setitem):
        return CallEffect.STORES
    if function is weakref.ref and not others:  # which would be a callback
        return CallEffect.REPORTS
    # Two keys are never equal, so no values are compared.
    has_keys_first = kind in DICTS or VIEWS.get(kind) in ("keys", "items")
    if function is sorted and has_keys_first and not others:
        keys = (key for key, _ in first) if VIEWS.get(kind) == "items" else first
        return CallEffect.ITERATES if all(map(is_data, keys)) else None
    return None


def _effect_of_method(owner: type, name: str) -> CallEffect | None:
    if (module_of(owner) == "_io" and name in _FILE_METHODS) or owner in _LOCKS:
        return CallEffect.REPORTS
    if owner in (set, frozenset) or name == "fromkeys":  # which hash their items
        return CallEffect.ITERATES
    if name == "from_iterable":
        return CallEffect.UNPACKS
    return (
        CallEffect.COMPUTES
        if module_of(owner) == "builtins"
        else effect_of_module(module_of(owner))
    )


def _is_made_as_dict(kind: type) -> bool:
    """Return whether it is a subclass of dict, and making one runs no code of its own."""
    inherits = all(lookup(kind, name) is lookup(dict, name) for name in ("__new__", "__init__"))
    return inherits and lookup(type(kind), "__call__") is lookup(type, "__call__")


def effect_of_module(module: str) -> CallEffect | None:
    while module and module not in _BY_MODULE:
        module = module.rpartition(".")[0]
    return _BY_MODULE.get(module)


def _is_native(function: Any) -> bool:
    kind = type(function)
    is_listed = kind is type(np.sum) or module_of(kind).startswith(_NATIVE_FUNCTIONS)
    return is_listed and kind not in (FunctionType, type)
