"""A merged launch is timed against its commands where counting cannot tell which is faster."""

import math
import time

from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.queues import queue_of
from cmdbuf.optimize.check import Benchmark
from cmdbuf.replay.pending import ErrorState
from cmdbuf.replay.player import Player, QueueSet
from cmdbuf.replay.table import Table

_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 5
_NOISE, _NOISE_SECONDS = 1.1, 5e-6


def seconds_if_faster(benchmark: Benchmark, device: Device) -> float | None:
    """Return the seconds of one merged execution, or None if it is too slow, beyond noise."""
    queue_set = QueueSet((queue_of(device.side_queue),), is_private=True)
    player = Player(ErrorState(), [], simultaneous_use=False)
    restoring, *candidates = map(Table.of, (benchmark.restoring, benchmark.merged, benchmark.plain))

    def seconds(table: Table) -> float:
        with queue_set.locks[0]:
            player.executions, start = benchmark.execution, time.perf_counter()
            player.play(table, queue_set, (), 1, None, None).wait()
        return time.perf_counter() - start

    best = [math.inf, math.inf]
    for round_ in range(1, _MOST_ROUNDS + 1):
        for at, table in enumerate(candidates):
            seconds(restoring)
            best[at] = min(best[at], seconds(table))
        merged, goal = best[0], best[1] * benchmark.run.time_to_beat
        if round_ >= _FEWEST_ROUNDS and merged <= _NOISE * goal + _NOISE_SECONDS:
            return merged / benchmark.passes
    return None
