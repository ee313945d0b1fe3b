"""Limit how much a command buffer may hold, with budgets, reservations and pools."""

import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import attrs
import pyopencl as cl

from cmdbuf.errors import CapacityError, Code, Error, SyncPointOverflowError
from cmdbuf.ir.command import COMMAND_BYTES
from cmdbuf.ir.launch import launch_bytes
from cmdbuf.validation import listed, natural, shown

DEFAULT_MAX_COMMANDS = 2**22
DEFAULT_MAX_BYTES = 2**31
SYNC_POINT_BITS = 32


def command_bytes(kernel: cl.Kernel | None = None) -> int:
    """Return how much of `max_bytes` a launch of `kernel` takes, or else any other command."""
    if kernel is None:
        return COMMAND_BYTES
    if not isinstance(kernel, cl.Kernel):
        raise Error(Code.INVALID_KERNEL, f"kernel must be a pyopencl.Kernel, not {shown(kernel)}")
    return launch_bytes(kernel.num_args)


@attrs.frozen
class Limits:
    """Describe what a buffer with default options can hold."""

    max_commands: int
    max_bytes: int
    max_sync_points: int
    max_command_bytes: int
    guaranteed_commands: int


def limits(device_or_queues: Any) -> Limits:
    """Return the limits for a device or a queue. For several, return the tightest."""
    is_single = isinstance(device_or_queues, cl.Device | cl.CommandQueue)
    given = [device_or_queues] if is_single else device_or_queues
    subjects = listed(given, "device_or_queues", Code.INVALID_DEVICE)
    devices = [each.device if isinstance(each, cl.CommandQueue) else each for each in subjects]
    if not devices or not all(isinstance(device, cl.Device) for device in devices):
        raise Error(
            Code.INVALID_DEVICE,
            f"device_or_queues must be a device, a queue or a list, not {shown(device_or_queues)}",
        )
    # The largest command is a kernel whose parameters are all single bytes.
    largest = launch_bytes(max(device.max_parameter_size for device in devices))
    return Limits(
        max_commands=DEFAULT_MAX_COMMANDS,
        max_bytes=DEFAULT_MAX_BYTES,
        max_sync_points=2**SYNC_POINT_BITS - 1,
        max_command_bytes=largest,
        guaranteed_commands=DEFAULT_MAX_BYTES // largest,
    )


@attrs.frozen
class Capacity:
    """Describe a buffer's limits and their use. `remaining_*` is what this thread can record."""

    max_commands: int
    used_commands: int
    remaining_commands: int
    max_bytes: int
    used_bytes: int
    remaining_bytes: int
    remaining_sync_points: int


@attrs.frozen
class Consumption:
    """Describe what a pool has given out. A limit of None is no limit."""

    max_buffers: int | None
    used_buffers: int
    max_bytes: int | None
    used_bytes: int
    reserved_bytes: int


class CommandPool:
    """Limit the number of live command buffers, and their combined bytes."""

    def __init__(self, max_buffers: int | None = None, max_bytes: int | None = None) -> None:
        self._max_buffers = None if max_buffers is None else natural(max_buffers, "max_buffers")
        self._max_bytes = None if max_bytes is None else natural(max_bytes, "max_bytes")
        self._buffers = self._used_bytes = self._reserved_bytes = 0
        # Reentrant, since a collected buffer returns its room from wherever the collector ran.
        self._lock = threading.RLock()

    @property
    def consumption(self) -> Consumption:
        """Return the pool's limits, and what its buffers have used and reserved."""
        with self._lock:
            return Consumption(
                self._max_buffers,
                self._buffers,
                self._max_bytes,
                self._used_bytes,
                self._reserved_bytes,
            )


@attrs.frozen
class Shortfall:
    """Describe a limit that a request would exceed."""

    unit: str
    option: str
    limit: int
    taken: int  # before the request

    def error(self, commands: int, size: int, detail: str) -> CapacityError:
        """Return the error for a request of that many commands and bytes."""
        asked = self.taken + (size if self.unit == "bytes" else commands)
        kind = SyncPointOverflowError if self.unit == "sync points" else CapacityError
        return kind(
            Code.OUT_OF_RESOURCES,
            f"{asked} {self.unit} were asked for, but the limit is {self.limit}. {detail} "
            f"Raise {self.option}, or spread the work over several buffers (cmdbuf.CommandChain)",
        )


@attrs.define
class _Amount:
    commands: int = 0
    bytes: int = 0


_NOTHING = _Amount()


