"""The reader turns clang's cursors into our tree. It refuses any syntax that is not listed here."""

import re
from functools import partial
from typing import Any

from clang.cindex import CursorKind, TypeKind

from cmdbuf.kernels import Unproved, compiler
from cmdbuf.kernels.tree import AstFunction, AstKind, AstNode, Space, Type

MAX_NODES = 50_000  # in the functions that one kernel reaches
MAX_DEPTH = 300  # of expressions, and of calls
_MAX_VALUES = 16  # different ones in a table; with more, they are of no use to the analyses

_PLAIN = {
    "CSTYLE_CAST_EXPR": AstKind.CAST,
    "DECL_STMT": AstKind.DECLARATIONS,
    "SWITCH_STMT": AstKind.SWITCH,
    **dict.fromkeys(["IF_STMT", "CONDITIONAL_OPERATOR"], AstKind.CHOICE),
    **dict.fromkeys(["FOR_STMT", "WHILE_STMT", "DO_STMT"], AstKind.LOOP),
    **dict.fromkeys(["CASE_STMT", "DEFAULT_STMT"], AstKind.CASE),
    **dict.fromkeys(["BREAK_STMT", "CONTINUE_STMT", "RETURN_STMT"], AstKind.JUMP),
    **dict.fromkeys(["COMPOUND_STMT", "NULL_STMT", "StmtExpr"], AstKind.SEQUENCE),
    **dict.fromkeys(["INIT_LIST_EXPR", "COMPOUND_LITERAL_EXPR"], AstKind.SEQUENCE),
}
_SIGNED = {TypeKind.CHAR_S, TypeKind.SCHAR, TypeKind.SHORT, TypeKind.INT, TypeKind.LONG}
_UNSIGNED = {TypeKind.CHAR_U, TypeKind.UCHAR, TypeKind.USHORT, TypeKind.UINT, TypeKind.ULONG}
_INTEGERS = [sign + name for sign in ("", "u") for name in ("char", "short", "int", "long")]
_NUMBERS = {name.upper(): name for name in (*_INTEGERS, "float", "double")} | {"CHAR_S": "char"}
_READABLE = re.compile(r"OCL(SAMPLER|IMAGE\dD(ARRAY|BUFFER)?RO)")
_KNOWN_TYPES = re.compile(
    r"VOID|BOOL|HALF|ENUM|POINTER|RECORD|EXTVECTOR|(CONSTANT|INCOMPLETE)ARRAY|U?LONGLONG"
)
_ARITHMETIC = ("+", "-", "*", "/", "%", "<<", ">>", "&", "|", "^")
_BINARY = {
    **dict.fromkeys([*_ARITHMETIC, "<", "<=", ">", ">=", "==", "!=", ","], AstKind.OPERATOR),
    **dict.fromkeys(["=", *(f"{each}=" for each in _ARITHMETIC)], AstKind.ASSIGN),
    **dict.fromkeys(["&&", "||"], AstKind.CHOICE),
}
_SWIZZLE = re.compile(r"(\.|->)\w+")
_DESIGNATOR = re.compile(r"\[|\. ?[A-Za-z_]")
_NO_TYPE = Type("", -1, Space.NONE, None, False, False, False, None)


