# Goes from ordinary host tensors to jobs with no Python in between. It declines, with None and
# before any write, whatever is not plainly fine, and leaves that to the frontend.

include "../dlpack.pxi"

cdef extern from "Python.h":
    # Under the limited API, Cython's own calls would build a tuple each time.
    object call "PyObject_CallFunctionObjArgs"(object function, PyObject *argument, PyObject *end)


from libc.math cimport INFINITY

from nanguard.devices.protocol import Stats

cdef tuple STATS_FIELDS = Stats.__slots__


# The start of an ndarray. Every extension that is compiled against NumPy relies on this layout,
# and the routes to it through Python would double the cost of a small check.
cdef struct Array:
    PyObject header
    void *data
    int ndim
    Py_ssize_t *shape
    Py_ssize_t *strides
    PyObject *base
    PyObject *dtype
    unsigned int flags


cdef struct Span:
    const char *low
    const char *high


cdef enum:
    NUMPY_WRITABLE = 0x400
    NUMPY_WARNS_ON_WRITE = 31  # The number of the bit, which broadcast_arrays sets.
    DLPACK_CPU = 1
    DEEPEST = 8
    MOST_CLASSES = 1024


cdef enum Purpose:
    FIND, MEASURE, PEAKS, WRITE


cdef class NativeReader:
    cdef const Exchange *exchange
    cdef dict types
    cdef bint is_array, writable
    cdef object describe, storage, capacity, offset, is_negated, is_tracked, base, written

    def __cinit__(self, reader):
        self.describe, self.writable = reader.describe, reader.writable
        self.is_array = reader.describe is None
        if (own := reader.exchange) is None:
            return
        cdef Exchange *exchange = <Exchange *>PyCapsule_GetPointer(own.capsule, "dlpack_exchange_api")
        if exchange.major == 1 and exchange.describe:
            self.exchange = exchange
            self.types = {code << 8 | bits: fmt for (code, bits), fmt in own.types.items()}
            self.storage, self.capacity, self.offset = own.storage, own.capacity, own.offset
            self.is_negated, self.is_tracked, self.base = own.is_negated, own.is_tracked, own.base
            self.written = own.written


cdef class Gathering(Jobs):
    cdef Purpose purpose
    cdef bint saw_bad_number
    cdef list outlines, tensors
    cdef NativeReader writer

    cdef object result(self, Py_ssize_t number, tuple tally):
        """A peak, or a Stats without the cost of a frozen dataclass's ``__init__``."""
        numel, nan, above, below, zero, low, high, mean, first = tally
        if self.purpose == PEAKS:
            return INFINITY if first is not None else 0.0 if low is None else max(-low, high)
        dtype, shape = self.outlines[number]
        if first is not None:
            index = []
            for extent in reversed(shape):
                first, place = divmod(first, extent)
                index.append(place)
            first = tuple(reversed(index))
        stats = object.__new__(Stats)
        values = dtype, shape, "cpu", numel, nan, above + below, zero, low, high, mean, first
        for number in range(len(values)):
            PyObject_GenericSetAttr(stats, STATS_FIELDS[number], values[number])
        return stats


