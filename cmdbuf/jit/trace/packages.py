"""Which installed packages the tracer inlines: those built on PyOpenCL, and those that they call.

Any other, such as a logger, has no launches to find, and is quicker called than traced.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType

NEVER = ("pyopencl", "numpy", "cmdbuf")  # library.py and pure.py have the rules for the first two
_given_a_queue = {"pytools"}  # which may import PyOpenCL only within their functions, or serve it


class InliningCost:
    """Measures whether it pays to inline each package that a trace enters.

    To call it is one graph break. A launch that is found within it saves about as much as another.
    """

    def __init__(self) -> None:
        self.launches = 0
        self.losses = Counter[str]()
        self._within: list[str] = []
        self._avoidable = 0  # graph breaks that are charged to a package already

    @property
    def is_within(self) -> bool:
        return bool(self._within)

    @contextmanager
    def of(self, package: str, graph_breaks: Callable[[], int]) -> Iterator[None]:
        """Count the graph breaks that inlining this package adds.

        Another package within it that does not pay counts as one call.
        """
        is_entry = package not in self._within
        before = graph_breaks() - self.launches - self._avoidable
        self._within.append(package)
        try:
            yield
        finally:
            self._within.pop()
            if is_entry:
                loss = graph_breaks() - self.launches - self._avoidable - before - 1
                self.losses[package] += loss
                self._avoidable += max(loss, 0)


def uses_pyopencl(package: str, is_given_a_queue: bool) -> bool:
    if is_given_a_queue:
        _given_a_queue.add(package)
    return package in _given_a_queue or _names_pyopencl(package, len(sys.modules))


@lru_cache(maxsize=256)
def _names_pyopencl(package: str, _module_count: int) -> bool:
    """Return whether one of a package's modules has imported PyOpenCL, or a class of it."""
    modules = [each for name, each in list(sys.modules.items()) if name.split(".")[0] == package]
    members = (
        each for module in modules for each in list(getattr(module, "__dict__", {}).values())
    )
    return any(_origin(each).partition(".")[0] == "pyopencl" for each in members)


def _origin(member: object) -> str:
    if type(member) is ModuleType:
        return member.__name__
    return str(vars(member).get("__module__")) if issubclass(type(member), type) else ""
