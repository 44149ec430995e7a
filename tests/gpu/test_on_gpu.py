"""Needs a GPU. scripts/gpu_check.sh runs these; anywhere else they are skipped."""

import os
import subprocess
import sys

import numpy as np
import pytest

import nanguard as ng
from nanguard import testing
from nanguard.base.errors import BackendError
from nanguard.devices import registry
from nanguard.devices.verdicts import parts_of
from support import NAN, assert_same_values, unscaled, values

if registry.backend_for("cuda") is None and os.environ.get("DEVICE") != "cuda":
    pytest.skip("there is no GPU", allow_module_level=True)

import cupy
import jax
import torch

from nanguard.frameworks.torch import memory

# The warning about a host copy is an error, so that these cannot pass on the fallback.
pytestmark = pytest.mark.filterwarnings("error:nanguard")

CYCLES = 300_000_000  # Of torch.cuda._sleep: about a fifth of a second.


def to_torch(array):
    raw = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    dtype = getattr(torch, array.dtype.name)
    flat = raw.cuda().view(dtype) if array.size else torch.empty(0, dtype=dtype, device="cuda")
    return flat.reshape(array.shape)


class DlpackOnly:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


MAKERS = {"cupy": None, "torch": to_torch, "jax": jax.device_put}


@pytest.mark.parametrize("case", testing.CASES)
@pytest.mark.parametrize("library", MAKERS)
def test_conformance(library, case):
    testing.check_backend("cuda", case, from_numpy=MAKERS[library])


@pytest.mark.parametrize("wrap", [lambda t: t, DlpackOnly])
def test_work_is_ordered_on_a_side_stream(wrap):
    tensor = torch.ones(1 << 20, device="cuda")
    assert ng.all_finite(tensor)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        tensor[-1:].fill_(NAN)
        assert not ng.all_finite(wrap(tensor))
        torch.cuda._sleep(CYCLES)
        tensor.fill_(8)
        found = ng.unscale_(wrap(tensor), 2.0)
        assert (tensor + 1).min().item() == tensor.max().item() + 1 == 5
        assert not found


def test_cupy_work_is_ordered_on_its_own_side_stream():
    array, side = cupy.ones(1 << 20, "float32"), torch.cuda.Stream()
    assert ng.all_finite(array)
    with torch.cuda.stream(side), cupy.cuda.ExternalStream(side.cuda_stream):
        torch.cuda._sleep(CYCLES)
        array.fill(NAN)
        assert not ng.all_finite(array)


def test_unscale_does_not_wait():
    tensor, scale = torch.full((1000,), 8.0, device="cuda"), torch.tensor(2.0, device="cuda")
    assert not ng.unscale_(tensor, scale)
    torch.cuda._sleep(CYCLES)
    found = ng.unscale_(tensor, scale)
    assert not torch.cuda.current_stream().query()
    assert not found
    assert tensor[0].item() == 2


@pytest.mark.parametrize(("value", "expected"), [(1.0, 0), (NAN, 1)])
def test_a_verdict_is_written_on_the_device_with_no_wait(value, expected):
    tensor = torch.full((1000,), value, device="cuda")
    flag = torch.full((), 9, dtype=torch.int32, device="cuda")
    assert ng.unscale_(tensor, 2.0) == bool(expected)
    torch.cuda._sleep(CYCLES)
    (ticket,) = parts_of(ng.unscale_(tensor, 2.0))
    assert ticket.write_to(memory.dense(flag))
    assert not torch.cuda.current_stream().query()
    assert flag.item() == expected


def test_a_graph_capture_is_refused_and_goes_on():
    tensor = torch.full((1000,), 8.0, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensor.mul_(3)
        for call in ng.all_finite, ng.stats, lambda x: ng.unscale_(x, 2.0):
            with pytest.raises(BackendError, match="CUDA graph"):
                call(tensor)
    graph.replay()
    assert not ng.unscale_(tensor, 2.0)
    assert tensor[0].item() == 12


def test_no_context_is_made_on_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    program = """
import torch, nanguard as ng
x = torch.ones(1000, device="cuda:1")
assert ng.all_finite(x) and not ng.unscale_(x, 2.0) and ng.stats(x).max == 0.5
assert [torch._C._cuda_hasPrimaryContext(number) for number in (0, 1)] == [False, True]
"""
    subprocess.run([sys.executable, "-W", "error:nanguard", "-c", program], check=True)


def test_a_nest_on_the_cpu_and_every_gpu():
    devices = ["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    assert "cuda:0" in devices
    x = [torch.from_numpy(values(5000, (4999, NAN))).to(device) for device in devices]
    assert [stats.device for stats in ng.scan(x).bad.values()] == devices
    assert ng.unscale_(x, 3.0)
    for tensor in x:
        assert_same_values(tensor.cpu(), unscaled(values(5000, (4999, NAN)), 3.0))


def test_more_than_2_to_the_31_elements():
    tensor = torch.zeros((1 << 31) + 1000, dtype=torch.float16, device="cuda")
    tensor[-3] = NAN
    stats = ng.stats(tensor)
    assert (stats.first_bad, stats.num_zero) == ((len(tensor) - 3,), len(tensor) - 1)
    assert (ng.all_finite(tensor), bool(ng.unscale_(tensor, 2.0))) == (False, True)


def test_paddle_tensors():
    paddle = pytest.importorskip("paddle")
    if not paddle.is_compiled_with_cuda():
        pytest.skip("this Paddle is for the CPU")
    tensor = paddle.to_tensor(values(5000, (4999, NAN)), place=paddle.CUDAPlace(0))
    assert (ng.stats(tensor).device, ng.stats(tensor).first_bad) == ("cuda:0", (4999,))
    assert ng.unscale_(tensor, 3.0)
    assert_same_values(tensor.numpy(), unscaled(values(5000, (4999, NAN)), 3.0))