class Budget:
    """Count what one buffer has used and reserved, against its limits and its pool's.

    A thread draws on its own reservation first, and then on free room.
    """

    def __init__(
        self,
        max_commands: int | None,
        max_bytes: int | None,
        sync_point_bits: int,
        pool: CommandPool | None,
    ) -> None:
        self._open = False
        self.max_commands = natural(
            DEFAULT_MAX_COMMANDS if max_commands is None else max_commands, "max_commands"
        )
        self.max_bytes = natural(DEFAULT_MAX_BYTES if max_bytes is None else max_bytes, "max_bytes")
        self.sync_point_bits = natural(sync_point_bits, "sync_point_bits", least=1)
        if self.sync_point_bits > SYNC_POINT_BITS:
            raise Error(
                Code.INVALID_VALUE,
                f"sync_point_bits is {sync_point_bits}, but an id has {SYNC_POINT_BITS} bits",
            )
        if pool is not None and not isinstance(pool, CommandPool):
            raise Error(Code.INVALID_VALUE, f"pool must be a cmdbuf.CommandPool, not {shown(pool)}")
        self._max_sync_points = (1 << self.sync_point_bits) - 1  # 0 is reserved
        self._used = _Amount()
        self._reserved = _Amount()
        self._reserved_by: dict[int, _Amount] = {}
        self.pool = pool = pool or CommandPool()
        with pool._lock:
            if pool._buffers == pool._max_buffers:
                raise CapacityError(
                    Code.OUT_OF_RESOURCES,
                    f"the pool allows {pool._max_buffers} command buffers and this would be "
                    f"number {pool._buffers + 1}. Release one, or raise max_buffers",
                )
            pool._buffers += 1
            self._open = True

    def close(self) -> None:
        """Give everything back to the pool."""
        if self._open:
            with self.pool._lock:
                self._open = False
                self.end_reservations()
                self.pool._buffers -= 1
                self.pool._used_bytes -= self._used.bytes

    __del__ = close

    def end_reservations(self) -> None:
        """Give back what any thread has reserved and not used."""
        with self.pool._lock:
            for own in self._reserved_by.values():
                self._adjust(own, -own.commands, -own.bytes)

    def capacity(self) -> Capacity:
        """Return the limits, what is used, and what is left for this thread."""
        with self.pool._lock:
            commands, size, pooled = self._taken()
            free_bytes = self.max_bytes - size
            if self.pool._max_bytes is not None:
                free_bytes = min(free_bytes, self.pool._max_bytes - pooled)
            return Capacity(
                self.max_commands,
                self._used.commands,
                self.max_commands - commands,
                self.max_bytes,
                self._used.bytes,
                free_bytes,
                self._max_sync_points - commands,
            )

    def shortfall(self, commands: int, size: int) -> Shortfall | None:
        """Return the limit that this many more commands and bytes would exceed, if any."""
        with self.pool._lock:
            return self._shortfall(commands, size)

    def _shortfall(self, commands: int, size: int) -> Shortfall | None:
        count, held, pooled = self._taken()
        if count + commands > self._max_sync_points:
            return Shortfall("sync points", "sync_point_bits", self._max_sync_points, count)
        if count + commands > self.max_commands:
            return Shortfall("commands", "max_commands", self.max_commands, count)
        if held + size > self.max_bytes:
            return Shortfall("bytes", "max_bytes", self.max_bytes, held)
        if self.pool._max_bytes is not None and pooled + size > self.pool._max_bytes:
            return Shortfall("bytes", "the pool's max_bytes", self.pool._max_bytes, pooled)
        return None

    def spend(self, commands: int, size: int) -> Shortfall | None:
        """Charge for commands if they fit. If not, return the limit that they would exceed."""
        with self.pool._lock:
            if shortfall := self._shortfall(commands, size):
                return shortfall
            if self._reserved_by and (own := self._reserved_by.get(threading.get_ident())):
                self._draw(own, commands, size)
            self._used.commands += commands
            self._used.bytes += size
            self.pool._used_bytes += size
            return None

    def reserve(self, commands: int, size: int) -> AbstractContextManager[object]:
        """Set room aside for this thread, until the returned context manager is left."""
        with self.pool._lock:
            if shortfall := self._shortfall(commands, size):
                raise shortfall.error(commands, size, "The buffer is unharmed.")
            own = self._reserved_by.setdefault(threading.get_ident(), _Amount())
            # An inner reservation is a part of the outer one, and adds only what that lacks.
            extra = _Amount(max(commands - own.commands, 0), max(size - own.bytes, 0))
            self._adjust(own, extra.commands, extra.bytes)
        reservation = ExitStack()
        reservation.callback(self._draw, own, extra.commands, extra.bytes)
        return reservation

    def _draw(self, own: _Amount, commands: int, size: int) -> None:
        with self.pool._lock:
            self._adjust(own, -min(commands, own.commands), -min(size, own.bytes))

    def _taken(self) -> tuple[int, int, int]:
        """Return the commands, bytes and pool bytes that this thread cannot have."""
        if not self._reserved_by and not self.pool._reserved_bytes:
            return self._used.commands, self._used.bytes, self.pool._used_bytes
        own = self._reserved_by.get(threading.get_ident(), _NOTHING)
        return (
            self._used.commands + self._reserved.commands - own.commands,
            self._used.bytes + self._reserved.bytes - own.bytes,
            self.pool._used_bytes + self.pool._reserved_bytes - own.bytes,
        )

    def _adjust(self, own: _Amount, commands: int, size: int) -> None:
        for room in own, self._reserved:
            room.commands += commands
            room.bytes += size
        self.pool._reserved_bytes += size
