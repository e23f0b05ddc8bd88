/* Matrix products of floats.
 *
 * A thread takes one block of the result at a time. For each slice of the depth it runs strips of the left operand
 * across a panel of the right one, and meanwhile prefetches the next panel. Constant weights come in panels already;
 * see panels.py. Finished rows go through the nest's pass while they are still cached.
 *
 * The order of a sum depends on the sizes and layouts alone, not on the blocks or the threads. */
#include "matrix_packing.c"
#include "matrix_strips.c"
#if defined CODES
#include "matrix_codes.c"
#else
#include "matrix_thin.c"
#endif
#if SIZE == 4 && !defined CODES
#define BATCHES
#include "matrix_batches.c"
#endif
#if defined PAIRS
#include "matrix_pairs.c"
#else
enum { has_pairs };
#endif

enum {
    FINISHED_TOGETHER = 48, /* rows */
    FEW_COLUMNS = 8,
    IN_PLACE_ROWS = WIDE == PANEL ? 4 * STRIP : 2 * STRIP,
    SHALLOW = 16,                       /* a depth below which multiplying is the least of the work */
    FEW_MULTIPLES = SIZE == 4 ? 8 : 12, /* the most rows that are done by multiples */
    LEAST_SPILLED = 65536,              /* elements of a result */
    CACHE_BYTES = 1 << 20,              /* roughly, in a core's second level */
    SMALL_BYTES = 32768,                /* of a right operand that is likely to be cached */
};

static block block_number(const matrix_job *job, int64_t number) {
    const geometry *shape = &job->shape;
    const ky_product *product = job->call->nest->product;
    block it = {{ky_buffer(job->call, product->left), shape->left_row * SIZE, shape->left_depth * SIZE},
                {ky_buffer(job->call, product->right), shape->right_column * SIZE, shape->right_depth * SIZE}};
    int64_t left = shape->left_offset, right = shape->right_offset;
    if (job->backwards) {
        const int64_t count = job->across, thread = ((number + 1) * job->threads - 1) / count;
        number = count * thread / job->threads + count * (thread + 1) / job->threads - 1 - number;
    }
    if (number) {
        const int64_t line = number / job->across;
        it.batch = line / job->down, it.row = line % job->down * job->height;
        it.column = number % job->across * job->width;
    }
    if (it.batch) {
        const int64_t outer = it.batch / shape->inner, inner = it.batch % shape->inner;
        left += outer * shape->left_outer + inner * shape->left_batch;
        right += outer * shape->right_outer + inner * shape->right_batch;
    }
    it.left.at += left * SIZE + it.row * it.left.line, it.right.at += right * SIZE + it.column * it.right.line;
    it.rows = ky_min(job->height, shape->rows - it.row), it.columns = ky_min(job->width, shape->columns - it.column);
    return it;
}

/* The memory behind a block's panel, to be asked for within so many steps. */
static lookahead memory_of(const matrix_job *job, const block *place, int64_t column, int64_t start, int64_t steps) {
    const int64_t depth = ky_min(job->slice, job->shape.depth - start),
                  gap = ky_max(1, (uint32_t)steps / (uint32_t)depth);
#if defined CODES
    const int64_t bits = job->call->nest->product->bits, bytes = LINE * bits / 8, pitch = job->codes.pitch;
    const int64_t first = (place->column + column) * job->shape.right_column + start * job->shape.right_depth;
    const operand from = {job->codes.at + first * bits / 8, pitch, pitch};
#else
    const int64_t bytes = LINE * SIZE;
    const operand from = moved(place->right, column, start);
#endif
    if (job->shape.panel) return (lookahead){from.at, LINE * from.line, bytes, depth, 0, gap, gap, depth};
    /* Where a row of the panel starts within a cache line, the panel before has fetched that line. */
    if (job->shape.right_column == 1)
        return (lookahead){from.at + bytes - 1, bytes, from.step, depth, 0, gap, gap, depth};
    const int64_t run = ky_ceil_div(depth, LINE);
    return (lookahead){from.at, LINE * from.line, bytes, run, from.line - run * bytes, gap, gap, run};
}

