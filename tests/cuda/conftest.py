import ctypes
import functools
import subprocess
import sys
from pathlib import Path

import pytest

from nanguard.devices import registry
from nanguard_backends.cuda import CudaBackend, driver
from support.host_gpu import HostGpu

# A misaligned vector, which a GPU would refuse, traps here too.
FLAGS = "-std=c++17 -O2 -shared -fPIC -ffp-contract=off -U_FORTIFY_SOURCE -fno-strict-aliasing"
SANITIZER = "-fsanitize=alignment,shift,bounds -fsanitize-undefined-trap-on-error"


@pytest.fixture(scope="session")
def build_for_host(tmp_path_factory):
    def build(source):
        folder = tmp_path_factory.mktemp("cuda")
        (folder / "kernels.cpp").write_text(source)
        header = Path(__file__).with_name("host_cuda.h")
        command = ["c++", *FLAGS.split(), *SANITIZER.split(), "-include", header, "kernels.cpp"]
        subprocess.run([*command, "-o", "kernels.so"], cwd=folder, check=True)
        library = ctypes.PyDLL(folder / "kernels.so")
        library.host_launch.restype = ctypes.c_bool
        return library

    return build


@pytest.fixture(scope="session")
def library(build_for_host):
    return build_for_host(driver.source())


@pytest.fixture
def gpu(library, monkeypatch):
    """The CUDA backend is in use, with the CPU as its GPU."""
    gpu = HostGpu(library)
    monkeypatch.setitem(sys.modules, "cupy", gpu.as_cupy())
    monkeypatch.setattr(driver, "_BLOCKS_PER_PROCESSOR", 3)  # So that blocks span tensors.
    monkeypatch.setattr(driver, "_cuda_driver", functools.cache(gpu.as_cuda_driver))
    gpu.backend = CudaBackend()
    with registry.using(gpu.backend):
        yield gpu
