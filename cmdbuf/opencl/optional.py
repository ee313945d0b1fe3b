"""Name the parts of OpenCL 2 that PyOpenCL lacks if it is built for 1.2, as on macOS."""

from typing import Any

import pyopencl as cl
from pyopencl import tools


class _Absent:
    """Stand for a missing class. Nothing is an instance of it."""


SVM: Any = getattr(cl, "SVM", _Absent)
SVMPointer: Any = getattr(cl, "SVMPointer", _Absent)
SVMAllocation: Any = getattr(cl, "SVMAllocation", _Absent)
PooledSVM: Any = getattr(tools, "PooledSVM", _Absent)
HAS_SVM = SVMPointer is not _Absent

QUEUE_ON_DEVICE = 1 << 2
SVM_FINE_GRAIN_SYSTEM = 1 << 2
ARGUMENT_IS_PIPE = 1 << 3
MEM_OBJECT_PIPE = 0x10F7
