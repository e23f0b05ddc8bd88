/* Transposes a square of vectors in registers. */
#pragma once
#include "vector.h"

/* Exchanges one bit of the row number with the same bit of the lane number. */
KY_INLINE void ky_exchange(ky_int32 *square, const int bit) {
    const ky_int32 lane_numbers = KY_LANE_NUMBERS, upper = (lane_numbers & bit) != 0;
    const ky_int32 low = lane_numbers + (upper & (KY_LANES - bit)), high = low + bit;
#pragma GCC unroll 16
    for (int row = 0; row < KY_LANES; row++)
        if (!(row & bit)) {
            const ky_int32 a = square[row], b = square[row + bit];
            square[row] = ky_shuffle(a, b, low);
            square[row + bit] = ky_shuffle(a, b, high);
        }
}

KY_INLINE void ky_transpose(ky_int32 *square) {
    ky_exchange(square, 1);
    ky_exchange(square, 2);
    if (KY_LANES > 4) ky_exchange(square, 4);
    if (KY_LANES > 8) ky_exchange(square, 8);
}

/* Small squares of 16 bytes a side, one or two abreast. Loads put each line in its half of a register, so no shuffle
 * has to cross the halves, and narrow elements need no widening. */
enum { KY_SQUARE_BYTES = 16, KY_MOST_SQUARES = KY_LANES > 4 ? 2 : 1 };
typedef char ky_line __attribute__((vector_size(KY_SQUARE_BYTES), aligned(1)));
typedef char ky_lines __attribute__((vector_size(KY_MOST_SQUARES * KY_SQUARE_BYTES), aligned(1)));

#if defined __AVX2__
KY_INLINE ky_lines ky_load_lines(const char *first, const char *second) {
    ky_lines both;
    __asm__("vmovdqu %1, %x0\n vinserti128 $1, %2, %0, %0"
            : "=&x"(both)
            : "m"(*(const ky_line *)first), "m"(*(const ky_line *)second));
    return both;
}

#define KY_UNPACK(name) __asm__(name " %2, %1, %0" : "=x"(mixed) : "x"(a), "x"(b))
KY_INLINE ky_lines ky_interleave(ky_lines a, ky_lines b, const int upper, const int size) {
    ky_lines mixed;
    if (size == 2 && upper) KY_UNPACK("vpunpckhwd");
    if (size == 2 && !upper) KY_UNPACK("vpunpcklwd");
    if (size == 4 && upper) KY_UNPACK("vpunpckhdq");
    if (size == 4 && !upper) KY_UNPACK("vpunpckldq");
    if (size == 8 && upper) KY_UNPACK("vpunpckhqdq");
    if (size == 8 && !upper) KY_UNPACK("vpunpcklqdq");
    return mixed;
}
#else
KY_INLINE ky_lines ky_load_lines(const char *first, const char *second) { return *(const ky_line *)first; }

#define KY_UNPACK(element, ...)                                                                                 \
    ({                                                                                                          \
        const element __attribute__((vector_size(KY_SQUARE_BYTES))) x = (__typeof__(x))a, y = (__typeof__(x))b; \
        (ky_lines)(__typeof__(x)){__VA_ARGS__};                                                                 \
    })
KY_INLINE ky_lines ky_interleave(ky_lines a, ky_lines b, const int upper, const int size) {
    const int k = upper * 8 / size;
    return size == 8   ? KY_UNPACK(int64_t, x[k], y[k])
           : size == 4 ? KY_UNPACK(int32_t, x[k], y[k], x[k + 1], y[k + 1])
                       : KY_UNPACK(int16_t, x[k], y[k], x[k + 1], y[k + 1], x[k + 2], y[k + 2], x[k + 3], y[k + 3]);
}
#endif

/* Interleaving the upper lines with the lower ones, once for each bit of the side, transposes a square. */
KY_INLINE void ky_transpose_squares(char *to, int64_t to_row, const char *from, int64_t from_column, const int size,
                                    const int squares) {
    const int side = KY_SQUARE_BYTES / size;
    ky_lines lines[8], mixed[8];
#pragma GCC unroll 8
    for (int k = 0; k < side; k++)
        lines[k] = ky_load_lines(from + k * from_column, from + (k + (squares - 1) * side) * from_column);
#pragma GCC unroll 3
    for (int round = 0; round < __builtin_ctz(side); round++) {
#pragma GCC unroll 8
        for (int k = 0; k < side; k++) mixed[k] = ky_interleave(lines[k / 2], lines[(k + side) / 2], k % 2, size);
#pragma GCC unroll 8
        for (int k = 0; k < side; k++) lines[k] = mixed[k];
    }
#pragma GCC unroll 8
    for (int k = 0; k < side; k++)
        if (squares == KY_MOST_SQUARES)
            *(ky_lines *)(to + k * to_row) = lines[k];
        else
            __builtin_memcpy(to + k * to_row, &lines[k], KY_SQUARE_BYTES);
}
