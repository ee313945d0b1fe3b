"""Record the calls of PyOpenCL's native enqueue functions.

A translation has the name of the native function without `enqueue_`, and its parameters, less
`queue` and `wait_for`, which arrive in `order`. A function that has no translation is refused.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from cmdbuf.capture.live import as_array
from cmdbuf.capture.session import Order, Session
from cmdbuf.capture.tracking import let_go_of_temporaries, notes_of
from cmdbuf.errors import CaptureError
from cmdbuf.ir.graph import Graph
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.regions import Box
from cmdbuf.ir.transfers import Copy
from cmdbuf.opencl import optional
from cmdbuf.opencl.holds import svm_allocation_behind
from cmdbuf.opencl.internals import svm_fill_ignores_count, unrecognised
from cmdbuf.opencl.memory import HostMemory
from cmdbuf.record.calls import RecordCalls
from cmdbuf.record.enqueues import copied_bytes
from cmdbuf.record.points import SyncPoint
from cmdbuf.validation import padded, snapshot

Point = SyncPoint | None
Translation = Callable[..., Point]
TRANSLATIONS: dict[str, Translation] = {}
# These need no translation: the record call of the same name has the same parameters.
_RECORD_CALLS = (
    *("fill_buffer", "fill_image", "copy_image"),
    *("copy_buffer_to_image", "copy_image_to_buffer"),
)


def translation_of(name: str, parameters: Iterable[str]) -> Translation:
    """Return what records `enqueue_<name>`, or raise if that takes other parameters than we do."""
    operands = dict.fromkeys(set(parameters) - {"queue", "wait_for"})
    try:
        if name in _RECORD_CALLS:
            inspect.signature(getattr(RecordCalls, name)).bind(None, **operands)
            return partial(_record_call, name)
        translation = TRANSLATIONS.get(name, partial(_refuse_call, name))
        inspect.signature(translation).bind(None, None, **operands)
        return translation
    except TypeError:
        raise unrecognised(f"the parameters of enqueue_{name}", CaptureError) from None


def _record_call(name: str, session: Session, order: Order, /, **operands: Any) -> Point:
    return getattr(session.buffer, name)(**operands, **order)


def _refuse_call(name: str, session: Session, order: Order, /, **_: Any) -> Point:
    session.diagnostics.refuse(f"enqueue_{name} cannot be replayed. Move it out of the capture")
    return None


def _translates(function: Translation) -> Translation:
    TRANSLATIONS[function.__name__] = function
    return function


@_translates
def nd_range_kernel(
    session: Session, order: Order, kernel: Any, global_work_size: Any, local_work_size: Any,
    global_work_offset: Any = None, g_times_l: bool = False, allow_empty_ndrange: bool = False,
) -> Point:  # fmt: skip
    """Record a launch, with the arguments that are set on its kernel."""
    sizes = (*global_work_size, *(() if local_work_size is None else local_work_size))
    if allow_empty_ndrange and not all(sizes):
        return marker(session, order)
    if notes_of(kernel).is_exposed:
        session.diagnostics.refuse(
            f"the raw handle of kernel {kernel.function_name} was taken, and a replay would lack "
            "any argument that native code sets through it. Set them all through PyOpenCL"
        )
    point = session.buffer.nd_range_kernel(
        kernel, global_work_size, local_work_size,
        global_offset=global_work_offset, g_times_l=g_times_l, **order,
    )  # fmt: skip
    for node in session.recorder.graph.nodes[-1:]:
        if isinstance(node.command, Launch) and node.command.clone:
            session.originals[node.command.clone] = kernel
    let_go_of_temporaries(kernel, session.temporaries)
    return point


@_translates
def copy_buffer(
    session: Session, order: Order, src: Any, dst: Any,
    byte_count: int = -1, src_offset: int = 0, dst_offset: int = 0,
) -> Point:  # fmt: skip
    size = copied_bytes(byte_count, src.size, dst.size)
    return session.buffer.copy_buffer(dst, src, size, src_offset, dst_offset, **order)


@_translates
def copy_buffer_rect(
    session: Session, order: Order, src: Any, dst: Any, src_origin: Any, dst_origin: Any,
    region: Any, src_pitches: Any = None, dst_pitches: Any = None,
) -> Point:  # fmt: skip
    places = (src_origin, dst_origin, region, src_pitches, dst_pitches)
    return session.buffer.copy_buffer_rect(dst, src, *places, **order)


@_translates
def svm_memfill(
    session: Session, order: Order, dst: Any, pattern: Any, byte_count: Any = None
) -> Point:
    """Record a fill of as many bytes of SVM as this version of PyOpenCL has filled."""
    if (
        byte_count is not None
        and dst.size
        and svm_fill_ignores_count(session.recorder.queues[0].device.side_queue)
    ):
        byte_count = None
    return session.buffer.svm_memfill(dst, pattern, byte_count, **order)


@_translates
def svm_memcpy(
    session: Session, order: Order, is_blocking: bool, dst: Any, src: Any, byte_count: Any = None
) -> Point:
    """Record a copy of SVM. Ordinary host memory on either side makes it a read or an upload."""
    if svm_allocation_behind(dst) is None:
        if dst.mem not in session.live:
            return _read(session, order)
        session.live.note_read(as_array(dst.mem))
    is_upload = svm_allocation_behind(src) is None
    if is_upload and src.mem in session.live:
        session.live.note_upload(as_array(src.mem))
    elif is_upload:
        session.live.note_snapshot(src.mem)
        data = snapshot(src.mem, "the array")
        src = optional.SVM(np.frombuffer(bytearray(data), np.uint8))
        session.uploads[src.svm_ptr] = hashlib.sha256(data).digest()
    return session.buffer.svm_memcpy(dst, src, byte_count, **order)


@_translates
def write_buffer(
    session: Session,
    order: Order,
    mem: Any,
    hostbuf: Any,
    dst_offset: int = 0,
    is_blocking: bool = True,
) -> Point:
    """Record an upload: from the array itself if that is live, or else of its present bytes."""
    if hostbuf in session.live:
        session.live.note_upload(array := as_array(hostbuf))
        return session.buffer.write_buffer(mem, array, dst_offset, **order)
    if not (data := snapshot(hostbuf, "the array")):
        return marker(session, order)
    session.live.note_snapshot(hostbuf)
    return session.buffer.copy_buffer(mem, _staged(session, data), None, 0, dst_offset, **order)


@_translates
def write_buffer_rect(
    session: Session, order: Order, mem: Any, hostbuf: Any, buffer_origin: Any, host_origin: Any,
    region: Any, buffer_pitches: Any = None, host_pitches: Any = None, is_blocking: bool = True,
) -> Point:  # fmt: skip
    """Record an upload of a rectangle, as a copy from a snapshot of its present bytes."""
    staged = _staged(
        session, _rows(session, hostbuf, Box.of(host_origin, region, host_pitches, "host"))
    )
    places = ((0,), buffer_origin, region, None, buffer_pitches)
    return session.buffer.copy_buffer_rect(mem, staged, *places, **order)


@_translates
def write_image(
    session: Session, order: Order, mem: Any, origin: Any, region: Any, hostbuf: Any,
    row_pitch: int = 0, slice_pitch: int = 0, is_blocking: bool = True,
) -> Point:  # fmt: skip
    """Record an upload to an image, as a copy from a snapshot of its present bytes."""
    width, rows, slices = padded(region, "region", 3, 1)
    if mem.type == cl.mem_object_type.IMAGE1D_ARRAY:
        row_pitch, slice_pitch = slice_pitch or row_pitch, 0
    box = Box.of(None, (width * mem.element_size, rows, slices), (row_pitch, slice_pitch), "host")
    staged = _staged(session, _rows(session, hostbuf, box))
    return session.buffer.copy_buffer_to_image(mem, staged, 0, origin, region, **order)


@_translates
def read_buffer(
    session: Session,
    order: Order,
    mem: Any,
    hostbuf: Any,
    src_offset: int = 0,
    is_blocking: bool = True,
) -> Point:
    """Record a read into a live array. Any other read is refused, or allowed and left out."""
    if hostbuf in session.live:
        session.live.note_read(array := as_array(hostbuf))
        return session.buffer.read_buffer(array, mem, src_offset, **order)
    return _read(session, order)


@_translates
def marker(session: Session, order: Order, /, **_: Any) -> Point:
    return session.join(order, waits_for_all=not order["wait_for"], holds_later=False)


@_translates
def barrier(session: Session, order: Order) -> Point:
    return session.join(order, waits_for_all=not order["wait_for"], holds_later=True)


def _read(session: Session, order: Order, /, **details: Any) -> Point:
    """Refuse a read that cannot be recorded, unless reads are allowed, and keep its ordering."""
    if details.get("hostbuf") in session.live:
        session.live.note_shared(as_array(details["hostbuf"]))
        session.diagnostics.refuse(
            "only a plain read of a buffer can fill a live array, "
            "not a read of an image or a rectangle"
        )
    elif not session.permissions.allow_reads:
        session.diagnostics.refuse(
            "this reads from the device, and a replay would repeat neither the read nor what the "
            "program does with it. Keep the value on the device, name the array in live=, or "
            "pass allow_reads=True if the captured work does not depend on it"
        )
    return marker(session, order)


def _map(session: Session, order: Order, /, flags: int, **_: Any) -> Point:
    if flags != cl.map_flags.READ:
        session.diagnostics.refuse(
            "this maps memory for writing, and a replay cannot repeat what the host writes there. "
            "Upload with enqueue_copy, from an array that is named in live= if it changes"
        )
        return None
    return _read(session, order)


TRANSLATIONS |= {
    **dict.fromkeys(["marker_with_wait_list", "migrate_mem_objects", "svm_migrate_mem"], marker),
    **dict.fromkeys(["barrier_with_wait_list", "wait_for_events"], barrier),
    **dict.fromkeys(["read_buffer_rect", "read_image", "svm_unmap"], _read),
    **dict.fromkeys(["map_buffer", "map_image", "svm_map"], _map),
}


def note_host_transfers(session: Session, graph: Graph) -> None:
    """Note the transfers of a buffer that the program has enqueued, whose arrays must be live."""
    for command in (node.command for node in graph.nodes if type(node.command) is Copy):
        for slot, note in zip(
            command.slots(), (session.live.note_read, session.live.note_upload), strict=False
        ):
            if type(slot.value) is HostMemory and slot.value.array in session.live:
                note(slot.value.array)
            elif type(slot.value) is HostMemory:
                session.diagnostics.refuse(
                    "this buffer transfers a host array, and a replay would not repeat what the "
                    "captured code does with that array. Name it in live= to have that checked"
                )


def _staged(session: Session, data: bytes) -> cl.Buffer:
    """Return a device buffer with a snapshot of host data, so that a replay needs no transfer."""
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    staged = cl.Buffer(session.buffer.context, flags, hostbuf=data)
    session.uploads[staged.int_ptr] = hashlib.sha256(data).digest()
    return staged


def _rows(session: Session, hostbuf: Any, box: Box) -> bytes:
    """Return the bytes of a box within host memory, with no gaps between its rows."""
    if hostbuf in session.live:
        session.live.note_shared(as_array(hostbuf))
        session.diagnostics.refuse(
            "only a plain write to a buffer can take a live array, "
            "not a write of an image or a rectangle"
        )
    session.live.note_snapshot(hostbuf)
    strides = (box.slice_pitch, box.row_pitch, 1)
    data = snapshot(hostbuf, "the array")
    return np.ndarray(box.region[::-1], np.uint8, data, box.start, strides).tobytes()
