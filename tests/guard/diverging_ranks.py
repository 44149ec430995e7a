"""Run by test_ranks.py, once for each of two gloo ranks: they warn and go back alike."""

import datetime
import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import nanguard as ng

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank)
WRAPS = [nn.parallel.DistributedDataParallel]
if hasattr(FSDPModule, "reset_iter_state"):
    WRAPS.append(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))


def train(wrap, sync):
    """Rank 1 alone has an outlier at step 30, and the rate jumps at step 60."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, fused=True)
    if wrap is not WRAPS[0]:  # Fused SGD does not take shards.
        optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=True)
    guard = ng.Guard(model, optimizer, rollbacks=1, sync=sync)

    @guard
    def step(x, y):
        optimizer.zero_grad()
        (loss := (model(x) - y).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()
        return loss.item()

    torch.manual_seed(1 + rank)
    for number in range(100):
        optimizer.param_groups[0]["lr"] = 0.02 if number < 60 else 20.0
        x = torch.randn(16, 4)
        loss = step(x * (1000 if (number, rank) == (30, 1) else 1), x.sum(1, keepdim=True))
        if rank == 0:
            guard.state_dict()
    seen = [(each.finding.code, each.finding.since) for each in guard.warnings]
    assert seen == [("outlier-batch", 30), ("diverged", 60)], seen
    assert loss < 0.5, loss
    weights = [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()]
    dist.all_gather_object(both := [None, None], (weights, guard.state_dict()))
    assert both[0] == both[1]


for options in itertools.product(WRAPS, (True, False)):
    train(*options)
dist.barrier()
# A gloo thread that frees its last tensor while Python is closing down aborts the process.
os._exit(0)
