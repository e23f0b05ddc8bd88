/* Reads an attention's tiles, and decides which of them cannot change its result.
 *
 * A group is one head of keys and values, in one sample. Its rows are the queries of all the heads that share it. */
#pragma once
#include "attention.h"

enum { MOST_KEPT_BYTES = 8 << 20 };

typedef struct {
    const ky_call *call;
    const ky_services *services;
    ky_attention how;
    geometry shape;
    operand query, key, value, mask;
    float scale, softcap, fill;
    int64_t sharing, rows; /* a group's heads, and its rows */
    int64_t key_tiles;
    int keeps;       /* whether a thread keeps its copies of a group's tiles, for the next strip */
    int mask_varies; /* from row to row of a group */
    int added;       /* whether the mask is of floats */
} attention;

/* Some rows of a group, and the scratch memory that they are worked on in. */
typedef struct {
    const attention *job;
    int64_t group, first, rows;
    int64_t latest; /* of their positions */
    int32_t *positions;
    float *most, *total; /* each row's greatest score so far, and its sum of powers */
    float *lines, *mask; /* copies of keys and values; a tile of the mask, with a row for each query */
    float query_size;    /* their greatest magnitude, or negative until that is needed */
    float *sizes;        /* the same for each tile of the group's keys, and then of its values */
    int32_t *copied;     /* for each of those tiles, whether its copy is kept */
} strip;

KY_INLINE void describe(attention *job, const ky_call *call, const ky_services *services) {
    const ky_attention *how = (const ky_attention *)call->nest->product;
    const geometry *shape = &job->shape;
    job->call = call, job->services = services, job->how = *how;
    __builtin_memcpy(&job->shape, call->scalars + call->nest->scalars, sizeof *shape);
    job->query = locate(call, how->product.left, &shape->query, how->product.dtype);
    job->key = locate(call, how->product.right, &shape->key, how->product.dtype);
    job->value = locate(call, how->values, &shape->value, how->product.dtype);
    job->mask = locate(call, how->mask, &shape->mask, how->mask_dtype == KY_INT32_MASK ? KY_FLOAT32 : how->mask_dtype);
    job->added = how->mask_dtype < KY_BOOL_MASK;
    job->scale = shape->scale < 0 ? 1 / ky_sqrt_float32(ky_f(shape->features))[0] : from_bits(shape->scale);
    job->softcap = from_bits(shape->softcap), job->fill = from_bits(shape->fill);
    job->sharing = shape->key_heads ? shape->heads / shape->key_heads : 0, job->rows = job->sharing * shape->queries;
    job->key_tiles = ky_ceil_div(shape->keys, KEYS);
    const int64_t widest = ky_max(shape->features, shape->value_features);
    job->keeps = job->rows > QUERIES && 8 * shape->keys * padded(widest) <= MOST_KEPT_BYTES;
    job->mask_varies = (job->mask.position && shape->queries > 1) || (job->mask.head && job->sharing > 1);
}

/* For so many rows at most, each of so many floats. */
KY_INLINE void lay_out_strip(strip *own, const attention *job, char **next, int64_t rows, int64_t pitch) {
    *own = (strip){job, .group = -1, .positions = (int32_t *)take(next, rows)};
    own->most = take(next, rows), own->total = take(next, rows), own->mask = take(next, KEYS * rows);
    own->lines = take(next, 2 * KEYS * pitch * (job->keeps ? job->key_tiles : 1));
    own->sizes = take(next, 2 * job->key_tiles), own->copied = (int32_t *)take(next, 2 * job->key_tiles);
}

KY_INLINE void begin_strip(strip *own, int64_t group, int64_t first, int64_t rows) {
    const attention *job = own->job;
    if (own->group != group)
        for (int64_t k = 0; k < 2 * job->key_tiles; k++) own->sizes[k] = -1, own->copied[k] = 0;
    own->group = group, own->first = first, own->rows = rows, own->query_size = -1, own->latest = 0;
    if (!job->how.causal) return;
    for (int64_t row = 0, position = first % job->shape.queries; row < padded(rows); row++) {
        own->positions[row] = position;
        if (row < rows) own->latest = ky_max(own->latest, position);
        if (++position == job->shape.queries) position = 0;
    }
}

