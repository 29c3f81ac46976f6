#include "product.h"

// A tile of the result is summed in registers.
#if LANES == 16 || defined __aarch64__
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
enum { TILE_ROWS = 6, MAX_STEPS = 384 };

// sums + a . b, for the PACK values in each lane.
INLINE floats dot(floats sums, words a, words b) {
#if !defined BFLOAT16 && defined __FMA__
    // Left to itself, GCC fuses these in some tile sizes only, so a row would depend on its batch.
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#elif !defined BFLOAT16
    return sums + (floats)a * (floats)b;
#elif defined __AVX512BF16__
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    sums += (floats)(a << 16) * (floats)(b << 16);
    return sums + (floats)(a & 0xffff0000) * (floats)(b & 0xffff0000);
#endif
}

// sums + a . b, for the four bytes in each lane, with sums that are really int32.
INLINE floats dot_int8(floats sums, words a, words b) {
#ifdef __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined __AVX2__ && LANES == 8
    // vpmaddubsw would saturate, so the even and the odd bytes are multiplied as 16-bit values.
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    typedef uint16_t pairs __attribute__((vector_size(4 * LANES)));
    ints even, odd;
    __asm__("vpmaddwd %2, %1, %0" : "=x"(even) : "x"((pairs)a & 255), "x"((shorts)b << 8 >> 8));
    __asm__("vpmaddwd %2, %1, %0" : "=x"(odd) : "x"((pairs)a >> 8), "x"((shorts)b >> 8));
    sums = (floats)((ints)sums + even + odd);
#else
    for (int shift = 0; shift < 32; shift += 8)
        sums = (floats)((ints)sums + (ints)(a << shift >> 24) * ((ints)(b << shift) >> 24));
#endif
    return sums;
}

// The first or the second bfloat16 in each lane, as float32.
INLINE words unpair(words pairs, bool second) { return second ? pairs & 0xffff0000 : pairs << 16; }

// What b holds: the same type as a, bytes, or bfloat16 for an a of float32.
typedef enum { SAME, INT8, HALVED } Format;

// The words of a that one word of b multiplies.
INLINE int words_a_step(Format format) { return format == HALVED ? 2 : 1; }

typedef struct {
    Sums c;
    const char *a;
    i64 a_stride;  // In bytes.
    Packed b;
    i64 steps;  // The depth, in words of b.
    bool add;
    Format format;
    const char *upcoming;  // Memory to fetch meanwhile, `pace` bytes at each step.
    i64 pace;
} Tile;

INLINE void sum_tile(const Tile *t, int rows, int vectors, Format format) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    Sums c = t->c;
    EACH(r, rows)
        EACH(v, vectors)
            sums[r][v] = t->add ? load_floats(c.at + r * c.stride + v * LANES, LANES) : splat(0);

    const char *a = t->a, *upcoming = t->upcoming;
    const word *b = t->b.at;
    for (i64 steps = t->steps; steps; steps--, b += t->b.stride) {
        __builtin_prefetch(upcoming += t->pace, 0, 2);
        for (i64 more = LINE; LANES == 16 && more < t->pace; more += LINE)
            __builtin_prefetch(upcoming + more, 0, 2);
        // A wide tile waits for the next tile's rows, and a narrow one for its own strip of b.
        if (LANES == 16) __builtin_prefetch(a + (rows + (steps & 7)) * t->a_stride, 0, 2);
        else __builtin_prefetch(b + 8 * t->b.stride, 0, 3);
        EACH(half, words_a_step(format)) {
            words columns[TILE_VECTORS];
            EACH(v, vectors) {
                columns[v] = READ(words, b + v * LANES, LANES);
                if (format == HALVED) columns[v] = unpair(columns[v], half);
            }
            EACH(r, rows) {
                uint32_t values;
                memcpy(&values, a + r * t->a_stride, sizeof values);
                words row = values + (words){};
                EACH(v, vectors)
                    sums[r][v] = (format == INT8 ? dot_int8 : dot)(sums[r][v], row, columns[v]);
            }
            a += sizeof(word);
        }
    }

    EACH(r, rows)
        EACH(v, vectors) store_floats(c.at + r * c.stride + v * LANES, sums[r][v], LANES);
}

// Only loops of constant length keep their sums in registers, so each size is compiled apart.
INLINE void sum_any_rows(const Tile *t, int rows, int vectors, Format format) {
    switch (rows) {
        case 1: return sum_tile(t, 1, vectors, format);
        case 2: return sum_tile(t, 2, vectors, format);
        case 3: return sum_tile(t, 3, vectors, format);
        case 4: return sum_tile(t, 4, vectors, format);
        case 5: return sum_tile(t, 5, vectors, format);
        case 6: return sum_tile(t, 6, vectors, format);
    }
}

