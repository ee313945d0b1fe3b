"""Find out whether two calls of a step enqueued the same commands, and if not, why not."""

import gc
import re
import struct
import sys
from collections.abc import Callable, Collection, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import attrs
import pyopencl as cl

from cmdbuf.capture.diagnostics import Diagnostics
from cmdbuf.capture.session import Session
from cmdbuf.ir.arguments import Local
from cmdbuf.ir.command import Barrier, Command
from cmdbuf.ir.graph import Node
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.regions import Box
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.ir.sourceline import SourceLine
from cmdbuf.opencl.driver import PrivateKernel
from cmdbuf.opencl.internals import is_released
from cmdbuf.opencl.memory import HOST_SPACE, Memory, Storage

_PRESET = "the preset arguments"


class _Upload(NamedTuple):
    """Stand for uploaded data, which is compared by its contents."""

    digest: bytes


class _MemoryKey(NamedTuple):
    """Identify memory: a temporary by its order of appearance, and the rest by address."""

    is_temporary: bool
    identity: int
    origin: int
    size: int


class _CommandSummary(NamedTuple):
    """Describe a command without its operands, so that no temporary is kept alive."""

    name: str
    summary: str
    line: SourceLine | None
    index_in_buffer: int
    kind: object
    parts: dict[str | int, object]
    source: str  # of a kernel


class RecordedStep:
    """Hold the commands of one call of the step, in a form that can be compared."""

    def __init__(self) -> None:
        self.entries: list[_CommandSummary] = []
        # Each temporary, with the position of its last use.
        self.temporaries: dict[Callable[[], Any], int] = {}
        # Other memory is held, so that no later allocation can have its address.
        self.lasting: dict[int, Storage] = {}
        self.queue: Any = None
        self._numbers: dict[Callable[[], Any], int] = {}

    def note(self, session: Session, index: int, node: Node) -> None:
        """Add the command that a session has just recorded."""
        command, device = node.command, session.recorder.queues[node.queue].device
        if type(command) is Barrier:  # PyOpenCL's arrays wait for old events now and then
            return
        self.queue = device.side_queue
        kind: tuple[object, ...] = (command.name, node.queue)
        if isinstance(command, Launch):
            function, options = command.function, command.function.options(device)
            kind += (
                (function.source, options)
                if function.source and options is not None
                else (function,)
            )
        parts = {name: self._comparable(session, value) for name, value in _parts(command)}
        source = ""
        if isinstance(command, Launch):
            source, clone = command.function.source, command.clone
            parts[_PRESET] = clone and session.originals.get(clone, clone)
        entry = _CommandSummary(command.name, str(command), node.line, index, kind, parts, source)
        self.entries.append(entry)

    def _comparable(self, session: Session, value: Any) -> object:
        match value:
            case Pointer(slot, offset):
                return self._key(session, slot.value, offset)
            case Slot(value=Storage()):
                return self._key(session, value.value, 0)
            case cl.Sampler():
                return value.normalized_coords, value.addressing_mode, value.filter_mode
        return value

    def _key(self, session: Session, memory: Storage, offset: int) -> _MemoryKey | _Upload:
        if type(memory) is Memory and memory.space == HOST_SPACE:
            return _MemoryKey(False, memory.start, 0, memory.size)
        if memory.root in session.uploads:
            return _Upload(session.uploads[memory.root])
        offset += memory.origin if type(memory) is Memory else memory.start - memory.root
        if (temporary := session.temporaries.behind(memory)) is None:
            self.lasting[memory.root] = memory
            return _MemoryKey(False, memory.root, offset, memory.size)
        self.temporaries[temporary.owner] = len(self.entries)
        number = self._numbers.setdefault(temporary.owner, len(self._numbers))
        return _MemoryKey(True, number, offset, memory.size)


def _parts(command: Command) -> Iterator[tuple[str | int, object]]:
    if isinstance(command, Launch):
        yield "the launch size", command.geometry
        yield from enumerate(command.arguments)
        yield (
            "exec_info",
            [(e.name, e.data, [s.value.handle for s in e.slots]) for e in command.exec_info],
        )
    else:
        yield from attrs.asdict(command, recurse=False).items()