/* The strip's first `rows` of an operand that has a row for each query. */
ROUTINE void read_strip(const strip *own, matrix to, const operand *x, int64_t rows, int64_t column, int64_t columns) {
    const attention *job = own->job;
    const int64_t heads = job->shape.key_heads, queries = job->shape.queries;
    const char *at = x->at + own->group / heads * x->batch + column * x->feature;
    int64_t head = own->group % heads * job->sharing + own->first / queries, position = own->first % queries;
    for (int64_t run; rows; rows -= run, to.at += run * to.pitch, head++, position = 0) {
        run = ky_min(rows, queries - position);
        read_rows(job->services, to, x, at + head * x->head + position * x->position, run, columns);
    }
}

/* A tile of keys or values. Rows that lie apart are copied if they are read often: they may share sets of the cache. */
ROUTINE matrix read_tile(const strip *own, const operand *x, int64_t key, int64_t count, int64_t features) {
    const attention *job = own->job;
    const int64_t heads = job->shape.key_heads, of_values = x == &job->value;
    const char *at = x->at + own->group / heads * x->batch + own->group % heads * x->head + key * x->position;
    const int near = x->position == 4 * features || job->rows <= KY_LANES || (!job->keeps && x->position % 512);
    if (x->dtype == KY_FLOAT32 && x->feature == 4 && features % KY_LANES == 0 && near)
        return (matrix){(float *)at, x->position / 4};
    const int64_t pair = padded(job->shape.features) + padded(job->shape.value_features);
    const matrix copy = {own->lines + job->keeps * key * pair + of_values * KEYS * padded(job->shape.features),
                         padded(features)};
    int32_t *copied = own->copied + of_values * job->key_tiles + key / KEYS;
    if (!*copied) read_rows(job->services, copy, x, at, count, features);
    *copied = job->keeps;
    return copy;
}

ROUTINE float tile_size(const strip *own, int64_t key, int of_values) {
    const attention *job = own->job;
    float *size = own->sizes + of_values * job->key_tiles + key / KEYS;
    const int64_t count = ky_min(KEYS, job->shape.keys - key);
    const int64_t features = of_values ? job->shape.value_features : job->shape.features;
    if (*size < 0)
        *size = magnitude(read_tile(own, of_values ? &job->value : &job->key, key, count, features), count, features);
    return *size;
}

/* The same as `read_mask`, for a mask that counts the keys that each row sees. */
KY_INLINE int read_counts(const strip *own, int64_t rows, int32_t key, int32_t count, float *ceiling) {
    read_strip(own, (matrix){own->mask, KEYS}, &own->job->mask, rows, 0, 1);
    const int32_t *counts = (const int32_t *)own->mask;
    int64_t least = counts[0], most = least;
    for (int64_t row = 1; row < rows; row++)
        least = ky_min(least, counts[row * KEYS]), most = ky_max(most, counts[row * KEYS]);
    if (least >= key + count) return 0;
    for (int64_t row = 0; row < rows; row++)
        for (int32_t at = 0, seen = counts[row * KEYS]; at < count; at += KY_LANES)
            VECTOR(own->mask + row * KEYS + at) =
                ky_pick(KY_LANE_NUMBERS + (key + at) < seen, ky_f(0), ky_f(-KY_INFINITY));
    *ceiling = most > key ? 0 : -KY_INFINITY;
    return 1;
}

/* Reads a tile of the mask. Returns whether it changes any score, and gives its greatest element, or inf for a NaN. */
ROUTINE int read_mask(const strip *own, int64_t key, int64_t count, float *ceiling) {
    const int64_t rows = own->job->mask_varies ? own->rows : 1;
    if (own->job->how.mask_dtype == KY_INT32_MASK) return read_counts(own, rows, key, count, ceiling);
    read_strip(own, (matrix){own->mask, KEYS}, &own->job->mask, rows, key, count);
    ky_float32 most = ky_f(-KY_INFINITY);
    ky_bool changes = {0}, nans = {0};
    for (int64_t at = 0; at < count; at += KY_LANES) {
        ky_float32 its = ky_f(-KY_INFINITY);
        ky_int32 bits = {0};
        for (int64_t row = 0; row < rows; row++) {
            const ky_float32 v = VECTOR(own->mask + row * KEYS + at);
            its = ky_larger(its, v), bits |= (ky_int32)v, nans |= v != v;
        }
        const ky_bool inside = KY_LANE_NUMBERS < (int)(count - at);
        most = ky_larger(most, ky_pick(inside, its, most)), changes |= inside & (bits << 1 != 0);
    }
    if (!sum_of(ky_convert(changes, ky_float32)) && !(own->job->added && own->job->fill >= 0)) return 0;
    *ceiling = sum_of(ky_convert(nans, ky_float32)) ? KY_INFINITY : greatest(most);
    return 1;
}

