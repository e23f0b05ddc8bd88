/* The thread pool.
 *
 * Its atomics are sequentially consistent, and on AArch64 must stay so: a store to one is followed by a load of
 * another in `help` against `parallel`, and in `await_round` against `rouse`. A job's plain fields and shares are
 * published by `open`, and its results by `inside`. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime.h"

enum {
    SPIN_NANOSECONDS = 200000, /* long enough to span the gap between calls, short enough to share cores */
    CLAIMS_PER_SHARE = 8,
    CLAIM_CYCLES = 8000, /* the least work that is worth taking from another thread, with the memory that it needs */
    HOST_DEARER = 32, /* a host's pool may be asleep, and waits for every thread, so it takes more work to pay */
};

/* A thread starts on its own share, so that it meets the same memory call after call, then helps with the others. */
typedef struct {
    _Alignas(128) _Atomic int64_t next;
    int64_t end;
} share;

/* Threads that do one job after another together: the whole pool, or a device's part of it. */
typedef struct {
    _Alignas(128) atomic_uint round;
    atomic_int open, inside;
    ky_task *task;
    const void *job;
    int64_t claim;
    int threads;
    uint64_t mode; /* the caller's floating-point mode, so that it does not matter which thread does what */
    share *shares;
} team;

static struct {
    team all;
    _Alignas(128) atomic_int taken, sleepers;
    int workers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    share shares[KY_MAX_THREADS];
} pool;

static pthread_key_t team_key; /* the device's team that a thread leads, if any */

/* Set by a program that lends us its threads, and then ours never start. It has some of them call `visit`, and waits.
 */
static void (*_Atomic host_pool)(team *group);

static void relax(void) {
#if defined __x86_64__
    __builtin_ia32_pause();
#elif defined __aarch64__
    __asm__ volatile("isb"); /* on most cores, `yield` takes no time at all */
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
    if (mode != get_mode()) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); /* which drains the pipeline */
#endif
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void back_off(unsigned spin) { spin < 2000 ? relax() : (void)sched_yield(); }

static void take_part(team *group, int thread) {
    ky_task *const task = group->task;
    const char *const job = group->job;
    const int64_t claim = group->claim, threads = group->threads;
    share *const shares = group->shares;
    for (int line = 0; line < 4; line++) __builtin_prefetch(job + 64 * line);
    for (int turn = 0; turn < threads; turn++) {
        share *own = &shares[(thread + turn) % threads];
        for (int64_t begin; (!turn || own->next < own->end) && (begin = atomic_fetch_add(&own->next, claim)) < own->end;)
            task(job, begin, ky_min(begin + claim, own->end), thread);
    }
}

/* A helper counts itself in before it looks, so a job's caller waits only for those that could have seen the job. */
static void help(team *group, int thread) {
    __builtin_prefetch(&group->shares[thread], 1);
    group->inside++;
    if (group->open && thread < group->threads) set_mode(group->mode), take_part(group, thread);
    group->inside--;
}

static unsigned await_round(unsigned seen) {
    for (const int64_t until = now() + SPIN_NANOSECONDS; now() < until;)
        for (int spin = 0; spin < 32; spin++, relax())
            if (pool.all.round != seen) return pool.all.round;
    pthread_mutex_lock(&pool.lock);
    pool.sleepers++;
    while (pool.all.round == seen) pthread_cond_wait(&pool.wake, &pool.lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.lock);
    return pool.all.round;
}

static void *work(void *number) {
    for (unsigned seen = pool.all.round;; seen = await_round(seen)) help(&pool.all, (int)(long)number);
    return 0;
}

/* Returns whether it started. Signals are left to the program's own threads. */
static int start_thread(void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t id;
    const int started = !pthread_create(&id, 0, run, argument);
    if (started) pthread_detach(id);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    return started;
}

/* A worker that cannot start is not missed: the others do its share. */
static void rouse(int workers) {
    while (pool.workers < workers && start_thread(work, (void *)(pool.workers + 1L))) pool.workers++;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.lock);
        pthread_mutex_unlock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
    }
}

/* A device's leader has its team. Any other caller that finds the pool taken has none: the cores are busy already. */
static team *engage(void) {
    if (!atomic_exchange(&pool.taken, 1)) return &pool.all;
    team *own = pthread_getspecific(team_key);
    return own && !own->open ? own : 0;
}

