"""Runs each test that takes ``device`` on the CPU, and on CUDA where there is a GPU.

REQUIRE_GPU=1 leaves the CPU out and makes a missing GPU a failure. WITHOUT_CUPY=1 hides CuPy.
"""

import os
import sys

import pytest
import torch

from nanguard.devices import registry
from nanguard_backends.cuda import CudaBackend
from nanguard_backends.cuda.driver import Driver

REQUIRE_GPU, WITHOUT_CUPY = (
    os.environ.get(name) == "1" for name in ("REQUIRE_GPU", "WITHOUT_CUPY")
)
DEVICES = ["cuda"] if REQUIRE_GPU else ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

if WITHOUT_CUPY:
    assert "cupy" not in sys.modules, "CuPy was imported before it could be hidden"
    sys.modules["cupy"] = None


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.fail("torch finds no GPU", pytrace=False)
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The results are the same on every route, so they cannot show which one was taken."""
    if "device" not in item.fixturenames:
        return (yield)
    routes = set()
    submit, accepts = Driver.submit, CudaBackend.accepts

    def watched_submit(*args, **kwargs):
        routes.add("kernels")
        return submit(*args, **kwargs)

    def watched_accepts(backend, buffer):
        if not (accepted := accepts(backend, buffer)):
            routes.add(f"{buffer.format.name} refused by the kernels")
        return accepted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Driver, "submit", watched_submit)
        patch.setattr(CudaBackend, "accepts", watched_accepts)
        patch.setattr(registry, "warn_of_host_copy", lambda device: routes.add("host copy"))
        result = yield
    intended = intended_routes(item.funcargs["device"])
    assert routes == intended, f"it took {sorted(routes)}, not {sorted(intended)}"
    return result


def intended_routes(device):
    if WITHOUT_CUPY:
        with pytest.raises(ImportError):
            import cupy  # noqa: F401
    if device == "cpu":
        return set()
    has_cupy = not WITHOUT_CUPY and (REQUIRE_GPU or registry.backend_for(device) is not None)
    return {"kernels" if has_cupy else "host copy"}
