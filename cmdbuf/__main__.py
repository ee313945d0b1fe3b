"""The command line."""

import argparse
import sys

import attrs
import pyopencl as cl

from cmdbuf.layer import launcher
from cmdbuf.opencl.devices import limits

_NO_DRIVER = """\
No OpenCL driver was found. For one that runs on the CPU:
    pip install 'cmdbuf[pocl]'        (x86-64), or
    apt install pocl-opencl-icd       (Debian, Ubuntu)
For a GPU, install its vendor's OpenCL driver."""


def info(_: argparse.Namespace) -> None:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    devices = [
        (f"{platform_number}:{device_number}", device)
        for platform_number, platform in enumerate(platforms)
        for device_number, device in enumerate(platform.get_devices())
    ]
    if not devices:
        sys.exit(_NO_DRIVER)
    for choice, device in devices:
        print(f"{device.name} (PYOPENCL_CTX={choice})")
        print(f"  {'driver':21}{device.platform.name}, {device.platform.version}")
        for name, value in attrs.asdict(limits(device)).items():
            print(f"  {name:21}{value:,}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cmdbuf")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="list the devices and their limits").set_defaults(action=info)
    runner = commands.add_parser("run", help="run a program with cl_khr_command_buffer added")
    launcher.add_arguments(runner)
    runner.set_defaults(action=launcher.run)
    options = parser.parse_args()
    options.action(options)


if __name__ == "__main__":
    main()
