"""A function is summarized here: what it does to the memory behind its parameters, and its work.

Every expression is given a value: a polynomial in the arguments, the work-item's ids and the passes
of loops; a pointer at such an offset from a parameter; or None for anything else. Each node is
visited once. Where paths meet, what any of them changed is forgotten.
"""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cache, cached_property
from typing import NamedTuple

from cmdbuf.kernels import Unproved, builtins
from cmdbuf.kernels.loops import ITEM, Loop, counter_of, has_independent_passes
from cmdbuf.kernels.polynomials import Polynomial
from cmdbuf.kernels.tree import AstFunction, AstKind, AstNode, Space, Type

of = Polynomial.of
ANY, OWN = -1, -2  # in the place of a parameter: any of them; memory that is behind none
_SHARED = (Space.GLOBAL, Space.CONSTANT, Space.GENERIC)
_PLACES = (AstKind.VARIABLE, AstKind.DEREFERENCE, AstKind.MEMBER, AstKind.COMPONENT)
_LIBRARY_WORK = 20
_MAX_SUMMARY, _MAX_DEPTH = 128, 8  # touches, and nested loops; past these, less is known


class SymbolicPointer(NamedTuple):
    """A pointer at some offset from a parameter. The offset is None if it is unknown."""

    parameter: int
    offset: Polynomial | None = None  # in bytes


class Touch(NamedTuple):
    """One read or write of `size` bytes, at a symbolic offset from a parameter."""

    parameter: int
    offset: Polynomial | None
    size: int
    writes: bool
    loops: tuple[Loop, ...] = ()  # those around it, outermost first
    spelling: str = ""


Value = Polynomial | SymbolicPointer | None


