"""A kernel's syntax tree, its types, and the checks that it uses nothing we cannot follow."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from pycparser import CParser, c_ast
from pycparser.c_parser import ParseError

from cmdbuf.optimize import Unproved
from cmdbuf.optimize.tokens import WORK_ITEM_FUNCTIONS, Declaration, without_attributes

Node = Any

# pycparser reads C, so address spaces stand in as qualifiers that the kernel cannot have.
GLOBAL, LOCAL = "volatile", "restrict"
_AS_C = {
    "__global": GLOBAL,
    "__local": LOCAL,
    "__constant": "const",
    "__private": "",
    "__kernel": "",
}

_INTEGERS = {"char": 1, "short": 2, "int": 4, "long": 8}
_INTEGERS |= {f"u{name}": size for name, size in _INTEGERS.items()}
_SCALARS = {**_INTEGERS, "half": 2, "float": 4, "double": 8}
_SIZES = _SCALARS | {
    f"{name}{count}": size * (4 if count == 3 else count)
    for name, size in _SCALARS.items()
    for count in (2, 3, 4, 8, 16)
}
_POINTER_SIZED = ("size_t", "ptrdiff_t", "intptr_t", "uintptr_t")
_BUILT_IN_TYPES = {*_SIZES, *_POINTER_SIZED, "bool"} - {
    "char",
    "short",
    "int",
    "long",
    "float",
    "double",
}
_PRELUDE = f"typedef int {', '.join(sorted(_BUILT_IN_TYPES))};\n"

BARRIERS = {"barrier", "work_group_barrier"}
# Their results are fixed by the standard, to the bit.
_EXACT = re.compile(
    r"(convert|as)_\w+|v(load|store)a?(_half)?\d*(_rt.)?|is[a-z]+|f?(abs|min|max)|abs_diff|clamp"
    r"|fma|copysign|floor|ceil|trunc|rint|round|sign(bit)?|step|(bit)?select|any|all|shuffle2?"
    r"|(add|sub|mad)_sat|r?hadd|clz|ctz|popcount|rotate|upsample|(mul|mad)(24|_hi)"
    r"|(read_|write_)?mem_fence"
)
_LIBRARY = re.compile(
    r"(native_|half_|fast_)?(a?(sin|cos|tan)(h|pi)?|atan2(pi)?|sincos|exp(2|10|m1)?|r?sqrt|cbrt"
    r"|log(2|10|1p|b)?|pow[nr]?|rootn|hypot|erfc?|[lt]gamma|fmod|remainder|fdim|fract|frexp|ldexp"
    r"|modf|ilogb|nextafter|m(ax|in)mag|mad|mix|smoothstep|degrees|radians|dot|cross|length"
    r"|distance|normalize|recip|divide)"
)
_CONSTANTS = re.compile(
    r"M_\w+|(FLT|DBL|CLK)_\w+|[US]?(CHAR|SHRT|INT|LONG)_(MIN|MAX|BIT)|HUGE_VALF?|INFINITY|NAN"
    r"|MAXFLOAT|NULL|true|false"
)
_FORBIDDEN = {
    r"atom(ic)?_\w+": "it uses atomics, whose order a merge would change",
    r"volatile|__volatile__": "it uses volatile memory",
    r"printf": "it prints",
    r"image[123]d\w*_t|sampler_t": "it uses images",
    r"goto": "it uses goto",
    r"(ext_)?vector_(type|size)|__generic|overloadable|asm|__asm__|cmdbuf_\w+": "it uses {0}",
    r"#\s*pragma(?!\s+(unroll|nounroll|OPENCL\s+EXTENSION)\b).*": "it is under {0}",
}
_ANY_FORBIDDEN = re.compile("|".join(_FORBIDDEN))


def walk(node: Node) -> Iterator[Node]:
    yield node
    for name, child in node.children():
        if not (name == "field" or name.startswith("name[")):  # members are not variables
            yield from walk(child)


def called(node: Node) -> list[str]:
    return [each.name.name for each in walk(node) if isinstance(each, c_ast.FuncCall)]


def is_library_function(name: str) -> bool:
    return bool(_LIBRARY.fullmatch(name))


class Program:
    """A kernel and what it needs, parsed."""

    def __init__(self, declarations: list[Declaration], measure: Callable[[str], int]) -> None:
        self._measure = cache(measure)  # the compiler lays out records, so it is asked
        for token in {token for each in declarations for token in each.tokens}:
            if _ANY_FORBIDDEN.fullmatch(token):
                reason = next(
                    text for rule, text in _FORBIDDEN.items() if re.fullmatch(rule, token)
                )
                raise Unproved(reason.format(token))
        for words in (set(each.tokens) for each in declarations):
            if "typedef" in words and "{" not in words and words & _AS_C.keys():
                raise Unproved("it has an address space inside a typedef. Write it out")
        lines = [
            " ".join(_AS_C.get(t, t) for t in without_attributes(each.tokens) if t[0] != "#")
            for each in declarations
        ]
        try:
            tree = CParser().parse(_PRELUDE + "\n".join(lines))
        except ParseError as error:
            raise Unproved(f"the parser cannot read its source ({error})") from None
        self._top = tree.ext[len(_BUILT_IN_TYPES) :]
        self._nodes = [node for top in self._top for node in walk(top)]
        self.functions = {each.decl.name: each for each in self._of(c_ast.FuncDef)}
        self._types = {each.name: each.type for each in self._of(c_ast.Typedef)[::-1]}
        self._records = {
            each.name: each for each in self._of(c_ast.Struct, c_ast.Union) if each.decls
        }
        self._check_variables()
        self._check_names()

    def file_scope_names(self) -> set[str]:
        tags = self._of(c_ast.Struct, c_ast.Union, c_ast.Enum, c_ast.Enumerator)
        names = (getattr(each, "name", None) for each in (*self._top, *tags))
        return {*filter(None, names), *self.functions}

    def resolved(self, kind: Node) -> Node:
        """The type behind any typedefs: a pointer, an array, a record, or built-in names."""
        while True:
            if isinstance(kind, c_ast.TypeDecl | c_ast.Typename):
                kind = kind.type
            elif isinstance(kind, c_ast.IdentifierType) and kind.names[0] in self._types:
                kind = self._types[kind.names[0]]
            elif isinstance(kind, c_ast.Struct | c_ast.Union) and not kind.decls:
                return self._records.get(kind.name, kind)
            else:
                return kind

    def scalar_name(self, kind: Node) -> str | None:
        """As OpenCL spells it, such as "uint" for `unsigned`; None if it is not built in."""
        if not isinstance(kind := self.resolved(kind), c_ast.IdentifierType):
            return None
        words = [word for word in kind.names if word not in ("signed", "unsigned", "int")]
        return "u" * ("unsigned" in kind.names) + (" ".join(words) or "int")

    def holds_an_index(self, kind: Node) -> bool:
        name = self.scalar_name(kind)
        return name in _POINTER_SIZED or _INTEGERS.get(str(name), 0) >= 4

    def is_integer(self, kind: Node) -> bool:
        return self.scalar_name(kind) in _INTEGERS

    def type_text(self, kind: Node) -> str | None:
        """How to spell a record's type at file scope."""
        inner = getattr(kind, "type", None)
        if isinstance(inner, c_ast.Struct | c_ast.Union) and inner.name:
            return f"{type(inner).__name__.lower()} {inner.name}"
        return " ".join(inner.names) if isinstance(inner, c_ast.IdentifierType) else None

    def size(self, kind: Node) -> int | None:
        """Of a type that is only ever used whole or by member; None for any other."""
        if size := _SIZES.get(str(self.scalar_name(kind))):
            return size
        is_record = isinstance(self.resolved(kind), c_ast.Struct | c_ast.Union)
        text = self.type_text(kind)
        if not is_record or not text or self.contains(kind, c_ast.ArrayDecl, c_ast.PtrDecl):
            return None
        return self._measure(text)

    def contains(self, kind: Node, *wanted: type) -> bool:
        kind = self.resolved(kind)
        members = [each.type for each in getattr(kind, "decls", None) or ()]
        members += [kind.type] if isinstance(kind, c_ast.ArrayDecl) else []
        return isinstance(kind, wanted) or any(self.contains(each, *wanted) for each in members)

    def _of(self, *kinds: type) -> list[Node]:
        return [node for node in self._nodes if isinstance(node, kinds)]

    def _check_variables(self) -> None:
        for each in self._top:
            is_variable = isinstance(each, c_ast.Decl) and each.name
            if (
                is_variable
                and not isinstance(each.type, c_ast.FuncDecl)
                and "const" not in each.quals
            ):
                raise Unproved(f"it uses the program-scope variable {each.name}")
        for function in self.functions.values():
            for each in walk(function.body):
                if isinstance(each, c_ast.Typedef) or "static" in getattr(each, "storage", ()):
                    raise Unproved(f"it declares {each.name} as static or a type inside a function")

    def _check_names(self) -> None:
        declared = {each.name for each in self._of(c_ast.Decl, c_ast.Enumerator)}
        built_in = set()
        for call in self._of(c_ast.FuncCall):
            name = getattr(call.name, "name", None)
            if name in WORK_ITEM_FUNCTIONS - {"get_work_dim"}:
                if getattr(call.args and call.args.exprs[0], "value", "").rstrip("uU") not in (
                    "0",
                    "1",
                    "2",
                ):
                    raise Unproved(f"it calls {name} with a dimension that is not 0, 1 or 2")
            elif name not in {*self.functions, *BARRIERS, "get_work_dim"} and not (
                isinstance(name, str) and (_EXACT.fullmatch(name) or _LIBRARY.fullmatch(name))
            ):
                raise Unproved(f"it calls {name}, which is not known to be safe")
            built_in.add(name)
        for each in self._of(c_ast.ID):
            if each.name not in declared | built_in and not _CONSTANTS.fullmatch(each.name):
                raise Unproved(f"it uses the unknown macro {each.name}")
