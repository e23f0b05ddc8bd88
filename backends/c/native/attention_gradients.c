/* An attention's gradients, a tile at a time. Each tile's weights are made again from its rows' log-sum-exps.
 *
 * A task has a group's keys and values, and some of its strips. Where a group has several tasks, their gradients of the
 * keys and values are added in order, so the result does not depend on the threads. */
#include "attention_tiles.h"

typedef struct {
    attention it;
    operand upstream;
    const float *logsumexp, *alignment;
    int64_t strips, parts; /* of a group */
    int64_t pitch, thread_bytes;
    char *workspace;
    float *partials; /* for each part of each group, if there are several: its `sums` */
    int *arrivals;
} backward;

typedef struct {
    strip it;
    float *queries, *upstream, *turned_queries, *turned_upstream, *query_sums, *alignment, *ones;
    float *weights, *slopes;
    float *sums; /* a row for each key, and then for each value */
    char *staging;
} worker;

KY_INLINE int64_t sum_floats(const backward *plan) { return 2 * plan->it.shape.keys * plan->pitch; }

/* Returns the bytes that it takes. */
static int64_t lay_out(worker *own, const backward *plan, char *start) {
    const int64_t width = padded(ky_min(plan->it.rows, QUERIES)), block = width * plan->pitch;
    char *next = start;
    lay_out_strip(&own->it, &plan->it, &next, width, plan->pitch);
    own->queries = take(&next, block), own->turned_queries = take(&next, block);
    own->upstream = take(&next, block), own->turned_upstream = take(&next, block);
    own->query_sums = take(&next, block), own->alignment = take(&next, width);
    own->ones = take(&next, ky_max(width, plan->pitch));
    own->weights = take(&next, KEYS * width), own->slopes = take(&next, KEYS * width);
    own->sums = take(&next, plan->parts == 1 ? sum_floats(plan) : 0);
    own->staging = (char *)take(&next, ky_ceil_div(plan->it.call->staging, 4));
    return next - start;
}

static void add_tile(worker *own, const backward *plan, int64_t key, int64_t count, int has_mask) {
    const strip *rows = &own->it;
    const attention *job = rows->job;
    const int64_t width = padded(rows->rows), features = job->shape.features, pitch = plan->pitch;
    const matrix weights = {own->weights, width}, slopes = {own->slopes, width};
    const matrix keys = read_tile(rows, &job->key, key, count, features);
    multiply(&(product){weights, keys.at, keys.pitch, 1, {own->turned_queries, width}, features, job->scale}, count,
             width);
    if (has_mask || crosses_diagonal(rows, key + count)) mask_scores(rows, weights, slopes.at, key, count, has_mask);
    const matrix values = read_tile(rows, &job->value, key, count, features);
    multiply(&(product){slopes, values.at, values.pitch, 1, {own->turned_upstream, width}, features, 1}, count, width);
    for (int64_t at = 0; at < width; at += KY_LANES) {
        const ky_float32 shift = VECTOR(rows->most + at), alignment = VECTOR(own->alignment + at);
        const ky_float32 scale = ky_f(job->scale);
        for (int64_t k = at; k < count * width; k += width) {
            const ky_float32 weight = VECTOR(weights.at + k) =
                power(ky_smaller(ky_f(89), VECTOR(weights.at + k) - shift));
            VECTOR(slopes.at + k) = weight * (VECTOR(slopes.at + k) - alignment) * scale;
        }
    }
    const matrix key_sums = {own->sums + key * pitch, pitch},
                 value_sums = {key_sums.at + job->shape.keys * pitch, pitch};
    multiply(&(product){value_sums, weights.at, width, 1, {own->upstream, pitch}, rows->rows, 1, own->ones}, count,
             pitch);
    multiply(&(product){key_sums, slopes.at, width, 1, {own->queries, pitch}, rows->rows, 1, own->ones}, count, pitch);
    multiply(&(product){{own->query_sums, width}, keys.at, 1, keys.pitch, slopes, count, 1, own->ones}, features,
             width);
}

/* Reads the strip's rows of an operand, both ways round. */
KY_INLINE void read_both(const strip *rows, const operand *x, matrix to, float *turned) {
    const int64_t width = padded(rows->rows);
    read_strip(rows, to, x, rows->rows, 0, rows->job->shape.features);
    fill(to.at + rows->rows * to.pitch, (width - rows->rows) * to.pitch, 0);
    transpose((matrix){turned, width}, to, width, to.pitch);
}

/* Whether weights of 0 make a tile add nothing: they would not hide an infinity or a NaN. */
static int is_finite(worker *own, const backward *plan, int64_t key, float *strip_size) {
    const strip *rows = &own->it;
    if (*strip_size < 0)
        *strip_size = magnitude((matrix){own->queries, plan->pitch}, rows->rows, plan->pitch) +
                      magnitude((matrix){own->upstream, plan->pitch}, rows->rows, plan->pitch) +
                      magnitude((matrix){own->alignment}, 1, rows->rows) +
                      0 * magnitude((matrix){rows->most}, 1, rows->rows);
    return 2 * (plan->pitch * *strip_size + 1) * (tile_size(rows, key, 0) + tile_size(rows, key, 1) + 1) < KY_INFINITY;
}

