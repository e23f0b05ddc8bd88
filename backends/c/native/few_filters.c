/* Convolutions with too few filters to fill a vector. A vector holds a part of a run instead, and its lanes are added
 * at the end. */
#include "convolutions.h"

enum {
    DOT_PIXELS = 4,
    DOT_FILTERS = KY_LANES / DOT_PIXELS,
    LONE_PIXELS = KY_LANES < STRIP ? KY_LANES : STRIP, /* for one filter */
    FEWEST_DOT_PIXELS = 32,                            /* that pay for unpacking the filters */
};

/* These loads are seldom aligned, and adding up the lanes takes three steps for each filter. */
static int suits_few_filters(const convolution *job) {
    const geometry *shape = &job->shape;
    const int64_t vectors = job->runs * ky_ceil_div(job->run_length, KY_LANES);
    return shape->pixels >= FEWEST_DOT_PIXELS && shape->filters * (3 * vectors + 6) < 2 * shape->depth;
}

/* Of one unpacked filter, in which zeros fill each run's last vector. */
KY_INLINE int64_t unpacked_floats(const convolution *job) { return job->runs * ky_round_up(job->run_length, KY_LANES); }

static void unpack_filters(const convolution *job) {
    const geometry *shape = &job->shape;
    const int64_t length = job->run_length, padded = ky_round_up(length, KY_LANES);
    float *to = job->transformed;
    for (int64_t group = 0; group < shape->groups; group++)
        for (int64_t filter = 0; filter < shape->filters; filter++) {
            const float *from = job->packed + group * band_floats(shape) + filter;
            for (int64_t run = 0; run < job->runs; run++, from += length * BAND)
                for (int64_t k = 0; k < padded; k++) *to++ = k < length ? from[k * BAND] : 0;
        }
}

/* Halves the number of vectors, and of the lanes that each sum is spread over. */
KY_INLINE void add_pairs(ky_float32 *totals, const int bit) {
    const ky_int32 low = KY_LANE_NUMBERS + (((KY_LANE_NUMBERS & bit) != 0) & (KY_LANES - bit)), high = low + bit;
#pragma GCC unroll 8
    for (int n = 0; n < KY_LANES / 2 / bit; n++) {
        const ky_float32 a = totals[2 * n], b = totals[2 * n + 1];
        totals[n] = ky_shuffle(a, b, low) + ky_shuffle(a, b, high);
    }
}

/* Lane `n` gets the sum of vector `n`'s lanes. */
KY_INLINE ky_float32 lane_sums(ky_float32 *totals) {
    add_pairs(totals, 1);
    add_pairs(totals, 2);
    if (KY_LANES > 4) add_pairs(totals, 4);
    if (KY_LANES > 8) add_pairs(totals, 8);
    return totals[0];
}

KY_INLINE void add_dots(ky_float32 *totals, table seen, int64_t at, const float *filters, int64_t apart, const int n,
                        const int pixels, const int count) {
#pragma GCC unroll 8
    for (int pixel = 0; pixel < pixels; pixel++) {
        const ky_float32 inputs = ky_load(float32, 32, seen[pixel] + at, n);
#pragma GCC unroll 4
        for (int k = 0; k < count; k++)
            totals[pixel * count + k] =
                ky_fma(inputs, *(const ky_float32 *)(filters + k * apart), totals[pixel * count + k]);
    }
}

KY_INLINE void dot_filters(const convolution *job, const block *place, int64_t first, const int pixels,
                           const int count) {
    const int64_t apart = unpacked_floats(job), length = job->run_length, pitch = job->shape.filters;
    for (int64_t pixel = 0; pixel < place->pixels; pixel += pixels) {
        ky_float32 totals[KY_LANES] = {0};
        const float *filters = job->transformed + (place->group * pitch + first) * apart;
        table seen = place->table + pixel;
        for (int64_t run = 0; run < job->runs; run++, seen += table_pitch(job)) {
            int64_t at = 0;
            for (; at + KY_LANES <= length; at += KY_LANES, filters += KY_LANES)
                add_dots(totals, seen, at, filters, apart, KY_LANES, pixels, count);
            if (at < length)
                add_dots(totals, seen, at, filters, apart, length - at, pixels, count), filters += KY_LANES;
        }
        const ky_float32 sums = lane_sums(totals);
        for (int k = 0; k < pixels; k++)
            __builtin_memcpy(place->sums + (pixel + k) * pitch + first, (const float *)&sums + k * count,
                             count * sizeof(float));
    }
}

static void dot_block(const convolution *job, const block *place, const float *packed) {
    fill_table(job, place);
    int64_t first = 0;
    for (; first + DOT_FILTERS <= place->filters; first += DOT_FILTERS)
        dot_filters(job, place, first, DOT_PIXELS, DOT_FILTERS);
    for (; first < place->filters; first++) dot_filters(job, place, first, LONE_PIXELS, 1);
    finish(job, place, place->sums, place->filters, place->pixel, place->pixels, 0, place->filters);
}
