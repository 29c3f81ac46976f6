// The gated delta rule and Mamba 2's scan, as `ScanInputs` in kernels/recurrent.py defines them.
//
// The columns of a head's state do not affect each other, so the work goes token by token on a
// *block* of columns that stays in the CPU's cache. Every kind of pass advances a block with the
// same function, so a token's result does not depend on the pass, the batch or the threads.
#include <omp.h>

#include "simd.h"

enum { VECTORS = 4, COLUMNS = VECTORS * LANES };

typedef struct {
    const real *queries, *keys, *values;
    const float *log_decay, *beta;
    i64 delta_rule, key_heads, heads, key_dim, value_dim;
} Scan;

// A block is key_dim of these. Columns past the state's last hold zeros.
typedef struct {
    floats at[VECTORS];
} Row;

// One token's inputs to one block. The query and key are scaled, by `query_scale` and `key_scale`.
typedef struct {
    float *query, *key, query_scale, key_scale, decay, beta;
    Row value;
} Token;

INLINE Row load_row(const real *from, i64 left) {
    Row row;
    EACH(v, VECTORS) row.at[v] = load(from + v * LANES, left - v * LANES);
    return row;
}

INLINE void store_row(real *to, Row row, i64 left) {
    EACH(v, VECTORS) store(to + v * LANES, row.at[v], left - v * LANES);
}

INLINE float dot_rows(Row a, Row b) {
    floats sum = {};
    EACH(v, VECTORS) sum += a.at[v] * b.at[v];
    return sum_lanes(sum);
}

INLINE float dot(const float *a, const float *b, i64 size) {
    floats sum = {};
    for (i64 i = 0; i < size; i += LANES)
        sum += load_floats(a + i, size - i) * load_floats(b + i, size - i);
    return sum_lanes(sum);
}

// key @ block.
INLINE Row recall(const Row *block, const float *key, i64 key_dim) {
    Row sum = {};
    for (i64 i = 0; i < key_dim; i++) EACH(v, VECTORS) sum.at[v] += key[i] * block[i].at[v];
    return sum;
}

// Read a query or key, scaled to `length` unless that is 0. Returns the factor.
static float load_scaled(float *to, const real *from, i64 size, float length) {
    for (i64 i = 0; i < size; i += LANES) store_floats(to + i, load(from + i, size - i), size - i);
    if (!length) return 1;
    float scale = length / sqrtf(dot(to, to, size) + 1e-6f);
    for (i64 i = 0; i < size; i += LANES)
        store_floats(to + i, load_floats(to + i, size - i) * scale, size - i);
    return scale;
}

INLINE float query_length(const Scan *s) { return s->delta_rule ? 1 / sqrtf(s->key_dim) : 0; }
INLINE float key_length(const Scan *s) { return s->delta_rule ? 1 : 0; }

static void load_token(Token *token, const Scan *s, i64 t, i64 head, i64 column) {
    i64 at = t * s->heads + head, size = s->key_dim;
    i64 key_at = (t * s->key_heads + head / (s->heads / s->key_heads)) * size;
    token->query_scale = load_scaled(token->query, s->queries + key_at, size, query_length(s));
    token->key_scale = load_scaled(token->key, s->keys + key_at, size, key_length(s));
    token->decay = exponential(splat(s->log_decay[at]))[0];
    token->beta = s->beta[at];
    token->value = load_row(s->values + at * s->value_dim + column, s->value_dim - column);
}

// What the token writes under its key, before the factor beta.
INLINE Row correction(const Scan *s, const Token *token, const Row *before) {
    Row error = token->value;
    if (s->delta_rule) {
        Row held = recall(before, token->key, s->key_dim);
        EACH(v, VECTORS) error.at[v] -= token->decay * held.at[v];
    }
    return error;
}

