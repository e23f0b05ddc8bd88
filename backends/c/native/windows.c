/* Tables of what a convolution's windows see. The image stays where it lies. */
#include "convolutions.h"

/* The start of a line of the image, or null for padding. */
KY_INLINE const float *line_at(const convolution *job, const block *place, const segment *at, int64_t tap) {
    const geometry *shape = &job->shape;
    const int64_t y = at->y * shape->stride.height - shape->padding.height + tap * shape->dilation.height;
    if (y < 0 || y >= shape->image.height) return 0;
    return job->image + (at->image * shape->image.height + y) * shape->image.width * shape->channels +
           place->group * shape->image_group;
}

/* The addresses of a line's pixels from `x` on, `step` apart. */
KY_INLINE void point(const convolution *job, const float **to, const float *line, int64_t x, int64_t step,
                     int64_t count) {
    typedef int64_t addresses __attribute__((vector_size(4 * KY_LANES), aligned(8)));
    enum { TOGETHER = KY_LANES / 2 };
    static const int64_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    const int64_t width = line ? job->shape.image.width : 0, bytes = job->shape.channels * sizeof *line;
    addresses places = x + *(const addresses *)numbers * step, at = (int64_t)line + places * bytes;
    for (int64_t k = 0; k < count; k += TOGETHER, places += TOGETHER * step, at += TOGETHER * step * bytes) {
        const addresses inside = (places >= 0) & (places < width);
        *(addresses *)(to + k) = (at & inside) | ((int64_t)job->zeros & ~inside);
    }
}

/* A run of several taps that is partly padding is copied. */
static float *copy_edge(const convolution *job, const float **entry, float *to, const float *line, int64_t x) {
    const int64_t channels = job->shape.channels, first = -x * channels,
                  end = first + job->shape.image.width * channels;
    const int64_t head = ky_min(ky_max(first, 0), job->run_length), count = ky_min(end, job->run_length) - head;
    for (int64_t k = 0; k < job->run_length; k += KY_LANES) ky_store(float32, 32, to + k, (ky_float32){0}, KY_LANES);
    for (int64_t k = 0; k < count; k += KY_LANES) {
        const ky_float32 seen = ky_load(float32, 32, line + head - first + k, ky_lanes(count - k));
        ky_store(float32, 32, to + head + k, seen, KY_LANES);
    }
    *entry = to;
    return to + job->run_length;
}

KY_INLINE int64_t table_pitch(const convolution *job) { return job->height + SLACK; }

/* Run by run, for the block's pixels. */
static void fill_table(const convolution *job, const block *place) {
    const geometry *shape = &job->shape;
    const int joined = job->runs < shape->window.height * shape->window.width;
    const int64_t step = shape->stride.width, last = shape->image.width - shape->window.width;
    float *spare = place->spare;
    segment at = first_segment(shape, place->pixel, place->pixels);
    for (int64_t done = 0; at.count; done += at.count, at = next_segment(shape, at, place->pixels - done)) {
        const int64_t x = at.x * step - shape->padding.width;
        const float **to = place->table + done;
        for (int64_t i = 0; i < shape->window.height; i++) {
            const float *line = line_at(job, place, &at, i);
            for (int64_t j = 0; j < (joined ? 1 : shape->window.width); j++, to += table_pitch(job)) {
                point(job, to, line, x + j * shape->dilation.width, step, at.count);
                if (!joined || !line) continue;
                int64_t k = 0;
                for (; k < at.count && x + k * step < 0; k++) spare = copy_edge(job, to + k, spare, line, x + k * step);
                for (int64_t n = at.count - 1; n >= k && x + n * step > last; n--)
                    spare = copy_edge(job, to + n, spare, line, x + n * step);
            }
        }
    }
    /* A strip may be taller than the pixels that are left. */
    for (const float **to = place->table + place->pixels, **end = to + job->runs * table_pitch(job); to < end;
         to += table_pitch(job))
        for (int k = 0; k < STRIP; k++) to[k] = to[-1];
}

/* The same sums, from lines that are as long as they can be. */
static void lengthen_lines(geometry *shape) {
    const int same = shape->image.height == shape->result.height && shape->image.width == shape->result.width;
    const int plain_across = shape->window.width == 1 && shape->stride.width == 1 && !shape->padding.width;
    const int plain_down = shape->window.height == 1 && shape->stride.height == 1 && !shape->padding.height;
    if (same && plain_across && plain_down) {
        shape->image = shape->result = (plane){1, shape->pixels};
    } else if (plain_across && shape->image.width == 1 && shape->result.width == 1) {
        plane *planes[] = {&shape->image,  &shape->result,   &shape->window,
                           &shape->stride, &shape->dilation, &shape->padding};
        for (int k = 0; k < 6; k++) *planes[k] = (plane){planes[k]->width, planes[k]->height};
    }
}

KY_INLINE int has_padding_across(const geometry *shape) {
    const int64_t last =
        (shape->result.width - 1) * shape->stride.width + (shape->window.width - 1) * shape->dilation.width;
    return shape->padding.width || last >= shape->image.width;
}

/* A line of the window is one run, unless its taps are long enough to be read without copying its edges. */
static void choose_runs(convolution *job, int may_join) {
    const geometry *shape = &job->shape;
    const int adjacent = may_join && shape->groups == 1 && shape->dilation.width == 1;
    const int joined = adjacent && (shape->channels < 32 || !has_padding_across(shape));
    job->runs = shape->window.height * (joined ? 1 : shape->window.width), job->run_length = shape->depth / job->runs;
}

static void measure_table(convolution *job) {
    const geometry *shape = &job->shape;
    const int copies_edges = job->runs < shape->window.height * shape->window.width && has_padding_across(shape);
    job->table_bytes = ky_round_up(job->runs * table_pitch(job) * sizeof(float *), 64);
    job->spare_bytes = copies_edges ? whole_lines(job->height * shape->depth + KY_LANES) : 0;
}
