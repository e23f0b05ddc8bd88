/* Dot products of bytes: each lane adds up four unsigned bytes times four signed ones.
 *
 * Weights come in panels of 16 columns, whatever the instruction set. A step of a panel is one cache line, with four
 * bytes of the depth for each column. The method is chosen as the code runs, and all give the same sums. */
#pragma once
#if defined __AVX2__
#include <cpuid.h>
#elif defined KY_NEON
#include <sys/auxv.h>
#endif

#include "avx_vnni.h"
#include "maths.h"
#include "runtime.h"

enum {
    PANEL = 16,
    STEP = 4 * PANEL,                      /* bytes */
    PANEL_VECTORS = PANEL / KY_LANES,      /* in one step */
    STRIP_VECTORS = KY_LANES == 8 ? 2 : 4, /* the most that the registers hold of a row of the result, */
    STRIP_ROWS = 6,                        /* and the most rows */
};

typedef enum {
    WIDENED, /* in 16 bits, for any bytes */
    PAIRED,  /* x86's short form, which saturates unless the sum of two products fits 16 bits */
    NARROW,  /* the same, where all the products of a run fit 16 bits. Its totals must go through `whole` */
    SPLIT,   /* the same as PAIRED, where each step that might saturate has been made two */
    FUSED,   /* VNNI, or AArch64's sdot, whose unsigned operand must be `biased` if it may pass 127 */
} dot_method;

typedef int16_t halves __attribute__((vector_size(4 * KY_LANES)));
typedef uint16_t unsigned_halves __attribute__((vector_size(4 * KY_LANES)));

#if defined __AVX2__ || defined KY_NEON
#define HAS_FUSED
static int ask_for_fused(void) {
#if defined KY_NEON
    return getauxval(AT_HWCAP) >> 20 & 1;
#else
    unsigned a = 0, b, c = 0, d;
    __get_cpuid_count(7, KY_LANES == 8, &a, &b, &c, &d);
    return KY_LANES == 8 ? a >> 4 & 1 : c >> 11 & 1;
#endif
}

/* In a virtual machine, asking takes microseconds. */
static int runs_fused(void) {
    static _Atomic int answer;
    if (!answer) answer = 1 + ask_for_fused();
    return answer - 1;
}
#endif

#if defined __AVX2__
#define IN_PAIRS(name, a, b)                                         \
    ({                                                               \
        ky_int32 result;                                             \
        __asm__(name " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b)); \
        result;                                                      \
    })
#elif defined KY_NEON
/* Numbers for sdot's registers. By its name, the assembler would want the whole file to be for ARMv8.2. */
__asm__(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        ".equ .Lky_v\\n, \\n\n.endr");
#endif

#if defined __AVX2__
#define IN_REGISTER(x) __asm__("" : "+v"(x))
/* The compiler would put its own additions off, and spill their terms. */
#define ADDED(name, total, term)                               \
    ({                                                         \
        __asm__(name " %1, %0, %0" : "+v"(total) : "v"(term)); \
        total;                                                 \
    })
#else
#define IN_REGISTER(x)
#define ADDED(name, total, term) (total + term)
#endif

/* In each lane, the sum of the products of its two signed halves. */
KY_INLINE ky_int32 dot_halves(ky_int32 a, ky_int32 b) {
#if defined __AVX2__
    return IN_PAIRS("vpmaddwd", a, b);
#elif defined __SSE2__
    __asm__("pmaddwd %1, %0" : "+x"(a) : "x"(b));
    return a;
#else
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

KY_INLINE ky_int32 whole(ky_int32 total, const dot_method method) {
    return method == NARROW ? dot_halves(total, ky_splat_int32(0x10001)) : total;
}

/* What `biased` takes off each byte. */
KY_INLINE int bias_of(const dot_method method) {
#if defined KY_NEON
    if (method == FUSED) return 128;
#endif
    return 0;
}

KY_INLINE ky_int32 biased(ky_int32 bytes, const dot_method method) {
    return bytes ^ (int32_t)(bias_of(method) * 0x01010101u);
}

KY_INLINE ky_int32 dot(ky_int32 total, ky_int32 plain, ky_int32 with_sign, const dot_method method) {
    if (method == FUSED) {
#if defined __AVX512F__
        __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(plain), "v"(with_sign));
#elif defined KY_NEON
        __asm__(".inst 0x4e809400 + .Lky_%0 + (.Lky_%1 << 5) + (.Lky_%2 << 16)"
                : "+w"(total)
                : "w"(plain), "w"(with_sign));
#elif defined HAS_FUSED
        __asm__("ky_vpdpbusd %2, %1, %0" : "+x"(total) : "x"(plain), "x"(with_sign));
#endif
        return total;
    }
#if defined __AVX2__
    if (method == NARROW) return ADDED("vpaddw", total, IN_PAIRS("vpmaddubsw", plain, with_sign));
    if (method != WIDENED) return ADDED("vpaddd", total, whole(IN_PAIRS("vpmaddubsw", plain, with_sign), NARROW));
#endif
    total = ADDED("vpaddd", total, dot_halves(plain & 0xff00ff, (ky_int32)((halves)with_sign << 8 >> 8)));
    return ADDED("vpaddd", total,
                 dot_halves((ky_int32)((unsigned_halves)plain >> 8), (ky_int32)((halves)with_sign >> 8)));
}

KY_INLINE ky_int32 four_bytes(const void *at) {
    int32_t word;
    __builtin_memcpy(&word, at, sizeof word);
    ky_int32 bytes = ky_splat_int32(word);
    IN_REGISTER(bytes); /* or they are masked one word at a time, and then spread again */
    return bytes;
}

/* Vector number `v` of a line that goes on in the next panel. */
KY_INLINE ky_int32 in_panels(const char *line, int64_t pitch, const int v) {
    return KY_WHOLE(32, line + v / PANEL_VECTORS * pitch + v % PANEL_VECTORS * sizeof(ky_int32));
}

KY_INLINE int32_t sum_of_lanes(ky_int32 x) {
#pragma GCC unroll 4
    for (int distance = KY_LANES / 2; distance; distance /= 2) x += ky_swap_lanes(x, distance);
    return x[0];
}

#define UNROLLED _Pragma("GCC unroll 8")
#define EACH_TOTAL(rows, vectors) \
    UNROLLED for (int row = 0; row < (rows); row++) UNROLLED for (int v = 0; v < (vectors); v++)

/* Memory that is asked for bit by bit, while a strip multiplies. */
typedef struct {
    const char *at;
    int64_t step;
} lookahead;

KY_INLINE lookahead spread_over(const char *at, int64_t bytes, int64_t steps) {
    return (lookahead){at, ky_min(STEP, ky_ceil_div(bytes, steps))};
}

typedef struct {
    int64_t height, width;
} plane;

/* See Geometry in loops/kernel.py. */
typedef struct {
    int64_t groups, rows, columns, depth;
    int64_t left_batch, left_row, left_depth, right_batch, right_depth, right_column, panel_bytes;
    int64_t inner, left_outer, right_outer, left_offset, right_offset;
} geometry;

/* How many blocks of rows give the threads equal shares, with `across` tasks in each. */
static int64_t blocks_down(int64_t rows, int64_t most, int64_t across, int threads) {
    int64_t down = ky_ceil_div(rows, most);
    while (down * across < 8 * threads && down * across % threads && rows / down >= 4 * STRIP_ROWS) down++;
    return down;
}
