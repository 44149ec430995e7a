#include "team.h"

#include <stdatomic.h>
#include <time.h>

#include "layout.h"

#ifdef _OPENMP
#include <omp.h>
#endif

/* A thread may be set to flush subnormals (torch.set_flush_denormal does so to its caller
 * alone), which would make results depend on which thread took a task. */
#if defined(__x86_64__)
#include <xmmintrin.h>
enum { DEFAULT_FLOAT_MODE = 0x1F80 };
static uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before = _mm_getcsr();
    /* Setting it is slow, and the low bits only record what has happened. */
    if ((before ^ mode) >> 6) _mm_setcsr((unsigned)mode);
    return before;
}
#elif defined(__aarch64__)
enum { DEFAULT_FLOAT_MODE = 0 };
static uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr" : "=r"(before));
    if (before != mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode));
    return before;
}
#else
enum { DEFAULT_FLOAT_MODE = 0 };
static uint64_t swap_float_mode(uint64_t mode) { return mode; }
#endif

/* Each thread begins with its own stretch of the tasks, and then helps with the others'. A thread
 * so gets the part of a tensor that it had the last time, or that it wrote in a framework's own
 * parallel loop, which may still be in its core's cache. Each counter has a cache line to itself. */
typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t end;
} share;

enum { MOST_SHARES = 64 };

typedef struct {
    const ng_loops *loops;
    ng_operation operation;
    const ng_job *jobs, *end;
    share *shares;
    int share_count;
    _Atomic int64_t bytes_done;
    _Atomic bool found, leg_is_over;
} queue;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* A long read runs in legs, and asks between them whether to stop. Signal handlers run then, and
 * may fork or use OpenMP, so the team must have ended. A short read never looks at the clock. */
static const double SECONDS_PER_LEG = 0.1;
enum { BYTES_PER_LOOK_AT_CLOCK = 4 << 20 };

/* With no other thread about, the lock of an atomic addition would be a tenth of a small task. */
static inline int64_t claim(share *from, bool is_alone) {
    if (!is_alone) return from->next++;
    int64_t number = atomic_load_explicit(&from->next, memory_order_relaxed);
    atomic_store_explicit(&from->next, number + 1, memory_order_relaxed);
    return number;
}

/* Takes tasks until the leg ends, and returns the bytes that this thread got through. */
static int64_t drain(queue *shared, int first_share, bool is_alone) {
    uint64_t mode = swap_float_mode(DEFAULT_FLOAT_MODE);
    const ng_job *job = shared->jobs;
    int64_t bytes = 0, next_look = shared->operation.interruptible ? BYTES_PER_LOOK_AT_CLOCK : INT64_MAX;
    double deadline = 0;
    share *from = shared->shares + first_share;
    int shares_left = shared->share_count;
    while (!shared->leg_is_over && !(shared->operation.stop_at_true && shared->found)) {
        int64_t number = claim(from, is_alone);
        if (number >= from->end) {
            if (!--shares_left) break;
            if (++from == shared->shares + shared->share_count) from = shared->shares, job = shared->jobs;
            continue;
        }
        while (job + 1 < shared->end && job[1].first_task <= number) job++;
        int64_t start = (number - job->first_task) * job->chunk;
        ng_task task = {shared->loops, job, number, start, ng_min(job->chunk, job->count - start),
                        shared->operation.results};
        if (shared->operation.work(&task)) shared->found = true;
        bytes += task.count * ng_element_size(job->from);
        if (bytes < next_look) continue;
        next_look = bytes + BYTES_PER_LOOK_AT_CLOCK;
        if (!deadline) deadline = now() + SECONDS_PER_LEG;
        else if (now() > deadline) shared->leg_is_over = true;
    }
    swap_float_mode(mode);
    return bytes;
}

static _Atomic bool always_serial;
static _Atomic int64_t regions;

int64_t ng_parallel_regions(void) { return regions; }
void ng_stay_serial(void) { always_serial = true; }

#ifdef _OPENMP

/* Waking a thread costs more than it saves on less than this, and each needs a fair share. */
enum { LEAST_PARALLEL_BYTES = 1 << 20, LEAST_BYTES_PER_THREAD = 256 << 10 };

