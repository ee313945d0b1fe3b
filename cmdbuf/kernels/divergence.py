"""This analysis proves that all the work-items of a group reach the same barriers.

OpenCL demands it, but a GPU forgives those that return early. In a merged kernel they go on to
other work, and the rest would wait for ever.
"""

from cmdbuf.kernels import Unproved, builtins
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode, Space

_ID_FUNCTIONS = ("get_local_id", "get_global_id")
_MAX_PASSES = 32
_BRANCHES = (AstKind.CHOICE, AstKind.SWITCH)


class Divergence:
    """An analysis of the values and paths that vary between the work-items of a group."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        # Variables by number; results by their function's name; loops and switches that some
        # work-items may leave before others.
        self._varying: set[int | str | AstNode | None] = set()
        for node in kernel.nodes():  # what a pointer can reach is not followed
            if node.kind is AstKind.ADDRESS:
                self._note(node.children[0].variable(), True)
            self._note(node.variable(), node.type.is_array and node.type.space is Space.PRIVATE)
        self._with_barriers: set[str] = set()  # functions with a barrier
        self._around: list[AstNode] = []

    def check(self) -> None:
        """Raise Unproved if only some work-items of a group may reach a barrier."""
        for _ in range(_MAX_PASSES):
            known = len(self._varying)
            for function in self._kernel.functions.values():
                self._function, self._has_returned = function.name, False
                self._visit(function.body, False)
            if len(self._varying) == known:
                return
        raise Unproved("its barriers depend on too many variables to follow")

    def _visit(self, node: AstNode, is_divergent: bool) -> bool:
        """Say whether a node's value varies. It `is_divergent` if only some work-items get here."""
        is_divergent |= self._has_returned
        if node.kind in (AstKind.FOR, AstKind.LOOP, AstKind.SWITCH, AstKind.CHOICE):
            return self._control(node, is_divergent)
        parts = [self._visit(child, is_divergent) for child in node.children]
        match node.kind:
            case AstKind.VARIABLE:
                return node.number in self._varying and node.type.space is not Space.LOCAL
            case AstKind.DECLARE | AstKind.ASSIGN:
                target = node if node.kind is AstKind.DECLARE else node.children[0]
                self._note(target.variable(), is_divergent or any(parts))
            case AstKind.CALL | AstKind.BUILTIN:
                return self._call(node, parts, is_divergent)
            case AstKind.JUMP:
                self._note(self._function, node.name == "return" and (is_divergent or any(parts)))
                self._has_returned |= is_divergent and node.name == "return"
                for each in reversed(self._around if is_divergent else ()):
                    self._varying.add(each)
                    if node.name == "break" or (
                        node.name != "return" and each.kind is not AstKind.SWITCH
                    ):
                        break
        return any(parts)

    def _control(self, node: AstNode, is_divergent: bool) -> bool:
        """Visit a branch or a loop, and say whether its test or its value varies.

        The tree does not tell which part of a LOOP is its test, so any expression may be.
        """
        children, varies = node.children, False
        if node.kind in _BRANCHES:
            varies, children = self._visit(children[0], is_divergent), children[1:]
        self._around += [node] * (node.kind is not AstKind.CHOICE)
        is_divergent |= varies or node in self._varying
        for child in children:
            is_test = node.kind is AstKind.LOOP or (
                node.kind is AstKind.FOR and child is children[1]
            )
            value = self._visit(child, is_divergent) and bool(child.type.text)
            self._note(node, value and is_test)
            varies |= value
        if node.kind is not AstKind.CHOICE:
            self._around.pop()
        return varies

    def _call(self, node: AstNode, parts: list[bool], is_divergent: bool) -> bool:
        if node.name in builtins.BARRIERS or node.name in self._with_barriers:
            self._with_barriers.add(self._function)
            if is_divergent:
                raise Unproved("some work-items of a group may skip a barrier that others wait at")
        if node.kind is AstKind.BUILTIN:
            return node.name in _ID_FUNCTIONS or any(parts)
        parameters = self._kernel.functions[node.name].parameters
        for parameter, varies in zip(parameters, parts, strict=True):
            self._note(parameter.number, varies)
        return node.name in self._varying

    def _note(self, holder: int | str | AstNode | None, varies: bool) -> None:
        if varies and holder is not None:
            self._varying.add(holder)
