#include "decode.h"

#include <float.h>
#include <math.h>
#include <string.h>

static double value_of_f16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? (double)(1024 + fraction) * (1 << (exponent - 1)) * 0x1p-24
                                 : fraction * 0x1p-24;
    return bits & 0x8000 ? -size : size;
}

double ng_value_of(int type, uint64_t bits) {
    if (type == NG_F16) return value_of_f16((uint16_t)bits);
    if (type == NG_F64) {
        double wide;
        memcpy(&wide, &bits, sizeof wide);
        return wide;
    }
    uint32_t word = (uint32_t)(type == NG_BF16 ? bits << 16 : bits);
    float single;
    memcpy(&single, &word, sizeof single);
    return single;
}

static double nearest_double(long double value) {
    double near = (double)value;
    if (isinf(near) && isfinite(value)) return copysign(DBL_MAX, near);
    return near == 0 && value != 0 ? copysign(DBL_TRUE_MIN, near) : near;
}

static void decode_reals(const ng_format *format, const char *data, int64_t count, double *out) {
#define DECODE_EACH(stored, expression)                             \
    for (int64_t i = 0; i < count; i++) {                           \
        stored value;                                               \
        memcpy(&value, data + i * sizeof value, sizeof value);      \
        out[i] = (double)(expression);                              \
    }                                                               \
    break
    switch (format->type) {
        case NG_F16:
        case NG_BF16: DECODE_EACH(uint16_t, ng_value_of(format->type, value));
        case NG_F32: DECODE_EACH(float, value);
        case NG_F64: DECODE_EACH(double, value);
        case NG_LONG_DOUBLE: DECODE_EACH(long double, nearest_double(value));
        case NG_BYTE: DECODE_EACH(uint8_t, format->values[value]);
        case NG_I16: DECODE_EACH(int16_t, value);
        case NG_U16: DECODE_EACH(uint16_t, value);
        case NG_I32: DECODE_EACH(int32_t, value);
        case NG_U32: DECODE_EACH(uint32_t, value);
        case NG_I64: DECODE_EACH(int64_t, value);
        case NG_U64: DECODE_EACH(uint64_t, value);
    }
}

static double magnitude(double real, double imaginary) {
    double square = real * real + imaginary * imaginary;
    if (square >= 0x1p-900 && square <= DBL_MAX) return sqrt(square);
    if (isnan(square)) return NAN;
    if (isinf(real) || isinf(imaginary)) return INFINITY;
    /* Not hypot, whose last bit differs from one library, and one device, to the next. */
    double unit = square > 1 ? 0x1p600 : 0x1p-600;
    real /= unit, imaginary /= unit;
    return fmin(sqrt(real * real + imaginary * imaginary) * unit, DBL_MAX);
}

void ng_decode(const ng_format *format, const char *data, int64_t count, double *out) {
    if (format->parts == 1) {
        decode_reals(format, data, count, out);
        return;
    }
    enum { BATCH = 128 };
    double parts[2 * BATCH];
    for (int64_t done = 0; done < count; done += BATCH) {
        int64_t batch = count - done < BATCH ? count - done : BATCH;
        decode_reals(format, data + 2 * done * format->size, 2 * batch, parts);
        for (int64_t i = 0; i < batch; i++) out[done + i] = magnitude(parts[2 * i], parts[2 * i + 1]);
    }
}
