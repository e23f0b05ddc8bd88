/* What the parts of the convolutions library share. */
#pragma once
#include "maths.h"
#include "runtime.h"

enum {
#if defined __AVX512F__ || defined KY_NEON
    VECTORS = 4, /* of each pixel that the registers hold */
#else
    VECTORS = 2,
#endif
    WIDE = VECTORS * KY_LANES,
    STRIP = 8,   /* the most pixels that the registers hold */
    BAND = 16,   /* Packed filters lie in bands of so many, each with all its depth. See ../filters.py. */
    PANEL = 64,  /* the most filters that are finished together */
    SLICE = 160, /* the most of the depth that is summed at a time, so that a panel's part stays in the first cache */
    SLACK = 2 * STRIP, /* after a table's last address, which may be written and followed */
};

typedef struct {
    int64_t height, width;
} plane;

/* See Geometry in loops/kernel.py. */
typedef struct {
    int64_t groups, pixels, filters, depth;
    int64_t image_group, unused[2], filter_group, filter_channel, filter_pitch, packed;
    int64_t unused_too[3], image_offset, filter_offset;
    plane image;
    int64_t channels;
    plane result, window, stride, dilation, padding;
} geometry;

/* What a pixel's window sees comes in runs of adjacent floats: each is a tap, or a whole line of the window. A table
 * has the address of each run of each pixel. Padding is a run of zeros. */
typedef const float *const *table;

typedef struct {
    const ky_call *call;
    const ky_services *services;
    geometry shape; /* Small groups, as in a depthwise convolution, are one here, with the filters of all. */
    enum { DIRECT, DEPTHWISE, WINOGRAD, FEW_FILTERS } method;
    const char *weights; /* as they were given */
    ky_codes codes;
    const float *image, *zeros;
    float *packed; /* null if each block packs its own filters */
    int64_t runs, run_length;
    plane untiled;                       /* Winograd's result */
    float *transformed;                  /* an operand in the method's own form, which the threads share */
    int64_t height, width, down, across; /* of a block, and how many there are */
    int down_first;                      /* whether the filters are larger than the image, and so are shared out */
    char *scratch;
    int64_t thread_bytes, table_bytes, spare_bytes, sum_bytes;
} convolution;

/* One task: some pixels of some of a group's filters, and the scratch of the thread that does it. */
typedef struct {
    int64_t group, pixel, pixels, filter, filters;
    const float **table;
    float *spare, *sums;
    char *staging;
} block;

static block own_scratch(const convolution *job, int thread) {
    char *const sums = job->scratch + thread * job->thread_bytes, *const addresses = sums + job->sum_bytes;
    char *const spare = addresses + job->table_bytes;
    return (block){.table = (const float **)addresses, (float *)spare, (float *)sums, spare + job->spare_bytes};
}

/* Some adjacent pixels of one line of the result. */
typedef struct {
    int64_t image, y, x, count;
} segment;

KY_INLINE segment first_segment(const geometry *shape, int64_t pixel, int64_t pixels) {
    const int64_t line = pixel / shape->result.width, x = pixel % shape->result.width;
    return (segment){line / shape->result.height, line % shape->result.height, x,
                     ky_min(pixels, shape->result.width - x)};
}

KY_INLINE segment next_segment(const geometry *shape, segment last, int64_t pixels) {
    const int wraps = last.y + 1 == shape->result.height;
    return (segment){last.image + wraps, wraps ? 0 : last.y + 1, 0, ky_min(pixels, shape->result.width)};
}

KY_INLINE int64_t band_floats(const geometry *shape) { return shape->depth * BAND; }

/* Groups lie side by side in the result. */
static void finish(const convolution *job, const block *place, const float *sums, int64_t pitch, int64_t pixel,
                   int64_t pixels, int64_t filter, int64_t filters) {
    job->services->finish(job->call, (ky_cursor){(char *)sums, pitch * sizeof *sums, sizeof *sums}, pixel, pixels,
                          place->group * job->shape.filters + filter, filters, place->staging);
}

/* The size of each of the fewest even parts of a length that are whole units, and at most `most`. */
KY_INLINE int64_t part_size(int64_t length, int64_t most, int64_t unit) {
    return length <= most ? length : ky_round_up(ky_ceil_div(length, ky_ceil_div(length, most)), unit);
}

/* Or the compiler would give each address a counter of its own, and run out of registers. */
#define OPAQUE(variable) __asm__("" : "+r"(variable))

KY_INLINE int64_t whole_lines(int64_t floats) { return ky_round_up(floats * sizeof(float), 64); }
