"""These edits make a kernel get some of its loads from functions, which we call accessors.

An accessor is given the address, and may compute the element. It is safe for any address, so a loop
may call it ahead of the test that would have ended the loop, and have several loads in flight.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from cmdbuf.kernels import builtins
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode, Space

Edit = tuple[int, int, str]  # what takes the place of a span of the text

_SIMPLE = (AstKind.VARIABLE, AstKind.CONSTANT, AstKind.CAST, AstKind.OPERATOR)
_DECLARING = (AstKind.DECLARATIONS, AstKind.DECLARE, AstKind.ASSIGN)
_NOT_STRAIGHT = (AstKind.JUMP, AstKind.FOR, AstKind.LOOP, AstKind.SWITCH, AstKind.CALL)
_UNROLLED_HEAD = """bool {goes_on} = true; for ({start}; {goes_on};)
#pragma unroll
for (int cmdbuf_pass = 0; cmdbuf_pass < {passes}; cmdbuf_pass++) {{
    {goes_on} = {goes_on} && ({condition}) && !({test}); {loads} if ({goes_on}) {{ {{"""


class BreakingLoop(NamedTuple):
    """A loop whose body begins with `if (...) break;`. A compiler moves no load ahead of that."""

    node: AstNode
    loads: dict[AstNode, int]  # those whose address is known at its start, with their parameters


def loaded_sizes(kernel: Kernel) -> dict[int, int]:
    """Return the parameters that an accessor can serve, each with the size of its elements.

    The kernel itself must do nothing with their memory but load numbers of one size.
    """
    effects, sizes = kernel.effects, dict[int, set[int]]()
    if any(touch.parameter < 0 for touch in effects.touches):
        return {}
    for node, parameter, _ in effects.places:
        is_number = node.kind is AstKind.DEREFERENCE and node.type.number
        is_global = node.type.space in (Space.GLOBAL, Space.CONSTANT)
        sizes.setdefault(parameter, set()).add(node.type.size if is_number and is_global else 0)
    others = {touch.parameter for touch in effects.touches if touch.writes or not touch.spelling}
    return {at: min(e) for at, e in sizes.items() if len(e) == 1 and all(e) and at not in others}


def breaking_loops(kernel: Kernel, parameters: Collection[int]) -> Iterator[BreakingLoop]:
    """Yield the outermost such loops that load through these parameters, and store nothing."""
    body = kernel.functions[kernel.name].body
    exposed = {e.children[0].variable() for e in body.walk() if e.kind is AstKind.ADDRESS}
    for loop in (each for each in body.children if each.kind is AstKind.FOR):
        *clauses, block = loop.children
        if block.kind is not AstKind.SEQUENCE or not (test := _test_of_break(block)):
            continue
        rest = [node for statement in block.children[1:] for node in statement.walk()]
        is_movable = all(_is_simple(each, _DECLARING) for each in (*clauses, test))
        if not is_movable or any(map(_has_effects, rest)):
            continue
        loads = {}
        for node, parameter, _ in kernel.effects.places:
            if parameter in parameters and node in rest and _is_simple(node.children[0]):
                earlier = (
                    e for e in rest if e.span.start < node.span.start and e.kind in _DECLARING
                )
                changed = {e.children[0].variable() if e.kind is AstKind.ASSIGN else e.variable()
                           for e in earlier}  # fmt: skip
                if (changed | exposed).isdisjoint({e.variable() for e in node.walk()} - {None}):
                    loads[node] = parameter
        if loads:
            yield BreakingLoop(loop, loads)


def edits(
    kernel: Kernel, accessors: dict[int, str], loops: Collection[BreakingLoop], passes: int
) -> Iterator[Edit]:
    """Yield the edits by which a kernel calls these accessors, given by parameter.

    Each of the `loops` starts the loads of that many passes together.
    """

    def opening(node: AstNode, parameter: int) -> str:
        return f"as_{node.type.number}({accessors[parameter]}(cmdbuf_closure, &("

    text = kernel.text
    for node, parameter, _ in kernel.effects.places:
        if parameter in accessors and not any(node in each.loads for each in loops):
            yield node.span.start, node.span.start, opening(node, parameter)
            yield node.span.stop, node.span.stop, ")))"
    for loop, loads in loops:
        start, condition, increment, block = loop.children
        names, declarations, test = dict[str, str](), [], _test_of_break(block)
        for node, parameter in loads.items():
            if (place := text[node.span]) not in names:
                names[place] = f"cmdbuf_loaded{len(names)}"
                value = f"{opening(node, parameter)}{place})))"
                declarations.append(f"const {node.type.number} {names[place]} = {value};")
            yield node.span.start, node.span.stop, names[place]
        assert test is not None
        head = _UNROLLED_HEAD.format(
            goes_on=f"cmdbuf_goes_on{loop.span.start}",
            start=text[start.span].rstrip("; "),
            condition=text[condition.span],
            test=text[test.span],
            passes=passes,
            loads=" ".join(declarations),
        )
        yield loop.span.start, block.children[0].span.stop, head
        yield block.span.stop, block.span.stop, f" {text[increment.span]}; }} }}"


def _test_of_break(block: AstNode) -> AstNode | None:
    """Return the test of a block's first statement, if that is `if (test) break;`."""
    for guard in block.children[:1]:
        if guard.kind is AstKind.CHOICE and len(guard.children) == 2:
            test, then = guard.children
            if [e.name for e in then.walk() if e.kind is not AstKind.SEQUENCE] == ["break"]:
                return test
    return None


def _is_simple(root: AstNode, allowed: tuple[AstKind, ...] = ()) -> bool:
    """Say whether some code only computes with private variables, and cannot trap."""
    return all(
        node.kind in _SIMPLE + allowed
        and node.type.space is not Space.LOCAL
        and node.name not in ("/", "%")
        for node in root.walk()
    )


def _has_effects(node: AstNode) -> bool:
    """Say whether a node may store to memory, wait, or leave the straight path."""
    if node.kind is AstKind.BUILTIN:
        return node.name in builtins.BARRIERS or any(each.type.target for each in node.children)
    is_store = node.kind is AstKind.ASSIGN and node.children[0].variable() is None
    return is_store or node.kind in _NOT_STRAIGHT
