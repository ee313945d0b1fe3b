"""Measure what each line of a PyOpenCL program launches, and where its time goes.

A hook on every Python call would slow PyOpenCL down far more than the program's own code, and so
distort the very share that is wanted. So the stack is read at each enqueue and each wait, and
Python's profiling timer samples the rest.
"""

import random
import signal
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.ir.sourceline import is_library
from cmdbuf.opencl.diversion import Diversion, Native, Wrapper
from cmdbuf.opencl.internals import enqueue_functions, program_builders

_TICK_SECONDS = 0.002
_TIMED_LAUNCHES = 1 / 8  # of all
_PROFILING = cl.command_queue_properties.PROFILING_ENABLE
_ARRAY_FILES = ("array.py", "clmath.py", "clrandom.py")


@attrs.define(eq=False)
class Site:
    """An instruction of the program, within the calls that led to it. Times are in seconds."""

    code: CodeType | None = None
    offset: int = 0
    children: dict[tuple[CodeType, int], "Site"] = attrs.Factory(dict)
    entries: int = 0  # calls of its function whose first OpenCL work was here
    arrivals: Counter[int] = attrs.Factory(Counter)  # by the offset that the program came from
    builds: int = 0
    own_builds: int = 0  # other than those of pyopencl.array, which keeps its kernels
    lookups: int = 0  # of a kernel by its name
    launches: int = 0  # with fills and copies
    array_launches: int = 0  # those that pyopencl.array made
    transfers: int = 0  # to or from the host
    seconds: float = 0  # on the host before its work, and in waits for that work
    in_driver: float = 0  # the part of that within the driver's calls
    on_device: list[float] = attrs.Factory(list)  # a sample of its launches
    in_pyopencl: float = 0  # a sample of the host's time
    elsewhere: float = 0  # the rest of that sample

    def child(self, code: CodeType, offset: int) -> "Site":
        return self.children.get((code, offset)) or self.children.setdefault(
            (code, offset), Site(code, offset)
        )


