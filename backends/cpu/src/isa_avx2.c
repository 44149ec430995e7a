/* AVX2 with F16C. */
#if defined(__x86_64__)
#include <immintrin.h>

#define NAME avx2
#define WIDTH 32
#define TARGET __attribute__((target("avx2,f16c")))
#include "vectors.h"

#define BINARY(type, operation, a, b) ((type)_mm256_##operation((__m256i)(a), (__m256i)(b)))
#define max_i16(a, b) BINARY(i16v, max_epi16, a, b)
#define min_i16(a, b) BINARY(i16v, min_epi16, a, b)
#define max_u16(a, b) BINARY(u16v, max_epu16, a, b)
#define max_i32(a, b) BINARY(i32v, max_epi32, a, b)
#define min_i32(a, b) BINARY(i32v, min_epi32, a, b)
#define max_u32(a, b) BINARY(u32v, max_epu32, a, b)
#define max_i64(a, b) MAX_BY_SELECT(i64v, a, b)
#define min_i64(a, b) MIN_BY_SELECT(i64v, a, b)
#define max_u64(a, b) MAX_BY_SELECT(u64v, a, b)

INLINE __m128i load_half(const char *from) { return _mm_loadu_si128((const __m128i *)from); }
INLINE f32v widen_f16(const char *from) { return (f32v)_mm256_cvtph_ps(load_half(from)); }
INLINE f64v widen_f32(const char *from) { return (f64v)_mm256_cvtps_pd((__m128)load_half(from)); }
INLINE u32v widen_u16(const char *from) { return (u32v)_mm256_cvtepu16_epi32(load_half(from)); }

INLINE void store_f16(char *to, f32v value) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT));
}

#include "loop_bodies.h"
#endif
