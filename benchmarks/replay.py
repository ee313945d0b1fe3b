"""Replay, recording and enqueue, against a C loop, PyOpenCL and the native alternatives."""

import ctypes

import numpy as np
import pyopencl as cl
from harness import (
    ITEMS,
    LAUNCHES,
    A,
    B,
    c_loop,
    cuda_axpb_chain,
    floats,
    program,
    queue,
    race,
    repeated,
)  # fmt: skip

import cmdbuf
from cmdbuf.opencl.driver import address_of

x, size = floats(ITEMS), (ITEMS,)
plain, declared, preset = (cl.Kernel(program, "axpb") for _ in range(3))
declared.set_scalar_arg_dtypes([None, np.float32, np.float32])
preset.set_args(x, A, B)


def record(count, optimize=None, **options):
    cb = cmdbuf.CommandBuffer(queue, **options)
    for _ in range(count):
        cb.nd_range_kernel(plain, size, None, x, A, B)
    if optimize is not None:
        cb.finalize(optimize)
    return cb


def native_command_buffer():
    versions = getattr(queue.device, "extensions_with_version", [])
    if not any(e.name == "cl_khr_command_buffer" and e.version >= 9 << 12 | 5 for e in versions):
        return {}
    pointer = ctypes.c_void_p
    find = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_char_p)(
        address_of("clGetExtensionFunctionAddressForPlatform")
    )

    def call(name, *arguments):
        address = find(queue.device.platform.int_ptr, name.encode())
        return ctypes.CFUNCTYPE(pointer, *[pointer] * len(arguments))(address)(*arguments)

    handle = call("clCreateCommandBufferKHR", 1, ctypes.byref(pointer(queue.int_ptr)), 0, 0)
    items = ctypes.byref(ctypes.c_size_t(ITEMS))
    for _ in range(LAUNCHES):
        call("clCommandNDRangeKernelKHR", handle, 0, 0, preset.int_ptr, 1, 0, items, 0, 0, 0, 0, 0)
    assert not call("clFinalizeCommandBufferKHR", handle)
    return {
        "the driver's command buffer": lambda: call(
            "clEnqueueCommandBufferKHR", 0, 0, handle, 0, 0, 0
        )
    }


with_numpy = repeated(LAUNCHES, lambda: plain(queue, size, None, x, A, B))
with_dtypes = repeated(LAUNCHES, lambda: declared(queue, size, None, x, 0.999, 0.5))
race(
    f"{LAUNCHES} dependent launches of {ITEMS} work-items, per launch",
    {
        "cmdbuf": record(LAUNCHES, False).enqueue,
        "C loop": c_loop([(preset, ITEMS, 0)] * LAUNCHES),
        "PyOpenCL, numpy scalars": with_numpy,
        "PyOpenCL, declared dtypes": with_dtypes,
        "PyOpenCL, preset arguments": repeated(
            LAUNCHES, lambda: cl.enqueue_nd_range_kernel(queue, preset, size, None)
        ),
        **native_command_buffer(),
        **cuda_axpb_chain(),
        "cmdbuf, optimize=True": record(LAUNCHES, True).enqueue,
    },
    LAUNCHES,
)
race(
    "Recording a kernel",
    {"launch with numpy scalars": with_numpy, "record": lambda: record(LAUNCHES)},
    LAUNCHES,
)
race(
    "A buffer of one command",
    {
        "launch with declared dtypes": with_dtypes,
        "enqueue": repeated(LAUNCHES, record(1, False).enqueue),
    },
    LAUNCHES,
)


def updates(count):
    cb = record(count, False, mutable=True)
    point = cb.find()[count // 2]
    return repeated(LAUNCHES, lambda: cb.update(point, args={1: A}))


race("An update", {"of 10 commands": updates(10), "of 100,000": updates(100_000)}, LAUNCHES)


def swapping(optimize):
    cb, pair = cmdbuf.CommandBuffer(queue, mutable=True), [floats(ITEMS), floats(ITEMS)]
    for number in range(LAUNCHES):
        cb.nd_range_kernel(plain, size, None, pair[number % 2], A, B)
    cb.finalize(optimize)
    swapped = pair[::-1]

    def swap_and_enqueue():
        cb.rebind(pair, swapped)
        cb.enqueue().wait()

    entrants = {"enqueue": lambda: cb.enqueue().wait(), "swap and enqueue": swap_and_enqueue}
    title = f"Swapping two buffers under {LAUNCHES} launches, optimize={optimize}"
    race(title, {name: repeated(10, work) for name, work in entrants.items()}, 10)
    assert not optimize or cb.optimization_report().launches == 1


swapping(False)
swapping(True)
