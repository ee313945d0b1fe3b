"""What becomes of memory in a file: its names, its replacements and its kinds."""

import os
import tracemalloc

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest
from archive_support import contents_of, entries_of
from support import (
    Kernels,
    N,
    counter,
    download,
    holds,
    i32,
    is_nvidia,
    make_image,
    make_queue,
    make_svm,
    refused,
    run,
    svm_values,
    upload,
    zeros,
)

import cmdbuf
from cmdbuf import CommandBuffer
from cmdbuf.archive import contents, waiting
from cmdbuf.opencl import internals


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.cmdbuf"


def saved(cb, path, **memory):
    cb.finalize()
    cb.save(path, memory)
    return path


def test_named_memory_is_read_or_replaced(queue, foreign_queue, kernels, path):
    cb, data = counter(queue, kernels, 2)
    cb.enqueue()
    cb.save(path, {"x": data})
    loaded = cmdbuf.load(path, foreign_queue)
    run(loaded)
    holds(foreign_queue, loaded.memory["x"], 4)
    holds(queue, data, 2)
    mine = cla.to_device(foreign_queue, np.full(N + 1, 10, i32))
    with cmdbuf.load(str(path), foreign_queue, {"x": mine}) as loaded:
        assert loaded.memory == {"x": mine.base_data}
        run(loaded)
    assert mine.get().tolist() == [12] * N + [10]
    assert loaded.memory == cb.memory == {}


def test_bad_names_are_refused(queue, foreign_queue, kernels, path):
    cb, data = counter(queue, kernels)
    for code, text, memory in [
        (-38, "no command uses the memory named 'y'", {"y": zeros(queue)}),
        (-38, "'y': it must be memory", {"y": 3}),
        (-30, "part of its buffer", {"y": cla.Array(queue, N, i32, data=data)[1:]}),
        (-30, "map names", {1: data}),
        (-30, "map names", [data]),
    ]:
        with refused(code, text):
            cb.save(path, memory)
    assert not path.exists()
    cb.save(path, {"x": data})
    for code, text, memory in [
        (-30, r"'y': the file has none.*\['x'\]", {"y": data}),
        (-30, "past its end", {"x": zeros(queue, N - 1)}),
        (-30, "starts 4 bytes", {"x": cla.zeros(queue, 2 * N, i32)[1:]}),
        (-30, "is READ_ONLY", {"x": upload(queue, np.zeros(N, i32), cl.mem_flags.READ_ONLY)}),
        (-38, "saved as buffer", {"x": np.zeros(N, i32)}),
        (-34, "another context", {"x": zeros(foreign_queue)}),
    ]:
        with refused(code, text):
            cmdbuf.load(path, queue, memory)


def test_a_pools_padding_need_not_be_replaced(queue, kernels, path):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    x, cb = cla.zeros(queue, 1000, i32, allocator=pool), CommandBuffer(queue)
    assert x.base_data.size > x.nbytes
    cb.fill_buffer(x, i32(1))
    cb.nd_range_kernel(kernels.add, x.shape, None, x, i32(1))
    mine = cla.zeros(queue, 1000, i32)
    cmdbuf.load(saved(cb, path, x=x), queue).save(path)
    run(cmdbuf.load(path, queue, {"x": mine}))
    assert (mine.get() == 2).all()


def test_an_array_that_would_be_misread_is_refused(queue, path):
    x, cb = cla.zeros(queue, (4, 6), i32), CommandBuffer(queue)
    cb.fill_buffer(x, i32(1))
    saved(cb, path, x=x)
    for shape, dtype, order in ((4, 6), np.float32, "C"), ((6, 4), i32, "C"), ((4, 6), i32, "F"):
        with refused(-30, "would misread it"):
            cmdbuf.load(path, queue, {"x": cla.zeros(queue, shape, dtype, order)})
    run(cmdbuf.load(path, queue, {"x": (flat := cla.zeros(queue, 24, i32))}))
    assert flat.get().all()


def test_an_array_of_vectors_in_fortran_order_keeps_its_layout(queue, path):
    given = np.arange(24, dtype=np.float32).view("f4,f4,f4,f4").reshape((2, 3), order="F")
    cb = CommandBuffer(queue)
    cb.write_buffer(zeros(queue), given)
    found = cmdbuf.load(saved(cb, path, given=given), queue).memory["given"]
    assert (found.shape, found[1, 0].tobytes()) == ((2, 3), given[1, 0].tobytes())


