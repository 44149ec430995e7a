"""GradScaler against torch's, and MasterWeights against float32."""

import copy
import itertools

import pytest
import torch
from torch import nn

import nanguard as ng
from nanguard.torch import GradScaler, MasterWeights
from support.training import assert_same, state

NARROW = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def network(device, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1)).to(device, dtype)


def loss_of(model, seed, size=32):
    random, weight = torch.Generator().manual_seed(seed), model[0].weight
    x, noise = (torch.randn(size, n, generator=random).to(weight.device) for n in (4, 1))
    return (model(x.to(weight.dtype)).float() - x[:, :1].sin() - 0.3 * noise).square().mean()


def assert_it_fell_and_rose(scales):
    changes = {after / before for before, after in itertools.pairwise(scales)}
    assert changes == {0.5, 1, 2}


@pytest.mark.parametrize("clips", [False, True], ids=["unclipped", "clipped"])
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_grad_scaler_is_bit_for_bit_torchs(device, fused, clips):
    def train(kind):
        model, scales = network(device), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused or None)
        scaler = kind(device, 2.0**20, growth_interval=3)
        for step in range(20):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = loss_of(model, step)
            scaler.scale(loss).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert_it_fell_and_rose(scales)
        return scales, state(model, optimizer, scaler)

    assert_same(train(GradScaler), train(torch.amp.GradScaler))


def test_grad_scaler_names_a_gradient_that_no_scale_cures(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler, before = GradScaler(device, 4.0, min_scale=4.0), state(model)
    scaler.scale(loss_of(model, 0) + (0 * model[2].bias).sqrt().sum()).backward()
    scaler.step(optimizer)
    with pytest.raises(ng.NonFiniteError) as caught:
        scaler.update()
    assert list(caught.value.report.bad) == ["2.bias.grad"]
    assert_same(state(model), before)


@NARROW
def test_master_weights_are_bit_for_bit_a_float32_copy_under_torchs_scaler(device, dtype):
    model, twin = network(device, dtype), network(device, dtype)
    wide = copy.deepcopy(twin).float()
    ours = MasterWeights(torch.optim.Adam(model.parameters(), 0.01))
    theirs = torch.optim.Adam(wide.parameters(), 0.01)
    scaler, torchs = (
        kind(device, 2.0**12, growth_interval=3) for kind in (GradScaler, torch.amp.GradScaler)
    )
    scales = []
    for step in range(12):
        boost = 1e38 if step == 5 else 1.0  # bfloat16 overflows only where float32 does.
        ours.zero_grad()
        scaler.scale(boost * loss_of(model, step)).backward()
        scaler.step(ours)
        scaler.update()

        twin.zero_grad()
        torchs.scale(boost * loss_of(twin, step)).backward()
        for master, parameter in zip(wide.parameters(), twin.parameters(), strict=True):
            master.grad = parameter.grad.float()
        torchs.step(theirs)
        torchs.update()
        twin.load_state_dict(wide.state_dict())
        scales.append(torchs.get_scale())
    assert_it_fell_and_rose(scales)
    assert_same(state(model, scaler), state(twin, torchs))
    assert_same(ours.state_dict()["master_weights"]["values"], list(wide.state_dict().values()))


@NARROW
def test_a_narrow_model_trains_to_within_2_percent_of_float32(device, dtype):
    def train(dtype):
        model = network(device, dtype)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        optimizer = optimizer if dtype == torch.float32 else MasterWeights(optimizer)
        scaler = GradScaler(device, 1024.0, enabled=dtype == torch.float16)
        first = loss_of(model, -1, 4000).item()
        for step in range(100):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            scaler.step(optimizer)
            scaler.update()
        last = loss_of(model, -1, 4000).item()
        assert last < first / 2
        return last

    assert train(dtype) == pytest.approx(train(torch.float32), rel=0.02)
