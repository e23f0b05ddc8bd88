/* Depthwise convolutions. A vector holds channels, and the window slides along a strip of pixels in registers.
 * Small groups go the same way: a vector holds the filters of several, and each lane picks its own input. */
#include "convolutions.h"

enum {
    ANY_TAPS = 0,
    MOST_CHANNELS = 512,      /* of a block */
    FINISHED_TOGETHER = 4096, /* floats */
};

typedef struct {
    int64_t runs, pitch; /* of the table */
    int64_t first, channels, sum_pitch;
    const float *filters;
    int64_t apart;                       /* from one band to the next */
    int64_t taps;                        /* of a line of the window */
    int64_t group_channels, group_shift; /* A group's filters are 2 to that power. */
} sliding;

/* An input is loaded once for all the taps that see it. */
KY_INLINE void add_taps(ky_float32 *totals, table seen, int64_t at, const float *filters, const int n, const int taps,
                        const int stride) {
#pragma GCC unroll 32
    for (int x = 0; x < (STRIP - 1) * stride + taps; x++) {
        const ky_float32 input = ky_load(float32, 32, seen[x] + at, n);
#pragma GCC unroll 8
        for (int tap = 0; tap < taps; tap++)
            if (x >= tap && (x - tap) % stride == 0 && (x - tap) / stride < STRIP)
                totals[(x - tap) / stride] =
                    ky_fma(input, ky_load(float32, 32, filters + tap * BAND, KY_LANES), totals[(x - tap) / stride]);
    }
}

KY_INLINE const float *filters_from(const sliding *work, uint64_t filter) {
    return work->filters + filter / BAND * work->apart + filter % BAND;
}

KY_INLINE void store_strip(float *sums, int64_t pitch, const ky_float32 *totals) {
#pragma GCC unroll 8
    for (int row = 0; row < STRIP; row++) *(ky_float32 *)(sums + row * pitch) = totals[row];
}

/* Each run is a line of the window, with so many taps. */
KY_INLINE void slide_vector(float *sums, table seen, const sliding *work, int64_t channel, const int n, const int taps,
                            const int stride) {
    ky_float32 totals[STRIP] = {0};
    const float *filters = filters_from(work, channel);
    const int64_t at = work->first + channel;
    for (int64_t run = work->runs; run; run--, seen += work->pitch) {
        if (taps != ANY_TAPS) {
            add_taps(totals, seen, at, filters, n, taps, stride), filters += taps * BAND;
            continue;
        }
        int64_t tap = 0;
        for (; tap + 4 <= work->taps; tap += 4, filters += 4 * BAND)
            add_taps(totals, seen + tap, at, filters, n, 4, stride);
        for (; tap < work->taps; tap++, filters += BAND) add_taps(totals, seen + tap, at, filters, n, 1, stride);
    }
    store_strip(sums + channel, work->sum_pitch, totals);
}

KY_INLINE void slide(float *sums, table seen, const sliding *work, const int taps, const int stride) {
    int64_t channel = 0;
    for (; channel + KY_LANES <= work->channels; channel += KY_LANES)
        slide_vector(sums, seen, work, channel, KY_LANES, taps, stride);
    if (channel < work->channels) slide_vector(sums, seen, work, channel, work->channels - channel, taps, stride);
}

typedef void slide_function(float *sums, table seen, const sliding *work);

#define SLIDE_OF(taps, stride)                                                          \
    static void slide_##taps##_##stride(float *sums, table seen, const sliding *work) { \
        slide(sums, seen, work, taps, stride);                                          \
    }
SLIDE_OF(1, 1)
SLIDE_OF(3, 1)
SLIDE_OF(3, 2)
SLIDE_OF(5, 1)
SLIDE_OF(5, 2)
SLIDE_OF(ANY_TAPS, 1)

KY_INLINE ky_float32 pick_lanes(ky_float32 v, ky_int32 from) {
#if defined __clang__
    return KY_LANEWISE(ky_float32, v[from[lane]]);
#else
    return __builtin_shuffle(v, from);
#endif
}

