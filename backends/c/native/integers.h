/* What the parts of the integer library share. See integer_conv in ir/meanings.py for the weights' layout. */
#pragma once
#include "dots.h"

enum {
    HEADER = 2 * STEP, /* of a panel: its columns' sums, and their zero points */
    MOST_SUMS = 6144,  /* that are finished together */
};

typedef struct {
    geometry product;
    plane image;
    int64_t channels;
    plane result, window, stride, dilation, padding;
    int64_t depthwise, centred, mild;
} convolution;

typedef struct {
    const ky_call *call;
    const ky_services *services;
    const convolution *shape;
    const uint8_t *image;
    const char *weights;
    int zero;
    dot_method method;
    int64_t height, width, down, across; /* of a task, and how many there are */
    int64_t pitch;                       /* between the rows that are multiplied */
    int in_place;
    char *workspace;
    int64_t thread_bytes;
    /* An IntegerMatMul's only: */
    const uint8_t *zeros; /* of the right operand */
    int zero_step, flip;  /* what makes that operand's bytes signed */
} integer_job;

KY_INLINE ky_int32 widened(const void *bytes, int n) {
    return ky_widen_8(n == KY_LANES ? KY_WHOLE(8, bytes) : ky_load_8(bytes, n));
}

/* Each thread's scratch starts with the staging for the nest's pass. */
KY_INLINE char *staging_of(const integer_job *job, int thread) { return job->workspace + thread * job->thread_bytes; }
KY_INLINE char *scratch_of(const integer_job *job, int thread) {
    return staging_of(job, thread) + ky_round_up(job->call->staging, 64);
}

static int allocate(integer_job *job, int threads, int64_t bytes) {
    job->thread_bytes = ky_round_up(job->call->staging, 64) + ky_round_up(bytes, 64);
    return !!(job->workspace = job->services->workspace(threads * job->thread_bytes));
}
