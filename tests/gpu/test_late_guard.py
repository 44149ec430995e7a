"""``sync=False``, against unguarded twins and against a guard that waits."""

import copy
import functools
import gc
import random
import threading
import weakref

import pytest
import torch
from torch import nn

import nanguard as ng
from nanguard.torch import GradScaler, MasterWeights
from support import INF, NAN
from support.training import Net, assert_same, batch, is_finite, line_of, patched, plain_step, state

OPTIMIZERS = {
    "adamw": (torch.optim.AdamW, {}),
    "sgd": (torch.optim.SGD, {"momentum": 0.9}),
}
POISONS = {"log": {"shift": -100.0}, "root": {"slope": 0.0}}


def start(device, kind="adamw", net=Net, **options):
    torch.manual_seed(0)
    model, (cls, own) = net().to(device), OPTIMIZERS[kind]
    return model, cls(model.parameters(), **{"lr": 0.01, "fused": True, **own, **options})


def guarded(device, on_nonfinite="skip", **options):
    model, optimizer = start(device)
    guard = ng.Guard(model, optimizer, on_nonfinite=on_nonfinite, sync=False, **options)
    return model, optimizer, guard, guard(plain_step(model, optimizer))


@pytest.mark.parametrize("bad", [0, 2, 4], ids=["first", "middle", "last"])
@pytest.mark.parametrize("fault", POISONS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_bad_step_is_skipped_at_once_and_named_later(device, kind, fault, bad):
    batches, twin = [batch(n).to(device) for n in range(5)], start(device, kind)
    for number, x in enumerate(batches):
        if number == bad:
            copy.deepcopy(twin[0])(x)  # A skipped step still draws one dropout mask.
        else:
            plain_step(*twin)(x)

    model, optimizer = start(device, kind)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=False)
    step = guard(plain_step(model, optimizer))
    for number, x in enumerate(batches):
        before = state(model)
        step(x, **(POISONS[fault] if number == bad else {}))
        if number == bad:
            assert_same(state(model), before)
    (incident,) = guard.incidents
    assert (incident.step, incident.finding.line) == (bad, line_of(Net.forward, f"the {fault}"))
    assert ("loss" if fault == "log" else "head.weight.grad") in incident.report.bad
    assert not incident.report.unread
    assert ng.all_finite(model)
    assert_same(state(model, optimizer), state(*twin))
    assert guard.state_dict() == {"version": 1, "step": 5, "consecutive": bad == 4, "total": 1}


def outcome_of(device, seed, *, sync):
    """A seeded run with accumulation, clearing, a scaler or none, and steps inside or outside."""
    rng = random.Random(seed)
    model, optimizer = start(device, rng.choice(list(OPTIMIZERS)))
    kind, is_outside, clips = (
        rng.choice([torch.amp.GradScaler, GradScaler]),
        *rng.choices([0, 1], k=2),
    )
    # Fused SGD that a scaler skips at its first step is left with garbage, guarded or not.
    plain_step(model, optimizer)(batch().to(device))
    optimizer.zero_grad()
    scaler = kind(device, 2.0**16, growth_interval=3, enabled=rng.random() < 0.5)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=sync, replay=seed % 4 == 0)

    def update():
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    @guard
    def step(x, is_last, **poison):
        scaler.scale(model(x, **poison)).backward()
        if is_last and not is_outside:
            update()

    for number in range(14):
        is_last, poison = rng.random() < 0.6, rng.choice([{}, {}, {}, *POISONS.values()])
        step(batch(number).to(device), is_last, **poison)
        if is_last and is_outside:
            update()
        elif rng.random() < 0.15:
            optimizer.zero_grad()
        if rng.random() < 0.2:
            guard.state_dict()
    found = [(each.step, each.outcome) for each in guard.incidents]
    optimizer.zero_grad()
    return found, guard.state_dict(), state(model, optimizer, scaler)


@pytest.mark.parametrize("seed", range(24))
def test_it_ends_as_a_guard_that_waits(device, seed):
    before = patched()
    assert_same(outcome_of(device, seed, sync=False), outcome_of(device, seed, sync=True))
    assert patched() == before


