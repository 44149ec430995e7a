"""A program gives the same results under a trace as without one."""

import copy
import importlib
import io
import threading

import pytest
import torch
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

import nanguard as ng
from nanguard.tracing import tracer
from support import NAN

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning", "error:nanguard"
)


def higher_order(name):
    return getattr(importlib.import_module(f"torch._higher_order_ops.{name}"), name)


def cond(x, w):
    return torch.cond(x.sum() > 0, lambda: x * w, lambda: x + w)


def nested_cond(x, w):
    def inner(v):
        return torch.cond(v.sum() > 100, lambda u: u - w, lambda u: u * w.sin(), (v,))

    return torch.cond(x.sum() > 0, inner, lambda v: v + w, (x,))


def cond_in_a_compiled_function(x, w):
    return torch.compile(cond, backend="eager")(x, w)


def scan(x, w):
    def step(carried, row):
        return carried * w + row, (carried + row).sin()

    return higher_order("scan")(step, torch.ones(4), x)[1]


def associative_scan(x, w):
    return higher_order("associative_scan")(lambda a, b: a * b, x * w, 0, combine_mode="generic")


def map_(x, w):
    return higher_order("map")(lambda row: row * w, x)


def while_loop(x, w):
    return torch.while_loop(lambda n, v: n < 3, lambda n, v: (n + 1, v * w), (torch.tensor(0), x))[
        1
    ]


def flex(x, w):
    q = x.detach().repeat(1, 4)[None, None]
    return flex_attention(q, q, q, lambda score, batch, head, row, column: score + w[column])


class Labelled(torch.Tensor):
    pass


class Wrapped(torch.Tensor):
    def __new__(cls, data):
        return super().__new__(cls, data)


def subclasses(x, w):
    return Labelled(x).exp() + Wrapped(x * w).as_subclass(Labelled) + Labelled([1.0, 2, 3, 4])


def causal_bias(x, w):
    q = (x * w)[None, None]
    return nn.functional.scaled_dot_product_attention(q[:, :, :2], q, q, causal_lower_right(2, 3))


