/* Copies a tile between any two layouts; a transposition goes through registers. */
#include "permutes.h"
#include "runtime.h"
#include "transposes.h"

enum { MOST_PERMUTED = KY_LANES / 2 }; /* elements from one to the next; past this, each is moved by itself */

/* A direction in a tile: its length, a block's, and the bytes between elements on either side. */
typedef struct {
    int64_t length, unit, to, from;
} direction;

/* The inner loop goes the way that the source is denser. The last block of each direction overlaps the one before it,
 * so none is partial. */
KY_INLINE void transpose_blocks(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, const int size,
                                const int squares, const int dense) {
    const int side = KY_SQUARE_BYTES / size;
    const direction down = {rows, side, to.row, size}, across = {columns, squares * side, size, from.column};
    const direction inner = dense ? across : down, outer = dense ? down : across;
    /* A dense source is read in several sweeps, so memory would idle. Meanwhile the next tile's is asked for. */
    const char *ahead = from.at + columns * from.column;
    for (int64_t next = 0; next < outer.length; next += outer.unit) {
        const int64_t first = ky_min(next, outer.length - outer.unit);
        char *target = to.at + first * outer.to, *source = from.at + first * outer.from;
        for (int64_t rest = inner.length - inner.unit;; rest -= inner.unit) {
            ky_transpose_squares(target, to.row, source, from.column, size, squares);
            if (dense) __builtin_prefetch(ahead, 0, 2), ahead += 64;
            if (rest <= 0) break;
            if (__builtin_expect(rest < inner.unit, 0))
                target += rest * inner.to, source += rest * inner.from;
            else
                target += inner.unit * inner.to, source += inner.unit * inner.from;
        }
    }
}

/* Every `stride`th element, of at least a vector of them. Each vector of the source fills some lanes. */
KY_INLINE void deinterleave(char *to, const char *from, int64_t count, int stride, const int size) {
    const ky_int32 places = KY_LANE_NUMBERS * stride;
    for (int next = 0, span = (KY_LANES - 1) * stride + 1; next < span; next += KY_LANES) {
        const int first = ky_min(next, span - KY_LANES);
        const ky_int32 lanes = places - first, taken = places >= next;
        for (int64_t ahead = 0; ahead < count; ahead += KY_LANES) {
            const int64_t at = ky_min(ahead, count - KY_LANES);
            const ky_int32 v = ky_permute(ky_whole_lanes(from + (at * stride + first) * size, size), lanes);
            ky_store_lanes(to + at * size, ky_select_int32(taken, v, ky_whole_lanes(to + at * size, size)), size);
        }
    }
}

/* A few dense columns of at least a vector each, to rows that follow one another. */
KY_INLINE void interleave(char *to, ky_cursor from, int64_t rows, int columns, const int size) {
    for (int part = 0; part < columns; part++) {
        const ky_int32 places = KY_LANE_NUMBERS + part * KY_LANES;
        const ky_int32 lanes = places * (65536 / columns + 1) >> 16, sources = places - lanes * columns;
        for (int64_t ahead = 0; ahead < rows; ahead += KY_LANES) {
            const int64_t row = ky_min(ahead, rows - KY_LANES);
            const char *at = from.at + row * size;
            ky_int32 v = ky_permute(ky_whole_lanes(at, size), lanes), left = sources;
            for (int column = 1; column < columns; column++)
                at += from.column, left -= 1,
                    v = ky_select_int32(left == 0, ky_permute(ky_whole_lanes(at, size), lanes), v);
            ky_store_lanes(to + (row * columns + part * KY_LANES) * size, v, size);
        }
    }
}

KY_INLINE void transpose_tile(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, const int size,
                              const int squares) {
    from.column < 64 ? transpose_blocks(to, from, rows, columns, size, squares, 1)
                     : transpose_blocks(to, from, rows, columns, size, squares, 0);
}

KY_INLINE ky_cursor flipped(ky_cursor cursor) { return (ky_cursor){cursor.at, cursor.column, cursor.row}; }

KY_INLINE void copy_sized(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, const int size) {
    const int side = KY_SQUARE_BYTES / size;
    if (from.row == size && to.column == size && size > 1 && rows >= side && columns >= side)
        return KY_MOST_SQUARES > 1 && columns >= 2 * side ? transpose_tile(to, from, rows, columns, size, 2)
                                                          : transpose_tile(to, from, rows, columns, size, 1);
    if (size <= KY_WIDEST_PERMUTED && to.column == size) {
        if (from.row == size && to.row == columns * size && columns <= MOST_PERMUTED && rows >= KY_LANES)
            return interleave(to.at, from, rows, columns, size);
        if (from.column >= size && from.column <= MOST_PERMUTED * size && columns >= 2 * KY_LANES) {
            for (; rows; rows--, to.at += to.row, from.at += from.row)
                deinterleave(to.at, from.at, columns, from.column / size, size);
            return;
        }
    }
    if (columns < 4 && rows > columns) {
        const int64_t few = columns;
        to = flipped(to), from = flipped(from), columns = rows, rows = few;
    }
    for (; rows; rows--, to.at += to.row, from.at += from.row)
#pragma GCC unroll 4
        for (int64_t column = 0; column < columns; column++)
            __builtin_memcpy(to.at + column * to.column, from.at + column * from.column, size);
}

static void copy(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, int size) {
    if (from.column == size && to.row == size && to.column != size)
        return copy(flipped(to), flipped(from), columns, rows, size);
    switch (size) {
    case 1: return copy_sized(to, from, rows, columns, 1);
    case 2: return copy_sized(to, from, rows, columns, 2);
    case 4: return copy_sized(to, from, rows, columns, 4);
    default: return copy_sized(to, from, rows, columns, 8);
    }
}
