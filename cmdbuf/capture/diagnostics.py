"""Collect the reasons to refuse a capture."""

from cmdbuf.errors import CaptureError, Code
from cmdbuf.ir.sourceline import SourceLine, user_line


class Diagnostics:
    """Collect refusals and raise them at the end, so that no step is left half done."""

    def __init__(self) -> None:
        self.refusals: dict[str, int] = {}  # each with its code

    def refuse(
        self, reason: str, code: int = Code.INVALID_OPERATION, line: SourceLine | None = None
    ) -> None:
        """Note a reason to refuse, at `line` or else at the user's present line."""
        self.refusals.setdefault(f"{line or user_line()}: {reason}", code)

    def conclude(self, what_ran: str) -> None:
        """Raise every refusal as one error, if there are any."""
        if refusals := dict(self.refusals):
            outcome = (
                f"{what_ran}, and nothing was captured. "
                "cmdbuf.jit can run such code without these changes"
            )
            raise CaptureError(next(iter(refusals.values())), "\n".join([*refusals, outcome]))
