/* Is any value NaN or Inf? */
#include <math.h>
#include <string.h>

#include "layout.h"
#include "team.h"

static bool find_in_block(const ng_loops *loops, const ng_format *format, const char *data,
                          int64_t gap, int64_t span) {
    if (format->mask) return loops->find_mask(data, gap, span, format->mask, format->lowest);
    return loops->find_byte(data, gap, span, (uint8_t)format->only_nan);
}

static bool find_in_long_doubles(const char *data, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += sizeof(long double)) {
        long double value;
        memcpy(&value, data + at, sizeof value);
        if (!isfinite(value)) return true;
    }
    return false;
}

static bool find_in_run(const ng_loops *loops, const ng_format *format, const char *data, int64_t bytes) {
    if (format->type == NG_LONG_DOUBLE) return find_in_long_doubles(data, bytes);
    ng_sweep sweep = ng_sweep_over(bytes);
    while (ng_next_block(&sweep))
        if (find_in_block(loops, format, data + sweep.offset, sweep.gap, sweep.span)) return true;
    if (sweep.end == bytes) return false;
    char tail[NG_ROUND] = {0}; /* Zero bits are finite in every format. */
    memcpy(tail, data + sweep.end, bytes - sweep.end);
    return find_in_block(loops, format, tail, NG_WIDEST, NG_WIDEST);
}

/* Elements that lie close together share their cache lines with the gaps between them, and it is
 * faster to read the gaps too than to pick the elements out. */
enum { WIDEST_STRIDE_READ_WHOLE = 32, SHORTEST_ROW_READ_WHOLE = 64 };

static bool can_read_gaps(const ng_job *job) {
    const ng_axis *row = job->run_axes + job->run_ndim - 1;
    return row->source > ng_element_size(job->from) && row->source <= WIDEST_STRIDE_READ_WHOLE &&
           row->extent >= SHORTEST_ROW_READ_WHOLE && !job->swap_source &&
           !(row->source & (job->from->size - 1)) && job->from->type != NG_LONG_DOUBLE;
}

/* Moves past the rows that are clean with their gaps, and returns how many elements are left. */
static int64_t skip_clean_rows(const ng_task *task, ng_cursor *cursor) {
    const ng_job *job = task->job;
    int64_t left = task->count;
    for (int64_t count; (count = ng_min(left, ng_row_left(cursor))); left -= count) {
        int64_t bytes = (count - 1) * cursor->inner->source + ng_element_size(job->from);
        if (find_in_run(task->loops, job->from, job->source + cursor->source, bytes)) break;
        ng_advance(cursor, count);
    }
    return left;
}

/* Rows that are too short for the loops over a run, such as those of a slice of columns. */
static bool has_short_rows(const ng_job *job) {
    const ng_axis *row = job->run_axes + job->run_ndim - 1;
    return job->from->mask && !job->swap_source && row->source == ng_element_size(job->from) &&
           row->extent * row->source >= NG_WIDEST && !ng_source_is_direct(job);
}

static bool find_in_short_rows(const ng_task *task, ng_cursor *cursor) {
    const ng_format *format = task->job->from;
    const int64_t width = cursor->inner->extent, size = ng_element_size(format);
    for (int64_t left = task->count, count; left; left -= count) {
        const char *data = task->job->source + cursor->source;
        int64_t rows = ng_rows_left(cursor, left);
        count = rows ? rows * width : ng_min(left, ng_row_left(cursor));
        if (rows ? task->loops->find_mask_in_rows(data, cursor->inner[-1].source, rows, width * size,
                                                  format->mask, format->lowest)
                 : find_in_run(task->loops, format, data, count * size))
            return true;
        if (rows) ng_advance_rows(cursor, rows);
        else ng_advance(cursor, count);
    }
    return false;
}

static bool find_in_task(const ng_task *task) {
    const ng_job *job = task->job;
    const ng_format *format = job->from;
    if (!format->mask && format->only_nan < 0 && format->type != NG_LONG_DOUBLE) return false;

    const int size = ng_element_size(format);
    if (ng_is_one_run(job))
        return find_in_run(task->loops, format, job->source + task->start * size, task->count * size);

    NG_STAGE_ARRAY(char, stage);
    ng_cursor cursor;
    ng_seek(&cursor, job->run_axes, job->run_ndim, task->start);
    if (has_short_rows(job)) return find_in_short_rows(task, &cursor);
    int64_t left = can_read_gaps(job) ? skip_clean_rows(task, &cursor) : task->count;
    for (int64_t count; (count = left); left -= count) {
        const char *run = ng_read(job, &cursor, &count, stage);
        if (find_in_run(task->loops, format, run, count * size)) return true;
    }
    return false;
}

int ng_find(const ng_settings *settings, ng_job *jobs, int64_t count) {
    ng_operation operation = {.work = find_in_task, .stop_at_true = true, .interruptible = true};
    return ng_run(settings, operation, jobs, count, ng_plan(jobs, count));
}
