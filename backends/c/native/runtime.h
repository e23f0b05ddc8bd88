/* What the parts of the runtime share. */
#pragma once
#include "vector.h"

enum {
    KY_TILE = 8192, /* the most points in a tile */
    KY_MAX_THREADS = 256,
    KY_THREAD_CYCLES = 9000, /* the least work that pays for another thread, and for moving its data between cores */
};

typedef struct ky_call ky_call;
typedef void ky_task(const void *job, int64_t begin, int64_t end, int thread);

/* A routine, such as the one for products, is a library of its own. It reaches the runtime through this table. */
typedef struct {
    /* Runs a task over parts of 0 to `count`, on as many of `threads` as its `cycles` are worth. */
    void (*parallel)(ky_task *task, const void *job, int64_t count, double cycles, int threads);
    /* The calling thread's scratch, aligned to 64 bytes, until it asks again or its call ends; null without memory. */
    char *(*workspace)(int64_t bytes);
    void (*copy)(ky_cursor to, ky_cursor from, int64_t rows, int64_t columns, int size);
    /* Runs a nest's pass on a block of its product. */
    void (*finish)(const ky_call *call, ky_cursor block, int64_t row, int64_t rows, int64_t column, int64_t columns,
                   char *staging);
} ky_services;

/* One nest, with its numbers and buffers. */
struct ky_call {
    const ky_nest *nest;
    const int64_t *sizes, *placements, *scalars;
    const int64_t *slots; /* for each buffer of the kernel, its place in `arrays` */
    char *const *arrays;
    int64_t staging; /* the bytes that a thread needs for operands that are not dense */
    int threads;
    const ky_pass *streaming; /* the one whose outputs go past the cache, if any */
};

/* Runs a nest in place of the runtime; see libraries.py. Returns 0 if memory ran out. */
typedef int ky_routine(const ky_call *call, const ky_services *services);

KY_INLINE char *ky_buffer(const ky_call *call, int buffer) {
    return buffer < 0 ? 0 : call->arrays[call->slots[buffer]];
}
KY_INLINE const int64_t *ky_strides(const ky_call *call, const ky_operand *operand) {
    return call->placements + operand->index * (call->nest->rank + 1) + 1;
}
KY_INLINE int64_t ky_min(int64_t a, int64_t b) { return a < b ? a : b; }
KY_INLINE int64_t ky_max(int64_t a, int64_t b) { return a > b ? a : b; }
KY_INLINE int64_t ky_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
KY_INLINE int64_t ky_round_up(int64_t a, int64_t b) { return ky_ceil_div(a, b) * b; }

/* What reading a product's weights costs, as so many more rows. Small ones stay in a core's cache, as from one step of
 * a recurrent layer to the next. */
KY_INLINE int ky_reading_rows(double bytes) { return bytes > 1 << 19 ? 8 : 0; }

/* How many of `threads` a task of `count` parts is worth. */
KY_INLINE int ky_threads_for(int64_t count, double cycles, int threads) {
    if (cycles < (double)threads * KY_THREAD_CYCLES) threads = cycles / KY_THREAD_CYCLES;
    return ky_max(1, ky_min(threads, count));
}
