/* Windows of 3 by 3 by Winograd's F(2x2, 3x3): a tile of four pixels takes 16 products for each channel, not 36.
 *
 * It only adds, subtracts and halves, and a result involves no input outside its own window, so it is about as
 * accurate as the plain sum. It can turn an infinity into a NaN, so what is not finite is summed again plainly.
 *
 * Here the job's pixels are tiles. Of the image and the filters, whichever is smaller is transformed first, for all the
 * threads. Each block transforms its own part of the other. */
#include "convolutions.h"

enum {
    PLACES = 16, /* in a transformed tile or filter */
    TRANSFORMED_SLICE = 96,
    FEWEST_TILES = 12,
};

static int suits_winograd(const geometry *shape) {
    const plane result = shape->result;
    const int64_t area = result.height * result.width, tiles = (result.height + 1) / 2 * ((result.width + 1) / 2);
    const int64_t steps = shape->stride.height | shape->stride.width | shape->dilation.height | shape->dilation.width;
    return shape->window.height == 3 && shape->window.width == 3 && steps == 1 && shape->groups == 1 &&
           shape->depth >= 9 * BAND && 8 * tiles <= 3 * area && shape->pixels / area * tiles >= FEWEST_TILES;
}

static void cut_into_tiles(convolution *job) {
    geometry *shape = &job->shape;
    const plane whole = job->untiled = shape->result;
    shape->result = (plane){(whole.height + 1) / 2, (whole.width + 1) / 2}, shape->stride = (plane){2, 2};
    shape->pixels = shape->pixels / (whole.height * whole.width) * shape->result.height * shape->result.width;
    job->runs = 4, job->run_length = part_size(shape->channels, TRANSFORMED_SLICE, BAND);
    job->run_length = ky_round_up(job->run_length, KY_LANES);
}

/* A transformed image lies by slice of the channels, place, tile and channel. These are the floats from one place to
 * the next, with a line more so that they do not share cache sets. */
KY_INLINE int64_t place_pitch(const convolution *job, int64_t tiles) { return tiles * job->run_length + BAND; }

KY_INLINE int64_t transformed_image_floats(const convolution *job, int64_t tiles) {
    return ky_ceil_div(job->shape.channels, job->run_length) * PLACES * place_pitch(job, tiles);
}

KY_INLINE void transform_tile(float *to, int64_t apart, table seen, int64_t pitch, int64_t channel, const int n) {
    ky_float32 across[4][4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++, seen += pitch) {
        ky_float32 d[4];
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++) d[j] = ky_load(float32, 32, seen[j] + channel, n);
        across[i][0] = d[0] - d[2], across[i][1] = d[1] + d[2], across[i][2] = d[2] - d[1], across[i][3] = d[1] - d[3];
    }
#pragma GCC unroll 16
    for (int place = 0; place < PLACES; place++, to += apart) {
        const int i = place / 4, j = place % 4;
        *(ky_float32 *)to = i == 0   ? across[0][j] - across[2][j]
                            : i == 1 ? across[1][j] + across[2][j]
                            : i == 2 ? across[2][j] - across[1][j]
                                     : across[1][j] - across[3][j];
    }
}

static void transform_image(const convolution *job, const block *place, float *to, int64_t apart) {
    const geometry *shape = &job->shape;
    const int64_t pitch = 2 * table_pitch(job), channels = shape->channels, piece = job->run_length;
    segment at = first_segment(shape, place->pixel, place->pixels);
    for (int64_t done = 0; at.count; done += at.count, at = next_segment(shape, at, place->pixels - done)) {
        for (int i = 0; i < 4; i++)
            point(job, place->table + i * pitch, line_at(job, place, &at, i), 2 * at.x - shape->padding.width, 1,
                  2 * at.count + 2);
        for (int64_t x = 0; x < at.count; x++, to += piece)
            for (int64_t first = 0, slice = 0; first < channels; first += piece, slice += PLACES * apart) {
                const int64_t count = ky_min(piece, channels - first);
                int64_t k = 0;
                for (; k + KY_LANES <= count; k += KY_LANES)
                    transform_tile(to + slice + k, apart, place->table + 2 * x, pitch, first + k, KY_LANES);
                if (k < count) transform_tile(to + slice + k, apart, place->table + 2 * x, pitch, first + k, count - k);
            }
    }
}