@pytest.mark.parametrize("asks", [False, True], ids=["unasked", "asked"])
def test_the_next_call_raises_and_changes_nothing(device, asks, tmp_path, caplog):
    model, optimizer, guard, step = guarded(device, "raise", dump_dir=tmp_path)
    step(batch().to(device))
    before = state(model, optimizer)
    step(batch(1, NAN).to(device))
    if asks:
        assert [each.step for each in guard.incidents] == [1]
        assert f"{guard.incidents[0]}" in caplog.text
    with pytest.raises(ng.NonFiniteError) as caught:
        step(batch(2).to(device))
    assert (caught.value.finding.step, caught.value.finding.phase) == (1, "input")
    assert_same(state(model, optimizer), before)
    assert_same(ng.Incident.load(tmp_path).args[0].cpu(), batch(1, NAN))
    step(batch(2).to(device))
    assert (len(guard.incidents), optimizer.state[model.head.bias]["step"].item()) == (1, 2)


def test_too_many_skips_in_a_row_are_an_error(device):
    model, *_, step = guarded(device, max_consecutive=2)
    for _ in range(3):
        step(batch().to(device), shift=-100.0)
    with pytest.raises(ng.NonFiniteError, match="max_consecutive"):
        step(batch().to(device))
    assert is_finite(model)


def test_warn_lets_the_update_through_and_says_why_there_is_no_finding(device):
    model, _, guard, step = guarded(device, "warn")
    step(batch().to(device), slope=0.0)
    (incident,) = guard.incidents
    assert not is_finite(model)
    assert (incident.finding, incident.report.ok) == (None, False)
    assert "has been made already" in incident.note
    assert "goes ahead" in incident.outcome
    assert str(incident).startswith("NaN or Inf in step 0")


@pytest.mark.parametrize(
    ("options", "boost", "code"),
    [({}, 1e25, "overflow"), ({"lr": INF}, 1.0, "bad-learning-rate")],
)
def test_a_fault_of_the_optimizer_is_raised_by_the_next_call(device, options, boost, code):
    model, optimizer = start(device, **options)

    @ng.Guard(model, optimizer, on_nonfinite="skip", sync=False)
    def step():
        optimizer.zero_grad()
        (model(batch().to(device)) * boost).backward()
        optimizer.step()  # the step

    step()
    with pytest.raises(ng.NonFiniteError) as caught:
        step()
    finding = caught.value.finding
    assert (finding.step, finding.code, finding.line) == (0, code, line_of(step, "the step"))


class Buffers(Net):
    """Its mask and its average are replaced at each step, and its total is written in place."""

    def __init__(self):
        super().__init__()
        for name in "mask", "average", "total":
            self.register_buffer(name, torch.zeros(2))
        self.register_buffer("unset", torch.tensor([NAN]))

    def forward(self, x, name="", value=0.0):
        size = len(self.mask) + (name != "")
        self.mask = torch.tensor([0.0] + [-INF] * (size - 1)).to(x.device)
        self.average = 0.9 * self.average + (value if name == "average" else 0.1)
        self.total += value if name == "total" else 1.0
        if name == "unset":
            self.unset.fill_(value)
        return super().forward(x)


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("name", ["average", "total", "unset"])
def test_masks_and_constants_pass_and_a_spoiled_buffer_is_put_back(device, name, value, sync):
    model, optimizer = start(device, net=Buffers)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=sync, replay=False)
    step, x = guard(plain_step(model, optimizer)), batch().to(device)
    step(x), step(x, name="unset", value=1.0), step(x)
    before = state(model, optimizer)
    step(x, name=name, value=value)
    assert_same(getattr(model, name), before[0][name])
    assert [each.step for each in guard.incidents] == [3]
    assert_same(state(model, optimizer), before)
    assert optimizer.state[model.head.bias]["step"].item() == 3


def test_the_replay_has_the_modes_that_the_step_had(device):
    class Picky(Net):
        def forward(self, x):
            return super().forward(x, shift=-100.0 if self.training else 100.0)

    model, optimizer = start(device, net=Picky)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=False)
    guard(plain_step(model, optimizer))(batch().to(device))
    model.eval()
    with torch.no_grad():
        assert guard.incidents[0].finding.op == "log"
    assert not any(each.training for each in model.modules())


