"""A function's syntax tree, if its source still compiles to the code that is running."""

import __future__

import ast
import linecache
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from itertools import chain
from types import CodeType
from typing import Any

import attrs

from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.jit.data import MISSING
from cmdbuf.jit.interpret.history import possible_sources

Function = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

# Built-ins that go through their first argument at once, so a generator there need not be made.
CONSUMERS = ("all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple")
_OTHER_CONSUMERS = ("join", "extend", "argmin2", "all_equal", "single_valued")  # three of pytools
_REFUSED = {
    ast.Yield: "it is a generator",
    ast.YieldFrom: "it is a generator",
    ast.AsyncFunctionDef: "it defines a coroutine",
    ast.ClassDef: "it defines a class",
    ast.Match: "it has a match statement",
    ast.TryStar: "it has except*",
}
# These would see the tracer's frames and references, and not the function's.
READ_THE_FRAME = (
    *("locals", "eval", "exec", "_getframe", "currentframe", "breakpoint"),
    *("settrace", "setprofile", "set_trace", "getrefcount", "get_referrers"),
)
_MANGLED = re.compile(r"_[A-Z]\w*__")
_NEWER_SYNTAX = ("TemplateStr", "TypeAlias", "TypeVar", "ParamSpec", "TypeVarTuple")


class Untraceable(Exception):
    """A function cannot be inlined. The arguments are the reason and the line."""


@attrs.frozen(eq=False)
class Definition:
    """What a frame needs to know of a function's code."""

    code: CodeType
    body: list[ast.stmt]  # empty if only its bytecode is known
    locals: frozenset[str]
    cells: frozenset[str]  # the locals that an inner function uses
    inner: dict[ast.AST, CodeType]
    bind: Callable[..., dict[str, Any]]  # takes the function's arguments; a default is MISSING
    # Of a loop's step: the free variables that were locals, and those that nothing reads after it.
    private: frozenset[str] = frozenset()
    dead: frozenset[str] = frozenset()


def definition_of(code: CodeType, namespace: dict[str, Any]) -> Definition:
    """Return the definition of some code from its source. Raises Untraceable."""
    key = code.co_filename, code  # which compares equal to the same text in another file
    if key not in _definitions:
        try:
            _definitions[key] = _read(code, namespace)
        except Untraceable as error:
            _definitions[key] = error.args
    if isinstance(found := _definitions[key], tuple):
        raise Untraceable(*found)
    return found


def define(code: CodeType, node: Function, private: frozenset[str], dead: frozenset[str]) -> None:
    """Note the syntax of code that no file has."""
    _definitions[code.co_filename, code] = attrs.evolve(
        _definition(code, node), private=private, dead=dead
    )


_definitions: dict[tuple[str, CodeType], Definition | tuple[Any, ...]] = {}


def _read(code: CodeType, namespace: dict[str, Any]) -> Definition:
    line = SourceLine(code.co_filename, code.co_firstlineno)
    linecache.checkcache(line.file)
    lines = linecache.getlines(line.file, namespace)
    with suppress(SyntaxError, ValueError, OSError):
        if lines and (excerpt := _from_pyopencl(code, namespace, lines)):
            return _definition(code, excerpt)
    for each in chain([lines] if lines else [], possible_sources(code)):
        if node := _found_in(each, code):
            return _definition(code, node)
    if not lines:
        raise Untraceable("its source is not available", line)
    raise Untraceable("its source does not compile to the code that is running", line)


def _found_in(lines: list[str], code: CodeType) -> Function | None:
    """Return the syntax tree of a function, if these lines compile to its very code."""
    file, flags = code.co_filename, code.co_flags & __future__.annotations.compiler_flag
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = _parsed("".join(lines))
        for statement in tree.body:
            for node, owner in _functions_at(statement, code.co_firstlineno, ""):
                # A notebook compiles a cell's statements one by one, which can give other code.
                for module in tree, ast.Module([statement], []):
                    if _is_for(code, node) and code in _codes(module, file, flags):
                        return _mangled(node, owner)
    return None


