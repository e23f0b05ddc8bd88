/* Brings a matrix product's operands into the form that the inner loops read: dense floats. */
#include "matrices.h"
#include "transposes.h"

static void fetch_run(float *to, const char *from, int64_t count) {
    for (; count >= KY_LANES; count -= KY_LANES, to += KY_LANES, from += KY_LANES * SIZE)
        ky_store(float32, 32, to, load_floats(from, KY_LANES), KY_LANES);
    if (count) ky_store(float32, 32, to, load_floats(from, count), count);
}

KY_INLINE void transpose_square(float *to, int64_t pitch, const char *from, int64_t apart, const int floats) {
    ky_int32 square[KY_LANES];
#pragma GCC unroll 16
    for (int run = 0; run < KY_LANES; run++, from += apart)
        square[run] = floats ? KY_WHOLE(32, from) : (ky_int32)load_floats(from, KY_LANES);
    ky_transpose(square);
#pragma GCC unroll 16
    for (int k = 0; k < KY_LANES; k++, to += pitch) *(ky_int32 *)to = square[k];
}

static __attribute__((noinline)) void transpose_words(float *to, int64_t pitch, const void *from, int64_t apart) {
    transpose_square(to, pitch, from, apart, 1);
}

/* At most a vector's worth of runs, `apart` bytes apart: element k of each goes to row k. Whole squares are written. */
static void transpose_runs(float *to, int64_t pitch, const char *from, int64_t apart, int runs, int64_t count) {
    for (int64_t k = 0; k < count; k += KY_LANES, to += KY_LANES * pitch, from += KY_LANES * SIZE)
        if (runs == KY_LANES && k + KY_LANES <= count) {
            SIZE == 4 ? transpose_words(to, pitch, from, apart) : transpose_square(to, pitch, from, apart, 0);
        } else {
            ky_float32 dense[KY_LANES];
            for (int run = 0; run < KY_LANES; run++)
                dense[run] = run < runs ? load_floats(from + run * apart, ky_lanes(count - k)) : (ky_float32){0};
            transpose_words(to, pitch, dense, sizeof *dense);
        }
}

/* Each line becomes a row. There must be room for whole squares. */
static void pack_lines(float *to, int64_t pitch, operand from, int64_t lines, int64_t depth) {
    if (from.step == SIZE)
        for (int64_t line = 0; line < lines; line++) fetch_run(to + line * pitch, from.at + line * from.line, depth);
    else if (lines == 1)
        for (int64_t k = 0; k < depth; k++) to[k] = load_floats(from.at + k * from.step, 1)[0];
    else
        for (int64_t k = 0; k < depth; k += KY_LANES)
            transpose_runs(to + k, pitch, from.at + k * from.step, from.step, ky_lanes(depth - k), lines);
}

/* Where a column starts in a panel that is packed here. */
KY_INLINE float *in_panel(float *panel, int64_t column) { return panel + column / LINE * LINE * SLICE + column % LINE; }

static void pack_panel(float *to, operand from, int64_t columns, int64_t depth) {
    if (from.line != SIZE)
        for (int64_t at = 0; at < columns; at += KY_LANES)
            transpose_runs(in_panel(to, at), LINE, from.at + at * from.line, from.line, ky_lanes(columns - at), depth);
    else if (columns == PANEL)
        for (int64_t k = 0; k < depth; k++, to += LINE, from.at += from.step)
#pragma GCC unroll 16
            for (int at = 0; at < PANEL; at += KY_LANES)
                *(ky_float32 *)in_panel(to, at) = load_floats(from.at + at * SIZE, KY_LANES);
    else
        for (int64_t at = 0; at < columns; at += KY_LANES)
            for (int64_t k = 0; k < depth; k++)
                *(ky_float32 *)(in_panel(to, at) + k * LINE) =
                    load_floats(moved(from, at, k).at, ky_lanes(columns - at));
}

/* From a whole matrix that is stored in panels of its own. */
static void repack_panel(float *to, const geometry *shape, const char *from, int64_t column, int64_t columns,
                         int64_t start, int64_t depth) {
    for (int64_t at = 0, count; at < columns; at += count) {
        const int64_t within = (column + at) % shape->panel, first = column + at - within;
        const int64_t width = ky_min(shape->panel, shape->columns - first);
        if (at % LINE == 0) __builtin_memset(in_panel(to, at), 0, depth * LINE * sizeof *to);
        count = ky_min(ky_min(LINE - at % LINE, columns - at), width - within);
        for (int64_t k = 0; k < depth; k++)
            fetch_run(in_panel(to, at) + k * LINE, from + (first * shape->depth + within + (start + k) * width) * SIZE,
                      count);
    }
}
