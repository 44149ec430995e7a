"""A guarded run, against a twin that has no guard."""

import copy

import pytest
import torch

import nanguard as ng
from nanguard.torch import GradScaler
from support import NAN
from support.runs.parts import mlp, regression
from support.training import Net, assert_same, batch, line_of, plain_step, state

OPTIMIZERS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
FAULTS = {"log": ({"shift": -100.0}, "forward"), "root": ({"slope": 0.0}, "backward")}


def start(device, **options):
    torch.manual_seed(0)
    model = Net().to(device)
    return model, torch.optim.AdamW(model.parameters(), 0.01, **options)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_healthy_run_is_bit_for_bit_the_unguarded_one(device, kind):
    def train(guarded):
        model, optimizer = start(device, **OPTIMIZERS[kind])
        step = plain_step(model, optimizer)
        step = ng.Guard(model, optimizer)(step) if guarded else step
        return [step(batch(n).to(device)).item() for n in range(5)], state(model, optimizer)

    assert_same(train(guarded=True), train(guarded=False))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_bad_step_is_named_and_skipped(device, kind, fault):
    poison, phase = FAULTS[fault]
    batches = [batch(n).to(device) for n in range(5)]
    twin = start(device, **OPTIMIZERS[kind])
    for number, x in enumerate(batches):
        if number == 2:
            copy.deepcopy(twin[0])(x)  # A skipped step still draws one dropout mask.
        else:
            plain_step(*twin)(x)

    model, optimizer = start(device, **OPTIMIZERS[kind])
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")
    step = guard(plain_step(model, optimizer))
    for number, x in enumerate(batches):
        step(x, **(poison if number == 2 else {}))

    (incident,) = guard.incidents
    expected = 2, phase, line_of(Net.forward, f"the {fault}")
    assert (incident.step, incident.finding.phase, incident.finding.line) == expected
    assert_same(state(model, optimizer), state(*twin))


def test_a_bad_batch_raises_changes_nothing_and_is_dumped(device, tmp_path):
    model, optimizer = start(device)
    step = ng.Guard(model, optimizer, dump_dir=tmp_path)(plain_step(model, optimizer))
    step(batch().to(device))
    before = state(model, optimizer)
    with pytest.raises(ng.NonFiniteError) as caught:
        step(batch(1, NAN).to(device))
    assert caught.value.finding.phase == "input"
    assert_same(state(model, optimizer), before)
    assert_same(ng.Incident.load(tmp_path).args[0].cpu(), batch(1, NAN))


def test_a_fault_after_bad_data_that_the_step_fetched_is_not_taken_for_a_repeat(device):
    model, optimizer = start(device)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")
    data = [batch(n, NAN if n == 0 else None).to(device) for n in range(3)]
    model.norm.eval()

    @guard
    def step(number):
        optimizer.zero_grad()
        (model(data[number]) - 100 * (number == 2)).sqrt().backward()
        optimizer.step()

    step(0), step(1), step(2)
    assert [each.finding.op for each in guard.incidents] == ["input", "sqrt"]


@pytest.mark.parametrize("sync", [True, False])
def test_two_faults_in_a_row_with_the_same_bad_tensors_are_told_apart(device, sync):
    model, optimizer = start(device, fused=True)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=sync)

    @guard
    def step(function):
        optimizer.zero_grad()
        function(model(batch().to(device)) - 100).backward()
        optimizer.step()

    step(torch.sqrt), step(torch.acos), step(torch.acos)
    found = [(each.finding.op, each.count) for each in guard.incidents]
    assert found == [("sqrt", 1), ("acos", 1), ("acos", 2)]


def test_the_replay_draws_the_same_random_numbers(device):
    model, optimizer = start(device)
    draws = []

    @ng.Guard(model, optimizer)
    def step():
        draws.append(torch.rand(6, 4, device=device))
        model(draws[-1], shift=-100.0).backward()
        optimizer.step()

    with pytest.raises(ng.NonFiniteError):
        step()
    first, replayed = draws
    assert_same(replayed, first)


@pytest.mark.parametrize("kind", [torch.amp.GradScaler, GradScaler], ids=["torch", "nanguard"])
def test_an_overflow_is_left_to_the_scaler_and_a_bad_loss_is_not(device, kind):
    def train(scaler, guarded):
        model, optimizer = start(device)

        def step(x, **poison):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = model(x, **poison)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        step = ng.Guard(model, optimizer)(step) if guarded else step
        for number in range(14):
            step(batch(number).to(device))
        assert scaler.get_scale() < 2.0**20, "no step overflowed"
        assert optimizer.state, "every step overflowed"
        return step, (model, optimizer, scaler)

    _, twin = train(torch.amp.GradScaler(device, 2.0**20), guarded=False)
    step, parts = train(kind(device, 2.0**20), guarded=True)
    assert_same(state(*parts), state(*twin))
    with pytest.raises(ng.NonFiniteError) as caught:
        step(batch().to(device), shift=-100.0)
    assert caught.value.finding.line == line_of(Net.forward, "the log")
    assert_same(state(*parts[:2]), state(*twin[:2]))
    assert parts[2].get_scale() == twin[2].get_scale()


@pytest.mark.parametrize("sync", [True, False])
def test_a_run_that_diverges_is_named_and_taken_back(device, sync):
    model = mlp().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    guard, scaler = ng.Guard(model, optimizer, rollbacks=1, sync=sync), GradScaler(device)

    @guard
    def step(x, y):
        optimizer.zero_grad()
        scaler.scale(loss := (model(x) - y).square().mean()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    losses = []
    for number in range(45):
        optimizer.param_groups[0]["lr"] = 0.01 if number < 35 else 10.0
        losses.append(step(*(each.to(device) for each in regression(number))))
    (warning,) = guard.warnings
    before, *_, last = warning.finding.history
    assert (warning.finding.since, "Went back to step 2" in warning.outcome) == (35, True)
    assert (before.loss, last.loss) == pytest.approx((losses[34], losses[last.step]))
    assert last.gradient > 100
    assert losses[-1] < losses[0]


def test_an_argument_that_is_out_of_scale_is_named(device):
    model = mlp().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = ng.Guard(model, optimizer)

    @guard
    def step(x, y):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()

    for number in range(21):
        x, y = (each.to(device) for each in regression(number))
        step(x, y * (1000 if number == 20 else 1))
    assert "fix the scale of 'y' in the batch of step 20" in guard.warnings[0].finding.hint