class Reader:
    """A reader converts the functions of one kernel, and limits their total size."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._types: dict[int, Type] = {}
        self._tables: dict[int, frozenset[float]] = {}  # by the place of the declaration
        self._count = 0

    def definition(self, cursor: Any) -> AstFunction:
        """Convert the cursor of a function's definition."""
        head = slice(compiler.span(cursor).start, compiler.offset(cursor.location))
        is_kernel = bool(re.search(r"\b(__)?kernel\b", self._text[head]))
        parameters = list(map(self._node, cursor.get_arguments()))
        *_, body = cursor.get_children()
        return AstFunction(cursor.spelling, head, is_kernel, parameters, self._node(body))

    def _type(self, given: Any) -> Type:
        if given.kind == TypeKind.INVALID:
            return _NO_TYPE
        if given.data[0] not in self._types:
            plain = given.get_canonical()
            kind = plain.kind
            is_opaque = bool(_READABLE.fullmatch(kind.name))
            is_number = kind in _SIGNED | _UNSIGNED or kind.name in _NUMBERS
            if not (is_number or is_opaque or _KNOWN_TYPES.fullmatch(kind.name)):
                raise Unproved(f"it uses the type {given.spelling}")
            self._types[given.data[0]] = Type(
                given.spelling,
                given.get_size(),
                Space(plain.get_address_space()),
                kind in _SIGNED if kind in _SIGNED | _UNSIGNED else None,
                "ARRAY" in kind.name,
                plain.is_const_qualified(),
                plain.is_volatile_qualified(),
                self._type(plain.get_pointee()) if kind == TypeKind.POINTER else None,
                kind == TypeKind.RECORD,
                _NUMBERS.get(kind.name, ""),
                is_opaque,
                _scalars(plain),
            )
        return self._types[given.data[0]]

    def _decayed(self, array: Any) -> Type:
        """Return the pointer type of a parameter `float a[]`, which libclang types as an array."""
        whole, element = self._type(array), array.get_canonical().element_type
        target = self._type(element)._replace(
            space=whole.space, is_const=whole.is_const, is_volatile=whole.is_volatile
        )
        return Type("", -1, Space.PRIVATE, None, False, False, False, target)

    def _node(self, cursor: Any, depth: int = 0) -> AstNode:
        self._count += 1
        if depth > MAX_DEPTH:
            raise RecursionError
        if self._count > MAX_NODES:
            raise Unproved(f"its code has more than {MAX_NODES:,} expressions and statements")
        kind, span, of_type = cursor.kind.name, compiler.span(cursor), self._type(cursor.type)
        if of_type.is_array and (cursor.referenced or cursor).kind == CursorKind.PARM_DECL:
            of_type = self._decayed(cursor.type)
        text = self._text[span.start : min(span.stop, span.start + 80)]
        parts = list(filter(_is_code, cursor.get_children()))
        read = partial(self._node, depth=depth + 1)

        def made(
            kind: AstKind, children: list[AstNode], name: str = "", number: Any = None
        ) -> AstNode:
            return AstNode(kind, of_type, span, children, name, number)

        match kind:
            case "DECL_REF_EXPR" if cursor.referenced.kind != CursorKind.ENUM_CONSTANT_DECL:
                if of_type.space is Space.GLOBAL:
                    raise Unproved(f"it uses the program-scope variable {text}")
                if of_type.space is Space.CONSTANT and of_type.is_signed is not None:
                    return made(AstKind.CONSTANT, [], "", compiler.integer_value(cursor.referenced))
                place = compiler.offset(cursor.referenced.location)
                if of_type.space is Space.CONSTANT and place not in self._tables:
                    self._tables[place] = _initial_values(cursor.referenced)
                values = self._tables.get(place, frozenset())
                return AstNode(AstKind.VARIABLE, of_type, span, [], text, place, values)
            case "DECL_REF_EXPR" | "CXX_UNARY_EXPR":  # an enumerator, or sizeof
                return made(AstKind.CONSTANT, [], "", compiler.integer_value(cursor))
            case _ if text.isidentifier() and kind not in ("UNEXPOSED_EXPR", "PARM_DECL"):
                is_jump = text in ("break", "continue", "return")  # or else the driver's macro
                return made(AstKind.JUMP if is_jump else AstKind.CONSTANT, [], text)
            case "FLOATING_LITERAL":
                return AstNode(AstKind.CONSTANT, of_type, span, [], values=_values(cursor))
            case "INTEGER_LITERAL" | "CHARACTER_LITERAL" | "STRING_LITERAL":
                return made(AstKind.CONSTANT, [], "", compiler.integer_value(cursor))
            case "VAR_DECL" | "PARM_DECL":
                place = compiler.offset(cursor.location)
                given = [e for e in parts if "=" in self._text[place : compiler.span(e).start]]
                return made(AstKind.DECLARE, list(map(read, given)), cursor.spelling, place)
            case "CALL_EXPR":
                callee = cursor.referenced
                is_own = callee is not None and callee.get_definition() is not None
                arguments = list(map(read, parts[1:]))
                return made(AstKind.CALL if is_own else AstKind.BUILTIN, arguments, cursor.spelling)
            case "CSTYLE_CAST_EXPR" | "COMPOUND_LITERAL_EXPR":
                parts = parts[-1:]  # any before it are within the type
        children = list(map(read, parts))
        match kind, children:
            case "PAREN_EXPR", [inner]:
                return inner
            case "BINARY_OPERATOR" | "COMPOUND_ASSIGNMENT_OPERATOR", [_, _]:
                if (operator := cursor.spelling) in _BINARY:
                    return made(_BINARY[operator], children, operator)
            case "UNARY_OPERATOR", [operand]:
                operator = self._around(span, parts[0])
                if operator in ("++", "--"):
                    one = made(AstKind.CONSTANT, [], "", 1)
                    return made(AstKind.ASSIGN, [operand, one], operator[0] + "=")
                kinds = {"*": AstKind.DEREFERENCE, "&": AstKind.ADDRESS}
                if operator in ("*", "&", "+", "-", "!", "~"):
                    return made(kinds.get(operator, AstKind.OPERATOR), children, operator)
            case "ARRAY_SUBSCRIPT_EXPR", [left, right]:
                if not (left.type.target or right.type.target):
                    return made(AstKind.COMPONENT, children)
                pointer = left.type if left.type.target else right.type
                return made(
                    AstKind.DEREFERENCE, [AstNode(AstKind.OPERATOR, pointer, span, children, "+")]
                )
            case "MEMBER_REF_EXPR", [whole]:
                record = parts[0].type.get_canonical()
                record = record.get_pointee() if whole.type.target else record
                if (bits := record.get_offset(cursor.spelling)) >= 0:  # not if it has no name
                    return made(AstKind.MEMBER, [_object(whole)], "", bits // 8)
            case "FOR_STMT", [_, _, _, _]:
                return made(AstKind.FOR, children)
            case "UNEXPOSED_EXPR", [_] if not self._around(span, parts[0]):
                # as_int(x) is a macro, which puts parentheses of its own around x.
                keeps_bits = parts[0].kind == CursorKind.PAREN_EXPR and not text.startswith("(")
                return made(AstKind.CAST, children, "as" * keeps_bits)
            case "UNEXPOSED_EXPR", [inner] if _SWIZZLE.fullmatch(self._around(span, parts[0])):
                return made(AstKind.COMPONENT, [_object(inner)])
            case "UNEXPOSED_EXPR", _ if _DESIGNATOR.match(text):
                return made(AstKind.SEQUENCE, children)
            case "UNEXPOSED_STMT", [inner] if inner.kind in (AstKind.FOR, AstKind.LOOP):
                return made(AstKind.SEQUENCE, children)  # with a hint to unroll it
            case _ if kind in _PLAIN:
                return made(_PLAIN[kind], children, "return" * (kind == "RETURN_STMT"))
        raise Unproved(f"cmdbuf cannot analyse `{text}` in its source")

    def _around(self, span: slice, child: Any) -> str:
        """Return the text of a span that lies outside one child, without spaces."""
        inner = compiler.span(child)
        text = self._text[span.start : inner.start] + self._text[inner.stop : span.stop]
        return text.replace(" ", "")


def _is_code(cursor: Any) -> bool:
    """Say whether a cursor may run. One of an unknown kind may, and so is refused later."""
    kind = cursor.kind
    is_passive = kind.is_reference() or kind.is_attribute() or kind.is_declaration()
    return kind == CursorKind.VAR_DECL or not is_passive


def _initial_values(declaration: Any) -> frozenset[float]:
    """Return the numbers that a variable is initialized with, or none if any is unknown."""
    last = list(declaration.get_children())[-1:]
    is_array = "ARRAY" in declaration.type.get_canonical().kind.name
    if is_array and not (last and last[0].kind == CursorKind.INIT_LIST_EXPR):
        return frozenset()
    return _values(last[0] if is_array else declaration)


def _values(cursor: Any) -> frozenset[float]:
    """Return the numbers in a constant or a list of them, or none if any is unknown."""
    values, waiting = set[float](), [cursor]
    while waiting:
        if (each := waiting.pop()).kind == CursorKind.INIT_LIST_EXPR:
            waiting += each.get_children()
        elif (value := compiler.number_value(each)) is None or len(values) > _MAX_VALUES:
            return frozenset()
        else:
            values.add(value)
    return frozenset(values)


def _scalars(given: Any) -> frozenset[str]:
    """Name the scalar types within a type."""
    plain = given.get_canonical()
    name = plain.kind.name
    if name == "RECORD":
        return frozenset[str]().union(*(_scalars(field.type) for field in plain.get_fields()))
    if name.endswith(("ARRAY", "VECTOR")):
        return _scalars(plain.element_type)
    return frozenset([_NUMBERS.get(name, name.lower())])


def _object(node: AstNode) -> AstNode:
    target = node.type.target
    return node if target is None else AstNode(AstKind.DEREFERENCE, target, node.span, [node])
