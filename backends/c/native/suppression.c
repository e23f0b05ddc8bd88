/* Non-maximum suppression. Each class of each image is a row. Its boxes are ranked only as far as they are needed, and
 * each is compared with a vector of the kept ones at a time. */
#include "places.h"

enum { SIDES = 4, AREA = SIDES, PARTS };

/* The scores that count, and their places. Returns how many. */
static int64_t passing(const float *scores, int64_t length, int thresholded, float threshold, list to) {
    int64_t found = 0;
    for (int64_t at = 0; at < length; at += KY_LANES) {
        const int n = ky_lanes(length - at);
        const ky_int32 bits = n == KY_LANES ? KY_WHOLE(32, scores + at) : ky_load_32(scores + at, n);
        const unsigned lanes = (thresholded ? lanes_of((ky_float32)bits > threshold) : ~0u) & ((1u << n) - 1);
        if (lanes) found = append(to, found, bits, at, lanes);
    }
    return found;
}

KY_INLINE ky_float32 larger(ky_float32 a, ky_float32 b) { return ky_select_float32(a > b, a, b); }
KY_INLINE ky_float32 smaller(ky_float32 a, ky_float32 b) { return ky_select_float32(a < b, a, b); }

/* Adds a box to the `count` that are kept, unless it overlaps one. A NaN in a box is in its area, so it never does. */
KY_INLINE int keep(float *const *kept, int64_t count, const float *box, float overlap) {
    float own[PARTS];
    for (int axis = 0; axis < 2; axis++) {
        const float a = box[axis], b = box[axis + 2];
        own[axis] = a < b ? a : b, own[axis + 2] = a < b ? b : a;
    }
    own[AREA] = (own[2] - own[0]) * (own[3] - own[1]);
    for (int64_t at = 0; at < count; at += KY_LANES) {
        ky_float32 shared = ky_splat_float32(1);
#pragma GCC unroll 2
        for (int axis = 0; axis < 2; axis++) {
            const ky_float32 start = larger(*(ky_float32 *)(kept[axis] + at), ky_splat_float32(own[axis]));
            const ky_float32 end = smaller(*(ky_float32 *)(kept[axis + 2] + at), ky_splat_float32(own[axis + 2]));
            shared *= larger(ky_splat_float32(0), end - start);
        }
        if (lanes_of(shared / (*(ky_float32 *)(kept[AREA] + at) + own[AREA] - shared) > overlap)) return 0;
    }
    for (int part = 0; part < PARTS; part++) {
        if (count % KY_LANES == 0) *(ky_float32 *)(kept[part] + count) = ky_splat_float32(__builtin_nanf(""));
        kept[part][count] = own[part];
    }
    return 1;
}

static void suppress_rows(const void *context, int64_t row, int64_t end, int thread) {
    const rows_job *job = context;
    const ky_call *call = job->call;
    const ky_product *product = call->nest->product;
    const geometry *shape = geometry_of(call);
    const int64_t length = shape->length;
    const float *scores = (const float *)ky_buffer(call, product->left);
    const float *limits = (const float *)ky_buffer(call, product->zeros);
    char *const staging = job->memory + thread * job->thread_bytes, *memory = staging + call->staging;
    const list good = take_list(&memory, length), a = take_list(&memory, length), b = take_list(&memory, length);
    uint32_t *const places = take_array(&memory, length);
    float *kept[PARTS];
    for (int part = 0; part < PARTS; part++) kept[part] = take_array(&memory, length);
    for (; row < end; row++) {
        const float *boxes = (const float *)ky_buffer(call, product->right) + row / shape->classes * length * SIDES;
        const int64_t candidates = passing(scores + row * length, length, shape->flag, limits[1], good);
        int64_t found = 0;
        for (int64_t next = 0; next < candidates && found < shape->count;) {
            const int64_t ranked = ky_min(candidates, ky_max(2 * shape->count, 6 * next));
            const uint32_t *order = top_places((const float *)good.keys, candidates, ranked, 1, a, b);
            for (; next < ranked && found < shape->count; next++) {
                places[found] = good.places[order[next]];
                found += keep(kept, found, boxes + (int64_t)places[found] * SIDES, limits[0]);
            }
        }
        finish_row(call, job->services, row, places, found, staging);
    }
}

int ky_suppression(const ky_call *call, const ky_services *services) {
    return run_rows(call, services, suppress_rows, 7 + PARTS, geometry_of(call)->length / 2. + 200);
}
