"""List a program's hot loops, and where the decorator should go: `python -m cmdbuf profile`."""

import argparse
import ast
import atexit
import builtins
import linecache
import os
import statistics
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple, TextIO

import attrs

from cmdbuf.cli.profiler import Profiler, Site
from cmdbuf.inspect import printable
from cmdbuf.jit.debugging import DISABLING_VARIABLE

_MOST_ROWS, _MOST_ADVICE = 10, 3
_FEWEST_PASSES = 8  # of a region that is listed
_LEAST_SHARE = 0.05  # of the busiest region's time, likewise
_FEW_BUILDS = 3  # by one line, which may make several kernels
_MOST_OF_IT = 0.8  # of a region's launches, for one within it to stand for it
_LONG_LOOP = 32  # passes in each run of it
_LEAST_TO_SAVE = 0.25  # of the time
_MUCH_IN_DRIVER = 0.3  # of the time, which only merging would shorten
_SECONDS_THAT_REPAY = 0.5


class Place(NamedTuple):
    """A function, or a loop within one."""

    code: CodeType
    loop: int | None = None  # its line

    def __str__(self) -> str:
        line = self.loop or self.code.co_firstlineno
        path = Path(self.code.co_filename)
        script = Path(getattr(sys.modules["__main__"], "__file__", ""))
        parts = 1 if path.parent == script.parent else 2
        return printable(f"{'/'.join(path.parts[-parts:])}:{line}")

    @property
    def description(self) -> str:
        name = printable(self.code.co_name)
        if self.loop is None:
            return f"{name}()"
        return "loop at the top level" if name == "<module>" else f"loop in {name}()"


