"""Steps of published packages, jitted and captured. It prints rows for docs/benchmarks.md.

The steps are in tests/published.py. Name some to run only those.
"""

import re
import sys
import warnings
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import cmdbuf

try:
    cmdbuf.track_native_calls()
except cmdbuf.Error as error:
    print(f"C libraries will not be captured: {error}")

from harness import queue, race, repeated

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import published

STEPS = 50


def row(make):
    """Every entrant has made as many steps when their results are compared."""
    (plain, read_plain), (step, read_jitted) = make(queue), make(queue)
    jitted = cmdbuf.jit(step, optimize=True, strict=True)
    entrants = {"eager": repeated(STEPS, plain), "jit": repeated(STEPS, jitted)}
    readers, cb = {"eager": read_plain, "jit": read_jitted}, None
    with suppress(cmdbuf.CaptureError):
        step, read = make(queue)
        own_queue = getattr(step, "queue", queue)
        cb = cmdbuf.capture_step(step, own_queue, optimize=True, assume_repeats=True)
        entrants["capture"], readers["capture"] = partial(cb.enqueue, repeat=STEPS), read
        for _ in range(3):
            plain(), jitted()
    for work in [*entrants.values()] * 4:  # a merge is checked and timed in its first runs
        work()
    assert len({read().tobytes() for read in readers.values()}) == 1
    # A read waits for a package that has its own queue.
    timed = {name: lambda name=name: (entrants[name](), readers[name]()) for name in entrants}
    with redirect_stdout(sys.stderr):
        times = race(make.__name__, timed, STEPS, rounds=7)
    latest = jitted.explain(verbose=True).split("\n\nTrace ")[-1].split("\n\n")[0]
    segments = re.findall(r"Launches (\d+) command\(s\)(?:, merged to (\d+))?", latest)
    recorded = sum(int(count) for count, _ in segments)
    left = sum(int(merged or count) for count, merged in segments)
    yield f"{times['eager']:,.0f}"
    yield f"{times['eager'] / times['jit']:.1f}x"
    yield f"{left} of {recorded}" if recorded else "none"
    yield str(latest.count("Calls Python"))
    yield f"{times['eager'] / times['capture']:.1f}x" if cb else "refused"
    yield f"{cb.optimization_report().launches} of {cb.capacity.used_commands}" if cb else ""


warnings.simplefilter("ignore", UserWarning)
print("| Package | Step | Eager, us | `jit` | Launches left | Calls | Capture | Launches left |")
print("|---" * 8 + "|")
for make, package in published.STEPS.items():
    if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
        try:
            cells = f"{package} {metadata.version(package)}", make.__doc__, *row(make)
        except metadata.PackageNotFoundError:
            continue
        print(f"| {' | '.join(cells)} |", flush=True)
