// The KV cache. A "place" here is a slot, and a row is a sequence, of kernels/kv_cache.py.
#pragma once

#include "attention.h"

// Pages [layers, places, kv_heads, pages_each, page_words], read only as far as they are written.
typedef struct {
    word *pages;
    i64 places, pages_each;
} SlotPool;

// Where the rows of a decoding step live, as `DecodeSlots` in kernels/kv_cache.py.
typedef struct {
    i64 count;
    const i64 *places, *lengths, *prompt_places, *prompt_lengths;
} Slots;

// Store each row's key and value, and attend. Returns false, having done nothing, if a row does
// not fit.
EXPORT bool decode(const SlotPool *prompts, const SlotPool *sequences, i64 layer, const real *qkv,
                   const Heads *heads, const Slots *where, real *outputs);
