// A linear layer: `x weight + bias`, plus adapters.
#pragma once

#include "product.h"

// Columns `first` to `first + width` of a matrix, packed in the panels that they fall in.
// Zeros pad the depth to a multiple of 16, and fill the panels' other columns.
typedef struct {
    word *panels;
    i64 depth, first, width;
    i64 stride;  // PANEL, or less if there is only one.
} Panels;

INLINE i64 panel_words(const Panels *m) { return round_up(m->depth, 16) / PACK * m->stride; }

INLINE Packed panel_at(const Panels *m, i64 column) {
    return (Packed){m->panels + (column / PANEL - m->first / PANEL) * panel_words(m), m->stride};
}

// In a stack of matrices, such as the experts' weights, the one at this index.
INLINE Panels stacked(Panels m, i64 index) {
    m.panels += index * panel_words(&m) * ceil_div(m.first % PANEL + m.width, m.stride);
    return m;
}

// Adds `scale * x[:, first_input:] down up` to the columns of `up`.
typedef struct {
    Panels down, up;
    i64 first_input;
    double scale;
} LowRank;

typedef struct {
    i64 inputs, outputs;
    Panels weight;             // [inputs, outputs], or the reverse if `transposed`.
    i64 transposed;            // The backward pass reads the forward pass's weight.
    i64 halved;                // A float32 weight is held as bfloat16, two to a word.
    const float *int8_scales;  // [outputs] if the weight is int8, else null.
    const int32_t *int8_sums;  // [outputs], the sum of each output's int8 weights.
    const float *bias;
    const LowRank *adapters;
    i64 adapter_count, total_rank;
} Layer;

// y [rows, outputs] for x [rows, inputs]. It also fills `hidden` [rows, total rank], each adapter's
// `scale * x down` side by side, which the gradients need again. An int8 weight needs the scratch
// x_int8 [rows, inputs rounded up to ROTATION] and x_scales [rows].
EXPORT void linear(const Layer *layer, i64 rows, const real *x, real *hidden, uint8_t *x_int8,
                   float *x_scales, real *y);
