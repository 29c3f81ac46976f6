// Attention over the KV cache. Rows that share a prompt attend to it as one block.
#include "cache.h"

#include <omp.h>

static word *page_at(const SlotPool *pool, Heads h, i64 layer, i64 place, i64 kv_head, i64 token) {
    i64 sequence = (layer * pool->places + place) * h.kv_heads + kv_head;
    return pool->pages + (sequence * pool->pages_each + token / PAGE) * page_words(h.dim);
}

static bool fits(const SlotPool *pool, i64 place, i64 tokens) {
    return 0 <= place && place < pool->places && 0 <= tokens && tokens <= pool->pages_each * PAGE;
}

// Returns false, having done nothing, if the prompt does not fit.
EXPORT bool store_prompt(const SlotPool *prompts, i64 layer, i64 place, const real *qkv,
                         const Heads *heads, i64 tokens) {
    Heads h = *heads;
    if (!fits(prompts, place, tokens)) return false;
    for (i64 kv_head = 0; kv_head < h.kv_heads; kv_head++)
        for (i64 token = 0; token < tokens; token += PAGE)
            fill_page(page_at(prompts, h, layer, place, kv_head, token),
                      keys_of(qkv, h, token, kv_head), values_of(qkv, h, token, kv_head),
                      min(PAGE, tokens - token), h.dim);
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

static void absorb_pages(Queries *q, i64 first, i64 count, word *page, i64 tokens) {
    for (; tokens > 0; tokens -= PAGE, page += page_words(q->dim)) {
        fetch_page(page, tokens, q->dim);
        absorb(q, first, count, &(Keys){.page = page, .stop = min(PAGE, tokens)});
    }
}

// Sort the rows by prompt, and cut them into blocks of one prompt each. Returns how many.
static i64 form_blocks(const i64 *prompt_places, i64 rows, i64 most, i64 *order, i64 *starts) {
    for (i64 row = 0; row < rows; row++) {
        i64 i = row;
        for (; i > 0 && prompt_places[order[i - 1]] > prompt_places[row]; i--)
            order[i] = order[i - 1];
        order[i] = row;
    }
    i64 blocks = 0;
    for (i64 i = 0; i < rows; i++) {
        bool same_prompt = i > 0 && prompt_places[order[i]] == prompt_places[order[i - 1]];
        if (!same_prompt || i - starts[blocks - 1] == most) starts[blocks++] = i;
    }
    starts[blocks] = rows;
    return blocks;
}

EXPORT bool decode(const SlotPool *prompts, const SlotPool *sequences, i64 layer, const real *qkv,
                   const Heads *heads, const Slots *where, real *outputs) {
    const i64 *places = where->places, *lengths = where->lengths, rows = where->count;
    const i64 *prompt_places = where->prompt_places, *prompt_lengths = where->prompt_lengths;
    for (i64 row = 0; row < rows; row++) {
        bool fit = fits(prompts, prompt_places[row], prompt_lengths[row]);
        if (!fit || lengths[row] < 0 || !fits(sequences, places[row], lengths[row] + 1))
            return false;
    }
    Heads h = *heads;
    i64 group = group_size(h), order[rows + 1], starts[rows + 1];
    // Few rows make smaller blocks, so that each thread gets several.
    i64 most = min(MAX_QUERIES / group, ceil_div(rows * h.kv_heads, 4 * omp_get_max_threads()));
    i64 blocks = form_blocks(prompt_places, rows, most, order, starts);

#pragma omp parallel for collapse(2) schedule(dynamic)
    for (i64 block = 0; block < blocks; block++) {
        for (i64 kv_head = 0; kv_head < h.kv_heads; kv_head++) {
            const i64 *members = order + starts[block];
            Queries q;
            q.count = 0;
            for (i64 i = 0; i < starts[block + 1] - starts[block]; i++) {
                i64 row = members[i], length = lengths[row];
                add_queries(&q, qkv, h, row, kv_head);
                append(page_at(sequences, h, layer, places[row], kv_head, length), length % PAGE,
                       keys_of(qkv, h, row, kv_head), values_of(qkv, h, row, kv_head), h.dim);
                absorb_pages(&q, i * group, group,
                             page_at(sequences, h, layer, places[row], kv_head, 0), length + 1);
            }
            word *prompt = page_at(prompts, h, layer, prompt_places[*members], kv_head, 0);
            absorb_pages(&q, 0, q.count, prompt, prompt_lengths[*members]);
            finish(&q, h, outputs, NULL);
        }
    }
    return true;
}

// As `PrefillChunk` in kernels/kv_cache.py.
typedef struct {
    i64 place, start, tokens, prompt_place, prompt_length;
} Run;

// Each token meets the same pages in the same order as in `decode`, so a history that is computed
// again has the very keys and values that it had.
// Returns false, having done nothing, if a run does not fit.
EXPORT bool extend(const SlotPool *prompts, const SlotPool *sequences, i64 layer, const real *qkv,
                   const Heads *heads, const i64 *table, i64 count, real *outputs) {
    const Run *runs = (const Run *)table;
    i64 firsts[count + 1], longest = 0;
    firsts[0] = 0;
    for (i64 r = 0; r < count; r++) {
        Run run = runs[r];
        bool fit = fits(prompts, run.prompt_place, run.prompt_length) && run.start >= 0;
        if (!fit || run.tokens < 0 || !fits(sequences, run.place, run.start + run.tokens))
            return false;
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
                    append(page_at(sequences, h, layer, runs[r].place, kv_head, at), at % PAGE,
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
                    absorb_pages(&q, 0, q.count,
                                 page_at(sequences, h, layer, run.place, kv_head, 0), seen_by_all);
                    word *rest = page_at(sequences, h, layer, run.place, kv_head, seen_by_all);
                    for (i64 i = 0; i < tokens; i++)
                        absorb_pages(&q, i * group, group, rest, start + i + 1 - seen_by_all);
                    word *prompt = page_at(prompts, h, layer, run.prompt_place, kv_head, 0);
                    absorb_pages(&q, 0, q.count, prompt, run.prompt_length);
                    finish(&q, h, outputs, NULL);
                }
            }
        }
    }
    return true;
}
