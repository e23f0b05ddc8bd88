/* The ends of float32 reductions: across a vector's lanes, and into the slots that hold partial results. */
#pragma once

/* The first n lanes of `v`, and `rest` in the others. */
#define ky_first(dtype, n, v, rest) \
    __builtin_choose_expr(KY_IS_WHOLE(n), v, ky_select_##dtype(KY_LANE_NUMBERS < n, v, rest))

/* Half the lanes of a float64 vector, which fill one register. */
typedef double ky_half_float64 __attribute__((vector_size(4 * KY_LANES)));

#if defined __AVX2__
/* The steps get narrower, which on CPUs that work on wide vectors by halves is twice as fast. */
#if defined __AVX512F__
#define KY_TO_EIGHT_LANES(name) "vextractf64x4 $1, %0, %t1\n" name " %t1, %t0, %t0\n"
#define KY_LOWER_HALF "vcvtps2pd %t1, %0"
#define KY_UPPER_HALF "vextractf64x4 $1, %1, %t0\n vcvtps2pd %t0, %0"
#define KY_JOIN_HALVES "vcvtpd2ps %2, %t0\n vcvtpd2ps %3, %t1\n vinsertf64x4 $1, %t1, %0, %0"
#define ky_has_nan(v) __builtin_ia32_cmpps512_mask(v, v, 3, 0xffff, 4)
#else
#define KY_TO_EIGHT_LANES(name)
#define KY_LOWER_HALF "vcvtps2pd %x1, %0"
#define KY_UPPER_HALF "vextractf128 $1, %1, %x0\n vcvtps2pd %x0, %0"
#define KY_JOIN_HALVES "vcvtpd2ps %2, %x0\n vcvtpd2ps %3, %x1\n vinsertf128 $1, %x1, %0, %0"
#define ky_has_nan(v) __builtin_ia32_movmskps256((ky_float32)(v != v))
#endif
#define KY_ACROSS(name, expression, v)                                                        \
    ({                                                                                        \
        ky_float32 a = v, b;                                                                  \
        __asm__(KY_TO_EIGHT_LANES(name) "vextractf128 $1, %t0, %x1\n" name " %x1, %x0, %x0\n" \
                                        "vpermilps $78, %x0, %x1\n" name " %x1, %x0, %x0\n"   \
                                        "vpermilps $177, %x0, %x1\n" name " %x1, %x0, %x0"    \
                : "+x"(a), "=x"(b));                                                          \
        a[0];                                                                                 \
    })

KY_INLINE void ky_add_to_wide(char *at, ky_float32 v) {
    ky_half_float64 lower, upper;
    __asm__(KY_LOWER_HALF : "=x"(lower) : "x"(v));
    __asm__(KY_UPPER_HALF : "=x"(upper) : "x"(v));
    ((ky_half_float64 *)at)[0] += lower, ((ky_half_float64 *)at)[1] += upper;
}
#else
#if defined KY_NEON
#define ky_has_nan(v) ky_any(v != v)
#else
#define ky_has_nan(v) (v[0] != v[0] || v[1] != v[1] || v[2] != v[2] || v[3] != v[3])
#endif
#define KY_ACROSS(name, expression, v)             \
    ({                                             \
        ky_float32 a = v, b = ky_swap_lanes(a, 2); \
        a = expression, b = ky_swap_lanes(a, 1);   \
        (expression)[0];                           \
    })

#if defined KY_NEON
KY_INLINE void ky_add_to_wide(char *at, ky_float32 v) {
    ((ky_half_float64 *)at)[0] += KY_INSTRUCTION("fcvtl %0.2d, %1.2s", ky_half_float64, v);
    ((ky_half_float64 *)at)[1] += KY_INSTRUCTION("fcvtl2 %0.2d, %1.4s", ky_half_float64, v);
}
#else
KY_INLINE void ky_add_to_wide(char *at, ky_float32 v) { *(ky_float64 *)at += ky_convert(v, ky_float64); }
#endif
#endif

KY_INLINE void ky_fold_sum(char *at, ky_float32 v) { *(double *)at += KY_ACROSS("vaddps", a + b, v); }

KY_INLINE void ky_fold_max(char *at, ky_float32 v) {
    const float most = KY_ACROSS("vmaxps", ky_larger(a, b), v), old = *(float *)at;
    *(float *)at = __builtin_expect(ky_has_nan(v), 0) ? __builtin_nanf("") : most > old ? most : old;
}

KY_INLINE void ky_fold_min(char *at, ky_float32 v) {
    const float least = KY_ACROSS("vminps", ky_smaller(a, b), v), old = *(float *)at;
    *(float *)at = __builtin_expect(ky_has_nan(v), 0) ? __builtin_nanf("") : least < old ? least : old;
}

#if defined __AVX2__
/* Joined in a register: a load would have to wait for the stores of two halves. */
KY_INLINE ky_float32 ky_from_wide(ky_half_float64 lower, ky_half_float64 upper) {
    ky_float32 whole, half;
    __asm__(KY_JOIN_HALVES : "=&x"(whole), "=x"(half) : "x"(lower), "x"(upper));
    return whole;
}
#else
KY_INLINE ky_float32 ky_from_wide(ky_half_float64 lower, ky_half_float64 upper) {
    return (ky_float32){lower[0], lower[1], upper[0], upper[1]};
}
#endif

/* Out of line, so that it is compiled once for all the kernels of a file. */
static __attribute__((noinline, unused)) ky_float32 ky_sum_of_parts(const char *at, int64_t parts, int64_t apart) {
    ky_half_float64 lower = ((ky_half_float64 *)at)[0], upper = ((ky_half_float64 *)at)[1];
    while (--parts) at += apart, lower += ((ky_half_float64 *)at)[0], upper += ((ky_half_float64 *)at)[1];
    return ky_from_wide(lower, upper);
}
