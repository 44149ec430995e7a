"""What differs with several GPUs, as far as the simulated device can show it."""

import pytest
import torch
import torch.distributed as dist

import nanguard as ng
from nanguard.torch import GradScaler
from support import NAN
from support.training import Net, batch, is_finite, plain_step


class DeviceGroup(dist.ProcessGroup):
    """One rank of a backend that, as NCCL does, takes only the device's tensors."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)

    def allreduce(self, tensors, options=None):
        votes.append(tensors[0].device)
        return done()

    def allgather(self, outputs, inputs, options=None):
        outputs[0][0].copy_(inputs[0])
        return done()


votes = []


def done():
    (future := torch.futures.Future()).set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(future)


@pytest.fixture
def group(sim, monkeypatch):
    dist.Backend.register_backend("simccl", DeviceGroup, devices=["sim"])
    dist.init_process_group("simccl", store=dist.HashStore(), rank=0, world_size=1)
    # A vote on the current device, which may be another rank's, then shows as one on the host.
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    votes.clear()
    yield dist.group.WORLD
    dist.destroy_process_group()
    assert set(votes) == {torch.device("sim:0")}


def start():
    model = Net().to("sim")
    return model, torch.optim.Adam(model.parameters(), fused=True)


@pytest.mark.parametrize(("sync", "reads"), [(True, 2), (False, 1)])
def test_a_guard_votes_on_the_gradients_device_with_no_further_read(sim, group, sync, reads):
    model, optimizer = start()
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=sync)
    step, x = guard(plain_step(model, optimizer)), batch().to("sim")
    step(x), step(x), votes.clear()
    with sim.measuring() as traffic:
        step(x)
    assert (len(votes), traffic.reads) == (2, reads)
    step(x, slope=0.0), step(x)
    assert [(each.step, each.finding.op) for each in guard.incidents] == [(3, "sqrt")]
    assert is_finite(model)


def test_a_scaler_votes_without_a_read(sim, group):
    (model, optimizer), scaler = start(), GradScaler("sim")
    for _ in range(2):
        scaler.scale(model(batch(bad=NAN).to("sim"))).backward()
        with sim.measuring() as traffic:
            scaler.step(optimizer)
            scaler.update()
    assert (len(votes), traffic.reads, scaler.get_scale()) == (2, 0, 2.0**14)


def test_checks_vote_on_their_tensors_device(group):
    x = batch(bad=NAN).to("sim")
    assert not ng.all_finite({"host": torch.ones(1), "x": x}, group=group)
    assert ng.all_finite(start()[0].parameters(), group=group)
    assert ng.LossScaler().unscale_([x])
    assert len(votes) == 3


def test_the_random_state_of_each_device_is_replayed(sim, monkeypatch):
    generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
    own = {
        "device_count": lambda: 3,
        "get_rng_state": lambda index=0: generators[index].get_state(),
        "set_rng_state": lambda state, index=0: generators[index].set_state(state),
    }
    for name, function in own.items():
        monkeypatch.setattr(torch.sim, name, function, raising=False)
    (model, optimizer), draws = start(), []

    @ng.Guard(model, optimizer, on_nonfinite="skip")
    def step():
        draws.append([torch.rand((), generator=each).item() for each in generators])
        plain_step(model, optimizer)(batch().to("sim"), shift=-100.0)

    step()
    first, replayed = draws
    assert replayed == first
