// Lets the CUDA source run on a CPU. Each thread of a block is a fiber, and blocks run in turn.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __launch_bounds__(threads)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

template <class To, class From>
static To bit_cast(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

static unsigned __float_as_uint(float value) { return bit_cast<unsigned>(value); }
static float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
static long long __double_as_longlong(double value) { return bit_cast<long long>(value); }
static double __longlong_as_double(long long bits) { return bit_cast<double>(bits); }
static void *__cvta_global_to_generic(unsigned long long address) { return (void *)address; }
static double __dmul_rn(double a, double b) { return a * b; }

// What the source spells in PTX. As on a GPU, a NaN result loses its sign and payload.
static float canonical(float value) { return value == value ? value : __uint_as_float(0x7FFFFFFF); }
static float times(float a, float b) { return canonical(a * b); }
static float plus(float a, float b) { return canonical(a + b); }
static float lesser(float a, float b) { return fminf(a, b); }
static float greater(float a, float b) { return fmaxf(a, b); }
static double to_double(float value) { return value; }
static float to_float(double value) { return canonical((float)value); }
static float from_half(unsigned short bits) { return canonical(bit_cast<_Float16>(bits)); }
static unsigned short to_half(float value) {
    return value == value ? bit_cast<unsigned short>((_Float16)value) : 0x7FFF;
}

// Fibers switch only at barriers, so these need no locks.
template <class T> static void atomicAdd(T *at, T value) { *at += value; }
template <class T> static void atomicOr(T *at, T value) { *at |= value; }
template <class T> static void atomicMax(T *at, T value) { *at = value > *at ? value : *at; }

namespace host {

constexpr int THREADS = 256, WARP = 32, STACK = 1 << 16;

struct Barrier { int arrived, generation; };

static jmp_buf scheduler, fibers[THREADS];
static bool finished[THREADS];
static long progress;
static Barrier block_barrier, warp_barriers[THREADS / WARP];
static unsigned long long lanes[2][THREADS];
static void (*kernel)(long long *, long long);
static long long *table, argument;

static __attribute__((noinline)) void yield() {
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

static __attribute__((noinline)) void resume(jmp_buf fiber) {
    if (!_setjmp(scheduler)) _longjmp(fiber, 1);
}

static void wait_at(Barrier &barrier, int count) {
    int generation = barrier.generation;
    progress++;
    if (++barrier.arrived == count) barrier = {0, generation + 1};
    while (barrier.generation == generation) yield();
}

// Gives every lane's value, once the whole warp has offered one.
static const unsigned long long *exchange(unsigned mask, unsigned long long value) {
    if (mask != 0xFFFFFFFF) abort();
    Barrier &barrier = warp_barriers[threadIdx.x / WARP];
    unsigned long long *slots = lanes[barrier.generation % 2];
    slots[threadIdx.x] = value;
    wait_at(barrier, WARP);
    return slots + threadIdx.x / WARP * WARP;
}

static void fiber_main() {
    for (;;) {
        yield();
        kernel(table, argument);
        finished[threadIdx.x] = true;
        progress++;
    }
}

static __attribute__((noinline)) void start_fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK), 0, STACK};
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

}  // namespace host

static void __syncthreads() { host::wait_at(host::block_barrier, host::THREADS); }

template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int distance) {
    const unsigned long long *all = host::exchange(mask, bit_cast<unsigned long long>(value));
    return bit_cast<T>(all[threadIdx.x % host::WARP ^ distance]);
}

static bool __any_sync(unsigned mask, bool value) {
    const unsigned long long *all = host::exchange(mask, value);
    for (int lane = 0; lane < host::WARP; lane++) value |= all[lane] != 0;
    return value;
}

// Returns false if some threads wait at a barrier that the others never reach.
extern "C" bool host_launch(void (*function)(long long *, long long), int blocks, long long *table,
                            long long argument) {
    static bool started;
    for (threadIdx.x = 0; !started && threadIdx.x < host::THREADS; threadIdx.x++) host::start_fiber();
    started = true;
    host::kernel = function, host::table = table, host::argument = argument;
    gridDim.x = blocks;
    // Blocks go last to first, and threads in a changing order: no order is promised.
    for (int block = blocks - 1; block >= 0; block--) {
        blockIdx.x = block;
        memset(host::finished, 0, sizeof host::finished);
        for (int running = host::THREADS, round = block; running; round++) {
            long before = host::progress;
            running = 0;
            for (int turn = 0; turn < host::THREADS; turn++) {
                threadIdx.x = round % 2 ? host::THREADS - 1 - turn : turn;
                if (!host::finished[threadIdx.x]) host::resume(host::fibers[threadIdx.x]);
                running += !host::finished[threadIdx.x];
            }
            if (host::progress == before) return false;
        }
    }
    return true;
}
