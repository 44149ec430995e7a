/* What the Cython module calls: find, stats and unscale over a list of strided tensors. */
#ifndef NG_CORE_H
#define NG_CORE_H

#include "loops.h"

/* The types with no loops of their own. NG_BYTE is any one-byte type, known by its table. */
enum { NG_LONG_DOUBLE = NG_VECTOR_TYPES, NG_BYTE, NG_I16, NG_U16, NG_I32, NG_U32, NG_I64, NG_U64 };

enum { NG_MAX_AXES = 64 };

typedef struct {
    int type;
    int size;              /* bytes in one real number */
    int parts;             /* 2 for a complex element */
    uint64_t mask, lowest; /* for find_mask, or 0 */
    int only_nan;          /* for find_byte, or -1 */
    float values[256];     /* of an NG_BYTE type */
} ng_format;

/* Strides are in bytes. `rank` is the stride of the element's index in logical order. */
typedef struct {
    int64_t extent, source, target, rank;
} ng_axis;

/* One tensor, and for unscale the tensor that it is written to. */
typedef struct {
    const ng_format *from, *to; /* `to` is NULL if nothing is written */
    const char *source;
    char *target;
    bool swap_source, swap_target;
    double factor;
    const uint8_t *byte_map; /* the unscaled form of each pattern, from and to an NG_BYTE type */
    void *owner;             /* for the caller's own use */
    int ndim;
    ng_axis *axes; /* with room for 2 * (ndim + 1) */

    /* Set by ng_plan, which also puts `axes` in memory order. */
    int run_ndim;
    ng_axis *run_axes; /* `axes`, with neighbours in memory joined */
    int64_t count;     /* elements to visit */
    int64_t repeats;   /* how often broadcasting shows each one */
    int64_t first_rank;
    bool in_order;     /* memory order is logical order */
    int64_t chunk;     /* elements per task */
    int64_t first_task;
} ng_job;

typedef struct {
    int64_t nan, pos_inf, neg_inf, zero;
    int64_t first_bad;   /* in logical order; INT64_MAX if there is none */
    double min, max;     /* min > max if no value is finite */
    double sum, big_sum; /* the total is sum + big_sum * 2**64, which cannot overflow */
    double mean;
} ng_tally;

typedef struct {
    const ng_loops *loops;
    int threads; /* the most to use, or 0 to follow OpenMP */
    /* Asked now and then during a long read, on the calling thread and outside any team. */
    int (*interrupted)(void);
} ng_settings;

enum { NG_INTERRUPTED = -1, NG_OUT_OF_MEMORY = -2 };

/* Returns whether a value is non-finite, or NG_INTERRUPTED. */
int ng_find(const ng_settings *settings, ng_job *jobs, int64_t count);
/* Never interrupted: nobody could tell which values had been scaled. */
bool ng_unscale(const ng_settings *settings, ng_job *jobs, int64_t count);
/* Returns 0, NG_INTERRUPTED or NG_OUT_OF_MEMORY. */
int ng_stats(const ng_settings *settings, ng_job *jobs, int64_t count, ng_tally *tallies);
/* The same, for each tensor's largest magnitude alone, which is Inf if any value is not finite. */
int ng_peaks(const ng_settings *settings, ng_job *jobs, int64_t count, double *peaks);

bool ng_has_openmp(void);
int ng_thread_limit(const ng_settings *settings);
int64_t ng_parallel_regions(void);
void ng_release_threads(void);
void ng_stay_serial(void);

#endif