// Advance a block by one token, and return the output. `after` may be `before`.
static Row advance(const Scan *s, const Token *token, const Row *before, Row *after) {
    Row write = correction(s, token, before), output = {};
    EACH(v, VECTORS) write.at[v] *= token->beta;
    const float decay = token->decay, *keys = token->key, *queries = token->query;
    for (i64 i = 0, size = s->key_dim; i < size; i++) {
        float key = keys[i], query = queries[i];
        EACH(v, VECTORS) {
            floats state = decay * before[i].at[v] + key * write.at[v];
            after[i].at[v] = state;
            output.at[v] += query * state;
        }
    }
    return output;
}

// Segment n is tokens starts[n] to starts[n + 1]. It takes the state in slots[0][n], and leaves
// its last in slots[1][n]. Returns false, having done nothing, if a slot is not in the pool.
EXPORT bool scan(const Scan *s, const i64 *starts, const i64 *slots, i64 segments, float *states,
                 i64 pool_slots, real *outputs) {
    for (i64 n = 0; n < 2 * segments; n++)
        if (slots[n] < 0 || slots[n] >= pool_slots) return false;
    i64 rows = s->key_dim, width = s->value_dim, size = rows * width;
#pragma omp parallel for if (starts[segments] * s->heads * size > PARALLEL_WORK)
    for (i64 head = 0; head < s->heads; head++) {
        Row block[rows];
        float query[rows], key[rows];
        Token token = {query, key};
        for (i64 n = 0; n < segments; n++) {
            const float *from = states + (slots[n] * s->heads + head) * size;
            const float *next = states + (slots[min(n + 1, segments - 1)] * s->heads + head) * size;
            float *to = states + (slots[segments + n] * s->heads + head) * size;
            for (i64 column = 0; column < width; column += COLUMNS) {
                i64 left = width - column;
                for (i64 i = 0; i < rows; i++) EACH(v, VECTORS) {
                    i64 at = i * width + column + v * LANES;
                    block[i].at[v] = load_floats(from + at, left - v * LANES);
                }
                for (i64 t = starts[n]; t < starts[n + 1]; t++) {
                    load_token(&token, s, t, head, column);
                    Row output = advance(s, &token, block, block);
                    store_row(outputs + (t * s->heads + head) * width + column, output, left);
                }
                for (i64 i = 0; i < rows; i++) EACH(v, VECTORS) {
                    i64 at = i * width + column + v * LANES;
                    // A decode step would otherwise spend most of its time waiting for memory.
                    __builtin_prefetch(next + column * rows + i * COLUMNS + v * LANES, 1, 2);
                    store_floats(to + at, block[i].at[v], left - v * LANES);
                }
            }
        }
    }
    return true;
}

// Where the gradients go. Those of queries and keys are [T, heads, key_dim]: one for each head.
typedef struct {
    const real *outputs;
    float *queries, *keys;
    real *values;
    float *log_decay, *beta;
} Gradients;

// Add to the gradient of a query or key, from that of its `scaled` form.
static void add_unscaled(float *to, const float *grad, const float *scaled, float scale,
                         float length, i64 size) {
    float along = length ? dot(grad, scaled, size) / (length * length) : 0;
    for (i64 i = 0; i < size; i += LANES) {
        floats part = load_floats(grad + i, size - i) - along * load_floats(scaled + i, size - i);
        store_floats(to + i, load_floats(to + i, size - i) + scale * part, size - i);
    }
}

