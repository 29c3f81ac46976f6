// Softmax over the vocabulary, with no buffer of its size: a row is read again from the cache.
#include "simd.h"

enum { NO_TOKEN = -1, SPAN = 512 };  // Probability is summed one span of tokens at a time.

typedef struct {
    const real *logits;
    i64 size;
    float coldness;  // 1 / temperature.
    float peak;      // The largest logit.
} Row;

INLINE floats load_logits(const Row *row, i64 at) {
    i64 left = row->size - at;
    if (left >= LANES) return load(row->logits + at, LANES);
    return where(lane_ids() < (int32_t)left, load(row->logits + at, left), splat(-INFINITY));
}

// Log-probabilities, but for the log of the row's mass.
INLINE floats log_weights(const Row *row, i64 at) {
    return (load_logits(row, at) - row->peak) * row->coldness;
}

INLINE float logprob(const Row *row, i64 token, float log_mass) {
    if (token < 0 || token >= row->size) return -INFINITY;
    return (load_one(row->logits + token) - row->peak) * row->coldness - log_mass;
}

static float span_peak(const Row *row, i64 start) {
    floats peak = splat(-INFINITY);
    for (i64 at = start; at < min(start + SPAN, row->size); at += LANES)
        peak = larger(load_logits(row, at), peak);
    return max_lanes(peak);
}

// The sum of the weights in a span. Adds the sum of weight * log weight to `moment`.
INLINE float span_mass(const Row *row, i64 start, floats *moment) {
    floats mass = {};
    for (i64 at = start; at < min(start + SPAN, row->size); at += LANES) {
        floats log_weight = log_weights(row, at), weight = exponential(log_weight);
        mass += weight;
        *moment += weight * larger(log_weight, splat(-100));
    }
    return sum_lanes(mass);
}

// chosen [rows, count] for targets [rows, count]. Keeps each row's peak and log mass [rows, 2].
EXPORT void logprobs(const real *logits, const i64 *targets, double temperature, i64 rows, i64 size,
                     i64 count, float *chosen, float *normalizers) {
#pragma omp parallel for if (rows * size > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++) {
        Row row = {logits + r * size, size, 1 / temperature, -INFINITY};
        for (i64 at = 0; at < size; at += SPAN) row.peak = fmaxf(row.peak, span_peak(&row, at));
        double mass = 0;
        for (i64 at = 0; at < size; at += SPAN) mass += span_mass(&row, at, &(floats){});
        float log_mass = log(mass);
        for (i64 i = r * count; i < (r + 1) * count; i++)
            chosen[i] = logprob(&row, targets[i], log_mass);
        normalizers[2 * r] = row.peak;
        normalizers[2 * r + 1] = log_mass;
    }
}

// Write over the logits their gradient: (a token's own - its probability * all) / temperature.
EXPORT void logprobs_backward(real *logits, const i64 *targets, double temperature, i64 rows,
                              i64 size, i64 count, const float *chosen_grad,
                              const float *normalizers) {
#pragma omp parallel for if (rows * size > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++) {
        real *grad = logits + r * size;
        Row row = {grad, size, 1 / temperature, normalizers[2 * r]};
        const i64 *tokens = targets + r * count;
        const float *grads = chosen_grad + r * count, log_mass = normalizers[2 * r + 1];
        float all = 0, at_target[count + 1];
        for (i64 i = 0; i < count; i++) all += tokens[i] == NO_TOKEN ? 0 : grads[i];

        // The two terms nearly cancel at a likely target, so they are joined before rounding.
        for (i64 i = 0; i < count; i++) {
            at_target[i] = -all * expf(logprob(&row, tokens[i], log_mass));
            for (i64 j = 0; j < count; j++) at_target[i] += tokens[j] == tokens[i] ? grads[j] : 0;
        }
        float scale = -all * row.coldness / expf(log_mass);
        for (i64 at = 0; at < size; at += LANES)
            store(grad + at, exponential(log_weights(&row, at)) * scale, size - at);
        for (i64 i = 0; i < count; i++)
            if (0 <= tokens[i] && tokens[i] < size)
                store(grad + tokens[i], splat(at_target[i] * row.coldness), 1);
    }
}

