// Vectors for any CPU. The library is built once for each compute dtype, which is `real`.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __ELF__
#define EXPORT __attribute__((visibility("protected")))  // No other library can override these.
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline))

// An array of vectors stays in registers only if every loop over it is unrolled.
#define UNROLL _Pragma("GCC unroll 16")
#define EACH(i, count) \
    UNROLL             \
    for (int i = 0; i < (count); i++)

#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

#ifdef BFLOAT16
typedef uint16_t real;
#else
typedef float real;
#endif

// Fewer elements than this are not worth waking another thread for.
enum { PARALLEL_WORK = 16384 };

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

INLINE floats splat(float x) { return x - (floats){}; }

INLINE ints lane_ids(void) {
    static const int32_t ids[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    ints v;
    memcpy(&v, ids, sizeof v);
    return v;
}

INLINE floats where(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

// Where either is NaN, gives b.
INLINE floats larger(floats a, floats b) {
#ifdef __AVX__
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return where(a > b, a, b);
#endif
}

// Lane i takes the value of lane i ^ distance.
INLINE floats exchange(floats v, int distance) {
    floats swapped;
#ifdef __clang__
    for (int i = 0; i < LANES; i++) swapped[i] = v[i ^ distance];
#else
    swapped = __builtin_shuffle(v, lane_ids() ^ distance);
#endif
    return swapped;
}

INLINE float sum_lanes(floats v) {
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2) v += exchange(v, distance);
    return v[0];
}

INLINE float max_lanes(floats v) {
    UNROLL
    for (int distance = LANES / 2; distance; distance /= 2) v = larger(v, exchange(v, distance));
    return v[0];
}

// e^x to float precision. It is exactly 0 below -87, saturates above 88, and keeps NaN.
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
    floats capped = where(x > 88.0f, splat(88.0f), x);
    floats shifted = capped * 1.44269504f + rounder, n = shifted - rounder;
    floats r = capped - n * 0.693359375f + n * 2.12194440e-4f;
    floats series = r * (1.0f / 720) + 1.0f / 120;
    series = ((((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
    return where(x < -87.0f, splat(0), series * (floats)((words)shifted << 23));
}

INLINE floats sigmoid(floats x) { return 1 / (1 + exponential(-x)); }

// Loads and stores take the number of elements left, and touch no memory past those.
#define READ(type, from, left)                                \
    ({                                                        \
        type whole_;                                          \
        if (__builtin_expect((left) >= LANES, 1)) {           \
            memcpy(&whole_, from, sizeof whole_);             \
        } else {                                              \
            type part_ = {};                                  \
            copy_few(&part_, from, (left) * sizeof part_[0]); \
            whole_ = part_;                                   \
        }                                                     \
        whole_;                                               \
    })

#define WRITE(type, to, value, left)                        \
    ({                                                      \
        type whole_ = (value);                              \
        if (__builtin_expect((left) >= LANES, 1)) {         \
            memcpy(to, &whole_, sizeof whole_);             \
        } else {                                            \
            type part_ = whole_;                            \
            copy_few(to, &part_, (left) * sizeof part_[0]); \
        }                                                   \
    })

// Not memcpy: a call anywhere in a loop would cost that loop its vector registers.
INLINE void copy_few(void *to, const void *from, i64 bytes) {
    for (i64 i = 0; i < bytes; i++) ((volatile char *)to)[i] = ((const char *)from)[i];
}

INLINE floats load_floats(const float *from, i64 left) { return READ(floats, from, left); }
INLINE void store_floats(float *to, floats v, i64 left) { WRITE(floats, to, v, left); }

#ifdef BFLOAT16

INLINE words widen(halves v) {
    words wide;
#ifdef __AVX2__
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(v));  // GCC would take four instructions.
#else
    wide = __builtin_convertvector(v, words);
#endif
    return wide;
}

INLINE halves narrow(floats v) {
    halves rounded;
#ifdef __AVX512BF16__
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(v));
#else
    words nearest_even = (words)v + 0x7fff + ((words)v >> 16 & 1);
    rounded = __builtin_convertvector((nearest_even | (words)(v != v)) >> 16, halves);
#endif
    return rounded;
}

INLINE floats load(const real *from, i64 left) {
    return (floats)(widen(READ(halves, from, left)) << 16);
}
INLINE void store(real *to, floats v, i64 left) { WRITE(halves, to, narrow(v), left); }

#else

INLINE floats load(const real *from, i64 left) { return load_floats(from, left); }
INLINE void store(real *to, floats v, i64 left) { store_floats(to, v, left); }

#endif

INLINE float load_one(const real *from) { return load(from, 1)[0]; }

// to = scale * from, in the compute dtype.
INLINE void store_scaled(real *to, const float *from, float scale, i64 count) {
    for (i64 i = 0; i < count; i += LANES)
        store(to + i, load_floats(from + i, count - i) * scale, count - i);
}
