"""When jitted functions and loops have to be plain Python, for the user to watch or to compare."""

import os
import sys

DISABLING_VARIABLE = "CMDBUF_DISABLE_JIT"


def is_disabled() -> bool:
    """Return whether the environment turns the decorator off."""
    return os.environ.get(DISABLING_VARIABLE, "") not in ("", "0")


if sys.version_info >= (3, 12):
    _tool = sys.monitoring.get_tool
    _DEBUGGER, _COVERAGE = sys.monitoring.DEBUGGER_ID, sys.monitoring.COVERAGE_ID

    def is_watched() -> object:
        """Return something true if a debugger or a coverage tool has to see each line run."""
        return sys.gettrace() is not None or _tool(_DEBUGGER) or _tool(_COVERAGE)
else:
    is_watched = sys.gettrace
