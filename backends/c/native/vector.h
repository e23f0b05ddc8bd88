/* Vectors of KY_LANES elements of each dtype, and moving them to and from memory.
 *
 * This includes no system header: immintrin.h alone takes longer to compile than twenty kernels. */
#pragma once
#include "nest.h"

#if defined __AVX512F__
#define KY_LANES 16
#define KY_EACH_LANE(f) \
    {f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)}
#elif defined __AVX2__
#define KY_LANES 8
#define KY_EACH_LANE(f) {f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}
#else
#define KY_LANES 4
#define KY_EACH_LANE(f) {f(0), f(1), f(2), f(3)}
#endif

#define KY_INLINE static inline __attribute__((always_inline))
#define KY_VECTOR(element) element __attribute__((vector_size(KY_LANES * sizeof(element))))
#define ky_convert __builtin_convertvector
#define KY_FOR_LANES for (int lane = 0; lane < KY_LANES; lane++)

/* For the few functions that need more than -Og, such as passes whose maths has many constants. Before version 12,
 * gcc's attribute would drop the flags that fix the meaning of arithmetic; clang's -Og does the work unasked. */
#if __GNUC__ >= 12 && !defined __clang__
#define KY_OPTIMISED __attribute__((optimize("O1")))
#else
#define KY_OPTIMISED
#endif

typedef KY_VECTOR(int8_t) ky_int8;
typedef KY_VECTOR(int16_t) ky_int16;
typedef KY_VECTOR(int32_t) ky_int32;
typedef KY_VECTOR(int64_t) ky_int64;
typedef KY_VECTOR(uint8_t) ky_uint8;
typedef KY_VECTOR(uint16_t) ky_uint16;
typedef KY_VECTOR(uint32_t) ky_uint32;
typedef KY_VECTOR(uint64_t) ky_uint64;
typedef KY_VECTOR(float) ky_float32;
typedef KY_VECTOR(double) ky_float64;
typedef ky_int32 ky_bool;       /* all ones, or all zeros */
typedef ky_uint64 ky_complex64; /* the real part in the low half */

#define KY_LANE_NUMBER(lane) lane
#define KY_LANE_NUMBERS ((ky_int32)KY_EACH_LANE(KY_LANE_NUMBER))
#define KY_THE_SAME(lane) x

/* How many lanes hold an element, when `left` remain. */
KY_INLINE int ky_lanes(int64_t left) { return left < KY_LANES ? left : KY_LANES; }

/* A whole vector in memory, at any address; and whether `n` lanes are known to be one. */
typedef ky_int8 ky_whole8 __attribute__((aligned(1)));
typedef ky_int16 ky_whole16 __attribute__((aligned(1)));
typedef ky_int32 ky_whole32 __attribute__((aligned(1)));
typedef ky_int64 ky_whole64 __attribute__((aligned(1)));
#define KY_WHOLE(bits, at) (*(ky_whole##bits *)(at))
#define KY_IS_WHOLE(n) ((__builtin_constant_p(n) ? (n) : 0) == KY_LANES)

/* ky_load_BITS and ky_store_BITS touch the first n elements only (at least one, unless BITS is 32). Loads leave the
 * other lanes zero. */
#define KY_COPYING_MOVES(bits)                                     \
    KY_INLINE ky_int##bits ky_load_##bits(const void *at, int n) { \
        ky_int##bits v = {0};                                      \
        __builtin_memcpy(&v, at, n * (bits / 8));                  \
        return v;                                                  \
    }                                                              \
    KY_INLINE void ky_store_##bits(void *at, ky_int##bits v, int n) { __builtin_memcpy(at, &v, n * (bits / 8)); }

#if defined __AVX512F__
#define KY_MASK(n) __builtin_ia32_bzhi_si(0xffff, n)
#define KY_MASKED_MOVES(bits, element, name)                                                     \
    KY_INLINE ky_int##bits ky_load_##bits(const void *at, int n) {                               \
        return (ky_int##bits)__builtin_ia32_load##name(at, (KY_VECTOR(element)){0}, KY_MASK(n)); \
    }                                                                                            \
    KY_INLINE void ky_store_##bits(void *at, ky_int##bits v, int n) {                            \
        __builtin_ia32_store##name(at, (KY_VECTOR(element))v, KY_MASK(n));                       \
    }
KY_MASKED_MOVES(8, char, dquqi128_mask)
KY_MASKED_MOVES(16, short, dquhi256_mask)
KY_MASKED_MOVES(32, int, dqusi512_mask)

