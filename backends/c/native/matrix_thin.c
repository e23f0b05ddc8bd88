/* Products in which one operand has few lines. Each element of the other is used so few times that packing it would
 * cost more than the arithmetic, so it is read once, where it lies, in the order of its memory. */
#include "matrices.h"

enum {
    DOT_LINES = 4,
    DOT_ROWS = REGISTERS == 32 ? 4 : 3,
    MULTIPLES = 8,
    RUN_VECTORS = REGISTERS / 16,
    BYTES_AHEAD = 1024,
    LONG_RUN = 4096,
    CACHED_BYTES = 262144,
};

/* The few lines, as floats, and their sums. */
typedef struct {
    const float *at;
    int64_t pitch, count;
    float *sums;
    int64_t sums_pitch;
} few_lines;

/* Lanes take their sums from `a` where they do not have this bit, and from `b` where they do. */
KY_INLINE ky_float32 fold_pair(ky_float32 a, ky_float32 b, const int bit) {
    const ky_int32 own = KY_LANE_NUMBERS + (((KY_LANE_NUMBERS & bit) != 0) & KY_LANES);
    return ky_shuffle(a, b, own) + ky_shuffle(a, b, own ^ bit);
}

KY_INLINE void dot_step(ky_float32 totals[][DOT_LINES], const float *const *few, const char *const *many, int64_t k,
                        const int n, const int rows) {
    ky_float32 factors[DOT_ROWS];
#pragma GCC unroll 4
    for (int row = 0; row < rows; row++) factors[row] = (ky_float32)ky_load_32(few[row] + k, n);
#pragma GCC unroll 4
    for (int c = 0; c < DOT_LINES; c++) {
        ky_float32 v = load_floats(many[c] + k * SIZE, n);
#pragma GCC unroll 4
        for (int row = 0; row < rows; row++) totals[row][c] = ky_fma(factors[row], v, totals[row][c]);
    }
}

/* The sums of the lines are `apart` apart. What comes `ahead` of each is asked for, `share` bytes with each step. */
KY_INLINE void dots(few_lines few, const char *const *lines, int64_t apart, int64_t depth, int64_t ahead, int64_t share,
                    const int rows) {
    ky_float32 totals[DOT_ROWS][DOT_LINES] = {0};
    const float *starts[DOT_ROWS];
    const char *const many[] = {lines[0], lines[1], lines[2], lines[3]};
#pragma GCC unroll 4
    for (int row = 0; row < rows; row++) starts[row] = few.at + ky_min(row, few.count - 1) * few.pitch;
    int64_t k = 0;
    for (; k + KY_LANES <= depth; k += KY_LANES, ahead += share) {
#pragma GCC unroll 4
        for (int c = 0; c < DOT_LINES; c++) __builtin_prefetch(many[c] + ahead);
        dot_step(totals, starts, many, k, KY_LANES, rows);
    }
    if (k < depth) dot_step(totals, starts, many, k, depth - k, rows);
#pragma GCC unroll 4
    for (int row = 0; row < rows; row++) {
        if (row >= few.count) break;
        const ky_float32 *its = totals[row];
        ky_float32 total = fold_pair(fold_pair(its[0], its[1], 1), fold_pair(its[2], its[3], 1), 2);
        if (KY_LANES > 8) total += ky_swap_lanes(total, 8 % KY_LANES);
        if (KY_LANES > 4) total += ky_swap_lanes(total, 4 % KY_LANES);
#pragma GCC unroll 4
        for (int c = 0; c < DOT_LINES; c++) few.sums[row * few.sums_pitch + c * apart] = total[c];
    }
}

/* For lines that are dense along the depth. Each quarter of them is read as one long run, which memory serves soonest.
 */
static void by_dots(few_lines few, operand many, int64_t lines, int64_t depth) {
    const int64_t groups = ky_ceil_div(few.count, DOT_ROWS), share = ky_ceil_div(KY_LANES * SIZE, groups);
    const int64_t quarter = ky_ceil_div(lines, DOT_LINES),
                  lead = groups > 1 ? ky_max(many.line, BYTES_AHEAD) : BYTES_AHEAD;
    for (int64_t line = 0; line < quarter; line++, few.sums++) {
        const char *starts[DOT_LINES];
        for (int c = 0; c < DOT_LINES; c++) starts[c] = many.at + ky_min(line + c * quarter, lines - 1) * many.line;
        int64_t ahead = lead;
        for (few_lines rest = few; rest.count > 0; rest.count -= DOT_ROWS, ahead += depth / KY_LANES * share) {
            rest.count == 1   ? dots(rest, starts, quarter, depth, ahead, share, 1)
            : rest.count == 2 ? dots(rest, starts, quarter, depth, ahead, share, 2)
                              : dots(rest, starts, quarter, depth, ahead, share, DOT_ROWS);
            rest.at += DOT_ROWS * few.pitch, rest.sums += DOT_ROWS * few.sums_pitch;
        }
    }
}

