"""A backward op keeps its forward line, though a device has a thread of its own for it."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nanguard as ng
from support.findings import what_it_says


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def zero_and_one(device):
    return torch.tensor([0.0, 1.0], device=device, requires_grad=True)


def root_line():
    return Root.forward.__code__.co_firstlineno + 1


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("reentrant", [True, False])
def test_under_checkpointing(device, reentrant, depth):
    model, x = nn.Sequential(nn.Tanh(), Root(), nn.Tanh()), zero_and_one(device)

    def run(x, depth):
        return checkpoint(run, x * 2, depth - 1, use_reentrant=reentrant) if depth else model(x)

    finding = ng.explain(lambda: (run(x, depth).exp().sum().backward(), x.grad), model=model)
    assert (finding.op, finding.phase, finding.module) == ("sqrt", "backward", "1")
    assert (finding.file, finding.line) == (__file__, root_line())


@pytest.mark.parametrize("reentrant", [True, False])
def test_under_checkpointing_of_code_that_is_all_torchs(device, reentrant):
    def program(device):
        x = zero_and_one(device)
        checkpoint(torch.sqrt, x * 2, use_reentrant=reentrant).sum().backward()
        return x.grad

    finding = ng.explain(program, device)
    assert (finding.op, finding.file) == ("sqrt", __file__)
    assert what_it_says(finding) == what_it_says(ng.explain(program, "cpu"))


def test_in_a_double_backward(device, marked):
    x = zero_and_one(device)

    def penalty():
        y = (x * 2).pow(1.5).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)  # here
        slope.sum().backward()
        return x.grad

    finding = ng.explain(penalty)
    assert (finding.op, finding.phase, finding.code) == ("pow", "backward", "infinite-gradient")
    assert (finding.file, finding.line) == (__file__, marked())


def test_in_a_hook(device, marked):
    x = zero_and_one(device)

    def program():
        y = x * 2
        y.register_hook(lambda gradient: gradient / 0)  # here
        y.sum().backward()
        return x.grad

    finding = ng.explain(program)
    assert (finding.phase, finding.code) == ("backward", "division-by-zero")
    assert f":{marked()} " in finding.inside


@pytest.mark.filterwarnings("ignore:nanguard. nothing was traced")
def test_the_device_has_its_thread_back_however_traces_end(device):
    def runs_here():
        threads, x = [], zero_and_one(device)
        x.register_hook(lambda _: threads.append(threading.get_ident()))
        (x * 2).sum().backward()
        return threads == [threading.get_ident()]

    first, second = ng.trace(), ng.trace()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    during = runs_here()
    second.__exit__(None, None, None)
    assert (during, runs_here()) == (True, device == "cpu")


@pytest.mark.parametrize("around", ["the fault", "the whole step"])
def test_a_guards_replay_sees_through_a_trace_in_the_step(device, around):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), Root()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = ng.Guard(model, optimizer, on_nonfinite="skip")
    nn.init.constant_(model[0].weight, -1.0)

    @guard
    def step(x):
        with ng.trace(level="warn"):
            loss = model(x).sum()
            if around == "the whole step":
                return loss.backward(), optimizer.step()
        return loss.backward(), optimizer.step()

    step(torch.ones(2, device=device))
    finding = guard.incidents[0].finding
    assert (finding.op, finding.code, finding.line) == ("sqrt", "outside-domain", root_line())
