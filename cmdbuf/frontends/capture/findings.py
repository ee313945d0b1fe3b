"""What is wrong or doubtful in a capture. It is told at the end, so no step is left half done."""

import warnings
from typing import Any

from cmdbuf.errors import CaptureError, CaptureWarning, Code
from cmdbuf.ir.sourceline import SourceLine, user_line

_warned: dict[Any, Any] = {}


def warn(reason: str, line: SourceLine | None = None) -> None:
    file, number = line or user_line() or ("cmdbuf", 0)
    warnings.warn_explicit(reason, CaptureWarning, file, number, registry=_warned)


class Findings:
    def __init__(self) -> None:
        self.refusals: dict[str, int] = {}  # each with its code
        self._doubts: dict[tuple[str, SourceLine | None], None] = {}

    def refuse(
        self, reason: str, code: int = Code.INVALID_OPERATION, line: SourceLine | None = None
    ) -> None:
        self.refusals.setdefault(f"{line or user_line()}: {reason}", code)

    def doubt(self, reason: str, line: SourceLine | None = None) -> None:
        self._doubts[reason, line or user_line()] = None

    def conclude(self, what_ran: str) -> None:
        """Raise every refusal as one error; if there is none, warn of each doubt."""
        if refusals := dict(self.refusals):
            outcome = f"{what_ran}, and nothing was captured"
            raise CaptureError(next(iter(refusals.values())), "\n".join([*refusals, outcome]))
        for doubt in list(self._doubts):
            warn(*doubt)
