/* Multiplies by a factor, and tells whether a written value is NaN or Inf. */
#include <math.h>
#include <string.h>

#include "layout.h"
#include "team.h"

static bool scale_by_loop(ng_scale_loop *loop, const ng_job *job, const char *source, char *target,
                          int64_t bytes) {
    int growth = job->to->size == job->from->size ? 1 : 2;
    bool found = false;
    ng_sweep sweep = ng_sweep_over(bytes);
    while (ng_next_block(&sweep))
        found |= loop(source + sweep.offset, target + growth * sweep.offset, sweep.gap, sweep.span, job->factor);
    if (sweep.end == bytes) return found;
    char tail[NG_ROUND] = {0}, result[2 * NG_ROUND];
    memcpy(tail, source + sweep.end, bytes - sweep.end);
    found |= loop(tail, result, NG_WIDEST, NG_WIDEST, job->factor);
    memcpy(target + growth * sweep.end, result, growth * (bytes - sweep.end));
    return found;
}

static bool scale_run(const ng_loops *loops, const ng_job *job, const char *source, char *target,
                      int64_t count) {
    const ng_format *format = job->from;
    int type = format->type;
    bool same = job->to->type == type, found = false;
    int64_t reals = count * format->parts;
    if (type < NG_VECTOR_TYPES && (same || type <= NG_BF16))
        return scale_by_loop(same ? loops->scale[type] : loops->widen[type], job, source, target,
                             reals * format->size);

#define SCALE_EACH(from, to, expression, test)                     \
    for (int64_t i = 0; i < reals; i++) {                          \
        from value;                                                \
        memcpy(&value, source + i * sizeof value, sizeof value);   \
        to result = (to)(expression);                              \
        memcpy(target + i * sizeof result, &result, sizeof result);\
        found |= !isfinite(test);                                  \
    }
    if (type == NG_BYTE && same) {
        SCALE_EACH(uint8_t, uint8_t, job->byte_map[value], format->values[result])
    } else if (type == NG_BYTE) {
        SCALE_EACH(uint8_t, float, format->values[value] * (float)job->factor, result)
    } else if (type == NG_F64) {
        SCALE_EACH(double, float, value * job->factor, result)
    } else if (same) {
        SCALE_EACH(long double, long double, value * job->factor, result)
    } else {
        SCALE_EACH(long double, float, value * job->factor, result)
    }
    return found;
}

/* Scattered float32 and float64 values are scaled faster one by one than through a stage. */
static bool scale_scattered(const ng_task *task) {
    const ng_job *job = task->job;
    ng_cursor cursor;
    ng_seek(&cursor, job->run_axes, job->run_ndim, task->start);
    const int64_t from = cursor.inner->source, to = cursor.inner->target;
    uint64_t seen = 0;
#define SCALE_ROW(real, word, exponent, lowest)                        \
    const real factor = (real)job->factor;                             \
    word row_seen = 0;                                                 \
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++) {      \
        real value;                                                    \
        word bits;                                                     \
        memcpy(&value, source + i * from, sizeof value);               \
        value *= factor;                                               \
        memcpy(target + i * to, &value, sizeof value);                 \
        memcpy(&bits, &value, sizeof bits);                            \
        row_seen |= (bits & exponent) + lowest;                        \
    }                                                                  \
    seen |= row_seen >> (8 * sizeof(word) - 1)
    for (int64_t left = task->count, count; (count = ng_min(left, ng_row_left(&cursor))); left -= count) {
        const char *source = job->source + cursor.source;
        char *target = job->target + cursor.target;
        if (job->from->type == NG_F32) {
            SCALE_ROW(float, uint32_t, 0x7F800000u, 0x00800000u);
        } else {
            SCALE_ROW(double, uint64_t, 0x7FF0000000000000u, 0x0010000000000000u);
        }
        ng_advance(&cursor, count);
    }
    return seen;
}

