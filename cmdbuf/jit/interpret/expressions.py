"""The interpreter for the names and the expressions of an inlined call."""

import ast
import builtins as python
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, starmap
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, WrapperDescriptorType
from typing import Any

import pyopencl as cl

from cmdbuf.jit.data import DICTS, MISSING, lookup
from cmdbuf.jit.interpret.context import FrameContext
from cmdbuf.jit.interpret.outlining import cell_with, function_for, outlined_comprehension
from cmdbuf.jit.interpret.source import CONSUMERS, Comprehension, Definition, Function
from cmdbuf.jit.interpret.sources import Lazy, Numbered, Source, Zipped
from cmdbuf.jit.interpret.unrolling import MOST_OBJECTS, may_outline
from cmdbuf.jit.ir import Effect, Opcode, attribute_of
from cmdbuf.jit.models.python import builtins, iterables
from cmdbuf.jit.models.python.attributes import (
    cell_contents,
    get_attribute,
    get_global,
    set_attribute,
)
from cmdbuf.jit.models.python.classes import class_attribute
from cmdbuf.jit.models.python.containers import (
    contents_of,
    get_item,
    iterate,
    keywords_of,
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
    concrete,
    current,
    path_of,
    tuple_of,
)

Scope = Keywords  # the variables of the comprehensions around an expression
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Stopped(Exception):
    """Carries the program's StopIteration through our generators, which would change it."""


