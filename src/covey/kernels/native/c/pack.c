// Changes of layout for the product's operands.
#include "product.h"

void pack(Packed to, Matrix from, i64 depth, i64 width) {
    for (i64 k = 0; k < depth; k += PACK) {
        const real *row = from.at + k * from.stride;
        word *target = to.at + k / PACK * to.stride;
        for (i64 j = 0; j < width; j += LANES) {
            words packed = (words)load(row + j, width - j);
            if (PACK == 2) packed >>= 16;
            if (PACK == 2 && k + 1 < depth) packed |= (words)load(row + from.stride + j, width - j);
            WRITE(words, target + j, packed, width - j);
        }
    }
}

// Transpose a square in registers. Each of its elements is `unit` lanes wide.
INLINE void transpose_square(floats *rows, int unit) {
    UNROLL
    for (int lanes = LANES / 2; lanes >= unit; lanes /= 2) {
        ints upper = (lane_ids() & lanes) != 0;
        EACH(r, LANES / unit) {
            if (r * unit & lanes) continue;
            floats first = rows[r], second = rows[r + lanes / unit];
            rows[r] = where(upper, exchange(second, lanes), first);
            rows[r + lanes / unit] = where(upper, second, exchange(first, lanes));
        }
    }
}

void transpose_words(Packed to, const void *from, i64 stride, i64 rows, i64 width) {
    i64 whole_rows = rows / LANES * LANES, whole_width = width / LANES * LANES;
    for (i64 r = 0; r < whole_rows; r += LANES) {
        for (i64 j = 0; j < whole_width; j += LANES) {
            floats square[LANES];
            EACH(i, LANES)
                square[i] = READ(floats, from + (r + i) * stride + j * sizeof(word), LANES);
            transpose_square(square, 1);
            EACH(i, LANES) WRITE(floats, to.at + (j + i) * to.stride + r, square[i], LANES);
        }
    }
    for (i64 r = 0; r < rows; r++)
        for (i64 j = r < whole_rows ? whole_width : 0; j < width; j++)
            memcpy(to.at + j * to.stride + r, from + r * stride + j * sizeof(word), sizeof(word));
}

void pack_transposed(Packed to, Matrix from, i64 depth, i64 width) {
    transpose_words(to, from.at, from.stride * sizeof(real), width, depth / PACK);
    for (i64 j = 0; depth % PACK && j < width; j++)
        to.at[depth / PACK * to.stride + j] = from.at[j * from.stride + depth - 1];
}

// Two neighbouring words are a square of 2 by 2 values. Transpose each such square.
INLINE floats transpose_pairs(floats v) {
    words own = (words)v, other = (words)exchange(v, 1);
    words lows = (own & 0xffff) | other << 16, highs = other >> 16 | (own & 0xffff0000);
    return where((lane_ids() & 1) == 0, (floats)lows, (floats)highs);
}

INLINE void repack_squares(word *to, const word *from, i64 depth, i64 width, int pack) {
    for (i64 j = 0; j < width; j += LANES) {
        for (i64 k = 0; k < depth; k += LANES) {
            floats square[LANES];
            EACH(i, LANES / pack)
                square[i] = READ(floats, from + (j / pack + i) * PANEL + k, LANES);
            transpose_square(square, pack);
            EACH(i, LANES / pack) {
                floats row = pack == 2 ? transpose_pairs(square[i]) : square[i];
                WRITE(floats, to + (k / pack + i) * PANEL + j, row, LANES);
            }
        }
    }
}

void repack_transposed(Packed to, const word *from, i64 depth, i64 width) {
    if (values_a_word(to.halved) == 2) repack_squares(to.at, from, depth, width, 2);
    else repack_squares(to.at, from, depth, width, 1);
}

void transpose(real *to, i64 stride, Matrix from, i64 rows, i64 width) {
    for (i64 r = 0; r < rows; r += LANES) {
        for (i64 j = 0; j < width; j += LANES) {
            floats square[LANES];
            EACH(i, LANES)
                square[i] = load(from.at + min(r + i, rows - 1) * from.stride + j, width - j);
            transpose_square(square, 1);
            for (i64 i = 0; i < min(LANES, width - j); i++)
                store(to + (j + i) * stride + r, square[i], rows - r);
        }
    }
}
