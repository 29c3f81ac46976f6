// Attention over the KV cache. Rows that share a prompt attend to it as one block.
#include "cache.h"

#include <omp.h>

static word *page_at(const Pool *pool, Heads h, i64 slot, i64 kv_head, i64 token) {
    i64 page = pool->table[slot * pool->width + token / PAGE];
    return pool->pages + (page * h.kv_heads + kv_head) * page_words(h.dim);
}

// Whether the slot has been given pages for this many tokens. Page 0 means none.
static bool fits(const Pool *pool, i64 slot, i64 tokens) {
    if (slot < 0 || slot >= pool->slots || tokens < 0 || tokens > pool->width * PAGE) return false;
    for (i64 token = 0; token < tokens; token += PAGE) {
        i64 page = pool->table[slot * pool->width + token / PAGE];
        if (page <= 0 || page >= pool->count) return false;
    }
    return true;
}

// Returns false, having done nothing, if the prompt does not fit.
EXPORT bool store_prompt(const Pool *pool, i64 slot, const real *qkv, const Heads *heads,
                         i64 tokens) {
    Heads h = *heads;
    if (!fits(pool, slot, tokens)) return false;
    for (i64 kv_head = 0; kv_head < h.kv_heads; kv_head++)
        for (i64 token = 0; token < tokens; token += PAGE)
            fill_page(page_at(pool, h, slot, kv_head, token), keys_of(qkv, h, token, kv_head),
                      values_of(qkv, h, token, kv_head), min(PAGE, tokens - token), h.dim);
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

// Ask for the written part of a page. Few queries read it, so waiting on memory is its main cost.
static void fetch_page(word *page, i64 tokens, i64 dim) {
    tokens = min(PAGE, tokens);
    for (i64 k = 0; k < dim; k += PACK)
        for (i64 token = 0; token < tokens; token += 16)
            __builtin_prefetch(to_score(page, token).at + k / PACK * PAGE, 0, 3);
    for (word *at = to_mix(page, dim, 0).at; at < to_mix(page, dim, tokens + PACK - 1).at; at += 16)
        __builtin_prefetch(at, 0, 3);
}

// One key-value head of one slot.
typedef struct {
    const Pool *pool;
    Heads h;
    i64 slot, kv_head;
} Stream;

// Attend from `count` of the queries to the tokens from `start`, which begins a page, to `stop`.
static void absorb_pages(Queries *q, i64 first, i64 count, Stream s, i64 start, i64 stop) {
    for (i64 token = start; token < stop; token += PAGE) {
        word *page = page_at(s.pool, s.h, s.slot, s.kv_head, token);
        fetch_page(page, stop - token, q->dim);
        absorb(q, first, count, &(Keys){.page = page, .stop = min(PAGE, stop - token)});
    }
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

EXPORT bool decode(const Pool *pool, const real *qkv, const Heads *heads, const i64 *table,
                   i64 count, real *outputs) {
    const DecodeRow *rows = (const DecodeRow *)table;
    for (const DecodeRow *row = rows; row < rows + count; row++) {
        bool fit = fits(pool, row->prompt_slot, row->prompt_length);
        if (!fit || row->length < 0 || !fits(pool, row->slot, row->length + 1)) return false;
    }
    Heads h = *heads;
    i64 group = group_size(h), order[count + 1], starts[count + 1];
    // Few rows make smaller blocks, so that each thread gets several.
    i64 most = min(MAX_QUERIES / group, ceil_div(count * h.kv_heads, 4 * omp_get_max_threads()));
    i64 blocks = form_blocks(rows, count, most, order, starts);

#pragma omp parallel for collapse(2) schedule(dynamic)
    for (i64 block = 0; block < blocks; block++) {
        for (i64 kv_head = 0; kv_head < h.kv_heads; kv_head++) {
            const i64 *members = order + starts[block];
            Queries q;
            q.count = 0;
            for (i64 i = 0; i < starts[block + 1] - starts[block]; i++) {
                i64 row = members[i], slot = rows[row].slot, length = rows[row].length;
                add_queries(&q, qkv, h, row, kv_head);
                append(page_at(pool, h, slot, kv_head, length), length % PAGE,
                       keys_of(qkv, h, row, kv_head), values_of(qkv, h, row, kv_head), h.dim);
                absorb_pages(&q, i * group, group, (Stream){pool, h, slot, kv_head}, 0, length + 1);
            }
            Stream prompt = {pool, h, rows[*members].prompt_slot, kv_head};
            absorb_pages(&q, 0, q.count, prompt, 0, rows[*members].prompt_length);
            finish(&q, h, outputs, NULL);
        }
    }
    return true;
}

// As `PrefillChunk` in kernels/kv_cache.py.
typedef struct {
    i64 slot, start, tokens, prompt_slot, prompt_length;
} Run;

// Each token meets the same pages in the same order as in `decode`, so a history that is computed
// again has the very keys and values that it had.
// Returns false, having done nothing, if a run does not fit.
EXPORT bool extend(const Pool *pool, const real *qkv, const Heads *heads, const i64 *table,
                   i64 count, real *outputs) {
    const Run *runs = (const Run *)table;
    i64 firsts[count + 1], longest = 0;
    firsts[0] = 0;
    for (i64 r = 0; r < count; r++) {
        Run run = runs[r];
        bool fit = fits(pool, run.prompt_slot, run.prompt_length) && run.start >= 0;
        if (!fit || run.tokens < 0 || !fits(pool, run.slot, run.start + run.tokens)) return false;
        firsts[r + 1] = firsts[r] + run.tokens;
        if (run.tokens > longest) longest = run.tokens;
    }
    Heads h = *heads;
    i64 group = group_size(h), block = MAX_QUERIES / group;

#pragma omp parallel
    {
#pragma omp for collapse(2) schedule(dynamic)
        for (i64 r = 0; r < count; r++) {
            for (i64 kv_head = 0; kv_head < h.kv_heads; kv_head++) {
                for (i64 i = 0, at = runs[r].start; i < runs[r].tokens; i++, at++)
                    append(page_at(pool, h, runs[r].slot, kv_head, at), at % PAGE,
                           keys_of(qkv, h, firsts[r] + i, kv_head),
                           values_of(qkv, h, firsts[r] + i, kv_head), h.dim);
            }
        }
#pragma omp for collapse(3) schedule(dynamic)
        for (i64 r = 0; r < count; r++) {
            for (i64 kv_head = 0; kv_head < h.kv_heads; kv_head++) {
                for (i64 first = 0; first < longest; first += block) {
                    Run run = runs[r];
                    i64 tokens = min(block, run.tokens - first), start = run.start + first;
                    if (tokens <= 0) continue;
                    Queries q;
                    q.count = 0;
                    for (i64 i = 0; i < tokens; i++)
                        add_queries(&q, qkv, h, firsts[r] + first + i, kv_head);
                    i64 seen_by_all = start / PAGE * PAGE;
                    Stream seq = {pool, h, run.slot, kv_head};
                    absorb_pages(&q, 0, q.count, seq, 0, seen_by_all);
                    for (i64 i = 0; i < tokens; i++)
                        absorb_pages(&q, i * group, group, seq, seen_by_all, start + i + 1);
                    Stream prompt = {pool, h, run.prompt_slot, kv_head};
                    absorb_pages(&q, 0, q.count, prompt, 0, run.prompt_length);
                    finish(&q, h, outputs, NULL);
                }
            }
        }
    }
    return true;
}
