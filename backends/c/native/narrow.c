/* Maps whose last axis is shorter than a vector, such as over boxes or colours.
 *
 * The last few axes are taken as one long row. An operand that is not dense over them is staged through a table of
 * offsets, and one that repeats, such as a scale for each colour, only once. */
#include "permutes.h"
#include "runtime.h"

enum {
    ROW_POINTS = 1024,
    FEWEST_POINTS = 2 * ROW_POINTS, /* that pay for the tables */
    ROW_CYCLES = 4,                 /* what a body spends on each row, beside its work */
    WIDEST_SPAN = 4 * KY_LANES,     /* of a vector's elements, for it to be picked out of whole vectors */
};

/* Where each point of a row is. For each whole vector of them, also its lowest offset, the elements from there to its
 * highest, and each lane's place among those. */
typedef struct {
    ky_int32 places[ROW_POINTS / KY_LANES];
    int64_t offsets[ROW_POINTS], lowest[ROW_POINTS / KY_LANES], spans[ROW_POINTS / KY_LANES];
} row_table;

typedef struct {
    const ky_call *call;
    grid tiles;
    int first; /* a row is some of this axis, and all of those after it */
    int64_t inner;
    row_table *tables[KY_MAX_OPERANDS]; /* null for an operand that is used in place */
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

static int is_picked(const ky_operand *operand) {
    return operand->role == KY_READ && operand->size <= KY_WIDEST_PERMUTED;
}

/* Staging takes about a cycle for each element, or a quarter of that where neighbours are picked from one vector. If
 * only transposed operands are not dense, a plain map joins its rows too. */
static int is_narrow(const ky_call *call) {
    const int last = call->nest->rank - 1;
    if (!last || call->sizes[last] >= KY_LANES) return 0;
    int64_t points = 1, quarters = 0, repeats = 0;
    for (int axis = 0; axis <= last; axis++) points *= call->sizes[axis];
    const int first = points < FEWEST_POINTS ? last : first_of_row(call);
    if (first >= last) return 0;
    const ky_pass *pass = call->nest->passes;
    for (const ky_operand *operand = pass->operands; operand < pass->operands + pass->count; operand++) {
        const int64_t *strides = ky_strides(call, operand);
        if (operand->role == KY_AS_IS || is_dense_from(call, operand, first)) continue;
        const int close = strides[last] == 0 || strides[last] == 1;
        repeats += close || strides[last - 1] != 1;
        quarters += !strides[first] ? 0 : close && is_picked(operand) ? 1 : 4;
    }
    if (quarters && !repeats && call->sizes[last - 1] >= 4 * KY_LANES && KY_WIDEST_PERMUTED) return 0;
    return quarters * call->sizes[last] / 4 < call->nest->cost * KY_LANES / 16 + ROW_CYCLES;
}

KY_INLINE ky_int32 pick(const char *from, ky_int32 places, int span, const int size) {
    if (span <= KY_LANES) return ky_permute(ky_load_lanes(from, span, size), places);
    ky_int32 picked = ky_permute(ky_whole_lanes(from, size), places);
    for (int next = KY_LANES; next < span; next += KY_LANES) {
        const int first = ky_min(next, span - KY_LANES);
        const ky_int32 lanes = places - first;
        picked = ky_select_int32(lanes >= 0, ky_permute(ky_whole_lanes(from + first * size, size), lanes), picked);
    }
    return picked;
}

KY_INLINE void move_sized(char *dense, char *home, const row_table *table, int64_t count, int out, const int size) {
    const int64_t *offsets = table->offsets;
    if (out) {
        for (int64_t k = 0; k < count; k++) __builtin_memcpy(home + offsets[k], dense + k * size, size);
        return;
    }
    for (int64_t k = 0, vector = 0; k < count; vector++) {
        const int64_t end = k + KY_LANES;
        if (size <= KY_WIDEST_PERMUTED && end <= count && table->spans[vector] <= WIDEST_SPAN) {
            const ky_int32 v = pick(home + table->lowest[vector], table->places[vector], table->spans[vector], size);
            ky_store_lanes(dense + k * size, v, size), k = end;
            continue;
        }
#pragma GCC unroll 4
        for (; k < ky_min(end, count); k++) __builtin_memcpy(dense + k * size, home + offsets[k], size);
    }
}

static void move(const ky_operand *operand, char *dense, char *home, const row_table *table, int64_t count) {
    const int out = operand->role == KY_WRITE;
    switch (operand->size) {
    case 1: return move_sized(dense, home, table, count, out, 1);
    case 2: return move_sized(dense, home, table, count, out, 2);
    case 4: return move_sized(dense, home, table, count, out, 4);
    default: return move_sized(dense, home, table, count, out, 8);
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
            if (!job->tables[k]) continue;
            char *home = tile.operands[k].at, *dense = staging + k * 8L * ROW_POINTS;
            if (operand->role == KY_READ && (home != homes[k] || tile.columns > before))
                move(operand, dense, home, job->tables[k], tile.columns);
            homes[k] = home, tile.operands[k].at = dense;
        }
        pass->body(&tile);
        for (int k = 0; k < pass->count; k++)
            if (job->tables[k] && pass->operands[k].role == KY_WRITE)
                move(&pass->operands[k], tile.operands[k].at, homes[k], job->tables[k], tile.columns);
    }
}

