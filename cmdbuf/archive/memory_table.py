"""Describe the memory that a saved buffer uses, as objects within blocks.

Objects that overlap share a block, which has just the bytes that they cover.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.archive import contents, format
from cmdbuf.archive.layouts import layout_of
from cmdbuf.archive.memory_checks import storage_of
from cmdbuf.errors import Code, Error, naming
from cmdbuf.ir.regions import Access
from cmdbuf.ir.slots import Slot
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold, svm_allocation_behind
from cmdbuf.opencl.memory import (
    MEMORY_TYPES,
    HostMemory,
    Memory,
    SharedMemory,
    Storage,
    exporter_of,
)
from cmdbuf.record.operands import owner_of
from cmdbuf.record.rebinding import fills_its_block
from cmdbuf.validation import shown

# The layer adds a function that gives a C program's SVM allocation around an address, or None.
native_svm_finders: list[Callable[[int], Any]] = []


class Names(NamedTuple):
    """Say what the saved memory is called."""

    given: Mapping[str, Any]  # by the caller, so each has to be in use
    inherited: Mapping[str, Any]  # from the file that the buffer was loaded from
    covers_all: bool = False  # whether the rest is named by kind and number, as "buffer0"


@attrs.define(eq=False)
class _Object:
    storage: Storage
    number: int
    is_temporary: bool = False
    is_used: bool = False  # by a command
    reaches_kernels: bool = False
    parent: int | None = None  # of an image, the buffer that it was made from
    layout: format.Layout | None = None


class MemoryTable:
    """Number the memory that is saved, and work out its blocks."""

    def __init__(self, device: Device, temporaries: set[Slot[Any]]) -> None:
        self.names: dict[str, int] = {}
        self.svm_in_kernels: list[Storage] = []
        self._device, self._temporaries = device, temporaries
        self._objects: dict[object, _Object] = {}

    def number_of(self, slot: Slot[Any]) -> int:
        """Return the number of a command's memory."""
        found = self._add(slot.value, slot)
        found.is_used = True
        return found.number

    def argument(self, slot: Slot[Any], offset: int = 0) -> format.Operand:
        """Return the operand for a kernel's memory. Of SVM, it may reach the whole allocation."""
        storage = slot.value
        if type(storage) is not SharedMemory:
            return format.Operand(self.number_of(slot), offset)
        owner = storage.hold.owner
        if storage.size <= 1 and isinstance(exporter_of(owner), ctypes.Array):  # a C pointer
            wholes = (find(storage.start) for find in native_svm_finders)
            if (whole := next(wholes, None)) is None:
                raise Error(Code.INVALID_OPERATION, "it points to memory of unknown size")
            slot = Slot(hold(whole, self._device))
            offset += storage.start - slot.value.start
        number = self.number_of(slot)
        if not (found := self._add(slot.value, slot)).reaches_kernels:
            found.reaches_kernels = True
            whole = svm_allocation_behind(owner)
            whole = slot.value if whole is None else hold(whole, self._device)
            self.svm_in_kernels.append(whole if whole is slot.value else self._add(whole).storage)
        return format.Operand(number, offset)

    def apply_names(self, names: Names) -> None:
        """Name the memory, once all the commands have been seen."""
        kept = {name: each for name, each in names.inherited.items() if self._is_in_use(each)}
        for name, given in {**kept, **names.given}.items():
            with naming(f"the memory named {name!r}"):
                self._name(name, given)
        named = set(self.names.values())
        for each in self._objects.values() if names.covers_all else ():
            if not each.is_temporary and each.number not in named:
                self.names.setdefault(f"{_kind_of(each.storage)}{each.number}", each.number)

    def _is_in_use(self, owner: Any) -> bool:
        """Return whether some memory overlaps a command's. After a rebind, it may not."""
        storage = storage_of(owner, self._device)
        if _key(storage, None) in self._objects:
            return True
        extents = (
            Access.anywhere_in(each.storage, writes=False) for each in self._objects.values()
        )
        return any(map(Access.anywhere_in(storage, writes=False).overlaps, extents))

    def _name(self, name: str, given: Any) -> None:
        """Give a name to a memory object, an SVM pointer, an Array or a numpy array."""
        owner = owner_of(given, "it")
        if not isinstance(owner, (np.ndarray, *MEMORY_TYPES)):
            raise Error(Code.INVALID_MEM_OBJECT, f"it must be memory, not {shown(given)}")
        storage = storage_of(owner, self._device)
        if isinstance(owner, np.ndarray) and _key(storage, None) not in self._objects:
            # It may be SVM, as svm_empty gives. The host cannot read all such memory.
            pointer = optional.SVM(owner) if optional.HAS_SVM and owner.size else None
            if pointer and svm_allocation_behind(pointer) is not None:
                storage = hold(pointer, self._device)
        is_part = isinstance(given, Array) and given.nbytes < storage.size
        if is_part and (given.offset or not fills_its_block(given)):
            raise Error(Code.INVALID_VALUE, "it is a part of its buffer. Name its base_data")
        found = self._add(storage)
        found.layout = layout_of(given) or found.layout
        self.names[name] = found.number

    def _add(self, storage: Storage, slot: Slot[Any] | None = None) -> _Object:
        """Return the one object for some memory. Temporaries that share it each have their own."""
        temporary = slot if slot in self._temporaries else None
        if (key := _key(storage, temporary)) not in self._objects:
            parent = self._parent_of(storage) if isinstance(storage, Memory) else None
            self._objects[key] = _Object(
                storage, len(self._objects), bool(temporary), parent=parent
            )
        return self._objects[key]

    def _parent_of(self, memory: Memory) -> int | None:
        """Return the number of the buffer that an image was made from, if there is one."""
        if memory.type == optional.MEM_OBJECT_PIPE:
            raise Error(Code.INVALID_OPERATION, "a pipe's contents cannot be read")
        if memory.is_buffer or not memory.parent:
            return None
        parent = hold(cl.MemoryObject.from_int_ptr(memory.parent), self._device)
        if contents.is_image(parent):
            raise Error(Code.INVALID_OPERATION, "it is an image that was made from another image")
        return self._add(parent).number

    def layout(self) -> tuple[list["SavedBlock"], list[format.Memory]]:
        """Return the blocks, and each object's record. Raise if a name is for unused memory."""
        objects = list(self._objects.values())
        blocks: list[SavedBlock] = []
        places = {}
        for each in sorted(
            objects, key=lambda e: (e.storage.space, e.storage.start, -e.storage.size)
        ):
            if each.parent is None:
                if not blocks or not blocks[-1].overlaps(each.storage):
                    blocks.append(SavedBlock(each.storage.space, each.storage.start))
                blocks[-1].add(each)
                places[each.number] = blocks[-1]
        for each in objects:
            if each.parent is not None:
                places[each.number] = places[each.parent]
                places[each.number].is_used |= each.is_used
        for name, number in self.names.items():
            if not places[number].is_used:
                raise Error(Code.INVALID_MEM_OBJECT, f"no command uses the memory named {name!r}")
        # In the order of use, and not of addresses, so that a buffer always gives the same file.
        numbers = {
            block: at for at, block in enumerate(dict.fromkeys(places[e.number] for e in objects))
        }
        return list(numbers), [
            _record(each, numbers[places[each.number]], places[each.number].start)
            for each in objects
        ]


