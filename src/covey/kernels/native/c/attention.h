// Attention from a block of queries to one page of keys at a time, with a running softmax.
#pragma once

#include "product.h"

enum { PAGE = 64, MAX_QUERIES = 48, MAX_HEAD_DIM = 512 };

// As `AttentionSpec` in kernels/attention.py. A layer's qkv is [tokens, heads + 2 kv_heads, dim].
typedef struct {
    i64 heads, kv_heads, dim, window;
    float scale, softcap;
} AttentionSpec;

INLINE i64 group_size(AttentionSpec spec) { return spec.heads / spec.kv_heads; }
INLINE i64 token_size(AttentionSpec spec) { return (spec.heads + 2 * spec.kv_heads) * spec.dim; }

INLINE Matrix keys_of(const real *qkv, AttentionSpec spec, i64 token, i64 kv_head) {
    return (Matrix){qkv + token * token_size(spec) + (spec.heads + kv_head) * spec.dim,
                    token_size(spec)};
}

INLINE Matrix values_of(const real *qkv, AttentionSpec spec, i64 token, i64 kv_head) {
    return keys_of(qkv, spec, token, spec.kv_heads + kv_head);
}

// A page holds two packed matrices for PAGE tokens: one [dim, PAGE] to score against, then one
// [PAGE, dim] to mix. In the forward pass these are the keys and the values.
INLINE i64 padded(i64 dim) { return round_up(dim, 16); }
INLINE i64 page_words(i64 dim) { return 2 * PAGE * padded(dim) / PACK; }

INLINE Packed to_score(word *page, i64 token) { return (Packed){page + token, PAGE}; }

INLINE Packed to_mix(word *page, i64 dim, i64 token) {
    return (Packed){page + page_words(dim) / 2 + token / PACK * padded(dim), padded(dim)};
}

INLINE void fill_page(word *page, Matrix scored, Matrix mixed, i64 tokens, i64 dim) {
    pack_transposed(to_score(page, 0), scored, dim, tokens);
    pack(to_mix(page, dim, 0), mixed, tokens, dim);
}

// The part of a page to attend to. In a tree, `ends` hides keys from some of the queries.
typedef struct {
    word *page;
    i64 start, stop;      // start is a multiple of LANES.
    i64 first_key;        // The page's first token: its node in a tree, or else its position.
    const int32_t *ends;  // Past each node's last descendant, or null.
} Keys;

// Nodes are in depth-first order, so a key is seen by the nodes from itself to its end.
INLINE ints visible(const Keys *keys, i64 at, int32_t node) {
    if (!keys->ends) return lane_ids() < (int32_t)(keys->stop - at);
    i64 first = keys->first_key + at;
    return (lane_ids() <= (int32_t)(node - first)) & (READ(ints, keys->ends + first, LANES) > node);
}

// Queries that share a key-value head. Matrices are [count, dim], with rows padded(dim) apart.
typedef struct {
    i64 count;
    AttentionSpec spec;
    const real *qkv;
    const float *sinks;  // [heads], or null.
    int32_t tokens[MAX_QUERIES], heads[MAX_QUERIES];
    int32_t window_starts[MAX_QUERIES];  // The earliest visible key, counted like `first_key`.
    int32_t last_nodes[MAX_QUERIES];     // In a tree, the query sees this node and its ancestors.
    float max_scores[MAX_QUERIES];       // The largest score so far.
    floats sum_exps[MAX_QUERIES];        // The weights so far, relative to the largest.
    _Alignas(64) real vectors[MAX_QUERIES * MAX_HEAD_DIM];
    _Alignas(64) float sums[MAX_QUERIES * MAX_HEAD_DIM];
} Queries;

// Start an empty block. An initialiser would also clear its large arrays.
INLINE void init_queries(Queries *q, AttentionSpec spec, const real *qkv, const float *sinks) {
    q->count = 0;
    q->spec = spec;
    q->qkv = qkv;
    q->sinks = sinks;
}

// Append the queries of one token.
void add_queries(Queries *q, i64 token, i64 kv_head, i64 window_start);

// The earliest key that is in the window of any of `count` queries.
INLINE i64 earliest_key(const Queries *q, i64 first, i64 count) {
    if (!q->spec.window) return 0;
    i64 earliest = INT32_MAX;
    for (i64 i = first; i < first + count; i += group_size(q->spec))
        earliest = min(earliest, q->window_starts[i]);
    return earliest;
}

// Score `count` of the queries against the keys, with the soft cap, and -inf before each window.
// Returns the factor that the scores still lack, so that the usual layer needs no pass over them.
float score_page(const Queries *q, i64 first, i64 count, const Keys *keys, float scores[][PAGE]);

// Attend from `count` of the queries to more keys. Keys that a query cannot see leave its result
// the same to the bit, so a query does not depend on the others in its block.
void attend_page(Queries *q, i64 first, i64 count, const Keys *keys);

// Write to outputs [tokens, heads, dim], and, unless it is null, logsumexps [tokens, heads].
void write_outputs(const Queries *q, real *outputs, float *logsumexps);
