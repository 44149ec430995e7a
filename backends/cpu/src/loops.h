/* The vector loops: what each instruction set provides, and how a run of memory is fed to them. */
#ifndef NG_LOOPS_H
#define NG_LOOPS_H

#include <stdbool.h>
#include <stdint.h>

/* Every loop reads four streams of `span` bytes whose starts are `gap` bytes apart. Four
 * distant streams keep more reads in flight than one, which is worth up to a quarter of the
 * bandwidth. `span` is a multiple of NG_WIDEST; `gap == span` is one contiguous block. */
enum { NG_STREAMS = 4, NG_WIDEST = 64, NG_ROUND = NG_STREAMS * NG_WIDEST };

/* Short enough for a block to stay in cache for a second look, for 16-bit lane counters not
 * to wrap, and for float32 lane sums to lose next to nothing. */
enum { NG_SPAN = 8192 };

/* The types that have loops of their own. */
enum { NG_F16, NG_BF16, NG_F32, NG_F64, NG_VECTOR_TYPES };

/* The figures of one block. Extremes are bit patterns, which order as integers do. */
typedef struct {
    int64_t signed_max, signed_min;
    uint64_t unsigned_max;
    int64_t zero, nan, pos_inf, neg_inf;
    double sum;
} ng_survey;

typedef bool ng_scale_loop(const char *source, char *target, int64_t gap, int64_t span, double factor);

typedef struct {
    const char *name;
    /* Whether any value has every bit of `mask` set. Both words repeat once per value. */
    bool (*find_mask)(const char *data, int64_t gap, int64_t span, uint64_t mask, uint64_t lowest);
    /* The same in `rows` rows of `bytes` each, at least NG_WIDEST, whose starts are `stride` apart. */
    bool (*find_mask_in_rows)(const char *data, int64_t stride, int64_t rows, int64_t bytes, uint64_t mask,
                              uint64_t lowest);
    bool (*find_byte)(const char *data, int64_t gap, int64_t span, uint8_t pattern);
    /* Takes every value to be finite; the sum shows if one was not. */
    void (*survey[NG_VECTOR_TYPES])(const char *data, int64_t gap, int64_t span, ng_survey *out);
    /* Counts the non-finite values, leaves them out of the rest, and sums value * weight. */
    void (*survey_carefully[NG_VECTOR_TYPES])(const char *data, int64_t gap, int64_t span,
                                              double weight, ng_survey *out);
    /* The bits of the largest magnitude, among which NaN is the greatest. */
    uint64_t (*peak[NG_VECTOR_TYPES])(const char *data, int64_t gap, int64_t span);
    /* These return whether a written value is non-finite. `widen` writes float32. */
    ng_scale_loop *scale[NG_VECTOR_TYPES];
    ng_scale_loop *widen[NG_BF16 + 1];
} ng_loops;

/* How many bytes ahead the loops prefetch. */
extern int ng_prefetch_distance;

/* The loops that this processor can run, best first, then NULL. */
const ng_loops *ng_supported_loops(int index);

/* Cuts a contiguous run into blocks. What is left, under NG_ROUND bytes, starts at `end`. */
typedef struct {
    int64_t offset, gap, span; /* the current block */
    int64_t quarter, end;
} ng_sweep;

static inline ng_sweep ng_sweep_over(int64_t bytes) {
    ng_sweep sweep = {0, 0, 0, 0, bytes - bytes % NG_ROUND};
    /* Streams a whole number of pages apart would compete for the same cache sets. */
    if (bytes >= 16 * NG_SPAN) sweep.quarter = bytes / NG_STREAMS / 4096 * 4096 - 1024;
    return sweep;
}

static inline bool ng_next_block(ng_sweep *sweep) {
    if (sweep->quarter) {
        sweep->offset += sweep->span;
        int64_t left = sweep->quarter - sweep->offset;
        if (left) {
            sweep->gap = sweep->quarter;
            sweep->span = left < NG_SPAN ? left : NG_SPAN;
            return true;
        }
        sweep->offset = NG_STREAMS * sweep->quarter;
        sweep->quarter = 0;
    } else {
        sweep->offset += NG_STREAMS * sweep->span;
    }
    int64_t left = (sweep->end - sweep->offset) / NG_STREAMS;
    sweep->gap = sweep->span = left < NG_SPAN ? left : NG_SPAN;
    return left > 0;
}

#endif
