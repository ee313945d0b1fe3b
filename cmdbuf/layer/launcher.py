"""Start a program with the layer in place, for `python -m cmdbuf run`."""

import argparse
import ctypes
import importlib.util
import json
import os
import re
import signal
import sys
import sysconfig
from pathlib import Path

from cmdbuf.archive import autosave
from cmdbuf.errors import Code, Error
from cmdbuf.kernels import require_compiler
from cmdbuf.record.capacity import Budget

_LIMITS = ("max_commands", "max_bytes", "sync_point_bits")
_RTLD_DI_ORIGIN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `run` to its parser."""
    add = parser.add_argument
    add("--report-version", type=_version, metavar="V", help="of the extension (default 1.0.0)")
    add("--keep-native", action="store_true", help="leave a driver's own extension alone")
    add("--optimize", action="store_true", help="merge launches at finalize")
    add("--save", type=Path, metavar="FOLDER", help="save each buffer there at its first enqueue")
    add("--max-commands", type=int, metavar="N", help="for each command buffer")
    add("--max-bytes", type=int, metavar="N", help="for each command buffer")
    add("--sync-point-bits", type=int, metavar="N", default=32, help="from 1 to 32")
    add("program", metavar="PROGRAM")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


def _version(text: str) -> int:
    match = re.fullmatch(r"(\d{1,3})\.(\d{1,3})(?:\.(\d{1,3}))?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version such as 0.9.8")
    major, minor, patch = map(int, match.groups("0"))
    return major << 22 | minor << 12 | patch


def shim_path() -> str:
    """Return the path of the layer's shared library, or raise if it was not built."""
    spec = importlib.util.find_spec("cmdbuf.layer._shim")
    if spec is None or spec.origin is None:
        raise Error(
            Code.INVALID_OPERATION,
            "this installation has no loader layer, whose C needs dlfcn.h and POSIX threads. "
            "The Python interface works without it",
        )
    return spec.origin


def libpython() -> Path:
    """Return the path of this Python's shared library.

    Conda's Python names a static library, though it comes with a shared one.
    """
    folder, name = sysconfig.get_config_vars("LIBDIR", "INSTSONAME")
    return Path(folder, re.sub(r"\.a$", ".dylib" if sys.platform == "darwin" else ".so", name))


def run(options: argparse.Namespace) -> None:
    """Replace this process with the program, whose signals and exit status are then its own."""
    limits = {name: getattr(options, name) for name in _LIMITS}
    Budget(**limits, pool=None)  # which checks them
    shim = shim_path()
    if options.optimize:
        require_compiler("--optimize")
    library = libpython()
    if not library.exists():
        _warn(f"{sys.executable} has no shared libpython, so only Python programs get the layer")
    if sys.platform == "linux":
        _check_system_loader()
    layers = [*filter(None, os.environ.get("OPENCL_LAYERS", "").split(":")), shim]
    environment = os.environ | {
        "OPENCL_LAYERS": ":".join(dict.fromkeys(layers)),
        "CMDBUF_LAYER_PYTHON": sys.executable,
        "CMDBUF_LAYER_LIBPYTHON": str(library),
        "CMDBUF_LAYER_HOME": str(Path(__file__).parents[2]),
        "CMDBUF_LAYER_OPTIONS": json.dumps({"limits": limits, "optimize": options.optimize}),
    }
    if options.report_version is not None:
        environment["CMDBUF_LAYER_VERSION"] = str(options.report_version)
    if options.save is not None:
        options.save.mkdir(parents=True, exist_ok=True)
        environment[autosave.VARIABLE] = str(options.save.resolve())
        environment["PYOPENCL_NO_CACHE"] = "1"  # a program from that cache has no source
    if options.keep_native:
        environment["CMDBUF_LAYER_KEEP_NATIVE"] = "1"
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(options.program, [options.program, *options.arguments], environment)
    except OSError as error:
        hint = ". Put `python` before a script" * options.program.endswith(".py")
        _warn(f"cannot run {options.program}: {error.strerror}{hint}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _check_system_loader() -> None:
    try:
        loader = ctypes.CDLL("libOpenCL.so.1")
    except OSError:
        return  # the program may bring its own
    path = ctypes.create_string_buffer(4096)
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(loader._handle), _RTLD_DI_ORIGIN, path)
    file = Path(os.fsdecode(path.value), "libOpenCL.so.1")
    if file.exists() and b"OPENCL_LAYERS" not in file.read_bytes():
        _warn(
            f"{file} does not load layers, so a program that uses it will not see the extension. "
            "Put the Khronos loader, or ocl-icd 2.3 or later, first in LD_LIBRARY_PATH"
        )


def _warn(message: str) -> None:
    print(f"cmdbuf: {message}", file=sys.stderr)
