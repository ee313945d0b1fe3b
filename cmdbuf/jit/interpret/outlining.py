"""Outlining: a loop or a comprehension is compiled as a function, for Python to run.

That is quicker than a trace of one that launches nothing, and it ends an aborted trace quickly.
"""

import ast
import copy
import operator
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from cmdbuf.jit.interpret.closing import LoopCloser
from cmdbuf.jit.interpret.context import FrameContext
from cmdbuf.jit.interpret.source import Comprehension, Definition
from cmdbuf.jit.ir import Effect, Opcode
from cmdbuf.jit.runtime.callers import OUTLINED_PARAMETER
from cmdbuf.jit.trace.effects import Reference
from cmdbuf.jit.trace.evaluation import applied, call_of
from cmdbuf.jit.trace.values import (
    NONE,
    Constant,
    Keywords,
    Value,
    Virtual,
    current,
    is_plain,
    tuple_of,
)

ITEMS = "_cmdbuf_items"  # the variable that takes the place of what is iterated over
COST_OF_A_CALL = 400  # in loads, computations and guards. It also cuts the device's work in two
_MICROSECONDS_FOR_A_FRAGMENT = 8
_VARIABLES, _HAS_ENDED = OUTLINED_PARAMETER, "_cmdbuf_has_ended"
# The variables come and go by a dict, which has what is left of them after an exception too.
_TEMPLATE = f"""
def enclosing({{cells}}):
    def outlined({_VARIABLES}):
        {{declarations}}
        {{loads}}
        try:
            pass
            {_VARIABLES}[{_HAS_ENDED!r}] = True
        finally:
            if False: [{{cells}}]; [{{locals}}] = ()
{{saves}}
"""
_SAVE = f"""\
            try: {_VARIABLES}[{{0!r}}] = {{0}}
            except: pass
"""


class Outlined(NamedTuple):
    """The code of a function that runs some syntax."""

    code: CodeType
    assigned: tuple[str, ...]  # the local variables
    returns: bool  # whether it may return from the function that it came from


@lru_cache(maxsize=256)
def outlined(
    node: ast.For | ast.While | Comprehension, definition: Definition, bound: tuple[str, ...]
) -> Outlined | None:
    """Return the function for some syntax, or None if it would not do the same there.

    The `bound` variables have values. If ITEMS is one, it is what the first `for` goes through.
    """
    parts = list(ast.walk(node))
    if any(type(each) is ast.FunctionDef or getattr(each, "id", "") == "super" for each in parts):
        return None
    if isinstance(node, Comprehension) and any(type(each) is ast.NamedExpr for each in parts):
        return None
    cells = {*definition.cells, *definition.code.co_freevars}.difference(bound)
    stored = {name for each in parts if (name := _name_bound_by(each))}
    assigned = sorted(stored & definition.locals - cells) if isinstance(node, ast.stmt) else []
    outer = {"nonlocal": cells, "global": stored - definition.locals - cells - {*bound}}
    source = _TEMPLATE.format(
        cells=", ".join(sorted(cells)),
        locals=", ".join(definition.locals - cells),
        declarations="; ".join(f"{word} {', '.join(of)}" for word, of in outer.items() if of),
        loads="; ".join(f"{name} = {_VARIABLES}.pop({name!r})" for name in bound),
        saves="".join(map(_SAVE.format, assigned)),
    )
    for each in ast.walk(module := ast.parse(source)):
        ast.copy_location(each, node)
    attempt = next(each for each in ast.walk(module) if isinstance(each, ast.Try))
    attempt.body[0] = _statement(node, has_items=ITEMS in bound)
    try:
        code = compile(module, definition.code.co_filename, "exec", dont_inherit=True)
    except SyntaxError:  # as if its `else` leaves an outer loop
        return None
    for _ in range(2):
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    code = code.replace(co_name=definition.code.co_name, co_qualname=definition.code.co_qualname)
    returns = isinstance(node, ast.expr) or any(type(each) is ast.Return for each in parts)
    return Outlined(code, tuple(assigned), returns)


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(ctx=ast.Store() | ast.Del()):
            return node.id
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
    return node.name if isinstance(node, ast.ExceptHandler) else None


def _statement(node: ast.For | ast.While | Comprehension, *, has_items: bool) -> ast.stmt:
    node, items = copy.copy(node), ast.copy_location(ast.Name(ITEMS, ast.Load()), node)
    if isinstance(node, ast.For) and has_items:
        node.iter = items
    if isinstance(node, ast.stmt):
        return node
    node.generators = [copy.copy(node.generators[0]), *node.generators[1:]]
    node.generators[0].iter = items
    return ast.copy_location(ast.Return(node), node)


