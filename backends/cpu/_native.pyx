# cython: language_level=3, auto_pickle=False
"""Turns Buffers into jobs for the C core, and runs them with the GIL released."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free, getenv
from libc.string cimport memcpy, memset, strcmp


cdef extern from "Python.h":
    # Declared with no `except`, so that a handler's exception stays set while the core unwinds.
    int PyErr_CheckSignals()


cdef extern from "core.h" nogil:
    enum:
        NG_F16, NG_BF16, NG_F32, NG_F64, NG_LONG_DOUBLE, NG_BYTE
        NG_I16, NG_U16, NG_I32, NG_U32, NG_I64, NG_U64
        NG_MAX_AXES, NG_OUT_OF_MEMORY

    ctypedef struct ng_loops:
        const char *name

    ctypedef struct ng_format:
        int type, size, parts, only_nan
        uint64_t mask, lowest
        float values[256]

    ctypedef struct ng_axis:
        int64_t extent, source, target, rank

    ctypedef struct ng_job:
        const ng_format *from_ "from"
        const ng_format *to
        const char *source
        char *target
        bint swap_source, swap_target
        double factor
        const uint8_t *byte_map
        int ndim
        ng_axis *axes
        int64_t count, repeats

    ctypedef struct ng_tally:
        int64_t nan, pos_inf, neg_inf, zero, first_bad
        double min, max, mean

    ctypedef struct ng_settings:
        const ng_loops *loops
        int threads
        int (*interrupted)() noexcept nogil

    const ng_loops *ng_supported_loops(int index)
    # -1 is NG_INTERRUPTED.
    int ng_find(const ng_settings *, ng_job *, int64_t count) except -1
    int ng_stats(const ng_settings *, ng_job *, int64_t count, ng_tally *) except -1
    bint ng_unscale(const ng_settings *, ng_job *, int64_t count)
    bint ng_has_openmp()
    int ng_thread_limit(const ng_settings *)
    int64_t ng_parallel_regions()
    void ng_release_threads()
    void ng_stay_serial()


# The start of what NumPy's __array_struct__ points to. Unlike the buffer protocol, it is
# offered for bfloat16 too.
cdef struct ArrayStruct:
    int two, ndim
    char kind
    int itemsize, flags
    Py_ssize_t *shape
    Py_ssize_t *strides
    void *data


# Below this many bytes, taking the GIL back costs more than the work.
cdef int64_t LEAST_BYTES_WITHOUT_GIL = 1 << 15

cdef dict TYPES = {
    "float16": NG_F16, "bfloat16": NG_BF16, "float32": NG_F32, "float64": NG_F64,
    "float96": NG_LONG_DOUBLE, "float128": NG_LONG_DOUBLE,
    "int16": NG_I16, "uint16": NG_U16, "int32": NG_I32, "uint32": NG_U32,
    "int64": NG_I64, "uint64": NG_U64,
}


cdef int signal_handler_raised() noexcept nogil:
    with gil:
        return PyErr_CheckSignals() != 0


def instruction_sets():
    """Those that this processor runs, best first."""
    names = []
    while ng_supported_loops(len(names)):
        names.append(ng_supported_loops(len(names)).name.decode())
    return names


def has_openmp():
    return ng_has_openmp()


def parallel_regions():
    """How many times a team of threads has been started."""
    return ng_parallel_regions()


def release_threads():
    ng_release_threads()


def stay_serial():
    ng_stay_serial()


cdef class NativeFormat:
    cdef ng_format c

    def __cinit__(self, name, int size, int parts, uint64_t bad_mask, int only_nan, bytes values):
        cdef int shift
        self.c.type = NG_BYTE if size == 1 else TYPES[name]
        self.c.size = size
        self.c.parts = parts
        self.c.only_nan = only_nan
        for shift in range(0, 64, 8 * size):
            self.c.mask |= bad_mask << shift
            self.c.lowest |= (bad_mask & (~bad_mask + 1)) << shift
        memcpy(self.c.values, <const char *>values, min(<size_t>len(values), sizeof(self.c.values)))


cdef class Jobs:
    """The jobs of one call. It holds the buffers, and so their memory, until the call ends."""

    cdef ng_job *jobs
    cdef ng_axis *axes
    cdef ng_tally *tallies
    cdef Py_ssize_t count
    cdef tuple sources

    def __cinit__(self, buffers, dict formats):
        cdef Py_ssize_t i, room = 0
        cdef int axis
        cdef ng_job *job
        self.sources = tuple(buffers)
        self.count = len(self.sources)
        for buffer in self.sources:
            room += 2 * (len(buffer.shape) + 1)
        self.jobs = <ng_job *>calloc(self.count + 1, sizeof(ng_job))
        self.axes = <ng_axis *>calloc(room + 1, sizeof(ng_axis))
        self.tallies = <ng_tally *>calloc(self.count + 1, sizeof(ng_tally))
        if not (self.jobs and self.axes and self.tallies):
            raise MemoryError

        room = 0
        for i in range(self.count):
            buffer, job = self.sources[i], self.jobs + i
            shape, strides = buffer.shape, buffer.strides
            job.from_ = &(<NativeFormat?>formats[buffer.format]).c
            job.source = <const char *><uintptr_t>buffer.address
            job.swap_source = buffer.swapped
            job.ndim = len(shape)
            job.axes = self.axes + room
            room += 2 * (job.ndim + 1)
            if job.ndim > NG_MAX_AXES:
                raise ValueError(f"a tensor has {job.ndim} axes, and the limit is {NG_MAX_AXES}")
            for axis in range(job.ndim):
                job.axes[axis].extent = shape[axis]
                job.axes[axis].source = strides[axis]

    def __dealloc__(self):
        free(self.jobs)
        free(self.axes)
        free(self.tallies)


cdef class Engine:
    cdef ng_settings settings
    cdef dict formats, dtypes

    def __cinit__(self, int instruction_set, int threads, dict formats, dict dtypes):
        self.settings.loops = ng_supported_loops(instruction_set)
        self.settings.threads = threads
        self.settings.interrupted = signal_handler_raised
        self.formats = formats
        self.dtypes = dtypes

    def threads(self):
        return ng_thread_limit(&self.settings)

    def find(self, buffers):
        cdef Jobs work = Jobs(buffers, self.formats)
        cdef bint found
        with nogil:
            found = ng_find(&self.settings, work.jobs, work.count)
        return found

    def stats(self, buffers):
        """The fields of a Tally, for each buffer."""
        cdef Jobs work = Jobs(buffers, self.formats)
        cdef int status
        cdef Py_ssize_t i
        cdef ng_tally *tally
        with nogil:
            status = ng_stats(&self.settings, work.jobs, work.count, work.tallies)
        if status == NG_OUT_OF_MEMORY:
            raise MemoryError
        results = []
        for i in range(work.count):
            tally = work.tallies + i
            numel = work.jobs[i].count * work.jobs[i].repeats
            low = high = mean = first_bad = None
            if tally.min <= tally.max:
                low, high, mean = tally.min, tally.max, tally.mean
            if tally.first_bad != INT64_MAX:
                first_bad = tally.first_bad
            results.append(
                (numel, tally.nan, tally.pos_inf, tally.neg_inf, tally.zero, low, high, mean, first_bad)
            )
        return results

    def unscale(self, sources, targets, double factor, dict byte_maps):
        cdef Jobs work = Jobs(sources, self.formats)
        cdef tuple held = tuple(targets)
        cdef bint found
        cdef Py_ssize_t i
        cdef int axis
        cdef ng_job *job
        for i in range(work.count):
            target, job = held[i], work.jobs + i
            strides = target.strides
            job.to = &(<NativeFormat?>self.formats[target.format]).c
            job.target = <char *><uintptr_t>target.address
            job.swap_target = target.swapped
            job.factor = factor
            if job.to.type == NG_BYTE:
                job.byte_map = <const uint8_t *><bytes?>byte_maps[target.format]
            for axis in range(job.ndim):
                job.axes[axis].target = strides[axis]
        with nogil:
            found = ng_unscale(&self.settings, work.jobs, work.count)
        return found

    def array_is_finite(self, array, /):
        cdef ng_axis axes[2 * (NG_MAX_AXES + 1)]
        cdef int axis
        cdef int64_t count = 1
        native = self.dtypes.get(array.dtype)
        if native is None:
            return None
        capsule = array.__array_struct__
        cdef ArrayStruct *info = <ArrayStruct *>PyCapsule_GetPointer(capsule, NULL)
        if info.ndim > NG_MAX_AXES:
            return None
        for axis in range(info.ndim):
            axes[axis] = ng_axis(info.shape[axis], info.strides[axis], 0, 0)
            count *= info.shape[axis]
        return self.is_finite(<NativeFormat>native, info.data, axes, info.ndim, count)

    def run_is_finite(self, uintptr_t address, int64_t count, fmt, /):
        cdef ng_axis axes[4]
        cdef NativeFormat native = self.formats[fmt]
        axes[0] = ng_axis(count, native.c.size * native.c.parts, 0, 0)
        return self.is_finite(native, <void *>address, axes, 1, count)

    cdef object is_finite(self, NativeFormat native, void *data, ng_axis *axes, int ndim, int64_t count):
        cdef ng_job job
        cdef bint found
        # A shortcut bypasses the registry, so it stands aside when another backend is asked
        # for. From Python, this look-up alone would double the cost of a small check.
        cdef const char *wanted = getenv("NANGUARD_BACKEND")
        if wanted and wanted[0] and strcmp(wanted, "cpu"):
            return None
        memset(&job, 0, sizeof(job))
        job.from_ = &native.c
        job.source = <const char *>data
        job.axes = axes
        job.ndim = ndim
        if count * native.c.size < LEAST_BYTES_WITHOUT_GIL:
            found = ng_find(&self.settings, &job, 1)
        else:
            with nogil:
                found = ng_find(&self.settings, &job, 1)
        return not found
