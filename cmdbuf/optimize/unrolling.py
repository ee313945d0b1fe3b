"""These edits unroll a loop whose body begins with `if (...) break;`, as a reduction's does.

No compiler moves a load ahead of that test, so each pass waits for memory in turn. The unrolled
loop first works out that the next few passes all take place, and then makes them with no test.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cmdbuf.kernels import builtins
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode, Space
from cmdbuf.optimize import accessors
from cmdbuf.optimize.edits import Edit, edited

_ARITHMETIC = (AstKind.VARIABLE, AstKind.CONSTANT, AstKind.CAST, AstKind.OPERATOR)
_NOT_STRAIGHT = (AstKind.JUMP, AstKind.FOR, AstKind.LOOP, AstKind.SWITCH, AstKind.CALL)
_EDITED = builtins.WORK_ITEM_FUNCTIONS | builtins.BARRIERS
_BLOCKS = """
for (;;) {{
    bool cmdbuf_goes_on = true;
    {{ {saving} {{ {shadows}
#pragma unroll
        for (int cmdbuf_pass = 0; cmdbuf_pass < {passes}; cmdbuf_pass++) {{
            cmdbuf_goes_on &= ({condition}) && !({test}); {counting} {increment};
        }}
    }} }}
    if (!cmdbuf_goes_on) break;
#pragma unroll
    for (int cmdbuf_pass = 0; cmdbuf_pass < {passes}; cmdbuf_pass++) {{ {{ {work} }} {increment}; }}
}}
"""


class BreakingLoop(NamedTuple):
    """Such a loop, whose end depends on nothing that it loads."""

    node: AstNode
    test: AstNode
    counting: list[AstNode]  # the statements after the test that only add to an integer

    @property
    def statements(self) -> list[AstNode]:
        return self.node.children[-1].children[1:]


def breaking_loops(kernel: Kernel) -> Iterator[BreakingLoop]:
    """Yield those among the kernel's outermost statements."""
    body = kernel.functions[kernel.name].body
    exposed = {e.children[0].variable() for e in body.walk() if e.kind is AstKind.ADDRESS}
    for loop in (each for each in body.children if each.kind is AstKind.FOR):
        start, condition, increment, block = loop.children
        if block.kind is not AstKind.SEQUENCE or not (test := _test_of_break(block)):
            continue
        statements = block.children[1:]
        counting = list(filter(_counts, statements))
        control = [condition, test, increment, *counting]
        others = [node for each in statements if each not in counting for node in each.walk()]
        changed = {node.children[0].variable() for node in others if node.kind is AstKind.ASSIGN}
        changed |= {node.number for node in others if node.kind is AstKind.DECLARE}
        used = {node.number for e in control for node in e.walk() if node.kind is AstKind.VARIABLE}
        is_counted = _counts(increment) and _is_arithmetic(condition) and _is_arithmetic(test)
        is_straight = not any(map(_must_stay, [*start.walk(), *others]))
        is_straight &= not any(each.kind is AstKind.DEREFERENCE for each in start.walk())
        if is_counted and is_straight and used.isdisjoint(changed | exposed):
            yield BreakingLoop(loop, test, counting)


def unrolled(
    kernel: Kernel, loop: BreakingLoop, blocks: Sequence[int], functions: Mapping[int, str]
) -> Iterator[Edit]:
    """Yield the edits that put loops over blocks of so many passes ahead of a loop.

    `functions` has the accessors, by parameter.
    """
    text, (start, condition, increment, body) = kernel.text, loop.node.children
    counters = {e.children[0].name: e.children[0].type.number for e in (increment, *loop.counting)}
    parts = {
        "saving": " ".join(f"const {kind} cmdbuf_saved_{e} = {e};" for e, kind in counters.items()),
        "shadows": " ".join(f"{kind} {e} = cmdbuf_saved_{e};" for e, kind in counters.items()),
        "condition": text[condition.span],
        "test": text[loop.test.span],
        "counting": " ".join(f"{text[each.span]};" for each in loop.counting),
        "increment": text[increment.span],
        "work": " ".join(_loading_first(kernel, each, functions) for each in loop.statements),
    }
    ahead = "".join(_BLOCKS.format(passes=each, **parts) for each in blocks)
    rest = f"for (; {parts['condition']}; {parts['increment']})"
    yield loop.node.span.start, body.span.start, f"{{ {text[start.span]}; {ahead} {rest}"
    yield body.span.stop, body.span.stop, "}"


def _loading_first(kernel: Kernel, statement: AstNode, functions: Mapping[int, str]) -> str:
    """Return a statement that begins with the loads that all of its branches make."""
    text, nodes, edits, loads = kernel.text, list(statement.walk()), list[Edit](), dict[str, str]()
    is_plain = not any(each.kind in (AstKind.ASSIGN, AstKind.DECLARE) for each in nodes[1:])
    is_expression = statement.kind is AstKind.ASSIGN and is_plain
    sure = _sure_loads(statement.children[1], text) if is_expression else set()
    first = {node for node, _, writes in kernel.effects.places if not writes}
    for node in statement.children[1].walk() if sure else ():
        if node in first and (place := text[node.span]) in sure:
            name = f"cmdbuf_loaded{sorted(sure).index(place)}"
            value = edited(text, node.span, accessors.calling(kernel, functions, [node]))
            loads[name] = f"const {node.type.number} {name} = {value};"
            edits.append((node.span.start, node.span.stop, name))
            nodes.remove(node)
    edits += accessors.calling(kernel, functions, nodes)
    whole = f"{' '.join(loads.values())} {edited(text, statement.span, edits)};"
    return f"{{ {whole} }}" if loads else whole


def _sure_loads(node: AstNode, text: str) -> set[str]:
    """Return the text of the plain loads that an expression makes whichever way it goes."""
    if node.kind is AstKind.DEREFERENCE:
        return {text[node.span]} if node.type.number and _is_arithmetic(node.children[0]) else set()
    parts = [] if node.kind is AstKind.ADDRESS else [_sure_loads(e, text) for e in node.children]
    if node.kind is AstKind.CHOICE:
        return parts[0] | (parts[1] & parts[2] if parts[2:] else set())
    return set[str]().union(*parts)


def _test_of_break(block: AstNode) -> AstNode | None:
    """Return the test of a block's first statement, if that is `if (test) break;`."""
    for guard in block.children[:1]:
        if guard.kind is AstKind.CHOICE and len(guard.children) == 2:
            test, then = guard.children
            if [e.name for e in then.walk() if e.kind is not AstKind.SEQUENCE] == ["break"]:
                return test
    return None


def _counts(statement: AstNode) -> bool:
    """Say whether a statement only adds to an integer variable."""
    if statement.kind is not AstKind.ASSIGN or statement.name not in ("+=", "-="):
        return False
    target = statement.children[0]
    is_integer = target.type.number and target.type.is_signed is not None
    return bool(is_integer) and all(map(_is_arithmetic, statement.children))


def _is_arithmetic(root: AstNode) -> bool:
    """Say whether an expression only computes with private variables, and cannot trap."""
    return all(
        node.kind in _ARITHMETIC and node.name not in ("/", "%") and not _must_stay(node)
        for node in root.walk()
    )


def _must_stay(node: AstNode) -> bool:
    """Say whether a node leaves the straight path, or has an edit of the routine's own."""
    return node.kind in _NOT_STRAIGHT or node.name in _EDITED or node.type.space is Space.LOCAL
