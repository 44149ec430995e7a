"""How often the host waits for the simulated device, and how much it copies from it."""

import pytest
import torch
from torch import nn

import nanguard as ng
from nanguard.torch import GradScaler, MasterWeights
from support import INF, NAN

FEW_BYTES = 2048  # The model has 400 kB of weights.


def network(extras=False):
    layers = [each for _ in range(24) for each in (nn.Linear(64, 64), nn.BatchNorm1d(64))]
    model = nn.Sequential(*layers)
    if extras:
        model.register_buffer("mask", torch.full((8, 8), -INF).triu(1))
        model.register_buffer("unset", torch.tensor(NAN))
        model.transitions = nn.Parameter(torch.tensor([0.0, -INF]))
    return model.to("sim")


def traffic_of(sim, call):
    call(), call()
    with sim.measuring() as traffic:
        call()
    return traffic


def stepper(model, optimizer, scaler=None, passes=1):
    x, scaler = torch.randn(4, 64).to("sim"), scaler or torch.amp.GradScaler("sim", enabled=False)

    def step(is_last=True):
        for _ in range(passes):
            scaler.scale(model(x.to(model[0].weight.dtype)).square().mean()).backward()
        if is_last:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return step


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("kind", ["plain", "masks", "passes", "accumulating", "scaled"])
def test_a_guarded_step_reads_twice_at_most_or_only_the_step_before(sim, kind, sync):
    model = network(extras=kind == "masks")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = GradScaler("sim") if kind == "scaled" else None
    step = stepper(model, optimizer, scaler, passes=3 if kind == "passes" else 1)
    guard = ng.Guard(model, optimizer, sync=sync)
    traffic = traffic_of(sim, lambda: guard(step)(kind != "accumulating"))
    assert traffic.reads == (2 if sync and kind != "accumulating" else 1)
    assert traffic.bytes < FEW_BYTES
    assert not guard.incidents


def test_without_sync_the_one_read_comes_after_backward_and_before_the_update(sim):
    model, reads = network(), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.register_step_pre_hook(lambda *_: reads.append(traffic.reads))

    @ng.Guard(model, optimizer, sync=False)
    def step():
        model(torch.randn(4, 64).to("sim")).sum().backward()
        reads.append(traffic.reads)
        optimizer.step()

    for _ in range(3):
        with sim.measuring() as traffic:
            step()
    assert [*reads[-2:], traffic.reads] == [0, 1, 1]


@pytest.mark.parametrize("fused", [True, False])
def test_the_scaler_reads_as_often_as_torchs(sim, fused):
    def reads(kind):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), fused=fused or None)
        return traffic_of(sim, stepper(model, optimizer, kind("sim"))).reads

    assert reads(GradScaler) == reads(torch.amp.GradScaler) == (not fused)


def test_the_scaler_seldom_reads_its_scale_and_still_names_what_no_scale_cures(sim):
    weight = nn.Parameter(torch.ones(2).to("sim"))
    optimizer = torch.optim.SGD([weight], 0.0, fused=True)
    scaler = GradScaler("sim", min_scale=1.0)

    def step(slope):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sqrt().sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    step(1.0)
    with sim.measuring() as traffic:
        for _ in range(60):
            step(1.0)
    assert traffic.reads == 4
    for _ in range(16):
        step(0.0)
    with pytest.raises(ng.NonFiniteError) as caught:
        step(0.0)
    assert (scaler.get_scale(), list(caught.value.report.bad)) == (0.5, ["parameter 0.grad"])


def test_master_weights_read_once(sim):
    model = network().bfloat16()
    optimizer = MasterWeights(torch.optim.SGD(model.parameters()))
    traffic = traffic_of(sim, stepper(model, optimizer, GradScaler("sim")))
    assert traffic.reads == 1
    assert traffic.bytes < FEW_BYTES
