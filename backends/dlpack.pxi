# DLPack's C interface to a class of tensors, laid out as its version 1 has it.

from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef struct DLTensor:
    char *data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset


cdef struct Exchange:
    uint32_t major, minor
    void *earlier_version
    void *owning_functions[3]
    int (*describe)(PyObject *tensor, DLTensor *out) noexcept
