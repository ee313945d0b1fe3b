"""Fills and copies of images. Origins and regions are in pixels."""

import math
from collections.abc import Iterable

import attrs

from cmdbuf.commands.base import Command, Opcode, row
from cmdbuf.commands.ranges import Box, Triple, check_apart, check_buffer, check_memory
from cmdbuf.errors import Code, Error
from cmdbuf.opencl import optional
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.memory import Access, Memory, Use

_DEPTH_ORDER = 0x10BD  # CL_DEPTH, whose colour is one float


def color_bytes(image: Memory) -> int:
    return 4 if image.image.format[0] == _DEPTH_ORDER else 16


@attrs.frozen(eq=False, weakref_slot=False)
class ImageCommand(Command):
    region: Triple

    def _check(self, image: Memory, origin: Triple, what: str, device: Device, use: Use) -> None:
        device.require(device.cl.image_support, "images")
        check_memory(image, what, device, use, is_buffer=False)
        if image.type == optional.MEM_OBJECT_PIPE:
            raise Error(Code.INVALID_MEM_OBJECT, f"{what} must be an image, not a pipe")
        extent = image.image.extent
        ends = map(int.__add__, origin, self.region)
        if not all(self.region) or any(map(int.__gt__, ends, extent)):
            raise Error(
                Code.INVALID_VALUE,
                f"region {self.region} at origin {origin} must be a non-empty part of {what}, "
                f"which measures {extent}",
            )

    def _pixels(self, image: Memory, origin: Triple, use: Use) -> Iterable[Access]:
        pixel, (width, rows, _) = image.image.pixel_bytes, image.image.extent
        start, size = (origin[0] * pixel, *origin[1:]), (self.region[0] * pixel, *self.region[1:])
        return Box(start, size, width * pixel, width * pixel * rows).accesses(image, use)

    @property
    def sizes(self) -> str:
        return "x".join(map(str, self.region)) + " px"


@attrs.frozen(eq=False, weakref_slot=False)
class FillImage(ImageCommand):
    dest: Memory
    color: bytes
    origin: Triple

    name = "fill_image"

    def check(self, device: Device) -> None:
        device.require(device.version >= (1, 2), "fills, which came with OpenCL 1.2")
        self._check(self.dest, self.origin, "the image", device, Use.WRITE)
        if len(self.color) not in (16, color_bytes(self.dest)):
            raise Error(
                Code.INVALID_VALUE,
                f"the colour has {len(self.color)} bytes; give four float32, int32 or uint32",
            )

    def encode(self) -> bytes:
        color = self.color.ljust(16, b"\0")
        return row(Opcode.FILL_IMAGE, self.dest.handle, *self.origin, *self.region, data=color)

    def accesses(self) -> Iterable[Access]:
        return self._pixels(self.dest, self.origin, Use.WRITE)


@attrs.frozen(eq=False, weakref_slot=False)
class CopyImage(ImageCommand):
    dest: Memory
    src: Memory
    src_origin: Triple
    dest_origin: Triple

    name = "copy_image"

    def check(self, device: Device) -> None:
        self._check(self.src, self.src_origin, "src", device, Use.READ)
        self._check(self.dest, self.dest_origin, "dest", device, Use.WRITE)
        if self.src.image.format != self.dest.image.format:
            raise Error(
                Code.IMAGE_FORMAT_MISMATCH,
                f"src has {self.src.owner.format}, but dest has {self.dest.owner.format}",
            )
        if self.src.space == self.dest.space:
            check_apart(
                self._pixels(self.src, self.src_origin, Use.READ),
                self._pixels(self.dest, self.dest_origin, Use.WRITE),
            )

    def encode(self) -> bytes:
        places = (*self.src_origin, *self.dest_origin, *self.region)
        return row(Opcode.COPY_IMAGE, self.src.handle, self.dest.handle, *places)

    def accesses(self) -> Iterable[Access]:
        yield from self._pixels(self.src, self.src_origin, Use.READ)
        yield from self._pixels(self.dest, self.dest_origin, Use.WRITE)


@attrs.frozen(eq=False, weakref_slot=False)
class CopyPixels(ImageCommand):
    """A copy between an image and a buffer, in either direction."""

    image: Memory
    buffer: Memory
    origin: Triple
    offset: int
    to_image: bool

    def check(self, device: Device) -> None:
        on_image, on_buffer = self._uses
        self._check(self.image, self.origin, "the image", device, on_image)
        check_buffer(self.buffer, self.offset, self.size, "the buffer", device, on_buffer)
        if self.image.root == self.buffer.root:
            raise Error(Code.INVALID_MEM_OBJECT, "the image was made from this very buffer")

    def encode(self) -> bytes:
        opcode = Opcode.BUFFER_TO_IMAGE if self.to_image else Opcode.IMAGE_TO_BUFFER
        handles = (self.image.handle, self.buffer.handle)
        return row(opcode, *handles, self.offset, *self.origin, *self.region)

    def accesses(self) -> Iterable[Access]:
        on_image, on_buffer = self._uses
        yield from self._pixels(self.image, self.origin, on_image)
        yield self.buffer.access(self.offset, self.size, on_buffer)

    @property
    def name(self) -> str:
        return "copy_buffer_to_image" if self.to_image else "copy_image_to_buffer"

    @property
    def size(self) -> int:
        return math.prod(self.region) * self.image.image.pixel_bytes

    @property
    def _uses(self) -> tuple[Use, Use]:
        return (Use.WRITE, Use.READ) if self.to_image else (Use.READ, Use.WRITE)
