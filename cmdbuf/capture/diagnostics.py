"""Why a capture is refused. It is told at the end, so that no step is left half done."""

from cmdbuf.errors import CaptureError, Code
from cmdbuf.ir.sourceline import SourceLine, user_line


class Diagnostics:
    def __init__(self) -> None:
        self.refusals: dict[str, int] = {}  # each with its code

    def refuse(
        self, reason: str, code: int = Code.INVALID_OPERATION, line: SourceLine | None = None
    ) -> None:
        self.refusals.setdefault(f"{line or user_line()}: {reason}", code)

    def conclude(self, what_ran: str) -> None:
        """Raise every refusal as one error."""
        if refusals := dict(self.refusals):
            outcome = (
                f"{what_ran}, and nothing was captured. cmdbuf.jit takes code as it is written"
            )
            raise CaptureError(next(iter(refusals.values())), "\n".join([*refusals, outcome]))
