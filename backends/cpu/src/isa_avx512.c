/* AVX-512, with the byte and word instructions. */
#if defined(__x86_64__)
#include <immintrin.h>

#define NAME avx512
#define WIDTH 64
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq")))
#include "vectors.h"

#define BINARY(type, operation, a, b) ((type)_mm512_##operation((__m512i)(a), (__m512i)(b)))
#define max_i16(a, b) BINARY(i16v, max_epi16, a, b)
#define min_i16(a, b) BINARY(i16v, min_epi16, a, b)
#define max_u16(a, b) BINARY(u16v, max_epu16, a, b)
#define max_i32(a, b) BINARY(i32v, max_epi32, a, b)
#define min_i32(a, b) BINARY(i32v, min_epi32, a, b)
#define max_u32(a, b) BINARY(u32v, max_epu32, a, b)
#define max_i64(a, b) BINARY(i64v, max_epi64, a, b)
#define min_i64(a, b) BINARY(i64v, min_epi64, a, b)
#define max_u64(a, b) BINARY(u64v, max_epu64, a, b)

INLINE __m256i load_half(const char *from) { return _mm256_loadu_si256((const __m256i *)from); }
INLINE f32v widen_f16(const char *from) { return (f32v)_mm512_cvtph_ps(load_half(from)); }
INLINE f64v widen_f32(const char *from) { return (f64v)_mm512_cvtps_pd((__m256)load_half(from)); }
INLINE u32v widen_u16(const char *from) { return (u32v)_mm512_cvtepu16_epi32(load_half(from)); }

INLINE void store_f16(char *to, f32v value) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT));
}

#include "loop_bodies.h"
#endif
