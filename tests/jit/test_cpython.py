"""CPython's own regression tests end the same way under jit. See cpython_corpus.py."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import python

pytestmark = [pytest.mark.slow, pytest.mark.platform]

MODULES = """augassign binop bool builtin call class compare complex contains contextlib copy
    dataclasses decorators defaultdict deque descr dict dictcomps dictviews dynamic enum enumerate
    exception_group exception_variations exceptions except_star float format fstring funcattrs
    functools generators genexps global grammar index isinstance iter iterlen itertools
    keywordonlyarg list listcomps long math named_expressions opcodes operator patma
    positional_only_arg pow property raise range richcmp scope set setcomps slice sort subclassinit
    super tuple typechecks types unary unpack weakref with yield_from"""
SAMPLE = "augassign", "contextlib", "dictviews", "dynamic", "funcattrs", "raise", "scope", "with"


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", MODULES.split() if metafunc.config.getoption("--long") else SAMPLE)


def test_no_outcome_differs(name):
    if not (find_spec("test") and find_spec(f"test.test_{name}")):
        pytest.skip("this Python has been installed without its tests")
    output = python(Path(__file__).with_name("cpython_corpus.py"), f"test_{name}")
    summary = json.loads(output.splitlines()[-1])
    assert summary["tests"] and not summary["differ"], output
