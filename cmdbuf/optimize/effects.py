"""What a kernel does to the memory behind its parameters, and roughly how long that takes.

Every expression is given a value: a polynomial in the work-item's position and the scalar
arguments, a pointer at such an offset from a parameter, or None for anything else. A pointer that
goes where it cannot be followed counts as a read and a write of its whole buffer.
"""

from collections import ChainMap, Counter
from collections.abc import Iterator
from typing import NamedTuple

from pycparser import c_ast, c_generator

from cmdbuf.optimize import Unproved
from cmdbuf.optimize.polynomials import Polynomial
from cmdbuf.optimize.syntax import (
    BARRIERS,
    GLOBAL,
    Node,
    Program,
    called,
    is_library_function,
    walk,
)
from cmdbuf.optimize.tokens import WORK_ITEM_FUNCTIONS

of = Polynomial.of
ITEM, GLOBAL_SIZE, OFFSET, LOCAL_SIZE = "item", "global size", "offset", "local size"
_UNKNOWN = of("unknown")
_GROUP = of("group")
_IDS = {
    "get_global_id": of(ITEM) + of(OFFSET),
    "get_local_id": of(ITEM) - _GROUP * of(LOCAL_SIZE),
    "get_group_id": _GROUP,
    "get_global_size": of(GLOBAL_SIZE),
    "get_local_size": of(LOCAL_SIZE),
    "get_global_offset": of(OFFSET),
}
_STEPS = ("++", "--", "p++", "p--")
_LOOPS = (c_ast.For, c_ast.While, c_ast.DoWhile)
_PLAIN_BOUND = (
    c_ast.ID,
    c_ast.Constant,
    c_ast.Cast,
    c_ast.Typename,
    c_ast.TypeDecl,
    c_ast.IdentifierType,
)
_LIBRARY_WORK = 20


class Pointer(NamedTuple):
    parameter: int
    offset: Polynomial | None  # in bytes
    size: int | None  # of what it points to


class Touch(NamedTuple):
    place: Pointer
    writes: bool
    spelling: str  # of the access; "" where the pointer was lost from sight


Value = Polynomial | Pointer | None


