"""`cb.rebind(old, new)`: which slots it means, and whether the new memory can take their place."""

from typing import Any

import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import PooledBuffer

from cmdbuf.errors import Code, Error
from cmdbuf.ir.launch import Field
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import held, hold
from cmdbuf.opencl.memory import HostMemory, Storage
from cmdbuf.record.bindings import Bindings
from cmdbuf.record.operands import memory_object, owner_of
from cmdbuf.record.updates import not_updatable


def rebound(bindings: Bindings, old: Any, new: Any, device: Device) -> dict[Slot[Any], Storage]:
    """The slots' values when each of `old` gives way to its counterpart in `new`."""
    olds = old if isinstance(old, list | tuple) else [old]
    news = new if isinstance(new, list | tuple) else [new]
    if len(olds) != len(news):
        raise Error(Code.INVALID_VALUE, f"{len(olds)} objects cannot be swapped for {len(news)}")
    if bindings.cloned:
        raise Error(
            Code.INVALID_OPERATION,
            f"rebind() cannot see the arguments of {bindings.cloned.name}, which were set before "
            "it was recorded. Call cmdbuf.track_arguments() before setting them",
        )
    values: dict[Slot[Any], Storage] = {}
    parts, is_unused = [], False
    for pair in zip(olds, news, strict=True):
        before, after = _checked(*pair, device)
        is_found = False
        for slot in bindings.in_space.get(before.space, ()):
            if slot.value.handle == before.handle and type(slot.value) is not HostMemory:
                if slot in bindings.fixed:
                    raise not_updatable(bindings.fixed[slot], Field.ARGUMENTS)
                values[slot], is_found = after, True
            elif slot.value.root == before.handle and type(slot.value) is not HostMemory:
                parts.append(slot)
        is_unused = is_unused or not is_found
    if parts and not values.keys() >= set(parts):
        raise Error(
            Code.INVALID_OPERATION,
            "a part or view of the old memory is recorded too, and would be left behind. "
            "Rebind both in one call, with lists",
        )
    if is_unused:
        raise Error(Code.INVALID_MEM_OBJECT, "no command in this buffer uses the old memory")
    return values


def _checked(old: Any, new: Any, device: Device) -> tuple[Storage, Storage]:
    needed = None
    if isinstance(old, Array) or isinstance(new, Array):
        offsets = [each.offset if isinstance(each, Array) else 0 for each in (old, new)]
        if offsets[0] != offsets[1]:
            raise Error(Code.INVALID_VALUE, f"the arrays' offsets differ: {offsets}")
        # A pool rounds its blocks up, by less than an eighth.
        if isinstance(old, Array) and isinstance(old.base_data, PooledBuffer):
            needed = old.nbytes if old.base_data.size <= old.nbytes * 9 // 8 else None
        old, new = owner_of(old, "the old array"), owner_of(new, "the new array")
    if isinstance(old, cl.MemoryObjectHolder):
        memory_object(new, "the new memory")
    elif not isinstance(old, optional.SVMPointer) or not isinstance(new, optional.SVMPointer):
        raise Error(Code.INVALID_MEM_OBJECT, f"cannot swap {old!r} for {new!r}")
    before, after = held(old) or hold(old, device), hold(new, device)
    needed = before.size if needed is None else needed
    if after.size < needed:
        raise Error(
            Code.INVALID_VALUE,
            f"the new memory has {after.size} bytes and the old one {needed}, so a kernel "
            "might run past its end. To shrink on purpose, use update()",
        )
    return before, after
