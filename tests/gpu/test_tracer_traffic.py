"""What a trace reads from a device: little at any size, and once for each op."""

import warnings

import pytest
import torch
from torch import nn

import nanguard as ng
from nanguard.frameworks.torch import maps
from support import INF, NAN
from support.findings import what_it_says

SHAPE = 4100, 1024  # More than is ever copied to the host.
ROW = 4000


def filled(device, value, odd, dtype=torch.float32):
    tensor = torch.full(SHAPE, value, dtype=dtype)
    tensor[ROW, 7] = odd
    return tensor.to(device)


def masked_product(device):
    scores, mask = filled(device, 0.0, -INF), filled(device, 1.0, 0.0)
    return lambda: scores * mask


def broadcast_division(device):
    x, counts = filled(device, 2.0, 3.0), filled(device, 1.0, 0.0)[:, 7:8]
    return lambda: x / counts


def transposed_root(device):
    x = filled(device, 1.0, -4.0, torch.bfloat16)
    return lambda: x.t().sqrt()


def masked_row(device):
    x, mask = filled(device, 1.0, 1.0), filled(device, 0.0, 1.0).sum(1, keepdim=True) > 0
    return lambda: x.masked_fill(mask, -INF).softmax(-1)


def overflowing_sum(device):
    x = filled(device, 1.0, 3e38)
    return lambda: x.repeat(1, 2).cumsum(1)


def harmless_origin_beside_it(device):
    x, y = filled(device, 1.0, -1.0), filled(device, 1.0, -1.0).flip(0)
    return lambda: (y.log() + x.sqrt())[ROW] * 2


LARGE = {
    masked_product: ("mul", "inf-arithmetic", "at [4000, 7], mul(-inf, 0) = nan"),
    broadcast_division: ("div", "division-by-zero", "at [4000, 0], div(2, 0) = inf"),
    transposed_root: ("sqrt", "outside-domain", "at [7, 4000], sqrt(-4) = nan"),
    masked_row: ("softmax", "masked-row", "1 fully masked row of 4,100 (the first is [4000])"),
    overflowing_sum: ("cumsum", "overflow", "at [4000, 1031], "),
    harmless_origin_beside_it: ("sqrt", "outside-domain", "at [4000, 7], sqrt(-1) = nan"),
}


@pytest.mark.parametrize("make", LARGE, ids=lambda make: make.__name__)
def test_the_cause_in_a_large_tensor(device, make):
    op, code, words = LARGE[make]
    finding = ng.explain(make(device))
    assert (finding.op, finding.code, finding.candidates) == (op, code, ())
    assert words in f"{finding.cause} {finding.values}"


@pytest.mark.parametrize("make", LARGE, ids=lambda make: make.__name__)
def test_a_large_tensor_gives_the_cpus_finding_for_a_few_bytes(device, sim, make):
    programs = [make("cpu"), make(device)]
    with sim.measuring() as traffic:
        on_the_cpu, finding = [ng.explain(program) for program in programs]
    assert what_it_says(finding) == what_it_says(on_the_cpu)
    assert 0 < traffic.bytes < 4096, traffic
    assert traffic.reads < 100, traffic


def test_a_device_with_no_room_for_maps_still_names_every_origin(device, monkeypatch):
    def full(_):
        raise torch.OutOfMemoryError

    if device == "cpu":
        pytest.skip("its maps are NumPy's")
    monkeypatch.setattr(maps, "_kinds", full)
    finding = ng.explain(harmless_origin_beside_it(device))
    assert {each.op for each in (finding, *finding.candidates)} == {"log", "sqrt"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.complex64, torch.float8_e5m2])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_two_origins_in_one_tensor_are_told_apart(device, dtype, mode):
    x = torch.tensor([-1.0, 1.0], device=device)

    def program():
        with mode():
            both = torch.cat([x.log(), x.sqrt()]).to(dtype)
        return both[2:].clone()

    finding = ng.explain(program)
    assert (finding.op, finding.candidates) == ("sqrt", ())


def test_a_broadcast_view_of_data_with_two_origins(device):
    x, data = torch.tensor([0.0, -1.0], device=device), torch.tensor([1, 1, INF], device=device)

    def program():
        data[0], data[1] = x[1].log(), x[1].sqrt()
        return data[1:].expand(3, 2) * 2

    with warnings.catch_warnings(action="error"):
        assert ng.explain(program).op == "sqrt"