typedef union {
    ky_int64 whole;
    long long __attribute__((vector_size(64))) half[2];
} ky_halves;

KY_INLINE ky_int64 ky_load_64(const void *at, int n) {
    ky_halves v = {{0}};
    v.half[0] = __builtin_ia32_loaddqudi512_mask(at, v.half[0], KY_MASK(n) & 0xff);
    v.half[1] = __builtin_ia32_loaddqudi512_mask(at + 64, v.half[1], KY_MASK(n) >> 8);
    return v.whole;
}

KY_INLINE void ky_store_64(void *at, ky_int64 v, int n) {
    __builtin_ia32_storedqudi512_mask(at, (ky_halves){v}.half[0], KY_MASK(n) & 0xff);
    __builtin_ia32_storedqudi512_mask(at + 64, (ky_halves){v}.half[1], KY_MASK(n) >> 8);
}
#elif defined __AVX2__
/* These call nothing: a call in a loop's tail would keep the loop's totals out of registers too. */
typedef int ky_pairs __attribute__((vector_size(16)));
typedef union {
    ky_int64 whole;
    ky_int32 half[2];
} ky_halves;

KY_INLINE ky_int32 ky_load_32(const void *at, int n) {
    return KY_IS_WHOLE(n) ? KY_WHOLE(32, at) : __builtin_ia32_maskloadd256(at, KY_LANE_NUMBERS < n);
}

KY_INLINE void ky_store_32(void *at, ky_int32 v, int n) {
    if (n < KY_LANES) return __builtin_ia32_maskstored256(at, KY_LANE_NUMBERS < n, v);
    KY_WHOLE(32, at) = v;
}

KY_INLINE ky_int64 ky_load_64(const void *at, int n) {
    if (KY_IS_WHOLE(n)) return KY_WHOLE(64, at);
    return (ky_halves){.half = {ky_load_32(at, 2 * n), ky_load_32(at + 32, 2 * n - KY_LANES)}}.whole;
}

KY_INLINE void ky_store_64(void *at, ky_int64 v, int n) {
    ky_store_32(at, (ky_halves){v}.half[0], 2 * n), ky_store_32(at + 32, (ky_halves){v}.half[1], 2 * n - KY_LANES);
}

/* Whole pairs go through a mask, and the last element by itself. */
KY_INLINE ky_int16 ky_load_16(const void *at, int n) {
    if (KY_IS_WHOLE(n)) return KY_WHOLE(16, at);
    const ky_int16 last = ((ky_int16)KY_EACH_LANE(KY_LANE_NUMBER) == (int16_t)(n - 1)) & ((const int16_t *)at)[n - 1];
    return last | (ky_int16)__builtin_ia32_maskloadd(at, (ky_pairs){0, 1, 2, 3} < n / 2);
}

KY_INLINE void ky_store_16(void *at, ky_int16 v, int n) {
    if (n == KY_LANES) return (void)(KY_WHOLE(16, at) = v);
    __builtin_ia32_maskstored(at, (ky_pairs){0, 1, 2, 3} < n / 2, (ky_pairs)v);
    ((int16_t *)at)[n - 1] = v[n - 1];
}

KY_INLINE ky_int8 ky_load_8(const void *at, int n) {
    if (n == KY_LANES) return KY_WHOLE(8, at);
    uint64_t bytes = 0;
    while (n--) bytes = bytes << 8 | ((const uint8_t *)at)[n];
    return (ky_int8)bytes;
}

KY_INLINE void ky_store_8(void *at, ky_int8 v, int n) {
    if (n == KY_LANES) return (void)(KY_WHOLE(8, at) = v);
    for (uint64_t bytes = (uint64_t)v; n--; bytes >>= 8) *(uint8_t *)at++ = bytes;
}
#elif defined KY_NEON
/* Lane by lane, for a call would keep a loop's totals out of registers. `n` may be 0 or less. */
#define KY_LANE_MOVES(bits)                                                                   \
    KY_INLINE ky_int##bits ky_load_##bits(const void *at, int n) {                            \
        const int##bits##_t *from = at;                                                       \
        if (n >= KY_LANES) return KY_WHOLE(bits, at);                                         \
        return (ky_int##bits){n > 0 ? from[0] : 0, n > 1 ? from[1] : 0, n > 2 ? from[2] : 0}; \
    }                                                                                         \
    KY_INLINE void ky_store_##bits(void *at, ky_int##bits v, int n) {                         \
        int##bits##_t *to = at;                                                               \
        if (n >= KY_LANES) return (void)(KY_WHOLE(bits, at) = v);                             \
        if (n > 0) to[0] = v[0];                                                              \
        if (n > 1) to[1] = v[1];                                                              \
        if (n > 2) to[2] = v[2];                                                              \
    }