class Effects:
    def __init__(self, program: Program, kernel: str) -> None:
        self.touches: set[Touch] = set()
        self.work = of(0)  # for each work-item, in simple operations
        # The n of a kernel that is one grid-stride loop over n independent elements.
        self.stride_bound: Polynomial | None = None
        self._program = program
        function = program.functions[kernel]
        self._changes = Counter(_changed_names(function.body))
        self._scope: ChainMap[str, Value] = ChainMap()
        self._trips = of(1)
        self._parameters = [p for p in getattr(function.decl.type.args, "params", ()) if p.name]
        for index, parameter in enumerate(self._parameters):
            self._declare(parameter, self._argument(index, parameter))
        self._scope = self._scope.new_child()
        self._body(function.body.block_items or [])

    def _argument(self, index: int, parameter: Node) -> Value:
        kind = self._program.resolved(parameter.type)
        if not isinstance(kind, c_ast.PtrDecl | c_ast.ArrayDecl):
            return of(f"argument {index}") if self._program.is_integer(kind) else None
        if self._program.contains(kind.type, c_ast.PtrDecl) or kind is not parameter.type:
            raise Unproved(f"the memory behind its parameter {parameter.name} cannot be followed")
        if not isinstance(kind, c_ast.PtrDecl):
            raise Unproved(f"its parameter {parameter.name} is written as an array, not a pointer")
        return Pointer(index, of(0), None) if GLOBAL in parameter.quals else None

    def _body(self, statements: list[Node]) -> None:
        statements = [each for each in statements if not isinstance(each, c_ast.EmptyStatement)]
        blank: dict[str, Node] = {}
        for at, statement in enumerate(statements):
            if isinstance(statement, c_ast.Decl) and statement.init is None:
                blank[statement.name] = statement
            name = _assigned_name(statement)
            if name in blank and self._changes[name] == 1:  # `int i; i = ...;`
                self._changes[name] = 0
                self._declare(blank[name], self._value(statement.rvalue))
            elif at < len(statements) - 1 or not self._stride_loop(statements[:at], statement):
                self._use(statement)

    def _stride_loop(self, before: list[Node], loop: Node) -> bool:
        """Take `for (i = id; i < n; i += size) body` as `body` at i = id, if that is the same."""
        if not isinstance(loop, c_ast.For) or self.touches or not _has_stride_shape(loop):
            return False
        name = loop.cond.left.name
        if isinstance(loop.init, c_ast.DeclList):
            variable, start = loop.init.decls[0], loop.init.decls[0].init
        else:
            variable = next((each for each in before if getattr(each, "name", "") == name), None)
            start = loop.init.rvalue
        if not all(isinstance(each, c_ast.Decl) for each in before) or variable is None:
            return False
        outer = [*self._parameters, *before, variable]
        if not self._program.holds_an_index(variable.type) or self._carries_state(
            outer, loop, name
        ):
            return False
        first, bound, stride = map(self._value, (start, loop.cond.right, loop.next.rvalue))
        if (
            first not in (of(ITEM), _IDS["get_global_id"])
            or stride != of(GLOBAL_SIZE)
            or not isinstance(bound, Polynomial)
            or not all(symbol.startswith("argument") for symbol in bound.symbols)
            or not all(isinstance(each, _PLAIN_BOUND) for each in walk(loop.cond.right))
        ):
            return False
        self.stride_bound, self._scope[name] = bound, of(ITEM)
        self._use(loop.stmt)
        return True

    def _carries_state(self, outer: list[Node], loop: Node, counter: str) -> bool:
        """Whether a pass of the loop could tell which work-item runs it, or what came before."""
        helpers = [each for each in self._program.functions.values() if loop not in walk(each)]
        telling = WORK_ITEM_FUNCTIONS | BARRIERS
        if any(telling & set(called(each)) for each in helpers):
            return True
        for each in outer:
            if each.init is not None and telling & _names(each.init) and each.name != counter:
                telling = telling | {each.name}
        return bool(
            telling & _names(loop.stmt)
            or {each.name for each in outer} & set(_changed_names(loop.stmt))
            or any(self._is_private_storage(each, loop) for each in outer)
            or any(isinstance(each, c_ast.Break | c_ast.Return) for each in walk(loop.stmt))
        )

    def _is_private_storage(self, variable: Node, loop: Node) -> bool:
        """Whether the loop could change private memory through it, without assigning to it."""
        if self._program.contains(variable.type, c_ast.PtrDecl):
            return not isinstance(self._scope[variable.name], Pointer)
        subscripted = (each.name for each in walk(loop) if isinstance(each, c_ast.ArrayRef))
        return self._program.contains(variable.type, c_ast.ArrayDecl) or any(
            variable.name in _names(each) for each in subscripted
        )

    def _declare(self, declaration: Node, value: Value) -> None:
        value = self._converted(value, declaration.type)
        if self._changes[declaration.name]:
            value = self._lose(value)
        self._scope[declaration.name] = value

    def _converted(self, value: Value, kind: Node) -> Value:
        kind = self._program.resolved(kind)
        if isinstance(value, Pointer) and isinstance(kind, c_ast.PtrDecl):
            return value._replace(size=self._program.size(kind.type))
        if isinstance(value, Polynomial) and self._program.holds_an_index(kind):
            return value
        return self._lose(value)

    def _lose(self, value: Value, *, may_write: bool = True) -> Value:
        if isinstance(value, Pointer):
            self.touches.add(Touch(Pointer(value.parameter, None, None), may_write, ""))
        return None

    def _use(self, node: Node) -> None:
        self._lose(self._value(node))

    def _touch(self, node: Node, place: Pointer | None, *, writes: bool) -> None:
        if place is None or place.size is None:
            self._lose(place)
        else:
            self.touches.add(Touch(place, writes, c_generator.CGenerator().visit(node)))

    def _value(self, node: Node) -> Value:
        if isinstance(node, c_ast.BinaryOp | c_ast.ArrayRef | c_ast.Assignment | c_ast.UnaryOp):
            self.work += self._trips
        match node:
            case c_ast.ID():
                return self._scope.get(node.name)
            case c_ast.Constant():
                return _integer(node)
            case c_ast.Decl():
                self._scope[node.name] = None
                self._declare(node, node.init and self._value(node.init))
            case c_ast.Cast():
                return self._cast(node)
            case c_ast.BinaryOp():
                return self._binary(node.op, self._value(node.left), self._value(node.right))
            case c_ast.Assignment():
                self._use(node.rvalue)
                self._store(node.lvalue, also_reads=node.op != "=")
            case c_ast.UnaryOp() if node.op != "*":
                return self._unary(node)
            case c_ast.ArrayRef() | c_ast.StructRef() | c_ast.UnaryOp():
                self._touch(node, self._place(node), writes=False)
            case c_ast.FuncCall():
                return self._call(node.name.name, node.args.exprs if node.args else [])
            case _:
                self._nested(node)
        return None

    def _nested(self, node: Node) -> None:
        """Statements, and expressions whose value is not followed."""
        scope, trips = self._scope, self._trips
        if not isinstance(node, c_ast.DeclList):
            self._scope = scope.new_child()
        for role, child in node.children():
            if isinstance(node, _LOOPS) and role in ("cond", "stmt") and self._trips is trips:
                self._trips = trips * self._trip_count(node)
            if role == "cond":
                self._value(child)  # testing a pointer does not lose it
            else:
                self._use(child)
        self._scope, self._trips = scope, trips

    def _trip_count(self, loop: Node) -> Polynomial:
        if isinstance(loop, c_ast.For) and getattr(loop.cond, "op", "") in ("<", "<="):
            bound = self._value(loop.cond.right)
            if isinstance(bound, Polynomial) and getattr(loop.next, "op", "") in (
                "++",
                "p++",
                "+=",
            ):
                return bound - self._start(loop) + of(1)
        return _UNKNOWN

    def _start(self, loop: Node) -> Polynomial:
        """Where a loop starts counting. A work-item's id is taken as 0, its least."""
        first = loop.init.decls[0].init if isinstance(loop.init, c_ast.DeclList) else None
        start = self._value(first or getattr(loop.init, "rvalue", None) or loop.cond.left)
        if not isinstance(start, Polynomial):
            return _UNKNOWN
        return of(0) if ITEM in start.symbols else start

    def _cast(self, node: Node) -> Value:
        value, kind = self._value(node.expr), self._program.resolved(node.to_type)
        is_global = isinstance(kind, c_ast.PtrDecl) and any(
            GLOBAL in getattr(each, "quals", ()) for each in walk(kind)
        )
        if is_global and not isinstance(value, Pointer) and value != of(0):
            raise Unproved("it casts to a global pointer whose origin cannot be followed")
        return self._converted(value, kind)

    def _binary(self, operator: str, left: Value, right: Value) -> Value:
        if operator == "+" and isinstance(right, Pointer):
            left, right = right, left
        if isinstance(left, Pointer) and operator in ("+", "-") and not isinstance(right, Pointer):
            if left.offset is None or left.size is None or right is None:
                return left._replace(offset=None)
            step = right * of(left.size if operator == "+" else -left.size)
            return left._replace(offset=left.offset + step)
        if isinstance(left, Polynomial) and isinstance(right, Polynomial):
            if operator == "<<" and right.constant in range(16):
                return left * of(1 << (right.constant or 0))
            if operator in ("+", "-"):
                return left + right if operator == "+" else left - right
            return (
                left * right
                if operator == "*" and len(left.terms) * len(right.terms) < 64
                else None
            )
        if operator == "-":  # the difference of two pointers leads from one buffer to the other
            self._lose(left), self._lose(right)
        return None

    def _unary(self, node: Node) -> Value:
        if node.op in _STEPS:
            self._store(node.expr, also_reads=True)
        elif node.op == "&":
            place = self._place(node.expr)
            return self._lose(place) if _is_member(node.expr) else place
        elif node.op != "sizeof":
            value = self._value(node.expr)
            return self._binary("-", of(0), value) if node.op == "-" else None
        return None

    def _store(self, target: Node, *, also_reads: bool) -> None:
        place = self._place(target)
        self._touch(target, place, writes=True)
        if also_reads:
            self._touch(target, place, writes=False)

    def _place(self, node: Node) -> Pointer | None:
        """The element of a parameter's memory that an lvalue lies in."""
        if isinstance(node, c_ast.ArrayRef) and _is_member(node):
            self._use(node.subscript)
            place: Value = self._place(node.name)
        elif isinstance(node, c_ast.ArrayRef):
            place = self._binary("+", self._value(node.name), self._value(node.subscript))
        elif isinstance(node, c_ast.StructRef):
            place = self._place(node.name) if node.type == "." else self._value(node.name)
        elif isinstance(node, c_ast.UnaryOp) and node.op == "*":
            place = self._value(node.expr)
        else:
            place = self._lose(self._value(node))
        return place if isinstance(place, Pointer) else None

    def _call(self, name: str, arguments: list[Node]) -> Value:
        if name in _IDS:
            return _IDS[name] if arguments[0].value[0] == "0" else None
        for argument in arguments:
            self._lose(self._value(argument), may_write=not name.startswith("vload"))
        self.work += self._trips * self._work_of(name, ())
        return None

    def _work_of(self, name: str, callers: tuple[str, ...]) -> Polynomial:
        if name not in self._program.functions:
            return of(_LIBRARY_WORK if is_library_function(name) else 1)
        nodes = list(walk(self._program.functions[name].body))
        if name in callers or any(isinstance(each, _LOOPS) for each in nodes):
            return _UNKNOWN
        callees = called(self._program.functions[name])
        own = of(sum(isinstance(each, c_ast.BinaryOp) for each in nodes))
        return sum((self._work_of(each, (*callers, name)) for each in callees), own)


