"""Turning what a caller passed into plain integers and bytes, or into a clear error."""

import operator
from typing import Any

from cmdbuf.errors import Code, Error


def natural(value: Any, name: str, code: Code = Code.INVALID_VALUE, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(code, f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise Error(code, f"{name} must be at least {least}, not {number}")
    return number


def naturals(values: Any, name: str, code: Code = Code.INVALID_VALUE) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise Error(code, f"{name} must be a tuple of integers, not {values!r}") from None
    if numbers and min(numbers) < 0:
        raise Error(code, f"{name} must not be negative: {numbers}")
    return numbers


def padded(values: Any, name: str, length: int, filler: int) -> tuple[int, ...]:
    """An origin, a region or pitches, whose trailing entries may be left out."""
    numbers = () if values is None else naturals(values, name)
    if len(numbers) > length:
        raise Error(Code.INVALID_VALUE, f"{name} has more than {length} entries: {numbers}")
    return numbers + (filler,) * (length - len(numbers))


def listed(values: Any, name: str, code: Code) -> list[Any]:
    try:
        return list(values)
    except TypeError:
        raise Error(code, f"{name} must be a list, not {values!r}") from None


def snapshot(value: Any, name: str, code: Code = Code.INVALID_VALUE) -> bytes:
    if getattr(getattr(value, "dtype", None), "hasobject", False):
        raise Error(code, f"{name} holds Python objects, which mean nothing to a device")
    try:
        return memoryview(value).tobytes("A")
    except (TypeError, ValueError):
        raise Error(
            code, f"{name} must have a size in bytes, as np.float32(1) has, but it is {value!r}"
        ) from None
