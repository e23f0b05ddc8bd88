/* Matrix products, and convolutions as products whose left operand is read from the image.
 *
 * A thread takes one block of the result at a time. For each slice of the depth it packs the right operand, which then
 * stays in the second cache, and runs strips of the left one, in the first cache, across it. The finished block goes
 * through the nest's pass while it is still cached. */
#include "maths.h"
#include "runtime.h"

enum {
    STRIP = KY_LANES == 16 ? 12 : 6, /* the rows, and columns, of the result that the registers hold */
    PANEL = 2 * KY_LANES,
    SLICE = 256,
    PITCH = SLICE + 16, /* between a strip's rows; not a power of two, so that they do not share cache sets */
    MOST_ROWS = 384,
    MOST_COLUMNS = 256,
    MOST_STREAMED_COLUMNS = 4096,
    LEFT_FLOATS = 16 * PITCH,
    RIGHT_FLOATS = SLICE * MOST_COLUMNS,
    BLOCK_PITCH = MOST_COLUMNS + 16,
    BLOCK_FLOATS = MOST_ROWS * BLOCK_PITCH,
};

typedef struct {
    int64_t height, width;
} plane;

typedef struct {
    int64_t batch, rows, columns, depth;
    int64_t left_batch, left_row, left_depth, right_batch, right_depth, right_column, panel;
    /* A convolution's only: */
    plane image;
    int64_t channels;
    plane result, window, stride, dilation, padding;
} geometry;

typedef struct {
    const ky_call *call;
    const ky_services *services;
    const geometry *shape;
    int size;                                   /* of the operands' elements */
    int64_t height, width, slice, across, down; /* of a block, and how many there are */
    char *workspace;
    int64_t thread_bytes;
} product_job;

KY_INLINE ky_float32 load_floats(const char *from, int n, const ky_factor dtype) {
    return dtype == KY_FLOAT32   ? ky_load(float32, 32, from, n)
           : dtype == KY_FLOAT16 ? ky_load(float16, 16, from, n)
                                 : ky_load(bfloat16, 16, from, n);
}

static void fetch_run(float *to, const char *from, int64_t count, ky_factor dtype) {
    for (int64_t at = 0; at < count; at += KY_LANES, from += KY_LANES * (dtype ? 2 : 4))
        ky_store(float32, 32, to + at, load_floats(from, ky_lanes(count - at), dtype), ky_lanes(count - at));
}

/* Reads a matrix of at most SLICE by PANEL elements, or the reverse, as dense floats. Strides are in elements. */
static void fetch(const product_job *job, float *to, int64_t pitch, const char *from, int64_t row, int64_t column,
                  int64_t rows, int64_t columns) {
    uint16_t halves[SLICE * 32];
    const int size = job->size;
    if (column != 1) {
        const ky_cursor source = {(char *)from, row * size, column * size};
        if (size == 4) return job->services->copy((ky_cursor){(char *)to, pitch * 4, 4}, source, rows, columns, 4);
        job->services->copy((ky_cursor){(char *)halves, columns * 2, 2}, source, rows, columns, 2);
        from = (char *)halves, row = columns;
    }
    for (; rows; rows--, to += pitch, from += row * size) fetch_run(to, from, columns, job->call->nest->product->dtype);
}

/* The right operand as panels of PANEL columns. A dense one is read row by row, as the prefetcher likes. */
static void pack_right(const product_job *job, float *to, const char *from, int64_t start, int64_t depth,
                       int64_t column, int64_t columns) {
    const geometry *shape = job->shape;
    const int size = job->size;
    if (columns % PANEL) __builtin_memset(to + columns / PANEL * PANEL * depth, 0, PANEL * depth * sizeof *to);
    if (!shape->panel && shape->right_column == 1) {
        from += (start * shape->right_depth + column) * size;
        for (int64_t k = 0; k < depth; k++, to += PANEL, from += shape->right_depth * size) {
            for (int64_t at = 0; at < columns * size; at += 64)
                __builtin_prefetch(from + 4 * shape->right_depth * size + at);
            for (int64_t at = 0; at < columns; at += PANEL)
                fetch_run(to + at * depth, from + at * size, ky_min(PANEL, columns - at),
                          job->call->nest->product->dtype);
        }
        return;
    }
    for (int64_t at = 0, count; at < columns; at += count) {
        int64_t offset = (column + at) * shape->right_column, row = shape->right_depth, step = shape->right_column;
        count = ky_min(PANEL - at % PANEL, columns - at);
        if (shape->panel) {
            const int64_t within = (column + at) % shape->panel, first = column + at - within;
            row = ky_min(shape->panel, shape->columns - first), step = 1, offset = first * shape->depth + within;
            count = ky_min(count, row - within);
        }
        fetch(job, to + at / PANEL * PANEL * depth + at % PANEL, PANEL, from + (offset + start * row) * size, row, step,
              depth, count);
    }
}

