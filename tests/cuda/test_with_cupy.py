"""What the real CuPy and NVRTC can tell without a GPU."""

import importlib.util
import re
from types import SimpleNamespace

import pytest

from nanguard_backends.cuda import driver
from support import run_python
from support.host_gpu import HostGpu

COMMON = r"(find_\d|(stats|unscale|master)_b?float(16|32))"


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_every_kernel_compiles_to_wide_loads_and_nothing_that_flushes(architecture):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(driver.source(), "kernels.cu", [], [])
    nvrtc.compileProgram(program, [*driver.OPTIONS, f"-arch={architecture}", "-ftz=true"])
    ptx = nvrtc.getPTX(program).decode()
    assert nvrtc.getCUBIN(program)
    assert ".ftz" not in ptx
    kernels = dict(re.findall(r"(?s)\.entry (\w+)(.*?)(?=\.entry|\Z)", ptx))
    assert list(kernels) == re.findall(r"(?m)^KERNEL\((\w+),", driver.source())
    for name, body in kernels.items():
        assert re.search(r"ld\.global\.(v4\.\w32|v2\.\w64)", body), name
        if re.fullmatch(COMMON, name):
            assert ".local" not in body, name
            assert ("st.global.v4" in body) == name.startswith(("unscale", "master")), name


def test_the_stand_in_for_cupy_offers_nothing_that_cupy_lacks():
    def compare(stand_in, real):
        for name, value in vars(stand_in).items():
            if isinstance(value, SimpleNamespace):
                compare(value, getattr(real, name))
            elif isinstance(value, int):
                assert getattr(real, name) == value
            else:
                assert callable(getattr(real, name))

    cupy = pytest.importorskip("cupy")
    compare(HostGpu(None).as_cupy(), cupy)
    stream = cupy.cuda.Stream.from_external(driver._External(7))
    assert (stream.ptr, callable(stream.record), callable(stream.wait_event)) == (7, True, True)
    assert hasattr(cupy.RawKernel(driver.source("find_4"), "find_4", driver.OPTIONS), "code")
    assert hasattr(cupy.RawKernel, "kernel")


@pytest.mark.parametrize("hide_cupy", [True, False])
def test_without_cupy_or_a_gpu_tensors_are_copied_with_one_warning(hide_cupy):
    result = run_python(
        f"""
        import sys, warnings, numpy as np, nanguard as ng
        warnings.simplefilter("always")
        from nanguard.devices import registry
        registry._has_nvidia_driver = lambda: True
        if {hide_cupy}:
            sys.modules["cupy"] = None
        values = np.array([1, np.nan])

        class Opaque:
            __cuda_array_interface__ = values.__array_interface__

        class Copyable(Opaque):
            def __array__(self, dtype=None, copy=None):
                return values

        assert not ng.all_finite(Copyable()) and ng.stats(Copyable()).first_bad == (1,)
        try:
            ng.all_finite(Opaque())
        except TypeError as error:
            print(error)
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert result.stderr.count("copied to the host") == 1
    missing = hide_cupy or not importlib.util.find_spec("cupy")
    for text in (result.stderr, result.stdout):
        assert ("cupy-cuda12x" if missing else "no GPU") in text
