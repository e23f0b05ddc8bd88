/* Copies a tile between any two layouts; a transposition goes through registers. */
#include "runtime.h"
#include "transposes.h"

/* A direction in a tile: its length, a block's, and the bytes between elements on either side. */
typedef struct {
    int64_t length, unit, to, from;
} direction;

/* The inner loop goes the way that the source is denser. The last block of each direction overlaps the one before it,
 * so none is partial. */
KY_INLINE void transpose_blocks(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, const int size,
                                const int squares) {
    const int side = KY_SQUARE_BYTES / size;
    const direction down = {rows, side, to.row, size}, across = {columns, squares * side, size, from.column};
    const direction inner = from.column < 64 ? across : down, outer = from.column < 64 ? down : across;
    for (int64_t next = 0; next < outer.length; next += outer.unit) {
        const int64_t first = ky_min(next, outer.length - outer.unit);
        char *target = to.at + first * outer.to, *source = from.at + first * outer.from;
        for (int64_t rest = inner.length - inner.unit;; rest -= inner.unit) {
            ky_transpose_squares(target, to.row, source, from.column, size, squares);
            if (rest <= 0) break;
            if (__builtin_expect(rest < inner.unit, 0))
                target += rest * inner.to, source += rest * inner.from;
            else
                target += inner.unit * inner.to, source += inner.unit * inner.from;
        }
    }
}

KY_INLINE void copy_sized(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, const int size) {
    const int side = KY_SQUARE_BYTES / size;
    if (from.row == size && to.column == size && size > 1 && rows >= side && columns >= side)
        return KY_MOST_SQUARES > 1 && columns >= 2 * side ? transpose_blocks(to, from, rows, columns, size, 2)
                                                          : transpose_blocks(to, from, rows, columns, size, 1);
    for (; rows; rows--, to.at += to.row, from.at += from.row)
#pragma GCC unroll 4
        for (int64_t column = 0; column < columns; column++)
            __builtin_memcpy(to.at + column * to.column, from.at + column * from.column, size);
}

static void copy(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, int size) {
    if (from.column == size && to.row == size && to.column != size)
        return copy((ky_cursor){to.at, to.column, to.row}, (ky_cursor){from.at, from.column, from.row}, columns, rows,
                    size);
    switch (size) {
    case 1: return copy_sized(to, from, rows, columns, 1);
    case 2: return copy_sized(to, from, rows, columns, 2);
    case 4: return copy_sized(to, from, rows, columns, 4);
    default: return copy_sized(to, from, rows, columns, 8);
    }
}
