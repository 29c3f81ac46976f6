// A linear layer with its adapters as one product. The backward pass is the same, transposed.
#include <omp.h>

#include "int8.h"
#include "linear.h"

// Rows are taken in blocks that stay in the cache while every panel passes over them. CPUs with
// AVX-512 have room for more, which spreads the cost of transposing the weight.
enum { BLOCK_ROWS = LANES == 16 ? 576 : 288 };

static void pack_panel(Panels to, const real *from, i64 column, bool transposed) {
    i64 start = max(column, to.first), depth = to.depth, done = start - to.first;
    i64 width = min(column + PANEL, to.first + to.width) - start;
    Packed panel = panel_at(&to, column);
    if (width < to.stride || depth % 16) memset(panel.at, 0, panel_words(&to) * sizeof(word));
    panel.at += start - column;
    if (transposed) pack_transposed(panel, (Matrix){from + done * depth, depth}, depth, width);
    else pack(panel, (Matrix){from + done, to.width}, depth, width);
}

// Fill panels from a stack of `count` matrices [depth, width], or from their transposes.
EXPORT void pack_panels(const Panels *to, i64 count, const real *from, i64 transposed) {
    i64 size = to->depth * to->width, end = to->first + to->width;
#pragma omp parallel for collapse(2) if (count * size > 8 * PARALLEL_WORK)
    for (i64 i = 0; i < count; i++)
        for (i64 column = to->first / PANEL * PANEL; column < end; column += PANEL)
            pack_panel(stacked(*to, i), from + i * size, column, transposed);
}

// Consecutive rows of the tensors that `linear` takes.
typedef struct {
    i64 count;
    const real *x;
    real *hidden;
    uint8_t *x_int8;
    float *x_scales;
    real *y;
} Rows;

static i64 int8_depth(const Layer *layer) {
    return layer->int8_scales ? round_up(layer->inputs, ROTATION) : 0;
}

static Rows slice(const Layer *layer, Rows all, i64 first, i64 count) {
    return (Rows){count,
                  all.x + first * layer->inputs,
                  all.hidden + first * layer->total_rank,
                  all.x_int8 + first * int8_depth(layer),
                  all.x_scales + first,
                  all.y + first * layer->outputs};
}

// What every panel needs of the rows: their hidden values, and their int8 form.
static void prepare(const Layer *layer, Rows rows) {
    _Alignas(64) float sums[BLOCK_ROWS][PANEL];
    for (i64 i = 0; i < layer->adapter_count; i++) {
        const LowRank *adapter = &layer->adapters[i];
        const Panels *down = &adapter->down;
        Matrix x = {rows.x + adapter->first_input, layer->inputs};
        for (i64 column = 0; column < down->width; column += PANEL) {
            i64 width = min(PANEL, down->width - column);
            multiply((Sums){*sums, PANEL}, x, panel_at(down, column), rows.count, width,
                     down->depth, false, NULL);
            for (i64 r = 0; r < rows.count; r++)
                store_scaled(rows.hidden + r * layer->total_rank + column, sums[r], adapter->scale,
                             width);
        }
        rows.hidden += down->width;
    }
    for (i64 r = 0; layer->int8_scales && r < rows.count; r++)
        rows.x_scales[r] = quantize_row(rows.x_int8 + r * int8_depth(layer),
                                        rows.x + r * layer->inputs, layer->inputs, 128);
}

static void sum_packed(const Layer *layer, Rows rows, i64 column, i64 width, Sums sums,
                       const Soon *soon) {
    Packed panel = panel_at(&layer->weight, column);
    panel.halved = layer->halved;
    multiply(sums, (Matrix){rows.x, layer->inputs}, panel, rows.count, width, layer->inputs, false,
             soon);
}

// The words that this many of a weight's rows take in a panel.
static i64 words_of(const Layer *layer, i64 rows) {
    return rows / values_a_word(layer->halved) * PANEL;
}

// Where a transposed layer's weight holds a square of PANEL inputs by PANEL outputs.
static const word *square_at(const Layer *layer, i64 input, i64 output) {
    return panel_at(&layer->weight, input).at + words_of(layer, output);
}

