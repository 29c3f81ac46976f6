// All the layers of a decoding step in one call. It is fast/decoder.py's loop, on the same kernels:
// a step is so short that calling them one by one from Python would take a quarter of it.
#include "kv_cache.h"
#include "linear.h"
#include "rowwise.h"

// As `LayerWeights` in kernels/reference.py. The heads' norms may be null.
typedef struct {
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
    const Layer *qkv, *attention_out, *gate_up, *mlp_out;
} LayerWeights;

static void norm_heads(real *heads, i64 count, i64 dim, const float *weight, double eps) {
    for (real *head = heads; head < heads + count * dim; head += dim)
        add_norm_row(NULL, head, weight, eps, dim, NULL, head);
}

// Changes `residual` and `update` [rows, width]. The other tensors are scratch: `a`, `b`, `hidden`
// and `x_int8` for any of the products, and `scales` [rows]. Returns false if a row does not fit.
EXPORT bool decode_layers(const LayerWeights *layers, i64 count, const AttentionSpec *specs,
                          double eps, const KVPool *pools, const i64 *table, i64 rows,
                          const float *cos, const float *sin, float *residual, real *update,
                          real *a, real *b, real *hidden, uint8_t *x_int8, float *scales) {
    for (i64 i = 0; i < count; i++) {
        const LayerWeights *layer = layers + i;
        AttentionSpec spec = specs[i];
        i64 width = layer->qkv->inputs, rope_heads = spec.heads + spec.kv_heads;
        add_norm(residual, update, layer->attention_norm, eps, rows, width, residual, a, scales);
        linear(layer->qkv, rows, a, hidden, x_int8, scales, b);
        if (layer->query_norm) {
#pragma omp parallel for if (rows * token_size(spec) > PARALLEL_WORK)
            for (i64 r = 0; r < rows; r++) {
                real *queries = b + r * token_size(spec);
                norm_heads(queries, spec.heads, spec.dim, layer->query_norm, eps);
                norm_heads(queries + spec.heads * spec.dim, spec.kv_heads, spec.dim,
                           layer->key_norm, eps);
            }
        }
        apply_rope(b, cos, sin, 1, rows, rope_heads + spec.kv_heads, rope_heads, spec.dim, a);
        if (!decode(pools + i, a, &spec, NULL, table, rows, b)) return false;
        linear(layer->attention_out, rows, b, hidden, x_int8, scales, update);

        add_norm(residual, update, layer->mlp_norm, eps, rows, width, residual, a, scales);
        linear(layer->gate_up, rows, a, hidden, x_int8, scales, b);
        swiglu(b, rows, layer->mlp_out->inputs, a);
        linear(layer->mlp_out, rows, a, hidden, x_int8, scales, update);
    }
    return true;
}