/* Some channels of one band, by place, channel and filter. */
static void transform_filters(const convolution *job, float *to, const float *from, int64_t channels) {
    const int64_t tap = job->shape.channels * BAND, apart = channels * BAND;
    for (const float *end = from + apart; from < end; from += KY_LANES, to += KY_LANES) {
        ky_float32 across[3][4];
#pragma GCC unroll 3
        for (int i = 0; i < 3; i++) {
            ky_float32 g[3];
#pragma GCC unroll 3
            for (int j = 0; j < 3; j++) g[j] = ky_load(float32, 32, from + (3 * i + j) * tap, KY_LANES);
            across[i][0] = g[0], across[i][3] = g[2];
            across[i][1] = (g[0] + g[2] + g[1]) * .5f, across[i][2] = (g[0] + g[2] - g[1]) * .5f;
        }
#pragma GCC unroll 16
        for (int place = 0; place < PLACES; place++) {
            const int i = place / 4, j = place % 4;
            *(ky_float32 *)(to + place * apart) = i == 1   ? (across[0][j] + across[2][j] + across[1][j]) * .5f
                                                  : i == 2 ? (across[0][j] + across[2][j] - across[1][j]) * .5f
                                                           : across[i ? 2 : 0][j];
        }
    }
}

KY_INLINE int64_t transformed_band_floats(const geometry *shape) { return PLACES * shape->channels * BAND; }

static void transform_bands(const void *context, int64_t begin, int64_t end, int thread) {
    const convolution *job = context;
    const geometry *shape = &job->shape;
    for (int64_t band = begin; band < end; band++)
        for (int64_t first = 0; first < shape->channels; first += job->run_length)
            transform_filters(job, job->transformed + band * transformed_band_floats(shape) + first * PLACES * BAND,
                              job->packed + band * band_floats(shape) + first * BAND,
                              ky_min(job->run_length, shape->channels - first));
}

static void transform_tiles(const void *context, int64_t begin, int64_t end, int thread) {
    const convolution *job = context;
    block place = own_scratch(job, thread);
    for (place.pixel = begin; place.pixel < end; place.pixel += place.pixels) {
        place.pixels = ky_min(job->height, end - place.pixel);
        transform_image(job, &place, job->transformed + place.pixel * job->run_length,
                        place_pitch(job, job->shape.pixels));
    }
}

KY_INLINE int is_finite(ky_float32 v) {
    int finite = 1;
    KY_FOR_LANES
        finite &= v[lane] - v[lane] == 0;
    return finite;
}

/* Line `i` of a segment's tiles, for one vector of filters. */
static __attribute__((cold)) void sum_plainly(const convolution *job, const block *place, const segment *at, int i,
                                              float *sums, const float *filters) {
    const geometry *shape = &job->shape;
    for (int64_t x = 2 * at->x; x < 2 * (at->x + at->count); x++, sums += PANEL) {
        if (is_finite(*(ky_float32 *)sums)) continue;
        ky_float32 total = {0};
        const float *weights = filters;
        for (int tap = 0; tap < 9; tap++) {
            const float *seen[STRIP];
            point(job, seen, line_at(job, place, at, i + tap / 3), x + tap % 3 - shape->padding.width, 1, 1);
            for (int64_t k = 0; k < shape->channels; k++, weights += BAND)
                total = ky_add_multiple(total, ky_load(float32, 32, weights, KY_LANES), seen[0][k]);
        }
        *(ky_float32 *)sums = total;
    }
}

/* The floats from the sums of one place to those of the next. Two lines of pixels follow the last. */
KY_INLINE int64_t sum_pitch(const convolution *job) { return (job->height + STRIP) * PANEL + BAND; }

