"""Trials, in a guard and in ``explain``."""

import inspect
import itertools
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nanguard as ng
from support import NAN
from support.training import assert_same, batch, patched, plain_step, start, state


def by_guard(model, function, *args, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    guard = ng.Guard(model, optimizer, **{"on_nonfinite": "skip", "trials": True, **options})

    def step(*args):
        function(*args).float().sum().backward()
        optimizer.step()

    guard(step)(*args)
    return guard.incidents[0].finding


def by_block(model, function, *args, **options):
    class Whole(nn.ModuleList):
        def forward(self, *args):
            return function(*args)

    whole, optimizer = Whole([model]), torch.optim.SGD(model.parameters(), 0.0)
    with ng.Guard(whole, optimizer, **{"on_nonfinite": "skip", "trials": True, **options}) as guard:
        whole(*args).float().sum().backward()
        optimizer.step()
    return guard.incidents[0].finding


def by_explain(model, function, *args, **options):
    def step(*args):
        (loss := function(*args).float().sum()).backward()
        return loss, [each.grad for each in model.parameters()]

    return ng.explain(step, *args, **{"trials": True, **options})


WAYS = pytest.mark.parametrize("way", [by_guard, by_block, by_explain])


def large(dtype=torch.float16):
    model = nn.Linear(4, 4, bias=False, dtype=dtype)
    nn.init.constant_(model.weight, 300.0)
    return model


@WAYS
@pytest.mark.parametrize("how", ["weights", "autocast", "cast"])
def test_float32_cures_an_overflow_and_nothing_is_changed(way, how):
    model = large(torch.float16 if how == "weights" else torch.float32)

    def function(x):
        with torch.autocast("cpu", torch.float16, enabled=how == "autocast"):
            return model(x).half() if how == "cast" else model(x)

    before, weights = patched(), state(model)
    finding = way(model, function, torch.full((2, 4), 100.0, dtype=model.weight.dtype))
    assert finding.trials == {"repeat": False, "float32": True}
    assert "it is finite in float32; it fails when run again" in str(finding)
    assert_same(state(model), weights)
    assert (patched(), torch.is_autocast_enabled("cpu")) == (before, False)


@WAYS
def test_float32_is_not_advised_where_it_does_not_cure(way):
    model = large()
    finding = way(model, lambda x: model(x).exp(), torch.ones(2, 4).half())
    assert (finding.code, finding.trials["float32"]) == ("overflow", False)
    assert "more precision does not help" in finding.hint


@WAYS
def test_float32_is_advised_where_rounding_is_at_fault(way):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    finding = way(model, lambda x: (model(x) + 1 - 1).log(), torch.full((1, 1), 1e-3).bfloat16())
    assert (finding.code, finding.trials["float32"]) == ("log-of-zero", True)
    assert "in float32, since rounding" in finding.hint


@WAYS
def test_a_gradient_that_is_too_large_only_for_its_weight(way):
    model = nn.Linear(1, 1, bias=False).half()
    nn.init.constant_(model.weight, 1e-3)
    finding = way(model, lambda x: model(x) * 400, torch.full((1, 1), 400.0).half())
    assert (finding.phase, finding.trials["float32"]) == ("backward", True)


@WAYS
def test_without_trials_the_finding_says_how_to_turn_them_on(way):
    model, calls = large(), itertools.count()
    x = torch.full((2, 4), 100.0).half()
    finding = way(model, lambda x: (next(calls), model(x))[1], x, trials=False)
    assert (finding.trials, "trials=True" in finding.hint) == ({}, True)
    assert next(calls) == (1 if way is by_explain else 2)


@WAYS
@pytest.mark.parametrize("layout", ["rows", "flattened", "one by one", "fixed size"])
def test_the_guilty_samples_are_found(way, layout):
    model, x = nn.Linear(4, 1), torch.randn(8, 3, 4)
    x[[2, 5], 1] = 0

    def function(x):
        if layout == "one by one":
            return model(torch.stack([each / each[1].norm() for each in x]))
        x = (
            x.reshape(-1, 4)
            if layout == "flattened"
            else x.view(8, 3, 4)
            if "size" in layout
            else x
        )
        return model(x / x.norm(dim=-1, keepdim=True))

    finding = way(model, function, x)
    assert finding.trials["without-samples"]
    assert "samples 2, 5 of the batch" in finding.hint


@WAYS
def test_math_attention(way):
    model = nn.Linear(8, 8).half()

    def function(x):
        q = (model(x) * 0 + 6e4)[None, None]
        return F.scaled_dot_product_attention(q, q, q, scale=1e30)

    finding = way(model, function, torch.ones(1, 8).half())
    assert "scaled_dot_product" in finding.op
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        is_finite = bool(function(torch.ones(1, 8).half()).isfinite().all())
    assert finding.trials["math-attention"] is is_finite


@WAYS
def test_a_fault_that_does_not_repeat_says_what_that_suggests(way):
    model, calls = nn.Linear(4, 1), itertools.count()
    finding = way(model, lambda x: model(x) * (1 if next(calls) else NAN), batch())
    assert finding.trials == {"repeat": True}
    assert "faulty hardware" in str(finding)


def margin(x, cap):
    """The compiler keeps x * x in float32, where eager code rounds it."""
    square = x * x
    return (cap - square).sqrt()


def test_a_fault_that_comes_only_when_compiled():
    torch.manual_seed(0)
    compiled, x = torch.compile(margin), torch.randn(64, 8).bfloat16()
    try:
        compiled(x, (x * x).amax(-1, keepdim=True))
    except Exception as error:
        pytest.skip(f"Inductor cannot compile here: {error}"[:200])

    def step(x):
        return compiled(x, (x * x).amax(-1, keepdim=True))

    guard = ng.Guard(on_nonfinite="warn", trials=True)
    guard(step)(x)
    first = inspect.getsourcelines(margin)[1]
    for finding in guard.incidents[0].finding, ng.explain(step, x, trials=True):
        assert (finding.code, finding.op, finding.line) == ("compiled-only", "margin", first)
        assert finding.trials == {"repeat": False, "eager": True}
        assert "fused_mul_sqrt_sub" in finding.cause
        fused = {(each.op, each.line - first) for each in finding.candidates}
        assert fused == {("mul", 2), ("sub", 3), ("sqrt", 3)}
    quiet = ng.Guard(on_nonfinite="warn")
    quiet(step)(x)
    assert (quiet.incidents[0].finding, "trials=True" in quiet.incidents[0].note) == (None, True)


def test_a_compiled_fault_that_eager_code_has_too():
    model = nn.Linear(4, 1)
    finding = by_guard(model, torch.compile(lambda x: model(x) / 0, backend="eager"), batch())
    assert (finding.op, finding.trials["eager"]) == ("div", False)


@pytest.mark.parametrize("array", [jnp.asarray, np.asarray])
def test_other_frameworks_are_given_wider_arguments(array):
    x = array([[300.0], [1.0], [2.0]], "float16")
    trials = ng.explain(lambda x: x * x, x, trials=True).trials
    assert trials == {"repeat": False, "float32": True, "without-samples": True}
    assert "float32" not in ng.explain(lambda x: x.astype("float16") ** 2, x, trials=True).trials


def test_explain_ends_in_the_state_that_one_run_leaves():
    def run(trials):
        model, optimizer = start(momentum=0.9, kind=torch.optim.SGD)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler, model.stem.calls = torch.amp.GradScaler("cpu", 4.0, growth_interval=1), 0

        def train(x):
            for number in range(10_000):
                model.stem.calls += 1
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    y = model.stem(x * (1e5 if number == 2 else 1))
                loss = model.norm(y.float()).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                schedule.step()

        finding = ng.explain(train, batch(), trials=trials)
        gradients = [each.grad for each in model.parameters()]
        return finding, [
            state(model, optimizer, schedule, scaler),
            gradients,
            model.stem.calls,
            torch.rand(2),
        ]

    (finding, tried), (_, plain) = run(True), run(False)
    assert (finding.step, finding.trials["repeat"], finding.trials["float32"]) == (2, False, True)
    assert_same(tried, plain)


def test_a_guarded_run_is_the_same_with_trials_and_they_are_run_once():
    def run(trials):
        (model, optimizer), calls = start(), []
        step = plain_step(model, optimizer, calls)
        guarded = ng.Guard(model, optimizer, on_nonfinite="skip", trials=trials)(step)
        for number in range(6):
            guarded(batch(number, NAN if number % 2 else None))
        return [state(model, optimizer), torch.rand(2)], calls.count("start")

    (tried, calls), (plain, fewer) = run(True), run(False)
    assert_same(tried, plain)
    assert calls == fewer + 1


def test_replay_false_turns_them_off():
    model, calls = large(), itertools.count()
    x = torch.full((2, 4), 100.0).half()
    assert by_guard(model, lambda x: (next(calls), model(x))[1], x, replay=False) is None
    assert next(calls) == 1


def test_they_are_stored_and_checked():
    finding = ng.explain(large(), torch.full((2, 4), 100.0).half(), trials=True)
    assert ng.Finding.from_json(finding.to_json()) == finding == pickle.loads(pickle.dumps(finding))
    assert hash(finding) == hash(ng.Finding.from_json(finding.to_json()))
    for make in ng.Guard, lambda **options: ng.explain(print, **options):
        with pytest.raises(TypeError, match="trials must be True or False"):
            make(trials="yes")
    with pytest.raises(ValueError, match="float32"):
        ng.Finding.from_json(finding.to_json().replace('"float32": true', '"float32": 1.5'))


def test_a_second_fault_does_not_make_float32_useless():
    def two_faults(x, p):
        return (x * x).float().sum() + p.log().sum()

    finding = ng.explain(two_faults, torch.full((3,), 300.0).half(), torch.zeros(5), trials=True)
    assert (finding.op, finding.trials) == ("mul", {"repeat": False})
    assert "With float32 this op is finite, but log" in finding.hint


def test_a_weights_axis_is_not_taken_for_the_batch():
    weights = {"w": np.ones((5, 16)), "b": np.zeros(16), "scale": np.arange(16.0)}

    def loss(p, x):
        return ((x @ p["w"] + p["b"]) / p["scale"]).sum()

    finding = ng.explain(loss, weights, np.ones((4, 5)), trials=True)
    assert (finding.trials.get("without-samples", False), "sample" in finding.hint) == (False,) * 2


def test_explain_puts_back_an_average_a_generator_and_a_cast():
    def after(trials):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        average, generator = torch.optim.swa_utils.AveragedModel(model), torch.Generator()
        loader = torch.utils.data.DataLoader(torch.ones(4, 4), 2, True, generator=generator)

        def run():
            with torch.no_grad():
                model.weight.mul_(2)
            average.update_parameters(model)
            model.half()
            for x in loader:
                (model(x.half()) * 3e4 * 3e4).sum().backward()

        assert ng.explain(run, trials=trials).op == "mul"
        tensors = *model.parameters(), *average.state_dict().values(), generator.get_state()
        return [(each.dtype, each.tolist()) for each in tensors]

    assert after(trials=True) == after(trials=False)