KY_LANE_MOVES(8)
KY_LANE_MOVES(16)
KY_LANE_MOVES(32)
KY_LANE_MOVES(64)
#else
KY_COPYING_MOVES(8)
KY_COPYING_MOVES(16)
KY_COPYING_MOVES(32)
KY_COPYING_MOVES(64)
#endif

/* Lanes of `a` and `b`, numbered through both, in the constant order `from`. */
#if defined __clang__
#define ky_shuffle(a, b, from)                                                                                    \
    ({                                                                                                            \
        __typeof__((a) + (a)) picked;                                                                             \
        _Pragma("unroll") KY_FOR_LANES picked[lane] = ((from)[lane] < KY_LANES ? a : b)[(from)[lane] % KY_LANES]; \
        picked;                                                                                                   \
    })
#else
#define ky_shuffle(a, b, from) __builtin_shuffle(a, b, ky_convert(from, __typeof__((a) < (b))))
#endif
#define ky_swap_lanes(v, distance) ky_shuffle(v, v, KY_LANE_NUMBERS ^ (distance))

/* Where the compiler would go lane by lane, or the builtins differ between compilers, the instruction is named. */
#if defined KY_NEON
#define KY_INSTRUCTION(text, type, x)          \
    ({                                         \
        type result;                           \
        __asm__(text : "=w"(result) : "w"(x)); \
        result;                                \
    })
#define KY_IN_LANES(name, x) KY_INSTRUCTION(name " %0.4s, %1.4s", ky_float32, x)
#define KY_OVER_LANES(name, type, x) KY_INSTRUCTION(name " %s0, %1.4s", type, x)
#else
#define KY_INSTRUCTION(name, type, x)                    \
    ({                                                   \
        type result;                                     \
        __asm__(name " %1, %0" : "=v"(result) : "v"(x)); \
        result;                                          \
    })
#endif

#if defined __AVX512F__
KY_INLINE ky_int32 ky_widen_8(ky_int8 v) { return KY_INSTRUCTION("vpmovzxbd", ky_int32, v); }
KY_INLINE ky_int32 ky_widen_16(ky_int16 v) { return KY_INSTRUCTION("vpmovzxwd", ky_int32, v); }
KY_INLINE ky_int8 ky_narrow_8(ky_int32 v) { return KY_INSTRUCTION("vpmovdb", ky_int8, v); }
KY_INLINE ky_int16 ky_narrow_16(ky_int32 v) { return KY_INSTRUCTION("vpmovdw", ky_int16, v); }
#elif defined __AVX2__
KY_INLINE ky_int32 ky_widen_8(ky_int8 v) { return KY_INSTRUCTION("vpmovzxbd", ky_int32, (int64_t)v); }
KY_INLINE ky_int32 ky_widen_16(ky_int16 v) { return KY_INSTRUCTION("vpmovzxwd", ky_int32, v); }
KY_INLINE ky_int8 ky_narrow_8(ky_int32 v) {
    int64_t bytes;
    __asm__("vpshufb %2, %1, %1\n vextracti128 $1, %1, %0\n vpunpckldq %0, %x1, %0"
            : "=&x"(bytes), "+x"(v)
            : "x"((ky_int32){0} + 0x0c080400));
    return (ky_int8)bytes;
}
KY_INLINE ky_int16 ky_narrow_16(ky_int32 v) {
    ky_int16 halves;
    __asm__("vextracti128 $1, %1, %0\n vpackusdw %0, %x1, %0" : "=&x"(halves) : "x"(v & 0xffff));
    return halves;
}
#elif defined KY_NEON
KY_INLINE ky_int32 ky_widen_16(ky_int16 v) { return KY_INSTRUCTION("uxtl %0.4s, %1.4h", ky_int32, v); }
KY_INLINE ky_int32 ky_widen_8(ky_int8 v) {
    return ky_widen_16(KY_INSTRUCTION("uxtl %0.8h, %1.8b", ky_int16, (int32_t)v));
}
KY_INLINE ky_int16 ky_narrow_16(ky_int32 v) { return KY_INSTRUCTION("xtn %0.4h, %1.4s", ky_int16, v); }
KY_INLINE ky_int8 ky_narrow_8(ky_int32 v) {
    const ky_int16 halves = ky_narrow_16(v);
    return (ky_int8)KY_INSTRUCTION("xtn %0.8b, %1.8h", int32_t, halves);
}
#else
KY_INLINE ky_int32 ky_widen_16(ky_int16 v) { return ky_convert((ky_uint16)v, ky_int32); }
KY_INLINE ky_int32 ky_widen_8(ky_int8 v) { return ky_widen_16(ky_convert((ky_uint8)v, ky_int16)); }
KY_INLINE ky_int16 ky_narrow_16(ky_int32 v) { return ky_convert(v, ky_int16); }
KY_INLINE ky_int8 ky_narrow_8(ky_int32 v) { return ky_convert(ky_narrow_16(v), ky_int8); }
#endif

