/* For the profiler: a kernel that reads the clock, and loops that find the machine's peaks. No plain call uses them. */
#include "avx_vnni.h"
#include "maths.h"
#include "runtime.h"

typedef struct {
    int64_t started, runs, nanoseconds, sums[];
} tally;

typedef struct {
    _Atomic int64_t count;
    int64_t room, spans[][3];
} span_log;

/* It is launched before and after each instruction that is timed. Before, there is no log. */
typedef struct {
    tally *tally;
    span_log *log;
    int64_t instruction, count, sizes[];
} probe_numbers;

static void read_clock(const ky_tile *tile) {
    const probe_numbers *given = (const probe_numbers *)tile->scalars;
    tally *own = given->tally;
    const int64_t time = now();
    if (!given->log) {
        own->started = time;
        return;
    }
    own->runs++, own->nanoseconds += time - own->started;
    for (int64_t k = 0; k < given->count; k++) own->sums[k] += given->sizes[k];
    const int64_t place = given->log->count++;
    if (place < given->log->room)
        memcpy(given->log->spans[place], (int64_t[]){given->instruction, own->started, time}, sizeof(int64_t[3]));
}

const ky_kernel ky_probe = {
    1, &(const ky_nest){.rank = 1, .row_axis = KY_NO_AXIS, .pass_count = 1, .passes = &(const ky_pass){read_clock}}};

/* As in profiler.py. */
typedef enum { FLOATS, BYTES, BYTES_AVX512_VNNI, BYTES_AVX_VNNI, PAIRS_AVX512_BF16, READING, COPYING } trial_kind;

typedef struct {
    int64_t kind, rounds;
    char *memory;
    int64_t bytes; /* for each thread, a multiple of 1024 */
} trial;

#if defined __x86_64__
#define IN_VECTOR "v"
#elif defined __aarch64__
#define IN_VECTOR "w"
#else
#define IN_VECTOR "m"
#endif

/* Twelve sums that do not wait for one another. The compiler must take each as needed, and as unknown. */
#define ROUNDS_OF(step)                                                                    \
    for (int64_t round = 0; round < job->rounds; round++)                                  \
    _Pragma("GCC unroll 12") for (int k = 0; k < 12; k++) {                                \
            step;                                                                          \
            __asm__ volatile("" : "+" IN_VECTOR(sums[k]), "+" IN_VECTOR(a), "+" IN_VECTOR(b)); \
        }
#define ROUNDS_OF_INSTRUCTION(name) ROUNDS_OF(__asm__(name " %2, %1, %0" : "+x"(sums[k]) : "x"(a), "x"(b)))

static void run_trial(const void *context, int64_t begin, int64_t end, int thread) {
    const trial *job = context;
    ky_float32 sums[12] = {0}, a = {0}, b = {0};
    for (; begin < end; begin++) {
        ky_float32 *const first = (ky_float32 *)(job->memory + begin * job->bytes);
        const int64_t count = job->bytes / sizeof a;
        switch (job->kind) {
        case FLOATS: ROUNDS_OF(sums[k] = ky_fma(a, b, sums[k])) break;
#if defined __AVX2__
        case BYTES: /* the quickest way without VNNI, which is exact only for some weights */
            ROUNDS_OF(ky_float32 t; __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %3, %1, %1; vpaddd %1, %0, %0"
                                            : "+x"(sums[k]), "=&x"(t)
                                            : "x"(a), "x"(b)))
            break;
#if defined __AVX512F__
        case BYTES_AVX512_VNNI: ROUNDS_OF_INSTRUCTION("vpdpbusd") break;
#if __GNUC__ >= 10 || defined __clang__
        case PAIRS_AVX512_BF16: ROUNDS_OF_INSTRUCTION("vdpbf16ps") break;
#endif
#else
        case BYTES_AVX_VNNI: ROUNDS_OF_INSTRUCTION("ky_vpdpbusd") break;
#endif
#endif
        case READING:
            for (int64_t round = 0; round < job->rounds; round++)
                for (const volatile ky_float32 *at = first; at < first + count; at += 4) at[0], at[1], at[2], at[3];
            break;
        case COPYING:
            for (int64_t round = 0; round < job->rounds; round++)
                for (volatile ky_float32 *at = first, *to = first + count / 2; to < first + count; at += 2, to += 2)
                    to[0] = at[0], to[1] = at[1];
            break;
        default: *job->memory = 1;
        }
    }
}

/* The nanoseconds that a trial takes on each of so many threads at once. It sets the first byte if it has no such. */
int64_t ky_trial(const trial *job, int64_t threads) {
    const int64_t start = now();
    parallel(run_trial, job, threads, 1e12, threads);
    return now() - start;
}
