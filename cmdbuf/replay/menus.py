"""A feed as a merged launch reads it: only what changes, and each buffer as its place in a pool."""

from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.opencl.memory import stands_alone
from cmdbuf.optimize.runs import Run
from cmdbuf.optimize.straight import Diet, Flag
from cmdbuf.replay.feed import Feed
from cmdbuf.replay.rows import words

_TURNS, _LARGEST_POOL = 4, 80  # buffers for each slot that changes, and in all
_LONGEST_FLAG = 16

Words = np.ndarray[Any, np.dtype[np.uint64]]


class Menu(NamedTuple):
    diet: Diet
    rows: Words  # one for each of the feed's
    pool: list[tuple[int, Slot[Any]]]  # each buffer's handle, and a slot that holds it at some step


class MenuMaker:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._rotating: set[Slot[Any]] = set()  # in any feed so far, so that one diet serves all

    def menu_of(self, feed: Feed) -> Menu | None:
        if self not in feed.menus:
            feed.menus[self] = self._menu(feed)
        return feed.menus[self]

    def _menu(self, feed: Feed) -> Menu | None:
        slots = [each for each in self._run.slots if feed.binds(each)]
        columns = np.array(list(map(feed.column, slots)), np.uint64).reshape(-1, feed.period)
        scalars = [at for at, slot in enumerate(slots) if type(slot.value) is bytes]
        changing = np.flatnonzero((columns != columns[:, :1]).any(axis=1)).tolist()
        self._rotating.update(slots[at] for at in changing if at not in scalars)
        rotating = [at for at, slot in enumerate(slots) if slot in self._rotating]
        flag = self._flag(feed, slots, columns) if feed.flag_size else None
        handles, firsts, places = np.unique(columns[rotating], True, True)
        pool_size = min(_TURNS * len(rotating), _LARGEST_POOL)
        if (
            (feed.flag_size and not flag)
            or not self._rotating <= self._run.handles.keys()  # an image
            or len(handles) > pool_size
            or not all(map(stands_alone, handles.tolist()))
        ):
            return None
        rows = columns[rotating + scalars]
        rows[: len(rotating)] = places.reshape(-1, feed.period)
        holders = (slots[rotating[at // feed.period]] for at in firsts.tolist())
        buffers, changed = (tuple(slots[at] for at in each) for each in (rotating, scalars))
        pool = list(zip(handles.tolist(), holders, strict=True))
        return Menu(Diet(buffers, changed, pool_size, flag), rows.T.copy(), pool)

    def _flag(self, feed: Feed, slots: list[Slot[Any]], columns: Words) -> Flag | None:
        """It has to be at the same place of the same slot at every step."""
        handles, offsets = feed.flag_places
        holders = [slots[at] for at in np.flatnonzero((columns == handles).all(axis=1)).tolist()]
        if (handles == handles[0]).all():
            steady = (each for each in self._run.handles if not feed.binds(each))
            holders += (each for each in steady if each.cell.raw == words(handles[0]))
        holder = next((each for each in holders if each in self._run.handles), None)
        if holder is None or feed.flag_size > _LONGEST_FLAG or (offsets != offsets[0]).any():
            return None
        # After Ctrl-C, only the C loop's count of executions says where a Series stands.
        if self._run.has_series or getattr(holder.value, "flags", 0) & cl.mem_flags.WRITE_ONLY:
            return None
        return Flag(Pointer(holder, int(offsets[0])), feed.flag_mask, bool(feed.goes_on_if))
