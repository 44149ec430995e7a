import copy
import io

import pytest
import torch
from torch import nn

import nanguard as ng
from nanguard.torch import GradScaler, MasterWeights


class Run:
    def __init__(self, dtype, masters=True, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1)).to(dtype)
        self.dtype, self.optimizer = dtype, torch.optim.Adam(self.model.parameters(), 3e-3)
        self.optimizer = MasterWeights(self.optimizer) if masters else self.optimizer
        self.scaler = GradScaler(
            "cpu", growth_interval=20, enabled=masters and dtype == torch.float16
        )
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 100, 0.5)
        self.parts = self.model, self.optimizer, self.scaler, self.schedule

    def loss(self, seed, size=32):
        random = torch.Generator().manual_seed(seed)
        x, noise = torch.randn(size, 4, generator=random), torch.randn(size, 1, generator=random)
        return (self.model(x.to(self.dtype)).float() - x[:, :1].sin() - 0.3 * noise).square().mean()

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.scaler.scale(self.loss(step)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.schedule.step()
        return self.loss(-1, 4000).item()


pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_model_trains_to_within_2_percent_of_float32(dtype):
    assert Run(dtype).train(range(400)) == pytest.approx(
        Run(torch.float32, False).train(range(400)), rel=0.02
    )


def test_plain_adam_turns_the_same_float16_model_to_nan():
    assert not ng.all_finite(Run(torch.float16, masters=False).train(range(400)))


@pytest.mark.parametrize("order", [1, -1])
def test_a_resumed_run_continues_bit_for_bit(order):
    first, second, file = Run(torch.float16), Run(torch.float16, seed=1), io.BytesIO()
    first.train(range(90))
    torch.save([part.state_dict() for part in first.parts], file)
    file.seek(0)
    for part, state in list(zip(second.parts, torch.load(file), strict=True))[::order]:
        part.load_state_dict(state)
    assert first.train(range(90, 130)) == second.train(range(90, 130))
    torch.testing.assert_close(*(r.optimizer.state_dict() for r in (first, second)), rtol=0, atol=0)
    assert {
        value.dtype for state in second.optimizer.state.values() for value in state.values()
    } == {torch.float32}


def mixed():
    model = nn.ModuleList(
        [nn.Linear(1, 1).half(), nn.Linear(1, 1), nn.Embedding(2, 1, sparse=True).half()]
    )
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    optimizer, scaler = (
        MasterWeights(torch.optim.SGD(model.parameters(), 1.0)),
        GradScaler("cpu", 1024.0),
    )
    parts = (
        model[0](torch.ones(1).half()),
        model[1](torch.ones(1)),
        model[2](torch.tensor([1, 0]))[0],
    )
    scaler.scale(sum(part.float().sum() for part in parts)).backward()
    return model, optimizer, scaler


def test_narrow_wide_and_sparse_gradients_are_unscaled_and_clipped_together():
    model, optimizer, scaler = mixed()
    scaler.unscale_(optimizer)
    master = optimizer.param_groups[0]["params"][-1]
    master.grad = master.grad.to_dense()  # torch cannot clip a sparse one.
    assert optimizer.clip_grad_norm_(5**0.5 / 2).item() == pytest.approx(5**0.5)
    scaler.step(optimizer)
    weights = [value for parameter in model.parameters() for value in parameter.flatten().tolist()]
    assert weights == pytest.approx([0.5, 0.5, 0.5, 0.5, 1, 0.5], abs=1e-5)


def test_clipping_what_is_still_scaled_is_an_error():
    run = Run(torch.float16)
    run.scaler.scale(run.loss(0) / 1000).backward()
    run.optimizer.clip_grad_norm_(1.0)
    with pytest.raises(RuntimeError, match="before"):
        run.scaler.step(run.optimizer)
    run.optimizer.zero_grad()
    run.scaler.scale(run.loss(0) / 1000).backward()
    run.scaler.unscale_(run.optimizer)
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="still scaled"):
        run.scaler.step(run.optimizer)


def test_weights_loaded_after_wrapping_are_not_overwritten():
    run, other = Run(torch.bfloat16), Run(torch.bfloat16, seed=1)
    run.model.load_state_dict(other.model.state_dict())
    assert run.train(range(3)) == other.train(range(3))


def test_a_closure_a_new_group_and_a_copy():
    weight, later = (nn.Parameter(torch.ones(1, dtype=torch.bfloat16)) for _ in range(2))
    optimizer = MasterWeights(torch.optim.SGD([weight], 0.25))
    optimizer.add_param_group({"params": later, "lr": 0.5})
    optimizer.step(lambda: (weight + later).backward())
    assert (weight.item(), later.item()) == (0.75, 0.5)
    assert copy.deepcopy(optimizer).param_groups[1]["params"][0].dtype == torch.float32
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": weight})


@pytest.mark.parametrize("change", [{"version": 2}, {"values": [torch.ones(1)]}, {"values": None}])
def test_a_bad_state_changes_nothing(change):
    run, other = Run(torch.float16), Run(torch.float16)
    other.train(range(20))
    state = other.optimizer.state_dict()
    with pytest.raises(ValueError, match=r"version|master weights"):
        run.optimizer.load_state_dict(
            {**state, "master_weights": {**state["master_weights"], **change}}
        )
    assert not run.optimizer.state


def test_training_under_a_trace_raises_no_alarm():
    assert ng.explain(Run(torch.float16).train, range(10)) is None


def one_weight(dtype=torch.bfloat16, copies=1):
    weight = nn.Parameter(torch.zeros(1, dtype=dtype))
    return weight, MasterWeights(torch.optim.SGD([weight] * copies, 1.0))


def test_clipping_through_the_groups_works_with_no_scaler():
    weight, optimizer = one_weight()

    def closure():
        (weight * 100).backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)

    optimizer.step(closure)
    assert weight.item() == -1


def test_a_skipped_step_leaves_nothing_behind_when_no_narrow_weight_has_a_gradient():
    weight, optimizer = one_weight(torch.float32)
    scaler = GradScaler("cpu")
    for slope in (torch.inf, 1.0):
        weight.grad = None
        scaler.scale(weight * slope).backward()
        scaler.unscale_(optimizer)
        optimizer.clip_grad_norm_(2.0)
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == -1


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_weight_listed_twice_and_set_up_unseen_steps_as_it_would_unwrapped():
    weight, optimizer = one_weight(copies=2)
    weight.data.fill_(8)
    weight.backward()
    optimizer.step()
    assert weight.item() == 6


def test_what_would_leave_weights_without_masters_is_refused():
    model = nn.Linear(1, 1)
    optimizer = MasterWeights(torch.optim.SGD(model.parameters()))
    model.half()
    with pytest.raises(RuntimeError, match="convert it first"):
        optimizer.step()
    outer = torch.optim.SGD(model.parameters())
    outer.inner = torch.optim.SGD(model.parameters())
    with pytest.raises(TypeError, match="inside it"):
        MasterWeights(outer)
