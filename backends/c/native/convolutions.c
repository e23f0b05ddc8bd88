/* Convolutions of images whose channels come last.
 *
 * A thread takes one block of the result at a time, and reads the image where it lies, through a table of addresses.
 * Finished pixels go through the nest's pass while they are still cached. The order of a sum depends on the sizes
 * alone, not on the blocks or the threads. */
#include "filters.c"
#include "windows.c"

#include "depthwise.c"
#include "direct.c"
#include "few_filters.c"
#include "winograd.c"

enum {
    MOST_SUMS = 6144,       /* of a block's panel */
    MOST_ADDRESSES = 16384, /* in a table */
    MOST_PIXELS = 384,
    PIXEL_UNIT = 24, /* whole strips of any height */
    BLOCKS_PER_THREAD = 6,
};

static void (*const methods[])(const convolution *, const block *, const float *filters) = {
    [DIRECT] = convolve_block, [DEPTHWISE] = filter_block, [WINOGRAD] = convolve_tiles, [FEW_FILTERS] = dot_block};

static void convolve_blocks(const void *context, int64_t begin, int64_t end, int thread) {
    const convolution *job = context;
    const geometry *shape = &job->shape;
    block place = own_scratch(job, thread);
    for (; begin < end; begin++) {
        const int64_t columns = shape->groups * job->across;
        const int64_t column = job->down_first ? begin / job->down : begin % columns;
        place.pixel = (job->down_first ? begin % job->down : begin / columns) * job->height;
        place.group = column / job->across, place.filter = column % job->across * job->width;
        place.pixels = ky_min(job->height, shape->pixels - place.pixel);
        place.filters = ky_min(job->width, shape->filters - place.filter);
        const int64_t band = place.group * ky_ceil_div(shape->filters, BAND) + place.filter / BAND;
        float *filters =
            job->packed ? job->packed + band * band_floats(shape) : (float *)(place.staging + job->call->staging);
        if (!job->packed) pack_filters(job, filters, place.group, place.filter, place.filters);
        methods[job->method](job, &place, filters);
    }
}

static void choose_method(convolution *job) {
    const int tiles = suits_winograd(&job->shape);
    if (suits_few_filters(job) && !(tiles && job->shape.filters > DOT_FILTERS))
        job->method = FEW_FILTERS;
    else if (tiles)
        job->method = WINOGRAD, cut_into_tiles(job);
}

static int64_t most_pixels(const convolution *job, int64_t panel) {
    const geometry *shape = &job->shape;
    if (job->method == WINOGRAD) return job->down_first ? 72 : shape->filters * shape->channels > 8192 ? 48 : 24;
    const int64_t most = ky_min(job->method == DIRECT ? MOST_SUMS / panel : MOST_PIXELS, MOST_ADDRESSES / job->runs);
    return ky_max(1, most / PIXEL_UNIT) * PIXEL_UNIT;
}

/* Threads share out whichever is larger: the image, or the filters. */
static void choose_blocks(convolution *job, int threads) {
    const geometry *shape = &job->shape;
    const int depthwise = job->method == DEPTHWISE;
    const int64_t panel = ky_round_up(part_size(shape->filters, depthwise ? MOST_CHANNELS : PANEL, BAND), BAND);
    const int64_t panels = ky_ceil_div(shape->filters, panel), wanted = threads > 1 ? BLOCKS_PER_THREAD * threads : 1;
    const int64_t filter_floats = job->method == WINOGRAD ? shape->channels : shape->depth;
    job->down_first = !depthwise && shape->filters * filter_floats > shape->pixels * shape->channels;
    const int few = job->method == DIRECT && shape->pixels * shape->groups < wanted * PIXEL_UNIT;
    const int by_panels = depthwise || job->down_first || few;
    job->width = by_panels ? panel : shape->filters, job->across = by_panels ? panels : 1;
    int64_t most = most_pixels(job, panel);
    const int64_t columns = shape->groups * job->across;
    if (columns % threads || !job->down_first)
        most = ky_min(most, ky_round_up(ky_ceil_div(shape->pixels, ky_ceil_div(wanted, columns)), PIXEL_UNIT));
    job->height = part_size(shape->pixels, most, PIXEL_UNIT);
    if (job->method == DEPTHWISE && shape->result.width <= MOST_PIXELS && slider(shape))
        job->height = ky_max(1, job->height / shape->result.width) * shape->result.width;
    job->down = ky_ceil_div(shape->pixels, job->height);
}

