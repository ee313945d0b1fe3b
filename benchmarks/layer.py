"""A C program under the layer: replay against a plain loop, and the cost to ordinary calls."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import SOURCE, queue

DAWDLE = """kernel void dawdle(global float *x) {
    float y = x[0];
    for (int i = 0; i < 4000000; i++) y = 0.5f * y + 1;
    x[0] = y;
}"""
WAYS = (
    *("alone", "with an event", "with a wait list", "with a profile", "out of order"),
    *("on two queues in turn", "after an update", "behind a user event"),
)

loader = next(path for path in Path("/proc/self/maps").read_text().split() if "libOpenCL" in path)
# Where the embedded driver is, if that is the one in use.
os.environ["LD_LIBRARY_PATH"] = f"{Path(loader).parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
with tempfile.TemporaryDirectory() as folder:
    program = Path(folder, "layer")
    subprocess.run(
        ["cc", "-O2", Path(__file__).with_suffix(".c"), "-o", program, "-ldl"], check=True
    )
    arguments = [program, loader, queue.device.platform.version, SOURCE + DAWDLE]
    output = subprocess.check_output([sys.executable, "-m", "cmdbuf", "run", "--", *arguments])
loop, replay, bare, layered, *singles = np.loadtxt(output.splitlines()).T
for title, ours, theirs in (
    ("replay, against a plain loop", replay, loop),
    ("three clSetKernelArg and an enqueue, against calling the driver directly", layered, bare),
):
    times = f"{np.median(ours):.2f} and {np.median(theirs):.2f} us"
    print(f"  {title}: {times}, {np.median(ours / theirs):.2f}x")
print("  us that a submission of one launch takes over that launch:")
for way, launch, submission in zip(WAYS, singles[::2], singles[1::2], strict=True):
    print(f"    {way}: {np.median(submission - launch):.1f}")