static void share_out(team *group, ky_task *task, const void *job, int64_t count, int threads, int claims) {
    share *const shares = group->shares;
    const int64_t claim = ky_ceil_div(count, threads * claims), mode = get_mode();
    for (int thread = 0; thread < threads; thread++) {
        atomic_store_explicit(&shares[thread].next, count * thread / threads, memory_order_relaxed);
        shares[thread].end = count * (thread + 1) / threads;
    }
    /* Last and together, since a waiting thread takes their line back whenever it can. */
    atomic_signal_fence(memory_order_seq_cst);
    group->task = task, group->job = job, group->threads = threads, group->mode = mode, group->claim = claim;
}

/* A host's thread is left as it was found. */
static void visit(team *group, int thread) {
    if (thread >= group->threads) return;
    const uint64_t own = get_mode();
    set_mode(group->mode), take_part(group, thread), set_mode(own);
}

static __attribute__((noinline)) void parallel_on_host(ky_task *task, const void *job, int64_t count, int threads) {
    if (threads < 2) return task(job, 0, count, 0);
    share shares[threads];
    team group = {.shares = shares};
    share_out(&group, task, job, count, threads, CLAIMS_PER_SHARE);
    host_pool(&group);
}

static void parallel(ky_task *task, const void *job, int64_t count, double cycles, int threads) {
    if (host_pool) return parallel_on_host(task, job, count, ky_threads_for(count, cycles / HOST_DEARER, threads));
    threads = ky_threads_for(count, cycles, threads);
    team *group = threads < 2 ? 0 : engage();
    if (!group) {
        task(job, 0, count, 0);
        return;
    }
    share_out(group, task, job, count, threads, ky_min(1 + cycles / threads / CLAIM_CYCLES, CLAIMS_PER_SHARE));
    atomic_store_explicit(&group->open, 1, memory_order_release);
    group->round++;
    if (group == &pool.all) rouse(threads - 1);
    take_part(group, 0);
    group->open = 0;
    for (unsigned spin = 0; group->inside; spin++) back_off(spin);
    if (group == &pool.all) pool.taken = 0;
}

/* A device has a seat for each of its threads, and the seats are one job of the pool. Whoever sits down first leads,
 * and the rest help until it is done. So no thread waits for one that is asleep or was never started. */
typedef struct {
    team group;
    int end; /* of its seats, which follow those of the device before */
    atomic_int seated, done;
} device;

typedef void device_work(void *job, int number);

typedef struct {
    device *devices;
    device_work *lead;
    void *job;
} seating;

static void take_seats(const void *job, int64_t begin, int64_t end, int thread) {
    const seating *all = job;
    for (device *own = all->devices; begin < end; begin++) {
        while (own->end <= begin) own++;
        const int seat = own->seated++;
        if (!seat) {
            pthread_setspecific(team_key, &own->group);
            all->lead(all->job, own - all->devices);
            pthread_setspecific(team_key, 0);
            own->done = 1;
        }
        for (unsigned seen = 0, spin = 0; !own->done; back_off(spin++))
            if (own->group.round != seen) seen = own->group.round, help(&own->group, seat), spin = 0;
    }
}

/* Does each device's work, all at the same time. That may call `parallel` for as many threads as the device's size. */
static void on_devices(device_work *lead, void *job, int count, const int64_t *sizes, int threads) {
    int seats = 0;
    for (int number = 0; number < count; number++) seats += sizes[number];
    share shares[seats];
    device devices[count];
    for (int number = 0, first = 0; number < count; first += sizes[number++])
        devices[number] = (device){.group.shares = shares + first, .end = first + sizes[number]};
    parallel(take_seats, &(seating){devices, lead, job}, seats, (double)threads * KY_THREAD_CYCLES, threads);
}

/* Also runs in the child of a fork, where the workers are gone. */
static void reset_pool(void) {
    memset(&pool, 0, sizeof pool);
    pool.all.shares = pool.shares;
    pthread_mutex_init(&pool.lock, 0);
    pthread_cond_init(&pool.wake, 0);
}

__attribute__((constructor)) static void start_threads(void) {
    reset_pool();
    pthread_atfork(0, 0, reset_pool);
    pthread_key_create(&team_key, 0);
}
