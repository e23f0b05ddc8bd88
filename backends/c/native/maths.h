/* Arithmetic that C has no operator for. The float32 functions are within 4 ulp, and treat NaN, infinities and
 * denormals as NumPy does. float64 goes lane by lane through the C library. */
#pragma once
#include "vector.h"

#define KY_INFINITY __builtin_inff()
#define KY_LANEWISE(type, expression)    \
    ({                                   \
        type result;                     \
        KY_FOR_LANES                     \
            result[lane] = (expression); \
        result;                          \
    })
#define ky_test(comparison) ky_convert(comparison, ky_bool)

/* The `ky_bool` for two vectors whose elements have so many bits. */
#define ky_compare(bits, a, operator, b) KY_COMPARE_##bits(a, operator, b)
#define KY_COMPARE_8(a, operator, b) (ky_widen_8((ky_int8)((a) operator(b))) != 0)
#define KY_COMPARE_16(a, operator, b) (ky_widen_16((ky_int16)((a) operator(b))) != 0)
#define KY_COMPARE_32(a, operator, b) ((ky_bool)((a) operator(b)))
#if defined __clang__
#define KY_COMPARE_64(a, operator, b) ky_test((a) operator(b))
#else
#define KY_COMPARE_64(a, operator, b)                                                                              \
    ({                                                                                                             \
        const KY_HALVES(__typeof__((a)[0] + 0)) left = {a}, right = {b};                                           \
        ky_shuffle((ky_bool)(left.half[0] operator right.half[0]), (ky_bool)(left.half[1] operator right.half[1]), \
                   KY_LANE_NUMBERS * 2);                                                                           \
    })
#endif

#define ky_f(x) ky_splat_float32(x)
#define ky_pick ky_select_float32

#if defined __FMA__ && __clang_major__ >= 17 /* which is dropping the builtins for single instructions */
KY_INLINE ky_float32 ky_fma(ky_float32 a, ky_float32 b, ky_float32 c) { return __builtin_elementwise_fma(a, b, c); }
#elif defined __AVX512F__
KY_INLINE ky_float32 ky_fma(ky_float32 a, ky_float32 b, ky_float32 c) {
    return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, 4);
}
#elif defined __FMA__
KY_INLINE ky_float32 ky_fma(ky_float32 a, ky_float32 b, ky_float32 c) { return __builtin_ia32_vfmaddps256(a, b, c); }
#elif defined KY_NEON
KY_INLINE ky_float32 ky_fma(ky_float32 a, ky_float32 b, ky_float32 c) {
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
}
#else
KY_INLINE ky_float32 ky_fma(ky_float32 a, ky_float32 b, ky_float32 c) { return a * b + c; }
#endif

