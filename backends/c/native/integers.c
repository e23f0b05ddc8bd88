/* Convolutions and matrix products of bytes, with exact int32 sums.
 *
 * A task is some rows of the result by a few panels. Its rows are read where they lie, or else their windows are first
 * copied side by side. The bytes are multiplied as they are, and the zero points are put in through sums. */
#include "integer_depthwise.c"
#include "integer_packing.c"

enum {
    MOST_ROWS = 192,
    MOST_LEFT_BYTES = 1 << 18,
    CACHED_WEIGHTS = 1 << 14,
    FEW_ROWS = 2,
    OWN_ROWS = 48,
    WORTH_SPLITTING = 24 /* rows */,
    WIDE = 64
};

typedef struct {
    int32_t *sums;
    const uint8_t *left;
    const char *right;
    int64_t rows, steps, sum_pitch, left_pitch, right_pitch;
    int zero;
    lookahead ahead;
} strips;

/* The last strip repeats its last row, and so writes a few too many. */
KY_INLINE void multiply_strips(strips *work, const int rows, const int vectors, const dot_method method) {
    const int64_t pitch = work->right_pitch, depth = 4 * work->steps;
    lookahead ahead = work->ahead;
    for (int64_t first = 0; first < work->rows; first += rows) {
        ky_int32 totals[STRIP_ROWS][STRIP_VECTORS];
        const uint8_t *left[STRIP_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) left[row] =
            work->left + ky_min(first + row, work->rows - 1) * work->left_pitch;
        EACH_TOTAL(rows, vectors) totals[row][v] = in_panels(work->right, pitch, v) * (bias_of(method) - work->zero);
        const char *line = work->right + HEADER;
        const int32_t *places = method == SPLIT ? places_in(work->right, work->steps) : 0;
        int64_t k = 0;
        do {
            ky_int32 weights[STRIP_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) weights[v] = in_panels(line, pitch, v);
            __builtin_prefetch(ahead.at += ahead.step, 0, 2);
            EACH_TOTAL(rows, vectors)
            totals[row][v] = dot(totals[row][v], biased(four_bytes(left[row] + k), method), weights[v], method);
        } while (line += STEP, (k = method == SPLIT ? *++places : k + 4) < depth);
        int32_t *sums = work->sums + first * work->sum_pitch;
        const int64_t sum_pitch = work->sum_pitch;
        EACH_TOTAL(rows, vectors)((ky_int32 *)(sums + row * sum_pitch))[v] = totals[row][v];
    }
    work->ahead = ahead;
}

/* One panel, which is read straight through, so that the memory streams. */
KY_INLINE void multiply_rows(strips *work, const dot_method method) {
    enum { PARTS = 4 / PANEL_VECTORS, AHEAD = 2048 };
    for (int64_t number = 0; number < work->rows; number++) {
        const uint8_t *left = work->left + number * work->left_pitch;
        const char *line = work->right + HEADER;
        ky_int32 totals[PARTS][PANEL_VECTORS];
        EACH_TOTAL(PARTS, PANEL_VECTORS)
        totals[row][v] = row ? (ky_int32){0} : in_panels(work->right, 0, v) * (bias_of(method) - work->zero);
#define TAKE(parts)                                                                      \
    EACH_TOTAL(parts, PANEL_VECTORS) {                                                   \
        if (!v) __builtin_prefetch(line + row * STEP + AHEAD);                           \
        totals[row][v] = dot(totals[row][v], biased(four_bytes(left + 4 * row), method), \
                             in_panels(line + row * STEP, 0, v), method);                \
    }
        int64_t rest = work->steps;
        for (; rest >= PARTS; rest -= PARTS, left += 4 * PARTS, line += PARTS * STEP) TAKE(PARTS)
        for (; rest; rest--, left += 4, line += STEP) TAKE(1)
#undef TAKE
        EACH_TOTAL(PARTS - 1, PANEL_VECTORS) totals[0][v] += totals[row + 1][v];
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)((ky_int32 *)(work->sums + number * work->sum_pitch))[v] =
            totals[0][v];
    }
}

/* Each takes as many of `panels` as its registers hold, and returns how many. */
typedef int multiplier(strips *work, int64_t panels);

