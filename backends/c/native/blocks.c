/* Products of floats with weights that are quantised in blocks, where the model lets the floats be rounded to bytes.
 *
 * Each block of a row becomes signed bytes and a scale. A few rows read the weights as they are stored, straight
 * through. More rows share a copy with a byte for each code. See block_matmul in ir/meanings.py for the layout. */
#include "dots.h"

enum {
    FEW_ROWS = 4,
    WIDE = 64,           /* the columns of a task */
    MOST_COLUMNS = 1024, /* that are finished together, of a few rows */
    TOGETHER = 48,       /* the rows that are, of many */
    MOST_LEFT_BYTES = 1 << 19,
    HEADER = 2 * STEP, /* of a block in the copy: its scales, and its negated zero points */
    AHEAD = 4096,
};

typedef struct {
    geometry product;
    int64_t bits, block, scale_dtype, has_zeros;
} blocking;

/* A block of a row. `start` is the sum of its bytes; or if all weights have one zero point, times minus that. */
typedef struct {
    float scale;
    int32_t start;
} rounding;

typedef struct {
    const ky_call *call;
    const ky_services *services;
    blocking shape;
    const float *left;
    const char *weights;
    int64_t blocks, record; /* the bytes of a block of a panel */
    int64_t rows, pitch;    /* of `bytes`, in whole strips */
    int8_t *bytes;
    rounding *roundings; /* block by block */
    int bias;
    dot_method method;
    int64_t height, across;
    char *workspace;
    int64_t thread_bytes;
} block_job;

/* The low halves of a word's bytes are its even codes, and they are multiplied first. */
KY_INLINE ky_float32 in_order_of_codes(const float *block, int64_t at, int bits) {
    const ky_float32 x = ky_load(float32, 32, block + at, KY_LANES);
    const ky_int32 lanes = KY_LANE_NUMBERS;
    if (bits == 8) return x;
    if (KY_LANES >= 8) return ky_shuffle(x, x, lanes / 8 * 8 + lanes % 4 * 2 + lanes / 4 % 2);
    const ky_float32 other = ky_load(float32, 32, block + (at ^ 4), KY_LANES);
    return at & 4 ? ky_shuffle(other, x, lanes * 2 + 1) : ky_shuffle(x, other, lanes * 2);
}

static void round_rows(const void *context, int64_t begin, int64_t end, int thread) {
    const block_job job = *(const block_job *)context;
    const int64_t depth = job.shape.product.depth, length = job.shape.block;
    const int factor = job.shape.has_zeros ? 1 : job.bias - (1 << (job.shape.bits - 1));
    for (int64_t row = begin; row < end; row++)
        for (int64_t block = 0, k = 0; block < job.blocks; block++, k += length) {
            const float *from = job.left + row * depth + k;
            _Alignas(64) float padded[256];
            if (k + length > depth || row >= job.shape.product.rows) {
                __builtin_memset(padded, 0, 4 * length);
                if (row < job.shape.product.rows) __builtin_memcpy(padded, from, 4 * (depth - k));
                from = padded;
            }
            ky_float32 most = {0}, invalid = {0};
            for (int64_t at = 0; at < length; at += KY_LANES) {
                const ky_float32 x = ky_load(float32, 32, from + at, KY_LANES);
                most = ky_larger(most, ky_abs_float32(x)), invalid = ky_fma(x, ky_f(0), invalid);
            }
            most = ky_pick(invalid == 0, most, ky_f(KY_INFINITY));
            UNROLLED for (int distance = KY_LANES / 2; distance; distance /= 2) most =
                ky_larger(most, ky_swap_lanes(most, distance));
            /* A block that is not finite has no bytes, and an infinite scale, which gives NaN. */
            const int usable = most[0] > 0x1p-120f && most[0] < KY_INFINITY;
            const ky_float32 inverse = ky_f(127 / most[0]);
            ky_int32 sum = {0};
            for (int64_t at = 0; at < length; at += KY_LANES) {
                const ky_float32 steps = in_order_of_codes(from, at, job.shape.bits) * inverse;
                const ky_int32 code = usable ? (ky_int32)(steps + 0x1.8p23f) - 0x4b400000 : (ky_int32){0};
                KY_WHOLE(8, job.bytes + row * job.pitch + k + at) = ky_narrow_8(code), sum += code;
            }
            job.roundings[block * job.rows + row] = (rounding){most[0] / 127, sum_of_lanes(sum) * factor};
        }
}

