// The matrix product that every kernel is built on.
//
// Its right operand is *packed*: a matrix of 32-bit words, each with PACK values that are
// consecutive in depth, the dimension that is summed over. That is what the CPU's dot-product
// instructions read. Its rows must have room for whole vectors, whatever the spare lanes hold.
#pragma once

#include "simd.h"

typedef uint32_t __attribute__((may_alias)) word;

enum {
    PACK = sizeof(word) / sizeof(real),
    PANEL = 64,  // Wide matrices are stored as panels of this many columns, one after another.
    LINE = 64,   // Bytes in a line of the CPU's cache.
};

// Each matrix is its first element and the distance between its rows.
typedef struct {
    float *at;
    i64 stride;
} Sums;
typedef struct {
    const real *at;
    i64 stride;
} Matrix;
typedef struct {
    word *at;
    i64 stride;
    bool halved;  // It holds bfloat16 though `real` is float32. A product widens it in registers.
} Packed;

INLINE int values_a_word(bool halved) { return halved ? 2 : PACK; }

// Start to load words that are needed shortly.
INLINE void fetch(const word *at, i64 count) {
    for (i64 i = 0; i < count; i += LINE / sizeof(word)) __builtin_prefetch(at + i, 0, 2);
}

// Memory that the caller needs next, in a pattern that the CPU would not foresee: `runs` runs of
// `bytes`, `stride` bytes apart. A product fetches it a little at a time, while it computes.
typedef struct Soon {
    const void *at;
    i64 runs, bytes, stride;
    const struct Soon *also;
} Soon;

// c [rows, width] = a [rows, depth] b [depth, width], plus c if `add`. Writes whole vectors.
// A row's result does not depend on the other rows. `soon` may be null.
void multiply(Sums c, Matrix a, Packed b, i64 rows, i64 width, i64 depth, bool add,
              const Soon *soon);

// The product for a panel of bytes, four to a word: a is unsigned, b signed, and c really int32.
void multiply_int8(Sums c, const uint8_t *a, Packed b, i64 rows, i64 depth, const Soon *soon);

// Pack a matrix [depth, width].
void pack(Packed to, Matrix from, i64 depth, i64 width);

// Pack the transpose of a matrix [width, depth].
void pack_transposed(Packed to, Matrix from, i64 depth, i64 width);

// Pack [depth, width] from its packed transpose. Both are PANEL wide, and padded to whole vectors.
void repack_transposed(Packed to, const word *from, i64 depth, i64 width);

// to [width, rows] becomes the transpose of any 32-bit [rows, width], `stride` bytes to a row.
void transpose_words(Packed to, const void *from, i64 stride, i64 rows, i64 width);

// to [width, rows], with the given stride, becomes the transpose of from [rows, width].
void transpose(real *to, i64 stride, Matrix from, i64 rows, i64 width);
