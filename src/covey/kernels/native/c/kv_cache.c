// Attention over the KV cache. Rows that share a prompt attend to it as one block.
#include "kv_cache.h"

#include <omp.h>

INLINE word *page_at(const KVPool *pool, AttentionSpec spec, i64 slot, i64 kv_head, i64 token) {
    i64 page = pool->table[slot * pool->width + token / PAGE];
    return pool->pages + (page * spec.kv_heads + kv_head) * page_words(spec.dim);
}

// Whether the slot has been given pages for this many tokens. Page 0 means none.
static bool fits(const KVPool *pool, i64 slot, i64 tokens) {
    if (slot < 0 || slot >= pool->slots || tokens < 0 || tokens > pool->width * PAGE) return false;
    for (i64 token = 0; token < tokens; token += PAGE) {
        i64 page = pool->table[slot * pool->width + token / PAGE];
        if (page <= 0 || page >= pool->count) return false;
    }
    return true;
}

// Returns false, having done nothing, if the prompt does not fit.
EXPORT bool store_prompt(const KVPool *pool, i64 slot, const real *qkv,
                         const AttentionSpec *layer_spec, i64 tokens) {
    AttentionSpec spec = *layer_spec;
    if (!fits(pool, slot, tokens)) return false;
    for (i64 kv_head = 0; kv_head < spec.kv_heads; kv_head++)
        for (i64 token = 0; token < tokens; token += PAGE)
            fill_page(page_at(pool, spec, slot, kv_head, token), keys_of(qkv, spec, token, kv_head),
                      values_of(qkv, spec, token, kv_head), min(PAGE, tokens - token), spec.dim);
    return true;
}

static void append(word *page, i64 token, Matrix key, Matrix value, i64 dim) {
    pack_transposed(to_score(page, token), key, dim, 1);
    Packed values = to_mix(page, dim, token);
    if (token % PACK == 0) return pack(values, value, 1, dim);
    // The second of two tokens fills the high halves of their words.
    for (i64 j = 0; j < dim; j += LANES) {
        words low = READ(words, values.at + j, LANES) & 0xffff;
        WRITE(words, values.at + j, low | (words)load(value.at + j, dim - j), LANES);
    }
}

// Prefetch the keys and values. Few queries read them, so waiting on memory is their main cost.
static void prefetch_keys(const Keys *keys, i64 dim) {
    for (i64 token = keys->start / 16 * 16; token < keys->stop; token += 16)
        for (i64 k = 0; k < dim; k += PACK)
            __builtin_prefetch(to_score(keys->page, token).at + k / PACK * PAGE, 0, 3);
    word *end = to_mix(keys->page, dim, keys->stop + PACK - 1).at;
    for (word *at = to_mix(keys->page, dim, keys->start).at; at < end; at += 16)
        __builtin_prefetch(at, 0, 3);
}

// One key-value head of one slot.
typedef struct {
    const KVPool *pool;
    i64 slot, kv_head;
    i64 position;  // Of the slot's first token, in the whole sequence.
} SlotHead;

// Attend from `count` of the queries to the slot's tokens from `start`, which begins a page, to
// `stop`. Tokens that lie before all of their windows are not read.
static void attend_slot(Queries *q, i64 first, i64 count, SlotHead s, i64 start, i64 stop) {
    start = max(start, earliest_key(q, first, count) - s.position);
    if (start >= stop) return;
    for (i64 token = start / PAGE * PAGE; token < stop; token += PAGE) {
        Keys keys = {
            .page = page_at(s.pool, q->spec, s.slot, s.kv_head, token),
            .start = max(0, start - token) / LANES * LANES,
            .stop = min(PAGE, stop - token),
            .first_key = s.position + token,
        };
        prefetch_keys(&keys, q->spec.dim);
        attend_page(q, first, count, &keys);
    }
}

// The earliest position that the token at `position` attends to.
INLINE i64 window_start(AttentionSpec spec, i64 position) {
    return spec.window ? max(0, position + 1 - spec.window) : 0;
}

// Sort the rows by prompt, and cut them into blocks of one prompt each. Returns how many.
static i64 form_blocks(const DecodeRow *rows, i64 count, i64 most, i64 *order, i64 *starts) {
    for (i64 row = 0; row < count; row++) {
        i64 i = row;
        for (; i > 0 && rows[order[i - 1]].prompt_slot > rows[row].prompt_slot; i--)
            order[i] = order[i - 1];
        order[i] = row;
    }
    i64 blocks = 0;
    for (i64 i = 0; i < count; i++) {
        bool same_prompt = i > 0 && rows[order[i]].prompt_slot == rows[order[i - 1]].prompt_slot;
        if (!same_prompt || i - starts[blocks - 1] == most) starts[blocks++] = i;
    }
    starts[blocks] = count;
    return blocks;
}

