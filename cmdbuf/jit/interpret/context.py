"""What a frame is given of the tracer."""

from typing import Protocol

from cmdbuf.jit.interpret.outlining import OutlinedLoop
from cmdbuf.jit.models.context import DeviceContext
from cmdbuf.jit.trace.values import Constant, Keywords, Value


class FrameContext(DeviceContext, Protocol):
    """All that a model is given, and three things that only a frame needs."""

    def call_giving_up(self, function: Value, args: list[Value], keywords: Keywords) -> Value:
        """Call a value, which takes the arguments out of their list and dict if it is inlined."""

    def deliver_signals(self) -> None:
        """Run the handlers of the signals that have been put off."""

    def loop_for(self, outlined: OutlinedLoop, *, launches_nothing: bool) -> Constant:
        """Return the function that runs an outlined loop, given its step and its iterator."""
