/* Batches of float32 matrices so small that setting up for each would cost more than its arithmetic. Both operands are
 * read where they lie, and the sums of many matrices are finished together. */
#include "matrices.h"

enum {
    LEAST_BATCH = 4,
    MOST_STEPS = 512,    /* the vector instructions of one matrix, roughly */
    BATCHED_SUMS = 2048, /* that are finished together */
    BATCHED_ROWS = 4,
};

/* Stores whole vectors of whole groups of rows. What spills over is overwritten, since the last columns come first. */
KY_INLINE void small_by_multiples(float *sums, const float *left, const float *right, const geometry *shape,
                                  const int rows) {
    for (int64_t column = (shape->columns - 1) & -KY_LANES; column >= 0; column -= KY_LANES)
        for (int64_t first = 0; first < shape->rows; first += rows) {
            const int n = ky_lanes(shape->columns - column);
            ky_float32 totals[BATCHED_ROWS];
            const float *starts[BATCHED_ROWS], *line = right + column;
#pragma GCC unroll 4
            for (int row = 0; row < rows; row++)
                totals[row] = ky_f(0), starts[row] = left + ky_min(first + row, shape->rows - 1) * shape->left_row;
            for (int64_t k = shape->depth, at = 0; k--; at += shape->left_depth, line += shape->right_depth) {
                const ky_float32 v = (ky_float32)ky_load_32(line, n);
#pragma GCC unroll 4
                for (int row = 0; row < rows; row++) totals[row] = ky_add_multiple(totals[row], v, starts[row][at]);
            }
#pragma GCC unroll 4
            for (int row = 0; row < rows; row++)
                KY_WHOLE(32, sums + (first + row) * shape->columns + column) = (ky_int32)totals[row];
        }
}

KY_INLINE void small_by_dots(float *sums, const float *left, const float *right, const geometry *shape) {
    for (int64_t row = shape->rows; row--; left += shape->left_row)
        for (int64_t column = 0; column < shape->columns; column++) {
            const float *line = right + column * shape->right_column;
            ky_float32 total = ky_f(0);
            for (int64_t k = 0; k < shape->depth; k += KY_LANES) {
                const int n = ky_lanes(shape->depth - k);
                total = ky_fma((ky_float32)ky_load_32(left + k, n), (ky_float32)ky_load_32(line + k, n), total);
            }
#pragma GCC unroll 4
            for (int distance = KY_LANES / 2; distance; distance /= 2) total += ky_swap_lanes(total, distance);
            *sums++ = total[0];
        }
}

/* A task is `height` matrices. */
static void multiply_batches(const void *context, int64_t begin, int64_t end, int thread) {
    const matrix_job *job = context;
    const geometry shape = job->shape;
    const ky_product *product = job->call->nest->product;
    const float *lefts = (const float *)ky_buffer(job->call, product->left) + shape.left_offset;
    const float *rights = (const float *)ky_buffer(job->call, product->right) + shape.right_offset;
    scratch *own = (scratch *)(job->workspace + thread * job->thread_bytes);
    for (; begin < end; begin++) {
        const block place = {.batch = begin * job->height};
        const int64_t count = ky_min(job->height, shape.batch - place.batch);
        int64_t outer = place.batch / shape.inner, inner = place.batch % shape.inner;
        float *sums = own->sums;
        for (int64_t rest = count; rest--; sums += shape.rows * shape.columns) {
            const float *left = lefts + outer * shape.left_outer + inner * shape.left_batch;
            const float *right = rights + outer * shape.right_outer + inner * shape.right_batch;
            job->method == BY_DOTS ? small_by_dots(sums, left, right, &shape)
            : shape.rows == 1      ? small_by_multiples(sums, left, right, &shape, 1)
                                   : small_by_multiples(sums, left, right, &shape, BATCHED_ROWS);
            if (++inner == shape.inner) inner = 0, outer++;
        }
        finish(job, own, &place, own->sums, shape.columns, 0, count * shape.rows, 0, shape.columns);
    }
}

/* If the product is such a batch, chooses its method and gives the steps of a matrix. Otherwise gives 0. */
static int64_t choose_for_batch(matrix_job *job) {
    const geometry *it = &job->shape;
    if (it->batch < LEAST_BATCH || it->panel || it->depth > SLICE || it->rows * it->columns > BATCHED_SUMS) return 0;
    const int64_t rows = it->rows == 1 ? 2 : ky_round_up(it->rows, BATCHED_ROWS), never = MOST_STEPS + 1;
    const int64_t multiples =
        it->right_column == 1 || it->columns == 1 ? rows * ky_ceil_div(it->columns, KY_LANES) * (it->depth + 1) : never;
    const int64_t dots = it->left_depth == 1 && it->right_depth == 1
                             ? it->rows * it->columns * (2 * ky_ceil_div(it->depth, KY_LANES) + 10)
                             : never;
    if (ky_min(dots, multiples) > MOST_STEPS) return 0;
    job->method = dots < multiples ? BY_DOTS : BY_MULTIPLES;
    return ky_min(dots, multiples);
}

static int multiply_small(matrix_job *job, int64_t steps) {
    const ky_call *call = job->call;
    const int64_t batch = job->shape.batch, area = job->shape.rows * job->shape.columns;
    const double cycles = (double)batch * (steps + ky_ceil_div(area, KY_LANES) * call->nest->cost);
    const int threads = ky_threads_for(batch, cycles, call->threads);
    job->height = ky_min(BATCHED_SUMS / area, ky_ceil_div(batch, threads));
    job->thread_bytes = sizeof(scratch) + call->staging;
    if (!(job->workspace = job->services->workspace(threads * job->thread_bytes))) return 0;
    job->services->parallel(multiply_batches, job, ky_ceil_div(batch, job->height), cycles, threads);
    return 1;
}
