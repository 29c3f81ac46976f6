// Attention over a prefix tree. A block of queries skips the pages that none of them can see.
#include "attention.h"

typedef struct {
    const real *qkv;
    AttentionSpec spec;
    const float *sinks;
    i64 nodes;
    const int32_t *ends, *window_starts;
    const int32_t *lookahead;  // How many of the nodes after it each node attends to.
    word *pages;               // [kv_heads, pages, sides, page_words].
    i64 sides;                 // The backward pass has a second page, with the roles swapped.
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

// window_starts [nodes]: each node's earliest ancestor in its window, which counts depths.
// A node's other ancestors come after that one, so a window can be checked on nodes alone.
EXPORT void find_window_starts(const i64 *depths, const int32_t *ends, i64 nodes, i64 window,
                               int32_t *window_starts) {
    for (i64 root = 0; root < nodes; root = ends[root]) window_starts[root] = root;
    for (i64 parent = 0; parent < nodes; parent++) {
        i64 start = window_starts[parent];
        if (window && depths[parent] + 1 >= window) start++;  // A full window moves one node down.
        for (i64 child = parent + 1; child < ends[parent]; child = ends[child]) {
            while (ends[start] <= child) start = ends[start];
            window_starts[child] = start;
        }
    }
}

static word *page_at(const Tree *t, i64 kv_head, i64 node) {
    i64 index = kv_head * ceil_div(t->nodes, PAGE) + node / PAGE;
    return t->pages + index * t->sides * page_words(t->spec.dim);
}

static void fill_pages(const Tree *t) {
#pragma omp for collapse(2)
    for (i64 kv_head = 0; kv_head < t->spec.kv_heads; kv_head++) {
        for (i64 node = 0; node < t->nodes; node += PAGE) {
            Matrix keys = keys_of(t->qkv, t->spec, node, kv_head);
            Matrix values = values_of(t->qkv, t->spec, node, kv_head);
            word *page = page_at(t, kv_head, node);
            i64 count = min(PAGE, t->nodes - node), dim = t->spec.dim;
            fill_page(page, keys, values, count, dim);
            if (t->sides == 2) fill_page(page + page_words(dim), values, keys, count, dim);
        }
    }
}

static i64 block_nodes(AttentionSpec spec) { return MAX_QUERIES / group_size(spec); }

// Take the block of queries that starts at a node. Returns where the keys that it sees end.
static i64 take_block(Queries *q, const Tree *t, i64 kv_head, i64 first) {
    i64 end = min(first + block_nodes(t->spec), t->nodes);
    init_queries(q, t->spec, t->qkv, t->sinks);
    for (i64 node = first; node < end; node++)
        add_queries(q, node, kv_head, t->window_starts[node]);
    for (i64 i = 0; i < q->count; i++) q->last_nodes[i] += t->lookahead[q->tokens[i]];
    return end + t->lookahead[end - 1];
}

// The part of the page at a node that any of the nodes from `first` to `end` can see, if
// their windows start at `earliest` or later. `stop` is 0 if there is none.
static Keys keys_for(const Tree *t, i64 kv_head, i64 node, i64 earliest, i64 first, i64 end) {
    i64 start = max(0, earliest - node), stop = min(PAGE, end - node);
    while (stop > 0 && t->ends[node + stop - 1] <= first) stop--;
    if (stop <= start) return (Keys){};
    while (start < stop && t->ends[node + start] <= first) start++;
    return (Keys){page_at(t, kv_head, node), start / LANES * LANES, stop, node, t->ends};
}

// `sinks` [heads] may be null.
EXPORT void attend(const real *qkv, const AttentionSpec *layer_spec, const float *sinks,
                   const int32_t *ends, const int32_t *window_starts, const int32_t *lookahead,
                   i64 nodes, word *pages, real *outputs, float *logsumexps) {
    Tree t = {qkv, *layer_spec, sinks, nodes, ends, window_starts, lookahead, pages, 1};
#pragma omp parallel
    {
        fill_pages(&t);
#pragma omp for collapse(2) schedule(dynamic, 4)
        for (i64 kv_head = 0; kv_head < t.spec.kv_heads; kv_head++) {
            for (i64 first = 0; first < nodes; first += block_nodes(t.spec)) {
                Queries q;
                i64 end = take_block(&q, &t, kv_head, first);
                i64 earliest = earliest_key(&q, 0, q.count);
                for (i64 node = earliest / PAGE * PAGE; node < end; node += PAGE) {
                    Keys keys = keys_for(&t, kv_head, node, earliest, first, end);
                    if (keys.stop) attend_page(&q, 0, q.count, &keys);
                }
                write_outputs(&q, outputs, logsumexps);
            }
        }
    }
}

// What the backward pass knows of a block of queries. The query gradients gather in q.sums.
typedef struct {
    Queries q;
    float logsumexps[MAX_QUERIES];
    float deltas[MAX_QUERIES];  // Each output . its gradient.
    _Alignas(64) real grads[MAX_QUERIES * MAX_HEAD_DIM];
    _Alignas(64) real queries_t[MAX_HEAD_DIM][MAX_QUERIES], grads_t[MAX_HEAD_DIM][MAX_QUERIES];
} Backward;

static void take_gradients(Backward *b, AttentionSpec spec, const real *outputs,
                           const real *output_grads, const float *logsumexps) {
    i64 dim = spec.dim, stride = padded(dim);
    for (i64 i = 0; i < b->q.count; i++) {
        i64 at = b->q.tokens[i] * spec.heads + b->q.heads[i];
        floats delta = {};
        for (i64 j = 0; j < dim; j += LANES) {
            floats grad = load(output_grads + at * dim + j, dim - j);
            store(b->grads + i * stride + j, grad, LANES);
            delta += grad * load(outputs + at * dim + j, dim - j);
        }
        b->deltas[i] = sum_lanes(delta);
        b->logsumexps[i] = logsumexps[at];
    }
    transpose(*b->queries_t, MAX_QUERIES, (Matrix){b->q.vectors, stride}, b->q.count, dim);
    transpose(*b->grads_t, MAX_QUERIES, (Matrix){b->grads, stride}, b->q.count, dim);
}

// sink_grads [nodes, heads]: what each query adds to the gradient of its head's sink.
static void write_sink_grads(const Backward *b, float *sink_grads) {
    for (i64 i = 0; i < b->q.count; i++) {
        i64 head = b->q.heads[i];
        float weight = expf(b->q.sinks[head] - b->logsumexps[i]);
        sink_grads[b->q.tokens[i] * b->q.spec.heads + head] = -weight * b->deltas[i];
    }
}

// Add to the queries' gradients, and to the page's: kv_grads [2, dim, PAGE].
static void attend_page_backward(Backward *b, const Keys *keys, float *kv_grads) {
    _Alignas(64) float scores[MAX_QUERIES][PAGE], weight_grads[MAX_QUERIES][PAGE];
    _Alignas(64) real weights[MAX_QUERIES][PAGE], score_grads[MAX_QUERIES][PAGE];
    _Alignas(64) word buffer[MAX_QUERIES / PACK][PAGE];
    i64 count = b->q.count, dim = b->q.spec.dim, stride = padded(dim);
    i64 start = keys->start, width = keys->stop - start;
    word *swapped = keys->page + page_words(dim);
    float scale = b->q.spec.scale, softcap = b->q.spec.softcap;

    float factor = score_page(&b->q, 0, count, keys, scores);
    multiply((Sums){*weight_grads, PAGE}, (Matrix){b->grads, stride}, to_score(swapped, start),
             count, width, dim, false, NULL);
    for (i64 i = 0; i < count; i++) {
        for (i64 j = 0; j < width; j += LANES) {
            ints seen = visible(keys, start + j, b->q.last_nodes[i]);
            floats score = load_floats(scores[i] + j, LANES);
            floats weight = exponential(score * factor - b->logsumexps[i]);
            floats grad = (load_floats(weight_grads[i] + j, LANES) - b->deltas[i]) * scale;
            if (softcap) {
                floats tanh = score * (1 / softcap);
                grad *= larger(splat(0), 1 - tanh * tanh);  // Before the window, a score is -inf.
            }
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
static void join_parts(float *first, i64 parts, i64 apart, AttentionSpec spec, i64 count,
                       real *to) {
    _Alignas(64) real joined[MAX_HEAD_DIM * PAGE];
    for (i64 at = 0; at < spec.dim * PAGE; at += LANES) {
        floats sum = {};
        for (i64 part = 0; part < parts; part++)
            sum += load_floats(first + part * apart + at, LANES);
        store(joined + at, sum, LANES);
    }
    transpose(to, token_size(spec), (Matrix){joined, PAGE}, spec.dim, count);
}

// Each head's blocks are dealt into `parts`, which sum their key and value gradients apart, so
// that no two threads write to one place. kv_grads is [kv_heads, parts, pages, 2, dim, PAGE].
EXPORT void attend_backward(const real *qkv, const AttentionSpec *layer_spec, const float *sinks,
                            const int32_t *ends, const int32_t *window_starts,
                            const int32_t *lookahead, i64 nodes, word *pages, const real *outputs,
                            const float *logsumexps, const real *output_grads, i64 parts,
                            float *kv_grads, real *qkv_grad, float *sink_grads) {
    AttentionSpec spec = *layer_spec;
    Tree t = {qkv, spec, sinks, nodes, ends, window_starts, lookahead, pages, 2};
    i64 part_size = round_up(nodes, PAGE) * 2 * spec.dim, block = block_nodes(spec);
#pragma omp parallel
    {
        fill_pages(&t);
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < spec.kv_heads * parts; task++) {
            float *part_grads = memset(kv_grads + task * part_size, 0, part_size * sizeof(float));
            i64 kv_head = task / parts;
            for (i64 first = task % parts * block; first < nodes; first += parts * block) {
                Backward b;
                i64 end = take_block(&b.q, &t, kv_head, first);
                take_gradients(&b, spec, outputs, output_grads, logsumexps);
                if (sinks) write_sink_grads(&b, sink_grads);
                i64 earliest = earliest_key(&b.q, 0, b.q.count);
                for (i64 node = earliest / PAGE * PAGE; node < end; node += PAGE) {
                    Keys keys = keys_for(&t, kv_head, node, earliest, first, end);
                    if (keys.stop)
                        attend_page_backward(&b, &keys, part_grads + node * 2 * spec.dim);
                }
                for (i64 i = 0; i < b.q.count; i++)
                    store_scaled(
                        qkv_grad + b.q.tokens[i] * token_size(spec) + b.q.heads[i] * spec.dim,
                        b.q.sums + i * padded(spec.dim), 1, spec.dim);
            }
        }
#pragma omp for collapse(2)
        for (i64 node = 0; node < nodes; node += PAGE) {
            for (i64 head = 0; head < 2 * spec.kv_heads; head++) {
                i64 kv_head = head % spec.kv_heads, side = head / spec.kv_heads;
                float *first =
                    kv_grads + kv_head * parts * part_size + (2 * node + side * PAGE) * spec.dim;
                join_parts(first, parts, part_size, spec, min(PAGE, nodes - node),
                           qkv_grad + node * token_size(spec) + (spec.heads + head) * spec.dim);
            }
        }
    }
}
