// The element-wise work between products, on the way forward.
#pragma once

#include "simd.h"

// Returns the row's 1 / RMS. `total` may be `residual`, and `normed` may be `update`.
float add_norm_row(const float *residual, const real *update, const float *weight, double eps,
                   i64 width, float *total, real *normed);

// Add and normalise each row, with each 1 / RMS in `scales`.
EXPORT void add_norm(const float *residual, const real *update, const float *weight, double eps,
                     i64 rows, i64 width, float *total, real *normed, float *scales);

EXPORT void swiglu(const real *gate_up, i64 rows, i64 width, real *y);

// RoPE on the first `rope_heads` of each row's heads. A direction of -1 gives the gradient.
EXPORT void apply_rope(const real *x, const float *cos, const float *sin, i64 direction, i64 rows,
                       i64 heads, i64 rope_heads, i64 head_dim, real *y);