KY_INLINE ky_float32 scales_of(const char *record, const int v, int dtype) {
    if (dtype == KY_FLOAT32) return ky_load(float32, 32, record + 4 * v * KY_LANES, KY_LANES);
    const ky_int16 bits = KY_WHOLE(16, record + 2 * v * KY_LANES);
    return dtype == KY_BFLOAT16 ? ky_decode_bfloat16(bits) : ky_decode_float16(bits);
}

/* Negated, in the low half of each lane. They end the record. */
KY_INLINE ky_int32 zeros_of(const char *end, const int v, int bias) {
    return (bias - ky_widen_8(KY_WHOLE(8, end - PANEL + v * KY_LANES))) & 0xffff;
}

/* One row by some panels. A block has so many `lines` of codes, and so many `together` are unrolled. */
KY_INLINE void stream_row(const block_job *job, float *sums, const char *record, int64_t panels, int64_t row,
                          const int64_t lines, const int together, const int bits, const dot_method method) {
    const int64_t length = job->record, apart = job->rows;
    const int dtype = job->shape.scale_dtype, has_zeros = job->shape.has_zeros, bias = job->bias;
    const int later = bits == 4 && method == FUSED && !bias_of(method) ? 4 : 0; /* the high codes' shift */
    for (; panels--; sums += PANEL) {
        const int8_t *left = job->bytes + row * job->pitch;
        const rounding *own = job->roundings + row;
        ky_float32 totals[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) totals[v] = ky_f(0);
        for (int64_t block = job->blocks; block--; own += apart, record += length, left += lines * 32 / bits) {
            ky_int32 parts[2][PANEL_VECTORS];
            EACH_TOTAL(2, PANEL_VECTORS) parts[row][v] = (ky_int32){0};
            for (int64_t first = 0; first < lines; first += together) EACH_TOTAL(together, PANEL_VECTORS) {
                    const char *line = record + (first + row) * STEP;
                    const int8_t *bytes = left + (first + row) * (32 / bits);
                    ky_int32 codes = in_panels(line, 0, v);
                    if (!v) __builtin_prefetch(line + AHEAD, 0, 2);
                    if (bits == 8) {
                        parts[row % 2][v] = dot(parts[row % 2][v], biased(codes, method), four_bytes(bytes), method);
                    } else {
                        IN_REGISTER(codes);
                        const ky_int32 high = codes >> (4 - later) & (int32_t)(0x0f0f0f0fu << later);
                        parts[0][v] = dot(parts[0][v], codes & 0x0f0f0f0f, four_bytes(bytes), method);
                        parts[1][v] = dot(parts[1][v], high, four_bytes(bytes + 4), method);
                    }
                }
            const char *scales = record + lines * STEP;
            __builtin_prefetch(scales + AHEAD, 0, 2);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                ky_int32 total = ky_splat_int32(own->start);
                if (has_zeros) total = dot_halves(total, zeros_of(record + length, v, bias));
                total += whole(parts[0][v], method) + (whole(parts[1][v], method) >> later);
                totals[v] = ky_fma(ky_convert(total, ky_float32), scales_of(scales, v, dtype) * own->scale, totals[v]);
            }
        }
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) KY_WHOLE(32, sums + v * KY_LANES) = (ky_int32)totals[v];
    }
}