/* A vector of 64-bit elements takes two registers. gcc would fill or compare one lane by lane, which is slow to
 * compile as well as to run. So those work on its halves. */
#define KY_HALF(element) element __attribute__((vector_size(4 * KY_LANES)))
#define KY_HALVES(element)        \
    union {                       \
        KY_VECTOR(element) whole; \
        KY_HALF(element) half[2]; \
    }

#define KY_SPLAT_8(element, x) (KY_VECTOR(element)) KY_EACH_LANE(KY_THE_SAME)
#define KY_SPLAT_16 KY_SPLAT_8
#define KY_SPLAT_32 KY_SPLAT_8
#define KY_SPLAT_64(element, x)                            \
    ({                                                     \
        KY_HALVES(element) v;                              \
        v.half[0] = v.half[1] = x - (KY_HALF(element)){0}; \
        v.whole;                                           \
    })

#define KY_MASK_8 ky_narrow_8
#define KY_MASK_16 ky_narrow_16
#define KY_MASK_32
#define KY_MASK_64(condition) ky_convert(condition, ky_int64)

#define KY_REGISTER_TYPE(dtype, element, bits)                                                 \
    KY_INLINE ky_##dtype ky_splat_##dtype(element x) { return KY_SPLAT_##bits(element, x); }   \
    KY_INLINE ky_##dtype ky_select_##dtype(ky_bool condition, ky_##dtype yes, ky_##dtype no) { \
        const ky_int##bits mask = KY_MASK_##bits(condition);                                   \
        return (ky_##dtype)((mask & (ky_int##bits)yes) | (~mask & (ky_int##bits)no));          \
    }                                                                                          \
    KY_INLINE ky_##dtype ky_decode_##dtype(ky_int##bits v) { return (ky_##dtype)v; }           \
    KY_INLINE ky_int##bits ky_encode_##dtype(ky_##dtype v) { return (ky_int##bits)v; }

KY_REGISTER_TYPE(int8, int8_t, 8)
KY_REGISTER_TYPE(int16, int16_t, 16)
KY_REGISTER_TYPE(int32, int32_t, 32)
KY_REGISTER_TYPE(int64, int64_t, 64)
KY_REGISTER_TYPE(uint8, uint8_t, 8)
KY_REGISTER_TYPE(uint16, uint16_t, 16)
KY_REGISTER_TYPE(uint32, uint32_t, 32)
KY_REGISTER_TYPE(uint64, uint64_t, 64)
KY_REGISTER_TYPE(float32, float, 32)
KY_REGISTER_TYPE(float64, double, 64)
KY_REGISTER_TYPE(complex64, uint64_t, 64)

#define ky_select_bool ky_select_int32
KY_INLINE ky_bool ky_decode_bool(ky_int8 v) { return ky_widen_8(v) != 0; }
KY_INLINE ky_int8 ky_encode_bool(ky_bool v) { return ky_narrow_8(v & 1); }

#if defined __F16C__
KY_INLINE ky_float32 ky_decode_float16(ky_int16 v) { return KY_INSTRUCTION("vcvtph2ps", ky_float32, v); }
KY_INLINE ky_int16 ky_encode_float16(ky_float32 v) { return KY_INSTRUCTION("vcvtps2ph $0,", ky_int16, v); }
#elif defined KY_NEON
KY_INLINE ky_float32 ky_decode_float16(ky_int16 v) { return KY_INSTRUCTION("fcvtl %0.4s, %1.4h", ky_float32, v); }
KY_INLINE ky_int16 ky_encode_float16(ky_float32 v) { return KY_INSTRUCTION("fcvtn %0.4h, %1.4s", ky_int16, v); }
#else
KY_INLINE ky_float32 ky_decode_float16(ky_int16 v) {
    const ky_int32 bits = ky_widen_16(v), magnitude = bits & 0x7fff;
    const ky_int32 normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
    const ky_int32 denormal = (ky_int32)(ky_convert(magnitude, ky_float32) * 0x1p-24f);
    return (ky_float32)(ky_select_int32(magnitude < 0x400, denormal, normal) | (bits & 0x8000) << 16);
}

