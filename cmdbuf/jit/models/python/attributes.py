"""Python's rules for attributes and names, on the tracer's values.

Whatever is not plainly a load or a store is handed over: a replay asks the real object again.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NoReturn
from weakref import ProxyTypes

import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.patches import is_pyopencls
from cmdbuf.jit.profile import Lasting
from cmdbuf.jit.runtime.tracebacks import Wreckage
from cmdbuf.jit.trace.effects import Place
from cmdbuf.jit.trace.evaluation import evaluated, path_of
from cmdbuf.jit.trace.lifetimes import Lifetimes
from cmdbuf.jit.trace.recorder import Tape
from cmdbuf.jit.trace.values import (
    DICTS,
    MISSING,
    NONE,
    Built,
    Constant,
    Keywords,
    Method,
    Value,
    Variable,
    concrete,
    current,
    is_plain,
    module_of,
)
from cmdbuf.opencl.queues import Queue

_METHODS = (FunctionType, MethodDescriptorType, WrapperDescriptorType, type(cl.Event.wait), Lasting)
_PLAIN_DESCRIPTORS = (
    *(GetSetDescriptorType, MemberDescriptorType, staticmethod, classmethod),
    *(type(vars(Place)["owner"]), type(vars(dict)["fromkeys"])),
)
_NOT_COMPUTED = _METHODS + _PLAIN_DESCRIPTORS
_UNCHANGING_HANDLES = (cl.CommandQueue, cl.Context, cl.Device, cl.Platform, cl.Kernel)
_SEALED = {"builtins", "numpy", "pyopencl"}
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def lookup(kind: type, name: str) -> Any:
    """A class's attribute as it was defined, or MISSING."""
    for each in kind.__mro__:
        if name in each.__dict__:
            return each.__dict__[name]
    return MISSING


def is_ordinary(kind: type, *, frozen: bool = False) -> bool:
    """Whether an instance is no more than its dict."""
    hooks = "__del__", "__slots__", "__getattr__"
    inherited = ["__new__", "__getattribute__"]
    is_frozen = frozen and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    inherited += [] if is_frozen else ["__setattr__"]
    return (
        bool(kind.__dictoffset__)
        and not inspect.isabstract(kind)
        and all(lookup(kind, name) in (MISSING, ()) for name in hooks)
        and all(lookup(kind, name) is lookup(object, name) for name in inherited)
    )


def _is_sealed(kind: type) -> bool:
    """Whether the class and its methods are taken never to change."""
    is_immutable = bool(kind.__flags__ & _IMMUTABLE_TYPE) and not kind.__dictoffset__
    return is_immutable or kind in DICTS or module_of(kind).partition(".")[0] in _SEALED