@attrs.define(eq=False)
class Region:
    """All that has happened within a place, and in what it calls. Times are in seconds."""

    place: Place
    outer: set[Place] = attrs.Factory(set)  # the places that it has run within
    passes: int = 0
    builds: int = 0
    rebuilds: int = 0  # the most by any one line, if that is more than a few
    lookups: int = 0
    launches: int = 0
    array_launches: int = 0
    transfers: int = 0
    seconds: float = 0
    in_driver: float = 0
    on_device: float = 0
    in_pyopencl: float = 0
    elsewhere: float = 0

    def add(self, site: Site) -> None:
        self.builds += site.own_builds
        self.rebuilds = max(self.rebuilds, site.builds * (site.builds > _FEW_BUILDS))
        self.lookups += site.lookups
        self.in_driver += site.in_driver
        self.launches += site.launches
        self.array_launches += site.array_launches
        self.transfers += site.transfers
        self.seconds += site.seconds
        self.on_device += site.launches * statistics.fmean(site.on_device or [0])
        self.in_pyopencl += site.in_pyopencl
        self.elsewhere += site.elsewhere

    @property
    def on_host(self) -> float:
        """The share of its time in which the device has no kernel to run."""
        return max(1 - self.on_device / self.seconds, 0)

    @property
    def in_own_code(self) -> float:
        """The share of the host's work that is outside PyOpenCL."""
        return self.elsewhere / ((self.elsewhere + self.in_pyopencl) or 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `profile` to its parser."""
    parser.add_argument("script", type=_existing_file, metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


def _existing_file(name: str) -> str:
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {name}")
    return name


def run(options: argparse.Namespace) -> None:
    """Run a script as Python would. The report comes after its threads and exit handlers."""
    path = Path(options.script).absolute()
    sys.argv = sys.argv[sys.argv.index(options.script, 2) :]  # argparse would drop a `--`
    sys.path[0] = str(path.resolve().parent)
    os.environ[DISABLING_VARIABLE] = "1"  # so that a decorator that is there hides nothing
    code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    # runpy would take the module away at the script's end, and pickle could not find its classes.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=str(path), __builtins__=builtins)
    profiler = Profiler()
    atexit.register(_finish, profiler, time.perf_counter(), os.getpid(), sys.stdout)
    profiler.start()
    exec(code, vars(main))


def _finish(profiler: Profiler, start: float, process: int, output: TextIO) -> None:
    profiler.stop()
    if os.getpid() == process and not output.closed:
        lines = report(regions_of(profiler.root), time.perf_counter() - start)
        if hasattr(sys, "last_value"):
            print("\ncmdbuf: the script has failed. This covers only what ran.", file=output)
        print("", *lines, sep="\n", file=output)


def regions_of(root: Site) -> list[Region]:
    """Return a region for each function and each loop that has OpenCL work within it."""
    regions: dict[Place, Region] = {}
    waiting: list[tuple[Site, tuple[Place, ...]]] = [(each, ()) for each in root.children.values()]
    while waiting:
        site, outer = waiting.pop()
        assert site.code is not None
        own = [Place(site.code), *_loops_at(site.code, site.offset)]
        places = tuple(dict.fromkeys([*outer, *own]))
        for depth, place in enumerate(places):
            regions.setdefault(place, Region(place)).add(site)
            regions[place].outer.update(places[:depth])
        for place in own:
            regions[place].passes += site.entries
        for offset, count in site.arrivals.items():
            stayed_in = [each for each in own[1:] if each in _loops_at(site.code, offset)]
            entered = own[1 + len(stayed_in) :]
            for place in [*entered, *(stayed_in[-1:] if site.offset <= offset else ())]:
                regions[place].passes += count
        waiting += ((each, places) for each in site.children.values())
    return list(regions.values())


@cache
def _loops_at(code: CodeType, offset: int) -> list[Place]:
    """Return the loops of a function that an instruction is in, the outermost first."""
    line = next((n for start, stop, n in code.co_lines() if start <= offset < stop), None) or 0
    spans = (each for each in _loop_spans(code.co_filename) if each[0] <= line <= each[1])
    is_module = code.co_name == "<module>"
    return [Place(code, first) for first, _ in spans if is_module or first > code.co_firstlineno]


@cache
def _loop_spans(file: str) -> list[tuple[int, int]]:
    with suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        loops = (each for each in nodes if isinstance(each, ast.For | ast.While))
        return sorted((each.lineno, each.end_lineno or 0) for each in loops)
    return []


def report(regions: list[Region], seconds: float) -> Iterator[str]:
    """Yield the lines of the table, and of the advice."""
    launches = max((each.launches for each in regions), default=0)
    yield f"cmdbuf: the program made {launches:,} launches in {seconds:.2f} s."
    repeated = [each for each in regions if each.passes >= _FEWEST_PASSES and each.launches]
    least = _LEAST_SHARE * max((each.seconds for each in repeated), default=0)
    hot = sorted(
        (e for e in repeated if e.seconds >= least), key=lambda e: (-e.seconds, len(e.outer))
    )
    if not hot:
        yield "No loop or function repeats its launches, so the decorator has nothing to gain."
        return
    rows = [("where", "what", "seconds", "passes", "launches a pass", "transfers", "on the host")]
    rows += map(_row, hot[:_MOST_ROWS])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        yield "  ".join((c.ljust if at < 2 else c.rjust)(widths[at]) for at, c in enumerate(row))
    places, by_place = {each.place for each in hot}, {each.place: each for each in regions}
    for region in [each for each in hot if not each.outer & places][:_MOST_ADVICE]:
        region = _main_loop(region, hot, by_place)
        yield ""
        yield textwrap.fill(f"{region.place}: {_advice(region, hot, by_place)}", 100)


def _row(region: Region) -> tuple[str, str, str, str, str, str, str]:
    place, passes = region.place, region.passes
    counts = f"{passes:,}", f"{region.launches / passes:,.1f}", f"{region.transfers / passes:,.1f}"
    return str(place), place.description, f"{region.seconds:.2f}", *counts, f"{region.on_host:.0%}"


def _main_loop(region: Region, hot: list[Region], by_place: dict[Place, Region]) -> Region:
    """Return the innermost long loop that has most of a region's launches.

    A comprehension is not such a loop, so without any this returns the function that is called
    that often, or else the region.
    """
    inner = _most_of(region, hot)
    runs = {each: max(by_place[place].passes for place in each.outer) for each in inner}
    long = [each for each in inner if each.passes >= _LONG_LOOP * runs[each]]
    candidates = [each for each in long if each.place.loop] or long
    return max(candidates, key=lambda each: each.passes, default=region)


def _most_of(region: Region, hot: list[Region]) -> list[Region]:
    """Return the regions within one that make most of its launches."""
    inner = (each for each in hot if region.place in each.outer)
    return [each for each in inner if each.launches >= _MOST_OF_IT * region.launches]


def _advice(region: Region, hot: list[Region], by_place: dict[Place, Region]) -> str:
    """Return whether the decorator can speed a region up, and where it should go."""
    may_fuse = region.array_launches >= max(2 * region.passes, region.launches / 2)
    is_device_bound = region.on_host < _LEAST_TO_SAVE
    if is_device_bound and not may_fuse:
        busy = f"the kernels take {1 - region.on_host:.0%} of the time"
        return f"{busy}, so there is little or nothing to gain."
    if not is_device_bound and 1 - region.in_own_code < _LEAST_TO_SAVE:
        return (
            f"{region.in_own_code:.0%} of the host's work is outside PyOpenCL, in code that the "
            "decorator does not speed up. There is little or nothing to gain."
        )
    sentences = [_placement(region, hot, by_place)]
    if is_device_bound:
        sentences.append("The kernels take most of the time, but array operations can be fused.")
    if region.rebuilds:
        sentences[0] = (
            f"it builds a kernel {region.rebuilds:,} times, and each needs a new trace. Make "
            f"kernels and random generators once. Then {sentences[0]}"
        )
    if region.lookups >= max(region.passes, region.launches / 2):
        sentences.append("Also look each kernel up once: `program.name` makes a new one each time.")
    has_little_python = region.in_driver >= _MUCH_IN_DRIVER * region.seconds
    if has_little_python and region.launches <= 2 * max(region.transfers, region.passes):
        unit = "transfer" if region.transfers > region.passes else "pass"
        sentences.append(f"It has few launches for each {unit}, so expect a small gain, or none.")
    if region.seconds < _SECONDS_THAT_REPAY:
        sentences.append("This run is too short to repay tracing, but a longer one will.")
    return " ".join(sentences)


def _placement(region: Region, hot: list[Region], by_place: dict[Place, Region]) -> str:
    """Return which function to decorate. The one that has the loop gains most."""
    code, function = region.place.code, Place(region.place.code)
    if region.place.loop is None:
        return f"put @cmdbuf.jit on {function.description}."
    # Each call of a function that builds its own kernels would need new traces.
    whole = by_place[function]
    rebuilds = whole.builds > region.builds and whole.passes > 1
    if code.co_name != "<module>" and not rebuilds:
        return f"put @cmdbuf.jit on {function.description} at {function}, which has this loop."
    reason = f"{function.description} builds kernels in each call, so " * rebuilds
    step = next((each.place for each in _most_of(region, hot) if not each.place.loop), None)
    otherwise = f" Or, for a smaller gain, on {step.description} at {step}." if step else ""
    return f"{reason}move this loop into a function of its own, and decorate that.{otherwise}"
