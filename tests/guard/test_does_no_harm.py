"""A guard never makes a run worse: on threads, when interrupted, or when explaining fails."""

import collections
import concurrent.futures
import copy
import gc
import pickle
import re
import threading
import weakref

import lightning
import numpy as np
import pytest
import torch
from torch import nn

import nanguard as ng
import nanguard.lightning
from support import NAN, run_cli, run_python
from support.training import (
    assert_same,
    batch,
    interrupted_at,
    is_finite,
    patched,
    plain_step,
    start,
    state,
)


def test_each_thread_is_checked_and_explained_while_others_are_inside():
    guard, inside, thread = ng.Guard(), threading.Barrier(4, timeout=60), threading.local()

    @guard
    def predict(x):
        if not hasattr(thread, "has_waited"):  # The replay does not.
            thread.has_waited = inside.wait()
        return np.sqrt(x)

    def verdict(value):
        try:
            with np.errstate(invalid="ignore"):
                return predict(np.array([value])).item()
        except ng.NonFiniteError as error:
            return error.finding.op if error.finding else str(error)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(verdict, [4.0, -1.0, 9.0, -1.0])) == [2, "sqrt", 3, "sqrt"]
    assert (guard.state_dict()["step"], guard.state_dict()["total"]) == (4, 2)


def test_a_step_on_a_worker_thread_of_the_call_is_guarded():
    model, optimizer = start()
    guard, before = ng.Guard(model, optimizer, on_nonfinite="skip"), state(model, optimizer)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        guard(lambda: pool.submit(plain_step(model, optimizer), batch(), slope=0.0).result())()
    assert_same(state(model, optimizer), before)


def test_a_bad_step_is_dropped_while_another_thread_is_in_a_call():
    (model, optimizer), inside, leave = start(), threading.Event(), threading.Event()
    guard, before = ng.Guard(model, optimizer, on_nonfinite="skip"), state(model, optimizer)
    unpatched = patched(optimizer)
    other = threading.Thread(target=guard(lambda: (inside.set(), leave.wait(60), torch.ones(1))))
    other.start(), inside.wait(60)
    guard(plain_step(model, optimizer))(batch(bad=NAN))
    leave.set(), other.join()
    assert_same(state(model, optimizer), before)
    assert "another thread" in guard.incidents[0].note
    assert patched(optimizer) == unpatched


def test_gradients_that_are_cleared_on_another_thread_end_a_spoiled_update():
    model, optimizer = start()
    gather = ng.Guard(model, optimizer, on_nonfinite="skip")(lambda x: model(x).backward())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(gather, batch(bad=NAN)).result()
        optimizer.zero_grad()
        pool.submit(gather, batch()).result()
    optimizer.step()
    assert optimizer.state[model.head.bias]["step"] == 1


def test_a_spoiled_update_costs_one_step_of_a_call_that_takes_several():
    model, optimizer = start()
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")
    guard(lambda: model(batch(bad=NAN)).backward())()
    guard(lambda: [optimizer.step(), *(plain_step(model, optimizer)(batch()) for _ in "ab")])()
    assert optimizer.state[model.head.bias]["step"] == 2


@pytest.mark.parametrize("poison", [None, NAN])
def test_a_call_keeps_no_tensor_alive_for_the_garbage_collector(poison):
    model, optimizer = start()
    step = ng.Guard(model, optimizer, on_nonfinite="skip", replay=False)(
        plain_step(model, optimizer)
    )
    gc.disable()
    try:
        alive = [weakref.ref(x := batch(bad=poison)), weakref.ref(step(x))]
        del x
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_guard_can_be_sent_to_a_worker(copied):
    with pytest.raises(ng.NonFiniteError), np.errstate(all="ignore"):
        copied(ng.Guard())(np.sqrt)(-np.ones(2))


@pytest.mark.parametrize("trace_is_first", [True, False])
@pytest.mark.parametrize("poison", [None, NAN])
def test_a_guard_and_a_trace_may_overlap_in_either_order(trace_is_first, poison):
    model, optimizer = start()
    unpatched, trace = patched(optimizer), ng.trace(level="warn")

    @ng.Guard(model, optimizer, on_nonfinite="skip", replay=False)
    def step():
        plain_step(model, optimizer)(batch(bad=poison))
        trace.__exit__(None, None, None) if trace_is_first else trace.__enter__()

    trace_is_first and trace.__enter__()
    step()
    trace_is_first or trace.__exit__(None, None, None)
    assert patched(optimizer) == unpatched
    assert is_finite(model)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", ["good", "bad", "bad and accumulating"])
