"""Tell whether any user event is pending.

Only by one of those can a wait for the device be a wait for the host.
"""

from contextlib import suppress
from typing import Any

import pyopencl as cl

from cmdbuf.errors import CaptureError
from cmdbuf.opencl.diversion import Diversion, Native
from cmdbuf.opencl.internals import WeakObject
from cmdbuf.opencl.living import living

_SWEEP_EVERY = 64


class OwnEvent(cl.UserEvent):
    """A user event that one of cmdbuf's threads will set."""


class _UserEvents:
    def __init__(self) -> None:
        self.count = 0  # of all that have been made
        self.pending: dict[WeakObject, None] = {}  # and any that has ended since the last sweep
        self.is_watching = False
        with suppress(CaptureError):  # PyOpenCL has been patched, so any may be pending
            Diversion(lambda: [(cl.UserEvent.__init__, self._noting)]).hold(self)
            earlier = living(lambda kind: issubclass(kind, cl.UserEvent))
            self.pending |= dict.fromkeys(map(WeakObject, earlier))
            self.is_watching = True

    def _noting(self, construct: Native) -> Native:
        def handler(event: cl.UserEvent, *args: Any, **keywords: Any) -> None:
            construct(event, *args, **keywords)
            self.pending[WeakObject(event)] = None
            self.count += 1
            if not self.count % _SWEEP_EVERY:
                self.sweep()

        return handler

    def sweep(self) -> bool:
        """Forget those that have ended or that nobody can set, and return whether any is left."""
        for each in list(self.pending):
            if (event := each()) is None or event.command_execution_status <= 0:
                self.pending.pop(each, None)
        return bool(self.pending)


_events = _UserEvents()
native_counts: list[Any] = []  # ctypes integers: of the unset events that C programs have made


def may_the_program_set_any() -> bool:
    """Return whether one is pending that only the program can set, in Python or in C."""
    is_in_python = is_any_pending() and not (
        _events.is_watching and all(type(each()) is OwnEvent for each in list(_events.pending))
    )
    return is_in_python or any(each.value for each in native_counts)


def is_any_pending() -> bool:
    return _events.sweep() if _events.pending else not _events.is_watching


def quiet_period() -> int | None:
    """Return None if one is pending, or else a number that stays the same until one is made."""
    count = _events.count
    return None if is_any_pending() else count
