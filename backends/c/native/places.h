/* What the routines share whose results are places: their geometry, and the ranking of floats. */
#pragma once
#include "runtime.h"

/* See `_places` in loops/factors.py. */
typedef struct {
    int64_t batch, rows, count, unused[13], length, classes, flag;
} geometry;

enum {
    FINISHED = 1024,             /* places at a time */
    MOST_COUNTED = 12 * KY_LANES /* keys that are ranked by comparing each with all */
};

/* Keys, and where each came from. Both arrays have a vector to spare. */
typedef struct {
    int32_t *keys;
    uint32_t *places;
} list;

KY_INLINE const geometry *geometry_of(const ky_call *call) {
    return (const geometry *)(call->scalars + call->nest->scalars);
}

KY_INLINE int64_t array_bytes(int64_t length) { return ky_round_up(4 * (length + KY_LANES), 64); }

KY_INLINE void *take_array(char **memory, int64_t length) {
    *memory += array_bytes(length);
    return *memory - array_bytes(length);
}

KY_INLINE list take_list(char **memory, int64_t length) {
    int32_t *const keys = take_array(memory, length);
    return (list){keys, take_array(memory, length)};
}

/* A bit for each lane that is true. */
KY_INLINE unsigned lanes_of(ky_bool v) {
#if defined __AVX512F__
    return __builtin_ia32_cvtd2mask512(v);
#elif defined __AVX2__
    return __builtin_ia32_movmskps256((ky_float32)v);
#else
    return (v[0] & 1) | (v[1] & 2) | (v[2] & 4) | (v[3] & 8);
#endif
}

/* Integers in the order of some floats, or with a `sign` of -1 in the reverse. Zeros are equal, and NaN is greatest. */
KY_INLINE ky_int32 keys_of(ky_float32 x, ky_int32 sign) {
    const ky_int32 bits = (ky_int32)x, negative = (bits >> 31) & (x == x), turned = negative ^ sign;
    return (((bits | (x != x)) & 0x7fffffff) ^ turned) - turned;
}

