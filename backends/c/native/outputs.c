/* Memory for large outputs. Fresh pages cost more than most kernels, so the blocks of the last few that were freed are
 * used again. NumPy takes this as an allocator (NEP 49): the arrays own their memory, and are like any other. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"

enum {
    MOST_IDLE_BLOCKS = 256,
    MEMORY_SHARE = 16, /* idle blocks hold at most this fraction of the machine's memory, */
    MOST_IDLE_BYTES = 1 << 30,
    /* and each starts at another place in its page: a store stalls the loads at the same place in other pages. */
    STAGGER = 17 * 64,
};

/* This precedes a block's data. */
typedef struct {
    _Alignas(64) void *start;
    size_t bytes;
} output_header;

static struct {
    pthread_mutex_t lock;
    output_header *blocks[MOST_IDLE_BLOCKS]; /* oldest first */
    int count;
    size_t bytes, most_bytes, made;
} idle = {PTHREAD_MUTEX_INITIALIZER};

static output_header *take_idle(int place) {
    output_header *block = idle.blocks[place];
    memmove(idle.blocks + place, idle.blocks + place + 1, (--idle.count - place) * sizeof *idle.blocks);
    idle.bytes -= block->bytes;
    return block;
}

static void *allocate_output(void *context, size_t bytes) {
    output_header *block = 0;
    pthread_mutex_lock(&idle.lock);
    for (int place = idle.count - 1; place >= 0 && !block; place--)
        if (idle.blocks[place]->bytes - bytes <= bytes / 8) block = take_idle(place);
    const size_t skipped = idle.made++ * STAGGER % 4096;
    pthread_mutex_unlock(&idle.lock);
    if (block) return block + 1;

    void *start = fresh_memory(skipped + sizeof *block + bytes);
    if (!start) return 0;
    *(block = start + skipped) = (output_header){start, bytes};
    return block + 1;
}

static void free_output(void *context, void *data, size_t bytes) {
    if (!data) return;
    output_header *block = (output_header *)data - 1;
    if (block->bytes > idle.most_bytes) return free(block->start);
    pthread_mutex_lock(&idle.lock);
    while (idle.count == MOST_IDLE_BLOCKS || idle.bytes + block->bytes > idle.most_bytes) free(take_idle(0)->start);
    idle.blocks[idle.count++] = block, idle.bytes += block->bytes;
    pthread_mutex_unlock(&idle.lock);
}

static void *allocate_zeros(void *context, size_t count, size_t size) {
    void *data = allocate_output(context, count * size);
    return data ? memset(data, 0, count * size) : 0;
}

static void *resize_output(void *context, void *old, size_t bytes) {
    void *data = allocate_output(context, bytes);
    if (data && old) memcpy(data, old, ky_min(bytes, ((output_header *)old)[-1].bytes)), free_output(context, old, 0);
    return data;
}

/* NumPy's PyDataMem_Handler. */
static const struct {
    char name[127];
    uint8_t version;
    void *context, *malloc, *calloc, *realloc, *free;
} output_allocator = {"kernelyard", 1, 0, allocate_output, allocate_zeros, resize_output, free_output};

static void lock_idle(void) { pthread_mutex_lock(&idle.lock); }
static void unlock_idle(void) { pthread_mutex_unlock(&idle.lock); }

__attribute__((constructor)) static void start_outputs(void) {
    idle.most_bytes = ky_min(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / MEMORY_SHARE, MOST_IDLE_BYTES);
    pthread_atfork(lock_idle, unlock_idle, unlock_idle);
}