def test_a_later_optimizer_of_a_failed_call_is_skipped_too(device):
    (first, one), (second, other) = start(device), start(device)
    guard = ng.Guard([first, second], [one, other], on_nonfinite="skip", sync=False)

    @guard
    def step(x, poisons):
        for pair, poison in zip([(first, one), (second, other)], poisons, strict=True):
            plain_step(*pair)(x, **poison)

    step(x := batch().to(device), [{}, {}])
    before = state(first, one, second, other)
    step(x, [POISONS["root"], {}])
    assert_same(state(first, one, second, other), before)
    step(x, [{}, POISONS["log"]])
    assert_same(state(second, other), before[2:])
    assert [each.finding.op for each in guard.incidents] == ["sqrt", "log"]
    assert "earlier in this call stands" in guard.incidents[1].outcome


def test_a_closure_and_master_weights_are_skipped(device):
    torch.manual_seed(0)
    model = nn.Linear(4, 1).to(device, torch.bfloat16)
    optimizer = MasterWeights(torch.optim.Adam(model.parameters(), 0.1, fused=True))
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=False)

    @guard
    def step(shift):
        optimizer.zero_grad()
        x = batch().to(device, torch.bfloat16)
        optimizer.step(lambda: (model(x) + shift).sqrt().sum().backward())

    step(100.0)
    before = state(model, optimizer)
    step(-100.0)
    assert_same(state(model, optimizer), before)
    step(100.0)
    assert [(each.step, each.finding.op) for each in guard.incidents] == [(1, "sqrt")]
    assert not model.weight.equal(before[0]["weight"])


def test_a_bad_last_step_that_nobody_asks_about_is_still_mentioned(device):
    def train_and_forget():
        guarded(device, "raise")[-1](batch().to(device), shift=-100.0)
        gc.collect()

    with pytest.warns(RuntimeWarning, match="step 0, the guard's last, had NaN or Inf"):
        train_and_forget()


def same_with_and_without_sync(run):
    """``run`` is given what makes a guard. The guard that waits is tested against plain twins."""
    options = [{"on_nonfinite": "skip", "sync": sync} for sync in (False, True)]
    late, waiting = (run(functools.partial(ng.Guard, **each)) for each in options)
    assert_same(late, waiting)
    return late


def ops(guard):
    return [(each.step, each.finding and each.finding.op) for each in guard.incidents]


@pytest.mark.parametrize("how", ["closure", "bound earlier"])
def test_a_step_outside_the_call_is_skipped_and_leaves_nothing_behind(device, how):
    (model, optimizer), twin = start(device), start(device)
    guard, take = ng.Guard(model, optimizer, on_nonfinite="skip", sync=False), optimizer.step
    model.eval(), twin[0].eval()

    @guard
    def passes(seed):
        optimizer.zero_grad()
        model(batch(seed).to(device), slope=float(seed not in (0, 3))).backward()

    for seed in range(4):
        if how == "closure":
            optimizer.step(functools.partial(passes, seed))
        else:
            passes(seed), take()
    plain_step(model, optimizer)(batch(4).to(device))
    for seed in 1, 2, 4:
        plain_step(*twin)(batch(seed).to(device))
    assert ops(guard) == [(0, "sqrt"), (3, "sqrt")]
    assert_same(state(model)[0], state(twin[0])[0])


@pytest.mark.parametrize("scaled", [False, True])
def test_the_replay_leaves_the_next_steps_rate_and_clipped_gradients_alone(device, scaled):
    def run(make):
        torch.manual_seed(0)
        model, scaler = (
            nn.Linear(4, 1).to(device, torch.bfloat16),
            GradScaler(device, enabled=scaled),
        )
        optimizer = MasterWeights(torch.optim.SGD(model.parameters(), fused=True))
        guard = make(model, optimizer)

        @guard
        def step(rate, shift):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = rate
            loss = (model(batch().to(device, torch.bfloat16)) + shift).sqrt().float().sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            optimizer.clip_grad_norm_(0.01)
            scaler.step(optimizer)
            scaler.update()

        step(1.0, 9.0), step(2.0, -9.0), step(3.0, 9.0)
        return ops(guard), state(model, optimizer)

    assert same_with_and_without_sync(run)[0] == [(1, "sqrt")]


