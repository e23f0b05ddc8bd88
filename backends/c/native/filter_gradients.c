/* The gradient of a convolution's filters: for each tap, channel and filter, a sum over the pixels. The geometry is the
 * convolution's, and the right operand is the gradient of its result. The image is read where it lies.
 *
 * A thread takes some channels of some filters. If there are few such blocks, the pixels are cut into parts too, whose
 * sums are added in order afterwards. So the order of a sum depends on the sizes alone. */
#include "windows.c"

enum {
    PIXELS = 96,     /* that are summed from zero at a time */
    MOST_ROWS = 576, /* of a block's sums, unless one channel has more taps */
    FINISHED_ROWS = 96,
    WANTED_BLOCKS = 16,
    LEAST_PART = 4 * PIXELS,
};

typedef struct {
    convolution job;
    const float *gradient;
    int64_t taps, channels; /* of a group */
    int64_t chunk, chunks;  /* the channels of a block, and how many such there are */
    int64_t part, parts;    /* the same of the pixels */
    float *partial;         /* the sums of each block and part, unless there is one part */
} gradient_job;

/* Adjacent elements of a run are the rows. The sums of the first `skipped` belong to the strip before. */
KY_INLINE void accumulate(float *sums, table seen, int64_t at, const float *gradient, int64_t pixels, int skipped,
                          const int rows, const int vectors) {
    ky_float32 totals[STRIP][VECTORS] = {0};
    for (const table end = seen + pixels; seen < end; seen++, gradient += PANEL) {
        const float *inputs = *seen + at;
        OPAQUE(inputs);
#pragma GCC unroll 32
        for (int n = 0; n < rows * vectors; n++)
            totals[n / vectors][n % vectors] = ky_add_multiple(
                totals[n / vectors][n % vectors], ((const ky_float32 *)gradient)[n % vectors], inputs[n / vectors]);
    }
#pragma GCC unroll 32
    for (int n = 0; n < rows * vectors; n++)
        if (n / vectors >= skipped)
            ((ky_float32 *)(sums + n / vectors * PANEL))[n % vectors] += totals[n / vectors][n % vectors];
}

typedef void strip_function(float *sums, table seen, int64_t at, const float *gradient, int64_t pixels, int skipped);

#define STRIP_OF(rows, vectors)                                                                                      \
    static void strip_##rows##_##vectors(float *sums, table seen, int64_t at, const float *gradient, int64_t pixels, \
                                         int skipped) {                                                              \
        accumulate(sums, seen, at, gradient, pixels, skipped, rows, vectors);                                        \
    }
#include "register_tiles.h"

/* A last strip that would reach past the run starts earlier. */
static void accumulate_run(float *sums, table seen, int64_t first, int64_t length, const float *gradient,
                           int64_t pixels, int64_t filters) {
    const strip_family *family = &strips[ky_ceil_div(filters, KY_LANES) - 1];
    for (int64_t done = 0, rows; done < length; done += rows) {
        const int size = length < 4 || length - done == 1 ? 0 : length < family->rows || length - done <= 4 ? 1 : 2;
        rows = size == 2 ? family->rows : size ? 4 : 1;
        const int64_t at = ky_min(done, length - rows);
        family->of[size](sums + at * PANEL, seen, first + at, gradient, pixels, done - at);
    }
}

/* The place of a block, whose `pixel` and `pixels` are here its first channel and their number. */
static block block_number(const gradient_job *work, int64_t number, int thread) {
    const convolution *job = &work->job;
    block place = own_scratch(job, thread);
    const int64_t column = number / work->chunks;
    place.group = column / job->across, place.filter = column % job->across * job->width;
    place.filters = ky_min(job->width, job->shape.filters - place.filter);
    place.pixel = number % work->chunks * work->chunk, place.pixels = ky_min(work->chunk, work->channels - place.pixel);
    return place;
}

KY_INLINE int64_t block_floats(const gradient_job *work) { return work->chunk * work->taps * PANEL; }

/* Sums lie by tap and channel, and the result by channel and tap. */
static void finish_block(const gradient_job *work, const block *place, const float *sums) {
    float *const rows = place->sums;
    const int64_t count = place->pixels * work->taps, apart = block_floats(work);
    for (int64_t done = 0, channel = 0, tap = 0, n; done < count; done += n) {
        n = ky_min(FINISHED_ROWS, count - done);
        for (int64_t row = 0; row < n; row++) {
            const float *from = sums + (tap * place->pixels + channel) * PANEL;
            for (int64_t k = 0; k < place->filters; k += KY_LANES) {
                ky_float32 total = *(const ky_float32 *)(from + k);
                for (int64_t part = 1; part < work->parts; part++)
                    total += *(const ky_float32 *)(from + part * apart + k);
                *(ky_float32 *)(rows + row * PANEL + k) = total;
            }
            if (++tap == work->taps) tap = 0, channel++;
        }
        finish(&work->job, place, rows, PANEL, place->pixel * work->taps + done, n, place->filter, place->filters);
    }
}

