/* Outputs too large for the cache are written past it, which saves reading them first.
 *
 * The body runs on a small piece of the tile at a time and writes to a buffer, so kernels need no second form. */
#include "runtime.h"

enum {
    STREAMED_POINTS = 512, /* in a piece: few enough that its reads overlap the writes of the one before */
    STREAMED_BYTES = 32768,
    MOST_COST = 4, /* of a nest, for each byte that a point moves; with more, it is not memory that it waits for */
    LINE = 64,
};

/* The last level of cache, and how many threads share it. With no size, nothing streams. */
static struct {
    int64_t bytes, threads;
} last_cache;

#if defined __AVX2__
KY_INLINE void ask_cpu(uint32_t leaf, uint32_t part, uint32_t *answer) {
    __asm__("cpuid" : "=a"(answer[0]), "=b"(answer[1]), "=c"(answer[2]), "=d"(answer[3]) : "a"(leaf), "c"(part));
}

/* Only AMD's processors have this leaf, and only on them has the gain been measured. */
__attribute__((constructor)) static void find_last_cache(void) {
    const uint32_t caches = 0x8000001d;
    uint32_t answer[4];
    ask_cpu(0x80000000, 0, answer);
    if (answer[0] < caches) return;
    ask_cpu(caches, 3, answer);
    if (!(answer[0] & 31)) return;
    last_cache.bytes = (answer[2] + 1L) * ((answer[1] >> 22) + 1) * ((answer[1] & 0xfff) + 1);
    last_cache.threads = (answer[0] >> 14 & 0xfff) + 1;
}

#define STORE_PAST_CACHE(at, v) __asm__("vmovntdq %1, %0" : "=m"(*(ky_int32 *)(at)) : "v"(v))
#define AWAIT_STORES() __asm__ volatile("sfence" ::: "memory")
#else
#define STORE_PAST_CACHE(at, v) (KY_WHOLE(32, at) = (v))
#define AWAIT_STORES()
#endif

/* The pass that streams, if the nest has one: its last over all points, when that moves twice what the caches hold. */
static const ky_pass *streaming_pass(const ky_call *call) {
    const ky_nest *nest = call->nest;
    const ky_pass *pass = nest->passes + nest->pass_count - 1;
    pass -= pass->kept;
    int64_t points = 1, bytes = 0;
    for (int axis = 0; axis < nest->rank; axis++) points *= call->sizes[axis];
    if (!last_cache.bytes || 4 * points * pass->count < last_cache.bytes || nest->product || nest->sequential) return 0;
    for (const ky_operand *operand = pass->operands; operand < pass->operands + pass->count; operand++) {
        if (operand->role > KY_WRITE) continue;
        int64_t own = operand->size;
        for (int axis = 0; axis < nest->rank; axis++) own *= ky_strides(call, operand)[axis] ? call->sizes[axis] : 1;
        bytes += own;
    }
    const int64_t cached = last_cache.bytes * ky_ceil_div(call->threads, last_cache.threads);
    return bytes >= 2 * cached && nest->cost * points <= MOST_COST * bytes ? pass : 0;
}

/* A piece must be one run of whole lines. An output that is staged, or that the pass reads too, is cached already. */
static int can_stream(const ky_call *call, const ky_pass *pass, const ky_tile *tile, int number, int64_t height) {
    const ky_operand *operand = &pass->operands[number];
    const ky_cursor own = tile->operands[number];
    const int64_t bytes = tile->columns * operand->size;
    if (operand->role != KY_WRITE || ky_strides(call, operand)[call->nest->rank - 1] != 1) return 0;
    for (int k = 0; k < pass->count; k++)
        if (k != number && tile->operands[k].at == own.at) return 0;
    return (height == 1 || own.row == bytes) && !(((int64_t)own.at | own.row | bytes) % LINE);
}

static void stream_run(char *to, const char *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 4 * KY_LANES) STORE_PAST_CACHE(to + at, *(ky_int32 *)(from + at));
}

KY_INLINE ky_cursor moved(ky_cursor cursor, int64_t row, int64_t column) {
    return cursor.at += row * cursor.row + column * cursor.column, cursor;
}

/* Does what the pass's body does. A reducing nest keeps its rows whole, and so the order of its sums. */
static __attribute__((noinline)) void stream_tile(const ky_call *call, const ky_pass *pass, const ky_tile *tile) {
    const ky_nest *nest = call->nest;
    const int64_t width = nest->reduced ? tile->columns : ky_min(tile->columns, STREAMED_POINTS);
    const int64_t height = ky_min(ky_ceil_div(STREAMED_POINTS, width), tile->rows);
    _Alignas(LINE) char buffer[STREAMED_BYTES];
    char *buffered[KY_MAX_OPERANDS], *spare = buffer;
    for (int k = 0; k < pass->count; k++) {
        const int64_t bytes = height * width * pass->operands[k].size;
        buffered[k] = bytes <= buffer + sizeof buffer - spare && can_stream(call, pass, tile, k, height) ? spare : 0;
        spare += buffered[k] ? bytes : 0;
    }
    if (spare == buffer) return pass->body(tile);

    const int slots_by_row = nest->reduced >> (nest->rank - 1) & 1;
    ky_tile piece;
    piece.scalars = tile->scalars;
    for (int64_t row = 0; row < tile->rows; row += height)
        for (int64_t column = 0; column < tile->columns; column += width) {
            piece.rows = ky_min(height, tile->rows - row), piece.columns = ky_min(width, tile->columns - column);
            for (int k = 0; k < pass->count; k++) {
                const ky_operand *operand = &pass->operands[k];
                piece.operands[k] = buffered[k] ? (ky_cursor){buffered[k], piece.columns * operand->size, operand->size}
                                    : operand->role < KY_SLOT || slots_by_row ? moved(tile->operands[k], row, column)
                                                                              : tile->operands[k];
            }
            pass->body(&piece);
            for (int k = 0; k < pass->count; k++)
                if (buffered[k])
                    stream_run(moved(tile->operands[k], row, column).at, buffered[k],
                               piece.rows * piece.operands[k].row);
        }
    AWAIT_STORES();
}
