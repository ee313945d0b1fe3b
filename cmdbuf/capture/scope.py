"""Define a context manager that ends even if Ctrl-C comes just as `with` enters or leaves it.

An ordinary one would stay open. But `with` then drops the `__exit__` that it has looked up, and
that can be watched for.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class _WatchedExit:
    """Provide `__exit__`, and abandon the scope if `with` drops that without calling it."""

    def __get__(self, scope: "Scope[Any] | None", kind: type) -> Callable[..., None]:
        if scope is None:  # as ExitStack looks it up
            return Scope._leave
        leave = partial(Scope._leave, scope)  # no frame has it, so no traceback keeps it
        if not scope._has_begun:
            scope._watch = weakref.ref(leave, lambda _: scope._has_begun and scope.abandon())
        return leave


class Scope(ABC, Generic[Value]):
    """Call `begin`, and then `end` or `abandon`, wherever an exception or Ctrl-C comes."""

    _has_begun = False
    _watch: object = None

    @abstractmethod
    def begin(self) -> Value:
        """Start the scope, and return the value for `as`."""

    @abstractmethod
    def end(self) -> None:
        """Finish the scope, after its body has run to its end."""

    @abstractmethod
    def abandon(self) -> None:
        """Clean up after an exception anywhere, even within one of these three methods."""

    def __enter__(self) -> Value:
        try:
            self._has_begun = True
            return self.begin()
        except BaseException:
            self.abandon()
            raise

    __exit__ = _WatchedExit()

    def _leave(self, kind: type | None, *_: object) -> None:
        try:
            (self.abandon if kind else self.end)()
        except BaseException:
            self.abandon()
            raise
        finally:
            self._has_begun, self._watch = False, None

    def __del__(self) -> None:
        if self._has_begun:  # by hand, and never left
            self.abandon()
