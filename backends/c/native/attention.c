/* Attention, a tile of keys at a time, with a running softmax: no more than one tile of scores is ever in memory.
 *
 * With many rows, the queries lie along the lanes. So keys and values are read as they lie, and the softmax needs no
 * sum across lanes. With few rows, as when a model decodes, the features lie along the lanes instead.
 *
 * Where there are few strips, each is cut into parts along the keys. The cuts depend on the sizes alone, and the parts
 * are merged in order, so the result does not depend on the threads. */
#include "attention_tiles.h"

enum { FEW_ROWS = KY_LANES / 2, LEAST_PART = 2 * KEYS };

typedef struct {
    attention it;
    int few;
    int64_t height, strips, parts; /* the most rows in a strip; a group's strips; a strip's parts */
    int64_t pitch;                 /* of a result's rows */
    int64_t thread_bytes, part_floats;
    char *workspace;
    float *partials; /* for each part: its rows' results, their greatest scores and their totals */
    int *arrivals;   /* for each strip, how many of its parts are done */
} forward;

typedef struct {
    strip it;
    float *queries, *sums, *scores, *turned, *kept;
    float *block; /* results, with a row for each query */
    char *staging;
} worker;

/* Returns the bytes that it takes. */
static int64_t lay_out(worker *own, const forward *job, char *start) {
    const int64_t width = padded(job->height), features = padded(job->it.shape.features);
    const int64_t widest = ky_max(features, job->pitch);
    char *next = start;
    lay_out_strip(&own->it, &job->it, &next, width, widest);
    own->kept = take(&next, ky_max(width, job->pitch)), own->turned = take(&next, KEYS * width);
    own->queries = take(&next, features * width), own->scores = take(&next, KEYS * width);
    own->sums = take(&next, job->pitch * width), own->block = take(&next, widest * width);
    own->staging = (char *)take(&next, ky_ceil_div(job->it.call->staging, 4));
    return next - start;
}

ROUTINE void cap(matrix scores, int64_t rows, int64_t columns, float limit) {
    for (; rows; rows--, scores.at += scores.pitch)
        for (float *at = scores.at; at < scores.at + columns; at += KY_LANES)
            VECTOR(at) = ky_tanh_float32(VECTOR(at) / limit) * limit;
}

static void attend_many(worker *own, int64_t key, int64_t count, int has_mask) {
    const strip *rows = &own->it;
    const attention *job = rows->job;
    const int64_t width = padded(rows->rows), features = job->shape.features, end = count * width;
    const matrix scores = {own->scores, width}, keys = read_tile(rows, &job->key, key, count, features);
    multiply(&(product){scores, keys.at, keys.pitch, 1, {own->queries, width}, features, job->scale}, count, width);
    if (job->softcap) cap(scores, count, width, job->softcap);
    if (has_mask || crosses_diagonal(rows, key + count)) mask_scores(rows, scores, own->turned, key, count, has_mask);
    for (int64_t at = 0; at < width; at += KY_LANES) {
        float *column = scores.at + at;
        const ky_float32 before = VECTOR(rows->most + at);
        ky_float32 most = ky_larger(VECTOR(column + end - width), before), other = most, total = ky_f(0);
        for (int64_t k = 0; k + width < end; k += 2 * width)
            most = ky_larger(VECTOR(column + k), most), other = ky_larger(VECTOR(column + k + width), other);
        const ky_float32 shift = shift_for(most = ky_larger(most, other)), kept = power(before - shift);
        for (int64_t k = 0; k < end; k += width) total += VECTOR(column + k) = power(VECTOR(column + k) - shift);
        VECTOR(rows->most + at) = most, VECTOR(own->kept + at) = kept;
        VECTOR(rows->total + at) = ky_fma(VECTOR(rows->total + at), kept, total);
    }
    const matrix values = read_tile(rows, &job->value, key, count, job->shape.value_features);
    multiply(&(product){{own->sums, width}, values.at, 1, values.pitch, scores, count, 1, own->kept},
             job->shape.value_features, width);
}

