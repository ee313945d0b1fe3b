"""These edits make a kernel call a function, an *accessor*, in the place of some of its loads.

An accessor is given a pointer and an index, and computes the element that would have been there.
"""

from collections.abc import Iterable, Iterator, Mapping

from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode, Space
from cmdbuf.optimize.edits import Edit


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


def calling(
    kernel: Kernel, accessors: Mapping[int, str], nodes: Iterable[AstNode]
) -> Iterator[Edit]:
    """Yield the edits by which the loads among some nodes call the accessor of their parameter."""
    parameters = {node: parameter for node, parameter, _ in kernel.effects.places}
    for node in nodes:
        if (parameter := parameters.get(node)) is None or parameter not in accessors:
            continue
        start, stop, address = node.span.start, node.span.stop, node.children[0]
        call = f"as_{node.type.number}({accessors[parameter]}(cmdbuf_closure, "
        # With the index apart, the compiler sees that the next one is a constant away.
        if address.span == node.span and address.children[0].type.target:
            bracket = kernel.text.index("[", address.children[0].span.stop)
            yield from (
                (start, start, call),
                (bracket, bracket + 1, ", ("),
                (stop - 1, stop, ")))"),
            )
        else:
            yield from ((start, start, f"{call}&("), (stop, stop, "), 0))"))