/* One row of a convolution's left operand: what the window sees at one pixel, as runs of adjacent elements. */
static void fetch_window(const product_job *job, float *to, const char *from, int64_t pixel, int64_t start,
                         int64_t depth) {
    const geometry *shape = job->shape;
    const int64_t channels = shape->left_batch, line = pixel / shape->result.width;
    const int64_t top = line % shape->result.height * shape->stride.height - shape->padding.height;
    const int64_t left = pixel % shape->result.width * shape->stride.width - shape->padding.width;
    const int64_t first_line = line / shape->result.height * shape->image.height;
    const int adjacent = shape->dilation.width == 1 && channels == shape->channels;
    int64_t channel = start % channels, i = start / channels / shape->window.width,
            j = start / channels % shape->window.width;
    while (depth) {
        const int64_t y = top + i * shape->dilation.height, x = left + j * shape->dilation.width;
        const int inside = y >= 0 && y < shape->image.height && x >= 0 && x < shape->image.width;
        const int64_t taps = inside && adjacent ? ky_min(shape->window.width - j, shape->image.width - x) : 1;
        const int64_t count = ky_min(taps * channels - channel, depth);
        const int64_t offset = ((first_line + y) * shape->image.width + x) * shape->channels + channel;
        inside ? fetch_run(to, from + offset * job->size, count, job->call->nest->product->dtype)
               : (void)__builtin_memset(to, 0, count * sizeof *to);
        to += count, depth -= count, channel = 0;
        if ((j += taps) == shape->window.width) j = 0, i++;
    }
}

static void pack_left(const product_job *job, float *to, const char *from, int64_t row, int rows, int64_t start,
                      int64_t depth) {
    const geometry *shape = job->shape;
    if (job->call->nest->product->convolution)
        for (int k = 0; k < rows; k++) fetch_window(job, to + k * PITCH, from, row + k, start, depth);
    else
        fetch(job, to, PITCH, from + (row * shape->left_row + start * shape->left_depth) * job->size, shape->left_row,
              shape->left_depth, rows, depth);
}

/* Each slice is summed from zero and then added to the block, which keeps long sums accurate. */
KY_INLINE void multiply_strip(float *block, const float *left, const float *right, int64_t depth, int64_t columns,
                              int add, const int rows) {
    for (; columns > 0; columns -= PANEL, block += PANEL) {
        ky_float32 sums[STRIP][2];
#pragma GCC unroll 12
        for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = ky_splat_float32(0);
        for (int64_t k = 0; k < depth; k++, right += PANEL) {
            const ky_float32 low = ((const ky_float32 *)right)[0], high = ((const ky_float32 *)right)[1];
#pragma GCC unroll 12
            for (int row = 0; row < rows; row++) {
                const ky_float32 factor = ky_splat_float32(left[row * PITCH + k]);
                sums[row][0] = ky_fma(factor, low, sums[row][0]);
                sums[row][1] = ky_fma(factor, high, sums[row][1]);
            }
        }
#pragma GCC unroll 12
        for (int row = 0; row < rows; row++) {
            ky_float32 *out = (ky_float32 *)(block + row * BLOCK_PITCH);
            if (add) sums[row][0] += out[0], sums[row][1] += out[1];
            out[0] = sums[row][0], out[1] = sums[row][1];
        }
    }
}

static void multiply_rows(float *block, const float *left, const float *right, int64_t depth, int64_t columns, int add,
                          int rows) {
    if (rows == STRIP) return multiply_strip(block, left, right, depth, columns, add, STRIP);
    for (; rows >= 4; rows -= 4, block += 4 * BLOCK_PITCH, left += 4 * PITCH)
        multiply_strip(block, left, right, depth, columns, add, 4);
    for (; rows; rows--, block += BLOCK_PITCH, left += PITCH)
        multiply_strip(block, left, right, depth, columns, add, 1);
}

/* One row uses each element of the right operand once, so packing would only be a second pass over it. */
static int streams(const ky_call *call, const geometry *shape) {
    return shape->rows == 1 && shape->right_column == 1 && !shape->panel && !call->nest->product->dtype;
}

KY_INLINE void add_rows(float *sums, const float *left, const float *right, int64_t pitch, int64_t columns,
                        const int count) {
    for (int64_t at = 0; at < columns; at += KY_LANES) {
        ky_float32 sum = *(ky_float32 *)(sums + at);
#pragma GCC unroll 8
        for (int k = 0; k < count; k++)
            sum = ky_fma(ky_splat_float32(left[k]),
                         ky_load(float32, 32, right + k * pitch + at, ky_lanes(columns - at)), sum);
        *(ky_float32 *)(sums + at) = sum;
    }
}