/* Halves the vectors, by adding in each the lanes that differ in this bit. */
KY_INLINE void fold(ky_float32 *sums, const int bit) {
    const ky_int32 low = KY_LANE_NUMBERS + (((KY_LANE_NUMBERS & bit) != 0) & (KY_LANES - bit)), high = low + bit;
#pragma GCC unroll 8
    for (int k = 0; k < KY_LANES; k += 2 * bit)
        sums[k] = ky_shuffle(sums[k], sums[k + bit], low) + ky_shuffle(sums[k], sums[k + bit], high);
}

/* A query times a vector of keys, of which there may be only `count`. */
KY_INLINE ky_float32 dots(const float *query, matrix keys, int64_t count, int64_t features) {
    ky_float32 sums[KY_LANES];
#pragma GCC unroll 4
    for (int first = 0; first < KY_LANES; first += 4) {
        const float *lines[4];
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++)
            lines[k] = keys.at + ky_min(first + k, count - 1) * keys.pitch, sums[first + k] = ky_f(0);
        for (int64_t at = 0; at < features; at += KY_LANES)
#pragma GCC unroll 4
            for (int k = 0; k < 4; k++)
                sums[first + k] = ky_fma(VECTOR(query + at), (ky_float32)KY_WHOLE(32, lines[k] + at), sums[first + k]);
    }
    fold(sums, 1), fold(sums, 2);
    if (KY_LANES > 4) fold(sums, 4);
    if (KY_LANES > 8) fold(sums, 8);
    return sums[0];
}

static void attend_few(worker *own, int64_t pitch, int64_t key, int64_t count, int has_mask) {
    const strip *rows = &own->it;
    const attention *job = rows->job;
    const int64_t features = padded(job->shape.features), width = padded(job->shape.value_features);
    const matrix keys = read_tile(rows, &job->key, key, count, job->shape.features);
    for (int64_t at = 0; at < count; at += KY_LANES)
        for (int64_t row = 0; row < rows->rows; row++) {
            const matrix some = {keys.at + at * keys.pitch, keys.pitch};
            VECTOR(own->scores + row * KEYS + at) =
                dots(own->queries + row * features, some, count - at, features) * job->scale;
        }
    if (job->softcap) cap((matrix){own->scores, KEYS}, rows->rows, count, job->softcap);
    for (int64_t row = 0; row < rows->rows; row++) {
        float *scores = own->scores + row * KEYS, *sums = own->block + row * pitch;
        const float *mask = rows->mask + row * KEYS * job->mask_varies;
        const int seen = job->how.causal ? ky_max(0, ky_min(count, rows->positions[row] + 1 - key)) : count;
        ky_float32 most = ky_f(rows->most[row]), total = ky_f(0);
        for (int at = 0; at < count; at += KY_LANES) {
            const ky_float32 v = has_mask ? masked(job, VECTOR(scores + at), VECTOR(mask + at)) : VECTOR(scores + at);
            most = ky_larger(VECTOR(scores + at) = ky_pick(KY_LANE_NUMBERS < seen - at, v, ky_f(-KY_INFINITY)), most);
        }
        const ky_float32 shift = shift_for(most = ky_f(greatest(most))), kept = power(rows->most[row] - shift);
        for (int at = 0; at < count; at += KY_LANES) total += VECTOR(scores + at) = power(VECTOR(scores + at) - shift);
        rows->most[row] = most[0], rows->total[row] = rows->total[row] * kept[0] + sum_of(total);
        for (int64_t at = 0; at < width; at += KY_LANES) VECTOR(sums + at) *= kept;
    }
    const matrix values = read_tile(rows, &job->value, key, count, job->shape.value_features);
    multiply(&(product){{own->block, pitch}, own->scores, KEYS, 1, values, count, 1, own->kept}, rows->rows, width);
}

