"""Refuse what other threads enqueue on queues of their own while a capture is open.

There is no telling whether the captured code asked for that work. If it shares memory with the
recording, a replay is wrong either way.
"""

from collections.abc import Iterable

import pyopencl as cl

from cmdbuf.capture.diagnostics import Diagnostics
from cmdbuf.ir.regions import Access
from cmdbuf.ir.sourceline import SourceLine, user_line
from cmdbuf.opencl.memory import Memory, Storage
from cmdbuf.record.temporaries import Temporaries


class OtherThreads:
    """Collect the memory that other threads' commands use, with their source lines."""

    def __init__(self, temporaries: Temporaries, diagnostics: Diagnostics) -> None:
        self._temporaries, self._diagnostics = temporaries, diagnostics
        self._lines: dict[SourceLine | None, None] = {}
        self._used: dict[Access, SourceLine | None] = {}
        self._borrowed: dict[SourceLine | None, None] = {}  # where a temporary of ours was used

    def note(self, operands: Iterable[Storage], *, is_launch: bool = False) -> None:
        """Note the operands of a command that another thread has enqueued."""
        line = user_line()
        self._lines[line] = None
        for storage in operands:
            if is_launch and type(storage) is Memory and storage.flags & cl.mem_flags.READ_ONLY:
                continue
            if self._temporaries.behind(storage):
                self._borrowed[line] = None
            else:
                self._used[_extent(storage)] = line

    def check(self, memory: Iterable[Storage]) -> None:
        """Refuse each command that shares memory with the recording."""
        if not self._lines:
            return
        recorded: dict[int, list[Access]] = {}
        for storage in memory:
            # A temporary may have the address of memory that another thread has freed.
            is_temporary = self._temporaries.behind(storage) or not storage.hold
            if not is_temporary:
                recorded.setdefault(storage.space, []).append(_extent(storage))
        sharing = [
            line
            for access, line in list(self._used.items())
            if any(map(access.overlaps, recorded.get(access.space, ())))
        ]
        for line in [*self._borrowed, *sharing]:
            self._diagnostics.refuse(
                "another thread uses the captured memory on a queue of its own, and a replay would "
                "leave that out. Enqueue it from the capturing thread, or pause that thread",
                line=line,
            )

    def refuse_all(self) -> None:
        """Refuse their work on other memory too, where the captured code may have asked for it."""
        for line in list(self._lines)[:1]:
            self._diagnostics.refuse(
                "another thread enqueued this during the capture, and a replay would leave it out. "
                "Enqueue it from the capturing thread, or pause that thread",
                line=line,
            )


def _extent(storage: Storage) -> Access:
    return Access.anywhere_in(storage, writes=True)