// The backward pass of `advance`, for the token and head `at`. `state_grad` goes from the gradient
// of the block after the token to that of the block before it.
static void retreat(const Scan *s, const Token *token, const Row *before, Row *state_grad,
                    const Gradients *grads, i64 at, i64 column) {
    i64 size = s->key_dim, left = s->value_dim - column;
    const float decay = token->decay, *keys = token->key, *queries = token->query;
    Row output_grad = load_row(grads->outputs + at * s->value_dim + column, left);
    Row write = correction(s, token, before), value_grad = recall(state_grad, keys, size);
    float overlap = dot(queries, keys, size);
    EACH(v, VECTORS) value_grad.at[v] += overlap * output_grad.at[v];
    grads->beta[at] += dot_rows(value_grad, write);
    EACH(v, VECTORS) value_grad.at[v] *= token->beta, write.at[v] *= token->beta;
    store_row(grads->values + at * s->value_dim + column, value_grad, left);

    Row erased = s->delta_rule ? value_grad : (Row){}, decay_grad = {};
    float query_grad[size], key_grad[size], written = dot_rows(write, output_grad);
    for (i64 i = 0; i < size; i++) {
        float key = keys[i], query = queries[i];
        floats of_query = {}, of_key = {};
        EACH(v, VECTORS) {
            floats state = decay * before[i].at[v];
            floats grad = state_grad[i].at[v] + query * output_grad.at[v];
            of_query += state * output_grad.at[v];
            of_key += grad * write.at[v] - state * erased.at[v];
            grad -= key * erased.at[v];
            decay_grad.at[v] += grad * state;
            state_grad[i].at[v] = decay * grad;
        }
        query_grad[i] = sum_lanes(of_query) + key * written;
        key_grad[i] = sum_lanes(of_key);
    }
    EACH(v, VECTORS) grads->log_decay[at] += sum_lanes(decay_grad.at[v]);
    add_unscaled(grads->queries + at * size, query_grad, queries, token->query_scale,
                 query_length(s), size);
    add_unscaled(grads->keys + at * size, key_grad, keys, token->key_scale, key_length(s), size);
}

// The gradients of a scan from zero states, over short chunks whose parent is -1 for a root.
// It keeps the block at the end of each chunk, and replays one chunk at a time from its parent's.
// A thread's scratch holds two blocks for each chunk, and one more than a chunk has tokens.
EXPORT void scan_backward(const Scan *s, const i64 *starts, const i64 *parents, i64 chunks,
                          float *scratch, i64 threads, i64 scratch_floats, const real *output_grads,
                          float *query_grads, float *key_grads, real *value_grads,
                          float *log_decay_grads, float *beta_grads) {
    Gradients grads = {output_grads, query_grads,     key_grads,
                       value_grads,  log_decay_grads, beta_grads};
    i64 rows = s->key_dim;
#pragma omp parallel for num_threads(threads)
    for (i64 head = 0; head < s->heads; head++) {
        // One block of zeros comes first, to be the end of chunk -1.
        Row *zeros = (Row *)(scratch + omp_get_thread_num() * scratch_floats), *ends = zeros + rows;
        Row *end_grads = ends + chunks * rows, *replayed = end_grads + chunks * rows;
        float query[rows], key[rows];
        Token token = {query, key};
        memset(zeros, 0, rows * sizeof(Row));
        for (i64 column = 0; column < s->value_dim; column += COLUMNS) {
            memset(end_grads, 0, chunks * rows * sizeof(Row));
            for (i64 n = 0; n < chunks; n++) {
                for (i64 t = starts[n]; t < starts[n + 1]; t++) {
                    load_token(&token, s, t, head, column);
                    i64 before = t == starts[n] ? parents[n] : n;
                    advance(s, &token, ends + before * rows, ends + n * rows);
                }
            }
            for (i64 n = chunks - 1; n >= 0; n--) {
                i64 first = starts[n], count = starts[n + 1] - first;
                Row *state_grad = end_grads + n * rows;
                memcpy(replayed, ends + parents[n] * rows, rows * sizeof(Row));
                for (i64 t = 0; t + 1 < count; t++) {
                    load_token(&token, s, first + t, head, column);
                    advance(s, &token, replayed + t * rows, replayed + (t + 1) * rows);
                }
                for (i64 t = count - 1; t >= 0; t--) {
                    load_token(&token, s, first + t, head, column);
                    i64 at = (first + t) * s->heads + head;
                    retreat(s, &token, replayed + t * rows, state_grad, &grads, at, column);
                }
                if (parents[n] < 0) continue;
                Row *parent_grad = end_grads + parents[n] * rows;
                for (i64 i = 0; i < rows; i++)
                    EACH(v, VECTORS) parent_grad[i].at[v] += state_grad[i].at[v];
            }
        }
    }
}