cdef class Shortcuts:
    cdef Engine engine
    cdef object reader_for, last_class, last_dtype
    cdef NativeFormat last_native
    cdef NativeReader last_reader
    cdef dict readers

    def __cinit__(self, Engine engine, reader_for):
        self.engine, self.reader_for, self.readers = engine, reader_for, {}

    def all_finite(self, x, /):
        cdef Gathering work = self.gather(x, FIND)
        return None if work is None else not (work.saw_bad_number or work.find(&self.engine.settings))

    def stats(self, list tensors, /):
        cdef Gathering work = self.gather(tensors, MEASURE)
        return None if work is None else work.tallies(&self.engine.settings)

    def peaks(self, list tensors, /):
        cdef Gathering work = self.gather(tensors, PEAKS)
        return None if work is None else work.tallies(&self.engine.settings)

    def unscale_(self, x, scale, /):
        cdef ng_job *job
        cdef int axis
        # Well inside float32, in which narrow types are multiplied.
        if (type(scale) is not float and type(scale) is not int) or not 1e-30 < scale < 1e30:
            return None
        cdef double factor = 1 / <double>scale
        cdef Gathering work = self.gather(x, WRITE)
        if work is None or not are_apart(work.jobs, work.count):
            return None
        for job in work.jobs[:work.count]:
            job.to, job.target, job.factor = job.from_, <char *>job.source, factor
            for axis in range(job.ndim):
                job.axes[axis].target = job.axes[axis].source
        if work.writer is not None:  # First, so that no interrupt can come between the two.
            call(work.writer.written, <PyObject *>work.tensors, NULL)
        return work.unscale(&self.engine.settings)

    cdef Gathering gather(self, x, Purpose purpose):
        # From Python, this look-up alone would double the cost of a small check.
        cdef const char *wanted = getenv("NANGUARD_BACKEND")
        if wanted and wanted[0] and strcmp(wanted, "cpu"):
            return None
        cdef Gathering work = Gathering.__new__(Gathering)
        work.purpose = purpose
        if purpose == MEASURE or purpose == PEAKS:
            work.outlines = []
            for tensor in <list>x:
                if not self.add_tensor(work, tensor):
                    return None
        elif not self.add_nest(work, x, 0):
            return None
        work.seal()
        return work if work.count else None

    cdef int add_nest(self, Gathering work, x, int depth) except -1:
        cls = type(x)
        if cls is self.last_class:
            return self.add_tensor(work, x)
        if cls is list or cls is tuple or cls is dict:
            if depth == DEEPEST:
                return False
            for item in (<dict>x).values() if cls is dict else x:
                if not self.add_nest(work, item, depth + 1):
                    return False
            return True
        if x is None or cls is str:
            return True
        if work.purpose == FIND and (cls is float or cls is int or cls is bool):
            work.saw_bad_number |= cls is float and not isfinite(<double>x)
            return True
        return self.add_tensor(work, x)

    cdef NativeReader reader_of(self, cls):
        if cls is self.last_class:
            return self.last_reader
        if cls in self.readers:
            reader = self.readers[cls]
        else:
            given = self.reader_for(cls)
            reader = None if given is None else NativeReader(given)
            if len(self.readers) < MOST_CLASSES:
                self.readers[cls] = reader
        if reader is not None:
            self.last_class, self.last_reader = cls, reader
        return reader

    cdef int add_tensor(self, Gathering work, x) except -1:
        cdef NativeReader reader = self.reader_of(type(x))
        if reader is None or (work.purpose == WRITE and not reader.writable):
            return False
        if reader.is_array:
            native = self.add_array(work, x)
        else:
            native = self.add_exchanged(work, reader, x) if reader.exchange else None
        if native is None:
            if reader.is_array or work.purpose == WRITE or (buffer := reader.describe(x)) is None:
                return False
            native = self.engine.native(buffer.format)
            work.add_buffer(buffer, native)
        cdef ng_job *job = work.jobs + work.count - 1
        if work.purpose == MEASURE:
            shape = tuple([job.axes[axis].extent for axis in range(job.ndim)])
            work.outlines.append(((<NativeFormat>native).name, shape))
        return work.purpose != WRITE or job.from_.type <= NG_F64

    cdef NativeFormat add_array(self, Gathering work, array):
        cdef int axis
        cdef Array *info = <Array *><PyObject *>array
        while info.dtype != <PyObject *>self.last_dtype:  # Looking it up may run Python code.
            dtype = <object>info.dtype
            self.last_native, self.last_dtype = self.engine.native_of_dtype(dtype), dtype
        cdef NativeFormat native = self.last_native
        cdef bint is_writable = info.flags & NUMPY_WRITABLE and not info.flags >> NUMPY_WARNS_ON_WRITE
        if native is None or (work.purpose == WRITE and not is_writable):
            return None
        cdef ng_job *job = work.add(native, info.data, info.ndim)
        for axis in range(info.ndim):
            job.axes[axis] = ng_axis(info.shape[axis], info.strides[axis], 0, 0)
        work.hold(array)
        return native

    cdef NativeFormat add_exchanged(self, Gathering work, NativeReader reader, tensor):
        cdef DLTensor info
        cdef int axis
        cdef PyObject *pointer = <PyObject *>tensor
        cdef int64_t size, skipped, room, reach = 1
        cdef NativeReader owner
        if work.purpose == MEASURE and call(reader.is_negated, pointer, NULL):
            return None
        if work.purpose == WRITE:
            if getattr(tensor, reader.is_tracked) or (work.writer is not None and work.writer is not reader):
                return None
            if (base := getattr(tensor, reader.base)) is not None:
                if (owner := self.reader_of(type(base))) is None or not owner.writable:
                    return None
        try:
            # The storage is what is held: assigning the tensor's data would free it under us.
            storage = call(reader.storage, pointer, NULL)
            room = call(reader.capacity, <PyObject *>storage, NULL)
            skipped = call(reader.offset, pointer, NULL)
        except Exception:
            return None
        # Last, since its shape and strides are lent only until Python code runs again.
        if reader.exchange.describe(pointer, &info):
            PyErr_Clear()
            return None
        if info.device_type != DLPACK_CPU or info.lanes != 1 or info.ndim > NG_MAX_AXES:
            return None
        if (fmt := reader.types.get(info.code << 8 | info.bits)) is None or (info.ndim and not info.strides):
            return None
        cdef NativeFormat native = self.engine.formats.get(fmt)
        if native is None:  # Making it runs Python code.
            self.engine.native(fmt)
            return self.add_exchanged(work, reader, tensor)
        for axis in range(info.ndim):
            if info.shape[axis] <= 0 or info.strides[axis] < 0:
                return None
            reach += (info.shape[axis] - 1) * info.strides[axis]
        # A freed shard keeps its shape, and a wrapper or zero tensor even a storage size.
        size = info.bits // 8
        info.data += info.byte_offset
        if (skipped + reach) * size > room or <uintptr_t>info.data <= <uintptr_t>(skipped * size):
            return None
        cdef ng_job *job = work.add(native, info.data, info.ndim)
        for axis in range(info.ndim):
            job.axes[axis] = ng_axis(info.shape[axis], info.strides[axis] * size, 0, 0)
        work.hold(storage)
        if work.purpose == WRITE:
            if work.writer is None:
                work.writer, work.tensors = reader, []
            work.tensors.append(tensor)
        return native


cdef int by_start(const void *one, const void *other) noexcept nogil:
    return ((<Span *>one).low > (<Span *>other).low) - ((<Span *>one).low < (<Span *>other).low)


cdef int are_apart(const ng_job *jobs, Py_ssize_t count) except -1:
    """Whether it is plain that no two elements, of one tensor or of two, share memory."""
    cdef Span one
    cdef Py_ssize_t i
    if count == 1:
        return spans_once(jobs, &one)
    cdef Span *spans = <Span *>allocated(count * sizeof(Span))
    try:
        for i in range(count):
            if not spans_once(jobs + i, spans + i):
                return False
        qsort(spans, count, sizeof(Span), by_start)
        for i in range(1, count):
            if spans[i].low < spans[i - 1].high:
                return False
        return True
    finally:
        free(spans)


cdef bint spans_once(const ng_job *job, Span *span) noexcept:
    """Each axis must step over all that the axes with smaller strides reach."""
    cdef int64_t size = job.from_.size * job.from_.parts, reach, stride
    cdef int axis, other
    span.low, span.high = job.source, job.source + size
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