@pytest.mark.parametrize("kind", ["grown", "in a graph", "a view"])
def test_a_buffer_that_only_the_host_can_put_back_is_put_back_in_time(device, kind):
    class Odd(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(2))
            self.register_buffer("odd", torch.zeros(1))

        def forward(self, x, value):
            if kind == "grown":
                self.odd = torch.cat([self.odd, x[0, :1] + value])
            else:
                self.odd = self.whole[:1] if kind == "a view" else self.head.bias + value
            loss = super().forward(x) + self.odd.detach().sum()
            if kind == "a view":
                self.odd += value
            return loss

    def run(make):
        model, optimizer = start(device, net=Odd)
        guard = make(model, optimizer, replay=False)
        for value in 1.0, NAN, 2.0, 3.0:
            guard(plain_step(model, optimizer))(batch().to(device), value=value)
        return ops(guard), state(model, optimizer)

    assert same_with_and_without_sync(run)[0] == [(1, None)]


def test_a_skipped_first_step_spoils_no_state_that_is_saved_or_loaded_next(device):
    (model, optimizer), (other, trained) = start(device, "sgd"), start(device, "sgd")
    plain_step(other, trained)(batch().to(device))
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=False)
    guard(plain_step(model, optimizer))(batch(bad=NAN).to(device))
    assert not any(own["momentum_buffer"].any() for own in optimizer.state.values())
    optimizer.load_state_dict(trained.state_dict())
    assert len(guard.incidents) == 1
    assert_same(state(optimizer), state(trained))


def test_an_input_tensor_that_is_refilled_is_copied_from_the_second_call_on(device, tmp_path):
    *_, guard, step = guarded(device, dump_dir=tmp_path)
    x = torch.empty(70_000, 4, device=device)
    for number in range(4):
        x.copy_(torch.randn(x.shape))
        step(x, slope=float(number > 1))
    assert ops(guard) == [(0, None), (1, "sqrt")]
    assert [each.name for each in tmp_path.iterdir()] == ["step-00000001"]


def test_another_thread_is_told_of_a_failed_step_and_runs_no_replay(device):
    (model, optimizer), calls, seen = start(device), [], []
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", sync=False)
    guard(plain_step(model, optimizer, calls))(batch().to(device), slope=0.0)
    (thread := threading.Thread(target=lambda: seen.extend(ops(guard)))).start()
    thread.join()
    assert (seen, calls) == ([(0, None)], ["start", "end"])
    with torch.inference_mode():
        assert ops(guard) == [(0, "sqrt")]


def test_a_run_that_ends_between_gathering_and_stepping_leaves_nothing(device):
    def run():
        model, optimizer = start(device)
        ng.Guard(model, optimizer, sync=False)(lambda x: model(x).backward())(batch().to(device))
        return weakref.ref(model)

    before, model = patched(), run()
    gc.collect(), gc.collect()
    assert (model(), patched()) == (None, before)


def test_an_optimizer_with_no_gradients_steps_under_a_scaler(device):
    (model, optimizer), (idle, unused) = start(device), start(device)
    scaler = torch.amp.GradScaler(device)

    @ng.Guard([model, idle], [optimizer, unused], sync=False)
    def step():
        scaler.scale(model(batch().to(device))).backward()
        scaler.step(optimizer), scaler.step(unused), scaler.update()

    step()
    assert (len(optimizer.state), len(unused.state)) == (6, 0)


@pytest.mark.parametrize("kind", ["unfused", "one group", "rmsprop", "none"])
def test_an_optimizer_that_cannot_skip_is_refused_at_once(kind):
    model = Net()
    groups = [
        {"params": model.stem.parameters(), "fused": False},
        {"params": model.head.parameters()},
    ]
    optimizer = {
        "unfused": lambda: torch.optim.AdamW(model.parameters()),
        "one group": lambda: torch.optim.AdamW(groups, fused=True),
        "rmsprop": lambda: torch.optim.RMSprop(model.parameters()),
        "none": lambda: None,
    }[kind]()
    with pytest.raises(ValueError, match=r"sync=False needs.*fused=True"):
        ng.Guard(model, optimizer, sync=False)


def test_a_checkpoint_that_unfuses_the_optimizer_is_refused_before_the_step():
    model, optimizer, _, step = guarded("cpu")
    optimizer.load_state_dict(torch.optim.AdamW(model.parameters(), fused=False).state_dict())
    before = state(model)
    with pytest.raises(ValueError, match="sync=False needs"):
        step(batch())
    assert_same(state(model), before)
