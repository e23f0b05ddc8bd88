/* Copies a tile between any two layouts; a transposition goes through registers. */
#include "runtime.h"
#include "transposes.h"

KY_INLINE void transpose_block(char *to, int64_t to_row, const char *from, int64_t from_column, const int rows,
                               const int columns, const int size) {
    ky_int32 block[KY_LANES];
#pragma GCC unroll 16
    for (int column = 0; column < KY_LANES; column++) {
        block[column] = size == 4 ? ky_load_32(from, rows) : ky_widen_16(ky_load_16(from, rows));
        from += column + 1 < columns ? from_column : 0;
    }
    ky_transpose(block);
#pragma GCC unroll 16
    for (int row = 0; row < KY_LANES; row++, to += to_row) {
        if (row == rows) break;
        size == 4 ? ky_store_32(to, block[row], columns) : ky_store_16(to, ky_narrow_16(block[row]), columns);
    }
}

/* Without masks a partial block is slower than going element by element, so this leaves the edges. */
KY_INLINE void transpose(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, const int size) {
    for (int64_t column = 0; column < columns; column += KY_LANES)
        for (int64_t row = 0; row < rows; row += KY_LANES)
            transpose_block(to.at + row * to.row + column * size, to.row, from.at + row * size + column * from.column,
                            from.column, KY_LANES == 16 ? ky_lanes(rows - row) : KY_LANES,
                            KY_LANES == 16 ? ky_lanes(columns - column) : KY_LANES, size);
}

KY_INLINE void copy_elements(ky_cursor to, ky_cursor from, int64_t rows, int64_t begin, int64_t end, const int size) {
    for (int64_t row = 0; row < rows; row++, to.at += to.row, from.at += from.row)
        for (int64_t column = begin; column < end; column++)
            __builtin_memcpy(to.at + column * to.column, from.at + column * from.column, size);
}

static void copy_columns(ky_cursor to, ky_cursor from, int64_t rows, int64_t begin, int64_t end, int size) {
    switch (size) {
    case 1: return copy_elements(to, from, rows, begin, end, 1);
    case 2: return copy_elements(to, from, rows, begin, end, 2);
    case 4: return copy_elements(to, from, rows, begin, end, 4);
    default: return copy_elements(to, from, rows, begin, end, 8);
    }
}

static void copy(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, int size) {
    if (from.column == size && to.row == size && to.column != size)
        return copy((ky_cursor){to.at, to.column, to.row}, (ky_cursor){from.at, from.column, from.row}, columns, rows,
                    size);
    int64_t done_rows = 0, done_columns = 0;
    if (from.row == size && to.column == size && rows > 1 && (size == 2 || size == 4)) {
        done_rows = KY_LANES == 16 ? rows : rows - rows % KY_LANES;
        done_columns = KY_LANES == 16 ? columns : columns - columns % KY_LANES;
        size == 4 ? transpose(to, from, done_rows, done_columns, 4) : transpose(to, from, done_rows, done_columns, 2);
        if (done_columns < columns) copy_columns(to, from, done_rows, done_columns, columns, size);
    }
    to.at += done_rows * to.row, from.at += done_rows * from.row;
    copy_columns(to, from, rows - done_rows, 0, columns, size);
}
