"""These tests find what a compiler may be shown of a kernel without changing how it rounds.

A compiler contracts a product with the sum that takes it, if it sees both at once. Separate kernels
round apart, so no product may pass from one call into the next, nor be shared by two. Hiding a
value costs an instruction, so it is done only where one could.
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


def coefficients(kernel: Kernel) -> set[int]:
    """Return scalar parameters of which each product has one for a factor, or else none.

    If all of those are 1 or -1, no product rounds, and the compiler may know it. `x + y` is such a
    call in pyopencl.array.
    """
    scalars = {e.number: at for at, e in enumerate(kernel.parameters) if e.type.number in FLOATS}
    found = set[int]()
    for node in kernel.nodes():
        if node.kind in (AstKind.CALL, AstKind.BUILTIN) and node.type.scalars & FLOATS:
            return set()
        if node.kind is AstKind.ASSIGN and node.children[0].variable() in scalars:
            return set()
        if node.kind in (AstKind.OPERATOR, AstKind.ASSIGN) and _is_product(node):
            factors = [scalars.get(each.uncast().variable()) for each in node.children]
            if node.name != "*" or factors == [None, None]:
                return set()
            found.add(next(each for each in factors if each is not None))
    return found


def rounds_alike_unrolled(kernel: Kernel) -> bool:
    """Say whether a kernel rounds alike with its loops unrolled and its integer arguments known.

    It does if each product stays within its expression, and none can move out of a loop.
    """
    for node in kernel.nodes():
        children = node.children
        if node.kind is AstKind.CALL or _converts_an_index(node):
            return False
        is_kept = node.kind is AstKind.DECLARE or (
            node.kind is AstKind.ASSIGN and children[0].variable() is not None
        )
        passed_on = children[1:] if node.kind is AstKind.CHOICE else []
        if is_kept:
            passed_on = (
                [node] if node.kind is AstKind.ASSIGN and node.name != "=" else children[-1:]
            )
        if any(map(_is_product, passed_on)):
            return False
        if node.kind in (AstKind.FOR, AstKind.LOOP):
            inner = list(node.walk())
            changed = {e.children[0].variable() for e in inner if e.kind is AstKind.ASSIGN} - {None}
            if any(_is_product(each) and not _loads_by(each, changed) for each in inner):
                return False
    return True


def has_plain_divisors(kernel: Kernel) -> bool:
    """Say whether each integer divisor is a constant, or a parameter as it was given."""
    given = {each.number for each in kernel.parameters}
    given -= {e.children[0].variable() for e in kernel.nodes() if e.kind is AstKind.ASSIGN}
    given -= {e.children[0].variable() for e in kernel.nodes() if e.kind is AstKind.ADDRESS}
    divisions = (e for e in kernel.nodes() if e.name in ("/", "%", "/=", "%="))
    divisors = (e.children[1].uncast() for e in divisions if not e.type.scalars & FLOATS)
    return all(e.kind is AstKind.CONSTANT or e.variable() in given for e in divisors)


def arithmetic(kernel: Kernel) -> int:
    """Estimate the instructions that a kernel without loops spends on its result."""
    nodes = [each for each in kernel.nodes() if each.type.scalars & FLOATS]
    calls = sum(
        bool(builtins.LIBRARY.fullmatch(e.name)) for e in nodes if e.kind is AstKind.BUILTIN
    )
    divisions = sum(each.name in ("/", "/=") for each in nodes)
    simple = sum(each.kind is AstKind.OPERATOR for each in nodes)
    return max(1, simple + _DIVISION_WORK * divisions + _LIBRARY_WORK * calls)


def _is_product(node: AstNode) -> bool:
    """Say whether the last operation of a float that is no constant may be a multiplication."""
    node = node.uncast()
    if node.kind is AstKind.OPERATOR and (len(node.children) == 1 or node.name == ","):
        return _is_product(node.children[-1])
    is_constant = not any(each.kind is AstKind.VARIABLE for each in node.walk())
    multiplies = node.name in ("*", "/", "*=", "/=") or builtins.LIBRARY.fullmatch(node.name)
    is_operation = node.kind in (AstKind.OPERATOR, AstKind.ASSIGN, AstKind.BUILTIN)
    return bool(is_operation and multiplies and node.type.scalars & FLOATS) and not is_constant


def _loads_by(node: AstNode, variables: set[int | None]) -> bool:
    """Say whether an expression has a load whose address has one of these variables."""
    loads = (each for each in node.walk() if each.kind is AstKind.DEREFERENCE)
    return any(part.variable() in variables for each in loads for part in each.walk())


def _converts_an_index(node: AstNode) -> bool:
    """Say whether a node makes a float of an integer that is neither a constant nor a load."""
    converts = node.kind in (AstKind.CAST, AstKind.ASSIGN, AstKind.BUILTIN)
    return bool(converts and node.type.scalars & FLOATS) and any(
        each.uncast().kind not in (AstKind.CONSTANT, AstKind.DEREFERENCE)
        for each in node.children
        if not (each.type.scalars & FLOATS or each.type.target)
    )


def _is_sum(node: AstNode) -> bool:
    is_binary = node.name in ("+", "-", "+=", "-=") and len(node.children) == 2
    return is_binary and node.type.number in FLOATS


def _unconverted(node: AstNode) -> AstNode:
    """Strip the casts that leave a value's type as it is."""
    while node.kind is AstKind.CAST and node.type.number == node.children[0].type.number:
        node = node.children[0]
    return node
