/* Turns any shape and strides into contiguous runs that the loops can take. */
#ifndef NG_LAYOUT_H
#define NG_LAYOUT_H

#include "core.h"

/* Scattered, byte-swapped or decoded elements pass through a stage of this many bytes. */
enum { NG_STAGE = 8192 };
#define NG_STAGE_ARRAY(type, name) type name[NG_STAGE / sizeof(type)] __attribute__((aligned(64)))

static inline int ng_element_size(const ng_format *format) { return format->size * format->parts; }
static inline int64_t ng_min(int64_t a, int64_t b) { return a < b ? a : b; }

/* A position among some axes, with its offsets from the first position. */
typedef struct {
    const ng_axis *axes, *inner;
    int ndim;
    int64_t source, target, rank;
    int64_t index[NG_MAX_AXES];
} ng_cursor;

void ng_seek(ng_cursor *cursor, const ng_axis *axes, int ndim, int64_t position);
/* By no more than ng_row_left. */
void ng_advance(ng_cursor *cursor, int64_t count);

static inline int64_t ng_row_left(const ng_cursor *cursor) {
    return cursor->inner->extent - cursor->index[cursor->ndim - 1];
}

/* Past whole rows, from the start of one, by no more than ng_rows_left. */
void ng_advance_rows(ng_cursor *cursor, int64_t rows);

/* How many whole rows, of `count` elements in all or fewer, lie evenly spaced from the cursor on. */
static inline int64_t ng_rows_left(const ng_cursor *cursor, int64_t count) {
    int outer = cursor->ndim - 2;
    if (outer < 0 || cursor->index[outer + 1]) return 0;
    return ng_min(count / cursor->inner->extent, cursor->axes[outer].extent - cursor->index[outer]);
}

/* Whether the whole job is one run in native byte order, on each side. Most small tensors are. */
static inline bool ng_is_one_run(const ng_job *job) {
    return job->run_ndim == 1 && job->run_axes->source == ng_element_size(job->from) && !job->swap_source &&
           (!job->to || (job->run_axes->target == ng_element_size(job->to) && !job->swap_target));
}

/* Fills in the rest of each job, and returns the number of tasks. */
int64_t ng_plan(ng_job *jobs, int64_t count);

/* Whether a side of the job can be worked on where it lies, row by row. */
bool ng_source_is_direct(const ng_job *job);
bool ng_target_is_direct(const ng_job *job);

/* Gives the next `*count` source elements, or fewer, as one run in native byte order: in place
 * if the job allows, or else copied to `stage`. Updates `*count` and moves the cursor on. */
const char *ng_read(const ng_job *job, ng_cursor *cursor, int64_t *count, char *stage);

/* Copies a run from `stage`, which it may change, to the target, and moves the cursor on. */
void ng_write(const ng_job *job, ng_cursor *cursor, int64_t count, char *stage);

#endif