class Effects:
    """The summary of one function, made from its tree and the summaries of its callees."""

    def __init__(
        self, function: AstFunction, callees: Mapping[str, "Effects"], text: str, is_entry: bool
    ) -> None:
        self.touches: set[Touch] = set()
        self.work: Counter[tuple[Loop, ...]] = Counter()  # simple operations, by enclosing loops
        self.places: list[tuple[AstNode, int, bool]] = []  # in turn: what it reads or writes itself
        self.loops: dict[AstNode, Loop] = {}  # its `for` loops and its callees', each as written
        self.result: Value = None
        self.uses_ids = False  # it calls a work-item function or a barrier
        # A kernel may be one grid-stride loop, which is taken as one work-item for each pass.
        self.stride: tuple[Loop, AstNode] | None = None
        self._callees, self._text = callees, text
        self._loops: tuple[Loop, ...] = ()
        self._switch: tuple[AstNode, tuple[Loop, ...]] | None = None
        self._values: dict[int | None, Value] = {}
        self._changes = cache(self._find_changes)
        nodes = list(function.body.walk())
        self._unfollowed = {
            (node.children[0] if node.kind is AstKind.ADDRESS else node).variable()
            for node in nodes
            if node.kind is AstKind.ADDRESS or node.type.is_array or node.type.space is Space.LOCAL
        }
        for index, parameter in enumerate(function.parameters):
            given = (
                SymbolicPointer(index, of(0)) if parameter.type.target else of(f"argument {index}")
            )
            if parameter.type.target or parameter.type.is_signed is not None:
                self._set(parameter, given)
        statements = [each for each in function.body.children if each.children or each.name]
        returns = [node for node in nodes if node.kind is AstKind.JUMP and node.name == "return"]
        for statement in statements[:-1]:
            self._value(statement)
        for last in statements[-1:]:
            if last.kind is AstKind.FOR and is_entry and not any(map(_is_local, nodes)):
                self._for(last, before=statements[:-1])
            elif returns == [last]:
                self.result = self._value(last.children[0]) if last.children else None
            else:
                self._value(last)
        self.touches = {each for each in self.touches if each.parameter != OWN}
        if len(self.touches) > _MAX_SUMMARY:
            self.touches = {Touch(each.parameter, None, 1, each.writes) for each in self.touches}
        if len(self.work) > _MAX_SUMMARY:
            self.work = Counter([(Loop(),)])
        del self._changes  # which could not be pickled

    @cached_property
    def symbols(self) -> set[str]:
        """The symbols that the summary depends on."""
        loops = {loop for nest in (*self.work, *(t.loops for t in self.touches)) for loop in nest}
        parts = [part for loop in (*loops, *(self.stride or ())[:1]) for part in loop[1:4]]
        parts += (touch.offset for touch in self.touches)
        return {symbol for part in parts if part for symbol in part.symbols}

    def _value(self, node: AstNode) -> Value:
        """Note an expression's or a statement's effects, and return its value."""
        match node.kind:
            case AstKind.CONSTANT:
                return None if node.number is None else of(node.number)
            case kind if kind in _PLACES:
                place = self._place(node)
                if node.type.is_array:
                    return place
                self._touch(node, place, writes=False)
                return self._values.get(node.number) if kind is AstKind.VARIABLE else None
            case AstKind.ADDRESS:
                return self._place(node.children[0])
            case AstKind.CAST:
                (operand,) = node.children
                return _converted(self._value(operand), operand.type, node.type)
            case AstKind.OPERATOR:
                self.work[self._loops] += 1
                operands = [of(0), *map(self._value, node.children)][-2:]
                return _operate(node.name, operands[0], operands[1], node.type)
            case AstKind.DECLARE:
                self._values[node.number] = None
                self._set(node, self._value(node.children[0]) if node.children else None)
            case AstKind.ASSIGN:
                return self._assign(node)
            case AstKind.CALL:
                return self._call(node)
            case AstKind.BUILTIN:
                return self._builtin(node)
            case AstKind.FOR:
                self._for(node)
            case AstKind.LOOP | AstKind.SWITCH | AstKind.CHOICE:
                self._branches(node)
            case _:
                if node.kind is AstKind.CASE:
                    if self._switch is None or self._switch[1] is not self._loops:
                        raise Unproved("a case label leads into the middle of a loop")
                    self._forget(self._switch[0])
                for child in node.children:
                    self._value(child)
        return None

    def _set(self, variable: AstNode, value: Value) -> None:
        if variable.number not in self._unfollowed:
            self._values[variable.number] = value

    def _find_changes(self, node: AstNode) -> frozenset[tuple[int | None, bool]]:
        """Return the variables that a node may change, each with whether it only adds to it."""
        changes = frozenset[tuple[int | None, bool]]().union(*map(self._changes, node.children))
        if node.kind is AstKind.ASSIGN:
            return changes | {(node.children[0].variable(), node.name != "=")}
        return changes | {(node.number, False)} if node.kind is AstKind.DECLARE else changes

    def _forget(self, node: AstNode) -> None:
        for variable, only_adds in self._changes(node):
            old = self._values.get(variable)
            self._values[variable] = _anywhere(old) if only_adds else None

    def _branches(self, node: AstNode) -> None:
        outer = self._loops, self._switch
        if node.kind is AstKind.LOOP:
            self._loops += (Loop(),)
            self._forget(node)
        elif node.kind is AstKind.SWITCH:
            self._switch = node, self._loops
        for child in node.children:
            self._value(child)
            self._forget(child)
        self._loops, self._switch = outer

    def _for(self, node: AstNode, before: list[AstNode] | None = None) -> None:
        """Summarize a `for` loop. If it ends a kernel, `before` has the statements ahead of it."""
        start, condition, increment, body = node.children
        self._value(start)
        counter, outer, loop = counter_of(node), self._loops, Loop()
        first = self._values.get(counter.number) if counter else None
        for part in node.children[1:]:
            self._forget(part)
        changed = {variable for variable, _ in self._changes(body)}
        is_plain = not self._changes(condition) and len(self._changes(increment)) == 1
        if counter and is_plain and counter.number not in changed and len(outer) < _MAX_DEPTH:
            loop = self.loops[node] = self._counted(node, counter, first)
            if before is not None and loop.is_grid_stride() and self._is_independent(before, node):
                self.stride, self._values[counter.number] = (loop, node), ITEM
                self._value(body)
                return
            passed = loop.start and loop.increment and loop.start + loop.increment * of(loop.symbol)
            self._loops += (loop,)
            self._set(counter, passed and passed.if_small())
        else:
            self._loops += (loop,)
            self._value(condition)
            self._forget(condition)
        for part in body, increment:
            self._value(part)
            self._forget(part)
        self._loops = outer

    def _counted(self, node: AstNode, counter: AstNode, first: Value) -> Loop:
        _, condition, increment, _ = node.children
        compared, amount = condition.children[0].type, increment.children[1]
        direction = 1 if condition.name[0] == "<" else -1
        stop = self._value(condition.children[1])
        stride = _converted(self._value(amount), amount.type, counter.type)
        parts = (
            _converted(first, counter.type, compared),
            _operate("+", stop, of(direction * condition.name.endswith("=")), compared),
            _operate(increment.name[0], of(0), stride, counter.type),
        )
        start, stop, stride = (each if isinstance(each, Polynomial) else None for each in parts)
        is_signed = bool(counter.type.is_signed and compared.is_signed)
        symbol, is_wide = f"pass {node.span.start}", compared.size > 4
        return Loop(symbol, start, stop, stride, direction, is_signed, is_wide)

    def _is_independent(self, before: list[AstNode], loop: AstNode) -> bool:
        body = list(loop.children[3].walk())
        inner = {node.number for node in body if node.kind is AstKind.DECLARE}
        unfollowed = {variable for variable, _ in self._changes(loop)} | self._unfollowed
        for node in body:
            if node.kind is AstKind.VARIABLE and node.type.target:
                pointer = self._values.get(node.number)
                if not isinstance(pointer, SymbolicPointer) or pointer.parameter < 0:
                    unfollowed.add(node.number)
        unfollowed -= {None, *inner, *(n.number for n in body if n.type.space is Space.CONSTANT)}
        using_ids = [name for name, callee in self._callees.items() if callee.uses_ids]
        return not self.touches and has_independent_passes(before, loop, unfollowed, using_ids)

    def _assign(self, node: AstNode) -> Value:
        """Note an assignment's effects, and return as much of its value as is safe to know.

        That is only ever a pointer's parameter, which is the same for p++ and ++p.
        """
        target, source = node.children
        self.work[self._loops] += 1
        value, place = self._value(source), self._place(target)
        self._touch(target, place, writes=True)
        if node.name != "=":
            self._touch(target, place, writes=False)
        if target.kind is not AstKind.VARIABLE:
            return None
        if node.name != "=":
            value = value if target.type.target else _converted(value, source.type, target.type)
            value = _operate(node.name[:-1], self._values.get(target.number), value, target.type)
        self._set(target, value)
        return _anywhere(value)

    def _pointer(self, node: AstNode) -> SymbolicPointer:
        value, target = self._value(node), node.type.target
        if target is None or target.space not in _SHARED:
            return SymbolicPointer(OWN)
        return value if isinstance(value, SymbolicPointer) else SymbolicPointer(ANY)

    def _place(self, node: AstNode) -> SymbolicPointer:
        if node.kind is AstKind.DEREFERENCE:
            return self._pointer(node.children[0])
        if node.kind in (AstKind.MEMBER, AstKind.COMPONENT):
            for index in node.children[1:]:
                self._value(index)
            parameter, offset = self._place(node.children[0])
            return SymbolicPointer(parameter, offset and offset + of(node.number or 0))
        if node.kind is not AstKind.VARIABLE:
            self._value(node)
        return SymbolicPointer(OWN)

    def _touch(self, node: AstNode, place: SymbolicPointer, *, writes: bool) -> None:
        while node.kind is AstKind.COMPONENT:  # a compiler may move the whole vector
            node = node.children[0]
        if place.parameter != OWN:
            self.places.append((node, place.parameter, writes))
            self.touches.add(
                Touch(*place, node.type.size, writes, self._loops, self._text[node.span])
            )

    def _builtin(self, node: AstNode) -> Value:
        name = node.name
        if name not in builtins.WORK_ITEM_FUNCTIONS:
            self.work[self._loops] += _LIBRARY_WORK if builtins.LIBRARY.fullmatch(name) else 1
        self.uses_ids |= name in builtins.WORK_ITEM_FUNCTIONS or name in builtins.BARRIERS
        values = [self._pointer(e) if e.type.target else self._value(e) for e in node.children]
        match values:
            case [Polynomial(constant=0 | 1 | 2 as axis)] if name in builtins.WORK_ITEM_FUNCTIONS:
                return builtins.work_item_value(name, axis)
            case [*_, index, SymbolicPointer() as pointer] if vector := re.fullmatch(
                r"v(load|store)(\d+)", name
            ):
                element = node.children[-1].type
                first = _operate("*", index, of(int(vector[2])), node.children[-2].type)
                place = _operate("+", pointer, first, element)
                assert isinstance(place, SymbolicPointer) and element.target
                size = int(vector[2]) * element.target.size
                self.touches.add(Touch(*place, size, vector[1] == "store", self._loops))
            case _:
                for argument, value in zip(node.children, values, strict=True):
                    if isinstance(value, SymbolicPointer) and (target := argument.type.target):
                        self.touches.add(Touch(value.parameter, None, 1, not target.is_const))
        return None

    def _call(self, node: AstNode) -> Value:
        """Add a callee's summary to this one, with the call's arguments for its parameters."""
        callee, outer = self._callees[node.name], self._loops
        given = [self._pointer(e) if e.type.target else self._value(e) for e in node.children]
        values = {
            f"argument {index}": (each if argument.type.size > 4 else each.widened())
            if isinstance(each, Polynomial)
            else None
            for index, (argument, each) in enumerate(zip(node.children, given, strict=True))
        }

        def here(parameter: int, offset: Polynomial | None) -> SymbolicPointer:
            base = given[parameter] if parameter >= 0 else SymbolicPointer(parameter)
            assert isinstance(base, SymbolicPointer)
            offset = offset and offset.substituted(values)
            return SymbolicPointer(
                base.parameter, base.offset and offset and (base.offset + offset).if_small()
            )

        def within(loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
            nest = (*outer, *(each.substituted(values) for each in loops))
            return nest if len(nest) <= _MAX_DEPTH else (Loop(),)

        for touch in callee.touches:
            place = here(touch.parameter, touch.offset)
            self.touches.add(Touch(*place, touch.size, touch.writes, within(touch.loops)))
        for loops, count in callee.work.items():
            self.work[within(loops)] += count
        self.uses_ids |= callee.uses_ids
        self.loops |= callee.loops
        result = callee.result
        return (
            here(*result)
            if isinstance(result, SymbolicPointer)
            else result and result.substituted(values)
        )


def _is_local(node: AstNode) -> bool:
    return (node.type.target or node.type).space is Space.LOCAL


def _anywhere(value: Value) -> SymbolicPointer | None:
    return SymbolicPointer(value.parameter) if isinstance(value, SymbolicPointer) else None


def _converted(value: Value, source: Type, target: Type) -> Value:
    if isinstance(value, SymbolicPointer):
        return value if target.target else None
    if value is None or target.is_signed is None:
        return None
    if target.size < 4:
        is_same = (source.size, source.is_signed) == (target.size, target.is_signed)
        return value if is_same or value.constant in range(128) else None
    return value.widened() if source.size < 8 <= target.size else value


def _operate(operator: str, left: Value, right: Value, result: Type) -> Value:
    if isinstance(right, SymbolicPointer) and operator == "+":
        left, right = right, left
    if isinstance(left, SymbolicPointer) and result.target and operator in ("+", "-"):
        if left.offset is None or not isinstance(right, Polynomial):
            return _anywhere(left)
        increment = max(result.target.size, 1) * (1 if operator == "+" else -1)
        return SymbolicPointer(left.parameter, (left.offset + right * of(increment)).if_small())
    if not (isinstance(left, Polynomial) and isinstance(right, Polynomial)) or result.size < 4:
        return None
    match operator, right.constant:
        case "+" | "-" | "*", _:
            exact = left * right if operator == "*" else left + right * of(int(operator + "1"))
            return exact.if_small()
        case "<<", int(shift) if 0 <= shift < 31:
            return (left * of(1 << shift)).if_small()
    return None