def test_sub_buffers_follow_their_replaced_parent(queue, kernels, path):
    parent, cb = zeros(queue, 1024), CommandBuffer(queue)
    parts = [parent.get_sub_region(start, 2048) for start in (512, 1536)]
    for part in parts:
        cb.nd_range_kernel(kernels.add, (512,), None, part, i32(1))
    saved(cb, path, whole=parent, first=parts[0])
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    for mine in zeros(queue, 1024), cla.zeros(queue, 1024, i32, allocator=pool).base_data:
        run(cmdbuf.load(path, queue, {"whole": mine}))
        assert download(queue, mine)[:1024:128].tolist() == [0, 1, 1, 2, 2, 1, 1, 0]
    with refused(-59, "only a part has been replaced"):
        cmdbuf.load(path, queue, {"first": zeros(queue, 512)})


def test_only_the_used_parts_of_a_buffer_are_saved(queue, kernels, path):
    parent, cb = upload(queue, np.arange(2**18, dtype=i32)), CommandBuffer(queue)
    part = parent.get_sub_region(4096, 4 * N)
    cb.nd_range_kernel(kernels.add, (N,), None, part, i32(1))
    loaded = cmdbuf.load(saved(cb, path, part=part), queue)
    run(loaded)
    holds(queue, loaded.memory["part"], np.arange(N) + 1025)
    assert path.stat().st_size < 5000


def test_flags_that_shut_the_host_out_do_not_stop_a_save(queue, kernels, path):
    flags, out, cb = cl.mem_flags, zeros(queue), CommandBuffer(queue)
    hidden = upload(queue, np.arange(N, dtype=i32), flags.READ_ONLY | flags.HOST_NO_ACCESS)
    cb.nd_range_kernel(kernels.blend, (N,), None, out, hidden)
    loaded = cmdbuf.load(saved(cb, path, out=out, hidden=hidden), queue)
    run(loaded)
    holds(queue, loaded.memory["out"], np.arange(N))
    assert loaded.memory["hidden"].flags & flags.READ_ONLY


def test_a_named_array_keeps_its_type_and_shape(queue, path):
    given, result = np.arange(6.0).reshape(2, 3), np.zeros((3, 2))
    data, cb = zeros(queue), CommandBuffer(queue)
    cb.write_buffer(data, given)
    cb.read_buffer(result, data)
    loaded = cmdbuf.load(saved(cb, path, given=given, result=result), queue)
    loaded.memory["given"][0, 0] = 7
    run(loaded)
    assert loaded.memory["result"].tolist() == [[7, 1], [2, 3], [4, 5]]
    run(cmdbuf.load(path, queue, {"result": result, "given": -given}))
    assert result.tolist() == [[0, -1], [-2, -3], [-4, -5]]
    with refused(-30, "float64"):
        cmdbuf.load(path, queue, {"given": np.arange(6)})


def test_buffers_on_the_same_host_memory_still_overlap(queue, device, path):
    if not device.type & cl.device_type.CPU or device.platform.name == "rusticl":
        pytest.skip("the device keeps a copy of host memory")
    room = np.zeros(4096, np.uint8)
    memory = room[-room.ctypes.data % 128 :][:1024].view(i32)
    first, second = (
        cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory[at : at + N])
        for at in (0, 32)
    )
    out, cb = zeros(queue), CommandBuffer(queue)
    cb.fill_buffer(first, i32(3))
    cb.copy_buffer(out, second)
    loaded = cmdbuf.load(saved(cb, path, out=out), queue)
    run(loaded)
    holds(queue, loaded.memory["out"], [3] * 32 + [0] * 32)


