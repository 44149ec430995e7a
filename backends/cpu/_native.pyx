# cython: language_level=3, auto_pickle=False
"""Turns Buffers into jobs for the C core, and runs them with the GIL released."""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject_GenericSetAttr
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport PyObject
from libc.math cimport isfinite
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, getenv, llabs, malloc
from libc.string cimport memcpy, strcmp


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
        void *owner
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
    int ng_peaks(const ng_settings *, ng_job *, int64_t count, double *peaks) except -1
    bint ng_unscale(const ng_settings *, ng_job *, int64_t count)
    bint ng_has_openmp()
    int ng_thread_limit(const ng_settings *)
    int64_t ng_parallel_regions()
    void ng_release_threads()
    void ng_stay_serial()


# Below this many bytes, taking the GIL back costs more than the work.
cdef int64_t LEAST_BYTES_WITHOUT_GIL = 1 << 15
# A small part of the interpreter's own interval between threads, and too little for the core to ask
# whether it has been interrupted, which would run signal handlers.
cdef int64_t MOST_BYTES_WITH_GIL = 1 << 21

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
    cdef object name

    def __cinit__(self, name, part, int size, int parts, uint64_t bad_mask, int only_nan, bytes values):
        cdef int shift
        self.name = name
        self.c.type = NG_BYTE if size == 1 else TYPES[part]
        self.c.size = size
        self.c.parts = parts
        self.c.only_nan = only_nan
        for shift in range(0, 64, 8 * size):
            self.c.mask |= bad_mask << shift
            self.c.lowest |= (bad_mask & (~bad_mask + 1)) << shift
        memcpy(self.c.values, <const char *>values, min(<size_t>len(values), sizeof(self.c.values)))


include "jobs.pxi"


cdef class Engine:
    cdef ng_settings settings
    cdef dict formats, dtypes
    cdef object make_native, format_of

    def __cinit__(self, int instruction_set, int threads, make_native, format_of):
        self.settings.loops = ng_supported_loops(instruction_set)
        self.settings.threads = threads
        self.settings.interrupted = signal_handler_raised
        self.make_native, self.format_of = make_native, format_of
        self.formats, self.dtypes = {}, {}

    cdef NativeFormat native(self, fmt):
        """Made at first need, and kept: jobs point into it."""
        if (native := self.formats.get(fmt)) is None:
            native = self.formats.setdefault(fmt, self.make_native(fmt))
        return native

    cdef NativeFormat native_of_dtype(self, dtype):
        if (native := self.dtypes.get(dtype)) is None and (fmt := self.format_of(dtype)) is not None:
            native = self.dtypes[dtype] = self.native(fmt)
        return native

    def threads(self):
        return ng_thread_limit(&self.settings)

    def find(self, buffers):
        return bool(self.jobs_for(buffers).find(&self.settings))

    def stats(self, buffers):
        return self.jobs_for(buffers).tallies(&self.settings)

    def unscale(self, sources, targets, double factor, dict byte_maps):
        cdef Jobs work = self.jobs_for(sources)
        cdef Py_ssize_t i
        cdef int axis
        cdef ng_job *job
        for i in range(work.count):
            target, job = targets[i], work.jobs + i
            work.hold(target)
            strides = target.strides
            job.to = &self.native(target.format).c
            job.target = <char *><uintptr_t>target.address
            job.swap_target = target.swapped
            job.factor = factor
            if job.to.type == NG_BYTE:
                job.byte_map = <const uint8_t *><bytes?>byte_maps[target.format]
            for axis in range(job.ndim):
                job.axes[axis].target = strides[axis]
        return work.unscale(&self.settings)

    cdef Jobs jobs_for(self, buffers):
        cdef Jobs work = Jobs()
        for buffer in buffers:
            work.add_buffer(buffer, self.native(buffer.format))
        work.seal()
        return work


include "shortcuts.pxi"
