"""libclang is trusted only once it has read a known kernel, and leaves the process as it was."""

import os
import sys

import pytest
from support import python, script


@pytest.mark.skipif(sys.platform != "linux", reason="it reads glibc's struct sigaction")
def test_merging_leaves_the_signal_handlers_and_the_environment_alone():
    body = """
    import ctypes, itertools, os, pyopencl.array as cla
    libc = ctypes.CDLL(None)

    def process_state():
        state, room = {"os.environ": dict(os.environ)}, ctypes.create_string_buffer(256)
        for number in range(1, 65):
            libc.sigaction(number, None, room)
            state[number] = room[:16], room[136:140]  # the handler and the mask; the flags
        libc.sigaltstack(None, room)
        entries = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
        return state | {"stack": room[:24], "environ": list(itertools.takewhile(bool, entries))}

    x, y = cla.to_device(queue, i32([6, 7, 8])), cla.to_device(queue, i32([3, 0, 2]))
    divide = Kernels(context, "kernel void k(global int *x, global int *y) {"
                              "x[get_global_id(0)] /= y[get_global_id(0)]; }")
    kernels.add(queue, (3,), None, x.data, i32(0)).wait()  # a driver may install its own now
    before = process_state()
    assert "clang" not in sys.modules

    def record(cb, data):
        for _ in range(2):
            cb.nd_range_kernel(kernels.add, (N,), None, data, i32(1))

    assert both_ways(queue, [np.zeros(N, i32)], record).launches == 1
    assert [key for key, value in process_state().items() if value != before[key]] == []
    divide.k(queue, (3,), None, x.data, y.data)
    assert x.get()[::2].tolist() == [2, 4]
    """
    environment = {name: value for name, value in os.environ.items() if "LIBCLANG" not in name}
    python("-c", script(body), env=environment)