class Objects(Lifetimes, ABC):
    def __init__(self, tape: Tape, optimize: bool | None) -> None:
        super().__init__(tape, optimize)
        self.wreckage = Wreckage()
        self.tries = 0  # the `try` blocks around it
        self._event_lists: set[str] = set()  # the variables that are an array's
        self.event_queues: dict[str, Queue | None] = {}  # in order, for events that we know of
        self._library_globals: dict[tuple[int, str], Constant] = {}

    @abstractmethod
    def call(
        self, function: Value, args: Sequence[Value], keywords: Keywords | None = None
    ) -> Value: ...

    def hand_over(self, what: str, template: str, *values: Value) -> Value:
        self.commit()
        return self.tape.hand_over(what, template, *map(self.escape, values))

    def fail(self, kind: type[Exception], template: str, *values: Value) -> NoReturn:
        """Raise the error of a lookup that a guard has shown to fail."""
        if not self.tape.old_answers:
            evaluated(template, values)
        raise kind  # the first trace caught it, and did not look at it

    def notes_on(self, value: Variable | Built) -> tuple[object, ...]:
        """All else that steers the tracer, besides its kind and its parts."""
        if isinstance(value, Built):
            return (value.is_events,)
        name, queue = value.name, self.event_queues.get(value.name)
        named = self._event_lists, self.shared_events, self.tape.watch.names
        return value.is_plain, queue, *(name in each for each in named)

    def of_class(self, kind: type, name: str) -> Any:
        found, _ = self._about(kind, name)
        if not _is_sealed(kind):
            question = map(Constant, (lookup, kind, name, found))
            meaning = f"`{kind.__name__}.{name}` is the same"
            self.tape.decide("same({}({}, {}), {})", *question, meaning=meaning)
        return found

    def _about(self, kind: Any, name: str) -> tuple[Any, set[str]]:
        """The class's attribute, and which of __getattr__ and its like the class has."""
        if is_pyopencls(module_of(kind)):
            self.rely_on(kind, name)
        elif _is_sealed(kind):
            return _about_sealed(kind, name)
        return self.tape.fact(lambda: (lookup(kind, name), _attribute_hooks(kind)))

    def rely_on(self, owner: type | dict[str, Any], *names: str) -> bool:
        """Take members of a class or a module of PyOpenCL's as constant, unless one is patched."""
        tape = self.tape
        note = (
            tape.profile.originals.note
            if type(owner) is dict
            else tape.profile.originals.note_attribute
        )
        for name in () if tape.old_answers else names:
            if note(owner, name):  # type: ignore[arg-type]
                tape.abandon(f"PyOpenCL's `{name}` has been patched", is_hopeless=True)
        return not tape.abandoned

    def special_method(self, owner: Value, name: str) -> Constant | None:
        """Such as __add__, if it is written in Python."""
        found = self.of_class(owner.kind, name)
        return Constant(found) if isinstance(found, FunctionType | Lasting) else None

    def attribute(self, owner: Value, name: str) -> Value:
        tape, owner = self.tape, current(owner)
        kind = owner.kind
        if name == "__class__" and kind not in ProxyTypes:
            return Constant(kind)
        if not isinstance(owner, Built):
            if self.in_library and (known := self.members.get((id(owner), name))):
                return known[1]
        elif isinstance(owner.parts, dict) and kind not in DICTS:
            if name in owner.parts:
                return owner.parts[name]
        elif name in getattr(kind, "_fields", ()):
            return owner.parts[kind._fields.index(name)]  # type: ignore[attr-defined]
        path = f"{path_of(owner)}.{name}"
        if issubclass(kind, type) and not self.in_library:
            founds = tape.fact(lambda of: (lookup(of, name), lookup(kind, name)), owner)
            if any(map(_is_computed, founds)) and not isinstance(founds[0], property):
                return self.hand_over(path, f"{{}}.{name}", owner)
        if (
            kind is ModuleType
            and not self.in_library
            and tape.fact(lambda of: _asks(of, name), owner)
        ):
            return self.hand_over(path, f"{{}}.{name}", owner)
        if issubclass(kind, (ModuleType, type)) or (
            name == "__wrapped__" and issubclass(kind, Lasting)
        ):
            return self._member(owner, name, path)
        found, hooks = self._about(kind, name)
        is_hooked = "__getattribute__" in hooks or (found is MISSING and "__getattr__" in hooks)
        if is_hooked and "__getattribute__" not in hooks and self._has_own(owner, name, path):
            is_hooked = False
        if kind is cl.Program and isinstance(owner, Constant) and is_hooked:
            return self._kernel_of(owner, name, path)
        if is_hooked or name == "__dict__":
            pass
        elif isinstance(found, _METHODS):
            return self._method(owner, name, found, path)
        elif type(found) is staticmethod and _is_sealed(kind):
            return Constant(found.__func__, path)
        elif type(found) is property and found.fget:
            if isinstance(owner, Constant) and kind in _UNCHANGING_HANDLES:
                return tape.fold(f"{{}}.{name}", owner, path=path)
            return self._property(owner, name, hooks)
        elif _is_computed(found) and not (issubclass(kind, Enum) and name in ("name", "value")):
            pass
        elif isinstance(owner, Constant | Variable):
            if self.tries and found is MISSING and self.has_attribute(owner, name) is False:
                self.fail(AttributeError, f"{{}}.{name}", owner)
            return self._member(owner, name, path)
        elif isinstance(owner, Built) and kind is slice:
            return owner.parts[("start", "stop", "step").index(name)]
        elif isinstance(owner, Built) and found is not MISSING and not hasattr(found, "__set__"):
            return self._member(Constant(kind), name, path)
        return self.hand_over(path, f"{{}}.{name}", owner)

    def _kernel_of(self, program: Constant, name: str, path: str) -> Value:
        """Each is a new one. One will do for every call, unless the function lets it out."""
        tape, site = self.tape, f"{path} at {self.tape.line}"
        if not tape.fact(lambda: tape.profile.is_steady(site, None, 1)):
            return self.hand_over(path, f"{{}}.{name}", program)
        self.rely_on(cl.Program, "__getattr__")
        self._member(program, "_prg", path)  # which another build replaces
        kernel = tape.fold(f"{{}}.{name}", program, path=name)
        if kernel.kind is cl.Kernel:
            self.shared_kernels[kernel.now] = site
        return kernel

    def _property(self, owner: Value, name: str, hooks: set[str]) -> Value:
        try:
            return self.call(Constant(self.of_class(owner.kind, name).fget), [owner])
        except AttributeError:
            if "__getattr__" not in hooks:
                raise
        self.wreckage.clear()
        fallback = Constant(self.of_class(owner.kind, "__getattr__"))
        return self.call(fallback, [owner, Constant(name)])

    def _has_own(self, owner: Value, name: str, path: str) -> bool:
        """Whether it is in the instance's dict, so that `__getattr__` is not asked."""
        if not isinstance(owner, Variable) or not owner.kind.__dictoffset__:
            return False
        meaning = f"`{path}` is an ordinary attribute"
        return bool(self.tape.decide("{} in {}.__dict__", Constant(name), owner, meaning=meaning))

    def _is_frozen(self, value: Value) -> bool:
        """Whether its parts are constant too."""
        if not isinstance(value, Constant) or self.in_library:
            return isinstance(value, Constant)
        return value.kind is tuple or (is_plain(value) and not issubclass(value.kind, Enum))

    def _member(self, owner: Value, name: str, path: str) -> Value:
        member = self._loaded_member(owner, name, path)
        if self.in_library:
            self.members[id(owner), name] = owner, member
        return member

    def _loaded_member(self, owner: Value, name: str, path: str) -> Value:
        tape, template = self.tape, f"{{}}.{name}"
        if self._is_frozen(owner):
            space = concrete(owner)
            if owner.kind is ModuleType and is_pyopencls(space.__name__):
                self.rely_on(vars(space), name)
            elif issubclass(owner.kind, type):
                self.rely_on(space, name)
            return tape.fold(template, owner, path=path)
        is_events = name == "events" and issubclass(owner.kind, Array)
        if name in ("real", "imag", "T", "start", "stop") and is_plain(owner):
            return tape.compute(template, owner)
        loaded = self.read(Place(owner, Constant(name), is_attribute=True), path)
        if is_events and isinstance(loaded, Variable) and loaded.kind is list:
            self._event_lists.add(loaded.name)
        return loaded

    def _method(self, owner: Value, name: str, found: Any, path: str) -> Value:
        if isinstance(owner, Built):
            self.of_class(owner.kind, name)
        elif not _is_sealed(owner.kind):
            if stored := self.stored_at(Place(owner, Constant(name), is_attribute=True)):
                return stored
            bound = f"{{0}}.{name}"  # the instance may have its own
            template = f"getattr({bound}, '__func__', 0) is {{1}} and {bound}.__self__ is {{0}}"
            meaning = f"`{path}` is the same method"
            if not self.tape.decide(template, owner, Constant(found), meaning=meaning):
                return self._member(owner, name, path)
        return Method(Constant(found, path), owner, [])

    def cell_contents(self, cell: Value, name: str) -> Value | None:
        """Return what a cell holds, or None if it is empty."""
        cell = current(cell)
        if not isinstance(cell, Built):
            with suppress(ValueError):
                return self._member(cell, "cell_contents", name)
            self.tape.abandon(f"`{name}` has no value")
            return None
        return cell.parts.get("cell_contents")

    def global_named(self, namespace: Constant, built_ins: Constant, name: str) -> Value:
        if self.in_library and (known := self._library_globals.get((id(namespace.now), name))):
            return known
        tape, key, holder = self.tape, Constant(name), namespace
        if not tape.fact(lambda: name in namespace.now):
            if stored := self.stored_at(Place(namespace, key)):
                return stored
            if not self.in_library:
                tape.decide("{} in {}", key, namespace, meaning=f"`{name}` is not a global")
            holder = built_ins
            if not tape.fact(lambda: name in holder.now):
                raise NameError(f"name '{name}' is not defined", name=name)
        found = tape.fold("{}[{}]", holder, key, path=name) if self.in_library else NONE
        if found.now is None:  # in PyOpenCL that is a hook, which the program may set
            return self.read(Place(holder, key), name)
        if holder is namespace:
            self.rely_on(namespace.now, name)
        return self._library_globals.setdefault((id(namespace.now), name), found)

    def has_attribute(self, owner: Value, name: str) -> bool | None:
        """None if only asking the object would tell."""
        owner = current(owner)
        kind = owner.kind
        found, hooks = self._about(kind, name)
        if hooks & {"__getattr__", "__getattribute__"} or isinstance(owner, Method):
            return None
        if _is_computed(found):
            return None
        if isinstance(owner, Built):
            is_instance = isinstance(owner.parts, dict) and kind not in DICTS
            return (is_instance and name in owner.parts) or self.of_class(kind, name) is not MISSING
        if self.stored_at(Place(owner, Constant(name), is_attribute=True)):
            return True
        return self.tape.decide("hasattr({}, {})", owner, Constant(name))

    def set_attribute(self, owner: Value, name: str, value: Value) -> None:
        owner = current(owner)
        kind = owner.kind
        found, hooks = self._about(kind, name)
        is_slot = type(found) is MemberDescriptorType and hasattr(found.__objclass__, "__slots__")
        is_in_dict = kind.__dictoffset__ and not hasattr(type(found), "__set__")
        hides_method = isinstance(found, _METHODS)  # whose guard a loop takes to hold throughout
        if hooks & {"__setattr__", "__getattribute__"} or issubclass(kind, type) or hides_method:
            pass
        elif type(found) is property and found.fset:
            self.call(Constant(self.of_class(kind, name).fset), [owner, value])
            return
        elif isinstance(owner, Built):
            if kind is CellType or (is_in_dict and kind not in (FunctionType, *DICTS)):
                owner.parts[name] = value
                return
        elif (is_slot or is_in_dict or kind is CellType) and not isinstance(owner, Method):
            peek = (
                "slot_value({0}, {1})"
                if is_slot or kind is CellType
                else "dict.get({0}.__dict__, {1})"
            )
            self.replace(Place(owner, Constant(name), is_attribute=True), value, peek, resizes=True)
            return
        what = f"a store to {path_of(owner)}.{name}"
        self.hand_over(what, "setattr({}, {}, {})", owner, Constant(name), value)


@lru_cache(maxsize=4096)
def _about_sealed(kind: type, name: str) -> tuple[Any, set[str]]:
    return lookup(kind, name), _attribute_hooks(kind)


def _asks(module: ModuleType, name: str) -> bool:
    """Return whether the module's own `__getattr__` is called for the attribute."""
    members = vars(module)
    return "__getattr__" in members and name not in members and not hasattr(ModuleType, name)


def _is_computed(found: Any) -> bool:
    """Whether reading a class's attribute runs code that may do anything."""
    return hasattr(type(found), "__get__") and not isinstance(found, _NOT_COMPUTED)


def _attribute_hooks(kind: type) -> set[str]:
    if kind in (*ProxyTypes, super):
        return {"__getattribute__"}
    hooks = {"__getattr__", "__getattribute__", "__setattr__"}
    return {n for n in hooks if type(lookup(kind, n)) not in (WrapperDescriptorType, object)}