/* Adds multiples of `count` runs to the sums of each of the few lines. */
KY_INLINE void add_runs(few_lines few, operand many, int64_t at, int64_t ahead, const int n, const int count,
                        const int vectors) {
    ky_float32 runs[MULTIPLES][RUN_VECTORS];
    if (count > 1 && ahead)
#pragma GCC unroll 16
        for (int place = 0; place < count * vectors; place++)
            if (place % vectors * KY_LANES * SIZE % 64 == 0)
                __builtin_prefetch(moved(many, 0, place / vectors).at + (at + place % vectors * KY_LANES) * SIZE +
                                   ahead);
#pragma GCC unroll 16
    for (int place = 0; place < count * vectors; place++) {
        const int k = place / vectors, v = place % vectors;
        const char *from = many.at + k * many.step + (at + v * KY_LANES) * SIZE;
        runs[k][v] = load_floats(from, n);
    }
    do {
        ky_float32 *out = (ky_float32 *)(few.sums + at), totals[RUN_VECTORS];
#pragma GCC unroll 2
        for (int v = 0; v < vectors; v++) totals[v] = out[v];
#pragma GCC unroll 16
        for (int place = 0; place < count * vectors; place++) {
            const int k = place / vectors, v = place % vectors;
            totals[v] = ky_add_multiple(totals[v], runs[k][v], few.at[k]);
        }
#pragma GCC unroll 2
        for (int v = 0; v < vectors; v++) out[v] = totals[v];
        few.at += few.pitch, few.sums += few.sums_pitch;
    } while (--few.count);
}

/* For lines that lie side by side. */
static void by_multiples(few_lines few, operand many, int64_t lines, int64_t depth) {
    const int64_t whole = lines - lines % (RUN_VECTORS * KY_LANES);
    /* With little arithmetic, long runs are prefetched a little way along. Otherwise the next runs are. */
    const int follows = lines * SIZE >= LONG_RUN && few.count <= 2;
    const int64_t ahead = depth * many.step <= CACHED_BYTES ? 0 : follows ? BYTES_AHEAD : MULTIPLES * many.step;
    __builtin_memset(few.sums, 0, few.count * few.sums_pitch * sizeof *few.sums);
    for (int64_t count; depth; depth -= count, few.at += count, many.at += count * many.step) {
        int64_t at = 0;
        if ((count = depth < MULTIPLES ? 1 : MULTIPLES) > 1) {
            for (; at < whole; at += RUN_VECTORS * KY_LANES)
                add_runs(few, many, at, ahead, KY_LANES, MULTIPLES, RUN_VECTORS);
            for (; at < lines; at += KY_LANES) add_runs(few, many, at, ahead, ky_lanes(lines - at), MULTIPLES, 1);
        }
        for (; at < lines; at += KY_LANES) add_runs(few, many, at, ahead, ky_lanes(lines - at), 1, 1);
    }
}

static void multiply_thin(const matrix_job *job, scratch *own, const block *place) {
    const operand few = job->flipped ? place->right : place->left, many = job->flipped ? place->left : place->right;
    const int64_t count = job->flipped ? place->columns : place->rows,
                  lines = job->flipped ? place->rows : place->columns;
    const int64_t pitch = ky_round_up(lines, LINE), total = count * pitch;
    float *const spare = own->sums + total;
    for (int64_t start = 0; start < job->shape.depth; start += job->slice) {
        const int64_t depth = ky_min(job->slice, job->shape.depth - start);
        few_lines part = {(const float *)moved(few, 0, start).at, few.line / SIZE, count, own->sums, pitch};
        if (SIZE != 4 || few.step != SIZE)
            pack_lines(own->left, part.pitch = DOT_SLICE + LINE, moved(few, 0, start), count, depth),
                part.at = own->left;
        part.sums = start ? spare : own->sums;
        (job->method == BY_DOTS ? by_dots : by_multiples)(part, moved(many, 0, start), lines, depth);
        for (int64_t at = 0; start && at < total; at += KY_LANES)
            *(ky_float32 *)(own->sums + at) += *(ky_float32 *)(spare + at);
    }
    if (!job->flipped) return finish(job, own, place, own->sums, pitch, 0, count, 0, lines);
    for (int64_t line = 0; count > 1 && line < lines; line++)
        for (int64_t k = 0; k < count; k++) spare[line * count + k] = own->sums[k * pitch + line];
    finish(job, own, place, count > 1 ? spare : own->sums, count, 0, lines, 0, count);
}
