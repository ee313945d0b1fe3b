"""These tests find where an element-wise kernel must be hidden from its neighbours in a loop.

A compiler contracts a product with the sum that takes it, and rounds once. Separate kernels round
apart, so no product may pass from one call into the next, nor be shared by two. Hiding a value
costs an instruction, so it is done only where one could.
"""

from cmdbuf.kernels import builtins
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import FLOATS, AstKind, AstNode

_LIBRARY_WORK, _DIVISION_WORK = 16, 8


def stores_a_sum(kernel: Kernel) -> bool:
    """Say whether the kernel's one store is of a sum of floats that depends on a load."""
    place = kernel.effects.places[-1][0]
    store = next(e for e in kernel.nodes() if e.kind is AstKind.ASSIGN and e.children[0] is place)
    value = _unconverted(store.children[1])
    loads = any(each.kind is AstKind.DEREFERENCE for each in value.walk())
    return _is_sum(store) or (_is_sum(value) and value.kind is AstKind.OPERATOR and loads)


def may_share_a_product(kernel: Kernel) -> bool:
    """Say whether a product that may be contracted has no scalar argument for a factor.

    Another call on the same elements may then have the very same one.
    """
    scalars = {each.number for each in kernel.parameters if not each.type.target}
    scalars -= {e.children[0].variable() for e in kernel.nodes() if e.kind is AstKind.ASSIGN}
    floating = [each for each in kernel.nodes() if each.type.scalars & FLOATS]
    if any(each.kind is AstKind.CALL or builtins.LIBRARY.fullmatch(each.name) for each in floating):
        return True
    return any(map(_is_sum, floating)) and any(
        scalars.isdisjoint(each.uncast().variable() for each in node.children)
        for node in floating
        if node.name in ("*", "*=", "/", "/=") and len(node.children) == 2
    )


def arithmetic(kernel: Kernel) -> int:
    """Estimate the instructions that a kernel without loops spends on its result."""
    nodes = [each for each in kernel.nodes() if each.type.scalars & FLOATS]
    calls = sum(
        bool(builtins.LIBRARY.fullmatch(e.name)) for e in nodes if e.kind is AstKind.BUILTIN
    )
    divisions = sum(each.name in ("/", "/=") for each in nodes)
    simple = sum(each.kind is AstKind.OPERATOR for each in nodes)
    return max(1, simple + _DIVISION_WORK * divisions + _LIBRARY_WORK * calls)


def _is_sum(node: AstNode) -> bool:
    is_binary = node.name in ("+", "-", "+=", "-=") and len(node.children) == 2
    return is_binary and node.type.number in FLOATS


def _unconverted(node: AstNode) -> AstNode:
    """Strip the casts that leave a value's type as it is."""
    while node.kind is AstKind.CAST and node.type.number == node.children[0].type.number:
        node = node.children[0]
    return node
