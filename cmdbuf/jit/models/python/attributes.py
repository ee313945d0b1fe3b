"""Python's rules for attributes and names, on the tracer's values.

Whatever is not plainly a load or a store is a graph break: a replay asks the real object again.
"""

from contextlib import suppress
from enum import Enum
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NoReturn
from weakref import ProxyTypes

import pyopencl as cl
from pyopencl.array import Array

from cmdbuf.jit.data import DICTS, MISSING, lookup, module_of
from cmdbuf.jit.ir import Expr, Opcode, attribute_of
from cmdbuf.jit.models.context import Context
from cmdbuf.jit.models.python.classes import (
    METHODS,
    about_class,
    class_attribute,
    is_computed,
    is_sealed,
    rely_on,
)
from cmdbuf.jit.patches import is_pyopencls
from cmdbuf.jit.profile import Wrapper
from cmdbuf.jit.trace.effects import Reference
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.finalizers import slot_value
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Method,
    Value,
    Variable,
    Virtual,
    concrete,
    current,
    is_plain,
    path_of,
)

_KNOWN_NATIVES = "builtins", "functools", "numpy", "pyopencl"
_UNCHANGING_HANDLES = (cl.CommandQueue, cl.Context, cl.Device, cl.Platform, cl.Kernel)


def get_attribute(ctx: Context, owner: Value, name: str) -> Value:
    """Return `owner.name`."""
    owner = current(owner)
    kind, is_trusted = owner.type, ctx.stack.rules.trusts_constants
    if name == "__class__" and kind not in ProxyTypes:
        return Constant(kind)
    if not isinstance(owner, Virtual):
        if is_trusted and (known := ctx.effects.trusted_attributes.get((id(owner), name))):
            return known[1]
    elif isinstance(owner.parts, dict) and kind not in DICTS:
        if name in owner.parts:
            return owner.parts[name]
    elif name in getattr(kind, "_fields", ()):
        return owner.parts[kind._fields.index(name)]  # type: ignore[attr-defined]
    path = f"{path_of(owner)}.{name}"
    if issubclass(kind, (ModuleType, type)):
        if not is_trusted and ctx.recorder.query(lambda of: _runs_code(of, name), owner):
            return ctx.graph_break(path, attribute_of(owner, name))
        return _member(ctx, owner, name, path)
    if name == "__wrapped__" and issubclass(kind, Wrapper):
        return _member(ctx, owner, name, path)
    found = _of_instance(ctx, owner, name, path)
    return found or ctx.graph_break(path, attribute_of(owner, name))


def _of_instance(ctx: Context, owner: Value, name: str, path: str) -> Value | None:
    """Return an attribute of an instance, or None if only asking the real object would tell."""
    kind = owner.type
    found, hooks = about_class(ctx, kind, name)
    is_hooked = "__getattribute__" in hooks or (found is MISSING and "__getattr__" in hooks)
    if is_hooked and "__getattribute__" not in hooks and _has_own(ctx, owner, name, path):
        is_hooked = False
    if kind is cl.Program and isinstance(owner, Constant) and is_hooked:
        return _kernel_of(ctx, owner, name, path)
    if is_hooked or name == "__dict__":
        return None
    if isinstance(found, METHODS):
        return _method(ctx, owner, name, found, path)
    if type(found) is staticmethod and is_sealed(kind):
        return Constant(found.__func__, path)
    if type(found) is property and found.fget:
        if isinstance(owner, Constant) and kind in _UNCHANGING_HANDLES:
            return ctx.recorder.fold(attribute_of(owner, name), path)
        return _property(ctx, owner, name, hooks)
    if is_computed(found) and not (issubclass(kind, Enum) and name in ("name", "value")):
        return None
    if isinstance(owner, Constant | Variable):
        is_native = type(found) in (GetSetDescriptorType, MemberDescriptorType)
        if (
            is_native
            and not hasattr(found.__objclass__, "__slots__")
            and module_of(found.__objclass__).partition(".")[0] not in _KNOWN_NATIVES
        ):
            ctx.recorder.host_arrays.before_any()  # as the `value` of a ctypes view does
        if ctx.stack.try_depth and found is MISSING and has_attribute(ctx, owner, name) is False:
            raise_missing(ctx, AttributeError, attribute_of(owner, name))
        return _member(ctx, owner, name, path)
    if isinstance(owner, Virtual) and kind is slice:
        return owner.parts[("start", "stop", "step").index(name)]
    if isinstance(owner, Virtual) and found is not MISSING and not hasattr(found, "__set__"):
        return _member(ctx, Constant(kind), name, path)
    return None


