"""Check the memory records of a file, and the caller's replacements for them."""

import math
from collections import Counter
from typing import Any

import attrs
import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.archive import contents, format, layouts
from cmdbuf.archive.records import damage, item
from cmdbuf.errors import Code, Error
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.holds import hold
from cmdbuf.opencl.memory import HostMemory, Memory, Storage
from cmdbuf.record.operands import owner_of
from cmdbuf.validation import shown

_KINDS_WITHIN = {"buffer": ("buffer", "image"), "image": ("image",)}  # other blocks take any kind
_TYPES = {
    "buffer": cl.MemoryObjectHolder,
    "image": cl.Image,
    "svm": optional.SVMPointer,
    "array": np.ndarray,
}
_MOST_DIMENSIONS = 32


def check_records(manifest: format.Manifest) -> None:
    """Raise unless each memory record agrees with itself and its block, and each name has one."""
    members = Counter(each.block for each in manifest.memory)
    for number, record in enumerate(manifest.memory):
        block = item(manifest.blocks, record.block, "block")
        fault = _fault_of(record, block) or _fault_of_layout(record)
        if not fault and record.image is not None:
            fault = _fault_of_image(record.image, number, manifest, members[record.block])
        if fault:
            raise damage(f"memory {number} {fault}")
    for number in manifest.names.values():
        item(manifest.memory, number, "memory")


def _fault_of(record: format.Memory, block: format.Block) -> str | None:
    if record.kind not in _KINDS_WITHIN.get(block.kind, _TYPES):
        return f"is of the kind {record.kind}, in a block of the kind {block.kind}"
    if record.offset + record.size > block.size:
        return "does not fit in its block"
    if block.misalignment >= format.ALIGNMENT:
        return f"has a misalignment of {format.ALIGNMENT} or more"
    if not block.has_contents and not record.is_temporary:
        return "has no contents"
    if (record.image is not None) != (record.kind == "image"):
        return "must have the key 'image' if it is one, and only then"
    return None


def _fault_of_layout(record: format.Memory) -> str | None:
    if (layout := record.layout) is None:
        return None
    if len(layout.shape) > _MOST_DIMENSIONS or not all(layout.shape):
        return "has too many dimensions, or an empty one"
    padding = record.size - layouts.used_bytes(record)
    if padding < 0 or record.kind == "image" or (padding and record.kind == "array"):
        return "has a layout that does not agree with it"
    return None


def _fault_of_image(
    image: format.Image, number: int, manifest: format.Manifest, sharers: int
) -> str | None:
    record = manifest.memory[number]
    block = manifest.blocks[record.block]
    if len(image.extent) != 3 or not 0 < math.prod(image.extent) <= record.size:
        return "has an extent that does not agree with its size"
    if image.buffer is None:
        is_alone = block.kind == "image" and block.size == record.size and sharers == 1
        needs_buffer = image.row_pitch or image.type == "IMAGE1D_BUFFER"
        return (
            None if is_alone and not needs_buffer else "must fill its own block, or have a buffer"
        )
    parent = item(manifest.memory, image.buffer, "memory")
    if image.buffer >= number or (parent.kind, parent.block) != ("buffer", record.block):
        return "must be made from an earlier buffer in its block"
    if image.type not in ("IMAGE2D", "IMAGE1D_BUFFER"):
        return f"is an {image.type}, which cannot be made from a buffer"
    is_within = max(image.row_pitch * image.extent[1], record.size) <= parent.size
    return None if is_within else "does not fit in its buffer"


def storage_of(owner: Any, device: Device) -> Storage:
    """Return the description of a PyOpenCL object or a numpy array, which keeps it alive."""
    return HostMemory(owner, "it") if isinstance(owner, np.ndarray) else hold(owner, device)


def replacement(given: Any, record: format.Memory, device: Device) -> Any:
    """Return the object behind the caller's memory, or raise if it cannot replace the saved one."""
    owner = owner_of(given, "it")
    if record.kind == "svm" and isinstance(owner, np.ndarray) and optional.HAS_SVM:
        owner = optional.SVM(HostMemory(owner, "it").array)
    is_image = isinstance(owner, cl.Image)
    if not isinstance(owner, _TYPES[record.kind]) or is_image != (record.kind == "image"):
        raise Error(
            Code.INVALID_MEM_OBJECT,
            f"it was saved as {record.kind}, so {shown(given)} cannot replace it",
        )
    if isinstance(given, Array) and given.offset:
        raise Error(Code.INVALID_VALUE, f"it starts {given.offset} bytes into its buffer")
    storage, needed = storage_of(owner, device), layouts.used_bytes(record)
    if isinstance(storage, Memory):
        _check_object(storage, record, device)
    size = given.nbytes if isinstance(given, Array) else contents.packed_size(storage)
    if size < needed:
        raise Error(
            Code.INVALID_VALUE,
            f"it has {size} bytes, but was saved with {needed}, so a kernel might run past its end",
        )
    saved, own = record.layout, layouts.layout_of(given)
    if saved and own and not layouts.is_read_alike(saved, own):
        raise Error(
            Code.INVALID_VALUE,
            f"it is {layouts.described(own)}, but was saved as {layouts.described(saved)}, so the "
            "commands would misread it",
        )
    return owner


def _check_object(given: Memory, record: format.Memory, device: Device) -> None:
    given.check(device, "it")
    if (access := contents.access_of(given)) not in ("READ_WRITE", record.access):
        raise Error(Code.INVALID_VALUE, f"it is {access}, but was saved as {record.access}")
    if record.image is not None:
        image_format = contents.format_names(*given.image.format)
        found = cl.mem_object_type.to_string(given.type), *image_format, [*given.image.extent]
        if found != (wanted := attrs.astuple(record.image, recurse=False)[:4]):
            raise Error(Code.IMAGE_FORMAT_MISMATCH, f"it is {found}, but was saved as {wanted}")
