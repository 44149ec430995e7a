# Goes from ordinary host tensors to jobs with no Python in between. It declines, with None and
# before any write, whatever is not plainly fine, and leaves that to the frontend.

include "../dlpack.pxi"
include "overlap.pxi"

cdef extern from "Python.h":
    # Under the limited API, Cython's own calls would build a tuple each time.
    object call "PyObject_CallFunctionObjArgs"(object function, PyObject *argument, PyObject *end)
    # Cython's `type` would count a reference, which under that API is a call.
    void *class_of "Py_TYPE"(PyObject *)
    ctypedef object (*Getter "descrgetfunc")(PyObject *descriptor, PyObject *target, PyObject *cls)
    void *PyType_GetSlot(void *cls, int slot)
    enum:
        Py_tp_descr_get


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


cdef enum:
    NUMPY_WRITABLE = 0x400
    NUMPY_WARNS_ON_WRITE = 31  # The number of the bit, which broadcast_arrays sets.
    DLPACK_CPU = 1
    DEEPEST = 8
    MOST_CLASSES = 1024
    MOST_RESERVED = 4096
    MOST_BYTES_NOT_HELD = 1 << 15


cdef enum Purpose:
    FIND, MEASURE, PEAKS, WRITE


ctypedef int32_t (*Question)(void *handle, void *answer) noexcept nogil


@cython.final
cdef class Property:
    """Reads one with no search of the object's classes."""

    cdef object descriptor
    cdef Getter getter

    def __cinit__(self, descriptor):
        self.descriptor = descriptor
        self.getter = <Getter>PyType_GetSlot(class_of(<PyObject *>descriptor), Py_tp_descr_get)
        if not self.getter:
            raise TypeError(f"{descriptor!r} is not a property")

    cdef inline object of(self, PyObject *target):
        return self.getter(<PyObject *>self.descriptor, target, <PyObject *>class_of(target))


@cython.final
cdef class NativeReader:
    cdef const Exchange *exchange
    cdef dict types
    cdef bint is_array, writable
    cdef object describe, storage, is_negated, written
    cdef Property is_tracked, base
    cdef Py_ssize_t handle
    cdef Question address, offset, capacity
    cdef int last_type
    cdef NativeFormat last_native

    def __cinit__(self, reader):
        self.describe, self.writable = reader.describe, reader.writable
        self.is_array = reader.describe is None
        if (own := reader.exchange) is None:
            return
        cdef Exchange *exchange = <Exchange *>PyCapsule_GetPointer(own.capsule, "dlpack_exchange_api")
        if exchange.major == 1 and exchange.describe:
            self.exchange = exchange
            self.types = {code << 8 | bits: fmt for (code, bits), fmt in own.types.items()}
            self.storage, self.handle, self.last_type = own.storage, own.extents.handle, -1
            self.address = <Question><uintptr_t>own.extents.address
            self.offset = <Question><uintptr_t>own.extents.offset
            self.capacity = <Question><uintptr_t>own.extents.capacity
            self.is_negated, self.written = own.is_negated, own.written
            self.is_tracked, self.base = Property(own.is_tracked), Property(own.base)

    cdef inline int64_t storage_behind(self, const ng_job *job) noexcept:
        """Its bytes, if the job's tensor is still where it was and lies wholly in it. Otherwise 0."""
        cdef char *handle = <char *>job.owner + self.handle
        cdef const char *address
        cdef int64_t size = job.from_.size * job.from_.parts, reach = size, skipped, room
        cdef int axis
        if self.address(handle, &address) or self.offset(handle, &skipped) or self.capacity(handle, &room):
            return 0
        for axis in range(job.ndim):
            reach += (job.axes[axis].extent - 1) * job.axes[axis].source
        # A freed shard keeps its shape, and a wrapper or zero tensor even a storage size.
        skipped *= size
        if address != job.source or skipped + reach > room or <uintptr_t>address <= <uintptr_t>skipped:
            return 0
        return room


