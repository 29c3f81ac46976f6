// The element-wise work between products. Each reads its inputs once and computes in float32.
#include "rowwise.h"

// The backward pass divides by the norm's weight, so a zero becomes merely negligible.
INLINE floats load_gain(const float *weight, i64 left) {
    floats gain = load_floats(weight, left);
    return where(gain == 0, splat(0x1p-60f), gain);
}

float add_norm_row(const float *residual, const real *update, const float *weight, double eps,
                   i64 width, float *total, real *normed) {
    floats squares = {};
    for (i64 j = 0; j < width; j += LANES) {
        floats x = load(update + j, width - j);
        if (residual) {
            x += load_floats(residual + j, width - j);
            store_floats(total + j, x, width - j);
        }
        squares += x * x;
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / width + eps);
    for (i64 j = 0; j < width; j += LANES) {
        floats x = residual ? load_floats(total + j, width - j) : load(update + j, width - j);
        store(normed + j, x * scale * load_gain(weight + j, width - j), width - j);
    }
    return scale;
}

EXPORT void add_norm(const float *residual, const real *update, const float *weight, double eps,
                     i64 rows, i64 width, float *total, real *normed, float *scales) {
#pragma omp parallel for if (rows * width > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++) {
        i64 at = r * width;
        scales[r] =
            add_norm_row(residual + at, update + at, weight, eps, width, total + at, normed + at);
    }
}

// `add_norm` with no residual.
EXPORT void rms_norm(const real *x, const float *weight, double eps, i64 rows, i64 width,
                     real *normed, float *scales) {
#pragma omp parallel for if (rows * width > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++)
        scales[r] = add_norm_row(NULL, x + r * width, weight, eps, width, NULL, normed + r * width);
}

// Works from the norm's output, which the next product keeps anyway, so no residual is kept.
// The residual and the update have one gradient, in two dtypes.
// After `rms_norm`, `total_grad` and `residual_grad` are null.
EXPORT void add_norm_backward(const real *normed, const float *scales, const float *weight,
                              const float *total_grad, const real *normed_grad, i64 rows, i64 width,
                              float *residual_grad, real *update_grad) {
#pragma omp parallel for if (rows * width > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++) {
        floats overlap = {};
        for (i64 j = 0; j < width; j += LANES) {
            i64 at = r * width + j, left = width - j;
            overlap += load(normed + at, left) * load(normed_grad + at, left);
        }
        float along = sum_lanes(overlap) / width;
        for (i64 j = 0; j < width; j += LANES) {
            i64 at = r * width + j, left = width - j;
            floats gain = load_gain(weight + j, left), unit = load(normed + at, left) / gain;
            floats grad = (load(normed_grad + at, left) * gain - unit * along) * scales[r];
            if (total_grad) {
                grad += load_floats(total_grad + at, left);
                store_floats(residual_grad + at, grad, left);
            }
            store(update_grad + at, grad, left);
        }
    }
}

EXPORT void swiglu(const real *gate_up, i64 rows, i64 width, real *y) {
#pragma omp parallel for if (rows * width > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++) {
        for (i64 j = 0; j < width; j += LANES) {
            i64 at = 2 * r * width + j, left = width - j;
            floats gate = load(gate_up + at, left), up = load(gate_up + at + width, left);
            store(y + r * width + j, gate * sigmoid(gate) * up, left);
        }
    }
}

EXPORT void swiglu_backward(const real *gate_up, const real *y_grad, i64 rows, i64 width,
                            real *gate_up_grad) {
#pragma omp parallel for if (rows * width > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++) {
        for (i64 j = 0; j < width; j += LANES) {
            i64 at = 2 * r * width + j, left = width - j;
            floats gate = load(gate_up + at, left), up = load(gate_up + at + width, left);
            floats open = sigmoid(gate), grad = load(y_grad + r * width + j, left) * open;
            store(gate_up_grad + at, grad * up * (1 + gate * (1 - open)), left);
            store(gate_up_grad + at + width, grad * gate, left);
        }
    }
}

EXPORT void apply_rope(const real *x, const float *cos, const float *sin, i64 direction, i64 rows,
                       i64 heads, i64 rope_heads, i64 head_dim, real *y) {
    i64 half = head_dim / 2;
#pragma omp parallel for if (rows * heads * head_dim > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++) {
        for (i64 j = 0; j < half; j += LANES) {
            i64 left = half - j;
            floats c = load_floats(cos + r * half + j, left);
            floats s = load_floats(sin + r * half + j, left) * (float)direction;
            for (i64 head = 0; head < rope_heads; head++) {
                i64 at = (r * heads + head) * head_dim + j;
                floats first = load(x + at, left), second = load(x + at + half, left);
                store(y + at, first * c - second * s, left);
                store(y + at + half, second * c + first * s, left);
            }
        }
        i64 rest = (r * heads + rope_heads) * head_dim;
        memcpy(y + rest, x + rest, (heads - rope_heads) * head_dim * sizeof(real));
    }
}
