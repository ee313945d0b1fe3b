"""Turn what a caller passed into plain integers and bytes, or raise a clear error."""

import operator
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.errors import Code, Error

# Python would iterate over these by indexing them, which makes sub-buffers or fails oddly.
_DEVICE_MEMORY = (cl.MemoryObjectHolder, Array)


class _Repr(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, Array):  # whose own repr reads from the device
            return f"<Array of shape {x.shape} and type {x.dtype}>"
        text = repr(x)
        return text if len(text) <= 80 and "\n" not in text else f"<{type(x).__name__}>"


def shown(value: Any) -> str:
    """Return a short description of a wrong value, for an error message."""
    try:
        return _Repr().repr(value)
    except Exception:
        return f"<{type(value).__name__}>"


def flag(value: Any, name: str) -> bool:
    """Return a value as a bool. An Array is refused, since that would read from the device."""
    if type(value) is bool:
        return value
    if not isinstance(value, Array):
        with suppress(TypeError, ValueError):
            return bool(value)
    raise Error(Code.INVALID_VALUE, f"{name} must be True or False, not {shown(value)}")


def natural(value: Any, name: str, code: Code = Code.INVALID_VALUE, least: int = 0) -> int:
    """Return a value as an int, or raise if it is no integer or is below `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(code, f"{name} must be an integer, not {shown(value)}") from None
    if number < least:
        raise Error(code, f"{name} must be at least {least}, not {number}")
    return number


def naturals(values: Any, name: str, code: Code = Code.INVALID_VALUE) -> tuple[int, ...]:
    """Return a sequence as a tuple of ints, or raise if one is no integer or is negative."""
    try:
        numbers = tuple(map(operator.index, values if type(values) is tuple else _items(values)))
    except TypeError:
        raise Error(code, f"{name} must be a tuple of integers, not {shown(values)}") from None
    if numbers and min(numbers) < 0:
        raise Error(code, f"{name} must not be negative: {numbers}")
    return numbers


def padded(values: Any, name: str, length: int, filler: int) -> tuple[int, ...]:
    """Return an origin, a region or pitches, with `filler` for the trailing entries left out."""
    numbers = () if values is None else naturals(values, name)
    if len(numbers) > length:
        raise Error(Code.INVALID_VALUE, f"{name} has more than {length} entries: {numbers}")
    return numbers + (filler,) * (length - len(numbers))


def listed(values: Any, name: str, code: Code) -> list[Any]:
    """Return the items of an iterable as a list, or raise if it is not one."""
    try:
        return list(_items(values))
    except TypeError:
        raise Error(code, f"{name} must be a list, not {shown(values)}") from None


def _items(values: Any) -> Iterator[Any]:
    if isinstance(values, _DEVICE_MEMORY):
        raise TypeError
    return iter(values)


def snapshot(value: Any, name: str, code: Code = Code.INVALID_VALUE) -> bytes:
    """Return a copy of the bytes of a host value, such as a numpy scalar or array."""
    if getattr(getattr(value, "dtype", None), "hasobject", False):
        raise Error(code, f"{name} holds Python objects, which mean nothing to a device")
    try:
        return memoryview(value).tobytes("A")
    except (TypeError, ValueError):
        raise Error(
            code,
            f"{name} must have a size in bytes, as np.float32(1) has, but it is {shown(value)}",
        ) from None
