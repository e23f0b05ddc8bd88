/* Depthwise convolutions of bytes.
 *
 * A patch of the image is first widened, so that a channel's lane holds four taps along a line. One dot product then
 * takes a whole row of a small window. */
#include "integers.h"

enum { MOST_CHANNELS = 64, MOST_WIDTH = 128, MOST_PIXELS = 256, TOGETHER = 4 /* pixels */ };

static plane patch_size(const integer_job *job, int64_t height, int64_t width) {
    const convolution *shape = job->shape;
    const int64_t last_step = (shape->window.width - 1) / 4 * 4 * shape->dilation.width;
    return (plane){(height - 1) * shape->stride.height + (shape->window.height - 1) * shape->dilation.height + 1,
                   (width - 1) * shape->stride.width + last_step + 1};
}

/* `from` is a line of the image, or null for one of padding. */
static void widen_line(const integer_job *job, ky_int32 *to, const uint8_t *from, int64_t left, int64_t count, int n) {
    const int64_t apart = job->shape->dilation.width, channels = job->shape->channels;
    const uint64_t width = from ? job->shape->image.width : 0;
    const ky_int32 padding = ky_splat_int32(job->zero), flip = biased((ky_int32){0}, job->method);
    for (int64_t first = 0; first < ky_min(apart, count); first++) {
#define PIXEL(x) ((uint64_t)(x) >= width ? padding : widened(from + (x) * channels, n))
        const int64_t x = left + first;
        ky_int32 last = PIXEL(x + 2 * apart), older = PIXEL(x + apart), old = older | last << 8;
        older = PIXEL(x) | older << 8;
        for (int64_t at = first; at < count; at += apart) {
            const ky_int32 next = PIXEL(left + at + 3 * apart), pair = last | next << 8;
            to[at] = (older | pair << 16) ^ flip;
            older = old, old = pair, last = next;
        }
#undef PIXEL
    }
}

/* One line of the result. It may read and write a few pixels too many. */
KY_INLINE void filter_line(const integer_job *job, int32_t *sums, const ky_int32 *patch, int64_t pitch, int64_t count,
                           const char *weights, const int centred, const dot_method method) {
    const convolution *shape = job->shape;
    const int64_t stride = shape->stride.width, taps = shape->window.width, lines = shape->window.height;
    const int64_t down = shape->dilation.height * pitch, along = shape->dilation.width;
    const int zero = job->zero - bias_of(method);
    const ky_int32 zeros = KY_WHOLE(32, weights + STEP);
    const ky_int32 start = (zeros * (int32_t)(taps * lines) - KY_WHOLE(32, weights)) * zero;
    for (int64_t x = 0; x < count; x += TOGETHER, patch += TOGETHER * stride, sums += TOGETHER * MOST_CHANNELS) {
        ky_int32 totals[TOGETHER], seen[TOGETHER];
        UNROLLED for (int k = 0; k < TOGETHER; k++) totals[k] = start, seen[k] = (ky_int32){0};
        for (int64_t j = 0; j < taps; j += 4) {
            const ky_int32 ones = ky_splat_int32(0x01010101 >> 8 * ky_max(j + 4 - taps, 0));
            const ky_int32 *at = patch + j * along;
            const char *step = weights + HEADER + j / 4 * lines * STEP;
            for (int64_t i = 0; i < lines; i++, at += down, step += STEP) {
                UNROLLED for (int k = 0; k < TOGETHER; k++) {
                    totals[k] = dot(totals[k], at[k * stride], KY_WHOLE(32, step), method);
                    if (!centred) seen[k] = dot(seen[k], at[k * stride], ones, method);
                }
            }
        }
        UNROLLED for (int k = 0; k < TOGETHER; k++) * (ky_int32 *)(sums + k * MOST_CHANNELS) =
            centred ? totals[k] : totals[k] - seen[k] * zeros;
    }
}