@pytest.mark.parametrize("kind", ["1D", "1D_BUFFER", "1D_ARRAY", "2D", "2D_ARRAY", "3D"])
def test_each_type_of_image_travels(queue, images, kind, path, monkeypatch):
    monkeypatch.setattr(contents, "CHUNK_BYTES", 64)
    region = {"1D": (5, 1, 1), "1D_BUFFER": (5, 1, 1), "1D_ARRAY": (5, 7, 1), "2D": (5, 7, 1)}.get(
        kind, (5, 7, 2)
    )
    pixels = np.arange(np.prod(region), dtype=i32) * 0x01020304
    layout = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT8)
    descriptor, source = cl.ImageDescriptor(), upload(queue, pixels)
    descriptor.image_type, descriptor.shape = getattr(cl.mem_object_type, f"IMAGE{kind}"), region
    descriptor.array_size = region[1 if kind == "1D_ARRAY" else 2]
    descriptor.buffer = source if kind == "1D_BUFFER" else None
    try:
        image = cl.Image(queue.context, cl.mem_flags.READ_ONLY, layout, desc=descriptor)
    except cl.Error:
        pytest.skip(f"the device has no IMAGE{kind}")
    if kind != "1D_BUFFER":
        internals.write_image(queue, image, (0, 0, 0), region, pixels)
    out, cb = zeros(queue, len(pixels)), CommandBuffer(queue)
    if kind == "1D_BUFFER" and cb._recorder.queues[0].device.quirks.crashes_on_copies_of_views:
        with refused(-59, "PoCL 3 crashes"):
            cb.copy_image_to_buffer(out, image, (0, 0, 0), region)
        return
    # NVIDIA's driver copies only the first layer of such an array to a buffer.
    copied = (5, 1, 1) if kind == "1D_ARRAY" and is_nvidia(queue.device) else region
    expected = pixels * (np.arange(len(pixels)) < np.prod(copied))
    cb.copy_image_to_buffer(out, image, (0, 0, 0), copied)
    loaded = cmdbuf.load(saved(cb, path, out=out, image=image), queue)
    run(loaded)
    holds(queue, loaded.memory["out"], expected)
    internals.read_image(queue, loaded.memory["image"], (0, 0, 0), region, found := pixels * 0)
    np.testing.assert_array_equal(found, pixels)
    assert loaded.memory["image"].type == image.type
    with refused(-9, "was saved as"):
        cmdbuf.load(path, queue, {"image": make_image(queue, np.zeros((2, 2, 4)))})
    run(cmdbuf.load(path, queue, {"out": out, "image": image}))
    holds(queue, out, expected)


def test_a_kernel_reaches_all_of_its_svm_allocation(queue, context, svm, path):
    kernel = Kernels(context, "kernel void back(global int *p) { p[0] = p[-3] + p[20]; }").back
    whole = cl.svm_empty(context, cl.svm_mem_flags.READ_WRITE, N, i32, alignment=128)
    cl.enqueue_copy(queue, cl.SVM(whole), np.arange(N, dtype=i32))
    part, cb = cl.SVM(whole[8:10]), CommandBuffer(queue)
    cb.nd_range_kernel(kernel, (1,), None, part)
    loaded = cmdbuf.load(saved(cb, path, part=part, whole=cl.SVM(whole)), queue)
    run(loaded)
    assert svm_values(queue, loaded.memory["part"]).tolist() == [5 + 28, 9]
    mine = make_svm(queue, np.ones(N, i32))
    run(cmdbuf.load(path, queue, {"whole": mine}))
    assert svm_values(queue, mine)[7:10].tolist() == [1, 2, 1]


def test_an_array_in_svm_keeps_its_offset(queue, context, kernels, svm, path):
    x = cla.zeros(
        queue, N, i32, allocator=cl.tools.SVMAllocator(context, alignment=128, queue=queue)
    )
    cb = CommandBuffer(queue)
    cb.nd_range_kernel(kernels.add, (2,), None, x[5:], i32(1))
    loaded = cmdbuf.load(saved(cb, path, x=x), queue)
    run(loaded)
    assert np.flatnonzero(contents_of(queue, loaded.memory["x"])).tolist() == [5, 6]


@pytest.mark.parametrize("holder", ["memory", "scalar", "nothing"])
def test_an_address_in_svm_is_refused(queue, context, svm, path, holder):
    source = "kernel void follow(global ulong *p, ulong q) { p[1] = *(global ulong *)(p[0] | q); }"
    target = make_svm(queue, np.uint64([5, 6]))
    addresses = [(target.svm_ptr + 8) * (holder == each) for each in ("memory", "scalar")]
    cb, pointers = CommandBuffer(queue), make_svm(queue, np.uint64([addresses[0], 0]))
    launch = Kernels(context, source).follow, (1,), None, pointers, np.uint64(addresses[1])
    cb.nd_range_kernel(*launch, exec_info={cmdbuf.ExecInfo.SVM_PTRS: [target]})
    if holder == "nothing":
        assert cmdbuf.load(saved(cb, path), queue).find("follow")
        return
    with refused(-59, "named 'p' holds an address" if holder == "memory" else "follow.* holds an"):
        saved(cb, path, p=pointers)
    assert list(path.parent.iterdir()) == []


