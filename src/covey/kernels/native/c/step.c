// All the layers of a decoding step in one call. It is fast/decoder.py's loop, on the same kernels:
// a step is so short that calling them one by one from Python would take a quarter of it.
#include "cache.h"
#include "linear.h"
#include "rowwise.h"

// As `LayerWeights` in kernels/reference.py. The heads' norms may be null.
typedef struct {
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
    const Layer *qkv, *attention_out, *gate_up, *mlp_out;
} Block;

static void norm_heads(real *heads, i64 count, i64 dim, const float *weight, double eps) {
    static const float no_stream[MAX_HEAD_DIM];
    float total[MAX_HEAD_DIM];
    for (real *head = heads; head < heads + count * dim; head += dim)
        add_norm_row(no_stream, head, weight, eps, dim, total, head);
}

// Changes `stream` and `update` [rows, width]. The other tensors are scratch: `a`, `b`, `hidden`
// and `x_int8` for any of the products, and `scales` [rows]. Returns false if a row does not fit.
EXPORT bool decode_layers(const Block *blocks, i64 count, const Heads *heads, double eps,
                          const Pool *pools, const i64 *table, i64 rows, const float *cos,
                          const float *sin, float *stream, real *update, real *a, real *b,
                          real *hidden, uint8_t *x_int8, float *scales) {
    Heads h = *heads;
    i64 turning = h.heads + h.kv_heads;
    for (const Block *block = blocks; block < blocks + count; block++) {
        i64 width = block->qkv->inputs;
        add_norm(stream, update, block->attention_norm, eps, rows, width, stream, a, scales);
        linear(block->qkv, rows, a, hidden, x_int8, scales, b);
        if (block->query_norm) {
#pragma omp parallel for if (rows * token_size(h) > PARALLEL_WORK)
            for (i64 r = 0; r < rows; r++) {
                real *queries = b + r * token_size(h);
                norm_heads(queries, h.heads, h.dim, block->query_norm, eps);
                norm_heads(queries + h.heads * h.dim, h.kv_heads, h.dim, block->key_norm, eps);
            }
        }
        apply_rope(b, cos, sin, 1, rows, turning + h.kv_heads, turning, h.dim, a);
        if (!decode(pools + (block - blocks), a, heads, table, rows, b)) return false;
        linear(block->attention_out, rows, b, hidden, x_int8, scales, update);

        add_norm(stream, update, block->mlp_norm, eps, rows, width, stream, a, scales);
        linear(block->gate_up, rows, a, hidden, x_int8, scales, b);
        swiglu(b, rows, block->mlp_out->inputs, a);
        linear(block->mlp_out, rows, a, hidden, x_int8, scales, update);
    }
    return true;
}
