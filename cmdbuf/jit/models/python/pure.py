"""The native functions that only compute, when they are given plain values.

A replay may call these ahead of its guards, and the device's work need not be submitted first.
"""

import cmath
import math
import operator
import struct
from collections.abc import Sequence
from types import MethodDescriptorType
from typing import Any

import numpy as np
from pyopencl import cltypes

from cmdbuf.jit.data import NUMBERS
from cmdbuf.jit.ir import leaves
from cmdbuf.jit.models.context import Context
from cmdbuf.jit.models.python.containers import unpacked
from cmdbuf.jit.trace.evaluation import call_of, can_fold
from cmdbuf.jit.trace.values import Constant, Keywords, Value, is_fixed, is_plain, path_of

_NUMPY = """all amax amin any arange argmax argmin around array asarray ascontiguousarray ceil clip
    concatenate cumsum can_cast dot dtype empty empty_like eye full hstack imag interp isclose
    issubdtype linspace max mean min ndim ones ones_like polyval prod real reshape result_type round
    shape sinc stack std sum transpose where zeros zeros_like"""
_ARRAY_METHODS = """all any argmax argmin astype clip conj copy dot flatten item max mean min prod
    ravel reshape round squeeze std sum tobytes tolist transpose var view"""
_FUNCTIONS = {
    *(abs, ascii, bin, bytes, chr, divmod, format, hex, len, max, min, ord, pow, range, repr),
    *(
        round,
        str,
        sum,
        struct.pack,
        list.index,
        list.count,
        np.linalg.norm,
        operator.index,
        *NUMBERS,
    ),
    *(each for module in (math, cmath) for each in vars(module).values() if callable(each)),
    *(each for name, each in vars(cltypes).items() if name.startswith(("make_", "filled_"))),
    *(getattr(np, name) for name in _NUMPY.split()),
    *(getattr(np.ndarray, name) for name in _ARRAY_METHODS.split()),
}
_BY_ID = {id(each): each for each in _FUNCTIONS}
_IMMUTABLE = (*NUMBERS, np.generic, np.dtype, str, bytes, range, slice, tuple)


def call(ctx: Context, function: Constant, args: list[Value], keywords: Keywords) -> Value | None:
    """Record a call as a computation. Returns None unless it is pure for these arguments."""
    recorder, callee, is_trusted = ctx.recorder, function.example, ctx.stack.rules.trusts_constants
    if not _is_candidate(callee):
        return None
    args = [unpacked(ctx, each) for each in args]
    keywords = {key: unpacked(ctx, each) for key, each in keywords.items()}
    if not _is_pure(callee, args, keywords):
        return None
    expr = call_of(function, args, keywords)
    # PyOpenCL reads the device into `np.empty`, and writes to no other array that it makes.
    is_constant = is_trusted and callee is not np.empty and all(map(is_fixed, leaves(expr)))
    if is_constant and recorder.query(lambda: can_fold(expr)):
        return recorder.fold(expr)
    path = f"{path_of(function)}({', '.join(map(path_of, args))})"
    if is_trusted and callee is np.empty and recorder.line:
        path = f"<read at line {recorder.line.number}>"
    if callee in NUMBERS and not keywords and [each.type for each in args] == [callee]:
        return args[0]
    return recorder.compute(expr, path, is_typed=_is_typed(callee, args, keywords))


def _is_candidate(function: Any) -> bool:
    if isinstance(function, np.ufunc):  # one from np.frompyfunc calls the program
        return any("O" not in each for each in function.types)
    is_method = isinstance(function, MethodDescriptorType) and function.__objclass__ in _IMMUTABLE
    return is_method or id(function) in _BY_ID


def _is_pure(function: Any, args: Sequence[Value], keywords: Keywords) -> bool:
    """Return whether a candidate has no effect when it is given these arguments."""
    depth = 3 if function is np.array or function is np.asarray else 1
    if "out" in keywords or not all(is_plain(each, depth) for each in (*args, *keywords.values())):
        return False
    kinds = [each.type for each in (*args, *keywords.values())]
    if function in (max, min, sum) and list in kinds and len(kinds) > 1 and kinds[1:] != [int]:
        return False  # the result could be that very list, of which only a copy is passed
    if _takes_reals(function) and any(issubclass(each, np.complexfloating) for each in kinds):
        return False  # numpy warns of the imaginary part each time, whatever `errstate` says
    if isinstance(function, np.ufunc):
        return len(args) == function.nin
    return not any(each.type is np.ndarray for each in args[1:])  # which may be a positional `out`


def _takes_reals(function: Any) -> bool:
    """Return whether a function may convert its arguments to real numbers."""
    if function in NUMBERS:
        return not issubclass(function, complex | np.complexfloating | bool | np.bool_)
    return function is np.generic.astype or getattr(function, "__self__", None) is math


def _is_typed(function: Any, args: Sequence[Value], keywords: Keywords) -> bool:
    """Return whether the types of the arguments settle that of the result."""
    if keywords or not all(each.type in NUMBERS for each in args):
        return False
    is_simple = isinstance(function, np.ufunc) and len(args) == function.nout == 1
    return id(function) in map(id, (*NUMBERS, abs)) or (is_simple and args[0].type is not int)