/* Whether all of a tile's powers must be 0, given the greatest element of its mask. */
ROUTINE int is_negligible(strip *own, matrix queries, int64_t key, float ceiling) {
    const attention *job = own->job;
    const int added = job->added;
    if (!added && ceiling == 0) return 0;
    if (!added) ceiling = job->fill;
    float floor = KY_INFINITY;
    for (int64_t row = 0; row < own->rows; row++) floor = own->most[row] < floor ? own->most[row] : floor;
    floor -= 90;
    if (ceiling != -KY_INFINITY && !(ceiling < floor)) return 0;
    if (!added) return 1;
    if (own->query_size < 0) own->query_size = magnitude(queries, own->rows, job->shape.features);
    const float dot = 2 * job->shape.features * own->query_size * tile_size(own, key, 0);
    const float reach = dot * __builtin_fabsf(job->scale);
    return reach < KY_INFINITY && (ceiling == -KY_INFINITY || ceiling + reach < floor);
}

/* A weight of 0 does not hide a value that is infinite or NaN. */
KY_INLINE int has_finite_values(const strip *own, int64_t key) { return tile_size(own, key, 1) < KY_INFINITY; }

/* A float mask that is always added has a `fill` of NaN. */
KY_INLINE ky_float32 masked(const attention *job, ky_float32 scores, ky_float32 mask) {
    return job->added ? ky_pick(mask <= job->fill, mask, scores + mask) : ky_pick(mask == 0, scores, ky_f(job->fill));
}

/* Masks a tile of scores that has a row for each key. `turned` is scratch of the same size. */
ROUTINE void mask_scores(const strip *own, matrix scores, float *turned, int64_t key, int64_t count, int has_mask) {
    const attention job = *own->job;
    if (has_mask && job.mask_varies)
        transpose((matrix){turned, scores.pitch}, (matrix){own->mask, KEYS}, own->rows, count);
    for (int64_t at = 0; at < scores.pitch; at += KY_LANES) {
        float *column = scores.at + at;
        const ky_bool inside = KY_LANE_NUMBERS < (int)(own->rows - at);
        if (has_mask && job.mask_varies)
            for (int64_t k = 0; k < count * scores.pitch; k += scores.pitch)
                VECTOR(column + k) =
                    masked(&job, VECTOR(column + k), ky_pick(inside, VECTOR(turned + at + k), ky_f(0)));
        else if (has_mask)
            for (int64_t k = 0; k < count; k++)
                VECTOR(column + k * scores.pitch) = masked(&job, VECTOR(column + k * scores.pitch), ky_f(own->mask[k]));
        if (job.how.causal)
            for (int64_t k = 0; k < count; k++) {
                const ky_bool seen = *(ky_int32 *)(own->positions + at) >= (int32_t)(key + k);
                VECTOR(column + k * scores.pitch) =
                    ky_pick(seen, VECTOR(column + k * scores.pitch), ky_f(-KY_INFINITY));
            }
    }
}

/* Whether the causal rule hides any of these keys from any row. */
KY_INLINE int crosses_diagonal(const strip *own, int64_t end) {
    return own->job->how.causal && end - 1 > (own->latest < own->rows + own->positions[0] - 1 ? 0 : own->positions[0]);
}

/* Runs the nest's own ops on some rows of results. */
KY_INLINE void hand_over(const attention *job, matrix block, int64_t row, int64_t rows, int64_t columns,
                         char *staging) {
    for (int64_t column = 0; column < columns; column += KY_TILE)
        job->services->finish(job->call, (ky_cursor){(char *)(block.at + column), 4 * block.pitch, 4}, row, rows,
                              column, ky_min(KY_TILE, columns - column), staging);
}
