# cython: language_level=3, boundscheck=False, wraparound=False
"""Sorts a list of tensors on devices into batches, with no Python code run for each.

It asks them by the names of torch's methods, which every version has. Where torch has DLPack's C
interface, one call to that takes the place of five.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdlib cimport free, malloc, realloc

include "dlpack.pxi"
include "stretches.pxi"

cdef extern from "Python.h":
    # Under the limited API, Cython's own calls would build a tuple each time.
    object call "PyObject_CallFunctionObjArgs"(object function, PyObject *argument, PyObject *end)


cdef enum:
    MOST_AXES = 64
    NOT_DENSE = -1


cdef struct Span:
    int64_t address, count


include "cuda/dense_jobs.pxi"


cdef class Group:
    """The tensors of one device and dtype."""

    cdef readonly object device, dtype
    cdef readonly list tensors, storages
    cdef int64_t size
    cdef uint64_t label  # The device and dtype as DLPack has them, or 0.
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
    """``sizes`` has the bytes of each dtype that is batched. ``base`` names a view's origin.

    Tensors on the kinds of device in ``passed_over`` are not batched.
    """

    cdef object tensor, parameter, base, passed_over
    cdef object data_ptr, numel, is_contiguous, storage, capacity, offset
    cdef dict sizes
    cdef const Exchange *exchange

    def __cinit__(self, tensor, parameter, storage, dict sizes, base, passed_over, capsule):
        self.tensor, self.parameter, self.sizes, self.base = tensor, parameter, sizes, base
        self.data_ptr, self.numel = tensor.data_ptr, tensor.numel
        self.is_contiguous, self.offset = tensor.is_contiguous, tensor.storage_offset
        self.storage, self.capacity = tensor.untyped_storage, storage.nbytes
        self.passed_over = passed_over
        if capsule is None:
            return
        cdef Exchange *exchange = <Exchange *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        if exchange.major == 1 and exchange.describe:
            self.exchange = exchange

    def sort(self, items, bint writes):
        """The groups, and whatever is in none. None and empty tensors are dropped."""
        cdef list groups = [], others = []
        cdef Group group
        cdef bint is_taken
        for item in items:
            if item is None:
                continue
            try:
                is_taken = self.is_plain(item, writes) and self.take(item, groups)
            except RuntimeError:  # Its layout hides its memory.
                is_taken = False
            if not is_taken:
                others.append(item)
        return [group for group in groups if group.tensors], others

    cdef int is_plain(self, item, bint writes) except -1:
        if not writes:
            return type(item) is self.tensor or type(item) is self.parameter
        if type(item) is not self.tensor or item.requires_grad:
            return False
        base = getattr(item, self.base)
        return base is None or type(base) is self.tensor

    cdef int take(self, tensor, list groups) except -1:
        """It does if the elements fill one stretch of the tensor's storage."""
        cdef PyObject *pointer = <PyObject *>tensor
        cdef Span span
        storage = call(self.storage, pointer, NULL)
        cdef Group group = self.by_exchange(tensor, groups, &span)
        if group is None and (group := self.by_methods(tensor, groups, &span)) is None:
            return False
        if span.count <= 0:
            return span.count == 0
        cdef int64_t skipped = group.size * <int64_t>call(self.offset, pointer, NULL)
        cdef int64_t room = call(self.capacity, <PyObject *>storage, NULL)
        # A freed shard keeps its shape, and a zero tensor even a storage size.
        if span.address <= skipped or skipped + group.size * span.count > room:
            return False
        if span.address % group.size:
            return False
        group.add(tensor, storage, span)
        return True

    cdef Group by_exchange(self, tensor, list groups, Span *span):
        cdef DLTensor info
        cdef Group group
        # For a device that DLPack has no number for, each try would cost an exception.
        if not groups or not (<Group>groups[0]).label:
            return None
        cdef uint64_t label = self.describe(tensor, &info)
        for group in groups:
            if label and label == group.label:
                span.address = <int64_t>(info.data + info.byte_offset)
                span.count = dense_count(info.ndim, info.shape, info.strides)
                return group
        return None

    cdef uint64_t describe(self, tensor, DLTensor *info) noexcept:
        """Its label. The shape and strides are lent only until Python code runs again."""
        if not self.exchange:
            return 0
        if self.exchange.describe(<PyObject *>tensor, info):
            PyErr_Clear()
            return 0
        if info.lanes != 1 or (info.ndim and not info.strides):
            return 0
        cdef uint64_t device = <uint64_t><uint16_t>info.device_type << 32 | <uint32_t>info.device_id
        return device << 16 | info.code << 8 | info.bits

    cdef Group by_methods(self, tensor, list groups, Span *span):
        cdef PyObject *pointer = <PyObject *>tensor
        cdef int64_t shape[MOST_AXES]
        cdef int64_t strides[MOST_AXES]
        cdef int axis
        cdef Group group = self.group_for(tensor, groups)
        if group is None:
            return None
        span.address = call(self.data_ptr, pointer, NULL)
        if call(self.is_contiguous, pointer, NULL):
            span.count = call(self.numel, pointer, NULL)
            return group
        extents, steps = tensor.shape, tensor.stride()
        if len(steps) > MOST_AXES:
            return None
        for axis in range(len(steps)):
            shape[axis], strides[axis] = extents[axis], steps[axis]
        span.count = dense_count(len(steps), shape, strides)
        return group

    cdef Group group_for(self, tensor, list groups):
        cdef Group group
        cdef DLTensor info
        device, dtype = tensor.device, tensor.dtype
        for group in groups:
            if dtype is group.dtype and device == group.device:
                return group
        if dtype not in self.sizes or device.type in self.passed_over:
            return None
        group = Group.__new__(Group)
        group.device, group.dtype, group.size = device, dtype, self.sizes[dtype]
        group.tensors, group.storages, group.label = [], [], self.describe(tensor, &info)
        groups.append(group)
        return group


cdef int64_t dense_count(int ndim, const int64_t *shape, const int64_t *strides) noexcept:
    """The axes may be in any order, as a transposed or a channels-last tensor's are."""
    cdef int64_t count = 1, reach = 1
    cdef int axis
    for axis in range(ndim):
        count *= shape[axis]
    while reach < count:
        for axis in range(ndim):
            if shape[axis] > 1 and strides[axis] == reach:
                reach *= shape[axis]
                break
        else:
            return NOT_DENSE
    return count


def are_apart(list groups, int64_t address, int64_t size):
    """Whether no two of the tensors share memory, and none holds the bytes at ``address``."""
    cdef Group group
    cdef Py_ssize_t count = 1, i
    for group in groups:
        count += len(group.tensors)
    cdef Stretch *all = <Stretch *>malloc(2 * count * sizeof(Stretch))
    if not all:
        raise MemoryError
    all[0], count = Stretch(address, address + size), 1
    for group in groups:
        for i in range(len(group.tensors)):
            address = group.own[i].address
            all[count] = Stretch(address, address + group.own[i].count * group.size)
            count += 1
    cdef bint answer = stretches_are_apart(all, all + count, count)
    free(all)
    return answer
