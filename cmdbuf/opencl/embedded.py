"""Register the driver of the `cpu` extra: Intel's CPU runtime, which pip only installs."""

from importlib import metadata
from pathlib import Path

import pyopencl as cl

from cmdbuf.errors import Code, Error

# The loader in PyOpenCL's Linux wheels reads this folder as well as the system's.
_ENTRY = Path(cl.__file__).with_name(".libs") / "cmdbuf-cpu.icd"


def library() -> Path | None:
    """Return the path of the driver, or None if it is not installed."""
    for package in metadata.distributions(name="intel-opencl-rt"):
        for file in package.files or ():
            if file.name == "libintelocl.so":
                return Path(str(file.locate())).resolve()
    return None


def register() -> Path:
    """Let PyOpenCL find the driver from the next process on, and return the file that says so."""
    driver = library()
    if driver is None:
        raise Error(
            Code.INVALID_OPERATION,
            "the CPU driver is not installed. On x86-64 Linux, pip install 'cmdbuf[cpu]'",
        )
    try:
        _ENTRY.write_text(f"{driver}\n", encoding="utf-8")
    except OSError as error:
        raise Error(
            Code.INVALID_OPERATION,
            f"cannot write {_ENTRY}: {error.strerror}. Install PyOpenCL's wheel from PyPI in an "
            f"environment of your own, or set OCL_ICD_VENDORS={driver}",
        ) from None
    return _ENTRY