def test_a_save_waits_for_the_queue_and_for_arrays(queue, context, kernels, path):
    cb, data = counter(queue, kernels, 50)
    other, x = make_queue(context), cla.Array(queue, N, i32, data=data)
    cb.enqueue(other, repeat=20)
    cb.save(path, {"x": x})
    holds(queue, cmdbuf.load(path, queue).memory["x"], 1000)
    for _ in range(100):
        x.with_queue(other).__iadd__(1)
    cb.save(path, {"x": x})
    holds(queue, cmdbuf.load(path, queue).memory["x"], 1100)


def test_a_save_behind_a_user_event_is_refused_and_does_not_hang(
    queue, kernels, gate, path, monkeypatch
):
    monkeypatch.setattr(waiting, "_PATIENCE", 0.05)
    cb, data = counter(queue, kernels)
    cb.enqueue(wait_for=[gate])
    with refused(-59, "user event"):
        cb.save(path)
    gate.set_status(0)
    cb.save(path, {"x": data})
    holds(queue, cmdbuf.load(path, queue).memory["x"], 1)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("place", [(contents, "read"), (os, "fsync")])
def test_a_save_that_fails_leaves_the_old_file(queue, kernels, path, monkeypatch, place, failure):
    cb, _ = counter(queue, kernels)
    path.write_bytes(b"old")
    path.chmod(0o640)

    def fail(*_):
        raise failure

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(*place, fail)
        cb.save(path)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == {path: b"old"}
    cb.save(path)
    assert "manifest.json" in entries_of(path)
    assert os.name != "posix" or path.stat().st_mode & 0o777 == 0o640


def test_what_is_not_a_file_is_not_replaced(queue, kernels, tmp_path):
    cb, _ = counter(queue, kernels)
    with refused(-30, "not an ordinary file"):
        cb.save(tmp_path)
    with refused(-30, "path must name a file"):
        cb.save(None)
    with pytest.raises(FileNotFoundError):
        cmdbuf.load(tmp_path / "absent", queue)


def test_memory_moves_in_pieces(queue, path, monkeypatch):
    monkeypatch.setattr(contents, "CHUNK_BYTES", 2**16)
    values, cb = np.arange(2**21, dtype=i32), CommandBuffer(queue)
    cb.fill_buffer(data := upload(queue, values), i32(0), 0, 4)
    tracemalloc.start()
    try:
        loaded = cmdbuf.load(saved(cb, path, x=data), queue)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 4
    holds(queue, loaded.memory["x"], values)


def test_an_array_over_svm_is_saved_as_svm(queue, context, kernels, svm, path):
    array, cb = cl.csvm_empty(context, N, i32, alignment=128), CommandBuffer(queue)
    cb.svm_memfill(cl.SVM(array), i32(1))
    cb.nd_range_kernel(kernels.add, (N,), None, cl.SVM(array), i32(1))
    assert b'"array"' not in entries_of(saved(cb, path, x=array))["manifest.json"]
    run(cmdbuf.load(path, queue, {"x": array}))
    assert (svm_values(queue, cl.SVM(array)) == 2).all()


def test_an_address_that_no_kernel_can_follow_is_only_data(queue, context, svm, path):
    kernel = Kernels(context, "kernel void mark(global char *p) { p[8] = 1; }").mark
    stale, cb = make_svm(queue, np.zeros(2, np.uint64)), CommandBuffer(queue)
    cl.enqueue_copy(queue, stale, np.uint64([stale.svm_ptr, 0]))
    cb.nd_range_kernel(kernel, (1,), None, stale)
    run(loaded := cmdbuf.load(saved(cb, path, x=stale), queue))
    assert svm_values(queue, loaded.memory["x"])[2] == 1


def test_an_address_that_a_kernel_finds_behind_a_plain_pointer_is_refused(
    queue, context, svm, path
):
    source = "kernel void follow(global int *p) { p[2] = *(global int *)*(global ulong *)p; }"
    linked, cb = make_svm(queue, np.zeros(2, np.uint64)), CommandBuffer(queue)
    cl.enqueue_copy(queue, linked, np.uint64([linked.svm_ptr, 0]))
    cb.nd_range_kernel(Kernels(context, source).follow, (1,), None, linked)
    with refused(-59, "holds an address"):
        saved(cb, path)
