"""Make the memory that a file describes, and fill it."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs
import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.archive import contents, format
from cmdbuf.archive.container import ArchiveReader, require_within
from cmdbuf.archive.records import damage, item
from cmdbuf.errors import Code, Error, naming
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold
from cmdbuf.opencl.memory import HostMemory, Memory, Storage
from cmdbuf.record.operands import owner_of
from cmdbuf.validation import shown

# By kind of block, the kinds of object that can be in it.
_KINDS_WITHIN = {
    "buffer": {"buffer", "image"},
    "image": {"image"},
    "svm": {"buffer", "image", "svm", "array"},
    "host": {"buffer", "image", "svm", "array"},
}
_TYPES = {
    "buffer": cl.MemoryObjectHolder,
    "image": cl.Image,
    "svm": optional.SVMPointer,
    "array": np.ndarray,
}


def dtype_named(name: str) -> np.dtype[Any]:
    """Return a type of number, or of so many bytes. No other type is ever made from a file."""
    if not re.fullmatch(r"[<>|](b1|[iu][1248]|f[248]|c8|c16|V[1-9][0-9]{0,4})", name):
        raise damage(f"{shown(name)} is not a dtype")
    return np.dtype(name)


class LoadedMemory:
    """Hold the PyOpenCL object or the numpy array for each memory record of a file."""

    def __init__(self, archive: ArchiveReader, device: Device, given: Mapping[str, Any]) -> None:
        """Check the records and the caller's replacements. Then allocate and fill the rest."""
        self._archive, self._device, manifest = archive, device, archive.manifest
        self._records = manifest.memory
        self.owners: list[Any] = [None] * len(self._records)
        self._members: defaultdict[int, list[int]] = defaultdict(list)  # by block
        for number, record in enumerate(self._records):
            self._check(number, record, item(manifest.blocks, record.block, "block"))
            self._members[record.block].append(number)
        for number in manifest.names.values():
            item(self._records, number, "memory")
        for name, replacement in given.items():
            with naming(f"the memory named {shown(name)}"):
                self._replace(name, replacement)
        self._check_sizes()
        for block, members in self._members.items():
            with naming(self._described(members)):
                self._make(block, manifest.blocks[block], members)

    def storage(self, number: int) -> Storage:
        """Return the description of an object, which keeps it alive."""
        owner = self.owners[number]
        return (
            HostMemory(owner, "it") if isinstance(owner, np.ndarray) else hold(owner, self._device)
        )

    def _described(self, members: list[int]) -> str:
        names = (name for name, at in self._archive.manifest.names.items() if at == members[0])
        name = next(names, None)
        return f"memory {members[0]}" if name is None else f"the memory named {name!r}"

    def _check(self, number: int, record: format.Memory, block: format.Block) -> None:
        image, is_valid = record.image, record.kind in _KINDS_WITHIN[block.kind]
        is_valid &= (image is not None) == (
            record.kind == "image"
        ) and record.padding <= record.size
        is_valid &= (
            record.offset + record.size <= block.size and block.misalignment < format.ALIGNMENT
        )
        if image is not None:
            is_valid &= len(image.extent) == 3 and all(image.extent)
            is_valid &= (image.buffer is None) == (block.kind == "image")
        if image is not None and image.buffer is not None:
            parent = item(self._records[:number], image.buffer, "earlier memory")
            is_valid &= (parent.kind, parent.block) == ("buffer", record.block)
        elif image is not None:
            is_valid &= record.size == block.size and not self._members[record.block]
        if record.dtype is not None:
            shape = [] if record.shape is None else record.shape
            is_valid &= len(shape) <= 32 and record.kind == "array"
            is_valid = (
                is_valid and math.prod(shape) * dtype_named(record.dtype).itemsize == record.size
            )
        if not is_valid:
            raise damage(f"the record of memory {number} does not agree with itself or its block")

    def _check_sizes(self) -> None:
        device, total = self._device.cl, 0
        for number, members in self._members.items():
            block = self._archive.manifest.blocks[number]
            if block.has_contents:
                self._archive.require_size(format.BLOCK.format(number), block.size)
            if all(self.owners[each] is None for each in members):
                total += block.size
                if block.kind != "host":
                    unit = f"bytes in one allocation on {device.name}"
                    require_within(block.size, device.max_mem_alloc_size, unit)
        require_within(total, device.global_mem_size, f"bytes of memory on {device.name}")

    def _replace(self, name: str, given: Any) -> None:
        """Put the caller's memory in the place of the file's, if it will do."""
        names = self._archive.manifest.names
        if name not in names:
            raise Error(
                Code.INVALID_VALUE, f"the file has none. Its names are {shown(list(names))}"
            )
        number, owner = names[name], owner_of(given, "it")
        record = self._records[number]
        if not isinstance(owner, _TYPES[record.kind]) or (
            record.kind == "buffer" and isinstance(owner, cl.Image)
        ):
            raise Error(
                Code.INVALID_MEM_OBJECT,
                f"it was saved as {record.kind}, so {shown(given)} cannot replace it",
            )
        if isinstance(given, Array) and given.offset:
            raise Error(Code.INVALID_VALUE, f"it starts {given.offset} bytes into its buffer")
        if self.owners[number] is not None and self.owners[number] is not owner:
            raise Error(
                Code.INVALID_VALUE, "it has another name too, and has been replaced by that"
            )
        self.owners[number] = owner
        storage = self.storage(number)
        size = given.nbytes if isinstance(given, Array) else contents.packed_size(storage)
        if isinstance(storage, Memory):
            storage.check(self._device, "it")
        if isinstance(storage, Memory) and record.image is not None:
            _check_image(storage, record.image)
        elif size < record.size - record.padding:
            raise Error(
                Code.INVALID_VALUE,
                f"it has {size} bytes, but was saved with {record.size - record.padding}, "
                "so a kernel might run past its end",
            )
        if record.dtype is not None and (
            owner.dtype != record.dtype or not owner.flags.c_contiguous
        ):
            raise Error(Code.INVALID_VALUE, f"it was saved as {np.dtype(record.dtype)} in C order")

    def _make(self, number: int, block: format.Block, members: list[int]) -> None:
        """Make those of a block's objects that the caller has not given."""
        for each in members:  # an image that was given brings its buffer along
            parent, owner = getattr(self._records[each].image, "buffer", None), self.owners[each]
            if parent is not None and owner is not None and self.owners[parent] is None:
                handle = Memory(owner).parent
                self.owners[parent] = cl.MemoryObject.from_int_ptr(handle) if handle else None
        missing = [each for each in members if self.owners[each] is None]
        if not missing:
            return
        given = [each for each in members if self.owners[each] is not None]
        if given:
            whole = self._given_whole(block, given)
        elif block.kind == "image":
            whole = self._image(self._records[members[0]])
        else:
            whole = self._allocate(block, [self._records[each] for each in members])
        if block.has_contents and not given:
            self._fill(whole, block, format.BLOCK.format(number))
        made = {_place(self._records[each]): self.owners[each] for each in given}
        for each in missing:
            record = self._records[each]
            if record.image is not None:
                self.owners[each] = whole if block.kind == "image" else self._image(record)
                continue
            if (place := _place(record)) not in made:
                made[place] = self._part(whole, block, record)
            self.owners[each] = made[place]
        for each in missing:
            if (record := self._records[each]).dtype is not None:
                self.owners[each] = self.owners[each].view(record.dtype).reshape(record.shape or ())

    def _given_whole(self, block: format.Block, given: list[int]) -> Any:
        """Return the caller's memory for all of a block, of which other objects are parts."""
        for each in given:
            record, owner = self._records[each], self.owners[each]
            if record.size < block.size or record.kind == "image":
                continue
            if block.kind == "buffer":
                return owner
            if record.kind == "svm":
                owner = owner.mem if isinstance(owner, optional.SVM) else owner.buf
            if record.kind != "buffer":
                return np.asarray(owner).reshape(-1, order="A").view(np.uint8)
        raise Error(
            Code.INVALID_OPERATION,
            "it overlaps other memory, and only a part has been replaced. Replace what contains "
            "all of it, or each of the parts",
        )

    def _allocate(self, block: format.Block, members: list[format.Memory]) -> Any:
        """Return a buffer for a block, or an array of its bytes in SVM or on the host."""
        device, room = self._device, block.size + 2 * format.ALIGNMENT
        if block.kind == "buffer":
            accesses = {each.access for each in members if each.kind == "buffer"}
            access = accesses.pop() if len(accesses) == 1 else "READ_WRITE"
            return cl.Buffer(device.context, getattr(cl.mem_flags, access), block.size)
        if block.kind == "host":
            array = np.zeros(room, np.uint8)
        else:
            device.require(device.svm_capabilities, "shared virtual memory")
            flags = cl.svm_mem_flags.READ_WRITE
            if any(each.kind == "array" for each in members):
                is_fine = cl.device_svm_capabilities.FINE_GRAIN_BUFFER
                device.require(device.svm_capabilities & is_fine, "fine-grained SVM")
                flags |= cl.svm_mem_flags.SVM_FINE_GRAIN_BUFFER
            room = block.size + block.misalignment if block.size else format.ALIGNMENT
            array = cl.svm_empty(device.context, flags, room, np.uint8, alignment=format.ALIGNMENT)
        start = (block.misalignment - array.ctypes.data) % format.ALIGNMENT
        return array[start : start + block.size]

    def _fill(self, whole: Any, block: format.Block, entry: str) -> None:
        if block.kind == "host":
            self._archive.read_into(entry, whole.data)
        else:
            storage = hold(optional.SVM(whole) if block.kind == "svm" else whole, self._device)
            contents.write(storage, self._device.side_queue, partial(self._archive.pieces, entry))

    def _part(self, whole: Any, block: format.Block, record: format.Memory) -> Any:
        """Return the object for a part of a block."""
        device, flags = self._device, getattr(cl.mem_flags, record.access)
        if block.kind != "buffer":
            array = whole[record.offset : record.offset + record.size]
            if record.kind == "buffer":
                return cl.Buffer(device.context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=array)
            device.require(
                record.kind == "array" or device.svm_capabilities, "shared virtual memory"
            )
            return array if record.kind == "array" else optional.SVM(array)
        if record.size == block.size and whole.flags & flags:
            return whole
        if record.offset % device.buffer_alignment:
            raise Error(
                Code.MISALIGNED_SUB_BUFFER_OFFSET,
                f"it has a sub-buffer at byte {record.offset}, but {device.name} needs a multiple "
                f"of {device.buffer_alignment}",
            )
        parent = cl.MemoryObject.from_int_ptr(whole.int_ptr)  # a pool's block has no sub-regions
        if not record.size or whole.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) is not None:
            raise Error(Code.INVALID_MEM_OBJECT, "a sub-buffer cannot be empty, or in a sub-buffer")
        part = parent.get_sub_region(record.offset, record.size, flags)
        part.cmdbuf_parent = whole  # Intel cannot describe a sub-buffer once its parent is released
        return part

    def _image(self, record: format.Memory) -> cl.Image:
        image, device = record.image, self._device
        assert image is not None
        device.require(device.cl.image_support, "images")
        flags, kind = getattr(cl.mem_flags, record.access), getattr(cl.mem_object_type, image.type)
        wanted = image.channel_order, image.channel_type
        supported = cl.get_supported_image_formats(device.context, flags, kind)
        layout = next(
            (
                each
                for each in supported
                if contents.format_names(each.channel_order, each.channel_data_type) == wanted
            ),
            None,
        )
        device.require(layout, f"an {image.type} of {shown(wanted)}")
        width, rows, slices = image.extent
        descriptor = cl.ImageDescriptor()
        descriptor.image_type, descriptor.shape = kind, (width, rows, slices)
        descriptor.array_size = rows if image.type == "IMAGE1D_ARRAY" else slices
        descriptor.pitches = (image.row_pitch, 0)
        descriptor.buffer = parent = None if image.buffer is None else self.owners[image.buffer]
        is_valid = (
            image.type in ("IMAGE2D", "IMAGE1D_BUFFER")
            if parent
            else image.type != "IMAGE1D_BUFFER" and not image.row_pitch
        )
        if (
            not is_valid
            or width * rows * slices > record.size
            or (parent and max(image.row_pitch * rows, record.size) > parent.size)
        ):
            raise damage(f"an {image.type} does not agree with its size or its buffer")
        made = cl.Image(device.context, flags, layout, desc=descriptor)
        made.cmdbuf_parent = parent
        described = Memory(made)
        if (
            contents.packed_size(described) != record.size
            or [*described.image.extent] != image.extent
        ):
            raise damage(f"an {image.type} of {image.extent} does not have {record.size} bytes")
        return made


def _place(record: format.Memory) -> object:
    return record.kind, record.offset, record.size, record.access


def _check_image(given: Memory, saved: format.Image) -> None:
    """Raise unless an image is of the saved one's type, format and size."""
    found = (
        cl.mem_object_type.to_string(given.type),
        *contents.format_names(*given.image.format),
        [*given.image.extent],
    )
    if found != (wanted := attrs.astuple(saved, recurse=False)[:4]):
        raise Error(Code.IMAGE_FORMAT_MISMATCH, f"it is {found}, but was saved as {wanted}")
