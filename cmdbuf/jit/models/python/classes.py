"""What the classes of values define, with guards that they go on doing so."""

import inspect
from functools import lru_cache
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any
from weakref import ProxyTypes

import pyopencl as cl

from cmdbuf.jit.data import DICTS, MISSING, lookup, module_of, same
from cmdbuf.jit.models.context import Context
from cmdbuf.jit.patches import is_pyopencls
from cmdbuf.jit.profile import Wrapper
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.values import Constant, Method, Value

METHODS = (FunctionType, MethodDescriptorType, WrapperDescriptorType, type(cl.Event.wait), Wrapper)
_PLAIN_DESCRIPTORS = (
    *(GetSetDescriptorType, MemberDescriptorType, staticmethod, classmethod),
    *(type(vars(Method)["owner"]), type(vars(dict)["fromkeys"])),
)
_SEALED_PACKAGES = {"builtins", "numpy", "pyopencl"}
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def class_attribute(ctx: Context, kind: type, name: str) -> Any:
    """Return a class's attribute as it was defined, or MISSING, and guard that it stays so."""
    found, _ = about_class(ctx, kind, name)
    if not is_sealed(kind):
        is_same = applied(same, applied(lookup, Constant(kind), Constant(name)), Constant(found))
        ctx.recorder.guard(is_same, f"`{kind.__name__}.{name}` is the same")
    return found


def about_class(ctx: Context, kind: Any, name: str) -> tuple[Any, set[str]]:
    """Return a class's attribute, and which hooks such as `__getattr__` it has. Adds no guard."""
    is_trusted, known = is_pyopencls(module_of(kind)), ctx.effects.trusted_classes
    if is_trusted and not ctx.recorder.aborted and (about := known.get((kind, name))):
        return about
    if not is_trusted and is_sealed(kind):
        return _about_sealed(kind, name)
    about = ctx.recorder.query(lambda: (lookup(kind, name), _attribute_hooks(kind)))
    if is_trusted:
        ctx.recorder.rely_on(kind, name)
        known[kind, name] = about
    return about


def special_method(ctx: Context, owner: Value, name: str) -> Constant | None:
    """Return a method such as `__add__` of a value's class, if it is written in Python."""
    found = class_attribute(ctx, owner.type, name)
    return Constant(found) if isinstance(found, FunctionType | Wrapper) else None


def rely_on(ctx: Context, owner: type | dict[str, Any], *names: str) -> bool:
    """Take members of a class or a module of PyOpenCL's as constant.

    Returns whether the trace goes on, which it does not if one has been patched.
    """
    for name in names:
        ctx.recorder.rely_on(owner, name)
    return not ctx.recorder.aborted


def is_ordinary(kind: type, *, frozen: bool = False) -> bool:
    """Return whether an instance of a class is no more than its dict."""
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


def is_sealed(kind: type) -> bool:
    """Return whether a class and its methods are taken never to change."""
    is_immutable = bool(kind.__flags__ & _IMMUTABLE_TYPE) and not kind.__dictoffset__
    return is_immutable or kind in DICTS or module_of(kind).partition(".")[0] in _SEALED_PACKAGES


def is_computed(found: Any) -> bool:
    """Return whether reading a class's attribute runs code that may do anything."""
    return hasattr(type(found), "__get__") and not isinstance(found, METHODS + _PLAIN_DESCRIPTORS)


@lru_cache(maxsize=4096)
def _about_sealed(kind: type, name: str) -> tuple[Any, set[str]]:
    return lookup(kind, name), _attribute_hooks(kind)


def _attribute_hooks(kind: type) -> set[str]:
    if kind in (*ProxyTypes, super):
        return {"__getattribute__"}
    hooks = {"__getattr__", "__getattribute__", "__setattr__"}
    return {n for n in hooks if type(lookup(kind, n)) not in (WrapperDescriptorType, object)}
