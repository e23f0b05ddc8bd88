/* Depthwise convolutions. A vector holds channels, and the window slides along a strip of pixels in registers. */
#include "convolutions.h"

enum {
    MOST_CHANNELS = 512,      /* of a block */
    FINISHED_TOGETHER = 4096, /* floats */
};

typedef struct {
    int64_t runs, pitch; /* of the table */
    int64_t first, channels, sum_pitch;
    const float *filters;
    int64_t apart; /* from one band to the next */
} sliding;

/* Each run is a line of the window, with so many taps. An input is loaded once for all those that see it. */
KY_INLINE void slide_vector(float *sums, table seen, const sliding *work, int64_t channel, const int n, const int taps,
                            const int stride) {
    ky_float32 totals[STRIP] = {0};
    const float *filters = work->filters + (uint64_t)channel / BAND * work->apart + (uint64_t)channel % BAND;
    const int64_t at = work->first + channel;
    for (int64_t run = work->runs; run; run--, seen += work->pitch, filters += taps * BAND)
#pragma GCC unroll 32
        for (int x = 0; x < (STRIP - 1) * stride + taps; x++) {
            ky_float32 input = ky_load(float32, 32, seen[x] + at, n);
#pragma GCC unroll 8
            for (int tap = 0; tap < taps; tap++)
                if (x >= tap && (x - tap) % stride == 0 && (x - tap) / stride < STRIP)
                    totals[(x - tap) / stride] =
                        ky_fma(input, ky_load(float32, 32, filters + tap * BAND, KY_LANES), totals[(x - tap) / stride]);
        }
    const int64_t pitch = work->sum_pitch;
#pragma GCC unroll 8
    for (int row = 0; row < STRIP; row++) *(ky_float32 *)(sums + row * pitch + channel) = totals[row];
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
SLIDE_OF(7, 1)

/* Null if each tap must be a run of its own, or if lines are too short to fill a strip. */
static slide_function *slider(const geometry *shape) {
    static slide_function *const usual[2][3] = {{slide_3_1, slide_5_1, slide_7_1}, {slide_3_2, slide_5_2}};
    const int64_t taps = shape->window.width, stride = shape->stride.width;
    const int fits = shape->dilation.width == 1 && stride <= 2 && taps % 2 && taps >= 3 && taps <= 7;
    return fits && shape->result.width > STRIP / 2 ? usual[stride - 1][taps / 2 - 1] : 0;
}

static void filter_block(const convolution *job, const block *place, const float *filters) {
    const geometry *shape = &job->shape;
    slide_function *const along_lines = slider(shape);
    const int64_t stride = along_lines ? shape->stride.width : 1, pitch = ky_round_up(place->filters, KY_LANES);
    sliding work = {job->runs, table_pitch(job), place->filter, place->filters, pitch, filters, band_floats(shape)};
    segment at = {.count = place->pixels};
    if (along_lines)
        at = first_segment(shape, place->pixel, place->pixels), work.runs = shape->window.height, work.pitch *= 2;
    else
        fill_table(job, place);
    for (int64_t done = 0, finished = 0; at.count; at = next_segment(shape, at, place->pixels - done)) {
        for (int64_t i = 0; along_lines && i < work.runs; i++)
            point(job, place->table + i * work.pitch, line_at(job, place, &at, i), at.x * stride - shape->padding.width,
                  1, (ky_round_up(at.count, STRIP) - 1) * stride + shape->window.width);
        for (int64_t x = 0; x < at.count; x += STRIP) {
            (along_lines ? along_lines : slide_1_1)(place->sums + (done - finished) * pitch, place->table + x * stride,
                                                    &work);
            done += ky_min(STRIP, at.count - x);
            if ((done - finished) * pitch < FINISHED_TOGETHER && done < place->pixels) continue;
            finish(job, place, place->sums, pitch, place->pixel + finished, done - finished, place->filter,
                   place->filters);
            finished = done;
        }
    }
}
