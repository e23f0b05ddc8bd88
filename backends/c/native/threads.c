/* The thread pool, and each calling thread's scratch memory. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime.h"

enum {
    THREAD_CYCLES = 6000,      /* the least work that pays for another thread */
    SPIN_NANOSECONDS = 200000, /* long enough to span the gap between calls, short enough to share cores */
    CLAIMS_PER_SHARE = 8,
};

/* A thread starts on its own share, so that it meets the same memory call after call, then helps with the others. */
typedef struct {
    _Alignas(128) _Atomic int64_t next;
    int64_t end;
} share;

static struct {
    _Alignas(128) atomic_uint round;
    atomic_int open, inside;
    ky_task *task;
    const void *job;
    int64_t claim;
    int threads;
    uint64_t mode; /* the caller's floating-point mode, so that it does not matter which thread does what */
    _Alignas(128) atomic_int taken, sleepers;
    int workers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    share shares[KY_MAX_THREADS];
} pool;

static void relax(void) {
#if defined __x86_64__
    __builtin_ia32_pause();
#endif
}

static uint64_t get_mode(void) {
    uint64_t mode = 0;
#if defined __x86_64__
    mode = __builtin_ia32_stmxcsr();
#elif defined __aarch64__
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
#endif
    return mode;
}

static void set_mode(uint64_t mode) {
#if defined __x86_64__
    __builtin_ia32_ldmxcsr(mode);
#elif defined __aarch64__
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
#endif
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void take_part(int thread) {
    for (int turn = 0; turn < pool.threads; turn++) {
        share *own = &pool.shares[(thread + turn) % pool.threads];
        for (int64_t begin; own->next < own->end && (begin = atomic_fetch_add(&own->next, pool.claim)) < own->end;)
            pool.task(pool.job, begin, ky_min(begin + pool.claim, own->end), thread);
    }
}

static unsigned await_round(unsigned seen) {
    for (const int64_t until = now() + SPIN_NANOSECONDS; now() < until;)
        for (int spin = 0; spin < 32; spin++, relax())
            if (pool.round != seen) return pool.round;
    pthread_mutex_lock(&pool.lock);
    pool.sleepers++;
    while (pool.round == seen) pthread_cond_wait(&pool.wake, &pool.lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.lock);
    return pool.round;
}

/* A worker counts itself in before it looks, so a job's caller waits only for those that could have seen the job. */
static void *work(void *number) {
    const int thread = (int)(long)number;
    for (unsigned seen = pool.round;; seen = await_round(seen)) {
        pool.inside++;
        if (pool.open && thread < pool.threads) set_mode(pool.mode), take_part(thread);
        pool.inside--;
    }
    return 0;
}

/* Signals are left to the program's own threads. A worker that cannot start is not missed: the others do its share. */
static void hire(int workers) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t id; pool.workers < workers && !pthread_create(&id, 0, work, (void *)(pool.workers + 1L));
         pool.workers++)
        pthread_detach(id);
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void parallel(ky_task *task, const void *job, int64_t count, double cycles, int threads) {
    if (cycles < (double)threads * THREAD_CYCLES) threads = cycles / THREAD_CYCLES;
    threads = ky_min(threads, count);
    /* If another caller has the pool, the cores are busy already. */
    if (threads < 2 || atomic_exchange(&pool.taken, 1)) {
        task(job, 0, count, 0);
        return;
    }
    pool.task = task, pool.job = job, pool.threads = threads, pool.mode = get_mode();
    pool.claim = ky_ceil_div(count, threads * CLAIMS_PER_SHARE);
    for (int thread = 0; thread < threads; thread++) {
        atomic_store_explicit(&pool.shares[thread].next, count * thread / threads, memory_order_relaxed);
        pool.shares[thread].end = count * (thread + 1) / threads;
    }
    pool.open = 1;
    pool.round++;
    if (pool.workers < threads - 1) hire(threads - 1);
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.lock);
        pthread_mutex_unlock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
    }
    take_part(0);
    pool.open = 0;
    for (unsigned spin = 0; pool.inside; spin++) spin < 2000 ? relax() : (void)sched_yield();
    pool.taken = 0;
}

/* Also runs in the child of a fork, where the workers are gone. */
static void reset_pool(void) {
    memset(&pool, 0, sizeof pool);
    pthread_mutex_init(&pool.lock, 0);
    pthread_cond_init(&pool.wake, 0);
}

/* Scratch is kept between calls, because fresh pages cost more than most kernels. Its first word is its size. */
static pthread_key_t workspace_key, arena_key;

static char *reserve(pthread_key_t key, int64_t bytes) {
    int64_t *block = pthread_getspecific(key);
    if (!block || *block < bytes) {
        free(block);
        if ((block = aligned_alloc(64, 64 + ky_round_up(bytes, 64)))) *block = bytes;
        pthread_setspecific(key, block);
    }
    return block ? (char *)block + 64 : 0;
}

static char *workspace(int64_t bytes) { return reserve(workspace_key, bytes); }
static char *arena(int64_t bytes) { return reserve(arena_key, bytes); }

__attribute__((constructor)) static void start_threads(void) {
    reset_pool();
    pthread_atfork(0, 0, reset_pool);
    pthread_key_create(&workspace_key, free);
    pthread_key_create(&arena_key, free);
}