def run_outlined(
    ctx: FrameContext, function: Outlined, namespace: Constant, cells: Keywords, own: Keywords,
    more: Keywords,
) -> Value | None:  # fmt: skip
    """Have Python run a function on a frame's `own` variables and some `more`, and update those.

    Returns the value of a `return`, if one has run.
    """
    recorder, closure = ctx.recorder, [cells[name] for name in function.code.co_freevars]
    parts = {
        "__code__": Constant(function.code),
        "__globals__": namespace,
        "__closure__": tuple_of(closure) if closure else NONE,
        **dict.fromkeys(["__defaults__", "__kwdefaults__"], NONE),
    }
    ctx.effects.commit()
    variables = ctx.objects.materialize(Virtual(dict, own | more))
    for name in function.assigned:
        own.pop(name, None)

    def has(name: str) -> bool:
        return bool(recorder.guard(Opcode.CONTAINS(Constant(name), variables)))

    try:
        call = call_of(Virtual(FunctionType, parts), [variables])
        result = ctx.graph_break("a loop that it runs faster than a replay would", call)
    finally:
        for name in filter(has, function.assigned):
            path = f"{name} after the loop"
            if recorder.query(
                lambda all, name=name: isinstance(all[name], float | np.floating), variables
            ):
                recorder.profile.expect_change(path)
            own[name] = ctx.effects.read(Reference(variables, Constant(name)), path)
    return result if function.returns and not has(_HAS_ENDED) else None


class Sequences(NamedTuple):
    """What a loop goes through, if Python can be given the rest: sequences, alone or zipped."""

    function: Value | None  # such as `zip`
    sequences: list[Value]

    @classmethod
    def of(cls, function: Value | None, given: list[Value]) -> "Sequences | None":
        callee = function.example if isinstance(function, Constant) else None
        is_known = function is None or callee is zip or (callee is enumerate and len(given) == 1)
        is_indexed = all(
            each.type in (list, tuple, range) or _is_plain_array(each) for each in given
        )
        return cls(function, given) if is_known and given and is_indexed else None

    @property
    def is_range(self) -> bool:
        return self.function is None and self.sequences[0].type is range

    def length(self, ctx: FrameContext) -> int:
        """Return how many items there are in this call. No guard holds later calls to it."""
        if isinstance(first := current(self.sequences[0]), Virtual):
            return len(first.parts)
        return ctx.recorder.query(_length_of, first)

    def after(self, ctx: FrameContext, last: Value) -> Value:
        """Return a real iterator over the items after the one at a position."""
        ctx.effects.commit()
        given = [self.function or NONE, last, *map(ctx.objects.materialize, self.sequences)]
        return ctx.recorder.make(applied(_rest_of, *given), Effect.NEW_OBJECT, "the other items")


def _is_plain_array(value: Value) -> bool:
    return value.type is np.ndarray and is_plain(value)


def _length_of(sequence: Any) -> int:
    return len(sequence[: 2**62]) if type(sequence) is range else operator.length_hint(sequence)


def _rest_of(function: Any, last: int, *sequences: Any) -> Any:
    if function is None and type(sequences[0]) is range:
        return sequences[0][last + 1 :]
    return islice(function(*sequences) if function else sequences[0], last + 1, None)


class LoopWork:
    """Measures a loop as it is traced, to tell whether Python would run the rest of it faster."""

    def __init__(self, ctx: FrameContext, source: Sequences | None) -> None:
        self._ctx, self._source, self.iterations = ctx, source, 0
        self._start = self._counts()
        self.closer: LoopCloser | None = None

    @staticmethod
    def has_been_given_up(ctx: FrameContext) -> bool:
        """Return whether the trace is aborted, so that any loop is better called."""
        return bool(ctx.recorder.aborted) and may_outline(ctx)

    def _counts(self) -> tuple[int, ...]:
        recorder = self._ctx.recorder
        return (
            recorder.device_calls,
            recorder.graph_breaks,
            recorder.loads_and_guards,
            recorder.saved_microseconds,
        )

    def is_better_called(self) -> bool:
        """Return whether its rest would be slower to replay, by what it has done so far."""
        ctx, done = self._ctx, self.iterations
        if ctx.recorder.aborted or not (done and may_outline(ctx)):
            return self.has_been_given_up(ctx)
        device_calls, graph_breaks, work, saved = map(operator.sub, self._counts(), self._start)
        if self.closer and self.closer.has_head and ctx.recorder.has_budget:
            # No trial can step aside within a call, so only a loop that clearly gains is closed.
            return saved < _MICROSECONDS_FOR_A_FRAGMENT * max(graph_breaks, done)
        if device_calls:
            return False
        if self._source is None:  # one with graph breaks is closed
            return work > COST_OF_A_CALL
        left = self._source.length(ctx) - done
        return left > 1 and (
            graph_breaks >= done or (done > 1 and work * left > COST_OF_A_CALL * done)
        )


def may_outline(ctx: FrameContext) -> bool:
    return ctx.stack.rules.is_observable and ctx.device.is_replayed
