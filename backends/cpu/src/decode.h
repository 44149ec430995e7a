/* Element by element into float64: how stats reads the types that have no loops of their own. */
#ifndef NG_DECODE_H
#define NG_DECODE_H

#include "core.h"

/* The value of a bit pattern of one of the NG_VECTOR_TYPES, held in the low bits. */
double ng_value_of(int type, uint64_t bits);

/* A complex element gives its magnitude. Finite stays finite, and non-zero stays non-zero. */
void ng_decode(const ng_format *format, const char *data, int64_t count, double *out);

#endif