INLINE void sum_any_size(const Tile *t, int rows, int vectors, Format format) {
    if (vectors >= TILE_VECTORS) sum_any_rows(t, rows, TILE_VECTORS, format);
    else if (vectors == 1) sum_any_rows(t, rows, 1, format);
    else if (TILE_VECTORS == 4 && vectors == 2) sum_any_rows(t, rows, 2, format);
    else if (TILE_VECTORS == 4) sum_any_rows(t, rows, 3, format);
}

static void sum_any_tile(const Tile *t, int rows, int vectors) {
    if (t->format == INT8) sum_any_rows(t, rows, TILE_VECTORS, INT8);
    else if (PACK == 1 && t->format == HALVED) sum_any_size(t, rows, vectors, HALVED);
    else sum_any_size(t, rows, vectors, SAME);
}

// Fetches all of a `Soon` in a given number of equal turns.
typedef struct {
    const Soon *soon;
    i64 run, offset, lines_a_turn;
} Fetcher;

INLINE Fetcher fetch_in(const Soon *soon, i64 turns) {
    i64 lines = 0;
    for (const Soon *s = soon; s; s = s->also) lines += s->runs * ceil_div(s->bytes, LINE);
    return (Fetcher){soon, 0, 0, lines ? ceil_div(lines, turns) : 0};
}

INLINE void fetch_some(Fetcher *f) {
    for (i64 left = f->lines_a_turn; left && f->soon; left--) {
        __builtin_prefetch(f->soon->at + f->run * f->soon->stride + f->offset, 0, 2);
        if ((f->offset += LINE) < f->soon->bytes) continue;
        f->offset = 0;
        if (++f->run >= f->soon->runs) f->run = 0, f->soon = f->soon->also;
    }
}

INLINE void sum_tiles(Sums c, const char *a, i64 a_stride, Packed b, i64 rows, i64 width, i64 steps,
                      bool add, Format format, const Soon *soon) {
    i64 tiles = ceil_div(rows, TILE_ROWS), strips = ceil_div(width, TILE_VECTORS * LANES);
    Fetcher fetcher = fetch_in(soon, tiles * strips * ceil_div(max(steps, 1), MAX_STEPS));
    Tile t = {.c.stride = c.stride, .a_stride = a_stride, .b.stride = b.stride, .format = format};
    t.pace = ceil_div(min(b.stride, PANEL) * sizeof(word), max(tiles, 1));
    if (LANES < 16) t.pace = min(t.pace, LINE);
    for (i64 step = 0; step < steps; step += MAX_STEPS) {
        t.steps = min(MAX_STEPS, steps - step);
        t.add = add || step;
        // What lies after this part of b is usually needed next. The tiles share fetching it.
        // A lone tile is waiting for this very part, so it looks only a little ahead.
        i64 ahead = LANES == 16 && tiles == 1 ? 16 : t.steps;
        t.upcoming = (const char *)(b.at + (step + ahead) * b.stride);
        for (i64 left = tiles, r = 0; left; left--) {
            // The last tiles share their rows, since a thin tile is slow.
            i64 tile_rows = left > 3 ? TILE_ROWS : ceil_div(rows - r, left);
            for (i64 j = 0; j < width; j += TILE_VECTORS * LANES) {
                t.c.at = c.at + r * c.stride + j;
                t.a = a + r * a_stride + step * words_a_step(format) * sizeof(word);
                t.b.at = b.at + step * b.stride + j;
                fetch_some(&fetcher);
                sum_any_tile(&t, tile_rows, ceil_div(width - j, LANES));
            }
            t.upcoming += t.pace * t.steps;
            r += tile_rows;
        }
    }
}

// The last step of an odd depth, where b has half a word.
static void sum_last_step(Sums c, Matrix a, Packed b, i64 rows, i64 width, bool add) {
    for (i64 r = 0; r < rows; r++) {
        uint32_t value = 0;
        memcpy(&value, a.at + r * a.stride, sizeof(real));
        for (i64 j = 0; j < width; j += LANES) {
            float *at = c.at + r * c.stride + j;
            floats sums = add ? load_floats(at, LANES) : splat(0);
            words pairs = READ(words, b.at + j, LANES);
            words first = b.halved ? unpair(pairs, false) : pairs & 0xffff;
            store_floats(at, dot(sums, value + (words){}, first), LANES);
        }
    }
}

void multiply(Sums c, Matrix a, Packed b, i64 rows, i64 width, i64 depth, bool add,
              const Soon *soon) {
    i64 pack = values_a_word(b.halved), steps = depth / pack;
    sum_tiles(c, (const char *)a.at, a.stride * sizeof(real), b, rows, width, steps, add,
              b.halved ? HALVED : SAME, soon);
    if (depth % pack) {
        a.at += depth - 1;
        b.at += steps * b.stride;
        sum_last_step(c, a, b, rows, width, add || steps);
    }
}

void multiply_int8(Sums c, const uint8_t *a, Packed b, i64 rows, i64 depth, const Soon *soon) {
    sum_tiles(c, (const char *)a, depth, b, rows, PANEL, depth / 4, false, INT8, soon);
}
