"""Turn the arguments of a record call into a fill or a copy, and such a command back into them.

Recording, updating and loading all make their commands here, so they share every check.
"""

from typing import Any

import attrs

from cmdbuf.errors import Code, Error
from cmdbuf.ir.arguments import SeriesOffsets, SeriesValues, scalar_size
from cmdbuf.ir.command import Command
from cmdbuf.ir.images import CopyImage, CopyPixels, FillImage
from cmdbuf.ir.regions import Box
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.transfers import Copy, CopyRect, Extent, Fill, Offset, Tiling, needs_tiling
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import HostMemory, Memory, SharedMemory, Storage
from cmdbuf.record.arguments import offset_of, pattern_of
from cmdbuf.record.operands import Window
from cmdbuf.validation import natural, padded

# By record call, the kind of memory that each of its operands is.
OPERANDS: dict[str, dict[str, type[Storage]]] = {
    "fill_buffer": {"mem": Memory},
    "copy_buffer": {"dest": Memory, "src": Memory},
    "copy_buffer_rect": {"dest": Memory, "src": Memory},
    "fill_image": {"mem": Memory},
    "copy_image": {"dest": Memory, "src": Memory},
    "copy_buffer_to_image": {"dest": Memory, "src": Memory},
    "copy_image_to_buffer": {"dest": Memory, "src": Memory},
    "svm_memfill": {"dest": SharedMemory},
    "svm_memcpy": {"dest": SharedMemory, "src": SharedMemory},
    "read_buffer": {"dest": HostMemory, "src": Memory},
    "write_buffer": {"dest": Memory, "src": HostMemory},
}


@attrs.frozen
class TransferMaker:
    """Make the commands for one device, by methods that are named as the record calls are.

    Each takes a Window for its memory. The caller has yet to `check` what it returns.
    """

    device: Device
    execution: int = 0  # at which a Series starts

    def fill_buffer(self, mem: Window, pattern: Any, offset: Any, size: Any) -> Fill:
        return self._fill(mem, pattern, offset, size, "size")

    def svm_memfill(self, dest: Window, pattern: Any, byte_count: Any, offset: Any) -> Fill:
        fill = self._fill(dest, pattern, offset, byte_count, "byte_count")
        if not needs_tiling(dest.slot.value, self.device):
            return fill
        if not isinstance(fill.pattern, bytes):
            raise Error(
                Code.INVALID_OPERATION,
                f"{self.device.name} cannot fill ordinary host memory with a Series of patterns. "
                "Allocate dest as SVM",
            )
        return attrs.evolve(fill, tiling=Tiling(fill.pattern, fill.size))

    def copy_buffer(
        self, dest: Window, src: Window, byte_count: Any, src_offset: Any, dst_offset: Any
    ) -> Copy:
        at, to = self._offset(src_offset, "src_offset"), self._offset(dst_offset, "dst_offset")
        if byte_count is None:
            byte_count = min(src.rest(at), dest.rest(to))
        size = natural(byte_count, "byte_count")
        start = src.locate(at, "src_offset", size, "byte_count")
        end = dest.locate(to, "dst_offset", size, "byte_count")
        return Copy(dest.slot, src.slot, size, start, end, (dest.extent, src.extent))

    svm_memcpy = copy_buffer

    def read_buffer(self, dest: Window, src: Window, src_offset: Any, byte_count: Any) -> Copy:
        size, start = self._with_host(src, src_offset, "src_offset", dest, byte_count)
        return Copy(dest.slot, src.slot, size, start, 0, (None, src.extent))

    def write_buffer(self, dest: Window, src: Window, dst_offset: Any, byte_count: Any) -> Copy:
        size, start = self._with_host(dest, dst_offset, "dst_offset", src, byte_count)
        return Copy(dest.slot, src.slot, size, 0, start, (dest.extent, None))

    def copy_buffer_rect(
        self, dest: Window, src: Window, src_origin: Any, dst_origin: Any, region: Any,
        src_pitches: Any, dst_pitches: Any,
    ) -> CopyRect:  # fmt: skip
        src_box = Box.of(src_origin, region, src_pitches, "src")
        dst_box = Box.of(dst_origin, region, dst_pitches, "dst")
        src.locate(src_box.start, "src_origin", src_box.span, "region and src_pitches")
        dest.locate(dst_box.start, "dst_origin", dst_box.span, "region and dst_pitches")
        boxes = src_box.moved(src.offset), dst_box.moved(dest.offset)
        return CopyRect(dest.slot, src.slot, *boxes, (dest.extent, src.extent))

    def fill_image(self, mem: Window, color: Any, origin: Any, region: Any) -> FillImage:
        color = pattern_of(color, "color", self.execution)
        return FillImage(_region(region), mem.slot, color, _origin(origin))

    def copy_image(
        self, dest: Window, src: Window, src_origin: Any, dest_origin: Any, region: Any
    ) -> CopyImage:
        origins = _origin(src_origin, "src_origin"), _origin(dest_origin, "dest_origin")
        return CopyImage(_region(region), dest.slot, src.slot, *origins)

    def copy_buffer_to_image(
        self, dest: Window, src: Window, offset: Any, origin: Any, region: Any
    ) -> CopyPixels:
        return self._pixel_copy(dest, src, offset, origin, region, to_image=True)

    def copy_image_to_buffer(
        self, dest: Window, src: Window, origin: Any, region: Any, offset: Any
    ) -> CopyPixels:
        return self._pixel_copy(src, dest, offset, origin, region, to_image=False)

    def _offset(self, given: Any, name: str) -> int | SeriesValues:
        return offset_of(given, name, self.execution)

    def _fill(self, window: Window, pattern: Any, offset: Any, size: Any, size_name: str) -> Fill:
        pattern, at = pattern_of(pattern, "pattern", self.execution), self._offset(offset, "offset")
        if size is None:
            size = window.rest(at)
            if window.is_padded:
                size -= size % (scalar_size(pattern) or 1)
        size = natural(size, size_name)
        start = window.locate(at, "offset", size, size_name)
        return Fill(window.slot, pattern, start, size, None, window.extent)

    def _with_host(
        self, buffer: Window, offset: Any, offset_name: str, array: Window, byte_count: Any
    ) -> tuple[int, Offset]:
        """Return the size of a transfer between a buffer and an array, and where it starts."""
        size = array.size if byte_count is None else natural(byte_count, "byte_count")
        size_name = f"the size of {array.name}" if byte_count is None else "byte_count"
        array.locate(0, "its start", size, size_name)
        return size, buffer.locate(self._offset(offset, offset_name), offset_name, size, size_name)

    def _pixel_copy(
        self, image: Window, buffer: Window, offset: Any, origin: Any, region: Any,
        *, to_image: bool,
    ) -> CopyPixels:  # fmt: skip
        at = self._offset(offset, "offset")
        place = _origin(origin), buffer.locate(at, "offset", 0, "region")
        copy = CopyPixels(_region(region), image.slot, buffer.slot, *place, to_image, buffer.extent)
        copy.check(self.device)  # first, since only a valid image gives the copy a size
        buffer.locate(at, "offset", copy.size, "region")
        return copy