@cython.final
cdef class Gathering(Jobs):
    cdef Purpose purpose
    cdef bint saw_bad_number
    cdef list outlines, tensors
    cdef NativeReader lender  # That of ``tensors``, which came through DLPack.

    cdef int secure(self) except -1:
        """Whether those tensors have memory, which it then keeps from being freed under us.

        Python code could free it, by assigning a tensor's data. To hold a small storage costs more
        than to read it, so for brief work we keep the GIL instead, and run no such code until done.
        That does not stop another thread's ``set_``, which runs without the GIL.
        """
        cdef ng_job *job
        cdef bint is_brief = self.bytes <= MOST_BYTES_WITH_GIL, has_asked = False
        for job in self.jobs[:self.count]:
            if not job.owner:
                continue
            if is_brief and 0 < self.lender.storage_behind(job) <= MOST_BYTES_NOT_HELD:
                self.keeps_gil = True
                continue
            has_asked = True
            try:
                self.hold(call(self.lender.storage, <PyObject *>job.owner, NULL))
            except Exception:
                return False
        if has_asked:  # That may have run Python code.
            for job in self.jobs[:self.count]:
                if job.owner and not self.lender.storage_behind(job):
                    return False
        return True

    cdef object result(self, Py_ssize_t number, tuple tally):
        """A Stats, without the cost of a frozen dataclass's ``__init__``."""
        numel, nan, above, below, zero, low, high, mean, first = tally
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


@cython.final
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
        return None if work is None else work.peaks(&self.engine.settings)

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
        cdef bint found = work.unscale(&self.engine.settings)
        if work.lender is not None:  # It is written in C, so no interrupt can come between the two.
            call(work.lender.written, <PyObject *>work.tensors, NULL)
        return found

    cdef Gathering gather(self, x, Purpose purpose):
        # From Python, this look-up alone would double the cost of a small check.
        cdef const char *wanted = getenv("NANGUARD_BACKEND")
        if wanted and wanted[0] and strcmp(wanted, "cpu"):
            return None
        cdef Gathering work = Gathering.__new__(Gathering)
        work.purpose = purpose
        if purpose == MEASURE or purpose == PEAKS:
            work.outlines = [] if purpose == MEASURE else None
            for tensor in <list>x:
                if not self.add_tensor(work, tensor):
                    return None
        elif not self.add_nest(work, x, 0):
            return None
        work.seal()
        return work if work.count and (work.lender is None or work.secure()) else None

    cdef int add_nest(self, Gathering work, x, int depth) except -1:
        if class_of(<PyObject *>x) == <void *>self.last_class:
            return self.add_tensor(work, x)
        cls = type(x)
        if cls is list or cls is tuple or cls is dict:
            if depth == DEEPEST:
                return False
            if not depth:  # Growing by steps would copy the jobs. But the items may be no tensors.
                work.reserve(min(len(x), MOST_RESERVED), 4 * min(len(x), MOST_RESERVED))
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

    cdef inline NativeReader reader_of(self, PyObject *x):
        if class_of(x) == <void *>self.last_class:
            return self.last_reader
        return self.look_up_reader(type(<object>x))

    cdef NativeReader look_up_reader(self, cls):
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
        cdef NativeReader reader = self.reader_of(<PyObject *>x)
        if reader is None or (work.purpose == WRITE and not reader.writable):
            return False
        if reader.is_array:
            native = self.add_array(work, x)
        elif reader.exchange:
            native = self.add_exchanged(work, reader, x)
        else:
            native = None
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
        """Its memory is not to be touched until ``secure`` has passed it."""
        cdef DLTensor info
        cdef int axis
        cdef PyObject *pointer = <PyObject *>tensor
        cdef NativeReader owner
        if work.lender is not None and work.lender.exchange != reader.exchange:
            return None
        if work.purpose == MEASURE and call(reader.is_negated, pointer, NULL):
            return None
        if work.purpose == WRITE:
            if reader.is_tracked.of(pointer):
                return None
            if (base := reader.base.of(pointer)) is not None:
                if (owner := self.reader_of(<PyObject *>base)) is None or not owner.writable:
                    return None
        if work.lender is None:
            work.lender, work.tensors = reader, []
        # Last, since its shape and strides are lent only until Python code runs again.
        if reader.exchange.describe(pointer, &info):
            PyErr_Clear()
            return None
        if info.device_type != DLPACK_CPU or info.lanes != 1 or info.ndim > NG_MAX_AXES:
            return None
        if info.ndim and not info.strides:
            return None
        if (info.code << 8 | info.bits) != reader.last_type:
            if (fmt := reader.types.get(info.code << 8 | info.bits)) is None:
                return None
            if (known := self.engine.formats.get(fmt)) is None:  # Making it runs Python code.
                self.engine.native(fmt)
                return self.add_exchanged(work, reader, tensor)
            reader.last_type, reader.last_native = info.code << 8 | info.bits, known
        for axis in range(info.ndim):
            if info.shape[axis] <= 0 or info.strides[axis] < 0:
                return None
        cdef ng_job *job = work.add(reader.last_native, info.data + info.byte_offset, info.ndim)
        for axis in range(info.ndim):
            job.axes[axis] = ng_axis(info.shape[axis], info.strides[axis] * (info.bits // 8), 0, 0)
        job.owner = pointer
        work.tensors.append(tensor)
        return reader.last_native