/* On busy cores a parallel region waits milliseconds for its slowest thread to be scheduled,
 * however small the work. So after regions that were slower than one thread would have been, we
 * stay serial for a multiple of the loss, which bounds the share of time lost.
 *
 * One loss is not enough. On idle cores too, a region loses if it must wake its threads, and a
 * pause would only send them back to sleep. The next regions may pay that debt off. */
static const double PAUSE_PER_LOSS = 20, LONGEST_PAUSE = 1.0, ASSUMED_BYTES_PER_SECOND = 10e9;

/* One caller at a time gets a team, or the teams of several Python threads would compete.
 * The flag also guards the times, which are in seconds. */
static atomic_flag team_in_use = ATOMIC_FLAG_INIT;
static double serial_until, debt;

static void account_for(double loss, double end) {
    bool was_in_debt = debt > 0;
    debt = debt + loss > 0 ? debt + loss : 0;
    if (loss <= 0 || !was_in_debt) return;
    serial_until = end + (PAUSE_PER_LOSS * debt < LONGEST_PAUSE ? PAUSE_PER_LOSS * debt : LONGEST_PAUSE);
    debt = 0;
}

static void drain_as_team(queue *shared, int threads) {
    double start = now(), own_seconds = 0;
    int64_t own_bytes = 0;
    shared->bytes_done = 0;
    regions++;
#pragma omp parallel num_threads(threads)
    {
        double joined = now();
        int64_t bytes = drain(shared, omp_get_thread_num() * shared->share_count / threads, false);
        shared->bytes_done += bytes;
        if (omp_get_thread_num() == 0) {
            own_bytes = bytes;
            own_seconds = now() - joined;
        }
    }
    double end = now();
    double alone = shared->bytes_done * (own_bytes ? own_seconds / own_bytes : 1 / ASSUMED_BYTES_PER_SECOND);
    account_for(end - start - alone, end);
}

static int threads_for(const ng_settings *settings, const ng_job *jobs, int64_t count, int64_t tasks) {
    int64_t bytes = 0;
    for (const ng_job *job = jobs; job < jobs + count; job++) bytes += job->count * ng_element_size(job->from);
    if (bytes < LEAST_PARALLEL_BYTES) return 1;
    return (int)ng_min(ng_thread_limit(settings), ng_min(tasks, bytes / LEAST_BYTES_PER_THREAD));
}

static bool try_team(queue *shared, int threads) {
    if (threads < 2 || always_serial || atomic_flag_test_and_set(&team_in_use)) return false;
    bool worthwhile = now() >= serial_until;
    if (worthwhile) drain_as_team(shared, threads);
    atomic_flag_clear(&team_in_use);
    return worthwhile;
}

bool ng_has_openmp(void) { return true; }

/* Asked on every call: torch.set_num_threads and data-loader workers change OpenMP's number. */
int ng_thread_limit(const ng_settings *settings) {
    if (always_serial) return 1;
    return settings->threads ? settings->threads : omp_get_max_threads();
}

/* A forked child inherits libgomp's record of the pool but not its threads, and the next
 * region there, ours or torch's, waits for them for ever. A process that is itself a forked
 * child may hold such a record already, and would hang here instead. */
void ng_release_threads(void) {
    if (regions && !always_serial) omp_pause_resource_all(omp_pause_soft);
}

#else

static int threads_for(const ng_settings *settings, const ng_job *jobs, int64_t count, int64_t tasks) { return 1; }
static bool try_team(queue *shared, int threads) { return false; }
bool ng_has_openmp(void) { return false; }
int ng_thread_limit(const ng_settings *settings) { return 1; }
void ng_release_threads(void) {}

#endif

int ng_run(const ng_settings *settings, ng_operation operation, const ng_job *jobs, int64_t count,
           int64_t tasks) {
    int threads = threads_for(settings, jobs, count, tasks), share_count = (int)ng_min(threads, MOST_SHARES);
    share shares[MOST_SHARES];
    for (int i = 0; i < share_count; i++) {
        atomic_init(&shares[i].next, i ? shares[i - 1].end : 0);
        shares[i].end = i + 1 < share_count ? tasks * (i + 1) / share_count : tasks;
    }
    queue shared = {settings->loops, operation, jobs, jobs + count, shares, share_count, 0, false, false};
    for (;;) {
        if (!try_team(&shared, threads)) drain(&shared, 0, true);
        if (!shared.leg_is_over) return shared.found;
        if (settings->interrupted()) return NG_INTERRUPTED;
        shared.leg_is_over = false;
    }
}