#define MULTIPLIER(name, method, height, most)                                                                  \
    static int name(strips *work, int64_t panels) {                                                             \
        if (method != SPLIT && work->rows <= FEW_ROWS) return multiply_rows(work, method), 1;                   \
        UNROLLED for (int count = KY_LANES == PANEL ? most : 1; count;                                          \
                      count--) if (count == 1 || panels >= count) return multiply_strips(work, height,          \
                                                                                         count * PANEL_VECTORS, \
                                                                                         method),               \
            count;                                                                                              \
        __builtin_unreachable();                                                                                \
    }
MULTIPLIER(multiply_widened, WIDENED, KY_LANES == 16 ? 6 : KY_LANES == 8 ? 3 : 2, 2)
#if defined __AVX2__
MULTIPLIER(multiply_split, SPLIT, KY_LANES == 16 ? 6 : 4, SPLIT_TOGETHER)
MULTIPLIER(multiply_paired, PAIRED, KY_LANES == 16 ? 6 : 4, 2)
#endif
#if defined HAS_FUSED
MULTIPLIER(multiply_fused, FUSED, 6, 4)
#endif

static multiplier *const MULTIPLIERS[] = {
    [WIDENED] = multiply_widened,
#if defined __AVX2__
    [PAIRED] = multiply_paired,
    [SPLIT] = multiply_split,
#endif
#if defined HAS_FUSED
    [FUSED] = multiply_fused,
#endif
};

/* It may write a vector too many. */
KY_INLINE void copy_run(uint8_t *to, const uint8_t *from, int64_t count, const uint8_t *end) {
    if (from + count + sizeof(ky_int32) > end) return (void)__builtin_memcpy(to, from, count);
    for (int64_t at = 0; at < count; at += sizeof(ky_int32)) KY_WHOLE(32, to + at) = KY_WHOLE(32, from + at);
}

KY_INLINE void fill_run(uint8_t *to, ky_int32 bytes, int64_t count) {
    for (int64_t at = 0; at < count; at += sizeof(ky_int32)) KY_WHOLE(32, to + at) = bytes;
}

/* A row for each pixel of the result, of what its window sees. The padding is the zero point. */
static void copy_windows(const integer_job *job, uint8_t *to, int64_t group, int64_t first, int64_t rows) {
    const convolution shape = *job->shape;
    const int64_t channels = shape.channels / shape.product.groups, line = shape.image.width * shape.channels;
    const int64_t area = shape.result.height * shape.result.width, pitch = job->pitch;
    const int64_t reach = (shape.window.height - 1) * shape.dilation.height, run = shape.window.width * channels;
    const int adjacent = shape.dilation.width == 1 && shape.product.groups == 1;
    const uint8_t *end = job->image + shape.product.rows / area * shape.image.height * line;
    const uint8_t *image = job->image + first / area * shape.image.height * line + group * channels;
    const ky_int32 padding = ky_splat_int32(job->zero * 0x01010101u);
    for (int64_t y = first % area / shape.result.width, x = first % shape.result.width; rows--; to += pitch) {
        const int64_t top = y * shape.stride.height - shape.padding.height;
        const int64_t left = x * shape.stride.width - shape.padding.width;
        const int64_t taps =
            adjacent && left >= 0 && left + shape.window.width <= shape.image.width ? shape.window.width : 1;
        uint8_t *at = to;
        const uint8_t *from = image + top * line + left * shape.channels;
        const int inside = taps == shape.window.width && left >= 0 && left < shape.image.width && top >= 0 &&
                           top + reach < shape.image.height && from + reach * line + run + sizeof padding <= end;
        for (int64_t i = shape.window.height; inside && i--; at += run, from += shape.dilation.height * line)
            run <= 16 ? (void)__builtin_memcpy(at, from, 16) : copy_run(at, from, run, end);
        for (int64_t i = 0, down = top; !inside && i < shape.window.height; i++, down += shape.dilation.height)
            for (int64_t j = 0, along = left; j < shape.window.width; j += taps, along += shape.dilation.width) {
                if ((uint64_t)down < shape.image.height && (uint64_t)along < shape.image.width)
                    copy_run(at, image + down * line + along * shape.channels, taps * channels, end);
                else
                    fill_run(at, padding, taps * channels);
                at += taps * channels;
            }
        __builtin_memcpy(at, &padding, 4);
        if (++x == shape.result.width) x = 0, y++;
        if (y == shape.result.height) y = 0, image += shape.image.height * line;
    }
}

KY_INLINE int64_t steps_of(const geometry *shape) { return ky_max(1, ky_ceil_div(shape->depth, 4)); }

