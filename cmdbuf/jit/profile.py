"""Which of the values that a function loads are taken as constant, and what guards them.

A wrong guess costs one more trace, and never a wrong result.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import tools

from cmdbuf.jit.patches import Originals
from cmdbuf.jit.trace.values import is_data, is_deep, module_of

# How many values a place may be seen with before it is traced as changing.
NUMBER_PATIENCE, SIZE_PATIENCE, OBJECT_PATIENCE = 1, 4, 8
_LONGEST_CONSTANT = 4096
_SIZES = (".shape", ".strides", ".size", ".nbytes", ".ndim", ".itemsize")
_HANDLES = (cl.Context, cl.Device, cl.Platform)  # PyOpenCL wraps these anew at each query
_LASTING = (
    *(type, ModuleType, FunctionType, CodeType, Enum, np.ufunc),
    *(type(np.sum), type(cl.wait_for_events)),  # native functions
    *(*_HANDLES, cl.CommandQueue, cl.Program, cl.Kernel, cl.Sampler, cl.LocalMemory),
    tools.AllocatorBase,
)  # fmt: skip
_KERNEL_MAKERS = ("pyopencl.elementwise", "pyopencl.reduction", "pyopencl.scan")


class Lasting:
    """A base for those of our own objects that stand for the function in `__wrapped__`."""

    __wrapped__: Callable[..., Any]


def patience_for(thing: Any, path: str) -> int:
    """Return how many values a place may be seen with, and still be taken as constant.

    That is 0 for what the program can change in place, and for what may keep much memory alive.
    """
    kind = type(thing)
    if issubclass(kind, np.dtype | type | Enum):
        return OBJECT_PATIENCE
    if kind in (str, bytes, tuple) and (len(thing) > _LONGEST_CONSTANT or is_deep(thing)):
        return 0
    if is_data(thing):
        return SIZE_PATIENCE if path.endswith(_SIZES) else NUMBER_PATIENCE
    if kind is tuple:
        return min(patience_for(each, path) for each in thing) and OBJECT_PATIENCE
    if issubclass(kind, Lasting):
        return patience_for(thing.__wrapped__, path)
    if kind is FunctionType and not str(thing.__globals__.get("__name__")).startswith("pyopencl"):
        defaults = *(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()
        is_bare = not thing.__closure__ and all(patience_for(each, path) for each in defaults)
        return OBJECT_PATIENCE * is_bare
    if type(thing) is BuiltinFunctionType:
        return OBJECT_PATIENCE * isinstance(thing.__self__, ModuleType | type | None)
    is_lasting = issubclass(kind, _LASTING) or module_of(kind) in _KERNEL_MAKERS
    return OBJECT_PATIENCE * is_lasting


def same(a: Any, b: Any) -> bool:
    """Stricter than ==: 1 is not 1.0, and 0.0 is not -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float | complex | np.inexact):
        return np.array(a).tobytes() == np.array(b).tobytes()
    if type(a) is slice:
        return same((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    is_made_anew = isinstance(a, (*_HANDLES, BuiltinFunctionType))  # as `dict.fromkeys` is
    return (is_made_anew or is_data(a)) and bool(a == b)


def guard_for(thing: Any, path: str) -> str:
    """A template that tests whether {0} is the same as {1}, which is `thing`."""
    kind = type(thing)
    is_shape = kind is tuple and path.endswith(_SIZES) and {*map(type, thing)} <= {int}
    if is_shape or kind in (int, str) or (kind is float and thing and thing == thing):
        return f"type({{0}}) is {kind.__name__} and {{0}} == {{1}}"
    if kind is tuple and len(thing) <= 3 and {*map(type, thing)} == {int}:
        tests = "".join(f" and type({{0}}[{at}]) is int" for at in range(len(thing)))
        return f"type({{0}}) is tuple and len({{0}}) == {len(thing)}{tests} and {{0}} == {{1}}"
    if isinstance(thing, _HANDLES):
        return "{0} is {1} or (type({0}) is type({1}) and {0} == {1})"
    return "same({0}, {1})" if kind is float else "{0} is {1} or same({0}, {1})"


class ValueProfile:
    """The values that a function's traces have found at each place."""

    def __init__(self, left_packages: frozenset[str] = frozenset()) -> None:
        self.left_packages = left_packages  # whose calls are handed over
        self.keeps_events = False  # whether the program has got one that a segment would share
        self.originals = Originals()
        self.programs: set[int] = set()  # the handles of those whose kernels the traces have
        self._seen: defaultdict[str, list[Any]] = defaultdict(list)
        self._changing: set[str] = set()
        self._early: set[str] | None = None  # the places from before a size proved to change

    def is_steady(
        self, path: str, thing: Any, patience: int, is_same: Callable[[Any, Any], bool] = same
    ) -> bool:
        if path in self._changing or not patience:
            return False
        seen = self._seen[path]
        if not any(is_same(thing, each) for each in seen):
            seen.append(thing)
        is_size = patience == SIZE_PATIENCE
        # Later ones are mostly computed from that, and each would take as many traces again.
        is_suspect = is_size and self._early is not None and path not in self._early
        if len(seen) > (NUMBER_PATIENCE if is_suspect else patience):
            if is_size and self._early is None:
                self._early = set(self._seen)
            self.expect_change(path)
        return path not in self._changing

    def expect_change(self, path: str) -> None:
        self._changing.add(path)
        self._seen.pop(path, None)

    def forgive(self) -> None:
        """After a long run of replays, one more size or queue is no sign of many to come."""
        for seen in list(self._seen.values()):
            del seen[:-1]
