# The part of plan.py's work on a batch that is done for each tensor. _batches.pyx includes it.

from cpython.bytes cimport PyBytes_AsString


# As in tiles.cuh.
cdef struct Job:
    int64_t source, target, count, lead, first_tile, end_tile, result, first_rank, ndim, axes


def dense_jobs(bytes spans, int64_t size, int64_t tile_bytes, int64_t axis):
    """The jobs, each of which has the one axis at that offset, and the number of their tiles."""
    cdef Py_ssize_t count = len(spans) // sizeof(Span)
    cdef bytes table = PyBytes_FromStringAndSize(NULL, count * sizeof(Job))
    cdef Job *jobs = <Job *>PyBytes_AsString(table)
    cdef Span *given = <Span *>PyBytes_AsString(spans)
    cdef int64_t start, lead, end, tiles = 0
    for i in range(count):
        start = given[i].address
        lead = start % 16 // size
        end = tiles + ((given[i].count + lead) * size + tile_bytes - 1) // tile_bytes
        jobs[i] = Job(start, start, given[i].count, lead, tiles, end, 0, 0, 1, axis)
        tiles = end
    return table, tiles
