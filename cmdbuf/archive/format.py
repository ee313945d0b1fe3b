"""Define version 1 of the file format: its entries, its records and its limits.

Every later release has to open what this describes. Records refer to each other by their places in
the manifest's lists.
"""

from typing import Literal

import attrs

NAME, VERSION = "cmdbuf", 1
MANIFEST, COMMANDS = "manifest.json", "commands.jsonl"
PROGRAM, BLOCK, SERIES = "programs/{}.cl", "memory/{}.bin", "series/{}.bin"

MAX_ENTRIES = 100_000
MAX_JSON_BYTES = 2**24  # of the manifest, and of one command
MAX_SOURCE_BYTES = 2**26  # of all the programs
MAX_COMMAND_BYTES = 2**31  # likewise
MAX_SERIES_BYTES = 2**30  # likewise
MAX_NESTING = 32  # of repeats
ALIGNMENT = 128  # of the widest type, and so the most that an address can matter by

# The keys of each fill and copy, beside those of a Node.
TRANSFERS = {
    "fill_buffer": {"mem", "pattern", "offset", "size"},
    "copy_buffer": {"dest", "src", "byte_count", "src_offset", "dst_offset"},
    "copy_buffer_rect": {
        *("dest", "src", "src_origin", "dst_origin", "region", "src_pitches", "dst_pitches")
    },
    "fill_image": {"mem", "color", "origin", "region"},
    "copy_image": {"dest", "src", "src_origin", "dest_origin", "region"},
    "copy_buffer_to_image": {"dest", "src", "offset", "origin", "region"},
    "copy_image_to_buffer": {"dest", "src", "offset", "origin", "region"},
    "svm_memfill": {"dest", "pattern", "offset", "byte_count"},
    "svm_memcpy": {"dest", "src", "byte_count", "src_offset", "dst_offset"},
    "read_buffer": {"dest", "src", "byte_count", "src_offset"},
    "write_buffer": {"dest", "src", "byte_count", "dst_offset"},
}


@attrs.frozen
class Queue:
    """Describe a queue that the commands were recorded on."""

    in_order: bool


@attrs.frozen
class Program:
    """Describe a program. Its entry has its source, with the headers in their places."""

    options: list[str]


@attrs.frozen
class Kernel:
    """Name a kernel. `types` has the struct code of each scalar whose type was declared."""

    program: int
    name: str
    types: list[Literal["c", "b", "B", "h", "H", "i", "I", "l", "L", "f", "d"] | None] | None = None


@attrs.frozen
class Block:
    """Describe one allocation. Its entry has its bytes, unless only temporaries are in it."""

    kind: Literal["buffer", "image", "svm", "host"]
    size: int
    misalignment: int = 0  # of its address, in SVM or on the host
    has_contents: bool = True


@attrs.frozen
class Image:
    """Describe an image, by OpenCL's names without `CL_`."""

    type: Literal[
        "IMAGE1D", "IMAGE1D_BUFFER", "IMAGE1D_ARRAY", "IMAGE2D", "IMAGE2D_ARRAY", "IMAGE3D"
    ]
    channel_order: str
    channel_type: str
    extent: list[int]  # three numbers, with an array's length after its images' sizes
    buffer: int | None = None  # the memory that it was made from
    row_pitch: int = 0


@attrs.frozen
class Layout:
    """Describe the array by which some memory was named. A pool's block may be larger."""

    dtype: str
    shape: list[int]
    order: Literal["C", "F"] = "C"


@attrs.frozen
class Memory:
    """Describe an object that commands use, as a part of a block. Those in one block overlap."""

    kind: Literal["buffer", "image", "svm", "array"]
    block: int
    size: int
    offset: int = 0
    access: Literal["READ_WRITE", "READ_ONLY", "WRITE_ONLY"] = "READ_WRITE"
    is_temporary: bool = False  # so nothing reads it between executions
    image: Image | None = None
    layout: Layout | None = None


@attrs.frozen
class Series:
    """Describe the values that a Series has left, which its entry has."""

    dtype: str
    count: int


@attrs.frozen(kw_only=True)
class Manifest:
    """Describe all of a file but its commands."""

    format: str
    version: int
    device: str  # that it was saved from, for people to read
    commands: int
    mutable: bool
    simultaneous_use: bool
    queues: list[Queue]
    programs: list[Program]
    kernels: list[Kernel]
    blocks: list[Block]
    memory: list[Memory]
    names: dict[str, int]
    series: list[Series]


@attrs.frozen
class Sampler:
    """Describe a sampler."""

    normalized_coords: bool
    addressing_mode: Literal["NONE", "CLAMP_TO_EDGE", "CLAMP", "REPEAT", "MIRRORED_REPEAT"]
    filter_mode: Literal["NEAREST", "LINEAR"]


@attrs.frozen
class Operand:
    """Describe an argument, by one of these fields. `offset` and `size` go with `memory`."""

    memory: int | None = None
    offset: int = 0
    size: int | None = None
    bytes: str | None = None  # in hexadecimal
    series: int | None = None
    local: int | None = None
    sampler: Sampler | None = None
    unset: bool = False


@attrs.frozen
class Node:
    """Describe what every command's line has. Its other keys depend on `call`."""

    call: str
    queue: int = 0
    wait_for: list[int] | None = None  # sync points: the first line's is 1
    label: str | None = None
    file: str | None = None
    line: int = 0


@attrs.frozen
class Launch:
    """Describe the rest of an `nd_range_kernel`."""

    kernel: int
    global_size: list[int]
    args: list[Operand | None]
    local_size: list[int] | None = None
    global_offset: list[int] | None = None
    svm_pointers: list[int] | None = None  # the memory in its exec_info
    updatable: int | None = None  # as cl_mutable_dispatch_fields_khr
    max_groups: int | None = None


@attrs.frozen
class Barrier:
    """Describe the rest of a `barrier`."""

    waits_for_all: bool = False
    holds_later: bool = True


@attrs.frozen
class Repeat:
    """Describe the rest of a `repeat`, whose body ends at the matching `end_repeat`."""

    count: int
