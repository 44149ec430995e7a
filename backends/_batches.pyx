# cython: language_level=3, boundscheck=False, wraparound=False
"""Sorts a list of tensors on devices into batches, with no Python code run for each.

It asks them by the names of torch's methods, which every version has.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc, qsort, realloc


cdef extern from "Python.h":
    ctypedef struct PyObject
    # Under the limited API, Cython's own calls would build a tuple each time.
    object call "PyObject_CallFunctionObjArgs"(object function, PyObject *argument, PyObject *end)


cdef struct Span:
    int64_t address, count


cdef class Group:
    """The tensors of one device and dtype."""

    cdef readonly object device, dtype
    cdef readonly list tensors, storages
    cdef int64_t size
    cdef Span *own
    cdef Py_ssize_t room

    def __dealloc__(self):
        free(self.own)

    @property
    def spans(self):
        return PyBytes_FromStringAndSize(<char *>self.own, len(self.tensors) * sizeof(Span))

    cdef int add(self, tensor, storage, Span span) except -1:
        cdef Py_ssize_t count = len(self.tensors)
        cdef Span *larger
        if count == self.room:
            larger = <Span *>realloc(self.own, (2 * count + 16) * sizeof(Span))
            if not larger:
                raise MemoryError
            self.own, self.room = larger, 2 * count + 16
        self.own[count] = span
        self.tensors.append(tensor)
        self.storages.append(storage)  # Assigning the tensor's data would free its memory.
        return 0


cdef class Sorter:
    """``sizes`` has the bytes of each dtype that is batched. ``base`` names a view's origin."""

    cdef object tensor, parameter, base
    cdef object data_ptr, numel, is_contiguous, storage, capacity, offset, is_neg
    cdef dict sizes

    def __cinit__(self, tensor, parameter, storage, dict sizes, base):
        self.tensor, self.parameter, self.sizes, self.base = tensor, parameter, sizes, base
        self.data_ptr, self.numel, self.is_neg = tensor.data_ptr, tensor.numel, tensor.is_neg
        self.is_contiguous, self.offset = tensor.is_contiguous, tensor.storage_offset
        self.storage, self.capacity = tensor.untyped_storage, storage.nbytes

    def sort(self, items, bint writes):
        """The groups, and whatever is in none. None is dropped."""
        cdef list groups = [], others = []
        cdef Group group = None
        cdef Span span
        for item in items:
            if item is None:
                continue
            storage = None
            if self.is_plain(item, writes):
                device, dtype = item.device, item.dtype
                if group is None or dtype is not group.dtype or device != group.device:
                    group = self.group_for(groups, device, dtype)
                if group is not None:
                    try:
                        storage = self.locate(item, group.size, &span)
                    except RuntimeError:  # Its layout hides its memory.
                        pass
            if storage is None:
                others.append(item)
            else:
                group.add(item, storage, span)
        return [group for group in groups if group.tensors], others

    cdef int is_plain(self, item, bint writes) except -1:
        if not writes:
            return type(item) is self.tensor or type(item) is self.parameter
        if type(item) is not self.tensor or item.requires_grad:
            return False
        base = getattr(item, self.base)
        if base is not None and type(base) is not self.tensor:
            return False
        return not call(self.is_neg, <PyObject *>item, NULL)

    cdef Group group_for(self, list groups, device, dtype):
        cdef Group group
        for group in groups:
            if dtype is group.dtype and device == group.device:
                return group
        if dtype not in self.sizes or device.type == "cpu":
            return None
        group = Group.__new__(Group)
        group.device, group.dtype, group.size = device, dtype, self.sizes[dtype]
        group.tensors, group.storages = [], []
        groups.append(group)
        return group

    cdef object locate(self, tensor, int64_t size, Span *span):
        """Its storage, if its elements fill one stretch of that."""
        cdef PyObject *pointer = <PyObject *>tensor
        storage = call(self.storage, pointer, NULL)
        if not call(self.is_contiguous, pointer, NULL) and not is_dense(tensor.shape, tensor.stride()):
            return None
        span.address, span.count = call(self.data_ptr, pointer, NULL), call(self.numel, pointer, NULL)
        cdef int64_t skipped = size * <int64_t>call(self.offset, pointer, NULL)
        cdef int64_t room = call(self.capacity, <PyObject *>storage, NULL)
        # A freed shard keeps its shape, and a meta or zero tensor even a storage size.
        if not span.count or span.address <= skipped or skipped + size * span.count > room:
            return None
        return None if span.address % size else storage


cdef int is_dense(shape, strides) except -1:
    """In some order of its axes, as a transposed or a channels-last tensor is."""
    cdef int64_t reach = 1, stride, extent
    for stride, extent in sorted(zip(strides, shape)):
        if extent != 1 and stride != reach:
            return False
        reach *= extent
    return True


cdef int by_address(const void *one, const void *other) noexcept nogil:
    cdef int64_t a = (<Span *>one).address, b = (<Span *>other).address
    return (a > b) - (a < b)


def are_apart(list groups, int64_t address, int64_t size):
    """Whether no two of the tensors share memory, and none holds the bytes at ``address``."""
    cdef Group group
    cdef Py_ssize_t count = 1, i
    for group in groups:
        count += len(group.tensors)
    cdef Span *spans = <Span *>malloc(count * sizeof(Span))
    if not spans:
        raise MemoryError
    spans[0], count = Span(address, size), 1
    for group in groups:
        for i in range(len(group.tensors)):
            spans[count] = Span(group.own[i].address, group.own[i].count * group.size)
            count += 1
    qsort(spans, count, sizeof(Span), by_address)
    i = 1
    while i < count and spans[i].address >= spans[i - 1].address + spans[i - 1].count:
        i += 1
    free(spans)
    return i == count
