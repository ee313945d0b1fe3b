"""Convert between numpy's types and shapes, and the records that describe them."""

import math
import re
from typing import Any

import numpy as np

from cmdbuf.archive.format import Layout, Memory
from cmdbuf.archive.records import damage
from cmdbuf.validation import shown

# The attribute in which loaded memory has its Layout, for when it is saved again.
NOTED = "_cmdbuf_layout"
_DTYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16|V[1-9][0-9]{0,7})")


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return numpy's name for a type of number. Anything else is just so many bytes."""
    return dtype.str if _DTYPE.fullmatch(dtype.str) else f"|V{dtype.itemsize}"


def dtype_named(name: str) -> np.dtype[Any]:
    """Return a type of number, or of so many bytes. No other type is ever made from a file."""
    if not _DTYPE.fullmatch(name):
        raise damage(f"{shown(name)} is not a dtype")
    return np.dtype(name)


def layout_of(given: Any) -> Layout | None:
    """Return the layout of a contiguous array, on the host or the device, unless it is empty."""
    if not hasattr(given, "dtype"):
        return getattr(given, NOTED, None)
    if not given.nbytes:
        return None
    return Layout(dtype_name(given.dtype), [*given.shape], "C" if given.flags.c_contiguous else "F")


def used_bytes(record: Memory) -> int:
    """Return the size of some memory, without any padding that a pool added."""
    layout = record.layout
    return math.prod(layout.shape) * dtype_named(layout.dtype).itemsize if layout else record.size


def is_read_alike(saved: Layout, given: Layout) -> bool:
    """Return whether commands would find the same elements in both. Flat is like any C order."""
    shapes = [[size for size in each.shape if size > 1] for each in (saved, given)]
    is_flat = min(map(len, shapes)) <= 1
    return (saved.dtype, saved.order) == (given.dtype, given.order) and (
        is_flat or shapes[0] == shapes[1]
    )


def described(layout: Layout) -> str:
    return f"{np.dtype(layout.dtype)} of shape {(*layout.shape,)} in {layout.order} order"
