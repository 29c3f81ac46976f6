// Attention over a prefix tree. Pages that hold no ancestor of a block's queries are skipped.
#include "attention.h"

typedef struct {
    const real *qkv;
    Heads h;
    i64 nodes;
    const int32_t *ends;
    word *pages;  // [kv_heads, pages, sides, page_words].
    i64 sides;    // The backward pass has a second page, with the roles swapped.
} Tree;

// ends [nodes, rounded up to pages]: where each node's descendants end.
EXPORT void find_ends(const i64 *depths, i64 nodes, int32_t *ends) {
    for (i64 node = nodes; node % PAGE; node++) ends[node] = 0;
    for (i64 node = nodes - 1; node >= 0; node--) {
        i64 end = node + 1;
        while (end < nodes && depths[end] > depths[node]) end = ends[end];
        ends[node] = end;
    }
}

static word *page_at(const Tree *t, i64 kv_head, i64 node) {
    i64 index = kv_head * ceil_div(t->nodes, PAGE) + node / PAGE;
    return t->pages + index * t->sides * page_words(t->h.dim);
}

static void fill_pages(const Tree *t) {
#pragma omp for collapse(2)
    for (i64 kv_head = 0; kv_head < t->h.kv_heads; kv_head++) {
        for (i64 node = 0; node < t->nodes; node += PAGE) {
            Matrix keys = keys_of(t->qkv, t->h, node, kv_head);
            Matrix values = values_of(t->qkv, t->h, node, kv_head);
            word *page = page_at(t, kv_head, node);
            i64 count = min(PAGE, t->nodes - node), dim = t->h.dim;
            fill_page(page, keys, values, count, dim);
            if (t->sides == 2) fill_page(page + page_words(dim), values, keys, count, dim);
        }
    }
}

static i64 block_nodes(Heads h) { return MAX_QUERIES / group_size(h); }

// Take the block of queries that starts at a node. Returns where it ends.
static i64 take_block(Queries *q, const Tree *t, i64 kv_head, i64 first) {
    i64 end = min(first + block_nodes(t->h), t->nodes);
    q->count = 0;
    for (i64 node = first; node < end; node++) add_queries(q, t->qkv, t->h, node, kv_head);
    return end;
}

// The part of the page at a node that any of the nodes from `first` to `end` can see.
static Keys keys_for(const Tree *t, i64 kv_head, i64 node, i64 first, i64 end) {
    i64 start = 0, stop = min(PAGE, end - node);
    while (stop > 0 && t->ends[node + stop - 1] <= first) stop--;
    while (start < stop && t->ends[node + start] <= first) start++;
    return (Keys){page_at(t, kv_head, node), start / LANES * LANES, stop, node, t->ends};
}

EXPORT void attend(const real *qkv, const Heads *heads, const int32_t *ends, i64 nodes, word *pages,
                   real *outputs, float *log_masses) {
    Tree t = {qkv, *heads, nodes, ends, pages, 1};
#pragma omp parallel
    {
        fill_pages(&t);
#pragma omp for collapse(2) schedule(dynamic, 4)
        for (i64 kv_head = 0; kv_head < t.h.kv_heads; kv_head++) {
            for (i64 first = 0; first < nodes; first += block_nodes(t.h)) {
                Queries q;
                i64 end = take_block(&q, &t, kv_head, first);
                for (i64 node = 0; node < end; node += PAGE) {
                    Keys keys = keys_for(&t, kv_head, node, first, end);
                    if (keys.stop) absorb(&q, 0, q.count, &keys);
                }
                finish(&q, t.h, outputs, log_masses);
            }
        }
    }
}

// What the backward pass knows of a block of queries. The query gradients gather in q.sums.
typedef struct {
    Queries q;
    float log_masses[MAX_QUERIES];
    float overlaps[MAX_QUERIES];  // Each output . its gradient.
    _Alignas(64) real grads[MAX_QUERIES * MAX_HEAD_DIM];
    _Alignas(64) real queries_t[MAX_HEAD_DIM][MAX_QUERIES], grads_t[MAX_HEAD_DIM][MAX_QUERIES];
} Backward;

static void take_gradients(Backward *b, Heads h, const real *outputs, const real *output_grads,
                           const float *log_masses) {
    i64 dim = h.dim, stride = padded(dim);
    for (i64 i = 0; i < b->q.count; i++) {
        i64 at = b->q.tokens[i] * h.heads + b->q.heads[i];
        floats overlap = {};
        for (i64 j = 0; j < dim; j += LANES) {
            floats grad = load(output_grads + at * dim + j, dim - j);
            store(b->grads + i * stride + j, grad, LANES);
            overlap += grad * load(outputs + at * dim + j, dim - j);
        }
        b->overlaps[i] = sum_lanes(overlap);
        b->log_masses[i] = log_masses[at];
    }
    transpose(*b->queries_t, MAX_QUERIES, (Matrix){b->q.values, stride}, b->q.count, dim);
    transpose(*b->grads_t, MAX_QUERIES, (Matrix){b->grads, stride}, b->q.count, dim);
}

