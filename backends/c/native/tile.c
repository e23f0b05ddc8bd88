/* Runs one pass on one tile. */
#include "runtime.h"

/* A tile's place and shape in its nest. */
typedef struct {
    int64_t at[KY_MAX_AXES];
    int row_axis, column_axis;
    int64_t rows, columns;
    ky_cursor product;
    char *slots, *staging;
    int64_t slot_bytes, part_bytes, part;
} window;

static int needs_staging(const ky_call *call, const ky_operand *operand, int column_axis) {
    return operand->role <= KY_WRITE && column_axis != KY_NO_AXIS && ky_strides(call, operand)[column_axis] != 1;
}

static int has_kept_rows(const ky_nest *nest) {
    return nest->row_axis != KY_NO_AXIS && !(nest->reduced >> nest->row_axis & 1);
}

static ky_cursor locate(const ky_call *call, const ky_pass *pass, const ky_operand *operand, const window *view) {
    const int size = operand->size;
    if (operand->role == KY_PRODUCT) return view->product;
    if (operand->role >= KY_SLOT) {
        const int64_t part = operand->role == KY_PARTIAL ? view->part : 0;
        char *at = view->slots + part * view->part_bytes + operand->index * view->slot_bytes;
        return (ky_cursor){at, pass->kept ? view->part_bytes : has_kept_rows(call->nest) ? size : 0, size};
    }
    const int64_t *strides = ky_strides(call, operand);
    int64_t offset = strides[-1];
    for (int axis = 0; axis < call->nest->rank; axis++) offset += view->at[axis] * strides[axis];
    return (ky_cursor){ky_buffer(call, operand->buffer) + offset * size,
                       view->row_axis == KY_NO_AXIS ? 0 : strides[view->row_axis] * size,
                       view->column_axis == KY_NO_AXIS ? 0 : strides[view->column_axis] * size};
}

/* Whether each row of every operand starts where the last one ends, as staging can leave them. */
static int is_one_run(const ky_pass *pass, const ky_tile *tile) {
    for (int k = 0; k < pass->count; k++)
        if (tile->operands[k].row != tile->operands[k].column * tile->columns) return 0;
    return 1;
}

/* Small tiles come in layers, which are located once. `steps` has each operand's bytes from one to the next. */
static void run_layers(const ky_call *call, const ky_pass *pass, const window *view, int64_t layers,
                       const int64_t *steps) {
    ky_tile tile;
    tile.rows = view->rows, tile.columns = view->columns, tile.scalars = call->scalars;
    const int64_t rows = pass->kept ? 1 : view->rows;
    char *staging = view->staging;
    ky_cursor homes[KY_MAX_OPERANDS];
    int staged[KY_MAX_OPERANDS], count = 0;
    for (int k = 0; k < pass->count; k++) {
        const ky_operand *operand = &pass->operands[k];
        tile.operands[k] = locate(call, pass, operand, view);
        if (call->staging && needs_staging(call, operand, view->column_axis)) {
            homes[count] = tile.operands[k], staged[count++] = k;
            tile.operands[k] = (ky_cursor){staging, view->columns * operand->size, operand->size};
            staging += ky_round_up(rows * tile.operands[k].row, 64);
        }
    }
    if (count && !call->nest->reduced && is_one_run(pass, &tile)) tile.columns *= tile.rows, tile.rows = 1;
    for (;;) {
        for (int s = 0; s < count; s++)
            if (pass->operands[staged[s]].role == KY_READ)
                copy(tile.operands[staged[s]], homes[s], rows, view->columns, pass->operands[staged[s]].size);
        pass == call->streaming ? stream_tile(call, pass, &tile) : pass->body(&tile);
        for (int s = 0; s < count; s++)
            if (pass->operands[staged[s]].role == KY_WRITE)
                copy(homes[s], tile.operands[staged[s]], rows, view->columns, pass->operands[staged[s]].size);
        if (!--layers) return;
        for (int k = 0, s = 0; k < pass->count; k++)
            (s < count && staged[s] == k ? &homes[s++] : &tile.operands[k])->at += steps[k];
    }
}

static void layer_steps(const ky_call *call, const ky_pass *pass, int axis, int64_t *steps) {
    for (int k = 0; axis != KY_NO_AXIS && k < pass->count; k++) {
        const ky_operand *operand = &pass->operands[k];
        steps[k] = operand->role < KY_SLOT ? ky_strides(call, operand)[axis] * operand->size : 0;
    }
}

static void run_tile(const ky_call *call, const ky_pass *pass, const window *view) {
    run_layers(call, pass, view, 1, 0);
}

/* The tiles that cover some axes of a nest, in order. */
typedef struct {
    int rank;
    int axes[KY_MAX_AXES];
    int64_t steps[KY_MAX_AXES]; /* by the nest's axis */
    int64_t count;
} grid;

static void cover(grid *tiles, const ky_call *call, int axis, int64_t step) {
    tiles->axes[tiles->rank++] = axis;
    tiles->steps[axis] = step;
    tiles->count *= ky_ceil_div(call->sizes[axis], step);
}

static void seek(const grid *tiles, const ky_call *call, int64_t number, int64_t *at) {
    for (int place = tiles->rank - 1; place >= 0; place--) {
        const int axis = tiles->axes[place];
        const int64_t along = number ? ky_ceil_div(call->sizes[axis], tiles->steps[axis]) : 1;
        at[axis] = number % along * tiles->steps[axis];
        number /= along;
    }
}

static void advance(const grid *tiles, const ky_call *call, int64_t *at) {
    for (int place = tiles->rank - 1; place >= 0; place--) {
        const int axis = tiles->axes[place];
        if ((at[axis] += tiles->steps[axis]) < call->sizes[axis]) return;
        at[axis] = 0;
    }
}

static int64_t extent(const grid *tiles, const ky_call *call, const int64_t *at, int axis) {
    return axis == KY_NO_AXIS ? 1 : ky_min(tiles->steps[axis], call->sizes[axis] - at[axis]);
}

static int64_t length(const ky_call *call, int axis) { return axis == KY_NO_AXIS ? 1 : call->sizes[axis]; }

/* A step of at most `most` that cuts a length evenly, in whole vectors. */
static int64_t even_step(int64_t total, int64_t most) {
    if (total <= most) return ky_max(total, 1);
    return ky_min(most, ky_round_up(ky_ceil_div(total, ky_ceil_div(total, most)), 16));
}

static double cycles_of(const ky_call *call) {
    double cycles = call->nest->cost / 16. + (call->staging ? 0.5 : 0);
    for (int axis = 0; axis < call->nest->rank; axis++) cycles *= call->sizes[axis];
    return cycles;
}

/* With only a few tiles, some threads would have more than others, or none. So an axis is cut finer, in whole units. */
static void share_evenly(grid *tiles, const ky_call *call, int axis, int64_t unit) {
    if (call->threads < 2 || !tiles->count || tiles->count >= 8 * call->threads) return;
    const int threads = ky_threads_for(KY_MAX_THREADS, cycles_of(call), call->threads);
    if (threads < 2) return;
    const int64_t size = call->sizes[axis], along = ky_ceil_div(size, tiles->steps[axis]), others = tiles->count / along;
    if (along == 1 && others % threads == 0) return;
    const int64_t step = ky_round_up(ky_ceil_div(size, ky_round_up(along, threads)), unit);
    tiles->steps[axis] = ky_min(step, tiles->steps[axis]);
    tiles->count = others * ky_ceil_div(size, tiles->steps[axis]);
}
