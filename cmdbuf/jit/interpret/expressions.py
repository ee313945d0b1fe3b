"""The interpreter for the expressions of an inlined call."""

import ast
from collections.abc import Iterator
from functools import partial
from itertools import starmap
from types import BuiltinFunctionType, FunctionType, MethodType, WrapperDescriptorType
from typing import Any

import pyopencl as cl

from cmdbuf.jit.data import DICTS, lookup
from cmdbuf.jit.interpret.iteration import Iteration, Stopped, has_star, takes_items
from cmdbuf.jit.interpret.source import Function
from cmdbuf.jit.interpret.variables import Scope
from cmdbuf.jit.ir import Opcode, attribute_of
from cmdbuf.jit.models.python import builtins
from cmdbuf.jit.models.python.attributes import (
    get_attribute,
    set_attribute,
)
from cmdbuf.jit.models.python.classes import class_attribute
from cmdbuf.jit.models.python.containers import (
    contents_of,
    get_item,
    iterate,
    set_item,
)
from cmdbuf.jit.models.python.operators import (
    BINARY,
    UNARY,
    binary_op,
    contains,
    is_same,
    truth_of,
    unary_op,
)
from cmdbuf.jit.trace.evaluation import applied
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Keywords,
    Method,
    Value,
    Variable,
    Virtual,
    tuple_of,
)

