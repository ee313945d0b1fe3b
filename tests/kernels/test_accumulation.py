"""Which loops carry a float, whose sum a compiler could reorder. No driver is needed."""

from cmdbuf.kernels import compiler
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.kernels.source import Kernel
from cmdbuf.optimize.traits import accumulates

PROGRAM = """
float twice(float x) { x += x; return x; }
void add(float *to, float x) { *to = *to + x; }
kernel void k(global float *a, global float *b, int n) {
    float s = 0, t = 0, sums[2] = {0, 0};
    for (int k = 0; k < n; k++) { BODY }
    a[0] = s + sums[0];
}"""
CARRIES = {
    "t = b[k]; t += 1; a[k] = twice(t);": False,
    "a[2 * k + get_global_id(0)] += b[k];": False,
    "s = 0; for (int j = 0; j < 3; j++) s += b[k + j]; a[k] = s;": False,
    "s += b[k];": True,
    "t = s + b[k]; s = t;": True,
    "if (b[k] > 0) s = 0; s += b[k];": True,
    "s = 0; for (int j = 0; j < n; j++) s += b[k + j]; a[k] = s;": True,
    "for (int j = 0; j < 2; j++) sums[j] = sums[j] + b[k];": True,
    "for (int j = 0; j < 2; j++) a[j] += b[k];": True,
    "a[k / 64] += b[k];": True,
    "add(&s, b[k]);": True,
}


def test_only_a_float_that_goes_from_pass_to_pass_counts():
    for body, carries in CARRIES.items():
        text = PROGRAM.replace("BODY", body)
        kernel = compiler.isolated(lambda text=text: Kernel("k", text, BuildOptions()))
        assert accumulates(kernel) == carries, body
