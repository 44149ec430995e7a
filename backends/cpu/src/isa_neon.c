/* NEON, which every 64-bit Arm processor has. */
#if defined(__aarch64__)
#include <arm_neon.h>

#define NAME neon
#define WIDTH 16
#define TARGET
#include "vectors.h"

#define max_i16(a, b) ((i16v)vmaxq_s16((int16x8_t)(a), (int16x8_t)(b)))
#define min_i16(a, b) ((i16v)vminq_s16((int16x8_t)(a), (int16x8_t)(b)))
#define max_u16(a, b) ((u16v)vmaxq_u16((uint16x8_t)(a), (uint16x8_t)(b)))
#define max_i32(a, b) ((i32v)vmaxq_s32((int32x4_t)(a), (int32x4_t)(b)))
#define min_i32(a, b) ((i32v)vminq_s32((int32x4_t)(a), (int32x4_t)(b)))
#define max_u32(a, b) ((u32v)vmaxq_u32((uint32x4_t)(a), (uint32x4_t)(b)))
#define max_i64(a, b) MAX_BY_SELECT(i64v, a, b)
#define min_i64(a, b) MIN_BY_SELECT(i64v, a, b)
#define max_u64(a, b) MAX_BY_SELECT(u64v, a, b)

INLINE uint8x8_t load_half(const char *from) { return vld1_u8((const uint8_t *)from); }
INLINE f32v widen_f16(const char *from) { return (f32v)vcvt_f32_f16((float16x4_t)load_half(from)); }
INLINE f64v widen_f32(const char *from) { return (f64v)vcvt_f64_f32((float32x2_t)load_half(from)); }
INLINE u32v widen_u16(const char *from) { return (u32v)vmovl_u16((uint16x4_t)load_half(from)); }

INLINE void store_f16(char *to, f32v value) {
    vst1_u8((uint8_t *)to, (uint8x8_t)vcvt_f16_f32((float32x4_t)value));
}

#include "loop_bodies.h"
#endif
