"""Find the slots that `cb.rebind(old, new)` means, and check that the new memory fits them."""

import weakref
from collections import defaultdict
from typing import Any

import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import PooledBuffer

from cmdbuf.errors import CaptureError, Code, Error, naming
from cmdbuf.ir.command import Command
from cmdbuf.ir.launch import Field, Launch
from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Slot
from cmdbuf.kernels import access_finder
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import held, hold
from cmdbuf.opencl.memory import MEMORY_TYPES, HostMemory, Memory, Storage
from cmdbuf.record.bindings import Bindings
from cmdbuf.record.operands import owner_of
from cmdbuf.record.updates import not_updatable
from cmdbuf.validation import shown

# The accesses to one slot's memory, counted from its start in space 0, each with its command.
_Uses = dict[Access, Command]
_uses: weakref.WeakKeyDictionary[Bindings, dict[Slot[Any], _Uses]] = weakref.WeakKeyDictionary()


def rebound(bindings: Bindings, old: Any, new: Any, device: Device) -> dict[Slot[Any], Storage]:
    """Return the slots' values when each of `old` is replaced by its counterpart in `new`."""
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
    views: defaultdict[int, list[Any]] = defaultdict(list)  # by the old handle
    for pair in zip(olds, news, strict=True):
        before, after = _checked(*pair, device)
        views[before.handle].append(pair[0] if isinstance(pair[0], Array) else pair[1])
        if (
            swaps.setdefault(before.space, {}).setdefault(before.handle, after).handle
            != after.handle
        ):
            raise Error(
                Code.INVALID_VALUE, "old_mem has the same memory twice, with different replacements"
            )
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
                    "a part or view of old_mem is recorded too, and would be left behind in "
                    "the old memory. Rebind both in one call, by passing lists",
                )
        is_unused = is_unused or bool(unused)
    if is_unused:
        raise Error(Code.INVALID_MEM_OBJECT, "no command in this buffer uses old_mem")
    for slot in values:
        arrays = views[slot.value.handle]
        if all(isinstance(each, Array) for each in arrays):
            _check_views(bindings, slot, arrays)
    return values


def _check_views(bindings: Bindings, slot: Slot[Storage], arrays: list[Array]) -> None:
    """Raise if a command may use bytes of the slot's buffer outside the given arrays.

    The whole buffer is swapped, which is what was meant only if the commands keep to the arrays.
    """
    gaps, end, size = [], 0, slot.value.size
    for start, count in sorted([*((each.offset, each.nbytes) for each in arrays), (size, 0)]):
        if end < min(start, size):
            gaps.append(Access(0, end, min(start, size), False))
        end = max(end, start + count)
    is_pooled = any(each.offset == 0 and fills_its_block(each) for each in arrays)
    possible_fault = None
    for access, command in _uses_of(bindings, slot).items() if gaps else ():
        if is_pooled and access.stop == size:  # the rest is the block's padding
            continue
        for gap in filter(access.overlaps, gaps):
            fault = (
                f"bytes outside the array: {max(gap.start, access.start)} to "
                f"{min(gap.stop, access.stop)} of its buffer. rebind() swaps whole buffers, so "
                "give it the whole arrays for old_mem and new_mem, or their base_data"
            )
            is_exact = access.is_certain and (access.element or type(command) is not Launch)
            if is_exact or gap.start <= access.start < access.stop <= gap.stop:
                raise Error(Code.INVALID_VALUE, f"{command.name} uses {fault}")
            possible_fault = possible_fault or f"{command.name} may use {fault}"
    if possible_fault and not is_pooled:
        raise CaptureError(Code.INVALID_VALUE, possible_fault)


def forget_uses(bindings: Bindings) -> None:
    """Drop what is known of the bytes that the commands use, since an offset has changed."""
    _uses.pop(bindings, None)


def _uses_of(bindings: Bindings, slot: Slot[Storage]) -> _Uses:
    known = _uses.setdefault(bindings, {})
    if slot not in known:
        accesses_of = access_finder()
        apart = Slot(slot.value.placeholder())  # so that its accesses are told from all others
        apart.value.start = 0
        known[slot] = {
            access._replace(space=0): node.command
            for node, queue in bindings.users(slot)
            for access in accesses_of(
                node.command.with_slots(lambda each: apart if each is slot else each), queue.device
            )
            if access.space == apart.value.space
        }
    return known[slot]


def fills_its_block(array: Array) -> bool:
    """Return whether an array is all of a pool's block, but for padding.

    A pool rounds its blocks up, by less than an eighth.
    """
    block = array.base_data
    return isinstance(block, PooledBuffer) and block.size <= (array.offset + array.nbytes) * 9 // 8


def _checked(old: Any, new: Any, device: Device) -> tuple[Storage, Storage]:
    """Return the descriptions of one pair, or raise if `new` cannot replace `old`."""
    needed = None
    if isinstance(old, Array) or isinstance(new, Array):
        old_array, new_array = old, new
        old, new = owner_of(old, "old_mem"), owner_of(new, "new_mem")
        _check_arrays(old_array, new_array)
        if isinstance(old_array, Array) and fills_its_block(old_array):
            needed = old_array.offset + old_array.nbytes
    if not any(isinstance(old, kind) and isinstance(new, kind) for kind in MEMORY_TYPES):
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
    with naming(name):
        return hold(owner, device)


def _check_size(size: int, needed: int) -> None:
    if size < needed:
        raise Error(
            Code.INVALID_VALUE,
            f"new_mem has {size} bytes and old_mem {needed}, so a kernel "
            "might run past its end. To shrink on purpose, use update()",
        )


def _check_arrays(old: Any, new: Any) -> None:
    """Raise unless the commands would read `new` rightly with the layout of `old`."""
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
    """Return whether an index means the same place in both. A flat array is like any in C order."""
    if old.ndim == new.ndim:
        axes = zip(old.shape, old.strides, new.shape, new.strides, strict=True)
        return all(n == 1 or (stride == new_stride and n <= m) for n, stride, m, new_stride in axes)
    strides = [[s for n, s in zip(a.shape, a.strides, strict=True) if n > 1] for a in (old, new)]
    is_flat = min(map(len, strides)) <= 1
    return strides[0] == strides[1] or (
        is_flat and old.flags.c_contiguous and new.flags.c_contiguous
    )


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
