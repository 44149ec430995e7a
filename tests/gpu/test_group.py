"""A process group of one rank: NCCL on a GPU, and gloo on the CPU."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nanguard as ng
from nanguard.torch import GradScaler
from support import NAN
from support.training import assert_same, batch

LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",  # It would listen on a fixed port, and two runs may be side by side.
}


def sharded(model, device):
    if device == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch has FSDP2 only for accelerators")
    return fully_shard(model, mesh=init_device_mesh(device, (1,)))


WRAPS = {
    "ddp": lambda model, device: nn.parallel.DistributedDataParallel(model),
    "fsdp": sharded,
}


@pytest.fixture(scope="module")
def group(device, tmp_path_factory):
    if device == "sim":
        pytest.skip("neither gloo nor NCCL serves it")
    store = dist.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)
    backend, timeout = "nccl" if device == "cuda" else "gloo", datetime.timedelta(seconds=60)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK_ONLY.items():
            patch.setenv(name, value)
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
        yield dist.group.WORLD
        dist.destroy_process_group()


@pytest.fixture
def votes(group, monkeypatch):
    """Each all-reduce's device and value. One rank would reach the right verdict without any."""
    votes, all_reduce = [], dist.all_reduce

    def watched(tensor, *args, **kwargs):
        if tensor.dtype == torch.int32:
            votes.append((tensor.device.type, tensor.flatten()[0].item()))
        return all_reduce(tensor, *args, **kwargs)

    monkeypatch.setattr(dist, "all_reduce", watched)
    return votes


def start(device, wrap):
    torch.manual_seed(0)
    model = WRAPS[wrap](nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)).to(device), device)
    return model, torch.optim.Adam(model.parameters(), 0.01)


def weights(model):
    return [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()]


def test_checks_go_through_the_group(device, group, votes):
    x = {"good": batch().to(device), "bad": batch(bad=NAN).to(device)}
    assert ng.all_finite(x["good"], group=group)
    assert not ng.all_finite(x, group=group)
    assert votes == [(device, 0), (device, 1)]
    report = ng.scan(x, group=group)
    assert (dict(report.ranks), report["bad"].first_bad) == ({"bad": (0,)}, (2, 1))


@pytest.mark.parametrize("wrap", WRAPS)
def test_the_guard_votes_to_skip_a_bad_step(device, wrap, votes):
    def stepper(model, optimizer):
        def step(seed, slope=1.0):
            optimizer.zero_grad()
            (model(batch(seed).to(device)).square() * slope).sqrt().mean().backward()
            optimizer.step()

        return step

    twin, own = start(device, wrap), start(device, wrap)
    for seed in (0, 2):
        stepper(*twin)(seed)
    guard = ng.Guard(*own, on_nonfinite="skip")
    step = guard(stepper(*own))
    for seed in range(3):
        step(seed, slope=float(seed != 1))
    (incident,) = guard.incidents
    assert (incident.step, incident.rank, incident.finding.op) == (1, 0, "sqrt")
    assert set(votes) == {(device, 0), (device, 1)}
    assert weights(own[0]) == weights(twin[0])


def test_the_scaler_votes_once_a_step_and_matches_torchs(device, votes):
    def train(kind):
        (model, optimizer), scaler = start(device, "ddp"), kind(device, 64.0)
        for seed in range(3):
            optimizer.zero_grad()
            x = batch(seed, NAN if seed == 1 else None).to(device)
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights(model), scaler.state_dict()

    assert_same(train(GradScaler), train(torch.amp.GradScaler))
    assert votes == [(device, 0), (device, 1), (device, 0)]
