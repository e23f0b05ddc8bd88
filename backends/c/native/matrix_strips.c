/* The inner loops for a strip of rows by a panel. Each slice is summed from zero and then added, which keeps long sums
 * accurate. */
#include "matrices.h"

/* The panel that comes next. Every `gap` steps, four of its cache lines are asked for, `apart` bytes apart, so that
 * weights arrive from main memory while the last ones are being used. After each `run` of those comes a jump. */
typedef struct {
    const char *at;
    int64_t apart, step, run, jump, gap, wait, rest;
} lookahead;

/* Gives the steps until the next time. Being volatile keeps all this out of the registers, which the strips need. */
KY_INLINE int64_t look_ahead(volatile lookahead *ahead) {
    const char *const at = ahead->at;
    const int64_t apart = ahead->apart;
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++) __builtin_prefetch(at + k * apart, 0, 2);
    ahead->at = at + ahead->step;
    if (__builtin_expect(!--ahead->rest, 0)) ahead->at += ahead->jump, ahead->rest = ahead->run;
    return ahead->gap;
}

/* What all the strips of a panel have in common. Distances are in words: `step` along the right operand's depth, and
 * `apart` from one LINE of its columns to the next. */
typedef struct {
    int64_t left_pitch, step, apart, depth, pitch;
    int add;
    lookahead ahead;
} sweep;

typedef ky_float32 multiply_add(ky_float32 total, ky_float32 v, float factor);

KY_INLINE void multiply(float *sums, const float *left, const float *right, int count, sweep *work, const int rows,
                        const int vectors, multiply_add *const add_product) {
    ky_float32 totals[STRIP][8] = {0};
    const float *ends[STRIP];
    const int64_t step = work->step, apart = work->apart, left_pitch = work->left_pitch;
    int64_t wait = work->ahead.wait;
    /* The compiler would spend a register on each multiple of `apart`, and has none to spare. */
    const float *upper = right + 2 * apart;
    __asm__("" : "+r"(upper));
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) ends[row] = left + ky_min(row, count - 1) * left_pitch + work->depth;
    for (int64_t k = -work->depth; k; k++, right += step, upper += step) {
        if (__builtin_expect(!--wait, 0)) wait = look_ahead(&work->ahead);
        /* The next strip's rows take turns. With narrower vectors a step is too short to hide this. */
        if (KY_LANES == 16 && rows * vectors >= 20)
            __builtin_prefetch(ends[rows - 1] + ((k & 7) + 1) * left_pitch + k, 0, 2);
        ky_float32 columns[8];
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) {
            const int line = v * KY_LANES / LINE;
            columns[v] = (ky_float32)KY_WHOLE(32, (line < 2 ? right : upper) + line % 2 * apart + v * KY_LANES % LINE);
        }
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
            const float factor = ends[row][k];
#pragma GCC unroll 8
            for (int v = 0; v < vectors; v++) totals[row][v] = add_product(totals[row][v], columns[v], factor);
        }
    }
    work->ahead.wait = wait;
    const int64_t pitch = work->pitch, add = work->add;
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
        ky_float32 *out = (ky_float32 *)(sums + row * pitch);
        if (row >= count) break;
        if (add)
#pragma GCC unroll 8
            for (int v = 0; v < vectors; v++) totals[row][v] += out[v];
#pragma GCC unroll 8
        for (int v = 0; v < vectors; v++) out[v] = totals[row][v];
    }
}

typedef void strip_function(float *sums, const float *left, const float *right, int count, sweep *work);

/* A function for each number of vectors and of rows, and one for a lone row, which can take more columns. */
enum { ROW_VECTORS = KY_LANES == 16 ? 4 : 8 };
typedef struct {
    strip_function *strips[4][STRIP], *row;
} strip_table;

#define STRIP_OF(op, rows, vectors)                                                                                   \
    static void op##_##rows##_##vectors(float *sums, const float *left, const float *right, int count, sweep *work) { \
        multiply(sums, left, right, count, work, rows, vectors, op);                                                  \
    }
#define NARROW_STRIPS(op, v) STRIP_OF(op, 3, v) STRIP_OF(op, 6, v)
#define NARROW_ROW(op, v) {op##_3_##v, op##_3_##v, op##_3_##v, op##_6_##v, op##_6_##v, op##_6_##v}
#define WIDE_STRIPS(op, v) STRIP_OF(op, 2, v) STRIP_OF(op, 4, v) STRIP_OF(op, 5, v) STRIP_OF(op, 6, v)
#define WIDE_ROW(op, v) {op##_2_##v, op##_2_##v, op##_4_##v, op##_4_##v, op##_5_##v, op##_6_##v}

STRIP_OF(ky_add_multiple, 1, ROW_VECTORS)
NARROW_STRIPS(ky_add_multiple, 1)
#if REGISTERS == 32
NARROW_STRIPS(ky_add_multiple, 2)
NARROW_STRIPS(ky_add_multiple, 3)
WIDE_STRIPS(ky_add_multiple, 4)
static const strip_table float_strips = {{NARROW_ROW(ky_add_multiple, 1), NARROW_ROW(ky_add_multiple, 2),
                                          NARROW_ROW(ky_add_multiple, 3), WIDE_ROW(ky_add_multiple, 4)},
                                         ky_add_multiple_1_ROW_VECTORS};
#else
WIDE_STRIPS(ky_add_multiple, 2)
static const strip_table float_strips = {{NARROW_ROW(ky_add_multiple, 1), WIDE_ROW(ky_add_multiple, 2)},
                                         ky_add_multiple_1_ROW_VECTORS};
#endif

static void multiply_strip(const strip_table *table, float *sums, const float *left, const float *right, int rows,
                           int64_t columns, sweep *work) {
    for (int64_t at = 0, vectors; at < columns; at += vectors * KY_LANES) {
        const int64_t wanted = ky_ceil_div(columns - at, KY_LANES);
        const int alone = rows == 1 && wanted >= ROW_VECTORS;
        vectors = alone ? ROW_VECTORS : ky_min(wanted, VECTORS);
        (alone ? table->row : table->strips[vectors - 1][rows - 1])(
            sums + at, left, right + at / LINE * work->apart + at % LINE, rows, work);
    }
}
