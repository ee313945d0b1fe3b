"""The time that a trace takes beyond what the plain function would."""

from time import perf_counter

# The tracer's own operations take microseconds. What takes far longer is the program's work, or is
# done once in a process, as when the driver is asked about a kernel.
_LONGEST_OPERATION = 0.0005


class TraceClock:
    """Adds up the time that a trace loses, from each mark to the next."""

    def __init__(self, allowance: float) -> None:
        self.allowance, self.lost = allowance, 0.0
        self._mark, self._charged = perf_counter(), 0.0

    def take_uncharged(self) -> float:
        """Return the time that has been lost since this was last called."""
        before, self._charged = self._charged, self.lost
        return self.lost - before

    def count_operation(self) -> bool:
        """Mark the end of an operation, and return whether the trace has overrun."""
        start, self._mark = self._mark, perf_counter()
        self.lost += min(self._mark - start, _LONGEST_OPERATION)
        return self.lost > self.allowance

    def count_all(self) -> None:
        """Mark the end of work that was the tracer's alone."""
        start, self._mark = self._mark, perf_counter()
        self.lost += self._mark - start

    def count_none(self) -> None:
        """Mark the end of work that was the program's alone."""
        self._mark = perf_counter()
