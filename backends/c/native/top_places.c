/* The places of each row's least or greatest floats. */
#include "places.h"

static void rank_rows(const void *context, int64_t row, int64_t end, int thread) {
    const rows_job *job = context;
    const ky_call *call = job->call;
    const geometry *shape = geometry_of(call);
    const float *x = (const float *)ky_buffer(call, call->nest->product->left);
    char *const staging = job->memory + thread * job->thread_bytes, *memory = staging + call->staging;
    const list a = take_list(&memory, shape->length), b = take_list(&memory, shape->length);
    for (; row < end; row++) {
        const uint32_t *places = top_places(x + row * shape->length, shape->length, shape->count, shape->flag, a, b);
        finish_row(call, job->services, row, places, shape->count, staging);
    }
}

int ky_top_places(const ky_call *call, const ky_services *services) {
    const geometry *shape = geometry_of(call);
    return run_rows(call, services, rank_rows, 4, 8. * shape->length / KY_LANES + 40. * shape->count + 200);
}
