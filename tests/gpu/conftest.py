"""Runs each test that takes ``device`` on the CPU, and on CUDA where there is a GPU.

DEVICE=cuda or DEVICE=sim runs them on that alone; the second is ``support.simulated_device``.
WITHOUT_BACKEND=1 hides CuPy, or the simulated device's kernels.
"""

import os
import sys

import pytest
import torch

from nanguard.devices import registry
from nanguard.frameworks.torch import operators
from nanguard_backends.cuda.driver import Driver

DEVICE, WITHOUT_BACKEND = os.environ.get("DEVICE"), os.environ.get("WITHOUT_BACKEND") == "1"
DEVICES = [DEVICE] if DEVICE else ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

if WITHOUT_BACKEND:
    assert "cupy" not in sys.modules, "CuPy was imported before it could be hidden"
    sys.modules["cupy"] = None
if DEVICE == "sim":
    from support import simulated_device

    if not WITHOUT_BACKEND:
        registry.register_backend(simulated_device.Kernels)


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.fail("torch finds no GPU", pytrace=False)
    return request.param


@pytest.fixture
def sim():
    """For a test that counts reads, or that needs something else which only this device has."""
    if DEVICE != "sim":
        pytest.skip("this needs DEVICE=sim")
    return simulated_device


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The results are the same on every route, so they cannot show which one was taken."""
    if "device" not in item.fixturenames:
        return (yield)
    routes = set()

    def watch(owner, name, route):
        def watched(*args, **kwargs):
            routes.add(route)
            return original(*args, **kwargs)

        original = getattr(owner, name)
        patch.setattr(owner, name, watched)

    with pytest.MonkeyPatch.context() as patch:
        watch(Driver, "submit", "kernels")
        watch(operators.Operators, "accepts", "operators")
        watch(operators.Operators, "find_in_alike", "operators")
        watch(operators.Operators, "unscale_alike", "operators")
        watch(operators.Operators, "passes_nan_on", "sizes")
        if DEVICE == "sim":
            watch(simulated_device.Kernels, "_host", "kernels")
        patch.setattr(operators, "warn", lambda _: routes.add("host copy"))
        result = yield
    intended = intended_routes(item.funcargs["device"])
    if item.funcargs["device"] != "cpu":  # A guard takes each tensor's size by torch's operators.
        routes = routes - {"sizes"} or (intended if routes else routes)
    assert routes == intended, f"it took {sorted(routes)}, not {sorted(intended)}"
    return result


def intended_routes(device):
    if device == "cpu":
        return set()
    has_kernels = not WITHOUT_BACKEND and (DEVICE or registry.backend_for(device) is not None)
    return {"kernels" if has_kernels else "operators"}