KY_INLINE void stream(const block_job *job, float *sums, const char *record, int64_t panels, int64_t row,
                      const dot_method method) {
    const int64_t lines = job->shape.block * job->shape.bits / 32;
    if (method != PAIRED && method != NARROW && job->shape.bits == 8)
        stream_row(job, sums, record, panels, row, lines, 4, 8, method);
    else if (method != PAIRED && method != WIDENED && lines == 4)
        stream_row(job, sums, record, panels, row, 4, 4, 4, method);
    else
        stream_row(job, sums, record, panels, row, lines, 2, 4, method);
}

static void unpack(const block_job *job, ky_int32 *to, const char *record, int64_t records) {
    const int64_t bytes = job->shape.block * job->shape.bits / 32 * STEP, length = job->record;
    const int bits = job->shape.bits, dtype = job->shape.scale_dtype, has_zeros = job->shape.has_zeros,
              bias = job->bias;
    for (; records--; record += length) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            to[v] = (ky_int32)scales_of(record + bytes, v, dtype);
            if (has_zeros) to[PANEL_VECTORS + v] = zeros_of(record + length, v, bias);
        }
        to += 2 * PANEL_VECTORS;
        for (const char *line = record; line < record + bytes; line += STEP, to += 8 / bits * PANEL_VECTORS)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                const ky_int32 codes = in_panels(line, 0, v);
                if (bits == 8)
                    to[v] = codes ^ (int32_t)(bias * 0x01010101u);
                else
                    to[v] = codes & 0x0f0f0f0f, to[PANEL_VECTORS + v] = codes >> 4 & 0x0f0f0f0f;
            }
    }
}

KY_INLINE int64_t unpacked_bytes(const block_job *job) { return job->blocks * (HEADER + job->shape.block * PANEL); }

/* Adds one strip's product with some vectors of the copy to `sums`, block by block. */
KY_INLINE void multiply_strip(const block_job *job, float *sums, const char *line, int64_t first, lookahead *ahead,
                              const int rows, const int vectors, const dot_method method) {
    const int64_t pitch = unpacked_bytes(job), apart = job->pitch, length = job->shape.block, step = ahead->step;
    const int8_t *left = job->bytes + first * apart;
    const rounding *own = job->roundings + first;
    const char *wanted = ahead->at;
    for (int64_t block = job->blocks; block--; own += job->rows) {
        ky_int32 totals[STRIP_ROWS][STRIP_VECTORS];
        const char *header = line;
#define START(row, v) dot_halves(ky_splat_int32(own[row].start), in_panels(header + STEP, pitch, v))
        if (method == NARROW)
            EACH_TOTAL(rows, vectors) totals[row][v] = (ky_int32){0};
        else if (job->shape.has_zeros)
            EACH_TOTAL(rows, vectors) totals[row][v] = START(row, v);
        else
            EACH_TOTAL(rows, vectors) totals[row][v] = ky_splat_int32(own[row].start);
        const int8_t *end = left + length;
        line += HEADER;
        do {
            ky_int32 weights[STRIP_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) weights[v] = in_panels(line, pitch, v);
            EACH_TOTAL(rows, vectors)
            totals[row][v] = dot(totals[row][v], weights[v], four_bytes(left + row * apart), method);
        } while (line += STEP, (left += 4) < end);
        __builtin_prefetch(wanted += step, 0, 2);
        if (method == NARROW && job->shape.has_zeros)
            EACH_TOTAL(rows, vectors) totals[row][v] = whole(totals[row][v], method) + START(row, v);
        else if (method == NARROW)
            EACH_TOTAL(rows, vectors) totals[row][v] = whole(totals[row][v], method) + own[row].start;
#undef START
        __asm__("" : "+r"(sums)); /* or the compiler keeps a second copy of them */
        ky_float32 scales[STRIP_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) scales[v] = (ky_float32)in_panels(header, pitch, v);
        UNROLLED for (int row = 0; row < rows; row++) {
            const float scale = own[row].scale;
            ky_float32 *sum = (ky_float32 *)(sums + row * WIDE);
            UNROLLED for (int v = 0; v < vectors; v++) sum[v] =
                ky_fma(ky_convert(totals[row][v], ky_float32), scales[v] * scale, sum[v]);
        }
    }
    ahead->at = wanted;
}

