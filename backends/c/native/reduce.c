/* Nests that reduce, scan or scatter.
 *
 * The kept points are taken in blocks, and all passes run on one block while it is in the cache. With too few blocks
 * to go round, each block's reduced range is cut into parts as well, and every pass ends at a barrier. Blocks and parts
 * depend on the sizes alone, so a sum is the same whatever the number of threads. */
#include "runtime.h"

enum {
    LANE_TERMS = 256, /* the most that a float32 lane adds before its sum moves to a float64 slot */
    WIDEST_BLOCK = 1024,
    SEQUENTIAL_BLOCK = 64, /* narrow, since blocks are then all that threads can share */
    TALLEST_BLOCK = 256,
    TURNED_POINTS = 2048, /* in a tile that has all of a short axis, and is staged within the first cache */
    ENOUGH_BLOCKS = 16,
    MOST_PIECES = 128,
    PIECE_POINTS = 16384,
};

typedef struct {
    const ky_call *call;
    grid blocks, tiles;        /* over the kept axes, and over the reduced ones */
    int kept_axis, along_rows; /* the last kept axis, and whether a tile's columns are reduced */
    int layer_axis;            /* the last reduced one that is not in a tile */
    int64_t parts, slot_bytes, part_bytes;
    char *staging, *slots;
    const ky_pass *pass; /* the one that is running, when there are parts */
} reduce_job;

static void clear_slots(const reduce_job *job, char *slots, int64_t count) {
    const ky_nest *nest = job->call->nest;
    for (const ky_slot *slot = nest->slots; slot < nest->slots + nest->slot_count; slot++, slots += job->slot_bytes) {
        uint64_t pattern = slot->start;
        for (int bits = 8 * slot->size; bits < 64; bits *= 2)
            pattern = (pattern & ((1ull << bits) - 1)) * (1 + (1ull << bits));
        for (int64_t at = 0; at < count * slot->size; at += 8 * KY_LANES)
            ky_store_64(slots + at, ky_splat_int64(pattern), KY_LANES);
    }
}

/* Runs a pass on the block at `view`: a kept pass whole, and any other on one part. */
static void run_pass(const reduce_job *job, const ky_pass *pass, window *view, char *slots, int64_t part) {
    const ky_call *call = job->call;
    const int64_t kept = extent(&job->blocks, call, view->at, job->kept_axis);
    view->slots = slots, view->slot_bytes = job->slot_bytes, view->part_bytes = job->part_bytes, view->part = part;
    if (pass->kept) {
        seek(&job->tiles, call, 0, view->at);
        view->row_axis = KY_NO_AXIS, view->column_axis = job->kept_axis, view->rows = job->parts, view->columns = kept;
        run_tile(call, pass, view);
        return;
    }
    view->row_axis = call->nest->row_axis, view->column_axis = call->nest->rank - 1;
    const int64_t begin = job->tiles.count * part / job->parts, end = job->tiles.count * (part + 1) / job->parts;
    int64_t steps[KY_MAX_OPERANDS];
    layer_steps(call, pass, job->layer_axis, steps);
    seek(&job->tiles, call, begin, view->at);
    for (int64_t tile = begin; tile < end; tile++, advance(&job->tiles, call, view->at)) {
        view->rows = has_kept_rows(call->nest) ? kept : extent(&job->tiles, call, view->at, view->row_axis);
        view->columns = job->along_rows ? extent(&job->tiles, call, view->at, view->column_axis) : kept;
        run_layers(call, pass, view, extent(&job->tiles, call, view->at, job->layer_axis), steps);
    }
}

static void reduce_blocks(const void *context, int64_t begin, int64_t end, int thread) {
    const reduce_job *job = context;
    const ky_call *call = job->call;
    char *slots = job->slots + thread * job->part_bytes;
    window view;
    view.staging = job->staging + thread * call->staging;
    seek(&job->blocks, call, begin, view.at);
    for (; begin < end; begin++, advance(&job->blocks, call, view.at)) {
        clear_slots(job, slots, extent(&job->blocks, call, view.at, job->kept_axis));
        for (int pass = 0; pass < call->nest->pass_count; pass++)
            run_pass(job, &call->nest->passes[pass], &view, slots, 0);
    }
}

