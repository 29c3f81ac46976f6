// Attention from a block of queries to one page of keys at a time, with a running softmax.
#pragma once

#include "product.h"

enum { PAGE = 64, MAX_QUERIES = 48, MAX_HEAD_DIM = 256 };

// The layout of qkv [tokens, heads + 2 kv_heads, dim].
typedef struct {
    i64 heads, kv_heads, dim;
} Heads;

INLINE i64 group_size(Heads h) { return h.heads / h.kv_heads; }
INLINE i64 token_size(Heads h) { return (h.heads + 2 * h.kv_heads) * h.dim; }

INLINE Matrix keys_of(const real *qkv, Heads h, i64 token, i64 kv_head) {
    return (Matrix){qkv + token * token_size(h) + (h.heads + kv_head) * h.dim, token_size(h)};
}

INLINE Matrix values_of(const real *qkv, Heads h, i64 token, i64 kv_head) {
    return keys_of(qkv, h, token, h.kv_heads + kv_head);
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
    i64 first_node;       // The node of the page's first token.
    const int32_t *ends;  // Past each node's last descendant, or null.
} Keys;

// Nodes are in depth-first order, so a key is seen by the nodes from itself to its end.
INLINE ints visible(const Keys *keys, i64 at, int32_t node) {
    if (!keys->ends) return lane_ids() < (int32_t)(keys->stop - at);
    i64 first = keys->first_node + at;
    return (lane_ids() <= (int32_t)(node - first)) & (READ(ints, keys->ends + first, LANES) > node);
}

// Queries that share a key-value head. Matrices are [count, dim], with rows padded(dim) apart.
typedef struct {
    i64 count, dim;
    int32_t tokens[MAX_QUERIES], heads[MAX_QUERIES];
    float peaks[MAX_QUERIES];    // The largest score so far.
    floats masses[MAX_QUERIES];  // The weights so far, relative to the peak.
    _Alignas(64) real values[MAX_QUERIES * MAX_HEAD_DIM];
    _Alignas(64) float sums[MAX_QUERIES * MAX_HEAD_DIM];
} Queries;

// Append the queries of one token.
void add_queries(Queries *q, const real *qkv, Heads h, i64 token, i64 kv_head);

// Attend from `count` of the queries to more keys.
void absorb(Queries *q, i64 first, i64 count, const Keys *keys);

// Write to outputs [tokens, heads, dim], and, unless it is null, log_masses [tokens, heads].
void finish(const Queries *q, Heads h, real *outputs, float *log_masses);
