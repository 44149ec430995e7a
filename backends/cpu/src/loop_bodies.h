/* The loops, written once and compiled by each isa_*.c file for its own vectors. */

#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)
#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)

/* Runs the statement that follows for each vector of a block, with `at` as its offset and
 * `stream` as a constant. A contiguous block is read front to back, as prefetchers expect.
 * A prefetch past the end of the data is harmless. */
#define EACH_VECTOR(data, gap, span)                                                     \
    const int64_t apart = (gap) == (span) ? WIDTH : (gap);                               \
    const int64_t step = (gap) == (span) ? NG_STREAMS * WIDTH : WIDTH;                   \
    const uintptr_t ahead = (uintptr_t)(data) + ng_prefetch_distance;                    \
    for (int64_t front = 0, last = (span) / WIDTH * step; front < last; front += step)   \
        _Pragma("GCC unroll 4")                                                          \
        for (int64_t stream = 0, at = front; stream < NG_STREAMS; stream++, at += apart) \
            if (WIDTH >= 32 ? __builtin_prefetch((const void *)(ahead + at)) : (void)0, true)

/* Adding the mask's lowest bit to a full mask carries into the sign bit, and no further, so
 * 64-bit lanes serve values of every width. */
static TARGET bool find_mask(const char *data, int64_t gap, int64_t span, uint64_t mask,
                             uint64_t lowest) {
    u64v seen = {0};
    EACH_VECTOR(data, gap, span) seen |= (load(data + at) & mask) + lowest;
    return any_bit(seen, mask + lowest);
}

/* A row's last vector may overlap the one before it, so that no gap is read. */
static TARGET bool find_mask_in_rows(const char *data, int64_t stride, int64_t rows, int64_t bytes,
                                     uint64_t mask, uint64_t lowest) {
    const int64_t quarter = (rows + NG_STREAMS - 1) / NG_STREAMS, last = bytes - WIDTH;
    const int64_t ahead = (ng_prefetch_distance + bytes - 1) / bytes * stride;
    /* Where the rows do not divide by four, the streams overlap. */
    const char *streams[NG_STREAMS];
    for (int i = 0; i < NG_STREAMS; i++)
        streams[i] = data + (i * quarter < rows - quarter ? i * quarter : rows - quarter) * stride;
    u64v seen = {0};
    for (int64_t row = 0; row < quarter; row++)
        for (int64_t front = 0; front < bytes; front += WIDTH) {
            int64_t at = row * stride + (front < last ? front : last);
            _Pragma("GCC unroll 4") for (int i = 0; i < NG_STREAMS; i++) {
                if (WIDTH >= 32) __builtin_prefetch((const void *)((uintptr_t)streams[i] + at + ahead));
                seen |= (load(streams[i] + at) & mask) + lowest;
            }
        }
    return any_bit(seen, mask + lowest);
}

static TARGET bool find_byte(const char *data, int64_t gap, int64_t span, uint8_t pattern) {
    u64v seen = {0};
    EACH_VECTOR(data, gap, span) seen |= (u64v)((u8v)load(data + at) == pattern);
    return any_bit(seen, UINT64_MAX);
}

/* Two bfloat16 values share each 32-bit lane, and come apart without a shuffle. */
INLINE f32v low_bf16(u64v pairs) { return (f32v)((u32v)pairs << 16); }
INLINE f32v high_bf16(u64v pairs) { return (f32v)((u32v)pairs & 0xFFFF0000); }

/* Each adds up one vector of values, times `weight`, into lanes of the sum's type. */
INLINE f32v fold_f16(const char *from, float weight) {
    return widen_f16(from) * weight + widen_f16(from + WIDTH / 2) * weight;
}
INLINE f32v fold_bf16(const char *from, float weight) {
    return low_bf16(load(from)) * weight + high_bf16(load(from)) * weight;
}
INLINE f64v fold_f32(const char *from, double weight) {
    return widen_f32(from) * weight + widen_f32(from + WIDTH / 2) * weight;
}
INLINE f64v fold_f64(const char *from, double weight) { return (f64v)load(from) * weight; }

#define TYPE f16
#define BITS 16
#define INF 0x7C00
#define SUM f32v
#include "survey_body.h"

#define TYPE bf16
#define BITS 16
#define INF 0x7F80
#define SUM f32v
#include "survey_body.h"

#define TYPE f32
#define BITS 32
#define INF 0x7F800000
#define SUM f64v
#include "survey_body.h"

