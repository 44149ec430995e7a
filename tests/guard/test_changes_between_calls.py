"""A guard prepares its hooks once. What the program changes later must still be heard."""

import collections

import torch

import nanguard as ng
from support.training import assert_same, batch, patched, plain_step, start, state


def test_a_backward_function_that_is_replaced_later_is_called_and_left_in_place(monkeypatch):
    (model, optimizer), calls, backward = start(), [], torch.autograd.backward
    guard = ng.Guard(model, optimizer, on_nonfinite="skip", replay=False)
    step = guard(plain_step(model, optimizer))
    step(batch())
    monkeypatch.setattr(torch.autograd, "backward", lambda *a, **k: calls.append(backward(*a, **k)))
    unpatched = patched(optimizer)
    step(batch(), shift=-100.0)
    assert (len(calls), patched(optimizer)) == (1, unpatched)
    assert "loss" in guard.incidents[0].report.bad


def test_a_class_of_scalers_that_is_defined_later_is_heard():
    model, optimizer = start()
    guard = ng.Guard(model, optimizer, replay=False)
    guard(plain_step(model, optimizer))(batch())

    class Later(torch.amp.GradScaler):
        def scale(self, loss):
            return loss * 1024

    guard(
        lambda: (Later("cpu").scale(model.head.bias.sum() * 0 + 3).backward(), optimizer.step())
    )()
    assert guard.metrics()["loss"] == 3


def test_a_step_that_was_looked_up_earlier_is_refused_after_its_hooks_are_replaced():
    model, optimizer = start()
    guard, update = ng.Guard(model, optimizer, on_nonfinite="skip", replay=False), optimizer.step
    step = guard(lambda slope: (model(batch(), slope=slope).backward(), update()))
    step(1.0)
    optimizer._optimizer_step_pre_hooks = collections.OrderedDict()
    before = state(model, optimizer)
    step(0.0)
    assert_same(state(model, optimizer), before)