def test_training_goes_on_after_an_interrupt_in_any_function(call):
    """Of the entries to any one function, the first and the last are tried."""
    x = torch.ones(2, 4)

    def make():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        guard = ng.Guard(model, optimizer, on_nonfinite="skip", replay=call == "bad")

        @guard
        def step(weight, steps=True):
            optimizer.zero_grad()
            (model(x).square().sum() * weight / weight).backward()
            steps and optimizer.step()

        step(1.0)
        return model, optimizer, step

    arguments = float(call == "good"), call != "bad and accumulating"
    for _ in range(2):  # The first time, much is imported and cached.
        step = make()[2]
        with interrupted_at(None, entries := []):
            step(*arguments)
    places = collections.defaultdict(list)
    for nth, code in enumerate(entries):
        if not re.search("/(devices|tensors|report|blame|causes)/", code.co_filename):  # No state.
            places[code].append(nth)
    assert len(places) > 50
    for nth in {n for each in places.values() for n in (each[0], each[-1])}:
        model, optimizer, step = make()
        unpatched, before = patched(optimizer), model.weight.clone()
        with interrupted_at(nth):
            step(*arguments)
        assert call == "good" or model.weight.equal(before), entries[nth]
        before = model.weight.clone()
        step(1.0)
        assert not model.weight.equal(before), entries[nth]
        assert patched(optimizer) == unpatched, entries[nth]
        before = model.weight.clone()
        step(NAN)
        assert model.weight.equal(before), entries[nth]


class Searching(torch.optim.SGD):
    """A line search whose closure is optional, and whose name says nothing."""

    def step(self, closure=None):
        closure()
        super().step()
        return closure()


class Perturbing(torch.optim.SGD):
    """It moves the weights before its only call of the closure, as SAM does."""

    def step(self, closure=None):
        with torch.no_grad():
            self.param_groups[0]["params"][0].sub_(1)
        return closure()


class Quasi(torch.optim.LBFGS):
    def step(self, *args, **kwargs):
        return super().step(*args, **kwargs)


@pytest.mark.parametrize("kind", [Searching, Perturbing, Quasi])
@pytest.mark.parametrize("is_large", [False, True])
def test_an_optimizer_that_moves_before_its_closure_fails(kind, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("nanguard.guard.copying._LARGEST_ON_TRIAL", 0)
    model = nn.ParameterList([torch.tensor(0.5)])
    optimizer = kind(model.parameters(), lr=5)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")

    def closure():
        optimizer.zero_grad()
        (loss := model[0].log()).backward()
        return loss

    for is_known in kind is Quasi or not is_large, True:
        model[0].data.fill_(0.5)
        guard(lambda: optimizer.step(closure))()
        says_so = "The weights were not updated" in guard.incidents[-1].outcome
        assert (model[0].item() == 0.5, says_so) == (is_known, is_known)


class Sharpness(torch.optim.SGD):
    """SAM: it climbs along the gradient, calls the closure there, and steps from where it was."""

    def step(self, closure=None):
        (weight,) = self.param_groups[0]["params"]
        before = weight.detach().clone()
        with torch.no_grad():
            self.target(weight).add_(weight.grad, alpha=0.05)
        closure()
        weight.data.copy_(before)
        super().step()


@pytest.mark.parametrize("target", [lambda p: p, lambda p: p.data], ids=["plain", "data"])
@pytest.mark.parametrize("factors", [(NAN, NAN), (1.0, NAN)], ids=["batch", "closure"])
def test_an_ascent_before_the_closure_is_undone(target, factors):
    model = nn.ParameterList([torch.ones(2)])
    optimizer = Sharpness(model.parameters(), 0.1)
    optimizer.target, guard = target, ng.Guard(model, optimizer, on_nonfinite="skip")

    @guard
    def step(first, second):
        def closure(factor=second):
            optimizer.zero_grad()
            (model[0] * factor).sum().backward()

        closure(first)
        optimizer.step(closure)

    step(1.0, 1.0), step(1.0, 1.0)
    before = state(model)
    step(*factors)
    assert_same(state(model), before)
    assert "The weights were not updated" in guard.incidents[0].outcome


def test_a_crash_in_the_first_step_with_a_closure_is_explained():
    model, optimizer = start()

    def closure():
        torch.distributions.Normal(model(batch(), shift=-100.0), 1.0, validate_args=True)

    with pytest.raises(ValueError, match="NaN from log"):
        ng.Guard(model, optimizer)(lambda: optimizer.step(closure))()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError, KeyError])
