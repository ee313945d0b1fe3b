"""Define the fills and copies of images. Origins and regions are in pixels."""

import math
from collections.abc import Iterable

import attrs
import pyopencl as cl

from cmdbuf.errors import Code, Error
from cmdbuf.ir.arguments import SeriesValues, scalar_size
from cmdbuf.ir.command import Command, DriverCall
from cmdbuf.ir.regions import Access, Box, Triple, check_apart
from cmdbuf.ir.slots import Slot
from cmdbuf.ir.transfers import Extent, Offset, access_at, check_bytes, check_memory
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Memory

_DEPTH_ORDER = 0x10BD  # CL_DEPTH, whose colour is one float


def color_bytes(image: Memory) -> int:
    """Return the size of the color with which an image is filled."""
    return 4 if image.image.format[0] == _DEPTH_ORDER else 16


@attrs.frozen(eq=False, weakref_slot=False)
class ImageCommand(Command):
    """Work on a region of an image."""

    region: Triple

    @property
    def sizes(self) -> str:
        return "x".join(map(str, self.region)) + " px"

    def _check(
        self, image: Slot[Memory], origin: Triple, what: str, device: Device,
        *, writes: bool, at: str = "origin",
    ) -> None:  # fmt: skip
        device.require(device.cl.image_support, "images")
        extent = image.value.image.extent
        if not any(extent):
            raise Error(Code.INVALID_MEM_OBJECT, f"{what} must be an image, not a buffer or a pipe")
        check_memory(image.value, what, device, writes=writes)
        ends = map(int.__add__, origin, self.region)
        if not all(self.region) or any(map(int.__gt__, ends, extent)):
            raise Error(
                Code.INVALID_VALUE,
                f"region {self.region} at {at} {origin} must be a non-empty part of {what}, "
                f"which measures {extent}",
            )

    def _pixels(self, image: Slot[Memory], origin: Triple, *, writes: bool) -> Iterable[Access]:
        (_, rows, _), pixel, _, pitch = image.value.image
        start, size = (origin[0] * pixel, *origin[1:]), (self.region[0] * pixel, *self.region[1:])
        box = Box(start, size, pitch, pitch * rows)
        return box.accesses(image.value, writes=writes)


@attrs.frozen(eq=False, weakref_slot=False)
class FillImage(ImageCommand):
    """Fill a region of an image with a color."""

    dest: Slot[Memory]
    color: bytes | SeriesValues
    origin: Triple

    name = "fill_image"

    def check(self, device: Device) -> None:
        device.require(device.version >= (1, 2), "fills, which came with OpenCL 1.2")
        self._check(self.dest, self.origin, "mem", device, writes=True)
        if (length := scalar_size(self.color)) not in (16, color_bytes(self.dest.value)):
            raise Error(
                Code.INVALID_VALUE,
                f"color has {length} bytes; give four float32, int32 or uint32",
            )

    def accesses(self) -> Iterable[Access]:
        return self._pixels(self.dest, self.origin, writes=True)

    def call(self) -> DriverCall:
        color = self.color.ljust(16, b"\0") if isinstance(self.color, bytes) else self.color
        return "clEnqueueFillImage", self.dest, color, self.origin, self.region


@attrs.frozen(eq=False, weakref_slot=False)
class CopyImage(ImageCommand):
    """Copy a region from one image to another."""

    dest: Slot[Memory]
    src: Slot[Memory]
    src_origin: Triple
    dest_origin: Triple

    name = "copy_image"

    def check(self, device: Device) -> None:
        self._check(self.src, self.src_origin, "src", device, writes=False, at="src_origin")
        self._check(self.dest, self.dest_origin, "dest", device, writes=True, at="dest_origin")
        src, dest = self.src.value, self.dest.value
        if src.image.format != dest.image.format:
            formats = [cl.ImageFormat(*each.image.format) for each in (src, dest)]
            raise Error(Code.IMAGE_FORMAT_MISMATCH, "src has {}, but dest has {}".format(*formats))
        if src.space == dest.space:
            check_apart(*self._sides())

    def accesses(self) -> Iterable[Access]:
        return (access for side in self._sides() for access in side)

    def call(self) -> DriverCall:
        places = self.src_origin, self.dest_origin, self.region
        return "clEnqueueCopyImage", self.src, self.dest, *places

    def _sides(self) -> tuple[Iterable[Access], Iterable[Access]]:
        source = self._pixels(self.src, self.src_origin, writes=False)
        return source, self._pixels(self.dest, self.dest_origin, writes=True)


@attrs.frozen(eq=False, weakref_slot=False)
class CopyPixels(ImageCommand):
    """Copy between an image and a buffer, in either direction."""

    image: Slot[Memory]
    buffer: Slot[Memory]
    origin: Triple
    offset: Offset
    to_image: bool
    extent: Extent = None  # of the buffer

    @property
    def name(self) -> str:
        return "copy_buffer_to_image" if self.to_image else "copy_image_to_buffer"

    @property
    def size(self) -> int:
        return math.prod(self.region) * self.image.value.image.pixel_bytes

    def check(self, device: Device) -> None:
        image, buffer = self.image.value, self.buffer.value
        names = ("dest", "src") if self.to_image else ("src", "dest")
        self._check(self.image, self.origin, names[0], device, writes=self.to_image)
        check_bytes(buffer, self.offset, self.size, names[1], device, writes=not self.to_image)
        if image.parent == buffer.handle:
            raise Error(Code.INVALID_MEM_OBJECT, "the image was made from this very buffer")
        if image.parent and not self.to_image and device.quirks.crashes_on_copies_of_views:
            raise Error(
                Code.INVALID_OPERATION,
                "PoCL 3 crashes on this copy of an image that was made from a buffer. "
                "Copy that buffer",
            )
        check_apart(
            self._pixels(self.image, self.origin, writes=True) if image.root == buffer.root else (),
            [access_at(buffer, self.offset, self.size, writes=True)],
        )

    def accesses(self) -> Iterable[Access]:
        yield from self._pixels(self.image, self.origin, writes=self.to_image)
        yield access_at(self.buffer.value, self.offset, self.size, writes=not self.to_image)

    def call(self) -> DriverCall:
        pixels = self.origin, self.region
        if self.to_image:
            return "clEnqueueCopyBufferToImage", self.buffer, self.image, self.offset, *pixels
        return "clEnqueueCopyImageToBuffer", self.image, self.buffer, *pixels, self.offset