static void tabulate(const narrow_job *job, const ky_operand *operand, row_table *table) {
    const ky_call *call = job->call;
    int64_t *offsets = table->offsets, count = 1;
    offsets[0] = 0;
    for (int64_t axis = call->nest->rank - 1; axis >= job->first; axis--) {
        const int64_t step = ky_strides(call, operand)[axis] * operand->size;
        const int64_t all = count * (axis == job->first ? job->tiles.steps[axis] : call->sizes[axis]);
        for (int64_t k = count; k < all; k++) offsets[k] = offsets[k - count] + step;
        count = all;
    }
    const int shift = __builtin_ctz(operand->size);
    for (int vector = 0; is_picked(operand) && vector < count / KY_LANES; vector++, offsets += KY_LANES) {
        int64_t lowest = offsets[0], highest = lowest;
        KY_FOR_LANES lowest = ky_min(lowest, offsets[lane]), highest = ky_max(highest, offsets[lane]);
        KY_FOR_LANES table->places[vector][lane] = (offsets[lane] - lowest) >> shift;
        table->lowest[vector] = lowest, table->spans[vector] = ((highest - lowest) >> shift) + 1;
    }
}

/* A nest's numbers, in the order of the axes that it was compiled for. */
static const int64_t *turn(const ky_nest *nest, const int64_t *numbers, int64_t *room) {
    memcpy(room, numbers, nest->words * sizeof *room);
    for (int list = 0; list <= nest->accesses; list++) {
        const int last = nest->rank - 1 + list * (nest->rank + 1);
        for (int at = last - nest->turned; at < last; at++) room[at] = numbers[at + 1];
        room[last] = numbers[last - nest->turned];
    }
    return room;
}

static int map_narrow(const ky_call *call) {
    const ky_pass *pass = call->nest->passes;
    narrow_job job = {call, {.count = 1}, first_of_row(call), 1};
    for (int axis = job.first + 1; axis < call->nest->rank; axis++) job.inner *= call->sizes[axis];
    for (int axis = 0; axis < job.first; axis++) cover(&job.tiles, call, axis, 1);
    const int64_t most = ROW_POINTS / job.inner;
    cover(&job.tiles, call, job.first, even_step(call->sizes[job.first], most > 16 ? most / 16 * 16 : most));

    row_table *tables = (row_table *)workspace(pass->count * (sizeof *tables + call->threads * 8L * ROW_POINTS));
    if (!tables) return 0;
    job.staging = (char *)(tables + pass->count);
    for (int k = 0; k < pass->count; k++)
        if (pass->operands[k].role != KY_AS_IS && !is_dense_from(call, &pass->operands[k], job.first))
            tabulate(&job, &pass->operands[k], job.tables[k] = tables + k);
    parallel(map_rows, &job, job.tiles.count, cycles_of(call), call->threads);
    return 1;
}
