"""Run by test_ranks.py, once for each of two gloo ranks on loopback."""

import contextlib
import datetime
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nanguard as ng

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=90), 2, rank)
mesh = init_device_mesh("cpu", (2,))
WRAPS = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": lambda m: fully_shard(m, mesh=mesh)}
FAULTS = {"input": {"x": torch.nan}, "log": {"shift": -100.0}, "sqrt": {"slope": 0.0}}


def agreed(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    assert both[0] == both[1], both
    return value


def weights(model):
    return [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()]


def start(wrap):
    torch.manual_seed(0)
    return WRAPS[wrap](nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)))


def train(wrap, op, action, accumulates=False):
    model = start(wrap)
    optimizer = torch.optim.Adam(model.parameters())
    dumps = folder / f"{wrap}-{op}-{action}-{accumulates}"
    guard = ng.Guard(model, optimizer, on_nonfinite=action, dump_dir=dumps)

    @guard
    def step(last, x=1.0, shift=100.0, slope=1.0):
        with contextlib.nullcontext() if last or wrap != "ddp" else model.no_sync():
            y = model(torch.ones(3, 4) * torch.tensor(x))
            ((y + shift).log() + (y * y * slope).sqrt()).mean().backward()
        if last:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(2):
        before = weights(model)
        with pytest.raises(ng.NonFiniteError) if action == "raise" else contextlib.nullcontext():
            step(not accumulates, **(FAULTS[op] if rank == 1 else {}))
            accumulates and step(True)
        assert agreed(weights(model)) == before
        step(True)
        assert agreed(weights(model)) != before
    seen = [(x.finding.op, x.finding.rank, x.rank, x.count) for x in guard.incidents]
    assert agreed(seen) == [(op, 1, 1, 1), (op, 1, 1, 2)], (wrap, seen)
    assert [each.name for each in dumps.iterdir()] == ["step-00000000-rank1"]


# torch 2.6 has FSDP2 only for accelerators.
for wrap in WRAPS if hasattr(torch.cpu.Stream, "record_event") else ["ddp"]:
    for op in FAULTS:
        train(wrap, op, "skip")
    train(wrap, "sqrt", "raise")
    train(wrap, "sqrt", "skip", accumulates=True)

    batches = [torch.full((2, 4), float(rank)) for _ in range(3)]
    batches[1][1, 0] = torch.nan if rank else 0
    audit = ng.audit(start(wrap), batches, lambda model, x: {"x": x.mean(), "y": model(x).mean()})
    agreed(audit.to_json())
    assert (audit[0].batches, audit[0].ranks, audit[0].finding.rank) == (6, {1: {1: [1]}}, 1)
    assert audit[0].metrics["x"] == pytest.approx(2 / 5)
model = start("ddp")
with pytest.raises(RuntimeError, match="under Join"), model.join():
    ng.Guard(model, torch.optim.SGD(model.parameters()))(lambda: None)()
dist.barrier()
# A gloo thread that frees its last tensor while Python is closing down aborts the process.
sys.stdout.flush()
os._exit(0)
