/* The replay loop's arithmetic on the scalars that it reads. The instructions come from rows.py. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef size_t word;

/* Operation in ir/scalars.py, and then the two by which an Evaluate reaches its slots. */
enum operation { CONSTANT, MOVE, MOVE_IF, ADD, SUBTRACT, MULTIPLY, DIVIDE, ROOT, NEGATE, ABSOLUTE,
                 TO_FLOAT32, TRUNCATE, LESS, AT_MOST, EQUAL, REQUIRE, LOAD, STORE };
struct instruction { word operation, result, left, right; };
struct evaluate { word kind, exit, count; struct instruction instructions[]; };

/* `type` is numpy's letter for the kind of number. */
static double number_in(uint64_t bits, word type, word size) {
    union { uint64_t bits; double wide; float narrow; } number = {bits};
    int unused = 64 - 8 * (int)size;
    if (type == 'i') return (double)((int64_t)(bits << unused) >> unused);
    if (type != 'f') return (double)bits;
    if (size == 8) return number.wide;
    return bits & 0x7F800000 || !(bits & 0x7FFFFF) ? number.narrow : NAN;
}

/* A STORE's `right` has the size in bytes, plus 16 for a float. */
static void store(void *slot, double value, word type) {
    float narrow = (float)value;
    int64_t whole = type < 16 ? (int64_t)value : 0;
    memcpy(slot, type < 16 ? (void *)&whole : type == 20 ? (void *)&narrow : &value, type % 16);
}

/* Returns whether the loop goes on. */
static int evaluate(const struct evaluate *e, double *r) {
    for (const struct instruction *i = e->instructions; i < e->instructions + e->count; i++) {
        switch (i->operation) {
        case CONSTANT: memcpy(&r[i->result], &i->left, sizeof(double)); break;
        case LOAD: memcpy(&r[i->result], (const void *)i->left, sizeof(double)); break;
        case STORE: store((void *)i->result, r[i->left], i->right); break;
        case MOVE: r[i->result] = r[i->left]; break;
        case MOVE_IF: if (r[i->right] != 0) r[i->result] = r[i->left]; break;
        case ADD: r[i->result] = r[i->left] + r[i->right]; break;
        case SUBTRACT: r[i->result] = r[i->left] - r[i->right]; break;
        case MULTIPLY: r[i->result] = r[i->left] * r[i->right]; break;
        case DIVIDE: r[i->result] = r[i->left] / r[i->right]; break;
        case ROOT: r[i->result] = sqrt(r[i->left]); break;
        case NEGATE: r[i->result] = -r[i->left]; break;
        case ABSOLUTE: r[i->result] = fabs(r[i->left]); break;
        case TO_FLOAT32: r[i->result] = (float)r[i->left]; break;
        case TRUNCATE: r[i->result] = trunc(r[i->left]) + 0.0; break;
        case LESS: r[i->result] = r[i->left] < r[i->right]; break;
        case AT_MOST: r[i->result] = r[i->left] <= r[i->right]; break;
        case EQUAL: r[i->result] = r[i->left] == r[i->right]; break;
        case REQUIRE: if (r[i->left] == 0) return 0;
        }
    }
    return 1;
}
