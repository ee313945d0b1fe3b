"""Events around a segment: which ones it has to wait for, and which ones it gives."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress

import pyopencl as cl

from cmdbuf.jit.profile import ValueProfile
from cmdbuf.opencl.queues import Queue
from cmdbuf.opencl.user_events import is_any_pending
from cmdbuf.replay.pending import status_of

_REMEMBERED_EVENTS, _REMEMBERED_ENDED = 64, 256
Events = list[cl.Event]


class Fence:
    """A call of this waits for a queue's earlier commands, but never for a later user event."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self.event: cl.Event | None = None  # the next of ours, once there is one

    def __call__(self) -> None:
        with suppress(cl.Error):  # a command that has failed has ended too
            if self.event is not None:
                self.event.wait()
            elif not is_any_pending():
                self._queue.finish()


class QueueOrder:
    """The events that later commands of one in-order queue are known to follow.

    It keeps no event of a fill, since on Intel's driver that keeps the filled buffer alive.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue, self._quirks = queue.cl, queue.device.quirks
        self.recent = OrderedDict[int, cl.Event]()  # our own, by id
        self.ended = OrderedDict[int, cl.Event]()  # others, so as not to ask the driver each time
        self._fence: Fence | None = None  # that is waiting for an event

    def remember(self, event: cl.Event) -> None:
        if self._fence is not None and not is_any_pending():
            self._fence.event, self._fence = event, None
        self.recent[id(event)] = event
        if len(self.recent) > _REMEMBERED_EVENTS:
            self.recent.popitem(last=False)

    def fence(self) -> Fence:
        """Return a way to wait for all that the queue has so far, at no cost unless it is used."""
        if (fence := self._fence) is None:
            fence = self._fence = Fence(self._queue)
        return fence

    def unordered(self, events: Events) -> Events:
        """Return those that the queue does not order: another queue's, and user events."""
        return [each for each in self._pending(events) if each.command_queue != self._queue]

    def note(self, done: cl.Event, events: Events) -> None:
        """Add an event to an array's, in the place of those that it is known to follow."""
        if len(events) == 1 and id(events[0]) in self.recent:
            events[0] = done
        else:
            events[:] = [*self._pending(events), done]

    def _pending(self, events: Events) -> Events:
        """Return those that are not ours, and have not ended."""
        pending = []
        for event in [
            e for e in events if e and id(e) not in self.recent and id(e) not in self.ended
        ]:
            # A status alone is no synchronization point, so this also waits for one that has ended.
            if status_of(event, self._quirks) != cl.command_execution_status.COMPLETE:
                pending.append(event)
            elif event.command_type == cl.command_type.FILL_BUFFER:
                with suppress(ValueError):  # another thread was first
                    events.remove(event)
            else:
                if type(event) is cl.NannyEvent:
                    event.wait()  # so that it lets go of its host array
                self.ended[id(event)] = event
                if len(self.ended) > _REMEMBERED_ENDED:
                    self.ended.popitem(last=False)
        return pending


_orders: weakref.WeakKeyDictionary[Queue, QueueOrder] = weakref.WeakKeyDictionary()


def order_of(queue: Queue) -> QueueOrder:
    return _orders.get(queue) or _orders.setdefault(queue, QueueOrder(queue))


class WaitGuard:
    """Checks that the queue already orders all that a segment's later commands wait for."""

    def __init__(self, queue: Queue, places: Iterable[str], profile: ValueProfile) -> None:
        self._order, self._places, self._profile = order_of(queue), list(places), profile

    def passes(self, *awaited: Events) -> bool:
        """Take a list of events for each place. The next trace starts a segment where one fails."""
        recent, ended = self._order.recent, self._order.ended
        for events in awaited:
            for event in events:
                if id(event) not in recent and id(event) not in ended:
                    return self._passes_on_asking(awaited)
        return True

    def _passes_on_asking(self, awaited: Iterable[Events]) -> bool:
        pairs = zip(self._places, awaited, strict=True)
        held_up = [place for place, events in pairs if self._order.unordered(events)]
        for place in held_up:
            self._profile.expect_change(place)
        return not held_up


class OwnEvents:
    """The commands of a segment whose events the program may come to keep.

    Until it is seen to keep one, the segment's last event stands for them all.
    """

    def __init__(self, positions: list[int], profile: ValueProfile, may_be_profiled: bool) -> None:
        self.positions, self._profile, self._may_be_profiled = positions, profile, may_be_profiled
        self.taken: dict[int, Events] = {}  # by the id of the last event, until the replay has them

    @property
    def are_needed(self) -> bool:
        return self._may_be_profiled or self._profile.keeps_events

    def put(self, last: cl.Event, by_command: Events) -> None:
        self.taken[id(last)] = [by_command[at] for at in self.positions]
