"""Run the command line, `python -m cmdbuf`."""

import argparse
import sys
import textwrap
from collections.abc import Callable

import attrs
import pyopencl as cl

from cmdbuf.cli import profile, replay
from cmdbuf.errors import Error
from cmdbuf.layer import launcher
from cmdbuf.opencl import embedded, trial
from cmdbuf.record.capacity import limits

Action = Callable[[argparse.Namespace], None]

_WHAT_TO_INSTALL = """\
No OpenCL device works. For a driver that runs on the CPU:
    pip install 'cmdbuf[cpu]' && python -m cmdbuf setup    (x86-64 Linux), or
    apt install pocl-opencl-icd                            (Debian, Ubuntu), or
    conda install -c conda-forge pocl
For a GPU, install its vendor's OpenCL driver."""


def info(_: argparse.Namespace) -> None:
    """Try each device and print its limits. Exit with advice if none works."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # which is how a loader says that it has no driver
        platforms = []
    working = [
        _describe(device, platform_number, device_number)
        for platform_number, platform in enumerate(platforms)
        for device_number, device in enumerate(platform.get_devices())
    ]
    if not any(working):
        sys.exit(_WHAT_TO_INSTALL)


def _describe(device: cl.Device, platform_number: int, device_number: int) -> bool:
    """Print what is known about a device, and return whether it works."""
    print(f"{device.name} (PYOPENCL_CTX={platform_number}:{device_number})")
    print(f"  {'driver':21}{device.platform.name}, {device.platform.version}", flush=True)
    if fault := trial.fault_of(platform_number, device_number):
        print(f"  {'works':21}no:\n{textwrap.indent(fault, '    ')}")
        return False
    print(f"  {'works':21}yes: it built and ran a kernel")
    for name, value in attrs.asdict(limits(device)).items():
        print(f"  {name:21}{value:,}")
    return True


def setup(_: argparse.Namespace) -> None:
    """Register the driver of the `cpu` extra with PyOpenCL."""
    print(f"PyOpenCL now finds the CPU driver, through {embedded.register()}")


def _briefly(action: Action) -> Action:
    """Return an action that ends with one line, and no traceback, on an error that it foresees."""

    def run(options: argparse.Namespace) -> None:
        try:
            action(options)
        except (Error, OSError) as error:
            sys.exit(f"cmdbuf: {error.what if isinstance(error, Error) else error}")

    return run


def main() -> None:
    """Parse the arguments and run the subcommand."""
    parser = argparse.ArgumentParser(prog="python -m cmdbuf")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, action, summary in [
        ("info", _briefly(info), "try each device, and list its limits"),
        ("setup", _briefly(setup), "register the driver of cmdbuf[cpu] with PyOpenCL"),
        ("profile", profile.run, "run a script, and say where the decorator should go"),
        ("run", _briefly(launcher.run), "run a program with cl_khr_command_buffer added"),
        ("replay", _briefly(replay.run), "run a saved buffer, and print its time and checksums"),
    ]:
        commands.add_parser(name, help=summary).set_defaults(action=action)
    launcher.add_arguments(commands.choices["run"])
    profile.add_arguments(commands.choices["profile"])
    replay.add_arguments(commands.choices["replay"])
    options = parser.parse_args()
    options.action(options)


if __name__ == "__main__":
    main()
