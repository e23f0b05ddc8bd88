/* The places in a vector of bools that are set. */
#include "places.h"

enum { SKIPPED = 32 }; /* bools at a time, if none is set */

int ky_true_places(const ky_call *call, const ky_services *services) {
    const geometry *shape = geometry_of(call);
    const uint8_t *mask = (const uint8_t *)ky_buffer(call, call->nest->product->left);
    char *const staging = call->staging ? services->workspace(call->staging) : 0;
    if (call->staging && !staging) return 0;
    int64_t places[FINISHED + SKIPPED];
    for (int64_t done = 0, at = 0, found; done < shape->count; done += found) {
        for (found = 0; found < FINISHED && at < shape->length;) {
            const int64_t end = ky_min(at + SKIPPED, shape->length);
            uint64_t words[SKIPPED / 8] = {1};
            if (end - at == SKIPPED) __builtin_memcpy(words, mask + at, SKIPPED);
            if (!(words[0] | words[1] | words[2] | words[3])) at = end;
#pragma GCC unroll 4
            for (; at < end; at++) places[found] = at, found += mask[at] != 0;
        }
        for (; found < ky_min(FINISHED, shape->count - done); found++) places[found] = -1;
        found = ky_min(found, shape->count - done);
        services->finish(call, (ky_cursor){(char *)places, 8 * found, 8}, 0, 1, done, found, staging);
    }
    return 1;
}
