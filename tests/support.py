"""Kernels and small helpers that the tests share."""

import subprocess
import sys
import tempfile
import textwrap
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import cmdbuf

ROOT = Path(__file__).parent.parent
N = PAD = 64
i32 = np.int32

SOURCE = """
kernel void add(global int *a, int k) { a[get_global_id(0)] += k; }
/* The result depends on the order of calls. */
kernel void stir(global uint *a, uint k) { size_t i = get_global_id(0); a[i] = a[i] * 3 + k; }
kernel void blend(global uint *a, global const uint *b) {
    size_t i = get_global_id(0);
    a[i] = a[i] * 5 + b[i];
}
kernel void shape(global int *out) {
    if (get_global_id(0) == get_global_offset(0)) {
        out[0] = get_global_size(0); out[1] = get_local_size(0); out[2] = get_global_offset(0);
    }
}
kernel void is_null(global int *out, global int *maybe) { out[0] = maybe ? 1 : 2; }
kernel void reverse(global int *a, local int *tile) {
    tile[get_local_id(0)] = a[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    a[get_global_id(0)] = tile[get_local_size(0) - 1 - get_local_id(0)];
}
kernel void wide(global long *out, long value) { out[0] = value; }
__attribute__((reqd_work_group_size(4, 1, 1)))
kernel void fours(global int *out) { out[get_global_id(0)] = get_local_size(0); }
"""


class Kernels:
    """Each attribute is a new kernel object, so no test sees another's arguments."""

    def __init__(self, context, source=SOURCE, options=()):
        # rusticl loses the build options of a program that comes from PyOpenCL's cache.
        quietly = warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)
        with tempfile.TemporaryDirectory() as empty, quietly:
            cache = empty if context.devices[0].platform.name == "rusticl" else None
            self.program = cl.Program(context, source).build(list(options), cache_dir=cache)

    def __getattr__(self, name):
        return cl.Kernel(self.program, name)


def make_queue(context, in_order=True, profiling=False):
    names = cl.command_queue_properties
    properties = names.PROFILING_ENABLE if profiling else 0
    if not in_order:
        if not context.devices[0].queue_properties & names.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            pytest.skip("the device has no out-of-order queues")
        properties |= names.OUT_OF_ORDER_EXEC_MODE_ENABLE
    return cl.CommandQueue(context, properties=properties)


def upload(queue, values, flags=cl.mem_flags.READ_WRITE):
    values = np.ascontiguousarray(values)
    return cl.Buffer(queue.context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)


def zeros(queue, count=N):
    return upload(queue, np.zeros(count, i32))


def download(queue, buffer, dtype=i32):
    values = np.empty(buffer.size // np.dtype(dtype).itemsize, dtype)
    cl.enqueue_copy(queue, values, buffer)
    return values


def holds(queue, buffer, expected, dtype=i32):
    np.testing.assert_array_equal(download(queue, buffer, dtype), expected)


def make_image(queue, pixels, flags=cl.mem_flags.READ_WRITE):
    """An RGBA image of uint32, from an array of shape (rows, columns, 4)."""
    layout = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT32)
    pixels = np.ascontiguousarray(pixels, np.uint32)
    flags |= cl.mem_flags.COPY_HOST_PTR
    return cl.create_image(queue.context, flags, layout, pixels.shape[-2::-1], hostbuf=pixels)


def pixels_of(queue, image):
    pixels = np.empty((*image.shape[::-1], 4), np.uint32)
    cl.enqueue_copy(queue, pixels, image, origin=(0,) * len(image.shape), region=image.shape)
    return pixels


def make_svm(queue, values):
    pointer = cl.SVMAllocation(queue.context, values.nbytes, 0, cl.svm_mem_flags.READ_WRITE)
    cl.enqueue_copy(queue, pointer, values)
    return pointer


def svm_values(queue, pointer):
    values = np.empty(pointer.size // 4, i32)
    cl.enqueue_copy(queue, values, pointer)
    return values


def run(cb, **options):
    if cb.state is cmdbuf.State.RECORDING:
        cb.finalize()
    cb.enqueue(**options).wait()


def both_ways(queue, initial, record, repeat=1):
    """Returns the optimizer's report, having checked that it changed no bit.

    The first run of a merged buffer is its check, which sees only zeros. The second counts.
    """
    results = []
    for optimize in False, True:
        buffers = [upload(queue, np.zeros_like(each)) for each in initial]
        cb = cmdbuf.CommandBuffer(queue)
        record(cb, *buffers)
        cb.finalize(optimize)
        cb.enqueue(repeat=repeat).wait()
        for buffer, values in zip(buffers, initial, strict=True):
            cl.enqueue_copy(queue, buffer, np.ascontiguousarray(values))
        cb.enqueue(repeat=repeat).wait()
        results.append([download(queue, each, np.uint32) for each in buffers])
    for plain, optimized in zip(*results, strict=True):
        np.testing.assert_array_equal(optimized, plain, str(cb.optimization_report()))
    return cb.optimization_report()


def noise(count, seed=0, buffers=3):
    return list(np.random.default_rng(seed).random((buffers, count + PAD), np.float32))


def is_nvidia(device):
    return device.platform.name == "NVIDIA CUDA"


def is_rusticl(queue):
    return queue.device.platform.name == "rusticl"


def finish(queue):
    """rusticl's clFinish returns at once if the queue has been flushed, as any wait does."""
    if is_rusticl(queue):
        cl.enqueue_marker(queue)
    queue.finish()


def large(device, *, barely=False):
    """More items than one work-group takes as a phase. conftest.py lowers that on Oclgrind."""
    if device.platform.name == "Oclgrind":
        return 1280 if barely else 9216
    return 24576


def counter(queue, kernels, launches=1, **options):
    """A finalized buffer that adds one to each element `launches` times, and its memory."""
    data, add = zeros(queue), kernels.add
    cb = cmdbuf.CommandBuffer(queue, **options)
    wait_for = None
    for _ in range(launches):
        wait_for = [cb.nd_range_kernel(add, (N,), None, data, i32(1), wait_for=wait_for)]
    cb.finalize()
    return cb, data


@contextmanager
def refused(code, match=None, kind=cmdbuf.Error):
    with pytest.raises(kind, match=match) as caught:
        yield caught
    assert caught.value.code == code, caught.value


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def require_concurrency(queue):
    """Skip unless plain PyOpenCL lets a command on this queue overtake a gated one."""
    if queue.device.platform.name == "Oclgrind":
        pytest.skip("the device runs out-of-order queues in order")
    gate, first, second = cl.UserEvent(queue.context), zeros(queue), zeros(queue)
    held = cl.enqueue_fill_buffer(queue, first, i32(1), 0, 4, wait_for=[gate])
    free = cl.enqueue_fill_buffer(queue, second, i32(1), 0, 4)
    queue.flush()
    deadline = time.monotonic() + 2
    while (status := free.command_execution_status) and time.monotonic() < deadline:
        time.sleep(0.001)
    gate.set_status(0)
    held.wait()
    if status:
        pytest.skip("the device runs out-of-order queues in order")


PRELUDE = """
import sys; sys.path.insert(0, {tests!r})
import numpy as np, pyopencl as cl, cmdbuf
from support import *
context = cl.create_some_context(interactive=False)
queue, kernels = cl.CommandQueue(context), Kernels(context)
"""


def script(body):
    return PRELUDE.format(tests=str(ROOT / "tests")) + textwrap.dedent(body)


def python(*arguments, **options):
    """The output of a Python process, which must end cleanly."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Exception ignored" not in result.stderr, result.stderr
    return result.stdout