KY_INLINE ky_int16 ky_encode_float16(ky_float32 v) {
    const ky_int32 magnitude = (ky_int32)v & 0x7fffffff, sign = (ky_int32)v >> 16 & 0x8000;
    const ky_int32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Beside 0.5 a float's step is 2^-24, so the addition does the rounding. */
    const ky_int32 denormal = (ky_int32)((ky_float32)magnitude + 0.5f) - 0x3f000000;
    const ky_int32 finite = ky_select_int32(magnitude < 113 << 23, denormal, normal);
    const ky_int32 beyond = 0x7c00 | ((magnitude > 0x7f800000) & 0x200);
    return ky_narrow_16(ky_select_int32(magnitude < 143 << 23, finite, beyond) | sign);
}
#endif

/* To the nearest, ties to even. A NaN is made quiet, so that it is still one without its low bits. */
KY_INLINE ky_float32 ky_round_bfloat16(ky_float32 v) {
    const ky_int32 bits = (ky_int32)v;
    return (ky_float32)(ky_select_int32(v == v, bits + 0x7fff + (bits >> 16 & 1), bits | 0x400000) & ~0xffff);
}
KY_INLINE ky_float32 ky_decode_bfloat16(ky_int16 v) { return (ky_float32)(ky_widen_16(v) << 16); }
KY_INLINE ky_int16 ky_encode_bfloat16(ky_float32 v) { return ky_narrow_16((ky_int32)ky_round_bfloat16(v) >> 16); }

/* What kernels use: `bits` is the width of `dtype` in memory. Choosing while parsing spares the compiler an inlining.
 */
#define ky_load(dtype, bits, at, n) \
    ky_decode_##dtype(__builtin_choose_expr(KY_IS_WHOLE(n), KY_WHOLE(bits, at), ky_load_##bits(at, n)))
#define ky_store(dtype, bits, at, v, n)                                                      \
    __builtin_choose_expr(KY_IS_WHOLE(n), (void)(KY_WHOLE(bits, at) = ky_encode_##dtype(v)), \
                          ky_store_##bits(at, ky_encode_##dtype(v), n))
#define ky_broadcast(dtype, bits, at) ky_decode_##dtype(ky_splat_int##bits(*(const int##bits##_t *)(at)))

/* The pass that only moves elements, which need not be decoded. A row's last vector overlaps the one before it. */
static KY_OPTIMISED __attribute__((noinline, unused)) void ky_copy_tile(const ky_tile *tile, int size) {
    typedef char run __attribute__((vector_size(4 * KY_LANES), aligned(1)));
    const int64_t bytes = tile->columns * size, last = bytes - sizeof(run);
    ky_cursor from = tile->operands[0], to = tile->operands[1];
    for (int64_t rows = tile->rows; rows; rows--, from.at += from.row, to.at += to.row)
        if (last >= 0) {
            for (int64_t at = 0; at < last; at += sizeof(run)) *(run *)(to.at + at) = *(run *)(from.at + at);
            *(run *)(to.at + last) = *(run *)(from.at + last);
        } else {
            ky_store_32(to.at, ky_load_32(from.at, bytes / 4), bytes / 4);
            for (int64_t at = bytes & -4; at < bytes; at++) to.at[at] = from.at[at];
        }
}

/* So many bytes of each row, unless they are in place already. Whole rows are copied as one. */
static __attribute__((noinline, unused)) void ky_copy_rows(char *to, char *from, int64_t rows, int64_t pitch,
                                                           int64_t bytes) {
    if (to == from) return;
    ky_tile tile;
    tile.rows = bytes == pitch ? 1 : rows, tile.columns = bytes == pitch ? rows * bytes : bytes;
    tile.operands[0] = (ky_cursor){from, pitch, 1}, tile.operands[1] = (ky_cursor){to, pitch, 1};
    ky_copy_tile(&tile, 1);
}
