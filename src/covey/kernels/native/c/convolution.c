// A causal depthwise convolution over a tree: token t reads the rows taps[t] of x, or zeros for -1.
// The weight is [width, channels].
#include "simd.h"

enum { STRIP = 256 };  // How many channels a thread takes, where threads divide the channels.

INLINE floats weighted_sum(const real *x, const i64 *taps, const float *weight, const float *bias,
                           i64 width, i64 channels, i64 c) {
    i64 left = channels - c;
    floats sum = bias ? load_floats(bias + c, left) : splat(0);
    for (i64 j = 0; j < width; j++) {
        if (taps[j] < 0) continue;
        floats factor = load_floats(weight + j * channels + c, left);
        sum += factor * load(x + taps[j] * channels + c, left);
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

// `convolve` for one new token of each sequence, with the same sums. A sequence's earlier inputs
// move from its row slots[0] of `histories` to its row slots[1]. Here the weight is [channels,
// width], as the model has it. Returns false, having done nothing, if a slot is not in the pool.
EXPORT bool convolve_step(const real *x, const float *weight, const float *bias, bool silu,
                          i64 count, i64 width, i64 channels, const i64 *slots, real *histories,
                          i64 pool_slots, real *y) {
    for (i64 n = 0; n < 2 * count; n++)
        if (slots[n] < 0 || slots[n] >= pool_slots) return false;
#pragma omp parallel for if (count * channels > PARALLEL_WORK)
    for (i64 first = 0; first < channels; first += STRIP) {
        i64 size = min(STRIP, channels - first), past = width - 1, taps[width];
        float factors[width * size];
        real window[width * size];
        for (i64 j = 0; j < width; j++) {
            taps[j] = j;
            for (i64 c = 0; c < size; c++) factors[j * size + c] = weight[(first + c) * width + j];
        }
        for (i64 n = 0; n < count; n++) {
            const real *from = histories + slots[n] * past * channels + first;
            real *to = histories + slots[count + n] * past * channels + first;
            for (i64 j = 0; j < width; j++) {
                const real *row = j < past ? from + j * channels : x + n * channels + first;
                memcpy(window + j * size, row, size * sizeof(real));
                if (j) memcpy(to + (j - 1) * channels, row, size * sizeof(real));
            }
            const float *biases = bias ? bias + first : NULL;
            for (i64 c = 0; c < size; c += LANES) {
                floats sum = weighted_sum(window, taps, factors, biases, width, size, c);
                store(y + n * channels + first + c, silu ? sum * sigmoid(sum) : sum, size - c);
            }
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
