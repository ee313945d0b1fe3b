"""What a model is given of the tracer."""

from collections.abc import Sequence
from typing import Protocol

from cmdbuf.jit.ir import Expr
from cmdbuf.jit.trace.device import DeviceWork
from cmdbuf.jit.trace.effects import SideEffects
from cmdbuf.jit.trace.events import EventLists
from cmdbuf.jit.trace.lifetimes import Lifetimes
from cmdbuf.jit.trace.objects import Materializer
from cmdbuf.jit.trace.recorder import TraceRecorder
from cmdbuf.jit.trace.stack import CallStack
from cmdbuf.jit.trace.values import Keywords, Value


class Context(Protocol):
    """The state of a trace, and three ways to have something else done."""

    @property
    def recorder(self) -> TraceRecorder: ...
    @property
    def stack(self) -> CallStack: ...
    @property
    def objects(self) -> Materializer: ...
    @property
    def effects(self) -> SideEffects: ...
    @property
    def lifetimes(self) -> Lifetimes: ...
    @property
    def events(self) -> EventLists: ...

    def call(
        self, function: Value, args: Sequence[Value], keywords: Keywords | None = None
    ) -> Value:
        """Call a value: by a model, by inlining it, or else as a residual call."""

    def residual_call(self, function: Value, args: Sequence[Value], keywords: Keywords) -> Value:
        """End the fragment with a call that every replay makes."""

    def graph_break(self, what: str, expr: Expr) -> Value:
        """End the fragment with an expression that every replay leaves to Python."""


class DeviceContext(Context, Protocol):
    """The same for a model of PyOpenCL, which may add commands."""

    @property
    def device(self) -> DeviceWork: ...
