/* Lays out the operands of an IntegerMatMul, whose right one is known only as it runs. */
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
