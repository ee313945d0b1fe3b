"""These tests of a kernel's code decide whether it may be merged at all, and in which ways."""

import re
from collections.abc import Iterator

from cmdbuf.kernels import Unproved, builtins
from cmdbuf.kernels.options import BEFORE_1_2
from cmdbuf.kernels.polynomials import Polynomial
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import FLOATS, AstKind, AstNode
from cmdbuf.optimize.folding import is_floating

_UNROLLED_PASSES = 16
_BRANCHES = (AstKind.CHOICE, AstKind.SWITCH, AstKind.FOR, AstKind.LOOP)


def accumulates(kernel: Kernel) -> bool:
    """Say whether a kernel may carry a float through a loop that is too long to unroll."""
    loops = {loop for nest in kernel.effects.work for loop in nest}
    long = {each.symbol for each in loops if each.passes({}) not in range(_UNROLLED_PASSES)}
    short = {each.symbol for each in loops} - long
    stride = kernel.effects.stride and kernel.effects.stride[1]
    helpers = (each for each in kernel.functions.values() if each.name != kernel.name)
    do_helpers_update = any(_updated_places(each.body, kernel.text) for each in helpers)
    for loop in (each for each in kernel.nodes() if each.kind in (AstKind.FOR, AstKind.LOOP)):
        inner, symbol = list(loop.walk()), f"pass {loop.span.start}"
        if loop is stride or symbol in short or any(e.name in builtins.BARRIERS for e in inner):
            continue
        repeated = loop.children[1:] if loop.kind is AstKind.FOR else loop.children
        carried = set[int | None]().union(*(_read_before_assigned(e, set()) for e in repeated))
        if (
            any(each.children[0].variable() in carried for each in _float_assignments(loop))
            or _updated_places(loop, kernel.text) - _moving_places(symbol, kernel)
            or (do_helpers_update and any(each.kind is AstKind.CALL for each in inner))
        ):
            return True
    return False


def _float_assignments(root: AstNode) -> Iterator[AstNode]:
    for node in root.walk():
        if node.kind is AstKind.ASSIGN and is_floating(node.type) and not node.type.is_record:
            yield node


def _updated_places(root: AstNode, text: str) -> set[str]:
    """Return the spelling of each float in memory that is assigned from its own value."""
    places = set()
    for node in _float_assignments(root):
        target, source = node.children
        is_update = node.name != "=" or text[target.span] in text[source.span]
        if is_update and target.variable() is None:
            places.add(text[target.span])
    return places


def _read_before_assigned(node: AstNode, assigned: set[int | None]) -> set[int | None]:
    """Return the variables whose values on entry to a node may be read within it.

    Those that the node surely assigns or declares are added to `assigned`.
    """
    if node.kind is AstKind.VARIABLE:
        return {node.number} - assigned
    children, target = node.children, node
    if node.kind is AstKind.ASSIGN and node.name == "=" and children[0].kind is AstKind.VARIABLE:
        target, *children = children
    found = set[int | None]()
    for child in children:
        is_sure = node.kind not in _BRANCHES or (node.kind is AstKind.FOR and child is children[0])
        if child.kind is AstKind.CASE:  # which skips what came before
            assigned.clear()
        found |= _read_before_assigned(child, assigned if is_sure else set(assigned))
    if target.kind in (AstKind.VARIABLE, AstKind.DECLARE):
        assigned.add(target.number)
    return found


def _moving_places(symbol: str, kernel: Kernel) -> set[str]:
    """Return the spelling of each place in global memory whose address follows a loop's counter."""
    moves: dict[str, bool] = {}
    for touch in kernel.effects.touches:
        if touch.writes and any(each.symbol == symbol for each in touch.loops):
            follows = touch.offset is not None and symbol in touch.offset.symbols
            moves[touch.spelling] = follows and moves.get(touch.spelling, True)
    return {spelling for spelling, follows in moves.items() if follows}


def calls_after_branching(kernel: Kernel) -> bool:
    """Say whether a built-in function may be given a value that one of two branches has made.

    An integer division counts, since a driver makes a call of it. So does a value that the compiler
    may keep from a loop's last pass, and load only for the first.
    """
    operands: list[AstNode] = []
    for node in kernel.nodes():
        divides = node.name in ("/", "%", "/=", "%=") and not node.type.scalars & FLOATS
        if node.kind is AstKind.BUILTIN or divides:
            operands += (
                e.uncast() for e in node.children if e.uncast().kind is not AstKind.CONSTANT
            )
    kept = _types_read_again(kernel)
    may_be_kept = any(e.type.scalars & kept for e in operands if e.kind is not AstKind.OPERATOR)
    return may_be_kept or (bool(operands) and _joins_paths(kernel))


def _types_read_again(kernel: Kernel) -> set[str]:
    """Return the types of the elements that the next work-item, or the next pass, may read too."""
    reads = [each for each in kernel.effects.touches if not each.writes and each.parameter >= 0]
    places = {(each.parameter, each.offset.terms) for each in reads if each.offset}
    types = set[str]()
    for touch in reads:
        counters = "item 0", *(loop.symbol for loop in touch.loops)
        offset, target = touch.offset, kernel.parameters[touch.parameter].type.target
        later = (
            offset.substituted({each: Polynomial.of(each) + Polynomial.of(1)})
            for each in counters
            if offset and each in offset.symbols
        )
        is_summarized = not (offset or touch.spelling)  # and so may stand for any accesses
        if target and (
            is_summarized or any(e and (touch.parameter, e.terms) in places for e in later)
        ):
            types |= target.scalars
    return types


