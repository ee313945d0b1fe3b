"""This analysis finds which arguments can reach an address, a loop's bound, a divisor or a buffer.

It is a graph of dependencies, on data and on control, that ignores the order of statements and
tells no call of a helper from another. So it may find a dependency that is not there, but misses
none.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from cmdbuf.kernels import builtins, unspecified
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode, Space

# What holds a value: a variable by its number, the memory behind a pointer variable, a function's
# result, whether its statements are reached, or one of the two below.
Holders = frozenset[Hashable]
Key = TypeVar("Key")

_CRITICAL, _PREDICATE = "critical", "predicate"
_NONE: Holders = frozenset()
_PLACES = (AstKind.VARIABLE, AstKind.DEREFERENCE, AstKind.MEMBER)
_VECTOR_ACCESS = re.compile(r"v(load|store)\w*")


class UnsafeOperand(NamedTuple):
    """An operand for some of whose values OpenCL leaves the result unspecified."""

    operation: unspecified.Operation
    sources: frozenset[int]  # the parameters that it depends on


class Dataflow:
    """The dependencies within one kernel, as sets of its parameters.

    A pointer or an image stands for its contents.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._needs: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._operands: list[tuple[unspecified.Operation, Holders]] = []
        self._has_unknown_pointer = False  # a pointer comes from memory or from a number
        for function in kernel.functions.values():
            self._function = function.name
            self._value(function.body, frozenset([("reached", function.name)]))
        self._parameters = [
            ("behind", each.number) if each.type.target else each.number
            for each in kernel.parameters
        ]
        # Other values in these parameters may make the kernel crash or hang.
        self.critical = self._sources([_CRITICAL])
        # These decide whether it touches global memory, which is harmless only within bounds.
        self.predicates = self._sources([_PREDICATE])
        self.inputs = [self._sources([each]) for each in self._parameters]  # of each one's contents
        self.operands = [
            UnsafeOperand(what, self._sources(holders)) for what, holders in self._operands
        ]

    def _sources(self, holders: Iterable[Hashable]) -> frozenset[int]:
        """Return the parameters that any of these holders may depend on."""
        found = closure(holders, self._needs)
        return frozenset(
            n
            for n, each in enumerate(self._parameters)
            if self._has_unknown_pointer or each in found
        )

    def _flow(self, targets: Iterable[Hashable], sources: Holders) -> None:
        for target in targets:
            self._needs[target] |= sources

    def _value(self, node: AstNode, control: Holders) -> Holders:
        """Return what a node's value depends on. `control` decides whether it is reached."""
        if node.kind in (AstKind.CHOICE, AstKind.SWITCH):
            test = self._value(node.children[0], control)
            return test.union(*(self._value(each, control | test) for each in node.children[1:]))
        if node.kind in (AstKind.FOR, AstKind.LOOP):
            self._loop(node, control)
            return _NONE
        if node.kind is AstKind.ADDRESS or (node.type.is_array and node.kind in _PLACES):
            return self._address(
                node.children[0] if node.kind is AstKind.ADDRESS else node, control
            )
        parts = [self._value(child, control) for child in node.children]
        value = _NONE.union(*parts)
        if operation := unspecified.operation_at(node, self._kernel.text):
            # Even an operand made of ids and constants is seen by the check only if it is reached.
            operand = value | control if operation.is_narrow else value
            self._operands.append((operation, parts[-1] if operation.may_trap else operand))
            if operation.may_trap:
                self._flow([_CRITICAL], parts[-1] | control)
        match node.kind:
            case AstKind.VARIABLE:
                return frozenset([node.number])
            case AstKind.DEREFERENCE:
                self._flow([_CRITICAL], value)
                self._flow([_PREDICATE if node.type.space is Space.GLOBAL else _CRITICAL], control)
                return value | self._behind(node.children[0])
            case AstKind.COMPONENT if parts[1:]:
                self._flow([_CRITICAL], parts[1] | control)
            case AstKind.DECLARE if parts:
                self._assign(node, node.children[0], value)
            case AstKind.ASSIGN:
                source = parts[1] if node.name == "=" else value
                self._assign(node.children[0], node.children[1], source | control)
                return source
            case AstKind.JUMP:
                self._flow([("reached", self._function)], control)
                self._flow([("result", self._function)], value | control)
                for result in node.children:
                    self._alias([("behind", self._function)], result)
            case AstKind.CALL:
                callee = self._kernel.functions[node.name]
                self._flow([("reached", node.name)], control)
                for parameter, given, part in zip(
                    callee.parameters, node.children, parts, strict=True
                ):
                    self._assign(parameter, given, part)
                return frozenset([("result", node.name)])
            case AstKind.BUILTIN:
                return self._builtin(node, parts, control)
        return value

    def _loop(self, node: AstNode, control: Holders) -> None:
        """Make a loop's test critical, and all within the loop depend on it.

        The tree does not tell which part of a LOOP is its test, so any expression may be.
        """
        self._flow([_CRITICAL], within := control | {node})
        for child in node.children:
            value = self._value(child, within)
            if child is node.children[1] if node.kind is AstKind.FOR else child.type.text:
                self._flow([node], value)

    def _builtin(self, node: AstNode, parts: list[Holders], control: Holders) -> Holders:
        value = _NONE.union(*parts)
        if node.name in builtins.BARRIERS or node.name.startswith("read_image"):
            self._flow([_CRITICAL], value | control)
        elif node.name in builtins.WORK_ITEM_FUNCTIONS:
            self._flow([_CRITICAL], value)
        elif _VECTOR_ACCESS.fullmatch(node.name):
            self._flow([_CRITICAL], parts[-2])
        for given, part in zip(node.children, parts, strict=True):
            if target := given.type.target:
                self._flow([_CRITICAL], part)
                self._flow([_PREDICATE if target.space is Space.GLOBAL else _CRITICAL], control)
                self._flow(behind := self._behind(given), value | control)
                value |= behind
        return value

    def _address(self, place: AstNode, control: Holders) -> Holders:
        """Return what a place's address depends on."""
        if place.kind is AstKind.DEREFERENCE:
            return self._value(place.children[0], control)
        if place.kind is AstKind.MEMBER:
            return self._address(place.children[0], control)
        return _NONE if place.kind is AstKind.VARIABLE else self._value(place, control)

    def _assign(self, target: AstNode, source: AstNode, value: Holders) -> None:
        self._flow(self._holders(target), value)
        if target.type.target:
            self._has_unknown_pointer |= target.kind not in (AstKind.VARIABLE, AstKind.DECLARE)
            self._alias([("behind", target.number)], source)

    def _alias(self, memory: list[Hashable], pointer: AstNode) -> None:
        if pointer.type.target:
            self._flow(memory, behind := self._behind(pointer))
            self._flow(behind, frozenset(memory))

    def _holders(self, place: AstNode) -> Holders:
        """Return what a place may be a part of."""
        if place.kind in (AstKind.MEMBER, AstKind.COMPONENT):
            return self._holders(place.children[0])
        if place.kind is AstKind.DEREFERENCE:
            return self._behind(place.children[0])
        self._has_unknown_pointer |= place.kind not in (AstKind.VARIABLE, AstKind.DECLARE)
        return frozenset([place.number])

    def _behind(self, pointer: AstNode) -> Holders:
        """Return what a pointer may point into."""
        if pointer.type.is_array:
            return self._holders(pointer)
        inner = [each for each in pointer.children if each.type.target or each.type.is_array]
        match pointer.kind:
            case AstKind.VARIABLE:
                return frozenset([("behind", pointer.number)])
            case AstKind.ADDRESS:
                return self._holders(pointer.children[0])
            case AstKind.CALL:
                return frozenset([("behind", pointer.name)])
            case AstKind.CAST | AstKind.OPERATOR | AstKind.ASSIGN | AstKind.CHOICE if inner:
                return _NONE.union(*map(self._behind, inner))
        self._has_unknown_pointer |= pointer.uncast().kind is not AstKind.CONSTANT  # which is null
        return _NONE


def closure(start: Iterable[Key], needs: Mapping[Key, Iterable[Key]]) -> set[Key]:
    """Return the keys in `start`, and all that they need, directly or not."""
    found, stack = set[Key](), list(start)
    while stack:
        if (each := stack.pop()) not in found:
            found.add(each)
            stack += needs.get(each, ())
    return found
