# The jobs of one call, as the C core takes them.

cdef class Jobs:
    """It holds whatever keeps the jobs' memory alive, until the call ends."""

    cdef ng_job *jobs
    cdef ng_axis *axes
    cdef Py_ssize_t count, capacity, axes_used, axes_capacity
    cdef int64_t bytes
    cdef list held

    def __cinit__(self):
        self.held = []

    def __dealloc__(self):
        free(self.jobs)
        free(self.axes)

    cdef ng_job *add(self, NativeFormat native, const void *data, int ndim) except NULL:
        """The caller fills in the axes, before it adds another job."""
        cdef Py_ssize_t needed = 2 * (ndim + 1)
        if ndim > NG_MAX_AXES:
            raise ValueError(f"a tensor has {ndim} axes, and the limit is {NG_MAX_AXES}")
        if self.count == self.capacity:
            self.capacity = 4 * self.capacity + 1
            self.jobs = <ng_job *>grown(self.jobs, self.capacity * sizeof(ng_job))
        if self.axes_used + needed > self.axes_capacity:
            self.axes_capacity = 4 * self.axes_capacity + needed
            self.axes = <ng_axis *>grown(self.axes, self.axes_capacity * sizeof(ng_axis))
        cdef ng_job *job = self.jobs + self.count
        memset(job, 0, sizeof(ng_job))
        job.from_ = &native.c
        job.source = <const char *>data
        job.ndim = ndim
        job.axes = self.axes + self.axes_used
        self.count += 1
        self.axes_used += needed
        return job

    cdef int add_buffer(self, buffer, NativeFormat native) except -1:
        cdef int axis
        shape, strides = buffer.shape, buffer.strides
        cdef ng_job *job = self.add(native, <void *><uintptr_t>buffer.address, len(shape))
        job.swap_source = buffer.swapped
        for axis in range(job.ndim):
            job.axes[axis] = ng_axis(shape[axis], strides[axis], 0, 0)
        self.held.append(buffer)
        return 0

    cdef void seal(self) noexcept:
        """Growing may have moved the axes."""
        cdef ng_axis *axes = self.axes
        cdef ng_job *job
        cdef int64_t size
        cdef int axis
        for job in self.jobs[:self.count]:
            job.axes = axes
            axes += 2 * (job.ndim + 1)
            size = job.from_.size
            for axis in range(job.ndim):
                size = min(size, LEAST_BYTES_WITHOUT_GIL) * min(job.axes[axis].extent, LEAST_BYTES_WITHOUT_GIL)
            self.bytes += size

    cdef int find(self, const ng_settings *settings) except -1:
        cdef int found
        if self.bytes < LEAST_BYTES_WITHOUT_GIL:
            return ng_find(settings, self.jobs, self.count)
        with nogil:
            found = ng_find(settings, self.jobs, self.count)
        return found

    cdef bint unscale(self, const ng_settings *settings) noexcept:
        if self.bytes < LEAST_BYTES_WITHOUT_GIL:
            return ng_unscale(settings, self.jobs, self.count)
        with nogil:
            return ng_unscale(settings, self.jobs, self.count)

    cdef list tallies(self, const ng_settings *settings):
        """The fields of a Tally, for each job."""
        cdef ng_tally *tallies = <ng_tally *>grown(NULL, (self.count + 1) * sizeof(ng_tally))
        cdef int status
        cdef Py_ssize_t i
        try:
            if self.bytes < LEAST_BYTES_WITHOUT_GIL:
                status = ng_stats(settings, self.jobs, self.count, tallies)
            else:
                with nogil:
                    status = ng_stats(settings, self.jobs, self.count, tallies)
            if status == NG_OUT_OF_MEMORY:
                raise MemoryError
            return [fields_of(self.jobs + i, tallies + i) for i in range(self.count)]
        finally:
            free(tallies)


cdef void *grown(void *memory, size_t size) except NULL:
    memory = realloc(memory, size)
    if not memory:
        raise MemoryError
    return memory


cdef tuple fields_of(const ng_job *job, const ng_tally *tally):
    low = high = mean = first_bad = None
    if tally.min <= tally.max:
        low, high, mean = tally.min, tally.max, tally.mean
    if tally.first_bad != INT64_MAX:
        first_bad = tally.first_bad
    numel = job.count * job.repeats
    return numel, tally.nan, tally.pos_inf, tally.neg_inf, tally.zero, low, high, mean, first_bad
