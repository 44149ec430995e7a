/* Counts, extremes, mean and the first bad index, in one pass; or the largest magnitude alone. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "decode.h"
#include "layout.h"
#include "team.h"

static const struct {
    int size;
    uint64_t sign, inf;
} TYPES[NG_VECTOR_TYPES] = {
    [NG_F16] = {2, 0x8000, 0x7C00},
    [NG_BF16] = {2, 0x8000, 0x7F80},
    [NG_F32] = {4, 0x80000000, 0x7F800000},
    [NG_F64] = {8, 0x8000000000000000, 0x7FF0000000000000},
};

static const double BIG = 0x1p64, LARGEST_PLAIN_SUM = 0x1p950;
static const ng_tally NOTHING = {.first_bad = INT64_MAX, .min = INFINITY, .max = -INFINITY};

/* One task's progress through values of one of the NG_VECTOR_TYPES. */
typedef struct {
    const ng_loops *loops;
    const ng_job *job;
    int type;
    bool wary; /* the last block held a bad value, so the next is likely to */
    ng_tally tally;
} counter;

static bool is_bad(int type, const char *value) {
    uint16_t narrow;
    uint32_t single;
    uint64_t bits;
    switch (TYPES[type].size) {
        case 2: memcpy(&narrow, value, 2); bits = narrow; break;
        case 4: memcpy(&single, value, 4); bits = single; break;
        default: memcpy(&bits, value, 8);
    }
    return (bits & TYPES[type].inf) == TYPES[type].inf;
}

/* Lowers first_bad if one of these values, from `position` in memory order, comes before it. */
static void place_first_bad(counter *state, const char *data, int64_t position, int64_t count) {
    const ng_job *job = state->job;
    int size = TYPES[state->type].size;
    int64_t *first = &state->tally.first_bad;
    ng_cursor cursor;
    ng_seek(&cursor, job->axes, job->ndim, position);
    for (int64_t row; count; count -= row, data += row * size, ng_advance(&cursor, row)) {
        row = ng_min(count, ng_row_left(&cursor));
        int64_t rank = job->first_rank + cursor.rank, step = cursor.inner->rank;
        if (job->in_order && rank >= *first) return;
        int64_t direction = step < 0 ? -1 : 1;
        for (int64_t i = step < 0 ? row - 1 : 0; 0 <= i && i < row && rank + i * step < *first; i += direction)
            if (is_bad(state->type, data + i * size)) *first = rank + i * step;
    }
}

/* Read as signed integers, the positive floats rise with their value and the negative ones lie
 * below them all, least magnitude first. Unsigned, the most negative float is the greatest. */
static void add_extremes(ng_tally *tally, int type, const ng_survey *seen) {
    int64_t top = seen->signed_max >= 0 ? seen->signed_max : seen->signed_min;
    uint64_t bottom = seen->unsigned_max >= TYPES[type].sign ? seen->unsigned_max : (uint64_t)seen->signed_min;
    double max = ng_value_of(type, (uint64_t)top), min = ng_value_of(type, bottom);
    if (max > tally->max) tally->max = max;
    if (min < tally->min) tally->min = min;
}

/* Returns the number of non-finite values in the block. */
static int64_t count_block(counter *state, const char *data, int64_t gap, int64_t span) {
    int type = state->type;
    ng_tally *tally = &state->tally;
    ng_survey seen;
    if (!state->wary) state->loops->survey[type](data, gap, span, &seen);
    /* A sum with NaN or Inf in it is never finite. */
    if (state->wary || !isfinite(seen.sum)) state->loops->survey_carefully[type](data, gap, span, 1, &seen);

    if (fabs(seen.sum) <= LARGEST_PLAIN_SUM) {
        tally->sum += seen.sum;
    } else {
        state->loops->survey_carefully[type](data, gap, span, 1 / BIG, &seen);
        tally->big_sum += seen.sum;
    }
    tally->zero += seen.zero;
    tally->nan += seen.nan;
    tally->pos_inf += seen.pos_inf;
    tally->neg_inf += seen.neg_inf;
    int64_t bad = seen.nan + seen.pos_inf + seen.neg_inf;
    if (bad * TYPES[type].size < NG_STREAMS * span) add_extremes(tally, type, &seen);
    return bad;
}

static void count_run(counter *state, const char *data, int64_t position, int64_t count) {
    int size = TYPES[state->type].size;
    ng_sweep sweep = ng_sweep_over(count * size);
    while (ng_next_block(&sweep)) {
        state->wary = count_block(state, data + sweep.offset, sweep.gap, sweep.span) > 0;
        for (int stream = 0; state->wary && stream < NG_STREAMS; stream++) {
            int64_t at = sweep.offset + stream * sweep.gap;
            place_first_bad(state, data + at, position + at / size, sweep.span / size);
        }
    }
    int64_t left = count - sweep.end / size, padding = NG_ROUND / size - left;
    if (!left) return;

    /* Padded with NaN, which leaves every figure but its own count alone. */
    char tail[NG_ROUND];
    memset(tail, 0xFF, sizeof tail);
    memcpy(tail, data + sweep.end, left * size);
    state->wary = true;
    state->wary = count_block(state, tail, NG_WIDEST, NG_WIDEST) > padding;
    state->tally.nan -= padding;
    if (state->wary) place_first_bad(state, tail, position + count - left, left);
}