def _joins_paths(kernel: Kernel) -> bool:
    """Say whether work-items may take different branches, and then go on together.

    A guard around all that is left to do is no such branch, and nor is a choice between variables.
    """
    guards = set(_guards(kernel.functions[kernel.name].body, kernel, is_last=True))
    for node in kernel.nodes():
        if node.kind in (AstKind.CHOICE, AstKind.SWITCH) and node not in guards:
            arms = (each.uncast() for each in node.children[1:])
            if not all(each.kind in (AstKind.VARIABLE, AstKind.CONSTANT) for each in arms):
                return True
    return False


def _guards(statement: AstNode, kernel: Kernel, *, is_last: bool) -> Iterator[AstNode]:
    """Yield each `if` that skips the rest of a work-item, and the `&&` and `||` of its test."""
    children = statement.children
    if statement.kind is AstKind.SEQUENCE:
        for each in children:
            yield from _guards(each, kernel, is_last=is_last and each is children[-1])
    elif kernel.effects.stride and statement is kernel.effects.stride[1]:
        yield from _guards(children[-1], kernel, is_last=True)
    elif statement.kind is AstKind.CHOICE and not statement.type.text and len(children) == 2:
        test, body = children
        only_returns = all(e.kind is AstKind.SEQUENCE or e.name == "return" for e in body.walk())
        if is_last or only_returns:
            yield statement
            while test.uncast().kind is AstKind.CHOICE and test.uncast().name:
                yield (test := test.uncast())
                test = test.children[0]
            yield from _guards(body, kernel, is_last=is_last)


def check(kernel: Kernel, calls: set[str]) -> None:
    """Raise Unproved if a kernel does what no merged kernel may."""
    for name in sorted(calls):
        if name.startswith("atom") and not builtins.COMMUTING.fullmatch(name):
            raise Unproved(f"the order of its {name} matters, and a merge would change it")
        if not builtins.is_known(name):
            raise Unproved(f"it calls {name}, which is not known to be safe to merge")
    is_old = not BEFORE_1_2.isdisjoint(kernel.options.carried)
    for node in kernel.nodes():
        if is_old and node.kind is AstKind.CONSTANT and node.type.number == "double":
            # Whether it is a float depends on a pragma, which another merged program may have.
            raise Unproved("it has a number such as 0.1 with no f, before OpenCL C 1.2")
        for child in node.children:
            if child.type.is_volatile and node.kind is not AstKind.ADDRESS:
                raise Unproved("it uses volatile memory")
            is_atomic = child.kind is AstKind.BUILTIN and child.name.startswith("atom")
            if is_atomic and not _is_statement(child, node, kernel.text):
                raise Unproved(f"it uses what {child.name} returns, which a merge would change")
    for attributes in re.findall(r"__attribute__ ?\( ?\((.*?)\) ?\)", kernel.text):
        if shadowed := kernel.names.intersection(re.findall(r"(?:^|,) ?(\w+)", attributes)):
            raise Unproved(f"its program defines {min(shadowed)}, which is also an attribute")
    if clash := [n for n in kernel.functions if n != kernel.name and builtins.is_known(n)]:
        raise Unproved(f"its program defines {clash[0]}, which is also a built-in function")


def _is_statement(node: AstNode, parent: AstNode, text: str) -> bool:
    """Say whether an expression's value is dropped."""
    is_last = (
        parent.kind in (AstKind.FOR, AstKind.LOOP, AstKind.CASE) and node is parent.children[-1]
    )
    is_branch = parent.kind is AstKind.CHOICE and node is not parent.children[0]
    is_within = (is_last or is_branch or parent.kind is AstKind.SEQUENCE) and not parent.type.text
    return is_within and text[node.span.stop :][:2].lstrip().startswith(";") and "( {" not in text


def promotable_types(kernel: Kernel) -> dict[int, str]:
    """Return the type of each parameter whose element could be a variable, in order of use.

    That changes nothing that a compiler may do only if all else is read before one write.
    """
    places, touches = kernel.effects.places, kernel.effects.touches
    written = {node for node, _, writes in places if writes}
    is_seen = all(each.spelling and each.parameter >= 0 for each in touches)
    if not (places and is_seen and written == {places[-1][0]}):
        return {}
    jumps = (n for n in kernel.functions[kernel.name].body.walk() if n.kind is AstKind.JUMP)
    if any(each.span.start < places[-1][0].span.start for each in jumps) or _counts_in_floats(
        kernel
    ):
        return {}
    types: dict[int, set[str]] = {}
    for node, parameter, _ in places:
        has_effects = any(each.kind in (AstKind.ASSIGN, AstKind.CALL) for each in node.walk())
        is_plain = node.kind is AstKind.DEREFERENCE and not has_effects
        types.setdefault(parameter, set()).add(node.type.number if is_plain else "")
    return {index: min(each) for index, each in types.items() if len(each) == 1 and all(each)}


def _counts_in_floats(kernel: Kernel) -> bool:
    """Say whether a kernel may turn an id into a float, whose products neighbours could share."""
    given = {each.number for each in kernel.parameters}
    for node in kernel.nodes():
        converts = node.kind is AstKind.CAST or node.name.startswith("convert_")
        if converts and node.children and node.type.is_signed is None and not node.type.target:
            operand = node.children[0]
            source = operand.uncast()
            is_own = (
                source.kind in (AstKind.CONSTANT, AstKind.DEREFERENCE) or source.variable() in given
            )
            if operand.type.is_signed is not None and not is_own:
                return True
    return False
