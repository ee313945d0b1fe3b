"""Move the bytes of device memory to and from the host, a piece at a time."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.archive.container import CHUNK_BYTES
from cmdbuf.opencl import internals, optional
from cmdbuf.opencl.memory import HostMemory, Memory, Storage

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
_HOST_CANNOT_READ = cl.mem_flags.HOST_NO_ACCESS | cl.mem_flags.HOST_WRITE_ONLY


def is_image(storage: Storage) -> bool:
    return isinstance(storage, Memory) and not storage.is_buffer


def access_of(memory: Memory) -> Any:
    """Return the name of the flag that says what kernels may do with some memory."""
    names = (
        each for each in ("READ_ONLY", "WRITE_ONLY") if memory.flags & getattr(cl.mem_flags, each)
    )
    return next(names, "READ_WRITE")


def format_names(order: int, channel_type: int) -> tuple[str, str]:
    """Return OpenCL's names for an image's format. A vendor's own have only their numbers."""
    return cl.channel_order.to_string(order, "%d"), cl.channel_type.to_string(channel_type, "%d")


def packed_size(storage: Storage) -> int:
    """Return the size of some memory's contents. An image's have no gaps between their rows."""
    if not isinstance(storage, Memory) or storage.is_buffer:
        return storage.size
    width, rows, slices = storage.image.extent
    return width * rows * slices * storage.image.pixel_bytes


def bytes_at(address: int, size: int) -> Bytes:
    """Return an array over memory that something else keeps alive."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def read_host(start: int, stop: int) -> Iterator[Bytes]:
    """Yield the host's memory between two addresses."""
    return (bytes_at(at, min(CHUNK_BYTES, stop - at)) for at in range(start, stop, CHUNK_BYTES))


def read(storage: Storage, queue: cl.CommandQueue, start: int = 0) -> Iterator[Bytes]:
    """Yield the contents of some memory, which is held, from byte `start` on."""
    if isinstance(storage, HostMemory):
        yield from read_host(storage.start + start, storage.start + storage.size)
        return
    for place, size in _pieces(storage, start):
        piece, owner = np.empty(size, np.uint8), storage.hold.owner
        if not isinstance(storage, Memory):
            source = optional.SVM(bytes_at(storage.handle + place["offset"], size))
            cl.enqueue_copy(queue, piece, source)
        elif storage.is_buffer and not storage.flags & _HOST_CANNOT_READ:
            cl.enqueue_copy(queue, piece, owner, src_offset=place["offset"])
        elif not storage.flags & _HOST_CANNOT_READ:
            internals.read_image(queue, owner, hostbuf=piece, **place)
        else:
            staging = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size)
            if storage.is_buffer:
                cl.enqueue_copy(queue, staging, owner, byte_count=size, src_offset=place["offset"])
            else:
                internals.copy_image_to_buffer(queue, owner, staging, offset=0, **place)
            cl.enqueue_copy(queue, piece, staging)
        yield piece


def write(
    storage: Storage, queue: cl.CommandQueue, source: Callable[[Iterable[int]], Iterable[bytes]]
) -> None:
    """Fill a buffer, an image or SVM. `source` gives pieces of the sizes that it is asked for."""
    places = list(_pieces(storage, 0))
    for (place, size), piece in zip(places, source(size for _, size in places), strict=True):
        if not isinstance(storage, Memory):
            target = optional.SVM(bytes_at(storage.handle + place["offset"], size))
            cl.enqueue_copy(queue, target, np.frombuffer(bytearray(piece), np.uint8))
        elif storage.is_buffer:
            cl.enqueue_copy(queue, storage.hold.owner, piece, dst_offset=place["offset"])
        else:
            internals.write_image(queue, storage.hold.owner, hostbuf=piece, **place)


def _pieces(storage: Storage, start: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield the place and the size of each piece. An image's are whole rows of one slice."""
    if not isinstance(storage, Memory) or storage.is_buffer:
        for offset in range(start, storage.size, CHUNK_BYTES):
            yield {"offset": offset}, min(CHUNK_BYTES, storage.size - offset)
        return
    width, rows, slices = storage.image.extent
    row_bytes = width * storage.image.pixel_bytes
    step = max(CHUNK_BYTES // row_bytes, 1)
    for z in range(slices):
        for y in range(0, rows, step):
            count = min(step, rows - y)
            yield {"origin": (0, y, z), "region": (width, count, 1)}, count * row_bytes