static void measure_scratch(convolution *job, int packs) {
    const geometry *shape = &job->shape;
    job->sum_bytes = whole_lines(job->method == DEPTHWISE ? FINISHED_TOGETHER + STRIP * MOST_CHANNELS
                                                          : (job->height + STRIP) * PANEL);
    measure_table(job);
    if (job->method == WINOGRAD) {
        job->sum_bytes = whole_lines((PLACES + 4) * sum_pitch(job)), job->table_bytes *= 2;
        job->spare_bytes = whole_lines(job->down_first ? PLACES * job->run_length * PANEL
                                                       : transformed_image_floats(job, job->height));
    }
    job->thread_bytes = job->sum_bytes + job->table_bytes + job->spare_bytes + job->call->staging;
    job->thread_bytes += packs ? whole_lines(ky_round_up(job->width, BAND) * shape->depth) : 0;
}

static int64_t transformed_floats(const convolution *job) {
    const geometry *shape = &job->shape;
    if (job->method == FEW_FILTERS) return shape->groups * shape->filters * unpacked_floats(job);
    if (job->method != WINOGRAD) return 0;
    return job->down_first ? transformed_image_floats(job, shape->pixels)
                           : ky_ceil_div(shape->filters, BAND) * transformed_band_floats(shape);
}

static void locate_operands(convolution *job) {
    const ky_call *call = job->call;
    const ky_product *product = call->nest->product;
    const geometry *shape = &job->shape;
    const int bits = product->dtype == KY_FLOAT32 ? 32 : 16, filter_bits = product->decode ? product->bits : bits;
    job->image = (const float *)(ky_buffer(call, product->left) + shape->image_offset * bits / 8);
    job->weights = ky_buffer(call, product->right) + shape->filter_offset * filter_bits / 8;
    if (!product->decode) return;
    job->codes = (ky_codes){job->weights, ky_buffer(call, product->zeros),
                            (const float *)ky_buffer(call, product->scales), shape->filter_pitch * filter_bits / 8};
    __builtin_memcpy(&job->codes.packing, (const geometry *)(call->scalars + call->nest->scalars) + 1,
                     sizeof(ky_packing));
}

int ky_convolutions(const ky_call *call, const ky_services *services) {
    const ky_product *product = call->nest->product;
    convolution job = {call, services, *(const geometry *)(call->scalars + call->nest->scalars)};
    geometry *shape = &job.shape;
    if (!shape->pixels || !shape->filters) return 1;
    const int64_t images = shape->pixels / (shape->result.height * shape->result.width);
    const int64_t elements = images * shape->image.height * shape->image.width * shape->channels;
    locate_operands(&job);
    if (has_small_groups(shape)) job.method = DEPTHWISE, shape->filters *= shape->groups, shape->groups = 1;
    lengthen_lines(shape);
    choose_runs(&job, job.method == DIRECT);

    const int64_t bands = shape->groups * ky_ceil_div(shape->filters, BAND), weights = bands * band_floats(shape);
    const double cycles = (shape->pixels + 8.) * bands * BAND * (shape->depth + call->nest->cost) / KY_LANES;
    const int threads = ky_threads_for(shape->pixels * bands, cycles, call->threads);
    if (job.method == DIRECT) choose_method(&job);
    choose_blocks(&job, threads);
    /* Filters that one block reads are packed by it, and stay in its cache. */
    const int shares_filters = job.down > 1 || job.method == FEW_FILTERS || (job.method == WINOGRAD && !job.down_first);
    const int packs_first = !shape->packed && shares_filters;
    measure_scratch(&job, !shape->packed && !packs_first);

    const int64_t zero_bytes = whole_lines(ky_max(shape->channels, job.run_length));
    const int64_t filter_bytes = packs_first ? whole_lines(weights) : 0;
    const int64_t image_bytes = product->dtype == KY_FLOAT32 ? 0 : whole_lines(elements);
    const int64_t transformed_bytes = whole_lines(transformed_floats(&job));
    const int64_t shared_bytes = zero_bytes + filter_bytes + transformed_bytes + image_bytes;
    char *const memory = services->workspace(shared_bytes + threads * job.thread_bytes);
    if (!memory) return 0;
    job.zeros = __builtin_memset(memory, 0, zero_bytes);
    job.packed = shape->packed ? (float *)job.weights : packs_first ? (float *)(memory + zero_bytes) : 0;
    job.transformed = (float *)(memory + zero_bytes + filter_bytes), job.scratch = memory + shared_bytes;
    if (packs_first) services->parallel(pack_bands, &job, bands, weights / 4., threads);
    if (image_bytes) {
        const widening work = {(float *)(job.scratch - image_bytes), (const char *)job.image, elements, product->dtype};
        services->parallel(widen_vectors, &work, ky_ceil_div(elements, KY_LANES), elements / 8., threads);
        job.image = work.to;
    }
    if (job.method == FEW_FILTERS) unpack_filters(&job);
    if (job.method == WINOGRAD)
        services->parallel(job.down_first ? transform_tiles : transform_bands, &job,
                           job.down_first ? shape->pixels : bands, transformed_bytes / 32., threads);
    services->parallel(convolve_blocks, &job, shape->groups * job.across * job.down, cycles, threads);
    return 1;
}
