/* The machine's own limits: the least work that touches every byte, four streams per thread. */
#include <stddef.h>
#include <stdint.h>

enum { STREAM = 1 << 20, BLOCK = 4 * STREAM };

#if defined(__AVX512F__)
typedef uint64_t vector __attribute__((vector_size(64), aligned(1)));
#elif defined(__AVX2__)
typedef uint64_t vector __attribute__((vector_size(32), aligned(1)));
#else
typedef uint64_t vector __attribute__((vector_size(16), aligned(1)));
#endif

#define AT(stream) (*(vector *)(data + block + (stream) * gap + at))

/* `bytes` is a multiple of BLOCK. With `skew`, the streams are not a whole number of pages
 * apart, which suits some caches; the caller keeps whichever is faster. */
uint64_t bare_read(char *data, size_t bytes, size_t skew) {
    uint64_t all = 0;
#pragma omp parallel for schedule(dynamic) reduction(| : all)
    for (size_t block = 0; block < bytes; block += BLOCK) {
        const size_t gap = STREAM - skew;
        vector seen = {0};
        for (size_t at = 0; at < gap; at += sizeof seen) seen |= AT(0) | AT(1) | AT(2) | AT(3);
        for (size_t at = 0; at < 4 * skew; at += sizeof seen) seen |= AT(4);
        for (size_t lane = 0; lane < sizeof seen / sizeof all; lane++) all |= seen[lane];
    }
    return all;
}

/* `flip` is 0 when it runs, but the compiler cannot know that and must store. */
void bare_update(char *data, size_t bytes, size_t skew, uint64_t flip) {
#pragma omp parallel for schedule(dynamic)
    for (size_t block = 0; block < bytes; block += BLOCK) {
        const size_t gap = STREAM - skew;
        for (size_t at = 0; at < gap; at += sizeof(vector)) {
            vector a = AT(0), b = AT(1), c = AT(2), d = AT(3);
            AT(0) = a ^ flip, AT(1) = b ^ flip, AT(2) = c ^ flip, AT(3) = d ^ flip;
        }
        for (size_t at = 0; at < 4 * skew; at += sizeof(vector)) AT(4) ^= flip;
    }
}