/* A panel where it lies, if the strips can read it there and gain by it, and otherwise a packed copy. */
static const float *panel_at(const matrix_job *job, scratch *own, const block *place, int64_t column, int64_t columns,
                             int64_t start, sweep *work) {
    const geometry *shape = &job->shape;
    const operand from = moved(place->right, column, start);
#if defined CODES
    return decode_panel(job, own->right, place->column + column, columns, start, work->depth), own->right;
#endif
    if (SIZE == 4 && shape->panel == PACKED) return work->apart = LINE * shape->depth, (const float *)from.at;
    if (shape->panel) {
        const char *matrix = moved(place->right, -place->column, 0).at;
        return repack_panel(own->right, shape, matrix, place->column + column, columns, start, work->depth), own->right;
    }
    /* Rows that are far apart, or not aligned, cost each strip more than packed ones do. */
    const int compact = from.step <= PANEL * SIZE && ((uint64_t)from.at | from.step) % sizeof(ky_float32) == 0;
    if (SIZE == 4 && from.line == SIZE && columns % KY_LANES == 0 && (compact || place->rows <= IN_PLACE_ROWS))
        return work->step = shape->right_depth, work->apart = LINE, (const float *)from.at;
    return pack_panel(own->right, from, columns, work->depth), own->right;
}

/* Asks for the memory that the nest's pass will read and write for a strip, which would otherwise have to wait for it.
 */
static void prefetch_for_pass(const matrix_job *job, int64_t row, int rows, int64_t column) {
    const ky_call *call = job->call;
    const ky_pass *pass = call->nest->passes;
    for (const ky_operand *it = pass->operands; it < pass->operands + pass->count; it++) {
        const int64_t *strides = ky_strides(call, it);
        if (it->role > KY_WRITE || it->buffer < 0 || !strides[0] || strides[1] != 1) continue;
        const char *at = ky_buffer(call, it->buffer) + (strides[-1] + row * strides[0] + column) * it->size;
        for (int k = 0; k < rows; k++, at += strides[0] * it->size)
            for (int64_t byte = 63; byte < PANEL * it->size + 63; byte += 64) __builtin_prefetch(at + byte, 0, 2);
    }
}

/* The sums of few rows lie side by side, and are finished together. Otherwise each panel has its own. */
static void multiply_panel(const matrix_job *job, scratch *own, const block *place, const strip_table *table,
                           const float *left, const float *right, sweep *work, int64_t column, int last) {
    const int64_t columns = ky_min(PANEL, place->columns - column), few = job->shape.rows <= FEW_ROWS;
    float *sums = own->sums + (few ? column : job->shape.depth > job->slice ? column * job->height : 0);
    work->pitch = few ? job->width : PANEL;
    /* The rows are shared out evenly, so that no strip is too short to keep the multipliers busy. */
    const int count = ky_ceil_div(place->rows, STRIP), height = (int)place->rows / count,
              taller = place->rows - height * count;
    for (int64_t strip = 0, row = 0, finished = 0; strip < count; strip++) {
        const int rows = height + (strip < taller);
        if (last && job->spills)
            prefetch_for_pass(job, place->batch * job->shape.rows + place->row + row, rows, place->column + column);
        multiply_strip(table, sums + (row - finished) * work->pitch, left + row * work->left_pitch, right, rows,
                       columns, work);
        row += rows;
        if (last && !few && (row - finished >= FINISHED_TOGETHER || row == place->rows)) {
            finish(job, own, place, sums, PANEL, finished, row - finished, column, columns);
            sums += work->add ? (row - finished) * PANEL : 0, finished = row;
        }
    }
}

KY_INLINE int left_is_in_place(const matrix_job *job) { return SIZE == 4 && job->shape.left_depth == 1; }

KY_INLINE int is_small(const geometry *shape) {
    return shape->batch * shape->depth * shape->columns * SIZE <= SMALL_BYTES;
}

static void multiply_block(const matrix_job *job, scratch *own, const block *place, const block *following) {
    const geometry *shape = &job->shape;
    /* One row reads packed weights in long runs, which the processor prefetches better by itself. */
    const int looks_ahead = !is_small(shape) && !(shape->panel == PACKED && place->rows == 1);
    int64_t start = 0;
    do {
        const int64_t depth = ky_min(job->slice, shape->depth - start), last = start + depth == shape->depth;
        const int64_t words = job->paired ? (depth + 1) / 2 : depth;
        const int64_t steps =
            ky_ceil_div(place->rows, STRIP) * words * PANEL / (place->rows == 1 ? ROW_VECTORS * KY_LANES : WIDE);
        const operand from = moved(place->left, 0, start);
        const float *left = left_is_in_place(job) ? (const float *)from.at : own->left;
#if defined PAIRS
        const int exponent = job->paired ? pack_paired_lines(own->left, from, place->rows, depth) : 0;
#endif
        if (!job->paired && !left_is_in_place(job)) pack_lines(own->left, PITCH, from, place->rows, depth);
        for (int64_t column = 0; column < place->columns; column += PANEL) {
            const int64_t columns = ky_min(PANEL, place->columns - column);
            sweep work = {left_is_in_place(job) ? shape->left_row : PITCH, LINE, LINE * SLICE, words, .add = start > 0};
            const strip_table *table = &float_strips;
            const float *right = job->paired ? own->right : panel_at(job, own, place, column, columns, start, &work);
#if defined PAIRS
            if (job->paired) {
                const int its = pack_paired_panel(own->right, moved(place->right, column, start), columns, depth);
                table = exponent + its >= LEAST_EXPONENTS ? &pair_strips : &careful_strips;
            }
#endif
            if (looks_ahead && column + PANEL < place->columns)
                work.ahead = memory_of(job, place, column + PANEL, start, steps);
            else if (looks_ahead && !last)
                work.ahead = memory_of(job, place, 0, start + depth, steps);
            else if (looks_ahead && following)
                work.ahead = memory_of(job, following, 0, 0, steps);
            multiply_panel(job, own, place, table, left, right, &work, column, last);
        }
        start += depth;
    } while (start < shape->depth);
    if (shape->rows <= FEW_ROWS) finish(job, own, place, own->sums, job->width, 0, place->rows, 0, place->columns);
}