def copies(x, w):
    torch.save(Labelled(x.detach()), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return copy.deepcopy(nn.Parameter(loaded.as_subclass(torch.Tensor))) * w


def transforms(x, w):
    return torch.vmap(torch.func.jacfwd(lambda row: (row * w).sin()))(x)


def zero_tensor(x, w):
    (slope,) = torch.autograd.grad(
        (x := x.detach().requires_grad_()).abs().sum(), x, create_graph=True
    )
    return (torch.autograd.grad(slope.sum(), x)[0] + 1e-8) * w


def counted(x, w):
    with FlopCounterMode(display=False) as counter:
        y = Labelled(x) @ w[:, None]
    return y * counter.get_total_flops()


def exported(x, w):
    class Net(nn.Module):
        def forward(self, x, w):
            return cond(x, w)

    return torch.export.export(Net(), (x.detach(), w.detach()), strict=True).module()(x, w)


PROGRAMS = [
    *(cond, nested_cond, cond_in_a_compiled_function, scan, associative_scan, map_, while_loop),
    *(flex, subclasses, causal_bias, copies, transforms, zero_tensor, counted, exported),
]


def results_of(program, *, gradients):
    torch.manual_seed(0)
    x, w = torch.rand(3, 4, requires_grad=gradients), torch.rand(4, requires_grad=gradients)
    y = program(x, w)
    if gradients:
        (y.square().sum() + w.sum()).backward()
    return type(y), [None if each is None else each.tolist() for each in (y, x.grad, w.grad)]


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_results_and_gradients_are_the_same(program, gradients):
    torch.compiler.reset()
    try:
        expected = results_of(program, gradients=gradients)
    except Exception as error:
        pytest.skip(f"this torch cannot do it untraced: {type(error).__name__}")
    torch.compiler.reset()
    with ng.trace():
        assert results_of(program, gradients=gradients) == expected
    assert results_of(program, gradients=gradients) == expected


def test_cond_keeps_its_gradients_in_another_thread():
    found = []
    with ng.trace():
        thread = threading.Thread(target=lambda: found.append(results_of(cond, gradients=True)))
        thread.start()
        thread.join()
    assert found == [results_of(cond, gradients=True)]


def test_the_backward_of_cond_needs_none_of_the_callers_python_state(monkeypatch):
    """On a GPU it runs on the device's own thread, which has only torch's state."""

    def program(x, w):
        y = cond(x, w)
        y.register_hook(lambda _: monkeypatch.setattr(tracer.local, "sessions", []))
        return y

    with ng.trace():
        found = results_of(program, gradients=True)
        monkeypatch.undo()
    assert found == results_of(cond, gradients=True)


def test_a_thread_that_outlives_the_trace_keeps_nothing_patched():
    before, leave = (torch.compile, dict(vars(torch.Tensor))), threading.Event()
    with ng.trace():
        started = threading.Event()
        (thread := threading.Thread(target=lambda: (started.set(), leave.wait(60)))).start()
        started.wait()
    try:
        assert (torch.compile, dict(vars(torch.Tensor))) == before
        compilations = []
        torch.compile(lambda x: -x, backend=lambda g, _: compilations.append(1) or g)(torch.ones(1))
        assert compilations == [1]
    finally:
        leave.set()
        thread.join()


def test_a_fault_inside_cond_is_placed_at_the_call(marked):
    def program(x):
        return torch.cond(x.sum() < 0, lambda: x.log(), lambda: x + 1)  # here

    finding = ng.explain(program, -torch.ones(2))
    assert (finding.op, finding.phase, finding.line) == ("cond", "forward", marked())
    assert "inside cond" in finding.cause


def test_a_fault_in_the_backward_of_cond_is_placed_at_the_call(marked):
    def program(x):
        y = torch.cond(x.sum() < 1, lambda: x.sqrt(), lambda: x + 1)  # here
        y.sum().backward()

    finding = ng.explain(program, torch.zeros(2, requires_grad=True))
    assert (finding.op, finding.phase, finding.line) == ("cond", "backward", marked())


@pytest.mark.parametrize("use", [cond, lambda x, w: Labelled(w) * x])
def test_a_bad_value_is_followed_through(use):
    assert ng.explain(lambda: use(torch.ones(2), (-torch.ones(2)).sqrt())).op == "sqrt"


def test_compiling_is_off_again_after_cond():
    compilations = []
    compiled = torch.compile(torch.log, backend=lambda graph, _: compilations.append(1) or graph)

    def program(x):
        return compiled(cond(x, -x))

    assert (ng.explain(program, torch.ones(2)).op, compilations) == ("log", [])


def test_a_subclass_can_still_be_made_afterwards():
    ng.explain(Labelled, torch.ones(2))
    assert (type(Labelled(torch.ones(2))), torch.Tensor([2]).item()) == (Labelled, 2)


def test_a_comment_or_a_message_changes_no_verdict():
    def overflow():
        return torch.tensor(100.0).exp().item()

    def plain():
        return torch.zeros(2) * overflow()

    def commented():
        return torch.zeros(2) * overflow()  # why is this nan, or inf?

    def worded():
        return (torch.zeros(2) * overflow(), "this is nan")[0]

    def after_a_long_string():
        return (
            """a
        b"""
            and torch.zeros(2) * overflow()
        )  # nan

    programs = plain, commented, worded, after_a_long_string
    assert [ng.explain(each).op for each in programs] == ["exp"] * 4


def test_a_comment_does_not_make_an_assertion_one_about_nan():
    def program():
        x = torch.tensor([NAN])
        if len(x) != 2:
            raise AssertionError  # even if it is nan

    with pytest.raises(AssertionError):
        ng.explain(program)
