"""libclang is trusted only once it has read a known kernel, and leaves the process as it was."""

import os
import sys

import pytest
from support import python, script

from cmdbuf.kernels import Unproved, compiler
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.kernels.source import Kernel

pytestmark = [pytest.mark.slow, pytest.mark.platform]

_RESPELT = """
from clang.cindex import Cursor
spelling = Cursor.spelling.fget
Cursor.spelling = property(lambda it: {{"=": {!r}}}.get(spelling(it), spelling(it)))
"""
# What is done to `clang`, and what cmdbuf then says.
BROKEN = {
    "absent": ("sys.modules['clang'] = None", "is not installed"),
    "empty": ("os.mkdir('clang'); open('clang/__init__.py', 'w').close()", "force-reinstall"),
    "with no name for =": (_RESPELT.format(""), "force-reinstall"),
    "with another name for =": (_RESPELT.format(","), "misreads a known kernel"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_without_a_good_compiler_the_default_runs_unmerged(name, tmp_path):
    breaking, reason = BROKEN[name]
    body = f"""
    import os
    from cmdbuf.jit.runtime import segment
    from cmdbuf.opencl import background
    segment._COMMANDS_BETWEEN_LOOKS = 0
    segment.COMMANDS_WORTH_A_MERGE, data, stir = 20, zeros(queue), kernels.stir

    @cmdbuf.jit
    def step():
        for k in 1, 2:
            stir(queue, (N,), None, data, np.uint32(k))

    for _ in range(5):
        step()
    assert step.stats.replays and "clang" not in sys.modules
    assert "Not merged" not in step.explain(verbose=True)
    exec({breaking!r})
    for _ in range(14):
        step()
        background.wait_for_all()
    holds(queue, data, 5 * (9**19 - 1) // 8 % 2**32, np.uint32)
    said = step.explain(verbose=True)
    assert {reason!r} in said and "merged to" not in said, said

    cb = cmdbuf.CommandBuffer([queue, make_queue(context)])
    for on in cb.queues:
        cb.nd_range_kernel(stir, (N,), None, data, i32(1), queue=on)
    assert len(cb.find_races()) == 1
    for ask in (lambda: cmdbuf.jit(optimize=True)), (lambda: cb.finalize(optimize=True)):
        with refused(-59, {reason!r}):
            ask()
    """
    python("-c", script(body), cwd=tmp_path)


@pytest.mark.parametrize("code", ["*a = *a ?: 1;", "*a = __real__ *a;", "_BitInt(7) b = *a;"])
def test_what_the_reader_does_not_know_is_unproved(code):
    with pytest.raises(Unproved, match=r"cannot analyse|uses the type"):
        compiler.isolated(
            lambda: Kernel("k", f"kernel void k(global int *a) {{ {code} }}", BuildOptions())
        )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads glibc's struct sigaction")
def test_merging_leaves_the_signal_handlers_and_the_environment_alone():
    body = """
    import ctypes, itertools, os, pyopencl.array as cla
    libc = ctypes.CDLL(None)

    def process_state():
        state, raw = {"os.environ": dict(os.environ)}, ctypes.create_string_buffer(256)
        for number in range(1, 65):
            libc.sigaction(number, None, raw)
            state[number] = raw[:16], raw[136:140]  # the handler and the mask; the flags
        libc.sigaltstack(None, raw)
        entries = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
        return state | {"stack": raw[:24], "environ": list(itertools.takewhile(bool, entries))}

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
