"""The tracer's torch programs, with the device as torch's default."""

import copy
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import nanguard as ng
from support import programs
from support.findings import what_it_says
from support.programs import faulty, healthy, remedied, reported  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")

OTHER_FRAMEWORKS = ("jax_", "numpy_", "paddle_")
TIED_TO_THE_CPU = {
    faulty.nan_in_batch: "torch.from_numpy ignores the default device",
    faulty.worker_thread: "a new thread does not inherit the default device",
    faulty.lightning_step: "it gives its Trainer accelerator='cpu'",
}
WITH_AUTOCAST = (faulty.batchnorm_stats_poisoned, healthy.gradscaler_overflow)
# On a few seeds in a hundred nothing overflows in these, and a GPU has another generator.
WITH_THE_CPUS_NUMBERS = (faulty.fp16_matmul_overflow, faulty.vae_exp_overflow)
PROGRAMS = [
    program
    for program in [*programs.FAULTY, *programs.HEALTHY]
    if not program.__name__.startswith(OTHER_FRAMEWORKS) and program not in TIED_TO_THE_CPU
]


def draw_on_the_cpu(device, monkeypatch):
    randn, uniform_ = torch.randn, torch.Tensor.uniform_

    def fill(tensor, *args, **kwargs):
        return tensor.copy_(uniform_(torch.empty_like(tensor, device="cpu"), *args, **kwargs))

    monkeypatch.setattr(torch, "randn", lambda *shape: randn(*shape, device="cpu").to(device))
    monkeypatch.setattr(torch.Tensor, "uniform_", fill)


def explain_on_the_cpu(program):
    """With the list ops that optimizers choose on a device."""
    with pytest.MonkeyPatch.context() as patch:
        module = sys.modules["torch.optim.optimizer"]
        patch.setattr(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
        return ng.explain(program)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_verdict(program, device, monkeypatch):
    # Only the simulated device has the CPU's kernels and random numbers, and so its very figures.
    on_the_cpu = explain_on_the_cpu(program) if device == "sim" else None
    if device == "sim" and program is faulty.sparse_gradient:
        pytest.skip("the simulated device has no sparse tensors")
    monkeypatch.setattr(healthy, "MASKED", copy.deepcopy(healthy.MASKED).to(device))
    if program in WITH_AUTOCAST:  # They name the CPU, which would leave a GPU in float32.
        monkeypatch.setattr(torch, "autocast", lambda _, dtype: torch.amp.autocast(device, dtype))
    if program in WITH_THE_CPUS_NUMBERS:
        draw_on_the_cpu(device, monkeypatch)
    if program is healthy.hf_gpt2_train_and_sample:
        # Here, so that no tensor made on import lands on the device.
        pytest.importorskip("transformers.models.gpt2.modeling_gpt2")
    with torch.device(device):
        # Untraced as well, because `explain` may stop a program before it returns.
        assert {tensor.device.type for tensor in tree_leaves(program())} == {device}
        finding = ng.explain(program)
    problem = programs.judge(program, lambda _: finding)
    assert problem is None, problem
    if device == "sim":
        assert what_it_says(finding) == what_it_says(on_the_cpu)


def test_cond_keeps_its_gradients(device):
    """On a GPU, its backward runs on a thread of the device's own."""
    x, w = (torch.full((2,), n, device=device, requires_grad=True) for n in (2.0, 3.0))
    with ng.trace():
        torch.cond(x.sum() > 0, lambda: x * w, lambda: x + w).sum().backward()
    assert (x.grad.tolist(), w.grad.tolist()) == ([3, 3], [2, 2])
