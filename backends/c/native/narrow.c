/* Maps whose last axis is shorter than a vector, such as over boxes or colours.
 *
 * The last few axes are taken as one long row. An operand that is not dense over them is staged through a table of
 * offsets, and one that repeats, such as a scale for each colour, only once. */
#include "runtime.h"

enum {
    ROW_POINTS = 1024,
    FEWEST_POINTS = 4 * ROW_POINTS, /* that pay for the tables */
    ROW_CYCLES = 4,                 /* what a body spends on each row, beside its work */
};

typedef struct {
    const ky_call *call;
    grid tiles;
    int first; /* a row is some of this axis, and all of those after it */
    int64_t inner;
    int64_t *offsets[KY_MAX_OPERANDS]; /* null for an operand that is used in place */
    char *staging;
} narrow_job;

/* A body reads some operands once for a whole row, so a row cannot take in an axis along which they move. */
static int first_of_row(const ky_call *call) {
    const ky_pass *pass = call->nest->passes;
    int first = call->nest->rank;
    for (int64_t points = 1; first > 0 && points < ROW_POINTS / 2; points *= call->sizes[--first])
        for (const ky_operand *operand = pass->operands; operand < pass->operands + pass->count; operand++)
            if (operand->role == KY_AS_IS && ky_strides(call, operand)[first - 1]) return first;
    return first;
}

static int is_dense_from(const ky_call *call, const ky_operand *operand, int first) {
    int64_t dense = 1;
    for (int axis = call->nest->rank - 1; axis >= first; dense *= call->sizes[axis--])
        if (ky_strides(call, operand)[axis] != dense) return 0;
    return 1;
}

/* Staging takes about a cycle for each element. */
static int is_narrow(const ky_call *call) {
    const int last = call->nest->rank - 1;
    if (!last || call->sizes[last] >= KY_LANES) return 0;
    int64_t points = 1, restaged = 0;
    for (int axis = 0; axis <= last; axis++) points *= call->sizes[axis];
    const int first = points < FEWEST_POINTS ? last : first_of_row(call);
    if (first >= last) return 0;
    const ky_pass *pass = call->nest->passes;
    for (const ky_operand *operand = pass->operands; operand < pass->operands + pass->count; operand++)
        restaged += ky_strides(call, operand)[first] && !is_dense_from(call, operand, first);
    return restaged * call->sizes[last] < call->nest->cost * KY_LANES / 16 + ROW_CYCLES;
}

KY_INLINE void move_sized(char *dense, char *home, const int64_t *offsets, int64_t count, int out, const int size) {
    if (out)
        for (int64_t k = 0; k < count; k++) __builtin_memcpy(home + offsets[k], dense + k * size, size);
    else
#pragma GCC unroll 4
        for (int64_t k = 0; k < count; k++) __builtin_memcpy(dense + k * size, home + offsets[k], size);
}

static void move(const ky_operand *operand, char *dense, char *home, const int64_t *offsets, int64_t count) {
    const int out = operand->role == KY_WRITE;
    switch (operand->size) {
    case 1: return move_sized(dense, home, offsets, count, out, 1);
    case 2: return move_sized(dense, home, offsets, count, out, 2);
    case 4: return move_sized(dense, home, offsets, count, out, 4);
    default: return move_sized(dense, home, offsets, count, out, 8);
    }
}

static void map_rows(const void *context, int64_t begin, int64_t end, int thread) {
    const narrow_job *job = context;
    const ky_call *call = job->call;
    const ky_pass *pass = call->nest->passes;
    char *homes[KY_MAX_OPERANDS] = {0}, *staging = job->staging + thread * pass->count * 8L * ROW_POINTS;
    window view = {.row_axis = KY_NO_AXIS, .column_axis = KY_NO_AXIS};
    ky_tile tile;
    tile.rows = 1, tile.columns = 0, tile.scalars = call->scalars;
    seek(&job->tiles, call, begin, view.at);
    for (; begin < end; begin++, advance(&job->tiles, call, view.at)) {
        const int64_t before = tile.columns;
        tile.columns = extent(&job->tiles, call, view.at, job->first) * job->inner;
        for (int k = 0; k < pass->count; k++) {
            const ky_operand *operand = &pass->operands[k];
            tile.operands[k] = locate(call, pass, operand, &view);
            if (!job->offsets[k]) continue;
            char *home = tile.operands[k].at, *dense = staging + k * 8L * ROW_POINTS;
            if (operand->role == KY_READ && (home != homes[k] || tile.columns > before))
                move(operand, dense, home, job->offsets[k], tile.columns);
            homes[k] = home, tile.operands[k].at = dense;
        }
        pass->body(&tile);
        for (int k = 0; k < pass->count; k++)
            if (job->offsets[k] && pass->operands[k].role == KY_WRITE)
                move(&pass->operands[k], tile.operands[k].at, homes[k], job->offsets[k], tile.columns);
    }
}

static void tabulate(const narrow_job *job, const ky_operand *operand, int64_t *offsets) {
    const ky_call *call = job->call;
    offsets[0] = 0;
    for (int64_t axis = call->nest->rank - 1, count = 1; axis >= job->first; axis--) {
        const int64_t step = ky_strides(call, operand)[axis] * operand->size;
        const int64_t all = count * (axis == job->first ? job->tiles.steps[axis] : call->sizes[axis]);
        for (int64_t k = count; k < all; k++) offsets[k] = offsets[k - count] + step;
        count = all;
    }
}

static int map_narrow(const ky_call *call) {
    const ky_pass *pass = call->nest->passes;
    narrow_job job = {call, {.count = 1}, first_of_row(call), 1};
    for (int axis = job.first + 1; axis < call->nest->rank; axis++) job.inner *= call->sizes[axis];
    for (int axis = 0; axis < job.first; axis++) cover(&job.tiles, call, axis, 1);
    const int64_t most = ROW_POINTS / job.inner;
    cover(&job.tiles, call, job.first, even_step(call->sizes[job.first], most > 16 ? most / 16 * 16 : most));

    int64_t *tables = (int64_t *)workspace((1 + call->threads) * pass->count * 8L * ROW_POINTS);
    if (!tables) return 0;
    job.staging = (char *)(tables + pass->count * ROW_POINTS);
    for (int k = 0; k < pass->count; k++)
        if (pass->operands[k].role != KY_AS_IS && !is_dense_from(call, &pass->operands[k], job.first))
            tabulate(&job, &pass->operands[k], job.offsets[k] = tables + k * ROW_POINTS);
    parallel(map_rows, &job, job.tiles.count, cycles_of(call), call->threads);
    return 1;
}