/* Each row's sum, less its zero points. */
static void sum_rows(const integer_job *job, int32_t *to, const uint8_t *from, int64_t rows, int64_t steps) {
    for (; rows--; from += job->pitch) {
        ky_int32 total = {0};
        for (int64_t step = 0; step < steps; step += KY_LANES)
            total = dot(total, ky_load_32(from + 4 * step, ky_lanes(steps - step)), ky_splat_int32(0x01010101), PAIRED);
        *to++ = sum_of_lanes(total) - 4 * steps * job->zero;
    }
}

static void centre(const strips *work, const int32_t *row_sums, int64_t columns) {
    for (int v = 0; v * KY_LANES < columns; v++) {
        const ky_int32 zeros = in_panels(work->right + STEP, work->right_pitch, v);
        for (int64_t row = 0; row < work->rows; row++)
            ((ky_int32 *)(work->sums + row * work->sum_pitch))[v] -= zeros * row_sums[row];
    }
}

/* A thread's scratch. An IntegerMatMul's panels follow its windows, and then any that are split. */
typedef struct {
    int32_t sums[MOST_SUMS], row_sums[MOST_ROWS];
    int64_t prepared; /* the block of rows that `row_sums` and `windows` are for */
    _Alignas(64) uint8_t windows[];
} scratch;

KY_INLINE int64_t window_bytes(const integer_job *job) {
    return job->in_place ? 0 : ky_round_up(job->height * job->pitch, STEP) + STEP;
}

KY_INLINE int64_t packed_bytes(const integer_job *job) {
    return job->zeros ? job->width / PANEL * job->shape->product.panel_bytes : 0;
}

/* A task's place in the nest, and its operands. */
typedef struct {
    int64_t row, rows, column, columns;
    const uint8_t *left;
    const char *right;
} task;

/* A convolution's groups lie side by side in the nest, and a batch's matrices follow one another down its rows. */
static task prepare(const integer_job *job, scratch *own, int64_t number) {
    const geometry *shape = &job->shape->product;
    const int64_t block = number / job->across, group = block / job->down, row = block % job->down * job->height;
    const int64_t rows = ky_min(job->height, shape->rows - row), column = number % job->across * job->width;
    const int64_t outer = group / shape->inner, inner = group % shape->inner;
    const uint8_t *left = job->image + outer * shape->left_outer + inner * shape->left_batch + row * shape->left_row;
    const char *right = job->weights + outer * shape->right_outer + inner * shape->right_batch;
    task it = {row, rows, column, ky_min(job->width, shape->columns - column), job->in_place ? left : own->windows};
    if (own->prepared != block) {
        if (!job->in_place)
            job->zeros ? copy_rows(job, own->windows, left, rows) : copy_windows(job, own->windows, group, row, rows);
        if (!job->shape->centred) sum_rows(job, own->row_sums, it.left, rows, steps_of(shape));
        own->prepared = block;
    }
    if (job->zeros) {
        it.row += group * shape->rows, it.right = (char *)own->windows + window_bytes(job);
        pack_panels(job, (char *)it.right, right, column, it.columns);
    } else {
        it.column += group * shape->columns, it.right = right + column / PANEL * shape->panel_bytes;
    }
    return it;
}

static void multiply_tasks(const void *context, int64_t begin, int64_t end, int thread) {
    const integer_job *job = context;
    scratch *own = (scratch *)scratch_of(job, thread);
    const int64_t steps = steps_of(&job->shape->product), pitch = job->shape->product.panel_bytes;
    for (; begin < end; begin++) {
        task it = prepare(job, own, begin);
        const int64_t panels = ky_ceil_div(it.columns, PANEL), width = panels * PANEL;
        const int64_t turns = ky_ceil_div(it.rows, STRIP_ROWS) * steps * ky_ceil_div(width, STRIP_VECTORS * KY_LANES);
        strips work = {.steps = steps, .sum_pitch = width, .left_pitch = job->pitch, .right_pitch = pitch};
        work.zero = job->zero;
        work.ahead = job->across > 1 ? spread_over(it.right + panels * pitch, panels * pitch, turns)
                                     : spread_over((char *)it.left + it.rows * job->pitch, it.rows * job->pitch, turns);
        if (job->method == SPLIT) {
            char *copy = (char *)own->windows + window_bytes(job) + packed_bytes(job);
            split_panels(copy, it.right, pitch, panels, steps);
            it.right = copy, work.right_pitch = split_pitch(steps);
        }
        const int64_t together = ky_max(1, MOST_SUMS / 2 / STRIP_ROWS / width) * STRIP_ROWS;
        for (int64_t row = 0; row < it.rows; row += together) {
            work.rows = ky_min(together, it.rows - row), work.left = it.left + row * job->pitch;
            for (int64_t done = 0; done < panels;) {
                work.sums = own->sums + done * PANEL, work.right = it.right + done * work.right_pitch;
                done += MULTIPLIERS[job->method](&work, panels - done);
            }
            work.sums = own->sums, work.right = it.right;
            if (!job->shape->centred) centre(&work, own->row_sums + row, it.columns);
            job->services->finish(job->call, (ky_cursor){(char *)own->sums, 4 * width, 4}, it.row + row, work.rows,
                                  it.column, it.columns, staging_of(job, thread));
        }
    }
}