/* A piece is one part of one block. Neighbouring pieces are the same part of each block, so they read adjacent memory.
 */
static void reduce_pieces(const void *context, int64_t begin, int64_t end, int thread) {
    const reduce_job *job = context;
    const ky_call *call = job->call;
    window view;
    view.staging = job->staging + thread * call->staging;
    for (; begin < end; begin++) {
        const int64_t block = begin % job->blocks.count, part = begin / job->blocks.count;
        char *slots = job->slots + block * job->parts * job->part_bytes;
        seek(&job->blocks, call, block, view.at);
        if (job->pass == call->nest->passes)
            clear_slots(job, slots + part * job->part_bytes, extent(&job->blocks, call, view.at, job->kept_axis));
        run_pass(job, job->pass, &view, slots, part);
    }
}

static int last_kept_axis(const ky_nest *nest) {
    if (!(nest->reduced >> (nest->rank - 1) & 1)) return nest->rank - 1;
    return has_kept_rows(nest) ? nest->row_axis : KY_NO_AXIS;
}

static int reduce(const ky_call *call) {
    const ky_nest *nest = call->nest;
    const int column_axis = nest->rank - 1;
    reduce_job job;
    job.call = call, job.kept_axis = last_kept_axis(nest), job.along_rows = job.kept_axis != column_axis;
    int64_t widest = job.along_rows ? LANE_TERMS * KY_LANES : nest->sequential ? SEQUENTIAL_BLOCK : WIDEST_BLOCK;
    if (nest->turned) widest = TURNED_POINTS / ky_min(ky_max(length(call, nest->row_axis), 1), 16) / 16 * 16;
    widest = ky_min(widest, LANE_TERMS * KY_LANES);
    const int64_t width = even_step(call->sizes[column_axis], widest);
    const int64_t height = even_step(length(call, nest->row_axis), ky_min(KY_TILE / width, TALLEST_BLOCK));
    job.layer_axis = KY_NO_AXIS;
    for (int axis = 0; axis < column_axis; axis++)
        if (nest->reduced >> axis & 1 && axis != nest->row_axis) job.layer_axis = axis;
    /* Layers of part of the rows would be out of order. */
    if (nest->sequential && height < length(call, nest->row_axis)) job.layer_axis = KY_NO_AXIS;
    job.blocks.rank = job.tiles.rank = 0, job.blocks.count = job.tiles.count = 1;
    int64_t points = 1;
    for (int axis = 0; axis < nest->rank; points *= call->sizes[axis++])
        cover(nest->reduced >> axis & 1 ? &job.tiles : &job.blocks, call, axis,
              axis == column_axis      ? width
              : axis == nest->row_axis ? height
              : axis == job.layer_axis ? KY_TILE / (width * height)
                                       : 1);
    if (!job.blocks.count) return 1;

    const int few = job.blocks.count < ENOUGH_BLOCKS && !nest->sequential;
    const int64_t pieces = few ? ky_min(points / PIECE_POINTS, MOST_PIECES) : 0;
    /* Combining costs a pass over each part's slots, so a part is at least a few tiles. */
    job.parts = ky_max(1, ky_min(pieces / job.blocks.count, job.tiles.count / (job.along_rows ? 1 : 8)));
    /* Whole rows are reduced alike in any block, so these may be cut to suit the threads. */
    if (job.parts == 1 && has_kept_rows(nest) && !nest->turned) share_evenly(&job.blocks, call, nest->row_axis, 1);
    job.slot_bytes = 8 * ky_round_up(job.along_rows ? height : width, 16);
    job.part_bytes = nest->slot_count * job.slot_bytes;
    const int64_t areas = job.parts > 1 ? job.blocks.count * job.parts : call->threads;
    if (!(job.staging = workspace(call->threads * call->staging + areas * job.part_bytes))) return 0;
    job.slots = job.staging + call->threads * call->staging;

    const double cycles = cycles_of(call);
    if (job.parts == 1)
        parallel(reduce_blocks, &job, job.blocks.count, cycles, call->threads);
    else
        for (job.pass = nest->passes; job.pass < nest->passes + nest->pass_count; job.pass++)
            job.pass->kept ? reduce_pieces(&job, 0, job.blocks.count, 0)
                           : parallel(reduce_pieces, &job, areas, cycles, call->threads);
    return 1;
}
