#include "int8.h"

typedef uint8_t bytes __attribute__((vector_size(LANES)));

INLINE bytes low_bytes(words v) {
    bytes low;
#ifdef __AVX512F__
    __asm__("vpmovdb %1, %0" : "=v"(low) : "v"(v));  // GCC would move them one at a time.
#else
    low = __builtin_convertvector(v, bytes);
#endif
    return low;
}

// The orthonormal Hadamard transform of ROTATION values.
INLINE void rotate_values(floats *v) {
    UNROLL
    for (int distance = 1; distance < LANES; distance *= 2) {
        floats sign = where((lane_ids() & distance) != 0, splat(-1), splat(1));
        EACH(i, ROTATION / LANES) v[i] = exchange(v[i], distance) + sign * v[i];
    }
    UNROLL
    for (int distance = 1; distance < ROTATION / LANES; distance *= 2) {
        EACH(i, ROTATION / LANES) {
            if (i & distance) continue;
            floats first = v[i], second = v[i + distance];
            v[i] = first + second;
            v[i + distance] = first - second;
        }
    }
    EACH(i, ROTATION / LANES) v[i] /= sqrtf(ROTATION);
}

float quantize_row(uint8_t *to, const real *row, i64 width, int offset) {
    i64 vectors = round_up(width, ROTATION) / LANES;
    floats rotated[vectors], peak = splat(1e-30f), broken = {};
    for (i64 at = 0; at < width; at += ROTATION) {
        floats v[ROTATION / LANES];
        EACH(i, ROTATION / LANES) v[i] = load(row + at + i * LANES, width - at - i * LANES);
        rotate_values(v);
        EACH(i, ROTATION / LANES) {
            rotated[at / LANES + i] = v[i];
            peak = larger(larger(v[i], -v[i]), peak);
        }
        broken += v[0] * 0;  // Integers cannot hold NaN, so the scale carries it.
    }
    float scale = max_lanes(peak) / 127 + sum_lanes(broken), inverse = 1 / scale;
    for (i64 i = 0; i < vectors; i++) {
        // Adding this float leaves the nearest integer in the low bits.
        words rounded = (words)(rotated[i] * inverse + (0x1.8p23f + offset));
        WRITE(bytes, to + i * LANES, low_bytes(rounded), LANES);
    }
    return scale;
}

// to [rows, width rounded up to ROTATION], with each row's scale and sum.
EXPORT void quantize(const real *weight, i64 rows, i64 width, int8_t *to, float *scales,
                     int32_t *sums) {
    i64 stride = round_up(width, ROTATION);
#pragma omp parallel for if (rows * width > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++) {
        scales[r] = quantize_row((uint8_t *)to + r * stride, weight + r * width, width, 0);
        int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
        for (i64 j = 0; j < stride; j++) sum += to[r * stride + j];
        sums[r] = sum;
    }
}
