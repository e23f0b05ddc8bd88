/* Dividing integers. maths.h includes this. */
#pragma once

/* Integer division never traps: by 0 it gives 0, and the most negative number over -1 wraps. */
static inline int64_t ky_int_div(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
static inline int64_t ky_int_mod(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }
static inline int ky_rounded_up(int64_t a, int64_t b) { return ky_int_mod(a, b) != 0 && (a < 0) != (b < 0); }
static inline int64_t ky_int_floor_div(int64_t a, int64_t b) { return ky_int_div(a, b) - ky_rounded_up(a, b); }
static inline int64_t ky_int_floor_mod(int64_t a, int64_t b) { return ky_int_mod(a, b) + ky_rounded_up(a, b) * b; }
static inline uint64_t ky_uint_div(uint64_t a, uint64_t b) { return b ? a / b : 0; }
static inline uint64_t ky_uint_mod(uint64_t a, uint64_t b) { return b ? a % b : 0; }

typedef enum { ky_for_div, ky_for_floor_div, ky_for_mod, ky_for_floor_mod } ky_division;

/* Indices, which are what models divide, are small and not negative. For those a float64 quotient truncates exactly. */
static KY_OPTIMISED __attribute__((noinline, unused)) ky_int64 ky_divide(ky_int64 a, ky_int64 b, ky_division kind) {
    const ky_int64 beyond = (a | b | (b - 1)) >> 31;
    if (!ky_any(ky_compare(64, beyond, !=, (ky_int64){0}))) {
        const ky_int32 x = ky_convert(a, ky_int32), y = ky_convert(b, ky_int32);
        const ky_int32 whole = ky_convert(ky_convert(x, ky_float64) / ky_convert(y, ky_float64), ky_int32);
        return ky_convert(kind < ky_for_mod ? whole : x - whole * y, ky_int64);
    }
    return KY_LANEWISE(ky_int64, kind == ky_for_div         ? ky_int_div(a[lane], b[lane])
                                 : kind == ky_for_floor_div ? ky_int_floor_div(a[lane], b[lane])
                                 : kind == ky_for_mod       ? ky_int_mod(a[lane], b[lane])
                                                            : ky_int_floor_mod(a[lane], b[lane]));
}