static void finish_tiles(const convolution *job, const block *place, const float *filters, int64_t first,
                         int64_t count) {
    const geometry *shape = &job->shape;
    const int64_t apart = sum_pitch(job);
    float *const lines[2] = {place->sums + PLACES * apart, place->sums + (PLACES + 2) * apart};
    segment at = first_segment(shape, place->pixel, place->pixels);
    for (int64_t done = 0; at.count; done += at.count, at = next_segment(shape, at, place->pixels - done)) {
        ky_float32 all = {0};
        for (int64_t x = 0; x < at.count; x++)
            for (int64_t k = 0; k < count; k += KY_LANES) {
                const float *from = place->sums + (done + x) * PANEL + k;
                ky_float32 across[4][2], result[2][2];
#pragma GCC unroll 4
                for (int i = 0; i < 4; i++) {
                    ky_float32 m[4];
#pragma GCC unroll 4
                    for (int j = 0; j < 4; j++, from += apart) m[j] = *(const ky_float32 *)from;
                    across[i][0] = m[0] + m[1] + m[2], across[i][1] = m[1] - m[2] - m[3];
                }
#pragma GCC unroll 2
                for (int j = 0; j < 2; j++) {
                    result[0][j] = across[0][j] + across[1][j] + across[2][j];
                    result[1][j] = across[1][j] - across[2][j] - across[3][j];
                    *(ky_float32 *)(lines[0] + (2 * x + j) * PANEL + k) = result[0][j];
                    *(ky_float32 *)(lines[1] + (2 * x + j) * PANEL + k) = result[1][j];
                }
                all += (result[0][0] + result[0][1]) + (result[1][0] + result[1][1]);
            }
        for (int i = 0, finite = is_finite(all); i < 2 && 2 * at.y + i < job->untiled.height; i++) {
            for (int64_t k = 0; !finite && k < count; k += KY_LANES)
                sum_plainly(job, place, &at, i, lines[i] + k, filters + k / BAND * band_floats(shape) + k % BAND);
            const int64_t line = at.image * job->untiled.height + 2 * at.y + i;
            finish(job, place, lines[i], PANEL, line * job->untiled.width + 2 * at.x,
                   ky_min(2 * at.count, job->untiled.width - 2 * at.x), place->filter + first, count);
        }
    }
}

/* At most WIDE filters, from `filter` on. If they are transformed here, the next slice's taps are asked for. */
static void multiply_places(const convolution *job, const block *place, float *sums, const float *filters,
                            int64_t filter, int64_t count) {
    const geometry *shape = &job->shape;
    const int64_t bands = ky_ceil_div(count, BAND), piece = job->run_length, size = sizeof *filters;
    const int64_t apart = place_pitch(job, job->down_first ? shape->pixels : job->height);
    sweep work = {.runs = 1};
    for (int64_t first = 0; first < shape->channels; first += piece, work.add = 1) {
        const int64_t floats = (work.count = ky_min(piece, shape->channels - first)) * BAND;
        const float *from = place->spare;
        if (job->down_first) {
            work.apart = PLACES * floats * size;
            for (int64_t band = 0; band < bands; band++)
                transform_filters(job, place->spare + band * PLACES * floats,
                                  filters + band * band_floats(shape) + first * BAND, work.count);
        } else {
            work.apart = transformed_band_floats(shape) * size;
            from = job->transformed + filter / BAND * transformed_band_floats(shape) + first * PLACES * BAND;
        }
        const int64_t following = first + piece < shape->channels ? (first + piece) * BAND : bands * band_floats(shape);
        for (int n = 0; n < PLACES; n++, from += floats, work.start += apart) {
            work.filters = (const char *)(from + filter % BAND);
            const lookahead taps = {(const char *)(filters + following + n * shape->channels * BAND),
                                    band_floats(shape) * size};
            const lookahead next =
                job->down_first && n < 9 ? taps : (lookahead){work.filters + floats * size, work.apart};
            multiply_slice(sums + n * sum_pitch(job), place->table, place->pixels, count, &work, next);
        }
    }
}

static void convolve_tiles(const convolution *job, const block *place, const float *filters) {
    const geometry *shape = &job->shape;
    const float *tiles = job->down_first ? job->transformed + place->pixel * job->run_length : place->spare;
    if (!job->down_first) transform_image(job, place, place->spare, place_pitch(job, job->height));
    for (int64_t k = 0; k < place->pixels + STRIP; k++)
        place->table[k] = tiles + ky_min(k, place->pixels - 1) * job->run_length;
    const int64_t width = part_size(place->filters, PANEL, BAND);
    for (int64_t first = 0; first < place->filters; first += width, filters += width / BAND * band_floats(shape)) {
        const int64_t count = ky_min(width, place->filters - first);
        for (int64_t at = 0; at < count; at += WIDE)
            multiply_places(job, place, place->sums + at, filters + at / BAND * band_floats(shape),
                            place->filter + first + at, ky_min(WIDE, count - at));
        finish_tiles(job, place, filters, first, count);
    }
}
