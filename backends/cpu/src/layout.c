#include "layout.h"

#include <stdlib.h>
#include <string.h>

/* A shorter row costs less to copy than to start the loops on. */
enum { SHORTEST_DIRECT_ROW = 2048 };

/* An interrupt waits for the end of a chunk, so chunks grow only beyond 4 TiB, and then only to
 * bound the memory that stats needs. */
enum { SMALLEST_CHUNK = 128 << 10, USUAL_CHUNK = 4 << 20, FEWEST_CHUNKS = 32, MOST_CHUNKS = 1 << 20 };

/* Depends on the tensor alone, so that sums do not depend on the number of threads. */
static int64_t chunk_elements(int64_t count, int size) {
    int64_t chunk = ng_min(count / FEWEST_CHUNKS, USUAL_CHUNK / size);
    if (chunk < SMALLEST_CHUNK / size) chunk = SMALLEST_CHUNK / size;
    if (chunk < count / MOST_CHUNKS) chunk = count / MOST_CHUNKS;
    return (chunk + NG_ROUND - 1) / NG_ROUND * NG_ROUND;
}

/* The stride that decides the order of the walk: writes matter more than reads. */
static int64_t leading(const ng_job *job, const ng_axis *axis) {
    return job->to ? axis->target : axis->source;
}

static void put_in_memory_order(ng_job *job) {
    ng_axis *axes = job->axes;
    int64_t rank = 1;
    for (int i = job->ndim - 1; i >= 0; i--) {
        axes[i].rank = rank;
        rank *= axes[i].extent;
    }
    job->count = job->repeats = 1;
    job->first_rank = 0;
    job->in_order = true;

    int kept = 0;
    for (int i = 0; i < job->ndim; i++) {
        ng_axis axis = axes[i];
        if (axis.extent == 1) continue;
        if (!job->to && axis.source == 0 && axis.extent) {
            job->repeats *= axis.extent;
            continue;
        }
        job->count *= axis.extent;
        if (leading(job, &axis) < 0 && axis.extent) {
            job->source += (axis.extent - 1) * axis.source;
            if (job->to) job->target += (axis.extent - 1) * axis.target;
            job->first_rank += (axis.extent - 1) * axis.rank;
            axis = (ng_axis){axis.extent, -axis.source, -axis.target, -axis.rank};
            job->in_order = false;
        }
        int place = kept++;
        for (; place > 0 && leading(job, &axes[place - 1]) < leading(job, &axis); place--) {
            axes[place] = axes[place - 1];
            job->in_order = false;
        }
        axes[place] = axis;
    }
    if (!kept)
        axes[kept++] = (ng_axis){1, ng_element_size(job->from), job->to ? ng_element_size(job->to) : 0, 1};
    job->ndim = kept;
}

static void join_neighbours(ng_job *job) {
    ng_axis *last = job->run_axes = job->axes + job->ndim;
    *last = job->axes[0];
    for (int i = 1; i < job->ndim; i++) {
        ng_axis axis = job->axes[i];
        if (last->source == axis.source * axis.extent && last->target == axis.target * axis.extent)
            axis.extent *= last->extent;
        else
            last++;
        *last = axis;
    }
    job->run_ndim = (int)(last - job->run_axes) + 1;
}

int64_t ng_plan(ng_job *jobs, int64_t count) {
    int64_t tasks = 0;
    for (ng_job *job = jobs; job < jobs + count; job++) {
        put_in_memory_order(job);
        join_neighbours(job);
        job->first_task = tasks;
        /* For a small tensor, the divisions would take as long as the work. */
        if (job->count <= SMALLEST_CHUNK && job->count * ng_element_size(job->from) <= SMALLEST_CHUNK) {
            job->chunk = job->count;
            tasks += job->count > 0;
        } else {
            job->chunk = chunk_elements(job->count, ng_element_size(job->from));
            tasks += (job->count + job->chunk - 1) / job->chunk;
        }
    }
    return tasks;
}

static void move(ng_cursor *cursor, int axis, int64_t steps) {
    cursor->index[axis] += steps;
    cursor->source += steps * cursor->axes[axis].source;
    cursor->target += steps * cursor->axes[axis].target;
    cursor->rank += steps * cursor->axes[axis].rank;
}

