"""Whether two calls of a step enqueued the same commands, and if not, why not."""

import gc
import struct
from collections.abc import Collection, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import attrs
import pyopencl as cl

from cmdbuf.errors import CaptureError, Code
from cmdbuf.frontends.capture.session import Session
from cmdbuf.ir.command import Barrier, Command
from cmdbuf.ir.graph import Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.opencl.internals import WeakObject, is_released
from cmdbuf.opencl.memory import HOST_SPACE, Memory, Storage


class _Upload(NamedTuple):
    digest: bytes


class _Place(NamedTuple):
    """Memory, as it is compared: a temporary by its order of appearance, the rest by address."""

    is_temporary: bool
    identity: int
    origin: int
    size: int


class _Entry(NamedTuple):
    """A command without its operands, so that it keeps no temporary alive."""

    name: str
    summary: str
    line: SourceLine | None
    index_in_buffer: int
    kind: object
    parts: dict[str | int, object]


class Step:
    """The commands of one call of the step, in a form that can be compared with another's."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        # Each temporary, with the position of its last use.
        self.temporaries: dict[WeakObject, int] = {}
        # Other memory is held, so that no later allocation can have its address.
        self.lasting: dict[int, Storage] = {}
        self.queue: Any = None
        self._numbers: dict[WeakObject, int] = {}

    def note(self, session: Session, index: int, node: Node) -> None:
        command, device = node.command, session.recorder.queues[node.queue].device
        if type(command) is Barrier:  # PyOpenCL's arrays wait for old events now and then
            return
        self.queue = device.side_queue
        kind: tuple[object, ...] = (command.name, node.queue)
        if isinstance(command, Launch):
            function = command.function
            kind += (function.source, function.options(device)) if function.source else (function,)
        parts = {name: self._comparable(session, value) for name, value in _parts(command)}
        self.entries.append(_Entry(command.name, str(command), node.line, index, kind, parts))

    def _comparable(self, session: Session, value: Any) -> object:
        match value:
            case Pointer(slot, offset):
                return self._place(session, slot.value, offset)
            case Slot(value=Storage()):
                return self._place(session, value.value, 0)
            case cl.Sampler():
                return value.normalized_coords, value.addressing_mode, value.filter_mode
        return value

    def _place(self, session: Session, memory: Storage, offset: int) -> _Place | _Upload:
        if type(memory) is Memory and memory.space == HOST_SPACE:
            return _Place(False, memory.start, 0, memory.size)
        if memory.root in session.uploads:
            return _Upload(session.uploads[memory.root])
        offset += memory.origin if type(memory) is Memory else memory.start - memory.root
        if (temporary := session.temporaries.behind(memory)) is None:
            self.lasting[memory.root] = memory
            return _Place(False, memory.root, offset, memory.size)
        self.temporaries[temporary.owner] = len(self.entries)
        number = self._numbers.setdefault(temporary.owner, len(self._numbers))
        return _Place(True, number, offset, memory.size)


def _parts(command: Command) -> Iterator[tuple[str | int, object]]:
    if isinstance(command, Launch):
        yield "the launch size", command.geometry
        yield from enumerate(command.arguments)
    else:
        yield from attrs.asdict(command, recurse=False).items()


def compare(
    first: Step, second: Step, varying: Collection[str], wrapped: Collection[int]
) -> set[tuple[int, int]]:
    """Raises, or returns the scalars that vary: by position in the step, and argument number.

    `wrapped` has the ids of the memory objects that we keep for a library's pool.
    """
    for before, after in zip_longest(first.entries, second.entries):
        if before is None or after is None or before.kind != after.kind:
            names = ["nothing" if each is None else each.summary for each in (before, after)]
            raise _mismatch(
                after or before,
                f"the sequence of commands differs: one step has {names[0]} where the next has "
                f"{names[1]}. Capture a whole period of the pattern as one step",
            )
    scalars: dict[tuple[int, int], tuple[_Entry, bytes, bytes]] = {}
    for position, (before, after) in enumerate(zip(first.entries, second.entries, strict=True)):
        for part, old in before.parts.items():
            if old == (new := after.parts[part]):
                continue
            if isinstance(part, int) and isinstance(old, bytes) and isinstance(new, bytes):
                scalars[position, part] = after, old, new
            else:
                raise _mismatch(after, f"{_named(part, after)} {_cause(first, second, old, new)}")
    for (_, part), (entry, old, new) in scalars.items():
        if entry.name not in varying:
            kernels = sorted({each.name for each, _, _ in scalars.values()})
            raise _mismatch(
                entry,
                f"{_named(part, entry)} is a scalar that changes from step to step "
                f"({_readings(old)}, then {_readings(new)}). Keep it on the device, or pass "
                f"varying={kernels} and update() the launches that cb.varying then lists",
            )
    if _kept_result(first, wrapped):
        gc.collect()  # it may be only garbage that holds it
    if maker := _kept_result(first, wrapped):
        raise _mismatch(
            maker,
            f"each step keeps a new result of {maker.name}, but a replay would overwrite "
            "just one. Copy the result out between replays",
        )
    return set(scalars)


def _named(part: str | int, entry: _Entry) -> str:
    return f"{f'argument {part}' if isinstance(part, int) else part} of {entry.name}"


def _cause(first: Step, second: Step, old: object, new: object) -> str:
    if isinstance(old, _Upload):
        return "is uploaded, and its bytes change. Upload from one array, and name it in live="
    if not isinstance(old, _Place) or not isinstance(new, _Place) or old[:2] == new[:2]:
        return f"changes from step to step ({old}, then {new}). Keep it the same"
    hold = None if new.is_temporary else getattr(second.lasting.get(new.identity), "hold", None)
    if hold and any(each() is hold.owner for each in first.temporaries):
        return (
            "is state that each step rebinds to a new array, as in x = x + 1. "
            "Update it in place: x += 1, or x[:] = ..."
        )
    places = (part for entry in first.entries for part in entry.parts.values())
    if new in places and not new.is_temporary:
        return (
            "is swapped with another buffer at each step. Make one step of a whole cycle of swaps"
        )
    return "is different memory at each step. Copy the data into one buffer before each replay"


def _readings(value: bytes) -> str:
    formats = {4: "if", 8: "qd"}.get(len(value), "")
    return " or ".join(f"{struct.unpack(code, value)[0]:.10g}" for code in formats) or value.hex()


def _kept_result(step: Step, wrapped: Collection[int]) -> _Entry | None:
    """The last command to use a temporary that the program still has."""
    kept = [
        position
        for temporary, position in step.temporaries.items()
        if (owner := temporary()) is not None
        and id(owner) not in wrapped
        and not is_released(owner, step.queue)
    ]
    return step.entries[max(kept)] if kept else None


def _mismatch(entry: _Entry, reason: str) -> CaptureError:
    return CaptureError(Code.INVALID_OPERATION, f"{entry.line}: the step does not repeat: {reason}")
