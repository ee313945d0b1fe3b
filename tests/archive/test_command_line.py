"""`python -m cmdbuf replay` and `run --save`."""

import hashlib
import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from support import N, counter, holds, i32, python, run, script

import cmdbuf
from cmdbuf import __main__
from cmdbuf.cli import replay


@pytest.fixture
def command(monkeypatch, capsys):
    def output(*arguments):
        monkeypatch.setattr(sys, "argv", ["cmdbuf", "replay", *map(str, arguments)])
        __main__.main()
        return capsys.readouterr()

    return output


@pytest.fixture
def path(queue, kernels, tmp_path):
    cb, data = counter(queue, kernels, 3)
    cb.save(tmp_path / "counter", {"x\x1b[2J": data})
    return tmp_path / "counter"


@pytest.mark.parametrize("options", [[], ["--repeat", 100], ["--repeat", 100, "--optimize"]])
def test_a_replay_prints_the_listing_the_time_and_the_checksums(
    command, path, options, monkeypatch
):
    monkeypatch.setattr(replay, "_QUIET_SECONDS", 1000)
    out, err = command(path, *options)
    checksum = hashlib.sha256(np.full(N, 300 if options else 3, i32)).hexdigest()
    assert out.splitlines()[-1].split() == [r"x\x1b[2J", "256", checksum]
    assert "1  add  64" in out and "First execution" in out
    assert ("99 more" in out, "3 commands run as 1" in out) == (bool(options), len(options) == 3)
    assert err == ""


def test_long_work_has_a_progress_bar(command, path, monkeypatch):
    monkeypatch.setattr(replay, "_QUIET_SECONDS", 0)
    assert "running" in command(path, "--repeat", 3).err


def test_bad_input_ends_with_one_line(command, path):
    path.with_name("short").write_bytes(path.read_bytes()[:-9])
    for arguments, cause in [
        ([path.with_name("absent")], "No such file"),
        ([path.with_name("short")], "cut short"),
        ([path, "--repeat", 0], "--repeat must be at least 1"),
        ([path, "--device", "99:0"], "no device was found"),
    ]:
        with pytest.raises(SystemExit, match=f"^cmdbuf: .*{cause}.*$"):
            command(*arguments)


@pytest.mark.slow
@pytest.mark.platform
def test_a_python_programs_buffers_are_saved_and_replayed_in_other_processes(queue, tmp_path):
    if importlib.util.find_spec("cmdbuf.layer._shim") is None:
        pytest.skip("this installation was built without the layer")
    body = """
        for launches in 1, 2:
            cb, data = counter(queue, kernels, launches)
            filled = cl.enqueue_fill_buffer(other := make_queue(context), data, i32(10), 0, 4 * N)
            with refused(-30):
                cb.enqueue(repeat=0)
            cb.enqueue(wait_for=iter([filled]))
            cb.enqueue().wait()
            holds(queue, data, 10 + 2 * launches)
    """
    launcher = sys.executable, "-m", "cmdbuf", "run", "--save", tmp_path, "--"
    subprocess.run([*launcher, sys.executable, "-c", script(body)], check=True)
    first, second = sorted(tmp_path.iterdir())
    run(loaded := cmdbuf.load(first, queue))
    holds(queue, loaded.memory["buffer0"], 11)
    assert hashlib.sha256(np.full(N, 12, i32)).hexdigest() in python(
        "-m", "cmdbuf", "replay", second
    )
