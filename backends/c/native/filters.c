/* Brings a convolution's operands into the form that it reads: floats, and filters in bands. */
#include "convolutions.h"
#include "transposes.h"

KY_INLINE ky_float32 load_floats(const char *from, int64_t at, int n, ky_factor dtype) {
    return dtype == KY_FLOAT32   ? ky_load(float32, 32, from + 4 * at, n)
           : dtype == KY_FLOAT16 ? ky_load(float16, 16, from + 2 * at, n)
                                 : ky_load(bfloat16, 16, from + 2 * at, n);
}

typedef struct {
    float *to;
    const char *from;
    int64_t count;
    ky_factor dtype;
} widening;

static void widen_vectors(const void *context, int64_t begin, int64_t end, int thread) {
    const widening work = *(const widening *)context;
    for (int64_t at = begin * KY_LANES; at < end * KY_LANES; at += KY_LANES)
        *(ky_float32 *)(work.to + at) = load_floats(work.from, at, ky_lanes(work.count - at), work.dtype);
}

/* A vector's worth of filters, each of which is adjacent in memory: by taps and channels, or by channels and taps. */
KY_INLINE void transpose_filters(const convolution *job, float *to, int64_t first, const int count,
                                 const ky_factor dtype) {
    const geometry *shape = &job->shape;
    const int64_t depth = shape->depth, taps = shape->filter_channel, jump = depth / taps * BAND;
    const int64_t pitch = shape->filter_pitch;
    const char *const weights = job->weights;
    float *row = to;
    for (int64_t k = 0, tap = 0; k < depth; k += KY_LANES) {
        const int n = ky_lanes(depth - k);
        ky_int32 square[KY_LANES];
#pragma GCC unroll 16
        for (int64_t lane = 0, at = first + k; lane < KY_LANES; lane++, at += lane < count ? pitch : 0)
            square[lane] = (ky_int32)load_floats(weights, at, n, dtype);
        ky_transpose(square);
        for (int step = 0; step < n; step++) {
            *(ky_int32 *)row = square[step];
            row += jump;
            if (++tap == taps) tap = 0, row = to += BAND;
        }
    }
}

/* Packs some of a group's filters, from the start of a band on. */
static void pack_filters(const convolution *job, float *to, int64_t group, int64_t filter, int64_t filters) {
    const geometry *shape = &job->shape;
    const ky_product *product = job->call->nest->product;
    for (int64_t at = 0; at < filters; at += KY_LANES) {
        float *band = to + at / BAND * band_floats(shape) + at % BAND;
        const int count = ky_lanes(filters - at);
        const int64_t first = group * shape->filter_group + (filter + at) * shape->filter_pitch;
        if (product->decode)
            for (int64_t k = 0; k < shape->depth; k += KY_MOST_DECODED) {
                const ky_span span = {k, ky_min(KY_MOST_DECODED, shape->depth - k), filter + at, count};
                product->decode(&job->codes, &span, band + k * BAND, BAND, 0);
            }
        else if (product->dtype == KY_FLOAT32)
            transpose_filters(job, band, first, count, KY_FLOAT32);
        else
            transpose_filters(job, band, first, count, product->dtype);
    }
}

static void pack_bands(const void *context, int64_t begin, int64_t end, int thread) {
    const convolution *job = context;
    const int64_t filters = job->shape.filters, bands = ky_ceil_div(filters, BAND);
    for (; begin < end; begin++) {
        const int64_t filter = begin % bands * BAND;
        pack_filters(job, job->packed + begin * band_floats(&job->shape), begin / bands, filter,
                     ky_min(BAND, filters - filter));
    }
}