def _runs_code(owner: type | ModuleType, name: str) -> bool:
    """Return whether reading an attribute of a class or a module may do anything."""
    if isinstance(owner, ModuleType):
        is_missing = name not in vars(owner) and not hasattr(ModuleType, name)
        return type(owner) is ModuleType and is_missing and "__getattr__" in vars(owner)
    own, of_metaclass = lookup(owner, name), lookup(type(owner), name)
    return (is_computed(own) or is_computed(of_metaclass)) and not isinstance(own, property)


def raise_missing(ctx: Context, kind: type[Exception], load: Expr) -> NoReturn:
    """Raise the error of a load that a guard has shown to fail."""
    ctx.recorder.check(load)
    raise kind  # on a resumption. The first trace caught it, and did not look at it


def _kernel_of(ctx: Context, program: Constant, name: str, path: str) -> Value | None:
    """Return `program.name`. Each is a new kernel, but one serves until the program gets it."""
    recorder, site = ctx.recorder, f"{path} at {ctx.recorder.line}"
    if not recorder.query(lambda: recorder.profile.is_steady(site, None, 1)):
        return None
    rely_on(ctx, cl.Program, "__getattr__")
    _member(ctx, program, "_prg", path)  # which another build replaces
    kernel = recorder.fold(attribute_of(program, name), name)
    if kernel.type is cl.Kernel:
        ctx.objects.shared_kernels[kernel.example] = site
    return kernel


def _property(ctx: Context, owner: Value, name: str, hooks: set[str]) -> Value:
    try:
        getter = Constant(class_attribute(ctx, owner.type, name).fget, f"{path_of(owner)}.{name}")
        return ctx.call(getter, [owner])
    except AttributeError:
        if "__getattr__" not in hooks:
            raise
    ctx.stack.errors.clear()
    fallback = Constant(class_attribute(ctx, owner.type, "__getattr__"))
    return ctx.call(fallback, [owner, Constant(name)])


def _has_own(ctx: Context, owner: Value, name: str, path: str) -> bool:
    """Return whether an attribute is in the instance's dict, so that `__getattr__` is not asked."""
    if not isinstance(owner, Variable) or not owner.type.__dictoffset__:
        return False
    is_own = Opcode.CONTAINS(Constant(name), attribute_of(owner, "__dict__"))
    return bool(ctx.recorder.guard(is_own, f"`{path}` is an ordinary attribute"))


def is_frozen(ctx: Context, value: Value) -> bool:
    """Return whether a value is constant, and its parts are too."""
    if not isinstance(value, Constant) or ctx.stack.rules.trusts_constants:
        return isinstance(value, Constant)
    return value.type is tuple or (is_plain(value) and not issubclass(value.type, Enum))


def _member(ctx: Context, owner: Value, name: str, path: str) -> Value:
    """Return an attribute that is simply stored."""
    member = _loaded_member(ctx, owner, name, path)
    if ctx.stack.rules.trusts_constants:
        ctx.effects.trusted_attributes[id(owner), name] = owner, member
    return member


def _loaded_member(ctx: Context, owner: Value, name: str, path: str) -> Value:
    if is_frozen(ctx, owner):
        space = concrete(owner)
        if owner.type is ModuleType and is_pyopencls(space.__name__):
            rely_on(ctx, vars(space), name)
        elif issubclass(owner.type, type):
            rely_on(ctx, space, name)
        return ctx.recorder.fold(attribute_of(owner, name), path)
    if name in ("real", "imag", "T", "start", "stop") and is_plain(owner):
        return ctx.recorder.compute(attribute_of(owner, name))
    loaded = ctx.effects.read(Reference(owner, Constant(name), is_attribute=True), path)
    is_events = name == "events" and issubclass(owner.type, Array)
    if is_events and isinstance(loaded, Variable) and loaded.type is list:
        ctx.events.of_arrays.add(loaded.var)
    return loaded