static void multiply_blocks(const void *context, int64_t begin, int64_t end, int thread) {
    const matrix_job *job = context;
    scratch *own = (scratch *)(job->workspace + thread * job->thread_bytes);
    const int64_t count = job->shape.batch * job->down * job->across;
    for (block place = block_number(job, begin), next; begin < end; place = next) {
        if (++begin < count) next = block_number(job, begin);
        job->method == BY_STRIPS ? multiply_block(job, own, &place, begin < count ? &next : 0)
                                 : multiply_thin(job, own, &place);
    }
}

/* A batch that shares its right operand is one taller matrix, if its rows are evenly spaced. */
static void merge_batch(geometry *shape) {
    if (shape->batch == 1 || shape->inner != 1 || shape->right_outer || shape->left_depth != 1) return;
    if (shape->rows == 1) shape->left_row = shape->left_outer;
    if (shape->left_outer == shape->rows * shape->left_row) shape->rows *= shape->batch, shape->batch = 1;
}

static method thin_method(const matrix_job *job, int64_t few, int64_t many, int64_t step) {
    const int64_t depth = job->shape.depth;
    if (!depth) return BY_STRIPS;
    /* Adding up a dot product's lanes pays only if it is long enough. */
    if (step == 1)
        return few <= (has_pairs ? FEW_COLUMNS : FEW_ROWS) && (few * 8 <= depth || few <= 2) ? BY_DOTS : BY_STRIPS;
    /* Strips are quicker on a small right operand, if they need pack neither. */
    const int packs = job->flipped || (few <= 2 && (SIZE != 4 || many % KY_LANES));
    return few <= FEW_MULTIPLES && (packs || (many > PANEL && depth * many * SIZE > SMALL_BYTES)) ? BY_MULTIPLES
                                                                                                  : BY_STRIPS;
}

static void choose_method(matrix_job *job) {
    const geometry *it = &job->shape;
#if defined CODES
    job->codes =
        locate_codes(job, (const ky_packing *)(job->call->scalars + job->call->nest->scalars + sizeof *it / 8));
    job->method = it->rows == 1 && it->left_depth == 1 ? BY_MULTIPLES : BY_STRIPS;
    return;
#endif
    if (it->panel) return;
    job->flipped = it->columns < it->rows && it->columns <= FEW_COLUMNS;
    job->method = job->flipped ? thin_method(job, it->columns, it->rows, it->left_depth)
                               : thin_method(job, it->rows, it->columns, it->right_depth);
    job->paired = has_pairs && job->method == BY_STRIPS && it->depth >= SHALLOW;
}

/* The size of each of the fewest equal parts, of at most `most`, that cover a length in whole units. */
static int64_t part_size(int64_t length, int64_t most, int64_t unit) {
    return ky_round_up(length <= most ? length : ky_ceil_div(length, ky_ceil_div(length, most)), unit);
}

/* Whether these are the weights of a recurrent cell, perhaps, and a thread's share of them nearly fits its cache. */
static int nearly_fits(const matrix_job *job, int threads) {
    const geometry *shape = &job->shape;
    const int64_t bytes = shape->depth * shape->columns * SIZE;
    return shape->batch == 1 && shape->rows <= STRIP && !job->flipped && job->method != BY_MULTIPLES &&
           bytes > threads * CACHE_BYTES / 2 && bytes < threads * CACHE_BYTES * 4;
}

