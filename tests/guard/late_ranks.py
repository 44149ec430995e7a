"""Run by test_ranks.py, once for each of two gloo ranks: guards with ``sync=False``."""

import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import nanguard as ng

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank)
mesh = init_device_mesh("cpu", (2,))
WRAPS = {"ddp": nn.parallel.DistributedDataParallel, "alone": lambda model: model}
if hasattr(FSDPModule, "reset_iter_state"):
    WRAPS["fsdp"] = lambda model: fully_shard(model, mesh=mesh)


def train(wrap, numbers, action="skip", asker=None):
    """Step 1 is bad on rank 1 alone."""
    torch.manual_seed(0)
    model = WRAPS[wrap](nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    guard = ng.Guard(model, optimizer, on_nonfinite=action, sync=False)

    @guard
    def step(x, shift):
        optimizer.zero_grad()
        (model(x) + shift).log().mean().backward()
        optimizer.step()

    for number in numbers:
        step(torch.full((2, 4), 1.0 + number + rank), -100.0 if number == rank == 1 else 100.0)
        if rank == asker:
            assert guard.state_dict()["total"] == len(guard.incidents) == (number >= 1)
        if rank == asker == number == 1 and wrap != "fsdp":
            assert guard.incidents[0].finding.op == "log"
    return [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()], guard


for wrap in WRAPS:
    for asker in None, 0, 1:
        weights, guard = train(wrap, range(4), asker=asker)
        assert weights == train(wrap, (0, 2, 3))[0], (wrap, asker)
        seen = [(each.step, each.rank, each.finding.op) for each in guard.incidents]
        assert seen == [(1, 1, "log")], (wrap, asker, seen)
    with pytest.raises(ng.NonFiniteError, match="step 1 on rank 1"):
        train(wrap, range(3), "raise")


def with_hidden_gradients(wrap, sync):
    """Rank 1 fails in the last call of an update, so the replay falls in the next one's first."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    model = WRAPS["fsdp"](model) if wrap == "fsdp" else WRAPS["ddp"](model, **STATIC)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=sync)

    @guard
    def step(x, shift, is_last):
        if wrap == "fsdp":
            model.set_requires_gradient_sync(is_last)
        (model(x) + shift).log().mean().backward()
        if is_last:
            optimizer.step(), optimizer.zero_grad()

    for number in range(8):
        step(torch.randn(2, 4) + rank, -100.0 if (number, rank) == (3, 1) else 9.0, number % 2 == 1)
        if rank == 0:
            assert len(guard.incidents) == (number >= 3)
    assert [each.step for each in guard.incidents] == [3]
    return [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()]


STATIC = {"static_graph": True, "gradient_as_bucket_view": True}
for wrap in [each for each in WRAPS if each != "alone"]:
    assert with_hidden_gradients(wrap, sync=False) == with_hidden_gradients(wrap, sync=True), wrap
dist.barrier()
# A gloo thread that frees its last tensor while Python is closing down aborts the process.
sys.stdout.flush()
os._exit(0)
