# Whether stretches of memory overlap.

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy


cdef struct Stretch:
    uintptr_t low, high


cdef bint stretches_are_apart(Stretch *all, Stretch *spare, Py_ssize_t count) noexcept nogil:
    """It sorts ``all``, and needs as much room again. qsort would cost more than reading 1 KiB."""
    cdef Py_ssize_t width = 1, start, i
    while width < count:
        start = 0
        while start < count:
            merge(all + start, min(width, count - start), min(2 * width, count - start), spare + start)
            start += 2 * width
        all, spare, width = spare, all, 2 * width
    for i in range(1, count):
        if all[i].low < all[i - 1].high:
            return False
    return True


cdef inline void merge(const Stretch *both, Py_ssize_t middle, Py_ssize_t end, Stretch *out) noexcept nogil:
    cdef Py_ssize_t left = 0, right = middle, takes_right
    if middle < end and both[middle].low < both[middle - 1].low:
        while left < middle and right < end:  # With no branch, which would be mispredicted.
            takes_right = both[right].low < both[left].low
            out[left + right - middle] = both[left + takes_right * (right - left)]
            left, right = left + 1 - takes_right, right + takes_right
    memcpy(out + left + right - middle, both + left, (middle - left) * sizeof(Stretch))
    memcpy(out + right, both + right, (end - right) * sizeof(Stretch))
