// The gradients of a linear layer's LoRA adapters, in float32.
#include "linear.h"

// A task sums a piece of a gradient that is RANKS by COLUMNS, over TOKENS at a time.
enum { RANKS = 32, COLUMNS = 3 * PANEL, TOKENS = 32 * PACK };

// sums [ranks, COLUMNS] = the transpose of narrow [tokens, ranks], times wide [tokens, columns].
static void sum_piece(float *sums, Matrix narrow, i64 ranks, Matrix wide, i64 columns, i64 tokens) {
    _Alignas(64) real left[RANKS][TOKENS];
    _Alignas(64) word right[TOKENS / PACK][COLUMNS];
    Packed packed = {*right, COLUMNS};
    memset(sums, 0, ranks * COLUMNS * sizeof(float));
    for (; tokens > 0; tokens -= TOKENS) {
        i64 depth = min(TOKENS, tokens);
        transpose(*left, TOKENS, narrow, depth, ranks);
        pack(packed, wide, depth, columns);
        narrow.at += TOKENS * narrow.stride;
        wide.at += TOKENS * wide.stride;
        Soon next = {wide.at, TOKENS, columns * sizeof(real), wide.stride * sizeof(real), NULL};
        multiply((Sums){sums, COLUMNS}, (Matrix){*left, TOKENS}, packed, ranks, columns, depth,
                 true, &next);
    }
}

// As above, for a whole gradient [rank, width], or [width, rank] if `transposed`.
static void sum_gradient(float *gradient, bool transposed, Matrix narrow, i64 rank, Matrix wide,
                         i64 width, i64 tokens) {
#pragma omp for collapse(2) schedule(dynamic) nowait
    for (i64 first = 0; first < rank; first += RANKS) {
        for (i64 column = 0; column < width; column += COLUMNS) {
            _Alignas(64) float sums[RANKS][COLUMNS];
            i64 ranks = min(RANKS, rank - first), columns = min(COLUMNS, width - column);
            sum_piece(*sums, (Matrix){narrow.at + first, narrow.stride}, ranks,
                      (Matrix){wide.at + column, wide.stride}, columns, tokens);
            if (transposed) {
                Packed to = {(word *)gradient + column * rank + first, rank};
                transpose_words(to, sums, sizeof sums[0], ranks, columns);
            } else {
                for (i64 r = 0; r < ranks; r++)
                    memcpy(gradient + (first + r) * width + column, sums[r],
                           columns * sizeof(float));
            }
        }
    }
}

// Each adapter's gradients, down [rank, inputs] then up [outputs, rank], one after another.
// `hidden` and `hidden_grad` are the hidden values of the forward and the backward pass.
EXPORT void adapter_gradients(const Layer *layer, i64 rows, const real *x, const real *hidden,
                              const real *y_grad, const real *hidden_grad, float *gradients) {
    i64 inputs = layer->inputs, stride = layer->total_rank;
#pragma omp parallel firstprivate(hidden, hidden_grad, gradients) if (rows * inputs > PARALLEL_WORK)
    for (i64 i = 0; i < layer->adapter_count; i++) {
        const Panels *up = &layer->adapters[i].up;
        i64 rank = up->depth;
        sum_gradient(gradients, false, (Matrix){hidden_grad, stride}, rank, (Matrix){x, inputs},
                     inputs, rows);
        gradients += rank * inputs;
        sum_gradient(gradients, true, (Matrix){hidden, stride}, rank,
                     (Matrix){y_grad + up->first, layer->outputs}, up->width, rows);
        gradients += rank * up->width;
        hidden += rank;
        hidden_grad += rank;
    }
}

// The same for a stack of experts with one adapter each, on the runs that `grouped_linear` took.
// The gradients are down [experts, rank, inputs] and up [experts, outputs, rank].
EXPORT void grouped_gradients(i64 experts, i64 rank, i64 inputs, i64 outputs, const int32_t *ends,
                              const real *x, const real *hidden, const real *y_grad,
                              const real *hidden_grad, float *down, float *up) {
#pragma omp parallel if (ends[experts - 1] * inputs > PARALLEL_WORK)
    for (i64 expert = 0; expert < experts; expert++) {
        i64 start = expert ? ends[expert - 1] : 0, rows = ends[expert] - start;
        sum_gradient(down + expert * rank * inputs, false,
                     (Matrix){hidden_grad + start * rank, rank}, rank,
                     (Matrix){x + start * inputs, inputs}, inputs, rows);
        sum_gradient(up + expert * outputs * rank, true, (Matrix){hidden + start * rank, rank},
                     rank, (Matrix){y_grad + start * outputs, outputs}, outputs, rows);
    }
}
