"""What a buffer says about its recorded commands."""

from collections.abc import Iterator
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.arguments import Argument, Local, Series, SeriesValues, SharedPointer
from cmdbuf.commands.launch import Field, Launch
from cmdbuf.errors import Code, Error
from cmdbuf.graph import Graph, Node
from cmdbuf.memory import Memory
from cmdbuf.recorder import Issuer, SyncPoint


@attrs.frozen(eq=False)
class CommandInfo:
    """A command as it stands now. The fields from `global_size` on are for kernels."""

    name: str
    label: str | None
    source: str | None
    queue: cl.CommandQueue
    wait_for: tuple[SyncPoint, ...]
    cost: int
    global_size: tuple[int, ...] | None = None
    local_size: tuple[int, ...] | None = None
    global_offset: tuple[int, ...] | None = None
    args: tuple[Any, ...] = ()
    kernel: cl.Kernel | None = None
    updatable: Field | None = None


def command_info(node: Node, queue: cl.CommandQueue, issuer: Issuer, mutable: bool) -> CommandInfo:
    command = node.command
    source = None if node.line is None else str(node.line)
    wait_for = tuple(map(issuer.point, node.waits))
    info = CommandInfo(command.name, node.label, source, queue, wait_for, command.cost)
    if not isinstance(command, Launch):
        return info
    return attrs.evolve(
        info,
        global_size=command.geometry.global_size,
        local_size=command.geometry.local_size,
        global_offset=command.geometry.offset,
        args=tuple(map(_as_given, command.arguments)),
        kernel=command.mutability.kernel,
        updatable=command.mutability.fields if mutable else None,
    )


def _as_given(argument: Argument) -> Any:
    match argument:
        case Memory():
            return argument.owner
        case SharedPointer():
            return argument.memory.owner
        case Local():
            return cl.LocalMemory(argument.size)
        case SeriesValues():
            return Series(argument.values)
    return argument


def matching(graph: Graph, name: Any, line: Any, label: Any) -> Iterator[int]:
    if not isinstance(name, str | None) or not isinstance(line, int | str | None):
        raise Error(
            Code.INVALID_VALUE,
            f"find() takes a name, and a line as 12 or 'file.py:12', not {name!r} and {line!r}",
        )
    ending = f":{line}" if isinstance(line, int) else f"/{line}".replace("//", "/")
    for index, node in enumerate(graph.nodes):
        if (
            name in (None, node.command.name)
            and label in (None, node.label)
            and (line is None or f"/{node.line}".endswith(ending))
        ):
            yield index