typedef struct {
    void (*stream)(const block_job *, float *, const char *, int64_t, int64_t);
    void (*strip)(const block_job *, float *, const char *, int64_t, lookahead *);
    int rows, columns;
} multiplier;

#define MULTIPLIER(method, rows, vectors)                                                                              \
    static void stream_##method(const block_job *job, float *sums, const char *record, int64_t panels, int64_t row) {  \
        stream(job, sums, record, panels, row, method);                                                                \
    }                                                                                                                  \
    static void strip_##method(const block_job *job, float *sums, const char *line, int64_t first, lookahead *ahead) { \
        multiply_strip(job, sums, line, first, ahead, rows, vectors, method);                                          \
    }                                                                                                                  \
    static const multiplier BY_##method = {stream_##method, strip_##method, rows, (vectors) * KY_LANES};
MULTIPLIER(WIDENED, (KY_LANES == 16 ? 6 : KY_LANES == 8 ? 3 : 2), (KY_LANES == 4 ? 4 : 2))
#if defined __AVX2__
MULTIPLIER(PAIRED, (KY_LANES == 16 ? 6 : 4), STRIP_VECTORS)
MULTIPLIER(NARROW, 6, STRIP_VECTORS)
#endif
#if defined HAS_FUSED
MULTIPLIER(FUSED, 6, STRIP_VECTORS)
#endif

static const multiplier *const MULTIPLIERS[] = {
    [WIDENED] = &BY_WIDENED,
#if defined __AVX2__
    [PAIRED] = &BY_PAIRED,
    [NARROW] = &BY_NARROW,
#endif
#if defined HAS_FUSED
    [FUSED] = &BY_FUSED,
#endif
};

/* A thread's scratch. The copy follows it, and then the staging for the nest's pass. */
typedef struct {
    _Alignas(64) float sums[FEW_ROWS * MOST_COLUMNS];
} scratch;
_Static_assert(FEW_ROWS *MOST_COLUMNS >= TOGETHER * WIDE && TOGETHER % 12 == 0, "whole strips fit the sums");

static void stream_panels(const void *context, int64_t begin, int64_t end, int thread) {
    const block_job *job = context;
    const geometry *shape = &job->shape.product;
    scratch *own = (scratch *)(job->workspace + thread * job->thread_bytes);
    for (int64_t panels; begin < end; begin += panels) {
        panels = ky_min(MOST_COLUMNS / PANEL, end - begin);
        for (int64_t done = 0, some = shape->rows == 1 ? panels : 1; done < panels; done += some)
            for (int64_t row = 0; row < shape->rows; row++)
                MULTIPLIERS[job->method]->stream(job, own->sums + row * MOST_COLUMNS + done * PANEL,
                                                 job->weights + (begin + done) * shape->panel_bytes, some, row);
        job->services->finish(job->call, (ky_cursor){(char *)own->sums, 4 * MOST_COLUMNS, 4}, 0, shape->rows,
                              begin * PANEL, ky_min(panels * PANEL, shape->columns - begin * PANEL), (char *)(own + 1));
    }
}

