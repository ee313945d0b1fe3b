"""Test whether a device works, since drivers list devices for which they cannot build a kernel."""

import subprocess
import sys

_SECONDS = 120
# A process of its own, since a broken driver may crash or hang.
_PROGRAM = """
import sys, numpy as np, pyopencl as cl
platform, device = map(int, sys.argv[1:])
source = "kernel void triple(global int *x) { x[get_global_id(0)] *= 3; }"
values = np.arange(8, dtype=np.int32)
try:
    context = cl.Context([cl.get_platforms()[platform].get_devices()[device]])
    queue = cl.CommandQueue(context)
    memory = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    cl.Program(context, source).build().triple(queue, (8,), None, memory)
    cl.enqueue_copy(queue, values, memory)
except cl.Error as error:
    sys.exit(str(error))
if values.tolist() != list(range(0, 24, 3)):
    sys.exit(f"a kernel that triples 0 to 7 gave {values}")
"""


def fault_of(platform: int, device: int) -> str | None:
    """Return why a small kernel does not build and run on the numbered device, or None."""
    command = [sys.executable, "-c", _PROGRAM, str(platform), str(device)]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"a small kernel did not end in {_SECONDS} seconds"
    if trial.returncode == 0:
        return None
    return trial.stderr.strip() or f"the driver ended the process with status {trial.returncode}"
