"""Run CPython's own regression tests under jit, and print those whose outcome differs.

    python tests/cpython_corpus.py test_list test_dict ...

Each test is called four times as it is, and then four times jitted, so that it is traced, traced
again where something has changed, and replayed. The last line is a summary in JSON.
"""

import importlib
import io
import json
import os
import sys
import tempfile
import unittest
import warnings
from contextlib import redirect_stderr, redirect_stdout
from types import MethodType

import cmdbuf
from cmdbuf.frontends.jit.function import Jitted

CALLS = 4


def cases_in(suite):
    for each in suite:
        yield from cases_in(each) if isinstance(each, unittest.TestSuite) else [each]


def outcomes(case, method):
    """Return what each call of the test's method ends in, with the last problem's traceback."""
    found, details = [], ""
    for _ in range(CALLS):
        test, result = type(case)(case._testMethodName), unittest.TestResult()
        setattr(test, case._testMethodName, MethodType(method, test))
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            unittest.TestSuite([test]).run(result)
        problems = [text for _, text in result.errors + result.failures]
        found.append((len(result.errors), len(result.failures), len(result.skipped)))
        details = problems[-1] if problems else details
    return found, details


def compare(module_name):
    """Yield each test's name, whether any call replayed, and how it differs, if it does."""
    module = importlib.import_module(f"test.{module_name}")
    for case in cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)):
        method = getattr(type(case), case._testMethodName, None)
        if type(case).__module__ == "doctest" or not hasattr(method, "__code__"):
            continue
        wanted, _ = outcomes(case, method)
        got, details = outcomes(case, jitted := cmdbuf.jit(method))
        yield case.id(), jitted.stats.replays > 0, "" if got == wanted else details or "it passes"


def main(module_names):
    warnings.simplefilter("ignore")
    Jitted._warn = lambda self: None  # or a test that turns warnings into errors would meet ours
    summary = {"tests": 0, "replayed": 0, "differ": []}
    for module_name in module_names:
        for name, has_replayed, difference in compare(module_name):
            summary["tests"] += 1
            summary["replayed"] += has_replayed
            if difference:
                summary["differ"].append(name)
                print(name, difference, sep="\n", flush=True)
    print(json.dumps(summary))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # some tests write files
        main(sys.argv[1:])