def compare(
    first: RecordedStep,
    second: RecordedStep,
    varying: Collection[str],
    wrapped: Collection[int],
    diagnostics: Diagnostics,
) -> set[tuple[int, int]]:
    """Refuse each difference, and return the scalars that vary, by position and number.

    `wrapped` has the ids of the memory objects that we keep for a library's pool.
    """

    def refuse(entry: _CommandSummary, reason: str) -> None:
        diagnostics.refuse(f"the step does not repeat: {reason}", line=entry.line)

    scalars: dict[tuple[int, int], tuple[_CommandSummary, bytes, bytes]] = {}
    reported: set[object] = set()  # one array may differ in many commands
    for position, (before, after) in enumerate(zip_longest(first.entries, second.entries)):
        if before is None or after is None or before.kind != after.kind:
            refuse(after or before, _other_command(before, after))
            break
        for part, old in before.parts.items():
            if type(old) is type(new := after.parts[part]) and old == new:
                continue
            if isinstance(part, int) and isinstance(old, bytes) and isinstance(new, bytes):
                scalars[position, part] = after, old, new
            elif (change := (after.line, repr(old), repr(new))) not in reported:
                reported.add(change)
                refuse(after, f"{_named(part, after)} {_cause(first, second, old, new)}")
    kernels = sorted({entry.name for entry, _, _ in scalars.values()})
    for (_, part), (entry, old, new) in scalars.items():
        if entry.name not in varying and (entry.line, entry.name, part) not in reported:
            reported.add((entry.line, entry.name, part))
            refuse(
                entry,
                f"{_named(part, entry)} {_changing_scalar(entry, part, old, new)}, or pass "
                f"varying={kernels} and update() the launches that cb.varying then lists",
            )
    # State that is rebound has been reported above.
    exempt = {*wrapped, *(id(each.hold.owner) for each in second.lasting.values() if each.hold)}
    if _kept_result(first, exempt):
        gc.collect()  # it may be only garbage that holds it
    if maker := _kept_result(first, exempt):
        refuse(
            maker,
            f"each step keeps a new result of {maker.name}, but a replay would overwrite "
            "just one. Copy the result out between replays",
        )
    return set(scalars)


def _other_command(before: _CommandSummary | None, after: _CommandSummary | None) -> str:
    old, new = ("nothing" if each is None else each.summary for each in (before, after))
    if old == new:
        return (
            f"the sequence of commands differs: the next step has {old} on another queue, or from "
            "another build of its program. Make both before the step"
        )
    return (
        f"the sequence of commands differs: one step has {old} where the next has {new}. "
        "Capture a whole period of the pattern as one step"
    )


def _named(part: str | int, entry: _CommandSummary) -> str:
    return f"{f'argument {part}' if isinstance(part, int) else part} of {entry.name}"


def _changing_scalar(entry: _CommandSummary, number: int, old: bytes, new: bytes) -> str:
    # pyopencl.array passes the start of a slice in a parameter that is named for it.
    signature = re.search(rf"void\s+{entry.name}\s*\(([^)]*)", entry.source)
    parameters = signature[1].split(",") if signature else []
    if "".join(parameters[number : number + 1]).strip().endswith("__offset"):
        starts = [int.from_bytes(each, sys.byteorder) for each in (old, new)]
        return (
            f"is the offset of a slice that moves from step to step (byte {starts[0]}, then "
            f"{starts[1]}). Index by a counter on the device"
        )
    return (
        "is a scalar that changes from step to step "
        f"({_as_numbers(old)}, then {_as_numbers(new)}). Keep it on the device"
    )


def _cause(first: RecordedStep, second: RecordedStep, old: object, new: object) -> str:
    """Return the likely reason why an operand differs between two steps, and the remedy."""
    if isinstance(old, _Upload):
        return "is uploaded, and its bytes change. Upload from one array, and name it in live="
    if isinstance(old, cl.Kernel | PrivateKernel) or isinstance(new, cl.Kernel | PrivateKernel):
        return (
            "may differ, since each step launches another kernel object. Call "
            "cmdbuf.track_arguments() before they are set, or make one step of a whole cycle"
        )
    if not isinstance(old, _MemoryKey) or not isinstance(new, _MemoryKey) or old[:2] == new[:2]:
        return f"changes from step to step ({_shown(old)}, then {_shown(new)}). Keep it the same"
    hold = None if new.is_temporary else getattr(second.lasting.get(new.identity), "hold", None)
    if hold and any(each() is hold.owner for each in first.temporaries):
        return (
            "is state that each step rebinds to a new array, as in x = x + 1. "
            "Update it in place: x += 1, or x[:] = ..."
        )
    if not new.is_temporary and new.identity in first.lasting:
        return (
            "is swapped with another buffer at each step. Make one step of a whole cycle of swaps"
        )
    return "is different memory at each step. Copy the data into one buffer before each replay"


def _shown(value: object) -> str:
    match value:
        case _MemoryKey(origin=origin, size=size):
            return f"{size} bytes" + (f" at offset {origin}" if origin else "")
        case _Upload():
            return "uploaded data"
        case bytes():
            return _as_numbers(value)
        case Local(size):
            return f"{size} bytes of local memory"
        case Box():
            pitches = value.row_pitch, value.slice_pitch
            return f"region {value.region} at {value.origin} with pitches {pitches}"
    return str(value)


def _as_numbers(value: bytes) -> str:
    """Return a scalar's bytes as text, read both as an integer and as a float."""
    formats = {4: "if", 8: "qd"}.get(len(value), "")
    return " or ".join(f"{struct.unpack(code, value)[0]:.10g}" for code in formats) or value.hex()


def _kept_result(step: RecordedStep, exempt: Collection[int]) -> _CommandSummary | None:
    """Return the last command to use a temporary that the program still has, if any."""
    kept = [
        position
        for temporary, position in step.temporaries.items()
        if (owner := temporary()) is not None
        and id(owner) not in exempt
        and not is_released(owner, step.queue)
    ]
    return step.entries[max(kept)] if kept else None