def arguments_of(command: Command) -> dict[str, Any]:
    """Return the arguments with which the TransferMaker's method of its name makes a command."""
    given: dict[str, Any]
    match command:
        case Fill(dest, pattern, offset, size, _, extent):
            names = ("mem", "size") if command.name == "fill_buffer" else ("dest", "byte_count")
            given = dict(zip(names, (Window.of(dest, extent, names[0]), size), strict=True))
            given |= {"pattern": _value(pattern), "offset": _within(extent, offset)}
        case Copy(dest, src, size, at, to, extents):
            given = _both(dest, src, extents) | {"byte_count": size}
            if type(src.value) is not HostMemory:
                given["src_offset"] = _within(extents[1], at)
            if type(dest.value) is not HostMemory:
                given["dst_offset"] = _within(extents[0], to)
        case CopyRect(dest, src, src_box, dst_box, extents):
            given = _both(dest, src, extents) | {"region": src_box.region}
            given["src_origin"], given["src_pitches"] = src_box.given
            given["dst_origin"], given["dst_pitches"] = dst_box.given
        case FillImage(region, dest, color, origin):
            given = {"mem": Window.of(dest, None, "mem"), "color": color}
            given |= {"origin": origin, "region": region}
        case CopyImage(region, dest, src, src_origin, dest_origin):
            given = _both(dest, src, (None, None))
            given |= {"src_origin": src_origin, "dest_origin": dest_origin, "region": region}
        case CopyPixels(region, image, buffer, origin, offset, to_image, extent):
            if to_image:
                given = _both(image, buffer, (None, extent))
            else:
                given = _both(buffer, image, (extent, None))
            given |= {"offset": _within(extent, offset), "origin": origin, "region": region}
        case _:
            given = {}
    return given


def _both(dest: Slot[Any], src: Slot[Any], extents: tuple[Extent, Extent]) -> dict[str, Any]:
    return {"dest": Window.of(dest, extents[0], "dest"), "src": Window.of(src, extents[1], "src")}


def _value(given: Any) -> Any:
    return given.value if type(given) is Slot else given


def _within(extent: Extent, offset: Offset) -> int | SeriesValues:
    """Return an offset as the record call counts it, from the start of an Array."""
    if isinstance(offset, SeriesOffsets):
        return SeriesValues(offset.values, offset.origin)
    return _value(offset) - (extent[0] if extent else 0)


def _origin(origin: Any, name: str = "origin") -> tuple[int, ...]:
    return padded(origin, name, 3, 0)


def _region(region: Any) -> tuple[int, ...]:
    return padded(region, "region", 3, 1)
