"""The dataflow graph of one step, and which of its nodes change from step to step."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from cmdbuf.ir.sourceline import SourceLine


class Typing(Enum):
    """What decides a value's type, and its length if it is a tuple."""

    BY_TYPES = auto()  # of its inputs
    BY_VALUES = auto()  # as with max(1, t)
    FIXED = auto()  # as with float(t)


class ValueNode:
    """A value. It changes if it has a `cause` of its own, or if one of its inputs changes."""

    __slots__ = ("cause", "inputs", "typing")

    def __init__(
        self,
        *inputs: "ValueNode | None",
        cause: str | None = None,
        typing: Typing = Typing.BY_TYPES,
    ) -> None:
        self.inputs = [each for each in inputs if each is not None]
        self.cause, self.typing = cause, typing


class Scalar(NamedTuple):
    """A scalar argument of a recorded launch."""

    command: int  # its index in the recording
    number: int
    kernel: str


class Sink(NamedTuple):
    """A place where a value decides what the device is given."""

    node: ValueNode
    what: str  # finishes the sentence "It reaches ..."
    line: SourceLine | None
    scalar: Scalar | None = None


def ancestors(nodes: Iterable[ValueNode]) -> list[ValueNode]:
    """Return the nodes, and all that they depend on."""
    found = list(seen := dict.fromkeys(nodes))
    for node in found:  # which grows
        new = dict.fromkeys(each for each in node.inputs if each not in seen)
        seen.update(new)
        found += new
    return found


def type_deciders(node: ValueNode, seen: set[ValueNode]) -> list[ValueNode]:
    """Return the nodes whose values decide this one's type. Any in `seen` were found before."""
    waiting, found = [node], []
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if node.typing is Typing.BY_VALUES:
                found.append(node)
            elif node.typing is Typing.BY_TYPES:
                waiting += node.inputs
    return found


def causes(nodes: list[ValueNode]) -> dict[ValueNode, str]:
    """Return why each changing node changes. `nodes` has to include all their ancestors."""
    dependants = defaultdict[ValueNode, list[ValueNode]](list)
    for node in nodes:
        for each in node.inputs:
            dependants[each].append(node)
    found = {node: node.cause for node in nodes if node.cause}
    waiting = list(found)
    for node in waiting:  # which grows
        new = [each for each in dependants[node] if each not in found]
        found.update(dict.fromkeys(new, found[node]))
        waiting += new
    return found
