"""libclang is tested on a kernel whose meaning is known, before it is trusted.

Several packages install a `clang` over one another. Some of the mixtures load, and then misread
code with no error: to one of them, `=` is no write.
"""

from cmdbuf.kernels import Unproved
from cmdbuf.kernels.macros import expand
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.kernels.source import Kernel
from cmdbuf.kernels.tree import AstKind

_SOURCE = """
#define NEXT(i) ((i) + 1)
enum { TWO = 2 };
typedef struct { float x; short y; } pair;
void add(global short *to, int amount) { *to += amount; }
kernel void known(global float *a, constant uchar *b, global pair *c, local float4 *d) {
    int i = get_global_id(0);
    a[NEXT(i)] = b[i * TWO - 3] < 5 && !d->x ? 0.5f : d[0][1];
    add(&c[i << 1].y, sizeof(pair));
    for (int k = 0; k <= 3; k++) switch (k) { case 1: continue; }
    while (~i) break;
}
"""
_OPERATORS = "+= * = + + && < + - * ! + & + << <= += ~"
# By work-item 10: the parameter, the offset, the size, and whether it writes.
_TOUCHES = {(0, 44, 4, True), (1, 17, 1, False), (2, 164, 2, False), (2, 164, 2, True)}


def check() -> None:
    """Raise an exception unless the known kernel is read rightly."""
    kernel = Kernel("known", expand(_SOURCE, BuildOptions(), None), BuildOptions())
    item = {"item 0": (10, 10), "offset 0": (0, 0)}
    touches = {
        (each.parameter, each.offset and each.offset.given(item).get(()), each.size, each.writes)
        for each in kernel.effects.touches
    }
    operators = [node.name for node in kernel.nodes() if node.name and not node.name.isidentifier()]
    if (touches, operators, kernel.kinds) != (_TOUCHES, _OPERATORS.split(), set(AstKind)):
        raise Unproved("it misreads a known kernel")
