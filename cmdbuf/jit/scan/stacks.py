"""Where `scan` collects its outputs. `put` is traced as a part of each step.

A stack is a device array, a HostStack, None, or a tuple or a dict of stacks.
"""

from typing import Any

import numpy as np
from pyopencl.array import Array

from cmdbuf.errors import Code, Error
from cmdbuf.validation import shown


class HostStack:
    """Outputs that were made on the host. All have the first one's type, shape and dtype."""

    def __init__(self, first: Any) -> None:
        self.kind, self.values = type(first), list[Any]()
        self.shape, self.dtype = getattr(first, "shape", None), getattr(first, "dtype", None)

    def __repr__(self) -> str:
        of_array = f" of shape {self.shape} and dtype {self.dtype}"
        return f"outputs of type {self.kind.__name__}{of_array * issubclass(self.kind, np.ndarray)}"

    def as_array(self) -> Any:
        """Return the values in a numpy array: of objects, unless a dtype holds them exactly."""
        if self.kind is np.ndarray or issubclass(self.kind, np.generic):
            return np.array(self.values)
        if self.kind in (bool, int, float, complex, str, bytes):
            array = np.array(self.values)
            if self.kind in (float, complex) or (
                array.dtype.kind != "f" and array.tolist() == self.values
            ):
                return array
        return np.fromiter(self.values, object, len(self.values))


def stack_for(first: Any, length: int) -> Any:
    """Return an empty stack for so many outputs like the first."""
    if isinstance(first, Array):
        _require_c_order(first)
        return Array(first.queue, (length, *first.shape), first.dtype, allocator=first.allocator)
    if isinstance(first, tuple | list):
        return tuple(stack_for(each, length) for each in first)
    if isinstance(first, dict):
        return {key: stack_for(each, length) for key, each in first.items()}
    return None if first is None else HostStack(first)


def put(stack: Any, at: int, output: Any) -> None:
    """Put a step's output into its stack, or raise if it is not like the first."""
    if stack is None and output is None:
        return
    if isinstance(stack, Array) and isinstance(output, Array):
        row = stack[at]
        if row.shape == output.shape and row.dtype == output.dtype:
            if output.strides != row.strides:  # an axis of one item may have any stride
                _require_c_order(output)
                output = output.reshape(1, row.size)
            stack.reshape(len(stack), row.size)[at] = output.reshape(row.size)
            return
    elif isinstance(stack, tuple) and isinstance(output, (tuple, list)):
        if len(stack) == len(output):
            for part, each in zip(stack, output, strict=True):
                put(part, at, each)
            return
    elif isinstance(stack, dict) and isinstance(output, dict):
        if len(stack) == len(output) and all(key in output for key in stack):
            for key in stack:
                put(stack[key], at, output[key])
            return
    elif isinstance(stack, HostStack) and type(output) is stack.kind:
        is_array = isinstance(output, np.ndarray)
        if not is_array or (output.shape == stack.shape and output.dtype == stack.dtype):
            stack.values.append(output.copy() if is_array else output)
            return
    raise Error(
        Code.INVALID_VALUE,
        f"step {at} of scan gave {shown(output)}, which cannot join {shown(stack)}. Each step's "
        "output needs the structure, types, shapes and dtypes of the first",
    )


def _require_c_order(output: Array) -> None:
    if not output.flags.c_contiguous:
        raise Error(Code.INVALID_VALUE, "scan stacks only device arrays that are in C order")


def stacked(stack: Any, first: Any) -> Any:
    """Return a full stack as `scan` gives it, in the structure of the first output."""
    if isinstance(stack, tuple):
        parts = list(map(stacked, stack, first))
        return first._make(parts) if hasattr(first, "_make") else type(first)(parts)
    if isinstance(stack, dict):
        return {key: stacked(each, first[key]) for key, each in stack.items()}
    return stack.as_array() if isinstance(stack, HostStack) else stack