@attrs.define(eq=False)
class SavedBlock:
    """Hold objects that overlap, in the order of their starts."""

    space: int
    start: int
    size: int = 0
    is_used: bool = False
    _objects: list[_Object] = attrs.Factory(list)

    def overlaps(self, storage: Storage) -> bool:
        return storage.space == self.space and storage.start < self.start + self.size

    def add(self, each: _Object) -> None:
        self._objects.append(each)
        self.size = max(
            self.size, each.storage.start + contents.packed_size(each.storage) - self.start
        )
        self.is_used |= each.is_used

    def record(self) -> format.Block:
        """Return the block's record."""
        storages = [each.storage for each in self._objects]
        has_contents = not all(each.is_temporary for each in self._objects)
        if all(isinstance(each, Memory) and each.root == storages[0].root for each in storages):
            return format.Block(_kind_of(storages[0]), self.size, 0, has_contents)
        is_svm = any(
            isinstance(each.storage, SharedMemory)
            and (each.reaches_kernels or not each.storage.is_ordinary)
            for each in self._objects
        )
        misalignment = self.start % format.ALIGNMENT
        return format.Block("svm" if is_svm else "host", self.size, misalignment, has_contents)

    def read(self, queue: cl.CommandQueue) -> Iterator[contents.Bytes]:
        """Yield the block's bytes. The driver reads all that it can, as it may cache them."""
        end, stop = self.start, self.start + self.size
        known = (each.storage for each in self._objects if type(each.storage) is not HostMemory)
        for storage in known:
            yield from contents.read_host(end, storage.start)
            end = max(end, storage.start)
            yield from contents.read(storage, queue, end - storage.start)
            end = max(end, storage.start + contents.packed_size(storage))
        yield from contents.read_host(end, stop)


def _key(storage: Storage, temporary: Slot[Any] | None) -> object:
    """Return what tells objects apart. Several of PyOpenCL's may wrap the same memory."""
    return storage.handle, type(storage), storage.size, temporary


def _kind_of(storage: Storage) -> Any:
    if isinstance(storage, Memory):
        return "buffer" if storage.is_buffer else "image"
    return "svm" if isinstance(storage, SharedMemory) else "array"


def _record(each: _Object, block: int, start: int) -> format.Memory:
    storage, details = each.storage, dict[str, Any](layout=each.layout)
    if isinstance(storage, Memory):
        details["access"] = contents.access_of(storage)
    if isinstance(storage, Memory) and not storage.is_buffer:
        details["image"] = format.Image(
            cl.mem_object_type.to_string(storage.type),
            *contents.format_names(*storage.image.format),
            list(storage.image.extent),
            each.parent,
            storage.image.row_pitch
            if storage.parent and storage.type == cl.mem_object_type.IMAGE2D
            else 0,
        )
    size, offset = contents.packed_size(storage), storage.start - start
    return format.Memory(
        _kind_of(storage), block, size, offset, is_temporary=each.is_temporary, **details
    )