static void sum_blocks(const void *context, int64_t begin, int64_t end, int thread) {
    const gradient_job *work = context;
    const convolution *job = &work->job;
    const geometry *shape = &job->shape;
    const int64_t pitch = shape->groups * shape->filters, blocks = shape->groups * job->across * work->chunks;
    for (; begin < end; begin++) {
        const int64_t number = begin % blocks, part = begin / blocks;
        const block place = block_number(work, number, thread);
        float *const panel = place.sums;
        float *const sums =
            work->partial ? work->partial + (number * work->parts + part) * block_floats(work) : panel + PIXELS * PANEL;
        const int64_t length = place.pixels * work->taps / job->runs,
                      last = ky_min((part + 1) * work->part, shape->pixels);
        __builtin_memset(sums, 0, place.pixels * work->taps * PANEL * sizeof *sums);
        block slice = place;
        for (slice.pixel = part * work->part; slice.pixel < last; slice.pixel += slice.pixels) {
            slice.pixels = ky_min(job->height, last - slice.pixel);
            fill_table(job, &slice);
            const float *from = work->gradient + slice.pixel * pitch + place.group * shape->filters + place.filter;
            for (int64_t row = 0; row < slice.pixels; row++, from += pitch)
                for (int64_t k = 0; k < place.filters; k += KY_LANES)
                    *(ky_float32 *)(panel + row * PANEL + k) =
                        ky_load(float32, 32, from + k, ky_lanes(place.filters - k));
            for (int64_t k = 0; k < place.filters; k += WIDE)
                for (int64_t run = 0; run < job->runs; run++)
                    accumulate_run(sums + run * length * PANEL + k, place.table + run * table_pitch(job), place.pixel,
                                   length, panel + k, slice.pixels, ky_min(WIDE, place.filters - k));
        }
        if (!work->partial) finish_block(work, &place, sums);
    }
}

static void finish_blocks(const void *context, int64_t begin, int64_t end, int thread) {
    const gradient_job *work = context;
    for (; begin < end; begin++) {
        const block place = block_number(work, begin, thread);
        finish_block(work, &place, work->partial + begin * work->parts * block_floats(work));
    }
}

int ky_filter_gradients(const ky_call *call, const ky_services *services) {
    const ky_product *product = call->nest->product;
    gradient_job work = {{call, services, *(const geometry *)(call->scalars + call->nest->scalars)}};
    convolution *job = &work.job;
    geometry *shape = &job->shape;
    job->image = (const float *)ky_buffer(call, product->left) + shape->image_offset;
    work.gradient = (const float *)ky_buffer(call, product->right) + shape->filter_offset;
    work.taps = shape->window.height * shape->window.width, work.channels = shape->depth / work.taps;
    lengthen_lines(shape);
    work.chunk = part_size(work.channels, ky_max(MOST_ROWS / work.taps / BAND, 2) * BAND, BAND);
    work.chunks = ky_ceil_div(work.channels, work.chunk);
    choose_runs(job, work.chunks == 1);
    job->height = PIXELS;
    job->width = part_size(shape->filters, PANEL, BAND), job->across = ky_ceil_div(shape->filters, job->width);
    const int64_t blocks = shape->groups * job->across * work.chunks;
    work.part = ky_round_up(ky_max(ky_ceil_div(shape->pixels, ky_ceil_div(WANTED_BLOCKS, blocks)), LEAST_PART), PIXELS);
    work.parts = ky_max(1, ky_ceil_div(shape->pixels, work.part));

    const double results = (double)shape->groups * ky_round_up(shape->filters, KY_LANES) * shape->depth;
    const double cycles = results * (shape->pixels + call->nest->cost) / KY_LANES;
    const int threads = ky_threads_for(blocks * work.parts, cycles, call->threads);
    job->sum_bytes = whole_lines(PIXELS * PANEL + (work.parts > 1 ? 0 : block_floats(&work)));
    measure_table(job);
    job->thread_bytes = job->sum_bytes + job->table_bytes + job->spare_bytes + call->staging;
    const int64_t zero_bytes = whole_lines(job->run_length);
    const int64_t partial_bytes = work.parts > 1 ? whole_lines(blocks * work.parts * block_floats(&work)) : 0;
    char *const memory = services->workspace(zero_bytes + partial_bytes + threads * job->thread_bytes);
    if (!memory) return 0;
    job->zeros = __builtin_memset(memory, 0, zero_bytes), job->scratch = memory + zero_bytes + partial_bytes;
    work.partial = partial_bytes ? (float *)(memory + zero_bytes) : 0;
    services->parallel(sum_blocks, &work, blocks * work.parts, cycles, threads);
    if (work.partial) services->parallel(finish_blocks, &work, blocks, results * work.parts / KY_LANES, threads);
    return 1;
}