static void filter(const integer_job *job, int32_t *sums, const ky_int32 *patch, int64_t pitch, int64_t count,
                   const char *weights) {
#define BY(method)                                                                        \
    job->shape->centred ? filter_line(job, sums, patch, pitch, count, weights, 1, method) \
                        : filter_line(job, sums, patch, pitch, count, weights, 0, method)
#if defined HAS_FUSED
    if (job->method == FUSED) return BY(FUSED);
#endif
#if defined __AVX2__
    if (job->method == PAIRED) return BY(PAIRED);
#endif
    BY(WIDENED);
#undef BY
}

KY_INLINE int64_t sum_bytes(const integer_job *job) {
    return (job->height * job->width + TOGETHER) * MOST_CHANNELS * 4;
}

static void filter_patches(const void *context, int64_t begin, int64_t end, int thread) {
    const integer_job *job = context;
    const convolution *shape = job->shape;
    int32_t *sums = (int32_t *)scratch_of(job, thread);
    ky_int32 *patch = (ky_int32 *)((char *)sums + sum_bytes(job));
    const int64_t runs = ky_ceil_div(shape->channels, MOST_CHANNELS), line = shape->image.width * shape->channels;
    for (; begin < end; begin++) {
        const int64_t first = begin % runs * MOST_CHANNELS, channels = ky_min(MOST_CHANNELS, shape->channels - first);
        const int64_t place = begin / runs, image = place / job->across / job->down;
        const int64_t x = place % job->across * job->width, y = place / job->across % job->down * job->height;
        const int64_t height = ky_min(job->height, shape->result.height - y);
        const int64_t width = ky_min(job->width, shape->result.width - x);
        const int64_t top = y * shape->stride.height - shape->padding.height;
        const plane size = patch_size(job, height, width);
        for (int64_t at = 0, channel = first; at < channels; at += KY_LANES, channel += KY_LANES) {
            const uint8_t *from = job->image + image * shape->image.height * line + channel;
            for (int64_t i = 0; i < size.height; i++)
                widen_line(job, patch + i * size.width,
                           (uint64_t)(top + i) < shape->image.height ? from + (top + i) * line : 0,
                           x * shape->stride.width - shape->padding.width, size.width, ky_lanes(channels - at));
            const char *weights = job->weights + channel / PANEL * shape->product.panel_bytes + channel % PANEL * 4;
            for (int64_t i = 0; i < height; i++)
                filter(job, sums + i * width * MOST_CHANNELS + at, patch + i * shape->stride.height * size.width,
                       size.width, width, weights);
        }
        const int64_t lines = width == shape->result.width ? height : 1;
        for (int64_t i = 0; i < height; i += lines)
            job->services->finish(job->call,
                                  (ky_cursor){(char *)(sums + i * width * MOST_CHANNELS), 4 * MOST_CHANNELS, 4},
                                  (image * shape->result.height + y + i) * shape->result.width + x, lines * width,
                                  first, channels, staging_of(job, thread));
    }
}

static int filter_depthwise(integer_job *job) {
    const convolution *shape = job->shape;
    const plane result = shape->result;
    job->across = ky_ceil_div(result.width, MOST_WIDTH), job->width = ky_ceil_div(result.width, job->across);
    job->across = ky_ceil_div(result.width, job->width);
    job->height = ky_ceil_div(result.height, ky_ceil_div(result.height, ky_max(4, MOST_PIXELS / job->width)));
    job->down = ky_ceil_div(result.height, job->height);
    const int64_t images = shape->product.rows / (result.height * result.width);
    const int64_t tasks = images * job->down * job->across * ky_ceil_div(shape->channels, MOST_CHANNELS);
    const double cycles =
        (double)shape->product.rows * shape->channels * (shape->product.depth + job->call->nest->cost) / KY_LANES;
    const int threads = ky_threads_for(tasks, cycles, job->call->threads);
    const plane size = patch_size(job, job->height, job->width);
    const int64_t vectors = size.height * size.width + TOGETHER * shape->stride.width;
    if (!allocate(job, threads, sum_bytes(job) + vectors * sizeof(ky_int32))) return 0;
    job->services->parallel(filter_patches, job, tasks, cycles, threads);
    return 1;
}
