"""Run by test_distributed.py, once for each of two gloo ranks on loopback."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import nanguard as ng
from nanguard.torch import GradScaler, MasterWeights

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=60), 2, rank)
mesh, world = init_device_mesh("cpu", (2,)), dist.group.WORLD


def agreed(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    assert both[0] == both[1], both
    return value


def weights(model):
    return [
        (p.full_tensor() if hasattr(p, "full_tensor") else p).tolist() for p in model.parameters()
    ]


def train(wrap, kind, dtype=torch.float32):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)).to(dtype))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = optimizer if dtype == torch.float32 else MasterWeights(optimizer)
    scaler, history = (
        GradScaler("cpu", 64.0) if kind is GradScaler else kind(64.0),
        [weights(model)],
    )
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(model(torch.full((2, 4), rank + 1.0, dtype=dtype)).float().mean()).backward()
        if (rank, step) == (1, 1):  # After the gradients are reduced, so that rank 0 cannot see it.
            gradient = next(model.parameters()).grad
            getattr(gradient, "_local_tensor", gradient)[0, 0] = torch.inf
        if kind is GradScaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            if not (found := scaler.unscale_(optimizer)):
                optimizer.step()
            scaler.update(found)
        history.append(agreed(weights(model)))
    assert history[0] != history[1] == history[2] != history[3]
    assert agreed(scaler.get_scale()) == 32


wraps = [nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)]
# torch 2.6 has FSDP2 only for accelerators.
for wrap in wraps if hasattr(torch.cpu.Stream, "record_event") else wraps[:1]:
    train(wrap, GradScaler)
    train(wrap, ng.LossScaler)
    train(wrap, GradScaler, torch.float16)

whole = torch.arange(15.0).reshape(5, 3)
whole[4, 1] = torch.nan
x = {
    name: distribute_tensor(whole, mesh, [how])
    for name, how in (("rows", Shard(0)), ("copies", Replicate()))
}
assert ng.all_finite(x["rows"]) == (rank == 0)
assert not ng.all_finite(x["rows"], group=world)
report = agreed(ng.scan({**x, "own": torch.tensor([1.0 + rank])}, group=world))
assert report["rows"] == report["copies"] == ng.stats(whole)
assert (dict(report.ranks), report["own"].mean) == ({"rows": (1,), "copies": (0, 1)}, 1.5)
assert ng.Report.from_json(report.to_json()) == report
assert "Bad on rank" in str(report)


def poisoned_on_rank_1():
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(3):
        model(torch.full((1, 2), float((rank, step) != (1, 2))).log()).sum().backward()
        optimizer.step()


finding = ng.explain(poisoned_on_rank_1)
assert (finding.rank, finding.step) == (rank, 2), finding
assert ("log of zero" if rank else "another process") in finding.cause, finding

alone = [dist.new_group([each]) for each in range(2)][rank]
assert ng.LossScaler(group=alone).unscale_(torch.tensor([torch.inf if rank else 1.0])) == bool(rank)

if rank:  # An error on one rank does not leave the other waiting.
    with pytest.raises(TypeError):
        ng.all_finite(object(), group=world)
else:
    assert not ng.all_finite(1.0, group=world)
dist.destroy_process_group()
