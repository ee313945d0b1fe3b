"""The examples and the code in the manual run, and the manual names what exists."""

import inspect
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, python

import cmdbuf

pytestmark = pytest.mark.slow

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("spec-notes/*.md")),
]


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_in(page)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_code_of_a_page_runs(page, tmp_path):
    set_up = code_in(ROOT / "docs/README.md") if page.parent.name == "docs" else ""
    (tmp_path / "page.py").write_text(f"{set_up}\n{code_in(page)}\nprint('the end')")
    assert "the end" in python("page.py", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_cited_tests_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        assert anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ]
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    assert [
        name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in sources
    ] == []


def test_internals_shows_the_ir_of_its_example(tmp_path):
    show = "from cmdbuf.jit.function import cache_of; print(cache_of(step).root.next[0].block)"
    example = code_in(ROOT / "docs/README.md") + code_in(ROOT / "docs/internals.md")
    (tmp_path / "page.py").write_text(example + show)
    shown = re.search(r"block\(args.*?(?=```)", (ROOT / "docs/internals.md").read_text(), re.DOTALL)
    texts = shown[0], python("page.py", cwd=tmp_path)
    wanted, found = ({*re.sub(r"\bv\d+", "v", each).splitlines()} for each in texts)
    assert wanted - found == {"  ..."}


def test_the_reference_has_every_public_name():
    names = set(cmdbuf.__all__)
    for kind in filter(inspect.isclass, map(vars(cmdbuf).get, cmdbuf.__all__)):
        own = [base for base in kind.__mro__ if base.__module__.startswith("cmdbuf")]
        names |= {name for base in own for name in vars(base) if not name.startswith("_")}
    assert names - set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text())) == set()


def test_help_has_something_for_every_public_name():
    things = {name: getattr(cmdbuf, name) for name in cmdbuf.__all__}
    for kind in filter(inspect.isclass, list(things.values())):
        for base in (each for each in kind.__mro__ if each.__module__.startswith("cmdbuf")):
            members = {f"{base.__name__}.{k}": v for k, v in vars(base).items() if k[0] != "_"}
            things |= {k: v for k, v in members.items() if callable(v) or type(v) is property}
    assert [name for name, thing in things.items() if not thing.__doc__] == []


@pytest.mark.parametrize("name", ["heat", "network", "two_devices"])
def test_an_example_agrees_with_numpy(name, device, monkeypatch):
    if device.platform.name == "rusticl":  # it loses the options of a cached program
        monkeypatch.setenv("PYOPENCL_NO_CACHE", "1")
    if name == "heat" and device.platform.name == "Oclgrind":
        pytest.skip("the device is a simulator, too slow for 20,000 steps")
    output = python(ROOT / f"examples/{name}.py")
    assert "numpy" in output
    assert name != "heat" or "steps in batches" in output


def test_the_halo_exchange_on_two_ranks():
    if shutil.which("mpiexec") is None:
        pytest.skip("the machine has no MPI")
    allowances = [
        "OMPI_ALLOW_RUN_AS_ROOT",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM",
        "OMPI_MCA_rmaps_base_oversubscribe",
    ]
    command = ["mpiexec", "-n", "2", sys.executable, ROOT / "examples/halo_exchange.py"]
    environment = os.environ | dict.fromkeys(allowances, "1")
    assert b"2 ranks give the same rod" in subprocess.check_output(command, env=environment)