#define TYPE f64
#define BITS 64
#define INF 0x7FF0000000000000
#define SUM f64v
#include "survey_body.h"

/* The smallest float32 magnitudes, as bits, that are non-finite once stored as each type. */
enum { F16_LIMIT = 0x477FF000, F32_LIMIT = 0x7F800000 };
#define F32_SIGNS 0x8000000080000000

/* Sets the sign bit of the lanes whose magnitude is `limit` or more. */
INLINE u64v reaches(f32v value, uint32_t limit) {
    return (u64v)(((u32v)value & 0x7FFFFFFF) + (0x80000000 - limit));
}

/* To nearest even, in the high half. A NaN here came from a bfloat16, so its low half is zero
 * and nothing carries out of it. */
INLINE u32v round_to_bf16(f32v value) { return (u32v)value + 0x7FFF + ((u32v)value >> 16 & 1); }

/* Each scales one vector of source values, at offset `at`, and returns signs as `reaches`. */
INLINE u64v scale_f16_at(const char *source, char *target, int64_t at, float factor) {
    f32v first = widen_f16(source + at) * factor;
    f32v second = widen_f16(source + at + WIDTH / 2) * factor;
    store_f16(target + at, first);
    store_f16(target + at + WIDTH / 2, second);
    return reaches(first, F16_LIMIT) | reaches(second, F16_LIMIT);
}

INLINE u64v scale_bf16_at(const char *source, char *target, int64_t at, float factor) {
    u64v pairs = load(source + at);
    f32v low = low_bf16(pairs) * factor, high = high_bf16(pairs) * factor;
    u64v result = (u64v)(round_to_bf16(low) >> 16 | (round_to_bf16(high) & 0xFFFF0000));
    store(target + at, result);
    return (u64v)(((u16v)result & 0x7F80) + 0x0080);
}

INLINE u64v store_f32(char *to, f32v value) {
    store(to, (u64v)value);
    return reaches(value, F32_LIMIT);
}

INLINE u64v scale_f32_at(const char *source, char *target, int64_t at, float factor) {
    return store_f32(target + at, (f32v)load(source + at) * factor);
}

INLINE u64v scale_f64_at(const char *source, char *target, int64_t at, double factor) {
    u64v result = (u64v)((f64v)load(source + at) * factor);
    store(target + at, result);
    return (result & 0x7FF0000000000000) + 0x0010000000000000;
}

INLINE u64v master_f16_at(const char *source, char *target, int64_t at, float factor) {
    return store_f32(target + 2 * at, widen_f16(source + at) * factor) |
           store_f32(target + 2 * at + WIDTH, widen_f16(source + at + WIDTH / 2) * factor);
}

INLINE u64v master_bf16_at(const char *source, char *target, int64_t at, float factor) {
    u32v first = widen_u16(source + at) << 16, second = widen_u16(source + at + WIDTH / 2) << 16;
    return store_f32(target + 2 * at, (f32v)first * factor) |
           store_f32(target + 2 * at + WIDTH, (f32v)second * factor);
}

#define SCALE_LOOP(name, signs)                                                              \
    static TARGET bool name(const char *source, char *target, int64_t gap, int64_t span,     \
                            double factor) {                                                 \
        u64v seen = {0};                                                                     \
        EACH_VECTOR(source, gap, span) seen |= name##_at(source, target, at, factor);        \
        return any_bit(seen, signs);                                                         \
    }

SCALE_LOOP(scale_f16, F32_SIGNS)
SCALE_LOOP(scale_bf16, 0x8000800080008000)
SCALE_LOOP(scale_f32, F32_SIGNS)
SCALE_LOOP(scale_f64, 0x8000000000000000)
SCALE_LOOP(master_f16, F32_SIGNS)
SCALE_LOOP(master_bf16, F32_SIGNS)

const ng_loops PASTE(ng_loops_, NAME) = {
    .name = QUOTE(NAME),
    .find_mask = find_mask,
    .find_mask_in_rows = find_mask_in_rows,
    .find_byte = find_byte,
    .survey = {survey_f16, survey_bf16, survey_f32, survey_f64},
    .survey_carefully = {carefully_f16, carefully_bf16, carefully_f32, carefully_f64},
    .peak = {peak_f16, peak_bf16, peak_f32, peak_f64},
    .scale = {scale_f16, scale_bf16, scale_f32, scale_f64},
    .widen = {master_f16, master_bf16},
};