static void stream_row(float *block, float *sums, const float *left, const float *right, int64_t pitch, int64_t depth,
                       int64_t columns, int add) {
    __builtin_memset(sums, 0, ky_round_up(columns, KY_LANES) * sizeof *sums);
    int64_t k = 0;
    for (; k + 8 <= depth; k += 8) add_rows(sums, left + k, right + k * pitch, pitch, columns, 8);
    for (; k < depth; k++) add_rows(sums, left + k, right + k * pitch, pitch, columns, 1);
    for (int64_t at = 0; at < columns; at += KY_LANES)
        *(ky_float32 *)(block + at) =
            *(ky_float32 *)(sums + at) + (add ? *(ky_float32 *)(block + at) : ky_splat_float32(0));
}

static void multiply_blocks(const void *context, int64_t begin, int64_t end, int thread) {
    const product_job *job = context;
    const geometry *shape = job->shape;
    const ky_product *product = job->call->nest->product;
    float *left = (float *)(job->workspace + thread * job->thread_bytes), *right = left + LEFT_FLOATS;
    float *block = right + RIGHT_FLOATS;
    for (; begin < end; begin++) {
        const int64_t batch = begin / job->across / job->down;
        const int64_t row = begin / job->across % job->down * job->height,
                      rows = ky_min(job->height, shape->rows - row);
        const int64_t column = begin % job->across * job->width, columns = ky_min(job->width, shape->columns - column);
        const char *a = ky_buffer(job->call, product->left) + batch * shape->left_batch * job->size;
        const char *b = ky_buffer(job->call, product->right) + batch * shape->right_batch * job->size;
        if (!shape->depth) __builtin_memset(block, 0, BLOCK_FLOATS * sizeof *block);
        for (int64_t start = 0; start < shape->depth; start += job->slice) {
            const int64_t depth = ky_min(job->slice, shape->depth - start);
            if (streams(job->call, shape)) {
                const float *from = (const float *)b + start * shape->right_depth + column;
                pack_left(job, left, a, row, 1, start, depth);
                stream_row(block, right, left, from, shape->right_depth, depth, columns, start > 0);
                continue;
            }
            pack_right(job, right, b, start, depth, column, columns);
            for (int64_t strip = 0; strip < rows; strip += STRIP) {
                const int count = ky_min(STRIP, rows - strip);
                pack_left(job, left, a, row + strip, count, start, depth);
                multiply_rows(block + strip * BLOCK_PITCH, left, right, depth, columns, start > 0, count);
            }
        }
        /* Batches follow one another down the rows; a convolution's groups lie side by side. */
        job->services->finish(job->call, (ky_cursor){(char *)block, BLOCK_PITCH * sizeof *block, sizeof *block},
                              row + (product->convolution ? 0 : batch * shape->rows), rows,
                              column + (product->convolution ? batch * shape->columns : 0), columns,
                              (char *)(block + BLOCK_FLOATS));
    }
}

/* The size of each of `count` blocks that cover a length in whole units. */
static int64_t block_size(int64_t length, int64_t count, int64_t unit) {
    return ky_round_up(ky_ceil_div(length, count), unit);
}

int ky_products(const ky_call *call, const ky_services *services) {
    const geometry *shape = (const geometry *)(call->scalars + call->nest->scalars);
    if (!shape->batch || !shape->rows || !shape->columns) return 1;
    product_job job = {call, services, shape, call->nest->product->dtype ? 2 : 4};
    int64_t down = ky_ceil_div(shape->rows, MOST_ROWS);
    int64_t across = ky_ceil_div(shape->columns, streams(call, shape) ? MOST_STREAMED_COLUMNS : MOST_COLUMNS);
    /* Few blocks are cut further until the threads get equal shares. No sum's order depends on this. */
    for (int64_t count; (count = shape->batch * down * across) < 4 * call->threads && count % call->threads;) {
        const int64_t height = shape->rows / down, width = shape->columns / across;
        if (width >= 2 * PANEL && (width >= height || height < 2 * STRIP))
            across++;
        else if (height >= 2 * STRIP)
            down++;
        else
            break;
    }
    job.height = block_size(shape->rows, down, STRIP), job.down = ky_ceil_div(shape->rows, job.height);
    job.width = block_size(shape->columns, across, PANEL), job.across = ky_ceil_div(shape->columns, job.width);
    job.slice = block_size(shape->depth, ky_max(1, ky_ceil_div(shape->depth, SLICE)), 16);
    job.thread_bytes = (LEFT_FLOATS + RIGHT_FLOATS + BLOCK_FLOATS) * sizeof(float) + call->staging;
    if (!(job.workspace = services->workspace(call->threads * job.thread_bytes))) return 0;
    const double cycles =
        (double)shape->batch * (shape->rows + 8) * shape->columns * (shape->depth + call->nest->cost) / KY_LANES;
    services->parallel(multiply_blocks, &job, shape->batch * job.down * job.across, cycles, call->threads);
    return 1;
}
