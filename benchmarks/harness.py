"""Interleaved timing, and the baselines that several benchmarks share."""

import ctypes
import importlib.util
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyopencl as cl

from cmdbuf.opencl.driver import address_of

LAUNCHES, ITEMS = 1000, 256
AXPB = "kernel void axpb(global float *x, float a, float b) {{ {0} x[i] = a * x[i] + b; }}"
SOURCE = AXPB.format("size_t i = get_global_id(0);")
A, B = np.float32(0.999), np.float32(0.5)

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
program = cl.Program(context, SOURCE).build()
print(f"{queue.device.name}, {queue.device.platform.version.split(',')[0]}")


def floats(count):
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(context, flags, hostbuf=np.ones(count, np.float32))


def race(title, entrants, per, rounds=41):
    """Print each entrant's median time over `per`, and how many times faster the first one is.

    `per` may be a dict. Entrants take turns in shuffled order, and each turn is timed to
    completion. "Times faster" is the median of that ratio in each round.
    """
    times = {name: [] for name in entrants}
    per = per if type(per) is dict else dict.fromkeys(entrants, per)
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for name, work in shuffler.sample(list(entrants.items()), len(entrants)):
            start = time.perf_counter()
            work()
            queue.finish()
            times[name].append((time.perf_counter() - start) * 1e6 / per[name])
    print(f"\n{title}: the time, and how many times faster the first is")
    first, medians = next(iter(times.values()))[1:], {}
    for name, (_warm_up, *samples) in times.items():
        ratio = statistics.median(map(float.__truediv__, samples, first))
        medians[name] = statistics.median(samples)
        print(f"  {name:44}{medians[name]:10.3f} us{ratio:9.2f}x", flush=True)
    return medians


def repeated(count, work):
    def loop():
        for _ in range(count):
            work()

    return loop


def stepping(count, step, start, results):
    """Takes an array through so many steps. The bytes that it ends with are added to `results`."""

    def solve():
        state = start
        for _ in range(count):
            state = step(state)
        start.queue.finish()
        return state

    results.add(b"".join(solve().get().tobytes() for _ in range(5)))  # a merge is checked early
    return solve


def c_loop(launches):
    """A plain C loop of clEnqueueNDRangeKernel over (kernel, global size, local size) triples."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("floor.c"), Path(folder, "floor.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        loop = ctypes.CDLL(str(library)).launch_all
    loop.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_size_t]
    table = np.array([(kernel.int_ptr, size, local) for kernel, size, local in launches], np.uintp)
    given = address_of("clEnqueueNDRangeKernel"), queue.int_ptr, table.ctypes.data, len(table)

    def run(_kept=(launches, table)):
        assert loop(*given) == 0

    return run


def cuda_graph(source, launches):
    """{"CUDA graph": replay} for `launches(cupy)`: (name, grid, block, arguments). Or else {}."""
    if "NVIDIA" not in queue.device.platform.name or not importlib.util.find_spec("cupy"):
        return {}
    import cupy

    module, stream = cupy.RawModule(code=source), cupy.cuda.Stream(non_blocking=True)
    launches = launches(cupy)
    kernels = {name: module.get_function(name) for name, *_ in launches}
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        for name, *launch in launches:
            kernels[name](*launch)
        graph = stream.end_capture()

    def replay(_kept=(module, launches)):
        graph.launch(stream)
        stream.synchronize()

    return {"CUDA graph": replay}


def cuda_axpb_chain():
    source = AXPB.format("int i = threadIdx.x;").replace("global ", "")
    return cuda_graph(
        source.replace("kernel", 'extern "C" __global__'),
        lambda cupy: [("axpb", (1,), (ITEMS,), (cupy.ones(ITEMS, "f"), A, B))] * LAUNCHES,
    )
