// The paged KV cache of kernels/kv_cache.py.
#pragma once

#include "attention.h"

// One layer's pages [count, kv_heads, page_words], read only as far as they are written, and the
// block table [slots, width] that all layers share.
typedef struct {
    word *pages;
    const int32_t *table;
    i64 count, slots, width;
} KVPool;

// As `DecodeRow` in kernels/kv_cache.py.
typedef struct {
    i64 token, slot, length, prompt_slot, prompt_length, group_index;
} DecodeRow;

// Store each row's key and value, and attend. Returns false, having done nothing, if a row does
// not fit. `sinks` [heads] may be null.
EXPORT bool decode(const KVPool *pool, const real *qkv, const AttentionSpec *layer_spec,
                   const float *sinks, const i64 *table, i64 count, real *outputs);
