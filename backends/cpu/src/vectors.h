/* Vector types of WIDTH bytes, for the instruction set that includes this file.
 *
 * An isa_*.c file defines WIDTH and TARGET, includes this, supplies the few operations that
 * C's vector operators lack, and includes loop_bodies.h. */
#include <string.h>

#include "loops.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define VECTOR(name, lane, bytes) typedef lane name __attribute__((vector_size(bytes)))

VECTOR(u8v, uint8_t, WIDTH);
VECTOR(i16v, int16_t, WIDTH);
VECTOR(u16v, uint16_t, WIDTH);
VECTOR(i32v, int32_t, WIDTH);
VECTOR(u32v, uint32_t, WIDTH);
VECTOR(i64v, int64_t, WIDTH);
VECTOR(u64v, uint64_t, WIDTH);
VECTOR(f32v, float, WIDTH);
VECTOR(f64v, double, WIDTH);

#define LANES(vector) ((int)(sizeof(vector) / sizeof((vector)[0])))
#define SELECT(type, mask, yes, no) (((type)(mask) & (yes)) | (~(type)(mask) & (no)))
#define MAX_BY_SELECT(type, a, b) SELECT(type, (a) > (b), a, b)
#define MIN_BY_SELECT(type, a, b) SELECT(type, (a) < (b), a, b)

/* memcpy, because tensors need not be aligned. It compiles to one move. */
INLINE u64v load(const char *from) {
    u64v value;
    memcpy(&value, from, WIDTH);
    return value;
}

INLINE void store(char *to, u64v value) { memcpy(to, &value, WIDTH); }

INLINE bool any_bit(u64v value, uint64_t bits) {
    uint64_t all = 0;
    for (int lane = 0; lane < LANES(value); lane++) all |= value[lane];
    return (all & bits) != 0;
}
