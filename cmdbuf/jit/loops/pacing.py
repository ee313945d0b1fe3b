"""Keeping the host a little ahead of the device, so that Ctrl-C finds little work queued."""

import time
from collections.abc import Collection

import pyopencl as cl

from cmdbuf.jit.policy import ends_within
from cmdbuf.opencl import user_events
from cmdbuf.opencl.queues import Queue
from cmdbuf.replay.player import QueueSet

SECONDS_AHEAD = 0.02  # about how long Ctrl-C has to wait for what has been submitted
_MAX_GROWTH = 8  # of a stride over the last, whose time on the device is not yet known
_PATIENCE = 0.25  # seconds, after which the device may be waiting for the program


class Pacer:
    """Says how many steps to take between two looks at the device."""

    def __init__(self, *, may_block: bool) -> None:
        """Unless it `may_block`, it gives up on a device that is held up, as Python would go on."""
        self.stride, self.steps = 1, 0  # the second, since the last look
        self.has_waited = False  # at the last look, so that the stride has the device's speed
        self.in_use: list[object] = []  # by those steps
        self._may_block, self._is_held_up = may_block, False
        self._marks: list[cl.Event] = []
        # NVIDIA's driver waits for the device when memory in use is freed. So that of the latest
        # steps is kept, until a mark after them has been waited for.
        self._marked: list[object] = []
        self._looked_at = time.monotonic()

    @property
    def may_submit_many(self) -> bool:
        """Whether the driver is sure to make room for a long submission."""
        if self._is_held_up:
            self._is_held_up = any(each.command_execution_status > 0 for each in self._marks)
        return self._may_block or not (self._is_held_up or user_events.is_any_pending())

    def look(self, queues: Collection[Queue]) -> None:
        """Wait for the steps of the time before, and choose the next stride."""
        earlier, self._marks = self._marks, []
        for queue in queues:
            self._marks.append(cl.enqueue_marker(queue.cl))
            if self._may_block or not queue.device.quirks.flush_blocks:
                queue.cl.flush()
        for mark in earlier:
            if self._may_block or any(each.device.quirks.flush_blocks for each in queues):
                mark.wait()
            elif not ends_within(mark, _PATIENCE):
                self._is_held_up = True
        self._marked, self.in_use, self.has_waited = self.in_use, [], bool(earlier)
        for queue in queues:
            QueueSet((queue,)).let_finish_wait(queue.handle)
        self.restart()

    def restart(self) -> None:
        """Choose the next stride by the time that the last steps have taken."""
        start, self._looked_at = self._looked_at, time.monotonic()
        growth = SECONDS_AHEAD / max(self._looked_at - start, SECONDS_AHEAD / _MAX_GROWTH)
        self.stride, self.steps = max(int(self.steps * max(growth, 0.5)), 1), 0
