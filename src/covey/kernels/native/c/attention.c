#include "attention.h"

void add_queries(Queries *q, const real *qkv, Heads h, i64 token, i64 kv_head) {
    i64 stride = padded(q->dim = h.dim);
    for (i64 head = kv_head * group_size(h); head < (kv_head + 1) * group_size(h); head++) {
        i64 i = q->count++;
        q->tokens[i] = token;
        q->heads[i] = head;
        q->peaks[i] = -1e30f;  // Not -inf, which would give NaN until a key is visible.
        q->masses[i] = splat(0);
        const real *query = qkv + token * token_size(h) + head * h.dim;
        memcpy(q->values + i * stride, query, h.dim * sizeof(real));
        memset(q->sums + i * stride, 0, stride * sizeof(float));
    }
}

void absorb(Queries *q, i64 first, i64 count, const Keys *keys) {
    _Alignas(64) float scores[MAX_QUERIES][PAGE], decays[MAX_QUERIES];
    _Alignas(64) real weights[MAX_QUERIES][PAGE];
    i64 dim = q->dim, stride = padded(dim), width = keys->stop - keys->start;
    float scale = 1 / sqrtf(dim), *sums = q->sums + first * stride, *peaks = q->peaks + first;
    multiply((Sums){*scores, PAGE}, (Matrix){q->values + first * stride, stride},
             to_score(keys->page, keys->start), count, width, dim, false, NULL);

    for (i64 i = 0; i < count; i++) {
        floats peak = splat(peaks[i]);
        for (i64 j = 0; j < width; j += LANES) {
            ints seen = visible(keys, keys->start + j, q->tokens[first + i]);
            floats score = where(seen, load_floats(scores[i] + j, LANES) * scale, splat(-INFINITY));
            store_floats(scores[i] + j, score, LANES);
            peak = larger(score, peak);
        }
        float highest = max_lanes(peak);
        decays[i] = peaks[i] - highest;
        peaks[i] = highest;
    }
    for (i64 i = 0; i < count; i += LANES)
        store_floats(decays + i, exponential(load_floats(decays + i, count - i)), LANES);

    for (i64 i = 0; i < count; i++) {
        floats mass = q->masses[first + i] * decays[i];
        for (i64 j = 0; j < width; j += LANES) {
            floats weight = exponential(load_floats(scores[i] + j, LANES) - peaks[i]);
            store(weights[i] + j, weight, LANES);
            mass += weight;
        }
        q->masses[first + i] = mass;
        for (float *sum = sums + i * stride; sum < sums + (i + 1) * stride; sum += LANES)
            store_floats(sum, load_floats(sum, LANES) * decays[i], LANES);
    }
    multiply((Sums){sums, stride}, (Matrix){*weights, PAGE}, to_mix(keys->page, dim, keys->start),
             count, dim, width, true, NULL);
}

void finish(const Queries *q, Heads h, real *outputs, float *log_masses) {
    for (i64 i = 0; i < q->count; i++) {
        i64 at = q->tokens[i] * h.heads + q->heads[i];
        float mass = sum_lanes(q->masses[i]);
        store_scaled(outputs + at * h.dim, q->sums + i * padded(h.dim), 1 / mass, h.dim);
        if (log_masses) log_masses[at] = q->peaks[i] + logf(mass);
    }
}