def _method(ctx: Context, owner: Value, name: str, found: Any, path: str) -> Value:
    """Return a class's function bound to an instance, unless the instance has its own."""
    if isinstance(owner, Virtual):
        class_attribute(ctx, owner.type, name)
    elif not is_sealed(owner.type):
        if stored := ctx.effects.stored_at(Reference(owner, Constant(name), is_attribute=True)):
            return stored
        bound = attribute_of(owner, name)
        function = applied(getattr, bound, Constant("__func__"), Constant(0))
        is_same = Opcode.AND(
            Opcode.IS(function, Constant(found)), Opcode.IS(attribute_of(bound, "__self__"), owner)
        )
        if not ctx.recorder.guard(is_same, f"`{path}` is the same method"):
            return _member(ctx, owner, name, path)
    return Method(Constant(found, path), owner, [])


def cell_contents(ctx: Context, cell: Value, name: str) -> Value | None:
    """Return what a cell holds, or None if it is empty."""
    cell = current(cell)
    if not isinstance(cell, Virtual):
        with suppress(ValueError):
            return _member(ctx, cell, "cell_contents", name)
        ctx.recorder.abort(f"`{name}` has no value")
        return None
    return cell.parts.get("cell_contents")


def get_global(ctx: Context, namespace: Constant, built_ins: Constant, name: str) -> Value:
    """Return a global variable, or else a built-in."""
    recorder, effects, is_trusted = ctx.recorder, ctx.effects, ctx.stack.rules.trusts_constants
    if is_trusted and (known := effects.trusted_globals.get((id(namespace.example), name))):
        return known
    key, holder = Constant(name), namespace
    if not recorder.query(lambda: name in namespace.example):
        if stored := effects.stored_at(Reference(namespace, key)):
            return stored
        if not is_trusted:
            recorder.guard(Opcode.CONTAINS(key, namespace), f"`{name}` is not a global")
        holder = built_ins
        if not recorder.query(lambda: name in holder.example):
            raise NameError(f"name '{name}' is not defined", name=name)
    found = recorder.fold(Opcode.GET_ITEM(holder, key), name) if is_trusted else NONE
    if found.example is None:  # in PyOpenCL that is a hook, which the program may set
        return effects.read(Reference(holder, key), name)
    if holder is namespace:
        rely_on(ctx, namespace.example, name)
    return effects.trusted_globals.setdefault((id(namespace.example), name), found)


def has_attribute(ctx: Context, owner: Value, name: str) -> bool | None:
    """Return `hasattr(owner, name)`, or None if only asking the real object would tell."""
    owner = current(owner)
    kind = owner.type
    found, hooks = about_class(ctx, kind, name)
    if hooks & {"__getattr__", "__getattribute__"} or isinstance(owner, Method):
        return None
    if is_computed(found):
        return None
    if isinstance(owner, Virtual):
        is_own = isinstance(owner.parts, dict) and kind not in DICTS and name in owner.parts
        return is_own or class_attribute(ctx, kind, name) is not MISSING
    if ctx.effects.stored_at(Reference(owner, Constant(name), is_attribute=True)):
        return True
    return ctx.recorder.guard(applied(hasattr, owner, Constant(name)))


def set_attribute(ctx: Context, owner: Value, name: str, value: Value) -> None:
    """Do `owner.name = value`."""
    owner, key = current(owner), Constant(name)
    kind = owner.type
    found, hooks = about_class(ctx, kind, name)
    is_slot = type(found) is MemberDescriptorType and hasattr(found.__objclass__, "__slots__")
    is_in_dict = kind.__dictoffset__ and not hasattr(type(found), "__set__")
    hides_method = isinstance(found, METHODS)  # whose guard a loop takes to hold throughout
    if hooks & {"__setattr__", "__getattribute__"} or issubclass(kind, type) or hides_method:
        pass
    elif type(found) is property and found.fset:
        ctx.call(Constant(class_attribute(ctx, kind, name).fset), [owner, value])
        return
    elif isinstance(owner, Virtual):
        if kind is CellType or (is_in_dict and kind not in (FunctionType, *DICTS)):
            owner.parts[name] = value
            return
    elif (is_slot or is_in_dict or kind is CellType) and not isinstance(owner, Method):
        in_dict = applied(dict.get, attribute_of(owner, "__dict__"), key)
        peek = applied(slot_value, owner, key) if is_slot or kind is CellType else in_dict
        ctx.lifetimes.replace(Reference(owner, key, is_attribute=True), value, peek, resizes=True)
        return
    ctx.graph_break(f"a store to {path_of(owner)}.{name}", applied(setattr, owner, key, value))
