// A causal depthwise convolution over a tree: token t reads the rows taps[t] of x, or zeros for -1.
// The weight is [width, channels].
#include "simd.h"

enum { STRIP = 256 };  // Channels that one thread takes in the backward pass.

INLINE floats weighted_sum(const real *x, const i64 *taps, const float *weight, const float *bias,
                           i64 width, i64 channels, i64 c) {
    i64 left = channels - c;
    floats sum = bias ? load_floats(bias + c, left) : splat(0);
    for (i64 j = 0; j < width; j++) {
        if (taps[j] < 0) continue;
        sum += load(x + taps[j] * channels + c, left) * load_floats(weight + j * channels + c, left);
    }
    return sum;
}

INLINE void add_to(float *to, floats v, i64 left) {
    store_floats(to, load_floats(to, left) + v, left);
}

// Returns false, having done nothing, if a tap is past x's `rows`.
EXPORT bool convolve(const real *x, const i64 *taps, const float *weight, const float *bias,
                     bool silu, i64 tokens, i64 width, i64 channels, i64 rows, real *y) {
    for (i64 i = 0; i < tokens * width; i++)
        if (taps[i] >= rows) return false;
#pragma omp parallel for if (tokens * channels > PARALLEL_WORK)
    for (i64 t = 0; t < tokens; t++) {
        for (i64 c = 0; c < channels; c += LANES) {
            floats sum = weighted_sum(x, taps + t * width, weight, bias, width, channels, c);
            store(y + t * channels + c, silu ? sum * sigmoid(sum) : sum, channels - c);
        }
    }
    return true;
}

// Adds to the gradients. Threads divide the channels, so each sum has one order.
EXPORT void convolve_backward(const real *x, const i64 *taps, const float *weight,
                              const float *bias, bool silu, i64 tokens, i64 width, i64 channels,
                              const real *y_grad, float *x_grad, float *weight_grad,
                              float *bias_grad) {
#pragma omp parallel for if (tokens * channels > PARALLEL_WORK)
    for (i64 first = 0; first < channels; first += STRIP) {
        for (i64 t = 0; t < tokens; t++) {
            const i64 *rows = taps + t * width;
            for (i64 c = first; c < min(first + STRIP, channels); c += LANES) {
                i64 left = channels - c;
                floats grad = load(y_grad + t * channels + c, left);
                if (silu) {
                    floats sum = weighted_sum(x, rows, weight, bias, width, channels, c);
                    floats open = sigmoid(sum);
                    grad *= open * (1 + sum * (1 - open));
                }
                add_to(bias_grad + c, grad, left);
                for (i64 j = 0; j < width; j++) {
                    if (rows[j] < 0) continue;
                    i64 at = rows[j] * channels + c, tap = j * channels + c;
                    add_to(x_grad + at, grad * load_floats(weight + tap, left), left);
                    add_to(weight_grad + tap, grad * load(x + at, left), left);
                }
            }
        }
    }
}
