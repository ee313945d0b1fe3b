"""OpenCL C is a typed tree here. The analyses read it, and generated code is made by editing it."""

from collections.abc import Iterator
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import attrs

FLOATS = frozenset({"half", "float", "double"})


class Space(IntEnum):
    """An address space, numbered as clang does."""

    NONE = 0
    GLOBAL = 1
    LOCAL = 2
    CONSTANT = 3
    PRIVATE = 4
    GENERIC = 5


class Type(NamedTuple):
    """The facts about an OpenCL C type that the analyses need."""

    text: str
    size: int  # in bytes; negative if it has none
    space: Space
    is_signed: bool | None  # None unless it is an integer
    is_array: bool
    is_const: bool
    is_volatile: bool
    target: "Type | None"  # of a pointer
    is_record: bool = False  # a struct or a union
    number: str = ""  # if it is one, its type's name in the standard
    is_opaque: bool = False  # a sampler, or an image that is only read
    scalars: frozenset[str] = frozenset()  # the types of the numbers that it is made of


class AstKind(Enum):
    """The kinds of node. Syntax that means the same to the analyses shares a kind."""

    CONSTANT = auto()  # `number` is its value, if that is a known integer
    VARIABLE = auto()  # `number` tells it from others of the same name
    DECLARE = auto()  # numbered likewise; its child is the initial value
    ASSIGN = auto()  # i++ is i += 1
    CAST = auto()  # implicit ones too; its name is "as" if it keeps the bits
    OPERATOR = auto()
    ADDRESS = auto()
    DEREFERENCE = auto()  # a[i] is *(a + i), and p->x is (*p).x
    MEMBER = auto()  # `number` is its offset in bytes
    COMPONENT = auto()  # of a vector
    CALL = auto()  # of one of the program's functions
    BUILTIN = auto()
    CHOICE = auto()  # if, ?:, && and ||
    FOR = auto()  # with all of its three clauses
    LOOP = auto()
    SWITCH = auto()
    CASE = auto()
    JUMP = auto()  # break, continue and return
    DECLARATIONS = auto()
    SEQUENCE = auto()  # a block, or an expression whose value is not followed


@attrs.frozen(eq=False)
class AstNode:
    """An expression or a statement."""

    kind: AstKind
    type: Type
    span: slice  # of the program's text
    children: list["AstNode"]
    name: str = ""  # of a variable, a callee or a jump; or an operator
    number: int | None = None
    values: frozenset[float] = frozenset()  # of a float literal or a `constant` variable, if known

    def walk(self) -> Iterator["AstNode"]:
        """Yield this node and all below it, in the order of the text."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children)

    def uncast(self) -> "AstNode":
        """Return the expression within any casts."""
        return self.children[0].uncast() if self.kind is AstKind.CAST else self

    def array(self) -> "AstNode | None":
        """Return the array variable of which this node is an element or a row, or else None."""
        if self.kind is not AstKind.DEREFERENCE or self.children[0].kind is not AstKind.OPERATOR:
            return None
        decayed = self.children[0].children[0]
        if decayed.kind is not AstKind.CAST or not (whole := decayed.children[0]).type.is_array:
            return None
        return whole if whole.kind is AstKind.VARIABLE else whole.array()

    def variable(self) -> int | None:
        """Return the number of the variable that this node is, or is a part of, or else None."""
        if self.kind in (AstKind.MEMBER, AstKind.COMPONENT):
            return self.children[0].variable()
        return self.number if self.kind in (AstKind.VARIABLE, AstKind.DECLARE) else None


@attrs.frozen(eq=False)
class AstFunction:
    """The definition of a function."""

    name: str
    head: slice  # all that comes before its name
    is_kernel: bool
    parameters: list[AstNode]
    body: AstNode
