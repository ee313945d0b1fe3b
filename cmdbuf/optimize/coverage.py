"""This proof shows that a launch stores each element of a buffer exactly once.

It runs the kernel's arithmetic on ids and constant integers with numpy, for all work-items at once.
Anything else is unknown, and must reach neither a store's address nor whether it is made.
"""

import operator
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cmdbuf.kernels import builtins
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind, AstNode, Space
from cmdbuf.optimize.tasks import Task

Value = np.ndarray[Any, Any] | None  # for each work-item. A pointer is an offset in the buffer

_VECTOR_STORE = re.compile(r"vstore([24])")
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MOST_ITEMS, _MOST_PASSES = 2**21, 256  # work-items, and passes of loops: beyond, it takes seconds


class _Unknown(Exception):
    """The stores cannot be followed, or some element has two."""


def stores_of(kernel: Kernel, parameter: int) -> dict[AstNode, int]:
    """Return the statements that store a kernel's one output, each with its count of elements.

    There are none if the kernel stores anything else, or reaches that memory in another way.
    """
    touches, target = kernel.effects.touches, kernel.parameters[parameter].type.target
    if not (target and target.number) or any(
        each.parameter < 0 or each.writes != (each.parameter == parameter) for each in touches
    ):
        return {}
    places, stores = {node for node, _, writes in kernel.effects.places if writes}, {}
    for node in kernel.functions[kernel.name].body.walk():
        pointers = [each.type.target for each in node.children if each.type.target]
        is_call = node.kind in (AstKind.CALL, AstKind.BUILTIN)
        if is_call and any(each.space is not Space.PRIVATE for each in pointers):
            vector = node.kind is AstKind.BUILTIN and _VECTOR_STORE.fullmatch(node.name)
            if not vector or pointers[0].number != target.number:
                return {}
            stores[node] = int(vector[1])
        elif node.kind is AstKind.ASSIGN and (place := node.children[0]) in places:
            is_plain = place.kind is AstKind.DEREFERENCE and place.span.start == node.span.start
            if not is_plain or place.type.number != target.number:
                return {}
            stores[node] = 1
    return stores if list(stores.values()).count(1) == len(places) else {}


def stores_each_once(task: Task, parameter: int, elements: int) -> bool:
    """Say whether a task stores each of a buffer's first elements once, and nothing else.

    Its vectors must also be aligned.
    """
    stores = stores_of(task.routine.kernel, parameter)
    is_plain = len(task.axes) == 1 and not (task.routine.is_strided or task.routine.is_cooperative)
    if not (stores and is_plain and task.geometry.items <= _MOST_ITEMS):
        return False
    try:
        return _Execution(task, parameter, stores, elements).covers_all()
    except _Unknown:
        return False


