"""Every vector path on arrays that touch a page which faults on any access."""

import ctypes
import functools
import itertools
import mmap
import os

import numpy as np
import pytest

import nanguard as ng
from nanguard import testing
from nanguard.devices import registry
from nanguard.devices.formats import FORMATS
from nanguard.tensors import fast_path
from nanguard_backends.cpu import CpuBackend, _native
from support import assert_same_values, assert_stats, unscaled, values
from support.arrays import EVERY

LIBC = ctypes.CDLL(None)
LIBC.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
LIBC.write.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
PAGE, PROT_NONE = mmap.PAGESIZE, 0


def guarded(array, edge):
    """A copy whose ``edge``, "start" or "end", is next to a guard page."""
    room = -(-array.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    for guard in (0, PAGE + room):
        assert LIBC.mprotect(memory.ctypes.data + guard, PAGE, PROT_NONE) == 0
    offset = PAGE if edge == "start" else PAGE + room - array.nbytes
    copy = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


def peak(array):
    return float(np.abs(array.astype(np.complex128)).max(initial=0))


@pytest.fixture(scope="module", params=_native.instruction_sets())
def backend(request):
    chosen = CpuBackend(request.param, 2)
    with registry.using(chosen):
        yield chosen


@pytest.fixture(params=["start", "end"])
def put(request):
    return functools.partial(guarded, edge=request.param)


@pytest.mark.parametrize(("edge", "inside", "outside"), [("start", 0, -1), ("end", 19, 20)])
def test_the_byte_beyond_the_edge_cannot_be_read(edge, inside, outside):
    array = guarded(np.ones(5, np.float32), edge)
    reader, writer = os.pipe()  # The kernel answers a bad address with an error, not a signal.
    written = [LIBC.write(writer, array.ctypes.data + at, 1) for at in (inside, outside)]
    os.close(reader)
    os.close(writer)
    assert written == [1, -1]


@pytest.mark.parametrize("case", testing.CASES)
def test_conformance(backend, put, case):
    testing.check_backend(backend, case, from_numpy=put)


@pytest.mark.parametrize("name", [*EVERY, np.dtype(np.longdouble).name])
@pytest.mark.usefixtures("backend")
def test_sources_and_targets_of_every_tail_length(put, name):
    dtype = FORMATS[name].dtype
    # The last two are where the loops start to read four streams, and to use threads.
    sizes = [*range(dtype.itemsize, 300, dtype.itemsize), 8192 + 48, 131_072 + 48, 1 << 20]
    for size in sizes:
        plain = values(size // dtype.itemsize, dtype=dtype)
        for step in (1, -1, 2) if size > 240 else (1,):
            source, expected = put(plain)[::step], plain[::step]
            assert ng.all_finite([source])
            assert_stats(ng.stats(source), expected)
            assert fast_path.peaks([source]) == [pytest.approx(peak(expected), 1e-15)]
            for wanted in (unscaled(expected, 3.0), unscaled(expected, 3.0, np.float32)):
                target = put(np.zeros_like(wanted))
                assert not ng.unscale(source, 3.0, out=target)[1]
                assert_same_values(target, wanted)


@pytest.mark.parametrize("name", ["float16", "float32", "float64", "complex64"])
@pytest.mark.usefixtures("backend")
def test_scattered_elements_that_reach_the_edge(put, name):
    for step, count in itertools.product((2, -2, 3), (5, 64, 1000, 40_001)):
        plain = values((count - 1) * abs(step) + 1, dtype=name)
        whole = put(plain)
        assert ng.all_finite(whole[::step])
        assert not ng.unscale_(whole[::step], 3.0)
        plain[::step] = unscaled(plain[::step], 3.0)
        assert_same_values(whole, plain)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.usefixtures("backend")
def test_a_peak_is_found_wherever_it_lies(put, name):
    for count in 1, 131, 300_001:
        array = put(np.zeros(count, FORMATS[name].dtype))
        for place, value in itertools.product({0, count // 3, count - 1}, (-3, -np.inf, np.nan)):
            array[place] = value
            expected = [3 if value == -3 else np.inf, 0]
            assert fast_path.peaks([array, array[:0]]) == expected
            array[place] = -0.0


# Rows of under one vector, of whole vectors, and of neither. Threads share the last shape.
SLICES = [(1, 2, 64), (1, 3, 17), (1, 5, 3), (3, 7, 32), (2, 9, 65), (3, 1031, 96)]


@pytest.mark.parametrize("name", ["float8_e5m2", "float16", "float32", "float64", "complex64"])
@pytest.mark.usefixtures("backend")
def test_a_slice_of_columns_is_read_and_written_and_its_gaps_are_not(put, name):
    dtype = FORMATS[name].dtype
    for (blocks, rows, width), side in itertools.product(SLICES, (0, 1)):
        inside = np.s_[:, 1:, -width:] if side else np.s_[:, :-1, :width]
        plain = np.full((blocks, rows + 1, width + 5), np.nan, dtype)
        plain[inside] = values((blocks, rows, width), dtype=dtype)
        whole = put(plain)
        part = whole[inside]
        assert ng.all_finite(part)
        for place in itertools.product(*({0, n // 2, n - 1} for n in part.shape)):
            part[place] = np.inf
            assert not ng.all_finite(part), place
            part[place] = plain[inside][place]
        assert not ng.unscale_(part, 3.0)
        plain[inside] = unscaled(plain[inside], 3.0)
        assert_same_values(whole, plain)
        part[-1, 1, -1] = np.nan
        assert ng.unscale_(part, 3.0)


@pytest.mark.parametrize("count", [1, 300, 3000], ids=["one", "with the GIL", "without"])
@pytest.mark.usefixtures("backend")
def test_torch_tensors_by_the_shortcut(put, count):
    torch = pytest.importorskip("torch")
    plain = values((count, 251))
    whole = put(plain)
    order = np.random.default_rng(0).permutation(count)
    tensors = [torch.from_numpy(whole[row]) for row in order]
    assert fast_path.all_finite(tensors) is True
    assert fast_path.peaks(tensors) == np.abs(plain[order]).max(axis=1).tolist()
    assert_stats(fast_path.stats(tensors)[-1], plain[order[-1]])
    assert fast_path.unscale_([*tensors, tensors[count // 2][-1:]], 3.0) is None
    freed = torch.ones(9)[2:]
    freed.untyped_storage().resize_(32)
    assert fast_path.unscale_([*tensors, freed], 3.0) is None
    assert fast_path.unscale_(tensors, 3.0) is False
    assert_same_values(whole, unscaled(plain, 3.0))
    whole[-1, -1] = np.nan
    assert fast_path.all_finite(tensors) is False