/* Each run is a tap. */
static void filter_groups(float *sums, table seen, const sliding *work) {
    const int channels = work->group_channels, shift = work->group_shift;
    const ky_int32 own = (KY_LANE_NUMBERS >> shift) * channels;
    for (int64_t filter = 0; filter < work->channels; filter += KY_LANES) {
        ky_float32 totals[STRIP] = {0};
        const float *filters = filters_from(work, filter);
        const int64_t first = (work->first + filter >> shift) * channels;
        const int seen_by_all = ((ky_lanes(work->channels - filter) - 1 >> shift) + 1) * channels;
        for (table run = seen; run < seen + work->runs * work->pitch; run += work->pitch)
            for (int at = 0; at < channels; at += KY_LANES) {
                ky_float32 inputs[STRIP];
#pragma GCC unroll 8
                for (int row = 0; row < STRIP; row++)
                    inputs[row] = ky_load(float32, 32, run[row] + first + at, ky_lanes(seen_by_all - at));
                for (int channel = 0; channel < ky_lanes(channels - at); channel++, filters += BAND) {
                    const ky_float32 weights = ky_load(float32, 32, filters, KY_LANES);
#pragma GCC unroll 8
                    for (int row = 0; row < STRIP; row++)
                        totals[row] = ky_fma(pick_lanes(inputs[row], own + channel), weights, totals[row]);
                }
            }
        store_strip(sums + filter, work->sum_pitch, totals);
    }
}

/* The same rule is in ../filters.py. */
static int has_small_groups(const geometry *shape) {
    return shape->groups > 1 && shape->filters < BAND && BAND % shape->filters == 0 &&
           shape->image_group <= shape->filters;
}

/* Null if each tap must be a run of its own, or if lines are too short to fill a strip. */
static slide_function *slider(const geometry *shape) {
    const int64_t taps = shape->window.width, stride = shape->stride.width;
    const int depthwise = shape->filters == shape->channels && shape->image_group == 1;
    if (!depthwise || shape->dilation.width > 1 || stride > 2 || taps < 2 || shape->result.width <= STRIP / 2) return 0;
    if (stride == 2) return taps == 3 ? slide_3_2 : taps == 5 ? slide_5_2 : 0;
    return taps == 3 ? slide_3_1 : taps == 5 ? slide_5_1 : slide_ANY_TAPS_1;
}

static void filter_block(const convolution *job, const block *place, const float *filters) {
    const geometry *shape = &job->shape;
    slide_function *const along_lines = slider(shape);
    const int64_t stride = along_lines ? shape->stride.width : 1, pitch = ky_round_up(place->filters, KY_LANES);
    sliding work = {job->runs, table_pitch(job), place->filter, place->filters, pitch, filters, band_floats(shape)};
    work.taps = shape->window.width, work.group_channels = shape->image_group;
    work.group_shift = __builtin_ctzl(shape->filters * shape->image_group / shape->channels);
    slide_function *const filter = along_lines ? along_lines : work.group_shift ? filter_groups : slide_1_1;
    segment at = {.count = place->pixels};
    if (along_lines)
        at = first_segment(shape, place->pixel, place->pixels), work.runs = shape->window.height,
        work.pitch *= work.taps;
    else
        fill_table(job, place);
    for (int64_t done = 0, finished = 0; at.count; at = next_segment(shape, at, place->pixels - done)) {
        for (int64_t i = 0; along_lines && i < work.runs; i++)
            point(job, place->table + i * work.pitch, line_at(job, place, &at, i), at.x * stride - shape->padding.width,
                  1, (ky_round_up(at.count, STRIP) - 1) * stride + shape->window.width);
        for (int64_t x = 0; x < at.count; x += STRIP) {
            filter(place->sums + (done - finished) * pitch, place->table + x * stride, &work);
            done += ky_min(STRIP, at.count - x);
            if ((done - finished) * pitch < FINISHED_TOGETHER && done < place->pixels) continue;
            finish(job, place, place->sums, pitch, place->pixel + finished, done - finished, place->filter,
                   place->filters);
            finished = done;
        }
    }
}