// Transposing a piece at a time costs little beside a block of rows, and spares a second copy.
static void sum_transposed(const Layer *layer, Rows rows, i64 column, i64 width, Sums sums,
                           const Soon *soon) {
    enum { PIECE = 384 * PACK };
    _Alignas(64) word piece[PIECE / PACK * PANEL];
    for (i64 start = 0; start < layer->inputs; start += PIECE) {
        i64 depth = min(PIECE, layer->inputs - start);
        for (i64 k = 0; k < depth; k += PANEL)
            repack_transposed((Packed){piece + words_of(layer, k), PANEL, layer->halved},
                              square_at(layer, start + k, column), PANEL, width);
        Soon next = {square_at(layer, start + PIECE, column), PIECE / PANEL,
                     words_of(layer, PANEL) * sizeof(word),
                     panel_words(&layer->weight) * sizeof(word), NULL};
        if (start + depth == layer->inputs) {
            next.at = square_at(layer, 0, column + PANEL);
            next.runs = ceil_div(min(PIECE, layer->inputs), PANEL);
            next.also = soon;
        }
        multiply(sums, (Matrix){rows.x + start, layer->inputs},
                 (Packed){piece, PANEL, layer->halved}, rows.count, width, depth, start > 0, &next);
    }
}

static void sum_int8(const Layer *layer, Rows rows, i64 column, i64 width, Sums sums,
                     const Soon *soon) {
    multiply_int8(sums, rows.x_int8, panel_at(&layer->weight, column), rows.count,
                  int8_depth(layer), soon);
    for (i64 j = 0; j < width; j += LANES) {
        // The inputs were made unsigned by adding 128.
        ints excess = 128 * READ(ints, layer->int8_sums + column + j, width - j);
        floats scales = load_floats(layer->int8_scales + column + j, width - j);
        for (i64 r = 0; r < rows.count; r++) {
            float *at = sums.at + r * sums.stride + j;
            floats sum = __builtin_convertvector(READ(ints, at, LANES) - excess, floats);
            store_floats(at, sum * scales * rows.x_scales[r], LANES);
        }
    }
}

static bool touches(const Panels *up, i64 column, i64 width) {
    return up->first < column + width && column < up->first + up->width;
}

// One panel of the outputs, for at most a block of rows.
static void project(const Layer *layer, Rows rows, i64 column) {
    _Alignas(64) float buffer[BLOCK_ROWS][PANEL];
    Sums sums = {*buffer, PANEL};
    i64 outputs = layer->outputs, width = min(PANEL, outputs - column);
    Soon results = {rows.y + column, rows.count, width * sizeof(real), outputs * sizeof(real),
                    NULL};
    for (i64 i = 0; i < layer->adapter_count; i++) {
        const Panels *up = &layer->adapters[i].up;
        if (touches(up, column, width)) fetch(panel_at(up, column).at, panel_words(up));
    }
    if (layer->transposed) sum_transposed(layer, rows, column, width, sums, &results);
    else if (layer->int8_scales) sum_int8(layer, rows, column, width, sums, &results);
    else sum_packed(layer, rows, column, width, sums, &results);

    Matrix hidden = {rows.hidden, layer->total_rank};
    for (i64 i = 0; i < layer->adapter_count; i++) {
        const Panels *up = &layer->adapters[i].up;
        if (touches(up, column, width))
            multiply(sums, hidden, panel_at(up, column), rows.count, width, up->depth, true, NULL);
        hidden.at += up->depth;
    }

    const float *bias = layer->bias;
    for (i64 r = 0; r < rows.count; r++) {
        real *y = rows.y + r * outputs + column;
        for (i64 j = 0; j < width; j += LANES) {
            floats value = load_floats(buffer[r] + j, LANES);
            if (bias) value += load_floats(bias + column + j, width - j);
            store(y + j, value, width - j);
        }
    }
}

