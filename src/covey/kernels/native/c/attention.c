#include "attention.h"

void add_queries(Queries *q, i64 token, i64 kv_head, i64 window_start) {
    i64 dim = q->spec.dim, stride = padded(dim), group = group_size(q->spec);
    const real *query = q->qkv + token * token_size(q->spec) + kv_head * group * dim;
    for (i64 head = kv_head * group; head < (kv_head + 1) * group; head++, query += dim) {
        i64 i = q->count++;
        q->tokens[i] = q->last_nodes[i] = token;
        q->heads[i] = head;
        q->window_starts[i] = window_start;
        q->max_scores[i] = -1e30f;  // Not -inf, which would give NaN until a key is visible.
        q->sum_exps[i] = splat(0);
        if (q->sinks) {  // A sink is the softmax's first score, and its value is zero.
            if (q->sinks[head] != -INFINITY) q->max_scores[i] = q->sinks[head];
            q->sum_exps[i][0] = 1;
        }
        memcpy(q->vectors + i * stride, query, dim * sizeof(real));
        memset(q->sums + i * stride, 0, stride * sizeof(float));
    }
}

// Near 0, where the formula in e^x cancels, a series keeps the precision that a large cap needs.
INLINE floats hyperbolic_tangent(floats x) {
    floats square = x * x;
    floats series = (square * (62.0f / 2835) - 17.0f / 315) * square + 2.0f / 15;
    series = (series * square - 1.0f / 3) * square * x + x;
    return where(square < 0.0625f, series, 1 - 2 / (exponential(2 * x) + 1));
}

float score_page(const Queries *q, i64 first, i64 count, const Keys *keys, float scores[][PAGE]) {
    i64 stride = padded(q->spec.dim), width = keys->stop - keys->start;
    multiply((Sums){*scores, PAGE}, (Matrix){q->vectors + first * stride, stride},
             to_score(keys->page, keys->start), count, width, q->spec.dim, false, NULL);
    float scale = q->spec.scale, softcap = q->spec.softcap;
    if (!q->spec.window && !softcap) return scale;

    if (softcap) scale /= softcap;
    for (i64 i = 0; i < count; i++) {
        int32_t hidden = q->window_starts[first + i] - (keys->first_key + keys->start);
        for (int32_t j = 0; j < width; j += LANES) {
            floats score = load_floats(scores[i] + j, LANES) * scale;
            if (softcap) score = hyperbolic_tangent(score) * softcap;
            score = where(lane_ids() < hidden - j, splat(-INFINITY), score);
            store_floats(scores[i] + j, score, LANES);
        }
    }
    return 1;
}

void attend_page(Queries *q, i64 first, i64 count, const Keys *keys) {
    _Alignas(64) float scores[MAX_QUERIES][PAGE], decays[MAX_QUERIES];
    _Alignas(64) real weights[MAX_QUERIES][PAGE];
    i64 dim = q->spec.dim, stride = padded(dim), width = keys->stop - keys->start;
    float *sums = q->sums + first * stride, *max_scores = q->max_scores + first;
    float scale = score_page(q, first, count, keys, scores);

    for (i64 i = 0; i < count; i++) {
        floats lane_max = splat(max_scores[i]);
        for (i64 j = 0; j < width; j += LANES) {
            ints seen = visible(keys, keys->start + j, q->last_nodes[first + i]);
            floats score = where(seen, load_floats(scores[i] + j, LANES) * scale, splat(-INFINITY));
            store_floats(scores[i] + j, score, LANES);
            lane_max = larger(score, lane_max);
        }
        float max_score = max_lanes(lane_max);
        decays[i] = max_scores[i] - max_score;
        max_scores[i] = max_score;
    }
    for (i64 i = 0; i < count; i += LANES)
        store_floats(decays + i, exponential(load_floats(decays + i, count - i)), LANES);

    for (i64 i = 0; i < count; i++) {
        floats sum_exp = q->sum_exps[first + i] * decays[i];
        for (i64 j = 0; j < width; j += LANES) {
            floats weight = exponential(load_floats(scores[i] + j, LANES) - max_scores[i]);
            store(weights[i] + j, weight, LANES);
            sum_exp += weight;
        }
        q->sum_exps[first + i] = sum_exp;
        for (float *sum = sums + i * stride; sum < sums + (i + 1) * stride; sum += LANES)
            store_floats(sum, load_floats(sum, LANES) * decays[i], LANES);
    }
    multiply((Sums){sums, stride}, (Matrix){*weights, PAGE}, to_mix(keys->page, dim, keys->start),
             count, dim, width, true, NULL);
}

void write_outputs(const Queries *q, real *outputs, float *logsumexps) {
    AttentionSpec spec = q->spec;
    for (i64 i = 0; i < q->count; i++) {
        i64 at = q->tokens[i] * spec.heads + q->heads[i];
        float sum_exp = sum_lanes(q->sum_exps[i]);
        store_scaled(outputs + at * spec.dim, q->sums + i * padded(spec.dim), 1 / sum_exp,
                     spec.dim);
        if (logsumexps) logsumexps[at] = q->max_scores[i] + logf(sum_exp);
    }
}
