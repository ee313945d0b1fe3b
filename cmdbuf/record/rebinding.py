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
from cmdbuf.opencl.memory import HostMemory, Memory, Storage
from cmdbuf.record.bindings import Bindings
from cmdbuf.record.operands import owner_of
from cmdbuf.record.updates import not_updatable
from cmdbuf.validation import shown


def rebound(bindings: Bindings, old: Any, new: Any, device: Device) -> dict[Slot[Any], Storage]:
    """The slots' values when each of `old` gives way to its counterpart in `new`."""
    olds = old if isinstance(old, list | tuple) else [old]
    news = new if isinstance(new, list | tuple) else [new]
    if len(olds) != len(news):
        raise Error(Code.INVALID_VALUE, f"old_mem has {len(olds)} objects and new_mem {len(news)}")
    if bindings.cloned:
        raise Error(
            Code.INVALID_OPERATION,
            f"rebind() cannot see the arguments of {bindings.cloned.name}, which were set before "
            "it was recorded. Call cmdbuf.track_arguments() before setting them",
        )
    swaps: dict[int, dict[int, Storage]] = {}  # by space, then by the old handle
    for pair in zip(olds, news, strict=True):
        before, after = _checked(*pair, device)
        if (
            swaps.setdefault(before.space, {}).setdefault(before.handle, after).handle
            != after.handle
        ):
            raise Error(Code.INVALID_VALUE, "old_mem has the same memory twice, for different ones")
    values: dict[Slot[Any], Storage] = {}
    is_unused = False
    for space, by_handle in swaps.items():
        unused = set(by_handle)
        for slot in bindings.in_space.get(space, ()):
            if type(memory := slot.value) is HostMemory:
                continue
            if memory.handle in by_handle:
                if slot in bindings.fixed:
                    raise not_updatable(bindings.fixed[slot], Field.ARGUMENTS)
                values[slot] = by_handle[memory.handle]
                unused.discard(memory.handle)
            elif memory.root in by_handle:
                raise Error(
                    Code.INVALID_OPERATION,
                    "a part or view of old_mem is recorded too, and would be left behind. "
                    "Rebind both in one call, with lists",
                )
        is_unused = is_unused or bool(unused)
    if is_unused:
        raise Error(Code.INVALID_MEM_OBJECT, "no command in this buffer uses old_mem")
    return values


def _checked(old: Any, new: Any, device: Device) -> tuple[Storage, Storage]:
    needed = None
    if isinstance(old, Array) or isinstance(new, Array):
        old_array, new_array = old, new
        old, new = owner_of(old, "old_mem"), owner_of(new, "new_mem")
        _check_arrays(old_array, new_array)
        # A pool rounds its blocks up, by less than an eighth.
        if isinstance(old_array, Array) and isinstance(old, PooledBuffer):
            end = old_array.offset + old_array.nbytes
            needed = end if old.size <= end * 9 // 8 else None
    if not any(
        isinstance(old, kind) and isinstance(new, kind)
        for kind in (cl.MemoryObjectHolder, optional.SVMPointer)
    ):
        raise Error(
            Code.INVALID_MEM_OBJECT,
            "old_mem and new_mem must both be OpenCL memory objects, or both SVM, "
            f"not {shown(old)} and {shown(new)}",
        )
    before, after = held(old) or _hold(old, "old_mem", device), _hold(new, "new_mem", device)
    if isinstance(before, Memory) and isinstance(after, Memory):
        _check_kinds(before, after, device)
    _check_size(after.size, before.size if needed is None else needed)
    return before, after


def _hold(owner: Any, name: str, device: Device) -> Storage:
    try:
        return hold(owner, device)
    except Error as error:
        raise Error(error.code, f"{name}: {error.what}") from None


def _check_size(size: int, needed: int) -> None:
    if size < needed:
        raise Error(
            Code.INVALID_VALUE,
            f"new_mem has {size} bytes and old_mem {needed}, so a kernel "
            "might run past its end. To shrink on purpose, use update()",
        )


def _check_arrays(old: Any, new: Any) -> None:
    """The commands go on reading the bytes as they did."""
    offsets = [each.offset if isinstance(each, Array) else 0 for each in (old, new)]
    if offsets[0] != offsets[1]:
        raise Error(Code.INVALID_VALUE, f"the offsets of old_mem and new_mem differ: {offsets}")
    if not isinstance(old, Array) or not isinstance(new, Array):
        return None
    if old.dtype != new.dtype:
        fault = f"new_mem holds {new.dtype} and old_mem {old.dtype}"
    elif not _is_laid_out_alike(old, new):
        fault = (
            f"new_mem has shape {new.shape} and strides {new.strides}, "
            f"and old_mem {old.shape} and {old.strides}"
        )
    else:
        return _check_size(new.nbytes, old.nbytes)
    raise Error(
        Code.INVALID_VALUE,
        f"{fault}, so the commands would misread it. Convert it, or pass its base_data to have "
        "its bytes taken as they are",
    )


def _is_laid_out_alike(old: Array, new: Array) -> bool:
    """Whether an index means the same place in both. A flat array is like any in C order."""
    if old.ndim == new.ndim:
        axes = zip(old.shape, old.strides, new.shape, new.strides, strict=True)
        return all(n == 1 or (step == new_step and n <= m) for n, step, m, new_step in axes)
    steps = [[s for n, s in zip(a.shape, a.strides, strict=True) if n > 1] for a in (old, new)]
    is_flat = min(map(len, steps)) <= 1
    return steps[0] == steps[1] or (is_flat and old.flags.c_contiguous and new.flags.c_contiguous)


def _check_kinds(old: Memory, new: Memory, device: Device) -> None:
    new.check(device, "new_mem")
    if old.type != new.type:
        kinds = [cl.mem_object_type.to_string(each.type) for each in (new, old)]
        raise Error(Code.INVALID_MEM_OBJECT, "new_mem is a {} and old_mem a {}".format(*kinds))
    if old.image.read_as != new.image.read_as:
        raise Error(
            Code.IMAGE_FORMAT_MISMATCH,
            f"the pixels of new_mem are read as {new.image.read_as}, "
            f"and those of old_mem as {old.image.read_as}",
        )
