/* A right operand of quantised weights, which the kernel's own decoder turns into floats; see codes.h. There is one
 * matrix, and its strides count codes. */
#include "matrices.h"

enum { DECODED_ROWS = 16 };

static ky_codes locate_codes(const matrix_job *job, const ky_packing *packing) {
    const ky_call *call = job->call;
    const ky_product *product = call->nest->product;
    const geometry *shape = &job->shape;
    return (ky_codes){ky_buffer(call, product->right) + shape->right_offset * product->bits / 8,
                      ky_buffer(call, product->zeros), (const float *)ky_buffer(call, product->scales),
                      ky_max(shape->right_depth, shape->right_column) * product->bits / 8, *packing};
}

static void decode_panel(const matrix_job *job, float *to, int64_t column, int64_t columns, int64_t start,
                         int64_t depth) {
    for (int64_t at = 0; depth && at < columns; at += KY_LANES)
        job->call->nest->product->decode(&job->codes, &(ky_span){start, depth, column + at, ky_lanes(columns - at)},
                                         in_panel(to, at), LINE, 0);
}

/* One row uses each weight once, so the decoder multiplies too. Where the codes lie in rows, a few rows at a time are
 * taken across all the columns, so that whole cache lines are used. */
static void multiply_thin(const matrix_job *job, scratch *own, const block *place) {
    const int64_t depth = job->shape.depth, band = job->shape.right_column == 1 ? DECODED_ROWS : depth;
    __builtin_memset(own->sums, 0, ky_round_up(place->columns, KY_LANES) * sizeof *own->sums);
    for (int64_t first = 0; first < depth; first += band)
        for (int64_t at = 0, end = ky_min(first + band, depth); at < place->columns; at += KY_LANES)
            for (int64_t k = first; k < end; k += KY_MOST_DECODED) {
                const ky_span span = {k, ky_min(KY_MOST_DECODED, end - k), place->column + at,
                                      ky_lanes(place->columns - at)};
                job->call->nest->product->decode(&job->codes, &span, own->sums + at, 0,
                                                 (const float *)place->left.at + k);
            }
    finish(job, own, place, own->sums, job->width, 0, 1, 0, place->columns);
}
