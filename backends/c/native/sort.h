/* Sorts a row of keys: quicksort without unpredictable branches, and heapsort wherever that goes too deep. */
#pragma once
#include "vector.h"

#define KY_SORTING static KY_OPTIMISED __attribute__((unused))

KY_SORTING void ky_sift_down(uint64_t *heap, int64_t length, int64_t at, uint64_t key) {
    for (int64_t child; (child = 2 * at + 1) < length; heap[at] = heap[child], at = child) {
        child += child + 1 < length && heap[child] < heap[child + 1];
        if (heap[child] <= key) break;
    }
    heap[at] = key;
}

KY_SORTING void ky_heapsort(uint64_t *keys, int64_t length) {
    for (int64_t at = length / 2; at--;) ky_sift_down(keys, length, at, keys[at]);
    while (--length > 0) {
        const uint64_t last = keys[length];
        keys[length] = keys[0];
        ky_sift_down(keys, length, 0, last);
    }
}

/* Puts a pivot in its final place, with the lesser keys before it, and returns that place. */
KY_SORTING int64_t ky_partition(uint64_t *keys, int64_t length) {
    uint64_t *a = keys + length / 4, *b = keys + length / 2, *c = keys + (length - length / 4), *split = keys;
    uint64_t *median = (*a < *b) == (*b < *c) ? b : (*a < *b) == (*a < *c) ? c : a, *last = keys + length - 1;
    const uint64_t pivot = *median;
    *median = *last;
    for (uint64_t *at = keys; at < last; at++) {
        const uint64_t key = *at;
        *at = *split, *split = key, split += key < pivot;
    }
    *last = *split, *split = pivot;
    return split - keys;
}

/* Only the first `count` places need end up in order. */
KY_SORTING void ky_quicksort(uint64_t *keys, int64_t length, int64_t count, int depth) {
    while (length > 12 && count > 0) {
        if (!depth--) return ky_heapsort(keys, length);
        const int64_t split = ky_partition(keys, length);
        if (count > split + 1) ky_quicksort(keys + split + 1, length - split - 1, count - split - 1, depth);
        length = split;
    }
    for (int64_t next = 1; next < length && count > 0; next++) {
        const uint64_t key = keys[next];
        int64_t at = next;
        for (; at && keys[at - 1] > key; at--) keys[at] = keys[at - 1];
        keys[at] = key;
    }
}

KY_SORTING void ky_sort_least(uint64_t *keys, int64_t length, int64_t count) {
    ky_quicksort(keys, length, count, 2 * (64 - __builtin_clzll(length | 1)) + 8);
}

/* Copies the keys that may be among the `count` least, and returns how many: at most `room`, which is more than that.
 * Each time that the room is full, it is sorted, and the last of the least becomes the limit for the rest. */
KY_SORTING int64_t ky_shortlist(uint64_t *to, const uint64_t *from, int64_t length, int64_t count, int64_t room) {
    __builtin_memmove(to, from, room * 8);
    for (const uint64_t *at = from + room, *end = from + length;;) {
        ky_sort_least(to, room, count);
        const uint64_t limit = to[count - 1];
        for (int64_t filled = count; filled < room; to[filled++] = *at++) {
            while (end - at >= 4 && at[0] >= limit && at[1] >= limit && at[2] >= limit && at[3] >= limit) at += 4;
            while (at < end && *at >= limit) at++;
            if (at == end) return filled;
        }
    }
}

/* The `count` least keys in order, and then zeros. The two rows may be the same. */
KY_SORTING void ky_sort(void *to, const void *from, int64_t length, int64_t count) {
    uint64_t *keys = to;
    count = count < 0 ? 0 : count < length ? count : length;
    if (count && count < length / 64)
        ky_sort_least(keys, ky_shortlist(keys, from, length, count, 3 * count), count);
    else
        ky_sort_least(__builtin_memmove(to, from, length * 8), length, count);
    __builtin_memset(keys + count, 0, (length - count) * 8);
}
