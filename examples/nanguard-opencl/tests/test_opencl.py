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
