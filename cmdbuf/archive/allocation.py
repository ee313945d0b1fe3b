"""Make the memory that a file describes, and fill it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.archive import contents, format, layouts
from cmdbuf.archive.container import ArchiveReader, require_within
from cmdbuf.archive.memory_checks import check_records, replacement, storage_of
from cmdbuf.archive.records import damage
from cmdbuf.errors import Code, Error, naming
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold
from cmdbuf.opencl.memory import Memory, Storage
from cmdbuf.validation import shown


class LoadedMemory:
    """Hold the PyOpenCL object or the numpy array for each memory record of a file."""

    def __init__(self, archive: ArchiveReader, device: Device, given: Mapping[str, Any]) -> None:
        """Check the records and the caller's replacements. Then allocate and fill the rest."""
        self._archive, self._device, manifest = archive, device, archive.manifest
        check_records(manifest)
        self._records = manifest.memory
        self.owners: list[Any] = [None] * len(self._records)
        self._members: defaultdict[int, list[int]] = defaultdict(list)  # by block
        for number, record in enumerate(self._records):
            self._members[record.block].append(number)
        for name, own in given.items():
            with naming(f"the memory named {shown(name)}"):
                self._replace(name, own)
        self._check_sizes()
        called = {number: f"the memory named {name!r}" for name, number in manifest.names.items()}
        for block, members in self._members.items():
            with naming(called.get(members[0], f"memory {members[0]}")):
                self._make(block, manifest.blocks[block], members)

    def storage(self, number: int) -> Storage:
        """Return the description of an object, which keeps it alive."""
        return storage_of(self.owners[number], self._device)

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
        number = names[name]
        owner = replacement(given, self._records[number], self._device)
        if self.owners[number] is not None and self.owners[number] is not owner:
            raise Error(Code.INVALID_VALUE, "it has two names, and has been replaced by the other")
        self.owners[number] = owner

    def _make(self, number: int, block: format.Block, members: list[int]) -> None:
        """Make those of a block's objects that the caller has not given.

        They are parts of one `whole`: a buffer, an image, or an array over SVM or host memory.
        """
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
            if (layout := self._records[each].layout) is None:
                continue
            if isinstance(owner := self.owners[each], np.ndarray):
                self.owners[each] = owner.view(layout.dtype).reshape(
                    layout.shape, order=layout.order
                )
            elif not given:
                setattr(owner, layouts.NOTED, layout)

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