def _from_pyopencl(code: CodeType, namespace: dict[str, Any], lines: list[str]) -> Function | None:
    """Return the syntax tree of one of PyOpenCL's functions, from its own lines alone.

    To parse and compile the long files would take twice as long as a first trace, so Python's
    cache of their code vouches for the text.
    """
    name, loader = str(namespace.get("__name__")), namespace.get("__loader__")
    if name.partition(".")[0] != "pyopencl" or type(loader) is not SourceFileLoader:
        return None
    is_mangled = any(
        _MANGLED.match(each) for one in (code, *_within(code)) for each in one.co_names
    )
    if (
        is_mangled
        or code.co_name == "<lambda>"
        or code not in _cached_codes(loader, "".join(lines))
    ):
        return None
    start = code.co_firstlineno - 1
    depth = _indentation(lines[start])
    end = max(last or 0 for _, last, _, _ in code.co_positions())
    while end < len(lines) and (lines[end].isspace() or _indentation(lines[end]) > depth):
        end += 1
    head = "\n" * (start - 1) + "if True:\n" if depth else "\n" * start
    node: Any = ast.parse(head + "".join(lines[start:end])).body[0]
    node = node.body[0] if depth else node
    return node if isinstance(node, ast.FunctionDef) and _is_for(code, node) else None


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


@lru_cache(maxsize=16)
def _cached_codes(loader: SourceFileLoader, text: str) -> list[CodeType]:
    """Return a module's code objects. The text is in the key, since it may be upgraded."""
    module = loader.get_code(loader.name)
    return list(_within(module)) if module else []


_parsed = lru_cache(maxsize=8)(ast.parse)


@lru_cache(maxsize=8)
def _codes(module: ast.Module, file: str, flags: int) -> list[CodeType]:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return list(_within(compile(module, file, "exec", flags, dont_inherit=True)))


def _within(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _within(each)


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _functions_at(node: Any, line: int, owner: str) -> Iterator[tuple[Function, str]]:
    """Yield the functions that start at a line, inner ones first, each with its class's name."""
    if not hasattr(node, "lineno") or _first_line(node) <= line <= node.end_lineno:
        for child in ast.iter_child_nodes(node):
            yield from _functions_at(
                child, line, node.name if type(node) is ast.ClassDef else owner
            )
        if isinstance(node, Function) and _first_line(node) == line:
            yield node, owner


def _is_for(code: CodeType, node: Function) -> bool:
    if isinstance(node, ast.FunctionDef):
        return code.co_name == node.name and code.co_firstlineno == _first_line(node)
    # One line may have several lambdas, so the instructions' columns have to tell.
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if d and (a, c) != (b, d)]
    if code.co_name != "<lambda>" or code.co_firstlineno != node.lineno:
        return False
    if not spans:  # Python 3.12 gives none to one that returns a constant
        alone = list(_within(compile(ast.Expression(node), "", "eval", dont_inherit=True)))
        return any(_outline(each) == _outline(code) for each in alone)
    is_within = all(_encloses(node, *span) for span in spans)
    return is_within and any(_encloses(node.body, *span) for span in spans)


def _outline(code: CodeType) -> tuple[object, ...]:
    return code.co_code, repr(code.co_consts), code.co_varnames, code.co_argcount


def _encloses(node: ast.expr, start: Any, end: Any) -> bool:
    return bool(
        (node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset)
    )


def _mangled(node: Function, owner: str) -> Function:
    """Return a function with `self.__name` spelled as Python spells it within a class."""
    for each in ast.walk(node) if owner.strip("_") else ():
        field = {ast.Attribute: "attr", ast.Name: "id"}.get(type(each), "")
        if (name := getattr(each, field, "")).startswith("__") and not name.endswith("__"):
            setattr(each, field, f"_{owner.lstrip('_')}{name}")
    return node


def _definition(code: CodeType, node: Function) -> Definition:
    body = node.body if isinstance(node.body, list) else [_returning(node.body)]
    survey = _Survey(code)
    for statement in body:
        survey.visit(statement, None, False)
    if lost := [
        each for each in survey.annotated if each.decorator_list or each.name in survey.passed
    ]:
        line = SourceLine(code.co_filename, lost[0].lineno)
        raise Untraceable("it passes on an inner function that has annotations", line)
    bind, parameters = binder(code)
    names = frozenset((survey.bound | parameters) - survey.outer)
    cells = {name for each in survey.inner.values() for name in each.co_freevars} & names
    return Definition(code, body, names, frozenset(cells), survey.inner, bind)


def _returning(value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Return(value), value)