EXPORT bool decode(const KVPool *pool, const real *qkv, const AttentionSpec *layer_spec,
                   const float *sinks, const i64 *table, i64 count, real *outputs) {
    const DecodeRow *rows = (const DecodeRow *)table;
    for (const DecodeRow *row = rows; row < rows + count; row++) {
        bool fit = fits(pool, row->prompt_slot, row->prompt_length);
        if (!fit || row->length < 0 || !fits(pool, row->slot, row->length + 1)) return false;
    }
    AttentionSpec spec = *layer_spec;
    i64 group = group_size(spec), order[count + 1], starts[count + 1];
    // Few rows make smaller blocks, so that each thread gets several.
    i64 most = min(MAX_QUERIES / group, ceil_div(count * spec.kv_heads, 4 * omp_get_max_threads()));
    i64 blocks = form_blocks(rows, count, most, order, starts);

#pragma omp parallel for collapse(2) schedule(dynamic)
    for (i64 block = 0; block < blocks; block++) {
        for (i64 kv_head = 0; kv_head < spec.kv_heads; kv_head++) {
            const i64 *members = order + starts[block];
            Queries q;
            init_queries(&q, spec, qkv, sinks);
            for (i64 i = 0; i < starts[block + 1] - starts[block]; i++) {
                i64 row = members[i], slot = rows[row].slot, length = rows[row].length;
                SlotHead seq = {pool, slot, kv_head, rows[row].prompt_length};
                add_queries(&q, row, kv_head, window_start(spec, seq.position + length));
                append(page_at(pool, spec, slot, kv_head, length), length % PAGE,
                       keys_of(qkv, spec, row, kv_head), values_of(qkv, spec, row, kv_head),
                       spec.dim);
                attend_slot(&q, i * group, group, seq, 0, length + 1);
            }
            SlotHead prompt = {pool, rows[*members].prompt_slot, kv_head, 0};
            attend_slot(&q, 0, q.count, prompt, 0, rows[*members].prompt_length);
            write_outputs(&q, outputs, NULL);
        }
    }
    return true;
}

// As `PrefillChunk` in kernels/kv_cache.py.
typedef struct {
    i64 slot, start, tokens, prompt_slot, prompt_length;
} PrefillChunk;

// Each token meets the same pages in the same order as in `decode`, so a history that is computed
// again has the very keys and values that it had.
// `lookahead` [tokens] is how many later tokens of its chunk each token attends to.
// Returns false, having done nothing, if a chunk does not fit.
EXPORT bool extend(const KVPool *pool, const real *qkv, const AttentionSpec *layer_spec,
                   const float *sinks, const i64 *table, i64 count, const int32_t *lookahead,
                   real *outputs) {
    const PrefillChunk *chunks = (const PrefillChunk *)table;
    i64 firsts[count + 1], longest = 0;
    firsts[0] = 0;
    for (i64 c = 0; c < count; c++) {
        PrefillChunk chunk = chunks[c];
        bool fit = fits(pool, chunk.prompt_slot, chunk.prompt_length) && chunk.start >= 0;
        if (!fit || chunk.tokens < 0 || !fits(pool, chunk.slot, chunk.start + chunk.tokens))
            return false;
        firsts[c + 1] = firsts[c] + chunk.tokens;
        if (chunk.tokens > longest) longest = chunk.tokens;
    }
    AttentionSpec spec = *layer_spec;
    i64 group = group_size(spec), block = MAX_QUERIES / group;

#pragma omp parallel
    {
#pragma omp for collapse(2) schedule(dynamic)
        for (i64 c = 0; c < count; c++) {
            for (i64 kv_head = 0; kv_head < spec.kv_heads; kv_head++) {
                for (i64 i = 0, at = chunks[c].start; i < chunks[c].tokens; i++, at++)
                    append(page_at(pool, spec, chunks[c].slot, kv_head, at), at % PAGE,
                           keys_of(qkv, spec, firsts[c] + i, kv_head),
                           values_of(qkv, spec, firsts[c] + i, kv_head), spec.dim);
            }
        }
#pragma omp for collapse(3) schedule(dynamic)
        for (i64 c = 0; c < count; c++) {
            for (i64 kv_head = 0; kv_head < spec.kv_heads; kv_head++) {
                for (i64 first = 0; first < longest; first += block) {
                    PrefillChunk chunk = chunks[c];
                    i64 tokens = min(block, chunk.tokens - first), start = chunk.start + first;
                    if (tokens <= 0) continue;
                    Queries q;
                    init_queries(&q, spec, qkv, sinks);
                    for (i64 i = 0; i < tokens; i++)
                        add_queries(&q, firsts[c] + first + i, kv_head,
                                    window_start(spec, chunk.prompt_length + start + i));
                    i64 seen_by_all = start / PAGE * PAGE;
                    SlotHead seq = {pool, chunk.slot, kv_head, chunk.prompt_length};
                    attend_slot(&q, 0, q.count, seq, 0, seen_by_all);
                    for (i64 i = 0; i < tokens; i++) {
                        i64 stop = start + i + 1 + lookahead[firsts[c] + first + i];
                        attend_slot(&q, i * group, group, seq, seen_by_all, stop);
                    }
                    SlotHead prompt = {pool, chunk.prompt_slot, kv_head, 0};
                    attend_slot(&q, 0, q.count, prompt, 0, chunk.prompt_length);
                    write_outputs(&q, outputs, NULL);
                }
            }
        }
    }
    return true;
}
