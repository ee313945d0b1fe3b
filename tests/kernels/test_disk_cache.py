"""The analysis of a kernel is kept on disk for later processes."""

import pytest
from support import python, script

from cmdbuf.kernels import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PYOPENCL_NO_CACHE", raising=False)
    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path / "kernels")
    return tmp_path / "kernels"


def test_a_damaged_or_stale_entry_is_made_again(folder, monkeypatch):
    assert [disk_cache.cached(("a",), lambda n=n: n) for n in (1, 2)] == [1, 1]
    (entry,) = folder.iterdir()
    for n, damaged in enumerate(
        [b"", entry.read_bytes()[:-1], entry.read_bytes()[:-2] + b"\x05."], 2
    ):
        entry.write_bytes(damaged)
        assert disk_cache.cached(("a",), lambda n=n: n) == n
    monkeypatch.setattr(disk_cache, "_makers", lambda: "a later release")
    assert disk_cache.cached(("a",), lambda: 9) == 9


def test_it_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 10_000)
    for n in range(30):
        disk_cache.cached((n,), lambda: bytes(1000))
    assert 5000 < sum(each.stat().st_size for each in folder.iterdir()) <= 10_000


def test_a_folder_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file")
    assert [disk_cache.cached(("a",), lambda n=n: n) for n in (1, 2)] == [1, 2]


@pytest.mark.slow
def test_a_second_process_skips_the_analysis_and_still_checks(tmp_path, monkeypatch):
    monkeypatch.delenv("PYOPENCL_NO_CACHE", raising=False)
    body = f"""
    import pathlib
    from cmdbuf.kernels import compiler_fault, disk_cache, source
    from cmdbuf.optimize import check
    disk_cache.folder, seen = lambda: pathlib.Path({str(tmp_path)!r}), set()
    assert not compiler_fault()
    for kind in source.Kernel, check.MergeCheck:
        def noting(it, *given, init=kind.__init__):
            seen.add(type(it).__name__)
            init(it, *given)
        kind.__init__ = noting
    data = zeros(queue)
    cb = cmdbuf.CommandBuffer(queue)
    for k in 1, 2:
        cb.nd_range_kernel(kernels.add, (N,), None, data, i32(k))
    cb.finalize(optimize=True)
    cb.enqueue(repeat=3).wait()
    holds(queue, data, 9)
    print(cb.optimization_report().launches, *sorted(seen))
    """
    outputs = [python("-c", script(body)).strip() for _ in range(2)]
    assert outputs == ["1 Kernel MergeCheck", "1 MergeCheck"]
