/* What the parts of a library of matrix products share. There is a library for each dtype. Its first file defines
 * ROUTINE, the library's name; SIZE, the bytes in an element; and LOAD, which gives some elements as floats. */
#pragma once
#include "maths.h"
#include "runtime.h"

#if defined __AVX512F__ || defined KY_NEON
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

enum {
    STRIP = 6,               /* the rows of the result that the registers hold, */
    VECTORS = REGISTERS / 8, /* and the vectors of each */
    WIDE = VECTORS * KY_LANES,
    LINE = 16,          /* a packed right operand has so many columns side by side, all down its depth */
    PANEL = 4 * LINE,   /* the columns of the right operand that are taken at a time, */
    SLICE = 384,        /* and the most of the depth */
    PITCH = SLICE + 16, /* between packed rows of the left operand, so that they do not share cache sets */
    PACKED = -LINE,     /* as a geometry's `panel`: panels of a LINE, of which the last is padded with zeros */
    MOST_ROWS = 384,
    MOST_SUMS = MOST_ROWS * 4 * PANEL,
    FEW_ROWS = 24,
    DOT_SLICE = 4096,
};

/* See Geometry in loops/kernel.py. */
typedef struct {
    int64_t batch, rows, columns, depth;
    int64_t left_batch, left_row, left_depth, right_batch, right_depth, right_column, panel;
    int64_t inner, left_outer, right_outer, left_offset, right_offset;
} geometry;

/* The left operand's lines are its rows, and the right one's its columns. `line` is the bytes from one to the next,
 * and `step` those along the depth. One of the two is SIZE. */
typedef struct {
    const char *at;
    int64_t line, step;
} operand;

typedef enum { BY_STRIPS, BY_DOTS, BY_MULTIPLES } method;

typedef struct {
    const ky_call *call;
    const ky_services *services;
    geometry shape;
    ky_codes codes; /* if the right operand is quantised */
    method method;
    int flipped;                         /* whether it is the right operand that has few lines */
    int paired;                          /* whether a packed word holds two bfloat16s, in place of a float */
    int spills;                          /* whether the result is too large to stay cached */
    int64_t slice;                       /* of the depth */
    int64_t height, width, across, down; /* of a block, and how many there are */
    int threads, backwards;              /* whether each thread's share of the blocks is taken from its end */
    char *workspace;
    int64_t thread_bytes;
} matrix_job;

/* One task: a block of one matrix of the result. The operands start at its first lines. */
typedef struct {
    operand left, right;
    int64_t batch, row, rows, column, columns;
} block;

/* A thread's scratch. Staging for the nest's pass follows it. */
typedef struct {
    float right[SLICE * PANEL], sums[MOST_SUMS], left[MOST_ROWS * PITCH];
} scratch;

KY_INLINE ky_float32 load_floats(const char *from, int n) { return LOAD(from, n); }

KY_INLINE operand moved(operand it, int64_t lines, int64_t depth) {
    return it.at += lines * it.line + depth * it.step, it;
}

/* Runs the nest's pass on some of a block's sums. Batches follow one another down the rows. */
static void finish(const matrix_job *job, scratch *own, const block *place, float *sums, int64_t pitch, int64_t row,
                   int64_t rows, int64_t column, int64_t columns) {
    job->services->finish(job->call, (ky_cursor){(char *)sums, pitch * sizeof *sums, sizeof *sums},
                          place->batch * job->shape.rows + place->row + row, rows, place->column + column, columns,
                          (char *)(own + 1));
}
