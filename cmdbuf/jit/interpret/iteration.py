"""The part of the interpreter that iterates: over sources, in comprehensions, and to unpack."""

import ast
import builtins as python
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from cmdbuf.jit.data import MISSING
from cmdbuf.jit.interpret.outlining import cell_with, function_for, outlined_comprehension
from cmdbuf.jit.interpret.source import CONSUMERS, Comprehension
from cmdbuf.jit.interpret.sources import Lazy, Numbered, Source, Zipped
from cmdbuf.jit.interpret.unrolling import MOST_OBJECTS, may_outline
from cmdbuf.jit.interpret.variables import Scope, Variables
from cmdbuf.jit.ir import Effect, Opcode
from cmdbuf.jit.models.python import iterables
from cmdbuf.jit.models.python.classes import class_attribute
from cmdbuf.jit.models.python.containers import (
    iterate,
    keywords_of,
)
from cmdbuf.jit.trace.values import (
    Constant,
    Keywords,
    Value,
    Virtual,
    concrete,
    path_of,
)

_CONSUMERS = {id(getattr(python, name)) for name in CONSUMERS}


class Stopped(Exception):
    """Carries the program's StopIteration through our generators, which would change it."""


class Iteration(Variables):
    """Gets the items of expressions, which a subclass evaluates."""

    @abstractmethod
    def value(self, node: ast.expr, scope: Scope) -> Value: ...

    @abstractmethod
    def test(self, node: ast.expr, scope: Scope) -> bool: ...

    @abstractmethod
    def assign(
        self, target: ast.expr, value: Value, scope: Scope, *, binds: bool = False
    ) -> None: ...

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
        if not isinstance(function, Constant) or has_star(node) or not may_outline(self.ctx):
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


def takes_items(function: Value, node: ast.Call) -> bool:
    """Return whether a call's first argument is a generator or iterator that need not be made."""
    is_consumer = isinstance(function, Constant) and id(function.example) in _CONSUMERS
    return _has_generator(node) or (is_consumer and _has_iterator(node))


def _with_items(source: Source) -> tuple[Iterator[Value], Source]:
    return source.items(), source


def _has_generator(node: ast.Call) -> bool:
    return bool(node.args) and isinstance(node.args[0], ast.GeneratorExp)


def has_star(node: ast.Call) -> bool:
    is_spread = any(isinstance(each, ast.Starred) for each in node.args)
    return is_spread or any(each.arg is None for each in node.keywords)


def _has_iterator(node: ast.Call) -> bool:
    match [*node.args, *node.keywords]:
        case [ast.Call(func=ast.Name(id="zip" | "enumerate" | "reversed"))]:
            return True
        case [ast.Call(func=ast.Attribute(attr="keys" | "values" | "items"))]:
            return getattr(node.func, "id", None) != "dict"  # which would take a mapping whole
    return False
