/* Any processor: the compiler maps 16-byte vectors to whatever the baseline has. */
#define NAME portable
#define WIDTH 16
#define TARGET
#include "vectors.h"

VECTOR(u16half, uint16_t, WIDTH / 2);
VECTOR(f32half, float, WIDTH / 2);

#define max_i16(a, b) MAX_BY_SELECT(i16v, a, b)
#define min_i16(a, b) MIN_BY_SELECT(i16v, a, b)
#define max_u16(a, b) MAX_BY_SELECT(u16v, a, b)
#define max_i32(a, b) MAX_BY_SELECT(i32v, a, b)
#define min_i32(a, b) MIN_BY_SELECT(i32v, a, b)
#define max_u32(a, b) MAX_BY_SELECT(u32v, a, b)
#define max_i64(a, b) MAX_BY_SELECT(i64v, a, b)
#define min_i64(a, b) MIN_BY_SELECT(i64v, a, b)
#define max_u64(a, b) MAX_BY_SELECT(u64v, a, b)

/* The difference between the exponent biases of float32 and float16, in place. */
#define REBIAS ((127 - 15) << 23)

INLINE u32v widen_u16(const char *from) {
    u16half value;
    memcpy(&value, from, sizeof value);
    return __builtin_convertvector(value, u32v);
}

INLINE f64v widen_f32(const char *from) {
    f32half value;
    memcpy(&value, from, sizeof value);
    return __builtin_convertvector(value, f64v);
}

INLINE f32v widen_f16(const char *from) {
    u32v bits = widen_u16(from);
    i32v size = (i32v)(bits & 0x7FFF);
    i32v normal = (size << 13) + REBIAS + ((size >= 0x7C00) & REBIAS);
    i32v subnormal = (i32v)(__builtin_convertvector(size, f32v) * 0x1p-24f);
    return (f32v)((u32v)SELECT(i32v, size < 0x0400, subnormal, normal) | (bits & 0x8000) << 16);
}

INLINE void store_f16(char *to, f32v value) {
    i32v size = (i32v)value & 0x7FFFFFFF;
    /* At 0.5 a float32's last place is 2**-24, so the adder itself rounds a subnormal. */
    u32v subnormal = (u32v)((f32v)size + 0.5f) - 0x3F000000;
    u32v normal = ((u32v)size - REBIAS + 0x0FFF + ((u32v)size >> 13 & 1)) >> 13;
    u32v beyond = 0x7C00 | (u32v)((size > 0x7F800000) & (0x0200 | (size >> 13 & 0x03FF)));
    u32v bits = SELECT(u32v, size < 0x38800000, subnormal, normal);
    bits = SELECT(u32v, size >= 0x47800000, beyond, bits) | ((u32v)value >> 16 & 0x8000);
    u16half narrow = __builtin_convertvector(bits, u16half);
    memcpy(to, &narrow, sizeof narrow);
}

#include "loop_bodies.h"
