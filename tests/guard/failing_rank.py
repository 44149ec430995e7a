"""Run by test_ranks.py, once for each of two gloo ranks: one of them cannot finish its replay."""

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
mesh = init_device_mesh("cpu", (2,))
fails_in = None


class Fragile(nn.Module):
    """It runs out of memory in the pass that `fails_in` names."""

    def forward(self, x):
        def fail(*_):
            raise torch.OutOfMemoryError("out of memory")

        if fails_in == "forward":
            fail()
        if fails_in == "backward":
            x.register_hook(fail)
        return x


def sharded(model):
    for each in (model[0], model[2], model):
        fully_shard(each, mesh=mesh)
    return model


def train(wrap, weak_rank, where, logs, poisoned):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 6), Fragile(), nn.Linear(6, 2)))
    optimizer, calls = torch.optim.Adam(model.parameters()), itertools.count()
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")

    @guard
    def step(x, shift):
        global fails_in
        fails_in = where if next(calls) == 2 and poisoned and rank == weak_rank else None
        optimizer.zero_grad()
        loss = (model(x) + shift).log().mean()
        if logs:
            dist.all_reduce(loss.detach().clone())
        loss.backward()
        optimizer.step()

    for number in (0, 1, 2, 3) if poisoned else (0, 2, 3):
        step(torch.full((2, 4), 1.0 + number + rank), -100.0 if number == rank == 1 else 100.0)
    return [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()], guard


WRAPS = [nn.parallel.DistributedDataParallel]
WRAPS += [sharded] if hasattr(FSDPModule, "reset_iter_state") else []
for (*options,) in itertools.product(WRAPS, (0, 1), ("forward", "backward"), (False, True)):
    weights, guard = train(*options, poisoned=True)
    assert weights == train(*options, poisoned=False)[0], options
    (incident,) = guard.incidents
    assert incident.rank == 1, options
    assert incident.finding.op == "log" if incident.finding else "replay" in incident.note, options
    if options[0] is not sharded and options[1] == 0 and not options[3]:
        assert incident.finding, "under DDP alone, a replay needs no other rank"


def exchange(x):
    """Rank 0 is stuck in its send until rank 1 has come to its second operation."""
    received = torch.empty_like(x)
    if rank == 0:
        dist.send(x, 1)
        dist.recv(received, 1)
    else:
        sent = dist.isend(x, 0)
        dist.recv(received, 0)
        sent.wait()
    return received


model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters())
guard = ng.Guard(model, optimizer, on_nonfinite="skip")


@guard
def step_that_sends(shift, slope):
    optimizer.zero_grad()
    own = (model(torch.ones(2, 4)) + shift).log()
    ((own + exchange(own.detach())).square() * slope).sqrt().sum().backward()
    optimizer.step()


for shift, slope in (100, 1), (100 - 200 * rank, 1), (100, 1), (100, rank), (100, 1):
    step_that_sends(shift, slope)
sent, later = guard.incidents
assert (sent.step, sent.rank, sent.finding.op) == (1, 1, "log")
assert (later.step, later.finding) == (3, None)
assert "send to each other" in later.note
assert ng.all_finite(model)
dist.barrier()
# A gloo thread that frees its last tensor while Python is closing down aborts the process.
sys.stdout.flush()
os._exit(0)