static void add_strip(worker *own, const backward *plan) {
    strip *rows = &own->it;
    const attention *job = rows->job;
    const int64_t width = padded(rows->rows), first = rows->group * job->rows + rows->first;
    const matrix queries = {own->queries, plan->pitch};
    read_both(rows, &job->query, queries, own->turned_queries);
    read_both(rows, &plan->upstream, (matrix){own->upstream, plan->pitch}, own->turned_upstream);
    for (int64_t at = 0; at < width; at += KY_LANES) {
        const int n = ky_lanes(rows->rows - at);
        VECTOR(rows->most + at) = ky_load(float32, 32, plan->logsumexp + first + at, n);
        VECTOR(own->alignment + at) = ky_load(float32, 32, plan->alignment + first + at, n);
    }
    fill(own->query_sums, plan->pitch * width, 0);
    float size = -1, ceiling;
    for (int64_t key = 0; key < job->shape.keys; key += KEYS) {
        const int64_t count = ky_min(KEYS, job->shape.keys - key);
        if (job->how.causal && key > rows->latest && is_finite(own, plan, key, &size)) continue;
        const int has_mask = job->how.mask >= 0 && read_mask(rows, key, count, &ceiling);
        if (has_mask && is_negligible(rows, queries, key, ceiling) && is_finite(own, plan, key, &size)) continue;
        add_tile(own, plan, key, count, has_mask);
    }
    transpose(queries, (matrix){own->query_sums, width}, plan->pitch, width);
    const int64_t row = first + rows->group * 2 * job->shape.keys;
    hand_over(job, queries, row, rows->rows, job->shape.features, own->staging);
}

static void run_parts(const void *argument, int64_t begin, int64_t end, int thread) {
    const backward *plan = argument;
    const attention *job = &plan->it;
    const int64_t floats = sum_floats(plan), keys = job->shape.keys;
    worker own;
    lay_out(&own, plan, plan->workspace + thread * plan->thread_bytes);
    fill(own.ones, ky_max(padded(ky_min(job->rows, QUERIES)), plan->pitch), 1);
    for (; begin < end; begin++) {
        const int64_t group = begin / plan->parts;
        if (plan->parts > 1) own.sums = plan->partials + begin * floats;
        fill(own.sums, floats, 0);
        for (int64_t first = begin % plan->parts * QUERIES; first < job->rows; first += plan->parts * QUERIES)
            begin_strip(&own.it, group, first, ky_min(QUERIES, job->rows - first)), add_strip(&own, plan);
        if (plan->parts > 1) {
            if (__atomic_add_fetch(plan->arrivals + group, 1, __ATOMIC_ACQ_REL) < plan->parts) continue;
            own.sums = plan->partials + group * plan->parts * floats;
            for (int64_t part = 1; part < plan->parts; part++)
                for (int64_t at = 0; at < floats; at += KY_LANES)
                    VECTOR(own.sums + at) += VECTOR(own.sums + part * floats + at);
        }
        const int64_t row = group * (job->rows + 2 * keys) + job->rows;
        hand_over(job, (matrix){own.sums, plan->pitch}, row, 2 * keys, job->shape.features, own.staging);
    }
}

int ky_attend_backward(const ky_call *call, const ky_services *services) {
    backward plan;
    describe(&plan.it, call, services);
    const geometry *shape = &plan.it.shape;
    const ky_attention *how = &plan.it.how;
    const placement *upstream = (const placement *)(call->scalars + call->nest->scalars + sizeof *shape / 8);
    plan.upstream = locate(call, how->upstream, upstream, how->product.dtype);
    plan.logsumexp = (const float *)ky_buffer(call, how->logsumexps);
    plan.alignment = (const float *)ky_buffer(call, how->alignments);
    const int64_t groups = shape->batch * shape->key_heads;
    if (!groups || !(plan.pitch = padded(shape->features))) return 1;
    plan.strips = ky_ceil_div(plan.it.rows, QUERIES);
    plan.parts = ky_max(1, ky_min(ENOUGH_TASKS / groups, plan.strips / 2));
    plan.thread_bytes = lay_out(&(worker){0}, &plan, 0);

    const double pairs = (double)groups * (plan.it.rows + 16) * (shape->keys + 16);
    const double cycles = pairs * (5 * shape->features + 16) / (2 * KY_LANES);
    const int threads = ky_threads_for(groups * plan.parts, cycles, call->threads);
    const int64_t scratch = threads * plan.thread_bytes, split = plan.parts > 1 ? groups : 0;
    if (!(plan.workspace = services->workspace(scratch + 4 * split * (plan.parts * sum_floats(&plan) + 1)))) return 0;
    plan.partials = (float *)(plan.workspace + scratch);
    plan.arrivals = (int *)(plan.partials + split * plan.parts * sum_floats(&plan));
    for (int64_t k = 0; k < split; k++) plan.arrivals[k] = 0;
    services->parallel(run_parts, &plan, groups * plan.parts, cycles, threads);
    return 1;
}
