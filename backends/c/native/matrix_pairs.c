/* Products of bfloat16s by AVX512-BF16, in which a packed word holds two neighbours along the depth.
 *
 * The instruction takes denormals for zero. So packing notes the least exponent of each operand, and a panel in which a
 * denormal could arise is done by the same arithmetic in floats. Those two steps give what the instruction gives. */
#include "matrices.h"

enum { LEAST_EXPONENTS = 2 * 127 + 2 * 7 - 126 }; /* below this sum, a product may have a bit under 2^-126 */

enum { LINES_AHEAD = 4 };

static int has_pairs;

/* On Intel's processors the instruction is no faster than two multiply-adds. */
__attribute__((constructor)) static void find_pairs(void) {
    uint32_t a, b, c, d;
    __asm__("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(0), "c"(0));
    const int amd = b == 0x68747541; /* "Auth" */
    __asm__("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(7), "c"(1));
    has_pairs = amd && a >> 5 & 1;
}

KY_INLINE ky_float32 add_pairs(ky_float32 total, ky_float32 v, float factor) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(v), "v"(ky_splat_float32(factor)));
    return total;
}

KY_INLINE ky_float32 add_halves(ky_float32 total, ky_float32 v, float factor) {
    const ky_int32 a = (ky_int32)v, b = (ky_int32)ky_splat_float32(factor);
    total = ky_fma((ky_float32)(a & ~0xffff), (ky_float32)(b & ~0xffff), total);
    return ky_fma((ky_float32)(a << 16), (ky_float32)(b << 16), total);
}

STRIP_OF(add_pairs, 6, 1)
STRIP_OF(add_pairs, 6, 2)
STRIP_OF(add_pairs, 6, 3)
STRIP_OF(add_pairs, 4, 4)
STRIP_OF(add_pairs, 5, 4)
STRIP_OF(add_pairs, 6, 4)
STRIP_OF(add_halves, 6, 1)
STRIP_OF(add_halves, 6, 2)
#define ALWAYS(it) {it, it, it, it, it, it}

static void add_halves_6_3(float *sums, const float *left, const float *right, int count, sweep *work) {
    add_halves_6_2(sums, left, right, count, work);
    add_halves_6_1(sums + 2 * LINE, left, right + 2 * work->apart, count, work);
}

static void add_halves_6_4(float *sums, const float *left, const float *right, int count, sweep *work) {
    add_halves_6_2(sums, left, right, count, work);
    add_halves_6_2(sums + 2 * LINE, left, right + 2 * work->apart, count, work);
}

static const strip_table pair_strips = {
    {ALWAYS(add_pairs_6_1),
     ALWAYS(add_pairs_6_2),
     ALWAYS(add_pairs_6_3),
     {add_pairs_4_4, add_pairs_4_4, add_pairs_4_4, add_pairs_4_4, add_pairs_5_4, add_pairs_6_4}},
    add_pairs_4_4};
static const strip_table careful_strips = {
    {ALWAYS(add_halves_6_1), ALWAYS(add_halves_6_2), ALWAYS(add_halves_6_3), ALWAYS(add_halves_6_4)}, add_halves_6_4};

typedef short halves __attribute__((vector_size(64)));

/* Each half of `least` is twice the least magnitude so far, less one, so that a zero counts as the greatest. */
KY_INLINE ky_int32 noted(ky_int32 words, halves *least) {
    __asm__("vpminuw %1, %0, %0" : "+v"(*least) : "v"((halves)words + (halves)words - 1));
    return words;
}

/* Far below 0 if there is a denormal. */
static int least_exponent(halves least) {
    int lowest = 0xffff;
    for (int k = 0; k < 2 * KY_LANES; k++) lowest = ky_min(lowest, (uint16_t)least[k]);
    return lowest < 0xff ? -LEAST_EXPONENTS : (lowest + 1) >> 8;
}

/* The pairs of one line that is dense along the depth, of which `rest` remains. */
KY_INLINE ky_int32 pairs_along(const char *from, int64_t rest) {
    if (rest >= 2 * KY_LANES) return KY_WHOLE(32, from);
    return (ky_int32)__builtin_ia32_loaddquhi512_mask((const void *)from, (halves){0}, (1u << rest) - 1);
}

/* A pair from each of `n` lines that lie side by side. */
KY_INLINE ky_int32 pairs_across(const char *from, int64_t step, int64_t rest, int n) {
    if (rest > 1 && n == KY_LANES)
        return ky_widen_16(KY_WHOLE(16, from)) | ky_widen_16(KY_WHOLE(16, from + step)) << 16;
    return ky_widen_16(ky_load_16(from, rest > 0 ? n : 0)) | ky_widen_16(ky_load_16(from + step, rest > 1 ? n : 0))
                                                                 << 16;
}

/* What `pack_lines` does. Gives the least exponent. */
static __attribute__((noinline)) int pack_paired_lines(float *to, operand from, int64_t lines, int64_t depth) {
    halves least = ~(halves){0};
    ky_int32 square[KY_LANES];
    if (from.step == SIZE)
        for (; lines; lines--, to += PITCH, from.at += from.line)
            for (int64_t k = 0; k < depth; k += 2 * KY_LANES) {
                __builtin_prefetch(from.at + k * SIZE + LINES_AHEAD * from.line);
                *(ky_int32 *)(to + (k >> 1)) = noted(pairs_along(from.at + k * SIZE, depth - k), &least);
            }
    else
        for (int64_t k = 0; k < depth; k += 2 * KY_LANES)
            for (int64_t line = 0; line < lines; line += KY_LANES) {
                const char *at = moved(from, line, k).at;
                for (int pair = 0; pair < KY_LANES; pair++, at += 2 * from.step)
                    square[pair] =
                        noted(pairs_across(at, from.step, depth - k - 2 * pair, ky_lanes(lines - line)), &least);
                transpose_words(to + line * PITCH + k / 2, PITCH, square, sizeof *square);
            }
    return least_exponent(least);
}

/* What `pack_panel` does. Gives the least exponent. */
static __attribute__((noinline)) int pack_paired_panel(float *to, operand from, int64_t columns, int64_t depth) {
    halves least = ~(halves){0};
    ky_int32 square[KY_LANES];
    if (from.line == SIZE)
        for (; depth > 0; depth -= 2, to += LINE, from.at += 2 * from.step)
#pragma GCC unroll 4
            for (int at = 0; at < PANEL; at += LINE) {
                if (at >= columns) break;
                *(ky_int32 *)in_panel(to, at) =
                    noted(pairs_across(from.at + at * SIZE, from.step, depth, ky_lanes(columns - at)), &least);
            }
    else
        for (int64_t at = 0; at < columns; at += LINE)
            for (int64_t k = 0; k < depth; k += 2 * KY_LANES) {
                const char *line = moved(from, at, k).at;
                for (int c = 0; c < LINE; c++, line += from.line)
                    square[c] = noted(pairs_along(line, at + c < columns ? depth - k : 0), &least);
                transpose_words(in_panel(to, at) + k / 2 * LINE, LINE, square, sizeof *square);
            }
    return least_exponent(least);
}
