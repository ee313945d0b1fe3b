"""`python -m cmdbuf profile`. Counts are checked on a real run, and advice on given times."""

import re
import subprocess
import sys
import textwrap

import pytest
from support import python, script

from cmdbuf.cli.profile import Place, Region, report

PROGRAM = """
    import pyopencl.array as cla

    def step(x):
        return cla.max(x * x).get()

    @cmdbuf.jit
    def solve(x):
        for n in range(int(sys.argv[1])):  # outer
            for _ in range(10):  # inner
                x += 1
            step(x)

    solve(cla.zeros(queue, 8, np.float32))
    data, add = zeros(queue), kernels.add
    while download(queue, data)[0] < 40:  # top
        add(queue, (N,), None, data, i32(1))
    print(__name__, sys.argv[2])
    sys.exit(3)
"""


@pytest.mark.slow
@pytest.mark.platform
def test_it_counts_the_passes_and_launches_of_an_unmodified_program(tmp_path):
    (path := tmp_path / "program.py").write_text(script(PROGRAM))
    listing_all = "from cmdbuf.cli import profile; profile._LEAST_SHARE = 0"
    command = f"{listing_all}; from cmdbuf.__main__ import main; main()"
    arguments = [sys.executable, "-c", command, "profile", path, "20", "--flag"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()[:2]) == (3, ["__main__", "--flag"]), result
    lines = path.read_text().splitlines()

    def counts(mark):
        number = next(at for at, line in enumerate(lines, 1) if mark in line)
        row = re.search(rf"^program.py:{number} .*", result.stdout, re.MULTILINE)[0]
        return [float(each) for each in row.split()[-4:-1]]

    assert counts("# outer") == [20, 12, 1]
    assert counts("def step") == [20, 2, 1]
    assert counts("# inner") == [200, 1, 0]
    assert counts("# top") == pytest.approx([41, 1, 1], abs=1)


def solve():
    pass


def step():
    pass


def advice(builds=0, calls=1, **figures):
    figures = {"passes": 1000, "launches": 9000, "seconds": 2, "in_pyopencl": 1} | figures
    function, loop = Place(solve.__code__), Place(solve.__code__, 7)
    regions = [
        Region(function, **figures | {"passes": calls, "builds": builds}),
        Region(loop, {function}, **figures),
        Region(Place(step.__code__), {function, loop}, **figures),
    ]
    return " ".join(" ".join(report(regions, 2)).split())


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({}, r"py:7: put @cmdbuf.jit on solve\(\) at .*, which has this loop.$"),
        ({"builds": 1}, r"which has this loop.$"),
        (
            {"builds": 2, "calls": 2},
            r"in each call, so .*its own.* smaller gain, on step\(\)",
        ),
        ({"on_device": 1.9}, "kernels take 95% of the time, so there is little or nothing"),
        ({"on_device": 1.9, "array_launches": 9000}, "on solve.*can be fused"),
        ({"elsewhere": 9}, "90% of the host's work is outside PyOpenCL"),
        ({"lookups": 9000}, "look each kernel up once"),
        ({"transfers": 9000}, "which has this loop.$"),
        ({"transfers": 9000, "in_driver": 1}, "expect a small gain"),
        ({"launches": 2000, "in_driver": 1}, "for each pass, so expect a small gain, or none"),
        ({"rebuilds": 50}, "builds a kernel 50 times.*once. Then put"),
        ({"seconds": 0.1}, "too short"),
        ({"passes": 2}, "nothing to gain"),
    ],
)
def test_the_advice_follows_the_figures(figures, expected):
    assert re.search(expected, advice(**figures))


def test_a_function_that_a_comprehension_calls_gets_the_decorator():
    figures, outer = {"launches": 9000, "seconds": 2, "in_pyopencl": 1}, Place(solve.__code__)
    regions = [
        Region(outer, passes=10, **figures),
        Region(Place(step.__code__), {outer}, passes=1000, **figures),
    ]
    assert "put @cmdbuf.jit on step()" in " ".join(report(regions, 2))


AS_PYTHON_WOULD = {
    "late": """
        import atexit, pickle, threading, time
        class State: pass
        def save(): print(len(pickle.dumps(State())) > 0)
        atexit.register(save)
        threading.Thread(target=lambda: (time.sleep(0.2), save())).start()""",
    "exec": "import os, sys; os.execv(sys.executable, ['py', '-c', 'print(sum(range(10**7)))'])",
    "names": "import sys; print(sys.argv, __file__, __name__, __builtins__, sys.path[0])",
    "output": "import io, sys; print(1); sys.stdout = io.StringIO(); sys.stdout.close()",
}


@pytest.mark.slow
@pytest.mark.platform
@pytest.mark.parametrize("name", AS_PYTHON_WOULD)
def test_a_script_runs_as_python_would_run_it(tmp_path, name):
    (tmp_path / "program.py").write_text(textwrap.dedent(AS_PYTHON_WOULD[name]))
    arguments = "program.py", "--", "-x"
    expected = python(*arguments, cwd=tmp_path)
    found = python("-m", "cmdbuf", "profile", *arguments, cwd=tmp_path)
    assert expected and found.partition("\ncmdbuf: the program")[0] == expected