/* Leaves the strip's weighted sums of these keys' values in its block. */
static void attend(worker *own, const forward *plan, int64_t key, int64_t end) {
    strip *rows = &own->it;
    const attention *job = rows->job;
    const int64_t width = padded(rows->rows), features = padded(job->shape.features);
    const matrix queries = {plan->few ? own->queries : own->block, features}, turned = {own->queries, width};
    read_strip(rows, queries, &job->query, rows->rows, 0, job->shape.features);
    fill(rows->most, width, -KY_INFINITY), fill(rows->total, width, 0);
    if (plan->few) {
        fill(own->block, rows->rows * plan->pitch, 0), fill(own->kept, plan->pitch, 1);
    } else {
        fill(queries.at + rows->rows * features, (width - rows->rows) * features, 0);
        transpose(turned, queries, width, features), fill(own->sums, padded(job->shape.value_features) * width, 0);
    }
    for (; key < end; key += KEYS) {
        const int64_t count = ky_min(KEYS, end - key);
        if (job->how.causal && key > rows->latest && has_finite_values(rows, key)) continue;
        float ceiling;
        const int has_mask = job->how.mask >= 0 && read_mask(rows, key, count, &ceiling);
        if (has_mask && is_negligible(rows, queries, key, ceiling) && has_finite_values(rows, key)) continue;
        plan->few ? attend_few(own, plan->pitch, key, count, has_mask) : attend_many(own, key, count, has_mask);
    }
    if (!plan->few)
        transpose((matrix){own->block, plan->pitch}, (matrix){own->sums, width}, job->shape.value_features, width);
}

/* Keeps a part's results. Whoever brings a strip's last part merges them all, and is told so. */
static int merge(worker *own, const forward *plan, int64_t number, int64_t part) {
    strip *rows = &own->it;
    const int64_t width = padded(rows->rows), size = rows->rows * plan->pitch;
    float *parts = plan->partials + number * plan->parts * plan->part_floats, *its = parts + part * plan->part_floats;
    __builtin_memcpy(its, rows->most, 4 * width), __builtin_memcpy(its + width, rows->total, 4 * width);
    __builtin_memcpy(its + 2 * width, own->block, 4 * size);
    if (__atomic_add_fetch(plan->arrivals + number, 1, __ATOMIC_ACQ_REL) < plan->parts) return 0;
    const float *end = parts + plan->parts * plan->part_floats;
    fill(rows->most, width, -KY_INFINITY), fill(rows->total, width, 0), fill(own->block, size, 0);
    for (its = parts; its < end; its += plan->part_floats)
        for (int64_t at = 0; at < width; at += KY_LANES)
            VECTOR(rows->most + at) = ky_larger(VECTOR(its + at), VECTOR(rows->most + at));
    for (its = parts; its < end; its += plan->part_floats) {
        for (int64_t at = 0; at < width; at += KY_LANES) {
            VECTOR(own->kept + at) = power(VECTOR(its + at) - shift_for(VECTOR(rows->most + at)));
            VECTOR(rows->total + at) += VECTOR(own->kept + at) * VECTOR(its + width + at);
        }
        for (int64_t row = 0; row < rows->rows; row++)
            for (int64_t at = row * plan->pitch; at < row * plan->pitch + rows->job->shape.value_features;
                 at += KY_LANES)
                VECTOR(own->block + at) += VECTOR(its + 2 * width + at) * own->kept[row];
    }
    return 1;
}

/* The result of weights that are all 0: zeros, but for the features that have a value that is not finite. */
ROUTINE void weigh_nothing(const strip *rows, float *to) {
    const geometry *shape = &rows->job->shape;
    fill(to, shape->value_features, 0);
    for (int64_t key = 0; key < shape->keys; key += KEYS) {
        if (has_finite_values(rows, key)) continue;
        const int64_t count = ky_min(KEYS, shape->keys - key);
        const matrix values = read_tile(rows, &rows->job->value, key, count, shape->value_features);
        for (int64_t k = 0; k < count; k++)
            for (int64_t at = 0; at < shape->value_features; at++) to[at] += 0 * values.at[k * values.pitch + at];
    }
}

