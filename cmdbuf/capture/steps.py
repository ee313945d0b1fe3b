"""`cmdbuf.capture_step`: a capture that is proved to repeat."""

import gc
import struct
import sys
from collections.abc import Callable, Collection, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import attrs
import pyopencl as cl

from cmdbuf.arguments import SharedPointer
from cmdbuf.buffer import CommandBuffer, Queues
from cmdbuf.capture.block import HostArrays, permissions_of, recording
from cmdbuf.capture.session import Session
from cmdbuf.capture.temporaries import is_abandoned
from cmdbuf.capture.tracking import tracking
from cmdbuf.commands.base import Barrier, Command
from cmdbuf.commands.launch import Launch
from cmdbuf.errors import CaptureError, Code, Error
from cmdbuf.graph import Node
from cmdbuf.opencl.lanes import lanes_of
from cmdbuf.opencl.memory import HOST_SPACE, HostMemory, Memory, Operand, SharedMemory
from cmdbuf.validation import listed, natural


def capture_step(
    step: Callable[[], object],
    queue: Queues,
    *,
    steps: int = 3,
    varying: Collection[str] = (),
    live: HostArrays = (),
    allow_reads: bool = False,
    allow_queue_handle: bool = False,
    optimize: bool = False,
    **options: Any,
) -> CommandBuffer:
    """Call `step` `steps` times, and return a buffer for one more if its commands repeat.

    The first call may set things up, and is not compared. The scalars of kernels named in
    `varying` may differ; the buffer is then mutable, and they are for the caller to update.
    """
    steps = natural(steps, "steps", least=3)
    if not callable(step):
        raise Error(Code.INVALID_VALUE, f"step must be a function to call, not {step!r}")
    varying = (
        [varying] if isinstance(varying, str) else listed(varying, "varying", Code.INVALID_VALUE)
    )
    permissions = permissions_of(live, allow_reads, allow_queue_handle)
    options["mutable"] = options.get("mutable") or bool(varying)
    earlier: _Step | None = None
    changing: set[tuple[int, int]] = set()
    keepers = []  # or a library's own pool would serve some steps and not others
    with tracking(lanes_of(queue)[0].device):
        for number in range(steps):
            # Only the buffer that is returned may draw on the caller's pool.
            own_options = options if number == steps - 1 else {}
            allowed = attrs.evolve(permissions, is_rehearsal=number == 0)
            current = _Step()
            buffer = CommandBuffer(queue, **own_options)
            session = Session(buffer, allowed, sys._getframe(), current.note)
            with recording(session):
                step()
            if earlier is not None and number > 1 and not buffer._recorder.has_overflowed:
                try:
                    changing |= _compare(earlier, current, varying)
                except CaptureError:
                    buffer.release()
                    raise
            earlier = current
            keepers += [operand.keepers for operand in session.operands]
    for position, argument in sorted(changing):
        point = buffer._issuer.point(current.entries[position].index_in_buffer)
        buffer._varying[point] = (*buffer._varying.get(point, ()), argument)
    buffer.finalize(optimize)
    return buffer


class _Upload(NamedTuple):
    digest: bytes


class _Place(NamedTuple):
    """Memory, as it is compared: a temporary by its order of appearance, the rest by address."""

    is_temporary: bool
    identity: int
    origin: int
    size: int


class _Entry(NamedTuple):
    node: Node
    index_in_buffer: int
    kind: object
    parts: dict[str | int, object]


