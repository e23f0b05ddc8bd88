/* Convolutions as products of a table's runs with packed filters.
 *
 * Each slice of the depth is summed from zero and then added, which keeps long sums accurate. */
#include "convolutions.h"

/* What the strips of one slice have in common. Distances between filters are in bytes. */
typedef struct {
    int64_t runs, pitch;  /* of the table */
    int64_t start, count; /* within each run */
    const char *filters;
    int64_t apart; /* from one band to the next */
    int64_t ahead; /* to the filters that are asked for meanwhile, so that they have come when their turn does */
    int add;
} sweep;

KY_INLINE void multiply(float *sums, table seen, const sweep *work, const int rows, const int vectors) {
    ky_float32 totals[STRIP][VECTORS] = {0};
    const char *filters = work->filters;
    const int64_t apart = KY_LANES == BAND ? work->apart : sizeof(ky_float32), ahead = work->ahead;
    for (int64_t run = work->runs; run; run--, seen += work->pitch) {
        const float *ends[STRIP];
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
            ends[row] = seen[row] + work->start + work->count;
            OPAQUE(ends[row]);
        }
        int64_t k = -work->count;
        do {
            OPAQUE(filters);
            OPAQUE(k);
            if (vectors > 1) __builtin_prefetch(filters + ahead, 0, 2);
            ky_float32 weights[VECTORS];
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) weights[v] = ky_load(float32, 32, filters + v * apart, KY_LANES);
#pragma GCC unroll 8
            for (int row = 0; row < rows; row++)
#pragma GCC unroll 4
                for (int v = 0; v < vectors; v++)
                    totals[row][v] = ky_add_multiple(totals[row][v], weights[v], ends[row][k]);
        } while (filters += BAND * sizeof(float), ++k);
    }
    if (work->add)
#pragma GCC unroll 32
        for (int n = 0; n < rows * vectors; n++)
            totals[n / vectors][n % vectors] += ((ky_float32 *)(sums + n / vectors * PANEL))[n % vectors];
#pragma GCC unroll 32
    for (int n = 0; n < rows * vectors; n++)
        ((ky_float32 *)(sums + n / vectors * PANEL))[n % vectors] = totals[n / vectors][n % vectors];
}

typedef void strip_function(float *sums, table seen, const sweep *work);

#define STRIP_OF(rows, vectors)                                                        \
    static void strip_##rows##_##vectors(float *sums, table seen, const sweep *work) { \
        multiply(sums, seen, work, rows, vectors);                                     \
    }
#include "register_tiles.h"

/* The filters that are wanted next, and the bytes between their bands. */
typedef struct {
    const char *at;
    int64_t apart;
} lookahead;

/* The first strips each ask for a band of the next filters. */
static void multiply_slice(float *sums, table seen, int64_t pixels, int64_t filters, sweep *work, lookahead next) {
    const strip_family *family = &strips[ky_ceil_div(filters, KY_LANES) - 1];
    int bands = ky_ceil_div(filters, BAND);
    for (int64_t rows; pixels > 0; pixels -= rows, sums += rows * PANEL, seen += rows, next.at += next.apart) {
        const int size = pixels == 1 ? 0 : pixels <= 4 || (pixels > family->rows && pixels <= 8) ? 1 : 2;
        rows = size == 2 ? family->rows : 4;
        work->ahead = bands-- > 0 ? next.at - work->filters : 0;
        family->of[size](sums, seen, work);
    }
}

/* At most WIDE filters, over the whole depth. */
static void multiply_filters(const convolution *job, const block *place, float *sums, const float *filters,
                             int64_t count) {
    const int64_t length = job->run_length, piece = part_size(length, SLICE, 16), bands = ky_ceil_div(count, BAND);
    const int64_t together = part_size(job->runs, ky_max(1, SLICE / length), 1);
    sweep work = {.pitch = table_pitch(job), .filters = (const char *)filters};
    work.apart = band_floats(&job->shape) * sizeof *filters;
    const char *const end = work.filters + work.apart;
    for (int64_t run = 0; run < job->runs; run += together)
        for (work.start = 0; work.start < length; work.start += piece, work.add = 1) {
            work.runs = ky_min(together, job->runs - run), work.count = ky_min(piece, length - work.start);
            const int64_t bytes = work.runs * work.count * BAND * sizeof *filters;
            const int64_t next = bytes + (work.filters + bytes == end ? (bands - 1) * work.apart : 0);
            multiply_slice(sums, place->table + run * work.pitch, place->pixels, count, &work,
                           (lookahead){work.filters + next, work.apart});
            work.filters += bytes;
        }
}

static void convolve_block(const convolution *job, const block *place, const float *filters) {
    fill_table(job, place);
    const int64_t width = part_size(place->filters, PANEL, BAND);
    for (int64_t first = 0; first < place->filters; first += width) {
        const int64_t count = ky_min(width, place->filters - first);
        for (int64_t at = 0; at < count; at += WIDE)
            multiply_filters(job, place, place->sums + at,
                             filters + (first + at) / BAND * band_floats(&job->shape) + at % BAND,
                             ky_min(WIDE, count - at));
        finish(job, place, place->sums, PANEL, place->pixel, place->pixels, place->filter + first, count);
    }
}