def adam(device, count, size=4, **options):
    weights = [nn.Parameter(torch.ones(size, device=device)) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW(weights, **options)
    optimizer.step()
    return optimizer, weights


def ops_and_reads(sim, step, **options):
    """The ops are counted by torch, in a run that is not traced."""

    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        ops = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.ops += "_foreach_" in str(func) or "_fused_" in str(func)
            return func(*args, **kwargs or {})

    with Counting() as counting:
        step()
    ng.explain(step)  # A first use checks the backend.
    with sim.measuring() as traffic:
        assert ng.explain(step, **options) is None
    return counting.ops, traffic.reads


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_step_on_300_tensors_waits_once_for_each_op(device, sim, kind):
    optimizer, _ = adam(device, 300, **{kind: True})
    ops, reads = ops_and_reads(sim, optimizer.step)
    assert 0 < reads <= ops + 2 < 13  # And once for the gradients, and once for the weights.


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_large_tensors_are_measured_together_before_they_are_overwritten(device, sim, kind):
    optimizer, _ = adam(device, 30, 70_000, **{kind: True})
    ops, reads = ops_and_reads(sim, optimizer.step)
    assert 0 < reads <= 2 * ops + 2 < 25


def test_a_run_that_diverges_gets_the_cpus_history(device):
    def program(device):
        weight = nn.Parameter(torch.ones(4, device=device))
        optimizer = torch.optim.SGD([weight], 0.01)
        for step in range(40):
            optimizer.param_groups[0]["lr"] = 0.01 if step < 12 else 100
            optimizer.zero_grad()
            for half in weight.chunk(2):
                half.square().sum().backward()
            nn.utils.clip_grad_norm_([weight], 1e6)
            optimizer.step()

    expected, finding = ng.explain(program, "cpu"), ng.explain(program, device)
    assert (finding.code, finding.since) == ("diverged", 12)
    for point, other in zip(finding.history, expected.history, strict=True):
        assert (point.loss, point.gradient) == pytest.approx((other.loss, other.gradient), 1e-4)


def test_a_trace_adds_no_wait_to_item(device, sim):
    x = torch.ones(1, device=device)
    ng.explain(x.exp)
    with ng.trace(), sim.measuring() as traffic:
        x.item()
    assert traffic.reads == 1


def test_a_log_takes_no_more_waits(device, sim, tmp_path):
    optimizer, _ = adam(device, 40, foreach=True)
    ops, reads = ops_and_reads(sim, optimizer.step, log=tmp_path / "log.jsonl")
    assert 0 < reads <= ops + 2


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_one_bad_tensor_among_300_is_found_without_reading_the_rest(device, sim, kind):
    optimizer, weights = adam(device, 300, **{kind: True})
    weights[217].grad[2] = 1e30
    with sim.measuring() as traffic:
        finding = ng.explain(optimizer.step)
    assert (finding.phase, finding.output.first_bad) == ("optimizer", (2,))
    assert "of parameter 217" in str(finding)
    assert traffic.reads < 100


def test_a_scalers_check_keeps_each_gradients_origin(device):
    x = torch.tensor([-1.0], device=device)

    def program():
        gradients = [x.log(), x.sqrt()]
        found, factor = torch.zeros(1, device=device), torch.ones(1, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, factor)
        return gradients[1]

    finding = ng.explain(program)
    assert (finding.op, finding.candidates) == ("sqrt", ())


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize(
    ("fault", "value", "code"),
    [
        ("exp_avg", NAN, "bad-optimizer-state"),
        ("exp_avg", -INF, "bad-optimizer-state"),
        ("exp_avg_sq", INF, "bad-optimizer-state"),
        ("lr", NAN, "bad-learning-rate"),
        ("lr", INF, "bad-learning-rate"),
    ],
)
def test_an_optimizers_own_fault_has_the_guards_code(device, options, fault, value, code):
    def spoiled():
        model = nn.Linear(2, 2).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), **options)

        def step():
            model(torch.ones(2, device=device)).sum().backward()
            optimizer.step()

        step()
        if fault == "lr":
            optimizer.param_groups[0]["lr"] = value
        else:
            optimizer.state[model.bias][fault][1] = value
        return model, optimizer, step

    model, optimizer, step = spoiled()
    with pytest.raises(ng.NonFiniteError) as caught:
        ng.Guard(model, optimizer)(step)()
    finding = ng.explain(spoiled()[2])
    assert finding.code == caught.value.finding.code == code
    assert (
        "learning rate for 'weight'" if fault == "lr" else f"{fault} for 'bias'"
    ) in finding.cause