@pytest.mark.parametrize(
    "part",
    [
        "training.recording.Recording.__init__",
        "training.recording.Recording.rewind",
        "training.model_state.ModelState.rewind",
        "training.model_state.ModelState.gradients",
        "frameworks.torch.graphs.fingerprint",
        "tracing.session.Session.start",
        "tracing.harm.Harms.of_tensor",
        "guard.incidents.encoding.Encoder.encode",
        "guard.incidents.dump.write",
        "guard.incidents.incident.describe",
        "guard.incidents.incident.to_data",
        "training.model_state.ModelState.damage",
        "guard.layers._magnitudes",
    ],
)
def test_a_failure_in_explaining_costs_only_the_explanation(part, error, tmp_path, monkeypatch):
    def fail(*_, **__):
        failures.append(part)
        raise error("out of memory")

    (model, optimizer), failures = start(), []
    files = {"dump_dir": tmp_path, "log": tmp_path / "log", "log_every": 1}
    guard, unpatched = ng.Guard(model, optimizer, on_nonfinite="skip", **files), patched(optimizer)
    step, before = guard(plain_step(model, optimizer)), state(model, optimizer)
    monkeypatch.setattr(f"nanguard.{part}", fail)
    step(batch(), shift=-100.0)
    assert_same(state(model, optimizer), before)
    assert failures
    assert not guard.incidents[0].report.ok
    step(batch())
    assert optimizer.state[model.head.bias]["step"] == 1
    assert patched(optimizer) == unpatched


class Counting:
    def start_counting(self):
        self.calls, self.tokens, self.seen = 0, torch.tensor(0), {"losses": collections.deque()}
        self.seen["totals"] = [torch.zeros(1), np.zeros(())]

    def counted_loss(self, model, x):
        """Only the third call fails, so the replay must meet the count that the call did."""
        self.calls += 1
        self.tokens += len(x)
        for total in self.seen["totals"]:
            total += 1
        self.seen["losses"].append(self.calls)
        return model(x, slope=float(self.calls != 3))

    def counts(self):
        assert [total.item() for total in self.seen["totals"]] == [self.calls] * 2
        return self.calls, self.tokens.item(), list(self.seen["losses"])


def test_a_replay_moves_no_counter_of_a_trainer_written_by_hand():
    model, optimizer = start()
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")

    class Trainer(Counting):
        @guard
        def step(self, x):
            self.counted_loss(model, x).backward()
            optimizer.step()

    (trainer := Trainer()).start_counting()
    for number in range(4):
        trainer.step(batch(number))
    assert (trainer.counts(), guard.incidents[0].finding.op) == ((4, 24, [1, 2, 3, 4]), "sqrt")


@pytest.mark.filterwarnings("ignore")
def test_a_replay_moves_no_counter_of_a_lightning_module():
    class Module(lightning.LightningModule, Counting):
        def training_step(self, x):
            return self.counted_loss(self.net, x)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module, guard = Module(), ng.lightning.NanGuardCallback(on_nonfinite="skip")
    module.net, _ = start()
    module.start_counting()
    lightning.Trainer(callbacks=[guard], max_epochs=1, barebones=True).fit(
        module, map(batch, range(4))
    )
    assert (module.counts(), guard.incidents[0].finding.op) == ((4, 24, [1, 2, 3, 4]), "sqrt")


def test_a_dump_that_found_the_disk_full_is_written_once_there_is_room(tmp_path):
    result = run_python(
        """
        import os, resource, warnings, torch, nanguard as ng
        warnings.simplefilter("error")
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        files = {"dump_dir": "dumps", "log": "run.jsonl", "log_every": 1}
        guard = ng.Guard(model, optimizer, on_nonfinite="skip", **files)
        step = guard(lambda x: (model(x.log()).sum().backward(), optimizer.step()))
        step(torch.ones(4))
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("run.jsonl") + 20, -1))
        step(-torch.ones(4)), step(torch.ones(4))
        assert os.listdir("dumps") == []
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        step(torch.ones(4)), step(torch.ones(4))
        print(guard.incidents[0].path.name)
        """,
        cwd=tmp_path,
    )
    incident = ng.Incident.load(tmp_path / "dumps" / result.stdout.strip())
    assert (incident.step, incident.finding.op, incident.args[0].tolist()) == (1, "log", [-1] * 4)
    assert run_cli("plot", "run.jsonl", "-o", "run.png", cwd=tmp_path).returncode == 0