class _Call:
    """Stands in a frame's `f_trace`, to tell that frame from a later one at its address."""

    __slots__ = ("caller", "is_array", "offset")

    def __init__(self, caller: Site, offset: int | None, is_array: bool) -> None:
        self.caller, self.is_array = caller, is_array
        self.offset = offset  # when it was last seen, or None in a library

    def __call__(self, *event: object) -> None:
        """Do nothing, in case the program turns tracing on."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.since = time.perf_counter()  # when the latest OpenCL call returned
        self.pending: defaultdict[Site, int] = defaultdict(int)  # launches since the latest wait
        self.timed: deque[tuple[cl.Event, Site]] = deque()  # launches that have yet to end
        self.is_waiting = False


class Profiler:
    """Collects a tree of sites from `start` to `stop`."""

    def __init__(self) -> None:
        self.root, self._diversion = Site(), Diversion(self._wrappers)
        self._thread, self._random = _Thread(), random.Random(0).random
        self._latest, self._ticked_at = self.root, 0.0  # the main thread's

    def start(self) -> None:
        self._diversion.hold(self)
        self._set_timer(_TICK_SECONDS)
        sys.addaudithook(self._before_exec)

    def stop(self) -> None:
        self._set_timer(0)
        self._diversion.release(self)
        self._collect_times()

    def _before_exec(self, event: str, _: object) -> None:
        """Stop the timer, which would outlive its handler and end the new program."""
        if event == "os.exec" and sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _set_timer(self, seconds: float) -> None:
        if sys.platform != "win32":
            self._ticked_at = time.thread_time()
            signal.signal(signal.SIGPROF, self._tick)
            signal.siginterrupt(signal.SIGPROF, False)
            signal.setitimer(signal.ITIMER_PROF, seconds, seconds)

    def _tick(self, _: int, frame: FrameType | None) -> None:
        """Charge the main thread's time since the last tick to PyOpenCL, or to anything else."""
        before, self._ticked_at = self._ticked_at, time.thread_time()
        packages = set()
        while frame and is_library(frame.f_code.co_filename):
            packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])
            frame = frame.f_back
        if self._thread.is_waiting or not self._is_steady(self._latest):
            return
        if packages.isdisjoint(("pyopencl", "pytools", "cmdbuf")):
            self._latest.elsewhere += self._ticked_at - before
        else:
            self._latest.in_pyopencl += self._ticked_at - before

    @staticmethod
    def _is_steady(site: Site) -> bool:
        """Return whether a site has run before. Its first time has compilations and the set-up."""
        return site.launches + site.transfers > 1

    def _wrappers(self) -> Iterator[tuple[Any, Wrapper]]:
        yield cl.CommandQueue.__init__, _with_profiling
        yield cl.Kernel.__init__, partial(self._observing, "lookup")
        for function in program_builders():
            yield function, partial(self._observing, "build")
        for function in cl.wait_for_events, cl.Event.wait, cl.CommandQueue.finish:
            yield function, partial(self._observing, "wait")
        for name, (function, _) in enqueue_functions().items():
            if name.startswith(("read", "write", "map", "svm_map")):
                yield function, partial(self._observing, "transfer")
            elif name.startswith(("nd_range", "fill", "copy", "svm_mem")):
                yield function, partial(self._observing, "launch")

    def _observing(self, kind: str, native: Native) -> Native:
        thread, now, waits = self._thread, time.perf_counter, kind in ("wait", "transfer")

        def handler(*args: Any, **keywords: Any) -> Any:
            start, thread.is_waiting = now(), waits
            try:
                result = native(*args, **keywords)
            finally:
                end, thread.is_waiting = now(), False
            site, is_array = self._site_of(sys._getframe(1))
            if kind == "launch":
                self._note_launch(site, is_array, result)
            site.transfers += kind == "transfer"
            site.builds += kind == "build"
            site.lookups += kind == "lookup"
            site.own_builds += kind == "build" and not is_array
            if site.seconds:
                site.seconds += (start if waits else end) - thread.since
                site.in_driver += (end - start) * (waits or kind == "launch")
            else:
                site.seconds = sys.float_info.min  # the time before its first use is set-up
            if waits:
                self._share_wait(end - start, site)
            self._latest, thread.since = site, now()
            return result

        return handler

    def _note_launch(self, site: Site, is_array: bool, event: cl.Event) -> None:
        site.launches += 1
        site.array_launches += is_array
        self._thread.pending[site] += 1
        if site.launches > 1 and (site.launches < 4 or self._random() < _TIMED_LAUNCHES):
            self._thread.timed.append((event, site))
            self._collect_times()

    def _collect_times(self) -> None:
        """Note the device's times for the sampled launches that have ended."""
        timed = self._thread.timed
        while timed and timed[0][0].command_execution_status <= 0:
            event, site = timed.popleft()
            with suppress(cl.Error):  # its queue was made elsewhere, and does not profile
                site.on_device.append((event.profile.end - event.profile.start) * 1e-9)

    def _share_wait(self, seconds: float, waiter: Site) -> None:
        """Charge a wait to the launches before it, which may be in a loop that has ended."""
        pending = self._thread.pending or {waiter: 1}
        total = sum(pending.values())
        for site, count in pending.items():
            site.seconds += seconds * count / total if self._is_steady(site) else 0
        pending.clear()

    def _site_of(self, frame: FrameType | None) -> tuple[Site, bool]:
        """Return the site of a call from a frame, and whether pyopencl.array has made it.

        Only the frames that are new since the last call are looked at.
        """
        new = []
        while frame and type(frame.f_trace) is not _Call:
            new.append(frame)
            frame = frame.f_back
        site, is_array = self.root, False
        if frame:
            call: Any = frame.f_trace
            site, is_array = call.caller, call.is_array
            if call.offset is not None:
                site = site.child(frame.f_code, frame.f_lasti)
                site.arrivals[call.offset] += 1
                call.offset = frame.f_lasti
        for each in reversed(new):
            code = each.f_code
            if (in_arrays := _library_kind(code.co_filename)) is None:
                mark, is_array = _Call(site, each.f_lasti, False), False
                site = site.child(code, each.f_lasti)
                site.entries += 1
            else:
                mark = _Call(site, None, is_array := is_array or in_arrays)
            each.f_trace = each.f_trace or mark  # a debugger's has to stay
        return site, is_array


@lru_cache(maxsize=4096)
def _library_kind(file: str) -> bool | None:
    """Return None for the program's own file, or else whether it is one of PyOpenCL's arrays."""
    return "pyopencl" in file and file.endswith(_ARRAY_FILES) if is_library(file) else None


def _with_profiling(construct: Native) -> Native:
    def handler(queue: Any, context: Any, device: Any = None, properties: Any = None) -> None:
        if not isinstance(properties, tuple | list):
            properties = (properties or 0) | _PROFILING
        construct(queue, context, device, properties)

    return handler