void ng_seek(ng_cursor *cursor, const ng_axis *axes, int ndim, int64_t position) {
    cursor->axes = axes;
    cursor->inner = axes + ndim - 1;
    cursor->ndim = ndim;
    cursor->source = cursor->target = cursor->rank = 0;
    for (int axis = ndim - 1; axis >= 0; axis--) {
        cursor->index[axis] = 0;
        if (!position) continue;
        move(cursor, axis, position % axes[axis].extent);
        position /= axes[axis].extent;
    }
}

static inline void advance_along(ng_cursor *cursor, int axis, int64_t steps) {
    move(cursor, axis, steps);
    for (; axis > 0 && cursor->index[axis] == cursor->axes[axis].extent; axis--) {
        move(cursor, axis, -cursor->axes[axis].extent);
        move(cursor, axis - 1, 1);
    }
}

void ng_advance(ng_cursor *cursor, int64_t count) { advance_along(cursor, cursor->ndim - 1, count); }
void ng_advance_rows(ng_cursor *cursor, int64_t rows) { advance_along(cursor, cursor->ndim - 2, rows); }

static bool is_direct(const ng_job *job, int64_t stride, int size) {
    int64_t row = job->run_axes[job->run_ndim - 1].extent;
    return stride == size && (job->run_ndim == 1 || row * size >= SHORTEST_DIRECT_ROW);
}

bool ng_source_is_direct(const ng_job *job) {
    int64_t stride = job->run_axes[job->run_ndim - 1].source;
    return !job->swap_source && is_direct(job, stride, ng_element_size(job->from));
}

bool ng_target_is_direct(const ng_job *job) {
    int64_t stride = job->run_axes[job->run_ndim - 1].target;
    return !job->swap_target && is_direct(job, stride, ng_element_size(job->to));
}

static inline void copy_row(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                            int64_t count, int size) {
    if (to_stride == size && from_stride == size) {
        memcpy(to, from, count * size);
        return;
    }
#define COPY_EACH(bytes)                                              \
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++)       \
        memcpy(to + i * to_stride, from + i * from_stride, bytes);    \
    break
    switch (size) { /* A constant size makes memcpy one move. */
        case 1: COPY_EACH(1);
        case 2: COPY_EACH(2);
        case 4: COPY_EACH(4);
        case 8: COPY_EACH(8);
        default: COPY_EACH(size);
    }
}

static void swap_bytes(char *data, int64_t count, const ng_format *format) {
    char *end = data + count * ng_element_size(format);
#define SWAP_EACH(bits)                              \
    for (; data < end; data += bits / 8) {           \
        uint##bits##_t value;                        \
        memcpy(&value, data, sizeof value);          \
        value = __builtin_bswap##bits(value);        \
        memcpy(data, &value, sizeof value);          \
    }                                                \
    break
    switch (format->size) {
        case 2: SWAP_EACH(16);
        case 4: SWAP_EACH(32);
        case 8: SWAP_EACH(64);
        default:
            for (; data < end; data += format->size)
                for (char *low = data, *high = data + format->size - 1; low < high; low++, high--) {
                    char byte = *low;
                    *low = *high;
                    *high = byte;
                }
    }
}

const char *ng_read(const ng_job *job, ng_cursor *cursor, int64_t *count, char *stage) {
    if (ng_source_is_direct(job)) {
        const char *run = job->source + cursor->source;
        *count = ng_min(*count, ng_row_left(cursor));
        ng_advance(cursor, *count);
        return run;
    }
    int size = ng_element_size(job->from);
    *count = ng_min(*count, NG_STAGE / size);
    for (int64_t done = 0, row; done < *count; done += row) {
        row = ng_min(*count - done, ng_row_left(cursor));
        copy_row(stage + done * size, size, job->source + cursor->source, cursor->inner->source, row, size);
        ng_advance(cursor, row);
    }
    if (job->swap_source) swap_bytes(stage, *count, job->from);
    return stage;
}

void ng_write(const ng_job *job, ng_cursor *cursor, int64_t count, char *stage) {
    int size = ng_element_size(job->to);
    if (job->swap_target) swap_bytes(stage, count, job->to);
    for (int64_t done = 0, row; done < count; done += row) {
        row = ng_min(count - done, ng_row_left(cursor));
        copy_row(job->target + cursor->target, cursor->inner->target, stage + done * size, size, row, size);
        ng_advance(cursor, row);
    }
}
