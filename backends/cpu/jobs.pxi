# The jobs of one call, as the C core takes them.

cdef enum:
    OWN_AXES = 12


cdef class Jobs:
    """It holds whatever keeps the jobs' memory alive, until the call ends."""

    cdef ng_job *jobs
    cdef ng_axis *axes
    cdef Py_ssize_t count, capacity, axes_used, axes_capacity
    cdef int64_t bytes  # Exact up to MOST_BYTES_WITH_GIL.
    cdef bint keeps_gil
    cdef object first_held
    cdef list others_held
    # Room for one tensor, which spares most calls any allocation.
    cdef ng_job own_job
    cdef ng_axis own_axes[OWN_AXES]

    def __cinit__(self):
        self.jobs, self.capacity = &self.own_job, 1
        self.axes, self.axes_capacity = self.own_axes, OWN_AXES

    def __dealloc__(self):
        if self.jobs != &self.own_job:
            free(self.jobs)
        if self.axes != self.own_axes:
            free(self.axes)

    cdef int hold(self, owner) except -1:
        if self.first_held is None:
            self.first_held = owner
        elif self.others_held is None:
            self.others_held = [owner]
        else:
            self.others_held.append(owner)
        return 0

    @cython.final
    cdef int reserve(self, Py_ssize_t jobs, Py_ssize_t axes) except -1:
        """Room for so many more."""
        cdef Py_ssize_t room
        if self.count + jobs > self.capacity:
            room = max(self.count + jobs, 4 * self.capacity)
            self.jobs = <ng_job *>moved(self.jobs, self.count, room, sizeof(ng_job), &self.own_job)
            self.capacity = room
        if self.axes_used + axes > self.axes_capacity:
            room = max(self.axes_used + axes, 4 * self.axes_capacity)
            self.axes = <ng_axis *>moved(self.axes, self.axes_used, room, sizeof(ng_axis), self.own_axes)
            self.axes_capacity = room
        return 0

    @cython.final
    cdef ng_job *add(self, NativeFormat native, const void *data, int ndim) except NULL:
        """The caller fills in the axes, before it adds another job."""
        cdef Py_ssize_t needed = 2 * (ndim + 1)
        if ndim > NG_MAX_AXES:
            raise ValueError(f"a tensor has {ndim} axes, and the limit is {NG_MAX_AXES}")
        self.reserve(1, needed)
        cdef ng_job *job = self.jobs + self.count
        # Not memset, which is slow to start. ng_plan fills in the rest.
        job.to, job.target, job.byte_map, job.owner = NULL, NULL, NULL, NULL
        job.swap_source, job.swap_target, job.factor = False, False, 1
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
        self.hold(buffer)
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
            size = job.from_.size * job.from_.parts
            for axis in range(job.ndim):
                size = min(size, MOST_BYTES_WITH_GIL + 1) * min(job.axes[axis].extent, MOST_BYTES_WITH_GIL + 1)
            self.bytes += min(size, MOST_BYTES_WITH_GIL + 1)
        self.keeps_gil = self.bytes < LEAST_BYTES_WITHOUT_GIL

    cdef int find(self, const ng_settings *settings) except -1:
        cdef int found
        if self.keeps_gil:
            return ng_find(settings, self.jobs, self.count)
        with nogil:
            found = ng_find(settings, self.jobs, self.count)
        return found

    cdef bint unscale(self, const ng_settings *settings) noexcept:
        if self.keeps_gil:
            return ng_unscale(settings, self.jobs, self.count)
        with nogil:
            return ng_unscale(settings, self.jobs, self.count)

    cdef list tallies(self, const ng_settings *settings):
        """What ``result`` makes of each job's."""
        cdef ng_tally *tallies = <ng_tally *>allocated((self.count + 1) * sizeof(ng_tally))
        cdef int status
        cdef Py_ssize_t i
        try:
            if self.keeps_gil:
                status = ng_stats(settings, self.jobs, self.count, tallies)
            else:
                with nogil:
                    status = ng_stats(settings, self.jobs, self.count, tallies)
            if status == NG_OUT_OF_MEMORY:
                raise MemoryError
            return [self.result(i, fields_of(self.jobs + i, tallies + i)) for i in range(self.count)]
        finally:
            free(tallies)

    cdef list peaks(self, const ng_settings *settings):
        cdef double *peaks = <double *>allocated((self.count + 1) * sizeof(double))
        cdef int status
        try:
            if self.keeps_gil:
                status = ng_peaks(settings, self.jobs, self.count, peaks)
            else:
                with nogil:
                    status = ng_peaks(settings, self.jobs, self.count, peaks)
            if status == NG_OUT_OF_MEMORY:
                raise MemoryError
            return [peak for peak in peaks[:self.count]]
        finally:
            free(peaks)

    cdef object result(self, Py_ssize_t number, tuple tally):
        return tally


cdef void *allocated(size_t size) except NULL:
    cdef void *memory = malloc(size)
    if not memory:
        raise MemoryError
    return memory


cdef void *moved(void *memory, size_t used, size_t room, size_t size, const void *unallocated) except NULL:
    cdef void *larger = memcpy(allocated(room * size), memory, used * size)
    if memory != unallocated:
        free(memory)
    return larger


cdef tuple fields_of(const ng_job *job, const ng_tally *tally):
    """Those of a Tally."""
    low = high = mean = first_bad = None
    if tally.min <= tally.max:
        low, high, mean = tally.min, tally.max, tally.mean
    if tally.first_bad != INT64_MAX:
        first_bad = tally.first_bad
    numel = job.count * job.repeats
    return numel, tally.nan, tally.pos_inf, tally.neg_inf, tally.zero, low, high, mean, first_bad
