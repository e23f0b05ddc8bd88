/* Lays operands out as the code runs: those of an IntegerMatMul, and weights that the short dot product cannot take. */
#include "integers.h"
#include "transposes.h"

/* Where the rows of a matrix's left operand cannot be read as they lie. Their padding is the zero point. */
static void copy_rows(const integer_job *job, uint8_t *to, const uint8_t *from, int64_t rows) {
    const geometry *shape = &job->shape->product;
    const int64_t depth = shape->depth, apart = shape->left_depth;
    for (; rows--; to += job->pitch, from += shape->left_row) {
        __builtin_memset(to + job->pitch - 4, job->zero, 4);
        if (apart == 1)
            __builtin_memcpy(to, from, depth);
        else
            for (int64_t k = 0; k < depth; k++) to[k] = from[k * apart];
    }
}

/* Each of these makes `n` columns of a panel's steps, but for a last one that is not whole. */
static void pack_lines(ky_int32 *to, const char *from, int64_t apart, int64_t steps, int n) {
    for (; steps--; to += PANEL_VECTORS) {
        ky_int32 word = {0};
        UNROLLED for (int byte = 0; byte < 4; byte++, from += apart) word |= widened(from, n) << 8 * byte;
        *to = word;
    }
}

static void pack_columns(ky_int32 *to, const char *from, int64_t apart, int64_t steps, int n) {
    for (int64_t step = 0; step < steps; step += KY_LANES) {
        ky_int32 square[KY_LANES];
        const int count = ky_lanes(steps - step);
#pragma GCC unroll 16
        for (int lane = 0; lane < KY_LANES; lane++)
            square[lane] = ky_load_32(from + ky_min(lane, n - 1) * apart + 4 * step, count);
        ky_transpose(square);
#pragma GCC unroll 16
        for (int k = 0; k < KY_LANES; k++)
            if (k < count) to[(step + k) * PANEL_VECTORS] = square[k];
    }
}

static void pack_panels(const integer_job *job, char *panels, const char *matrix, int64_t first, int64_t columns) {
    const geometry *shape = &job->shape->product;
    const int64_t steps = shape->depth / 4, down = shape->right_depth, along = shape->right_column;
    const int spare = shape->depth % 4, flip = job->flip;
    for (int64_t at = 0; at < columns; at += KY_LANES) {
        ky_int32 *header = (ky_int32 *)(panels + at / PANEL * shape->panel_bytes + at % PANEL * 4);
        ky_int32 *words = header + 2 * PANEL_VECTORS, sum = {0}, last = {0};
        const char *from = matrix + (first + at) * along;
        const int n = ky_lanes(columns - at);
        along == 1 ? pack_lines(words, from, down, steps, n) : pack_columns(words, from, along, steps, n);
        for (int byte = 0; byte < spare; byte++)
            for (int lane = 0; lane < n; lane++)
                last[lane] |= (uint8_t)(from[lane * along + (4 * steps + byte) * down] ^ flip) << 8 * byte;
        const ky_int32 ones = ky_splat_int32(0x01010101), flips = ky_splat_int32(flip * 0x01010101u);
        for (int64_t step = 0; step < steps; step++) sum = dot(sum, ones, words[step * PANEL_VECTORS] ^= flips, PAIRED);
        if (spare || !steps) sum = dot(sum, ones, words[steps * PANEL_VECTORS] = last, PAIRED);
        const ky_int32 zeros = job->zero_step ? widened(job->zeros + first + at, n) : ky_splat_int32(*job->zeros);
        header[0] = sum, header[PANEL_VECTORS] = (zeros ^ flip) << 24 >> 24;
    }
}

enum { SPLIT_TOGETHER = KY_LANES == PANEL ? 2 : 1 }; /* panels */

/* A split panel has room for twice its steps. Then come their places in a row, and after the last the row's length. */
KY_INLINE int64_t split_pitch(int64_t steps) { return HEADER + 2 * steps * STEP + ky_round_up(8 * steps + 4, STEP); }
KY_INLINE int32_t *places_in(const char *panel, int64_t steps) {
    return (int32_t *)(panel + HEADER + 2 * steps * STEP);
}

KY_INLINE void copy_line(char *to, int64_t to_pitch, const char *from, int64_t pitch, int vectors, int32_t mask) {
    for (int v = 0; v < vectors; v++)
        KY_WHOLE(32, to + v / PANEL_VECTORS * to_pitch + v % PANEL_VECTORS * sizeof(ky_int32)) =
            in_panels(from, pitch, v) & mask;
}

/* A step in which a pair of weights might saturate becomes one of its even weights, and one of its odd ones. In
 * trained weights, few are large enough. */
static void split_panels(char *to, const char *from, int64_t pitch, int64_t panels, int64_t steps) {
    const int64_t apart = split_pitch(steps);
    for (; panels > 0; panels -= SPLIT_TOGETHER, to += SPLIT_TOGETHER * apart, from += SPLIT_TOGETHER * pitch) {
        const int vectors = (panels < SPLIT_TOGETHER ? 1 : SPLIT_TOGETHER) * PANEL_VECTORS;
        int32_t *places = places_in(to, steps);
        int64_t made = 0;
        for (int at = 0; at < HEADER; at += STEP) copy_line(to + at, apart, from + at, pitch, vectors, -1);
        for (int64_t step = 0; step < steps; step++) {
            const char *line = from + HEADER + step * STEP;
            ky_bool large = {0};
            for (int v = 0; v < vectors; v++) {
                const halves pairs = (halves)in_panels(line, pitch, v), sums = (pairs << 8 >> 8) + (pairs >> 8);
                large |= (ky_bool)((unsigned_halves)(sums + 128) > 256);
            }
            const int splits = !!ky_any(large != 0);
            copy_line(to + HEADER + made * STEP, apart, line, pitch, vectors, splits ? 0x00ff00ff : -1);
            copy_line(to + HEADER + (made + 1) * STEP, apart, line, pitch, vectors, ~0x00ff00ff);
            places[made] = places[made + 1] = 4 * step, made += 1 + splits;
        }
        places[made] = 4 * steps;
    }
}
