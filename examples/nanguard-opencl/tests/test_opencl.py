import subprocess
import sys

import numpy as np
import pytest

import nanguard
import nanguard.testing

nanguard_opencl = pytest.importorskip("nanguard_opencl")


@pytest.mark.parametrize("case", nanguard.testing.CASES)
def test_conformance(case):
    nanguard.testing.check_backend("opencl", case)


def test_a_contiguous_array_is_not_copied_to_the_host(monkeypatch):
    array = nanguard_opencl.OpenCLBackend().from_numpy(np.float16([4, np.inf, 8]))
    monkeypatch.setattr(nanguard_opencl, "_download", None)
    assert nanguard.stats(array[1:]).first_bad == (0,)
    assert nanguard.unscale_([array, array[:]], 2.0)
    assert array.get().tolist() == [2, np.inf, 4]


def test_it_works_with_no_import_or_registration():
    program = """
import numpy, pyopencl, pyopencl.array, nanguard
queue = pyopencl.CommandQueue(pyopencl.create_some_context(interactive=False))
array = pyopencl.array.to_device(queue, numpy.float32([1, 0, 2]))
nanguard.check(array)
nanguard.check(1 / array, "inverse")
"""
    result = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, text=True)
    assert "NonFiniteError: Inf in 'inverse'" in result.stderr
    assert "inverse[1]  1  [inf]  0.5" in result.stderr


def test_a_sub_buffer_is_the_same_memory_and_a_read_only_one_is_refused():
    whole = nanguard_opencl.OpenCLBackend().from_numpy(np.full(2048, 8, np.float32))
    cl = nanguard_opencl.cl
    half = cl.array.Array(whole.queue, 1024, np.float32, data=whole.data.get_sub_region(4096, 4096))
    nanguard.unscale_([whole[1024:], half, half[::-1]], 2.0)
    nanguard.unscale_(half[1::2], 2.0)
    assert whole.get()[1022:1026].tolist() == [8, 8, 4, 2]
    locked = whole.data.get_sub_region(0, 4096, cl.mem_flags.READ_ONLY)
    with pytest.raises(ValueError, match="read-only"):
        nanguard.unscale_(cl.array.Array(whole.queue, 1024, np.float32, data=locked), 2.0)