static bool is_scattered(const ng_job *job) {
    const ng_format *format = job->from;
    return job->to == format && (format->type == NG_F32 || format->type == NG_F64) && format->parts == 1 &&
           !job->swap_source && !job->swap_target && job->run_axes[job->run_ndim - 1].target != format->size;
}

/* Short rows, such as those of a slice of columns, serve as the loops' four streams. */
static bool has_short_rows(const ng_job *job) {
    const ng_axis *row = job->run_axes + job->run_ndim - 1;
    return job->to == job->from && job->from->type < NG_VECTOR_TYPES && !job->swap_source && !job->swap_target &&
           job->run_ndim > 1 && row->source == ng_element_size(job->from) && row->target == row->source &&
           row[-1].target == row[-1].source && row->extent * row->source >= NG_WIDEST &&
           !ng_source_is_direct(job);
}

static bool scale_four_rows(ng_scale_loop *loop, const char *source, char *target, int64_t stride, int64_t bytes,
                            double factor) {
    const int64_t rest = bytes % NG_WIDEST, whole = bytes - rest;
    bool found = loop(source, target, stride, whole, factor);
    if (!rest) return found;
    char ends[NG_ROUND] = {0};
    for (int i = 0; i < NG_STREAMS; i++) memcpy(ends + i * NG_WIDEST, source + i * stride + whole, rest);
    found |= loop(ends, ends, NG_WIDEST, NG_WIDEST, factor);
    for (int i = 0; i < NG_STREAMS; i++) memcpy(target + i * stride + whole, ends + i * NG_WIDEST, rest);
    return found;
}

static bool scale_short_rows(const ng_task *task) {
    const ng_job *job = task->job;
    ng_scale_loop *loop = task->loops->scale[job->from->type];
    ng_cursor cursor;
    ng_seek(&cursor, job->run_axes, job->run_ndim, task->start);
    const int64_t width = cursor.inner->extent, stride = cursor.inner[-1].source;
    bool found = false;
    for (int64_t left = task->count, count; left; left -= count) {
        const char *source = job->source + cursor.source;
        char *target = job->target + cursor.target;
        int64_t rows = ng_rows_left(&cursor, left) / NG_STREAMS * NG_STREAMS;
        count = rows ? rows * width : ng_min(left, ng_row_left(&cursor));
        for (int64_t at = 0; at < rows * stride; at += NG_STREAMS * stride)
            found |= scale_four_rows(loop, source + at, target + at, stride, width * cursor.inner->source,
                                     job->factor);
        if (rows) {
            ng_advance_rows(&cursor, rows);
        } else {
            found |= scale_run(task->loops, job, source, target, count);
            ng_advance(&cursor, count);
        }
    }
    return found;
}

static bool scale_task(const ng_task *task) {
    const ng_job *job = task->job;
    if (ng_is_one_run(job))
        return scale_run(task->loops, job, job->source + task->start * ng_element_size(job->from),
                         job->target + task->start * ng_element_size(job->to), task->count);
    if (is_scattered(job)) return scale_scattered(task);
    if (has_short_rows(job)) return scale_short_rows(task);
    bool direct = ng_target_is_direct(job), found = false;
    NG_STAGE_ARRAY(char, inputs);
    NG_STAGE_ARRAY(char, outputs);
    ng_cursor reader, writer;
    ng_seek(&reader, job->run_axes, job->run_ndim, task->start);
    ng_seek(&writer, job->run_axes, job->run_ndim, task->start);
    for (int64_t left = task->count, count; left; left -= count) {
        count = ng_min(left, direct ? ng_row_left(&writer) : NG_STAGE / ng_element_size(job->to));
        const char *run = ng_read(job, &reader, &count, inputs);
        found |= scale_run(task->loops, job, run, direct ? job->target + writer.target : outputs, count);
        if (direct) ng_advance(&writer, count);
        else ng_write(job, &writer, count, outputs);
    }
    return found;
}

bool ng_unscale(const ng_settings *settings, ng_job *jobs, int64_t count) {
    return ng_run(settings, (ng_operation){.work = scale_task}, jobs, count, ng_plan(jobs, count));
}
