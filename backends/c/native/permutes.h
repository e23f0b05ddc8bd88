/* Picks lanes by numbers that are known only at run time. Elements of 1, 2 or 4 bytes each take a whole lane. */
#pragma once
#include "vector.h"

/* Only the low bits of each number count. Without the instruction, callers move one element at a time. */
#if defined __AVX2__
enum { KY_WIDEST_PERMUTED = 4 };
KY_INLINE ky_int32 ky_permute(ky_int32 v, ky_int32 lanes) {
    ky_int32 picked;
    __asm__("vpermd %1, %2, %0" : "=v"(picked) : "vm"(v), "v"(lanes));
    return picked;
}
#else
enum { KY_WIDEST_PERMUTED = 0 };
KY_INLINE ky_int32 ky_permute(ky_int32 v, ky_int32 lanes) { __builtin_unreachable(); }
#endif

KY_INLINE ky_int32 ky_load_lanes(const char *at, int n, const int size) {
    return size == 4 ? ky_load_32(at, n) : size == 2 ? ky_widen_16(ky_load_16(at, n)) : ky_widen_8(ky_load_8(at, n));
}

KY_INLINE ky_int32 ky_whole_lanes(const char *at, const int size) {
    return size == 4 ? KY_WHOLE(32, at) : size == 2 ? ky_widen_16(KY_WHOLE(16, at)) : ky_widen_8(KY_WHOLE(8, at));
}

KY_INLINE void ky_store_lanes(char *at, ky_int32 v, const int size) {
    if (size == 4) KY_WHOLE(32, at) = v;
    if (size == 2) KY_WHOLE(16, at) = ky_narrow_16(v);
    if (size == 1) KY_WHOLE(8, at) = ky_narrow_8(v);
}