/* Divides by the totals, and runs the nest's own ops on the results. */
static void conclude(worker *own, const forward *plan) {
    strip *rows = &own->it;
    const attention *job = rows->job;
    const int64_t features = job->shape.value_features, columns = features + job->how.logsumexp;
    const float of_hidden = job->how.zeroed == KY_NO_ROWS && job->shape.keys ? __builtin_nanf("") : 1;
    for (int64_t at = 0; at < rows->rows; at += KY_LANES) {
        const ky_float32 total = ky_pick(VECTOR(rows->total + at) == 0, ky_f(of_hidden), VECTOR(rows->total + at));
        VECTOR(own->kept + at) = 1 / total;
        if (!job->how.logsumexp) continue;
        const ky_float32 most = VECTOR(rows->most + at);
        const ky_float32 spoilt = job->shape.keys ? most + (most - most) : most;
        VECTOR(rows->most + at) =
            ky_log_float32(total) + (job->how.zeroed == KY_HIDDEN_ROWS ? shift_for(most) : spoilt);
    }
    for (int64_t row = 0; row < rows->rows; row++) {
        float *line = own->block + row * plan->pitch;
        const float share = own->kept[row];
        for (int64_t at = 0; at < features; at += KY_LANES) VECTOR(line + at) *= share;
        if (share != share && job->how.zeroed == KY_NAN_ROWS) weigh_nothing(rows, line);
        if (job->how.logsumexp) line[features] = rows->most[row];
    }
    hand_over(job, (matrix){own->block, plan->pitch}, rows->group * job->rows + rows->first, rows->rows, columns,
              own->staging);
}

static void run_parts(const void *argument, int64_t begin, int64_t end, int thread) {
    const forward *plan = argument;
    const attention *job = &plan->it;
    worker own;
    lay_out(&own, plan, plan->workspace + thread * plan->thread_bytes);
    for (; begin < end; begin++) {
        const int64_t number = begin / plan->parts, part = begin % plan->parts, turn = number % plan->strips;
        /* Short and long strips take turns, so that any run of them is about as much work as another. */
        const int64_t place = !job->how.causal ? turn : turn % 2 ? turn / 2 : plan->strips - 1 - turn / 2;
        const int64_t first = place * plan->height, tiles = job->key_tiles;
        begin_strip(&own.it, number / plan->strips, first, ky_min(plan->height, job->rows - first));
        attend(&own, plan, tiles * part / plan->parts * KEYS,
               ky_min(tiles * (part + 1) / plan->parts * KEYS, job->shape.keys));
        if (plan->parts == 1 || merge(&own, plan, number, part)) conclude(&own, plan);
    }
}

int ky_attend(const ky_call *call, const ky_services *services) {
    forward plan;
    describe(&plan.it, call, services);
    const geometry *shape = &plan.it.shape;
    const int64_t groups = shape->batch * shape->key_heads, rows = plan.it.rows;
    plan.pitch = padded(shape->value_features + plan.it.how.logsumexp);
    if (!groups || !rows || !plan.pitch) return 1;
    plan.few = rows <= FEW_ROWS, plan.height = ky_min(rows, QUERIES), plan.strips = ky_ceil_div(rows, QUERIES);
    const int64_t strips = groups * plan.strips;
    plan.parts = ky_max(1, ky_min(ENOUGH_TASKS / strips, shape->keys / (plan.few ? LEAST_PART : 4 * LEAST_PART)));
    plan.part_floats = ky_round_up(2 * padded(plan.height) + plan.height * plan.pitch, 16);
    plan.thread_bytes = lay_out(&(worker){0}, &plan, 0);

    /* Reading a vector of keys from memory takes about as long as multiplying it by sixteen rows. */
    const double pairs = (double)groups * (rows + 16) * (shape->keys + 16);
    const double cycles = pairs * (shape->features + shape->value_features + 16) / (2 * KY_LANES);
    const int threads = ky_threads_for(strips * plan.parts, cycles, call->threads);
    const int64_t scratch = threads * plan.thread_bytes, split = plan.parts > 1 ? strips : 0;
    if (!(plan.workspace = services->workspace(scratch + 4 * split * (plan.parts * plan.part_floats + 1)))) return 0;
    plan.partials = (float *)(plan.workspace + scratch);
    plan.arrivals = (int *)(plan.partials + split * plan.parts * plan.part_floats);
    for (int64_t k = 0; k < split; k++) plan.arrivals[k] = 0;
    services->parallel(run_parts, &plan, strips * plan.parts, cycles, threads);
    return 1;
}