static ng_tally tally_of(const ng_task *task) {
    const ng_job *job = task->job;
    bool decoded = job->from->type >= NG_VECTOR_TYPES || job->from->parts > 1;
    counter state = {task->loops, job, decoded ? NG_F64 : job->from->type, false, NOTHING};

    NG_STAGE_ARRAY(char, stage);
    NG_STAGE_ARRAY(double, values);
    ng_cursor cursor;
    ng_seek(&cursor, job->run_axes, job->run_ndim, task->start);
    for (int64_t done = 0, count; (count = task->count - done); done += count) {
        if (decoded) count = ng_min(count, sizeof values / sizeof *values);
        const char *run = ng_read(job, &cursor, &count, stage);
        if (decoded) ng_decode(job->from, run, count, values);
        count_run(&state, decoded ? (const char *)values : run, task->start + done, count);
    }
    return state.tally;
}

static bool count_task(const ng_task *task) {
    ((ng_tally *)task->results)[task->number] = tally_of(task);
    return false;
}

/* In task order, whichever threads did the work. */
static ng_tally combine(const ng_job *job, const ng_tally *part, const ng_tally *end) {
    ng_tally all = NOTHING;
    for (; part < end; part++) {
        all.nan += part->nan;
        all.pos_inf += part->pos_inf;
        all.neg_inf += part->neg_inf;
        all.zero += part->zero;
        all.first_bad = ng_min(all.first_bad, part->first_bad);
        if (part->min < all.min) all.min = part->min;
        if (part->max > all.max) all.max = part->max;
        all.sum += part->sum;
        all.big_sum += part->big_sum;
    }
    int64_t finite = job->count - all.nan - all.pos_inf - all.neg_inf;
    /* Rounding can carry a mean just past the extremes, and so past the largest float. */
    if (finite) all.mean = fmax(all.min, fmin(all.max, all.sum / finite + all.big_sum / finite * BIG));
    all.nan *= job->repeats;
    all.pos_inf *= job->repeats;
    all.neg_inf *= job->repeats;
    all.zero *= job->repeats;
    return all;
}

int ng_stats(const ng_settings *settings, ng_job *jobs, int64_t count, ng_tally *tallies) {
    int64_t tasks = ng_plan(jobs, count);
    ng_tally *parts = malloc((tasks + 1) * sizeof *parts);
    if (!parts) return NG_OUT_OF_MEMORY;
    ng_operation operation = {.work = count_task, .interruptible = true, .results = parts};
    int status = ng_run(settings, operation, jobs, count, tasks);
    for (int64_t i = 0; i < count && status != NG_INTERRUPTED; i++) {
        int64_t end = i + 1 < count ? jobs[i + 1].first_task : tasks;
        tallies[i] = combine(&jobs[i], parts + jobs[i].first_task, parts + end);
    }
    free(parts);
    return status;
}

static double peak_of_run(const ng_loops *loops, int type, const char *data, int64_t bytes) {
    char tail[NG_ROUND] = {0};
    ng_sweep sweep = ng_sweep_over(bytes);
    memcpy(tail, data + sweep.end, bytes - sweep.end);
    uint64_t peak = sweep.end < bytes ? loops->peak[type](tail, NG_WIDEST, NG_WIDEST) : 0;
    while (ng_next_block(&sweep)) {
        uint64_t own = loops->peak[type](data + sweep.offset, sweep.gap, sweep.span);
        if (own > peak) peak = own;
    }
    return peak >= TYPES[type].inf ? INFINITY : ng_value_of(type, peak);
}

static bool peak_task(const ng_task *task) {
    const ng_job *job = task->job;
    const ng_format *format = job->from;
    double *peak = (double *)task->results + task->number;
    if (format->type < NG_VECTOR_TYPES && format->parts == 1 && ng_is_one_run(job)) {
        const char *run = job->source + task->start * format->size;
        *peak = peak_of_run(task->loops, format->type, run, task->count * format->size);
    } else {
        ng_tally all = tally_of(task);
        *peak = all.first_bad != INT64_MAX ? INFINITY : fmax(-all.min, all.max);
    }
    return false;
}

int ng_peaks(const ng_settings *settings, ng_job *jobs, int64_t count, double *peaks) {
    int64_t tasks = ng_plan(jobs, count);
    double *parts = malloc((tasks + 1) * sizeof *parts);
    if (!parts) return NG_OUT_OF_MEMORY;
    ng_operation operation = {.work = peak_task, .interruptible = true, .results = parts};
    int status = ng_run(settings, operation, jobs, count, tasks);
    for (int64_t i = 0, task = 0; i < count && status != NG_INTERRUPTED; i++) {
        int64_t end = i + 1 < count ? jobs[i + 1].first_task : tasks;
        for (peaks[i] = 0; task < end; task++) peaks[i] = fmax(peaks[i], parts[task]);
    }
    free(parts);
    return status;
}
