"""Run CPython's own regression tests under jit, and print those whose outcome differs.

    python tests/jit/cpython_corpus.py test_list test_dict ...

Each test is called four times as it is, and then four times jitted, so that it is traced, traced
again where something has changed, and replayed. The last line is a summary in JSON.

Tracing is some hundred times slower than running, so a test that computes for long is left out.
"""

import importlib
import io
import json
import os
import sys
import tempfile
import time
import unittest
import warnings
from contextlib import redirect_stderr, redirect_stdout
from types import MethodType

import cmdbuf
from cmdbuf.jit.function import Jitted

CALLS = 4
MOST_SECONDS = 0.01  # of the processor, for one plain call


def cases_in(suite):
    for each in suite:
        yield from cases_in(each) if isinstance(each, unittest.TestSuite) else [each]


def outcomes(case, method):
    """Return what each call of the test's method ends in, the last problem, and the least time."""
    found, details, times = [], "", []
    for _ in range(CALLS):
        test, result = type(case)(case._testMethodName), unittest.TestResult()
        setattr(test, case._testMethodName, MethodType(method, test))
        start = time.process_time()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            unittest.TestSuite([test]).run(result)
        times.append(time.process_time() - start)
        problems = [text for _, text in result.errors + result.failures]
        found.append((len(result.errors), len(result.failures), len(result.skipped)))
        details = problems[-1] if problems else details
    return found, details, min(times)


def imported(name, depth=100):
    """Import it from deep in the stack.

    Some tests set the recursion limit just above that depth, which leaves no room for a decorator.
    """
    return imported(name, depth - 1) if depth else importlib.import_module(f"test.{name}")


def compare(module_name, summary):
    for case in cases_in(unittest.defaultTestLoader.loadTestsFromModule(imported(module_name))):
        method = getattr(type(case), case._testMethodName, None)
        if type(case).__module__ == "doctest" or not hasattr(method, "__code__"):
            continue
        wanted, _, seconds = outcomes(case, method)
        if seconds > MOST_SECONDS:
            summary["left out"] += 1
            continue
        got, details, _ = outcomes(case, jitted := cmdbuf.jit(method))
        summary["tests"] += 1
        summary["replayed"] += jitted.stats.replays > 0
        if got != wanted:
            summary["differ"].append(case.id())
            print(case.id(), details or "it passes", sep="\n", flush=True)


def main(module_names):
    warnings.simplefilter("ignore")
    Jitted._warn = lambda self: None  # or a test that turns warnings into errors would meet ours
    summary = {"tests": 0, "replayed": 0, "left out": 0, "differ": []}
    for module_name in module_names:
        compare(module_name, summary)
    print(json.dumps(summary))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # some tests write files
        main(sys.argv[1:])
