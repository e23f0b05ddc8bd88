/* Reading and writing at indices. maths.h includes this. */
#pragma once
#include "permutes.h"

KY_INLINE int64_t ky_wrap_index(int64_t index, int64_t length) { return index < 0 ? index + length : index; }

/* Lane by lane: `index` elements of `stride` along, or zero if it is not within `length`. */
#define KY_GATHER_LANES(bits, at, step, index, length, stride, n)                                    \
    ({                                                                                               \
        ky_int##bits found = {0};                                                                    \
        for (int lane = 0; lane < (n); lane++) {                                                     \
            const uint64_t chosen = ky_wrap_index((index)[lane], (length)[0]);                       \
            if (chosen < (uint64_t)(length)[0])                                                      \
                found[lane] = ((const int##bits##_t *)((at) + lane * (step)))[chosen * (stride)[0]]; \
        }                                                                                            \
        found;                                                                                       \
    })

#define ky_gather(dtype, bits, ...) ky_decode_##dtype(KY_GATHER_##bits(bits, __VA_ARGS__))
#define KY_GATHER_8 KY_GATHER_LANES
#define KY_GATHER_16 KY_GATHER_LANES
#define KY_GATHER_64 KY_GATHER_LANES

#if defined __AVX2__
/* The same in one instruction, where every offset fits in 32 bits. Neighbours, as in a resize, are one load. */
KY_INLINE ky_int32 ky_gather_near(const char *at, int step, ky_int64 index, int length, int stride, int n) {
    const KY_HALVES(int64_t) wide = {index};
    const ky_int32 low = ky_shuffle((ky_int32)wide.half[0], (ky_int32)wide.half[1], KY_LANE_NUMBERS * 2);
    const ky_int32 high = ky_shuffle((ky_int32)wide.half[0], (ky_int32)wide.half[1], KY_LANE_NUMBERS * 2 + 1);
    const ky_int32 chosen = low + (high & length), offsets = chosen * stride + KY_LANE_NUMBERS * step;
    ky_int32 found = {0}, within = (high == low >> 31) & ((ky_uint32)chosen < length) & (KY_LANE_NUMBERS < n);
    const int first = offsets[0];
    const uint32_t span = offsets[KY_LANES - 1] - first;
    if (span < KY_LANES && !ky_any(~within | ((ky_uint32)(offsets - first) > span)))
        return ky_permute(ky_load_32(at + 4L * first, span + 1), offsets - first);
#if defined __AVX512F__
    uint16_t mask = ky_any(within);
    __asm__("vpgatherdd (%2,%3,4), %0%{%1%}" : "+&v"(found), "+Yk"(mask) : "r"(at), "v"(offsets) : "memory");
#else
    __asm__("vpgatherdd %1, (%2,%3,4), %0" : "+&x"(found), "+&x"(within) : "r"(at), "x"(offsets) : "memory");
#endif
    return found;
}

#define KY_GATHER_32(bits, at, step, index, length, stride, n)                            \
    ((((uint64_t)(length)[0] * (stride)[0] | (length)[0]) >> 30 | (step + (1 << 26)) >> 27) == 0 \
         ? ky_gather_near(at, (step) >> 2, index, (length)[0], (stride)[0], n)            \
         : KY_GATHER_LANES(bits, at, step, index, length, stride, n))
#else
#define KY_GATHER_32 KY_GATHER_LANES
#endif

/* Between rows a lookup does so much else that the processor asks for too few lines at once. */
enum { KY_AHEAD = 1024 };

/* The same in two steps, when all lanes share the index and are adjacent. A row that is not there is null.
 * Where rows follow one another, as a decoder's cache does, the next ones are prefetched. */
#define KY_CHOOSE_ROW(row, at, index, length, pitch)                                      \
    const uint64_t row##_index = ky_wrap_index(index, length);                            \
    const int64_t row##_ahead = (at) + (row##_index - 1) * (pitch) == row ? KY_AHEAD : 0; \
    row = row##_index < (uint64_t)(length) ? (at) + row##_index * (pitch) : 0

#define ky_load_chosen(dtype, bits, row, offset, n)                                                               \
    ky_decode_##dtype(row ? (__builtin_prefetch(row + (offset) + row##_ahead), ky_load_##bits(row + (offset), n)) \
                          : (ky_int##bits){0})

/* Sets so many bytes of each row to a pattern of 8 that repeats. Whole rows are set as one. */
static KY_OPTIMISED __attribute__((noinline, unused)) void ky_fill_rows(char *to, int64_t rows, int64_t pitch,
                                                                        int64_t bytes, int64_t pattern) {
    const ky_int32 v = (ky_int32)((KY_HALF(int64_t)){0} + pattern);
    if (bytes == pitch) bytes *= rows, rows = 1;
    for (; rows; rows--, to += pitch) {
        int64_t at = 0;
        for (; at + 4 * KY_LANES <= bytes; at += 4 * KY_LANES) KY_WHOLE(32, to + at) = v;
        ky_store_32(to + at, v, (bytes - at) / 4);
        for (at = bytes & -4; at < bytes; at++) to[at] = pattern >> at % 8 * 8;
    }
}
