"""Run the Khronos conformance suite's command-buffer programs through the layer, and count.

    python tools/khronos.py path/to/test_cl_khr_command_buffer path/to/test_cl_khr_mutable_dispatch

Each test gets a process of its own, so that a crash or a hang costs only that test. The suite
chooses its device by CL_PLATFORM_INDEX and CL_DEVICE_INDEX.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def outcome(launcher, program, test):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        environment = os.environ | {"CL_CONFORMANCE_RESULTS_FILENAME": str(results)}
        try:
            process = subprocess.run(
                [*launcher, program, test], env=environment, capture_output=True, timeout=120
            )
        except subprocess.TimeoutExpired:
            return "hang"
        if process.returncode < 0 or not results.exists():
            return "crash"
        result = json.loads(results.read_text())["results"][test]
        return "fail" if process.returncode and result == "pass" else result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", nargs="+")
    parser.add_argument("--report-version", default="0.9.8")
    parser.add_argument("--optimize", action="store_true")
    options = parser.parse_args()
    launcher = [sys.executable, "-m", "cmdbuf", "run", "--report-version", options.report_version]
    launcher += ["--optimize"] * options.optimize + ["--"]
    tests = [
        (program, test)
        for program in options.programs
        for test in subprocess.check_output([program, "--list"], text=True).split()
    ]
    by_outcome = defaultdict(list)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = pool.map(lambda pair: outcome(launcher, *pair), tests)
        for (_, test), result in zip(tests, outcomes, strict=True):
            by_outcome[result].append(test)
    for result, names in sorted(by_outcome.items()):
        print(f"{len(names)} {result}" + ("" if result == "pass" else f": {' '.join(names)}"))
    if "pass" not in by_outcome:
        return (
            "No test passed. If all were skipped, the suite did not see the extension: check that "
            "its loader loads layers, and that --report-version is the version that it expects"
        )
    return not by_outcome.keys() <= {"pass", "skip"}


if __name__ == "__main__":
    sys.exit(main())