_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Expressions(Iteration):
    """Evaluates expressions. The method `_x` is for those of the type `ast.X`."""

    def assign(self, target: ast.expr, value: Value, scope: Scope, *, binds: bool = False) -> None:
        """Assign a value to a target. With `binds`, names are the comprehension's own."""
        ctx = self.ctx
        match target:
            case ast.Name() if binds:
                scope[target.id] = value
            case ast.Name():
                self.set_name(target.id, value)
            case ast.Attribute():
                set_attribute(ctx, self.value(target.value, scope), target.attr, value)
            case ast.Subscript():
                owner, key = self.value(target.value, scope), self.value(target.slice, scope)
                set_item(ctx, owner, key, value)
            case ast.Tuple() | ast.List():
                self.unpack(target.elts, self.unpackable(value), scope, binds=binds)

    def value(self, node: ast.expr, scope: Scope) -> Value:
        if type(node) is ast.Name and not scope and node.id in self.locals:  # as two in five are
            return self.locals[node.id]
        try:
            value = _RULES[type(node)](self, node, scope)
        except StopIteration as error:
            raise Stopped(error) from None
        if self._watch.watched:
            self.ctx.lifetimes.let_go()
        return value

    def test(self, node: ast.expr, scope: Scope) -> bool:
        """Return the truth of a condition, without asking any value for its truth twice."""
        if isinstance(node, ast.BoolOp):
            combine = all if isinstance(node.op, ast.And) else any
            return combine(self.test(each, scope) for each in node.values)
        return truth_of(self.ctx, self.value(node, scope))

    def function(self, node: Function, scope: Scope) -> Value:
        """Return the virtual function that a `def` or a `lambda` makes."""
        code, arguments = self.definition.inner[node], node.args
        defaults = [self.value(each, scope) for each in arguments.defaults]
        pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        by_keyword = {name.arg: self.value(each, scope) for name, each in pairs if each}
        cells = [self.cells[name] for name in code.co_freevars]
        parts = {
            "__code__": Constant(code),
            "__globals__": self.globals,
            "__builtins__": self.built_ins,
            "__defaults__": tuple_of(defaults) if defaults else NONE,
            "__kwdefaults__": Virtual(dict, by_keyword) if by_keyword else NONE,
            "__closure__": tuple_of(cells) if cells else NONE,
        }
        return Virtual(FunctionType, parts)

    _lambda = function

    def _constant(self, node: ast.Constant, scope: Scope) -> Value:
        return Constant(node.value)

    def _name(self, node: ast.Name, scope: Scope) -> Value:
        return scope.get(node.id) or self.name(node.id)

    def _namedexpr(self, node: ast.NamedExpr, scope: Scope) -> Value:
        self.set_name(node.target.id, value := self.value(node.value, scope))
        return value

    def _attribute(self, node: ast.Attribute, scope: Scope) -> Value:
        match node.value:
            case ast.Call(func=ast.Name(id="super"), args=[]):
                return self._inherited(node.attr)
        owner = self.value(node.value, scope)
        found = get_attribute(self.ctx, owner, node.attr)
        if owner.type is cl.Program and node is self._callee and isinstance(found, Constant):
            self.ctx.objects.note_unseen(found.example)  # as in `program.name(...)`
        return found

    def _inherited(self, name: str) -> Value:
        ctx, recorder = self.ctx, self.ctx.recorder
        kind, owner = (
            recorder.specialize(self.name("__class__")),
            self.name(self.definition.code.co_varnames[0]),
        )
        later = recorder.query(lambda: owner.type.__mro__)
        for base in later[later.index(kind.example) + 1 :] if kind.example in later else ():
            if recorder.guard(
                Opcode.CONTAINS(Constant(name), attribute_of(Constant(base), "__dict__"))
            ):
                if isinstance(found := class_attribute(ctx, base, name), FunctionType):
                    return Method(Constant(found), owner, [])
                break
        return ctx.graph_break(f"super().{name}", attribute_of(applied(super, kind, owner), name))

    def _subscript(self, node: ast.Subscript, scope: Scope) -> Value:
        return get_item(self.ctx, self.value(node.value, scope), self.value(node.slice, scope))

    def _slice(self, node: ast.Slice, scope: Scope) -> Value:
        parts = node.lower, node.upper, node.step
        return builtins.slice_of([self.value(each, scope) if each else NONE for each in parts])

    def _tuple(self, node: ast.Tuple, scope: Scope) -> Value:
        return tuple_of(self._spread(node.elts, scope))

    def _list(self, node: ast.List, scope: Scope) -> Value:
        parts: list[Value] = []
        for each in node.elts:
            match each:
                case ast.Starred(value=ast.Name() | ast.Attribute()):
                    parts += contents_of(self.ctx, self.value(each.value, scope))
                case _:
                    parts += self._spread([each], scope)
        return Virtual(list, parts)

    def _listcomp(self, node: ast.ListComp | ast.SetComp, scope: Scope) -> Value:
        if not isinstance(first := self._first_items(node, scope), Iterator):
            return first
        scopes = self._scopes(node.generators, scope, first)
        made = Virtual(list, [self.value(node.elt, inner) for inner in scopes])
        return made if isinstance(node, ast.ListComp) else self.ctx.call(Constant(set), [made])

    _setcomp = _listcomp

    def _set(self, node: ast.Set, scope: Scope) -> Value:
        return self.ctx.call(Constant(set), [Virtual(list, self._spread(node.elts, scope))])

    def _dict(self, node: ast.Dict, scope: Scope) -> Value:
        ctx, result = self.ctx, Virtual(dict, {})
        for key, value in zip(node.keys, node.values, strict=True):
            if key:
                set_item(ctx, result, self.value(key, scope), self.value(value, scope))
                continue
            if (other := self.value(value, scope)).type not in DICTS:
                other = ctx.graph_break("**", applied(as_dict, other))
            for each in iterate(ctx, other):
                set_item(ctx, result, each, get_item(ctx, other, each))
        return result

    def _dictcomp(self, node: ast.DictComp, scope: Scope) -> Value:
        if not isinstance(first := self._first_items(node, scope), Iterator):
            return first
        result = Virtual(dict, {})
        for inner in self._scopes(node.generators, scope, first):
            set_item(self.ctx, result, self.value(node.key, inner), self.value(node.value, inner))
        return result

    def _call(self, node: ast.Call, scope: Scope) -> Value:
        self._callee = node.func
        function = self.value(node.func, scope)
        if takes_items(function, node):
            return self._call_on_items(function, node, scope)
        if (spread := _only_starred(node)) and _is_native_object(function):
            # It may keep the very tuple. And no trace is then needed for each length.
            given = function, self.value(spread, scope)
            function = self.ctx.graph_break("*", applied(with_arguments, *given))
            return self.ctx.call(function, [])
        parts, keywords = [function, *self._spread(node.args, scope)], self._keywords(node, scope)
        if has_star(node):
            return self.ctx.call(function, parts[1:], keywords)
        del function
        self.scope = scope
        try:
            return self.call_giving_up(parts, keywords)
        finally:
            self.scope = {}

    def call_giving_up(self, parts: list[Value], keywords: Keywords) -> Value:
        """Call `parts[0]` with the rest. As in Python, it may free them before it returns."""
        if isinstance(parts[0], Method):
            parts[:1] = parts[0][:2]
        function = parts.pop(0)
        call = self.ctx.call_giving_up if function.type is FunctionType else self.ctx.call
        return call(function, parts, keywords)

    def _binop(self, node: ast.BinOp, scope: Scope) -> Value:
        left, right = self.value(node.left, scope), self.value(node.right, scope)
        return binary_op(self.ctx, BINARY[type(node.op)], left, right)

    def _unaryop(self, node: ast.UnaryOp, scope: Scope) -> Value:
        if isinstance(node.op, ast.Not):
            return Constant(not self.test(node.operand, scope))
        return unary_op(self.ctx, UNARY[type(node.op)], self.value(node.operand, scope))

    def _boolop(self, node: ast.BoolOp, scope: Scope) -> Value:
        for each in node.values[:-1]:
            if truth_of(self.ctx, value := self.value(each, scope)) == isinstance(node.op, ast.Or):
                return value
            del value
            self.ctx.lifetimes.let_go()
        return self.value(node.values[-1], scope)

    def _ifexp(self, node: ast.IfExp, scope: Scope) -> Value:
        return self.value(node.body if self.test(node.test, scope) else node.orelse, scope)

    def _compare(self, node: ast.Compare, scope: Scope) -> Value:
        ctx, left = self.ctx, self.value(node.left, scope)
        for op, other in zip(node.ops, node.comparators, strict=True):
            right = self.value(other, scope)
            if isinstance(op, ast.Is | ast.IsNot):
                result: Value = Constant(is_same(ctx, left, right) == isinstance(op, ast.Is))
            elif isinstance(op, ast.In | ast.NotIn):
                result = Constant(contains(ctx, right, left) == isinstance(op, ast.In))
            else:
                result = binary_op(ctx, BINARY[type(op)], left, right)
            if other is node.comparators[-1] or not truth_of(ctx, result):
                break
            left = right
        return result

    def _joinedstr(self, node: ast.JoinedStr, scope: Scope) -> Value:
        parts = tuple_of([self.value(each, scope) for each in node.values])
        return self.ctx.call(Constant(str.join), [Constant(""), parts])

    def _formattedvalue(self, node: ast.FormattedValue, scope: Scope) -> Value:
        value = self.value(node.value, scope)
        if node.conversion in _CONVERSIONS:
            value = self.ctx.call(Constant(_CONVERSIONS[node.conversion]), [value])
        spec = self.value(node.format_spec, scope) if node.format_spec else Constant("")
        return self.ctx.call(Constant(format), [value, spec])


def rules_in(owner: type, prefix: str, base: type[ast.AST]) -> dict[type, Any]:
    """Return a class's method for each type of syntax node."""
    names = {kind: prefix + kind.__name__.lower() for kind in base.__subclasses__()}
    return {kind: getattr(owner, name) for kind, name in names.items() if hasattr(owner, name)}


_RULES = rules_in(Expressions, "_", ast.expr)


def as_dict(mapping: Any) -> dict[Any, Any]:
    """Return `{**mapping}`."""
    return {**mapping}


def with_arguments(function: Any, args: Any) -> Any:
    """Return a native callable that does `function(*args)`, with that very tuple."""
    return starmap(function, [args]).__next__


def _only_starred(node: ast.Call) -> ast.expr | None:
    match [*node.args, *node.keywords]:
        case [ast.Starred(value=ast.Name() as name)]:
            return name
    return None


def _is_native_object(function: Value) -> bool:
    """Return whether it is a callable of an extension module's own type."""
    is_native = type(lookup(function.type, "__call__")) is WrapperDescriptorType
    is_known = function.type in (FunctionType, MethodType, BuiltinFunctionType, partial)
    return isinstance(function, Variable) and is_native and not is_known
