"""Analyses and rewrites of the IR."""

from collections.abc import Callable

from cmdbuf.jit.ir import Block
from cmdbuf.jit.passes.atomicity import defer_signals, restore_order
from cmdbuf.jit.passes.liveness import delete_dead_variables

# What each block goes through, in this order, on its way to Python.
PIPELINE: list[Callable[[Block], Block]] = [restore_order, defer_signals, delete_dead_variables]
