/* Nests that reduce nothing: elementwise work, broadcasts, transposes, and what follows a product. */
#include "runtime.h"

enum { TRANSPOSED_ROWS = 128 };

typedef struct {
    const ky_call *call;
    grid tiles;
    char *staging;
    int layer_axis;
    int64_t layer_steps[KY_MAX_OPERANDS];
} map_job;

static void map_tiles(const void *context, int64_t begin, int64_t end, int thread) {
    const map_job *job = context;
    const ky_call *call = job->call;
    window view;
    view.row_axis = call->nest->row_axis, view.column_axis = call->nest->rank - 1;
    view.staging = job->staging + thread * call->staging;
    seek(&job->tiles, call, begin, view.at);
    for (; begin < end; begin++, advance(&job->tiles, call, view.at)) {
        view.rows = extent(&job->tiles, call, view.at, view.row_axis);
        view.columns = extent(&job->tiles, call, view.at, view.column_axis);
        const int64_t layers = extent(&job->tiles, call, view.at, job->layer_axis);
        run_layers(call, call->nest->passes, &view, layers, job->layer_steps);
    }
}

static int map(const ky_call *call) {
    const int row_axis = call->nest->row_axis, column_axis = call->nest->rank - 1;
    const int64_t rows = length(call, row_axis), columns = call->sizes[column_axis];
    /* A staged tile is tall, so that a transposed operand is read in long runs too. */
    const int64_t widest = call->staging ? KY_TILE / ky_min(ky_max(rows, 1), TRANSPOSED_ROWS) / 16 * 16 : KY_TILE;
    const int64_t width = even_step(columns, widest), tallest = KY_TILE / width;
    const int64_t height = even_step(rows, tallest > 16 ? tallest / 16 * 16 : tallest);
    map_job job;
    job.call = call, job.tiles.rank = 0, job.tiles.count = 1, job.staging = 0;
    job.layer_axis = column_axis - 1 - (column_axis > 0 && row_axis == column_axis - 1);
    layer_steps(call, call->nest->passes, job.layer_axis, job.layer_steps);
    for (int axis = 0; axis <= column_axis; axis++)
        cover(&job.tiles, call, axis,
              axis == column_axis      ? width
              : axis == row_axis       ? height
              : axis == job.layer_axis ? KY_TILE / (width * height)
                                       : 1);
    if (job.layer_axis != KY_NO_AXIS && job.tiles.steps[job.layer_axis] > 1)
        share_evenly(&job.tiles, call, job.layer_axis, 1);
    else if (height > 1)
        share_evenly(&job.tiles, call, row_axis, call->staging ? 16 : 1);
    else
        share_evenly(&job.tiles, call, column_axis, 16);
    if (call->staging && !(job.staging = workspace(call->threads * call->staging))) return 0;
    if (job.tiles.count) parallel(map_tiles, &job, job.tiles.count, cycles_of(call), call->threads);
    return 1;
}

static void finish(const ky_call *call, ky_cursor block, int64_t row, int64_t rows, int64_t column, int64_t columns,
                   char *staging) {
    window view;
    view.column_axis = call->nest->rank - 1, view.row_axis = view.column_axis - 1;
    view.at[view.column_axis] = column, view.columns = columns, view.product = block, view.staging = staging;
    const ky_pass *pass = call->nest->passes;
    const int layer_axis = view.row_axis - 1;
    int64_t steps[KY_MAX_OPERANDS];
    for (int64_t end = row + rows, done; row < end; row += done, view.product.at += done * block.row) {
        int64_t rest = row, layers = 1;
        for (int axis = view.row_axis; axis > 0; rest /= call->sizes[axis--]) view.at[axis] = rest % call->sizes[axis];
        view.rows = (end - row) * columns <= KY_TILE ? end - row : KY_TILE / columns;
        if (view.row_axis != KY_NO_AXIS) {
            view.at[0] = rest;
            view.rows = ky_min(view.rows, call->sizes[view.row_axis] - view.at[view.row_axis]);
        }
        /* A short axis, as when an operand is enlarged, comes many times in one block. */
        if (layer_axis >= 0 && view.rows == call->sizes[view.row_axis]) {
            layers = ky_min((end - row) / view.rows, call->sizes[layer_axis] - view.at[layer_axis]);
            for (int k = 0; k < pass->count; k++)
                steps[k] = pass->operands[k].role == KY_PRODUCT
                               ? view.rows * block.row
                               : ky_strides(call, &pass->operands[k])[layer_axis] * pass->operands[k].size;
        }
        run_layers(call, pass, &view, layers, steps);
        done = layers * view.rows;
    }
}
