/* The machine's own limits: the least work that touches every byte, four streams per thread. */
#include <stddef.h>
#include <stdint.h>

enum { STREAM = 1 << 20, BLOCK = 4 * STREAM, LINE = 64 };

#if defined(__AVX512F__)
typedef uint64_t vector __attribute__((vector_size(64), aligned(1)));
#elif defined(__AVX2__)
typedef uint64_t vector __attribute__((vector_size(32), aligned(1)));
#else
typedef uint64_t vector __attribute__((vector_size(16), aligned(1)));
#endif

/* Runs `statement` with `v` pointing to each vector of a block. With `skew` the streams are not
 * a whole number of pages apart, and with `ahead` they are prefetched. Which is best depends
 * on the processor, so the caller tries each and keeps the fastest. */
#define EACH_VECTOR(block, statement)                                              \
    for (size_t gap = STREAM - skew, at = 0; at < gap; at += LINE)                 \
        _Pragma("GCC unroll 4") for (size_t stream = 0; stream < 4; stream++) {    \
            vector *v = (vector *)(block + stream * gap + at);                     \
            if (ahead) __builtin_prefetch((char *)v + ahead);                      \
            for (size_t n = 0; n < LINE / sizeof *v; n++, v++) statement;          \
        }                                                                          \
    for (vector *v = (vector *)(block + BLOCK - 4 * skew); (char *)v < block + BLOCK; v++) statement

/* `bytes` is a multiple of BLOCK. */
uint64_t bare_read(char *data, size_t bytes, size_t skew, size_t ahead) {
    uint64_t all = 0;
#pragma omp parallel for schedule(dynamic) reduction(| : all)
    for (char *block = data; block < data + bytes; block += BLOCK) {
        vector seen = {0};
        EACH_VECTOR(block, seen |= *v);
        for (size_t lane = 0; lane < sizeof seen / sizeof all; lane++) all |= seen[lane];
    }
    return all;
}

/* `flip` is 0 when it runs, but the compiler cannot know that and must store. */
void bare_update(char *data, size_t bytes, size_t skew, size_t ahead, uint64_t flip) {
#pragma omp parallel for schedule(dynamic)
    for (char *block = data; block < data + bytes; block += BLOCK) {
        EACH_VECTOR(block, *v ^= flip);
    }
}