class _Step:
    """The commands of one call of the step, in a form that can be compared with another's."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.temporaries: dict[int, Operand] = {}  # by address
        self._numbers: dict[int, int] = {}

    def note(self, session: Session, index: int, node: Node) -> None:
        command = node.command
        if type(command) is Barrier:  # PyOpenCL's arrays wait for old events now and then
            return
        kind: tuple[object, ...] = (command.name, node.queue)
        if isinstance(command, Launch):
            function = command.function
            options = function.options(session.buffer._lanes[node.queue].device)
            kind += (function.source, options) if function.source else (function,)
        parts = {name: self._comparable(session, value) for name, value in _parts(command)}
        self.entries.append(_Entry(node, index, kind, parts))

    def _comparable(self, session: Session, value: Any) -> object:
        match value:
            case SharedPointer():
                return self._place(session, value.memory, value.offset)
            case Memory() if value.space == HOST_SPACE:
                return _Place(False, value.start, 0, value.size)
            case Operand():
                return self._place(session, value, 0)
            case HostMemory():
                return _Place(False, value.start, 0, value.size)
            case cl.Sampler():
                return value.normalized_coords, value.addressing_mode, value.filter_mode
        return value

    def _place(self, session: Session, operand: Operand, offset: int) -> _Place | _Upload:
        whole = operand.allocation or operand if isinstance(operand, SharedMemory) else operand
        address = whole.root if isinstance(whole, Memory) else whole.start
        offset += operand.origin if isinstance(operand, Memory) else operand.start - address
        if address in session.uploads:
            return _Upload(session.uploads[address])
        if address not in session.temporaries.serials:
            return _Place(False, address, offset, operand.size)
        self.temporaries[address] = whole
        number = self._numbers.setdefault(session.temporaries.serials[address], len(self._numbers))
        return _Place(True, number, offset, operand.size)


def _parts(command: Command) -> Iterator[tuple[str | int, object]]:
    if isinstance(command, Launch):
        yield "the launch size", command.geometry
        yield from enumerate(command.arguments)
    else:
        yield from attrs.asdict(command, recurse=False).items()


def _compare(first: _Step, second: _Step, varying: Collection[str]) -> set[tuple[int, int]]:
    """Raises, or returns the scalars that vary: by position in the step, and argument number."""
    for before, after in zip_longest(first.entries, second.entries):
        if before is None or after is None or before.kind != after.kind:
            names = ["nothing" if each is None else each.node.command for each in (before, after)]
            raise _mismatch(
                (after or before).node,
                f"the sequence of commands differs: one step has {names[0]} where the next has "
                f"{names[1]}. Capture a whole period of the pattern as one step",
            )
    scalars: dict[tuple[int, int], tuple[Node, bytes, bytes]] = {}
    for position, (before, after) in enumerate(zip(first.entries, second.entries, strict=True)):
        for part, old in before.parts.items():
            if old == (new := after.parts[part]):
                continue
            if isinstance(part, int) and isinstance(old, bytes) and isinstance(new, bytes):
                scalars[position, part] = after.node, old, new
            else:
                raise _mismatch(after.node, f"{_named(part, after.node)} {_cause(first, old, new)}")
    for (_, part), (node, old, new) in scalars.items():
        if node.command.name not in varying:
            kernels = sorted({each.command.name for each, _, _ in scalars.values()})
            raise _mismatch(
                node,
                f"{_named(part, node)} is a scalar that changes from step to step "
                f"({_readings(old)}, then {_readings(new)}). Keep it on the device, or pass "
                f"varying={kernels} and update() the launches that cb.varying then lists",
            )
    if _kept_result(first):
        gc.collect()  # it may be only garbage that holds it
    if maker := _kept_result(first):
        raise _mismatch(
            maker,
            f"each step keeps a new result of {maker.command.name}, but a replay would overwrite "
            "just one. Copy the result out between replays",
        )
    return set(scalars)


def _named(part: str | int, node: Node) -> str:
    return f"{f'argument {part}' if isinstance(part, int) else part} of {node.command.name}"


def _cause(first: _Step, old: object, new: object) -> str:
    if isinstance(old, _Upload):
        return "is uploaded, and its bytes change. Upload from one array, and name it in live="
    if not isinstance(old, _Place) or not isinstance(new, _Place) or old[:2] == new[:2]:
        return f"changes from step to step ({old}, then {new}). Keep it the same"
    if new.identity in first.temporaries and not new.is_temporary:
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


def _kept_result(step: _Step) -> Node | None:
    kept = {
        operand
        for operand in step.temporaries.values()
        if not operand.keepers and not is_abandoned(operand)
    }
    users = (e.node for e in reversed(step.entries) if kept & set(e.node.command.operands()))
    return next(users, None)


def _mismatch(node: Node, reason: str) -> CaptureError:
    return CaptureError(Code.INVALID_OPERATION, f"{node.line}: the step does not repeat: {reason}")