class _Execution:
    """A run of all of a task's work-items, in which each statement has a mask."""

    def __init__(
        self, task: Task, parameter: int, stores: dict[AstNode, int], elements: int
    ) -> None:
        kernel, items = task.routine.kernel, task.geometry.items
        self._body, self._stores = kernel.functions[kernel.name].body, stores
        self._text = kernel.text
        self._is_stored, self._count, self._passes = np.zeros(elements, bool), 0, 0
        output = kernel.parameters[parameter]
        assert output.type.target is not None
        self._size, self._all = output.type.target.size, np.ones(items, bool)
        first = (task.geometry.offset or (0,))[0]
        self._ids = {"get_global_id": first + np.arange(items), "get_global_size": np.array(items)}
        self._values: dict[int | None, Value] = {output.number: np.array(0)}
        for each, given in zip(kernel.parameters, task.arguments, strict=True):
            if type(given) is bytes and (is_signed := each.type.is_signed) is not None:
                number = int.from_bytes(given, sys.byteorder, signed=is_signed)
                self._values[each.number] = np.array(number) if number < 2**62 else None
        nodes = self._body.walk()
        self._exposed = {e.children[0].variable() for e in nodes if e.kind is AstKind.ADDRESS}

    def covers_all(self) -> bool:
        self._run(self._body, self._all)
        return self._count == len(self._is_stored) and bool(self._is_stored.all())

    def _run(self, node: AstNode, mask: Any) -> None:
        children, inner = node.children, list(node.walk())[1:]
        has_effects = any(each in self._stores or each.kind is AstKind.ASSIGN for each in inner)
        if any(each.kind is AstKind.JUMP for each in (node, *inner)):
            raise _Unknown
        if node.kind in (AstKind.SEQUENCE, AstKind.DECLARATIONS) and not node.type.text:
            for each in children:
                self._run(each, mask)
        elif node in self._stores and not has_effects:
            self._store(node, mask)
        elif node.kind in (AstKind.DECLARE, AstKind.ASSIGN) and not has_effects:
            self._assign(node, mask)
        elif self._stores.keys().isdisjoint([node, *inner]):
            assignments = (each for each in (node, *inner) if each.kind is AstKind.ASSIGN)
            self._values |= {each.children[0].variable(): None for each in assignments}
        elif node.kind is AstKind.CHOICE and not node.type.text:
            holds = self._known(children[0]) != 0
            for branch, taken in zip(children[1:], (holds, ~holds), strict=False):
                self._run(branch, mask & taken)
        elif node.kind is AstKind.FOR:
            self._run(children[0], mask)
            self._loop(children[1], [children[3], children[2]], mask)
        elif node.kind is AstKind.LOOP and self._text.startswith("while", node.span.start):
            self._loop(children[0], children[1:], mask)
        else:
            raise _Unknown

    def _loop(self, condition: AstNode, statements: list[AstNode], mask: Any) -> None:
        while (mask := mask & (self._known(condition) != 0)).any():
            self._passes += 1
            if self._passes > _MOST_PASSES:
                raise _Unknown
            for each in statements:
                self._run(each, mask)

    def _assign(self, node: AstNode, mask: Any) -> None:
        target = node if node.kind is AstKind.DECLARE else node.children[0]
        value = self._value(node.children[-1]) if node.children else None
        if node.kind is AstKind.ASSIGN:
            old = self._value(target)
            if node.name != "=":
                value = _operated(node.name[:-1], old, value, target)
            value = None if old is None or value is None else np.where(mask, value, old)
        self._values[target.variable()] = value

    def _store(self, node: AstNode, mask: Any) -> None:
        width = self._stores[node]
        if width == 1:
            offsets = self._known(node.children[0].children[0])
        else:
            offsets = (
                self._known(node.children[2]) + self._known(node.children[1]) * width * self._size
            )
        vectors, rest = divmod(np.broadcast_to(offsets, mask.shape)[mask], width * self._size)
        if rest.any() or ((vectors < 0) | (vectors >= len(self._is_stored) // width)).any():
            raise _Unknown
        for within in range(width):
            self._is_stored[vectors * width + within] = True
        self._count += len(vectors) * width

    def _known(self, node: AstNode) -> Any:
        if (value := self._value(node)) is None:
            raise _Unknown
        return value

    def _value(self, node: AstNode) -> Value:
        children = node.children
        match node.kind:
            case AstKind.CONSTANT if node.number is not None:
                return _fitting(np.array(node.number), node) if node.number < 2**62 else None
            case AstKind.VARIABLE if node.number not in self._exposed:
                return self._values.get(node.number)
            case AstKind.CAST if node.name != "as":
                is_alike = bool(node.type.target) == bool(children[0].type.target)
                return _fitting(self._value(children[0]), node) if is_alike else None
            case AstKind.ADDRESS if children[0].kind is AstKind.DEREFERENCE:
                return self._value(children[0].children[0])
            case AstKind.OPERATOR if len(children) == 2 and not children[1].type.target:
                return _operated(
                    node.name, self._value(children[0]), self._value(children[1]), node
                )
            case AstKind.BUILTIN if node.name in builtins.WORK_ITEM_FUNCTIONS and children:
                return self._ids.get(node.name) if children[0].uncast().number == 0 else None
        return None


def _operated(name: str, left: Value, right: Value, result: AstNode) -> Value:
    if left is None or right is None or name not in _OPERATORS:
        return None
    scale = result.type.target.size if result.type.target else 1
    return _fitting(np.asarray(_OPERATORS[name](left, right * scale), np.int64), result)


def _fitting(value: Value, node: AstNode) -> Value:
    """Return an integer that no conversion changes and no product overflows, or else None."""
    is_wide = node.type.target or (node.type.is_signed is not None and node.type.size >= 4)
    return value if is_wide and value is not None and not (value >> 31).any() else None