class _Survey:
    """The names that a body binds, and the functions that it defines."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.bound: set[str] = set()
        self.outer: set[str] = set()
        self.passed: set[str] = set()  # names that are used other than by a call
        self.annotated: list[ast.FunctionDef] = []  # which the tracer would make without
        self.inner: dict[ast.AST, CodeType] = {}

    def visit(self, node: Any, parent: Any, in_comprehension: bool) -> None:
        if reason := _objection(node, parent, in_comprehension):
            raise Untraceable(reason, SourceLine(self.code.co_filename, node.lineno))
        children = [] if type(node) in (ast.Name, ast.Constant) else [*ast.iter_child_nodes(node)]
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                if not in_comprehension or isinstance(parent, ast.NamedExpr):
                    self.bound.add(node.id)
            case ast.Name() if node is not getattr(parent, "func", None):
                self.passed.add(node.id)
            case ast.ExceptHandler(name=str(name)):
                self.bound.add(name)
            case ast.alias():
                self.bound.add(node.asname or node.name.partition(".")[0])
            case ast.Global() | ast.Nonlocal():
                self.outer.update(node.names)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super"), args=[])):
                children = []
            case ast.FunctionDef() | ast.Lambda():
                if isinstance(node, ast.FunctionDef):
                    self.bound.add(node.name)
                    notes = (getattr(each, "annotation", None) for each in ast.walk(node.args))
                    self.annotated += [node] if node.returns or any(notes) else []
                codes = [each for each in self.code.co_consts if isinstance(each, CodeType)]
                found = [each for each in codes if _is_for(each, node)]
                self.inner |= {node: found[0]} if found else {}  # or it is never reached
                children = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
                children += getattr(node, "decorator_list", ())
        for child in children:
            self.visit(child, node, in_comprehension or isinstance(node, Comprehension))


def _objection(node: Any, parent: Any, in_comprehension: bool) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) if name in READ_THE_FRAME:
            is_method = isinstance(node, ast.Attribute) and name in ("eval", "exec", "locals")
            return None if is_method else f"it uses {name}()"
        case ast.Call(func=ast.Name(id="vars" | "dir" | "super" as name), args=[]):
            return f"it uses {name}()"
        case ast.Lambda() if in_comprehension:
            return "it has a lambda in a comprehension"
        case ast.Set(elts=[_, _, *_]) if not isinstance(parent, ast.Compare):
            is_folded = not any(isinstance(each, ast.Name) for each in ast.walk(node))
            return "it has a set of literals, whose order is the compiler's" if is_folded else None
        case ast.GeneratorExp() if not _is_consumed(node, parent):
            return "it has a generator expression that is not used up at once"
    is_newer = type(node).__name__ in _NEWER_SYNTAX or getattr(node, "type_params", None)
    return "it has syntax that cmdbuf does not know" if is_newer else _REFUSED.get(type(node))


def _is_consumed(generator: ast.GeneratorExp, parent: Any) -> bool:
    match parent:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[first, *_]):
            return first is generator and name in (*CONSUMERS, *_OTHER_CONSUMERS)
        case ast.Assign(targets=[ast.Tuple() | ast.List()]) | ast.Starred():
            return True
        case ast.For() | ast.comprehension():
            return parent.iter is generator
    return False


def binder(code: CodeType) -> tuple[Callable[..., dict[str, Any]], set[str]]:
    """Return a function with the same parameters, which binds arguments, and their names."""
    count, only = code.co_argcount, code.co_kwonlyargcount
    names = iter(code.co_varnames[count + only :])
    star = next(names) if code.co_flags & 0x04 else ""
    double_star = next(names) if code.co_flags & 0x08 else ""
    positional, keywords = code.co_varnames[:count], code.co_varnames[count : count + only]
    spelled = [f"{name}=MISSING" for name in positional]
    spelled[code.co_posonlyargcount : code.co_posonlyargcount] = ["/"] * bool(
        code.co_posonlyargcount
    )
    spelled += [f"*{star}"] * bool(star or only) + [f"{name}=MISSING" for name in keywords]
    spelled += [f"**{double_star}"] * bool(double_star)
    parameters = [*positional, *keywords, *filter(None, (star, double_star))]
    result = ", ".join(f"{name!r}: {name}" for name in parameters)
    return eval(f"lambda {', '.join(spelled)}: {{{result}}}", {"MISSING": MISSING}), set(parameters)