static int multiply(integer_job *job) {
    const geometry *size = &job->shape->product;
    const int64_t depth = 4 * steps_of(size);
    job->in_place &= size->depth == depth;
    job->pitch = job->in_place ? size->left_row : depth;
    const int64_t widest = WIDE * ky_max(1, ky_min(4, CACHED_WEIGHTS / WIDE / depth));
    job->width = ky_round_up(ky_ceil_div(size->columns, ky_ceil_div(size->columns, widest)), PANEL);
    job->across = ky_ceil_div(size->columns, job->width);
    const double lines = (double)size->groups * size->columns;
    const int64_t passes = size->rows + ky_reading_rows(lines * depth);
    const double cycles = lines * passes * (depth / 4 + job->call->nest->cost) / KY_LANES;
    const int64_t most = ky_min(MOST_ROWS, ky_max(4, MOST_LEFT_BYTES / depth / STRIP_ROWS) * STRIP_ROWS);
    /* A thread that has rows of its own finds them in its cache, and leaves them there for the next kernel. */
    const int64_t sharing = size->rows >= OWN_ROWS * job->call->threads ? 1 : job->across;
    const int64_t down = blocks_down(size->rows, most, size->groups * sharing, job->call->threads);
    job->height = ky_round_up(ky_ceil_div(size->rows, down), STRIP_ROWS);
    job->down = ky_ceil_div(size->rows, job->height);
    const int64_t tasks = size->groups * job->down * job->across;
#if defined __AVX2__
    if (job->method == WIDENED && job->height >= WORTH_SPLITTING) job->method = SPLIT;
#endif
    const int64_t split_bytes = job->method == SPLIT ? job->width / PANEL * split_pitch(depth / 4) : 0;
    const int threads = ky_threads_for(tasks, cycles, job->call->threads);
    if (!allocate(job, threads, sizeof(scratch) + window_bytes(job) + packed_bytes(job) + split_bytes)) return 0;
    for (int thread = 0; thread < threads; thread++) ((scratch *)scratch_of(job, thread))->prepared = -1;
    job->services->parallel(multiply_tasks, job, tasks, cycles, threads);
    return 1;
}

int ky_integers(const ky_call *call, const ky_services *services) {
    const ky_product *product = call->nest->product;
    const int64_t *numbers = call->scalars + call->nest->scalars, *rest = numbers + sizeof(geometry) / sizeof *numbers;
    convolution shape = {*(const geometry *)numbers};
    geometry *size = &shape.product;
    if (!size->groups || !size->rows || !size->columns) return 1;
    const uint8_t *zeros = (uint8_t *)ky_buffer(call, product->zeros);
    integer_job job = {call, services, &shape, .zero = *zeros};
    job.image = (uint8_t *)ky_buffer(call, product->left) + size->left_offset;
    job.weights = ky_buffer(call, product->right) + size->right_offset;
    if (product->convolution) {
        shape = *(const convolution *)numbers;
        job.in_place = shape.window.height * shape.window.width * shape.stride.height * shape.stride.width == 1 &&
                       shape.result.height == shape.image.height && shape.result.width == shape.image.width;
    } else {
        job.zeros = zeros + 1, job.flip = rest[0], job.zero_step = rest[1], job.in_place = size->left_depth == 1;
        size->panel_bytes = HEADER + steps_of(size) * STEP, shape.centred = !job.zero_step && *job.zeros == job.flip;
    }
#if defined __AVX2__
    if (shape.mild) job.method = PAIRED;
#endif
#if defined HAS_FUSED
    if (runs_fused()) job.method = FUSED;
#endif
    return shape.depthwise ? filter_depthwise(&job) : multiply(&job);
}
