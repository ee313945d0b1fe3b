from collections.abc import Callable

BACKLOG: int

def bind(address_of: Callable[[str], int], /) -> None:
    """Look up the OpenCL functions that the loop calls."""

def run(
    rows: list[bytes],
    entries: bytes,
    entry_waits: bytes,
    kernels: bytearray,
    queues: bytes,
    gates: bytes,
    shared_gate_count: int,
    counter_address: int,
    stream_address: int,
    batch: int,
    repeat: int,
    commands: int,
    flags: int,
    begun_status: int,
    workspace: bytearray,
    /,
) -> tuple[int, int, int, int, bytes, BaseException | None]:
    """Enqueue `repeat` executions, `batch` of them to each pass over the schedule.

    The first entry waits for all `gates`, and every entry for the first `shared_gate_count` of
    them. The counter, if there is one, moves on by the executions that were enqueued. The
    `workspace` belongs to one list of rows, and must be emptied before any of them changes.

    Return the driver's code, the entry that it refused, the first event, the last (0 if it is the
    first), the events held, and what a signal handler raised. With KEEP_EVENTS, those held end with
    one for each entry. The caller owns them all.
    """

def release_events(packed: bytes, /) -> None: ...
