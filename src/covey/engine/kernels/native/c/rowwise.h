// The element-wise work between products, on the way forward.
#pragma once

#include "simd.h"

// Keeps each row's 1 / RMS in `scales`. `total` may be `stream`, and `normed` may be `update`.
EXPORT void add_norm(const float *stream, const real *update, const float *weight, double eps,
                     i64 rows, i64 width, float *total, real *normed, float *scales);

EXPORT void swiglu(const real *gate_up, i64 rows, i64 width, real *y);

// Turn the first `turning` of each row's heads. A direction of -1 gives the gradient.
EXPORT void rotate(const real *x, const float *cos, const float *sin, i64 direction, i64 rows,
                   i64 heads, i64 turning, i64 head_dim, real *y);
