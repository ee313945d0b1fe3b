"""Outlining: a loop or a comprehension is compiled as a function of its own.

The function has its frame's variables in cells, so it leaves them as the loop would, however it
ends. A loop also gives a second function, its step, which is traced once for all the iterations.
"""

import ast
import copy
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from cmdbuf.jit.interpret.source import Comprehension, Definition, define
from cmdbuf.jit.interpret.unbound import deleted_in, needed_at_entry
from cmdbuf.jit.runtime.callers import OUTLINED_PARAMETER
from cmdbuf.jit.trace.values import NONE, Constant, Keywords, Value, Virtual, tuple_of

LoopNode = ast.For | ast.While

_TEMPLATE = f"""
def enclosing({{cells}}):
    def outlined({OUTLINED_PARAMETER}):
        {{declarations}}
"""


class OutlinedLoop(NamedTuple):
    """The code for a loop without its `else`.

    `whole` takes an iterator, and `step` one item. Each returns () for a `break`, and (value,) for
    a `return`. Otherwise they return None, but a step returns False if a `while` has ended.
    """

    whole: CodeType
    step: CodeType
    line: int
    is_while: bool
    may_stop: bool  # before its items end
    locals: frozenset[str]  # of the function that has the loop
    private: frozenset[str]  # the variables that no other function has
    assigned: frozenset[str]
    needed: frozenset[str]  # the locals that must have values before it is used. See unbound.py


def leaves_early(loop: ast.For) -> bool:
    """Return whether a `for` may end before its items do."""
    return any(isinstance(each, ast.Break | ast.Return) for each in ast.walk(loop))


@lru_cache(maxsize=256)
def outlined_loop(node: LoopNode, definition: Definition) -> OutlinedLoop | None:
    """Return the functions for a loop, or None if it would not do the same in them."""
    needed = needed_at_entry(node) & definition.locals
    if not _is_movable(node) or needed & deleted_in(node):
        return None
    given = ast.Name(OUTLINED_PARAMETER, ast.Load())
    # A callee that reads its caller's variables must not find the parameter.
    drop: ast.stmt = ast.Delete([ast.Name(OUTLINED_PARAMETER, ast.Del())])
    whole, one = (_Exits(is_step=each).loop(node) for each in (False, True))
    if isinstance(whole, ast.For) and isinstance(one, ast.For):
        reset = ast.Assign([ast.Name(OUTLINED_PARAMETER, ast.Store())], ast.Constant(None))
        whole.iter, whole.body = given, [reset, drop, *whole.body]  # so that each pass can drop it
        start, head = [], [ast.Assign([one.target], given), drop]
    else:
        assert isinstance(one, ast.While)
        start, head = (
            [drop],
            [drop, ast.If(one.test, [ast.Pass()], [ast.Return(ast.Constant(False))])],
        )
    code, _ = _compiled([*start, whole], node, definition, ())
    step, function = _compiled([*head, *one.body], node, definition, ())
    private = definition.locals - definition.cells | definition.private
    define(step, function, private, _dead_at_head(node, definition))
    assigned = frozenset(_bound_in(function.body))
    return OutlinedLoop(
        code,
        step,
        node.lineno,
        isinstance(node, ast.While),
        isinstance(node, ast.While) or leaves_early(node),
        definition.locals | private,
        private,
        assigned,
        needed,
    )


@lru_cache(maxsize=256)
def outlined_comprehension(
    node: Comprehension, definition: Definition, scope: tuple[str, ...]
) -> CodeType | None:
    """Return a function of the items of a comprehension's first `for`, or None if there is none.

    `scope` has the variables of the comprehensions around it.
    """
    if not _is_movable(node) or any(type(each) is ast.NamedExpr for each in ast.walk(node)):
        return None
    moved = copy.deepcopy(node)
    moved.generators[0].iter = ast.Name(OUTLINED_PARAMETER, ast.Load())
    return _compiled([ast.Return(moved)], node, definition, scope)[0]


def cell_with(value: Value | None) -> Virtual:
    return Virtual(CellType, {"cell_contents": value} if value else {})


