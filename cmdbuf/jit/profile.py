"""The value profile: which of the values that a function loads its traces specialize on.

A wrong guess costs one more trace, and never a wrong result.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import tools

from cmdbuf.jit.data import HANDLES, NUMBERS, is_data, is_deep, module_of, same
from cmdbuf.jit.patches import PatchCheck

# Specialization limits: how many values a location may have had, and still be taken as constant.
NUMBER_LIMIT, SIZE_LIMIT, OBJECT_LIMIT = 1, 4, 8
SIZE_ATTRIBUTES = ("shape", "strides", "size", "nbytes", "ndim", "itemsize")
LOOP_PREFIX = "the loop at "
_LONGEST_CONSTANT = 4096
_CHANGING = object()
_LONG_LIVED = (
    *(type, ModuleType, FunctionType, CodeType, Enum, np.ufunc),
    *(type(np.sum), type(cl.wait_for_events)),  # native functions
    *(*HANDLES, cl.CommandQueue, cl.Program, cl.Kernel, cl.Sampler, cl.LocalMemory),
    tools.AllocatorBase,
)  # fmt: skip
_KERNEL_MAKERS = ("pyopencl.elementwise", "pyopencl.reduction", "pyopencl.scan")


class Wrapper:
    """A base for those of our own objects that stand for the function in `__wrapped__`."""

    __wrapped__: Callable[..., Any]


def limit_for(thing: Any, *, is_size: bool = False) -> int:
    """Return the specialization limit of a location that holds this object.

    That is 0 for what the program can change in place or makes anew in each call, and for what may
    keep much memory alive.
    """
    kind = type(thing)
    if issubclass(kind, np.dtype | type | Enum):
        return OBJECT_LIMIT
    if kind in (str, bytes, tuple) and (len(thing) > _LONGEST_CONSTANT or is_deep(thing)):
        return 0
    if is_data(thing):
        return SIZE_LIMIT if is_size else NUMBER_LIMIT
    if kind is tuple:
        return min(map(limit_for, thing)) and OBJECT_LIMIT
    if issubclass(kind, Wrapper):
        return limit_for(thing.__wrapped__)
    if kind is FunctionType and not str(thing.__globals__.get("__name__")).startswith("pyopencl"):
        defaults = *(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()
        is_lasting = not thing.__closure__ and "<locals>" not in thing.__code__.co_qualname
        return OBJECT_LIMIT * (is_lasting and all(map(limit_for, defaults)))
    if type(thing) is BuiltinFunctionType:
        return OBJECT_LIMIT * isinstance(thing.__self__, ModuleType | type | None)
    return OBJECT_LIMIT * (issubclass(kind, _LONG_LIVED) or module_of(kind) in _KERNEL_MAKERS)


def loop_name(code: CodeType, line: int) -> str:
    """Return the name by which a loop is among those that are `unprofitable`."""
    return f"{LOOP_PREFIX}{code.co_filename}:{line}"


def holds_number(cell: CellType) -> bool:
    try:
        return type(cell.cell_contents) in NUMBERS and type(cell.cell_contents) is not bool
    except ValueError:  # it is empty
        return False


class ValueProfile:
    """What a function's traces have found so far. A location is known by its path, as `self.t`."""

    def __init__(self, unprofitable: frozenset[str] = frozenset()) -> None:
        # The packages and helpers that are quicker called, and the loops that are quicker unrolled.
        self.unprofitable = unprofitable
        self.keeps_events = False  # whether the program has got one that a segment would share
        self.loop_callers: set[CodeType] = set()  # the functions that lead to an outlined loop
        self.patch_check = PatchCheck()
        self.programs: set[int] = set()  # the handles of those whose kernels the traces have
        self._seen: defaultdict[str, list[Any]] = defaultdict(list)
        self._changing: set[str] = set()
        self.data: dict[str, Any] = {}  # the latest data at each location, other than sizes
        self._early: set[str] | None = None  # the locations from before a size proved to change

    def is_steady(
        self, path: str, thing: Any, limit: int, is_same: Callable[[Any, Any], bool] = same
    ) -> bool:
        """Note a value, and return whether its location is still within its limit."""
        if path in self._changing or not limit:
            return False
        if limit == NUMBER_LIMIT and is_data(thing) and not path.startswith("len("):
            self.data[path] = thing
        seen = self._seen[path]
        if not any(is_same(thing, each) for each in seen):
            seen.append(thing)
        is_size = limit == SIZE_LIMIT
        # Later sizes are mostly computed from that one, and each would take as many traces again.
        is_suspect = is_size and self._early is not None and path not in self._early
        if len(seen) > (NUMBER_LIMIT if is_suspect else limit):
            if is_size and self._early is None:
                self._early = set(self._seen)
            self.expect_change(path)
        return path not in self._changing

    def expect_change(self, path: str) -> None:
        """Never specialize on a location again."""
        self._changing.add(path)
        self._seen.pop(path, None)
        if path in self.data:
            self.data[path] = _CHANGING

    def learn(self, data: dict[str, Any]) -> None:
        """Take over the `data` of another function with the same code."""
        self.data |= data
        for path, latest in list(data.items()):
            if latest is _CHANGING:
                self.expect_change(path)
            elif path not in self._changing:
                self._seen[path] = [latest]

    def decay(self) -> None:
        """Forget all but the latest values. After many replays, one new size foretells no more."""
        for seen in list(self._seen.values()):
            del seen[:-1]