KY_INLINE ky_int32 lesser(ky_int32 a, ky_int32 b) {
#if defined __AVX2__
    __asm__("vpminsd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return ky_select_int32(a < b, a, b);
#endif
}

/* Adds some lanes of a vector, whose first came from `place`. Returns the list's new length. */
KY_INLINE int64_t append(list to, int64_t length, ky_int32 keys, int64_t place, unsigned lanes) {
#if defined __AVX512F__
    KY_WHOLE(32, to.keys + length) = __builtin_ia32_compresssi512_mask(keys, keys, lanes);
    KY_WHOLE(32, to.places + length) = __builtin_ia32_compresssi512_mask(KY_LANE_NUMBERS + (int)place, keys, lanes);
    return length + __builtin_popcount(lanes);
#else
    for (; lanes; lanes &= lanes - 1, length++)
        to.keys[length] = keys[__builtin_ctz(lanes)], to.places[length] = place + __builtin_ctz(lanes);
    return length;
#endif
}

static list sort_by_counting(list from, list to, int length) {
    for (int first = 0; first < length; first += KY_LANES) {
        const ky_int32 own = KY_WHOLE(32, from.keys + first);
        const int lanes = ky_lanes(length - first);
        ky_int32 before = {0}, after = {0};
        int other = 0;
        for (; other < first; other++) before -= own >= from.keys[other];
        for (; other < first + lanes; other++)
            before -= (own > from.keys[other]) | ((own == from.keys[other]) & (KY_LANE_NUMBERS > other - first));
        for (; other < length; other++) after -= own > from.keys[other];
        const ky_int32 ranks = before + after;
        for (int lane = 0; lane < lanes; lane++)
            to.keys[ranks[lane]] = from.keys[first + lane], to.places[ranks[lane]] = from.places[first + lane];
    }
    return to;
}

KY_INLINE int digit_of(int32_t key, int byte) { return ((uint32_t)key ^ 1u << 31) >> 8 * byte & 255; }

/* Returns whichever of the two lists is then in order. Equal keys keep theirs. */
static list sort(list from, list to, int64_t length) {
    if (length <= MOST_COUNTED) return sort_by_counting(from, to, length);
    uint32_t starts[4][256] = {0};
    for (int64_t at = 0; at < length; at++)
#pragma GCC unroll 4
        for (int byte = 0; byte < 4; byte++) starts[byte][digit_of(from.keys[at], byte)]++;
    for (int byte = 0; byte < 4; byte++) {
        uint32_t *const next = starts[byte];
        if (next[digit_of(from.keys[0], byte)] == (uint32_t)length) continue;
        for (uint32_t digit = 0, total = 0; digit < 256; digit++) {
            const uint32_t count = next[digit];
            next[digit] = total, total += count;
        }
        for (int64_t at = 0; at < length; at++) {
            const int32_t key = from.keys[at];
            const uint32_t place = next[digit_of(key, byte)]++;
            to.keys[place] = key, to.places[place] = from.places[at];
        }
        const list sorted = to;
        to = from, from = sorted;
    }
    return from;
}

/* A key that at least `count` of a row's are no greater than, and seldom many more. The row is cut into twice as many
 * groups, and each group's least is a different element. */
static int32_t bound(const float *row, int64_t length, int64_t count, ky_int32 sign, list a, list b) {
    const int64_t groups = ky_round_up(2 * count, KY_LANES);
    if (length < 2 * groups) return __INT32_MAX__;
    for (int64_t at = 0; at < groups; at += KY_LANES)
        KY_WHOLE(32, a.keys + at) = keys_of((ky_float32)KY_WHOLE(32, row + at), sign);
    const int64_t run = length < 16 * groups ? KY_LANES : 4 * KY_LANES;
    for (int64_t at = groups, group = 0; at + run <= length; group = group + KY_LANES < groups ? group + KY_LANES : 0) {
        ky_int32 least = KY_WHOLE(32, a.keys + group);
        for (const int64_t end = at + run; at < end; at += KY_LANES)
            least = lesser(least, keys_of((ky_float32)KY_WHOLE(32, row + at), sign));
        KY_WHOLE(32, a.keys + group) = least;
    }
    return sort(a, b, groups).keys[count - 1];
}

/* The places of the `count` least of a row, or greatest, in order. They are in one of the two lists, which each have
 * room for the row. */
static const uint32_t *top_places(const float *row, int64_t length, int64_t count, int descending, list a, list b) {
    const ky_int32 sign = ky_splat_int32(-descending);
    const int32_t limit = bound(row, length, count, sign, a, b);
    int64_t found = 0, at = 0;
    /* Once there are enough, a later key that equals the limit cannot be among them. */
    for (; at + KY_LANES <= length; at += KY_LANES) {
        const ky_int32 keys = keys_of((ky_float32)KY_WHOLE(32, row + at), sign);
        const unsigned lanes = lanes_of(keys <= limit - (found >= count));
        if (lanes || 128 * count > length) found = append(a, found, keys, at, lanes);
    }
    if (at < length) {
        const ky_int32 keys = keys_of((ky_float32)ky_load_32(row + at, length - at), sign);
        found = append(a, found, keys, at, lanes_of((keys <= limit) & (KY_LANE_NUMBERS < (int)(length - at))));
    }
    return sort(a, b, found).places;
}

/* Gives the nest one row of `count` places: those that are `found`, and then -1. */
static void finish_row(const ky_call *call, const ky_services *services, int64_t row, const uint32_t *places,
                       int64_t found, char *staging) {
    int64_t wide[FINISHED];
    for (int64_t first = 0, count = geometry_of(call)->count; first < count; first += FINISHED) {
        const int64_t columns = ky_min(FINISHED, count - first);
        for (int64_t at = 0; at < columns; at++) wide[at] = first + at < found ? (int64_t)places[first + at] : -1;
        services->finish(call, (ky_cursor){(char *)wide, 8 * columns, 8}, row, 1, first, columns, staging);
    }
}

typedef struct {
    const ky_call *call;
    const ky_services *services;
    char *memory;
    int64_t thread_bytes;
} rows_job;

/* Shares the rows among threads. Each has its staging, and then so many `arrays` as long as a row. */
static int run_rows(const ky_call *call, const ky_services *services, ky_task *task, int arrays, double row_cycles) {
    const geometry *shape = geometry_of(call);
    if (!shape->rows || !shape->count) return 1;
    const int threads = ky_threads_for(shape->rows, row_cycles * shape->rows, call->threads);
    rows_job job = {call, services, 0, call->staging + arrays * array_bytes(shape->length)};
    if (!(job.memory = services->workspace(threads * job.thread_bytes))) return 0;
    services->parallel(task, &job, shape->rows, row_cycles * shape->rows, threads);
    return 1;
}
