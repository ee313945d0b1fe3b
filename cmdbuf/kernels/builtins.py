"""This module lists what is known of OpenCL C's built-in functions."""

import re

from cmdbuf.kernels.polynomials import Polynomial

BARRIERS = {"barrier", "work_group_barrier"}
GROUP_FUNCTIONS = {"get_local_id", "get_local_size", "get_group_id", "get_num_groups"}
WORK_ITEM_FUNCTIONS = GROUP_FUNCTIONS | {
    *("get_global_id", "get_global_size", "get_global_offset", "get_work_dim")
}
# Their results are fixed by the standard, to the bit.
EXACT = re.compile(
    r"convert_(u?(char|short|int|long)|half|float|double)\d*(_sat)?(_rt.)?|shuffle2?"
    r"|v(load|store)a?(_half)?\d*(_rt.)?|f?(abs|min|max)|abs_diff|clamp|(read_|write_)?mem_fence"
    r"|is((not)?equal|(greater|less)(equal)?|lessgreater|finite|inf|nan|normal|(un)?ordered)"
    r"|fma|copysign|floor|ceil|trunc|rint|round|sign(bit)?|(bit)?select|any|all"
    r"|(add|sub|mad)_sat|r?hadd|clz|ctz|popcount|rotate|upsample|(mul|mad)(24|_hi)"
    r"|get_image_\w+|read_imageu?i"
)
# Each driver rounds these in its own way. Intel's `step` treats a NaN in two ways.
LIBRARY = re.compile(
    r"(native_|half_|fast_)?(a?(sin|cos|tan)(h|pi)?|atan2(pi)?|sincos|exp(2|10|m1)?|r?sqrt|cbrt"
    r"|log(2|10|1p|b)?|pow[nr]?|rootn|hypot|erfc?|[lt]gamma|fmod|remainder|fdim|fract|frexp|ldexp"
    r"|modf|ilogb|nextafter|m(ax|in)mag|mad|mix|(smooth)?step|degrees|radians|dot|cross|length"
    r"|distance|normalize)|(native|half)_(recip|divide)|read_image[fh]"
)
# In whatever order these are done, memory ends up the same.
COMMUTING = re.compile(r"atom(ic)?_(add|sub|inc|dec|min|max|and|or|xor)")


def is_known(name: str) -> bool:
    """Say whether a function is known to affect only its result and what its arguments point to."""
    is_named = name in WORK_ITEM_FUNCTIONS or name in BARRIERS
    return is_named or bool(
        EXACT.fullmatch(name) or LIBRARY.fullmatch(name) or COMMUTING.fullmatch(name)
    )


def work_item_value(name: str, axis: int) -> Polynomial | None:
    """Return a work-item function's result, in the symbols to which footprints.py gives values."""
    item, offset, size, group, group_size, groups = (
        Polynomial.of(f"{symbol} {axis}")
        for symbol in ("item", "offset", "size", "group", "group size", "groups")
    )
    return {
        "get_global_id": item + offset,
        "get_global_size": size,
        "get_global_offset": offset,
        "get_local_id": item - group * group_size,
        "get_local_size": group_size,
        "get_group_id": group,
        "get_num_groups": groups,
    }.get(name)