/* Each step of a recurrent cell starts with the weights that the last one ended with, which are still cached. */
static int turns_back(const char *weights) {
    static const char *_Atomic gone_through;
    const int again = gone_through == weights;
    gone_through = again ? 0 : weights;
    return again;
}

/* Few blocks are cut further until the threads get equal shares. */
static void choose_blocks(matrix_job *job, int threads) {
    const geometry *shape = &job->shape;
    const int thin = job->method != BY_STRIPS, flipped = thin && job->flipped;
    const int64_t rows = flipped ? shape->columns : shape->rows, columns = flipped ? shape->rows : shape->columns;
    const int64_t unit = thin ? LINE : PANEL;
    /* A block is long in the direction that shares the cost of packing. */
    const int transposes_left = !thin && shape->left_depth != 1 && shape->right_column == 1;
    const int64_t tallest = shape->panel == PACKED || transposes_left ? MOST_ROWS / 2 : MOST_ROWS;
    int64_t widest = left_is_in_place(job) && (shape->panel != PACKED || rows <= FEW_ROWS) ? PANEL : 4 * PANEL;
    if (transposes_left) widest = 8 * PANEL;
    /* With one slice, no panel's sums are kept while the others are done. */
    if (!left_is_in_place(job) && shape->depth <= job->slice) widest = 16 * PANEL;
    if (rows <= FEW_ROWS && (thin || shape->depth <= job->slice)) widest = KY_TILE / (int)rows / PANEL * PANEL;
    if (rows <= FEW_ROWS && threads > 1 && job->method != BY_MULTIPLES)
        widest = ky_min(widest, ky_round_up(ky_ceil_div(shape->batch * columns, (thin ? 2 : 8) * threads), unit));
    if (nearly_fits(job, threads))
        widest = ky_min(widest, ky_round_up(CACHE_BYTES / 8 / SIZE / shape->depth + 1, unit));
    int64_t down = ky_ceil_div(rows, tallest), across = columns <= widest ? 1 : ky_ceil_div(columns, widest);
    for (int64_t count; threads > 1 && (count = shape->batch * down * across) < 8 * threads && count % threads;) {
        const int64_t height = rows / down, width = columns / across;
        if (width >= 2 * unit && (width >= height || height <= FEW_ROWS))
            across++;
        else if (height > FEW_ROWS)
            down++;
        else
            break;
    }
    const int64_t height = down == 1 ? rows : ky_ceil_div(rows, down);
    const int64_t width = ky_round_up(across == 1 ? columns : ky_ceil_div(columns, across), unit);
    job->height = flipped ? width : height, job->width = flipped ? height : width;
    job->down = shape->rows <= job->height ? 1 : ky_ceil_div(shape->rows, job->height);
    job->across = shape->columns <= job->width ? 1 : ky_ceil_div(shape->columns, job->width);
}

int ROUTINE(const ky_call *call, const ky_services *services) {
    matrix_job job = {call, services, *(const geometry *)(call->scalars + call->nest->scalars)};
    geometry *shape = &job.shape;
    if (!shape->batch || !shape->rows || !shape->columns) return 1;
    /* These lead to the start of any panel that is a LINE wide, and down it. */
    if (shape->panel) shape->right_column = shape->depth, shape->right_depth = LINE;
    merge_batch(shape);
#if defined BATCHES
    const int64_t steps = choose_for_batch(&job);
    if (steps) return multiply_small(&job, steps);
#endif
    choose_method(&job);
    job.spills = call->nest->rank == 2 && shape->depth >= SHALLOW &&
                 shape->batch * shape->rows * shape->columns >= LEAST_SPILLED;
    job.slice = part_size(shape->depth, job.method == BY_DOTS ? DOT_SLICE : job.paired ? 2 * SLICE : SLICE, 2 * LINE);
    const int64_t few = ky_min(shape->rows, shape->columns), many = ky_max(shape->rows, shape->columns);
    const double lines = (double)shape->batch * many;
    const int64_t passes = few + ky_reading_rows(lines * shape->depth * SIZE);
    const double cycles = lines * passes * (shape->depth + call->nest->cost) / KY_LANES;
    choose_blocks(&job, ky_threads_for(call->threads, cycles, call->threads));
    const int64_t blocks = shape->batch * job.down * job.across;
    const int threads = ky_threads_for(blocks, cycles, call->threads);
    job.threads = threads,
    job.backwards = nearly_fits(&job, threads) && turns_back(ky_buffer(call, call->nest->product->right));
    job.thread_bytes = sizeof(scratch) + call->staging;
    if (!(job.workspace = services->workspace(threads * job.thread_bytes))) return 0;
    services->parallel(multiply_blocks, &job, blocks, cycles, threads);
    return 1;
}
