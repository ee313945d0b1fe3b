"""Run a saved buffer, for `python -m cmdbuf replay`."""

import argparse
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyopencl as cl
from tqdm import tqdm

from cmdbuf.archive import contents, format
from cmdbuf.archive.allocation import LoadedMemory
from cmdbuf.archive.container import reading
from cmdbuf.archive.layouts import used_bytes
from cmdbuf.buffer import CommandBuffer, executable_of
from cmdbuf.errors import Code, Error
from cmdbuf.inspect import printable
from cmdbuf.loading import load_from
from cmdbuf.validation import natural

_QUIET_SECONDS = 1.0  # before a progress bar shows
_SECONDS_PER_SUBMISSION = 0.25
_MOST_QUEUES = 64  # the commands of any more share these
_OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `replay` to its parser."""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="it has kernels that will run, so trust it")
    add("--repeat", type=int, default=1, metavar="N", help="how many executions (default 1)")
    add("--optimize", action="store_true", help="merge launches")
    add("--device", metavar="P:D", help="as `info` lists it (default PYOPENCL_CTX, or the first)")


def run(options: argparse.Namespace) -> None:
    """Load a file and run it. Print its listing, its time and the checksums of its memory."""
    repeat, device = natural(options.repeat, "--repeat", least=1), _device(options.device)
    context = cl.Context([device])
    with (
        _progress("loading", options.file.stat().st_size, "B") as bar,
        reading(options.file, bar.update) as archive,
    ):
        manifest = archive.manifest
        queues = [
            cl.CommandQueue(
                context, device, 0 if each.in_order else device.queue_properties & _OUT_OF_ORDER
            )
            for each in manifest.queues[:_MOST_QUEUES] or [format.Queue(in_order=True)]
        ]
        buffer, memory = load_from(archive, queues, {}, options.optimize, {})
    print(f"Saved on    {printable(manifest.device)}")
    print(f"Running on  {device.name}, {device.platform.name}, {device.driver_version}\n")
    print(buffer, end="\n\n", flush=True)
    _time(buffer, repeat)
    if options.optimize:
        print(f"\n{buffer.optimization_report()}")
    _print_checksums(manifest, memory, queues[0])


def _device(choice: str | None) -> cl.Device:
    try:
        return cl.choose_devices(interactive=False, answers=choice and choice.split(":"))[0]
    except (cl.Error, RuntimeError) as error:
        fault = f"no device was found ({error}). `python -m cmdbuf info` lists them"
        raise Error(Code.INVALID_DEVICE, fault) from None


def _progress(what: str, total: int, unit: str) -> Any:
    return tqdm(
        desc=what, total=total, unit=unit, unit_scale=True, delay=_QUIET_SECONDS, leave=False
    )


def _time(buffer: CommandBuffer, repeat: int) -> None:
    """Run the executions. The first is timed apart, since a driver may compile within it."""
    executable_of(buffer, "enqueue").check_series(repeat)
    with _progress("running", repeat, " executions") as bar:
        parts = list(_timed_parts(buffer, repeat, bar))
    print(f"First execution  {parts[0][0] * 1e3:,.3f} ms")
    if repeat > 1:
        total, best = sum(s for s, _ in parts[1:]), min(s / n for s, n in parts[1:])
        print(
            f"{repeat - 1:,} more  {total * 1e3:,.3f} ms: {total / (repeat - 1) * 1e6:,.1f} us "
            f"each, and {best * 1e6:,.1f} us in the fastest submission"
        )


def _timed_parts(buffer: CommandBuffer, repeat: int, bar: Any) -> Iterator[tuple[float, int]]:
    """Run ever longer submissions, and yield the seconds and the executions of each."""
    done, count = 0, 1
    while count := min(count, repeat - done):
        start = time.perf_counter()
        buffer.enqueue(repeat=count).wait()
        yield (seconds := time.perf_counter() - start), count
        bar.update(count)
        done += count
        count *= 2 if seconds < _SECONDS_PER_SUBMISSION else 1


def _print_checksums(
    manifest: format.Manifest, memory: LoadedMemory, queue: cl.CommandQueue
) -> None:
    names = {number: printable(name) for name, number in reversed(manifest.names.items())}
    rows = [("memory", "bytes", "SHA-256")]
    lasting = {at: record for at, record in enumerate(manifest.memory) if not record.is_temporary}
    with _progress("summing", sum(each.size for each in lasting.values()), "B") as bar:
        for number, record in lasting.items():
            checksum, size = hashlib.sha256(), used_bytes(record)
            left = size
            for piece in contents.read(memory.storage(number), queue):
                checksum.update(piece[:left].data)
                left = max(left - len(piece), 0)
                bar.update(len(piece))
            name = names.get(number, f"{record.kind}{number}")
            rows.append((name, f"{size:,}", checksum.hexdigest()))
    name_width, size_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    print(*(f"\n{a:{name_width}}  {b:>{size_width}}  {c}" for a, b, c in rows), sep="")