def _integer(constant: Node) -> Polynomial | None:
    text = constant.value.rstrip("uUlL")
    if not constant.type.endswith("int") or not text[0].isdigit():
        return None
    return of(int(text, 8 if text[0] == "0" and text.isdigit() else 0))


def _names(node: Node) -> set[str]:
    return {each.name for each in walk(node) if isinstance(each, c_ast.ID)}


def _is_member(node: Node) -> bool:
    """Whether it is a part of some larger lvalue, as `a[i].x` and `a[i][2]` are."""
    if isinstance(node, c_ast.ArrayRef):
        is_dereference = isinstance(node.name, c_ast.UnaryOp) and node.name.op == "*"
        return is_dereference or isinstance(node.name, c_ast.ArrayRef | c_ast.StructRef)
    return isinstance(node, c_ast.StructRef)


def _assigned_name(node: Node) -> str:
    is_plain = isinstance(node, c_ast.Assignment) and node.op == "="
    return node.lvalue.name if is_plain and isinstance(node.lvalue, c_ast.ID) else ""


def _changed_names(body: Node) -> Iterator[str]:
    """The variables that are assigned, stepped or have their address taken, once for each time."""
    for node in walk(body):
        is_unary = isinstance(node, c_ast.UnaryOp) and node.op in (*_STEPS, "&")
        target = node.expr if is_unary else getattr(node, "lvalue", None)
        while isinstance(target, c_ast.StructRef) and target.type == ".":
            target = target.name
        if isinstance(target, c_ast.ID):
            yield target.name


def _has_stride_shape(loop: Node) -> bool:
    if getattr(loop.cond, "op", "") != "<" or getattr(loop.next, "op", "") != "+=":
        return False
    declared = [each.name for each in getattr(loop.init, "decls", ()) if each.init]
    names = [getattr(each, "name", None) for each in (loop.cond.left, loop.next.lvalue)]
    return len(getattr(loop.init, "decls", ())) < 2 and names == 2 * (
        declared or [_assigned_name(loop.init)]
    )
