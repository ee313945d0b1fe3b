"""Which installed packages the tracer follows: those that are built on PyOpenCL.

Any other, such as numpy or a logger, has no launches to find, and is quicker called than traced.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType

NEVER = ("pyopencl", "cmdbuf")  # library.py has the rules for PyOpenCL itself
_given_a_queue: set[str] = set()  # which may import PyOpenCL only within their functions


class Visits:
    """Whether it pays to follow each package that a trace enters.

    To call it is one hand-over. A launch that is found within it saves about as much as another.
    """

    def __init__(self) -> None:
        self.launches = 0
        self.losses = Counter[str]()
        self._is_within = False

    @contextmanager
    def to(self, package: str, hand_overs: Callable[[], int]) -> Iterator[None]:
        """What it calls in other packages counts as its own."""
        was_within, self._is_within = self._is_within, True
        before = hand_overs() - self.launches
        try:
            yield
        finally:
            self._is_within = was_within
            if not was_within:
                self.losses[package] += hand_overs() - self.launches - before - 1


def uses_pyopencl(package: str, is_given_a_queue: bool) -> bool:
    if is_given_a_queue:
        _given_a_queue.add(package)
    return package in _given_a_queue or _names_pyopencl(package, len(sys.modules))


@lru_cache(maxsize=256)
def _names_pyopencl(package: str, _module_count: int) -> bool:
    """Whether one of its modules has imported it, or a class from it."""
    modules = [each for name, each in list(sys.modules.items()) if name.split(".")[0] == package]
    members = (
        each for module in modules for each in list(getattr(module, "__dict__", {}).values())
    )
    return any(_origin(each).partition(".")[0] == "pyopencl" for each in members)


def _origin(member: object) -> str:
    if type(member) is ModuleType:
        return member.__name__
    return str(vars(member).get("__module__")) if issubclass(type(member), type) else ""
