# Whether the jobs of one call may be written in place.

include "../stretches.pxi"


cdef int are_apart(const ng_job *jobs, Py_ssize_t count) except -1:
    """Whether it is plain that no two elements, of one tensor or of two, share memory."""
    cdef Stretch one
    cdef Py_ssize_t i
    if count == 1:
        return spans_once(jobs, &one)
    cdef Stretch *spans = <Stretch *>allocated(2 * count * sizeof(Stretch))
    try:
        for i in range(count):
            if not spans_once(jobs + i, spans + i):
                return False
        return stretches_are_apart(spans, spans + count, count)
    finally:
        free(spans)


cdef bint spans_once(const ng_job *job, Stretch *span) noexcept:
    """Each axis must step over all that the axes with smaller strides reach."""
    cdef int64_t size = job.from_.size * job.from_.parts, reach, stride
    cdef int axis, other
    span.low = <uintptr_t>job.source
    span.high = span.low + size
    for axis in range(job.ndim):
        if job.axes[axis].extent == 0:
            return False
        if job.axes[axis].extent == 1:
            continue
        reach, stride = size, job.axes[axis].source
        for other in range(job.ndim):
            if other != axis and llabs(job.axes[other].source) <= llabs(stride):
                reach += llabs(job.axes[other].source) * (job.axes[other].extent - 1)
        if llabs(stride) < reach:
            return False
        if stride < 0:
            span.low += stride * (job.axes[axis].extent - 1)
        else:
            span.high += stride * (job.axes[axis].extent - 1)
    return True
