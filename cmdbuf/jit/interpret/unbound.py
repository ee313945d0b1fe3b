"""Local variables that may have no value where a loop reads them.

In outlined code they are free variables, for which Python raises another error. That is put right
as it leaves the loop, which is too late for a handler within, and is wrong for a lambda's.
"""

import ast
from collections.abc import Iterable, Iterator

_Names = frozenset[str]


def unbound_local(name: str) -> UnboundLocalError:
    """Return Python's error for a local variable that has no value."""
    return UnboundLocalError(
        f"cannot access local variable '{name}' where it is not associated with a value"
    )


def needed_at_entry(loop: ast.For | ast.While) -> _Names:
    """Return the names that a `try`, a `with` or a lambda may read before the step assigns them."""
    return frozenset(_in_statement(loop, frozenset(), is_handled=False))


def deleted_in(node: ast.AST) -> _Names:
    """Return the names that some code may leave without a value."""
    handlers = (each for each in ast.walk(node) if isinstance(each, ast.ExceptHandler))
    return _names([node], ast.Del) | {each.name for each in handlers if each.name}


def _in_block(block: Iterable[ast.AST], bound: _Names, *, is_handled: bool) -> Iterator[str]:
    for statement in block:
        yield from _in_statement(statement, bound, is_handled=is_handled)
        if isinstance(statement, ast.Assign):
            bound |= _names(statement.targets, ast.Store)
        bound -= deleted_in(statement)


def _in_statement(node: ast.AST, bound: _Names, *, is_handled: bool) -> Iterator[str]:
    is_handled |= isinstance(node, ast.Try | ast.With)
    heads = [e for e in ast.iter_child_nodes(node) if isinstance(e, ast.expr | ast.withitem)]
    lambdas = [each for head in heads for each in ast.walk(head) if isinstance(each, ast.Lambda)]
    again = bound - deleted_in(node)  # for what may run after the body
    bound = again if isinstance(node, ast.For | ast.While) else bound
    yield from _read_in(heads if is_handled else lambdas) - bound
    match node:
        case ast.AugAssign(target=ast.Name(id=name)) if is_handled and name not in bound:
            yield name
        case ast.For():
            bound |= _names([node.target], ast.Store)
        case ast.With():
            bound |= _names(filter(None, (each.optional_vars for each in node.items)), ast.Store)
        case ast.ExceptHandler(name=str(name)):
            bound |= {name}
    yield from _in_block(getattr(node, "body", ()), bound, is_handled=is_handled)
    for field in "handlers", "orelse", "finalbody":
        yield from _in_block(getattr(node, field, ()), again, is_handled=is_handled)


def _read_in(nodes: Iterable[ast.AST]) -> _Names:
    """Return the names that expressions read or delete, but for those of their inner scopes."""
    parts = [each for node in nodes for each in ast.walk(node)]
    targets = (each.target for each in parts if isinstance(each, ast.comprehension))
    inner = _names(targets, ast.Store) | {each.arg for each in parts if isinstance(each, ast.arg)}
    names = (each for each in parts if isinstance(each, ast.Name))
    return frozenset(each.id for each in names if type(each.ctx) is not ast.Store) - inner


def _names(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> _Names:
    parts = (each for node in nodes for each in ast.walk(node))
    return frozenset(e.id for e in parts if isinstance(e, ast.Name) and type(e.ctx) is context)
