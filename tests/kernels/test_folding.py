"""Which products a compiler may round in only one form of a kernel. No driver is needed."""

import pytest

from cmdbuf.kernels import Unproved, compiler
from cmdbuf.kernels.options import BuildOptions
from cmdbuf.kernels.source import Kernel
from cmdbuf.optimize.contraction import FmaContraction
from cmdbuf.optimize.folding import ConstantFolding

PROGRAM = """
constant int SIGNS[2] = {1, -1}, THIRDS[2] = {1, 3}, ROWS[2][2] = {{0, 1}, {-1, 0}};
constant uint WRAPPED[2] = {1, -1};
constant float HALVES[2] = {.5f, 2}, WEIGHTS[2] = {.3f, .7f};
float times(float x, float y) { return x * y; }
void put(float *p) { *p = .3f; }
kernel void k(global float *a, global float *b, int n, read_only image2d_t image) {
    int i = get_global_id(0);
    float known = WEIGHTS[i & 1], x = 0;
    BODY
}"""
HARMLESS = [
    "a[i] += SIGNS[i & 1] * known;",
    "a[i] += -ROWS[i & 1][i & 1] * known;",
    "a[i] += (i > 3) * known + (i & 1 ? 1 : -1) * known;",
    "int own[] = {0, -1}; a[i] += own[i & 1] * known;",
    "a[i] += times(SIGNS[i & 1], known);",
    "a[i] += HALVES[i & 1] * i;",
    "a[i] = known * known / 3;",
    "x = known * known; x = b[i]; a[i] += x;",
    "for (int k = 0; k < 9; k++) x += b[k]; a[i] += (x + 1) * known;",
    "a[i] += known * read_imageui(image, (int2)(i, 0)).x;",
]
HARMFUL = [
    "a[i] += THIRDS[i & 1] * known;",
    "a[i] += WRAPPED[i & 1] * known;",
    "a[i] += (uint)SIGNS[i & 1] * known;",
    "uint own[] = {0, -1}; a[i] += own[i & 1] * known;",
    "a[i] += as_float(SIGNS[i & 1]) * known;",
    "a[i] += ((constant float *)SIGNS)[i & 1] * known;",
    "a[i] += HALVES[i & 1] * known;",  # which may underflow
    "float own[] = {0, -1}; own[n] = .3f; a[i] += own[i & 1] * known;",
    "float own[] = {0, -1}; put(own); a[i] += own[i & 1] * known;",
    "float one = 1; put(&one); a[i] += one * known;",
    "a[i] += times(SIGNS[i & 1], known) + times(known, known);",
    # The product reaches a sum by another way.
    "x = known * known; a[i] -= -x;",
    "a[i] += known * known * SIGNS[i & 1];",
    "a[i] += known * known / SIGNS[i & 1];",
    "a[i] += fabs(known * known);",
    "a[i] = fma(known * known, 1, b[i]);",
    "a[i] = known * known; a[i] += b[i];",
    "for (int k = 0; k < 9; k++) { a[k] += x; x = known * known; }",
    # A constant may still be in the variable.
    "float y = .3f; if (i) y = b[i]; a[i] += y * .13f;",
    "for (int k = 0; k < n; k++) x += b[k]; a[i] += (x + 1) * known;",
    "for (int k = 0; k < 9; k++) { if (k == i) break; x += b[k]; } a[i] += (x + 1) * known;",
    "for (int k = 0; k < 9; k++) { a[k] += (x + 1) * known; x = b[k]; }",
    "switch (i) { case 0: x = b[i]; case 1: a[i] += (x + 1) * known; }",
    "x = b[i]; put(&x); a[i] += x * known;",
    "float2 v = b[i]; v.x = .3f; a[i] += v.x * known;",
]


def kernel_of(body):
    return compiler.isolated(lambda: Kernel("k", PROGRAM.replace("BODY", body), BuildOptions()))


def folding_of(body):
    return ConstantFolding(kernel_of(body), hides_ids=False)


def test_harmless_products():
    for body in HARMLESS:
        folding_of(body).check()


def test_products_that_a_sum_may_fuse_in_one_form():
    for body in HARMFUL:
        with pytest.raises(Unproved, match="ahead of time"):
            folding_of(body).check()
            pytest.fail(body)


@pytest.mark.parametrize(
    ("quotient", "may_fold"),
    [("b[i] / get_global_size(0)", True), ("i / b[i] / 3", False), ("1. / 0", False)],
)
def test_a_quotient_that_may_be_folded_is_noted(quotient, may_fold):
    (folding := folding_of(f"a[i] = {quotient};")).check()
    assert folding.may_fold_quotient == may_fold


@pytest.mark.parametrize(("term", "is_ambiguous"), [("b[k]", False), ("n", True), ("!0", True)])
def test_a_sum_from_zero_is_uniform_only_if_its_terms_are(term, is_ambiguous):
    body = f"for (int k = 0; k < n; k++) x += {term}; float p = x * n; a[i] = b[i] * b[0] + p;"
    assert bool(FmaContraction(kernel_of(body)).ambiguous) == is_ambiguous
