"""A C program under the layer: replay against a plain loop, and the cost to ordinary calls."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import SOURCE, queue

loader = next(path for path in Path("/proc/self/maps").read_text().split() if "libOpenCL" in path)
# Where the embedded driver is, if that is the one in use.
os.environ["LD_LIBRARY_PATH"] = f"{Path(loader).parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
with tempfile.TemporaryDirectory() as folder:
    program = Path(folder, "layer")
    subprocess.run(
        ["cc", "-O2", Path(__file__).with_suffix(".c"), "-o", program, "-ldl"], check=True
    )
    arguments = [program, loader, queue.device.platform.version, SOURCE]
    output = subprocess.check_output([sys.executable, "-m", "cmdbuf", "run", "--", *arguments])
loop, replay, bare, layered, launch, submit, launch_with_event, submit_with_event = np.loadtxt(
    output.splitlines()
).T
for title, ours, theirs in (
    ("replay, against a plain loop", replay, loop),
    ("three clSetKernelArg and an enqueue, against calling the driver directly", layered, bare),
    ("submitting one launch, against enqueuing it", submit, launch),
    ("the same, with an event", submit_with_event, launch_with_event),
):
    times = f"{np.median(ours):.2f} and {np.median(theirs):.2f} us"
    print(f"  {title}: {times}, {np.median(ours / theirs):.2f}x")