/* The step of a product. NEON takes the factor from a lane, with no need to spread it. */
KY_INLINE ky_float32 ky_add_multiple(ky_float32 total, ky_float32 v, float factor) {
#if defined KY_NEON
    __asm__("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(total) : "w"(v), "w"(factor));
    return total;
#else
    return ky_fma(ky_splat_float32(factor), v, total);
#endif
}

#if defined __AVX2__
KY_INLINE ky_float32 ky_sqrt_float32(ky_float32 x) { return KY_INSTRUCTION("vsqrtps", ky_float32, x); }
#elif defined KY_NEON
KY_INLINE ky_float32 ky_sqrt_float32(ky_float32 x) { return KY_IN_LANES("fsqrt", x); }
#else
KY_INLINE ky_float32 ky_sqrt_float32(ky_float32 x) { return KY_LANEWISE(ky_float32, __builtin_sqrtf(x[lane])); }
#endif

/* The larger or smaller. One instruction, where a comparison and a choice are several. A NaN in `b` is passed on, but
 * one in `a` takes `ky_with_nans`. */
#if defined KY_NEON
KY_INLINE ky_float32 ky_larger(ky_float32 a, ky_float32 b) {
    __asm__("fmax %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b));
    return a;
}
KY_INLINE ky_float32 ky_smaller(ky_float32 a, ky_float32 b) {
    __asm__("fmin %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b));
    return a;
}
#define ky_with_nans(y, x) (y)
#else
#if defined __AVX2__
#define KY_EXTREME(name, comparison, a, b)                           \
    ({                                                               \
        ky_float32 result;                                           \
        __asm__(name " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b)); \
        result;                                                      \
    })
#else
#define KY_EXTREME(name, comparison, a, b) ky_pick(a comparison b, a, b)
#endif
KY_INLINE ky_float32 ky_larger(ky_float32 a, ky_float32 b) { return KY_EXTREME("vmaxps", >, a, b); }
KY_INLINE ky_float32 ky_smaller(ky_float32 a, ky_float32 b) { return KY_EXTREME("vminps", <, a, b); }

/* `y`, or NaN where `x` is: all ones is a NaN. */
KY_INLINE ky_float32 ky_with_nans(ky_float32 y, ky_float32 x) { return (ky_float32)((ky_int32)y | (x != x)); }
#endif

/* Casts between narrow integers and 32-bit numbers, which a compiler would do lane by lane. */
#define ky_narrowed(x, bits, dtype) (ky_##dtype) ky_narrow_##bits((ky_int32)(x))
#define ky_from_uint(x, bits, dtype) ky_convert(ky_widen_##bits((ky_int##bits)(x)), ky_##dtype)
#define ky_from_int(x, bits, dtype) ky_convert(ky_widen_##bits(x) << (32 - bits) >> (32 - bits), ky_##dtype)

/* A float that does not fit gives the most negative integer, on every target. AArch64 by itself would saturate. */
#if defined __aarch64__
#define KY_TRUNCATE(x, dtype, limit) \
    ky_select_##dtype(ky_test((x < limit) & (x >= -limit)), ky_convert(x, ky_##dtype), ky_splat_##dtype(-limit))
#define ky_to_int32(x) KY_TRUNCATE(x, int32, 0x1p31f)
#define ky_to_int64(x) KY_TRUNCATE(x, int64, 0x1p63f)
#define ky_to_uint64(x) \
    (ky_uint64) ky_select_int64(ky_test(x >= 0x1p63f), ky_to_int64((x - 0x1p63f)) ^ ~__INT64_MAX__, ky_to_int64(x))
#else
#define ky_to_int32(x) ky_convert(x, ky_int32)
#define ky_to_int64(x) ky_convert(x, ky_int64)
#define ky_to_uint64(x) ky_convert(x, ky_uint64)
#endif

KY_INLINE ky_float32 ky_abs_float32(ky_float32 x) { return (ky_float32)((ky_int32)x & 0x7fffffff); }
KY_INLINE ky_float64 ky_abs_float64(ky_float64 x) { return (ky_float64)((ky_int64)x & __INT64_MAX__); }
KY_INLINE ky_int32 ky_sign_bit(ky_float32 x) { return (ky_int32)x & ~0x7fffffff; }

KY_INLINE ky_float32 ky_round_float32(ky_float32 x) { return ky_decode_float16(ky_encode_float16(x)); }

/* To float16 by way of float32. An inexact first step goes to the odd neighbour, so that the second cannot tie. */
static inline ky_float32 ky_round_float64(ky_float64 x) {
    const ky_float32 near = ky_convert(x, ky_float32);
    const ky_float64 size = ky_abs_float64(ky_convert(near, ky_float64)), exact = ky_abs_float64(x);
    const ky_bool above = ky_compare(64, size, >, exact), below = ky_compare(64, size, <, exact);
    return ky_round_float32((ky_float32)(((ky_int32)near + above) | ((above | below) & 1)));
}

/* Adding this rounds a small float to a whole number, which is then the low bits. */
#define KY_SHIFTER 0x1.8p23f
#define KY_LOG2_E 0x1.715476p0f
#define KY_LN2 0.6931471805599453
#define KY_LN2_HIGH 0x1.62e4p-1f
#define KY_LN2_LOW ((float)(KY_LN2 - KY_LN2_HIGH))

KY_INLINE ky_float32 ky_doublings(ky_float32 x) { return ky_fma(x, ky_f(KY_LOG2_E), ky_f(KY_SHIFTER)) - KY_SHIFTER; }

KY_INLINE ky_float32 ky_remainder_ln2(ky_float32 x, ky_float32 n) {
    return ky_fma(n, ky_f(-KY_LN2_LOW), ky_fma(n, ky_f(-KY_LN2_HIGH), x));
}

/* (e^r - 1) / r by its Taylor series, for |r| up to ln(2) / 2. */
KY_INLINE ky_float32 ky_exp_series(ky_float32 r) {
    ky_float32 p = ky_fma(r, ky_f(1.f / 5040), ky_f(1.f / 720));
    p = ky_fma(r, p, ky_f(1.f / 120));
    p = ky_fma(r, p, ky_f(1.f / 24));
    p = ky_fma(r, p, ky_f(1.f / 6));
    p = ky_fma(r, p, ky_f(0.5f));
    return ky_fma(r, p, ky_f(1));
}

KY_INLINE ky_float32 ky_two_to(ky_int32 n) { return (ky_float32)((n + 127) << 23); }

/* e^r * 2^n, for a whole n between -151 and 129. */
KY_INLINE ky_float32 ky_exp_scaled(ky_float32 r, ky_float32 n) {
    ky_float32 y = ky_fma(r, ky_exp_series(r), ky_f(1));
#if defined __AVX512F__
    __asm__("vscalefps %1, %0, %0" : "+v"(y) : "v"(n));
    return y;
#else
    const ky_int32 whole = ky_convert(n, ky_int32), half = whole >> 1;
    return y * ky_two_to(half) * ky_two_to(whole - half);
#endif
}

/* Lanes that underflow are computed at 0 and then cleared: many CPUs are slow to underflow, and masks are common. */
KY_INLINE ky_float32 ky_exp_float32(ky_float32 x) {
    const ky_bool vanishes = x < -104.f;
    x = ky_pick(vanishes, ky_f(0), ky_smaller(ky_f(89), x));
    const ky_float32 n = ky_doublings(x);
    return ky_pick(vanishes, ky_f(0), ky_exp_scaled(ky_remainder_ln2(x, n), n));
}

/* With m = e^(2|x|) - 1, tanh |x| = m / (m + 2), which loses nothing near 0. */
KY_INLINE ky_float32 ky_tanh_float32(ky_float32 x) {
    const ky_float32 size = ky_abs_float32(x), t = ky_smaller(ky_f(20), size + size);
    const ky_float32 n = ky_doublings(t), r = ky_remainder_ln2(t, n), scale = ky_two_to(ky_convert(n, ky_int32));
    const ky_float32 m = ky_fma(scale * r, ky_exp_series(r), scale - 1.f);
    return (ky_float32)((ky_int32)(m / (m + 2.f)) | ky_sign_bit(x));
}

/* x as (1 + f) * 2^exponent, with 1 + f between sqrt(1/2) and sqrt(2). If x has no finite logarithm, the exponent is
 * that logarithm. */
KY_INLINE ky_float32 ky_split_power(ky_float32 x, ky_float32 *exponent) {
    const ky_bool denormal = x < 0x1p-126f;
    const ky_int32 bits = (ky_int32)ky_pick(denormal, x * 0x1p23f, x), power = (bits - 0x3f3504f3) >> 23;
    const ky_float32 finite = ky_convert(power - (denormal & 23), ky_float32);
    const ky_float32 beyond = ky_pick(x == 0.f, ky_f(-KY_INFINITY), ky_pick(x < 0.f, ky_f(__builtin_nanf("")), x));
    *exponent = ky_pick((x > 0.f) & (x < KY_INFINITY), finite, beyond);
    return (ky_float32)(bits - (power << 23)) - 1.f;
}

/* ln(1 + f) = 2 atanh(s), with s = f / (2 + f); and 2s = f - sf. */
KY_INLINE ky_float32 ky_log_float32(ky_float32 x) {
    ky_float32 exponent;
    const ky_float32 f = ky_split_power(x, &exponent), s = f / (2.f + f), z = s * s;
    ky_float32 p = ky_fma(z, ky_f(2.f / 9), ky_f(2.f / 7));
    p = ky_fma(z, p, ky_f(2.f / 5));
    p = ky_fma(z, p, ky_f(2.f / 3));
    const ky_float32 fraction = ky_fma(s, ky_fma(z, p, -f), f);
    return ky_fma(exponent, ky_f(KY_LN2_HIGH), ky_fma(exponent, ky_f(KY_LN2_LOW), fraction));
}

/* e^(y ln |x|), with the logarithm in double precision, since y magnifies its error. */
static inline ky_float32 ky_pow_float32(ky_float32 x, ky_float32 y) {
    ky_float32 exponent;
    const ky_float32 size = ky_abs_float32(x);
    const ky_float64 f = ky_convert(ky_split_power(size, &exponent), ky_float64), s = f / (2. + f), z = s * s;
    const ky_float64 series =
        2. + z * (2. / 3 + z * (2. / 5 + z * (2. / 7 + z * (2. / 9 + z * (2. / 11 + z * (2. / 13))))));
    const ky_float64 t = ky_convert(y, ky_float64) * (ky_convert(exponent, ky_float64) * KY_LN2 + s * series);
    const ky_float32 rough = ky_convert(t, ky_float32), n = ky_doublings(rough);
    ky_float32 result = ky_exp_scaled(ky_convert(t - ky_convert(n, ky_float64) * KY_LN2, ky_float32), n);
    result = ky_pick(rough > 89.f, ky_f(KY_INFINITY), ky_pick(rough < -104.f, ky_f(0), result));

    const ky_float32 small = ky_pick(ky_abs_float32(y) < 0x1p24f, y, ky_f(0));
    const ky_int32 truncated = ky_convert(small, ky_int32);
    const ky_bool whole = ky_convert(truncated, ky_float32) == small;
    result = ky_pick((y == 0.f) | (x == 1.f) | ((size == 1.f) & (y == y)), ky_f(1), result);
    result = (ky_float32)((ky_int32)result | (ky_sign_bit(x) & whole & truncated << 31));
    return ky_pick((x < 0.f) & (size < KY_INFINITY) & ~whole, ky_f(__builtin_nanf("")), result);
}

static inline double ky_floor_mod(double a, double b) {
    const double rest = __builtin_fmod(a, b);
    return rest == 0 ? __builtin_copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline double ky_floor_div(double a, double b) {
    if (b == 0) return a / b;
    const double rest = __builtin_fmod(a, b), whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    return whole == 0 ? __builtin_copysign(0, a / b) : __builtin_round(whole);
}

static inline uint64_t ky_uint_pow(uint64_t base, uint64_t power) {
    uint64_t result = 1;
    for (; power; power >>= 1, base *= base) result *= power & 1 ? base : 1;
    return result;
}

static inline int64_t ky_int_pow(int64_t base, int64_t power) {
    return power >= 0 || base == 1 || base == -1 ? ky_uint_pow(base, power) : 0;
}

/* C leaves a shift undefined if the count is negative or past the width. Here all the bits are then shifted out. */
#define ky_shift(dtype, bits, x, direction, count, emptied)                                  \
    ({                                                                                       \
        const ky_##dtype within = count & ky_splat_##dtype(bits - 1);                        \
        ky_select_##dtype(ky_compare(bits, within, ==, count), x direction within, emptied); \
    })

KY_INLINE ky_float32 ky_real(ky_complex64 z) { return (ky_float32)ky_convert(z, ky_uint32); }
KY_INLINE ky_float32 ky_imaginary(ky_complex64 z) { return ky_real(z >> 32); }

KY_INLINE ky_complex64 ky_complex(ky_float32 real, ky_float32 imaginary) {
    return ky_convert((ky_uint32)real, ky_uint64) | ky_convert((ky_uint32)imaginary, ky_uint64) << 32;
}

KY_INLINE ky_complex64 ky_complex_mul(ky_complex64 x, ky_complex64 y) {
    const ky_float32 a = ky_real(x), b = ky_imaginary(x), c = ky_real(y), d = ky_imaginary(y);
    return ky_complex(a * c - b * d, a * d + b * c);
}

#include "sort.h"
#include "special.h"
#include "totals.h"
/* After special.h, which has `ky_any`. */
#include "division.h"
#include "lookups.h"
