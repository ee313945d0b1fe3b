"""Time `save` and `load` against the number of commands, and on Linux their memory too."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyopencl as cl

import cmdbuf

SOURCE = "kernel void add(global int *a, int k) { a[get_global_id(0)] += k; }"
BUFFERS, BUFFER_BYTES = 2, 2**30


def timed(action, *arguments):
    start = time.perf_counter()
    return action(*arguments), time.perf_counter() - start


def recorded(queue, add, data, commands):
    """Half are launches, a quarter fills and a quarter copies. Each waits for the last."""
    cb, waits = cmdbuf.CommandBuffer(queue), []
    for at in range(commands // 4):
        waits = [cb.fill_buffer(data, np.int32(at), 0, 64, wait_for=waits)]
        for _ in range(2):
            waits = [cb.nd_range_kernel(add, (16,), None, data, np.int32(at), wait_for=waits)]
        waits = [cb.copy_buffer(data, data, 64, 0, 64, wait_for=waits)]
    cb.finalize()
    return cb


def commands(queue, path):
    add, data = cl.Program(queue.context, SOURCE).build().add, cl.Buffer(queue.context, 1, 128)
    print("commands   record    save    load  (us a command)  file (bytes a command)")
    for count in 10**5, 10**6, 10**5, 10**6:
        cb, recording = timed(recorded, queue, add, data, count)
        _, saving = timed(cb.save, path)
        cb.release()
        cb, loading = timed(cmdbuf.load, path, queue)
        cb.release()
        figures = (f"{each / count * 1e6:8.1f}" for each in (recording, saving, loading))
        print(f"{count:9,}", *figures, f"{path.stat().st_size / count:20.1f}", sep="", flush=True)


def megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


def memory(queue, path, action):
    """Print how far the process's peak rises. A CPU's buffers are in it, and are not counted."""
    cb, flags = cmdbuf.CommandBuffer(queue), cl.mem_flags.READ_WRITE
    for _ in range(BUFFERS if action == "save" else 0):
        cb.fill_buffer(cl.Buffer(queue.context, flags, BUFFER_BYTES), np.int32(7))
    cb.finalize()
    cb.enqueue().wait()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = megabytes("VmRSS")
    _, seconds = timed(cb.save, path) if action == "save" else timed(cmdbuf.load, path, queue)
    if action == "load" and queue.device.type & cl.device_type.CPU:
        before += BUFFERS * BUFFER_BYTES / 1e6
    print(f"{action} 2 GiB: {seconds:.1f} s, {megabytes('VmHWM') - before:.0f} MB more at the peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    child = parser.parse_args().child
    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    if child:
        return memory(queue, *child)
    print(queue.device.name, queue.device.platform.name, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "buffer")
        for action in "save", "load":  # each in a process with no freed memory to reuse
            subprocess.run(
                [sys.executable, __file__, "--child", os.fspath(path), action], check=True
            )
        return commands(queue, path)


if __name__ == "__main__":
    main()
