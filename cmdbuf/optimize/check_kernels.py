"""The check's own kernels fill a copy with made-up values, and hash what is in it."""

import struct
from enum import Enum, auto
from typing import Any

import numpy as np

from cmdbuf.ir.arguments import Argument
from cmdbuf.ir.command import Command
from cmdbuf.ir.geometry import Geometry
from cmdbuf.ir.launch import Launch
from cmdbuf.ir.slots import Pointer, Slot
from cmdbuf.ir.transfers import Copy
from cmdbuf.opencl.devices import Device
from cmdbuf.opencl.functions import Function
from cmdbuf.opencl.memory import Memory
from cmdbuf.optimize.copies import WORD, BufferRange
from cmdbuf.optimize.merged import built
from cmdbuf.optimize.routines import aligned


class MadeUpData(Enum):
    """Made-up values for one round of a check. Each kind suits every type of element."""

    # Floats from 0.5 to 2, or doubles from 2**-15 to 2. They breed no NaN to hide a fault.
    ORDINARY = auto()
    # Also negative, huge, tiny, zero, infinite and NaN.
    EXTREME = auto()


_GROUP, _WORDS_SUMMED = 64, 256  # one size of group, since PoCL compiles for each; by one work-item
_SOURCE = f"""
uint scrambled(uint x) {{ /* no two values have the same result */
    x = (x ^ x >> 16) * 0x9E3779B1u;
    x = (x ^ x >> 15) * 0x85EBCA77u;
    return x ^ x >> 13;
}}
/* A NaN has a plain payload, since OpenCL does not say which of two is handed on. */
uint made_up(uint kind, uint noise, uint has_floats, int is_high) {{
    const uint sign = noise & 0x80000000u, fraction = noise & 0x7FFFFFu;
    return kind == 0 ? 0x3F000000u | (noise & 0xFFFFFFu)
         : kind == 1 ? 0xBF000000u | (noise & 0xFFFFFFu)
         : kind == 2 ? sign | (127 + (noise >> 23 & 63)) << 23 | fraction /* floats to 2**64 */
         : kind == 3 ? sign | (128 + (noise >> 23 & 7)) << 23 | fraction /* doubles to 2**65 */
         : kind == 4 ? sign
         : kind == 5 ? (noise & 15) - (has_floats ? 0 : 8)
         : kind == 6 ? (is_high ? sign | (noise & 1 ? 0x7FF00000u : 0x7F800000u) : 0)
         : has_floats && (noise & 0x70000000u) == 0x70000000u ? sign | 0x7FF80000u
         : noise;
}}
kernel void make_up(global uint *to, ulong start, ulong stop, uint seed, uint kinds,
                    uint has_floats) {{
    const ulong at = start + get_global_id(0);
    const uint noise = scrambled((uint)at + scrambled(seed)), kind = noise % 8 & kinds;
    if (at >= stop) return;
    to[2 * at] = made_up(kind, scrambled(noise + 1), has_floats, 0);
    to[2 * at + 1] = made_up(kind, scrambled(noise + 2), has_floats, 1);
}}
/* Any NaN counts as the same. The high half of a double's is a float's NaN too. */
kernel void digest(global const uint *of, ulong start, ulong stop, uint seed, uint has_floats,
                   uint sign, global uint *total) {{
    const ulong first = start + {_WORDS_SUMMED} * (ulong)get_global_id(0);
    const uint count = first < stop ? min(stop - first, (ulong){_WORDS_SUMMED}) : 0;
    const uint salt = (uint)first + scrambled(seed), most = has_floats ? 0x7F800000u : ~0u;
    uint sum = 0;
    of += count ? 2 * first : 0;
    for (uint at = 0; at < count; at++) {{
        uint low = of[2 * at], high = of[2 * at + 1];
        const int is_nan = (high & 0x7FFFFFFFu) > most;
        low = is_nan | (low & 0x7FFFFFFFu) > most ? ~0u : low;
        high = is_nan ? ~0u : high;
        sum += scrambled(scrambled(low ^ scrambled(salt + at)) ^ high);
    }}
    if (count) atomic_add(total + 1, sign * sum);
}}
kernel void copy(global uchar *to, ulong start, ulong stop, global const uchar *from) {{
    const ulong at = start + get_global_id(0);
    if (at < stop) to[at] = from[at];
}}
"""


def prebuilt(device: Device) -> list[Function]:
    """Build the kernels that every check needs. They are found again for as long as these live."""
    return [built(_SOURCE, name, (), device) for name in ("make_up", "digest")]


def copying(to: Slot[Memory], part: BufferRange, device: Device) -> Command:
    """Return a command that copies a part of a buffer, or of SVM, to the same place in another."""
    given, start, stop = part[:3]
    if type(given.value) is Memory:
        return Copy(to, given, stop - start, start, start)
    return _launch("copy", device, to, range(start, stop), 1, Pointer(given))


def making_up(
    to: Slot[Memory], part: BufferRange, data: MadeUpData, seed: int, device: Device
) -> Command:
    """Return a command that fills a copy's part with made-up values."""
    numbers = _uints(seed, 7 if data is MadeUpData.EXTREME else 0, part.has_floats)
    return _launch("make_up", device, to, _words(part), 1, *numbers)


def made_up_scalar(like: Slot[bytes], seed: int) -> Slot[bytes]:
    """Return a slot with an ordinary made-up value. An extreme one would spoil every element."""
    halves = 0.5 + 1.5 * np.random.default_rng(seed).random(len(like.value) // 4, np.float32)
    return Slot(halves.astype(np.float32).tobytes())


def digesting(
    copy: Slot[Memory], part: BufferRange, seed: int, sign: int, total: Slot[Memory], device: Device
) -> Command:
    """Return a command that adds a hash of a copy's part to `total[1]`, or subtracts it."""
    numbers = _uints(seed, part.has_floats, sign % 2**32)
    return _launch("digest", device, copy, _words(part), _WORDS_SUMMED, *numbers, Pointer(total))


def _words(part: BufferRange) -> range:
    return range(part.start // WORD, aligned(part.stop, WORD) // WORD)


def _uints(*numbers: int) -> list[bytes]:
    return [struct.pack("I", each) for each in numbers]


def _launch(
    name: str, device: Device, buffer: Slot[Any], span: range, for_each: int, *rest: Argument
) -> Launch:
    function = built(_SOURCE, name, (), device)
    group = min(_GROUP, function.limits(device).group_items)
    geometry = Geometry((aligned(-(-len(span) // for_each), group),), (group,))
    ends = struct.pack("Q", span.start), struct.pack("Q", span.stop)
    return Launch(function, geometry, (Pointer(buffer), *ends, *rest))
