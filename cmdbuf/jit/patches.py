"""Noticing that PyOpenCL has been patched, and ignoring patches of the built-ins.

The tracer takes PyOpenCL's own classes and functions as constant, without a guard for each. So it
notes those that it meets, and a call checks them all at once.
"""

import builtins
import gc
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from cmdbuf.jit.data import MISSING, module_of

_SUPPLIERS = {"pyopencl", "pytools", "nanobind", "numpy", "typing_extensions", "mako"}
_SUPPLIERS |= sys.stdlib_module_names - {"unittest"}
Namespace = dict[str, Any]
REAL_BUILTINS = vars(builtins).copy()


def bind_real_builtins(package: str) -> None:
    """Make the built-ins globals of a package's modules, as they were when cmdbuf was imported.

    A function may replace `len` in the middle of a trace, which must not mislead the tracer.
    """
    public = {name: each for name, each in REAL_BUILTINS.items() if not name.startswith("_")}
    for name, module in list(sys.modules.items()):
        if module and name.startswith(f"{package}."):
            vars(module).update(public | vars(module))


def is_pyopencls(module: object) -> bool:
    return str(module).partition(".")[0] == "pyopencl"


def _is_foreign(member: Any) -> bool:
    """Return whether it is code that is neither PyOpenCL's, nor from a package that that uses."""
    kind = type(member)
    if kind in (property, staticmethod, classmethod, MethodType):
        return _is_foreign(member.fget if kind is property else member.__func__)
    if kind is FunctionType:  # whose __module__ may name what it wraps
        module = str(member.__globals__.get("__name__"))
    else:
        module = module_of(member if issubclass(kind, type) else kind)
    return callable(member) and module.partition(".")[0] not in _SUPPLIERS


class PatchCheck:
    """The members of PyOpenCL's classes and modules that a function's traces rely on."""

    def __init__(self) -> None:
        self._noted: dict[int, tuple[Namespace, Namespace]] = {}  # each with those members
        self._check: Callable[[], bool] | None = lambda: True  # or None, until it is compiled
        self._of_callers: dict[FunctionType, bool] = {}
        self._of_classes: dict[tuple[type, str], Any] = {}

    def note(self, namespace: Namespace, name: str) -> bool:
        """Rely on a member, or on its absence. Returns whether it has been patched."""
        _, members = self._noted.setdefault(id(namespace), (namespace, {}))
        if name not in members:
            members[name], self._check = namespace.get(name, MISSING), None
        return _is_foreign(members[name])

    def note_attribute(self, kind: type, name: str) -> bool:
        """Rely on what a class has by that name. Returns whether it has been patched."""
        if (kind, name) not in self._of_classes:
            is_patched = False
            for base in (each for each in kind.__mro__ if is_pyopencls(module_of(each))):
                (namespace,) = gc.get_referents(vars(base))  # the dict behind the proxy
                is_patched = self.note(namespace, name)
                if name in namespace:
                    break
            self._of_classes[kind, name] = is_patched
        return self._of_classes[kind, name]

    def note_callees(self, function: Any) -> bool:
        """Rely on what a function names, when its result is taken as constant."""
        if type(function) is not FunctionType:
            return False
        if function in self._of_callers:
            return self._of_callers[function]
        names, own = function.__code__.co_names, function.__globals__
        modules = [vars(own[name]) for name in names if type(own.get(name)) is ModuleType]
        spaces = [each for each in (own, *modules) if is_pyopencls(each.get("__name__"))]
        named = [(space, n) for space in spaces for n in names if callable(space.get(n))]
        patched = [each for each in named if self.note(*each)]
        return self._of_callers.setdefault(function, bool(patched))

    def has_changed(self) -> bool:
        """Return whether any of the members has been replaced, added or deleted."""
        if (check := self._check) is None:
            check = self._check = _compiled(list(self._noted.values()))
        try:
            return not check()
        except KeyError:
            return True


def _compiled(noted: list[tuple[Namespace, Namespace]]) -> Callable[[], bool]:
    """Return a test that each namespace has its members. Every call makes it, so it has no loop."""
    given: Namespace = {}
    tests = ["True"]
    for space, (namespace, members) in enumerate(noted):
        given[f"space{space}"] = namespace
        for name, member in list(members.items()):
            given[held := f"member{len(given)}"] = member
            is_absent, is_same = (
                f"{name!r} not in space{space}",
                f"space{space}[{name!r}] is {held}",
            )
            tests.append(is_absent if member is MISSING else is_same)
    return eval(f"lambda: {' and '.join(tests)}", given)