class Expressions:
    """The variables of one call. The method `_x` evaluates an expression of the type `ast.X`."""

    def __init__(
        self, ctx: FrameContext, definition: Definition, namespace: Constant, bound: Keywords,
        closure: Keywords, built_ins: Constant,
    ) -> None:  # fmt: skip
        self.ctx, self.definition, self.globals = ctx, definition, namespace
        self.built_ins, self._watch = built_ins, ctx.recorder.watch
        self.locals: Keywords = {}
        self.scope: Scope = {}  # of the call that it is making
        self.exits: list[Value] = []  # of the `with` blocks that it is in
        self._callee: ast.expr | None = None  # of the latest call
        self.is_kept = False  # by a generator, which may outlive the call
        self.cells = closure | {name: Virtual(CellType, {}) for name in definition.cells}
        if not self.cells and not ctx.stack.rules.is_observable:
            self.locals.update(bound)
            bound.clear()
        while bound:
            self.set_name(*bound.popitem())

    def name(self, name: str) -> Value:
        """Return the value of a local, a free or a global variable."""
        ctx = self.ctx
        if name in self.locals:
            return self.locals[name]
        if name in self.cells and (contents := cell_contents(ctx, self.cells[name], name)):
            return contents
        if name in self.definition.code.co_freevars:
            raise NameError(
                f"cannot access free variable '{name}' where it is not associated with a value in "
                "enclosing scope",
                name=name,
            )
        if name in self.definition.locals:
            raise UnboundLocalError(
                f"cannot access local variable '{name}' where it is not associated with a value"
            )
        return get_global(ctx, self.globals, self.built_ins, name)

    def variables(self) -> Keywords:
        """Return what `locals()` would hold."""
        found = dict(self.locals)
        for name, cell in self.cells.items():
            if not isinstance(cell := current(cell), Virtual):
                with suppress(ValueError):  # it is empty
                    found[name] = Constant(concrete(cell).cell_contents)
            elif cell.parts:
                found[name] = cell.parts["cell_contents"]
        return found | self.scope

    def clear(self) -> None:
        """Drop the variables in Python's order, which finalizers show."""
        if self.is_kept:
            return
        code = self.definition.code
        names = dict.fromkeys(code.co_varnames + code.co_cellvars)
        for name in reversed(names) if sys.version_info >= (3, 14) else names:
            self.locals.pop(name, None)
            self.cells.pop(name, None)
        self.locals.clear()

    def set_name(self, name: str, value: Value) -> None:
        """Assign a local, a free or a global variable."""
        if value.type is cl.Event and self.ctx.stack.rules.is_observable:
            self.ctx.device.note_named(value)
        if name in self.cells:
            set_attribute(self.ctx, self.cells[name], "cell_contents", value)
        elif name in self.definition.locals:
            self.locals[name] = value
        else:
            set_item(self.ctx, self.globals, Constant(name), value)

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

    def unpackable(self, value: Value) -> Iterator[Value]:
        if all(
            class_attribute(self.ctx, value.type, n) is MISSING for n in ("__iter__", "__getitem__")
        ):
            raise TypeError(f"cannot unpack non-iterable {value.type.__name__} object")
        return iterate(self.ctx, value)

    @staticmethod
    def exactly(wanted: int, items: Iterator[Value], *, or_more: bool = False) -> list[Value]:
        """Return the items to unpack, or raise Python's error if their number is wrong."""
        values = list(items if or_more else islice(items, wanted + 1))
        if len(values) < wanted:
            expected = f"at least {wanted}" if or_more else wanted
            raise ValueError(
                f"not enough values to unpack (expected {expected}, got {len(values)})"
            )
        if len(values) > wanted and not or_more:
            raise ValueError(f"too many values to unpack (expected {wanted})")
        return values

    def unpack(
        self, targets: list[ast.expr], items: Iterator[Value], scope: Scope, *, binds: bool = False
    ) -> None:
        """Assign items to targets, of which one may have a star."""
        stars = [at for at, each in enumerate(targets) if isinstance(each, ast.Starred)]
        wanted = len(targets) - len(stars)
        values = self.exactly(wanted, items, or_more=bool(stars))
        for at in stars:
            rest = slice(at, at + len(values) - wanted)
            values[rest] = [Virtual(list, values[rest])]
        for target, value in zip(targets, values, strict=True):
            plain = target.value if isinstance(target, ast.Starred) else target
            self.assign(plain, value, scope, binds=binds)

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

    def items(self, node: ast.expr, scope: Scope) -> Iterator[Value]:
        """Iterate over an expression, without making a generator or a zip for it."""
        return self.iteration(node, scope)[0]

    def iteration(self, node: ast.expr, scope: Scope) -> tuple[Iterator[Value], Source | None]:
        """Return the items of an expression, and their source if Python could take it over."""
        ctx = self.ctx
        if isinstance(node, ast.GeneratorExp):
            return self._generated(node, self._scopes(node.generators, scope)), None
        if not isinstance(node, ast.Call) or _has_generator(node):
            return _with_items(Source(ctx, self.value(node, scope)))
        function = self.value(node.func, scope)
        if source := self._combined(function, node, scope):
            return _with_items(source)
        args, keywords = self._spread(node.args, scope), self._keywords(node, scope)
        try:
            whole = Source(ctx, args[0]) if len(args) == 1 else None
            is_long = whole and may_outline(ctx) and (whole.length() or 0) > MOST_OBJECTS
            if not is_long and (items := iterables.lazily(ctx, function, args, keywords)):
                return items, None
            return _with_items(Source(ctx, ctx.call(function, args, keywords)))
        except StopIteration as error:
            raise Stopped(error) from None

    def _combined(self, function: Value, node: ast.Call, scope: Scope) -> Source | None:
        """Return the source for a plain call of `zip` or `enumerate`, or else evaluate nothing."""
        if not isinstance(function, Constant) or _has_star(node) or not may_outline(self.ctx):
            return None
        names, options = [each.arg for each in node.keywords], [e.value for e in node.keywords]
        if function.example is enumerate:
            options += node.args[1:]
        literals: list[Any] = [each.value for each in options if isinstance(each, ast.Constant)]
        if len(literals) < len(options) or not node.args:
            return None
        if function.example is zip and names in ([], ["strict"]):
            parts = [self._source(each, scope) for each in node.args]
            return Zipped(parts, self._keywords(node, scope))
        is_numbered = function.example is enumerate and names in ([], ["start"])
        if is_numbered and [*map(type, literals)] in ([], [int]):
            return Numbered(self._source(node.args[0], scope), *literals or [0])
        return None

    def _source(self, node: ast.expr, scope: Scope) -> Source:
        items, source = self.iteration(node, scope)
        return source or Lazy(items)

    def _first_items(self, node: Comprehension, scope: Scope) -> Iterator[Value] | Value:
        """Return the items of a comprehension's first `for`, or else its value, as Python has it.

        That is for one too long to unroll.
        """
        ctx, (items, source) = self.ctx, self.iteration(node.generators[0].iter, scope)
        if not (source and may_outline(ctx) and (source.length() or 0) > MOST_OBJECTS):
            return items
        code = outlined_comprehension(node, self.definition, tuple(scope))
        if code is None or not source.can_be_handed_over:
            return items
        rest = self.rest_of(source, 0)
        cells = self.cells_for(code.co_freevars) | {k: cell_with(v) for k, v in scope.items()}
        call = Opcode.CALL(function_for(code, self.globals, cells), rest)
        return ctx.graph_break("a comprehension that it runs faster than a replay would", call)

    def rest_of(self, source: Source, taken: int) -> Value:
        """Return a real iterator over a source's other items."""
        source.prepare()
        self.ctx.effects.commit()
        return self.ctx.recorder.make(source.rest(taken), Effect.NEW_OBJECT, "the other items")

    def cells_for(self, names: Iterable[str]) -> Keywords:
        """Return the cell of each variable, or else a new one with its value."""
        return {name: self.cells.get(name) or cell_with(self.locals.get(name)) for name in names}

    def _generated(self, node: ast.GeneratorExp, scopes: Iterator[Scope]) -> Iterator[Value]:
        try:
            for scope in scopes:
                yield self.value(node.elt, scope)
        except Stopped as stopped:
            raise RuntimeError("generator raised StopIteration") from stopped.args[0]

    def _scopes(
        self, loops: list[ast.comprehension], outer: Scope, given: Iterator[Value] | None = None
    ) -> Iterator[Scope]:
        """Return the scope of each pass. The items of the first loop may be `given`."""
        first, scope = given or self.items(loops[0].iter, outer), dict(outer)

        def passes() -> Iterator[Scope]:
            for each in first:
                self.assign(loops[0].target, each, scope, binds=True)
                if all(self.test(condition, scope) for condition in loops[0].ifs):
                    yield from self._scopes(loops[1:], scope) if loops[1:] else [scope]

        return passes()

    def _spread(self, nodes: list[ast.expr], scope: Scope) -> list[Value]:
        values: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.items(node.value, scope)
            else:
                values.append(self.value(node, scope))
        return values

    def _keywords(self, node: ast.Call, scope: Scope) -> Keywords:
        keywords: Keywords = {}
        for each in node.keywords:
            value = self.value(each.value, scope)
            more = {each.arg: value} if each.arg else keywords_of(self.ctx, value)
            if twice := keywords.keys() & more.keys():
                raise TypeError(f"got multiple values for keyword argument {min(twice)!r}")
            keywords |= more
        return keywords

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
        is_consumer = isinstance(function, Constant) and id(function.example) in _CONSUMERS
        if _has_generator(node) or (is_consumer and _has_iterator(node)):
            return self._call_on_items(function, node, scope)
        if (spread := _only_starred(node)) and _is_native_object(function):
            # It may keep the very tuple. And no trace is then needed for each length.
            given = function, self.value(spread, scope)
            function = self.ctx.graph_break("*", applied(with_arguments, *given))
            return self.ctx.call(function, [])
        parts, keywords = [function, *self._spread(node.args, scope)], self._keywords(node, scope)
        if _has_star(node):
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

    def _call_on_items(self, function: Value, node: ast.Call, scope: Scope) -> Value:
        """Make a call whose first argument is a generator or an iterator that is not yet made."""
        ctx, source = self.ctx, node.args[0]
        # An outlined generator has copies of the variables, so none may change while it lasts.
        is_used_up = isinstance(function, Constant) and id(function.example) in _CONSUMERS
        is_used_up &= not any(type(each) is ast.NamedExpr for each in ast.walk(node))
        is_generator = is_used_up and isinstance(source, ast.GeneratorExp)
        items = self._first_items(source, scope) if is_generator else self.items(source, scope)  # type: ignore[arg-type]
        rest, keywords = self._spread(node.args[1:], scope), self._keywords(node, scope)
        if not isinstance(items, Iterator):
            return ctx.residual_call(function, [items, *rest], keywords)
        if is_generator and isinstance(source, ast.GeneratorExp):
            items = self._generated(source, self._scopes(source.generators, scope, items))
        if result := iterables.consumed(ctx, function, items, rest, keywords):
            return result
        is_listed = ctx.stack.rules.has_short_lists or not _has_generator(node)
        taken = list[Value]()
        if not is_listed and not iterables.take_all(function, items, keywords, taken):
            first = self._real_generator(chain(taken, items), path_of(function))
        else:
            first = Virtual(list, [*taken, *items])
        return ctx.call(function, [first, *rest], keywords)

    def _real_generator(self, items: Iterator[Value], callee: str) -> Value:
        """Return a generator that evaluates each item when it is asked. No replay can have one."""
        self.is_kept = True
        self.ctx.recorder.abort(
            f"it passes a generator expression to {callee}()", is_permanent=True
        )
        return self.real_items(items)

    def real_items(self, items: Iterator[Value]) -> Value:
        """Return a generator of the real objects for some values. The trace has to be aborted."""
        ctx = self.ctx

        def generate() -> Iterator[Any]:
            yield from map(self.real, items)
            ctx.effects.end_fragment()

        return ctx.recorder.variable(generate(), "a generator")

    def real(self, value: Value) -> Any:
        """Return the real object for a value. The trace has to be aborted: a replay lacks it."""
        self.ctx.effects.end_fragment()
        return concrete(self.ctx.objects.materialize(value))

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
_CONSUMERS = {id(getattr(python, name)) for name in CONSUMERS}


def as_dict(mapping: Any) -> dict[Any, Any]:
    """Return `{**mapping}`."""
    return {**mapping}


def with_arguments(function: Any, args: Any) -> Any:
    """Return a native callable that does `function(*args)`, with that very tuple."""
    return starmap(function, [args]).__next__


def _with_items(source: Source) -> tuple[Iterator[Value], Source]:
    return source.items(), source


def _has_generator(node: ast.Call) -> bool:
    return bool(node.args) and isinstance(node.args[0], ast.GeneratorExp)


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


def _has_star(node: ast.Call) -> bool:
    is_spread = any(isinstance(each, ast.Starred) for each in node.args)
    return is_spread or any(each.arg is None for each in node.keywords)


def _has_iterator(node: ast.Call) -> bool:
    match [*node.args, *node.keywords]:
        case [ast.Call(func=ast.Name(id="zip" | "enumerate" | "reversed"))]:
            return True
        case [ast.Call(func=ast.Attribute(attr="keys" | "values" | "items"))]:
            return getattr(node.func, "id", None) != "dict"  # which would take a mapping whole
    return False