// One thread's share. In the order block, panel, row, each takes an equal run of the work.
static void project_share(const Layer *layer, Rows all, i64 thread, i64 threads) {
    i64 panels = ceil_div(layer->outputs, PANEL), work = all.count * panels;
    i64 block_rows = ceil_div(all.count, ceil_div(all.count, BLOCK_ROWS));
    for (i64 at = work * thread / threads, end = work * (thread + 1) / threads; at < end;) {
        i64 block = at / (block_rows * panels) * block_rows, within = at - block * panels;
        i64 size = min(block_rows, all.count - block), skipped = within % size;
        i64 count = min(size - skipped, end - at);
        project(layer, slice(layer, all, block + skipped, count), within / size * PANEL);
        at += count;
    }
}

EXPORT void linear(const Layer *layer, i64 rows, const real *x, real *hidden, uint8_t *x_int8,
                   float *x_scales, real *y) {
    if (!rows) return;
    Rows all = {rows, x, hidden, x_int8, x_scales, y};
#pragma omp parallel if (rows * layer->inputs * layer->outputs > 16 * PARALLEL_WORK)
    {
        i64 thread = omp_get_thread_num(), threads = omp_get_num_threads();
        i64 end = rows * (thread + 1) / threads;
        for (i64 r = rows * thread / threads; r < end; r += BLOCK_ROWS)
            prepare(layer, slice(layer, all, r, min(BLOCK_ROWS, end - r)));
#pragma omp barrier
        project_share(layer, all, thread, threads);
    }
}

// One expert's layer, in a stack that has no bias and at most one adapter, which goes in `adapter`.
static Layer expert_layer(Layer layer, i64 expert, LowRank *adapter) {
    layer.weight = stacked(layer.weight, expert);
    if (layer.int8_scales) {
        layer.int8_scales += expert * layer.outputs;
        layer.int8_sums += expert * layer.outputs;
    }
    if (layer.adapter_count) {
        *adapter = *layer.adapters;
        adapter->down = stacked(adapter->down, expert);
        adapter->up = stacked(adapter->up, expert);
        layer.adapters = adapter;
    }
    return layer;
}

// `linear` for a stack of layers, each on the run of rows that ends at `ends[expert]`. Returns
// false if those runs are not all of the rows, in order.
EXPORT bool grouped_linear(const Layer *stack, i64 experts, const int32_t *ends, i64 rows,
                           const real *x, real *hidden, uint8_t *x_int8, float *x_scales, real *y) {
    enum { TASKS_A_THREAD = 16, LEAST_ROWS = 24 };
    Rows all = {rows, x, hidden, x_int8, x_scales, y}, runs[experts];
    i64 chosen[experts], count = 0, start = 0;
    for (i64 expert = 0; expert < experts; start = ends[expert++]) {
        if (ends[expert] < start) return false;
        runs[count] = slice(stack, all, start, ends[expert] - start);
        if (ends[expert] > start) chosen[count++] = expert;
    }
    if (start != rows) return false;
    if (!rows) return true;
#pragma omp parallel if (rows * stack->inputs * stack->outputs > 16 * PARALLEL_WORK)
    {
        // Runs differ in length, so threads take small parts of them as they become free.
        i64 parts = ceil_div(TASKS_A_THREAD * omp_get_num_threads(), count);
        LowRank adapter;
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < count * parts; task++) {
            Layer layer = expert_layer(*stack, chosen[task / parts], &adapter);
            Rows run = runs[task / parts];
            i64 size = min(BLOCK_ROWS, round_up(ceil_div(run.count, parts), LEAST_ROWS));
            for (i64 r = task % parts * size; r < run.count; r += parts * size)
                prepare(&layer, slice(&layer, run, r, min(size, run.count - r)));
        }
        // A part is whole panels, so that no weight is read twice.
        i64 panels = ceil_div(stack->outputs, PANEL);
        for (parts = min(parts, panels); panels % parts;) parts++;
#pragma omp for schedule(dynamic) nowait
        for (i64 task = 0; task < count * parts; task++) {
            Layer layer = expert_layer(*stack, chosen[task / parts], &adapter);
            project_share(&layer, runs[task / parts], task % parts, parts);
        }
    }
    return true;
}
