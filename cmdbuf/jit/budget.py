"""The time that a jitted function may lose to tracing and merging."""

import math

import attrs

_FREE_SECONDS = 0.3  # at first
_SHARE_OF_PLAIN, _SHARE_OF_SAVED = 0.1, 0.5  # of the plain calls' time, and of what replays save
_SHARE_TO_TRACE = 0.9  # of what is left. An abandoned trace still has to end its call
_LEAST_TO_TRACE = 0.01  # seconds


@attrs.define
class _Balance:
    seconds: float  # for traces and merges
    overdraft: float  # for calls that the tracer makes all the same, to get to a long loop
    advanced: float = 0  # seconds of plain steps that have earned their share beforehand


class Budget:
    """The seconds that a function and its loops may still lose."""

    def __init__(self, *, is_endless: bool = False) -> None:
        seconds = math.inf if is_endless else _FREE_SECONDS
        self._left, self._needed = _Balance(seconds, seconds), _LEAST_TO_TRACE

    def shared(self) -> "Budget":
        """Return a budget with the same balance, whose traces may be of another size."""
        other = Budget()
        other._left = self._left
        return other

    @property
    def allowance(self) -> float:
        """The seconds that a trace may take now, or 0 if one has yet to be earned."""
        left = self._left.seconds
        return left * _SHARE_TO_TRACE if left >= self._needed else 0

    @property
    def may_overdraw(self) -> bool:
        return self._left.overdraft > 0

    def earn(self, plain_seconds: float, saved_seconds: float = 0) -> None:
        """Add the shares of the time that some calls would take plain, and of what they saved."""
        left = self._left
        repaid = min(left.advanced, plain_seconds)
        left.advanced -= repaid
        left.seconds += (plain_seconds - repaid) * _SHARE_OF_PLAIN + saved_seconds * _SHARE_OF_SAVED
        left.overdraft += saved_seconds * _SHARE_OF_SAVED

    def advance(self, plain_seconds: float) -> None:
        """Add the share of plain steps that are sure to come. They will not earn it again."""
        more = max(plain_seconds - self._left.advanced, 0)
        self._left.advanced += more
        self._left.seconds += more * _SHARE_OF_PLAIN

    def charge(self, seconds: float) -> None:
        self._left.seconds -= seconds

    def overdraw(self, seconds: float) -> None:
        self._left.overdraft -= seconds

    def take_surplus(self, other: "Budget") -> None:
        """Take over what another budget has beyond its start."""
        if 0 < (surplus := other._left.seconds - _FREE_SECONDS) < math.inf:
            other.charge(surplus)
            self.charge(-surplus)

    def expect(self, seconds: float) -> None:
        """Put the next trace off until it can take that long."""
        self._needed = max(seconds / _SHARE_TO_TRACE, _LEAST_TO_TRACE)
