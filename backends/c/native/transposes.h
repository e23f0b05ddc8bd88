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
