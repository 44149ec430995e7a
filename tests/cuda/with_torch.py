"""torch's tensors through the batches and the real kernels. test_batches.py runs this file.

The tensors are the simulated device's, which needs a process of its own.
"""

import gc
import weakref

import numpy as np
import pytest
import torch
from gpu.test_batches import *  # noqa: F403
from gpu.test_batches import contents, full

import nanguard as ng
from nanguard.base.errors import BackendError
from nanguard.devices import registry
from nanguard.frameworks.torch import memory
from nanguard_backends.cuda import CudaBackend, plan
from support import NAN, simulated_device

STREAM = 7


class OnSim(CudaBackend):
    name = device = "sim"


@pytest.fixture
def device(gpu, monkeypatch):
    """torch's own operations run at once, so each first lets what is ahead of it finish."""
    monkeypatch.setattr(memory, "stream_of", lambda _: STREAM)
    monkeypatch.setattr(simulated_device, "before_op", [lambda *_: gpu.drain((0, STREAM))])
    with registry.using(OnSim()):
        yield "sim"
    assert gpu.launches
    gpu.drain((0, STREAM))


@pytest.fixture
def gradients(device, gpu):
    """Of two dtypes, whose kernels have checked themselves."""
    tensors = [full(device, n).to([torch.float32, torch.float16][n % 2]) for n in range(300)]
    assert ng.all_finite(tensors)
    plan.of_batches.cache_clear()
    gpu.launches, gpu.waits = [], 0
    return tensors


def test_a_list_costs_a_launch_for_each_dtype_and_no_buffers(gpu, gradients, monkeypatch):
    monkeypatch.delattr(memory, "dense")
    found = ng.unscale_([None, *gradients], 2.0)
    assert gpu.waits == 0
    assert ng.all_finite(gradients)
    assert (bool(found), gpu.waits) == (False, 1)
    kernels = "unscale_float32", "unscale_float16", "find_4", "find_2"
    assert gpu.launches == [(name, 0, STREAM) for name in kernels]
    assert contents(*gradients[1:]) == [{4}] * 299


def test_a_plan_is_made_again_only_when_a_tensor_has_moved(gradients, device):
    scale = full(device, value=2.0)

    def plans_after_a_step(tensors):
        assert ng.all_finite(tensors)
        assert not ng.unscale_(tensors, scale)
        return plan.of_batches.cache_info().misses

    assert plans_after_a_step(gradients) == 2
    scale.fill_(4)
    assert plans_after_a_step([each.detach() for each in gradients]) == 2
    gradients[7] = gradients[7].clone()
    assert plans_after_a_step(gradients) == 4
    assert contents(*gradients[1:]) == [{0.25}] * 299


@pytest.mark.parametrize("let_go", ["del", "data"])
def test_memory_lives_until_its_kernel_is_done_and_no_plan_holds_it(gradients, device, let_go):
    arrays = np.full(5000, 8, np.float32), np.float32([2])
    x, scale = (simulated_device._as_sim(torch.from_numpy(each)) for each in arrays)
    alive, other = [weakref.ref(each) for each in arrays], full(device, 1)
    found = ng.unscale_([x], scale)
    if let_go == "data":
        x.data = scale.data = other
    else:
        del x, scale
    del arrays
    gc.collect()
    assert [each()[-1] for each in alive] == [8, 2]
    assert not found
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_memory_is_let_go_by_a_later_call_if_the_answer_is_never_read(gradients):
    ng.unscale_(gradients, 2.0)
    alive = weakref.ref(gradients.pop())
    assert contents(alive()) == [{4}]
    assert ng.all_finite(gradients)
    gc.collect()
    assert alive() is None


def test_a_graph_capture_is_refused_and_turns_nothing_off(gpu, gradients):
    gpu.capturing.add(STREAM)
    for call in ng.all_finite, lambda x: ng.unscale_(x, 2.0):
        with pytest.raises(BackendError, match="CUDA graph"):
            call(gradients)
    gpu.capturing.clear()
    assert not ng.unscale_(gradients, 2.0)
    assert (len(gpu.launches), contents(gradients[-1])) == (2, [{4}])


def test_torchs_operators_stand_in_until_an_error_has_passed(gpu, device, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    tensors = [full(device, 3), full(device, 1, value=NAN)]
    with monkeypatch.context() as patch:
        patch.setattr("cupy.empty", no_memory)
        with pytest.warns(RuntimeWarning, match="MemoryError"):
            assert ng.unscale_(tensors, 2.0)
    assert not gpu.launches
    monkeypatch.setattr("nanguard.devices.self_checks.monotonic", lambda: float("inf"))
    assert ng.unscale_(tensors, 2.0)
    assert (gpu.launches[-1], contents(tensors[0])) == (("unscale_float32", 0, STREAM), [{2}])


def test_a_mode_of_the_programs_is_not_called_for_each_tensor(gradients):
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen = []
    with Watching():
        assert not ng.unscale_(gradients, 2.0)
    assert len(seen) < len(gradients)