// Add to the queries' gradients, and to the page's: kv_grads [2, dim, PAGE].
static void absorb_backward(Backward *b, const Keys *keys, float *kv_grads) {
    _Alignas(64) float scores[MAX_QUERIES][PAGE], weight_grads[MAX_QUERIES][PAGE];
    _Alignas(64) real weights[MAX_QUERIES][PAGE], score_grads[MAX_QUERIES][PAGE];
    _Alignas(64) word buffer[MAX_QUERIES / PACK][PAGE];
    i64 count = b->q.count, dim = b->q.dim, stride = padded(dim);
    i64 start = keys->start, width = keys->stop - start;
    word *swapped = keys->page + page_words(dim);
    float scale = 1 / sqrtf(dim);

    multiply((Sums){*scores, PAGE}, (Matrix){b->q.values, stride}, to_score(keys->page, start),
             count, width, dim, false, NULL);
    multiply((Sums){*weight_grads, PAGE}, (Matrix){b->grads, stride}, to_score(swapped, start),
             count, width, dim, false, NULL);
    for (i64 i = 0; i < count; i++) {
        for (i64 j = 0; j < width; j += LANES) {
            ints seen = visible(keys, start + j, b->q.tokens[i]);
            floats weight =
                exponential(load_floats(scores[i] + j, LANES) * scale - b->log_masses[i]);
            floats grad = (load_floats(weight_grads[i] + j, LANES) - b->overlaps[i]) * scale;
            store(weights[i] + j, where(seen, weight, splat(0)), LANES);
            store(score_grads[i] + j, where(seen, weight * grad, splat(0)), LANES);
        }
    }
    multiply((Sums){b->q.sums, stride}, (Matrix){*score_grads, PAGE}, to_mix(swapped, dim, start),
             count, dim, width, true, NULL);

    Packed packed = {*buffer, PAGE};
    pack(packed, (Matrix){*score_grads, PAGE}, count, round_up(width, LANES));
    multiply((Sums){kv_grads + start, PAGE}, (Matrix){*b->queries_t, MAX_QUERIES}, packed, dim,
             width, count, true, NULL);
    pack(packed, (Matrix){*weights, PAGE}, count, round_up(width, LANES));
    multiply((Sums){kv_grads + dim * PAGE + start, PAGE}, (Matrix){*b->grads_t, MAX_QUERIES},
             packed, dim, width, count, true, NULL);
}

// Sum the parts' [dim, PAGE] gradients, which lie `apart`, into rows of qkv_grad.
static void join_parts(float *first, i64 parts, i64 apart, Heads h, i64 count, real *to) {
    _Alignas(64) real joined[MAX_HEAD_DIM * PAGE];
    for (i64 at = 0; at < h.dim * PAGE; at += LANES) {
        floats sum = {};
        for (i64 part = 0; part < parts; part++)
            sum += load_floats(first + part * apart + at, LANES);
        store(joined + at, sum, LANES);
    }
    transpose(to, token_size(h), (Matrix){joined, PAGE}, h.dim, count);
}

// Each head's blocks are dealt into `parts`, which sum their key and value gradients apart, so
// that no two threads write to one place. kv_grads is [kv_heads, parts, pages, 2, dim, PAGE].
EXPORT void attend_backward(const real *qkv, const Heads *heads, const int32_t *ends, i64 nodes,
                            word *pages, const real *outputs, const float *log_masses,
                            const real *output_grads, i64 parts, float *kv_grads, real *qkv_grad) {
    Heads h = *heads;
    Tree t = {qkv, h, nodes, ends, pages, 2};
    i64 part_size = round_up(nodes, PAGE) * 2 * h.dim, block = block_nodes(h);
#pragma omp parallel
    {
        fill_pages(&t);
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < h.kv_heads * parts; task++) {
            float *own = memset(kv_grads + task * part_size, 0, part_size * sizeof(float));
            i64 kv_head = task / parts;
            for (i64 first = task % parts * block; first < nodes; first += parts * block) {
                Backward b;
                i64 end = take_block(&b.q, &t, kv_head, first);
                take_gradients(&b, h, outputs, output_grads, log_masses);
                for (i64 node = 0; node < end; node += PAGE) {
                    Keys keys = keys_for(&t, kv_head, node, first, end);
                    if (keys.stop) absorb_backward(&b, &keys, own + node * 2 * h.dim);
                }
                for (i64 i = 0; i < b.q.count; i++)
                    store_scaled(qkv_grad + b.q.tokens[i] * token_size(h) + b.q.heads[i] * h.dim,
                                 b.q.sums + i * padded(h.dim), 1, h.dim);
            }
        }
#pragma omp for collapse(2)
        for (i64 node = 0; node < nodes; node += PAGE) {
            for (i64 head = 0; head < 2 * h.kv_heads; head++) {
                i64 kv_head = head % h.kv_heads, side = head / h.kv_heads;
                float *first =
                    kv_grads + kv_head * parts * part_size + (2 * node + side * PAGE) * h.dim;
                join_parts(first, parts, part_size, h, min(PAGE, nodes - node),
                           qkv_grad + node * token_size(h) + (h.heads + head) * h.dim);
            }
        }
    }
}