def function_for(code: CodeType, namespace: Constant, cells: Keywords) -> Virtual:
    """Return a function for outlined code."""
    closure = [cells[name] for name in code.co_freevars]
    parts = {
        "__code__": Constant(code),
        "__globals__": namespace,
        "__closure__": tuple_of(closure) if closure else NONE,
        **dict.fromkeys(["__defaults__", "__kwdefaults__"], NONE),
    }
    return Virtual(FunctionType, parts)


def _is_movable(node: ast.AST) -> bool:
    return not any(
        type(each) is ast.FunctionDef or getattr(each, "id", "") == "super"
        for each in ast.walk(node)
    )


def _compiled(
    body: list[Any], origin: Any, definition: Definition, more: Iterable[str]
) -> tuple[CodeType, ast.FunctionDef]:
    """Return the code and the syntax of a function with this body, and the frame's variables."""
    cells = {*definition.locals, *definition.code.co_freevars, *more} - {OUTLINED_PARAMETER}
    outer = {"nonlocal": cells, "global": set(_bound_in(body)) - cells}
    declarations = (f"{word} {', '.join(sorted(names))}" for word, names in outer.items() if names)
    source = _TEMPLATE.format(
        cells=", ".join(sorted(cells)), declarations="; ".join(["pass", *declarations])
    )
    for each in ast.walk(module := ast.parse(source)):
        ast.copy_location(each, origin)
    function: Any = module.body[0].body[0]  # type: ignore[attr-defined]
    function.body += body
    ast.fix_missing_locations(module)
    code = compile(module, definition.code.co_filename, "exec", dont_inherit=True)
    for _ in range(2):
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    own = definition.code
    return _renamed(code, code.co_qualname, own.co_qualname).replace(co_name=own.co_name), function


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    """Return some code with another start to its qualified name, and to those of its lambdas."""
    inner = (_renamed(e, old, new) if isinstance(e, CodeType) else e for e in code.co_consts)
    return code.replace(co_qualname=code.co_qualname.replace(old, new, 1), co_consts=tuple(inner))


class _Exits(ast.NodeTransformer):
    """Turns each way out of a loop into a `return` that says which it was."""

    def __init__(self, *, is_step: bool) -> None:
        self._is_step, self._depth = is_step, 0  # of the loops within

    def loop(self, node: LoopNode) -> LoopNode:
        node = copy.deepcopy(node)
        node.body, node.orelse = list(map(self.visit, node.body)), []
        return node

    def visit_For(self, node: LoopNode) -> ast.AST:
        self._depth += 1
        node.body = list(map(self.visit, node.body))
        self._depth -= 1
        node.orelse = list(map(self.visit, node.orelse))
        return node

    visit_While = visit_For

    def visit_Break(self, node: ast.Break) -> ast.AST:
        return (
            node if self._depth else ast.copy_location(ast.Return(ast.Tuple([], ast.Load())), node)
        )

    def visit_Continue(self, node: ast.Continue) -> ast.AST:
        return (
            node if self._depth or not self._is_step else ast.copy_location(ast.Return(None), node)
        )

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = ast.Tuple([node.value or ast.Constant(None)], ast.Load())
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """Drop an annotation, which a nonlocal variable cannot have."""
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(plain, node) if node.simple else node


def _bound_in(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for each in (part for node in nodes for part in ast.walk(node)):
        match each:
            case ast.Name(ctx=ast.Store() | ast.Del()) if each.id != OUTLINED_PARAMETER:
                yield each.id
            case ast.alias():
                yield each.asname or each.name.partition(".")[0]
            case ast.ExceptHandler(name=str(name)):
                yield name


def _names_in(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name)]


def _dead_at_head(loop: LoopNode, definition: Definition) -> frozenset[str]:
    """Return the variables that only the loop uses, and that it assigns before it reads."""
    inside = {each for statement in loop.body for each in _names_in(statement)}
    seen = {e.id for statement in definition.body for e in _names_in(statement) if e not in inside}
    dead = set[str]()
    for statement in loop.body:
        names = _names_in(statement)
        if isinstance(statement, ast.Assign):
            read = {each.id for each in names if not isinstance(each.ctx, ast.Store)}
            targets = (each for target in statement.targets for each in _names_in(target))
            dead |= {each.id for each in targets} - read - seen
        seen.update(each.id for each in names)
    return frozenset(dead & (definition.locals - definition.cells | definition.dead))