// The `count` likeliest tokens so far, likeliest first, with their logits.
typedef struct {
    i64 *ids;
    float *logits;
    i64 count;
} Head;

static void offer(Head head, i64 id, float logit) {
    i64 i = head.count - 1;
    if (!(logit > head.logits[i])) return;
    for (; i > 0 && logit > head.logits[i - 1]; i--) {
        head.ids[i] = head.ids[i - 1];
        head.logits[i] = head.logits[i - 1];
    }
    head.ids[i] = id;
    head.logits[i] = logit;
}

static void clear(Head head) {
    for (i64 i = 0; i < head.count; i++) head.ids[i] = NO_TOKEN, head.logits[i] = -INFINITY;
}

// The likeliest tokens are no less likely than the lowest of as many spans' peaks.
static void find_head(const Row *row, const float *peaks, Head head) {
    if (!head.count) return;
    clear(head);
    for (i64 at = 0; at < row->size; at += SPAN) offer(head, at, peaks[at / SPAN]);
    float bar = head.logits[head.count - 1];
    clear(head);
    for (i64 start = 0; start < row->size; start += SPAN) {
        if (peaks[start / SPAN] < bar) continue;
        for (i64 at = start; at < min(start + SPAN, row->size); at += LANES) {
            floats logits = load_logits(row, at);
            if (max_lanes(logits) < bar) continue;
            for (int i = 0; i < LANES; i++)
                if (logits[i] >= bar) offer(head, at + i, logits[i]);
            bar = fmaxf(bar, head.logits[head.count - 1]);
        }
    }
}

// The first token whose running mass passes `threshold`; never one of probability 0.
static i64 invert_cdf(const Row *row, const float *masses, double threshold) {
    i64 start = 0, token = 0;
    double before = 0, running = 0;
    for (i64 at = 0; at < row->size && running <= threshold; at += SPAN) {
        if (masses[at / SPAN] > 0) start = at, before = running;
        running += masses[at / SPAN];
    }
    for (i64 at = start; at < min(start + SPAN, row->size); at += LANES) {
        floats weights = exponential(log_weights(row, at));
        for (int i = 0; i < LANES; i++) {
            if (weights[i] > 0) token = at + i;
            if ((before += weights[i]) > threshold) return token;
        }
    }
    return token;
}

EXPORT void sample(const real *logits, const double *uniforms, double temperature, i64 rows,
                   i64 size, i64 top_logprobs, i64 *tokens, float *chosen, float *entropy,
                   i64 *head_ids, float *head_logprobs) {
#pragma omp parallel for if (rows * size > PARALLEL_WORK)
    for (i64 r = 0; r < rows; r++) {
        Row row = {logits + r * size, size, temperature ? 1 / temperature : 1, -INFINITY};
        i64 spans = ceil_div(size, SPAN);
        float peaks[spans], masses[spans];
        for (i64 s = 0; s < spans; s++)
            row.peak = fmaxf(row.peak, peaks[s] = span_peak(&row, s * SPAN));
        double mass = 0;
        floats moment = {};
        for (i64 s = 0; s < spans; s++) mass += masses[s] = span_mass(&row, s * SPAN, &moment);
        float log_mass = log(mass);

        if (temperature) {
            tokens[r] = invert_cdf(&row, masses, uniforms[r] * mass);
        } else {
            find_head(&row, peaks, (Head){tokens + r, &(float){0}, 1});
            tokens[r] = max(tokens[r], 0);
        }
        chosen[r] = logprob(&row, tokens[r], log_mass);
        entropy[r] = log_mass - sum_lanes(moment) / mass;

        Head head = {head_ids + r * top_logprobs, head_logprobs + r * top_logprobs, top_logprobs};
        find_head(&row, peaks, head);
        for (i64 i = 0; i < top_logprobs; i++)
            head.logits[i] = logprob(&row, head.ids[i], log_mass);
    }
}