static void multiply_tasks(const void *context, int64_t begin, int64_t end, int thread) {
    const block_job *job = context;
    const geometry *shape = &job->shape.product;
    const multiplier by = *MULTIPLIERS[job->method];
    scratch *own = (scratch *)(job->workspace + thread * job->thread_bytes);
    char *copy = (char *)(own + 1), *staging = copy + WIDE / PANEL * unpacked_bytes(job);
    for (; begin < end; begin++) {
        const int64_t first = begin / job->across * job->height, last = ky_min(first + job->height, shape->rows);
        const int64_t column = begin % job->across * WIDE, columns = ky_min(WIDE, shape->columns - column);
        const int64_t panels = ky_ceil_div(columns, PANEL), bytes = panels * shape->panel_bytes;
        const char *weights = job->weights + column / PANEL * shape->panel_bytes;
        unpack(job, (ky_int32 *)copy, weights, panels * job->blocks);
        __builtin_memset(copy + panels * unpacked_bytes(job), 0, (WIDE / PANEL - panels) * unpacked_bytes(job));
        lookahead ahead =
            spread_over(weights + bytes, bytes, ky_ceil_div(last - first, by.rows) * job->blocks * WIDE / by.columns);
        for (int64_t row = first; row < last; row += TOGETHER) {
            const int64_t rows = ky_min(TOGETHER, last - row);
            __builtin_memset(own->sums, 0, ky_round_up(rows, by.rows) * WIDE * sizeof *own->sums);
            for (int64_t at = 0; at < columns; at += by.columns)
                for (int64_t strip = 0; strip < rows; strip += by.rows)
                    by.strip(job, own->sums + strip * WIDE + at, copy + at / PANEL * unpacked_bytes(job), row + strip,
                             &ahead);
            job->services->finish(job->call, (ky_cursor){(char *)own->sums, 4 * WIDE, 4}, row, rows, column, columns,
                                  staging);
        }
    }
}

static dot_method method_for(const blocking *shape) {
#if defined HAS_FUSED
    if (runs_fused()) return FUSED;
#endif
#if defined __AVX2__
    if (shape->bits == 4) return shape->block <= 32 ? NARROW : PAIRED;
#endif
    return WIDENED;
}

int ky_blocks(const ky_call *call, const ky_services *services) {
    const ky_product *product = call->nest->product;
    block_job job = {call, services, *(const blocking *)(call->scalars + call->nest->scalars)};
    const geometry *shape = &job.shape.product;
    if (!shape->rows) return 1;
    job.left = (const float *)ky_buffer(call, product->left) + shape->left_offset;
    job.weights = ky_buffer(call, product->right);
    job.method = method_for(&job.shape), job.bias = job.shape.bits == 8 ? bias_of(job.method) : 0;
    job.blocks = ky_ceil_div(shape->depth, job.shape.block), job.record = shape->panel_bytes / job.blocks;
    const int few = shape->rows <= FEW_ROWS, strip = MULTIPLIERS[job.method]->rows;
    job.rows = few ? shape->rows : ky_round_up(shape->rows, strip);
    job.pitch = ky_round_up(job.blocks * job.shape.block, 64) | 64; /* so that rows do not share cache sets */
    job.across = ky_ceil_div(shape->columns, few ? PANEL : WIDE);
    const int64_t down =
        blocks_down(shape->rows, ky_max(TOGETHER, MOST_LEFT_BYTES / job.pitch), job.across, call->threads);
    job.height = ky_round_up(ky_ceil_div(shape->rows, down), strip);
    const int64_t tasks = ky_ceil_div(shape->rows, job.height) * job.across;
    const double cycles = (double)(shape->rows + 8) * shape->columns * (shape->depth / 4 + call->nest->cost) / KY_LANES;
    const int threads = ky_threads_for(tasks, cycles, call->threads);
    job.thread_bytes =
        sizeof(scratch) + (few ? 0 : WIDE / PANEL * unpacked_bytes(&job)) + ky_round_up(call->staging, 64);
    const int64_t scratches = threads * job.thread_bytes, bytes = job.rows * job.pitch;
    if (!(job.workspace = services->workspace(scratches + bytes + job.rows * job.blocks * sizeof(rounding)))) return 0;
    job.bytes = (int8_t *)job.workspace + scratches, job.roundings = (rounding *)(job.bytes + bytes);
    services->parallel(round_rows, &job, job.rows, bytes / 2., call->threads);
    services->parallel(few ? stream_panels : multiply_tasks, &job, tasks, cycles, threads);
    return 1;
}
